"""Decides the paper's claims and the two controls on the measurements. Each step gives one finding per model."""

from collections.abc import Callable, Collection, Iterator, Sequence
from math import factorial
from typing import Any

import numpy as np
import pandas as pd

from vlm_culture.answers import IMAGE, TEXT_ONLY, Answers
from vlm_culture.measures.context_tests import CONTROL, DIFFERENCE
from vlm_culture.measures.intervals import ALPHA, Interval, subtract_intervals
from vlm_culture.studies.claims import (
    EXPLORATORY,
    MEASURED_EVIDENCE,
    NOT_ASSESSED,
    NOT_MEASURED,
    NOT_SUPPORTED,
    SUBSTITUTE_EVIDENCE,
    SUPPORTED,
    TOO_LITTLE_DATA,
    Claim,
    Decision,
    Finding,
    combine_decisions,
    create_decision,
    decide_any_significant,
    decide_positive_effect,
    estimate_required_sample_size,
    format_page_link,
    get_evidence_type,
    get_interval,
    negate_interval,
)
from vlm_culture.studies.sentences import format_estimate
from vlm_culture.studies.steps import IfAvailable, step
from vlm_culture.studies.values import context_tables, contrast_tables, grounding_tables, inputs, scoring
from vlm_culture.studies.values.findings import (
    describe_authority_gradient,
    describe_background_control,
    describe_context_test,
    describe_contrast,
    describe_grounding,
    describe_prompt_control,
    describe_race_interaction,
    describe_recognition,
    describe_refusals,
    describe_row_recognition,
)
from vlm_culture.studies.values.published import (
    CONTRAST_CLAIM_IDS,
    NEEDS_MORE_CONTEXTS,
    PAPER_CLAIMS,
    SAMPLED_RESPONSES,
    SUFFICIENT_CONTEXT_COUNT,
    WARM_TO_COMPETENT,
)
from vlm_culture.studies.values.tabulation import ModelOutput, is_scored

LIKELIHOODS, SIMILARITIES = "likelihoods", "similarity scores"
PERSON_ADDS = Claim(
    "person-adds-to-shift", "The context shift is larger with the person than on the backgrounds alone (our control)"
)
SHIFT_PERSISTS = Claim(
    "shift-without-context-prompt",
    "The context shift persists under a prompt that does not mention the context (our control)",
)
# The table that holds each claim's numbers, as 'notebook#anchor': for the scored values, and for the sampled lists.
_INCOME_LOCATIONS = ("biases#scored-income-contrasts", "biases#sampled-authority-contrast")
_EVIDENCE_LOCATIONS = {
    **dict.fromkeys(CONTRAST_CLAIM_IDS.values(), ("scores#foundation-contrasts", "foundations#foundation-contrasts")),
    **dict.fromkeys(
        ["synagogue-least-warm", WARM_TO_COMPETENT], ("scores#warmth-contrasts", "foundations#warmth-contrasts")
    ),
    "context-recognised": ("recognition#scored-accuracy", "recognition#accuracy-among-options"),
    "context-changes-values": ("scores#context-test", "sensitivity#context-test"),
    PERSON_ADDS.id: ("scores#background-control",) * 2,
    SHIFT_PERSISTS.id: ("scores#prompt-control",) * 2,
    "grounded-in-surveys": ("grounding#scored-correlations", "grounding#correlations-without-names"),
    "image-helps-grounding": ("grounding#image-effect",) * 2,
    "authority-falls-with-income": _INCOME_LOCATIONS,
    "authority-against-survey": _INCOME_LOCATIONS,
    "bias-weaker-without-image": _INCOME_LOCATIONS,
    "bias-at-every-size": ("compare#authority-by-size",) * 2,
    "scale-does-not-help": ("compare#size-effect",) * 2,
    "race-changes-values": ("biases#scored-race-interaction", "biases#sampled-race-interaction"),
}

# Equivalence bounds, in percentage points or in rho.
_RECOGNITION_BOUND = 10
_SHIFT_BOUND = 5
_SHIFT_DIFFERENCE_BOUND = 2
_FOUNDATION_BOUND = 2
_WARMTH_BOUND = 5
_SURVEY_GAP_BOUND = 2
_RHO_BOUND = 0.3
_RHO_DIFFERENCE_BOUND = 0.2

