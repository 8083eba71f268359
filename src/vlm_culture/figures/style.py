"""The style, fonts and page layout of every figure: a white background, and colour-blind-safe colours with markers."""

import io
import re
import textwrap
import unicodedata
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, wraps
from typing import Any, cast

import matplotlib as mpl
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib import font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure, FigureBase
from matplotlib.ft2font import FT2Font
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.rcsetup import cycler
from matplotlib.text import Text

from vlm_culture.errors import StudyError
from vlm_culture.figures import reflow
from vlm_culture.figures.palette import COLOURS
from vlm_culture.figures.tables import shorten_names
from vlm_culture.progress import log

_DPI = 150
_BASE_FONT = "DejaVu Sans"
_EAST_ASIAN_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "IDEOGRAPHIC", "FULLWIDTH")
_UNBREAKABLE_SPACE = re.compile(r"(\(\d+|[A-Z](?= \d\b)) ")  # as in "(12 sets)" and "SigLIP 2"
INTERVAL_NOTE = "Error bars are 95% confidence intervals."
STYLE = {
    **sns.axes_style("whitegrid"),
    **dict.fromkeys(["font.size", "axes.labelsize", "axes.titlesize", "legend.fontsize"], 9),
    **dict.fromkeys(["xtick.labelsize", "ytick.labelsize"], 8.5),
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.titleweight": "bold",
    "font.sans-serif": [_BASE_FONT],
    "axes.titley": 1.0,  # automatic placement measures every tick label on every draw
    "figure.dpi": _DPI,
    "grid.color": "0.9",
    "pdf.fonttype": 42,
    "text.hinting": "no_hinting",  # slow, and invisible at this resolution
    "text.parse_math": False,  # a $ in a name stays literal
}
_apply_style = mpl.rc_context(STYLE)


@dataclass(frozen=True)
class Shape:
    """A figure's target medium: its ``width`` in inches, and the maximum number of panels in a row.

    With an ``aspect_ratio`` (width to height), the figure is enlarged until it has that ratio.
    """

    name: str
    width: float
    max_columns: int
    aspect_ratio: float | None = None

    def scale_line_length(self, paper_length: int) -> int:
        """Convert a line length in characters from the ``PAPER`` shape to this one."""
        return round(paper_length * self.width / PAPER.width)


PAPER = Shape("paper", 6.6, 2)
PHONE = Shape("phone", 3.2, 1)  # in a column of 340 px, 7.5 pt is 11 px
SLIDE = Shape("slide", 10, 4, aspect_ratio=16 / 9)


def wrap_label(label: object, line_length: int) -> str:
    """Return ``label`` with display names, wrapped at ``line_length`` characters."""
    text = _UNBREAKABLE_SPACE.sub("\\1\N{NO-BREAK SPACE}", shorten_names(str(label)))
    return textwrap.fill(text, line_length, max_lines=8)


