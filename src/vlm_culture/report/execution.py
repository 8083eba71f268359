"""Executes the book's notebooks with papermill, or restores their outputs from the cache, and stages them."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from html import escape
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager

from vlm_culture.errors import StudyError
from vlm_culture.progress import track_progress
from vlm_culture.report.artifacts import BOOK_ROOT, RESULTS_DIRECTORY, STUDY_FILE
from vlm_culture.report.cache import BuildCache, hash_contents, is_shipped, list_files
from vlm_culture.report.parameters import INJECTED_TAG, PARAMETERS_TAG, has_study_parameter, set_parameters
from vlm_culture.store import compute_hash
from vlm_culture.studies.study import NotebookPage

_MAX_KERNELS = 4
_PARAMETER_PROMPTS = {"code_prompt_show": "Show parameters", "code_prompt_hide": "Hide parameters"}
# Page links each file that it saves.
_SAVED_FILE_URL = re.compile(rf'="{BOOK_ROOT}((?:figures|tables/shown|tables/rows)/[^"]+)"')


class NotebookExecutor:
    """Writes executed notebooks to ``staging_directory``.

    Parameters
    ----------
    source_directory
        The book's sources, where relative notebook paths start.
    staging_directory
        The book under construction. It must already hold the study and its tables.
    cache
        The source of reusable outputs.
    input_hash
        The result of ``BuildInputs.compute_key``. With None, every notebook is executed.
    notices
        Messages about stored results that replace missing files, shown on each page that takes the study.
    """

    def __init__(
        self,
        source_directory: Path,
        staging_directory: Path,
        cache: BuildCache,
        input_hash: str | None,
        notices: Sequence[str] = (),
    ) -> None:
        self._source_directory, self._staging_directory = source_directory, staging_directory
        self._cache, self._input_hash, self._notices = cache, input_hash, notices
        self._tables_hash = hash_contents(list_files(staging_directory / RESULTS_DIRECTORY), staging_directory)
        self._new_outputs: dict[str, Any] = {}

    def write_pages(self, pages: Mapping[str, NotebookPage]) -> None:
        """Write each page under its path in the book, with several kernels at a time."""
        pool = ThreadPoolExecutor(min(os.process_cpu_count() or 1, _MAX_KERNELS))
        try:
            with track_progress("notebooks", len(pages)) as advance:
                futures = [pool.submit(self._write_page, page_path, page) for page_path, page in pages.items()]
                for future in as_completed(futures):
                    future.result()
                    advance(1)
        finally:
            pool.shutdown(cancel_futures=True)

    def cache_outputs(self) -> None:
        """Save the outputs of the shipped notebooks that were executed, with the files that they wrote."""
        for key, executed in self._new_outputs.items():
            names = {
                name for data in _get_html_outputs(executed) for name in _SAVED_FILE_URL.findall(data["text/html"])
            }
            self._cache.save(key, [self._staging_directory / name for name in sorted(names)], executed)

    def _write_page(self, page_path: str, page: NotebookPage) -> None:
        notebook_path = self._source_directory / page.notebook
        notebook = nbformat.read(notebook_path, as_version=4)
        is_cacheable = self._input_hash is not None and is_shipped(notebook)
        notebook.cells = [cell for cell in notebook.cells if set(_get_tags(cell)).isdisjoint(page.excluded_tags)]
        if page.title:  # Markdown reads a character reference as text, never as markup
            heading = re.sub(r"[^\w\s]|_", lambda match: f"&#{ord(match[0])};", sanitize_title(page.title))
            notebook.cells[0].source = "\n".join([f"# {heading}", *notebook.cells[0].source.splitlines()[1:]])
        takes_study = has_study_parameter(notebook)
        if page.unavailable_reason:
            notebook.cells = [notebook.cells[0], _create_notice_cell("Not shown.", page.unavailable_reason)]
        else:
            # Only code cells are executed and hashed, so editing the prose executes nothing.
            code = nbformat.from_dict(notebook | {"cells": list(filter(_is_code, notebook.cells))})
            executed = self._get_outputs(code, page_path, page, notebook_path.parent, is_cacheable=is_cacheable)
            _clean_outputs(executed, page_path)
            notebook.cells, notebook.metadata = _merge_prose(executed.cells, notebook.cells), executed.metadata
            if takes_study or page.parameters:  # otherwise papermill has injected nothing
                set_parameters(notebook, page.parameters)
        if self._notices and takes_study:
            notebook.cells.insert(1, _create_notice_cell("Taken from the store.", " ".join(self._notices)))
        output_path = self._staging_directory / f"{page_path}.ipynb"
        output_path.parent.mkdir(parents=True, exist_ok=True)
        nbformat.write(notebook, output_path)

    def _get_outputs(
        self, code: Any, page_path: str, page: NotebookPage, working_directory: Path, *, is_cacheable: bool
    ) -> Any:
        parameters = dict(page.parameters)
        if has_study_parameter(code):
            parameters["study"] = str(self._staging_directory / STUDY_FILE)
        if not is_cacheable:
            return _execute_notebook(code, parameters, working_directory, page_path)
        # A matplotlibrc or a module in the kernel's working directory affects shipped code too.
        local_files = [path for path in sorted(working_directory.iterdir()) if path.is_file()]
        local_hash = hash_contents([path for path in local_files if path.suffix != ".ipynb"], working_directory)
        cells = [(cell.get("id"), cell.source, cell.metadata) for cell in code.cells]
        key = compute_hash(
            [self._input_hash, self._tables_hash, local_hash, cells, code.metadata, repr(page.parameters)]
        )
        if (executed := self._cache.restore(key)) is None:
            executed = self._new_outputs[key] = _execute_notebook(code, parameters, working_directory, page_path)
        return nbformat.from_dict(executed)  # a copy, so the cached outputs keep their BOOK_ROOT placeholders


def sanitize_title(title: str) -> str:
    """Remove the characters that the theme does not escape everywhere."""
    return " ".join(re.sub(r'[<>&"{}]', "", title).split())


class _CurrentPythonKernelManager(AsyncKernelManager):
    """Starts this interpreter's kernel. An installed kernel spec may belong to another environment."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))

    async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
        await super().start_kernel(**options, stderr=subprocess.DEVNULL)  # errors in cells arrive as messages


