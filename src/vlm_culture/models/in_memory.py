"""Model entries for a network in memory, a pair of embedding functions, or precomputed embeddings.

An entry is accepted wherever a study's ``models`` accept a name. This module does not import torch.
"""

import os
from collections.abc import Callable, Iterator, Sequence, Set
from difflib import get_close_matches
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pydantic import ValidationError

from vlm_culture.datasets.images import ImageReference, read_image_bytes
from vlm_culture.errors import MissingResourceError, StudyError, suggest_name, summarize_error
from vlm_culture.models.protocols import TOWER_KINDS, Encoder, InMemoryModel, InMemoryModelEntry, TowerState
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.settings import expand_user, format_validation_error
from vlm_culture.store import Store, build_vector_table, compute_hash

_VALID_SETTINGS = ("baseline", "batch_size", "mitigation", "precision")
_DEFAULT_BATCH_SIZE = 64
_ROWS_PER_SHARD = 8_192
_DUPLICATE_TOLERANCE = 0.1  # the distance between unit vectors that bfloat16 rounding can cause


def from_model(
    model: Any, processor: Any, tokenizer: Any = None, *, name: str = "in memory", **settings: Any
) -> InMemoryModelEntry:
    """Create a model entry for a transformers or open_clip encoder in memory.

    The entry tracks the model as it trains. Reuse it, so that an unchanged tower is not measured again.

    Parameters
    ----------
    model : torch.nn.Module
        The encoder. It may be wrapped by ``torch.compile``, data parallelism or PEFT, and is not modified.
    processor : object
        A transformers processor or image processor, or open_clip's validation transform.
    tokenizer : object, optional
        Required unless ``processor`` has one.
    name : str
        The name in tables and figures.
    **settings
        ``baseline``, ``batch_size``, ``mitigation`` or ``precision``, as in a study file.

    Returns
    -------
    InMemoryModelEntry
    """
    from vlm_culture.models.in_memory_network import InMemoryNetwork  # imports torch

    network = InMemoryNetwork(model, processor, tokenizer)
    return _create_entry(network, name, {"precision": network.precision} | settings)


def from_functions(
    embed_images: Callable[[list[Image.Image]], Any],
    embed_texts: Callable[[list[str]], Any],
    *,
    name: str = "functions",
    **settings: Any,
) -> InMemoryModelEntry:
    """Create a model entry from two embedding functions.

    Parameters
    ----------
    embed_images, embed_texts : callable
        Each takes a list, of RGB images or of strings, and returns an array or tensor with one row per item.
    name : str
        The name in tables and figures.
    **settings
        ``baseline``, ``batch_size``, ``mitigation`` or ``precision``, as in a study file.

    Returns
    -------
    InMemoryModelEntry
    """
    if not (callable(embed_images) and callable(embed_texts)):
        raise StudyError("from_functions takes two functions: one for a list of images, and one for a list of texts.")
    return _create_entry(_FunctionModel(embed_images, embed_texts), name, settings)


def from_arrays(
    *,
    images: Any,
    files: Sequence[str | os.PathLike[str]],
    texts: Any,
    prompts: Sequence[str],
    name: str = "arrays",
    **settings: Any,
) -> InMemoryModelEntry:
    """Create a model entry from precomputed embeddings.

    Parameters
    ----------
    images, texts : array, tensor or path of an ``.npy`` file
        One row for each of ``files``, and one for each of ``prompts``. An image may have several vectors.
    files : sequence of paths
        The image files, which are identified by their content.
    prompts : sequence of str
        The embedded texts.
    name : str
        The name in tables and figures.
    **settings
        ``baseline``, ``batch_size``, ``mitigation`` or ``precision``, as in a study file.

    Returns
    -------
    InMemoryModelEntry
    """
    file_names, prompts = _convert_to_strings(files, "files"), _convert_to_strings(prompts, "prompts")
    arrays = {
        "images": _convert_to_array(images, len(file_names), "images"),
        "prompts": _convert_to_array(texts, len(prompts), "prompts"),
    }
    image_keys = [compute_hash(read_image_bytes(expand_user(Path(file_name)))) for file_name in file_names]
    _check_duplicate_rows(arrays["images"], image_keys, file_names)
    _check_duplicate_rows(arrays["prompts"], prompts, prompts)
    return _create_entry(_ArrayModel(arrays, {"images": image_keys, "prompts": prompts}), name, settings)


def _create_entry(model: InMemoryModel, name: str, settings: dict[str, Any]) -> InMemoryModelEntry:
    for setting in settings:
        if setting not in _VALID_SETTINGS:
            raise StudyError(f"A model in memory has no setting '{setting}'. {suggest_name(setting, _VALID_SETTINGS)}")
    try:
        return InMemoryModelEntry(model=model, name=name, kind="encoder", **settings)
    except ValidationError as error:
        raise StudyError(f"In the model '{name}': {format_validation_error(error)}") from None


class _FunctionModel(InMemoryModel):
    def __init__(self, embed_images: Callable[[list[Any]], Any], embed_texts: Callable[[list[Any]], Any]) -> None:
        self.functions = {"images": embed_images, "prompts": embed_texts}

    def get_tower_states(self, entry: InMemoryModelEntry) -> dict[str, TowerState]:
        return {kind: TowerState() for kind in TOWER_KINDS}

    def shares_weights_with(self, other: InMemoryModel) -> bool:
        return isinstance(other, _FunctionModel) and self.functions == other.functions

    def create_encoder(self, model: ResolvedModel) -> Encoder:
        return _FunctionEncoder(self.functions, model.entry.batch_size or _DEFAULT_BATCH_SIZE)


