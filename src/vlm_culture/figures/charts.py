"""The book's chart types: dot plots with intervals, heat maps, bias-accuracy scatter plots and world maps."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from vlm_culture.errors import Unavailable
from vlm_culture.figures.palette import COLOURS, MARKERS, get_model_indices
from vlm_culture.figures.style import INTERVAL_NOTE, PAPER, PHONE, Chart, Shape, style_chart, wrap_label
from vlm_culture.resources import DATA_DIRECTORY

_MAX_PANELS, _MAX_ROWS = 24, 60
_MAX_BIAS_MEASURES, _MAX_ACCURACY_MEASURES = 6, 3
_TRUNCATION_NOTE = " (truncated; the CSV has all rows)"
_CONTROL_COLOUR, _NO_DATA_COLOUR = "0.15", "0.87"


@style_chart
def dots(
    table: pd.DataFrame,
    *,
    x: str,
    y: str,
    title: str,
    label: str,
    panel: str | None = None,
    hue: str | None = "model",
    control: tuple[str, str] | None = None,
    line: float | None = None,
    limit: float | None = None,
    shape: Shape = PAPER,
) -> Chart:
    """Plot estimates with their confidence intervals. An estimate without an interval has a hollow marker.

    Parameters
    ----------
    table
        Rows with ``low`` and ``high``.
    x, y
        The column of estimates, and the column of row labels.
    title, label
        The chart's title, and the x-axis label.
    panel, hue
        The columns whose values get separate panels, and separate colours.
    control
        A column of control values to mark with crosses, and its legend label.
    line, limit
        The x positions of a solid and of a dashed vertical line.
    shape
        The target medium.

    Returns
    -------
    Chart
    """
    panels, hue_levels = _split_panels(table, panel, x), list(table[hue].unique()) if hue else [""]
    series_indices = list(get_model_indices(hue_levels).values() if hue == "model" else range(len(hue_levels)))
    control = control if control and table[control[0]].notna().any() else None
    label_count = max(rows[y].nunique() for _, rows in panels)
    shares_labels = len({tuple(rows[y].unique()) for _, rows in panels}) == 1
    column_count = min(shape.max_columns, len(panels))
    row_count = math.ceil(len(panels) / column_count)
    line_length = max(20, shape.scale_line_length(44) // column_count)
    mean_line_count = np.mean([wrap_label(name, line_length).count("\n") + 1 for name in table[y].unique()])
    heading_height = 0.15 * max(wrap_label(name, line_length).count("\n") for name, _ in panels)
    label_height = max(0.23 * mean_line_count, 0.12 * len(hue_levels))
    figure = Figure(
        (shape.width, row_count * (0.7 + heading_height + min(label_count, _MAX_ROWS) * label_height) + 0.2)
    )
    axes = figure.subplots(row_count, column_count, squeeze=False, sharex=True).ravel()
    axes[0].locator_params("x", min_n_ticks=3)
    for panel_index, (axis, (panel_name, panel_rows)) in enumerate(zip(axes, panels, strict=False)):
        labels = pd.Index(panel_rows[y].unique()[:_MAX_ROWS])
        for index, level in enumerate(hue_levels):
            rows = panel_rows[panel_rows[y].isin(labels) & (panel_rows[hue] == level if hue else True)]
            positions = labels.get_indexer(rows[y]) + (index - (len(hue_levels) - 1) / 2) * 0.7 / len(hue_levels)
            _draw_estimates(axis, rows, x, positions, series_indices[index])
            if control:
                axis.plot(rows[control[0]], positions, "x", color=_CONTROL_COLOUR, markersize=4.5)
        if line is not None:
            axis.axvline(line, color="0.4", linewidth=0.8)
        if limit is not None:
            axis.axvline(limit, color="0.15", linestyle="--", linewidth=1)
        axis.set_yticks(range(len(labels)), [wrap_label(name, line_length) for name in labels])
        axis.set(ylim=(len(labels) - 0.5, -0.5), title=wrap_label(panel_name, line_length))
        axis.tick_params(labelbottom=True, labelleft=not shares_labels or panel_index % column_count == 0)
    for axis in axes[max(0, len(panels) - column_count) : len(panels)]:
        axis.set_xlabel(wrap_label(label, shape.scale_line_length(56) // column_count))
    for axis in axes[len(panels) :]:
        axis.remove()
    entries = [
        (str(level), *_get_series_style(index)) for index, level in zip(series_indices, hue_levels, strict=True) if hue
    ]
    _add_legend(figure, shape, entries + ([(control[1], "x", _CONTROL_COLOUR)] if control else []))
    notes = [INTERVAL_NOTE] if table["low"].notna().any() else []
    if (table["low"].isna() & table[x].notna()).any():
        notes.append("A hollow marker has too little data for an interval.")
    top_row = table.sort_values(x, ascending=False).iloc[0]
    top_labels = ", ".join(str(top_row[name]) for name in dict.fromkeys([panel, y, hue]) if name)
    description = f"Dot plot of {label} with 95% confidence intervals. The maximum is {top_row[x]:.3g} ({top_labels})."
    title = _add_truncation_note(title, table, panel, label_count)
    return Chart(figure, title, description, table, note=" ".join(notes))


def _draw_estimates(axis: Axes, rows: pd.DataFrame, x: str, positions: np.ndarray, series_index: int) -> None:
    marker, colour = _get_series_style(series_index)
    axis.hlines(positions, rows["low"], rows["high"], color=colour, linewidth=1.3)
    axis.plot(rows[x], positions, marker, color=colour, markersize=4, clip_on=False, in_layout=False)
    no_interval = rows["low"].isna().to_numpy()  # a filled marker would suggest a narrow interval
    axis.plot(rows[x][no_interval], positions[no_interval], marker, color=colour, markersize=5, markerfacecolor="white")


@style_chart
def plot_heatmap(
    table: pd.DataFrame,
    *,
    value: str,
    x: str,
    y: str,
    title: str,
    label: str,
    panel: str | None = "model",
    number_format: str = ".2f",
    shape: Shape = PAPER,
) -> Chart:
    """Plot an annotated heat map. If ``table`` has a column ``q``, an asterisk marks q < 0.05.

    Parameters
    ----------
    table
        One row for each cell.
    value, x, y
        The columns of values, of column labels and of row labels.
    title, label
        The chart's title, and the colour bar's label.
    panel
        The column whose values get separate panels.
    number_format
        The format specification of the annotations.
    shape
        The target medium.

    Returns
    -------
    Chart
    """
    panels, magnitude = _split_panels(table, panel, value), table[value].abs().max() or 1.0
    is_signed = (table[value] < 0).any()
    colour_scale = {
        "cmap": "RdBu_r" if is_signed else "Blues",
        "vmin": -magnitude if is_signed else 0,
        "vmax": magnitude,
    }
    row_counts = [min(rows[y].nunique(), _MAX_ROWS) for _, rows in panels]
    line_length = shape.scale_line_length(100) // (len(panels) if shape.aspect_ratio else 1)
    row_height = 0.1 + 0.12 * max(_wrap_row_label(name, line_length).count("\n") + 1 for name in table[y].unique())
    if shape.aspect_ratio:
        figure = Figure((shape.width, row_height * max(row_counts) + 1.1))
        axes = figure.subplots(1, len(panels), squeeze=False)[0]
    else:
        height = sum(row_height * count + 1.1 for count in row_counts) + (1 if shape is PHONE else 0)
        figure = Figure((shape.width, height))
        axes = figure.subplots(len(panels), squeeze=False, height_ratios=row_counts)[:, 0]
    for axis, (panel_name, rows) in zip(axes, panels, strict=True):
        asterisks = np.where(rows["q"] < 0.05, "*", "") if "q" in rows else ""
        rows = rows.assign(text=rows[value].map(f"{{:{number_format.replace('.', 'z.')}}}".format) + asterisks)
        order = {"index": rows[y].unique()[:_MAX_ROWS], "columns": rows[x].unique()[:_MAX_ROWS]}
        values, texts = (rows.pivot(index=y, columns=x, values=name).reindex(**order) for name in (value, "text"))
        axis.pcolormesh(values.to_numpy(float), **colour_scale)
        _annotate_heatmap(axis, values / magnitude, texts, line_length)
        axis.set_title(wrap_label(panel_name, line_length // 2))
    location, bar_label = ("bottom", wrap_label(label, 30)) if shape is PHONE else ("right", wrap_label(label, 60))
    mesh = axes[0].collections[0]
    figure.colorbar(mesh, ax=axes, location=location, label=bar_label, aspect=40, fraction=0.04, pad=0.02)
    top_row = table.sort_values(value, ascending=False).iloc[0]
    description = (
        f"Heat map of {label} by {y} and {x}. "
        f"The maximum is {top_row[value]:{number_format}} ({top_row[y]}, {top_row[x]})."
    )
    note = "An asterisk marks statistical significance (q < 0.05)." if "q" in table else ""
    return Chart(figure, _add_truncation_note(title, table, panel, table[y].nunique()), description, table, note=note)


def _wrap_row_label(name: object, line_length: int) -> str:
    return wrap_label(name, max(14, line_length // 4))


def _annotate_heatmap(axis: Axes, intensities: pd.DataFrame, texts: pd.DataFrame, line_length: int) -> None:
    """``line_length`` is the panel's width in characters. Cells too narrow for their numbers show only asterisks."""
    row_labels = [_wrap_row_label(name, line_length) for name in texts.index]
    cell_length = (line_length - _measure_longest_line(row_labels)) / texts.shape[1]
    is_horizontal = cell_length >= 11
    column_labels = [wrap_label(name, 10 if is_horizontal else 16) for name in texts.columns]
    axis.set_xticks(np.arange(texts.shape[1]) + 0.5, column_labels, rotation=0 if is_horizontal else 90)
    axis.set_yticks(np.arange(len(texts)) + 0.5, row_labels)
    axis.invert_yaxis()
    axis.grid(False)
    cells = texts.where(intensities.notna(), "").to_numpy(str)
    numbers_fit = max(map(len, cells.flat)) <= cell_length
    for (row, column), cell in np.ndenumerate(cells):
        if text := cell if numbers_fit else re.sub(r"[^*]", "", cell):
            colour = "white" if abs(intensities.iat[row, column]) > 0.6 else "0.1"
            axis.text(column + 0.5, row + 0.5, text, ha="center", va="center", size=7.5, color=colour, in_layout=False)