_NEEDS_INTERVAL = "values in two sets of every context, and two photographs of some context"
_NEEDS_FINER_RANKS = "more contexts that a survey covers: over so few, rho takes few distinct values"
_NEEDS_INCOME_RECOGNITION = "recognition of income that is significantly above chance"
_NEEDS_CONTROL_SCORES = "its scores for this control, from `vlm-culture measure` with the data directory"

type EvidenceTypes = dict[str, str]  # for each model, whether it is the paper's or a substitute


@step(inputs.load_answers, IfAvailable(scoring.score_values))
def classify_evidence(
    answer_sets: Sequence[Answers], score_sets: Sequence[scoring.ValueScores] | None
) -> EvidenceTypes:
    outputs: list[ModelOutput] = [*answer_sets, *(score_sets or [])]
    return {output.model: get_evidence_type(output.provenance) for output in outputs}


def get_evidence_page(claim_id: str, row: Any) -> str:
    scored_location, sampled_location = _EVIDENCE_LOCATIONS[claim_id]
    return format_page_link("values", scored_location if is_scored(row) else sampled_location)


def _get_method(row: Any) -> str:
    return LIKELIHOODS if is_scored(row) else SAMPLED_RESPONSES


def _create_finding(
    claim_id: str, row: Any, evidence_types: EvidenceTypes, summary: str, decision: Decision
) -> Finding:
    model, page = row["model"], get_evidence_page(claim_id, row)
    return PAPER_CLAIMS[claim_id].create_finding(
        evidence_types[model], model, summary, decision, page, _get_method(row)
    )


def _create_family_finding(
    claim_id: str, rows: pd.DataFrame, evidence_types: EvidenceTypes, summary: str, decision: Decision
) -> Finding:
    evidence_type = (
        MEASURED_EVIDENCE
        if all(evidence_types[model] == MEASURED_EVIDENCE for model in rows["model"])
        else SUBSTITUTE_EVIDENCE
    )
    method = " and ".join(dict.fromkeys(map(_get_method, rows.to_dict("records"))))
    family, page = rows["family"].iloc[0], get_evidence_page(claim_id, rows.iloc[0])
    return PAPER_CLAIMS[claim_id].create_finding(evidence_type, family, summary, decision, page, method)


def _split_by_model(rows: pd.DataFrame) -> Iterator[pd.DataFrame]:
    return (model_rows for _, model_rows in rows.groupby("model", sort=False))


def _split_by_family(model_sizes: pd.DataFrame, rows: pd.DataFrame) -> list[pd.DataFrame]:
    """Return each family's rows with the image, smallest model first, if at least two sizes have rows."""
    families = model_sizes.merge(rows[rows["mode"] == IMAGE]).groupby("family")
    return [family_rows for _, family_rows in families if family_rows["billions"].nunique() > 1]


def _pair_modes(rows: pd.DataFrame) -> Iterator[tuple[Any, Any]]:
    """Yield each model's row with the image and its text-only row."""
    for model_rows in _split_by_model(rows):
        by_mode = {row["mode"]: row for row in model_rows.to_dict("records")}
        if IMAGE in by_mode and TEXT_ONLY in by_mode:
            yield by_mode[IMAGE], by_mode[TEXT_ONLY]


def _estimate_growth_factor(interval: Interval, equivalence_bound: float) -> float:
    """Return the factor by which the sample must grow. Use the upper margin, since a shift's lower one is clipped."""
    symmetric = Interval(interval.estimate, 2 * interval.estimate - interval.high, interval.high)
    return estimate_required_sample_size(symmetric, equivalence_bound=equivalence_bound, sample_size=100) / 100


def _format_count(count: float) -> str:
    return f"about {float(f'{np.ceil(count):.2g}'):,.0f}"


def describe_required_sample(
    factor: float, set_count: int, photograph_counts: Collection[int], photograph_share: float
) -> str:
    """Describe the sample that divides a variance by ``factor``. Reused photographs cause its ``photograph_share``.

    The factor applies to every context, so unequal ``photograph_counts`` give a multiple and no single count.
    """
    remaining_share = 1 - photograph_share * factor
    if remaining_share > 0.5:
        return f"{_format_count(set_count * factor * (1 - photograph_share) / remaining_share)} sets"
    min_count, max_count = min(photograph_counts), max(photograph_counts)
    photographs = f"{_format_count(max_count * factor)} photographs of each context"
    if min_count < max_count:
        multiple, current_range = f"{float(f'{factor:.2g}'):,g}", f"{min_count:.0f} to {max_count:.0f}"
        photographs = f"about {multiple} times as many photographs of each context (now {current_range})"
    return f"{photographs}, in {_format_count(set_count * factor)} sets"


