"""Look up an encoder's embeddings by tower fingerprint, so that a tower which two models share is measured once.

Computing a fingerprint requires loading the model, so it is done only when embeddings are missing. The fingerprint is
then stored, and can be read without torch. Embeddings that were stored before a model had fingerprints are keyed by
its spec, and a record links each tower to that spec.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa

from vlm_culture.errors import StudyError
from vlm_culture.measuring.context import ExecutionContext
from vlm_culture.models.loading import compute_fingerprints
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.store import Shard, SpecPool, Store, compute_hash, extract_vectors

_RECORD_KIND = "towers"


def get_embedding_pool(execution: ExecutionContext, model: ResolvedModel, kind: str) -> SpecPool:
    """Return the specs under which the model's embeddings of ``kind``, 'images' or 'prompts', are stored."""
    fingerprints = _find_fingerprints(execution, model)
    if not fingerprints:
        return SpecPool(model.spec)
    tower_spec = {"tower": fingerprints[kind]}
    linked_hashes = [link.metadata["model"] for link in execution.store.list_shards(_RECORD_KIND, tower_spec)]
    return SpecPool(tower_spec, (compute_hash(model.spec), *linked_hashes))


def find_stored_keys(
    execution: ExecutionContext, model: ResolvedModel, kind: str, keys: set[str], store: Store | None = None
) -> set[str]:
    """Return the ``keys`` that have an embedding, in the run's store or in the layer ``store``."""
    is_unidentified = model.is_encoder and not _find_fingerprints(execution, model)
    if is_unidentified and not keys <= execution.store.read_keys(kind, model.spec):
        _identify_shared_towers(execution, model)
    model_store = execution.get_model_store(model, kind, store)
    return keys & model_store.read_keys(kind, get_embedding_pool(execution, model, kind))


def scan_embeddings(
    execution: ExecutionContext, model: ResolvedModel, kind: str, keys: Iterable[str]
) -> Iterator[pa.Table]:
    """Yield the stored rows for ``keys`` in batches, in storage order."""
    return execution.get_model_store(model, kind).scan_rows(kind, get_embedding_pool(execution, model, kind), keys)


def read_embeddings(execution: ExecutionContext, model: ResolvedModel, kind: str, keys: list[str]) -> np.ndarray:
    """Return the embeddings of ``keys`` in their order, with shape (keys, queries, dimensions)."""
    batches = list(scan_embeddings(execution, model, kind, keys))
    stored_keys = pd.Index([key for batch in batches for key in batch["key"].to_pylist()])
    return np.concatenate([extract_vectors(batch) for batch in batches])[stored_keys.get_indexer(keys)]


def list_embedding_shards(execution: ExecutionContext, model: ResolvedModel, kind: str) -> list[Shard]:
    return execution.get_model_store(model, kind).list_shards(kind, get_embedding_pool(execution, model, kind))


def record_fingerprints(execution: ExecutionContext, model: ResolvedModel) -> None:
    """Compute and store the model's fingerprints, and link them to any embeddings under its spec."""
    spec_hash, fingerprints = compute_hash(model.spec), compute_fingerprints(model)
    execution.tower_fingerprints[spec_hash] = fingerprints
    rows = pa.table({"key": [spec_hash]})
    for kind, fingerprint in fingerprints.items():
        if execution.store.list_shards(kind, model.spec):
            execution.store.try_write_rows(_RECORD_KIND, {"tower": fingerprint}, rows, model=spec_hash)
    # Written last, so that a killed process leaves no fingerprint without its links.
    execution.store.try_write_rows(_RECORD_KIND, {"model": model.spec}, rows, towers=fingerprints)


def _find_fingerprints(execution: ExecutionContext, model: ResolvedModel) -> dict[str, str] | None:
    if model.towers:
        return {kind: tower.fingerprint for kind, tower in model.towers.items()}
    records = execution.store.list_shards(_RECORD_KIND, {"model": model.spec})
    return records[0].metadata["towers"] if records else execution.tower_fingerprints.get(compute_hash(model.spec))


def _identify_shared_towers(execution: ExecutionContext, model: ResolvedModel) -> None:
    """Fingerprint ``model``, and each other encoder with unlinked embeddings. A dry run downloads nothing."""
    if not execution.can_run(model) or (not execution.allow_downloads and model.get_download_size()):
        return
    with suppress(StudyError):  # another model's error is reported when that model is needed
        for other in execution.encoders:
            is_unlinked = not _find_fingerprints(execution, other) and execution.store.list_shards("images", other.spec)
            if other.spec != model.spec and is_unlinked and execution.can_run(other) and not other.get_download_size():
                record_fingerprints(execution, other)
    record_fingerprints(execution, model)
