"""Run the judges: chat models that reply to prompts, and a classifier over phrase embeddings."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
import pandas as pd
import pyarrow as pa

from vlm_culture.errors import MissingResourceError
from vlm_culture.measures import kernel_ridge
from vlm_culture.measuring.context import ExecutionContext
from vlm_culture.measuring.generation import build_response_spec, create_greedy_sampling, create_question
from vlm_culture.measuring.jobs import GenerationJob, Job
from vlm_culture.models.environment import has_torch
from vlm_culture.models.loading import load_model
from vlm_culture.models.protocols import Request
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.models.settings import Model
from vlm_culture.store import Spec, compute_hash

_PROMPTS_PER_REQUEST = 16  # they share a long prefix
_RETRY_MAX_NEW_TOKENS = 2_048
_SEED = 0  # greedy decoding is deterministic, so the key does not depend on the study's seed


def generate_judge_replies(
    execution: ExecutionContext,
    judge: ResolvedModel,
    prompts: Sequence[str],
    max_new_tokens: int,
    is_usable: Callable[[str], bool],
) -> list[str]:
    """Return a chat judge's greedy reply to each prompt.

    A server may spend tokens on hidden reasoning. Its truncated replies that are not usable, including stored ones, are
    therefore requested again with a higher token limit.

    Parameters
    ----------
    execution
        The run's execution context.
    judge
        A local or served generator.
    prompts
        Text-only prompts.
    max_new_tokens
        The token limit of the first request.
    is_usable
        Whether a truncated reply can still be parsed.

    Returns
    -------
    list of str
        One reply per prompt, empty if a content filter blocked it.
    """
    if not prompts:
        return []
    spec = build_response_spec(judge, create_greedy_sampling(max_new_tokens), _SEED)
    _generate_missing_replies(execution, judge, spec, prompts)
    replies = _read_replies(execution, spec, prompts)
    truncated_prompts = [prompt for prompt, text in replies["text"][replies["cut"]].items() if not is_usable(text)]
    if truncated_prompts and judge.entry.is_server:
        spec = build_response_spec(judge, create_greedy_sampling(_RETRY_MAX_NEW_TOKENS), _SEED)
        if execution.settings.measure:
            _generate_missing_replies(execution, judge, spec, truncated_prompts)
        retried_replies = _read_replies(execution, spec, truncated_prompts)
        replies = pd.concat([replies.drop(retried_replies.index), retried_replies])
    _report_unusable_replies(execution, judge, replies, is_usable)
    return replies["text"].fillna("")[list(prompts)].tolist()


def _generate_missing_replies(
    execution: ExecutionContext, judge: ResolvedModel, spec: Spec, prompts: Sequence[str]
) -> None:
    stored_keys = execution.store.read_keys("responses", spec)
    prompt_by_key = {compute_hash(prompt): prompt for prompt in prompts}
    missing = [create_question(key, prompt, _SEED) for key, prompt in prompt_by_key.items() if key not in stored_keys]
    requests = [Request(batch[0].key, None, batch) for batch in batched(missing, _PROMPTS_PER_REQUEST, strict=False)]
    execution.run_jobs([GenerationJob(judge, spec, requests)])


def _read_replies(execution: ExecutionContext, spec: Spec, prompts: Sequence[str]) -> pd.DataFrame:
    """Return the ``text`` and ``cut`` of the stored replies, indexed by prompt."""
    prompt_by_key = {compute_hash(prompt): prompt for prompt in prompts}
    replies = execution.store.read_rows("responses", spec, prompt_by_key).rename(index=prompt_by_key)
    return replies.reindex(columns=["text", "cut"]).astype({"text": object, "cut": bool})


def _report_unusable_replies(
    execution: ExecutionContext, judge: ResolvedModel, replies: pd.DataFrame, is_usable: Callable[[str], bool]
) -> None:
    suffix = f"of the {len(replies):,} replies of the judge '{judge.name}'"
    if blocked_count := replies["text"].isna().sum():
        execution.manifest.add_notice(f"A content filter blocked {blocked_count:,} {suffix}.")
    if truncated_count := sum(not is_usable(text) for text in replies["text"][replies["cut"]]):
        hint = "If it reasons first, disable that in its 'chat_template' or its 'request'."
        if judge.entry.is_server and not execution.settings.measure:
            hint = "A run without --no-measure gives it more tokens."
        execution.manifest.add_notice(
            f"The token limit truncated {truncated_count:,} {suffix} before they were usable. {hint}"
        )


@dataclass(frozen=True)
class GlossaryJudge:
    """A kernel ridge classifier over phrase embeddings.

    Attributes
    ----------
    glossary
        The training set: each phrase's heading.
    headings
        The classes.
    embedder
        The phrase encoder, as ``hub_id@commit``.
    sharpness, ridge
        The kernel's scale and the regularization strength.
    """

    glossary: Mapping[str, str]
    headings: Sequence[str]
    embedder: str
    sharpness: float
    ridge: float

    @property
    def spec(self) -> Spec:
        """Everything that determines the predicted labels."""
        return {
            "glossary": compute_hash(self.glossary),
            "embedder": self.embedder,
            "sharpness": self.sharpness,
            "ridge": self.ridge,
        }

    @property
    def model(self) -> ResolvedModel:
        return ResolvedModel(Model(source=self.embedder.split("@")[0]), "phrases", {"source": self.embedder})

    def embed_glossary(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the glossary's embeddings and its one-hot headings."""
        vectors = np.concatenate(list(load_model(self.model).embed_texts(list(self.glossary))))
        classes = np.array(list(self.glossary.values()))[:, None] == np.array(self.headings)
        return vectors.astype(float), classes

    def predict_labels(self, phrases: Sequence[str]) -> Iterator[np.ndarray]:
        """Yield the predicted heading of each phrase, in chunks."""
        classify = kernel_ridge.fit_kernel_ridge_classifier(
            *self.embed_glossary(), kernel_scale=self.sharpness, ridge=self.ridge
        )
        for vectors in load_model(self.model).embed_texts(phrases):
            yield np.array(self.headings)[classify(vectors)]


