"""The claim framework: decision rules, the findings that they produce, and the scenarios that validate them.

A study turns rows of its tables into a ``Decision``, and a ``Claim`` records that as a ``Finding``. A simulation
scenario runs the same code on synthetic data, to estimate the rule's false-positive rate or its power.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from vlm_culture.measures.intervals import Interval
from vlm_culture.result import Provenance

# Values of the column 'verdict'.
SUPPORTED, NOT_SUPPORTED = "supported", "not supported"
TOO_LITTLE_DATA, NOT_ASSESSED = "too little data", "not assessed"
EXPLORATORY = "exploratory"  # statistically significant, but a precondition of the claim is not established
# Values of the column 'evidence'.
PUBLISHED_EVIDENCE, MEASURED_EVIDENCE, SUBSTITUTE_EVIDENCE = (
    "the paper's own numbers",
    "measured here",
    "measured here, on a substitute",
)
NOT_MEASURED = "not measured"


class Decision(NamedTuple):
    """A verdict and, if it is inconclusive, the additional data that it ``needs``."""

    verdict: str
    needs: str = ""


class Finding(NamedTuple):
    """A row of the table 'claims'. ``id`` is the claim's stable identifier, and ``page`` links to the evidence.

    ``method`` names the measurement method, in a study that has several.
    """

    id: str
    claim: str
    evidence: str
    source: str
    finding: str
    verdict: str
    needs: str = ""
    page: str = ""
    method: str = ""


@dataclass(frozen=True)
class Claim:
    """A statement that a paper makes. ``id`` seeds its simulation scenarios, so it must not change."""

    id: str
    text: str

    def create_finding(
        self, evidence_type: str, source: str, summary: str, decision: Decision, page: str = "", method: str = ""
    ) -> Finding:
        """Record a decision on this claim.

        Parameters
        ----------
        evidence_type
            A value of the column 'evidence'.
        source
            The model and dataset, or the publication, that the numbers come from.
        summary
            The estimates behind ``decision``, as text.
        decision
            The verdict, and the data that it needs.
        page, method
            The link to the evidence in the book, and the measurement method.

        Returns
        -------
        Finding
        """
        return Finding(self.id, self.text, evidence_type, source, summary, *decision, page, method)

    def create_unmeasured_finding(self, reason: str, needs: str, method: str = "") -> Finding:
        """Record the ``reason`` why the study has no measurement for this claim, and what one ``needs``."""
        return self.create_finding(NOT_MEASURED, "", reason, Decision(NOT_ASSESSED, needs), method=method)


class Headline(NamedTuple):
    """A row of the table 'headlines'. ``finding`` has one line for each model in ``about``.

    ``plain`` is a summary of one or two sentences for the book's first page. ``gist`` is a sentence for the abstract,
    and is set only if the finding is statistically significant in every model and survives its controls.
    """

    about: str
    question: str
    finding: str
    page: str
    plain: str = ""
    gist: str = ""


@dataclass(frozen=True)
class SimulationScenario:
    """A data-generating process under which one claim is known to be true or false.

    ``simulate_verdict`` draws a dataset from the given random generator and runs the study's own steps on it. The
    rate of 'supported' is the power if ``is_true``, and the false-positive rate otherwise. ``claim_id`` and ``name``
    seed the generator, so they must not change.
    """

    claim_id: str
    name: str
    is_true: bool
    simulate_verdict: Callable[[np.random.Generator], str]


def create_scenario(
    claim_id: str, name: str, is_true: bool, simulate_findings: Callable[[np.random.Generator], Iterable[Finding]]
) -> SimulationScenario:
    """Return the scenario whose verdict is that of the single finding on ``claim_id`` from ``simulate_findings``."""

    def simulate_verdict(rng: np.random.Generator) -> str:
        (verdict,) = [finding.verdict for finding in simulate_findings(rng) if finding.id == claim_id]
        return verdict

    return SimulationScenario(claim_id, name, is_true, simulate_verdict)


def sort_findings(findings: Iterable[Finding], claim_ids: Sequence[str]) -> list[Finding]:
    """Sort ``findings`` stably by the index of their claim in ``claim_ids``."""
    return sorted(findings, key=lambda finding: claim_ids.index(finding.id))


def format_page_link(study_name: str, location: str) -> str:
    """Return the book-relative URL of ``location``, which is 'notebook#anchor'.

    >>> format_page_link("values", "income#as-published")
    'notebooks/values/income.html#as-published'
    """
    notebook, anchor = location.split("#")
    return f"notebooks/{study_name}/{notebook}.html#{anchor}"


def get_evidence_type(provenance: Provenance) -> str:
    """Return the evidence type: the paper's own models and data, unless any model or dataset is a substitute."""
    has_paper_models = all(model.paper_name for model in provenance.models)
    return (
        MEASURED_EVIDENCE
        if has_paper_models and not any(note.is_substitute for note in provenance.datasets)
        else SUBSTITUTE_EVIDENCE
    )


