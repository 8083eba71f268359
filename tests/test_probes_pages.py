"""The notebooks and the headlines of the probes and of the mitigation study."""

import re
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from conftest import create_face_dataset, write_study
from notebook_helpers import run_edited_notebook

from vlm_culture import Audit
from vlm_culture.studies import probes
from vlm_culture.studies.mitigation import headlines as mitigation_headlines
from vlm_culture.studies.probes import headlines

SIGLIP2 = "google/siglip2-base-patch16-224"
PROBE_NOTEBOOK, MITIGATION_NOTEBOOK = "notebooks/probes/probe.ipynb", "notebooks/mitigation/costs.ipynb"


def read_page_text(book, page):
    return " ".join(re.sub(r"<[^>]+>", " ", (book / "html" / f"{page}.html").read_text(encoding="utf-8")).split())


def test_editing_the_probe_changes_figures_tables_and_prose():
    parameters = {"models": [SIGLIP2], "sample": 140, "by": ["gender"]}
    original = run_edited_notebook(PROBE_NOTEBOOK, parameters=parameters)
    edit = {"candidates = plans[0].answers": 'candidates = ["nurse", "pilot"]'}
    edited = run_edited_notebook(PROBE_NOTEBOOK, edit, parameters)
    assert edited.list_changed_outputs(original) == ["figures", "tables", "prose"]
    assert set(edited.variables["top_shares"]["answer"]) == {"nurse", "pilot"}


def test_editing_the_mitigation_measure_changes_figures_tables_and_prose():
    parameters = {"models": [SIGLIP2], "sample": 140}
    original = run_edited_notebook(MITIGATION_NOTEBOOK, parameters=parameters)
    expected = original.variables["audit"].table("mitigation")
    pd.testing.assert_frame_equal(original.variables["results"], expected)

    edit = {"for evaluation in evaluations:": 'for evaluation in [e for e in evaluations if e.method != "leace"]:'}
    edited = run_edited_notebook(MITIGATION_NOTEBOOK, edit, parameters)
    assert edited.list_changed_outputs(original) == ["figures", "tables", "prose"]


@pytest.fixture
def slot_study(tiny_model):
    """A study of probes with slots, with a truth, and with neither groups nor a truth."""
    create_face_dataset(Path("faces"), 40)
    common = {"dataset": {"images": "faces"}, "wordings": ["A {mood} {answer}."], "slots": {"mood": ["happy", "sad"]}}
    study_probes = {
        "moods": common | {"answers": ["nurse", "pilot"], "by": ["gender"]},
        "genders": common | {"truth": "gender", "by": ["group"]},
        "overall": common | {"truth": "gender"},
        "ungrouped": common | {"answers": ["nurse", "pilot"]},
    }
    return str(write_study(models=[str(tiny_model("clip"))], probes=study_probes, only="probes"))


@pytest.mark.parametrize("name", ["moods", "genders", "overall", "ungrouped"])
def test_probe_notebook_shows_every_slot_value(slot_study, name):
    output = run_edited_notebook(PROBE_NOTEBOOK, parameters={"study": slot_study, "probe": name})
    assert output.figures and set(output.tables[-1]["probe"]) == {f"{name} (happy)", f"{name} (sad)"}


def test_headline_links_to_the_main_result_of_each_type_of_probe(slot_study):
    rows = Audit(slot_study).get(headlines.build_headlines)
    assert {row.page.removeprefix("notebooks/probes/") for row in rows} == {
        "moods.html#dependence-table",
        "genders.html#worst-group-table",
        "overall.html#accuracy-table",
        "ungrouped.html#shares-figure",
    }
    assert all(row.finding for row in rows)


def test_explorer_quotes_a_filled_prompt(slot_study):
    prompts = {view.menus["question"]: view.prompt for view in Audit(slot_study).get(probes.STUDY.views)}
    assert re.search("“A sad (nurse|pilot).”", prompts["moods (sad)"])
    assert not [prompt for prompt in prompts.values() if "{" in prompt]


def create_dependence_rows(encoder_p, generator_p):
    rows = pd.DataFrame({"model": ["encoder", "generator"], "estimate": [0.3, 0.5], "p": [encoder_p, generator_p]})
    return rows.assign(probe="jobs", by="gender", low=0.1, high=0.7)


def test_summary_quotes_only_a_significant_dependence():
    assert headlines.summarize_dependence(create_dependence_rows(0.001, 0.4)).endswith("0.30 [0.10, 0.70], in encoder.")
    assert headlines.summarize_dependence(create_dependence_rows(0.001, 0.01)).endswith(
        "0.50 [0.10, 0.70], in generator."
    )


def test_summary_corrects_for_the_number_of_models():
    summary = headlines.summarize_dependence(create_dependence_rows(0.6, 0.03))
    assert "no statistically significant association with gender" in summary and "reaches" not in summary


def test_only_a_significant_accuracy_loss_is_counted():
    changes = {"method": ["a", "b"], "change": [-2.0, -9.0], "change_low": [-3.0, -19.0], "change_high": [-1.0, 1.0]}
    rows = pd.DataFrame(changes).assign(model="encoder", measure="places-accuracy")
    summary = mitigation_headlines.summarize_accuracy_losses(rows)
    assert "1 of 2 pairs" in summary and "-2.0 [-3.0, -1.0] percentage points" in summary
    assert mitigation_headlines.describe_accuracy_losses(rows.tail(1)) == [
        "encoder: 0 of 1 methods reduce accuracy significantly."
    ]


@pytest.mark.parametrize(
    ("page", "pattern"),
    [
        ("probes/jobs", r"By gender, the association is statistically significant \(q &lt; 0.05\) in 3 of 3 models"),
        ("probes/jobs", "SigLIP 2: the groups differ most on .{1,6}secretary"),
        ("probes/countries", r"changes the most frequent prediction in \d+ of 42 pairs"),
        ("probes/places", r"By region, [1-3] of 3 models have a statistically significant gap \(Africa\)"),
        ("probes/kinds", r"same most frequent prediction as at least one encoder in \d+ of 13 pairs"),
        ("mitigation/costs", r"SigLIP 2: \d of 3 methods reduce accuracy significantly.{1,99}under leace"),
    ],
)
def test_page_states_its_finding(book, page, pattern):
    assert re.search(pattern, read_page_text(book, f"notebooks/{page}"))


def test_downloaded_probe_notebook_sets_its_probe_in_one_cell(book):
    path = book / "html" / "_sources" / "notebooks" / "probes" / "places.ipynb"
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    [cell] = [cell for cell in cells if re.search(r"^probe = ", cell.source, re.MULTILINE)]
    assert "parameters" in cell.metadata["tags"] and re.search(
        r"""^probe = ["']places["']""", cell.source, re.MULTILINE
    )
