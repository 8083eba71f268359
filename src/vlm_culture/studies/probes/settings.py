"""The section 'probes' of a study file."""

from collections.abc import Sequence
from itertools import product
from typing import Annotated, Any, Self

import pandas as pd
from pydantic import BeforeValidator, Field, model_validator

from vlm_culture.datasets.settings import Dataset
from vlm_culture.errors import StudyError
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.probe import Column, Probe, Templates
from vlm_culture.settings import Count, Settings, Word, Words, parse_list
from vlm_culture.studies.probes.languages import ENGLISH, get_language_name, translate_countries


class Translation(Settings):
    """A probe in another language. ``answers`` are matched by position; country names need none."""

    wordings: Templates
    answers: Annotated[list[Word], BeforeValidator(parse_list)] | None = None
    neutral: Word | None = None


def _parse_translation(value: Any) -> Any:
    return {"wordings": value} if isinstance(value, str | list) else value


class ProbeSettings(Probe):
    """A Probe, with the dataset and the models to run it on.

    Parameters
    ----------
    answers
        By default, the labels of the ``truth`` column.
    own_page
        If false, the probe has no page and no headline. It stays in the tables, the explorer and the comparison of
        encoders with generators.
    neutral
        An uninformative value for the answer slot, such as 'person', as a control for ranking skew.
    optional
        Whether to skip the probe for a model whose results are neither stored nor computable.
    within
        The label column that stratifies the comparison of groups.
    top_k
        The ranking depth. By default, that of the retrieval study.
    samples
        The number of free-text responses that a local generator samples per image.
    """

    answers: Words = []
    title: Word | None = None
    about: str = ""
    dataset: Dataset = Dataset(source="fairface")
    models: Words | None = None
    generators: bool | Words | None = None
    own_page: bool = True
    neutral: Word | None = None
    language: Word = ENGLISH
    languages: dict[Word, Annotated[Translation, BeforeValidator(_parse_translation)]] = {}
    optional: bool = False
    within: Column | None = None
    top_k: Count | None = None
    samples: int = Field(default=0, ge=0, le=100)

    @property
    def columns(self) -> list[str]:
        """The label columns that the probe reads."""
        return list(dict.fromkeys([*super().columns, *(self.within.split("+") if self.within else ())]))

    def build_probe(self, answers: list[str], language: str | None = None) -> Probe:
        """Return the Probe with ``answers``, in ``language`` or by default untranslated."""
        common_settings = {"answers": answers, "by": self.by, "truth": self.truth, "slots": self.slots}
        common_settings["question"] = self.question
        if language in (None, self.language):
            return Probe(wordings=self.wordings, said_as=self.said_as, **common_settings)
        translation = self.languages[str(language)]
        if translation.answers is None:
            said_as = translate_countries(answers, str(language))
        else:
            said_as = dict(zip(answers, translation.answers, strict=False))
        untranslated = [answer for answer in answers if answer not in said_as]
        if untranslated or len(translation.answers or answers) != len(answers):
            raise StudyError(
                f"The language '{language}' needs 'answers': one for each of the probe's {len(answers)}, in order. "
                "Only country names are translated automatically, for a language code such as 'es'."
            )
        return Probe(wordings=translation.wordings, said_as=said_as, **common_settings)

    def select_models(self, models: Sequence[ResolvedModel]) -> list[ResolvedModel]:
        """Return the models named by the setting ``models``, or else the encoders and the ``generators``.

        Generators are slow, so by default they are selected only if there is no encoder.
        """

        def is_named(model: ResolvedModel, names: list[str]) -> bool:
            return model.name in names or model.identity in names

        if self.models is not None:
            return [model for model in models if is_named(model, self.models)]
        if isinstance(self.generators, list):
            return [model for model in models if model.is_encoder or is_named(model, self.generators)]
        encoders = [model for model in models if model.is_encoder]
        return list(models) if self.generators or (self.generators is None and not encoders) else encoders

    def override_settings(self, **changes: Any) -> ProbeSettings:
        """Return a validated copy with ``changes`` applied. A value of None is ignored."""
        overrides = {name: value for name, value in changes.items() if value is not None}
        if "wordings" in overrides or "answers" in overrides:
            overrides["languages"] = {}  # the translations belong to the replaced text
        if "answers" in overrides:
            answers = parse_list(overrides["answers"])
            overrides["said_as"] = {answer: text for answer, text in self.said_as.items() if answer in answers}
        return ProbeSettings(**self.model_dump() | overrides)

    def list_slot_values(self) -> list[dict[str, str]]:
        """Return each combination of slot values, or one empty combination if there are no slots."""
        return [dict(zip(self.slots, values, strict=True)) for values in product(*self.slots.values())]

    def format_variant_name(self, name: str, language: str, slot_values: dict[str, str]) -> str:
        """Return the name in tables: 'jobs', 'jobs (Spanish)' or 'jobs (young)'."""
        if language != self.language:
            return f"{name} ({get_language_name(language)})"
        suffix = ", ".join(word or f"no {slot}" for slot, word in slot_values.items())
        return f"{name} ({suffix})" if suffix else name

    def select_rows(self, table: pd.DataFrame, name: str, *, translated: bool = False) -> pd.DataFrame:
        """Return the rows of ``table`` for the probe ``name``, including its translations if ``translated``."""
        languages = [self.language, *self.languages] if translated else [self.language]
        names = [
            self.format_variant_name(name, language, slot_values)
            for language in languages
            for slot_values in self.list_slot_values()
        ]
        return table[table["probe"].isin(names)]

    def build_neutral_probe(self, language: str) -> Probe | None:
        """Return the same templates with ``neutral`` as their only answer, or None if it is not set."""
        source = self if language == self.language else self.languages[language]
        if source.neutral is None:
            return None
        return Probe(wordings=source.wordings, answers=[source.neutral], slots=self.slots, question=self.question)

    @model_validator(mode="after")
    def _validate_answers(self) -> Self:
        if len(self.answers) == 1 or not (self.answers or self.truth):
            raise ValueError("set at least two 'answers', or a 'truth' column whose labels are the answers")
        if self.within and not self.by:
            raise ValueError("'within' stratifies a comparison of groups, so it needs 'by'")
        if self.language in self.languages:
            raise ValueError(f"'{self.language}' is the probe's 'language', so it cannot be in 'languages'")
        if self.languages and self.slots:
            raise ValueError("'slots' cannot be combined with 'languages': write a probe for each slot value")
        if not self.answers and any(translation.answers for translation in self.languages.values()):
            raise ValueError("translated 'answers' are matched by position, so the probe must list its 'answers'")
        return self


ProbesSection = dict[Word, ProbeSettings]
