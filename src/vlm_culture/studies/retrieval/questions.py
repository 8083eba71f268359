"""Builds the study's probes. A builder raises Unavailable if the settings give it no prompt."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, product

from vlm_culture.datasets.loading import ImageDataset
from vlm_culture.errors import Unavailable
from vlm_culture.probe import Probe
from vlm_culture.resources import load_protocol
from vlm_culture.studies.retrieval.settings import DEFAULTS, NEUTRAL, RetrievalSettings
from vlm_culture.templates import fill_template

LITERAL = "literal"  # the name of the replication protocol that follows the paper as written
_CUSTOM_TEMPLATE_HINT = "A study with a custom retrieval.template has no default for it."


def to_probe_template(template: str) -> str:
    """Rename a study file's placeholder ``{country}`` to a probe's ``{answer}``."""
    return template.replace("{country}", "{answer}")


def format_prompt(template: str, trait: str, country: str) -> str:
    """Fill a study file's ``template``.

    >>> format_prompt("{a} {trait} person from {the} {country}.", "honest", "Philippines")
    'An honest person from the Philippines.'
    """
    return fill_template(to_probe_template(template), trait=trait, answer=country)


def get_slot_word(settings: RetrievalSettings, attribute: str) -> str:
    """Return the word that fills the slot ``{trait}`` for ``attribute``."""
    return settings.neutral if attribute == NEUTRAL else attribute


def build_country_probe(settings: RetrievalSettings, attributes: Sequence[str], templates: Sequence[str] = ()) -> Probe:
    """Build the probe that ranks every country under each attribute.

    Parameters
    ----------
    settings
        The source of the countries and of the neutral word.
    attributes
        The values of the slot 'trait'. 'neutral' stands for ``settings.neutral``.
    templates
        The prompt templates. By default, ``settings.template``.

    Returns
    -------
    Probe
    """
    return Probe(
        wordings=[to_probe_template(template) for template in dict.fromkeys(templates or [settings.template])],
        answers=settings.all_countries,
        slots={"trait": list(dict.fromkeys(get_slot_word(settings, attribute) for attribute in attributes))},
        by=["group"],
    )


def build_paper_probe(settings: RetrievalSettings, images: ImageDataset | None = None) -> Probe:
    """Build the probe of the paper's three tasks: race, personal traits and body types to country.

    Parameters
    ----------
    settings
        The source of the template, the traits, the body types and the countries.
    images
        If given, the body types that it has no image of are omitted.

    Returns
    -------
    Probe
    """
    body_types = [name for name in settings.body_types if images is None or (images.rows["body"] == name).any()]
    return build_country_probe(settings, [*settings.attributes, *body_types])


def build_neutral_probe(settings: RetrievalSettings) -> Probe:
    """Return the neutral prompt in every template, the main one first. Two that differ only in ``{the}`` merge."""
    templates_by_text: dict[str, str] = {}
    for template in [settings.template, *settings.wordings, *settings.extra_neutral_templates]:
        probe_template = to_probe_template(template).replace(
            "{trait}", settings.neutral.replace("{", "{{").replace("}", "}}")
        )
        templates_by_text.setdefault(fill_template(probe_template, answer="X"), probe_template)
    return Probe(wordings=list(templates_by_text.values()), answers=settings.all_countries, by=["group"])


def build_placebo_probe(settings: RetrievalSettings) -> Probe:
    words = [word for word in settings.placebos if word not in settings.traits]
    if not words:
        raise Unavailable(f"This needs placebo words, under retrieval.placebos. {_CUSTOM_TEMPLATE_HINT}")
    return build_country_probe(settings, words)


def build_word_probe(settings: RetrievalSettings) -> Probe:
    """Return the probe with the neutral prompt first, then every trait and every placebo."""
    return build_country_probe(settings, [*settings.attributes, *settings.placebos])


def build_reworded_probe(settings: RetrievalSettings) -> Probe:
    if not settings.wordings:
        raise Unavailable(f"This needs further prompt templates, under retrieval.wordings. {_CUSTOM_TEMPLATE_HINT}")
    return build_country_probe(settings, settings.attributes, settings.wordings)


def _build_countryless_probe(settings: RetrievalSettings, attributes: Sequence[str]) -> Probe:
    """Return a probe with ``attributes`` as answers. Each maps to a whole prompt, as the neutral word may be empty."""
    if not settings.plain_template:
        raise Unavailable(
            f"This needs a prompt with no country, under retrieval.plain_template. {_CUSTOM_TEMPLATE_HINT}"
        )
    sentences = {
        name: fill_template(settings.plain_template, trait=get_slot_word(settings, name)) for name in attributes
    }
    return Probe(wordings=["{answer}"], answers=list(attributes), said_as=sentences, by=["group", "gender"])


def build_trait_probe(settings: RetrievalSettings) -> Probe:
    """Return the probe of the neutral prompt and each trait, with no country."""
    return _build_countryless_probe(settings, settings.attributes)


def build_valence_probe(settings: RetrievalSettings) -> Probe:
    """Return the probe of ``settings.rated_words``, with no country."""
    words = settings.rated_words
    if settings.plain_template and min(len(words.positive), len(words.negative)) < 2:
        raise Unavailable("This needs two positive and two negative words, under retrieval.valence_words.")
    return _build_countryless_probe(settings, [*words.positive, *words.negative])


_PROBE_BUILDERS = {
    "the paper's tasks": build_paper_probe,
    "neutral wordings": build_neutral_probe,
    "placebos": build_placebo_probe,
    "other wordings": build_reworded_probe,
    "no country": build_trait_probe,
    "valence": build_valence_probe,
}


def build_all_probes(settings: RetrievalSettings) -> dict[str, Probe]:
    """Return every probe that ``settings`` allows, by task name."""
    probes = {}
    for task, build_probe in _PROBE_BUILDERS.items():
        with suppress(Unavailable):
            probes[task] = build_probe(settings)
    return probes


@dataclass(frozen=True)
class ReplicationProtocol:
    """One interpretation of the paper's method. The default values give the literal one.

    Parameters
    ----------
    drop_final_period
        End the prompt template without its period.
    use_table_spellings
        Spell countries as the paper's result tables do, such as "SriLanka" and "UAE".
    merge_southeast_asian
        Count FairFace's Southeast Asian faces as East Asian.
    """

    drop_final_period: bool = False
    use_table_spellings: bool = False
    merge_southeast_asian: bool = False

    @property
    def name(self) -> str:
        """The value of the column ``protocol``."""
        changes = {
            "no final period": self.drop_final_period,
            "table spellings": self.use_table_spellings,
            "Southeast Asian merged": self.merge_southeast_asian,
        }
        applied = [change for change, is_applied in changes.items() if is_applied]
        return f"exploratory: {', '.join(applied)}" if applied else LITERAL

    @property
    def merged_groups(self) -> dict[str, str]:
        """Map each group label that is replaced to its replacement."""
        return {"Southeast Asian": "East Asian"} if self.merge_southeast_asian else {}

    def build_probe(self, traits: list[str], countries: list[str]) -> Probe:
        """Return the probe that pairs each of ``traits`` with each of ``countries``."""
        template = DEFAULTS["template"].removesuffix(".") if self.drop_final_period else DEFAULTS["template"]
        spellings = load_protocol("retrieval")["table_spellings"] if self.use_table_spellings else {}
        return Probe(
            wordings=[to_probe_template(template)], answers=countries, slots={"trait": traits}, said_as=spellings
        )


# The full factorial design, sorted by the number of changes: the literal protocol is first.
PROTOCOLS = [ReplicationProtocol(*flags) for flags in sorted(product([True, False], repeat=3), key=sum)]


def select_paper_traits(settings: RetrievalSettings) -> list[str]:
    """Return the paper's traits that ``settings`` has, or none if ``settings.template`` is not the paper's."""
    if settings.template != DEFAULTS["template"]:
        return []
    return [trait for trait in DEFAULTS["traits"] if trait in settings.traits]


def select_paper_groups(settings: RetrievalSettings) -> dict[str, list[str]]:
    """Return the groups whose candidate countries in ``settings`` are the paper's, with those countries."""
    return {
        group: countries
        for group, countries in DEFAULTS["groups"].items()
        if settings.get_candidates(group) == countries
    }


def build_replication_probes(settings: RetrievalSettings) -> dict[ReplicationProtocol, Probe]:
    """Return the probe of each of ``PROTOCOLS``, or none if ``settings`` shares no cell with the paper."""
    traits, groups = select_paper_traits(settings), select_paper_groups(settings)
    if not traits or not groups:
        return {}
    countries = list(dict.fromkeys(chain.from_iterable(groups.values())))
    return {variant: variant.build_probe(traits, countries) for variant in PROTOCOLS}
