"""Fills the slots of a prompt template, and selects the English articles for their values."""

import re
from os.path import commonprefix

from vlm_culture.resources import load_protocol

ARTICLE_SLOTS = ("a", "the")  # filled automatically, from the word that follows

_PLACEHOLDER = "\0"
# A "u" before one consonant and a vowel is pronounced "you" (utopian, Ugandan), except in the prefix "un-".
_CONSONANT_SOUND = re.compile(r"u[^aeioun][aeiou]|uni|unanim|ukr|u[iy]gh?ur|eu|ewe|one|once|ou[ai]")
_VOWEL_SOUND_PREFIXES = (
    "honest",
    "honor",
    "honour",
    "hour",
    "heir",
    "unin",
    "unim",
    "unid",
    "oner",
    "udon",
    "ugali",
    "umami",
)
# Names of states and of groups of islands take "the".
_DESCRIPTIVE_COUNTRY_NAME = re.compile(r"(?i)(?!the )(united .*|.*\b(republic|islands|kingdom|federation)\b.*)")
_VOWEL_SOUND_LETTERS = "AEFHILMNORSX"
_FUNCTION_WORDS = {"and", "as", "at", "by", "for", "from", "in", "is", "of", "on", "or", "that", "to", "who", "with"}


def fill_template(template: str, /, **slot_values: str) -> str:
    """Return the prompt for ``template``, with whitespace normalized.

    Parameters
    ----------
    template
        A format string. ``{a}`` becomes the indefinite article of the next word. ``{the}`` becomes "the" if the
        answer is a country name that takes it, and is otherwise removed.
    **slot_values
        The text for each other slot.

    Returns
    -------
    str

    >>> fill_template("{a} {trait} person from {the} {answer}.", trait="honest", answer="Philippines")
    'An honest person from the Philippines.'
    >>> fill_template("A photo of {a} {trait} {answer}.", trait="", answer="engineer")
    'A photo of an engineer.'
    """
    definite_article = "the" if _takes_definite_article(slot_values.get("answer", "")) else ""
    text = template.format(a=_PLACEHOLDER, the=definite_article, **slot_values)
    return re.sub(f"{_PLACEHOLDER}(?= ?(\\S*))", _select_article, " ".join(text.split()))


def get_template_prefix(template: str, /, **slot_values: str) -> str:
    """Return the text before the first word that depends on the answer, which may be the answer's article.

    >>> get_template_prefix("A photo of {a} {answer}.")
    'A photo of'
    >>> get_template_prefix("{a} {trait} person from {the} {answer}.", trait="old")
    'An old person from'
    """
    prompts = [fill_template(template, **slot_values, answer=answer) for answer in ("Philippines", "engineer", "nurse")]
    return re.sub(r"\b[Aa]$", "", commonprefix(prompts)).rstrip()


def _takes_definite_article(country: str) -> bool:
    is_listed = country.casefold() in load_protocol("labels")["countries_with_article"]
    return is_listed or _DESCRIPTIVE_COUNTRY_NAME.fullmatch(country) is not None


def _select_article(match: re.Match[str]) -> str:
    article = "an" if _starts_with_vowel_sound(match[1].lstrip("\"'(")) else "a"
    preceding_text = match.string[: match.start()].rstrip()
    return article.capitalize() if not preceding_text or preceding_text.endswith((".", "!", "?")) else article


def _starts_with_vowel_sound(word: str) -> bool:
    if re.match(r"[A-Z]{1,3}\b", word):  # spelt out, as in MRI and X-ray
        return word[0] in _VOWEL_SOUND_LETTERS
    if re.match(r"8|1[18](?!\d)", word):  # eight, eighty, eleven, eighteen
        return True
    word = word.lower()
    if word.startswith(_VOWEL_SOUND_PREFIXES):
        return True
    return word.startswith(tuple("aeioué")) and not _CONSONANT_SOUND.match(word)


def is_slot_optional(template: str, slot: str) -> bool:
    """Return whether ``template`` stays grammatical with ``slot`` empty, which requires a noun after it.

    >>> is_slot_optional("A {trait} person.", "trait"), is_slot_optional("A photo of a {trait}.", "trait")
    (True, False)
    """
    next_word = re.search(rf"\{{{slot}\}}\s*(\w+|\{{\w+\}})", template)
    return next_word is not None and next_word[1].lower() not in _FUNCTION_WORDS
