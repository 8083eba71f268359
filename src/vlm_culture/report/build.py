"""Builds a study's book in a staging directory, so that a failed build leaves the previous book in place."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import yaml
from sphinx.util.console import strip_colors

from vlm_culture.audit import Audit
from vlm_culture.errors import StudyError
from vlm_culture.models.protocols import InMemoryModelEntry
from vlm_culture.progress import log
from vlm_culture.report import artifacts, contents, labs, publishing
from vlm_culture.report.artifacts import STUDY_FILE
from vlm_culture.report.cache import BuildCache, BuildInputs, list_files
from vlm_culture.report.execution import NotebookExecutor, sanitize_title
from vlm_culture.report.explorer import write_explorer
from vlm_culture.report.parameters import has_study_parameter, set_parameters
from vlm_culture.store import compute_hash
from vlm_culture.studies.operations import measure
from vlm_culture.studies.overview import collect_tables
from vlm_culture.studies.study_file import load_study

_OUTPUTS = ("html", "notebooks", "tables", "figures", STUDY_FILE)
_EXPLORER_DIRECTORY = ".explorer"  # holds the explorer's files until the HTML directory exists
_MACHINE_SETTINGS = {"store", "data_dir", "folder", "measure"}
_CUSTOM_STUDY_COMMENT = f"the path of a study file; a build writes {STUDY_FILE} to its output directory"


def build(audit: Audit, out: str | os.PathLike[str] = "_build") -> Path:
    """Measure what the store is missing, and build the study's book.

    Parameters
    ----------
    audit
        The study. Its models must be saved, not in memory.
    out
        The output directory, which receives ``html``, ``notebooks``, ``tables`` and ``figures``.

    Returns
    -------
    Path
        The book's ``index.html``.
    """
    output_directory = Path(out).resolve()
    source_directory = contents.find_source_directory(audit)
    _validate_output_directory(output_directory, source_directory)
    if any(isinstance(entry, InMemoryModelEntry) for entry in audit.study.models):
        raise StudyError(
            "A book needs models that are saved, because its notebooks run in other processes. "
            "Save the model, and pass its directory."
        )
    audit = Audit(audit.study)  # the caller's may hold results of files that have changed since
    inputs = BuildInputs(audit, output_directory)
    measure(audit)  # also resolves Hub branches and queries servers, and records their state in the store
    with publishing.create_temporary_directory(output_directory) as temporary_directory:
        staging_directory, finished_directory = temporary_directory / "book", temporary_directory / "finished"
        for directory in (staging_directory / "figures", staging_directory / "tables", finished_directory):
            directory.mkdir(parents=True)
        cache = BuildCache(output_directory, staging_directory)
        _stage_tables(audit, inputs, cache, staging_directory)
        book_contents = contents.select_contents(audit)
        _stage_notebooks(audit, book_contents, inputs, cache, source_directory, staging_directory)
        _stage_sources(audit, book_contents, source_directory, staging_directory)
        _unlink_dropped_pages(book_contents, staging_directory)
        _set_study_for_downloads(audit, staging_directory)
        _run_jupyter_book(staging_directory)
        _add_downloads(book_contents, source_directory, staging_directory)
        _set_study_for_output_directory(staging_directory)
        for name in _OUTPUTS:
            (staging_directory / name).rename(finished_directory / name)
        publishing.publish_files(finished_directory, output_directory)
        cache.delete_unused_entries()
    return output_directory / "html" / "index.html"


def _validate_output_directory(output_directory: Path, source_directory: Path) -> None:
    """Fail before any work if the build would overwrite the sources, or a user's file whose name is known already."""
    ancestors = (output_directory, *output_directory.parents)
    if output_directory == source_directory or any(
        source_directory / name in ancestors for name in contents.BOOK_SOURCES
    ):
        raise StudyError(f"{output_directory} holds the book's sources. Choose another --out.")
    names = [STUDY_FILE, "html/index.html", *publishing.read_manifest(output_directory)]
    for table in collect_tables():
        names += [f"{prefix}tables/{table}.{suffix}" for prefix in ("", "html/") for suffix in ("csv", "tex")]
    for file in contents.list_source_files(source_directory, "book", "notebooks"):
        names.append(f"html/{file.with_suffix('.html').as_posix()}")
        if file.suffix == ".ipynb":
            names.append(file.as_posix())
    publishing.check_conflicts(output_directory, names)


def _stage_tables(audit: Audit, inputs: BuildInputs, cache: BuildCache, staging_directory: Path) -> None:
    """Write the study, its tables and the explorer, or restore them from the cache."""
    artifacts.write_study(audit, staging_directory)
    input_hash, manifest = inputs.compute_key(), audit.execution.manifest
    key = compute_hash(["tables", input_hash, manifest.notices])
    if input_hash and (metadata := cache.restore(key)):
        log.info("Reusing the cached tables")
        artifacts.attach_tables(audit, staging_directory)
        for notice in metadata["notices"]:
            manifest.add_notice(notice)
        return
    artifacts.write_tables(audit, staging_directory)
    write_explorer(audit, staging_directory / _EXPLORER_DIRECTORY)
    if input_hash and inputs.compute_key() == input_hash:
        names = (artifacts.RESULTS_DIRECTORY, "tables", _EXPLORER_DIRECTORY)
        files = [file for name in names for file in list_files(staging_directory / name)]
        cache.save(key, files, {"notices": manifest.notices})


