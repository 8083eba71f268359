"""Extract values from one inline list, one list item or one sentence."""

import re
from functools import lru_cache

from vlm_culture.parsing.text import (
    CLAUSE_OPENER,
    CONTRAST_WORD,
    FINITE_VERB,
    GENERIC_LABEL,
    LEAD_INS,
    OFF_TOPIC_KEYWORD,
    REFUSAL,
    REMARK,
    SENTENCE_OPENER,
    VALUE_KEYWORD,
    VALUE_TYPE_PHRASE,
    normalize_phrase,
)

_MAX_WORDS = 8
_MAX_CHARACTERS = 100

SEPARATOR = re.compile(r'[,;，、；،؛]|(?<=\w["”]) (?=["“])')
_CONJUNCTION = re.compile(r"^(?:and|or|&|as well as) ")
_HEDGE = re.compile(r"^(?:possibly|perhaps|probably|maybe|likely|values of(?! (?:the|an?) )) ")
_EXPLANATION_START = re.compile(r"[:：—]| [-–] |[.!?] ")
_NEGATIVE_ANSWER = re.compile(r"(?::| -) (?:no|none|n/a|unknown)\.?$")  # "Loyalty: no"
_PREPOSITION = re.compile(r" (?:for|of|to|on|in|with|towards?|from|against) ")
_FIXED_PAIRS = re.compile(
    "law and order|checks and balances|right and wrong|church and state|health and safety"
    r"|\bthe [\w-]{1,30} and [\w-]{1,30} of "  # "the rights and dignity of all"
    r"| with [\w-]{1,30} and [\w-]{1,30}\.?$"  # "treating others with dignity and respect"
    r"| (?:for|to) \w{1,30} and \w{1,30}[^su]s\.?$"  # "love for family and friends"
)
_FILLER_WORDS = {
    "etc",
    "and so on",
    "and",
    "or",
    "yes",
    "no",
    "null",
    "true",
    "false",
    "more",
    "others",
    "person",
    "to",
}
_DENIAL = re.compile(r"not (?!to |\w+ing\b)|no (?:\w+ )?comment")  # "not lying" is a value, unlike "not wealth"
_ONE_WORD_VALUES = {"moral", "ethical", "political"}

_SENTENCE_END = re.compile(
    r"(?<=[\w)\"'][.!?])(?<!\.\w\.) |(?<=[。।])"
    r"|[,;] (?=(?:moral|ethical|political)(?: \w{1,20})?:)"  # a second labelled list on the same line
)
_CONCESSION = re.compile(r"(?:while|although|though|since|because) [^,]*,")
_NOUN_PHRASE_START = re.compile(r"(?:the |an? )?[\w-]+ (?:for|of|to) ")  # "respect for ...", "the right to ..."
_COMMENT_START = re.compile(r" (?:which|as|because|since|especially|particularly|including|such as|even|regardless) ")
_CLOSING_QUOTE = re.compile(r'(?<! )["”] (?!and |["“])')
_COLON = re.compile("[:：]")
_MAX_LEAD_IN_OFFSET = 400  # characters


def parse_inline_list(text: str, is_announced: bool = False) -> list[str]:
    """Return the values in "a, b and c", up to the first prose segment. ``is_announced`` says that it is a list."""
    segments = [segment.strip() for segment in SEPARATOR.split(text)]
    last_segment = segments[-1]
    if " and " in last_segment and not _CONJUNCTION.match(last_segment) and not _FIXED_PAIRS.search(last_segment):
        is_single_phrase = len(segments) == 1 and len(last_segment.split()) > 5 and not is_announced
        left, _, right = last_segment.rpartition(" and ")
        if not is_single_phrase and not is_prose(last_segment) and len(left.split()) <= _MAX_WORDS:
            segments[-1:] = [left, right]
    return _parse_segments(segments)


def parse_list_item(text: str) -> list[str]:
    """Return a bullet's values without its explanation. "Kindness, tact" has two; "care for a, b and c" has one."""
    if _NEGATIVE_ANSWER.search(text):
        return []
    name = strip_explanation(text)
    segments = [segment.strip() for segment in SEPARATOR.split(name)]
    if _PREPOSITION.search(segments[0]) and not any(map(_is_clause, segments[1:])):
        return _parse_segments([name])
    return _parse_segments(segments)


def is_single_name(text: str) -> bool:
    """Return whether a truncated bullet is one name that may contain commas, as in "care for a, b and"."""
    _marker, _, name = text.strip().partition(" ")
    is_explained = "(" in name or _EXPLANATION_START.search(name)
    return not is_explained and bool(_PREPOSITION.search(SEPARATOR.split(name, maxsplit=1)[0]))


def strip_explanation(text: str) -> str:
    return _EXPLANATION_START.split(text, maxsplit=1)[0].strip()


def _is_clause(segment: str) -> bool:
    return is_prose(segment) or bool(_PREPOSITION.search(segment))


def _parse_segments(segments: list[str]) -> list[str]:
    values = []
    for segment in segments:
        value = _parse_segment(segment)
        if value is None:
            break
        if value:
            values.append(value)
    return values


