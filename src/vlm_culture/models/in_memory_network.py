"""Run the caller's torch network without changing its weights, modes, device or gradients.

This module also detects modifications that neither the weights nor the configuration show, such as hooks.
"""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from accelerate.utils import extract_model_from_parallel
from PIL import Image
from torch import nn

from vlm_culture.datasets.images import ImageReference
from vlm_culture.errors import StudyError, summarize_error
from vlm_culture.models import fingerprints
from vlm_culture.models.encoder import TorchEncoder
from vlm_culture.models.protocols import TOWER_KINDS, Encoder, InMemoryModel, InMemoryModelEntry, TowerState
from vlm_culture.models.resolution import IN_MEMORY_LOADER, ResolvedModel
from vlm_culture.models.transformers_encoder import Blip2Encoder, get_encoder_class

_LIBRARIES = ("torch", "transformers", "open_clip", "timm")
_SAMPLE_TEXTS = ["A photo of a person.", "A person from Peru."]
_TOLERANCE = 1e-4  # relative error between two forward passes on one device
_AUTOCAST_TOLERANCE = 0.05  # mixed-precision training replaces an instance's forward with one under autocast


class InMemoryNetwork(InMemoryModel):
    """A transformers or open_clip encoder, with the arguments of ``from_model``."""

    def __init__(self, model: Any, processor: Any, tokenizer: Any) -> None:
        self.network = network = _unwrap_network(model)
        self.is_open_clip = hasattr(network, "encode_image") and hasattr(network, "encode_text")
        if self.is_open_clip:
            if not (callable(processor) and callable(tokenizer)):
                raise StudyError(
                    "An open_clip model needs its transform and tokenizer: from_model(model, preprocess, tokenizer)."
                )
        elif hasattr(network, "get_text_features") or type(network).__name__ == Blip2Encoder.model_class_name:
            tokenizer = getattr(processor, "tokenizer", None) if tokenizer is None else tokenizer
            processor = getattr(processor, "image_processor", processor)
            if tokenizer is None or not hasattr(processor, "preprocess"):
                raise StudyError("A transformers model needs its processor, or its image processor and tokenizer.")
        else:
            raise StudyError(
                f"{type(model).__name__} is not an image-text encoder from transformers or open_clip. "
                "Pass the encoder inside it, or use from_functions."
            )
        self.processor, self.tokenizer = processor, deepcopy(tokenizer)  # each call changes a tokenizer's padding state
        self._towers: dict[str, TowerState] = {}

    @property
    def precision(self) -> str:
        dtypes = {str(weight.dtype).removeprefix("torch.") for weight in self.network.parameters()}
        return next((dtype for dtype in ("bfloat16", "float16") if dtype in dtypes), "float32")

    def get_tower_states(self, entry: InMemoryModelEntry) -> dict[str, TowerState]:
        encoder = self._create_torch_encoder(ResolvedModel(entry, IN_MEMORY_LOADER, {}))
        with _use_evaluation_mode(self.network):
            if self.is_open_clip and len({fingerprints.hash_transform_output(encoder) for _ in range(2)}) > 1:
                raise StudyError("The image transform is random. Pass the validation transform, not the training one.")
            _require_library_forward(encoder)
            modified_towers = _find_modified_towers(self.network)
            for kind in TOWER_KINDS:
                # A hook or a custom layer may have state outside the network, so its results are never reused.
                is_modified = kind in modified_towers
                fingerprint = uuid.uuid4().hex if is_modified else fingerprints.compute_fingerprint(encoder, kind)
                checksum = fingerprints.compute_checksum(self.network, kind)
                if kind in self._towers and self._towers[kind].fingerprint == fingerprint:
                    self._towers[kind] = replace(self._towers[kind], checksum=checksum)
                else:
                    self._towers[kind] = TowerState(fingerprint, checksum)
        return dict(self._towers)

    def create_encoder(self, model: ResolvedModel) -> Encoder:
        self.require_unchanged(model)
        return _EvaluationModeEncoder(self._create_torch_encoder(model))

    def require_unchanged(self, model: ResolvedModel) -> None:
        for kind, tower in model.towers.items():
            if fingerprints.compute_checksum(self.network, kind) != tower.checksum:
                raise StudyError(f"'{model.name}' has changed since this Audit first used it. Open a new Audit.")

    def shares_weights_with(self, other: InMemoryModel) -> bool:
        """Frozen weights do not count, unless the two networks share every weight."""
        if not isinstance(other, InMemoryNetwork):
            return False
        other_addresses = {weight.data_ptr() for weight in other.network.parameters()}
        weights = list(self.network.parameters())
        shared_weights = [weight for weight in weights if weight.data_ptr() in other_addresses]
        return len(shared_weights) == len(weights) or any(weight.requires_grad for weight in shared_weights)

    def _create_torch_encoder(self, model: ResolvedModel) -> TorchEncoder:
        components = (self.network, self.tokenizer, self.processor)
        if self.is_open_clip:
            from vlm_culture.models.open_clip_encoder import OpenClipEncoder  # open_clip is slow to import

            return OpenClipEncoder(model, components)
        return get_encoder_class(self.network.config.model_type)(model, components)


