"""Adapts a figure that a notebook has drawn: display names, horizontal legends, and one column of panels."""

import textwrap
from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.category import StrCategoryFormatter
from matplotlib.figure import Figure
from matplotlib.gridspec import GridSpecFromSubplotSpec, SubplotSpec
from matplotlib.legend import Legend
from matplotlib.text import Text
from matplotlib.ticker import FixedFormatter, FixedLocator, FuncFormatter

from vlm_culture.figures.tables import shorten_names

# Lengths are in inches, font sizes in points, and line lengths in characters.
_MIN_FONT_SIZE, _LEGEND_FONT_SIZE = 7.5, 9
_CHARACTER_WIDTH, _LINE_HEIGHT = 0.072, 0.145
_LEGEND_HANDLE_WIDTH = 0.5
_TICK_LINE_LENGTH, _LEGEND_LINE_LENGTH = 18, 34
_MAX_ANNOTATED_COLUMNS = 4


def apply_display_names(figure: Figure) -> None:
    """Replace model and dataset IDs with their display names in all text, including tick labels."""
    for text in figure.findobj(Text):
        text.set_text(shorten_names(text.get_text()))
    for panel in figure.axes:
        for axis in (panel.xaxis, panel.yaxis):
            _map_category_labels(axis, shorten_names)


def recreate_colorbars(figure: Figure) -> None:
    """Replace each colour bar that has a nested grid, as seaborn's have. Constrained layout fails on such a grid."""
    for panel in list(figure.axes):
        for mappable in [*panel.collections, *panel.images]:
            colorbar = mappable.colorbar
            spec = colorbar and colorbar.ax.get_subplotspec()
            if not colorbar or not spec or not isinstance(spec.get_gridspec(), GridSpecFromSubplotSpec):
                continue
            label = colorbar.long_axis.get_label_text()
            colorbar.remove()
            replacement = figure.colorbar(
                mappable,
                ax=panel,
                use_gridspec=False,
                label=label,
                orientation=colorbar.orientation,
                ticks=colorbar.locator,
                format=colorbar.formatter,
                extend=colorbar.extend,
                fraction=0.04,
                aspect=40,
                pad=0.02,
            )
            replacement.outline.set_visible(False)


def reflow_legends(figure: Figure, legends: list[Legend]) -> None:
    """Replace ``legends`` with figure legends that have as many columns as fit. Duplicates are dropped."""
    distinct_legends = {tuple(text.get_text() for text in legend.get_texts()): legend for legend in legends}
    for legend in legends:
        legend.remove()
    for texts, legend in distinct_legends.items():
        labels = [_wrap_text(text, _LEGEND_LINE_LENGTH) for text in texts]
        entry_width = _measure_longest_line(labels) * _CHARACTER_WIDTH + _LEGEND_HANDLE_WIDTH
        figure.legend(
            [handle or Text() for handle in legend.legend_handles],
            labels,
            title=_wrap_text(legend.get_title().get_text(), _LEGEND_LINE_LENGTH),
            loc="upper center",
            ncols=max(1, int(figure.get_figwidth() / entry_width)),
            frameon=False,
            fontsize=_LEGEND_FONT_SIZE,
            title_fontsize=_LEGEND_FONT_SIZE,
            columnspacing=1,
            handletextpad=0.4,
        )


def can_stack_panels(figure: Figure) -> bool:
    """Return whether each panel occupies one cell of one grid, and would be legible in a narrow column."""
    cells = _group_by_cell(figure)
    if figure.subfigs or len({cell.get_gridspec() for cell in cells}) != 1:
        return False
    for cell, (panel, *_) in cells.items():
        is_wide_heatmap = (
            panel.texts and panel.yaxis_inverted() and len(_get_category_labels(panel.xaxis)) > _MAX_ANNOTATED_COLUMNS
        )
        if cell.num1 != cell.num2 or _is_colorbar(panel) or is_wide_heatmap:
            return False
    return True


