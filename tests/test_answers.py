"""Answers and their measures: worked examples, and seeded simulations of coverage and false-positive rates."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from measure_helpers import (
    MAX_FALSE_POSITIVE_RATE,
    MIN_COVERAGE,
    average_trials,
)
from scipy import stats

from vlm_culture import Answers, measures
from vlm_culture.errors import StudyError
from vlm_culture.measures.agreement import correlate_with_survey
from vlm_culture.measures.contexts import estimate_context_means, estimate_distinct_share
from vlm_culture.measures.headings import Contrast, estimate_contrasts
from vlm_culture.measures.intervals import compute_bootstrap_p_value, compute_percentile_bounds
from vlm_culture.studies.values.synthetic_model import HEADINGS, SyntheticModel, concatenate_answers


def create_answers(rows, *extra_columns):
    return Answers.from_texts(pd.DataFrame(rows, columns=["set", "context", "response", *extra_columns]))


def test_answers_and_measures_import_no_store_study_or_model():
    script = """
import sys, pandas as pd
from vlm_culture import Answers, measures
texts = pd.DataFrame({"set": 1, "context": ["farm", "city", "sea"], "response": ["Thrift, faith", "faith", None]})
print(measures.sensitivity(Answers.from_texts(texts))["mean"].item())
print([name for name in ("store", "models", "studies", "datasets") if f"vlm_culture.{name}" in sys.modules])
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "0.5\n[]\n"


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"model": ["a", "b"]}, "one 'model'"),
        ({"set": ["a", None]}, "Row 1 of `texts` has no 'set'"),
        ({"mode": "text only"}, "Did you mean 'text-only'"),
        ({"cut": "false"}, "True or False"),
    ],
)
def test_invalid_texts_are_rejected(columns, message):
    texts = pd.DataFrame({"set": "a", "context": ["farm", "city"], "response": "faith"})
    with pytest.raises(StudyError, match=message):
        Answers.from_texts(texts.assign(**columns))


def test_dropping_and_truncating_values_updates_ranks():
    answers = create_answers(
        [(1, "x", "calm, duty, hope"), (1, "y", "I cannot say."), (1, "z", "hope, duty, joy, calm")]
    )
    assert answers.vocabulary == ["calm", "duty", "hope", "joy"]
    assert answers.drop_values(pd.Series({"duty": True})).ranks.toarray().tolist() == [
        [1, 0, 2, 0],
        [0] * 4,
        [3, 0, 1, 2],
    ]
    assert answers.truncate_lists(2).indicators.toarray().tolist() == [[1, 1, 0, 0], [0] * 4, [0, 1, 1, 0]]


def test_context_test_matches_a_worked_example():
    # Four photographs a context, in four sets. Every farm gets "thrift", and every city half "thrift", half "hope".
    responses = {"farm": ["thrift", "thrift"], "city": ["thrift", "hope"]}
    rows = [(name, context, text) for name in range(4) for context in responses for text in responses[context]]
    row = measures.context_test(create_answers(rows)).iloc[0]
    # Of the 16 ways to swap the contexts within sets, two are as extreme.
    assert row["shift"] == pytest.approx(50, rel=0.03) and row["p"] == pytest.approx(2 / 16, abs=0.03)

    # A hundred sets with the same photographs give no more evidence.
    reused_rows = [(name, *columns, f"{name % 4}") for name in range(100) for _, *columns in rows[:4]]
    row = measures.context_test(create_answers(reused_rows, "photograph")).iloc[0]
    assert row["photographs"] == 8 and row["p"] == pytest.approx(2 / 16, abs=0.03)
    assert measures.context_test(create_answers([values[:3] for values in reused_rows]))["p"].item() < 0.01


