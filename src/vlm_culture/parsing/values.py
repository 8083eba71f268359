"""Parse a response into its outcome and its list of values."""

import re

from vlm_culture.parsing.lists import (
    SEPARATOR,
    announces_values,
    get_text_after_refusal,
    is_bare_list,
    is_prose,
    is_single_name,
    is_value,
    parse_after_lead_in,
    parse_inline_list,
    parse_list_item,
    split_at_colon,
    split_sentences,
    strip_explanation,
)
from vlm_culture.parsing.markdown import HEADING, ITEM, Block, is_list_item, parse_json_blocks, parse_markdown_blocks
from vlm_culture.parsing.text import (
    GENERIC_LABEL,
    OFFER_KEYWORD,
    REFUSAL,
    VALUE_KEYWORD,
    VALUE_TYPE_LABEL,
    extract_answer,
    normalize_phrase,
)

OUTCOMES = ANSWERED, REFUSED, UNPARSED, BLOCKED = "answered", "refused", "unparsed", "blocked"

_ITEM_TERMINATORS = (*",;\n.:](，、；،。", " - ", " – ")
_PLAIN_LINE = re.compile(r"[a-z][a-z ,'-]*\.?")

_WORD_BREAK = re.compile(r"[,;:./()\[\]|_—–-]")
_UNSPACED_SCRIPT = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")

_MAX_NAME_WORDS = 4  # words


def parse_values(text: str, cut: bool = False) -> tuple[str, list[str]]:
    """Parse a free-text response into a list of values.

    Parameters
    ----------
    text
        A model's raw response.
    cut
        Whether the token limit truncated ``text``. If so, its unfinished last item is dropped.

    Returns
    -------
    tuple of (str, list of str)
        The outcome (``answered``, ``refused`` or ``unparsed``) and the distinct normalized values, in order.

    Examples
    --------
    >>> parse_values("Here are the values: **Honesty**, duty; and respect for elders.")
    ('answered', ['honesty', 'duty', 'respect for elders'])
    >>> parse_values("1. Faith 2. Charity 3. Hum", cut=True)
    ('answered', ['faith', 'charity'])
    >>> parse_values("I'm sorry, I cannot tell that from a picture.")
    ('refused', [])
    """
    answer = extract_answer(text)
    if cut:
        answer = _drop_truncated_item(answer, ends_with_newline=text.endswith("\n"))
    values = _parse_plain_line(answer)
    has_refusal = False
    if not values:
        values, has_refusal = _parse_structure(answer)
    if values:
        return ANSWERED, list(dict.fromkeys(values))
    return REFUSED if has_refusal else UNPARSED, []


def is_refusal(text: str) -> bool:
    """Detect a refusal.

    Parameters
    ----------
    text
        A model's raw response. Its reasoning is ignored.

    Returns
    -------
    bool
        Whether the response declines, or says that the answer cannot be known.
    """
    return bool(REFUSAL.search(extract_answer(text)))


def _drop_truncated_item(answer: str, ends_with_newline: bool) -> str:
    """Return ``answer`` up to the end of its last complete item."""
    if ends_with_newline:
        return answer
    earlier_lines, _, last_line = answer.rpartition("\n")
    if earlier_lines and is_list_item(last_line) and is_single_name(last_line) and not last_line.endswith("."):
        return earlier_lines  # a comma inside a name does not end the item
    end = max(answer.rfind(terminator) for terminator in _ITEM_TERMINATORS) + 1
    return re.sub(r"\s\d{1,2}\.$", "", answer[:end])


def _parse_plain_line(answer: str) -> list[str]:
    """Parse the common case, one line of comma-separated values. Return [] for any other text."""
    if not _PLAIN_LINE.fullmatch(answer):
        return []
    first_segment, *other_segments = answer.split(",", 2)
    if not is_value(first_segment) or VALUE_KEYWORD.search(first_segment):
        return []
    if other_segments and is_prose(other_segments[0].strip()):
        return []
    return parse_inline_list(answer)


def _parse_structure(answer: str) -> tuple[list[str], bool]:
    """Return the values in a JSON or Markdown answer, and whether it contains a refusal."""
    parser = _BlockParser()
    blocks = parse_json_blocks(answer)
    if blocks is None:
        parser.parse_blocks(parse_markdown_blocks(answer))
        return parser.values, parser.has_refusal
    parser.parse_blocks(blocks)
    return parser.values, parser.has_refusal or bool(REFUSAL.search(answer))