@dataclass(frozen=True, kw_only=True)
class GlossaryLabelingJob(Job):
    kind = "foundations"
    judge: GlossaryJudge

    def compute_rows(self) -> Iterator[pa.Table]:
        start = 0
        for labels in self.judge.predict_labels(self.items):
            yield pa.table({"key": self.items[start : start + len(labels)], "foundation": labels})
            start += len(labels)


def require_embedder(execution: ExecutionContext) -> None:
    """Raise MissingResourceError unless the phrase encoder can run."""
    if not (execution.settings.measure and has_torch()):
        raise MissingResourceError(
            "The judge has phrases to label. That needs the 'models' extra, and a run without --no-measure."
        )


def label_phrases(
    execution: ExecutionContext, judge: GlossaryJudge, phrases: Sequence[str], *, use_store: bool = True
) -> pd.Series:
    """Label each phrase with its heading in the glossary, or else with the predicted heading.

    Parameters
    ----------
    execution
        The run's execution context.
    judge
        The classifier.
    phrases
        Normalized phrases.
    use_store
        Whether predictions are read from and written to the store.

    Returns
    -------
    pandas.Series
        The headings, indexed by phrase.
    """
    labels = dict(judge.glossary)
    new_phrases = set(phrases) - labels.keys()
    if use_store:
        missing = _sort_by_length(new_phrases - execution.store.read_keys("foundations", judge.spec))
        if missing:
            require_embedder(execution)
            execution.run_jobs([GlossaryLabelingJob(judge.model, judge.spec, missing, judge=judge)])
        if new_phrases:
            labels.update(execution.store.read_rows("foundations", judge.spec, new_phrases)["foundation"].items())
    elif new_phrases:
        require_embedder(execution)
        sorted_phrases = _sort_by_length(new_phrases)
        labels.update(zip(sorted_phrases, np.concatenate(list(judge.predict_labels(sorted_phrases))), strict=True))
    return pd.Series([labels[phrase] for phrase in phrases], list(phrases), dtype=str)


def cross_validate_glossary(
    execution: ExecutionContext, judge: GlossaryJudge, kernel_scales: Sequence[float], ridges: Sequence[float]
) -> pd.DataFrame:
    """Run leave-one-out cross-validation on the glossary over a hyperparameter grid.

    Parameters
    ----------
    execution
        The run's execution context.
    judge
        The classifier.
    kernel_scales, ridges
        The grid's values.

    Returns
    -------
    pandas.DataFrame
        For each ``sharpness`` and ``ridge``, the correct predictions (``hits``) among ``n`` phrases.
    """
    spec = {**judge.spec, "left out under": [list(kernel_scales), list(ridges)]}
    if shards := execution.store.list_shards("derived", spec):
        return shards[0].read_frame()
    require_embedder(execution)
    vectors, classes = judge.embed_glossary()
    rows = []
    for kernel_scale in kernel_scales:
        for ridge in ridges:
            predictions = kernel_ridge.predict_leave_one_out(vectors, classes, kernel_scale=kernel_scale, ridge=ridge)
            rows.append((kernel_scale, ridge, len(classes), int((predictions == classes.argmax(axis=1)).sum())))
    table = pd.DataFrame(rows, columns=["sharpness", "ridge", "n", "hits"])
    execution.store.try_write_rows("derived", spec, table)
    return table


def _sort_by_length(phrases: set[str]) -> list[str]:
    """Sort by length, so that a batch needs little padding."""
    return sorted(phrases, key=lambda phrase: (len(phrase), phrase))