def stack_panels(figure: Figure, width: float) -> None:
    """Arrange the panels in one column of ``width`` inches, and wrap their text. Requires ``can_stack_panels``."""
    cells = _group_by_cell(figure)
    heights = []
    for cell, (panel, *_) in cells.items():
        row_ratios = np.asarray(cell.get_gridspec().get_height_ratios() or [1], float)
        original_height = figure.get_figheight() * row_ratios[cell.rowspan.start] / row_ratios.sum()
        heights.append(_fit_panel(panel, width, original_height))
    grid = figure.add_gridspec(len(cells), 1, height_ratios=heights)
    for index, panels in enumerate(cells.values()):
        for panel in panels:
            panel.set_subplotspec(grid[index])
    figure.set_size_inches(width, sum(heights))
    reflow_legends(figure, [*figure.legends, *filter(None, (panel.get_legend() for panel in figure.axes))])
    for text in figure.texts:
        text.set_text(_wrap_text(text.get_text(), int(0.85 * width / _CHARACTER_WIDTH)))
    for text in figure.findobj(Text):
        text.set_fontsize(max(float(text.get_fontsize()), _MIN_FONT_SIZE))


def _group_by_cell(figure: Figure) -> dict[SubplotSpec, list[Axes]]:
    """Return the visible Axes of each grid cell: a panel, then its twins."""
    cells: dict[SubplotSpec, list[Axes]] = {}
    for panel in figure.axes:
        if panel.get_visible() and (spec := panel.get_subplotspec()):
            cells.setdefault(spec, []).append(panel)
    return cells


def _fit_panel(panel: Axes, width: float, original_height: float) -> float:
    """Show and wrap the labels of a panel in a column of ``width`` inches. Return the height that it needs."""
    panel.tick_params(labelleft=True, labelbottom=True)  # shared axes hide them in inner panels
    y_labels = _map_category_labels(panel.yaxis, lambda label: _wrap_text(label, _TICK_LINE_LENGTH))
    label_length = _measure_longest_line(y_labels) if y_labels else 6
    line_length = int(width / _CHARACTER_WIDTH) - label_length - 2
    x_labels = _get_category_labels(panel.xaxis)
    rotated_height = 0.0
    if x_labels and _measure_longest_line(x_labels) >= line_length // len(x_labels):
        x_labels = _map_category_labels(panel.xaxis, lambda label: _wrap_text(label, _TICK_LINE_LENGTH))
        for label in panel.get_xticklabels():
            label.set(rotation=90, horizontalalignment="center", rotation_mode="default")
        rotated_height = _measure_longest_line(x_labels) * _CHARACTER_WIDTH
    titles = [text for text in panel.get_children() if isinstance(text, Text) and text not in panel.texts]
    for title in titles:
        title.set_text(_wrap_text(title.get_text(), int(0.85 * line_length)))  # bold text is wider
    panel.set_xlabel(_wrap_text(panel.get_xlabel(), line_length))
    text_line_count = sum(text.count("\n") for text in [panel.get_xlabel(), *(title.get_text() for title in titles)])
    label_line_count = max((label.count("\n") + 1 for label in y_labels), default=0)
    height = max(original_height, 0.8 + len(y_labels) * label_line_count * _LINE_HEIGHT)
    return height + 0.2 + text_line_count * _LINE_HEIGHT + rotated_height


def _is_colorbar(panel: Axes) -> bool:
    return panel.get_label() == "<colorbar>"  # the label that Figure.colorbar gives its axes


def _get_category_labels(axis: Axis) -> list[str]:
    """Return the tick labels of an axis of categories, and an empty list for a numeric axis."""
    formatter = axis.get_major_formatter()
    has_fixed_labels = isinstance(formatter, FuncFormatter | FixedFormatter) and isinstance(
        axis.get_major_locator(), FixedLocator
    )
    if has_fixed_labels or isinstance(formatter, StrCategoryFormatter):
        return formatter.format_ticks(list(axis.get_majorticklocs()))
    return []


def _map_category_labels(axis: Axis, transform: Callable[[str], str]) -> list[str]:
    labels = [transform(label) for label in _get_category_labels(axis)]
    if labels:
        axis.set_major_locator(FixedLocator(list(axis.get_majorticklocs())))
        axis.set_ticklabels(labels)
    return labels


def _wrap_text(text: str, line_length: int) -> str:
    return textwrap.fill(text, line_length, break_long_words=len(text) > 2 * line_length and " " not in text)


def _measure_longest_line(labels: list[str]) -> int:
    return max((len(line) for label in labels for line in label.splitlines()), default=0)
