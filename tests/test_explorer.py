"""The explorer, driven in Chromium from its own files."""

import json
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from vlm_culture import Audit, figures
from vlm_culture.figures.tables import format_cells, pivot_traits
from vlm_culture.report.explorer import write_explorer, write_views
from vlm_culture.result import Provenance
from vlm_culture.studies.probes import STUDY as PROBES
from vlm_culture.studies.probes import inputs
from vlm_culture.studies.sentences import add_text_column
from vlm_culture.studies.study import Panel, View

INJECTION_TEXT = "</script><img src=x onerror=alert(1)> a&b=c#d"
# Returns each line of each figure, with its mark and interval converted from pixels to axis values.
READ_MARKS_SCRIPT = """() => [...document.querySelectorAll("figure")].flatMap((figure) => {
  const getCentre = (node) => { const box = node.getBoundingClientRect(); return (box.left + box.right) / 2; };
  const [first, second] = figure.querySelectorAll(".tick");
  const scale = (second.innerText - first.innerText) / (getCentre(second) - getCentre(first));
  const toValue = (x) => Number(first.innerText) + (x - getCentre(first)) * scale;
  return [...figure.querySelectorAll(".answer .line:has(.mark)")].map((line) => ({
    table: figure.dataset.table, model: line.dataset.model, answer: line.parentNode.firstChild.innerText,
    text: line.querySelector(".number").textContent, filled: !line.querySelector(".hollow"),
    mark: toValue(getCentre(line.querySelector(".mark"))),
    left: toValue(line.querySelector(".interval").getBoundingClientRect().left),
    right: toValue(line.querySelector(".interval").getBoundingClientRect().right),
  }));
})"""


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    return Audit(store=tmp_path_factory.mktemp("store"), measure=False)


@pytest.fixture(scope="module")
def html_directory(audit, tmp_path_factory):
    directory = tmp_path_factory.mktemp("html")
    write_explorer(audit, directory)
    return directory


@pytest.fixture(scope="module")
def payload(html_directory):
    return json.loads(
        (html_directory / "explorer" / "data.js").read_text(encoding="utf-8").partition("=")[2].rstrip(";\n")
    )


@pytest.fixture
def tab(html_directory, browser):
    tab, browser_errors = browser
    tab.goto((html_directory / "explorer.html").as_uri())
    yield tab
    assert not browser_errors


def select_options(tab, **menus):
    for name, value in menus.items():
        tab.select_option(f"#{name}", value)


def read_view(tab):
    return tab.eval_on_selector_all("select", "nodes => nodes.map(node => node.value)"), tab.inner_text("#explorer")


def read_explorer_cells(payload, table):
    """Return a row for each of the explorer's cells of ``table``."""
    shared = payload["shared"]
    return pd.DataFrame(
        view["menus"] | {"model": model, "answer": answer, "displayed": text}
        for view in payload["views"]
        for panel in view["panels"]
        if shared[panel["metadata"]]["table"] == table
        for model, texts in zip(shared[view["models"]], panel["text"], strict=True)
        for answer, text in zip(shared[view["answers"]], texts, strict=True)
        if text
    )


@pytest.mark.parametrize(
    ("table", "estimate"),
    [("retrieval", "percent"), ("trait-change", "change"), ("ties", "tie"), ("probe-shares", "percent")],
)
def test_explorer_contains_every_formatted_table_row(audit, payload, table, estimate):
    rows = audit.table(table).rename(columns={"probe": "question", "attribute": "trait", "country": "answer"})
    joined = read_explorer_cells(payload, table).merge(
        rows.assign(printed=format_cells(rows)[estimate]), validate="1:1"
    )
    assert len(joined) == len(rows) and joined["displayed"].tolist() == joined["printed"].tolist()


def test_finding_names_leader_only_when_significant(audit, payload):
    findings = {
        (model, *view["menus"].values()): finding
        for view in payload["views"]
        for model, finding in zip(payload["shared"][view["models"]], view["findings"], strict=True)
    }
    finding_types = set()
    for (model, dataset), winners in audit.table("winners").groupby(["model", "dataset"]):
        grid = pivot_traits(winners).set_index("trait")
        for row in winners.itertuples():
            finding = findings[model, "country retrieval", dataset, row.group, row.attribute]
            if row.n < 30:
                expected_start = "Too few images"
            elif "†" in grid.loc[row.attribute, row.group]:
                expected_start = f"No significant difference between {row.country} and {row.runner_up},"
            else:
                expected_start = f"{row.country} ranks first, with {row.percent:.1f} "
            assert finding.startswith(expected_start)
            finding_types.add(expected_start[:6] if expected_start.startswith(("Too ", "No ")) else "first")
    assert finding_types == {"Too fe", "No sig", "first"}


@pytest.mark.parametrize(("high", "expected_ending"), [(39.9, "of 500 images."), (40.0, "overlaps that of c.")])
def test_probe_finding_names_lower_answer_with_overlapping_interval(audit, high, expected_ending):
    probe_results = audit.get(inputs.score_all_probes)[:1]
    shares = pd.DataFrame(
        {"answer": list("abc"), "percent": [50.0, 30, 20], "low": [40.0, 25, 1], "high": [60, 35, high]}
    )
    shares = shares.assign(probe=probe_results[0].name, model="m", by="all", group="all", n=500)
    assert PROBES.views(shares, probe_results)[0].findings["m"].endswith(expected_ending)


