"""Load a resolved model. Modules that depend on torch are imported on demand."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import Any

from vlm_culture.errors import StudyError, summarize_error
from vlm_culture.models.environment import has_torch, require_torch
from vlm_culture.models.protocols import TOWER_KINDS, InMemoryModelEntry
from vlm_culture.models.resolution import ResolvedModel

_FACTORIES = {  # the module and the callable for each loader
    "transformers": ("transformers_encoder", "load_encoder"),
    "open_clip": ("open_clip_encoder", "OpenClipEncoder"),
    "generator": ("generator", "LocalGenerator"),
    "server": ("api.generator", "ServerGenerator"),
    "phrases": ("transformers_encoder", "PhraseEncoder"),
}
_cache: list[tuple[ResolvedModel, Any]] = []  # at most one model and its loaded instance


def load_model(model: ResolvedModel) -> Any:
    """Load a model, or return it from the cache. Only the most recently loaded model stays in memory.

    Parameters
    ----------
    model : ResolvedModel

    Returns
    -------
    Encoder or Generator
    """
    if isinstance(model.entry, InMemoryModelEntry):
        return model.entry.model.create_encoder(model)
    if not _cache or _cache[0][0] != model:
        unload_model()
        _cache.append((model, _instantiate_model(model)))
    return _cache[0][1]


def unload_model() -> None:
    """Free the cached model and its GPU memory."""
    _cache.clear()
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


@contextmanager
def preserve_torch_state() -> Iterator[None]:
    """On exit, unload any model and restore torch's global settings, so that a training loop is unaffected."""
    is_imported = "torch" in sys.modules and has_torch()
    with import_module("vlm_culture.models.runtime").restore_global_settings() if is_imported else nullcontext():
        try:
            yield
        finally:
            unload_model()


def compute_fingerprints(model: ResolvedModel) -> dict[str, str]:
    """Load an encoder and hash its towers.

    Parameters
    ----------
    model : ResolvedModel

    Returns
    -------
    dict
        The fingerprints under the keys 'images' and 'prompts'.
    """
    encoder = load_model(model)
    from vlm_culture.models.fingerprints import compute_fingerprint

    return {kind: compute_fingerprint(encoder, kind) for kind in TOWER_KINDS}


def _instantiate_model(model: ResolvedModel) -> Any:
    if model.loader != "server":
        require_torch(model.name)
    module_name, factory_name = _FACTORIES[model.loader]
    was_gc_enabled = gc.isenabled()
    gc.disable()  # garbage collection during the import of torch and transformers costs seconds
    try:
        with _require_unchanged_files(model):
            return getattr(import_module(f"vlm_culture.models.{module_name}"), factory_name)(model)
    except StudyError:
        raise
    except Exception as error:  # each library has its own exception types for incompatible weights
        raise StudyError(f"The model '{model.name}' could not be loaded: {summarize_error(error)}") from error
    finally:
        if was_gc_enabled:
            gc.enable()


@contextmanager
def _require_unchanged_files(model: ResolvedModel) -> Iterator[None]:
    """Raise StudyError unless the local files match their content hashes from entry to exit."""
    error = StudyError(
        f"The files of '{model.name}' were rewritten during this run. Run again once they are completely written, "
        "or measure a copy of them."
    )
    stat_hashes = model.compute_stat_hashes()
    for component, stat_hash in stat_hashes.items():
        # A worker's own copy of the same content has different file metadata.
        if stat_hash != model.stat_hashes.get(component) and not model.matches_content_hash(component):
            raise error
    try:
        yield
    finally:  # a partially written file also explains a failure to load
        if model.compute_stat_hashes() != stat_hashes:
            raise error