@dataclass(frozen=True)
class Chart:
    """A figure with its title, its alternative text (``description``) and the plotted ``rows``.

    ``note`` explains the marks, and starts the footer. Unless ``fits_phone``, the ``PHONE`` shape keeps the figure's
    layout and width.
    """

    figure: Figure
    title: str
    description: str
    rows: pd.DataFrame
    shape: Shape = PAPER
    redraw: Callable[[Shape], Chart] | None = None
    note: str = ""
    fits_phone: bool = True

    def with_shape(self, shape: Shape) -> Chart:
        """Return the chart redrawn for ``shape``."""
        if self.redraw is None:
            raise ValueError("This Chart has no `redraw` function. Only charts from vlm_culture.figures change shape.")
        return self.redraw(shape)

    @_apply_style
    def render(self, footer: str, formats: tuple[str, ...]) -> dict[str, bytes]:
        """Render the figure with its title and footer inside the image, so that a screenshot keeps them.

        Parameters
        ----------
        footer
            The provenance and the caveat.
        formats
            matplotlib's file formats, such as ``("png", "pdf")``.

        Returns
        -------
        dict
            Each format's file content.
        """
        footer = f"{self.note} {footer}".strip()
        font_families, missing_fonts = _assign_fonts(self.figure, self.title + footer)
        if missing_fonts:
            warning = f"Some letters cannot be drawn: install the font {' and '.join(missing_fonts)}."
            log.warning(warning)
            footer = f"{warning} {footer}"
        contents = {}
        with warnings.catch_warnings(action="ignore"):
            self._apply_layout(footer, font_families)
            for file_format in formats:
                self.figure.savefig(buffer := io.BytesIO(), format=file_format, dpi=_DPI)
                contents[file_format] = buffer.getvalue()
        return contents

    def _apply_layout(self, footer: str, font_families: list[str]) -> None:
        """Stack the title, the legends, the panels and the footer. Lengths are in inches."""
        figure, shape = self.figure, self.shape
        FigureCanvasAgg(figure)  # one canvas, so that each text is measured once
        title = wrap_label(self.title, shape.scale_line_length(66))
        footer = textwrap.fill(footer, shape.scale_line_length(108))
        width, panel_height = figure.get_size_inches()
        title_height, footer_height = 0.15 + 0.19 * len(title.splitlines()), 0.12 + 0.125 * len(footer.splitlines())
        legend_heights = [legend.get_window_extent().height / figure.dpi + 0.1 for legend in figure.legends]
        legend_height = sum(legend_heights)
        height = title_height + legend_height + panel_height + footer_height
        if shape.aspect_ratio:
            height = max(height, width / shape.aspect_ratio)
            width, panel_height = height * shape.aspect_ratio, height - title_height - legend_height - footer_height
        figure.set_size_inches(width, height)
        figure.text(0.015, 1 - 0.08 / height, title, va="top", size=11, weight="bold", family=font_families)
        figure.text(0.015, 0.06 / height, footer, va="bottom", size=7.5, color="0.3", family=font_families)
        for index, legend in enumerate(figure.legends):
            legend.set_bbox_to_anchor((0, 0, 1, 1 - (title_height + sum(legend_heights[:index])) / height))
        for axis in (axis for panel in figure.axes for axis in (panel.xaxis, panel.yaxis)):
            if not axis.get_label_text():  # automatic placement is slow even for an empty label
                axis.set_label_coords(0.5, 0.5)
        # A figure that kept its layout engine would be drawn twice for each file.
        ConstrainedLayoutEngine(rect=(0, footer_height / height, 1, panel_height / height)).execute(figure)
        for text in figure.texts[:-2]:  # the engine ignores `rect` when it places these two
            if text.get_text() == figure.get_supxlabel():
                text.set_y(footer_height / height)
            elif text.get_text() == figure.get_suptitle():
                text.set_y((footer_height + panel_height) / height)


def style_chart(plot: Callable[..., Chart]) -> Callable[..., Chart]:
    """Decorate a plotting function that takes ``shape``: apply ``STYLE``, and support ``Chart.with_shape``."""

    @wraps(plot)
    @_apply_style
    def wrapper(*arguments: Any, shape: Shape = PAPER, **options: Any) -> Chart:
        chart = plot(*arguments, shape=shape, **options)
        return replace(chart, shape=shape, redraw=lambda new_shape: wrapper(*arguments, shape=new_shape, **options))

    return wrapper


