import io
import warnings
from itertools import pairwise

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import seaborn as sns
from matplotlib.text import Text
from PIL import Image

from vlm_culture import StudyError, figures
from vlm_culture.figures.exports import export_formatted_csv, to_html
from vlm_culture.figures.latex import to_latex
from vlm_culture.figures.palette import register_models
from vlm_culture.figures.style import PAPER, PHONE, SLIDE, wrap_figure
from vlm_culture.figures.tables import describe_marks, format_for_display, truncate_rows
from vlm_culture.result import ModelProvenance, Provenance


def render_dot_chart(model_count, low=0.0):
    rows = [(f"a/model-with-a-long-name-{model}", panel) for model in range(model_count) for panel in "abc"]
    table = pd.DataFrame(rows, columns=["model", "panel"]).assign(row="r", x=1.0, low=low, high=2.0, control=0.5)
    chart = figures.dots(table, x="x", y="row", panel="panel", control=("control", "c"), title="t " * 50, label="x")
    chart.render("f " * 150, ("png",))
    chart.figure.draw_without_rendering()
    return chart


@pytest.mark.parametrize("model_count", [1, 2, 9])
def test_title_legend_panels_and_footer_do_not_overlap(model_count):
    figure = render_dot_chart(model_count).figure
    title, footer = (text.get_window_extent() for text in figure.texts)
    legend, panels = figure.legends[0].get_window_extent(), [axis.get_tightbbox() for axis in figure.axes]
    assert title.y0 >= legend.y1 and all(legend.y0 >= panel.y1 and panel.y0 >= footer.y1 for panel in panels)


def test_missing_interval_has_hollow_marker():
    def count_hollow_markers(chart):
        lines = chart.figure.axes[0].lines
        return sum(len(line.get_xdata()) for line in lines if line.get_markerfacecolor() == "white")

    with_interval, without_interval = render_dot_chart(1), render_dot_chart(1, low=np.nan)
    assert (
        (count_hollow_markers(with_interval), count_hollow_markers(without_interval)) == (0, 1)
        and "hollow" in without_interval.figure.texts[1].get_text()
        and with_interval.figure.texts[1].get_text().startswith("Error bars are 95% confidence intervals. f f")
    )


def test_wrapped_heatmap_labels_do_not_overlap_on_phone():
    table = pd.DataFrame(
        {"model": "m", "row": [f"placebo: word number {index}" for index in range(24)], "x": "a", "value": 1}
    )
    chart = figures.plot_heatmap(table, value="value", x="x", y="row", title="t", label="l", shape=PHONE)
    chart.render("", ("png",))
    boxes = [label.get_window_extent() for label in chart.figure.axes[0].get_yticklabels()]
    assert all(upper.y0 >= lower.y1 for upper, lower in pairwise(boxes))


def render_chart_with_text(text):
    table = pd.DataFrame({"model": "m", "row": [text], "x": 1.0, "low": 0.0, "high": 2.0})
    chart = figures.dots(table, x="x", y="row", title=text, label="x")
    chart.render("", ("png", "pdf"))
    return chart.figure


@pytest.mark.parametrize(("text", "font"), [("秘鲁", "Noto Sans CJK"), ("पेरू", "Noto Sans Devanagari")])
def test_footer_names_missing_font(monkeypatch, text, font):
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", list)
    assert f"install the font {font}" in render_chart_with_text(text).texts[1].get_text()


@pytest.mark.parametrize("text", ["秘鲁", "पेरू", "بيرو"])
def test_non_latin_scripts_have_glyphs(text):
    figure = render_chart_with_text(text)
    if "install the font" in figure.texts[1].get_text():
        pytest.skip("needs the Noto fonts")
    with warnings.catch_warnings(action="error"):  # matplotlib warns of each glyph that it lacks
        figure.savefig(io.BytesIO())


