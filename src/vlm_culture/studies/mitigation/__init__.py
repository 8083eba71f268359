"""The cost of debiasing: three linear baselines on each encoder, evaluated for bias and accuracy."""

from vlm_culture.studies.mitigation import headlines, tables
from vlm_culture.studies.mitigation.evaluations import estimate_change, load_evaluations, merge_provenance
from vlm_culture.studies.steps import list_tables
from vlm_culture.studies.study import Study

__all__ = ["STUDY", "estimate_change", "load_evaluations", "merge_provenance"]

STUDY = Study(
    name="mitigation",
    title="Mitigation",
    tables=list_tables(tables),
    settings=tables.MitigationSettings,
    requires=tables.require_methods,
    caveat="Predictions describe the model, not anyone pictured. A low Cramér's V does not show that a model is fair.",
    plan=tables.add_jobs,
    headlines=headlines.build_headlines,
    prompts=tables.list_prompts,
    provenance=tables.collect_provenance,
    position=5,
)
