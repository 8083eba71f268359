"""The tables that combine every active study, and the lookup of tables by name."""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import version

import pandas as pd

from vlm_culture.errors import StudyError, Unavailable, suggest_name
from vlm_culture.result import Provenance
from vlm_culture.studies.registry import import_studies
from vlm_culture.studies.run import StudyRunner
from vlm_culture.studies.steps import RUN, Table, table

_ANALYSIS_LIBRARIES = ("vlm-culture", "numpy", "pandas", "scipy", "statsmodels", "matplotlib", "jupyter-book")


def _concatenate_study_rows(runner: StudyRunner, field_name: str, study_column: str) -> pd.DataFrame:
    """Concatenate the rows of each active study's step ``field_name``, with the study's name in ``study_column``."""
    frames = []
    for study in runner.list_active_studies():
        step = getattr(study, field_name)
        rows = runner.get_if_available(step) if step else None
        if rows is not None and len(rows):
            frames.append(pd.DataFrame(rows).copy())
            frames[-1].insert(0, study_column, study.name)
    if not frames:
        raise Unavailable(f"No active study has {field_name}.")
    return pd.concat(frames, ignore_index=True)


@table("prompts", "Every prompt of the active studies", reads=[RUN])
def tabulate_prompts(runner: StudyRunner) -> pd.DataFrame:
    return _concatenate_study_rows(runner, "prompts", "study")


@table("claims", "A computed verdict for each claim of the papers", reads=[RUN])
def tabulate_claims(runner: StudyRunner) -> pd.DataFrame:
    return _concatenate_study_rows(runner, "claims", "paper")


@table("headlines", "The main findings, with a line for each model", reads=[RUN])
def tabulate_headlines(runner: StudyRunner) -> pd.DataFrame:
    return _concatenate_study_rows(runner, "headlines", "paper")


@table("coverage", "The models and data behind each table and figure of the papers", reads=[RUN])
def tabulate_coverage(runner: StudyRunner) -> pd.DataFrame:
    return _concatenate_study_rows(runner, "coverage", "paper")


@table("provenance", "Models, revisions, data, seeds and versions", reads=[RUN])
def tabulate_provenance(runner: StudyRunner) -> pd.DataFrame:
    steps = [study.provenance for study in runner.list_active_studies() if study.provenance]
    provenance = Provenance.from_value([runner.get_if_available(step) for step in steps])
    rows = [("study", "seed", str(runner.study.seed))]
    rows += [(model.name, key, value) for model in provenance.models for key, value in model.details]
    rows += [("data", dataset.name, dataset.description) for dataset in provenance.datasets]
    rows += [("data", "source", source) for source in provenance.sources]
    rows += [("study", "method", method) for method in provenance.methods]
    rows += [("study", "taken from the store", notice) for notice in runner.execution.manifest.notices]
    rows += [("analysis", library, version(library)) for library in _ANALYSIS_LIBRARIES]
    return pd.DataFrame(rows, columns=["subject", "what", "value"]).drop_duplicates(ignore_index=True)


OVERVIEW_TABLES = [tabulate_prompts, tabulate_claims, tabulate_headlines, tabulate_coverage, tabulate_provenance]


@cache
def collect_tables(*study_names: str) -> dict[str, Table]:
    """Return, by name, the tables of the studies ``study_names`` (by default all) and the overview tables."""
    study_tables = [definition for study in import_studies(*study_names).values() for definition in study.tables]
    tables: dict[str, Table] = {}
    for definition in [*study_tables, *OVERVIEW_TABLES]:
        if definition.name in tables:
            raise StudyError(f"Two installed studies define a table named '{definition.name}'.")
        tables[definition.name] = definition
    return tables


def find_table(name: str, study_names: Sequence[str] = ()) -> Table:
    """Return the table ``name`` from ``collect_tables``, or raise StudyError with the closest names."""
    tables = collect_tables(*study_names)
    if name not in tables:
        raise StudyError(f"There is no table '{name}'. {suggest_name(name, tables)}")
    return tables[name]