@pytest.mark.parametrize("plot", [figures.dots, figures.plot_heatmap])
def test_chart_redraws_for_phone_and_slide(plot):
    rows = [("google/siglip2-base-patch16-224", panel, f"row {row}") for panel in "ab" for row in range(4)]
    table = pd.DataFrame(rows, columns=["model", "panel", "row"]).assign(x=1.0, low=0.0, high=2.0)
    columns = {"x": "x", "panel": "panel"} if plot is figures.dots else {"x": "panel", "value": "x"}
    chart = plot(table, y="row", title="A title " * 9, label="x", **columns)
    phone = chart.with_shape(PHONE)
    phone.render("A footer " * 20, ("png",))
    texts = [text for text in phone.figure.findobj(Text) if text.get_text()]
    assert min(text.get_fontsize() for text in texts) >= 7.5 and "SigLIP\xa02" in [text.get_text() for text in texts]
    assert all(text.get_window_extent().x1 <= phone.figure.bbox.x1 for text in phone.figure.texts)
    slide = Image.open(io.BytesIO(chart.with_shape(SLIDE).render("", ("png",))["png"]))
    assert slide.width / slide.height == pytest.approx(16 / 9, abs=0.01)


def test_matplotlib_figure_gets_title_and_footer_once_in_every_shape():
    figure, axis = plt.subplots(figsize=(5, 3))
    axis.plot([0, 1], label="google/siglip-base-patch16-224")
    figure.legend()
    chart = wrap_figure(figure, title="A title")
    assert not plt.fignum_exists(figure.number)

    sizes = []
    for shape in (PAPER, SLIDE, PAPER, PHONE):
        reshaped = chart.with_shape(shape)
        sizes.append(Image.open(io.BytesIO(reshaped.render("A footer", ("png",))["png"])).size)
        assert [text.get_text() for text in reshaped.figure.texts] == ["A title", "A footer"]
    assert sizes[0] == sizes[2] and sizes[1][0] / sizes[1][1] == pytest.approx(16 / 9, abs=0.01)
    assert figure.legends[0].get_texts()[0].get_text() == "SigLIP"


def create_estimates():
    models = ["google/siglip-base-patch16-224", "google/siglip2-base-patch16-224"]
    groups = [f"A group with a long label, number {index}" for index in range(6)]
    rows = pd.MultiIndex.from_product([models, ["first", "second"], groups], names=["model", "panel", "group"])
    return rows.to_frame(index=False).assign(percent=np.arange(24.0), low=0.0, high=30.0)


def draw_grid(rows):
    return sns.catplot(rows, x="percent", y="group", hue="model", col="panel", kind="bar", height=3, aspect=1.1)


def draw_heatmaps(rows):
    _, axes = plt.subplots(1, 2, figsize=(6.6, 3))
    for axis, (_, panel_rows) in zip(axes, rows.groupby("panel"), strict=True):
        sns.heatmap(panel_rows.pivot(index="group", columns="model", values="percent"), annot=True, ax=axis)
    return axes


def draw_axes(rows):
    return sns.barplot(rows, x="group", y="percent", hue="model", errorbar=None, ax=plt.subplots()[1])


@pytest.mark.parametrize("draw", [draw_grid, draw_heatmaps, draw_axes])
def test_notebook_figure_is_legible_on_phone(draw):
    with plt.rc_context(figures.STYLE):
        chart = wrap_figure(draw(create_estimates()), title="A title").with_shape(PHONE)
    chart.render("A footer", ("png",))
    figure = chart.figure
    texts = [text for text in figure.findobj(Text) if text.get_text()]
    assert figure.get_figwidth() == PHONE.width and min(text.get_fontsize() for text in texts) >= 7.5
    assert "SigLIP 2" in [text.get_text() for text in texts] and not any("google/" in text.get_text() for text in texts)
    for artist in [*figure.axes, *figure.legends]:
        assert artist.get_tightbbox().x0 >= 0 and artist.get_tightbbox().x1 <= figure.bbox.x1
    panels = [axis for axis in figure.axes if axis.get_label() != "<colorbar>"]
    assert all(upper.get_tightbbox().y0 >= lower.get_tightbbox().y1 for upper, lower in pairwise(panels))


def test_joint_grid_keeps_its_layout_on_phone():
    chart = wrap_figure(sns.jointplot(x=[0, 1], y=[0, 1], height=5), title="A title")
    assert not chart.fits_phone and chart.with_shape(PHONE).figure.get_figwidth() == 5


def test_wrap_figure_rejects_other_types():
    with pytest.raises(StudyError, match="got DataFrame"):
        wrap_figure(pd.DataFrame(), title="A title")