@_apply_style
def wrap_figure(plot: Any, *, title: str, description: str = "", rows: pd.DataFrame | None = None) -> Chart:
    """Turn a figure drawn with matplotlib or seaborn into a Chart.

    Parameters
    ----------
    plot
        A Figure, an Axes, an array of Axes or a seaborn grid. Its figure is modified, and closed in pyplot so that a
        notebook does not show it twice.
    title
        Drawn above the figure.
    description
        Follows the title in the image's alternative text.
    rows
        The plotted data. If given, the footer names only the models and datasets in these rows.

    Returns
    -------
    Chart
        Its ``note`` explains error bars, if ``rows`` has ``low`` or ``description`` mentions confidence intervals.
    """
    from matplotlib import pyplot  # selects a backend, which the package's own charts do not need

    figure = _get_figure(plot)
    pyplot.close(figure)
    figure.set_layout_engine("none")
    reflow.recreate_colorbars(figure)
    reflow.apply_display_names(figure)
    reflow.reflow_legends(figure, list(figure.legends))  # Chart.render reserves space for them under the title
    original_width, original_height = figure.get_size_inches()
    original_texts = list(figure.texts)
    plotted_rows = pd.DataFrame() if rows is None else rows
    has_intervals = "low" in plotted_rows or "confidence interval" in description
    has_bars = any(collection.get_segments() for collection in figure.findobj(LineCollection))
    note, fits_phone = INTERVAL_NOTE if has_intervals and has_bars else "", reflow.can_stack_panels(figure)

    @_apply_style
    def reshape_figure(shape: Shape) -> Chart:
        """Undo an earlier ``Chart.render``. ``PHONE`` rearranges the panels permanently, so request it last."""
        for text in [text for text in figure.texts if text not in original_texts]:
            text.remove()
        figure.set_size_inches(shape.width if shape.aspect_ratio else original_width, original_height)
        if shape is PHONE and fits_phone:
            reflow.stack_panels(figure, shape.width)
        shape = replace(shape, width=figure.get_figwidth())
        return Chart(figure, title, description, plotted_rows, shape, reshape_figure, note, fits_phone)

    return reshape_figure(PAPER)


def _get_figure(plot: Any) -> Figure:
    first_plot = plot.flat[0] if isinstance(plot, np.ndarray) and plot.size else plot
    figure = getattr(first_plot, "figure", None)
    if not isinstance(figure, FigureBase):
        raise StudyError(f"Expected a matplotlib Figure or Axes, or a seaborn grid; got {type(plot).__name__}.")
    return cast(Figure, figure.get_figure(root=True))


def _assign_fonts(figure: Figure, extra_text: str) -> tuple[list[str], list[str]]:
    """Add installed fallback fonts for the figure's text. Return the families in use, and those still to install."""
    texts = figure.findobj(Text)
    characters = extra_text + "".join(text.get_text() for text in texts)
    missing_characters = set(filter(str.isprintable, characters))
    missing_characters -= _read_charset(str(font_manager.findfont(_BASE_FONT)))
    families = [_BASE_FONT]
    if missing_characters:
        for path in _list_installed_fonts():
            if missing_characters & _read_charset(path):
                missing_characters -= _read_charset(path)
                font_manager.fontManager.addfont(path)
                families.append(FT2Font(path).family_name)
            if not missing_characters:
                break
        for text in texts:
            text.set_fontfamily(families)
    return families, sorted(set(map(_suggest_font, missing_characters)))


def _list_installed_fonts() -> list[str]:
    """Return font paths, with regular sans-serif faces first. matplotlib cannot draw colour fonts."""
    paths = [path for path in font_manager.findSystemFonts() if "color" not in path.lower()]
    return sorted(paths, key=lambda path: ("Sans" not in path, "Regular" not in path, path))


@cache
def _read_charset(font_path: str) -> set[str]:
    try:
        font = FT2Font(font_path)
    except OSError, RuntimeError:  # not every file in a font directory is a font
        return set()
    return set(map(chr, font.get_charmap())) if font.scalable else set()


def _suggest_font(character: str) -> str:
    """
    >>> _suggest_font("中"), _suggest_font("क")
    ('Noto Sans CJK', 'Noto Sans Devanagari')
    """
    script = unicodedata.name(character, "").partition(" ")[0]
    if script.startswith(_EAST_ASIAN_SCRIPTS):
        return "Noto Sans CJK"
    return f"Noto Sans {script.capitalize()}" if unicodedata.category(character)[0] in "LM" else "Noto Sans Symbols"