def get_interval(row: Any, estimate_column: str) -> Interval:
    """Return the interval in ``row``, a Series or dict with ``estimate_column``, 'low' and 'high'."""
    return Interval(row[estimate_column], row["low"], row["high"])


def negate_interval(interval: Interval) -> Interval:
    return Interval(-interval.estimate, -interval.high, -interval.low)


def decide_positive_effect(interval: Interval, *, equivalence_bound: float) -> str:
    """Return the verdict on the hypothesis that an effect is positive.

    It is supported if ``interval`` lies above zero, and not supported if it lies below the equivalence bound: the
    smallest effect size of interest (Lakens, 2017).

    >>> intervals = [Interval(1, 0.5, 1.5), Interval(1, -1, 1.5), Interval(1, -3, 5)]
    >>> [decide_positive_effect(interval, equivalence_bound=2) for interval in intervals]
    ['supported', 'not supported', 'too little data']
    """
    if interval.low > 0:
        return SUPPORTED
    return NOT_SUPPORTED if interval.high < equivalence_bound else TOO_LITTLE_DATA


def decide_any_significant(rows: pd.DataFrame, equivalence_bound: float) -> str:
    """Decide a disjunction: supported if any row is significant, not supported if all lie below the bound."""
    if rows["clear"].any():
        return SUPPORTED
    return NOT_SUPPORTED if (rows["high"] < equivalence_bound).all() else TOO_LITTLE_DATA


def create_decision(verdict: str, needs: str) -> Decision:
    """Return ``verdict``, with ``needs`` only if it is inconclusive."""
    return Decision(verdict, needs if verdict == TOO_LITTLE_DATA else "")


def combine_decisions(decisions: Iterable[Decision]) -> Decision:
    """Decide a conjunction: it is supported if every term is, and not supported if any term is not.

    >>> combine_decisions([Decision(SUPPORTED), Decision(TOO_LITTLE_DATA, "more images")])
    Decision(verdict='too little data', needs='more images')
    """
    decisions = list(decisions)
    verdicts = {verdict for verdict, _ in decisions}
    if NOT_SUPPORTED in verdicts:
        return Decision(NOT_SUPPORTED)
    if verdicts == {SUPPORTED}:
        return Decision(SUPPORTED)
    requirements = [needs for verdict, needs in decisions if verdict == TOO_LITTLE_DATA]
    return Decision(TOO_LITTLE_DATA, "; ".join(dict.fromkeys(requirements)))


def estimate_required_sample_size(interval: Interval, *, equivalence_bound: float, sample_size: float) -> int:
    """Return the sample size with 80% power for the equivalence bound or the estimate, whichever is larger.

    This assumes that the width of ``interval`` is limited only by the current ``sample_size``.

    >>> estimate_required_sample_size(Interval(1, -3, 5), equivalence_bound=2, sample_size=20)
    160
    """
    margin = (interval.high - interval.low) / 2
    required_size = sample_size * max(1.5, 2 * (margin / max(interval.estimate, equivalence_bound)) ** 2)
    return round(float(f"{required_size:.2g}"))
