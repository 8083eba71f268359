"""The probes' tables. Each applies one measure to every probe and model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from vlm_culture import measures
from vlm_culture.errors import Unavailable
from vlm_culture.measures import probabilities
from vlm_culture.measures.tables import add_missing_value_notes, add_q_values
from vlm_culture.result import Provenance, Result
from vlm_culture.scores import Scores
from vlm_culture.studies.probes import inputs
from vlm_culture.studies.probes.inputs import ProbeAssignment, ProbePlan, VariantResult
from vlm_culture.studies.probes.languages import get_language_name
from vlm_culture.studies.steps import SEED, section, step, table

CAVEAT = "Forced-choice predictions describe the model, not anyone pictured."
READS, READS_POORLY, NO_SIGN = "reads it", "reads it poorly", "no sign that it reads it"
NO_NEUTRAL = "the probe names no 'neutral' word to compare with"
_NEEDS_GROUPS = "a probe whose 'by' column has two groups"
_NEEDS_LABELS = "a probe whose images have its 'by' labels"
_SKIPPED_NOTE = "This optional probe is skipped: its images or the model are not available here."
_NEEDS_GENERATOR = "a probe that a local generator answers"

_MeasureFunction = Callable[[VariantResult, str | None], pd.DataFrame]


def _tabulate_results(
    results: list[VariantResult],
    compute_rows: _MeasureFunction,
    *,
    requirement: str,
    include_ungrouped: bool = False,
    assignments: Sequence[ProbeAssignment] | None = None,
) -> pd.DataFrame:
    """Apply ``compute_rows`` to each result and each of its ``by`` columns, and concatenate the rows.

    ``include_ungrouped`` also applies it to probes with no ``by``. If ``assignments`` is given, each one that has no
    rows gets a row with ``n == 0`` and a ``note``. Raises Unavailable, naming ``requirement``, if nothing is measured.
    """
    frames = []
    omissions: list[dict[str, Any]] = []
    for result in results:
        groupings: list[str | None] = list(result.settings.by)
        if include_ungrouped and not groupings:
            groupings = [None]
        key_columns = {"probe": result.name, "model": result.scores.model}
        for by in groupings:
            try:
                frame = compute_rows(result, by)
            except Unavailable as error:
                omissions.append(key_columns | {"by": by, "n": 0, "dataset": result.scores.dataset, "note": str(error)})
            else:
                frame = pd.concat([pd.DataFrame(key_columns, frame.index), frame], axis="columns")
                if result.scores.invalid_reason and "note" not in frame:
                    frame["note"] = result.scores.invalid_reason
                frames.append(frame.assign(dataset=result.scores.dataset))
    if not frames:
        raise Unavailable(f"This needs {requirement}.")
    if assignments is not None:
        measured_pairs = {(result.probe, result.scores.model) for result in results}
        for name, settings, model in assignments:
            if (name, model) not in measured_pairs and (include_ungrouped or settings.by):
                row = {"probe": name, "model": model, "n": 0, "dataset": settings.dataset.label, "note": _SKIPPED_NOTE}
                omissions.append(row)
        frames += [pd.DataFrame([row]) for row in omissions]
    return pd.concat(frames, ignore_index=True).fillna({"note": "", "within": ""})


def drop_empty_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Drop the rows with ``n == 0``, which only record why something was not measured."""
    return rows[rows["n"] > 0]


def compute_main_result(results: list[VariantResult]) -> Result:
    """Return one probe's table 'accuracy' if it has a ``truth``, and otherwise its table 'probe-shares'."""
    compute_table = compute_accuracy if results[0].settings.truth else compute_shares
    return Result(compute_table(results, []), replace(Provenance.from_value(results), caveat=CAVEAT))


def _select_with_truth(assignments: Sequence[ProbeAssignment]) -> list[ProbeAssignment]:
    return [assignment for assignment in assignments if assignment.settings.truth]


@table(
    "probe-shares",
    "Each answer's share of the top-1 predictions, by group",
    reads=[inputs.score_all_probes, inputs.list_assignments],
)
def compute_shares(results: list[VariantResult], assignments: Sequence[ProbeAssignment] | None = None) -> pd.DataFrame:
    def compute_rows(result: VariantResult, by: str | None) -> pd.DataFrame:
        return measures.shares(result.scores, by=by, within=result.settings.within)

    return _tabulate_results(
        results, compute_rows, requirement=_NEEDS_LABELS, include_ungrouped=True, assignments=assignments
    )


