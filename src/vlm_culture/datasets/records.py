"""A dataset's rows in the store: image hashes and requested label columns, with no paths or file names.

The keys of the specs and metadata here are part of the store format.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from vlm_culture.datasets.labels import STANDARD_COLUMNS
from vlm_culture.datasets.settings import Dataset
from vlm_culture.store import Manifest, Shard, Store, compute_hash, migration
from vlm_culture.tabular import normalize_column_name

CUSTOM_ORIGIN = "folder"  # the origin of any dataset that is not in the registry
_KIND = "catalogs"
_ALWAYS_STORED_COLUMNS = [*STANDARD_COLUMNS, "race", "file_digest"]


@dataclass(frozen=True)
class SourceRows:
    """Standardised rows as they were read from a source, before filtering and column selection."""

    rows: pd.DataFrame
    origin: str = CUSTOM_ORIGIN
    sample_size: int | None = None  # the requested size, if the rows are already a sample
    is_sampled_by_position: bool = False
    commit: str | None = None  # of a Hub repository


def save_local_record(
    manifest: Manifest,
    dataset: Dataset,
    path: Path,
    source_rows: SourceRows,
    columns: Iterable[str],
    seed: int,
    **metadata: Any,
) -> None:
    """Record the rows at ``path``. The columns of the previous record are retained, so its run can be repeated."""
    spec = _build_spec(dataset)
    previous_record = manifest.find_record(_KIND, spec, path)
    previous_columns = migration.get_dataset_metadata(previous_record)["columns"] if previous_record else []
    rows, row_metadata = _serialize_rows(source_rows, [*columns, *previous_columns], seed)
    manifest.save_record(_KIND, spec, path, rows, **row_metadata, **metadata)


def find_local_record(
    manifest: Manifest, dataset: Dataset, path: Path | None, sample_size: int | None, seed: int, **metadata: Any
) -> SourceRows | None:
    """Return the latest record of a missing ``path`` that has all rows or this sample, and all of ``metadata``."""
    spec = _build_spec(dataset)
    records = [manifest.find_record(_KIND, spec, path, sampled=None, **metadata)]
    if sample_size:
        records.append(manifest.find_record(_KIND, spec, path, sampled=sample_size, seed=seed, **metadata))
    latest = max((record for record in records if record), key=lambda record: record.path.name, default=None)
    return _deserialize_rows(latest) if latest and metadata.keys() <= latest.metadata.keys() else None


def save_absence_record(manifest: Manifest, dataset: Dataset, data_directory: Path) -> None:
    """Record that ``data_directory`` lacks ``dataset``, which distinguishes a deleted directory from a misspelt one."""
    spec, rows = {"absent": _build_spec(dataset)}, pd.DataFrame({"source": [dataset.source]})
    manifest.save_record(_KIND, spec, data_directory, rows, data_folder=compute_hash(data_directory.name))


def has_absence_record(manifest: Manifest, dataset: Dataset, data_directory: Path) -> bool:
    spec = {"absent": _build_spec(dataset)}
    return manifest.find_record(_KIND, spec, data_directory, data_folder=compute_hash(data_directory.name)) is not None


def find_recorded_rows(store: Store, dataset: Dataset) -> SourceRows | None:
    """Return the unsampled rows in the store's read-only layers."""
    shards = store.open_recorded_layers().list_shards(_KIND, _build_spec(dataset))
    unsampled_shards = [shard for shard in shards if not shard.metadata["sampled"]]
    return _deserialize_rows(unsampled_shards[-1]) if unsampled_shards else None


def save_hub_record(store: Store, dataset: Dataset, source_rows: SourceRows, columns: Iterable[str], seed: int) -> None:
    """Record rows that were downloaded from the Hub, and pin their commit unless one is already pinned."""
    rows, metadata = _serialize_rows(source_rows, columns, seed)
    spec = _build_hub_spec(dataset, source_rows.sample_size, seed)
    shards = store.list_shards(_KIND, spec)
    if not shards or shards[-1].metadata["content"] != metadata["content"]:
        store.try_write_rows(_KIND, spec, rows, **metadata)
    if source_rows.commit and not find_pinned_commit(store, dataset):
        pin = pd.DataFrame({"commit": [source_rows.commit]})
        store.try_write_rows(_KIND, {"pin": _build_spec(dataset)}, pin, commit=source_rows.commit)


def list_hub_records(store: Store, dataset: Dataset, sample_size: int | None, seed: int) -> list[SourceRows]:
    """Return the latest Hub record of this sample, and then that of all rows, where they exist."""
    return [
        _deserialize_rows(shard)
        for size in dict.fromkeys([sample_size, None])
        for shard in store.list_shards(_KIND, _build_hub_spec(dataset, size, seed))[-1:]
    ]


def find_pinned_commit(store: Store, dataset: Dataset) -> str | None:
    pins = store.list_shards(_KIND, {"pin": _build_spec(dataset)})
    return pins[0].metadata["commit"] if pins else None


def _build_spec(dataset: Dataset) -> dict[str, Any]:
    """An optional setting is omitted when it is unset, so that adding a setting changes no existing key."""
    spec = dataset.model_dump(include={"source", "images", "labels"}) | {"split": dataset.split_or_default}
    return spec | dataset.model_dump(include={"hub", "revision", "config", "columns"}, exclude_defaults=True)


def _build_hub_spec(dataset: Dataset, sample_size: int | None, seed: int) -> dict[str, Any]:
    return {"from_hub": _build_spec(dataset), "sample": sample_size, "seed": seed if sample_size else None}


def _serialize_rows(source_rows: SourceRows, columns: Iterable[str], seed: int) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return the rows and the metadata of a record."""
    stored_columns = {*_ALWAYS_STORED_COLUMNS, *map(normalize_column_name, columns)}
    rows = source_rows.rows[[name for name in source_rows.rows if name in stored_columns]]
    return rows, {
        "content": compute_hash(rows.to_csv(index=False, lineterminator="\n").encode()),
        "columns": [name for name in rows if name not in _ALWAYS_STORED_COLUMNS],
        "origin": source_rows.origin,
        "sampled": source_rows.sample_size,
        "seed": seed if source_rows.sample_size else None,
        "by_position": source_rows.is_sampled_by_position,
        "commit": source_rows.commit,
    }


def _deserialize_rows(shard: Shard) -> SourceRows:
    metadata = migration.get_dataset_metadata(shard)
    return SourceRows(
        shard.read_frame(), metadata["origin"], metadata["sampled"], metadata["by_position"], metadata["commit"]
    )