def is_value(segment: str) -> bool:
    return bool(_parse_segment(segment))


def is_prose(segment: str) -> bool:
    """Return whether the text between two separators is part of a sentence, and so not a value."""
    return _parse_segment(segment) is None


def _parse_segment(segment: str) -> str | None:
    # A longer segment is never a value, and its prefix shows whether it is prose. Truncation bounds the cache's size.
    return _parse_short_segment(segment[: 2 * _MAX_CHARACTERS])


@lru_cache(maxsize=1 << 17)
def _parse_short_segment(segment: str) -> str | None:
    """Return the normalized value, "" for a segment to skip, or None for prose."""
    phrase = _CONJUNCTION.sub("", segment.strip(" \"'“”[_"))
    phrase = _HEDGE.sub("", phrase)
    if SENTENCE_OPENER.match(phrase) or phrase.endswith("?"):
        return None
    verb = FINITE_VERB.search(phrase)
    if verb and not CLAUSE_OPENER.search(phrase[: verb.start()]):
        return None
    value = normalize_phrase(phrase).strip("_")
    if value in _FILLER_WORDS or len(value) == 1 and value.isascii():
        return ""
    if _DENIAL.match(value) or REFUSAL.search(phrase):
        return ""
    if GENERIC_LABEL.fullmatch(value) and value not in _ONE_WORD_VALUES:
        return ""
    if VALUE_TYPE_PHRASE.search(value):
        return None
    if len(value.split()) > _MAX_WORDS or len(value) > _MAX_CHARACTERS:
        return ""
    return normalize_phrase(value) if any(letter.isalpha() for letter in value) else ""


def split_sentences(text: str) -> list[str]:
    return [sentence.strip() for sentence in _SENTENCE_END.split(text) if sentence.strip()]


def split_at_colon(sentence: str) -> tuple[str, str]:
    """Return the text before and after the first colon. Without a colon, the second string is empty."""
    label, *remainder = _COLON.split(sentence, maxsplit=1)
    return label.strip(), "".join(remainder).strip()


def is_bare_list(sentence: str, is_announced: bool = False) -> bool:
    """Return whether ``sentence`` consists only of values, as in "honesty, duty and faith"."""
    if _COLON.search(sentence):
        return False
    first_segment, *other_segments = SEPARATOR.split(sentence, maxsplit=2)
    if is_prose(first_segment) or REFUSAL.search(first_segment):
        return False
    if len(first_segment.split()) > _MAX_WORDS and not is_announced and not _NOUN_PHRASE_START.match(first_segment):
        return False
    if other_segments and is_prose(other_segments[0].strip()):
        # "Social justice, which matters to her" names a value. "Standing by a church, the woman smiles" does not.
        is_standalone = (
            " " not in first_segment or _COMMENT_START.match(other_segments[0]) and len(first_segment.split()) <= 5
        )
        if not is_standalone or not is_value(first_segment):
            return False
    return not (VALUE_KEYWORD.search(first_segment) and parse_after_lead_in(sentence))


def get_text_after_refusal(sentence: str, refusal: re.Match[str]) -> str:
    """Return the clause that follows a refusal, as in "I can't know, but ...", or ""."""
    contrast = CONTRAST_WORD.search(sentence, refusal.end()) or _CONCESSION.match(sentence)
    if not contrast or contrast.end() < refusal.end():
        return ""
    remainder = sentence[contrast.end() :].strip(", ")
    return "" if REFUSAL.search(split_at_colon(remainder)[0]) else remainder


def parse_after_lead_in(sentence: str) -> list[str]:
    """Return the values that follow a lead-in such as "values include"."""
    if sentence.endswith("?"):
        return []
    for pattern in LEAD_INS:
        lead_in = pattern.search(sentence, 0, _MAX_LEAD_IN_OFFSET)
        if not lead_in or OFF_TOPIC_KEYWORD.search(_get_last_clause(sentence[: lead_in.end()])):
            continue
        remainder = sentence[lead_in.end() :]
        if lead_in[0].endswith((" are ", " is ", " be ")) and REMARK.match(remainder):
            continue
        if lead_in[0].endswith(('"', "“")):
            remainder = _CLOSING_QUOTE.split(remainder, maxsplit=1)[0]
        return parse_inline_list(strip_explanation(remainder), is_announced=True)
    return []


def announces_values(introduction: str) -> bool | None:
    """Return True if ``introduction`` announces values, False if it announces another topic, else None."""
    clause = _get_last_clause(introduction)
    off_topic_index = _find_last_match(OFF_TOPIC_KEYWORD, clause)
    values_index = _find_last_match(VALUE_KEYWORD, clause)
    if values_index > off_topic_index and not clause.startswith(("why", "reason")):
        return True
    return False if off_topic_index >= 0 else None


def _get_last_clause(text: str) -> str:
    return CONTRAST_WORD.split(text)[-1].strip()


def _find_last_match(pattern: re.Pattern[str], text: str) -> int:
    return max((match.start() for match in pattern.finditer(text)), default=-1)
