"""Everything that is specific to store format 1.

Format 1 shards are immutable like any others, so they are interpreted when they are read. They differ from format 2
in these ways:

- The default store was in the user's cache directory.
- Shard metadata includes the ``spec``, with paths as the user typed them.
- A record identifies neither its study nor its store, and lacks several metadata fields.
- A model record has no tokenizer and no label, and its architecture is an unchecked open_clip name with no release.
- Servers have no records.
- A dataset record has no hashes of file names.
- A table derived from a survey or lexicon is keyed without the content hash of its source files.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import platformdirs

from vlm_culture.errors import StudyError
from vlm_culture.progress import log
from vlm_culture.store.files import write_file_atomically
from vlm_culture.store.shards import APPLICATION_NAME, Shard, Spec, Store

UNKNOWN_CONTENT_HASH = "unknown"  # reported for the source files of a table from ``read_unhashed_table``
_FORMAT_VERSION = 1
_DATASET_METADATA_DEFAULTS: dict[str, Any] = {"columns": [], "by_position": False, "commit": None}


def open_store(directory: Path | None = None, read_only_directories: Sequence[Path] = ()) -> Store:
    """Open a store. For the default one, first move any shards out of the user's cache directory.

    Parameters
    ----------
    directory : Path, optional
        The writable layer. By default it is in the user's data directory.
    read_only_directories : sequence of Path
        Layers that are read before the writable one.

    Returns
    -------
    Store
    """
    store = Store(directory, read_only_directories)
    if directory is None:
        _move_shards(platformdirs.user_cache_path(APPLICATION_NAME), store.directory)
    return store


def _move_shards(source: Path, target: Path) -> None:
    """Copy, then delete: the directories may be on different file systems, and the process may be killed."""
    paths = sorted(source.glob("*/*/*.parquet"))
    if not paths or source.resolve() == target.resolve():
        return
    log.info(f"Moving the stored results from {source} to {target}.")
    try:
        for path in paths:
            with suppress(FileNotFoundError):  # another process has moved it
                write_file_atomically(target / path.relative_to(source), path.read_bytes())
                path.unlink()
    except OSError as error:
        raise StudyError(
            f"Cannot move the stored results to {target}: {error.strerror}. No data is lost. "
            "Free disk space there and run again."
        ) from error


def get_shareable_metadata(shard: Shard) -> dict[str, Any]:
    """Return the shard's metadata without the spec, which may contain private paths."""
    return {field: value for field, value in shard.metadata.items() if field != "spec"}


def matches_metadata(shard: Shard, expected: Mapping[str, Any]) -> bool:
    """Return whether ``shard`` has the ``expected`` metadata. A field that it lacks matches any value."""
    return all(shard.metadata.get(field, value) == value for field, value in expected.items())


def has_unattributed_records(shards: Sequence[Shard]) -> bool:
    """Return whether none of ``shards`` identifies the study and the store that wrote it."""
    return not any("home" in shard.metadata for shard in shards)


def select_unattributed_records(store: Store, shards: Sequence[Shard]) -> list[Shard]:
    """Return the ``shards`` that count as copied: all in a store that the user named, and none in the default one."""
    return list(shards) if store.is_explicit else []


def is_partial_model_record(shard: Shard) -> bool:
    """Return whether a model record lacks the tokenizer and the label, and has an unchecked architecture."""
    return shard.metadata["format"] == _FORMAT_VERSION


def list_bare_architecture_queries(spec: Spec, architecture: str) -> list[tuple[Spec, dict[str, Any]]]:
    """Return each spec and metadata filter under which a model may be recorded with no open_clip release.

    ``spec`` is the model's current record spec, and ``architecture`` is its open_clip name without the release.
    """
    names = (architecture, f"{architecture}-quickgelu")
    return [({**spec, "architecture": name}, {"format": _FORMAT_VERSION}) for name in names]


def has_embeddings_without_tokenizer(store: Store, model_spec: Spec) -> bool:
    """Return whether ``store`` has embeddings under ``model_spec``, an open_clip model's spec with no tokenizer."""
    return any(store.list_shards(kind, model_spec) for kind in ("prompts", "images"))


def has_unverifiable_responses(store: Store, model_spec: Spec) -> bool:
    """Return whether ``store`` may have responses of this served model from before servers were recorded."""
    for directory in store.directory.glob("responses/*"):
        for shard in store.list_shards_in(directory):
            if shard.metadata["format"] == _FORMAT_VERSION and shard.metadata.get("device") == "server":
                spec = shard.metadata.get("spec")
                if spec is None or spec["model"] == model_spec:  # a packed shard has no spec
                    return True
    return False


def get_dataset_metadata(shard: Shard) -> dict[str, Any]:
    """Return a dataset record's metadata, with defaults for the fields that it lacks."""
    return _DATASET_METADATA_DEFAULTS | shard.metadata


def has_file_name_hashes(rows: pd.DataFrame) -> bool:
    """Return whether a dataset record's ``rows`` can be matched with a labels file by file name."""
    return "file_digest" in rows


def read_unhashed_table(store: Store, kind: str, spec: Spec, keys: Sequence[str] | None = None) -> pd.DataFrame | None:
    """Return a derived table that is keyed by ``spec`` alone, or only its rows for ``keys``. None if there is none."""
    shards = select_unattributed_records(store, store.list_writable_shards(kind, spec))
    if not shards:
        return None
    if keys is not None:
        return store.read_rows(kind, spec, keys)
    table = shards[-1].read_frame()
    if "against" in spec and "foundation" not in table:  # a judge's agreement, with no rows per foundation
        return table.assign(foundation="all")
    return table
