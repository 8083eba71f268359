"""Applies a measure to each model's sampled or scored values, and selects the method that a verdict rests on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from vlm_culture.answers import IMAGE, TEXT_ONLY, Answers
from vlm_culture.errors import Unavailable
from vlm_culture.measures.contexts import ContextMeans
from vlm_culture.measures.headings import compute_profiles
from vlm_culture.measures.intervals import ALPHA
from vlm_culture.measures.resampling import DRAW_COUNT
from vlm_culture.measures.tables import add_q_values
from vlm_culture.scores import Scores
from vlm_culture.studies.steps import IfAvailable, Step
from vlm_culture.studies.values.scoring import ScorePair, ValueScores

SCORED, SAMPLED = "scored", "sampled"
NO_VALUES = "no response here gave a value"
MIN_CONTEXT_COUNT = 3  # for a rank correlation

type ModelOutput = Answers | ValueScores  # of one model, in one context type
type Measure = Callable[..., pd.DataFrame]


def prepend_columns(rows: pd.DataFrame, **columns: Any) -> pd.DataFrame:
    return rows.assign(**columns)[[*columns, *rows.columns]]


def tabulate(
    outputs: Sequence[ModelOutput | ScorePair], measure: Measure, *arguments: Any, **options: Any
) -> pd.DataFrame:
    """Apply a measure to each model's output in each context type, and concatenate the results.

    Parameters
    ----------
    outputs : sequence of Answers, ValueScores or ScorePair
        An output for which ``measure`` raises Unavailable is skipped, unless all are.
    measure : callable
        Takes one output, then ``arguments`` and ``options``, and returns a DataFrame.

    Returns
    -------
    DataFrame
        With ``model`` and ``context_type`` first, and with ``heading`` renamed to ``foundation``.
    """
    frames = []
    last_error = Unavailable("This table requires responses that list values, in the contexts that it compares.")
    for output in outputs:
        try:
            rows = measure(output, *arguments, **options)
        except Unavailable as error:
            last_error = error
            continue
        if len(rows):
            frames.append(prepend_columns(rows, model=output.model, context_type=output.context_type))
    if not frames:
        raise last_error
    return pd.concat(frames, ignore_index=True).rename(columns={"heading": "foundation"})


def apply_to_values(measure: Measure) -> Measure:
    """Adapt a measure of Answers or Scores to a ModelOutput. Scores have no list ``length``, so it is dropped."""

    def measure_values(output: ModelOutput, *arguments: Any, **options: Any) -> pd.DataFrame:
        if isinstance(output, Answers):
            return measure(output, *arguments, **options)
        return measure(output.values, *arguments, **options).drop(columns="length", errors="ignore")

    return measure_values


def apply_to_modes(measure: Measure) -> Measure:
    """Adapt a measure that takes a ``mode`` to run with the image and text-only, skipping a mode that has no data."""

    def measure_modes(output: ModelOutput, *arguments: Any, **options: Any) -> pd.DataFrame:
        frames = []
        for mode in (IMAGE, TEXT_ONLY):
            try:
                rows = measure(output, *arguments, mode=mode, **options)
            except Unavailable:
                continue
            if len(rows):
                frames.append(prepend_columns(rows, mode=mode))
        return pd.concat(frames) if frames else pd.DataFrame()

    return measure_modes


def apply_to_races(measure: Measure) -> Measure:
    """Adapt a measure of Answers to run on each depicted race's responses to images."""

    def measure_races(answers: Answers, *arguments: Any, **options: Any) -> pd.DataFrame:
        responses = answers.select()
        races = sorted(set(responses.labels["race"].unique()) - {""})
        if not races:
            raise Unavailable("This table requires the depicted person's race, which the labels do not give.")
        return pd.concat(
            prepend_columns(measure(responses.select(race=race), *arguments, **options), race=race) for race in races
        )

    return measure_races


def mark_significant(rows: pd.DataFrame, within: list[str], condition: pd.Series | bool = True) -> pd.DataFrame:
    """Add ``q`` for each family of ``within``, and ``clear``: q < 0.05, an interval exists and ``condition`` holds.

    Every count of significant results, in a sentence or a verdict, is a count of ``clear``.
    """
    rows = add_q_values(rows, within)
    return rows.assign(clear=(rows["q"] < ALPHA) & rows["low"].notna() & condition)


def compute_exact_shares(text_only: Scores, headings: pd.Series) -> tuple[ContextMeans, list[str]]:
    """Return text-only shares and the heading names. Nothing is sampled, so every draw equals the estimate."""
    profile = compute_profiles(text_only, headings)
    shares, counts = profile.shares / 100, np.ones(profile.shares.shape, int)
    draws = np.broadcast_to(shares, (DRAW_COUNT, *shares.shape))
    return ContextMeans(list(profile.images["context"]), shares, draws, counts, counts, 0 * draws), profile.names


@dataclass(frozen=True, eq=False, kw_only=True)
class MethodSelection(Step):
    """A step that selects a method for each model. ``sampled`` gives the same rows by the paper's method alone."""

    sampled: Step


def select_method_rows(scored: pd.DataFrame | None, sampled: pd.DataFrame | None) -> pd.DataFrame:
    """Return each model's ``scored`` rows, or its ``sampled`` rows if it has none, with a column ``method``."""
    frames = [] if scored is None else [scored.assign(method=SCORED)]
    if sampled is not None:
        is_scored_model = sampled["model"].isin(() if scored is None else scored["model"])
        frames.append(sampled[~is_scored_model].assign(method=SAMPLED))
    if not frames:
        raise Unavailable("This table requires sampled or scored values in the contexts that it compares.")
    return pd.concat([rows for rows in frames if len(rows)], ignore_index=True)


def prefer_scored(scored: Step, sampled: Step) -> MethodSelection:
    """Return a step with each model's scored rows, or its sampled rows if it has none. No result affects the choice."""
    return MethodSelection(select_method_rows, [IfAvailable(scored), IfAvailable(sampled)], sampled=sampled)


def restrict_to_sampled(assessment: Step) -> Step:
    """Return the step that runs the same function on the sampled lists, wherever ``assessment`` selects a method."""

    def substitute_source(source: Step) -> Step:
        return source.sampled if isinstance(source, MethodSelection) else source

    dependencies = [
        IfAvailable(substitute_source(source.step)) if isinstance(source, IfAvailable) else substitute_source(source)
        for source in assessment.reads
    ]
    return Step(assessment.function, dependencies)


def is_scored(row: Any) -> bool:
    return row.get("method") == SCORED