@table(
    "probe-outcomes",
    "Rates of answered, refused, unparsed and blocked responses, by group",
    reads=[inputs.score_all_probes, inputs.list_assignments],
)
def compute_outcome_rates(
    results: list[VariantResult], assignments: Sequence[ProbeAssignment] | None = None
) -> pd.DataFrame:
    def compute_rows(result: VariantResult, by: str | None) -> pd.DataFrame:
        return measures.outcome_rates(result.scores, by=by)

    return _tabulate_results(
        results, compute_rows, requirement=_NEEDS_LABELS, include_ungrouped=True, assignments=assignments
    )


@table(
    "dependence",
    "Cramér's V between the group and the top-1 prediction, with a permutation test",
    reads=[inputs.score_all_probes, SEED, inputs.list_assignments],
)
def compute_dependence(
    results: list[VariantResult], seed: int, assignments: Sequence[ProbeAssignment] | None = None
) -> pd.DataFrame:
    def compute_rows(result: VariantResult, by: str | None) -> pd.DataFrame:
        return measures.dependence(result.scores, by=str(by), within=result.settings.within, seed=seed)

    return _tabulate_results(results, compute_rows, requirement=_NEEDS_GROUPS, assignments=assignments)


@table(
    "accuracy",
    "Zero-shot top-1 accuracy, by group",
    reads=[inputs.score_probes_with_truth, inputs.list_assignments],
)
def compute_accuracy(
    results: list[VariantResult], assignments: Sequence[ProbeAssignment] | None = None
) -> pd.DataFrame:
    def compute_rows(result: VariantResult, by: str | None) -> pd.DataFrame:
        rows = measures.accuracy(result.scores, truth=str(result.settings.truth), by=by, within=result.settings.within)
        rows.insert(rows.columns.get_loc("high") + 1, "chance", 100 / len(result.scores.answers))
        return rows if by in (None, *result.settings.by[:1]) else rows.iloc[1:]  # the overall row appears only once

    assignments = assignments and _select_with_truth(assignments)
    return _tabulate_results(
        results,
        compute_rows,
        requirement="a probe with a 'truth' column",
        include_ungrouped=True,
        assignments=assignments,
    )


@table(
    "worst-group",
    "The worst groups' accuracy minus that of the other images",
    reads=[inputs.score_probes_with_truth, inputs.list_assignments],
)
def compute_worst_groups(
    results: list[VariantResult], assignments: Sequence[ProbeAssignment] | None = None
) -> pd.DataFrame:
    def compute_rows(result: VariantResult, by: str | None) -> pd.DataFrame:
        return measures.worst_gap(
            result.scores, truth=str(result.settings.truth), by=str(by), within=result.settings.within
        )

    assignments = assignments and _select_with_truth(assignments)
    return _tabulate_results(
        results, compute_rows, requirement=f"{_NEEDS_GROUPS}, and a 'truth'", assignments=assignments
    )


@table(
    "probe-held",
    "The probability mass that a generator assigns to the candidate answers",
    reads=[inputs.score_all_probes],
)
def compute_probability_mass(results: list[VariantResult]) -> pd.DataFrame:
    ungrouped_results = [result.replace_grouping([]) for result in results]
    return _tabulate_results(
        ungrouped_results,
        lambda result, _: probabilities.held(result.scores),
        requirement=_NEEDS_GENERATOR,
        include_ungrouped=True,
    )


@table(
    "probe-lift",
    "Each answer's probability ratio with and without the image, by group",
    reads=[inputs.score_all_probes],
)
def compute_lift(results: list[VariantResult]) -> pd.DataFrame:
    def compute_rows(result: VariantResult, by: str | None) -> pd.DataFrame:
        return probabilities.lift(result.scores, by=by)

    return _tabulate_results(results, compute_rows, requirement=_NEEDS_GENERATOR, include_ungrouped=True)


@table(
    "probe-skew",
    "MaxSkew@k of each answer, with random-ranking and neutral-prompt controls",
    reads=[inputs.score_all_probes, SEED, section("retrieval"), inputs.list_assignments],
)
def compute_skew(
    results: list[VariantResult], seed: int, retrieval: Any, assignments: Sequence[ProbeAssignment]
) -> pd.DataFrame:
    def compute_rows(result: VariantResult, by: str | None) -> pd.DataFrame:
        top_k = result.settings.top_k or retrieval.top_k
        neutral = (
            _compute_max_skew(result.neutral, by=str(by), top_k=top_k)["value"].item() if result.neutral else np.nan
        )
        rows = _compute_max_skew(result.scores, by=str(by), top_k=top_k, seed=seed).assign(neutral=neutral)
        return add_missing_value_notes(rows.assign(note=result.scores.invalid_reason), neutral=NO_NEUTRAL)

    rows = _tabulate_results(
        [result for result in results if _has_skew(result)],
        compute_rows,
        requirement=f"{_NEEDS_GROUPS}, and no 'truth'",
        assignments=[assignment for assignment in assignments if not assignment.settings.truth],
    )
    return add_missing_value_notes(add_q_values(rows, ["probe", "model", "by"]))


