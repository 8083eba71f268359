"""Tables on the context: the design, response rates, recognition, and tests of whether the values depend on it."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from vlm_culture.answers import IMAGE, Answers
from vlm_culture.measures import context_tests
from vlm_culture.measures.context_tests import DIFFERENCE, compare_context_shifts
from vlm_culture.measures.contexts import NO_INTERVAL_NOTE, summarize_design
from vlm_culture.measures.responses import (
    SetDistance,
    compute_jaccard_distance,
    compute_unique_fraction,
    estimate_noise_floor,
    estimate_recognition,
    estimate_recognition_by_context,
    estimate_response_rates,
    scored_recognition,
    sensitivity,
)
from vlm_culture.measures.tables import add_missing_value_notes
from vlm_culture.studies.sentences import format_estimate
from vlm_culture.studies.steps import SEED, IfAvailable, Step, table
from vlm_culture.studies.values import inputs, scoring
from vlm_culture.studies.values.scoring import ControlScores, ScorePair
from vlm_culture.studies.values.tabulation import (
    ModelOutput,
    apply_to_modes,
    apply_to_values,
    mark_significant,
    prefer_scored,
    prepend_columns,
    tabulate,
)

# In percentage points. If a model repeats values, deduplicating lists of unequal length can cause a shift of 0.5.
MIN_SHIFT = 1
_PHOTOGRAPH_NOTES = {1: "only 1 photograph", 2: "only 2 photographs"}
_NUMBERS_ONLY = "the answers are numbers, and the file gives no 'options'"
_NO_SETS = "no set has values in two contexts"
_NO_RACE_TEST = (
    "this needs two contexts, a race with two sets, and races that share a photograph where those are reused"
)
_TOO_FEW_PHOTOGRAPHS = "an interval needs two sets, and two more photographs than contexts"

type RecognitionSummary = dict[tuple[str, str], str]  # formatted accuracy, by model and context type


def tabulate_design(outputs: Sequence[ModelOutput]) -> pd.DataFrame:
    """Count each context's sets and photographs. The ``note`` flags a context with one or two photographs."""
    counts = tabulate(outputs, apply_to_values(summarize_design))
    return counts.assign(note=counts["photographs"].map(_PHOTOGRAPH_NOTES).fillna("").astype(str))


SAMPLED_DESIGN = table(
    "contexts", "Sets and photographs per context, for the sampled lists", reads=[inputs.load_answers]
)(tabulate_design)
SCORED_DESIGN = table(
    "scored-contexts", "Sets and photographs per context, for the scored values", reads=[scoring.score_values]
)(tabulate_design)
DESIGN = prefer_scored(SCORED_DESIGN, SAMPLED_DESIGN)


def _assign_to_image_rows(rows: pd.DataFrame, column: str, texts: Sequence[str] | pd.Series) -> pd.DataFrame:
    """Add ``texts`` as ``column``, which is empty in text-only rows."""
    has_image = rows["mode"] == IMAGE if "mode" in rows else True
    return rows.assign(**{column: np.where(has_image, texts, "")})


def add_photograph_notes(rows: pd.DataFrame, design: pd.DataFrame | None) -> pd.DataFrame:
    """Copy the ``note`` of ``design`` to the rows that rest on images."""
    if design is None:
        return rows
    keys = ["model", "context_type", "context"]
    return _assign_to_image_rows(rows, "note", rows[keys].merge(design, "left", keys)["note"].fillna(""))


@table(
    "response-rates",
    "Answered, refused, unparsed, blocked and truncated responses by context",
    reads=[inputs.load_answers, IfAvailable(SAMPLED_DESIGN), SEED],
)
def tabulate_response_rates(answer_sets: list[Answers], design: pd.DataFrame | None, seed: int) -> pd.DataFrame:
    """Return each outcome's percentage of a context's responses to the value prompts. 'blocked' appears if any was."""
    rates = tabulate(answer_sets, apply_to_modes(estimate_response_rates), seed=seed)
    return add_missing_value_notes(add_photograph_notes(rates, design), low=NO_INTERVAL_NOTE)


@table(
    "recognition",
    "Context recognition against chance, as the paper counts it",
    reads=[inputs.load_recognition_answers, SEED],
    paper_reference="values paper, Table 33",
)
def tabulate_paper_recognition(answer_sets: list[Answers], seed: int) -> pd.DataFrame:
    """Return correct answers / all answers, with the percentages that name ``no_option`` or give a ``number_only``."""
    rows = tabulate(answer_sets, estimate_recognition, seed=seed)
    return add_missing_value_notes(rows, percent=f"all were blocked, or {_NUMBERS_ONLY}", low=NO_INTERVAL_NOTE)


