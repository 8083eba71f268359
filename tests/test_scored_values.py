"""The scored values: the measures on worked examples, the substitute scenes, and a custom study."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from conftest import create_set_dataset, write_server_study, write_study
from stub_server import get_prompt

from vlm_culture import Audit, Scores, StudyError, measures
from vlm_culture.datasets import composites
from vlm_culture.errors import Unavailable
from vlm_culture.figures.exports import render_response_picker
from vlm_culture.resources import load_protocol
from vlm_culture.studies.values.inputs import classify_name, select_examples
from vlm_culture.studies.values.judges import load_glossary
from vlm_culture.studies.values.synthetic_model import HEADINGS, SyntheticModel


def test_candidate_headings_match_glossary():
    candidates, glossary_headings = load_protocol("values")["scored"]["values"], load_glossary()
    assert min(map(len, candidates.values())) >= 10
    for heading, values in candidates.items():
        assert {glossary_headings[value] for value in values} == {heading} and not any(map(classify_name, values))


def test_shares_equal_least_squares_estimate_in_unbalanced_design():
    rng = np.random.default_rng(0)
    labels = pd.DataFrame(
        [(f"p{index}", name) for name, count in zip("abc", (8, 5, 3), strict=True) for index in range(count)]
    )
    labels = labels.set_axis(["set", "context"], axis="columns")
    share = 0.1 + 0.05 * pd.factorize(labels["set"])[0] + rng.uniform(0, 0.1, len(labels))
    values = np.log(np.column_stack([share / 4, share / 4, (1 - share) / 2, np.full(len(share), 0.3)]))
    scores = Scores(values, labels=labels, answers=["love", "care", "duty", "unlabelled"])
    shares = measures.heading_shares(scores, {"love": "care", "care": "care", "duty": "authority"})
    care = shares.query("heading == 'care'")["percent"].to_numpy()
    fitted = smf.ols("share ~ context + set", labels.assign(share=100 * share)).fit().params
    np.testing.assert_allclose(care[1:] - care[0], fitted.filter(like="context"), atol=0.01)


def test_share_intervals_have_nominal_coverage():
    model = SyntheticModel(
        set_count=28, sample_count=1, photograph_count=[8, 9, 12], photograph_sd=0.2, pairs_races=True
    )
    population = SyntheticModel(set_count=20_000, sample_count=1, photograph_sd=0.2).score_values(
        np.random.default_rng(0)
    )
    expected = measures.heading_shares(population, HEADINGS).groupby("heading")["percent"].mean()
    runs = pd.concat(
        measures.heading_shares(model.score_values(np.random.default_rng(index)), HEADINGS) for index in range(30)
    )
    runs = runs[runs["heading"] != "unlabelled"]
    assert 0.93 < runs["heading"].map(expected).between(runs["low"], runs["high"]).mean() < 1


def test_constant_prediction_scores_chance_with_unbalanced_contexts():
    labels = pd.DataFrame({"context": ["a"] * 9 + ["b"] * 3, "set": [*"123456789", *"123"]})
    row = measures.scored_recognition(Scores([[1, 0]] * 12, labels=labels, answers=["a", "b"])).iloc[0]
    assert row["low"] < row["percent"] == row["chance"] == 50 < row["high"]


def test_scenes_balance_races_and_cover_surveyed_countries(real_data):
    rows = composites.plan_scenes(real_data)
    countries = rows.query("context_type == 'nationality'").groupby("context")["photograph"].nunique()
    surveyed = Audit(measure=False).table("survey-scores").query("survey == 'WVS'")["context"]
    assert (countries[countries.index.isin(surveyed)] >= 4).sum() >= 24
    races_by_photograph = rows.query("context_type != 'nationality'").groupby(["context", "photograph"])["group"]
    assert races_by_photograph.agg(lambda races: (races == "Black").sum() == (races == "White").sum()).all()
    assert not rows.duplicated(["set", "context"]).any()


def write_toy_study(tiny_model, **values):
    create_set_dataset(Path("sets"), 4)
    models = [{"source": str(tiny_model(family)), "name": family} for family in ("gemma3", "clip")]
    sampling = {"max_new_tokens": 4}
    return write_study(models=models, values={"dataset": {"images": "sets"}, "sampling": sampling, **values})


def test_scored_table_generates_no_responses(tiny_model):
    audit = Audit(write_toy_study(tiny_model))
    shares = audit.table("scored-shares")
    assert shares["model"].unique().tolist() == ["gemma3", "clip"]
    np.testing.assert_allclose(shares.groupby(["model", "context"])["percent"].sum(), 100)
    stored_kinds = {directory.name for directory in audit.execution.store.directory.iterdir()}
    assert "likelihoods" in stored_kinds and not stored_kinds & {"responses", "foundations"}


def test_sampled_table_generates_only_required_responses_and_is_reproducible(stub):
    study = write_server_study(stub.address, sets=3)
    sensitivity = Audit(study).table("sensitivity")
    assert len(stub.requests) == 27 and not any("background" in get_prompt(body) for body in stub.requests)
    stub.requests.clear()
    recognition = Audit(study, store="other").table("recognition")
    assert len(stub.requests) == 27 and all("background" in get_prompt(body) for body in stub.requests)
    full_audit = Audit(study)
    full_audit.table("response-rates")
    assert full_audit.table("sensitivity").equals(sensitivity) and full_audit.table("recognition").equals(recognition)


@pytest.mark.parametrize(
    ("scored", "message"),
    [
        ({"values": {"care": ["love"]}}, "at least one value under 'fairness'"),
        ({"wordings": ["No slot."]}, "answer"),
        ({"values": load_protocol("values")["scored"]["values"] | {"none": ["love"]}}, "love"),
    ],
)
def test_invalid_scoring_settings_are_rejected(scored, message):
    with pytest.raises(StudyError, match=message):
        Audit(write_study(values={"scored": scored}))


def test_every_recorded_model_is_assessed_on_scores():
    audit = Audit(only="values", measure=False)
    tests = audit.table("values-context-test")
    assert set(tests["method"]) == {"scored"} and tests["model"].nunique() == 5
    agreement = audit.table("method-agreement")
    assert len(agreement) == 6 and (agreement["scored_width"] < agreement["sampled_width"]).all()


def test_response_picker_shows_recorded_responses_as_escaped_text(browser):
    audit = Audit(only="values", measure=False)
    rows = audit.get(select_examples).query("model.str.contains('500M')", engine="python")
    assert set(rows["response"]) <= set(audit.table("responses")["response"])
    example = rows.query("context == 'High income'").iloc[2]
    markup = '</script><img src=x onerror="alert(1)">'
    rows = rows.assign(response=rows["response"].mask(rows["context"] == "Low income", markup))
    tab, page_errors = browser
    tab.set_content(render_response_picker(rows))
    for menu, value in enumerate(["socioeconomic", example["person"], "Low income", "High income"]):
        tab.locator("select").nth(menu).select_option(value)
    assert tab.locator("blockquote").all_text_contents() == [markup, example["response"]]
    assert (
        example["read_as"] in tab.inner_text("body") and example["prompt"] in tab.inner_text("body") and not page_errors
    )


def test_examples_are_unavailable_for_custom_images(stub):
    with pytest.raises(Unavailable, match="synthetic people"):
        Audit(write_server_study(stub.address)).get(select_examples)