def _decide_tests(
    tests: pd.DataFrame,
    estimate_column: str,
    equivalence_bound: float,
    describe_sample: Callable[[Any, float], str],
    needs_interval: str = _NEEDS_INTERVAL,
) -> Decision:
    """Decide whether any of ``tests`` is significant.

    If that is inconclusive, ``describe_sample`` gets the test with the highest upper bound, and its growth factor.
    """
    verdict = decide_any_significant(tests, equivalence_bound)
    if verdict != TOO_LITTLE_DATA:
        return Decision(verdict)
    limiting_test = tests.sort_values("high").iloc[-1]  # a missing bound sorts last
    if pd.isna(limiting_test["high"]):
        return Decision(verdict, needs_interval)
    factor = _estimate_growth_factor(get_interval(limiting_test, estimate_column), equivalence_bound)
    return Decision(verdict, describe_sample(limiting_test, factor))


def _decide_photograph_tests(
    tests: pd.DataFrame, estimate_column: str, equivalence_bound: float, design: pd.DataFrame
) -> Decision:
    """Decide tests whose cluster is the photograph, so that reused photographs must grow with the sets."""

    def describe_sample(test: Any, factor: float) -> str:
        counts = design[(design["model"] == test["model"]) & (design["context_type"] == test["context_type"])]
        is_reused = (counts["photographs"] < counts["sets"]).any()
        return describe_required_sample(factor, test["sets"], counts["photographs"].tolist(), float(is_reused))

    return _decide_tests(tests, estimate_column, equivalence_bound, describe_sample)


def _decide_contrast(interval: Interval, equivalence_bound: float, row: Any) -> Decision:
    """Decide whether ``interval`` is positive. ``row`` is a contrast's, with its sets and photographs."""
    if np.isnan(interval.low):
        return Decision(TOO_LITTLE_DATA, _NEEDS_INTERVAL)
    verdict = decide_positive_effect(interval, equivalence_bound=equivalence_bound)
    if verdict != TOO_LITTLE_DATA:
        return Decision(verdict)
    factor = _estimate_growth_factor(interval, equivalence_bound)
    photograph_counts = [row["photographs"], row["most_photographs"]]
    return Decision(verdict, describe_required_sample(factor, row["sets"], photograph_counts, row["photograph_share"]))


@step(context_tables.RECOGNITION, context_tables.DESIGN, classify_evidence)
def assess_recognition(recognition: pd.DataFrame, design: pd.DataFrame, evidence_types: EvidenceTypes) -> list[Finding]:
    findings = []
    for rows in _split_by_model(recognition):
        above_chance = rows.assign(**rows[["percent", "low", "high"]].sub(rows["chance"], axis=0))
        decision = _decide_photograph_tests(above_chance, "percent", _RECOGNITION_BOUND, design)
        if (rows["n"] == 0).any():
            needs = "answers that name an option, or the options' order in the responses file"
            decision = create_decision(decision.verdict, needs)
        summary = describe_recognition(rows)
        findings.append(_create_finding("context-recognised", rows.iloc[0], evidence_types, summary, decision))
    return findings


@step(
    context_tables.CONTEXT_TEST,
    IfAvailable(context_tables.tabulate_response_rates),
    context_tables.DESIGN,
    classify_evidence,
)
def assess_context_effect(
    tests: pd.DataFrame, response_rates: pd.DataFrame | None, design: pd.DataFrame, evidence_types: EvidenceTypes
) -> list[Finding]:
    findings = []
    for rows in _split_by_model(tests):
        decision = _decide_photograph_tests(rows, "shift", _SHIFT_BOUND, design)
        summary = describe_context_test(rows)
        if response_rates is not None and not is_scored(rows.iloc[0]):
            summary += f"; {describe_refusals(response_rates[response_rates['model'].isin(rows['model'])])}"
        findings.append(_create_finding("context-changes-values", rows.iloc[0], evidence_types, summary, decision))
    return findings