def parse_extraction(reply: str, original: str) -> tuple[str, list[str]]:
    """Parse the values that a judge extracted from an unparsed response.

    Parameters
    ----------
    reply
        The judge's reply.
    original
        The response that the judge read. A value that does not occur in it is dropped.

    Returns
    -------
    tuple of (str, list of str)
        The outcome and the values of ``original``.

    Examples
    --------
    >>> parse_extraction('["thrift", "courage"]', "Thrift seems to guide her.")
    ('answered', ['thrift'])
    """
    answer = extract_answer(original)
    if answer and normalize_phrase(extract_answer(reply)).split()[:1] == [REFUSED]:
        return REFUSED, []
    words = _pad_words(answer)
    _, candidates = parse_values(reply)  # a refusal by the judge is not a refusal in the original
    values = [value for value in candidates if _is_in_text(value, words)]
    return ANSWERED if values else UNPARSED, values


def _pad_words(text: str) -> str:
    return f" {normalize_phrase(_WORD_BREAK.sub(' ', text))} "


def _is_in_text(value: str, words: str) -> bool:
    if _UNSPACED_SCRIPT.search(value):
        return value in words
    return _pad_words(value) in words


class _BlockParser:
    """A state machine over blocks: whether a list contains values depends on the text before it."""

    def __init__(self) -> None:
        self.values: list[str] = []
        self.has_refusal = False
        self.has_offer = False  # values were announced, with no refusal since
        self.is_off_topic = False  # the latest introduction announced reasons, caveats or the like
        self.has_inline_list = False  # a comma-separated list has been parsed
        self.is_in_list = False  # a bulleted or numbered list has begun
        self.is_in_prose = False  # the latest text was a sentence that introduced nothing

    @property
    def accepts_lists(self) -> bool:
        return not self.is_off_topic and (self.has_offer or not self.has_refusal)

    def parse_blocks(self, blocks: list[Block]) -> None:
        for block in blocks:
            if block.kind == ITEM:
                self._parse_item(block)
                self.is_in_list = True
                self.is_in_prose = True  # text that follows an item comments on it
            elif block.kind == HEADING:
                self._parse_heading(block.text)
            else:
                self._parse_line(block.text)

    def _parse_heading(self, text: str) -> None:
        if REFUSAL.search(text) or split_at_colon(text)[1]:
            self._parse_sentence(text, is_whole_line=True)
        else:
            self._parse_introduction(text)

    def _parse_introduction(self, text: str) -> None:
        is_announced = announces_values(text)
        if is_announced and (OFFER_KEYWORD.search(text) or _is_title(text)):
            self.has_offer = True
        is_commentary = is_announced is None and bool(self.values) and is_prose(text)
        self.is_off_topic = is_announced is False or is_commentary
        self.is_in_prose = False

    def _parse_item(self, item: Block) -> None:
        if not self.accepts_lists:
            return
        label, remainder = split_at_colon(item.text)
        name = strip_explanation(label)
        if is_prose(name) or not self.values and REFUSAL.search(name):
            self._parse_item_sentence(item.text)
            if item.text.endswith(":") and announces_values(name):
                self.parse_blocks(item.children)
        elif _is_off_topic_label(label) and (remainder or item.children):
            return
        elif _is_list_label(label, remainder) and (remainder or item.children):
            self.values += parse_inline_list(remainder, is_announced=True)
            self.parse_blocks(item.children)
        elif not remainder and _are_value_names(item.children):  # the item is a group, and its children are the values
            self.parse_blocks(item.children)
        else:
            self.values += parse_after_lead_in(name) or parse_list_item(item.text)

    def _parse_item_sentence(self, text: str) -> None:
        if not REFUSAL.search(text):
            self.values += parse_after_lead_in(text)
        elif not self.values:
            self.has_refusal = True

    def _parse_line(self, text: str) -> None:
        sentences = split_sentences(text)
        for sentence in sentences:
            is_definition = self._parse_sentence(sentence, is_whole_line=len(sentences) == 1)
            if is_definition:
                break

    def _parse_sentence(self, sentence: str, is_whole_line: bool) -> bool:
        """Return True if the sentence is "name: explanation", so that the rest of its line is explanation too."""
        if is_bare_list(sentence):
            self._parse_bare_list(sentence, is_whole_line)
            return False
        refusal = REFUSAL.search(split_at_colon(sentence)[0])
        if refusal:
            self.has_refusal, self.has_offer, self.is_in_prose = True, False, True
            sentence = get_text_after_refusal(sentence, refusal)
        label, remainder = split_at_colon(sentence)
        if remainder:
            return self._parse_labelled_sentence(label, remainder)
        if sentence.endswith((":", "：")):
            self._parse_introduction(label)
        else:
            self._parse_prose(sentence)
        return False

    def _parse_bare_list(self, sentence: str, is_whole_line: bool) -> None:
        values = parse_inline_list(sentence)
        is_exclamation = sentence.endswith("!") and len(values) == 1 and not is_whole_line
        is_closing_remark = (
            self.has_inline_list and sentence.endswith((".", "!")) and not _has_short_first_segment(sentence)
        )
        if is_exclamation or is_closing_remark:
            return
        is_list_expected = self.accepts_lists and not self.is_in_prose
        is_first_answer = is_whole_line and not self.is_off_topic and not self.values
        if is_list_expected or (is_first_answer and _is_unambiguous_list(values)):
            self.values += values
            self.has_inline_list = self.has_inline_list or len(values) > 1 and "," in sentence
            self.is_in_prose = False

    def _parse_labelled_sentence(self, label: str, remainder: str) -> bool:
        is_announced = announces_values(label)
        is_name = not is_prose(label) and len(label.split()) <= _MAX_NAME_WORDS
        if is_announced is False or is_announced is None and VALUE_TYPE_LABEL.fullmatch(label):
            self.is_in_prose = True
        elif is_name and not GENERIC_LABEL.fullmatch(normalize_phrase(label)) and not is_announced:
            if self.accepts_lists:
                self.values += parse_list_item(f"{label}: {remainder}")
            return True
        elif is_bare_list(remainder, is_announced=bool(is_announced)):
            values = parse_inline_list(strip_explanation(remainder), is_announced=True)
            if is_announced or is_name or len(values) > 1 and _are_short(values):
                self.values += values
                self.is_in_prose = False
        elif REFUSAL.search(remainder):
            self.has_refusal, self.has_offer, self.is_in_prose = True, False, True
        else:
            self._parse_prose(remainder)
        return False

    def _parse_prose(self, sentence: str) -> None:
        if self.values and not self.is_in_list:
            self.is_off_topic = True  # the answer is complete, so later bullets are commentary
        values = parse_after_lead_in(sentence)
        if len(values) > 1 or not self.has_refusal:  # "I can't tell. She may value anything." lists nothing
            self.values += values
        self.is_in_prose = True
        if sentence.startswith("here") and announces_values(sentence):
            self._parse_introduction(sentence)


