"""Tables derived from the surveys and lexicons in the data directory, whose files cannot be redistributed.

A derived table is keyed by the content hash of its source files. A separate record holds the content hash that a
study's data directory had, so that a run without the files can find its tables. The order of precedence is:

1. The files in the data directory.
2. If the data directory is missing, the content that this study last recorded for it.
3. The recorded layer, and then a store that was copied from a machine with the files.
"""

import filecmp
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from vlm_culture.datasets.layouts import is_hidden
from vlm_culture.errors import MissingResourceError, StudyError
from vlm_culture.measuring.context import ExecutionContext
from vlm_culture.result import Provenance, Result
from vlm_culture.store import (
    Spec,
    Store,
    compute_hash,
    compute_stat_hash,
    hash_files,
    migration,
    require_unmodified_files,
)

_KIND = "derived"
_NO_FILES_HASH = ""  # recorded for a data directory that does not contain the source


@dataclass(frozen=True)
class ReferenceSource:
    """A survey or lexicon. ``find_files`` takes a data directory, and returns the files to read, if any."""

    name: str
    url: str
    default_path: str
    find_files: Callable[[Path], list[Path]]

    @property
    def spec(self) -> Spec:
        """The spec of the records that hold this source's content hash."""
        return {"content of": self.default_path}

    def list_files(self, execution: ExecutionContext) -> list[Path]:
        """Return this source's files in the run's data directory."""
        directory = execution.settings.data_dir
        return self.find_files(directory) if directory and directory.is_dir() else []

    def create_missing_error(self) -> MissingResourceError:
        """Return an error that tells the user how to obtain this source."""
        return MissingResourceError(
            f"This needs {self.name}. Get it from {self.url}, "
            f"save it as DIR/{self.default_path}, and pass --data-dir DIR."
        )


@dataclass(frozen=True)
class Derivation(ABC):
    """A computation on a source's files. ``spec`` identifies it, and ``rules`` are its other inputs."""

    spec: Spec
    rules: object
    compute: Callable[[list[Path]], pd.DataFrame]

    def build_spec(self, content_hash: str) -> Spec:
        """Return the store spec of the result for source files with ``content_hash``."""
        return {**self.spec, "rules": compute_hash(self.rules), "content": content_hash}

    @abstractmethod
    def read_table(self, store: Store, content_hash: str) -> pd.DataFrame | None:
        """Return the stored result for source files with ``content_hash``."""

    @abstractmethod
    def read_unhashed_table(self, store: Store) -> pd.DataFrame | None:
        """Return the stored result for source files of unknown content."""

    @abstractmethod
    def write_table(self, store: Store, content_hash: str, table: pd.DataFrame, credit: str) -> None:
        """Store the result, if ``store`` is writable."""


class TableDerivation(Derivation):
    """A derivation whose result is stored as one table."""

    def read_table(self, store: Store, content_hash: str) -> pd.DataFrame | None:
        shards = store.list_shards(_KIND, self.build_spec(content_hash))
        return shards[0].read_frame() if shards else None

    def read_unhashed_table(self, store: Store) -> pd.DataFrame | None:
        return migration.read_unhashed_table(store, _KIND, self.spec)

    def write_table(self, store: Store, content_hash: str, table: pd.DataFrame, credit: str) -> None:
        store.try_write_rows(_KIND, self.build_spec(content_hash), table, credit=credit)


@dataclass(frozen=True)
class RefreshableTableDerivation(TableDerivation):
    """A table that a later run may correct. The latest version is read, unless ``refresh`` forces recomputation."""

    refresh: bool

    def read_table(self, store: Store, content_hash: str) -> pd.DataFrame | None:
        return None if self.refresh else self._read_latest_table(store, content_hash)

    def write_table(self, store: Store, content_hash: str, table: pd.DataFrame, credit: str) -> None:
        latest_table = self._read_latest_table(store, content_hash)
        if latest_table is None or latest_table.to_csv(index=False) != table.to_csv(index=False):
            super().write_table(store, content_hash, table, credit)

    def _read_latest_table(self, store: Store, content_hash: str) -> pd.DataFrame | None:
        shards = store.list_shards(_KIND, self.build_spec(content_hash))
        return shards[-1].read_frame() if shards else None


@dataclass(frozen=True)
class RowDerivation(Derivation):
    """A derivation that stores one row of ``kind`` for each of ``keys``, so that any subset can be read."""

    kind: str
    keys: Sequence[str]

    def read_table(self, store: Store, content_hash: str) -> pd.DataFrame | None:
        return self._order_if_complete(store.read_rows(self.kind, self.build_spec(content_hash), self.keys))

    def read_unhashed_table(self, store: Store) -> pd.DataFrame | None:
        rows = migration.read_unhashed_table(store, self.kind, self.spec, self.keys)
        return None if rows is None else self._order_if_complete(rows)

    def write_table(self, store: Store, content_hash: str, table: pd.DataFrame, credit: str) -> None:
        spec = self.build_spec(content_hash)
        if missing_keys := sorted(set(self.keys) - store.read_keys(self.kind, spec)):
            store.try_write_rows(self.kind, spec, table.loc[missing_keys].reset_index(), credit=credit)

    def _order_if_complete(self, rows: pd.DataFrame) -> pd.DataFrame | None:
        return rows.loc[list(self.keys)] if self.keys and len(rows) == len(set(self.keys)) else None


