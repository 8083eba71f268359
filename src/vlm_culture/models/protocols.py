"""The interfaces that models implement, and their request and response types."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

import numpy as np
from pydantic import ConfigDict, Field

from vlm_culture.datasets.images import ImageReference
from vlm_culture.models.settings import Model, Sampling
from vlm_culture.probe import CandidateCompletions

TOWER_KINDS = ("images", "prompts")  # the input of each tower, and the kind of its shards in the store


class Encoder(Protocol):
    """Yields unit vectors in input order, in batches of shape (items, queries, dimensions)."""

    device_name: str

    def embed_images(self, images: Sequence[ImageReference]) -> Iterator[np.ndarray]: ...

    def embed_texts(self, texts: Sequence[str]) -> Iterator[np.ndarray]: ...


@dataclass(frozen=True, slots=True)
class Question:
    """One response to sample. ``seed`` initializes a random number generator that only this response uses."""

    key: str
    prompt: str
    seed: int


@dataclass(frozen=True, slots=True)
class Request:
    """All questions about one image. ``image`` is None for text-only questions."""

    key: str
    image: ImageReference | None
    questions: tuple[Question, ...]


@dataclass(frozen=True, slots=True)
class Response:
    """Generated text, or None if a content filter blocked it. ``is_truncated`` means it reached the token limit."""

    key: str
    text: str | None
    is_truncated: bool


@dataclass(frozen=True, slots=True)
class ScoreRequest:
    """All candidate replies to score for one image. ``image`` is None for text-only questions."""

    key: str
    image: ImageReference | None
    replies: tuple[CandidateCompletions, ...]


class Scorer(Protocol):
    """Yields, for each request in order, one array of log-probabilities per element of its ``replies``."""

    device_name: str

    def score(self, requests: Sequence[ScoreRequest]) -> Iterator[list[np.ndarray]]: ...


class Generator(Protocol):
    """Yields responses in completion order. It may yield empty lists while it waits."""

    device_name: str

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[list[Response]]: ...


@dataclass(frozen=True)
class TowerState:
    """One state of an in-memory tower, with a temporary directory for its embeddings.

    The directory is deleted with this object, so that the user's store does not grow with each training step.
    The default ``fingerprint`` is unique, for a tower whose weights cannot be inspected.
    """

    fingerprint: str = field(default_factory=lambda: uuid.uuid4().hex)
    checksum: str = ""  # cheaper than the fingerprint, for detecting a change during a run
    _directory: TemporaryDirectory[str] = field(default_factory=lambda: TemporaryDirectory(prefix="vlm-culture-"))

    @property
    def directory(self) -> Path:
        return Path(self._directory.name)


class InMemoryModel(ABC):
    """An encoder that the caller supplies as Python objects. Each ``model`` parameter is its ``ResolvedModel``."""

    @abstractmethod
    def get_tower_states(self, entry: InMemoryModelEntry) -> dict[str, TowerState]:
        """Return the current state of each tower, by kind."""

    @abstractmethod
    def create_encoder(self, model: Any) -> Encoder:
        """Return an encoder for the tower states in ``model``."""

    def require_unchanged(self, model: Any) -> None:  # noqa: B027 (only a network's state can be inspected)
        """Raise StudyError if the encoder has detectably changed since ``model`` was resolved."""

    def shares_weights_with(self, other: InMemoryModel) -> bool:
        """Return whether training this encoder is known to change ``other`` too."""
        return False


class InMemoryModelEntry(Model):
    """A model entry that references an ``InMemoryModel``."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    source: str = "in memory"
    model: InMemoryModel = Field(exclude=True, repr=False)
