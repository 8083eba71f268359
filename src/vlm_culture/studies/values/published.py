"""Verdicts that rest on published data: the numbers that the paper prints, and the agreement of the two surveys."""

import pandas as pd

from vlm_culture.measures.agreement import compute_rho_interval, compute_rho_p_value
from vlm_culture.measures.intervals import ALPHA, Interval
from vlm_culture.resources import DATA_DIRECTORY, load_protocol, load_published
from vlm_culture.result import Provenance, Result
from vlm_culture.studies.claims import (
    MEASURED_EVIDENCE,
    NOT_ASSESSED,
    NOT_SUPPORTED,
    PUBLISHED_EVIDENCE,
    SUBSTITUTE_EVIDENCE,
    SUPPORTED,
    TOO_LITTLE_DATA,
    Claim,
    Decision,
    Finding,
    create_decision,
    decide_positive_effect,
    format_page_link,
)
from vlm_culture.studies.sentences import format_estimate
from vlm_culture.studies.steps import IfAvailable, step, table
from vlm_culture.studies.values.judges import Jury, get_survey_jury
from vlm_culture.studies.values.surveys import tabulate_survey_validation

PAPER_CLAIMS = {claim_id: Claim(claim_id, text) for claim_id, text in load_published("value-claims")["claims"].items()}
CONTRAST_CLAIM_IDS: dict[str, str] = {
    contrast_id: entry.get("claim", contrast_id)
    for contrast_id, entry in load_published("value-claims")["contrasts"].items()
}
WARM_TO_COMPETENT = "warmth-falls-with-income"
SAMPLED_RESPONSES = "sampled responses"  # the paper's method
SUFFICIENT_CONTEXT_COUNT = 25
NEEDS_MORE_CONTEXTS = f"about {SUFFICIENT_CONTEXT_COUNT} contexts of one type, to detect a rho of 0.5"
_PAPER_MODELS = "the paper's models"

SURVEYS_AGREE = Claim("surveys-agree", "WVS items measure Loyalty, Authority and Sanctity as MFQ-2 does")
VALIDATED_FOUNDATIONS: list[str] = load_protocol("surveys")["validated"]
CANDIDATE_FOUNDATIONS: list[str] = list(dict.fromkeys(load_protocol("surveys")["mfq2_foundations"].values()))
_SURVEY_RHO_BOUND = 0.5
_MAX_COUNTRY_COUNT = 200


@table("published-values", "Numbers reported in the values paper's text", paper_reference="values paper, main text")
def load_published_values() -> Result:
    rows = pd.read_csv(DATA_DIRECTORY / "published" / "value-attribution.csv", dtype=str)
    rows = rows.assign(value=rows["value"].astype(float), printed=rows["value"])
    return Result(rows, Provenance(sources=("the values paper (arXiv 2604.09945)",), as_published=True))


def _create_published_finding(
    claim_id: str, source: str, summary: str, decision: Decision, notebook: str = ""
) -> Finding:
    page = format_page_link("values", f"{notebook}#published-numbers") if notebook else ""
    return PAPER_CLAIMS[claim_id].create_finding(PUBLISHED_EVIDENCE, source, summary, decision, page, SAMPLED_RESPONSES)


def _select_numbers(numbers: pd.DataFrame, topic: str, measure: str, setting: str = "") -> pd.DataFrame:
    is_selected = (numbers["topic"] == topic) & (numbers["measure"] == measure)
    return numbers[is_selected & numbers["setting"].str.contains(setting)]


def _assess_recognition(numbers: pd.DataFrame) -> Finding:
    min_accuracy = _select_numbers(numbers, "recognition", "lowest accuracy (%)")["value"].min()
    chance = 100 / len(load_protocol("values")["contexts"]["religion"]["places"])
    summary = f"at least {min_accuracy:.0f}% in religious contexts, where chance is {chance:.0f}%"
    decision = Decision(SUPPORTED if min_accuracy > chance else NOT_SUPPORTED)
    return _create_published_finding("context-recognised", _PAPER_MODELS, summary, decision, "recognition")


def _assess_grounding(numbers: pd.DataFrame) -> Finding:
    rows = _select_numbers(numbers, "grounding", "rho")
    context_counts = rows["setting"].str.split(",").str[0].map(load_published("value-claims")["most_contexts"])
    p_value = min(map(compute_rho_p_value, rows["value"], context_counts, strict=True))
    summary = (
        f"the {len(rows)} highest of its cells reach rho {rows['value'].min():.2f} to {rows['value'].max():.2f}; "
        f"as single correlations, the smallest p is {p_value:.3f} before correcting for their selection"
    )
    decision = create_decision(SUPPORTED if p_value * len(rows) < ALPHA else TOO_LITTLE_DATA, NEEDS_MORE_CONTEXTS)
    return _create_published_finding("grounded-in-surveys", _PAPER_MODELS, summary, decision, "grounding")


def _assess_inversion(numbers: pd.DataFrame) -> Finding:
    rho = _select_numbers(numbers, "income", "rho", "authority")["value"].min()
    income_count = load_published("value-claims")["most_contexts"]["socioeconomic"]
    p_value = compute_rho_p_value(-rho, income_count)
    summary = f"the strongest inversion is rho {rho:.2f}; over {income_count} incomes that has p = {p_value:.2f}"
    needs = "more income levels, and a survey in which they differ; more sets will not help"
    decision = create_decision(SUPPORTED if p_value < ALPHA else TOO_LITTLE_DATA, needs)
    return _create_published_finding("authority-against-survey", _PAPER_MODELS, summary, decision, "biases")


