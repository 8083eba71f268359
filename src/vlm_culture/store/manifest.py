"""Records of input files: their cached content hashes, and their last known state for runs in which they are missing.

A record of a missing file is the only way in which an earlier run can affect a result, so each use adds a notice.
"""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from vlm_culture.errors import StudyError
from vlm_culture.progress import log
from vlm_culture.store.files import compute_hash, compute_stat_hash
from vlm_culture.store.migration import has_unattributed_records, matches_metadata, select_unattributed_records
from vlm_culture.store.shards import Shard, Spec, Store

# Metadata fields of a record. They are part of the store format.
_PATH_FIELD = "place"
_STUDY_FIELD = "study"
_STORE_FIELD = "home"


class Manifest:
    """One study's records of its input files.

    A record applies to the absolute path for which it was saved. In a copy of the store, it also applies to a study
    with the same title, unless records exist for several paths.

    Parameters
    ----------
    store : Store
    title : str
        The study's title.
    """

    def __init__(self, store: Store, title: str = "") -> None:
        self.store = store
        self.notices: list[str] = []
        self._study_hash = compute_hash(title)
        self._logged_warnings: set[str] = set()

    def save_record(self, kind: str, spec: Spec, path: Path, rows: pa.Table | pd.DataFrame, **metadata: Any) -> None:
        """Add a record, unless the latest one for ``path`` has the same metadata.

        Parameters
        ----------
        kind : str
        spec : Spec
            The file as the study names it.
        path : Path
            The absolute path, which distinguishes it from another project's file of the same name.
        rows : pyarrow.Table or pandas.DataFrame
        **metadata
            Values that identify ``rows``.
        """
        metadata |= {
            _PATH_FIELD: compute_hash(str(path)),
            _STUDY_FIELD: self._study_hash,
            _STORE_FIELD: self._compute_store_id(),
        }
        records = _filter_by_path(self.store.list_writable_shards(kind, spec), path)
        if not records or any(records[-1].metadata.get(field) != value for field, value in metadata.items()):
            self.store.try_write_rows(kind, spec, rows, **metadata)

    def find_record(self, kind: str, spec: Spec, path: Path | None, **expected_metadata: Any) -> Shard | None:
        """Find the latest record that applies to a missing file. A caller that uses it must call ``add_notice``.

        Parameters
        ----------
        kind : str
        spec : Spec
        path : Path or None
            If None, only a record in a copied store applies.
        **expected_metadata
            Values that the record's metadata must match.

        Returns
        -------
        Shard or None
        """
        shards = self.store.list_writable_shards(kind, spec)
        records = [shard for shard in shards if matches_metadata(shard, expected_metadata)]
        if path and (path_records := _filter_by_path(records, path)):
            return path_records[-1]
        if has_unattributed_records(shards):
            copied_records = select_unattributed_records(self.store, records)
        else:
            copied_records = [
                record
                for record in records
                if record.metadata.get(_STUDY_FIELD) == self._study_hash
                and record.metadata[_STORE_FIELD] != self._compute_store_id()
            ]
        path_hashes = {record.metadata.get(_PATH_FIELD) for record in copied_records}
        return copied_records[-1] if len(path_hashes) == 1 else None

    def add_notice(self, notice: str) -> None:
        """Log ``notice`` once, and keep it for the run's pages. It is published, so it must not contain a path."""
        if notice not in self.notices:
            self.notices.append(notice)
            log.warning(notice)

    def warn_once(self, warning: str) -> None:
        """Log ``warning`` once, without adding it to the run's pages."""
        if warning not in self._logged_warnings:
            self._logged_warnings.add(warning)
            log.warning(warning)

    def _compute_store_id(self) -> str:
        """Return a hash that distinguishes the store's directory from its copies."""
        directory = self.store.directory
        try:
            directory.mkdir(parents=True, exist_ok=True)
        except OSError:
            return ""
        return compute_hash([str(directory.resolve()), directory.stat().st_ino])


def _filter_by_path(records: list[Shard], path: Path) -> list[Shard]:
    path_hash = compute_hash(str(path))
    return [record for record in records if record.metadata.get(_PATH_FIELD) == path_hash]


def hash_files(paths: Sequence[Path], store: Store) -> str:
    """Hash the content of several files.

    Parameters
    ----------
    paths : sequence of Path
    store : Store
        Caches the result until one of the files is written.

    Returns
    -------
    str
    """
    stat_hash = compute_stat_hash(paths)
    spec = {"files": stat_hash}
    if os.name == "posix" and (shards := store.list_shards("hashes", spec)):  # on Windows, ctime is the creation time
        return shards[-1].metadata["hash"]
    file_hashes = []
    for path in paths:
        with path.open("rb") as stream:
            file_hashes.append(hashlib.file_digest(stream, "sha256").hexdigest())
    require_unmodified_files(paths, stat_hash)
    content_hash = compute_hash(file_hashes)
    store.try_write_rows("hashes", spec, pa.table({"key": file_hashes}), hash=content_hash)
    return content_hash


def require_unmodified_files(paths: Sequence[Path], stat_hash: str) -> None:
    """Raise ``StudyError`` if one of ``paths`` was written after ``compute_stat_hash`` returned ``stat_hash``."""
    if compute_stat_hash(paths) != stat_hash:
        raise StudyError(f"{paths[0]} was written to while it was being read. Run again when the write is complete.")
