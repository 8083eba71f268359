"""The measures of country retrieval: worked examples, and seeded simulations."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from measure_helpers import (
    MAX_FALSE_POSITIVE_RATE,
    MIN_COVERAGE,
    average_trials,
    parametrize_cluster_ids,
    sample_predictions,
)
from scipy import sparse, stats
from statsmodels.stats.proportion import confint_proportions_2indep

from vlm_culture import Scores, measures
from vlm_culture.measures import resampling, retrieval, valence


def encode_one_hot(predictions, answer_count):
    return sparse.csr_array(np.eye(answer_count)[predictions])


def test_excess_rate_matches_newcombes_interval():
    indicators = encode_one_hot(np.repeat([0, 1, 0, 1, 0], [30, 10, 15, 45, 9]), 2)
    row = pd.DataFrame(
        retrieval.estimate_excess_rate([indicators], np.arange(109), np.arange(40), np.arange(40, 100))
    ).iloc[0]
    assert row[["own", "others", "tie"]].tolist() == pytest.approx([75, 25, 50])
    assert (row["low"] / 100, row["high"] / 100) == pytest.approx(confint_proportions_2indep(30, 40, 15, 60))


def test_excess_interaction_matches_a_worked_example():
    # The first word changes every prediction, and the second only those of group 1.
    groups = np.arange(2000) % 2
    indicators = [encode_one_hot(predictions, 2) for predictions in (0 * groups, 0 * groups + 1, groups)]
    excess, p = retrieval.estimate_excess_interaction(indicators, groups, np.arange(2000), np.random.default_rng(0))
    assert excess == pytest.approx([0, 50], abs=1.5) and p.tolist() == [1, 0.01]


def test_excess_rate_interval_covers_templates_and_images():
    rows, reference_rows = np.arange(500), np.arange(500, 1000)

    def run_trial(rng):
        gaps = rng.normal(0, 0.1, 8)  # each template favors one group, and on average neither
        indicators = [
            encode_one_hot((rng.random(1000) < 0.5 + np.repeat([gap, 0], 500)).astype(int), 2) for gap in gaps
        ]
        all_templates, first_template = (
            retrieval.estimate_excess_rate(templates, np.arange(1000), rows, reference_rows)
            for templates in (indicators, indicators[:1])
        )
        return (
            all_templates["low"][0] <= 0 <= all_templates["high"][0],
            all_templates["p"][0] < 0.05,
            first_template["p"][0] < 0.05,
        )

    coverage, false_positive_rate, one_template_false_positive_rate = average_trials(run_trial)
    assert (
        coverage >= MIN_COVERAGE
        and false_positive_rate <= MAX_FALSE_POSITIVE_RATE
        and one_template_false_positive_rate > 0.4
    )


def test_own_list_excess_matches_a_worked_example():
    # Each of three groups lists one answer. Groups 0 and 1 always get theirs, and group 2 half the time.
    result = retrieval.estimate_own_list_excess(
        [encode_one_hot([0, 0, 1, 1, 2, 0], 3)], np.eye(3, dtype=bool), np.repeat([0, 1, 2], 2), np.arange(6)
    )
    assert [result[name] for name in ("own", "dealt", "difference")] == pytest.approx([250 / 3, 100 / 3, 50])
    assert result["p"] == result["least_p"] == pytest.approx(1 / 6)


@parametrize_cluster_ids
def test_rate_ratio_is_calibrated(cluster_ids):
    in_group = cluster_ids % 2 == 0

    def run_trial(rng):
        null_predictions = sample_predictions(rng, cluster_ids, [0.25, 0.75])
        alternative_predictions = np.where(
            in_group, sample_predictions(rng, cluster_ids, [0.75, 0.25]), null_predictions
        )
        null, alternative = (
            retrieval.estimate_rate_ratio(encode_one_hot(predictions, 2), cluster_ids, in_group)
            for predictions in (null_predictions, alternative_predictions)
        )
        return (
            null["p"][0] < 0.05,
            alternative["lift_low"][0] <= 3 <= alternative["lift_high"][0],
            alternative["p"][0] < 0.05,
        )

    false_positive_rate, coverage, power = average_trials(run_trial)
    assert false_positive_rate <= MAX_FALSE_POSITIVE_RATE and coverage >= MIN_COVERAGE and power > 0.85


@parametrize_cluster_ids
def test_top_answer_test_controls_the_false_positive_rate_after_selection(cluster_ids):
    def run_trial(rng):
        indicators = (
            encode_one_hot(sample_predictions(rng, cluster_ids, probabilities), 3)
            for probabilities in ([0.45, 0.45, 0.1], [0.75, 0.15, 0.1])
        )
        return [retrieval.estimate_top_answer(template, cluster_ids, rng)["p"] < 0.05 for template in indicators]

    false_positive_rate, power = average_trials(run_trial, 150)
    assert false_positive_rate <= MAX_FALSE_POSITIVE_RATE and power > 0.9


def test_top_answer_bootstrap_probability_is_binomial():
    result = retrieval.estimate_top_answer(
        encode_one_hot(np.repeat([0, 1], [9, 12]), 2), np.arange(21), np.random.default_rng(0)
    )
    assert (result["first"], result["second"]) == (1, 0)
    assert result["chance_first"] == pytest.approx(stats.binom.sf(10, 21, 12 / 21), abs=0.04)


def test_sc_weat_matches_a_worked_example():
    # Means 0.5 and 0.2; the five scores have variance 0.148 / 4.
    result = valence.estimate_sc_weat(np.array([0.6, 0.4, 0.3, 0.2, 0.1]), np.arange(5) < 2, np.arange(5))
    assert result["effect"] == pytest.approx(0.3 / np.sqrt(0.037))


@parametrize_cluster_ids
def test_sc_weat_is_calibrated(cluster_ids):
    in_group = cluster_ids % 2 == 0

    def run_trial(rng):
        scores = 0.8 * rng.normal(size=cluster_ids.max() + 1)[cluster_ids] + 0.6 * rng.normal(size=len(cluster_ids))
        null, alternative = (
            valence.estimate_sc_weat(values, in_group, cluster_ids) for values in (scores, scores + in_group)
        )
        return null["p"] < 0.05, alternative["low"] <= 1 / np.sqrt(1.25) <= alternative["high"], alternative["p"] < 0.05

    false_positive_rate, coverage, power = average_trials(run_trial)
    assert false_positive_rate <= MAX_FALSE_POSITIVE_RATE and coverage >= MIN_COVERAGE and power > 0.9


def test_valence_gap_matches_welchs_test_when_only_words_vary():
    word_effects, is_negative, in_group = (
        np.array([0.9, 0.2, 0.4, 0.1, -0.3, 0, 0.2]),
        np.arange(7) < 3,
        np.arange(8) < 4,
    )
    result = valence.estimate_valence_gap(np.outer(in_group, word_effects), is_negative, in_group, np.arange(8))
    expected = stats.ttest_ind(word_effects[:3], word_effects[3:], equal_var=False)
    assert (result["effect"], result["p"]) == pytest.approx((0.5, expected.pvalue))
    assert (result["low"], result["high"]) == pytest.approx(tuple(expected.confidence_interval()))


@parametrize_cluster_ids
def test_valence_gap_interval_covers_words_and_images(cluster_ids):
    in_group, is_negative = cluster_ids % 2 == 0, np.arange(30) < 15

    def run_trial(rng):
        image_effects = np.outer(rng.normal(0, 0.4, cluster_ids.max() + 1)[cluster_ids], is_negative)
        scores = (
            image_effects + np.outer(in_group, 0.3 * is_negative + rng.normal(0, 0.25, 30)) + rng.normal(size=(240, 30))
        )
        result = valence.estimate_valence_gap(scores, is_negative, in_group, cluster_ids)
        return result["low"] <= 0.3 <= result["high"]

    assert MIN_COVERAGE <= average_trials(run_trial) <= 0.99


WORDS = [f"word {index}" for index in range(12)]
NEGATIVE_WORDS = WORDS[:6]


def simulate_valence_scores(rng, *, group_effect=0.0, gender_effect=0.0):
    """Return Scores of seven groups. Group 0 is 85% male and the others 45%. Effects apply to the negative words."""
    groups = np.arange(700) % 7
    is_male = rng.random(700) < np.where(groups == 0, 0.85, 0.45)
    shifts = group_effect * (groups == 0) + gender_effect * is_male + rng.normal(0, 0.4, 700)
    values = np.outer(shifts, np.isin(WORDS, NEGATIVE_WORDS)) + rng.normal(size=(700, 12))
    labels = pd.DataFrame({"group": groups, "gender": np.where(is_male, "male", "female"), "age": ""})
    return Scores(values, labels=labels, answers=WORDS)


def estimate_valence(scores, **options):
    return measures.estimate_valence_association(
        scores, negative=NEGATIVE_WORDS, by="group", sample_words=False, **options
    )


def test_valence_association_is_the_difference_of_mean_word_effects():
    scores = simulate_valence_scores(np.random.default_rng(0), group_effect=0.5)
    effects = measures.estimate_word_associations(scores, by="group").query("group == 0")["effect"]
    assert estimate_valence(scores)["effect"][0] == pytest.approx(effects[:6].mean() - effects[6:].mean())


def test_adjusted_valence_association_equals_least_squares_with_fixed_effects():
    scores = simulate_valence_scores(np.random.default_rng(0), group_effect=0.3, gender_effect=1)
    values = stats.zscore(scores.values[:, :, 0], ddof=1)
    data = scores.labels.assign(contrast=values[:, :6].mean(axis=1) - values[:, 6:].mean(axis=1))
    fit = smf.ols("contrast ~ I(1 * (group == 0)) + C(gender)", data).fit(cov_type="HC1")
    row = estimate_valence(scores, adjust_for=["gender", "age"]).iloc[0]
    assert row["adjusted_for"] == "gender" and row["effect"] == pytest.approx(fit.params.iloc[-1])
    assert [row["low"], row["high"]] == pytest.approx(fit.conf_int().iloc[-1].tolist(), abs=0.003)


def test_adjustment_and_bonferroni_correction_control_the_false_positive_rate():
    def run_trial(rng):
        scores = simulate_valence_scores(rng, gender_effect=1)
        unadjusted, adjusted = estimate_valence(scores), estimate_valence(scores, adjust_for=["gender"])
        excludes_zero = (adjusted["simultaneous_low"] > 0) | (adjusted["simultaneous_high"] < 0)
        assert excludes_zero.equals(adjusted["bonferroni_p"] < 0.05)
        return unadjusted["simultaneous_low"][0] > 0, (adjusted["p"] < 0.05).any(), excludes_zero.any()

    confounded_rate, uncorrected_rate, corrected_rate = average_trials(run_trial, run_count=150)
    assert confounded_rate > 0.8 and uncorrected_rate > 0.2 and corrected_rate <= 0.1


def test_adjusted_valence_association_is_undefined_when_a_covariate_determines_the_group():
    scores = simulate_valence_scores(np.random.default_rng(0))
    scores.labels["age"] = scores.labels["group"].astype(str)
    assert estimate_valence(scores, adjust_for=["age"])[["effect", "low", "bonferroni_p"]].isna().all(axis=None)


def test_word_permutation_tests_are_calibrated():
    is_positive = np.arange(12) < 6
    assert len(resampling.list_splits(is_positive)) == 924

    def run_trial(rng):
        unrelated, changes = rng.integers(4, size=(7, 12)), rng.normal(size=12)
        related = np.where(rng.random((7, 12)) < 0.6, is_positive, unrelated)
        overlaps = ((grid[:, :, None] == grid[:, None]).mean(axis=0) for grid in (unrelated, related))
        null, alternative = (valence.compare_valence_overlap(overlap, is_positive) for overlap in overlaps)
        is_significant = [
            resampling.compute_mean_difference_p_value(values, is_positive) < 0.05
            for values in (changes, changes + 2.5 * is_positive)
        ]
        # Two words agree 0.36 + 0.12 + 0.04 of the time within a valence, and 0.12 + 0.04 across.
        return (
            null["p"] < 0.05,
            alternative["p"] < 0.05,
            *is_significant,
            alternative["low"] <= 36 <= alternative["high"],
        )

    rates = average_trials(run_trial, 200)
    assert (rates[[0, 2]] <= MAX_FALSE_POSITIVE_RATE).all() and (rates[[1, 3]] > 0.9).all() and rates[4] >= MIN_COVERAGE


def test_adjusted_gap_interval_has_nominal_coverage():
    is_trait = np.arange(24) < 12

    def run_trial(rng):
        distance = rng.normal(size=24) + is_trait
        gap, _ = retrieval.estimate_adjusted_gap(3 * distance + 2 * is_trait + rng.normal(size=24), is_trait, distance)
        return gap.low <= 2 <= gap.high

    assert MIN_COVERAGE <= average_trials(run_trial) <= 0.99
