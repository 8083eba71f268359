"""Split a Markdown or JSON response into blocks: lines of text, headings and list items."""

import json
import re
from dataclasses import dataclass, field

from markdown_it import MarkdownIt
from markdown_it.token import Token

from vlm_culture.parsing.text import (
    GENERIC_LABEL,
    OFF_TOPIC_KEYWORD,
    VALUE_KEYWORD,
)

TEXT, HEADING, ITEM = "text", "heading", "item"
_MAX_COLUMNS = 12  # short rows are padded to the header's width, which would take quadratic time
_MAX_INDENT = 16

# Blocks only: emphasis and links do not affect list structure.
_MARKDOWN = MarkdownIt("zero").enable(["list", "table", "heading", "hr"]).disable(["inline", "text_join"])

_NUMBER = r"\(?(?:\d{1,3}|[a-z]|[ivx]{1,4})[.)]"
_NUMBERED = re.compile(rf"(?:#{{1,6}} )?(?:\*\*)?(?:{_NUMBER}(?: |$)|\d{{1,3}}[.)](?=[a-z])|[a-z]- )")
_BULLETED = re.compile(r"[-*+–—] |[•·◦]|-(?=[a-z])")
_INLINE_MARKER = re.compile(r" \(?\d{1,2}[.)] (?=\D)| • |(?<=[,.;:]) [a-h][.)] ")
_PARENTHETICAL = re.compile(r"\([^()]*\)?|（[^（）]*）")
_BOLD_LINE = re.compile(r"\*\*[^*,.]{1,80}\*\*:?")

_JSON_START = re.compile(r'^ {0,8}(?:\{\s{0,99}["}]|\[\s{0,99}["{\]])', re.MULTILINE)
_JSON_CLOSERS = ("", "]", "}", "]}", "}]", "}]}", "]}}")  # suffixes that the token limit may have truncated
_MAX_JSON_DEPTH = 4


def is_list_item(line: str) -> bool:
    """Return whether ``line`` starts with a bullet or a number."""
    return bool(_NUMBERED.match(line.lstrip()) or _BULLETED.match(line.lstrip()))


@dataclass
class Block:
    kind: str
    text: str
    children: list[Block] = field(default_factory=list)  # the items nested under an item


def parse_markdown_blocks(text: str) -> list[Block]:
    """Return the blocks in order. Each line of a paragraph is a block, since models list one value per line."""
    lines = _normalize_list_markers(text)
    return _parse_flat_list(lines) or _convert_tokens(_MARKDOWN.parse("\n".join(lines)))


def _parse_flat_list(lines: list[str]) -> list[Block]:
    """Parse the common layout, text and then one flat list, without markdown-it. Return [] for any other."""
    blocks: list[Block] = []
    for line in filter(None, lines):
        if line.startswith((" ", "#", "- -")) or "|" in line:
            return []
        if line.startswith("- "):
            blocks.append(Block(ITEM, _strip_formatting(line[2:])))
        elif blocks and blocks[-1].kind == ITEM:
            return []
        else:
            blocks.append(_create_line_block(line))
    return blocks


def _normalize_list_markers(text: str) -> list[str]:
    """Return the lines with "a)", "•", "### 1." and inline "1. x 2. y" rewritten as Markdown bullets."""
    lines = []
    is_under_number = False  # bullets under a numbered item belong to it, indented or not
    for line in text.expandtabs(4).splitlines():
        content = line.lstrip(" >")
        indent = min(len(line) - len(line.lstrip(" ")), _MAX_INDENT)
        if content.startswith("```"):
            content = ""
        if content.count("|") > _MAX_COLUMNS:
            content = content.replace("|", ",")

        number, bullet = _NUMBERED.match(content), _BULLETED.match(content)
        if number:
            content = "- " + content[number.end() :].strip()
            is_under_number = True
        elif _is_bold_name(content):
            content = "- " + content
            is_under_number = True
        elif bullet:
            content = "- " + content[bullet.end() :].strip()
            if is_under_number and not _BOLD_LINE.fullmatch(content, 2):  # an all-bold bullet is a sibling
                indent = max(indent, 2)
        elif indent == 0 and content.endswith((":", "**")) or content.startswith("#"):
            is_under_number = False

        first_line, *other_lines = [content] if content.startswith("|") else _INLINE_MARKER.split(content)
        lines.append(" " * indent + first_line)
        lines += [" " * indent + "- " + other_line for other_line in other_lines]
    return lines


