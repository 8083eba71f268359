"""A content-addressed cache of model outputs: each result is keyed by everything that determines it."""

from vlm_culture.store.files import compute_hash, compute_stat_hash, write_file_atomically
from vlm_culture.store.manifest import Manifest, hash_files, require_unmodified_files
from vlm_culture.store.migration import open_store
from vlm_culture.store.shards import Shard, Spec, SpecPool, Store, build_vector_table, extract_vectors

__all__ = [
    "Manifest",
    "Shard",
    "Spec",
    "SpecPool",
    "Store",
    "build_vector_table",
    "compute_hash",
    "compute_stat_hash",
    "extract_vectors",
    "hash_files",
    "open_store",
    "require_unmodified_files",
    "write_file_atomically",
]