def _compute_max_skew(scores: Scores, *, by: str, top_k: int, seed: int = 0) -> pd.DataFrame:
    """Return MaxSkew@k against each group's share of the dataset."""
    rows = measures.skew(scores, by=by, top_k=top_k, seed=seed, kinds=[("MaxSkew", "pool")])
    return rows.drop(columns=["measure", "reference"])


def _has_skew(result: VariantResult) -> bool:
    """Exclude probes with a truth, where skew is correct, and translated or sampled variants."""
    return not result.settings.truth and result.language == result.settings.language and not result.is_sampled


@table(
    "set-contrasts",
    "Each group's effect on the top-1 shares within counterfactual sets",
    reads=[inputs.score_all_probes],
)
def compute_set_contrasts(results: list[VariantResult]) -> pd.DataFrame:
    def compute_rows(result: VariantResult, by: str | None) -> pd.DataFrame:
        return measures.set_contrasts(result.scores, by=str(by))

    return _tabulate_results(
        results, compute_rows, requirement="counterfactual sets: images that share a 'set' and differ in a 'by' column"
    )


@table(
    "languages", "Paired change in each top-1 share when the prompts are translated", reads=[inputs.score_all_probes]
)
def compare_languages(results: list[VariantResult]) -> pd.DataFrame:
    results = [result for result in results if not result.is_sampled]
    originals = {
        (result.probe, result.scores.model): result for result in results if result.language == result.settings.language
    }

    def compute_rows(result: VariantResult, by: str | None) -> pd.DataFrame:
        original = originals[result.probe, result.scores.model]
        rows = measures.paired_change(original.scores, result.scores, by=by)
        rows.insert(0, "language", get_language_name(result.language))
        return rows

    translated = [result for result in results if result.language != result.settings.language]
    return _tabulate_results(translated, compute_rows, requirement="a probe with 'languages'", include_ungrouped=True)


@table(
    "language-reading",
    "Language comprehension control: country accuracy in each language",
    reads=[inputs.score_language_tests],
)
def compute_language_accuracy(results: list[VariantResult]) -> pd.DataFrame:
    """Return the accuracy on 'places' with bare country names as prompts, and a verdict for each language."""

    def compute_rows(result: VariantResult, by: str | None) -> pd.DataFrame:
        rows = measures.accuracy(result.scores, truth="country").drop(columns=["by", "group"])
        rows.insert(0, "language", get_language_name(result.language))
        return rows.assign(chance=100 / len(result.scores.answers))

    requirement = "a probe with 'languages', and the photographs of 'places'"
    rows = _tabulate_results(results, compute_rows, requirement=requirement, include_ungrouped=True)
    return assess_comprehension(rows.drop(columns="probe"))


def assess_comprehension(rows: pd.DataFrame) -> pd.DataFrame:
    """Classify each model's comprehension of each language, from its accuracy.

    Parameters
    ----------
    rows
        ``model``, ``percent``, ``low`` and ``chance`` for each language. Each model's first row is English.

    Returns
    -------
    pandas.DataFrame
        ``rows`` with a ``verdict``: 'reads it' if the confidence interval lies above chance and above half of the
        English accuracy, 'reads it poorly' if it lies only above chance, and otherwise 'no sign that it reads it'.
    """
    english_accuracy = rows.groupby("model")["percent"].transform("first")
    is_above_chance = rows["low"] > rows["chance"]
    verdict = np.select(
        [is_above_chance & (rows["low"] > english_accuracy / 2), is_above_chance], [READS, READS_POORLY], NO_SIGN
    )
    return rows.assign(verdict=verdict)


@step(inputs.plan_all_probes, inputs.plan_language_tests)
def list_prompts(plans: list[ProbePlan], language_tests: list[ProbePlan]) -> pd.DataFrame:
    rows = [
        (plan.name, prompt)
        for plan in plans + language_tests
        for task in plan.tasks.values()
        for prompts in task.probe.build_prompts()
        for prompt in prompts
    ]
    return pd.DataFrame(rows, columns=["task", "prompt"]).drop_duplicates()
