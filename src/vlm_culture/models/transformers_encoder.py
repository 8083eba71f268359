"""Encoders from transformers: CLIP-style models, SigLIP, BLIP-2's retrieval model and sentence embeddings."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from vlm_culture.models.checkpoints import load_pretrained_network, load_processor, override_preprocessing
from vlm_culture.models.encoder import Components, DeferredNormalization, Tensors, TorchEncoder, Vocabulary
from vlm_culture.models.local import read_json
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.models.runtime import BatchRunner, TorchModel

# These only resize, crop and normalize.
_SIMPLE_PROCESSORS = ("BlipImageProcessor", "CLIPImageProcessor", "SiglipImageProcessor")


class DualEncoder(TorchEncoder):
    """Any model with ``get_image_features`` and ``get_text_features``."""

    model_class_name = "AutoModel"
    image_processor_options: dict[str, Any] = {}

    def __init__(self, model: ResolvedModel, components: Components | None = None) -> None:
        super().__init__(model, components)
        self.vocabulary = Vocabulary.from_transformers(self.tokenizer, self.clean_text, self.name)
        self.preprocess = partial(_preprocess_image, self.image_processor)
        self.deferred_normalization = _defer_normalization(self.image_processor)
        self.max_tokens = self.get_token_limit()

    def load_components(self, model: ResolvedModel) -> Components:
        network = load_pretrained_network(getattr(transformers, self.model_class_name), model, dtype=torch.float32)
        tokenizer = load_processor(transformers.AutoTokenizer, model)
        image_processor = load_processor(transformers.AutoImageProcessor, model, **self.image_processor_options)
        return network, tokenizer, override_preprocessing(image_processor, model)

    def get_token_limit(self) -> int:
        return min(self.tokenizer.model_max_length, self.network.config.text_config.max_position_embeddings)

    def clean_text(self, text: str) -> str:
        return text

    def count_tokens(self, text: str) -> int:
        return len(self.tokenizer(self.clean_text(text))["input_ids"])

    def tokenize_texts(self, texts: Sequence[str], **options: Any) -> Any:
        cleaned_texts = [self.clean_text(text) for text in texts]
        return self.tokenizer(cleaned_texts, padding_side="right", return_tensors="pt", **options).to(self.device)

    def run_image_tower(self, inputs: Tensors) -> torch.Tensor:
        return self.network.get_image_features(**inputs).pooler_output

    def run_text_tower(self, texts: Sequence[str]) -> torch.Tensor:
        return self.network.get_text_features(**self.tokenize_texts(texts, padding=True)).pooler_output


class SiglipEncoder(DualEncoder):
    """SigLIP is trained on lower-case text, and pools the last padded position with no attention mask."""

    def clean_text(self, text: str) -> str:
        return text.lower()

    def run_text_tower(self, texts: Sequence[str]) -> torch.Tensor:
        max_length = self.network.config.text_config.max_position_embeddings
        inputs = self.tokenize_texts(texts, padding="max_length", max_length=max_length)
        return self.network.get_text_features(input_ids=inputs["input_ids"]).pooler_output


class Blip2Encoder(DualEncoder):
    """BLIP-2's contrastive head, with LAVIS's text and image preprocessing. An image has 32 query vectors."""

    model_class_name = "Blip2ForImageTextRetrieval"
    image_processor_options = {"backend": "pil"}

    def get_token_limit(self) -> int:
        return 32

    def clean_text(self, text: str) -> str:
        return " ".join(re.sub(r'[.!"()*#:;~]', " ", text.lower()).split())

    def run_image_tower(self, inputs: Tensors) -> torch.Tensor:
        patches = self.network.vision_model(pixel_values=inputs["pixel_values"]).last_hidden_state
        queries = self.network.query_tokens.expand(len(patches), -1, -1)
        hidden_states = self.network.qformer(query_embeds=queries, encoder_hidden_states=patches).last_hidden_state
        return self.network.vision_projection(hidden_states)

    def run_text_tower(self, texts: Sequence[str]) -> torch.Tensor:
        inputs = self.tokenize_texts(texts, padding=True)
        embeddings = self.network.embeddings(input_ids=inputs["input_ids"])
        output = self.network.qformer(query_embeds=embeddings, query_length=0, attention_mask=inputs["attention_mask"])
        return self.network.text_projection(output.last_hidden_state[:, 0])


class PhraseEncoder(TorchModel):
    """Mean-pooled sentence embeddings, for finding a phrase's nearest neighbors in the glossary."""

    def __init__(self, model: ResolvedModel) -> None:
        super().__init__(model.name)
        self.set_network(load_pretrained_network(transformers.AutoModel, model, dtype=torch.float32))
        self.tokenizer = load_processor(transformers.AutoTokenizer, model)

    def embed_texts(self, texts: Sequence[str]) -> Iterator[np.ndarray]:
        return BatchRunner(128).map_batches(self._embed_batch, texts)

    def _embed_batch(self, texts: Sequence[str]) -> np.ndarray:
        inputs = self.tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt").to(self.device)
        hidden_states = self.network(**inputs).last_hidden_state * inputs["attention_mask"][..., None]
        return torch.nn.functional.normalize(hidden_states.sum(dim=1), dim=-1).cpu().numpy()


def get_encoder_class(model_type: str) -> type[DualEncoder]:
    return {"siglip": SiglipEncoder, "siglip2": SiglipEncoder, "blip-2": Blip2Encoder}.get(model_type, DualEncoder)


def load_encoder(model: ResolvedModel) -> DualEncoder:
    model_type = read_json(model.get_config_directory() / "config.json")["model_type"]
    return get_encoder_class(model_type)(model)


def _preprocess_image(processor: Any, image: Image.Image, **options: Any) -> Tensors:
    return {name: value[0] for name, value in processor(images=[image], return_tensors="pt", **options).items()}


def _defer_normalization(processor: Any) -> DeferredNormalization | None:
    is_simple = type(processor).__name__.startswith(_SIMPLE_PROCESSORS)
    if not (is_simple and processor.do_rescale and processor.rescale_factor == 1 / 255 and processor.do_normalize):
        return None
    resize = partial(_preprocess_image, processor, do_rescale=False, do_normalize=False)
    return DeferredNormalization(resize, processor.image_mean, processor.image_std)
