"""Results stored as immutable Parquet shards.

A shard's path is ``<kind>/<hash of spec>/<time>-<random>.parquet``. The *spec* is everything that determines a result
except the input item, which is the row's ``key``. Shards are never modified, so concurrent writers can share a store.
Only the hash of a spec is stored, since a spec may contain paths and request fields.
"""

import json
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache, partial
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import platformdirs
import pyarrow as pa
import pyarrow.parquet as pq

from vlm_culture.errors import StudyError, summarize_error
from vlm_culture.progress import log
from vlm_culture.store.files import compute_hash, write_file_atomically

APPLICATION_NAME = "vlm-culture"
FORMAT_VERSION = 2
_PROVENANCE_LIBRARIES = ("vlm-culture", "torch", "transformers", "open_clip_torch", "pillow", "openai")
_VECTOR_ROWS_PER_GROUP = 1024

Spec = Mapping[str, Any]


@dataclass(frozen=True)
class SpecPool:
    """Specs that give identical results. Rows are written under ``spec``, and also read from ``equivalent_hashes``."""

    spec: Spec
    equivalent_hashes: tuple[str, ...] = ()


class StoreNotWritableError(StudyError):
    """The disk is full, or the store's directory is read-only."""


@dataclass(frozen=True)
class Shard:
    """One Parquet file of a store, and the metadata that was written with it."""

    path: Path
    metadata: dict[str, Any]

    def iter_batches(self, columns: Sequence[str] | None = None, keys: Set[str] | None = None) -> Iterator[pa.Table]:
        """Yield ``columns`` of each row group. With ``keys``, skip the row groups that contain none of them."""
        try:
            with pq.ParquetFile(self.path, page_checksum_verification=True) as file:
                read_group = partial(file.read_row_group, use_threads=False)
                for index in range(file.num_row_groups):
                    if keys is None or not keys.isdisjoint(read_group(index, ["key"])["key"].to_pylist()):
                        yield read_group(index, columns)
        except (OSError, pa.ArrowException) as error:
            raise StudyError(f"The shard {self.path} is corrupt. Delete it to measure its rows again.") from error

    def read_keys(self) -> list[str]:
        """Return the key of each row."""
        return [key for batch in self.iter_batches(["key"]) for key in batch["key"].to_pylist()]

    def read_frame(self) -> pd.DataFrame:
        """Return all rows and columns."""
        return pa.concat_tables(self.iter_batches()).to_pandas()


class Store:
    """A writable directory of shards, layered over any number of read-only ones.

    Each method takes the ``kind`` of result, such as ``"images"``, and its ``spec``.

    Parameters
    ----------
    directory : Path, optional
        The writable layer. By default it is in the user's data directory.
    read_only_directories : sequence of Path
        Layers that are read before the writable one.
    """

    def __init__(self, directory: Path | None = None, read_only_directories: Sequence[Path] = ()) -> None:
        self.is_explicit = directory is not None
        self.directory = directory or platformdirs.user_data_path(APPLICATION_NAME)
        self.read_only_directories = list(read_only_directories)
        self._shard_cache: dict[Path, Shard | None] = {}

    def open_recorded_layers(self) -> Store:
        """Return a store of only the read-only layers."""
        if not self.read_only_directories:
            return Store(self.directory / "nothing")
        return Store(self.read_only_directories[-1], self.read_only_directories[:-1])

    def list_shards(self, kind: str, spec: Spec | SpecPool) -> list[Shard]:
        """Return the readable shards: the read-only layers first, and the oldest first within a layer."""
        pool = spec if isinstance(spec, SpecPool) else SpecPool(spec)
        spec_hashes = {compute_hash(pool.spec), *pool.equivalent_hashes}
        shards = []
        for layer in [*self.read_only_directories, self.directory]:
            layer_shards = [shard for name in spec_hashes for shard in self.list_shards_in(layer / kind / name)]
            shards += sorted(layer_shards, key=lambda shard: shard.path.name)
        return shards

    def list_writable_shards(self, kind: str, spec: Spec) -> list[Shard]:
        """Return the readable shards of the writable layer, oldest first."""
        return self.list_shards_in(self.directory / kind / compute_hash(spec))

    def list_shards_in(self, directory: Path) -> list[Shard]:
        """Return the readable shards in one spec's ``directory``, oldest first."""
        paths = sorted(directory.glob("*.parquet"))
        self._shard_cache.update({path: _open_shard(path) for path in paths if path not in self._shard_cache})
        return [shard for path in paths if (shard := self._shard_cache[path])]

    def read_keys(self, kind: str, spec: Spec | SpecPool) -> set[str]:
        """Return the keys of the stored rows."""
        return {key for shard in self.list_shards(kind, spec) for key in shard.read_keys()}

    def scan_rows(self, kind: str, spec: Spec | SpecPool, keys: Iterable[str]) -> Iterator[pa.Table]:
        """Yield the stored rows for ``keys`` in batches. Each key occurs once, from the first shard that has it."""
        remaining_keys = set(keys)
        for shard in self.list_shards(kind, spec):
            for batch in shard.iter_batches(keys=remaining_keys):
                mask = np.zeros(len(batch), bool)
                for index, key in enumerate(batch["key"].to_pylist()):
                    mask[index] = key in remaining_keys
                    remaining_keys.discard(key)
                yield batch if mask.all() else batch.filter(mask)
            if not remaining_keys:
                return

    def read_rows(self, kind: str, spec: Spec, keys: Iterable[str]) -> pd.DataFrame:
        """Return the stored rows for ``keys``, indexed by key."""
        batches = list(self.scan_rows(kind, spec, keys)) or [pa.table({"key": pa.array([], pa.string())})]
        return pa.concat_tables(batches).to_pandas().set_index("key")

    def write_rows(self, kind: str, spec: Spec, rows: pa.Table | pd.DataFrame, **metadata: Any) -> None:
        """Write ``rows`` as a new shard. ``metadata`` is stored with it, and is not part of any key."""
        table = pa.Table.from_pandas(rows, preserve_index=False) if isinstance(rows, pd.DataFrame) else rows
        provenance = {
            "date": datetime.now(UTC).date().isoformat(),
            "versions": _get_library_versions(),
            "format": FORMAT_VERSION,
        }
        name = f"{time.time_ns()}-{uuid.uuid4().hex[:12]}.parquet"
        try:
            write_shard(self.directory / kind / compute_hash(spec) / name, table, provenance | metadata)
        except OSError as error:
            raise StoreNotWritableError(
                f"Cannot write to the store {self.directory}: {error.strerror}. "
                "The existing shards are intact. Free disk space or choose another --store, then run again."
            ) from error

    def try_write_rows(self, kind: str, spec: Spec, rows: pa.Table | pd.DataFrame, **metadata: Any) -> None:
        """Call ``write_rows``, ignoring an unwritable store. Use it only for rows that are cheap to recompute."""
        with suppress(StoreNotWritableError):
            self.write_rows(kind, spec, rows, **metadata)


