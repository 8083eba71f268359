"""User-defined probes, from a study file or from ``vlm-culture ask``."""

from vlm_culture.studies.probes import headlines, inputs, pages, tables
from vlm_culture.studies.probes.inputs import load_all_probes, load_language_tests, load_probe
from vlm_culture.studies.probes.languages import get_language_name
from vlm_culture.studies.probes.pages import list_shared_probes
from vlm_culture.studies.probes.settings import ProbesSection
from vlm_culture.studies.probes.tables import assess_comprehension
from vlm_culture.studies.steps import list_tables
from vlm_culture.studies.study import Study

__all__ = [
    "STUDY",
    "assess_comprehension",
    "get_language_name",
    "list_shared_probes",
    "load_all_probes",
    "load_language_tests",
    "load_probe",
]

STUDY = Study(
    name="probes",
    title="Extensions: other probes",
    tables=list_tables(tables),
    settings=ProbesSection,
    requires=inputs.select_study_models,
    caveat=tables.CAVEAT,
    plan=inputs.add_jobs,
    verify=inputs.verify_results,
    headlines=headlines.build_headlines,
    prompts=tables.list_prompts,
    provenance=inputs.score_all_probes,
    pages=pages.list_pages,
    own_pages=["book/explore"],
    views=pages.build_views,
    position=3,
)
