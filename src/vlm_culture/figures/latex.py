"""Tables as LaTeX for one-column and two-column papers, with the packages longtable and booktabs."""

import math
import re
from functools import cache

import pandas as pd

from vlm_culture.figures.tables import count_key_columns

# In points. 450 pt is A4 with margins of 2.6 cm. In a narrower text block, a table extends into both margins.
_TEXT_WIDTH, _TEXT_COLUMN_WIDTH, _COLUMN_GAP, _EM_WIDTH = 450, 215, 6, 8.5
_MAX_FLOAT_LINES = 40  # a longer table may not fit a page
# Upper bounds on the width of Computer Modern's characters, in em.
_CHARACTER_WIDTHS = {"il.,:;[]'!": 0.29, "fjrstI()- \xa0": 0.4, "acegovxyz0123456789": 0.52, "MW—…": 1.1}
_PREAMBLE = [
    r"% Needs \usepackage{longtable,booktabs}. Scripts other than Latin need XeLaTeX or LuaLaTeX, and a font.",
    r"\providecommand{\otherscript}[1]{\ifdefined\Umathcode#1\else[not in Latin script]\fi}",
]
_FONT_SETUP = r"\footnotesize\setlength{\tabcolsep}{3pt}"
# longtable fails in two-column mode, so it gets one-column pages.
_LONGTABLE_START = [
    r"\def\restorecolumns{}\csname if@twocolumn\endcsname\onecolumn\def\restorecolumns{\twocolumn}\fi",
    rf"\begingroup{_FONT_SETUP}\setlength{{\LTcapwidth}}{{\linewidth}}",
    r"\setlength{\LTleft}{-2cm plus 1fill}\setlength{\LTright}{-2cm plus 1fill}",
]
_LONGTABLE_END = [r"\endgroup\restorecolumns"]
# \raggedright redefines \\, which must still end the row in the last column.
_RAGGED_RIGHT = r"\raggedright\let\\\tabularnewline "
# Styler's own escaping leaves <, >, | and a leading [ or *, which LaTeX misprints or reads as an argument of \\.
_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': "''",
        "[": "{[}",
        "*": "{*}",
        "†": r"$\dagger$",
        "\N{NO-BREAK SPACE}": "~",
    }
    | dict.fromkeys(map(chr, range(32)), " ")
)
# Characters outside pdfLaTeX's default encoding.
_OTHER_SCRIPT = re.compile(r"(?:[^\x00-\x7e\xa0À-ÏÑ-Ýß-ïñ-ýÿĆćČčĞğİıŁłŃńŌōŘřŚśŞşŠšŪūŹ-ž†–—‘’“”…¡¿§°±·] ?)+")
_OTHER_SCRIPT_PLACEHOLDER = "[not in Latin script] "
_LONG_WORD = re.compile(r"[!-~]{23,}")
_BREAK_POINT = "\N{ZERO WIDTH SPACE}"


def to_latex(cells: pd.DataFrame, caption: str) -> str:
    """Render a table as LaTeX. Long cells wrap, and columns that still do not fit continue in another table.

    A table that fits a page is a float, which spans both columns if it has to. A longer one is a longtable.

    Parameters
    ----------
    cells
        Formatted cells, which are escaped here.
    caption
        Plain text.

    Returns
    -------
    str
        A fragment for ``\\input``.
    """
    if cells.empty:
        return "% This table has no rows.\n"
    min_widths = {name: _estimate_min_width(name, column) for name, column in cells.items()}
    full_widths = {name: max(min_widths[name], *map(_estimate_width, cells[name].unique())) for name in cells}
    column_groups = _split_columns(min_widths, count_key_columns(cells))
    group_widths = [
        _allocate_widths({name: min_widths[name] for name in names}, full_widths) for names in column_groups
    ]
    is_float = len(cells) <= _MAX_FLOAT_LINES and all(
        _estimate_line_count(cells, widths, caption) <= _MAX_FLOAT_LINES for widths in group_widths
    )
    lines = []
    for index, widths in enumerate(group_widths):
        wrapped_widths = {
            name: width for name, width in widths.items() if width < max(full_widths[name], _estimate_width(name))
        }
        if index:  # a continuation keeps the table's number
            lines.append(r"\addtocounter{table}{-1}")
        group_caption = _escape_text("Continued: further columns." if index else caption)
        if is_float:
            tabular = _render_cells(cells[list(widths)], wrapped_widths)
            lines += _render_float(tabular, group_caption, sum(width + _COLUMN_GAP for width in widths.values()))
        else:
            lines.append(_render_cells(cells[list(widths)], wrapped_widths, group_caption))
    return "\n".join([*_PREAMBLE, *(lines if is_float else [*_LONGTABLE_START, *lines, *_LONGTABLE_END]), ""])


def _render_float(tabular: str, caption: str, width: float) -> list[str]:
    environment = "table" if width <= _TEXT_COLUMN_WIDTH else "table*"
    return [
        rf"\begin{{{environment}}}[tp]",
        rf"\caption{{{caption}}}\smallskip",
        rf"{_FONT_SETUP}\noindent\makebox[\linewidth]{{%",
        f"{tabular}}}",
        rf"\end{{{environment}}}",
    ]