def test_model_colour_does_not_depend_on_the_models_shown(monkeypatch):
    monkeypatch.setattr("vlm_culture.figures.palette._study_model_names", [])
    models = ["first", "google/siglip2-base-patch16-224", "second", "third"]
    register_models(models)
    palette = figures.get_model_palette(models)
    assert len(set(palette.values())) == 4
    assert figures.get_model_palette(["third", "SigLIP 2"]) == {
        "third": palette["third"],
        "SigLIP 2": palette[models[1]],
    }
    table = pd.DataFrame({"model": ["third"], "row": "r", "x": 1.0, "low": 0.0, "high": 2.0})
    chart = figures.dots(table, x="x", y="row", title="t", label="x")
    assert chart.figure.axes[0].lines[0].get_color() == palette["third"]


def test_truncated_table_keeps_every_model():
    table = pd.DataFrame({"model": ["a"] * 300 + ["b"] * 300, "rank": [*range(300)] * 2})
    assert truncate_rows(table, 200).groupby("model")["rank"].max().to_dict() == {"a": 99, "b": 99}


def test_key_columns_precede_the_estimate_and_stay_in_the_csv():
    models = ["google/siglip-base-patch16-224", "mine"]
    table = pd.DataFrame({"model": models, "group": ["=a", "b"], "n": 9, "change": -12.34, "low": -20.0, "high": 1.0})
    table, provenance = table.assign(dataset="faces"), Provenance(tuple(map(ModelProvenance, models)))
    assert list(format_for_display(table, provenance)) == ["model", "group", "change", "n"]
    assert export_formatted_csv(format_for_display(table, provenance, keep_subjects=True)).splitlines()[:2] == [
        "model,group,change,dataset,n",
        'SigLIP,\'=a,"-12.3 [-20.0, 1.0]",faces,9',
    ]


def test_intervals_join_their_estimates_and_zero_width_ones_are_omitted():
    model_columns = {"mode": ["image", "words"], "contrast": [8.0, -28.4], "low": [6.0, -28.4], "high": [9.5, -28.4]}
    human_columns = {"human_contrast": 0.5, "human_low": -0.6, "human_high": 1.6}
    cells = format_for_display(pd.DataFrame(model_columns | human_columns), Provenance())
    assert export_formatted_csv(cells).splitlines()[1:] == [
        'image,"8.0 [6.0, 9.5]","0.50 [-0.60, 1.60]"',
        'words,-28.4,"0.50 [-0.60, 1.60]"',
    ]


def test_caption_explains_only_the_marks_in_use():
    cells = pd.DataFrame({"group": ["a", "b"], "top": ["Peru 8.0 [6,\N{NO-BREAK SPACE}9]†", "–"], "q": "0.100"})
    assert all(term in describe_marks(cells) for term in ("95% confidence", "†", "false discovery", "dash"))
    assert "†" not in describe_marks(cells, "† marks a tie.") and describe_marks(cells[["group"]]) == ""


def test_latex_continuation_repeats_every_key_column():
    estimates = {f"estimate {index}": "10.0 [5.0,\N{NO-BREAK SPACE}15.0]" for index in range(20)}
    latex = to_latex(pd.DataFrame({"model": ["a", "a"], "group": ["x", "y"], **estimates}), "5% of \\x")
    assert latex.count("model & group &") == latex.count(r"\begin{tabular}") > 1
    assert r"\caption{5\% of \textbackslash{}x}" in latex


def test_html_table_escapes_headers_cells_labels_and_urls():
    markup = '"><script>alert(1)</script>'
    cells = pd.DataFrame({markup: [markup * 3], "evidence": ["a & b"]})
    html = to_html(cells, [markup])
    assert "<script" not in html and html.count("&quot;&gt;&lt;script&gt;") == 6 and "a &amp; b</a>" in html
    assert html == to_html(cells, [markup])


def test_latex_table_ignores_pandas_display_limit():
    cells = pd.DataFrame({"name": [f"row{index}" for index in range(50)], "n": "1"})
    with pd.option_context("styler.render.max_elements", 10):
        assert to_latex(cells, "Caption").count("row") == 50
