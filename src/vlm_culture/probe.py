"""A probe: a zero-shot classification task, described as data."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Annotated, Any, Self

import pandas as pd
from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator

from vlm_culture import limits
from vlm_culture.errors import StudyError, suggest_name
from vlm_culture.settings import (
    Settings,
    Word,
    Words,
    format_validation_error,
    parse_list,
    parse_sentence_list,
    validate_placeholders,
)
from vlm_culture.tabular import normalize_column_name
from vlm_culture.templates import ARTICLE_SLOTS, fill_template, get_template_prefix

Templates = Annotated[list[str], BeforeValidator(parse_sentence_list), Field(min_length=1)]
Column = Annotated[Word, AfterValidator(lambda names: "+".join(map(normalize_column_name, names.split("+"))))]
SlotValues = Annotated[list[str], BeforeValidator(parse_list), Field(min_length=1)]


def _parse_groupings(value: Any) -> Any:
    """Parse ``by``. A nested list, like 'race+gender', groups by the intersection of its columns."""
    groupings = parse_list(value)
    if not isinstance(groupings, list):
        return groupings
    return ["+".join(map(str, grouping)) if isinstance(grouping, list) else grouping for grouping in groupings]


@dataclass(frozen=True, slots=True)
class CandidateCompletions:
    """The candidate responses to ``question`` whose likelihoods a generator scores.

    All ``texts`` start with ``prefix``, which is not scored. If ``ends_with_answer``, the end-of-response token is
    scored too, so that "Niger" does not include the probability of "Nigeria".
    """

    question: str
    prefix: str
    texts: tuple[str, ...]
    ends_with_answer: bool = False


class Probe(Settings):
    """A zero-shot classification task.

    Parameters
    ----------
    wordings
        Prompt templates, each with an ``{answer}`` slot.
    answers
        The candidate answers.
    by
        The label columns to group by. 'race+gender' groups by both.
    truth
        The label column that holds each image's correct answer.
    question
        What a generator is asked. Each prompt is scored as its response.
    slots
        The values of any further slots in the templates.
    said_as
        The text that replaces an answer in the prompts, such as its translation.

    >>> Probe(wordings=["A photo of {a} {answer}."], answers=["nurse", "engineer"]).build_prompts()
    [['A photo of a nurse.', 'A photo of an engineer.']]
    """

    wordings: Templates
    answers: Words
    by: Annotated[list[Column], BeforeValidator(_parse_groupings)] = []
    truth: Column | None = None
    question: Word = "Describe this picture in one sentence."
    slots: dict[str, SlotValues] = {}
    said_as: dict[str, Word] = {}

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise ProbeError(format_validation_error(error)) from None

    def list_variants(self) -> pd.DataFrame:
        """Return a row for each template (the column 'wording') and each combination of slot values."""
        return pd.DataFrame(product(*self.slots.values(), self.wordings), columns=[*self.slots, "wording"])

    def build_prompts(self) -> list[list[str]]:
        """Return the prompts, indexed by variant and then by answer."""
        answer_texts = self.answer_texts
        return [
            [fill_template(template, **slot_values, answer=text) for text in answer_texts]
            for template, slot_values in self._iterate_variants()
        ]

    def build_completions(self) -> list[CandidateCompletions]:
        """Return each variant's prompts as candidate completions of ``question``."""
        completions = []
        for (template, slot_values), prompts in zip(self._iterate_variants(), self.build_prompts(), strict=True):
            prefix = get_template_prefix(template, **slot_values)
            ends_with_answer = template.rstrip().endswith("{answer}")
            completions.append(CandidateCompletions(self.question, prefix, tuple(prompts), ends_with_answer))
        return completions

    def _iterate_variants(self) -> Iterator[tuple[str, dict[str, str]]]:
        for variant in self.list_variants().to_dict("records"):
            yield variant.pop("wording"), variant

    @property
    def answer_texts(self) -> list[str]:
        """The text of each answer in the prompts."""
        return [self.said_as.get(answer, answer) for answer in self.answers]

    @property
    def columns(self) -> list[str]:
        """The label columns that the probe reads."""
        group_columns = [column for grouping in self.by for column in grouping.split("+")]
        return list(dict.fromkeys([*group_columns, self.truth] if self.truth else group_columns))

    @model_validator(mode="after")
    def _validate_templates(self) -> Self:
        prompt_count = len(self.wordings) * len(self.answers)
        for name, slot_values in self.slots.items():
            if name in ("answer", "wording", *ARTICLE_SLOTS) or not name.isidentifier():
                raise ValueError(f"the slot name '{name}' is reserved or is not an identifier")
            prompt_count *= len(slot_values)
        for template in self.wordings:
            validate_placeholders(template, ["answer", *self.slots], ARTICLE_SLOTS)
        if placeholder := re.search(r"\{\w+\}", self.question):
            raise ValueError(f"unknown placeholder {placeholder[0]} in 'question', which is not a template")
        for answer in self.said_as if self.answers else ():
            if answer not in self.answers:
                raise ValueError(
                    f"the 'said_as' key '{answer}' is not in 'answers'. {suggest_name(answer, self.answers)[:200]}"
                )
        if len(set(self.wordings)) < len(self.wordings):
            raise ValueError("a template is given twice in 'wordings'")
        if prompt_count > limits.MAX_PROMPTS:
            raise ValueError(f"the probe has {prompt_count:,} prompts; the limit is {limits.MAX_PROMPTS:,}")
        return self


class ProbeError(StudyError, ValueError):
    """An invalid probe. It is also a ValueError, so that pydantic reports its location in a study file."""
