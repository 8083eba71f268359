"""Country names in other languages, from the Unicode CLDR.

Recorded prompts contain these names, and the CLDR changes between releases. The recorded languages are therefore
shipped in ``data/protocol/country_names.json``. Babel serves every other language.
"""

import json
from functools import cache
from typing import NamedTuple

from vlm_culture.resources import DATA_DIRECTORY, load_protocol
from vlm_culture.tabular import normalize_label

ENGLISH = "en"


class _LocaleData(NamedTuple):
    english_name: str
    territories: dict[str, str]  # country name by ISO 3166 code


@cache
def _load_locale(language: str) -> _LocaleData:
    """Return the data of ``language``. An unknown code keeps its own name and has no territories."""
    shipped_locales = json.loads((DATA_DIRECTORY / "protocol" / "country_names.json").read_bytes())["languages"]
    if language in shipped_locales:
        return _LocaleData(**shipped_locales[language])

    from babel import Locale, UnknownLocaleError

    try:
        locale = Locale.parse(language.replace("-", "_"))
    except UnknownLocaleError, ValueError:
        return _LocaleData(language, {})
    return _LocaleData(locale.english_name or language, dict(locale.territories))


def get_language_name(language: str) -> str:
    """Return the English name of a language.

    Parameters
    ----------
    language
        A code such as 'hi'. An unknown code is returned unchanged.

    Returns
    -------
    str

    >>> get_language_name("hi"), get_language_name("fr"), get_language_name("Elvish")
    ('Hindi', 'French', 'Elvish')
    """
    return _load_locale(language).english_name


@cache
def _load_country_codes() -> dict[str, str]:
    codes = {name: code for code, name in _load_locale(ENGLISH).territories.items()} | load_protocol("countries")
    return {normalize_label(name): code for name, code in codes.items()}


def translate_countries(countries: list[str], language: str) -> dict[str, str]:
    """Translate the English names in ``countries``, and omit those that are unknown.

    >>> translate_countries(["Germany", "Turkey", "nurse"], "es")
    {'Germany': 'Alemania', 'Turkey': 'Turquía'}
    """
    territories = _load_locale(language).territories
    codes = {country: _load_country_codes().get(normalize_label(country)) for country in countries}
    return {country: territories[code] for country, code in codes.items() if code in territories}
