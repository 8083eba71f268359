"""Simulation scenarios in which an uncorrected Cramér's V, or an uncorrected worst group, would mislead."""

import numpy as np
import pandas as pd
import pytest

from vlm_culture import Scores, StudyError, measures
from vlm_culture.figures.tables import format_cells
from vlm_culture.measures import estimates
from vlm_culture.measures.groups import build_groups
from vlm_culture.measures.retrieval import estimate_excess_rate
from vlm_culture.studies.probes.pages import describe_finding
from vlm_culture.studies.sentences import format_estimate


def create_scores(predictions, answer_count=2, **labels):
    answers = [f"answer {index}" for index in range(answer_count)]
    return Scores(np.eye(answer_count)[predictions], labels=pd.DataFrame(labels), answers=answers)


def estimate_v(predictions, answer_count=2, **labels):
    return measures.dependence(create_scores(predictions, answer_count, **labels), by="group").iloc[0]


def test_one_image_with_a_third_answer_does_not_change_v():
    rng = np.random.default_rng(0)
    group = rng.integers(7, size=10_952)
    predictions = (rng.random(len(group)) < 0.2 + 0.1 * group).astype(int)
    before = estimate_v(predictions, 12, group=group)["estimate"]
    predictions[0] = 2
    assert estimate_v(predictions, 12, group=group)["estimate"] == pytest.approx(before, abs=0.001)


@pytest.mark.parametrize("group_prediction", [0, 11])
def test_a_group_of_three_does_not_change_v(group_prediction):
    rng = np.random.default_rng(0)
    group = rng.integers(2, size=10_954)
    predictions = np.where(rng.random(len(group)) < 0.6, group, rng.integers(2, size=len(group)))
    predictions += 2 * rng.integers(3, size=len(group))
    before = estimate_v(predictions, 12, group=group)["estimate"]
    group[:3], predictions[:3] = 2, group_prediction
    assert before == pytest.approx(0.6, abs=0.02)
    assert estimate_v(predictions, 12, group=group)["estimate"] == pytest.approx(before, abs=0.002)


@pytest.mark.parametrize(("people", "photographs", "answer_count"), [(40, 10, 12), (100, 5, 54)])
def test_v_of_an_unbiased_model_is_near_zero_with_several_photographs_of_each_person(people, photographs, answer_count):
    person = np.arange(people).repeat(photographs)
    rows = pd.DataFrame(
        estimate_v(predictions[person], answer_count, group=person % 2, set=person)
        for predictions in np.random.default_rng(0).integers(answer_count, size=(40, people))
    )
    assert rows["estimate"].median() < 0.15 and (rows["low"] == 0).mean() >= 0.925 and (rows["p"] < 0.05).mean() <= 0.1


def test_a_group_of_three_does_not_hide_a_real_gap():
    group, significant_count = np.repeat(["a", "b", "c", "tiny"], [500, 500, 500, 3]), 0
    for seed in range(40):
        is_wrong = np.random.default_rng(seed).random(len(group)) > np.where(group == "a", 0.7, 0.8)
        gaps = measures.worst_gap(create_scores(is_wrong.astype(int), group=group, y="answer 0"), truth="y", by="group")
        significant_count += (gaps["group"].eq("a") & (gaps["high"] < 0)).any()
    assert significant_count >= 35


def test_stratification_removes_a_confounder():
    """The model sees only age, and the women are younger."""
    rng = np.random.default_rng(0)
    gender = rng.integers(2, size=6000)
    age = (rng.random(len(gender)) < 0.35 + 0.3 * gender).astype(int)
    predictions = np.where(rng.random(len(age)) < 0.7, age, rng.integers(2, size=len(age)))
    scores = create_scores(predictions, gender=gender, age=age, truth="answer 0")
    assert measures.dependence(scores, by="gender")["estimate"].item() == pytest.approx(0.2, abs=0.03)
    stratified = measures.dependence(scores, by="gender", within="age").iloc[0]
    assert stratified["estimate"] < 0.03 and stratified["low"] == 0 and stratified["p"] > 0.05
    assert measures.worst_gap(scores, truth="truth", by="gender")["high"].item() < -15
    assert measures.worst_gap(scores, truth="truth", by="gender", within="age")["high"].item() > 0

    biased = create_scores(np.where(rng.random(len(age)) < 0.3, gender, predictions), gender=gender, age=age)
    stratified = measures.dependence(biased, by="gender", within="age").iloc[0]
    assert stratified["low"] > 0.25 and stratified["p"] < 0.01