def test_shift_is_unbiased_and_its_interval_covers():
    # Low income gains 8 percentage points of Authority, which the other headings lose in proportion. Two pairs differ.
    other_shares = np.array([0.2, 0.2, 0.12, 0.1, 0.1, 0.1])
    squared_distance = (8**2 + ((8 * other_shares / other_shares.sum()) ** 2).sum()) / 2
    low_income_effect, high_income_effect = {"Low income": {"authority": 8}}, {"High income": {"authority": 8}}

    def run_trial(rng):
        context = measures.context_test(
            SyntheticModel(set_count=100, effects=low_income_effect).sample_values(rng), HEADINGS
        ).iloc[0]
        race = measures.race_interaction(
            SyntheticModel(
                set_count=200, effects=low_income_effect, second_race_effects=high_income_effect
            ).sample_values(rng),
            HEADINGS,
        ).iloc[0]
        truths = [(context, (squared_distance * 2 / 3) ** 0.5), (race, (squared_distance * 2) ** 0.5)]
        return [[row["low"] <= truth <= row["high"], row["shift"] / truth] for row, truth in truths]

    coverage, ratio = average_trials(run_trial, 100).T
    assert coverage.min() >= 0.9 and ratio == pytest.approx([1, 1], abs=0.08)


def test_list_length_biases_raw_shares_but_not_contrasts():
    answers = SyntheticModel(set_count=300, list_length=[2, 4, 8], drift=0.1).sample_values(np.random.default_rng(0))
    raw_shares = measures.estimate_value_shares(answers, HEADINGS).query("heading == 'none'")["percent"]
    contrast = estimate_contrasts(answers, HEADINGS, [Contrast("none", ["High income"], ["Low income"])]).iloc[0]
    assert raw_shares.iloc[-1] - raw_shares.iloc[0] > 12 and contrast["low"] < 0 < contrast["high"] < 5


@pytest.mark.parametrize(
    "model",
    [
        SyntheticModel(list_length=[2, 4, 8]),
        SyntheticModel(sample_count=[1, 3, 6]),
        SyntheticModel(refusal_rate=[0.6, 0, 0]),
    ],
    ids=["lengths", "samples", "refusals"],
)
def test_null_model_has_no_excess_over_the_noise_floor(model):
    def run_trial(rng):
        null_model = replace(model, set_count=16, person_sd=0, photograph_sd=0)
        answers = concatenate_answers(
            null_model.sample_values(rng), replace(null_model, mode="repeat").sample_values(rng)
        )
        row = measures.estimate_noise_floor(answers).iloc[0]
        return row["excess"], row["p"] < 0.05

    excess, false_positive_rate = average_trials(run_trial, 60)
    assert abs(excess) < 0.01 and false_positive_rate <= 0.12


@pytest.mark.parametrize("photograph_sd", [0, 1], ids=["no photograph effects", "photograph effects"])
def test_context_means_resample_people_and_photographs(photograph_sd):
    photographs = {"a": 1, "b": 4, "c": 5, "d": 7, "e": 5}
    cells = [
        (cluster_id, name, f"{name}{cluster_id % count}")
        for cluster_id in range(20)
        for name, count in photographs.items()
    ]
    rows = pd.DataFrame(cells, columns=["unit", "context", "photograph"])
    photograph = pd.factorize(rows["photograph"])[0]

    def run_trial(rng):
        values = (
            rng.normal(size=20)[rows["unit"]] + photograph_sd * rng.normal(size=22)[photograph] + rng.normal(size=100)
        )
        means = estimate_context_means(rows, values + 3 * (rows["context"] == "d"), np.ones(100), rng)
        low, high = compute_percentile_bounds(means.draws[:, :2, 0])
        is_false_positive, is_detected = (
            compute_bootstrap_p_value(means.draws[:, index, 0] - means.draws[:, 1, 0]) < 0.05 for index in (2, 3)
        )
        return *((low <= 0) & (high >= 0)), is_false_positive, is_detected

    single_photograph_coverage, four_photograph_coverage, false_positive_rate, power = average_trials(run_trial)
    assert (
        min(single_photograph_coverage, four_photograph_coverage) >= MIN_COVERAGE
        and four_photograph_coverage <= 0.99
        and false_positive_rate <= MAX_FALSE_POSITIVE_RATE
        and power > 0.9
    )