def _render_cells(cells: pd.DataFrame, wrapped_widths: dict[str, float], longtable_caption: str | None = None) -> str:
    """Return a tabular or, with a caption, a longtable. ``wrapped_widths`` has paragraph columns' widths in points."""
    prefixes = {name: _RAGGED_RIGHT if name in wrapped_widths else "" for name in cells}
    markup = pd.DataFrame({name: prefixes[name] + cells[name].map(_escape_text) for name in cells})
    styler = markup.head(_MAX_FLOAT_LINES).reset_index(drop=True).style.hide(axis="index")
    styler.format_index(lambda name: prefixes[name] + _escape_text(name), axis="columns")
    column_format = "".join(f"p{{{wrapped_widths[name]:.0f}pt}}" if name in wrapped_widths else "l" for name in cells)
    environment = None if longtable_caption is None else "longtable"
    latex = styler.to_latex(
        environment=environment, column_format=column_format, caption=longtable_caption, hrules=True
    ).rstrip()
    # Styler takes about 50 microseconds for each cell, so the remaining rows are appended directly.
    rows = [" & ".join(row) + r" \\" for row in markup.iloc[_MAX_FLOAT_LINES:].to_numpy()]
    *lines, last_line = latex.split("\n")
    return "\n".join([*lines, *rows, last_line])


def _estimate_line_count(cells: pd.DataFrame, widths: dict[str, float], caption: str) -> int:
    """Return the number of lines of the caption, the headings and the rows, in columns of ``widths`` points."""
    rows = [list(widths), *cells[list(widths)].to_numpy()]
    row_line_counts = (
        max(math.ceil(_estimate_width(cell) / width) for cell, width in zip(row, widths.values(), strict=True))
        for row in rows
    )
    return sum(row_line_counts) + math.ceil(_estimate_width(caption) / _TEXT_COLUMN_WIDTH)


def _split_columns(min_widths: dict[str, float], key_count: int) -> list[list[str]]:
    """Return the columns of each table. All repeat the ``key_count`` key columns, as far as another column fits."""

    def fits_page(names: list[str]) -> bool:
        return sum(min_widths[name] + _COLUMN_GAP for name in names) <= _TEXT_WIDTH

    names = list(min_widths)
    while key_count > 1 and not all(fits_page([*names[:key_count], name]) for name in names[key_count:]):
        key_count -= 1
    column_groups = [names[:key_count]]
    for name in names[key_count:]:
        if not fits_page([*column_groups[-1], name]):
            column_groups.append(names[:key_count])
        column_groups[-1].append(name)
    return column_groups


def _allocate_widths(min_widths: dict[str, float], full_widths: dict[str, float]) -> dict[str, float]:
    """Distribute the spare width, starting with the columns that need the least of it to avoid wrapping."""
    widths = dict(min_widths)
    spare_width = _TEXT_WIDTH - sum(width + _COLUMN_GAP for width in min_widths.values())
    for index, name in enumerate(sorted(min_widths, key=lambda name: full_widths[name] - min_widths[name])):
        widths[name] = min(full_widths[name], min_widths[name] + spare_width / (len(min_widths) - index))
        spare_width -= widths[name] - min_widths[name]
    return widths


def _estimate_min_width(heading: object, column: pd.Series) -> float:
    """Return the width of the widest unbreakable word."""
    cells = [_OTHER_SCRIPT.sub(_OTHER_SCRIPT_PLACEHOLDER, cell) for cell in [str(heading), *column.unique()]]
    words = (word for cell in cells for word in re.split(f"[ \n{_BREAK_POINT}]", _insert_break_points(cell)))
    return max(map(_estimate_width, words))


@cache
def _estimate_width(text: str) -> float:
    return 1 + _EM_WIDTH * sum(map(_get_character_width, _OTHER_SCRIPT.sub(_OTHER_SCRIPT_PLACEHOLDER, text)))


def _get_character_width(character: str) -> float:
    for characters, width in _CHARACTER_WIDTHS.items():
        if character in characters:
            return width
    return 0.57 if character.islower() and character not in "mwæ" else 0.84


@cache
def _escape_text(text: str) -> str:
    r"""
    >>> _escape_text("\\input{x} & 5% 秘鲁")
    '\\textbackslash{}input\\{x\\} \\& 5\\% \\otherscript{秘鲁}'
    """
    escaped = _insert_break_points(text).translate(_ESCAPES).replace(_BREAK_POINT, r"\allowbreak{}")
    return _OTHER_SCRIPT.sub(lambda match: rf"\otherscript{{{match[0]}}}", escaped)


def _insert_break_points(text: str) -> str:
    """Allow a long word to break after each separator of an ID, and otherwise after every 12 characters."""
    pattern = r"[/_@.-]|[^/_@.-]{12}(?=[^/_@.-]{4})"
    return _LONG_WORD.sub(lambda match: re.sub(pattern, rf"\g<0>{_BREAK_POINT}", match[0]), text)