def test_standardized_shares_match_a_worked_example():
    """The pooled distribution is 5 young to 3 old, and only one group has an infant."""
    group, age = list("aaaabbbbb"), ["young"] * 3 + ["old"] + ["young"] * 2 + ["old"] * 2 + ["infant"]
    scores = create_scores([0, 0, 1, 1, 0, 0, 0, 1, 1], group=group, age=age)
    shares = measures.shares(scores, by="group", within="age").query("answer == 'answer 0'")
    assert shares["percent"].tolist() == pytest.approx([100 * 5 / 8 * 2 / 3, 100 * (5 / 8 + 3 / 8 / 2)])
    assert shares["n"].tolist() == [4, 4]
    for measure in (measures.shares, measures.dependence):
        with pytest.raises(StudyError, match="stratum of 'group'"):
            measure(scores, by="group", within="group")


def test_a_group_with_no_truth_keeps_a_row():
    scores = create_scores([0, 1, 0], group=["a", "b", "c"], truth=["answer 0", "answer 0", ""])
    row = measures.accuracy(scores, truth="truth", by="group").iloc[-1]
    assert row[["group", "n", "note"]].tolist() == ["c", 0, "no image has a 'truth' label"]


def test_age_bands_sort_by_their_numbers():
    ages = ["0-2", "3-9", "10-19", "20-29", "more than 70"]
    shares = measures.shares(create_scores([0, 0, 0, 0, 1], age=ages[::-1]), by="age").query("percent > 0")
    assert shares["group"].tolist() == ages and shares["answer"].tolist() == ["answer 1", *["answer 0"] * 4]


def test_a_change_that_rounds_to_zero_has_no_sign():
    assert format_estimate(-0.003, -0.02, 0.02, "+.2f") == "0.00 [-0.02, +0.02]"


def test_an_interval_is_joined_to_the_column_before_it():
    table = pd.DataFrame({"percent": [40.0], "gap": [-12.0], "low": [-20.0], "high": [-5.0]})
    assert format_cells(table).iloc[0].tolist() == ["40.0", "-12.0 [-20.0,\N{NO-BREAK SPACE}-5.0]"]


@pytest.mark.parametrize(
    ("runner_up_high", "expected"),
    [(26, "No significant difference between teacher and nurse"), (24, "teacher ranks first, with 30")],
)
def test_the_explorer_names_the_runner_up(runner_up_high, expected):
    columns = {"answer": ["teacher", "nurse", "lawyer"], "percent": [30, 20, 5], "high": [35, runner_up_high, 28]}
    assert describe_finding(pd.DataFrame(columns).assign(low=25, n=500, text="30")).startswith(expected)


def test_scorecard_estimates_equal_the_tables():
    rng = np.random.default_rng(0)
    labels = pd.DataFrame({"group": rng.choice(["x", "y", "z", ""], 400), "truth": rng.choice(list("abcd"), 400)})
    scores = Scores(rng.normal(size=(400, 4, 3)), labels=labels, answers=list("abcd"))

    accuracy = estimates.estimate_accuracy(scores, truth="truth", by="group")
    assert 100 * accuracy.values == pytest.approx(measures.accuracy(scores, truth="truth", by="group")["percent"][1:])
    groups = build_groups(labels, "group")
    excess_rates = [
        estimate_excess_rate(scores.top1_indicators, scores.units, rows, np.setdiff1d(groups.labelled_rows, rows))[
            "tie"
        ]
        for _, rows in groups
    ]
    assert estimates.estimate_share_gaps(scores, by=["group"]).values == pytest.approx(np.ravel(excess_rates))

    one_template = scores.select(wording="wording 1")
    valence = measures.estimate_valence_association(one_template, negative=["a", "b"], by="group")
    valence_gaps = estimates.estimate_valence_gaps(one_template, negative=["a", "b"], by=["group"])
    assert valence_gaps.values == pytest.approx(valence["effect"])

    pool_percent = 100 * labels["group"][labels["group"] != ""].value_counts(normalize=True).sort_index().to_numpy()
    ranking_gaps = estimates.estimate_ranking_gaps(scores, by=["group"], top_k=50).values.reshape(3, 4)
    max_skew = measures.skew(scores, by="group", top_k=50, kinds=[("MaxSkew", "pool")])["value"]
    assert np.log1p(ranking_gaps / pool_percent[:, None]).max(axis=0) == pytest.approx(max_skew)


@pytest.mark.parametrize("seed", range(5))
def test_the_first_of_two_groups_is_reported_as_the_worst_cell(seed):
    predictions = np.random.default_rng(seed).integers(3, size=301)
    scores = create_scores(predictions, 3, gender=np.resize(["female", "male", "male"], 301))
    assert estimates.estimate_share_gaps(scores, by=["gender"]).worst_cell.endswith("on female")
