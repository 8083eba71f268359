"""Tables and paragraphs that fit a terminal's width."""

import re
import shutil
import textwrap
from collections.abc import Iterable
from itertools import zip_longest

import pandas as pd
from rich.cells import cell_len, chop_cells

_DEFAULT_WIDTH = 80
_COLUMN_GAP = 2
_PREFERRED_TEXT_WIDTH, _MIN_TEXT_WIDTH = 20, 10  # of a text column that has to wrap
_NUMERIC_CELL = r"[-+<]?\d[\d.,]*( \[.*\])?|–|all|"


def replace_control_characters(text: str) -> str:
    """Replace each control character except the newline with ``?``, so that a label cannot send escape sequences."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", text)


def wrap_paragraph(text: str, indent: str = "") -> str:
    """Wrap ``text`` at 80 characters, with ``indent`` before every line but the first."""
    return textwrap.fill(text, _DEFAULT_WIDTH, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False)


def fits_terminal(cells: pd.DataFrame) -> bool:
    """Return whether formatted ``cells`` fit the terminal without wrapping."""
    return _compute_spare_width(_measure_columns(cells)) >= 0


def format_terminal_table(cells: pd.DataFrame, last_required_column: str | None = None) -> str:
    """Lay out a table for the terminal. Text wraps and numbers do not. A footer names the columns that were dropped.

    Parameters
    ----------
    cells
        Formatted cells.
    last_required_column
        The columns after this one are dropped before text wraps at fewer than 20 characters. By default, the first.

    Returns
    -------
    str
        Plain text without escape sequences.

    Examples
    --------
    >>> print(format_terminal_table(pd.DataFrame({"answer": ["nurse", "engineer"], "n": ["1,200", "7"]})))
    answer        n
    nurse     1,200
    engineer      7
    """
    numeric_columns = {name for name, column in cells.items() if column.str.fullmatch(_NUMERIC_CELL).all()}
    widths = _allocate_widths(_measure_columns(cells), numeric_columns, last_required_column or cells.columns[0])
    # rich's Table needs more than half a millisecond for each row, so the lines are padded here.
    columns = [_pad_column([name, *cells[name]], width, name in numeric_columns) for name, width in widths.items()]
    blank_cells = [" " * width for width in widths.values()]
    lines = [
        (" " * _COLUMN_GAP).join(text or blank for text, blank in zip(line, blank_cells, strict=True)).rstrip()
        for row in zip(*columns, strict=True)
        for line in zip_longest(*row)
    ]
    if dropped_columns := [name for name in cells.columns if name not in widths]:
        lines.append(wrap_paragraph(f"Columns omitted to fit the terminal: {', '.join(dropped_columns)}."))
    return "\n".join(lines)


def _allocate_widths(
    full_widths: dict[str, int], numeric_columns: set[str], last_required_column: str
) -> dict[str, int]:
    """Return the widths of the columns that fit. A column is dropped rather than a number truncated."""

    def limit_text_widths(names: Iterable[str], limit: int) -> dict[str, int]:
        return {name: full_widths[name] if name in numeric_columns else min(full_widths[name], limit) for name in names}

    widths = limit_text_widths(full_widths, _PREFERRED_TEXT_WIDTH)
    while _compute_spare_width(widths) < 0 and list(widths)[-1] != last_required_column:
        widths.popitem()
    widths = limit_text_widths(widths, _MIN_TEXT_WIDTH)
    while _compute_spare_width(widths) < 0 and len(widths) > 1:
        widths.popitem()
    while _compute_spare_width(widths) > 0 and (
        wrapped := [name for name in widths if widths[name] < full_widths[name]]
    ):
        widths[min(wrapped, key=lambda name: widths[name])] += 1
    return widths


def _pad_column(cells: list[str], width: int, is_numeric: bool) -> list[list[str]]:
    """Return each cell's lines, padded to ``width`` terminal cells. Numbers are aligned right."""

    def pad_line(line: str) -> str:
        padding = " " * (width - cell_len(line))
        return padding + line if is_numeric else line + padding

    lines_by_cell = {cell: [pad_line(line) for line in _wrap_cell(cell, width)] for cell in set(cells)}
    return [lines_by_cell[cell] for cell in cells]


def _wrap_cell(cell: str, width: int) -> list[str]:
    """Indent continuation lines, so that rows stay distinct. textwrap counts a double-width character as one."""
    if cell.isprintable() and cell_len(cell) <= width:
        return [cell]
    lines = map(replace_control_characters, textwrap.wrap(cell, width, subsequent_indent=" "))
    return [segment for line in lines for segment in chop_cells(line, width)] or [""]


def _measure_columns(cells: pd.DataFrame) -> dict[str, int]:
    return {name: max(map(cell_len, [name, *cells[name].unique()])) for name in cells.columns}


def _compute_spare_width(widths: dict[str, int]) -> int:
    return _get_line_width() - sum(widths.values()) - _COLUMN_GAP * (len(widths) - 1)


def _get_line_width() -> int:
    return max(_DEFAULT_WIDTH, shutil.get_terminal_size().columns)
