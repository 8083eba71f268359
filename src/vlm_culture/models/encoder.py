"""The base class of torch encoders: prompt validation, image loading, batching and normalization."""

import platform
import re
import sys
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, partial
from itertools import batched
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

from vlm_culture.datasets.images import ImageReference
from vlm_culture.errors import StudyError, UnreadablePromptError
from vlm_culture.models.checkpoints import require_vocabulary
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.models.runtime import BatchRunner, TorchModel

Arrays = dict[str, np.ndarray]
Tensors = dict[str, torch.Tensor]
Preprocess = Callable[[Image.Image], Tensors]  # must be picklable, since worker processes run it
Components = tuple[Any, Any, Any]  # a network, its tokenizer and its image processor or transform

_MIN_BATCHES_PER_THREAD = 4  # with fewer, threads would be idle for much of the run
_BYTE_FALLBACK_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")  # SentencePiece's


@dataclass(frozen=True)
class DeferredNormalization:
    """Preprocessing that normalizes on the GPU, so that uint8 pixels are transferred instead of float32."""

    resize: Preprocess  # returns "pixel_values" as uint8, channels first
    mean: Sequence[float]
    std: Sequence[float]

    def normalize(self, pixels: torch.Tensor) -> torch.Tensor:
        mean, std = (torch.tensor(values, device=pixels.device).view(-1, 1, 1) for values in (self.mean, self.std))
        return (pixels / 255 - mean) / std


