"""Hash each tower of a loaded encoder, over everything that determines that tower's embeddings.

The hash is computed from the network and not from its files, so it also identifies a model that was saved again,
merged with an adapter or never saved. A weight or setting that may belong to either tower is included in both.
Fingerprints are store keys: any change to the hashed values orphans stored embeddings.
"""

import hashlib
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from vlm_culture.store import compute_hash

_IMAGE_PREFIXES = ("vision_model.", "visual_projection.", "vision_projection.", "query_tokens", "visual.")
_TEXT_PREFIXES = (
    *("text_model.", "text_projection", "embeddings."),
    *("text.", "transformer.", "token_embedding.", "positional_embedding", "ln_final."),  # open_clip's
)
_LOGIT_PARAMETERS = ("logit_scale", "logit_bias")  # cosine similarity does not use them
_IGNORED_SETTINGS = (
    *("_name_or_path", "architectures", "dtype", "transformers_version", "processor_class"),
    "do_convert_rgb",  # every image is already RGB
)
_MODE_ATTRIBUTES = ("training", "grad_checkpointing", "gradient_checkpointing", "output_dict")
_SAMPLE_TEXT = "  A Photo of Côte d'Ivoire, 2 WOMEN & 一个人!"


def compute_fingerprint(encoder: Any, kind: str) -> str:
    """Return the hash of the tower that embeds ``kind``: 'images' or 'prompts'."""
    network, tokenizer, is_image_tower = encoder.network, encoder.tokenizer, kind == "images"
    architecture: Any
    preprocessing: Any
    if hasattr(network, "config"):
        architecture = _describe_config(network.config) | {"text_config" if is_image_tower else "vision_config": None}
        preprocessing = (
            _get_non_default_settings(encoder.image_processor) if is_image_tower else _describe_tokenizer(tokenizer)
        )
    else:
        architecture = _describe_open_clip_layers(network, kind)
        preprocessing = hash_transform_output(encoder) if is_image_tower else _describe_open_clip_tokenizer(tokenizer)
    fields = [kind, _hash_weights(network, kind), architecture, preprocessing, str(encoder.dtype)]
    return compute_hash(json.dumps(fields, sort_keys=True, default=str).encode())


def compute_checksum(network: torch.nn.Module, kind: str) -> str:
    """Return a hash that is far cheaper than a fingerprint, and changes with a training step or a replaced layer."""
    weights = [weight for name, weight in network.named_parameters() if _is_in_tower(name, kind)]
    sums = [float(weight.detach().sum(dtype=torch.float32)) for weight in weights]
    return compute_hash(str([sums, [type(layer).__name__ for layer in get_tower_layers(network, kind).values()]]))


def get_scalar_attributes(layer: torch.nn.Module) -> dict[str, Any]:
    """Return the public attributes that configure ``layer``, without its modes."""
    return {
        name: value
        for name, value in vars(layer).items()
        if isinstance(value, int | float | str | tuple) and name not in _MODE_ATTRIBUTES and name[0] != "_"
    }


def get_tower_layers(network: torch.nn.Module, kind: str) -> dict[str, torch.nn.Module]:
    return {name: layer for name, layer in network.named_modules() if name and _is_in_tower(f"{name}.", kind)}


def hash_transform_output(encoder: Any) -> str:
    """Identify an image transform, which may be any function, by its output for a wide and a tall noise image."""
    rng, hasher = np.random.default_rng(0), hashlib.sha256()
    for shape in ((23, 57, 3), (701, 467, 3)):
        image = Image.fromarray(rng.integers(0, 256, shape, dtype=np.uint8))
        hasher.update(_get_tensor_bytes(encoder.preprocess(image)["pixel_values"]))
    return hasher.hexdigest()


def _is_in_tower(weight_name: str, kind: str) -> bool:
    """Return False only for a weight that the tower certainly does not use."""
    other_tower_prefixes = _TEXT_PREFIXES if kind == "images" else _IMAGE_PREFIXES
    return not weight_name.startswith((*other_tower_prefixes, *_LOGIT_PARAMETERS))


def _hash_weights(network: torch.nn.Module, kind: str) -> str:
    hasher = hashlib.sha256()
    for name, weight in sorted(network.state_dict().items()):
        if _is_in_tower(name, kind):
            hasher.update(f"{name} {weight.dtype} {tuple(weight.shape)}".encode())
            hasher.update(_get_tensor_bytes(weight))
    return hasher.hexdigest()


def _get_tensor_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data


def _get_non_default_settings(config: Any) -> dict[str, Any]:
    """Omit the class's defaults, since each release of transformers lists different ones."""
    values, defaults = (json.loads(json.dumps(item.to_dict(), default=str)) for item in (config, type(config)()))
    settings = {
        name: value for name, value in values.items() if name not in _IGNORED_SETTINGS and value != defaults.get(name)
    }
    return settings | {"class": type(config).__name__}


def _describe_config(config: Any) -> dict[str, Any]:
    description = _get_non_default_settings(config)
    for name in vars(config):
        if hasattr(subconfig := getattr(config, name, None), "to_dict"):
            description[name] = _get_non_default_settings(subconfig)
    return description


def _describe_open_clip_layers(network: torch.nn.Module, kind: str) -> list[Any]:
    """open_clip networks have no configuration object, so list each layer's class, attributes and buffers."""
    root = {"": network} if kind == "prompts" else {}  # CLIP's text settings are attributes of the root module
    descriptions = []
    for name, layer in (root | get_tower_layers(network, kind)).items():
        buffer_hashes = [compute_hash(_get_tensor_bytes(buffer).tobytes()) for buffer in layer.buffers(recurse=False)]
        descriptions.append([name, type(layer).__name__, get_scalar_attributes(layer), buffer_hashes])
    return descriptions


def _describe_tokenizer(tokenizer: Any) -> list[Any]:
    if hasattr(tokenizer, "backend_tokenizer"):
        definition = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    else:
        with tempfile.TemporaryDirectory() as directory:
            definition = [compute_hash(Path(file).read_bytes()) for file in tokenizer.save_vocabulary(directory)]
    sample_encoding = dict(tokenizer(_SAMPLE_TEXT))
    return [definition, tokenizer.get_added_vocab(), tokenizer.pad_token_id, sample_encoding]


def _describe_open_clip_tokenizer(tokenizer: Any) -> list[Any]:
    is_wrapper = hasattr(tokenizer, "tokenizer")
    definition = _describe_tokenizer(tokenizer.tokenizer) if is_wrapper else getattr(tokenizer, "encoder", None)
    return [definition, tokenizer([_SAMPLE_TEXT]).tolist()]