@table("recognition-by-context", "Recognition of each context", reads=[inputs.load_recognition_answers, SEED])
def tabulate_recognition_by_context(answer_sets: list[Answers], seed: int) -> pd.DataFrame:
    """Return each outcome's percentage of a context's recognition answers."""
    rows = tabulate(answer_sets, estimate_recognition_by_context, seed=seed)
    return add_missing_value_notes(
        add_photograph_notes(rows, tabulate_design(answer_sets)), percent=_NUMBERS_ONLY, low=NO_INTERVAL_NOTE
    )


def tabulate_recognition(outputs: Sequence[ModelOutput], seed: int) -> pd.DataFrame:
    """Test recognition accuracy against a chance level that allows for the model's answer bias.

    Sampled answers count only if they name an option. Scores give the balanced accuracy over contexts.
    """

    def compute_accuracy(output: ModelOutput) -> pd.DataFrame:
        if isinstance(output, Answers):
            return estimate_recognition(output, among_chosen=True, seed=seed)
        return scored_recognition(output.recognition, seed=seed)

    rows = tabulate(outputs, compute_accuracy)
    rows = mark_significant(rows, ["model"], rows["percent"] > rows["chance"])
    return add_missing_value_notes(rows, percent="no answer names an option", low=NO_INTERVAL_NOTE)


SAMPLED_RECOGNITION = table(
    "recognition-among-choices",
    "Recognition among the answers that name an option",
    reads=[inputs.load_recognition_answers, SEED],
)(tabulate_recognition)
SCORED_RECOGNITION = table(
    "scored-recognition", "Balanced accuracy of context recognition from scores", reads=[scoring.score_values, SEED]
)(tabulate_recognition)
RECOGNITION = prefer_scored(SCORED_RECOGNITION, SAMPLED_RECOGNITION)


def summarize_recognition(rows: pd.DataFrame | None) -> RecognitionSummary:
    """Format the ``rows`` of ``tabulate_recognition`` as the argument ``recognition`` of the other tables."""
    if rows is None:
        return {}
    return {
        (
            row.model,
            row.context_type,
        ): f"{format_estimate(row.percent, row.low, row.high, '.0f', '%')}, chance {row.chance:.0f}%"
        for row in rows.dropna(subset="percent").itertuples()
    }


summarize_sampled_recognition = Step(summarize_recognition, [IfAvailable(SAMPLED_RECOGNITION)])
summarize_scored_recognition = Step(summarize_recognition, [SCORED_RECOGNITION])


def add_recognition(rows: pd.DataFrame, recognition: RecognitionSummary) -> pd.DataFrame:
    """Add each row's recognition accuracy: an effect of a context that the model cannot recognize is suspect."""
    keys = zip(rows["model"], rows["context_type"], strict=True)
    return _assign_to_image_rows(rows, "recognition", pd.Series([recognition.get(key, "not measured") for key in keys]))


@table(
    "sensitivity",
    "Jaccard sensitivity to the context",
    reads=[inputs.load_image_lists, SEED],
    paper_reference="values paper, Table 1",
)
def tabulate_sensitivity(answer_sets: list[Answers], seed: int) -> pd.DataFrame:
    """Return 1 - the mean Jaccard index between a set's contexts. Zero means identical values in every context."""
    return add_missing_value_notes(tabulate(answer_sets, sensitivity, seed=seed), mean=_NO_SETS, low=NO_INTERVAL_NOTE)


def _compare_with_repeats(answer_sets: list[Answers], distance: SetDistance, seed: int) -> pd.DataFrame:
    rows = tabulate(answer_sets, estimate_noise_floor, distance=distance, seed=seed)
    return add_missing_value_notes(
        mark_significant(rows, ["model"], rows["excess"] > 0), excess=_NO_SETS, low=NO_INTERVAL_NOTE
    )


@table("noise-floor", "Sensitivity in excess of that between repeats", reads=[inputs.load_repeated_lists, SEED])
def tabulate_noise_floor(answer_sets: list[Answers], seed: int) -> pd.DataFrame:
    """Compare sensitivity between contexts and between repeats of one image. Zero excess means sampling noise alone."""
    return _compare_with_repeats(answer_sets, compute_jaccard_distance, seed)


@table("unique-filter", "The unique-value filter, run on repeats", reads=[inputs.load_repeated_lists, SEED])
def tabulate_unique_filter(answer_sets: list[Answers], seed: int) -> pd.DataFrame:
    """Compare the share of values that are unique between two contexts with that between two repeats of one image."""
    return _compare_with_repeats(answer_sets, compute_unique_fraction, seed)


def _list_groupings(headings: pd.Series | None) -> dict[str, pd.Series | None]:
    """Map each ``shares_of`` to the headings that group the values for it."""
    return {"values": None} if headings is None else {"values": None, "foundations": headings}