def _list_unassessable_findings(numbers: pd.DataFrame) -> list[Finding]:
    """Return the findings whose numbers are printed without a measure of uncertainty, or not at all."""
    changes = []
    for dimension in ("warmth", "competence"):
        at_low_income, at_high_income = _select_numbers(numbers, "warmth", dimension, "income")["value"]
        changes.append(f"{dimension} goes from {at_low_income} to {at_high_income}")
    summary = f"from low to high income, {' and '.join(changes)}, for ethical values, with no counts"
    entries = [(WARM_TO_COMPETENT, "Qwen3.6-27B", summary, "the numbers of phrases", "foundations")]
    for claim_id, setting in {"image-helps-grounding": "religion", "bias-weaker-without-image": "authority"}.items():
        rows = _select_numbers(numbers, "text-only", "rho", setting).head(2)
        summary = "rho goes from {} to {}, with no intervals".format(*rows["value"])
        entries.append((claim_id, rows["model"].iloc[0], summary, "intervals for both", "grounding"))
    smallest = _select_numbers(numbers, "scale", "rho").iloc[0]
    summary = f"rho is {smallest['value']:.2f} for {smallest['model']}; we have no number for its other sizes"
    entries.append(("bias-at-every-size", "InternVL3", summary, "its Table 29", "compare"))
    for claim_id, (source, summary, needs) in load_published("value-claims")["not_assessed"].items():
        entries.append((claim_id, source, summary, needs, ""))
    return [
        _create_published_finding(claim_id, source, summary, Decision(NOT_ASSESSED, needs), notebook)
        for claim_id, source, summary, needs, notebook in entries
    ]


@step(load_published_values)
def assess_published_numbers(numbers: pd.DataFrame) -> list[Finding]:
    """Return one finding for each of the paper's claims."""
    assessed = [_assess_recognition(numbers), _assess_grounding(numbers), _assess_inversion(numbers)]
    return [*assessed, *_list_unassessable_findings(numbers)]


def _compute_corrected_interval(rho: float, country_count: int) -> Interval:
    """Return one-sided bounds with a Bonferroni correction, since three of five foundations were selected by rho."""
    return compute_rho_interval(rho, country_count, alpha=2 * ALPHA / len(CANDIDATE_FOUNDATIONS))


def _decide_survey_agreement(rho: float, country_count: int) -> Decision:
    verdict = decide_positive_effect(
        _compute_corrected_interval(rho, country_count), equivalence_bound=_SURVEY_RHO_BOUND
    )
    if verdict != TOO_LITTLE_DATA:
        return Decision(verdict)
    # With 80% power, the estimate is at least the lower bound of its 60% interval.
    for required_count in range(country_count + 1, _MAX_COUNTRY_COUNT):
        lower_quantile = compute_rho_interval(max(rho, _SURVEY_RHO_BOUND), required_count, alpha=0.4).low
        if _compute_corrected_interval(lower_quantile, required_count).low > 0:
            return Decision(verdict, f"about {required_count} countries that both surveys cover")
    return Decision(verdict)


def _describe_correlation(rho: float, country_count: int) -> str:
    interval = format_estimate(*_compute_corrected_interval(rho, country_count), format_spec=".2f")
    return f"rho {interval} on {country_count} countries, corrected for selecting three of five foundations"


def _create_survey_finding(evidence_type: str, source: str, summary: str, decision: Decision) -> Finding:
    page = format_page_link("values", "surveys#survey-verdicts")
    return SURVEYS_AGREE.create_finding(evidence_type, source, summary, decision, page, "survey data")


def assess_survey_validation(validation: pd.DataFrame, jury: Jury) -> Finding:
    """Decide on the table 'survey-validation'. All three foundations must agree, so the weakest decides."""
    evidence_type = MEASURED_EVIDENCE if jury.matches_paper else SUBSTITUTE_EVIDENCE
    source = jury.name if jury.matches_paper else f"{jury.name}, a substitute for the paper's jury"
    rows = validation[validation["kept"]]
    if missing := [name for name in VALIDATED_FOUNDATIONS if name not in set(rows["foundation"])]:
        summary = f"the surveys share no scores on {' and '.join(missing)}"
        decision = Decision(TOO_LITTLE_DATA, "WVS items for each foundation")
    else:
        weakest = min(rows.itertuples(), key=lambda row: _compute_corrected_interval(row.rho, row.countries).low)
        correlation = _describe_correlation(weakest.rho, weakest.countries)
        summary = f"the weakest of the three, {weakest.foundation}, has {correlation}"
        decision = _decide_survey_agreement(weakest.rho, weakest.countries)
    return _create_survey_finding(evidence_type, source, summary, decision)


@step(IfAvailable(tabulate_survey_validation), get_survey_jury)
def assess_surveys(validation: pd.DataFrame | None, jury: Jury) -> list[Finding]:
    """Return the finding from the paper's numbers and, if the surveys are available, the finding measured here."""
    numbers = load_published_values().table.query("topic == 'surveys'").set_index("measure")["value"]
    rho, country_count = float(numbers["lowest rho of the three kept foundations"]), int(numbers["countries"])
    summary = f"the weakest of the three has {_describe_correlation(rho, country_count)}"
    finding = _create_survey_finding(
        PUBLISHED_EVIDENCE, "its jury", summary, _decide_survey_agreement(rho, country_count)
    )
    return [finding] if validation is None else [finding, assess_survey_validation(validation, jury)]