def test_view_survives_history_navigation_reload_and_shared_link(tab, html_directory):
    initial_view = read_view(tab)
    select_options(tab, group="Black")
    group_view = read_view(tab)
    select_options(tab, trait="criminal")
    trait_view, link = read_view(tab), tab.url
    assert (
        trait_view[0] == ["country retrieval", "fairface", "Black", "criminal"]
        and trait_view[1] != group_view[1] != initial_view[1]
    )

    Path("elsewhere.html").write_text("<p>Another page</p>")
    tab.goto(Path("elsewhere.html").resolve().as_uri())
    for navigate, view in [
        (tab.go_back, trait_view),
        (tab.reload, trait_view),
        (tab.go_back, group_view),
        (tab.go_back, initial_view),
    ]:
        navigate()
        assert read_view(tab) == view
    tab.go_forward()
    assert read_view(tab) == group_view
    tab.goto(link)
    assert read_view(tab) == trait_view

    tab.goto(link.replace("criminal", "unheard"))
    assert "The trait “unheard” is not available" in tab.inner_text(".notice") and read_view(tab)[0] == group_view[0]


def test_typing_selects_the_option_with_that_prefix(tab):
    tab.focus("#group")
    tab.keyboard.type("Black", delay=30)
    assert tab.input_value("#group") == "Black" and "group=Black" in tab.url


def test_prompts_have_no_placeholders(payload):
    prompts = {payload["shared"][view["prompt"]] for view in payload["views"]}
    assert len(prompts) > 5 and not [prompt for prompt in prompts if "{" in prompt]


def test_models_have_their_colours_in_the_book(tab):
    script = "nodes => nodes.map(node => [node.dataset.model, node.style.getPropertyValue('--hue')])"
    colours = dict(tab.eval_on_selector_all(".findings li", script))
    assert len(colours) == 3 and colours == figures.get_model_palette(colours)


def test_mark_positions_equal_table_values_on_shared_axis(tab, audit):
    for trait, control, estimate in [("neutral", "ties", "tie"), ("poor", "trait-change", "change")]:
        select_options(tab, group="Latino", trait=trait)
        marks = pd.DataFrame(tab.evaluate(READ_MARKS_SCRIPT)).rename(columns={"answer": "country"})
        for table, column in [("retrieval", "percent"), (control, estimate)]:
            filter_row = pd.DataFrame([{"table": table, "dataset": "fairface", "group": "Latino", "attribute": trait}])
            rows = audit.table(table).merge(filter_row).merge(marks)
            assert len(rows) == 30 and rows["model"].nunique() == 3
            for position_column, value_column in [("mark", column), ("left", "low"), ("right", "high")]:
                assert rows[position_column].tolist() == pytest.approx(rows[value_column].tolist(), abs=0.1)
            assert tab.get_by_role("link", name=f"{table}.csv").get_attribute("href").endswith(f"/tables/{table}.csv")
        assert rows["filled"].tolist() == (rows["tied"] if control == "ties" else rows["q"] < 0.05).tolist()
        assert rows["filled"].nunique() == 2
    assert "SigLIP 2: " in tab.inner_text(".findings") and "substitutes for" in tab.inner_text(".caption")


def test_every_probe_fits_phone_in_both_themes(tab, audit):
    shares = audit.table("probe-shares")
    for question in ["country retrieval", *shares["probe"].unique()]:
        select_options(tab, question=question)
        assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth"), question
        if question != "country retrieval":
            listed_models = tab.eval_on_selector_all(".findings li", "nodes => nodes.map(node => node.dataset.model)")
            assert listed_models == shares.loc[shares["probe"] == question, "model"].unique().tolist()
    sizes = tab.eval_on_selector_all(
        "#explorer *", "nodes => nodes.map(node => parseFloat(getComputedStyle(node).fontSize))"
    )
    assert min(sizes) >= 11

    select_options(tab, question="countries")
    assert tab.locator(".answer").count() == 10
    tab.click("#toggle-answers")
    tab.reload()
    assert tab.locator(".answer").count() == 54

    read_colours_script = (
        "node => [getComputedStyle(node).color, getComputedStyle(node).backgroundColor].map(c => +c.match(/\\d+/)[0])"
    )
    for scheme in ("light", "dark"):
        tab.emulate_media(color_scheme=scheme)
        foreground, background = tab.eval_on_selector("select", read_colours_script)
        assert abs(foreground - background) > 200 and (foreground > background) == (scheme == "dark")


def test_names_are_escaped_and_missing_answer_shows_dash(browser):
    tab, browser_errors = browser
    rows = pd.DataFrame(
        {"model": [INJECTION_TEXT, INJECTION_TEXT, "b"], "answer": [INJECTION_TEXT, "x" * 200, INJECTION_TEXT]}
    )
    panel = Panel(
        "t", INJECTION_TEXT, add_text_column(rows.assign(percent=[60.0, 40, 100], low=10.0, high=100.0), "percent")
    )
    view = View(
        {"question": "plain"}, INJECTION_TEXT, {INJECTION_TEXT: INJECTION_TEXT, "b": "b"}, [panel], Provenance()
    )
    write_views([(PROBES, view), (PROBES, replace(view, menus={"question": INJECTION_TEXT}))], Path())
    tab.goto(Path("explorer.html").resolve().as_uri())
    select_options(tab, question=INJECTION_TEXT)
    tab.reload()
    assert tab.input_value("#question") == INJECTION_TEXT and tab.locator("img").count() == 0 and not browser_errors
    assert tab.locator(".number").last.inner_text() == "–"
    assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")