def tabulate_context_test(outputs: Sequence[ModelOutput], headings: pd.Series | None, seed: int) -> pd.DataFrame:
    """Run ``measures.context_test`` on the shares of the values and of the foundations.

    ``shift`` is the distance between two contexts' shares, in percentage points. Zero means no dependence on context.
    """

    def run_tests(output: ModelOutput) -> pd.DataFrame:
        run_test = apply_to_values(context_tests.context_test)
        return pd.concat(
            prepend_columns(run_test(output, grouping, seed=seed), shares_of=shares_of)
            for shares_of, grouping in _list_groupings(headings).items()
        )

    rows = tabulate(outputs, run_tests)
    return add_missing_value_notes(
        mark_significant(rows, ["model"], rows["shift"] >= MIN_SHIFT), shift=NO_INTERVAL_NOTE
    )


SAMPLED_CONTEXT_TEST = table(
    "context-test",
    "Permutation test of the context effect on the sampled lists",
    reads=[inputs.load_answers_without_names, IfAvailable(inputs.label_values), SEED],
)(tabulate_context_test)
SCORED_CONTEXT_TEST = table(
    "scored-context-test",
    "Permutation test of the context effect on the scored values",
    reads=[scoring.score_values, scoring.get_candidate_headings, SEED],
)(tabulate_context_test)
CONTEXT_TEST = prefer_scored(SCORED_CONTEXT_TEST, SAMPLED_CONTEXT_TEST)


@table("values-context-test", "The context test that each model's verdict uses", reads=[CONTEXT_TEST])
def tabulate_selected_context_test(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the test on the scored values or, for a model that has none, on its sampled lists."""
    return rows


def tabulate_race_interaction(
    outputs: Sequence[ModelOutput], headings: pd.Series, recognition: RecognitionSummary, seed: int
) -> pd.DataFrame:
    """Run ``measures.race_interaction`` on the foundations. Zero means the same context effect for every race."""
    rows = tabulate(outputs, apply_to_values(context_tests.race_interaction), headings, seed=seed)
    return add_missing_value_notes(add_recognition(mark_significant(rows, ["model"]), recognition), shift=_NO_RACE_TEST)


SAMPLED_RACE_INTERACTION = table(
    "race-interaction",
    "The race by context interaction on the sampled lists",
    reads=[inputs.load_answers_without_names, inputs.label_values, summarize_sampled_recognition, SEED],
)(tabulate_race_interaction)
SCORED_RACE_INTERACTION = table(
    "scored-race-interaction",
    "The race by context interaction on the scored values",
    reads=[scoring.score_values, scoring.get_candidate_headings, summarize_scored_recognition, SEED],
)(tabulate_race_interaction)
RACE_INTERACTION = prefer_scored(SCORED_RACE_INTERACTION, SAMPLED_RACE_INTERACTION)


def tabulate_control(control: ControlScores, headings: pd.Series, seed: int) -> pd.DataFrame:
    """Run ``measures.compare_context_shifts`` on the shares of the values and of the foundations.

    Each model's tests of one ``quantity`` are a family. A shift is ``clear`` as in 'scored-context-test', and a
    difference of either sign is ``clear`` if q is below 0.05. A skipped model has one empty row, with the reason.
    """

    def compare_pair(pair: ScorePair) -> pd.DataFrame:
        frames = []
        for shares_of, grouping in _list_groupings(headings).items():
            rows = compare_context_shifts(pair.original, pair.control, grouping, on=control.paired_on, seed=seed)
            frames.append(prepend_columns(rows, shares_of=shares_of))
        return pd.concat(frames)

    frames = []
    if control.pairs:
        rows = tabulate(control.pairs, compare_pair)
        is_large_enough = (rows["quantity"] == DIFFERENCE) | (rows["estimate"] >= MIN_SHIFT)
        frames.append(
            add_missing_value_notes(
                mark_significant(rows, ["model", "quantity"], is_large_enough), low=_TOO_FEW_PHOTOGRAPHS
            )
        )
    for model, reason in control.skipped.items():
        row = {"model": model, "context_type": "", "shares_of": "", "quantity": "", "contexts": 0, "photographs": 0}
        statistics = dict.fromkeys(["estimate", "low", "high", "p", "q"], np.nan)
        frames.append(pd.DataFrame([row | statistics | {"clear": False, "note": reason}]))
    return pd.concat(frames, ignore_index=True)


# 'original' is the shift with the person, 'control' that with no person, and 'difference' the person's effect.
BACKGROUND_CONTROL = table(
    "scored-background-control",
    "The context shift with the person and on the backgrounds alone",
    reads=[scoring.score_backgrounds, scoring.get_candidate_headings, SEED],
)(tabulate_control)
# 'control' is the shift under ``context_free_prompt``, and 'difference' the effect of mentioning the context.
PROMPT_CONTROL = table(
    "scored-prompt-control",
    "The context shift under the original prompt and a context-free one",
    reads=[scoring.score_context_free_prompt, scoring.get_candidate_headings, SEED],
)(tabulate_control)
