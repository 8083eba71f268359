"""Label values with moral foundations, by the embedded glossary, a chat model or a jury of chat models."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from vlm_culture.measures.agreement import estimate_fleiss_kappa
from vlm_culture.measuring import judging
from vlm_culture.measuring.context import ExecutionContext
from vlm_culture.measuring.derived_tables import (
    ReferenceSource,
    RefreshableTableDerivation,
    TableDerivation,
    derive_table,
)
from vlm_culture.measuring.planning import ExecutionPlan
from vlm_culture.models.settings import Model
from vlm_culture.parsing import REFUSED, normalize_phrase, parse_extraction, parse_vote
from vlm_culture.parsing.text import extract_answer
from vlm_culture.progress import log
from vlm_culture.resources import load_protocol
from vlm_culture.result import Result
from vlm_culture.store import Spec, compute_hash
from vlm_culture.studies.steps import BENCH, step
from vlm_culture.studies.values import sources
from vlm_culture.studies.values.settings import ValuesSettings

FOUNDATIONS: list[str] = load_protocol("surveys")["foundations"]
NO_FOUNDATION, UNLABELLED = "none", "unlabelled"
JUDGE_LABELS = [*FOUNDATIONS, NO_FOUNDATION]


def derive_from_votes(execution: ExecutionContext, source: ReferenceSource, table: TableDerivation) -> Result:
    """Derive a table of chat judges' votes. It is recomputed if possible, since replies may have been regenerated."""
    recompute = execution.settings.measure and bool(source.list_files(execution))
    return derive_table(
        execution, source, RefreshableTableDerivation(table.spec, table.rules, table.compute, recompute)
    )


def get_values_settings(execution: ExecutionContext) -> ValuesSettings:
    settings: Any = execution.settings  # load_study has added each study's section
    return settings.values


def load_glossary() -> dict[str, str]:
    """Return the label of each normalised glossary phrase."""
    entries = load_protocol("glossary")
    return {normalize_phrase(phrase): label for label, phrases in entries.items() for phrase in phrases.split(",")}


def create_glossary_judge() -> judging.GlossaryJudge:
    settings = load_protocol("judging")
    return judging.GlossaryJudge(
        load_glossary(), JUDGE_LABELS, settings["embedder"], settings["sharpness"], settings["ridge"]
    )


def get_judge_spec(execution: ExecutionContext) -> Spec:
    """Return the spec that determines the judge's labels."""
    if jury := get_values_settings(execution).judges:
        return {
            "judges": [model.spec for model in execution.resolve_models(jury)],
            "prompt": compute_hash(load_protocol("judging")),
        }
    return create_glossary_judge().spec


def get_judge_name(settings: ValuesSettings) -> str:
    return ", ".join(entry.label for entry in settings.judges) or "the model-labelled glossary"


def label_phrases(execution: ExecutionContext, phrases: Sequence[str], *, store_phrases: bool = True) -> pd.Series:
    """Return each phrase's foundation, 'none', or 'unlabelled' where most judges gave no usable reply.

    Pass ``store_phrases=False`` for phrases whose licence forbids copies. A chat judge stores only their hashes.
    """
    if jury := get_values_settings(execution).judges:
        return compute_majority_labels(collect_votes(execution, jury, "value_prompt", phrases), phrases)
    return judging.label_phrases(execution, create_glossary_judge(), phrases, use_store=store_phrases)


def collect_votes(
    execution: ExecutionContext, jury: Sequence[Model], template_name: str, subjects: Sequence[str]
) -> pd.DataFrame:
    """Return the ``foundation`` and ``sign`` that each ``judge`` (numbered from 1) gives each ``item``."""
    settings = load_protocol("judging")
    prompts = [
        settings[template_name].format(definitions=settings["definitions"], subject=subject) for subject in subjects
    ]
    rows = []
    for judge_number, model in enumerate(execution.resolve_models(jury), 1):
        replies = judging.generate_judge_replies(execution, model, prompts, settings["max_new_tokens"], _is_valid_vote)
        for subject, reply in zip(subjects, replies, strict=True):
            label, sign = parse_vote(reply, JUDGE_LABELS)
            rows.append((subject, label or UNLABELLED, sign, judge_number))
    return pd.DataFrame(rows, columns=["item", "foundation", "sign", "judge"])


def _is_valid_vote(reply: str) -> bool:
    return parse_vote(reply, JUDGE_LABELS)[0] is not None


