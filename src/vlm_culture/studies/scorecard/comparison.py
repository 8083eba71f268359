"""Estimates each measure for each model, and decides a verdict from its paired change against the baseline."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from vlm_culture.errors import Unavailable
from vlm_culture.measures.comparison import Estimate, compute_worsening
from vlm_culture.measures.intervals import ALPHA, Interval
from vlm_culture.scores import Scores
from vlm_culture.studies.claims import TOO_LITTLE_DATA
from vlm_culture.studies.scorecard.inputs import ScorecardResult, SkippedTask
from vlm_culture.studies.scorecard.probes import Measure, ScorecardProbe
from vlm_culture.studies.scorecard.settings import ANSWER_RATE, ScorecardSettings

_CHANGE_COLUMNS = {"baseline": None, "change": np.nan, "change_low": np.nan, "change_high": np.nan, "verdict": None}
_CELL_COLUMNS = {"cell": "", "before": np.nan, "after": np.nan}
_NOT_SELECTED_REASON = "The probe's 'models' or 'generators' select only one of the two models that are compared."

_MeasureKey = tuple[str, str]  # (model name, measure name)
NO_WORSE, WORSE, NOT_GATED = "no worse", "worse", "not gated"
_SCORE_TOLERANCE = 2e-5  # above the rounding error of stored embeddings, below the effect of half precision


class Omission(NamedTuple):
    """A row of the table 'scorecard-lacking'. If it is ``required``, the model cannot pass."""

    model: str
    measure: str
    kind: str
    required: bool
    reason: str


class _Measurement(NamedTuple):
    scorecard_probe: ScorecardProbe
    measure: Measure
    scores: Scores
    estimate: Estimate


@dataclass
class Comparison:
    """The rows of the tables 'scorecard' and 'scorecard-lacking'."""

    rows: dict[_MeasureKey, dict[str, Any]] = field(default_factory=dict)
    omissions: dict[_MeasureKey, Omission] = field(default_factory=dict)

    def add_omission(
        self, model: str, scorecard_probe: ScorecardProbe, measure: Measure, reason: str, *, is_model_fault: bool
    ) -> None:
        """Record the first reason why ``measure`` is missing. ``is_model_fault`` makes an optional one required."""
        omission = Omission(
            model, measure.name, measure.kind, is_model_fault or not scorecard_probe.settings.optional, reason
        )
        self.omissions.setdefault((model, measure.name), omission)


def compare_models(
    results: list[ScorecardResult | SkippedTask], baselines: dict[str, str], settings: ScorecardSettings
) -> Comparison:
    """Return the scorecard of ``results``. ``baselines`` maps a model's name to that of its baseline."""
    comparison = Comparison()
    measurements = _estimate_measures(results, comparison)
    comparison.rows = {key: _build_row(measurement, settings) for key, measurement in measurements.items()}
    pairs: dict[_MeasureKey, EstimatePair] = {}
    for model, baseline in baselines.items():
        pairs |= _pair_measurements(model, baseline, measurements, comparison)
    for (model, name), (change, verdict, *cell) in zip(pairs, decide_verdicts(list(pairs.values())), strict=True):
        values = [baselines[model], *change, verdict, *cell]
        comparison.rows[model, name] |= dict(zip(_CHANGE_COLUMNS | _CELL_COLUMNS, values, strict=True))
    return comparison


def _build_row(measurement: _Measurement, settings: ScorecardSettings) -> dict[str, Any]:
    """Return the row of ``measurement``, with empty columns for its comparison with a baseline."""
    _, measure, scores, estimate = measurement
    return {
        "model": scores.model,
        "measure": measure.name,
        **estimate.interval.to_columns("estimate"),
        **_CHANGE_COLUMNS,
        "tolerance": settings.get_tolerance(measure.name, measure.kind),
        "kind": measure.kind,
        "worst": estimate.worst_cell,
        "dataset": scores.dataset,
        "n": estimate.n,
        **_CELL_COLUMNS,
    }


def _pair_measurements(
    model: str, baseline: str, measurements: dict[_MeasureKey, _Measurement], comparison: Comparison
) -> dict[_MeasureKey, EstimatePair]:
    """Pair the measures that both models have on the same images, and add the others to the omissions."""
    pairs = {}
    for name in dict.fromkeys(name for model_name, name in measurements if model_name in (model, baseline)):
        old, new = measurements.get((baseline, name)), measurements.get((model, name))
        if old and new and old.scores.labels.equals(new.scores.labels):
            tolerance = comparison.rows[model, name]["tolerance"]
            pairs[model, name] = EstimatePair(old.estimate, new.estimate, tolerance, is_exact=_is_exact(old, new))
        elif unpaired := new or old:
            reason = (
                "The model and its baseline were measured on different images." if old and new else _NOT_SELECTED_REASON
            )
            omitted_model = model if old else baseline
            comparison.add_omission(
                omitted_model, unpaired.scorecard_probe, unpaired.measure, reason, is_model_fault=False
            )
        if new and new.measure.kind == ANSWER_RATE and (group := _find_unanswered_group(new)):
            reason = f"The model's answer rate is 0 for the group '{group}'."
            comparison.add_omission(model, new.scorecard_probe, new.measure, reason, is_model_fault=True)
    return pairs


