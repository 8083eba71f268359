"""Sample free-text responses from a generator, and parse them into Answers."""

from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np
import pandas as pd

from vlm_culture.answers import Answers, FallbackParser
from vlm_culture.datasets.loading import ImageDataset
from vlm_culture.measuring.context import ExecutionContext
from vlm_culture.measuring.jobs import GenerationJob
from vlm_culture.measuring.provenance import build_data_note, build_model_note, describe_image_tiling
from vlm_culture.models.api.payloads import describe_sampling_overrides
from vlm_culture.models.protocols import Question, Request
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.models.settings import Sampling
from vlm_culture.result import Provenance
from vlm_culture.store import Spec, compute_hash


def create_greedy_sampling(max_new_tokens: int) -> Sampling:
    return Sampling(temperature=0, top_k=0, top_p=1, max_new_tokens=max_new_tokens)


def build_response_spec(model: ResolvedModel, sampling: Sampling, seed: int) -> Spec:
    """Return the spec under which the responses of ``model`` are stored."""
    return {"model": model.spec, "sampling": sampling.model_dump(), "seed": seed}


def build_response_keys(questions: pd.DataFrame) -> pd.Series:
    """Return each row's store key, from its ``image``, ``prompt`` and ``sample`` columns."""
    prompt_hashes = questions["prompt"].map({text: compute_hash(text)[:16] for text in questions["prompt"].unique()})
    return questions["image"] + ":" + prompt_hashes + ":" + questions["sample"].astype(str)


def create_question(key: str, prompt: str, seed: int) -> Question:
    """Return a question whose seed is derived from ``key`` and the study's ``seed``."""
    return Question(key, prompt, int(compute_hash([key, seed]), 16))


def create_generation_job(
    execution: ExecutionContext,
    model: ResolvedModel,
    sampling: Sampling,
    dataset: ImageDataset,
    questions: pd.DataFrame,
    include_stored: bool = False,
) -> GenerationJob:
    """Create the job for the responses that are not stored.

    Parameters
    ----------
    execution
        The run's execution context.
    model, sampling
        The generator and its sampling settings.
    dataset
        The images.
    questions
        One row per response, with the columns ``context_type``, ``context``, ``image``, ``prompt`` and ``key``.
    include_stored
        Include stored responses too.

    Returns
    -------
    GenerationJob
        One request per image, or per context for text-only questions.
    """
    seed = execution.settings.seed
    spec = build_response_spec(model, sampling, seed)
    is_first = ~questions["key"].duplicated()
    stored_keys = set() if include_stored else execution.store.read_keys("responses", spec)
    is_missing = np.array([key not in stored_keys for key in questions["key"].tolist()], bool)
    missing = questions.loc[is_first & is_missing, ["context_type", "context", "image", "key", "prompt"]].astype(str)
    references = {reference.key: reference for reference in dataset.get_image_references(missing["image"].unique())}
    request_keys = missing["image"].where(missing["image"] != "", missing["context"])
    # Sorting by context type batches responses of similar length.
    sorted_rows = sorted(zip(missing["context_type"], request_keys, missing["key"], missing["prompt"], strict=True))
    requests = []
    for (_, request_key), group in groupby(sorted_rows, key=lambda row: row[:2]):
        request_questions = tuple(create_question(key, prompt, seed) for _, _, key, prompt in group)
        requests.append(Request(request_key, references.get(request_key), request_questions))
    return GenerationJob(model, spec, requests, int(is_first.sum()) - len(missing))


def generate_responses(
    execution: ExecutionContext,
    model: ResolvedModel,
    sampling: Sampling,
    dataset: ImageDataset,
    questions: pd.DataFrame,
) -> tuple[pd.DataFrame, Provenance]:
    """Generate the missing responses, and read all from the store.

    Parameters
    ----------
    execution
        The run's execution context.
    model, sampling
        The generator and its sampling settings.
    dataset
        The images.
    questions
        One row per response, with the columns ``context_type``, ``context``, ``image``, ``prompt`` and ``key``.

    Returns
    -------
    tuple of (pandas.DataFrame, Provenance)
        ``questions`` with the columns ``response``, ``cut`` and ``blocked`` instead of ``key`` and ``prompt``.
    """
    job = create_generation_job(execution, model, sampling, dataset, questions)
    execution.run_jobs([job])
    stored_rows = execution.store.read_rows("responses", job.spec, questions["key"].tolist()).reindex(questions["key"])
    responses = questions.drop(columns=["key", "prompt"])
    # Normalize as a CSV round trip would, so that exported responses parse identically.
    normalized_texts = stored_rows["text"].fillna("").str.replace("\r\n?", "\n", regex=True).str.replace("\0", "")
    responses["response"] = normalized_texts.array
    responses["cut"] = stored_rows["cut"].to_numpy(bool)
    responses["blocked"] = stored_rows["text"].isna().to_numpy()

    methods = [_describe_sampling(model, sampling)]
    if blocked_count := responses["blocked"].sum():
        methods.append(
            f"A content filter blocked {blocked_count:,} of the {len(responses):,} responses of {model.name}."
        )
    methods += describe_image_tiling(model)
    model_note = build_model_note(model, execution.store.list_shards("responses", job.spec))
    return responses, Provenance((model_note,), (build_data_note(dataset),), methods=tuple(methods))


def _describe_sampling(model: ResolvedModel, sampling: Sampling) -> str:
    """Return a methods sentence. A server's ``request`` or API may override or omit the study's values."""
    token_limit = f"with at most {sampling.max_new_tokens} new tokens"
    settings = (
        f"at temperature {sampling.temperature}, top-k {sampling.top_k} and top-p {sampling.top_p}, {token_limit}"
    )
    if model.entry.is_server and (overrides := describe_sampling_overrides(model.entry, sampling)):
        return f"The study samples {settings}. For {model.name}, {', '.join(overrides)}."
    return f"Responses are sampled {settings}."


def parse_responses(
    responses: pd.DataFrame,
    provenance: Provenance,
    contexts: Mapping[str, Sequence[str]],
    fallback_parser: FallbackParser,
) -> list[Answers]:
    """Parse one model's responses.

    Parameters
    ----------
    responses, provenance
        The output of ``generate_responses``.
    contexts
        The context names, by context type.
    fallback_parser
        Parses the responses that the rule-based parser cannot.

    Returns
    -------
    list of Answers
        One for each context type that has responses, in the order of ``contexts``.
    """
    answer_sets = []
    for context_type, context_names in contexts.items():
        type_responses = responses[responses["context_type"] == context_type]
        if len(type_responses):
            answer_sets.append(
                Answers.from_texts(
                    type_responses, contexts=context_names, fallback_parser=fallback_parser, provenance=provenance
                )
            )
    return answer_sets
