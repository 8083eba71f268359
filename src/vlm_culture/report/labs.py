"""Generates the blank copies of the course's labs from their solutions, and opens them in JupyterLab."""

import json
import os
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

import nbformat

from vlm_culture.errors import StudyError
from vlm_culture.resources import ROOT_DIRECTORY

COURSE_PREFIX = "notebooks/course/"
ANSWER_PLACEHOLDER = "# Write your answer here."
_BOOK_ONLY_TAGS = {"instructor", "download"}
# From a file:// page, browsers display a linked notebook as text, but they do download a blob URL.
_DOWNLOAD_SCRIPT = """
addEventListener("DOMContentLoaded", () => {
  const copies = %s;
  for (const [name, text] of Object.entries(copies)) {
    for (const link of document.querySelectorAll(`a[download][href$="labs/${CSS.escape(name)}"]`)) {
      link.download = name;
      link.href = URL.createObjectURL(new Blob([text], { type: "application/x-ipynb+json" }));
    }
  }
});
"""


def create_blank_copy(solution_path: Path) -> str:
    """Return the notebook's JSON with ``solution`` cells emptied, ``check`` cells folded, and no book-only cell."""
    notebook = nbformat.read(solution_path, as_version=4)
    notebook.cells = [cell for cell in notebook.cells if _BOOK_ONLY_TAGS.isdisjoint(cell.metadata.get("tags", []))]
    for cell in notebook.cells:
        tags = cell.metadata.get("tags", [])
        if "solution" in tags:
            cell.source, cell.metadata = ANSWER_PLACEHOLDER, nbformat.NotebookNode()
        elif "check" in tags:
            cell.metadata = nbformat.from_dict({"jupyter": {"source_hidden": True}})
    return nbformat.writes(notebook) + "\n"


def write_downloads(solution_paths: Iterable[Path], directory: Path) -> None:
    """Write the blank copies that a book offers, with the script that downloads them."""
    copies = {path.name: create_blank_copy(path) for path in solution_paths}
    if copies:
        directory.mkdir(parents=True, exist_ok=True)
        for name, text in (copies | {"download.js": _DOWNLOAD_SCRIPT % json.dumps(copies)}).items():
            (directory / name).write_text(text, encoding="utf-8")


def write_labs(directory: Path) -> None:
    """Write the blank labs that are missing from ``directory``. An existing file may hold a student's work."""
    directory.mkdir(parents=True, exist_ok=True)
    for solution_path in sorted((ROOT_DIRECTORY / COURSE_PREFIX).glob("*.ipynb")):
        if not os.path.lexists(directory / solution_path.name):
            (directory / solution_path.name).write_text(create_blank_copy(solution_path), encoding="utf-8")


def open_in_jupyterlab(directory: Path) -> None:
    """Serve ``directory`` until the user stops JupyterLab."""
    if not find_spec("jupyterlab"):
        raise StudyError(
            f'The labs are in {directory}. To open them, run `pip install ".[course]"` in your clone, and try again.'
        )
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"  # prefer this interpreter's kernel to the user's other kernels
    from jupyterlab.labapp import LabApp

    LabApp.launch_instance([str(directory.resolve())])
