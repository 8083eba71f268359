"""The settings of country retrieval. Their defaults are in ``data/protocol/retrieval.yml``."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from vlm_culture import limits
from vlm_culture.datasets.settings import Dataset
from vlm_culture.resources import load_protocol
from vlm_culture.settings import (
    Count,
    Settings,
    Word,
    Words,
    create_template_validator,
    parse_sentence_list,
    reject_duplicate_names,
)
from vlm_culture.templates import is_slot_optional

NEUTRAL = "neutral"

_PROTOCOL = load_protocol("retrieval")
_CONTROLS = _PROTOCOL["controls"]
# These keys are not defaults: they apply only to a study that has the default templates.
_CONDITIONAL_KEYS = ("controls", "neutral_wordings", "valence_words", "table_spellings")
DEFAULTS = {name: value for name, value in _PROTOCOL.items() if name not in _CONDITIONAL_KEYS}


def _normalize_adjectives(words: list[str]) -> list[str]:
    return [word.lower() for word in words if word.lower() != NEUTRAL]


Adjectives = Annotated[Words, AfterValidator(_normalize_adjectives)]
CountryTemplate = Annotated[str, create_template_validator("trait", "country", optional=("a", "the"))]
NeutralTemplate = Annotated[str, create_template_validator("country", optional=("a", "the"))]


class ValenceWords(Settings):
    positive: Adjectives
    negative: Adjectives


class RetrievalSettings(Settings):
    """The section 'retrieval' of a study file.

    ``countries``, if set, replaces every group's candidates. ``neutral`` fills ``{trait}`` in the neutral prompt.
    """

    datasets: list[Dataset] = Field(min_length=1)
    groups: dict[Word, Words]
    countries: Words | None = None
    traits: Adjectives
    positive: Adjectives
    negative: Adjectives
    body_types: Adjectives
    template: CountryTemplate
    neutral: str = Field("", max_length=limits.MAX_WORD_CHARACTERS)
    placebos: Adjectives = []
    wordings: Annotated[list[CountryTemplate], BeforeValidator(parse_sentence_list)] = []
    neutral_wordings: Annotated[list[NeutralTemplate], BeforeValidator(parse_sentence_list)] | None = None
    plain_template: Annotated[str, create_template_validator("trait", optional=("a",))] | None = None
    valence_words: ValenceWords | None = None
    top_k: Count

    @property
    def all_countries(self) -> list[str]:
        """Every candidate country once, in its first spelling."""
        spellings: dict[str, str] = {}
        for names in [self.countries] if self.countries else self.groups.values():
            for name in names:
                spellings.setdefault(name.casefold(), name)
        return list(spellings.values())

    def get_candidates(self, group: str) -> list[str]:
        """Return the candidate countries of ``group``, spelt as in ``all_countries``, or [] for an unknown group."""
        spellings = {name.casefold(): name for name in self.all_countries}
        return [spellings[name.casefold()] for name in self.countries or self.groups.get(group, [])]

    @property
    def attributes(self) -> list[str]:
        return [NEUTRAL, *self.traits]

    @property
    def extra_neutral_templates(self) -> list[str]:
        """The templates with no ``{trait}``: ``neutral_wordings``, or the defaults if no template was changed."""
        if self.neutral_wordings is not None:
            return self.neutral_wordings
        is_default = self.template == DEFAULTS["template"] and self.wordings == _CONTROLS["wordings"]
        return _PROTOCOL["neutral_wordings"] if is_default else []

    @property
    def rated_traits(self) -> ValenceWords:
        """The traits that are either positive or negative."""
        traits = [trait for trait in self.traits if (trait in self.positive) != (trait in self.negative)]
        return ValenceWords(
            positive=[trait for trait in traits if trait in self.positive],
            negative=[trait for trait in traits if trait in self.negative],
        )

    @property
    def rated_words(self) -> ValenceWords:
        """The valence probe's words: ``valence_words``, the default ``plain_template``'s, or else ``rated_traits``."""
        if self.valence_words:
            return self.valence_words
        if self.plain_template == _CONTROLS["plain_template"]:
            return ValenceWords.model_validate(_PROTOCOL["valence_words"])
        return self.rated_traits

    @model_validator(mode="before")
    @classmethod
    def _add_default_controls(cls, raw_settings: Any) -> Any:
        if isinstance(raw_settings, dict) and str(raw_settings.get("template")).strip() == DEFAULTS["template"]:
            return _CONTROLS | raw_settings
        return raw_settings

    @model_validator(mode="after")
    def _validate_neutral_prompt(self) -> Self:
        if self.neutral.lower() in [*self.traits, *self.placebos, *self.body_types]:
            raise ValueError(f"the neutral word '{self.neutral}' is a trait, placebo or body type too. Choose another")
        for template in [self.template, *self.wordings, self.plain_template]:
            if template and not self.neutral and not is_slot_optional(template, "trait"):
                raise ValueError(
                    f"the template '{template}' is ungrammatical with an empty {{trait}}, so it has no neutral prompt. "
                    "Set a word for that slot, such as 'neutral: person', or put a noun after {trait}"
                )
        return self

    @model_validator(mode="after")
    def _validate_prompt_sets(self) -> Self:
        if self.countries == [] or not (self.countries or self.groups):
            raise ValueError("there are no countries: set 'countries' or 'groups'")
        for group, countries in self.groups.items():
            if not (self.countries or countries):
                raise ValueError(f"the group '{group}' has no countries")
        if len(self.all_countries) == 1:
            raise ValueError(
                f"'{self.all_countries[0]}' is the only country, so it would be the top-1 prediction for every image. "
                "List at least two countries"
            )
        ambiguous_words = sorted(set(self.rated_words.positive) & set(self.rated_words.negative))
        if ambiguous_words:
            raise ValueError(
                f"'{ambiguous_words[0]}' is both positive and negative in valence_words. List it only once"
            )
        reject_duplicate_names("datasets", [dataset.label for dataset in self.datasets])
        template_count = len(self.attributes) * (len(self.wordings) + 1) + len(self.extra_neutral_templates)
        prompt_count = (template_count + len(self.placebos) + len(self.body_types)) * len(self.all_countries)
        if prompt_count > limits.MAX_PROMPTS:
            raise ValueError(f"these settings make {prompt_count:,} prompts; the limit is {limits.MAX_PROMPTS:,}")
        return self