def derive_table(execution: ExecutionContext, source: ReferenceSource, derivation: Derivation) -> Result:
    """Compute a table from this study's copy of a source, or read it from the store.

    Parameters
    ----------
    execution : ExecutionContext
    source : ReferenceSource
    derivation : Derivation

    Returns
    -------
    Result
        Its provenance gives the content hash of the files if they differ from the recorded copy.
    """
    directory = execution.settings.data_dir
    if directory and not directory.is_dir():
        return _read_without_directory(execution, source, derivation, directory)
    paths = source.list_files(execution)
    if not paths:
        _record_content_hash(execution, source, _NO_FILES_HASH)
        return _read_without_files(execution, source, derivation)
    stat_hash = compute_stat_hash(paths)
    content_hash = hash_files(paths, execution.store)
    table = derivation.read_table(execution.store, content_hash)
    if table is None:
        table = derivation.compute(paths)
        require_unmodified_files(paths, stat_hash)
        derivation.write_table(execution.store, content_hash, table, source.name)
    _record_content_hash(execution, source, content_hash)
    return _build_result(execution, source, table, content_hash)


def _record_content_hash(execution: ExecutionContext, source: ReferenceSource, content_hash: str) -> None:
    if directory := execution.settings.data_dir:
        rows = pd.DataFrame({"key": [content_hash]})
        metadata = {"content": content_hash, "data_dir": compute_hash(directory.name)}
        execution.manifest.save_record(_KIND, source.spec, directory, rows, **metadata)


def _read_without_files(execution: ExecutionContext, source: ReferenceSource, derivation: Derivation) -> Result:
    if recorded_result := _read_recorded_result(execution, source, derivation):
        return recorded_result
    record = execution.manifest.find_record(_KIND, source.spec, None)
    if record and (table := derivation.read_table(execution.store, record.metadata["content"])) is not None:
        return _build_stored_result(execution, source, table, record.metadata["content"])
    if (table := derivation.read_unhashed_table(execution.store)) is not None:
        return _build_stored_result(execution, source, table, migration.UNKNOWN_CONTENT_HASH)
    raise source.create_missing_error()


def _read_without_directory(
    execution: ExecutionContext, source: ReferenceSource, derivation: Derivation, directory: Path
) -> Result:
    if record := execution.manifest.find_record(_KIND, source.spec, directory, data_dir=compute_hash(directory.name)):
        content_hash = record.metadata["content"]
        if content_hash == _NO_FILES_HASH:
            notice = "The data directory is missing. The store records which surveys and lexicons it contained."
            execution.manifest.add_notice(notice)
            return _read_without_files(execution, source, derivation)
        table = derivation.read_table(execution.store, content_hash)
        if table is None:
            raise source.create_missing_error()
        return _build_stored_result(execution, source, table, content_hash)
    # An unhashed table has no directory name with which to detect a misspelling, so it is the last resort.
    is_recorded = _read_recorded_result(execution, source, derivation) is not None
    if not is_recorded and (table := derivation.read_unhashed_table(execution.store)) is not None:
        return _build_stored_result(execution, source, table, migration.UNKNOWN_CONTENT_HASH)
    raise StudyError(
        f"There is no data directory {directory}. Correct --data-dir, or omit it to use the recorded results."
    )


def _get_recorded_content_hash(store: Store, source: ReferenceSource) -> str:
    records = store.open_recorded_layers().list_shards(_KIND, source.spec)
    content_hashes = [record.metadata["content"] for record in reversed(records)]
    return next((content_hash for content_hash in content_hashes if content_hash != _NO_FILES_HASH), _NO_FILES_HASH)


def _read_recorded_result(
    execution: ExecutionContext, source: ReferenceSource, derivation: Derivation
) -> Result | None:
    content_hash = _get_recorded_content_hash(execution.store, source)
    table = derivation.read_table(execution.store.open_recorded_layers(), content_hash)
    return None if table is None else _build_result(execution, source, table, content_hash)


def _build_stored_result(
    execution: ExecutionContext, source: ReferenceSource, table: pd.DataFrame, content_hash: str
) -> Result:
    """Build the result, with a notice that it comes from an earlier run."""
    notice = f"The file of {source.name} is not here. Its numbers are the store's, from an earlier run."
    execution.manifest.add_notice(notice)
    return _build_result(execution, source, table, content_hash)


def _build_result(
    execution: ExecutionContext, source: ReferenceSource, table: pd.DataFrame, content_hash: str
) -> Result:
    credit = source.name
    if content_hash != _get_recorded_content_hash(execution.store, source):
        credit += f" (the study's own copy, content hash {content_hash[:8]})"
    return Result(table, Provenance(sources=(credit,)))


def find_matching_files(directory: Path, *patterns: str) -> list[Path]:
    """Search a directory recursively, skipping hidden files and Excel's lock files.

    Parameters
    ----------
    directory : Path
    *patterns : str
        Lower-case glob patterns for the file name, which is matched case-insensitively.

    Returns
    -------
    list of Path
    """
    return [
        path
        for path in sorted(directory.rglob("*"))
        if not is_hidden(path.relative_to(directory).as_posix())
        and path.is_file()
        and any(Path(path.name.lower()).match(pattern) for pattern in patterns)
    ]


def select_unique_file(paths: list[Path]) -> list[Path]:
    """Return a list of at most the first of ``paths``. Raise ``StudyError`` if their contents differ."""
    for path in paths[1:]:
        if not filecmp.cmp(paths[0], path, shallow=False):
            raise StudyError(f"{paths[0]} and {path} differ, so the source is ambiguous. Keep only one.")
    return paths[:1]