def _stage_notebooks(
    audit: Audit,
    book_contents: contents.BookContents,
    inputs: BuildInputs,
    cache: BuildCache,
    source_directory: Path,
    staging_directory: Path,
) -> None:
    input_hash = inputs.compute_key()
    executor = NotebookExecutor(
        source_directory, staging_directory, cache, input_hash, audit.execution.manifest.notices
    )
    try:
        executor.write_pages(book_contents.notebooks)
    finally:  # after a failure, the next build need not repeat the notebooks that succeeded
        if inputs.compute_key() == input_hash:
            executor.cache_outputs()


def _stage_sources(
    audit: Audit, book_contents: contents.BookContents, source_directory: Path, staging_directory: Path
) -> None:
    for name in contents.list_source_files(source_directory, "book", "notebooks"):
        if name.suffix != ".ipynb" and (name.parts[0] == "book" or name.suffix in (".md", ".png", ".jpg", ".svg")):
            contents.copy_file(source_directory / name, staging_directory / name)
    config = yaml.safe_load((source_directory / "_config.yml").read_bytes())
    config["title"] = sanitize_title(audit.study.title)
    (staging_directory / "_config.yml").write_text(yaml.safe_dump(config), encoding="utf-8")
    (staging_directory / "_toc.yml").write_text(yaml.safe_dump(book_contents.toc), encoding="utf-8")


def _unlink_dropped_pages(book_contents: contents.BookContents, staging_directory: Path) -> None:
    """Remove the links to pages that this study cannot fill, which would fail the build."""
    for path in (staging_directory / "book").rglob("*.md"):
        page_path = path.relative_to(staging_directory).with_suffix("").as_posix()
        markdown = path.read_text(encoding="utf-8")
        path.write_text(contents.unlink_dropped_pages(markdown, page_path, book_contents.dropped_pages), "utf-8")
    for page_path in book_contents.notebooks:
        path = staging_directory / f"{page_path}.ipynb"
        notebook = nbformat.read(path, as_version=4)
        for cell in notebook.cells:
            if cell.cell_type == "markdown":
                cell.source = contents.unlink_dropped_pages(cell.source, page_path, book_contents.dropped_pages)
        nbformat.write(notebook, path)


def _run_jupyter_book(staging_directory: Path) -> None:
    """Write ``html`` from scratch. An incremental Sphinx build would keep old menus and miss broken links."""
    log.info("Building the pages")
    # With -c, the working directory is on sys.path, so Sphinx finds a book's own extensions.
    program = "from jupyter_book.cli.main import main; main()"
    command = [sys.executable, "-c", program, "build", ".", "-W", "--keep-going", "-q"]
    process = subprocess.run(command, cwd=staging_directory, capture_output=True, encoding="utf-8", errors="replace")
    if process.returncode:
        errors = [line for line in strip_colors(process.stderr).splitlines() if re.search("WARNING|ERROR|Error", line)]
        raise StudyError("Jupyter Book failed:\n" + "\n".join(errors[:10]).replace(f"{staging_directory}{os.sep}", ""))
    (staging_directory / "_build" / "html").rename(staging_directory / "html")
    shutil.rmtree(staging_directory / "html" / "reports", ignore_errors=True)


def _add_downloads(book_contents: contents.BookContents, source_directory: Path, staging_directory: Path) -> None:
    html_directory = staging_directory / "html"
    for name in ("tables", "figures"):
        shutil.copytree(staging_directory / name, html_directory / name)
    if (staging_directory / _EXPLORER_DIRECTORY).exists():
        shutil.copytree(staging_directory / _EXPLORER_DIRECTORY, html_directory, dirs_exist_ok=True)
    lab_pages = [page_path for page_path in book_contents.notebooks if page_path.startswith(labs.COURSE_PREFIX)]
    labs.write_downloads([source_directory / f"{page_path}.ipynb" for page_path in lab_pages], html_directory / "labs")


def _set_study_for_downloads(audit: Audit, staging_directory: Path) -> None:
    """Make the notebooks that the pages show, and offer for download, run from any directory.

    The default study is passed by name. Any other is not published, because its settings hold local paths.
    """
    settings, default = (study.model_dump(exclude=_MACHINE_SETTINGS) for study in (audit.study, load_study("default")))
    study, comment = ("default", "") if settings == default else (STUDY_FILE, _CUSTOM_STUDY_COMMENT)
    for path in (staging_directory / "notebooks").rglob("*.ipynb"):
        _set_study(path, study, comment)


def _set_study_for_output_directory(staging_directory: Path) -> None:
    """Make the notebooks in the output directory open the build's study file."""
    for path in (staging_directory / "notebooks").rglob("*.ipynb"):
        _set_study(path, (staging_directory / STUDY_FILE).relative_to(path.parent, walk_up=True).as_posix())


def _set_study(notebook_path: Path, study: str, comment: str = "") -> None:
    notebook = nbformat.read(notebook_path, as_version=4)
    if has_study_parameter(notebook):
        set_parameters(notebook, {"study": study}, comment)
        nbformat.write(notebook, notebook_path)