class _FunctionEncoder:
    device_name = "the caller's device"

    def __init__(self, functions: dict[str, Callable[[list[Any]], Any]], batch_size: int) -> None:
        self.functions, self.batch_size = functions, batch_size

    def embed_images(self, images: Sequence[ImageReference]) -> Iterator[np.ndarray]:
        for batch in batched(images, self.batch_size, strict=False):
            yield self._embed_batch([image.load_image() for image in batch], "images")

    def embed_texts(self, texts: Sequence[str]) -> Iterator[np.ndarray]:
        for batch in batched(texts, self.batch_size, strict=False):
            yield self._embed_batch(list(batch), "prompts")

    def _embed_batch(self, items: list[Any], kind: str) -> np.ndarray:
        return _normalize_rows(_convert_to_array(self.functions[kind](items), len(items), kind), kind)


class _ArrayModel(InMemoryModel):
    """Stores all its embeddings on construction, so any request to embed is for an item that the arrays lack."""

    device_name = "another pipeline"

    def __init__(self, arrays: dict[str, np.ndarray], keys: dict[str, list[str]]) -> None:
        self.towers, self.prompts = {kind: TowerState() for kind in TOWER_KINDS}, keys["prompts"]
        for kind, tower in self.towers.items():
            for start in range(0, len(keys[kind]), _ROWS_PER_SHARD):
                rows = slice(start, start + _ROWS_PER_SHARD)
                table = build_vector_table(keys[kind][rows], _normalize_rows(arrays[kind][rows], kind))
                Store(tower.directory).write_rows(kind, {"tower": tower.fingerprint}, table, device=self.device_name)

    def get_tower_states(self, entry: InMemoryModelEntry) -> dict[str, TowerState]:
        return self.towers

    def create_encoder(self, model: ResolvedModel) -> Encoder:
        return self

    def embed_images(self, images: Sequence[ImageReference]) -> Iterator[np.ndarray]:
        raise _create_missing_items_error(f"{len(images):,} of the images, such as {images[0].path.name}")

    def embed_texts(self, texts: Sequence[str]) -> Iterator[np.ndarray]:
        matches = get_close_matches(texts[0], self.prompts, n=1, cutoff=0.9)
        hint = f" (the closest match is {matches[0]!a})" if matches else ""  # !a reveals invisible characters
        raise _create_missing_items_error(f"{len(texts):,} of the prompts, such as '{texts[0]}'{hint}")


def _create_missing_items_error(description: str) -> MissingResourceError:
    return MissingResourceError(
        f"The arrays are missing {description}. `scorecard_inputs` lists what a scorecard needs."
    )


def _convert_to_strings(items: Any, parameter_name: str) -> list[str]:
    if isinstance(items, str | os.PathLike | Set):
        raise StudyError(f"'{parameter_name}' must be a list in the order of the rows; got {type(items).__name__}.")
    return [str(item) for item in items]


def _check_duplicate_rows(embeddings: np.ndarray, keys: list[str], names: list[str]) -> None:
    """Raise StudyError if one key has two different embeddings, which suggests that the rows are misaligned."""
    first_rows: dict[str, int] = {}
    for row, key in enumerate(keys):
        first_row = first_rows.setdefault(key, row)
        if first_row == row:
            continue
        first_vector, second_vector = _normalize_rows(embeddings[[first_row, row]], "rows")
        if np.linalg.norm(first_vector - second_vector, axis=-1).max() > _DUPLICATE_TOLERANCE:
            raise StudyError(
                f"Rows {first_row} and {row} differ, but '{names[first_row]}' and '{names[row]}' are identical. "
                "The list must be in the order of the rows."
            )


def _convert_to_array(embeddings: Any, row_count: int, kind: str) -> np.ndarray:
    """Return a validated array with ``row_count`` rows. It may have a third axis if ``kind`` is 'images'."""
    if isinstance(embeddings, str | os.PathLike):
        embeddings = _read_npy(expand_user(Path(embeddings)))
    elif hasattr(embeddings, "detach"):
        embeddings = embeddings.detach().float().cpu().numpy()
    try:
        array = np.asarray(embeddings)
    except (ValueError, TypeError, RuntimeError) as error:
        raise StudyError(
            f"The embeddings of the {kind} cannot be converted to an array: {summarize_error(error)}"
        ) from error
    if array.dtype.kind not in "fi":  # unsigned integers are packed bits, or are quantized with a zero point
        actual_type = array.dtype if isinstance(embeddings, np.ndarray) else type(embeddings).__name__
        raise StudyError(f"The embeddings of the {kind} must be floats or signed integers; got {actual_type}.")
    if array.ndim not in ((2, 3) if kind == "images" else (2,)) or len(array) != row_count or not array.size:
        raise StudyError(f"The embeddings of {row_count:,} {kind} must have one row each; got shape {array.shape}.")
    return array


def _read_npy(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError, EOFError, SyntaxError) as error:
        raise StudyError(
            f"{path} cannot be read as one numeric array saved with numpy.save: {summarize_error(error)}"
        ) from error


def _normalize_rows(embeddings: np.ndarray, kind: str) -> np.ndarray:
    """Return unit vectors of shape (items, queries, dimensions)."""
    vectors = embeddings.reshape(len(embeddings), -1, embeddings.shape[-1]).astype(float)
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    if not (np.isfinite(norms) & (norms > 0)).all():
        raise StudyError(f"Some embeddings of the {kind} are all zero, or contain NaN or infinity.")
    return vectors / norms
