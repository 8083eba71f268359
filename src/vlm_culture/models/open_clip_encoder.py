"""Encoders in open_clip's format: tags, Hub repositories, and checkpoints such as ALIP's and LaCLIP's."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import open_clip
import torch
from PIL import Image
from torchvision.transforms import Compose, PILToTensor

from vlm_culture.errors import StudyError
from vlm_culture.models import releases
from vlm_culture.models.checkpoints import (
    StateDict,
    load_weights,
    merge_adapter,
    read_checkpoint,
    validate_preprocessing,
)
from vlm_culture.models.encoder import Components, DeferredNormalization, Tensors, TorchEncoder, Vocabulary
from vlm_culture.models.resolution import ResolvedModel

_LACLIP_OPTIONS = {
    "force_quick_gelu": True,  # affects only the text tower
    "image_mean": (0.485, 0.456, 0.406),
    "image_std": (0.229, 0.224, 0.225),
    "image_interpolation": "bilinear",
    "vision_cfg": {
        "timm_model_name": "vit_base_patch16_224",
        "timm_pool": "token",
        "timm_proj": "linear",
        "timm_model_kwargs": {"qk_norm": True},
        "image_size": 224,
    },
}


class OpenClipEncoder(TorchEncoder):
    def __init__(self, model: ResolvedModel, components: Components | None = None) -> None:
        super().__init__(model, components)
        self.preprocess = partial(_preprocess_image, self.image_processor)
        self.deferred_normalization = None if components else _defer_normalization(self.image_processor)
        if isinstance(self.tokenizer, open_clip.tokenizer.HFTokenizer):
            self.vocabulary = Vocabulary.from_transformers(self.tokenizer.tokenizer, self.tokenizer.clean_fn, self.name)
        elif isinstance(self.tokenizer, open_clip.tokenizer.SimpleTokenizer):
            self.vocabulary = Vocabulary.from_clip(self.tokenizer, self.name)
        self.max_tokens = self.tokenizer.context_length

    def load_components(self, model: ResolvedModel) -> Components:
        validate_preprocessing(model, releases.PREPROCESSING_OPTIONS)
        name, options = _build_factory_arguments(model)
        options |= _prefix_image_options(model.entry.preprocessing)
        logging.getLogger("open_clip").setLevel(logging.ERROR)  # it warns of random weights before the checkpoint loads
        network, _, transform = open_clip.create_model_and_transforms(name, **options)
        if model.entry.architecture:
            weights = read_checkpoint(model.get_local_path("source"))
            if model.open_clip_name == releases.LACLIP_TIMM:
                weights = _convert_laclip_weights(weights)
            load_weights(network, weights, model.name)
        return merge_adapter(network, model), _load_tokenizer(model, name), transform

    def count_tokens(self, text: str) -> int:
        token_ids = self.tokenizer([text], context_length=self.max_tokens + len(text.encode()) + 2)[0]
        inner_tokenizer = getattr(self.tokenizer, "tokenizer", None)
        pads_with_eos = inner_tokenizer is not None and inner_tokenizer.eos_token_id == inner_tokenizer.pad_token_id
        return int((token_ids != token_ids[-1]).nonzero().max()) + 1 + pads_with_eos

    def run_image_tower(self, inputs: Tensors) -> torch.Tensor:
        return self.network.encode_image(inputs["pixel_values"])

    def run_text_tower(self, texts: Sequence[str]) -> torch.Tensor:
        token_ids, network = self.tokenizer(list(texts)).to(self.device), self.network
        if not self.use_fast_path or getattr(network, "attn_mask", None) is None or network.text_pool_type != "argmax":
            return network.encode_text(token_ids)
        # A causal tower pools the end token, so the padding after it has no effect and is skipped.
        length = int(token_ids.argmax(dim=-1).max()) + 1
        overrides = {
            "positional_embedding": network.positional_embedding[:length],
            "attn_mask": network.attn_mask[:length, :length],
        }
        return torch.func.functional_call(network, overrides, (None, token_ids[:, :length]), tie_weights=False)[1]


def _build_factory_arguments(model: ResolvedModel) -> tuple[str, dict[str, Any]]:
    """Return the model name and the options for ``open_clip.create_model_and_transforms``."""
    options: dict[str, Any] = {"pretrained_text": False}
    if model.entry.architecture:
        options["load_weights"] = False
    name = model.open_clip_name
    if name is None:
        directory = model.get_config_directory()
        has_weights = any(file.suffix in (".safetensors", ".bin", ".pth") for file in directory.iterdir())
        if not (has_weights or model.entry.architecture):
            raise StudyError(f"{directory} contains no weights.")
        return f"local-dir:{directory}", options
    if name == releases.LACLIP_TIMM:
        return "ViT-B-16", options | _LACLIP_OPTIONS
    if not model.entry.architecture:
        files = sorted(model.get_local_path("source").glob("open_clip_*model.*"), key=lambda file: file.suffix)
        options["pretrained"] = str(files[-1])
    release_config, text_config = releases.get_release_config(name), releases.get_text_config(name)
    options["force_quick_gelu"] = release_config.quick_gelu
    if text_config.get("hf_model_name") and text_config["hf_model_name"] == text_config.get("hf_tokenizer_name"):
        # The text tower's configuration is in the tokenizer's repository, so the same commit pins it.
        directory = _get_tokenizer_directory(model)
        options["text_cfg"] = text_config | {"hf_model_name": str(directory), "hf_model_pretrained": False}
    return releases.split_name(name)[0], options | _prefix_image_options(release_config.preprocessing)


def _prefix_image_options(preprocessing: dict[str, Any]) -> dict[str, Any]:
    return {f"image_{name}": value for name, value in preprocessing.items()}


def _convert_laclip_weights(weights: StateDict) -> StateDict:
    converted = {name.replace("visual.", "visual.trunk.", 1): weight for name, weight in weights.items()}
    converted["visual.head.proj.weight"] = converted.pop("image_projection").T
    return converted


def _get_tokenizer_directory(model: ResolvedModel) -> Path:
    if "tokenizer" not in model.versions:
        raise StudyError(f"'{model.name}' needs its tokenizer from the Hub. Run `vlm-culture download` while online.")
    return model.get_local_path("tokenizer")


def _load_tokenizer(model: ResolvedModel, name: str) -> Any:
    """Load a Hub tokenizer from its pinned commit, and any other by the open_clip model ``name``."""
    config = releases.get_text_config(model.open_clip_name) if model.open_clip_name else {}
    if not config.get("hf_tokenizer_name"):
        return open_clip.get_tokenizer(name)
    options = {"tokenizer_mode": config.get("tokenizer_mode"), **config.get("tokenizer_kwargs", {})}
    directory = _get_tokenizer_directory(model)
    return open_clip.tokenizer.HFTokenizer(str(directory), config.get("context_length", 77), **options)


def _preprocess_image(transform: Callable[[Image.Image], torch.Tensor], image: Image.Image) -> Tensors:
    return {"pixel_values": transform(image)}


def _defer_normalization(transform: Compose) -> DeferredNormalization:
    *resize_steps, _to_tensor, normalize = transform.transforms
    resize = partial(_preprocess_image, Compose([*resize_steps, PILToTensor()]))
    return DeferredNormalization(resize, normalize.mean, normalize.std)
