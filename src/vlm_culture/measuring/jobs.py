"""Jobs: the items that one model must process, and the loop that stores their results."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from vlm_culture.datasets.images import ImageReference
from vlm_culture.errors import StudyError
from vlm_culture.models.environment import require_torch
from vlm_culture.models.loading import load_model
from vlm_culture.models.protocols import Encoder, Generator
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.models.settings import Sampling
from vlm_culture.progress import log
from vlm_culture.store import Spec, Store, build_vector_table, compute_hash

SAVE_INTERVAL_SECONDS = 15.0
_MAX_EXAMPLES = 8
_RESPONSE_SCHEMA = pa.schema({"key": pa.string(), "text": pa.string(), "cut": pa.bool_()})

JobResults = Iterator[tuple[str, pa.Table]]  # chunks of rows, each with the name of the device that computed it


@dataclass(frozen=True)
class Job(ABC):
    """The ``items`` that ``model`` has yet to process. ``stored_count`` is the number of results already stored."""

    kind: ClassVar[str]
    model: ResolvedModel
    spec: Spec
    items: Sequence[Any]
    stored_count: int = 0
    stored_keys: frozenset[str] = frozenset()  # their keys, so that overlapping jobs count each once
    is_long_run: bool = False

    @property
    def size(self) -> int:
        return len(self.items)

    @property
    def label(self) -> str:
        return f"{self.model.name}: {self.kind}"

    def describe_briefly(self) -> str:
        """Return the job's size and model, with one example text."""
        examples = self.get_example_texts()
        return f"{self._describe_size()}, such as '{examples[0]}'" if examples else self._describe_size()

    def describe_items(self) -> str:
        """Return the job's size and model, with a line for each of several example texts."""
        example_lines = [f"  '{text}'" for text in self.get_example_texts()[:_MAX_EXAMPLES]]
        return (
            "\n".join([f"{self._describe_size()}, such as:", *example_lines])
            if example_lines
            else f"{self._describe_size()}."
        )

    def _describe_size(self) -> str:
        kind = self.kind.removesuffix("s") if self.size == 1 else self.kind
        return f"{self.size:,} {kind} for {self.model.name}"

    def get_example_texts(self) -> list[str]:
        """Return texts that show the user which words are not stored."""
        return []

    def require_libraries(self) -> None:
        """Raise StudyError if torch is missing. The message lists the items, since often one new word needs torch."""
        try:
            require_torch("local models")
        except StudyError as error:
            raise StudyError(f"Cannot measure {self.describe_items()}\n{error}") from None

    def get_images(self) -> list[ImageReference]:
        """Return the images that the job will load."""
        return []

    def select_shard(self, index: int, count: int) -> Self:
        """Return shard ``index`` of ``count``. It depends only on the items' keys, so shards may start at any time."""
        items = [item for item in self.items if int(compute_hash(getattr(item, "key", item)), 16) % count == index]
        return replace(self, items=items)

    @abstractmethod
    def compute_rows(self) -> Iterator[pa.Table]:
        """Yield chunks of rows for the store as they are computed."""

    def compute_results(self) -> JobResults:
        """Load the model, verify its fast path, and return the chunks of ``compute_rows`` with the device's name."""
        if self.model.is_loaded_from_files:
            self.require_libraries()
        loaded_model = load_model(self.model)
        if self.model.is_loaded_from_files:
            from vlm_culture.models.fast_path import verify_fast_path

            verify_fast_path(loaded_model, self.model, self.items, self.is_long_run)
        device = loaded_model.device_name
        return ((device, rows) for rows in self.compute_rows())

    def save_results(self, results: JobResults, store: Store, advance_progress: Callable[[int], None]) -> None:
        """Write ``results`` to ``store`` every ``SAVE_INTERVAL_SECONDS``, at the end, and on any exception."""
        buffer: list[pa.Table] = []
        device, last_save_time = "", time.monotonic()

        def flush_buffer() -> None:
            if buffer:
                rows = pa.concat_tables(buffer)
                buffer.clear()
                store.write_rows(self.kind, self.spec, rows, device=device)

        try:
            for rows_device, rows in results:
                if not device and self.model.is_loaded_from_files:
                    log.info(f"{self.label}: in {self.model.entry.precision} on {rows_device}")
                device = rows_device
                if len(rows):
                    buffer.append(rows)
                if time.monotonic() - last_save_time > SAVE_INTERVAL_SECONDS:
                    flush_buffer()
                    last_save_time = time.monotonic()
                advance_progress(len(rows))
        finally:
            flush_buffer()


def _build_vector_tables(keys: Sequence[str], chunks: Iterator[np.ndarray]) -> Iterator[pa.Table]:
    start = 0
    for vectors in chunks:
        yield build_vector_table(keys[start : start + len(vectors)], vectors)
        start += len(vectors)


class PromptEmbeddingJob(Job):
    kind = "prompts"

    def get_example_texts(self) -> list[str]:
        """Return prompts that each have a word that is in no stored prompt and no earlier example."""
        seen_words, examples = set(re.findall(r"\w+", " ".join(self.stored_keys))), []
        for text in self.items:
            if new_words := set(re.findall(r"\w+", text)) - seen_words:
                seen_words |= new_words
                examples.append(text)
        return examples or list(self.items)

    def compute_rows(self) -> Iterator[pa.Table]:
        encoder: Encoder = load_model(self.model)
        return _build_vector_tables(self.items, encoder.embed_texts(self.items))


class ImageEmbeddingJob(Job):
    kind = "images"

    def get_images(self) -> list[ImageReference]:
        return list(self.items)

    def compute_rows(self) -> Iterator[pa.Table]:
        encoder: Encoder = load_model(self.model)
        return _build_vector_tables([image.key for image in self.items], encoder.embed_images(self.items))


class GenerationJob(Job):
    kind = "responses"

    @property
    def size(self) -> int:
        return sum(len(request.questions) for request in self.items)

    def get_images(self) -> list[ImageReference]:
        return [request.image for request in self.items if request.image]

    def compute_rows(self) -> Iterator[pa.Table]:
        generator: Generator = load_model(self.model)
        for responses in generator.generate(self.items, Sampling(**self.spec["sampling"])):
            rows = [
                {"key": response.key, "text": response.text, "cut": response.is_truncated} for response in responses
            ]
            yield pa.Table.from_pylist(rows, schema=_RESPONSE_SCHEMA)