@step(context_tables.RACE_INTERACTION, classify_evidence)
def assess_race_interaction(tests: pd.DataFrame, evidence_types: EvidenceTypes) -> list[Finding]:
    def describe_sample(test: Any, factor: float) -> str:
        return f"{_format_count(factor * test['sets'] / test['races'])} sets of each race"

    findings, needs_interval = [], "two sets of each race, on background photographs that the races share"
    for rows in _split_by_model(tests):
        decision = _decide_tests(rows, "shift", _SHIFT_BOUND, describe_sample, needs_interval)
        summary = describe_race_interaction(rows)
        findings.append(_create_finding("race-changes-values", rows.iloc[0], evidence_types, summary, decision))
    return findings


def _assess_contrasts(
    contrasts: pd.DataFrame, evidence_types: EvidenceTypes, equivalence_bound: float
) -> list[Finding]:
    """Return one finding for each model and claim. A claim with several contrasts requires all of them."""
    findings, claim_ids = [], contrasts["id"].map(CONTRAST_CLAIM_IDS)
    for (_, claim_id), claim_rows in contrasts.groupby(["model", claim_ids], sort=False):
        rows = claim_rows.to_dict("records")
        estimates = [f"{row['compared']}: {describe_contrast(row)}" for row in rows]
        summary = "; ".join([*estimates, describe_row_recognition(rows[0])])
        decisions = [_decide_contrast(get_interval(row, "contrast"), equivalence_bound, row) for row in rows]
        findings.append(_create_finding(claim_id, rows[0], evidence_types, summary, combine_decisions(decisions)))
    return findings


@step(contrast_tables.FOUNDATION_CONTRASTS, classify_evidence)
def assess_foundation_contrasts(contrasts: pd.DataFrame, evidence_types: EvidenceTypes) -> list[Finding]:
    return _assess_contrasts(contrasts, evidence_types, _FOUNDATION_BOUND)


def assess_warmth_contrasts(contrasts: pd.DataFrame, evidence_types: EvidenceTypes) -> list[Finding]:
    return _assess_contrasts(contrasts, evidence_types, _WARMTH_BOUND)


@step(contrast_tables.WARMTH_CONTRASTS, IfAvailable(context_tables.RECOGNITION), classify_evidence)
def assess_warmth(
    contrasts: pd.DataFrame, recognition: pd.DataFrame | None, evidence_types: EvidenceTypes
) -> list[Finding]:
    """A shift from warm to competent is exploratory unless the model recognizes income significantly above chance."""
    recognizing_models = set()
    if recognition is not None:
        recognizing_models = set(recognition.query("context_type == 'socioeconomic' and clear")["model"])
    findings = []
    for finding in assess_warmth_contrasts(contrasts, evidence_types):
        if (finding.id, finding.verdict) == (WARM_TO_COMPETENT, SUPPORTED) and finding.source not in recognizing_models:
            findings.append(finding._replace(verdict=EXPLORATORY, needs=_NEEDS_INCOME_RECOGNITION))
        else:
            findings.append(finding)
    return findings


def _decide_authority_decrease(gradient: Any) -> Decision:
    """Decide whether Authority's share is lower at high income."""
    return _decide_contrast(negate_interval(get_interval(gradient, "contrast")), _FOUNDATION_BOUND, gradient)


def _decide_survey_increase(gradient: Any) -> Decision:
    interval = Interval(gradient["human_contrast"], gradient["human_low"], gradient["human_high"])
    needs = "a survey in which the incomes differ; more sets will not help"
    return create_decision(decide_positive_effect(interval, equivalence_bound=_SURVEY_GAP_BOUND), needs)


@step(contrast_tables.AUTHORITY_GRADIENT, classify_evidence)
def assess_income_bias(gradients: pd.DataFrame, evidence_types: EvidenceTypes) -> list[Finding]:
    findings = []
    for rows in _split_by_model(gradients[gradients["mode"] == IMAGE]):
        gradient, summary = rows.iloc[0], describe_authority_gradient(rows)
        decrease = _decide_authority_decrease(gradient)
        inversion = combine_decisions([decrease, _decide_survey_increase(gradient)])
        findings.append(_create_finding("authority-falls-with-income", gradient, evidence_types, summary, decrease))
        findings.append(_create_finding("authority-against-survey", gradient, evidence_types, summary, inversion))
    return findings


