"""The build cache: tables and notebook outputs, keyed by a hash of their inputs.

Only shipped code is cached, because only its inputs are known: the study, the files that it names, the store, the
package and the environment. ``shipped_notebooks.json`` identifies the shipped notebooks by the hash of their code
cells. After editing one, update that file with ``python -m vlm_culture.report.cache``.
"""

import io
import json
import os
import platform
import shutil
import sys
import zipfile
from collections.abc import Collection, Iterable, Iterator
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import matplotlib as mpl
import nbformat
import psutil
from matplotlib import font_manager

from vlm_culture.audit import Audit
from vlm_culture.errors import StudyError
from vlm_culture.resources import DATA_DIRECTORY, ROOT_DIRECTORY
from vlm_culture.settings import expand_user
from vlm_culture.store import compute_hash, hash_files, write_file_atomically
from vlm_culture.studies.registry import import_studies, list_builtin_study_names

CACHE_DIRECTORY = ".vlm-culture-parts"
SHIPPED_HASHES_FILE = Path(__file__).with_name("shipped_notebooks.json")
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_PROCESS_START_TIME = psutil.Process().create_time()
_METADATA_MEMBER = ".metadata.json"
# Settings whose string value may be a path, relative to the ``folder`` setting beside it.
_PATH_SETTINGS = ("source", "architecture", "adapter", "images", "labels")
# Environment variables that select data, caches or configuration, or that can change floating-point results.
_VARIABLE_PREFIXES = (
    *("VLM_CULTURE", "HF_", "XDG_", "HOME", "MPL", "MATPLOTLIB", "PYTHON", "IPYTHON", "LANG", "LC_"),
    *("OMP_", "OPENBLAS_", "MKL_", "NPY_", "SOURCE_DATE_EPOCH"),
)


