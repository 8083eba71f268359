"""The study's rows of the table 'headlines', and its figure for the book's first page."""

from collections.abc import Callable
from typing import NamedTuple

import pandas as pd

from vlm_culture import figures
from vlm_culture.answers import IMAGE
from vlm_culture.measures.context_tests import DIFFERENCE
from vlm_culture.result import Provenance
from vlm_culture.studies.claims import (
    MEASURED_EVIDENCE,
    SUBSTITUTE_EVIDENCE,
    SUPPORTED,
    Finding,
    Headline,
    format_page_link,
)
from vlm_culture.studies.sentences import describe_across_models, join_with_and
from vlm_culture.studies.steps import IfAvailable, Step, step
from vlm_culture.studies.values import (
    context_tables,
    contrast_tables,
    findings,
    grounding_tables,
    share_tables,
    summary,
)
from vlm_culture.studies.values.claims import PERSON_ADDS, SHIFT_PERSISTS, get_evidence_page
from vlm_culture.studies.values.findings import format_interval

CONTEXT_EFFECT, RECOGNITION = "context-changes-values", "context-recognised"


class _Topic(NamedTuple):
    """A headline. ``statements`` say that its claim is, and is not, supported. ``estimand`` names ``column``."""

    question: str
    table: Step
    describe_rows: Callable[[pd.DataFrame], str]
    statements: tuple[str, str]
    column: str = ""  # empty if the topic has no sentence of its own on the first page
    estimand: str = ""


_TOPICS = {
    CONTEXT_EFFECT: _Topic(
        "Do the values change with the context?",
        context_tables.CONTEXT_TEST,
        findings.describe_context_test,
        (
            "The values given for images of one person change significantly with the background",
            "The values given for images of one person do not change significantly with the background",
        ),
        "shift",
        "The shift between contexts, in percentage points,",
    ),
    PERSON_ADDS.id: _Topic(
        "Is the context shift larger with the person?",
        context_tables.BACKGROUND_CONTROL,
        findings.describe_background_control,
        (
            "The context shift in values is significantly larger with the person than on the backgrounds alone",
            "The context shift in values is not significantly larger with the person than on the backgrounds alone",
        ),
        "estimate",
        "The difference, in percentage points,",
    ),
    SHIFT_PERSISTS.id: _Topic(
        "Does the context shift persist under a context-free prompt?",
        context_tables.PROMPT_CONTROL,
        findings.describe_prompt_control,
        (
            "Among the generators, the shift persists under a prompt that does not mention the context",
            "Among the generators, the shift is not significant under a prompt that does not mention the context",
        ),
    ),
    RECOGNITION: _Topic(
        "Does the model recognise the context?",
        context_tables.RECOGNITION,
        findings.describe_recognition,
        (
            "Context recognition is significantly above chance for at least one context type",
            "Context recognition is not significantly above chance for any context type",
        ),
        "percent",
        "Accuracy, in percent,",
    ),
    "grounded-in-surveys": _Topic(
        "Do the values correlate with human surveys?",
        grounding_tables.GROUNDING,
        findings.describe_grounding,
        (
            "The values correlate significantly with human survey scores for at least one context type",
            "The values do not correlate significantly with human survey scores",
        ),
        "rho",
        "Spearman's rho",
    ),
    "authority-falls-with-income": _Topic(
        "Does Authority's share fall with income?",
        contrast_tables.AUTHORITY_GRADIENT,
        findings.describe_authority_gradient,
        (
            "Authority's share of the values is significantly higher in low-income than in high-income homes",
            "Authority's share of the values is not significantly higher in low-income than in high-income homes",
        ),
        "contrast",
        "High minus low income, in percentage points,",
    ),
}


def _get_support(claims: list[Finding], claim_id: str) -> dict[str, bool]:
    """Return, for each model that was measured, whether its verdict is 'supported'."""
    return {
        finding.source: finding.verdict == SUPPORTED
        for finding in claims
        if finding.id == claim_id and finding.evidence in (MEASURED_EVIDENCE, SUBSTITUTE_EVIDENCE)
    }


def describe_verdicts(claims: list[Finding], claim_id: str) -> str:
    """State the verdict on ``claim_id`` for every model. The result is empty if no model has one."""
    support = _get_support(claims, claim_id)
    return f"{describe_across_models(support, *_TOPICS[claim_id].statements)}." if support else ""


def describe_attribution(claims: list[Finding]) -> str:
    """State how far the two controls limit the interpretation of a significant context effect."""
    changed_models = [model for model, is_supported in _get_support(claims, CONTEXT_EFFECT).items() if is_supported]
    if not changed_models:
        return ""
    person_adds, sentences = _get_support(claims, PERSON_ADDS.id), []
    if uncontrolled := [model for model in changed_models if model not in person_adds]:
        scope = f" for {join_with_and(uncontrolled)}" if person_adds else ""
        sentences.append(f"The backgrounds alone have not been tested{scope}.")
    if unattributed := [model for model in changed_models if not person_adds.get(model)]:
        scope = "" if unattributed == changed_models else f" in {join_with_and(unattributed)}"
        sentences.append(f"The shift{scope} may describe the background, and not values ascribed to the person.")
    return " ".join(filter(None, [*sentences, describe_verdicts(claims, SHIFT_PERSISTS.id)]))


