"""Copies a store into a few large shards, for sharing and for building ``data/recorded``."""

import os
import uuid
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa

from vlm_culture.errors import StudyError
from vlm_culture.store.migration import get_shareable_metadata
from vlm_culture.store.shards import Shard, Store, build_vector_table, extract_vectors, write_shard

_RESULT_KINDS = ("images", "prompts", "responses", "likelihoods", "foundations", "stereotypes")
_RECORD_KINDS = ("models", "towers", "servers", "catalogs", "derived")
_TARGET_SHARD_BYTES = 64_000_000
# Uniform quantisation compresses nearly as well as float16, with much less error in the largest components.
_QUANTIZATION_STEPS = {"images": 2.0**-18, "prompts": 2.0**-20}


def pack(source: str | os.PathLike[str], target: str | os.PathLike[str], *, compact: bool = False) -> None:
    """Copy the results and records of one store into another, merging small shards.

    Parameters
    ----------
    source : path-like
        The directory of an existing store.
    target : path-like
        The directory of the destination store. Rows that it already has are skipped.
    compact : bool
        Whether to quantise embeddings, which reduces their size by a third.
    """
    source, target = Path(source), Path(target)
    kinds = _RECORD_KINDS + _RESULT_KINDS
    if not any((source / kind).is_dir() for kind in kinds):
        raise StudyError(f"{source} is not a store.")
    store = Store(source)
    for kind in kinds:
        for source_directory in sorted(source.glob(f"{kind}/*")):
            shards = store.list_shards_in(source_directory)
            target_directory = target / kind / source_directory.name
            if kind in _RECORD_KINDS:
                _copy_records(shards, target_directory)
            else:
                existing_keys = {key for shard in store.list_shards_in(target_directory) for key in shard.read_keys()}
                step = _QUANTIZATION_STEPS.get(kind) if compact else None
                _merge_shards(shards, target_directory, existing_keys, step)


def _copy_records(shards: list[Shard], directory: Path) -> None:
    for shard in shards:
        path = directory / shard.path.name
        if not path.exists():
            write_shard(path, pa.concat_tables(shard.iter_batches()), get_shareable_metadata(shard))


def _merge_shards(shards: list[Shard], directory: Path, existing_keys: set[str], step: float | None) -> None:
    """Concatenate consecutive shards with equal metadata. The new file names sort in the same order."""
    for metadata, shard_group in groupby(shards, key=get_shareable_metadata):
        consecutive_shards = list(shard_group)
        is_quantized = step is not None or metadata.get("compact", False)
        pending_batches: list[pa.Table] = []
        for shard in consecutive_shards:
            for batch in _iter_new_rows(shard, existing_keys):
                pending_batches.append(_quantize_vectors(batch, step) if step else batch)
            is_full = sum(batch.nbytes for batch in pending_batches) > _TARGET_SHARD_BYTES
            if pending_batches and (is_full or shard is consecutive_shards[-1]):
                name = f"{shard.path.stem.partition('-')[0]}-{uuid.uuid4().hex[:12]}.parquet"
                write_shard(directory / name, pa.concat_tables(pending_batches), {**metadata, "compact": is_quantized})
                pending_batches = []


def _iter_new_rows(shard: Shard, existing_keys: set[str]) -> Iterator[pa.Table]:
    """Yield the rows whose keys are not in ``existing_keys``, and add their keys to it."""
    for batch in shard.iter_batches():
        keys = batch["key"].to_pylist()
        rows = batch.filter([key not in existing_keys for key in keys])
        existing_keys.update(keys)
        if len(rows):
            yield rows


def _quantize_vectors(rows: pa.Table, step: float) -> pa.Table:
    return build_vector_table(rows["key"].to_pylist(), np.round(extract_vectors(rows) / step) * step)