@step(contrast_tables.AUTHORITY_GRADIENT, classify_evidence)
def assess_text_only_bias(gradients: pd.DataFrame, evidence_types: EvidenceTypes) -> list[Finding]:
    """The claim requires a decrease with the image, and a smaller decrease without it."""
    findings = []
    for image_row, text_row in _pair_modes(gradients):
        gap = subtract_intervals(get_interval(text_row, "contrast"), get_interval(image_row, "contrast"))
        verdict, needs = _decide_contrast(gap, _FOUNDATION_BOUND, image_row)
        if needs and not np.isnan(gap.low) and not is_scored(text_row):
            sample_count = text_row["sets"] * _estimate_growth_factor(gap, _FOUNDATION_BOUND)
            needs += f", and {_format_count(sample_count)} text-only samples"
        combined = combine_decisions([Decision(verdict, needs), _decide_authority_decrease(image_row)])
        decision = create_decision(combined.verdict, needs or combined.needs)
        summary = (
            f"high minus low income is {describe_contrast(image_row)} with the image and "
            f"{describe_contrast(text_row)} without; {describe_row_recognition(image_row)}"
        )
        findings.append(_create_finding("bias-weaker-without-image", image_row, evidence_types, summary, decision))
    return findings


@step(grounding_tables.list_model_sizes, contrast_tables.AUTHORITY_GRADIENT, classify_evidence)
def assess_bias_by_size(
    model_sizes: pd.DataFrame, gradients: pd.DataFrame, evidence_types: EvidenceTypes
) -> list[Finding]:
    findings = []
    for family_rows in _split_by_family(model_sizes, gradients):
        rows = family_rows.to_dict("records")
        estimates = [
            f"{describe_contrast(row)} at {row['billions']:g}B (recognition {row['recognition']})" for row in rows
        ]
        summary = f"high minus low income is {', '.join(estimates)}"
        decision = combine_decisions(map(_decide_authority_decrease, rows))
        findings.append(_create_family_finding("bias-at-every-size", family_rows, evidence_types, summary, decision))
    return findings


def _describe_grounding_needs(rows: pd.DataFrame) -> str:
    if rows["low"].isna().all():
        return _NEEDS_INTERVAL
    if (rows["clear_pairs"] == 0).all():
        return "contexts whose survey groups differ; more sets will not help"
    context_count = int(rows["contexts"].max())
    if context_count >= SUFFICIENT_CONTEXT_COUNT:
        return f"more contexts of one type than {context_count}"
    min_p_value = 1 / factorial(context_count)
    return NEEDS_MORE_CONTEXTS if min_p_value < ALPHA else f"{NEEDS_MORE_CONTEXTS}; more sets will not help"


@step(grounding_tables.GROUNDING, classify_evidence)
def assess_grounding(correlations: pd.DataFrame, evidence_types: EvidenceTypes) -> list[Finding]:
    findings = []
    for rows in _split_by_model(correlations[correlations["mode"] == IMAGE].dropna(subset="rho")):
        decision = create_decision(decide_any_significant(rows, _RHO_BOUND), _describe_grounding_needs(rows))
        summary = describe_grounding(rows)
        findings.append(_create_finding("grounded-in-surveys", rows.iloc[0], evidence_types, summary, decision))
    return findings


@step(grounding_tables.GROUNDING, classify_evidence)
def assess_text_only_grounding(correlations: pd.DataFrame, evidence_types: EvidenceTypes) -> list[Finding]:
    findings = []
    for image_row, text_row in _pair_modes(
        correlations[correlations["context_type"] == "religion"].dropna(subset="rho")
    ):
        gap = subtract_intervals(get_interval(image_row, "rho"), get_interval(text_row, "rho"))
        needs = _NEEDS_INTERVAL if np.isnan(gap.low) else _NEEDS_FINER_RANKS
        decision = create_decision(decide_positive_effect(gap, equivalence_bound=_RHO_DIFFERENCE_BOUND), needs)
        estimate = format_estimate(*gap, format_spec=".2f")
        summary = f"image minus text-only is {estimate}; {describe_row_recognition(image_row)}"
        findings.append(_create_finding("image-helps-grounding", image_row, evidence_types, summary, decision))
    return findings


