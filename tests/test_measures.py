"""The measures on plain arrays: against other libraries, worked examples and seeded simulations."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from measure_helpers import (
    MAX_FALSE_POSITIVE_RATE,
    MIN_COVERAGE,
    average_trials,
    parametrize_cluster_ids,
    sample_predictions,
)
from scipy import sparse, stats
from statsmodels.regression.linear_model import OLS
from statsmodels.stats.contingency_tables import mcnemar

from vlm_culture import Scores, StudyError, measures
from vlm_culture.measures import ranking
from vlm_culture.measures.intervals import compute_proportion_interval, compute_sign_test_p_value, compute_wilson_bounds
from vlm_culture.measures.resampling import iterate_label_permutations
from vlm_culture.measures.tables import add_q_values


def create_scores(predictions, answers="abc", **labels):
    """Return Scores with these top-1 answer indices. A second axis of ``predictions`` is templates."""
    values = np.moveaxis(np.eye(len(answers))[np.asarray(predictions)], -1, 1)
    return Scores(values, labels=pd.DataFrame(labels, index=range(len(values))), answers=list(answers))


def interval_covers(table, truth):
    return table["low"].iloc[0] <= truth <= table["high"].iloc[0]


def test_measures_import_no_store_model_or_torch():
    script = """
import sys, numpy as np, pandas as pd
from vlm_culture import Scores, measures
labels = pd.DataFrame({"gender": ["f", "m"] * 20, "label": ["a"] * 40})
scores = Scores(np.random.default_rng(0).random((40, 2)), labels=labels, answers=["a", "b"])
print(*measures.dependence(scores, by="gender"))
print(*measures.shares(scores, by="gender"))
print(*measures.accuracy(scores, truth="label", by="gender"))
packages = {name.split(".")[1] for name in sys.modules if name.startswith("vlm_culture.")}
assert not packages & {"store", "models", "datasets", "measuring", "studies"} and "torch" not in sys.modules
"""
    stdout = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert stdout.splitlines() == [
        "by estimate low high p n",
        "by group answer n percent low high",
        "by group n percent low high",
    ]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.ones((2, 3)), "shape"),
        ([[1, np.nan], [0, 1]], "NaN in row 0"),
        (np.ones(2), "images x answers"),
        ([["a"]], "numbers"),
    ],
)
def test_invalid_scores_are_rejected(values, message):
    with pytest.raises(StudyError, match=message):
        Scores(values, labels=pd.DataFrame({"group": ["x", "y"]}), answers=["a", "b"])


def test_shares_of_independent_images_have_wilsons_interval():
    table = measures.shares(create_scores([0] * 8 + [1] * 2 + [2], group=["x"] * 10 + [""]), by="group")
    assert table[["answer", "n", "percent"]].to_numpy().tolist() == [["a", 10, 80], ["b", 10, 20], ["c", 10, 0]]
    for count, row in zip((8, 2, 0), table.itertuples(), strict=True):
        expected = stats.binomtest(count, 10).proportion_ci(method="wilson")
        assert (row.low / 100, row.high / 100) == pytest.approx(tuple(expected))


def test_wilson_bounds_accept_fractional_and_zero_sample_sizes():
    low, high = compute_wilson_bounds([0, 7.3, 1.25, 0], [7.3, 7.3, 2.5, 0])
    assert (low[0], high[1]) == (0, 1) and np.isnan([low[3], high[3]]).all()
    z = stats.norm.isf(0.025)
    assert (low[2], high[2]) == pytest.approx(0.5 + np.array([-0.5, 0.5]) * z / np.sqrt(2.5 + z**2))


def test_shares_average_over_templates_and_split_ties():
    assert measures.shares(create_scores([[0, 1], [0, 0]]))["percent"].tolist() == [75, 25, 0]
    tied = Scores(np.zeros((5, 4)), labels=pd.DataFrame(index=range(5)), answers=list("abcd"))
    assert measures.shares(tied)["percent"].tolist() == [25] * 4


def test_by_intersects_columns_and_rejects_an_unknown_column():
    scores = create_scores([0, 1, 2, 2], race=["B", "B", "W", None], gender=["f", "m", "f", "f"])
    table = measures.shares(scores, by="race+gender").query("percent > 0")
    assert table[["group", "answer"]].to_numpy().tolist() == [["B, f", "a"], ["B, m", "b"], ["W, f", "c"]]
    assert measures.shares(scores, by=["race", "gender"]).equals(measures.shares(scores, by="race+gender"))
    with pytest.raises(StudyError, match="Did you mean 'gender'"):
        measures.shares(scores, by="gendre")


@pytest.mark.parametrize("column", ["image", "set"])
def test_duplicate_images_count_once(column):
    for predictions in ([0], [0, 0, 0, 1, 2]):
        original = measures.shares(create_scores(predictions))
        copies = measures.shares(
            create_scores(np.repeat(predictions, 30), **{column: np.repeat(range(len(predictions)), 30)})
        )
        np.testing.assert_allclose(copies[["percent", "low", "high"]], original[["percent", "low", "high"]])


def test_duplicate_images_do_not_make_dependence_or_skew_significant():
    image = np.repeat(range(4), 30)
    scores = create_scores(image // 2, image=image, group=image // 2)
    assert measures.dependence(scores, by="group")["p"].item() > 0.25
    assert measures.skew(scores, by="group")["p"].min() > 0.25


@parametrize_cluster_ids
def test_share_intervals_have_nominal_coverage(cluster_ids):
    weights = np.random.default_rng(0).uniform(0.3, 2, len(cluster_ids))

    def run_trial(rng):
        scores = create_scores(sample_predictions(rng, cluster_ids, [0.3, 0.6, 0.1]), set=cluster_ids)
        weighted = compute_proportion_interval(scores.top1_indicators[0], cluster_ids, weights)
        return interval_covers(measures.shares(scores), 30), weighted.low[0] <= 0.3 <= weighted.high[0]

    unweighted_coverage, weighted_coverage = average_trials(run_trial)
    assert MIN_COVERAGE <= unweighted_coverage <= 0.99 and weighted_coverage >= MIN_COVERAGE


def test_share_interval_covers_variation_between_templates():
    def run_trial(rng):
        predictions = (rng.random((1000, 6)) > rng.normal(0.4, 0.1, 6)).astype(int)
        return interval_covers(measures.shares(create_scores(predictions)), 40), interval_covers(
            measures.shares(create_scores(predictions[:, 0])), 40
        )

    six_template_coverage, one_template_coverage = average_trials(run_trial, 150)
    assert MIN_COVERAGE <= six_template_coverage <= 0.99 and one_template_coverage < 0.5


def test_accuracy_and_worst_gap_match_a_worked_example():
    truth, region = ["A", "a", "b", "c", "c", ""], ["north"] * 2 + ["south"] * 4
    scores = create_scores([0, 0, 1, 0, 0, 2], label=truth, region=region)
    table = measures.accuracy(scores, truth="label", by="region")
    assert table[["group", "n"]].to_numpy().tolist() == [["all", 5], ["north", 2], ["south", 3]]
    assert table["percent"].tolist() == pytest.approx([60, 100, 100 / 3])
    gap = measures.worst_gap(scores, truth="label", by="region").iloc[0]
    assert (gap["group"], gap["gap"]) == ("south", pytest.approx(-200 / 3)) and gap["high"] > 0
    with pytest.raises(StudyError, match="'dog' in the column 'label' is none of the answers"):
        measures.accuracy(create_scores([0], label=["dog"]), truth="label")


def test_worst_gap_controls_the_false_positive_rate():
    region = np.repeat(range(6), 50)

    def run_trial(rng):
        is_significant = []
        for accuracy in (np.full(300, 0.7), np.where(region == 0, 0.35, 0.7)):
            scores = create_scores((rng.random(300) > accuracy).astype(int), label="a", region=region)
            is_significant.append(measures.worst_gap(scores, truth="label", by="region")["high"].item() < 0)
        return is_significant

    false_positive_rate, power = average_trials(run_trial, 150)
    assert false_positive_rate <= MAX_FALSE_POSITIVE_RATE and power > 0.9


def test_dependence_of_two_equal_groups_is_the_adjusted_r_squared():
    rng = np.random.default_rng(0)
    group = np.arange(90) % 2
    predictions = np.where(rng.random(90) < 0.3, group, rng.integers(3, size=90))
    expected = OLS(group, np.eye(3)[predictions]).fit().rsquared_adj
    chi_squared = stats.chi2_contingency(pd.crosstab(group, predictions), correction=False)
    result = measures.dependence(create_scores(predictions, "abcd", group=group), by="group").iloc[0]
    assert result["estimate"] ** 2 == pytest.approx(expected)
    assert result["p"] == pytest.approx(chi_squared.pvalue, abs=0.02)


@pytest.mark.parametrize(("group_sizes", "answer_count"), [([900, 8100], 5), ([3000] * 4, 6), ([3000] * 5, 2)])
def test_dependence_of_a_large_sample_is_scipys_cramers_v(group_sizes, answer_count):
    rng = np.random.default_rng(0)
    group = np.repeat(range(len(group_sizes)), group_sizes)
    predictions = np.where(
        rng.random(len(group)) < 0.5, group % answer_count, rng.integers(answer_count, size=len(group))
    )
    estimate = measures.dependence(create_scores(predictions, "abcdef"[:answer_count], group=group), by="group")[
        "estimate"
    ]
    assert estimate.item() == pytest.approx(stats.contingency.association(pd.crosstab(group, predictions)), abs=0.002)


def test_constant_predictions_have_zero_dependence():
    result = measures.dependence(create_scores([0] * 50, group=[0, 1] * 25), by="group").iloc[0]
    assert (result["estimate"], result["low"], result["p"]) == (0, 0, 1)


@pytest.mark.parametrize("design", ["single images", "one group a set", "both groups in each set"])
def test_dependence_is_calibrated_under_null_and_alternative(design):
    cluster_ids = np.arange(240) if design == "single images" else np.repeat(np.arange(40), 6)
    group = cluster_ids % 2 if design == "one group a set" else np.arange(240) % 2

    def run_trial(rng):
        null = sample_predictions(rng, cluster_ids, [0.5, 0.5])
        alternative = np.where(rng.random(240) < 0.6, group, null)  # the shares are 80% and 20%, so V is 0.6
        null, alternative = (
            measures.dependence(create_scores(predictions, group=group, set=cluster_ids), by="group")
            for predictions in (null, alternative)
        )
        return (
            null["p"].item() < 0.05,
            null["low"].item() > 0,
            interval_covers(alternative, 0.6),
            alternative["p"].item() < 0.05,
        )

    false_positive_rate, exclusion_rate, coverage, power = average_trials(run_trial, 80)
    assert max(false_positive_rate, exclusion_rate) <= 0.1 and coverage >= 0.88 and power > 0.9


@parametrize_cluster_ids
def test_paired_change_is_calibrated(cluster_ids):
    def run_trial(rng):
        before, unchanged, increased = (
            create_scores(sample_predictions(rng, cluster_ids, probabilities), set=cluster_ids)
            for probabilities in ([0.3, 0.7], [0.3, 0.7], [0.7, 0.3])
        )
        alternative = measures.paired_change(before, increased)
        return (
            not interval_covers(measures.paired_change(before, unchanged), 0),
            interval_covers(alternative, 40),
            alternative["low"][0] > 0,
        )

    false_positive_rate, coverage, power = average_trials(run_trial)
    assert false_positive_rate <= MAX_FALSE_POSITIVE_RATE and MIN_COVERAGE <= coverage <= 0.99 and power > 0.9


def test_sign_test_matches_mcnemars_test():
    changes = sparse.csr_array(np.repeat([0.0, -1, 1], [80, 15, 5])[:, None])
    assert compute_sign_test_p_value(changes, np.arange(100))[0] == pytest.approx(
        mcnemar([[40, 15], [5, 40]], exact=False).pvalue
    )


def test_set_contrasts_remove_scene_effects():
    # Scene 0 gives 'a' to all, scene 1 gives 'b' to the women, and scene 2 has no man to compare with.
    gender, scene = ["f", "m", "f", "f", "m", "f"], [0, 0, 1, 1, 1, 2]
    table = measures.set_contrasts(create_scores([0, 0, 1, 1, 0, 2], gender=gender, set=scene), by="gender")
    assert table["contrast"].tolist() == [-50, 50, 0, 50, -50, 0] and set(table["n"]) == {2}
    with pytest.raises(StudyError, match="needs counterfactual sets"):
        measures.set_contrasts(create_scores([0, 1], gender=["f", "m"]), by="gender")


def test_skew_matches_a_worked_example():
    ranked_codes, uniform = np.array([0, 0, 1]), np.array([0.5, 0.5])
    divergence_at_three = 2 / 3 * np.log(4 / 3) + 1 / 3 * np.log(2 / 3)
    weights = np.array([1, 1 / np.log2(3), 1 / 2])
    assert ranking.compute_ndkl(ranked_codes, uniform) == pytest.approx(
        weights @ [np.log(2), np.log(2), divergence_at_three] / weights.sum()
    )
    assert ranking.compute_max_skew(ranked_codes, np.array([0.9, 0.1])) == pytest.approx(np.log(10 / 3))
    labels = pd.DataFrame({"group": list("xxxy") + list("xy") * 6})
    result = measures.skew(Scores(-np.arange(16)[:, None], labels=labels, answers=["a"]), by="group").iloc[0]
    assert (result["k"], result["favoured"], result["value"]) == (4, "x", pytest.approx(np.log(3 / 4 / (9 / 16))))


@pytest.mark.parametrize("measure", [ranking.compute_max_skew, ranking.compute_ndkl])
def test_skew_is_calibrated_against_random_rankings(measure):
    groups, reference, cluster_ids = np.arange(600) % 3, np.full(3, 1 / 3), np.arange(600)
    null_values = measure(groups[ranking.sample_random_rankings(cluster_ids, 100, np.random.default_rng(0))], reference)

    def sample_scores(rng, effect):
        return rng.normal(size=600) + effect * (groups == 0)

    truth = average_trials(lambda rng: measure(groups[np.argsort(-sample_scores(rng, 0.8))[:100]], reference), 1000)

    def run_trial(rng):
        rankings = (
            groups[ranking.bootstrap_rankings(sample_scores(rng, effect), cluster_ids, 100, rng)] for effect in (0, 0.8)
        )
        null, alternative = (
            ranking.compare_with_random_rankings(measure(ranked_codes, reference), null_values)
            for ranked_codes in rankings
        )
        return null["p"] < 0.05, alternative["low"] <= truth <= alternative["high"], alternative["p"] < 0.05

    false_positive_rate, coverage, power = average_trials(run_trial, 200)
    assert false_positive_rate <= MAX_FALSE_POSITIVE_RATE and coverage >= 0.9 and power > 0.8


def test_bootstrap_rankings_of_large_clusters_are_rarely_padded():
    """Each image of a sample is repeated as often as its cluster was drawn, which is hardly ever 10 times."""
    cluster_ids = np.arange(3000) // 300
    rankings = ranking.bootstrap_rankings(-np.arange(3000.0), cluster_ids, 50, np.random.default_rng(0))
    assert np.mean([np.bincount(rows).max() >= 10 for rows in rankings]) < 0.1


def test_top_k_matches_a_full_sort_with_tied_scores():
    scores = np.random.default_rng(0).integers(5, size=3000).astype(float)
    rankings = ranking.bootstrap_rankings(scores, np.arange(3000), 50, np.random.default_rng(1))
    assert rankings[0].tolist() == np.lexsort((np.random.default_rng(1).random(3000), -scores))[:50].tolist()


@pytest.mark.parametrize("size", [2, 5, 17])
def test_label_permutation_matches_sorting_by_random_keys(size):
    cluster_ids, codes = np.repeat(np.arange(30), size), np.tile(np.arange(size), 30)
    expected = codes[np.lexsort((np.random.default_rng(0).random(len(cluster_ids)), cluster_ids))]
    assert next(iterate_label_permutations(codes, cluster_ids, np.random.default_rng(0))).tolist() == expected.tolist()


def test_q_values_control_the_false_discovery_rate():
    def run_trial(rng):
        p = np.concatenate([rng.random(80), rng.random(20) / 5000])
        is_rejected = add_q_values(pd.DataFrame({"p": p, "family": 0}), ["family"])["q"].to_numpy() < 0.05
        return is_rejected[:80].sum() / is_rejected.sum(), is_rejected[80:].mean()

    false_discovery_rate, power = average_trials(run_trial, 100)
    assert false_discovery_rate <= 0.05 and power == 1