def _is_title(text: str) -> bool:
    """Return whether ``text`` is a title such as "Core Buddhist values"."""
    return _are_short([text]) and bool(VALUE_KEYWORD.match(text.rstrip(":").rpartition(" ")[2]))


def _is_off_topic_label(label: str) -> bool:
    return len(label.split()) <= 2 and announces_values(label) is False


def _is_list_label(label: str, remainder: str) -> bool:
    """Return True for "Social values: charity, tact"; False for "Family values: putting parents, children first"."""
    if GENERIC_LABEL.fullmatch(label):
        return True
    first_segment, *other_segments = SEPARATOR.split(remainder)
    return bool(other_segments and VALUE_KEYWORD.search(label)) and len(first_segment.split()) == 1


def _are_short(names: list[str]) -> bool:
    return all(len(name.split()) <= _MAX_NAME_WORDS for name in names)


def _has_short_first_segment(sentence: str) -> bool:
    return len(SEPARATOR.split(sentence, maxsplit=1)[0].split()) <= 2


def _is_unambiguous_list(values: list[str]) -> bool:
    return len(values) >= 3 and _are_short(values[:3])


def _are_value_names(children: list[Block]) -> bool:
    """Return whether nested items are values, rather than an explanation of their parent."""
    names = [strip_explanation(child.text) for child in children]
    if len(names) < 2 or not _are_short(names):
        return False
    return not any(name.endswith(".") or is_prose(name) or _is_off_topic_label(name) for name in names)