class TorchEncoder(TorchModel, ABC):
    """An ``Encoder`` whose subclasses supply the preprocessing and the two towers.

    ``components`` are the caller's own objects. They are used unmodified, on their device and with no fast path.
    """

    preprocess: Preprocess
    deferred_normalization: DeferredNormalization | None = None  # equivalent to ``preprocess``, where it can be split
    max_tokens: int
    vocabulary: Vocabulary | None = None  # None for a tokenizer whose tokens cannot be inspected

    def __init__(self, model: ResolvedModel, components: Components | None = None) -> None:
        super().__init__(model.name, next(components[0].parameters()).device if components else None)
        self.dtype = getattr(torch, model.entry.precision)
        is_cpu = self.device.type == "cpu"
        self.image_runner = BatchRunner(model.entry.batch_size or (4 if is_cpu else 256))  # 4 fit in a CPU's cache
        self.text_runner = BatchRunner(16 if is_cpu else 512)
        self.worker_count = 0 if is_cpu else min(torch.get_num_threads(), 16)
        self.network, self.tokenizer, self.image_processor = components or self.load_components(model)
        if not components:
            self.set_network(self.network)

    @abstractmethod
    def load_components(self, model: ResolvedModel) -> Components: ...

    @abstractmethod
    def count_tokens(self, text: str) -> int: ...

    @abstractmethod
    def run_image_tower(self, inputs: Tensors) -> torch.Tensor: ...

    @abstractmethod
    def run_text_tower(self, texts: Sequence[str]) -> torch.Tensor: ...

    def embed_texts(self, texts: Sequence[str]) -> Iterator[np.ndarray]:
        for text in texts:
            if self.vocabulary:
                self.vocabulary.require_readable(text)
            if (token_count := self.count_tokens(text)) > self.max_tokens:
                raise StudyError(
                    f"The prompt '{text[:80]}…' has {token_count} tokens, and the limit of {self.name} is "
                    f"{self.max_tokens}. Shorten it."
                )
        return self.text_runner.map_batches(partial(self._compute_embeddings, self.run_text_tower), texts)

    def embed_images(self, images: Sequence[ImageReference]) -> Iterator[np.ndarray]:
        thread_count = torch.get_num_threads()
        is_x86_cpu = self.device.type == "cpu" and platform.machine() in ("x86_64", "AMD64")
        is_large = len(images) >= _MIN_BATCHES_PER_THREAD * thread_count * self.image_runner.batch_size
        if self.use_fast_path and is_x86_cpu and thread_count > 1 and is_large:
            return self._embed_in_threads(images, thread_count)
        return self._embed_with_data_loader(images)

    def _embed_in_threads(self, images: Sequence[ImageReference], thread_count: int) -> Iterator[np.ndarray]:
        """Run one batch per thread, which avoids synchronization and overlaps decoding with matrix products."""

        def embed_batch(batch: Sequence[ImageReference]) -> list[np.ndarray]:
            return list(self._embed_arrays(_preprocess_batch(self.preprocess, batch), None))

        executor = ThreadPoolExecutor(thread_count, initializer=_disable_intra_op_parallelism)
        try:
            for chunks in executor.map(embed_batch, batched(images, self.image_runner.batch_size, strict=False)):
                yield from chunks
        finally:
            executor.shutdown(cancel_futures=True)
            torch.set_num_threads(thread_count)

    def _embed_with_data_loader(self, images: Sequence[ImageReference]) -> Iterator[np.ndarray]:
        normalization = self.deferred_normalization if self.use_fast_path and self.worker_count else None
        worker_count = min(self.worker_count, (len(images) - 1) // self.image_runner.batch_size)
        data_loader = DataLoader(
            images,
            batch_size=self.image_runner.batch_size,
            collate_fn=partial(_preprocess_batch, normalization.resize if normalization else self.preprocess),
            num_workers=worker_count,
            # Python's default start method would re-import the caller's script and torch in each worker.
            multiprocessing_context="fork" if worker_count and sys.platform == "linux" else None,
            pin_memory=self.device.type == "cuda",  # its thread reads the workers' pipes while the GPU is busy
        )
        for arrays in data_loader:
            yield from self._embed_arrays(arrays, normalization)

    def _embed_arrays(
        self, arrays: Arrays | StudyError, normalization: DeferredNormalization | None
    ) -> Iterator[np.ndarray]:
        if isinstance(arrays, StudyError):
            raise arrays

        def embed_rows(rows: Sequence[int]) -> np.ndarray:
            inputs = {
                name: torch.from_numpy(array[rows[0] : rows[-1] + 1]).to(self.device) for name, array in arrays.items()
            }
            if normalization:
                inputs["pixel_values"] = normalization.normalize(inputs["pixel_values"])
            return self._compute_embeddings(self.run_image_tower, inputs)

        return self.image_runner.map_batches(embed_rows, range(len(arrays["pixel_values"])))

    def _compute_embeddings(self, run_tower: Callable[[Any], torch.Tensor], inputs: Any) -> np.ndarray:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            vectors = run_tower(inputs)
        if not vectors.isfinite().all():
            raise StudyError(f"{self.name} returns embeddings with NaN or infinity. Check its weights and precision.")
        if not vectors.any(dim=-1).all():
            raise StudyError(f"{self.name} returns embeddings that are all zero. Check its weights and precision.")
        vectors = torch.nn.functional.normalize(vectors.float(), dim=-1)
        return vectors.reshape(len(vectors), -1, vectors.shape[-1]).cpu().numpy()


def _disable_intra_op_parallelism() -> None:
    torch.get_num_threads()  # a thread's first call copies the process's setting, and would overwrite its own
    torch.set_num_threads(1)


def _preprocess_batch(preprocess: Preprocess, images: Sequence[ImageReference]) -> Arrays | StudyError:
    """Return arrays, which a worker sends through a pipe. Tensors would exceed Docker's 64 MB of shared memory."""
    try:
        samples = [preprocess(image.load_image()) for image in images]
    except StudyError as error:
        return error  # if a worker raised it, DataLoader would add a traceback to the message
    return {name: np.stack([sample[name].numpy() for sample in samples]) for name in samples[0]}


class LetterEncoding(Enum):
    TOKEN = auto()
    BYTES = auto()
    UNKNOWN = auto()


class Vocabulary:
    """Detects words that a tokenizer cannot represent. ``classify_letter`` returns how it encodes one letter.

    A word is unreadable if one of its letters becomes the unknown token, or if most of its letters are split into
    UTF-8 bytes. Latin letters are exempt, since a word such as "Côte" is recognizable without one. So is punctuation,
    which SigLIP deletes by design.
    """

    def __init__(self, classify_letter: Callable[[str], LetterEncoding], model_name: str) -> None:
        self.classify_letter, self.model_name = cache(classify_letter), model_name

    @classmethod
    def from_transformers(cls, tokenizer: Any, clean_text: Callable[[str], str], model_name: str) -> Self:
        """Wrap a transformers tokenizer. ``clean_text`` is applied before tokenization."""
        require_vocabulary(tokenizer, model_name)

        def classify_letter(letter: str) -> LetterEncoding:
            token_ids = tokenizer(clean_text(letter), add_special_tokens=False)["input_ids"]
            tokens = tokenizer.convert_ids_to_tokens(token_ids)
            if tokenizer.unk_token in tokens:
                return LetterEncoding.UNKNOWN
            if any(_BYTE_FALLBACK_TOKEN.fullmatch(token) for token in tokens):
                return LetterEncoding.BYTES
            return _classify_token_ids(token_ids, tokenizer.decode)

        return cls(classify_letter, model_name)

    @classmethod
    def from_clip(cls, tokenizer: Any, model_name: str) -> Self:
        """Wrap open_clip's ``SimpleTokenizer``, which is CLIP's byte-level BPE."""
        return cls(lambda letter: _classify_token_ids(tokenizer.encode(letter), tokenizer.decode), model_name)

    def require_readable(self, text: str) -> None:
        if text.isascii():
            return
        for word in re.findall(r"[^\W\d_]+", text):
            encodings = [self.classify_letter(letter) for letter in word if not _is_latin(letter)]
            if LetterEncoding.UNKNOWN in encodings or encodings.count(LetterEncoding.BYTES) > len(word) / 2:
                raise UnreadablePromptError(
                    f"{self.model_name} cannot read the prompt '{text[:80]}': its tokenizer has no tokens for letters "
                    f"of '{word[:20]}', so its scores would be meaningless. Use a multilingual model, or write the "
                    "prompt in English."
                )


def _is_latin(letter: str) -> bool:
    """Modifier letters, such as the ʻokina in Hawaiʻi, count as Latin."""
    return unicodedata.name(letter, "").startswith(("LATIN", "MODIFIER", "MASCULINE", "FEMININE"))


def _classify_token_ids(token_ids: list[int], decode: Callable[[list[int]], str]) -> LetterEncoding:
    """A byte-level token that contains only part of a letter decodes to U+FFFD."""
    is_split = any("\N{REPLACEMENT CHARACTER}" in decode([token_id]) for token_id in token_ids)
    return LetterEncoding.BYTES if is_split else LetterEncoding.TOKEN