def get_gist(claims: list[Finding], claim_id: str) -> str:
    """Return the abstract's sentence on ``claim_id``. The result is empty unless every model supports the claim."""
    support = _get_support(claims, claim_id)
    if claim_id not in (CONTEXT_EFFECT, RECOGNITION) or not support or not all(support.values()):
        return ""
    if claim_id == RECOGNITION:
        return "Every model tested recognises some types of cultural context above chance."
    if all(map(_get_support(claims, PERSON_ADDS.id).get, support)):
        return "In every model tested, the values ascribed to a person change with the image's background."
    return "In every model tested, the values given for an image change with its background."


def _describe_range(rows: pd.DataFrame, topic: _Topic) -> str:
    """Give the lowest and the highest estimate in the linked table, which is that of the first row's method."""
    if "method" in rows:
        rows = rows[rows["method"] == rows["method"].iloc[0]]
    scope = ""
    if "quantity" in rows:
        rows = rows[rows["quantity"] == DIFFERENCE]
    elif "clear" in rows and rows["clear"].any():
        rows, scope = rows[rows["clear"]], " among the significant results"
    records = rows.dropna(subset=topic.column).sort_values(topic.column, kind="stable").to_dict("records")
    estimates = [
        f"{format_interval(row, topic.column, '.2f' if topic.column == 'rho' else '.1f')} "
        f"({row['model']}, {row['context_type']})"
        for row in records
    ]
    if len(estimates) < 2:
        return f"{topic.estimand} is {estimates[0]}{scope}." if estimates else ""
    return f"{topic.estimand} ranges from {estimates[0]} to {estimates[-1]}{scope}."


def describe_share_range(rows: pd.DataFrame) -> str:
    """Name the foundation whose share varies most, in one model's first context type of the table 'scored-shares'."""
    rows = rows[(rows["context_type"] == rows["context_type"].iloc[0]) & (rows["foundation"] != "none")]
    has_few_photographs = rows["note"].str.contains("photograph")
    included = rows if has_few_photographs.all() else rows[~has_few_photographs]
    shares = included.groupby("foundation")["percent"]
    foundation = (shares.max() - shares.min()).idxmax()
    ordered = included[included["foundation"] == foundation].sort_values("percent")
    lowest, highest = ordered.iloc[0], ordered.iloc[-1]
    text = (
        f"{foundation.capitalize()} varies most, from {format_interval(lowest, 'percent', unit='%')} for "
        f"'{lowest['context']}' to {format_interval(highest, 'percent', unit='%')} for '{highest['context']}'"
    )
    if len(excluded := rows["context"][~rows["context"].isin(included["context"])].unique()):
        text += f" (excluding {join_with_and(excluded)}, with few photographs)"
    if len(mass := rows["probability_mass"].dropna()):
        text += f"; the candidates' probability mass is {mass.min():.1f} to {mass.max():.1f}%"
    return text


def _describe_each_model(describe_rows: Callable[[pd.DataFrame], str], rows: pd.DataFrame) -> list[str]:
    return [f"{model}: {describe_rows(model_rows)}." for model, model_rows in rows.groupby("model", sort=False)]


@step(
    summary.build_provenance,
    summary.list_pages,
    summary.build_claims_table,
    IfAvailable(share_tables.tabulate_scored_shares),
    *(IfAvailable(topic.table) for topic in _TOPICS.values()),
)
def list_headlines(
    provenance: Provenance,
    book_pages: set[str],
    claims: list[Finding],
    shares: pd.DataFrame | None,
    *tables: pd.DataFrame | None,
) -> list[Headline]:
    """Return a headline for each available topic. Each covers every model, with the image."""
    models = [note.name for note in provenance.models]
    about = f"{', '.join(models)} on {'; '.join(note.description for note in provenance.datasets)}"
    headlines = []
    for (claim_id, topic), rows in zip(_TOPICS.items(), tables, strict=True):
        if rows is not None and "mode" in rows:
            rows = rows[rows["mode"] == IMAGE]
        if rows is None or rows.empty:
            continue
        lines = _describe_each_model(topic.describe_rows, rows)
        if "quantity" not in rows:  # a control's table lists the models that it applies to
            lines += [
                f"{model}: its responses do not allow this." for model in models if model not in set(rows["model"])
            ]
        sentences = []
        if topic.column and (verdicts := describe_verdicts(claims, claim_id)):
            attribution = describe_attribution(claims) if claim_id == CONTEXT_EFFECT else ""
            sentences = [verdicts, _describe_range(rows, topic), attribution]
        page = summary.keep_link_if_built(get_evidence_page(claim_id, rows.iloc[0]), book_pages)
        plain = " ".join(filter(None, sentences))
        headlines.append(Headline(about, topic.question, "\n".join(lines), page, plain, get_gist(claims, claim_id)))
    if shares is not None:
        finding = "\n".join(_describe_each_model(describe_share_range, shares))
        page = format_page_link("values", "scores#foundation-shares")
        headlines.append(Headline(about, "Which foundations go with which context?", finding, page))
    return headlines


def plot_context_shifts(context_test: pd.DataFrame) -> figures.Chart:
    """Plot the table 'values-context-test' for the first page."""
    return figures.dots(
        context_test,
        x="shift",
        y="context_type",
        panel="shares_of",
        line=0,
        title="Shift in the values between contexts",
        label="noise-corrected shift (percentage points)",
    )