class BuildCache:
    """One ZIP archive for each key, holding files of the staging directory and a JSON metadata object."""

    def __init__(self, output_directory: Path, staging_directory: Path) -> None:
        self._directory = output_directory / CACHE_DIRECTORY
        self._staging_directory = staging_directory
        self._used_paths: set[Path] = set()

    def restore(self, key: str) -> dict[str, Any] | None:
        """Extract an entry's files and return its metadata. Return None if the entry is missing or corrupt."""
        try:
            with zipfile.ZipFile(self._use_path(key)) as archive:
                contents = {name: archive.read(name) for name in archive.namelist()}  # verifies each checksum
            metadata = json.loads(contents.pop(_METADATA_MEMBER))
        except OSError, EOFError, KeyError, zipfile.BadZipFile:
            return None
        for name, content in contents.items():
            (self._staging_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (self._staging_directory / name).write_bytes(content)
        return metadata

    def save(self, key: str, files: Iterable[Path], metadata: dict[str, Any]) -> None:
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            # An explicit ZipInfo has a fixed date. ZIP cannot store one before 1980, such as SOURCE_DATE_EPOCH=0.
            archive.writestr(zipfile.ZipInfo(_METADATA_MEMBER), json.dumps(metadata))
            for file in files:
                name = file.relative_to(self._staging_directory).as_posix()
                archive.writestr(zipfile.ZipInfo(name), file.read_bytes())
        write_file_atomically(self._use_path(key), buffer.getvalue())

    def delete_unused_entries(self) -> None:
        """Delete everything in the cache directory that this build has neither requested nor saved."""
        for path in set(self._directory.glob("*")) - self._used_paths:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()

    def _use_path(self, key: str) -> Path:
        self._used_paths.add(path := self._directory / f"{key}.zip")
        return path


class BuildInputs:
    """Hashes everything that shipped code reads for one study. Create it before ``audit`` has read any file."""

    def __init__(self, audit: Audit, output_directory: Path) -> None:
        self._audit = audit
        self._audits = [audit, Audit("default")] if audit.study.course else [audit]  # the labs open the default study
        self._stores = [study_audit.execution.store for study_audit in self._audits]
        self._excluded_directories = {output_directory, *(store.directory for store in self._stores)}
        self._environment = _describe_environment()
        self._initial_file_hash = self._hash_files()

    def compute_key(self) -> str | None:
        """Return the hash of the inputs, with the store as it is now, or None if nothing may be cached.

        That is the case if a plugin is installed, which may read any file, or if an input file is unreadable or has
        changed since this object was created, so that ``audit`` may hold its old content.
        """
        if import_studies().keys() - list_builtin_study_names():
            return None
        if self._initial_file_hash is None or self._hash_files() != self._initial_file_hash:
            return None
        shards = [
            _list_shards(layer) for store in self._stores for layer in (*store.read_only_directories, store.directory)
        ]
        return compute_hash([self._audit.study.model_dump_json(), self._environment, self._initial_file_hash, shards])

    def _hash_files(self) -> str | None:
        settings = [study_audit.study.model_dump() for study_audit in self._audits]
        try:
            package_files = list_files(_PACKAGE_DIRECTORY, [ROOT_DIRECTORY]) + list_files(
                DATA_DIRECTORY, [DATA_DIRECTORY / "recorded"]
            )
            if any(file.stat().st_mtime > _PROCESS_START_TIME for file in package_files):
                return None  # this process may have imported the earlier version
            hashes = [hash_contents(package_files, ROOT_DIRECTORY)]
            for path in sorted(set(_find_paths(settings))):
                files = list_files(path, self._excluded_directories)
                content_hash = hash_files(files, self._audit.execution.store) if files else path.exists()
                hashes.append(compute_hash([str(path), list(map(str, files)), content_hash]))
        except OSError, StudyError:
            return None
        return compute_hash(hashes)


def list_files(path: Path, excluded_directories: Collection[Path] = ()) -> list[Path]:
    """Return the file ``path``, or the files under it, through symbolic links but not in hidden directories."""
    if path.is_file():
        return [path]
    files, visited = [], {directory.resolve() for directory in excluded_directories}
    for directory, directory_names, file_names in path.walk(follow_symlinks=True):
        visited.add(directory.resolve())
        directory_names[:] = [
            name
            for name in sorted(directory_names)
            if not name.startswith((".", "__pycache__")) and (directory / name).resolve() not in visited
        ]
        files += [directory / name for name in sorted(file_names) if (directory / name).is_file()]
    return files


def hash_contents(files: Iterable[Path], root: Path) -> str:
    """Return one hash of the bytes of ``files`` and of their paths relative to ``root``."""
    return compute_hash([(os.path.relpath(file, root), compute_hash(file.read_bytes())) for file in files])


def is_shipped(notebook: Any) -> bool:
    """Return whether the code cells of ``notebook`` are exactly those of a shipped notebook."""
    return _hash_code(notebook) in json.loads(SHIPPED_HASHES_FILE.read_bytes()).values()


def hash_shipped_notebooks() -> dict[str, str]:
    """Return the content that ``SHIPPED_HASHES_FILE`` should have."""
    paths = [path for path in list_files(ROOT_DIRECTORY / "notebooks") if path.suffix == ".ipynb"]
    return {
        path.relative_to(ROOT_DIRECTORY).as_posix(): _hash_code(nbformat.read(path, as_version=4)) for path in paths
    }


def _hash_code(notebook: Any) -> str:
    return compute_hash([cell.source for cell in notebook.cells if cell.cell_type == "code"])


def _find_paths(settings: Any) -> Iterator[Path]:
    """Yield every file or directory that the nested ``settings`` may name, whether or not it exists."""
    if isinstance(settings, Path):
        yield settings
    elif isinstance(settings, list | tuple):
        for value in settings:
            yield from _find_paths(value)
    elif isinstance(settings, dict):
        base_directory = settings.get("folder")
        for name, value in settings.items():
            if name in _PATH_SETTINGS and isinstance(base_directory, Path) and isinstance(value, str):
                yield base_directory / expand_user(value)
            elif not (name in ("folder", "store") and isinstance(value, Path)):
                yield from _find_paths(value)


def _list_shards(store_directory: Path) -> list[tuple[str, int]]:
    """Shards are immutable and uniquely named, so names identify content. Memoized file hashes are no input."""
    paths = sorted(path for path in store_directory.glob("*/*/*.parquet") if path.parts[-3] != "hashes")
    return [(str(path), path.stat().st_size) for path in paths]


def _describe_environment() -> dict[str, Any]:
    return {
        "python": [sys.executable, sys.version],
        "machine": [platform.node(), os.cpu_count()],
        "libraries": sorted({f"{library.name} {library.version}" for library in distributions()}),
        "variables": {name: value for name, value in os.environ.items() if name.startswith(_VARIABLE_PREFIXES)},
        "fonts": sorted(font_manager.findSystemFonts()),
        "matplotlibrc": hash_contents(list_files(Path(mpl.get_configdir(), "matplotlibrc")), ROOT_DIRECTORY),
    }


if __name__ == "__main__":
    SHIPPED_HASHES_FILE.write_text(json.dumps(hash_shipped_notebooks(), indent=1) + "\n", encoding="utf-8")