def write_shard(path: Path, table: pa.Table, metadata: Mapping[str, Any]) -> None:
    """Write ``table`` atomically as compressed Parquet, with page checksums and ``metadata`` as JSON."""
    buffer = pa.BufferOutputStream()
    pq.write_table(
        table.replace_schema_metadata({"vlm_culture": json.dumps(metadata)}),
        buffer,
        compression="zstd",
        use_dictionary=False,
        use_byte_stream_split=["vector.list.element"],
        row_group_size=_VECTOR_ROWS_PER_GROUP if "vector" in table.column_names else None,
        write_page_checksum=True,
    )
    write_file_atomically(path, buffer.getvalue())


def build_vector_table(keys: Sequence[str], vectors: np.ndarray) -> pa.Table:
    """Convert embeddings to the rows of a shard.

    Parameters
    ----------
    keys : sequence of str
    vectors : numpy.ndarray of shape (len(keys), queries, dimensions)

    Returns
    -------
    pyarrow.Table
    """
    values = pa.array(vectors.astype(np.float32).ravel())
    return pa.table(
        {
            "key": pa.array(keys, pa.string()),
            "queries": pa.array(np.full(len(keys), vectors.shape[1], np.int16)),
            "vector": pa.FixedSizeListArray.from_arrays(values, vectors[0].size),
        }
    )


def extract_vectors(rows: pa.Table) -> np.ndarray:
    """Convert the rows of a shard to embeddings.

    Parameters
    ----------
    rows : pyarrow.Table
        In the layout of ``build_vector_table``.

    Returns
    -------
    numpy.ndarray of shape (len(rows), queries, dimensions)
    """
    return rows["vector"].combine_chunks().flatten().to_numpy().reshape(len(rows), rows["queries"][0].as_py(), -1)


def _open_shard(path: Path) -> Shard | None:
    try:
        metadata = json.loads((pq.read_schema(path).metadata or {})[b"vlm_culture"])
    except (pa.ArrowException, OSError, KeyError, ValueError) as error:
        log.warning(f"Skipping the unreadable shard {path}; its rows count as not measured. ({summarize_error(error)})")
        return None
    if metadata["format"] > FORMAT_VERSION:
        raise StudyError(f"{path} was written by a newer vlm-culture (store format {metadata['format']}). Upgrade it.")
    return Shard(path, metadata)


@cache
def _get_library_versions() -> dict[str, str]:
    return {name: package.version for name in _PROVENANCE_LIBRARIES for package in distributions(name=name)}