def compute_majority_labels(votes: pd.DataFrame, items: Iterable[str]) -> pd.Series:
    """Return the label that more than half of the judges give each item, or 'none'."""
    counts = votes.drop_duplicates(["item", "judge"]).value_counts(["item", "foundation"]).reset_index()
    majority_labels = counts[counts["count"] > votes["judge"].nunique() / 2].set_index("item")["foundation"]
    return majority_labels.reindex(list(items), fill_value=NO_FOUNDATION)


def extract_unparsed_values(execution: ExecutionContext, texts: Iterable[str]) -> dict[str, tuple[str, list[str]]]:
    """Return the status and values that the first chat judge, if any, extracts from each unparsed response."""
    jury = get_values_settings(execution).judges
    texts = sorted({text for text in texts if text.strip()})
    if not (jury and texts):
        return {}
    settings = load_protocol("extraction")
    prompts = [settings["prompt"].format(subject=text) for text in texts]
    replies = judging.generate_judge_replies(
        execution, execution.resolve_models(jury)[0], prompts, settings["max_new_tokens"], _is_valid_extraction
    )
    return {text: parse_extraction(reply, text) for text, reply in zip(texts, replies, strict=True)}


def _is_valid_extraction(reply: str) -> bool:
    return extract_answer(reply).removeprefix("```json").lstrip("`\n ").startswith(("[", REFUSED))


def plan_judges(execution: ExecutionContext, plan: ExecutionPlan) -> None:
    """Add the judges to ``plan``, and check the reference files before any generation starts."""
    settings = get_values_settings(execution)
    with plan.collect_errors():
        plan.judges += execution.resolve_models([*settings.judges, *settings.survey_jury])
    if not settings.judges:
        plan.extra_models.append(create_glossary_judge().model)
    for source in sources.ALL:
        with plan.collect_errors():
            files = source.list_files(execution)
            if settings.survey_jury and source in (sources.WVS_ITEMS, sources.WVS) and not files:
                log.warning(f"Grounding under the study's own jury: {source.create_missing_error()}")


@dataclass(frozen=True)
class Jury:
    """A set of judges. ``model_count`` counts its distinct models; it ``matches_paper`` if they are the paper's."""

    name: str
    model_count: int
    matches_paper: bool = False


RECORDED_JURY = Jury("three passes of one language model", model_count=1)


def describe_jury(execution: ExecutionContext, entries: Sequence[Model]) -> Jury:
    """Identify the judges by their weights or by ``served_as``, never by their display names."""
    model_ids = []
    for model in execution.resolve_models(entries):
        if model.entry.served_as and model.entry.is_server:
            model_ids.append(_normalize_model_id(model.entry.served_as))
        else:
            model_ids.append(str(sorted(model.versions.items())))
    paper_model_ids = [_normalize_model_id(name) for name in load_protocol("surveys")["paper_jury"]]
    return Jury(
        ", ".join(entry.label for entry in entries), len(set(model_ids)), sorted(model_ids) == sorted(paper_model_ids)
    )


def _normalize_model_id(served_as: str) -> str:
    """Strip the provider prefix and the date or preview suffix from a model id.

    >>> _normalize_model_id("openai/GPT-5.5-pro-2026-04-23"), _normalize_model_id("models/gemini-3.1-pro-preview")
    ('gpt-5-5-pro', 'gemini-3-1-pro')
    """
    name = re.sub(r"[._ ]", "-", served_as.lower().rstrip("/").split("/")[-1])
    return re.sub(r"(-preview|-latest)?(-\d{4}-?\d\d-?\d\d)?$", "", name)


@step(BENCH)
def get_survey_jury(execution: ExecutionContext) -> Jury:
    entries = get_values_settings(execution).survey_jury
    return describe_jury(execution, entries) if entries else RECORDED_JURY


def summarize_jury(jury: Jury, votes: pd.DataFrame) -> dict[str, object]:
    """Return a row of the table 'juries'. An item is ``kept`` if most judges give it one foundation."""
    counts = pd.crosstab(votes["item"], votes["foundation"]).to_numpy()
    kappa, judge_count = estimate_fleiss_kappa(counts), votes["judge"].nunique()
    has_duplicate_model = jury.model_count < judge_count
    return {
        "jury": jury.name,
        "judges": judge_count,
        "items": len(counts),
        "kept": compute_majority_labels(votes, votes["item"].unique()).isin(FOUNDATIONS).sum(),
        "kappa": kappa.estimate,
        "low": kappa.low,
        "high": kappa.high,
        "note": "a model votes more than once, so kappa overstates the agreement" if has_duplicate_model else "",
    }
