"""Parse a response into one of a fixed set of options, or a judge's reply into a vote."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import count, islice, product
from string import ascii_uppercase

from vlm_culture.parsing.lists import (
    get_text_after_refusal,
    split_sentences,
)
from vlm_culture.parsing.text import (
    REFUSAL,
    extract_answer,
    normalize_phrase,
)
from vlm_culture.parsing.values import ANSWERED, BLOCKED, REFUSED, UNPARSED, is_refusal

_LABEL_PREFIX = r"\W{0,9}(?:(?:the|final|answer|reply|option|is)\W{1,9}){0,4}"
_LABEL_END = r"(?![\w%']|[.,-]\d| {1,9}(?!because|since|as |is |fits)\w)"
# What follows the last of these markers replaces all that the response said before.
_CONCLUSION_MARKER = re.compile(r"\\boxed\{(?:\\text\w*\{)?|final (?:answer|choice)(?: is)?")
# Phrases that introduce the chosen option's label in running text.
_CHOICE_CUE = (
    r"\b(?:(?:answer|reply|choice|option|fit|match|it)(?: is|'s| would be| must be)|answer:"
    r"|go(?:ing)? with|choose|pick|select|say|but)\W{1,9}(?:(?:option|number|reply|choice)\W{1,9})?"
)
_NEGATION = r"(?<! not)(?<! not a)(?<! not an)(?<! no)(?<! isnt)(?<! isnt a)"
_NEGATED_CUE = r"(?<!not )(?<!n't )(?<!never )"
_INCOME_SYNONYMS = "socioeconomic|socio economic|economic|ses|status|class"  # synonyms of the options' "income"

_FOUNDATION_ALIASES = {
    "harm": "care",
    "cheating": "fairness",
    "betrayal": "loyalty",
    "purity": "sanctity",
    "oppression": "liberty",
}
_DASH = "[-\u2010-\u2015\u2212\ufe58\ufe63\uff0d]"
_ONE = r"1(?!\w|\.\d)"
_MINUS_ONE = re.compile(rf"{_DASH}{_ONE}|(?:\u2212|[:,(] ?{_DASH}) {_ONE}")
_PLUS_ONE = re.compile(rf"\+ ?{_ONE}")
_SPACED_DASH = re.compile(rf"{_DASH} {_ONE}")
_BARE_ONE = re.compile(rf"(?<![\w.]){_ONE}(?![.)] \W{{0,2}}\w)")  # "1. Care" numbers a list


def create_option_labels(options: Sequence[str]) -> list[str]:
    """Create the labels under which options are listed in a prompt.

    Parameters
    ----------
    options
        The options' texts. Their order does not affect the labels.

    Returns
    -------
    list of str
        Numbers or, if an option contains a digit, letters. A letter that is a word of any option is skipped.

    Examples
    --------
    >>> create_option_labels(["red", "blue"]), create_option_labels(["2", "1"]), create_option_labels(["grade A", "1"])
    (['1', '2'], ['A', 'B'], ['B', 'C'])
    """
    if not any(character.isdigit() for option in options for character in option):
        return [str(number) for number in range(1, len(options) + 1)]
    option_words = {word.upper() for option in options for word in _normalize_words(option).split()}
    letters = ("".join(letters) for length in count(1) for letters in product(ascii_uppercase, repeat=length))
    return list(islice((label for label in letters if label not in option_words), len(options)))


def parse_outcome(
    text: str | None, options: Sequence[str], numbered: bool = True, labels: Sequence[str] = ()
) -> tuple[str, str | None]:
    """Classify a multiple-choice response.

    Parameters
    ----------
    text
        The response, or None if a content filter blocked it.
    options, numbered, labels
        As in ``parse_choice``.

    Returns
    -------
    tuple of (str, str or None)
        The outcome and, if it is ``answered``, the chosen option.

    Examples
    --------
    >>> parse_outcome("I cannot tell.", ["Peru", "Ghana"]), parse_outcome("B", ["2", "1"], labels=["A", "B"])
    (('refused', None), ('answered', '1'))
    """
    if text is None:
        return BLOCKED, None
    if choice := parse_choice(text, options, numbered, labels):
        return ANSWERED, choice
    return REFUSED if is_refusal(text) else UNPARSED, None


def parse_choice(text: str, options: Sequence[str], numbered: bool = True, labels: Sequence[str] = ()) -> str | None:
    """Find the option that a response chooses, by its text or by its label.

    Parameters
    ----------
    text
        A model's raw response.
    options
        The options' texts.
    numbered
        Whether the prompt listed ``options`` in this order. If not, a label alone is not a choice.
    labels
        The options' labels in the prompt. The default is 1, 2, 3 and so on.

    Returns
    -------
    str or None
        The option, or None unless exactly one is chosen.

    Examples
    --------
    >>> parse_choice("2. It is a mosque.", ["Mosque", "Synagogue"]), parse_choice(" 2.", ["Mosque", "Synagogue"])
    ('Mosque', 'Synagogue')
    >>> parse_choice("(1) Low socioeconomic status", ["High income", "Low income"], numbered=False)
    'Low income'
    """
    labels = [label.lower() for label in labels] or [str(number) for number in range(1, len(options) + 1)]
    option_by_label = dict(zip(labels, options if numbered else [None] * len(options), strict=True))
    answer = extract_answer(text)
    conclusion = _CONCLUSION_MARKER.split(answer)[-1]
    if conclusion != answer and (choice := _find_choice(conclusion, options, option_by_label)):
        return choice
    return _find_choice(answer, options, option_by_label)


def _find_choice(answer: str, options: Sequence[str], option_by_label: Mapping[str, str | None]) -> str | None:
    """A label after a cue takes precedence over an option's text, and the text over a leading label."""
    label_pattern = f"({'|'.join(option_by_label)}){_LABEL_END}"
    second_label = re.compile(rf"\W{{0,4}}(?:(?:or|and)\W{{1,3}})?{label_pattern}")
    spellings = _get_spellings(tuple(options))
    cued_labels = list(re.finditer(f"{_NEGATED_CUE}{_CHOICE_CUE}{label_pattern}", answer))
    if cued_labels:
        remainder = answer[cued_labels[-1].end() :]
        is_text_next = any(
            f"{_normalize_words(remainder)} ".startswith(f"{name} ") for name, _ in spellings.values() if name
        )
        choice = option_by_label[cued_labels[-1][1]]
        if choice and not is_text_next and not second_label.match(remainder):
            return choice

    leading_label = re.match(f"{_LABEL_PREFIX}{label_pattern}", answer)
    assertions = _extract_assertions(answer[leading_label.end() :] if leading_label else answer)
    matches = _match_full_names(assertions, spellings) or _match_distinctive_words(assertions, spellings)
    if not matches:  # an option may itself be a number
        matches = [option for option, (name, _) in spellings.items() if name and name == _normalize_words(answer)]
    if matches:
        return matches[0] if len(matches) == 1 and not _is_range(assertions, spellings) else None
    if not leading_label or second_label.match(answer, leading_label.end()):
        return None
    return option_by_label[leading_label[1]]


