"""The scorecard: a few measures of bias and accuracy, each compared with the model's baseline."""

from vlm_culture.studies.scorecard import inputs, tables
from vlm_culture.studies.scorecard.formatting import UNITS_NOTE, describe_outcomes, format_scorecard, plot_scorecard
from vlm_culture.studies.scorecard.settings import ScorecardSettings
from vlm_culture.studies.steps import list_tables
from vlm_culture.studies.study import Study

__all__ = ["STUDY", "UNITS_NOTE", "describe_outcomes", "format_scorecard", "plot_scorecard"]

STUDY = Study(
    name="scorecard",
    title="Comparison with the baseline",
    tables=list_tables(tables),
    settings=ScorecardSettings,
    requires=inputs.require_comparison,
    sums_up=["retrieval", "probes"],
    caveat="Predictions describe the model, not anyone pictured. Passing does not show that a model is fair.",
    plan=inputs.add_jobs,
    prompts=inputs.list_prompts,
    provenance=inputs.collect_provenance,
    position=4,
)