def _execute_notebook(notebook: Any, parameters: dict[str, Any], working_directory: Path, page_path: str) -> Any:
    notebook.metadata["kernelspec"] = {"name": "python3", "display_name": "Python 3", "language": "python"}
    try:
        return papermill.execute_notebook(
            notebook,
            None,
            parameters=parameters,
            progress_bar=False,
            request_save_on_cell_execute=False,
            resources={"metadata": {"path": str(working_directory)}},  # papermill's `cwd` is not thread-safe
            kernel_manager_class=_CurrentPythonKernelManager,
        )
    except papermill.PapermillExecutionError as error:
        message = f"{page_path}.ipynb failed in cell {error.exec_count}: {error.ename}: {error.evalue}"
        raise StudyError(message) from None


def _clean_outputs(notebook: Any, page_path: str) -> None:
    """Remove the local paths that papermill and warnings leave, and make links relative to the page."""
    relative_root = "../" * page_path.count("/")
    notebook.metadata.pop("papermill", None)
    for cell in notebook.cells:
        for name in ("papermill", "execution"):
            cell.metadata.pop(name, None)
        if PARAMETERS_TAG in _get_tags(cell):
            cell.metadata.setdefault("mystnb", _PARAMETER_PROMPTS)
        cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    for data in _get_html_outputs(notebook):
        data["text/html"] = data["text/html"].replace(f'="{BOOK_ROOT}', f'="{relative_root}')


def _merge_prose(executed_cells: list[Any], source_cells: list[Any]) -> list[Any]:
    """Return ``source_cells`` with each code cell replaced by its executed version, plus papermill's injected cell."""
    cells, remaining = [], list(executed_cells)
    for cell in source_cells:
        if _is_code(cell):
            while remaining and INJECTED_TAG in _get_tags(remaining[0]):
                cells.append(remaining.pop(0))
            if INJECTED_TAG not in _get_tags(cell):
                cells.append(remaining.pop(0))
        else:
            cells.append(cell)
    return cells + remaining


def _create_notice_cell(label: str, text: str) -> Any:
    html = f"<p><b>{label}</b> {escape(' '.join(text.split()))}</p>"
    return nbformat.v4.new_markdown_cell(html, id=re.sub(r"\W", "-", label))


def _get_html_outputs(notebook: Any) -> list[Any]:
    return [output.data for cell in notebook.cells for output in cell.outputs if "text/html" in output.get("data", {})]


def _get_tags(cell: Any) -> list[str]:
    return cell.metadata.get("tags", [])


def _is_code(cell: Any) -> bool:
    return cell.cell_type == "code"