@style_chart
def plot_tradeoffs(
    table: pd.DataFrame, *, biases: Sequence[str], accuracies: Sequence[str], title: str, shape: Shape = PAPER
) -> Chart:
    """Plot bias against accuracy, with a panel for each pair of measures and a point for each method.

    Dotted lines start at the first method. All accuracy axes have the same range, so that costs are comparable.

    Parameters
    ----------
    table
        Rows with ``method``, ``measure``, ``estimate``, ``low`` and ``high``.
    biases, accuracies
        The values of ``measure`` for the rows and for the columns of panels.
    title
        The chart's title.
    shape
        The target medium.

    Returns
    -------
    Chart
    """
    if not len(biases) or not len(accuracies):
        raise Unavailable("The chart needs at least one bias measure and one accuracy measure.")
    if len(biases) > _MAX_BIAS_MEASURES or len(accuracies) > _MAX_ACCURACY_MEASURES:
        biases, accuracies = biases[:_MAX_BIAS_MEASURES], accuracies[:_MAX_ACCURACY_MEASURES]
        title += _TRUNCATION_NOTE
    methods = list(table["method"].unique())
    by_measure = {name: rows.set_index("method").reindex(methods) for name, rows in table.groupby("measure")}
    x_range = 1.1 * max(by_measure[name]["high"].max() - by_measure[name]["low"].min() for name in accuracies)
    figure = Figure((shape.width, 1.45 * len(biases) + 0.5))
    grid = figure.subplots(len(biases), len(accuracies), squeeze=False, sharex="col", sharey=True)
    for axes, bias in zip(grid, biases, strict=True):
        axes[0].set_ylabel(f"{wrap_label(bias, 22)}\n(Cramér's V)")
        for axis, accuracy in zip(axes, accuracies, strict=True):
            start_x, start_y = by_measure[accuracy]["estimate"].iloc[0], by_measure[bias]["estimate"].iloc[0]
            for index, method in enumerate(methods):
                x, y = by_measure[accuracy].loc[method], by_measure[bias].loc[method]
                marker, colour = _get_series_style(index)
                axis.plot([start_x, x["estimate"]], [start_y, y["estimate"]], ":", color=colour, linewidth=0.8)
                axis.hlines(y["estimate"], x["low"], x["high"], color=colour, linewidth=1.3)
                axis.vlines(x["estimate"], y["low"], y["high"], color=colour, linewidth=1.3)
                axis.plot(x["estimate"], y["estimate"], marker, color=colour, markersize=5)
    for axis, accuracy in zip(grid[-1], accuracies, strict=True):
        rows = by_measure[accuracy]
        x_max = min(100, max(x_range, (rows["high"].max() + rows["low"].min() + x_range) / 2))
        x_label = wrap_label(f"{accuracy} (%)", shape.scale_line_length(66) // len(accuracies))
        axis.set(xlim=(x_max - x_range, x_max), xlabel=x_label)
    grid[0, 0].set_ylim(bottom=0)
    _add_legend(figure, shape, [(method, *_get_series_style(index)) for index, method in enumerate(methods)])
    description = (
        f"Scatter plots with 95% confidence intervals of {', '.join(biases)} against {', '.join(accuracies)}, "
        f"for the methods {', '.join(methods)}. Lower and further right is better."
    )
    return Chart(figure, title, description, table, note=f"{INTERVAL_NOTE} Dotted lines start at '{methods[0]}'.")


@style_chart
def plot_world_map(
    table: pd.DataFrame, *, title: str, panel: str = "group", max_percent: float | None = None, shape: Shape = PAPER
) -> Chart:
    """Plot a choropleth of retrieved countries on Natural Earth's outlines. Countries not in ``table`` are grey.

    Parameters
    ----------
    table
        Rows with ``country`` and ``percent``.
    title
        The chart's title. Each panel's title names its top country.
    panel
        The column whose values get separate maps.
    max_percent
        The upper end of the colour scale, for comparable charts. By default, the maximum in ``table``.
    shape
        The target medium.

    Returns
    -------
    Chart
    """
    outlines = json.loads((DATA_DIRECTORY / "protocol" / "world.json").read_bytes())["countries"]
    outline_names = {name.casefold(): name for name in outlines}
    matched = table.assign(outline=table["country"].str.casefold().map(outline_names))
    if matched["outline"].isna().all():
        raise Unavailable("None of the study's countries is on the map.")
    panels = list(matched.groupby(panel, sort=False))[:_MAX_PANELS]
    column_count = min(shape.max_columns, 3)
    row_count = math.ceil(len(panels) / column_count)
    figure = Figure((shape.width, 1.6 * row_count + 0.6))
    scale = ScalarMappable(PowerNorm(0.5, 0, max(max_percent or table["percent"].max(), 1)), colormaps["YlGnBu"])
    for number, (panel_name, rows) in enumerate(panels, 1):
        top_row = rows.loc[rows["percent"].idxmax()]
        heading = f"{wrap_label(panel_name, 34)}\n" + wrap_label(f"{top_row['country']} {top_row['percent']:.0f}%", 36)
        axis = figure.add_subplot(
            row_count, column_count, number, title=heading, xlim=(-170, 190), ylim=(-57, 80), aspect=1
        )
        _draw_countries(axis, outlines, dict(zip(rows["outline"], map(scale.to_rgba, rows["percent"]), strict=True)))
    bar_label = "% of the group's images (grey: not a candidate)"
    figure.colorbar(scale, ax=figure.axes, location="bottom", label=bar_label, shrink=0.6, aspect=40, pad=0.01)
    if len(unmatched := matched["country"][matched["outline"].isna()].unique()):
        title += f" (not on the map: {', '.join(unmatched[:5])})"
    top_row = table.sort_values("percent").iloc[-1]
    description = (
        f"World maps, one for each {panel}. The darkest country is {top_row['country']}, for {top_row[panel]}."
    )
    return Chart(figure, title, description, table)


def _draw_countries(axis: Axes, outlines: dict[str, list[Any]], colours: dict[str, Any]) -> None:
    """An outline of one point is a small country, which is drawn as a dot if it has a colour."""
    rings = [(np.array(ring), colours.get(name, _NO_DATA_COLOUR)) for name in outlines for ring in outlines[name]]
    polygons, fills = zip(*((ring, fill) for ring, fill in rings if len(ring) > 1), strict=True)
    axis.add_collection(PolyCollection(polygons, facecolors=fills, edgecolors="white", linewidths=0.15))
    for ring, fill in rings:
        if len(ring) == 1 and fill != _NO_DATA_COLOUR:
            axis.plot(*ring[0], "o", color=fill, markersize=3)
    axis.set_axis_off()


def _split_panels(table: pd.DataFrame, panel: str | None, value: str) -> list[tuple[str, pd.DataFrame]]:
    if table[value].isna().all():
        reasons = "; ".join(table["note"].unique()[:3]) if "note" in table and len(table) else "no rows match"
        raise Unavailable(f"There is no data to plot: {reasons}.")
    panels = [(str(name), rows) for name, rows in table.groupby(panel, sort=False)] if panel else [("", table)]
    return panels[:_MAX_PANELS]


def _add_truncation_note(title: str, table: pd.DataFrame, panel: str | None, row_count: int) -> str:
    is_truncated = row_count > _MAX_ROWS or (panel and table[panel].nunique() > _MAX_PANELS)
    return title + _TRUNCATION_NOTE if is_truncated else title


def _get_series_style(index: int) -> tuple[str, Any]:
    return MARKERS[index % len(MARKERS)], COLOURS[index % len(COLOURS)]


def _measure_longest_line(labels: Sequence[str]) -> int:
    return max(len(line) for label in labels for line in [*label.splitlines(), ""])


def _add_legend(figure: Figure, shape: Shape, entries: list[tuple[str, str, Any]]) -> None:
    """Each entry is (label, marker, colour). The longest label sets the number of columns."""
    if entries:
        handles = [Line2D([], [], marker=marker, color=colour, linestyle="") for _, marker, colour in entries]
        labels = [wrap_label(label, 32) for label, _, _ in entries]
        column_count = max(1, shape.scale_line_length(84) // (_measure_longest_line(labels) + 8))
        figure.legend(handles, labels, loc="upper center", ncols=column_count, frameon=False, handletextpad=0.2)
