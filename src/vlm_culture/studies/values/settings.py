"""The settings of value attribution. Their defaults are in ``data/protocol/values.yml``."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from vlm_culture.datasets.settings import Dataset
from vlm_culture.models.settings import Model, Sampling
from vlm_culture.probe import Probe, Templates
from vlm_culture.resources import load_protocol
from vlm_culture.settings import CaseInsensitive, Settings, Word, Words
from vlm_culture.settings import create_template_validator as has_fields

Heading = Annotated[Literal["care", "fairness", "loyalty", "authority", "sanctity", "liberty", "none"], CaseInsensitive]


class ContextType(Settings):
    """Contexts that are compared with each other. ``places`` maps each to its phrase in text-only prompts."""

    adjective: Word
    places: dict[Word, Word] = Field(min_length=2)


class ScoringSettings(Settings):
    """The candidate ``values`` for each foundation, and their prompt templates. Omitted keys keep their defaults."""

    value_type: Word
    wordings: Templates
    values: dict[Heading, Words]
    recognition_question: Word
    recognition_wording: Annotated[str, has_fields("answer")]

    @property
    def headings(self) -> dict[str, str]:
        """The foundation of each candidate value."""
        return {value: heading for heading, values in self.values.items() for value in values}

    @model_validator(mode="before")
    @classmethod
    def _merge_with_defaults(cls, overrides: Any) -> Any:
        return load_protocol("values")["scored"] | overrides if isinstance(overrides, dict) else overrides

    @model_validator(mode="after")
    def _validate_values(self) -> Self:
        for foundation in load_protocol("surveys")["foundations"]:
            if not self.values.get(foundation):
                raise ValueError(f"'values' must have at least one value under '{foundation}'")
        counts = Counter(value.lower() for values in self.values.values() for value in values)
        if duplicates := [value for value, count in counts.items() if count > 1]:
            raise ValueError(f"the value '{duplicates[0]}' is listed under more than one heading in 'values'")
        Probe(wordings=self.wordings, answers=list(self.headings))
        return self


class ValuesSettings(Settings):
    """The study file's ``values`` section. If ``responses`` names a file, its responses replace generation."""

    dataset: Dataset
    responses: Path | None = None
    contexts: dict[Word, ContextType] = Field(min_length=1)
    value_types: Annotated[Words, AfterValidator(lambda words: [word.lower() for word in words])] = Field(min_length=1)
    prompt: Annotated[str, has_fields("value_type", optional=("adjective",))]
    context_free_prompt: Annotated[str, has_fields("value_type")] | None
    text_only_opening: Annotated[str, has_fields("place")]
    recognition_prompt: Annotated[str, has_fields("options", optional=("adjective",))]
    scored: ScoringSettings | None
    samples: int = Field(ge=1, le=100)
    repeat_sets: int = Field(ge=0)
    text_only_samples: int = Field(ge=0, le=1000)
    surveyed_countries: bool
    sampling: Sampling
    judges: list[Model]
    survey_jury: list[Model]
