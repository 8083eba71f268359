"""A book's source files: copies them for a new project, and selects the pages that a study can fill."""

import os
import posixpath
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
import yaml

from vlm_culture.audit import Audit
from vlm_culture.errors import MissingResourceError, StudyError, Unavailable, suggest_name, summarize_error
from vlm_culture.resources import DATA_DIRECTORY, ROOT_DIRECTORY
from vlm_culture.studies.registry import import_studies
from vlm_culture.studies.study import NotebookPage

BOOK_SOURCES = ("_config.yml", "_toc.yml", "book", "notebooks")
_PAGE_LINK = re.compile(r"\[(?P<text>[^][]*)\]\((?P<target>[\w./-]+)\.(?:md|ipynb)(?:#[\w-]*)?\)")
_COURSE_PAGE = "book/course"
_REFERENCE_CAPTION = "Reference"  # generated pages are inserted before this part of the table of contents


@dataclass(frozen=True)
class BookContents:
    """The table of contents, and each notebook page by its path in the book."""

    toc: dict[str, Any]
    notebooks: dict[str, NotebookPage]
    dropped_pages: set[str]  # paths without a suffix


def init(folder: str | os.PathLike[str]) -> Path:
    """Create a project: a commented study file, and an editable copy of the book.

    Parameters
    ----------
    folder
        The project's directory. If any file would be overwritten, nothing is written.

    Returns
    -------
    Path
        The study file.
    """
    directory = Path(folder)
    sources = {directory / name: ROOT_DIRECTORY / name for name in list_source_files(ROOT_DIRECTORY, *BOOK_SOURCES)}
    sources[directory / "study.yml"] = DATA_DIRECTORY / "studies" / "template.yml"
    if existing_paths := [path for path in sources if os.path.lexists(path)]:
        raise StudyError(f"{existing_paths[0]} exists already, and init overwrites nothing. Choose another directory.")
    for destination, source in sources.items():
        copy_file(source, destination)
    return directory / "study.yml"


def list_source_files(directory: Path, *names: str) -> list[Path]:
    """Return the files at or under ``names``, relative to ``directory`` and without hidden ones."""
    paths = [path for name in names for path in [directory / name, *sorted((directory / name).rglob("*"))]]
    relative_paths = [path.relative_to(directory) for path in paths if path.is_file()]
    return [path for path in relative_paths if not any(component.startswith(".") for component in path.parts)]


def copy_file(source: Path, destination: Path) -> None:
    """Copy without permissions, so that a read-only installation gives editable files."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, destination)


def find_source_directory(audit: Audit) -> Path:
    """Return the study file's directory if it holds a book, and otherwise that of the shipped book."""
    directory = audit.study.folder
    return directory if directory and all((directory / name).exists() for name in BOOK_SOURCES) else ROOT_DIRECTORY


def select_contents(audit: Audit) -> BookContents:
    """Drop the pages that the study cannot fill, and add generated pages and the user's notebooks."""
    source_directory = find_source_directory(audit)
    toc, listed_pages = _read_toc(source_directory / "_toc.yml")
    active_studies = audit.list_active_studies()
    dropped_pages = {page for study in import_studies().values() for page in study.own_pages}
    dropped_pages -= {page for study in active_studies for page in study.own_pages}
    if not audit.study.course:
        dropped_pages.add(_COURSE_PAGE)

    notebooks = {}
    for path in sorted((source_directory / "notebooks").rglob("*.ipynb")):
        page_path = path.relative_to(source_directory).with_suffix("").as_posix()
        if "/." in page_path:
            continue
        try:
            _check_requirements(audit, path)
            notebooks[page_path] = NotebookPage(page_path, path)
        except MissingResourceError as error:
            notebooks[page_path] = NotebookPage(page_path, path, unavailable_reason=str(error))
        except Unavailable:
            dropped_pages.add(page_path)
    for part in toc["parts"]:
        part["chapters"] = [chapter for chapter in part["chapters"] if _get_page_path(chapter) not in dropped_pages]
    toc["parts"].append(_create_toc_part("Your notebooks", [page for page in notebooks if page not in listed_pages]))

    captions = [part.get("caption") for part in toc["parts"]]
    index = captions.index(_REFERENCE_CAPTION) if _REFERENCE_CAPTION in captions else len(captions)
    for study in reversed(active_studies):
        if study.pages:
            generated_pages = {f"notebooks/{study.name}/{page.name}": page for page in audit.get(study.pages)}
            toc["parts"].insert(index, _create_toc_part(study.title, list(generated_pages)))
            notebooks |= generated_pages
    toc["parts"] = [part for part in toc["parts"] if part["chapters"]]
    return BookContents(toc, notebooks, dropped_pages)


def unlink_dropped_pages(markdown: str, page_path: str, dropped_pages: set[str]) -> str:
    """Replace each link from ``page_path`` to one of ``dropped_pages`` with its text.

    >>> unlink_dropped_pages("[Labs](../course.md#a), [Files](files.md)", "book/manual/install", {"book/course"})
    'Labs, [Files](files.md)'
    """

    def replace_link(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(page_path), link["target"]))
        return link["text"] if target in dropped_pages else link[0]

    return _PAGE_LINK.sub(replace_link, markdown)


def _read_toc(path: Path) -> tuple[dict[str, Any], list[str]]:
    """Return the table of contents, and the paths of the pages that it lists."""
    try:
        toc = yaml.safe_load(path.read_bytes())
        return toc, [toc["root"], *(_get_page_path(chapter) for part in toc["parts"] for chapter in part["chapters"])]
    except (yaml.YAMLError, KeyError, TypeError, AttributeError) as error:
        raise StudyError(f"{path} needs a 'root' and 'parts' with 'chapters': {summarize_error(error)}") from error


def _get_page_path(chapter: dict[str, str]) -> str:
    return chapter.get("file", "").removesuffix(".ipynb")


def _create_toc_part(caption: str, page_paths: list[str]) -> dict[str, Any]:
    return {"caption": caption, "chapters": [{"file": page_path} for page_path in page_paths]}


def _check_requirements(audit: Audit, path: Path) -> None:
    """Raise Unavailable unless the ``study``, ``table`` and ``rows`` in the notebook's metadata are available."""
    try:
        requirements = nbformat.read(path, as_version=4).metadata.get("vlm_culture", {})
    except (ValueError, AttributeError) as error:
        raise StudyError(f"{path} is not a notebook: {summarize_error(error)}") from error
    if requirements.get("template"):
        raise Unavailable(f"{path.name} is a template for a study's generated pages.")
    if requirements.get("course") and not audit.study.course:
        raise Unavailable(f"{path.name} needs the setting `course: true`.")
    if "study" in requirements:
        study_name, studies = requirements["study"], import_studies()
        if study_name not in studies:
            raise StudyError(f"{path} needs the study '{study_name}'. {suggest_name(study_name, studies)}")
        audit.require_study(studies[study_name])
    if "table" in requirements:
        table = audit.table(requirements["table"])
        if "rows" in requirements and table.query(requirements["rows"]).empty:
            raise Unavailable(f"No row of the table '{requirements['table']}' matches `{requirements['rows']}`.")