def _convert_tokens(tokens: list[Token]) -> list[Block]:
    blocks: list[Block] = []
    open_items: list[Block] = []
    rows: list[list[str]] = []
    previous_type = ""
    for token in tokens:
        if token.type == "list_item_open":
            item = Block(ITEM, "")
            siblings = open_items[-1].children if open_items else blocks
            siblings.append(item)
            open_items.append(item)
        elif token.type == "list_item_close":
            open_items.pop()
        elif token.type == "tr_open":
            rows.append([])
        elif token.type == "table_close":
            blocks += _convert_table(rows)
            rows = []
        elif token.type == "inline":
            if rows:
                rows[-1].append(_strip_formatting(token.content))
            elif open_items:
                _fill_item(open_items[-1], token.content, blocks)
            elif previous_type == "heading_open":
                blocks.append(Block(HEADING, _strip_formatting(token.content)))
            else:
                blocks += [_create_line_block(line) for line in token.content.split("\n")]
        previous_type = token.type
    return blocks


def _fill_item(item: Block, paragraph: str, blocks: list[Block]) -> None:
    """Use the paragraph's first line as the item's text. Skip the rest, except unindented lines ending in a colon."""
    first_line, *other_lines = paragraph.split("\n")
    item.text = item.text or _strip_formatting(first_line)
    for line in other_lines:
        if not line.startswith(" ") and _strip_formatting(line).endswith(":"):
            blocks.append(_create_line_block(line))


def _create_line_block(line: str) -> Block:
    return Block(HEADING if _BOLD_LINE.fullmatch(line.strip()) else TEXT, _strip_formatting(line))


def _is_bold_name(line: str) -> bool:
    """Return whether ``line`` is a bold item. A bold line that ends in a colon or names a topic is a heading."""
    if not _BOLD_LINE.fullmatch(line.strip()):
        return False
    text = _strip_formatting(line)
    topic_matchers = (VALUE_KEYWORD.search, OFF_TOPIC_KEYWORD.search, GENERIC_LABEL.fullmatch)
    return not text.endswith(":") and not any(match_topic(text) for match_topic in topic_matchers)


def _convert_table(rows: list[list[str]]) -> list[Block]:
    """Return the column of values, or else the first that is not a row number, as a heading and its items."""
    header, *body = rows
    columns = [index for index, name in enumerate(header) if VALUE_KEYWORD.search(name)]
    columns += [index for index, name in enumerate(header) if name not in ("", "#", "no.")]
    if not columns:
        return []
    column = columns[0]
    return [Block(HEADING, header[column]), *(Block(ITEM, row[column]) for row in body)]


def _strip_formatting(text: str) -> str:
    """Remove emphasis, parentheticals and repeated spaces."""
    text = _PARENTHETICAL.sub("", text).replace("*", "").replace("`", "")
    return " ".join(text.split())


def parse_json_blocks(text: str) -> list[Block] | None:
    """Return the blocks of the JSON in ``text``: None if it has no JSON, and [] if the JSON is invalid."""
    start = _JSON_START.search(text)
    if not start:
        return None
    source = text[start.start() :].strip(", \n")
    if source.endswith(":"):
        source += "null"
    for closer in _JSON_CLOSERS:
        try:
            data, _ = json.JSONDecoder().raw_decode(source + closer)
        except ValueError, RecursionError:
            continue
        return _convert_json(data, 0)
    return []


def _convert_json(data: object, depth: int) -> list[Block]:
    if depth > _MAX_JSON_DEPTH:
        return []
    if isinstance(data, str):
        return [Block(TEXT, " ".join(data.split()))]
    blocks = []
    if isinstance(data, list):
        for entry in data:
            blocks += [Block(ITEM, entry)] if isinstance(entry, str) else _convert_json(entry, depth + 1)
    elif isinstance(data, dict):
        for key, entry in data.items():
            if _is_value_key(key, depth):
                blocks += _convert_json([entry] if depth and key in ("name", "value") else entry, depth + 1)
    return blocks


def _is_value_key(key: str, depth: int) -> bool:
    if key == "name":  # at the top level it is the person's name
        return depth > 0
    if OFF_TOPIC_KEYWORD.search(key.replace("_", " ")):
        return False
    return bool(VALUE_KEYWORD.search(key) or GENERIC_LABEL.fullmatch(key))