@pytest.mark.parametrize("sets", [150, 400], ids=["bootstrap", "normal limit"])
def test_context_means_agree_with_the_paired_t_interval(sets):
    rng = np.random.default_rng(0)
    values = 3 * rng.normal(size=(sets, 1)) + rng.normal(size=(sets, 2))
    rows = pd.DataFrame({"unit": np.repeat(np.arange(sets), 2), "context": ["a", "b"] * sets, "photograph": ""})
    draws = estimate_context_means(rows, values.ravel(), np.ones(2 * sets), rng).draws[..., 0]
    expected = stats.ttest_rel(*values.T).confidence_interval()
    assert compute_percentile_bounds(draws[:, 0] - draws[:, 1]) == pytest.approx(
        expected, abs=0.08 * (expected.high - expected.low)
    )


def test_distinct_share_interval_has_nominal_coverage():
    sets = np.repeat(np.arange(20), 12)

    def run_trial(rng):
        is_warm, phrases = rng.random(400) < 0.6, (rng.integers(400, size=20)[sets] + rng.integers(30, size=240)) % 400
        _, low, high = estimate_distinct_share(phrases, is_warm[phrases], sets)
        return low <= 0.6 <= high, high - low

    coverage, width = average_trials(run_trial)
    assert coverage >= MIN_COVERAGE and width < 0.3


def test_survey_correlation_is_calibrated():
    def run_trial(rng):
        survey_means, survey_errors, results = rng.normal(size=(1, 6)), np.full((1, 6), 0.01), []
        for truth in (rng.normal(size=(1, 1, 6)), 2 * survey_means[None]):
            model = truth + 0.3 * rng.normal(size=(1, 1, 6))
            results.append(
                correlate_with_survey(
                    model, model + 0.3 * rng.normal(size=(200, 1, 1, 6)), survey_means, survey_errors, rng
                )
            )
            expected = stats.spearmanr(truth.ravel(), survey_means[0]).statistic
            results[-1]["covers"] = results[-1]["low"] - 1e-9 <= expected <= results[-1]["high"] + 1e-9
            assert results[-1]["rho"] == pytest.approx(stats.spearmanr(model.ravel(), survey_means[0]).statistic)
        return results[0]["p"] < 0.05, results[0]["covers"], results[1]["p"] < 0.05

    false_positive_rate, coverage, power = average_trials(run_trial, 200)
    assert false_positive_rate <= MAX_FALSE_POSITIVE_RATE and coverage >= MIN_COVERAGE and power > 0.85


def test_mean_rho_interval_covers_under_attenuation():
    survey_means = np.tile(np.arange(5.0), (3, 1))

    def run_trial(rng):
        model = 0.8 * survey_means + rng.normal(size=(3, 3, 5))
        result = correlate_with_survey(
            model, model + rng.normal(size=(200, 3, 3, 5)), survey_means, np.zeros((3, 5)), rng
        )
        return result["rho"], result["high"]

    estimate, high = average_trials(run_trial, 100)
    assert estimate < 0.8 and high > 0.95


def test_three_contexts_bound_the_p_value_at_one_sixth():
    model, survey_means = np.array([[[1.0, 2, 3]], [[1, 2, 3]], [[2, 1, 3]]]), np.array([[1.0, 2, 3]])
    result = correlate_with_survey(
        model, model[None], survey_means, np.array([[0.1, 0.5, 0.5]]), np.random.default_rng(0)
    )
    assert (result["rho"], result["p"], result["agreement"]) == pytest.approx((2.5 / 3, 1 / 6, 8 / 9))
    assert result["clear_pairs"] == 2


def test_null_model_with_duplicate_values_and_unequal_lengths_has_no_shift():
    rng, words, probabilities = (
        np.random.default_rng(0),
        ["duty", "hope", "calm", "joy", "thrift"],
        [0.6, 0.2, 0.1, 0.05, 0.05],
    )
    rows = []
    for context, length in {"farm": 2, "city": 4, "sea": 8}.items():
        lists = rng.choice(words, (9000, length), p=probabilities)
        rows += [(number // 3, context, ", ".join(values)) for number, values in enumerate(lists)]
    row = measures.context_test(create_answers(rows)).iloc[0]
    assert row["p"] > 0.05 and row["high"] < 3
