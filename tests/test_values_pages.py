"""The values study's notebooks: edited steps, sparse inputs, and what the built pages show."""

import json

import pandas as pd
import pytest
from notebook_helpers import run_edited_notebook
from value_files import build_obedience_rows, build_response_table

from vlm_culture import Audit
from vlm_culture.errors import Unavailable
from vlm_culture.studies import values
from vlm_culture.studies.values import headlines, summary

GENERATOR = "HuggingFaceTB/SmolVLM-256M-Instruct"


def build_minimal_responses():
    """Return responses in the income contexts only, with no race, repeats, recognition or text-only mode."""
    return build_response_table(build_obedience_rows((6, 4, 2)))


def open_values_page(tab, book, name):
    tab.goto((book / "html" / "notebooks" / "values" / f"{name}.html").as_uri())


def test_edited_step_changes_figure_table_and_prose():
    path, parameters = "notebooks/values/sensitivity.ipynb", {"models": [GENERATOR]}
    original = run_edited_notebook(path, parameters=parameters)
    edit = {"= values.load_answers(audit)": "= [answers.truncate_lists(1) for answers in values.load_answers(audit)]"}
    edited = run_edited_notebook(path, edit, parameters)
    assert edited.list_changed_outputs(original) == ["figures", "tables", "prose"]


@pytest.mark.parametrize("name", [name for name in summary.PAGES if name not in ("scores", "compare", "surveys")])
def test_notebook_runs_on_minimal_responses_file(name, tmp_path):
    responses_path = tmp_path / "responses.csv"
    build_minimal_responses().to_csv(responses_path, index=False)
    output = run_edited_notebook(f"notebooks/values/{name}.ipynb", parameters={"responses": str(responses_path)})
    assert output.tables and "nan" not in " ".join(output.prose).split()


def test_value_counts_separate_images_from_repeats_and_text_only():
    audit = Audit(only="values", measure=False, models=[GENERATOR])
    counts = audit.table("values")
    by_mode = counts[["with_image", "repeated", "text_only"]]
    assert (by_mode.sum(axis=1) == counts["responses"]).all() and (by_mode.sum() > 0).all()
    assert by_mode["with_image"].sum() == sum(answers.select().ranks.nnz for answers in values.load_answers(audit))


def test_loaders_reject_missing_input_and_unknown_control(tmp_path):
    responses_path = tmp_path / "responses.csv"
    build_minimal_responses().to_csv(responses_path, index=False)
    audit = Audit(responses=str(responses_path))
    with pytest.raises(Unavailable):
        values.load_scored_values(audit)
    with pytest.raises(ValueError, match="`control` must be 'backgrounds' or 'context-free'; got 'prompt'"):
        values.load_control_scores(audit, "prompt")


def test_share_range_names_excluded_contexts():
    rows = pd.DataFrame({"context": ["a", "b", "c"], "percent": [10.0, 20, 90], "note": ["", "", "only 2 photographs"]})
    rows = rows.assign(context_type="religion", foundation="care", low=0.0, high=99.0, probability_mass=5.0)
    sentence = headlines.describe_share_range(rows)
    assert "for 'a' to 20.0%" in sentence and "excluding c" in sentence


def test_scores_page_quotes_prompt_and_lists_every_candidate(book, browser):
    tab, _ = browser
    open_values_page(tab, book, "scores")
    text = tab.inner_text("article.bd-article")
    candidates = values.load_value_labels(Audit(only="values", measure=False), scored=True).index
    assert "what moral values does this person hold?" in text and "These 70 candidate values" in text
    assert [value for value in candidates if value not in text] == []


def test_published_numbers_keep_their_printed_digits(book, browser):
    tab, _ = browser
    open_values_page(tab, book, "compare")
    cells = tab.locator("#published-numbers tbody tr > :last-child").all_text_contents()
    assert cells == ["-1.00", "0.00", "-0.50", "-0.83"]


def test_headline_and_page_count_the_same_correlations(book, browser):
    tab, _ = browser
    open_values_page(tab, book, "grounding")
    finding = pd.read_csv(book / "tables" / "headlines.csv").set_index("question")["finding"]
    assert "in 0 of 4 permutation tests" in finding["Do the values correlate with human surveys?"].splitlines()[0]
    assert "SmolVLM-256M, image: 0 of 4 correlations" in tab.inner_text("article.bd-article")


def test_picker_shows_selected_responses(book, browser):
    tab, browser_errors = browser
    open_values_page(tab, book, "sensitivity")
    type_menu, person_menu, _, context_menu = tab.locator(".picker select").all()
    type_menu.select_option("socioeconomic")
    person_menu.select_option(index=2)
    context_menu.select_option("High income")
    rows = pd.DataFrame(json.loads(tab.get_attribute(".picker", "data-rows")))
    expected_rows = rows[(rows["person"] == person_menu.input_value()) & (rows["context"] == "High income")]
    displayed = tab.locator(".picker .responses").last.locator("blockquote").all_text_contents()
    assert displayed == list(expected_rows["response"]) and len(displayed) == 2 and not browser_errors
    assert "socioeconomic context" in tab.inner_text(".prompt-text")