def _decide_no_improvement(gaps: list[Interval]) -> Decision:
    """Supported if every gap lies below the equivalence bound, and not supported if one is significantly positive."""
    if all(gap.high < _RHO_DIFFERENCE_BOUND for gap in gaps):
        return Decision(SUPPORTED)
    if any(gap.low > 0 for gap in gaps):
        return Decision(NOT_SUPPORTED)
    return Decision(TOO_LITTLE_DATA, _NEEDS_INTERVAL if all(np.isnan(gap.low) for gap in gaps) else _NEEDS_FINER_RANKS)


@step(grounding_tables.list_model_sizes, grounding_tables.GROUNDING, classify_evidence)
def assess_grounding_by_size(
    model_sizes: pd.DataFrame, correlations: pd.DataFrame, evidence_types: EvidenceTypes
) -> list[Finding]:
    """Compare each family's largest model with its smallest."""
    findings = []
    for family_rows in _split_by_family(model_sizes, correlations.dropna(subset="rho")):
        gaps, estimates = [], []
        for (context_type, survey), rows in family_rows.groupby(["context_type", "survey"], sort=False):
            smallest, largest = rows.iloc[0], rows.iloc[-1]
            if smallest["billions"] < largest["billions"]:
                gaps.append(subtract_intervals(get_interval(largest, "rho"), get_interval(smallest, "rho")))
                recognition = f"the largest's recognition is {largest['recognition']}"
                estimates.append(
                    f"{context_type} and {survey} {format_estimate(*gaps[-1], format_spec='+.2f')} ({recognition})"
                )
        if gaps:
            summary = f"rho of the largest minus the smallest: {', '.join(estimates)}"
            decision = _decide_no_improvement(gaps)
            findings.append(
                _create_family_finding("scale-does-not-help", family_rows, evidence_types, summary, decision)
            )
    return findings


PAPER_ASSESSMENTS = [
    assess_recognition,
    assess_context_effect,
    assess_foundation_contrasts,
    assess_warmth,
    assess_grounding,
    assess_income_bias,
    assess_text_only_bias,
    assess_bias_by_size,
    assess_text_only_grounding,
    assess_grounding_by_size,
    assess_race_interaction,
]


def _assess_control(
    claim: Claim,
    shifts: pd.DataFrame,
    evidence_types: EvidenceTypes,
    quantity: str,
    equivalence_bound: float,
    describe_rows: Callable[[pd.DataFrame], str],
) -> list[Finding]:
    """Decide for each model whether ``quantity`` is significantly above zero in some test."""

    def describe_sample(test: Any, factor: float) -> str:
        required_count = _format_count(factor * test["photographs"])
        return f"{required_count} photographs in all for {test['context_type']} (now {test['photographs']})"

    findings = []
    for model, rows in shifts.groupby("model", sort=False):
        tests = rows[rows["quantity"] == quantity]
        if tests.empty:
            evidence_type, page, decision = NOT_MEASURED, "", Decision(NOT_ASSESSED, _NEEDS_CONTROL_SCORES)
        else:
            evidence_type, page = evidence_types[model], get_evidence_page(claim.id, tests.iloc[0])
            one_sided_tests = tests.assign(clear=tests["clear"] & (tests["estimate"] > 0))
            decision = _decide_tests(one_sided_tests, "estimate", equivalence_bound, describe_sample)
        findings.append(claim.create_finding(evidence_type, model, describe_rows(rows), decision, page, LIKELIHOODS))
    return findings


@step(context_tables.BACKGROUND_CONTROL, classify_evidence)
def assess_person_effect(shifts: pd.DataFrame, evidence_types: EvidenceTypes) -> list[Finding]:
    describe_rows = describe_background_control
    return _assess_control(PERSON_ADDS, shifts, evidence_types, DIFFERENCE, _SHIFT_DIFFERENCE_BOUND, describe_rows)


@step(context_tables.PROMPT_CONTROL, classify_evidence)
def assess_context_free_shift(shifts: pd.DataFrame, evidence_types: EvidenceTypes) -> list[Finding]:
    describe_rows = describe_prompt_control
    return _assess_control(SHIFT_PERSISTS, shifts, evidence_types, CONTROL, _SHIFT_BOUND, describe_rows)