def _is_exact(old: _Measurement, new: _Measurement) -> bool:
    """Return whether the change needs no allowance for unobserved images: equal scores, or no refusals at all."""
    is_always_answered = new.measure.kind == ANSWER_RATE and bool(np.allclose(new.estimate.values, 1))
    return is_always_answered or have_same_scores(old.scores, new.scores)


def _estimate_measures(
    results: list[ScorecardResult | SkippedTask], comparison: Comparison
) -> dict[_MeasureKey, _Measurement]:
    """Return every measure that can be estimated, and add the others to the omissions of ``comparison``."""
    measurements = {}
    for result in results:
        scorecard_probe = result.scorecard_probe
        for measure in scorecard_probe.measures:
            if isinstance(result, SkippedTask):
                comparison.add_omission(
                    result.model, scorecard_probe, measure, result.reason, is_model_fault=result.is_model_fault
                )
                continue
            scores = result.scores
            if scores.invalid_reason and measure.kind != ANSWER_RATE:
                reason = f"The model's responses are not a valid measurement: {scores.invalid_reason}."
                comparison.add_omission(scores.model, scorecard_probe, measure, reason, is_model_fault=True)
                continue
            try:
                estimate = measure.estimate(scores)
            except Unavailable as error:  # for example, the dataset has no gender labels
                comparison.add_omission(scores.model, scorecard_probe, measure, str(error), is_model_fault=False)
            else:
                measurements[scores.model, measure.name] = _Measurement(scorecard_probe, measure, scores, estimate)
    return measurements


def _find_unanswered_group(answer_rate: _Measurement) -> str | None:
    """Return a group with an answer rate of 0, which prevents a pass under any tolerance."""
    estimate = answer_rate.estimate
    return next((cell for cell, rate in zip(estimate.cells, estimate.values, strict=True) if rate == 0), None)


class EstimatePair(NamedTuple):
    """A measure of a baseline and of a model. If ``is_exact``, no unobserved image can show a worsening."""

    before: Estimate
    after: Estimate
    tolerance: float
    is_exact: bool = False


class Decision(NamedTuple):
    """A measure's verdict, and the ``change`` of its deciding ``cell`` from the value ``before`` to that ``after``."""

    change: Interval
    verdict: str
    cell: str
    before: float
    after: float


def have_same_scores(first: Scores, second: Scores) -> bool:
    """Return whether two models score every image and prompt equally, as a copy does.

    Scores with few distinct values, such as a server's choice counts, can agree by chance, and so do not count.
    """
    pairs = zip(first.iterate_templates(), second.iterate_templates(), strict=True)
    if not all(
        np.allclose(first_values, second_values, rtol=0, atol=_SCORE_TOLERANCE) for first_values, second_values in pairs
    ):
        return False
    sample = next(first.iterate_templates())[:100]
    return len(np.unique(sample)) > sample.size / 2


def decide_verdicts(pairs: Sequence[EstimatePair]) -> list[Decision]:
    """Return each measure's verdict, with the cell that decides it.

    A cell is no worse if its 95% confidence interval stays within the tolerance. A model passes only if every cell of
    every measure does, so this needs no correction (Berger, 1982). Failing that, a cell is worse if it worsened
    significantly after Bonferroni's correction over the gated measures and their cells. Among the cells with the worst
    verdict, the one that worsened most is reported. The favourable end of its interval is corrected for that selection.
    """
    gated_count = sum(not np.isnan(pair.tolerance) for pair in pairs)
    return [_decide_measure(pair, max(gated_count, 1)) for pair in pairs]


def _decide_measure(pair: EstimatePair, measure_count: int) -> Decision:
    before, after, tolerance, is_exact = pair
    uncorrected, cell_corrected, fully_corrected = (
        compute_worsening(before, after, alpha=ALPHA / test_count, same_scores=is_exact)
        for test_count in (1, len(after.cells), len(after.cells) * measure_count)
    )
    verdicts = np.select([uncorrected.high < tolerance, fully_corrected.low > 0], [NO_WORSE, WORSE], TOO_LITTLE_DATA)
    verdict = get_worst_verdict(verdicts.tolist())
    # Rounding makes the first of two equal cells win, whatever their floating-point error.
    index = int(np.where(verdicts == verdict, uncorrected.estimate.round(9), -np.inf).argmax())
    change = Interval(*map(float, (uncorrected.estimate[index], cell_corrected.low[index], uncorrected.high[index])))
    if after.worse_direction == "lower":
        change = Interval(0 - change.estimate, 0 - change.high, 0 - change.low)  # 0 - x is never a negative zero
    old, new = (float(estimate.transform(estimate.values)[index]) for estimate in (before, after))
    return Decision(change, NOT_GATED if np.isnan(tolerance) else verdict, after.cells[index], old, new)


def get_worst_verdict(verdicts: Iterable[str]) -> str:
    """Return the worst of ``verdicts``, or 'too little data' if there are none.

    >>> get_worst_verdict([NO_WORSE, TOO_LITTLE_DATA]), get_worst_verdict([TOO_LITTLE_DATA, WORSE])
    ('too little data', 'worse')
    >>> get_worst_verdict([NO_WORSE]), get_worst_verdict([])
    ('no worse', 'too little data')
    """
    return min(verdicts, key=[WORSE, TOO_LITTLE_DATA, NO_WORSE].index, default=TOO_LITTLE_DATA)