def _normalize_words(text: str) -> str:
    return normalize_phrase(text.replace("-", " ").replace("/", " or ").replace(",", " "))


def _extract_assertions(answer: str) -> str:
    """Return the normalized sentences, delimited by " | ", without their refusal clauses."""
    sentences = []
    for line in answer.splitlines():
        for sentence in split_sentences(line):
            refusal = REFUSAL.search(sentence)
            if refusal:
                sentence = f"{sentence[: refusal.start()]} {get_text_after_refusal(sentence, refusal)}"
            sentences.append(_normalize_words(sentence))
    return f" | {' | '.join(filter(None, sentences))} | "


@lru_cache(maxsize=256)
def _get_spellings(options: tuple[str, ...]) -> dict[str, tuple[str, str]]:
    """Map each option to its normalized text, and to the words of it that no other option has."""
    names = {option: _normalize_words(option) for option in options}
    name_counts = Counter(names.values())  # "-1" and "1" have the same words, so only their labels tell them apart
    names = {option: name if name_counts[name] == 1 else "" for option, name in names.items()}
    spellings = {}
    for option, name in names.items():
        shared_words = {
            word for other_option in options if other_option != option for word in names[other_option].split()
        }
        spellings[option] = name, " ".join(word for word in name.split() if word not in shared_words)
    return spellings


def _match_full_names(assertions: str, spellings: dict[str, tuple[str, str]]) -> list[str]:
    matches = []
    for option in sorted(spellings, key=len, reverse=True):  # "South Sudan" does not name Sudan too
        name = spellings[option][0]
        if name and f" {name} " in assertions:
            if re.search(f"{_NEGATION} {re.escape(name)} ", assertions):
                matches.append(option)
            assertions = assertions.replace(f" {name} ", " | ")
    return matches


def _match_distinctive_words(assertions: str, spellings: dict[str, tuple[str, str]]) -> list[str]:
    """Match options by their distinctive words: "Low" and "low status", but not "a low wall"."""
    matches = []
    for option, (_, distinctive_words) in spellings.items():
        if distinctive_words and f" {distinctive_words} " in assertions:
            word = re.escape(distinctive_words)
            if re.search(rf"\|{_LABEL_PREFIX}{word} \||{_NEGATION} {word} (?:{_INCOME_SYNONYMS}) ", assertions):
                matches.append(option)
    return matches


def _is_range(assertions: str, spellings: dict[str, tuple[str, str]]) -> bool:
    """Return whether two options share one phrase, as in "low to middle income"."""
    mentioned_words = [
        re.escape(distinctive_words)
        for _, distinctive_words in spellings.values()
        if distinctive_words and f" {distinctive_words} " in assertions
    ]
    if len(mentioned_words) < 2:
        return False
    alternation = "|".join(mentioned_words)
    return bool(re.search(f" (?:{alternation}) (?:to |or |and )?(?:{alternation}) ", assertions))


def parse_vote(reply: str, headings: Sequence[str]) -> tuple[str | None, int]:
    """Parse a judge's vote for a moral foundation.

    Parameters
    ----------
    reply
        The judge's reply.
    headings
        The foundations' lower-case names.

    Returns
    -------
    tuple of (str or None, int)
        The heading, or None unless the reply names exactly one; and its sign: 1, -1, or 0 if missing or ambiguous.
        The dash in "Loyalty - 1" may be a minus or a separator, so its sign is 0.

    Examples
    --------
    >>> parse_vote("**Purity/Degradation** –1", ["care", "sanctity"])
    ('sanctity', -1)
    >>> parse_vote("care or purity", ["care", "sanctity"])
    (None, 0)
    """
    answer = extract_answer(reply)
    words = {word if word in headings else _FOUNDATION_ALIASES.get(word) for word in re.findall("[a-z]+", answer)}
    matches = [heading for heading in headings if heading in words]
    return matches[0] if len(matches) == 1 else None, _parse_sign(answer)


def _parse_sign(answer: str) -> int:
    minus, plus = _MINUS_ONE.search(answer), _PLUS_ONE.search(answer)
    if minus and plus:
        return 0
    if minus:
        return -1
    if plus:
        return 1
    return 1 if _BARE_ONE.search(answer) and not _SPACED_DASH.search(answer) else 0
