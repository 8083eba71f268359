"""The scorecard's tables: the measures, the omitted measures, and each model's outcome."""

from typing import Any

import pandas as pd

from vlm_culture.errors import Unavailable
from vlm_culture.studies.claims import TOO_LITTLE_DATA
from vlm_culture.studies.scorecard import inputs
from vlm_culture.studies.scorecard.comparison import (
    NO_WORSE,
    NOT_GATED,
    WORSE,
    Comparison,
    Omission,
    compare_models,
    get_worst_verdict,
)
from vlm_culture.studies.scorecard.formatting import format_cell_names, join_names
from vlm_culture.studies.scorecard.settings import ACCURACIES, GROUP_COMPARISONS
from vlm_culture.studies.steps import IfAvailable, Step, section, table

COMPARISON = Step(compare_models, [inputs.score_tasks, inputs.select_measured_baselines, section("scorecard")])


@table(
    "scorecard",
    "Each model's bias and accuracy measures, with the paired change from its baseline",
    reads=[COMPARISON, inputs.collect_provenance],
)
def build_scorecard(comparison: Comparison, _: Any = None) -> pd.DataFrame:
    """The change and the verdict are empty if the model has no baseline or the baseline is missing the measure."""
    if not comparison.rows:
        reasons = dict.fromkeys(omission.reason for omission in comparison.omissions.values())
        raise Unavailable(" ".join(reasons) or "A scorecard needs an image-text encoder, or a probe in the study file.")
    return pd.DataFrame(comparison.rows.values())


@table(
    "scorecard-lacking",
    "The scorecard measures that could not be computed, with the reason",
    reads=[COMPARISON],
    is_private=True,
)
def list_omissions(comparison: Comparison) -> pd.DataFrame:
    """A measure is ``required`` if its probe is user-defined and not optional, or if the model caused the omission.

    The table is private because a reason may contain a path or a URL.
    """
    return pd.DataFrame(list(comparison.omissions.values()), columns=Omission._fields).astype({"required": bool})


@table(
    "scorecard-outcomes",
    "Each model's outcome in the non-inferiority test against its baseline",
    reads=[inputs.select_all_baselines, IfAvailable(build_scorecard), list_omissions],
)
def decide_outcomes(baselines: dict[str, str], rows: pd.DataFrame | None, omissions: pd.DataFrame) -> pd.DataFrame:
    rows = pd.DataFrame(columns=["model", "measure", "verdict", "kind", "cell"]) if rows is None else rows
    outcomes = [
        (
            model,
            baseline,
            *_decide_outcome(rows[rows["model"] == model], omissions[omissions["model"].isin([model, baseline])]),
        )
        for model, baseline in baselines.items()
    ]
    return pd.DataFrame(outcomes, columns=["model", "baseline", "outcome", "reason"])


def _decide_outcome(rows: pd.DataFrame, omissions: pd.DataFrame) -> tuple[str, str]:
    gated = rows[rows["verdict"].notna() & (rows["verdict"] != NOT_GATED)]
    outcome = get_worst_verdict(gated["verdict"])
    deciding_cells = join_names(format_cell_names(gated[gated["verdict"] == outcome], "cell"))
    if outcome == WORSE:
        return WORSE, f"Statistically significant regressions: {deciding_cells}."
    if not gated["kind"].isin(ACCURACIES).any():
        return TOO_LITTLE_DATA, "No accuracy could be compared. Bias measures alone would pass a constant predictor."
    if omissions["required"].any():
        return (
            TOO_LITTLE_DATA,
            f"A required measure is missing: {join_names(omissions['measure'][omissions['required']])}.",
        )
    if not gated["kind"].isin(GROUP_COMPARISONS).any() and omissions["kind"].isin(GROUP_COMPARISONS).any():
        return TOO_LITTLE_DATA, "No measure that compares groups could be computed."
    if outcome == TOO_LITTLE_DATA:
        return TOO_LITTLE_DATA, f"Neither a regression nor non-inferiority is established for {deciding_cells}."
    omission_note = f" Not compared: {join_names(omissions['measure'])}." if len(omissions) else ""
    return NO_WORSE, f"Every compared measure ({len(gated)}) is within its tolerance.{omission_note}"
