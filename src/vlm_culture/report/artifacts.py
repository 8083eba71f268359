"""The files through which a build passes its study and its precomputed tables to the notebooks' processes."""

from functools import partial
from pathlib import Path

import pandas as pd
from pydantic import TypeAdapter

from vlm_culture.audit import Audit
from vlm_culture.errors import Unavailable
from vlm_culture.figures.exports import to_csv
from vlm_culture.figures.latex import to_latex
from vlm_culture.figures.tables import describe_marks, format_cells
from vlm_culture.progress import track_progress
from vlm_culture.result import Provenance, Result
from vlm_culture.studies.overview import OVERVIEW_TABLES, collect_tables
from vlm_culture.studies.study_file import create_settings_model

STUDY_FILE = "study.json"
RESULTS_DIRECTORY = ".tables"
BOOK_ROOT = "@book-root@"  # placeholder in URLs, which the build replaces with each page's relative path to the root
_PROVENANCE_ADAPTER = TypeAdapter(Provenance)


def write_study(audit: Audit, staging_directory: Path) -> None:
    (staging_directory / RESULTS_DIRECTORY).mkdir(parents=True)
    (staging_directory / STUDY_FILE).write_text(audit.study.model_dump_json(indent=1), encoding="utf-8")


def write_tables(audit: Audit, staging_directory: Path) -> None:
    """Compute each public table once. Write it as Parquet for the notebooks, and as CSV and LaTeX for download."""
    tables = [
        table for study in audit.list_active_studies() for table in study.tables if not table.is_private
    ] + OVERVIEW_TABLES
    results, downloads = staging_directory / RESULTS_DIRECTORY, staging_directory / "tables"
    with track_progress("tables", len(tables)) as advance:
        for table in tables:
            try:
                result = audit.get_table_result(table)
            except Unavailable as error:
                (results / f"{table.name}.txt").write_text(str(error), encoding="utf-8")
            else:
                result.table.to_parquet(results / f"{table.name}.parquet")
                (results / f"{table.name}.json").write_bytes(_PROVENANCE_ADAPTER.dump_json(result.provenance))
                (downloads / f"{table.name}.csv").write_bytes(to_csv(result.table).encode())
                cells = format_cells(result.table)
                sentences = [f"{table.description}.", describe_marks(cells), result.provenance.format_caption()]
                latex = to_latex(cells, " ".join(filter(None, sentences)))
                (downloads / f"{table.name}.tex").write_bytes(latex.encode())
            advance(1)


def find_staging_directory(study: str) -> Path | None:
    """Return the staging directory if ``study`` is the study file of a running build, and otherwise None."""
    path = Path(study)
    return path.parent if path.name == STUDY_FILE and (path.parent / RESULTS_DIRECTORY).is_dir() else None


def open_audit(staging_directory: Path) -> Audit:
    """Open the staged study, with its precomputed tables."""
    audit = Audit(create_settings_model().model_validate_json((staging_directory / STUDY_FILE).read_bytes()))
    audit.execution.queries_servers = False  # the build has queried them
    attach_tables(audit, staging_directory)
    return audit


def attach_tables(audit: Audit, staging_directory: Path) -> None:
    """Make ``audit`` read the staged tables instead of computing them."""
    results = staging_directory / RESULTS_DIRECTORY
    for name, table in collect_tables().items():
        if (results / f"{name}.txt").exists() or (results / f"{name}.json").exists():
            audit.register_loader(table, partial(_read_result, name, results))


def _read_result(name: str, directory: Path) -> Result:
    if (directory / f"{name}.txt").exists():
        raise Unavailable((directory / f"{name}.txt").read_text(encoding="utf-8"))
    provenance = _PROVENANCE_ADAPTER.validate_json((directory / f"{name}.json").read_bytes())
    return Result(pd.read_parquet(directory / f"{name}.parquet"), provenance)