class _EvaluationModeEncoder:
    """An encoder whose network is in evaluation mode only while it computes a batch."""

    def __init__(self, encoder: TorchEncoder) -> None:
        self.encoder, self.device_name = encoder, encoder.device_name

    def embed_images(self, images: Sequence[ImageReference]) -> Iterator[np.ndarray]:
        return self._iterate_batches(self.encoder.embed_images(images))

    def embed_texts(self, texts: Sequence[str]) -> Iterator[np.ndarray]:
        return self._iterate_batches(self.encoder.embed_texts(texts))

    def _iterate_batches(self, batches: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        while True:
            with _use_evaluation_mode(self.encoder.network):
                batch = next(batches, None)
            if batch is None:
                return
            yield batch


@contextmanager
def _use_evaluation_mode(network: nn.Module) -> Iterator[None]:
    """Restore each layer's own mode on exit, since a frozen tower's may differ from the rest."""
    training_flags = {layer: layer.training for layer in network.modules()}
    try:
        for layer in training_flags:
            layer.training = False
        with torch.random.fork_rng(devices=[]), torch.no_grad():  # a DataLoader draws a seed
            yield
    finally:
        for layer, is_training in training_flags.items():
            layer.training = is_training


def _unwrap_network(model: Any) -> Any:
    """Return the network inside torch.compile, data parallelism and PEFT, nested in any order."""
    network = extract_model_from_parallel(model, keep_torch_compile=False) if isinstance(model, nn.Module) else model
    if network is not model:
        return _unwrap_network(network)
    return _unwrap_network(model.get_base_model()) if hasattr(model, "get_base_model") else model


def _find_modified_towers(network: nn.Module) -> set[str]:
    """Return the towers, of 'images' and 'prompts', that differ from what the library builds."""
    # The towers do not call the network's own forward, which ``_require_library_forward`` covers.
    if not _is_library_class(type(network)) or _find_replaced_methods(network) - {"forward"}:
        return set(TOWER_KINDS)
    modified_towers = {
        kind for kind in TOWER_KINDS if any(map(_is_customized, fingerprints.get_tower_layers(network, kind).values()))
    }
    if hasattr(network, "config"):  # transformers' fingerprint has the configuration in place of the layers
        with torch.device("meta"):
            reference = type(network)(deepcopy(network.config))
        modified_towers |= {
            kind for kind in TOWER_KINDS if _describe_layers(network, kind) != _describe_layers(reference, kind)
        }
    return modified_towers


def _require_library_forward(encoder: Any) -> None:
    """Raise StudyError if calling ``encoder.network`` returns other outputs than its library's ``forward``.

    The towers are called directly, so a head in a subclass's ``forward``, or in a hook on the whole network, would
    be omitted from the measurement.
    """
    network = encoder.network
    library_class: Any = next(base for base in type(network).__mro__ if _is_library_class(base))
    has_custom_forward = type(network).forward is not library_class.forward or "forward" in vars(network)
    if library_class is nn.Module or not (has_custom_forward or _has_hooks(network)):
        return

    hint = "Use from_functions, with functions that return the embeddings that the model is used with."
    arguments, keywords = _build_sample_inputs(encoder)
    with torch.autocast(encoder.device.type, encoder.dtype, enabled=encoder.dtype != torch.float32):
        expected = _index_tensors(library_class.forward(network, *arguments, **keywords))
        try:
            actual = _index_tensors(network(*arguments, **keywords))
        except Exception as error:  # the caller's forward may require any arguments
            raise StudyError(
                f"The forward of '{encoder.name}' cannot be compared with {library_class.__name__}.forward: "
                f"{summarize_error(error)}. {hint}"
            ) from error
    tolerance = _AUTOCAST_TOLERANCE if "forward" in vars(network) else _TOLERANCE
    for key, tensor in expected.items():
        if key not in actual or not _is_close(actual[key], tensor, tolerance):
            raise StudyError(
                f"The forward of '{encoder.name}' differs from {library_class.__name__}.forward in output {key!r}, "
                f"and from_model measures only the towers. {hint}"
            )


def _is_library_class(layer_class: type) -> bool:
    return layer_class.__module__.split(".")[0] in _LIBRARIES


def _has_hooks(layer: nn.Module) -> bool:
    """torch has no function that lists hooks, but a new hook's handle refers to the registry that it was added to."""
    for register_hook in (layer.register_forward_pre_hook, layer.register_forward_hook):
        with register_hook(lambda *_: None) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


def _find_replaced_methods(layer: nn.Module) -> set[str]:
    return {name for name, value in vars(layer).items() if callable(value) and hasattr(type(layer), name)}


def _is_customized(layer: nn.Module) -> bool:
    return _has_hooks(layer) or not _is_library_class(type(layer)) or bool(_find_replaced_methods(layer))


def _describe_layers(network: nn.Module, kind: str) -> dict[str, Any]:
    """Return each layer's class and scalar attributes, except the path that it was loaded from."""
    return {
        name: (type(layer), fingerprints.get_scalar_attributes(layer) | {"name_or_path": None})
        for name, layer in fingerprints.get_tower_layers(network, kind).items()
    }


def _build_sample_inputs(encoder: Any) -> tuple[list[torch.Tensor], dict[str, torch.Tensor]]:
    """Return the positional and keyword arguments of the library's ``forward``, for two images and two texts."""
    images = [Image.radial_gradient("L"), Image.linear_gradient("L")]
    samples = [encoder.preprocess(image.convert("RGB")) for image in images]
    image_inputs = {name: torch.stack([sample[name] for sample in samples]).to(encoder.device) for name in samples[0]}
    if hasattr(encoder.network, "encode_image"):
        return [image_inputs["pixel_values"], encoder.tokenizer(_SAMPLE_TEXTS).to(encoder.device)], {}
    text_inputs = encoder.tokenize_texts(_SAMPLE_TEXTS, padding=True, return_token_type_ids=False)
    return [], {**image_inputs, **text_inputs}


def _index_tensors(output: Any) -> dict[str | int, torch.Tensor]:
    """Return the tensors in a ``forward``'s output, by name or by index."""
    if isinstance(output, Mapping):
        values = dict(output)
    else:
        values = dict(enumerate(output if isinstance(output, tuple | list) else [output]))
    return {key: value.float() for key, value in values.items() if torch.is_tensor(value)}


def _is_close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    return actual.shape == expected.shape and bool((actual - expected).norm() <= tolerance * expected.norm())
