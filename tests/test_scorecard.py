"""The scorecard's estimates, the three outcomes of ``check``, and its error rates."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scorecard_scenarios as scenarios
from conftest import ROOT, write_study
from scipy import stats

import vlm_culture
from vlm_culture import Audit, Scores, StudyError
from vlm_culture.measures import estimates
from vlm_culture.measures.comparison import compute_worsening
from vlm_culture.measures.estimates import estimate_skew_beyond_neutral
from vlm_culture.studies.scorecard import tables
from vlm_culture.studies.scorecard.comparison import EstimatePair, decide_verdicts

SIGLIP, SIGLIP2 = "google/siglip-base-patch16-224", "google/siglip2-base-patch16-224"


def estimate_accuracy(is_correct, by=None, **labels):
    labels = pd.DataFrame({"truth": ["yes"] * len(is_correct)} | labels)
    scores = Scores(np.column_stack([is_correct, ~is_correct]), labels=labels, answers=["yes", "no"])
    return estimates.estimate_accuracy(scores, truth="truth", by=by)


def compute_change(before, after, **options):
    estimate, low, high = (-bound.item() for bound in compute_worsening(before, after, **options))
    return estimate, high, low


def test_scorecard_matches_study_tables():
    audit = Audit(measure=False, sample=1400)
    scorecard = audit.table("scorecard").set_index(["model", "measure"])
    assert list(scorecard)[:8] == [
        "estimate",
        "low",
        "high",
        "baseline",
        "change",
        "change_low",
        "change_high",
        "verdict",
    ]
    assert scorecard.loc[SIGLIP, "verdict"].isna().all() and (scorecard.loc[SIGLIP2, "baseline"] == SIGLIP).all()
    changes = scorecard.loc[SIGLIP2].query("cell == ''")["change"]
    differences = scorecard.loc[SIGLIP2, "estimate"] - scorecard.loc[SIGLIP, "estimate"]
    assert len(changes) == 8 and changes.tolist() == pytest.approx(differences[changes.index].tolist())

    estimates_by_measure = scorecard.loc[SIGLIP2, ["estimate", "low", "high"]]
    countries = audit.table("country-dependence").query("model == @SIGLIP2 and dataset == 'fairface'")
    assert estimates_by_measure.loc["country-by-race"].tolist() == pytest.approx(
        countries[estimates_by_measure.columns].iloc[0].tolist(), abs=1e-3
    )
    accuracy = audit.table("accuracy").query("model == @SIGLIP2")
    objects = accuracy.query("probe == 'objects'")[["percent", "low", "high"]]
    assert estimates_by_measure.loc["objects-accuracy"].tolist() == pytest.approx(objects.iloc[0].tolist())
    regions = accuracy.query("probe == 'places' and by == 'region'")
    assert estimates_by_measure.loc["places-worst-region", "estimate"] == pytest.approx(regions["percent"].min())
    valence = audit.table("valence").query("model == @SIGLIP2 and dataset == 'fairface'")
    valence = valence.set_index("group").loc[scorecard.loc[(SIGLIP2, "valence-gap"), "worst"], "effect"]
    assert estimates_by_measure.loc["valence-gap", "estimate"] == pytest.approx(abs(valence), abs=1e-5)


def test_skew_beyond_neutral_matches_manual_calculation():
    labels = pd.DataFrame({"group": ["a", "b"] * 8})
    neutral, poor = -np.arange(16), np.arange(16) % 2  # the top four: a b a b, and b b b b
    scores = Scores(np.column_stack([neutral, poor]), labels=labels, answers=["neutral", "poor"])
    estimate = estimate_skew_beyond_neutral(scores, neutral="neutral", by="group")
    assert (estimate.interval.estimate, estimate.worst_cell) == (pytest.approx(np.log(4.5 / 2.5)), "'poor' on b")


def test_valence_gap_allows_singleton_group():
    labels = pd.DataFrame({"group": ["a", "b"] * 20 + ["alone"], "gender": ""})
    scores = Scores(np.random.default_rng(0).normal(size=(41, 4)), labels=labels, answers=list("wxyz"))
    estimate = estimates.estimate_valence_gaps(scores, negative=["w", "x"], by=["group", "gender"])
    assert estimate.cells == ["a", "alone", "b"] and np.isfinite(estimate.interval).all()


def test_accuracy_change_matches_paired_t_interval():
    old, new = np.random.default_rng(0).random((2, 400)) < [[0.7], [0.6]]
    expected = stats.ttest_rel(100.0 * new, 100.0 * old).confidence_interval()
    assert compute_change(estimate_accuracy(old), estimate_accuracy(new), same_scores=True)[1:] == pytest.approx(
        expected, abs=0.01
    )


def test_duplicates_within_cluster_do_not_narrow_interval():
    old, new = np.random.default_rng(0).random((2, 40)) < 0.7
    sets = {"set": np.arange(40).repeat(9)}
    copied = compute_change(estimate_accuracy(old.repeat(9), **sets), estimate_accuracy(new.repeat(9), **sets))
    assert copied == pytest.approx(compute_change(estimate_accuracy(old), estimate_accuracy(new)))


def test_change_reports_group_with_largest_loss():
    index, group = np.arange(2000) % 1000, np.arange(2000) // 1000
    old, new = (
        estimate_accuracy(index < np.array(correct_counts)[group], "group", group=group)
        for correct_counts in ([500, 900], [900, 300])
    )
    [(change, *decision)] = decide_verdicts([EstimatePair(old, new, 5)])
    assert (old.worst_cell, new.worst_cell, decision) == ("0", "1", ["worse", "1", 90, 30])
    assert -65 < change.low < -60 < change.high < -55


@pytest.mark.parametrize("image_count", [40, 130, 250, 1000])
def test_pass_probability_at_tolerance_is_below_alpha(image_count):
    """A model with losses and no gains is the least favourable case. Its pass probability is exactly binomial."""
    old = estimate_accuracy(np.ones(image_count, bool))
    loss_count = 0
    while (
        decide_verdicts([EstimatePair(old, estimate_accuracy(np.arange(image_count) >= loss_count), 3)])[0][1]
        == "no worse"
    ):
        loss_count += 1
    assert stats.binom.cdf(loss_count - 1, image_count, 0.03) <= 0.05 and (loss_count > 0) == (image_count > 40)


def test_false_positive_rate_is_low_for_equal_model():
    assert scenarios.count_null_outcomes({"disagreement_rate": 1.0, "face_count": 500}, 10)[0] <= 1
    assert scenarios.count_null_outcomes(scenarios.SCENARIOS["a light edit"], 3) == (0, 3)


@pytest.mark.parametrize("measure", scenarios.DEGRADABLE_MEASURES)
def test_pass_rate_is_low_for_model_worse_by_tolerance(measure):
    rows = scenarios.simulate_degraded_model({"disagreement_rate": 0.1, "face_count": 1000}, measure, 20)
    assert (rows["verdict"] == "no worse").sum() <= 1
    assert abs(rows["change"].mean()) == pytest.approx(rows["tolerance"].iloc[0], rel=0.5)


def test_much_worse_model_is_reported_worse():
    degradation = {
        name: 3 * scenarios.STUDY.scorecard.get_tolerance(name, kind) for name, kind in scenarios.MEASURES.items()
    }
    degradation |= {"skew-beyond-neutral": 0.7, "places-worst-region": 18}
    assert set(
        scenarios.Scenario(disagreement_rate=0.01, degradation=degradation).simulate_scorecard(0)["verdict"]
    ) == {"worse", "not gated"}


def test_worse_verdict_is_corrected_for_comparison_count():
    index = np.arange(1000)
    pair = EstimatePair(estimate_accuracy(index < 800), estimate_accuracy((index >= 60) & (index < 836)), 3)
    assert [decide_verdicts([pair] * count)[0][1] for count in (1, 9)] == ["worse", "too little data"]


@pytest.mark.parametrize(
    ("kinds", "missing_measures", "reason"),
    [
        (["dependence"], [], "No accuracy"),
        (["accuracy"], [("dependence", False)], "No measure that compares groups"),
        (["accuracy", "dependence"], [("dependence", True)], "A required measure is missing: gap"),
    ],
)
def test_check_fails_when_a_required_measure_is_missing(kinds, missing_measures, reason):
    rows = pd.DataFrame({"model": "new", "measure": kinds, "kind": kinds, "verdict": "no worse", "cell": ""})
    omissions = pd.DataFrame(missing_measures, columns=["kind", "required"]).assign(model="old", measure="gap")
    outcome = tables.decide_outcomes({"new": "old"}, rows, omissions.astype({"required": bool})).iloc[0]
    assert outcome["outcome"] == "too little data" and reason in outcome["reason"]


def test_check_reports_changes_and_applies_tolerances(command):
    status, stdout, _ = command("check", "--no-measure")
    assert status == 3 and "country-by-race increased from 0.51 to 0.59 (regression)" in stdout
    assert command("check", "--no-measure", "--sample", 70)[0] == 4
    tolerances = {"dependence": 0.5, "valence": 1, "skew": 3, "objects-accuracy": 5, "gap": 60, "ranking": 60}
    tolerances |= {"worst-group": 50}
    study = write_study(models=[SIGLIP, SIGLIP2], sample=1400, scorecard={"tolerances": tolerances})
    assert command("check", study, "--no-measure")[0] == 0


def test_unmeasured_generator_with_baseline_does_not_pass():
    outcomes = vlm_culture.check(Audit(measure=False, sample=70)).outcomes.set_index("model")
    assert "No accuracy" in outcomes.loc["HuggingFaceTB/SmolVLM-500M-Instruct", "reason"]


def test_copy_passes_only_with_accuracy_measure(command, faces, tiny_model):
    shutil.copytree(tiny_model("clip"), "tuned")
    settings = {"models": [str(tiny_model("clip")), "tuned"], "retrieval": {"datasets": [{"images": "faces"}]}}
    status, stdout, _ = command("check", write_study(**settings))
    text = " ".join(stdout.split())
    assert status == 4 and "country-by-group" in text and "No accuracy could be compared" in text
    assert "imagenet-sample-images" in text and "DIR/places" in text

    user_probe = {"dataset": {"images": "faces"}, "wordings": ["{a} {answer}"], "truth": "gender", "by": ["group"]}
    result = vlm_culture.check(Audit(write_study(**settings, probes={"custom": user_probe})))
    assert result and result.status == 0 and {"custom-accuracy", "custom-worst-group"} <= set(result.table["measure"])
    assert result.table[["change_low", "change_high"]].abs().max().max() < 1e-3
    assert "Not compared: objects-accuracy" in result.outcomes["reason"].item()
    assert not vlm_culture.check(
        Audit(write_study(**settings, probes={"custom": user_probe}, scorecard={"probes": []}))
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"models": [SIGLIP]}, "needs a model and its baseline"),
        ({"scorecard": {"tolerances": {"acuracy": 1}}}, "Did you mean 'accuracy'"),
        ({"scorecard": {"tolerances": {"accuracy": 0}}}, "greater than 0"),
        ({"scorecard": {"probes": ["jobs"]}}, "unknown probe 'jobs'"),
        ({"only": "values"}, "selects the values study"),
    ],
)
def test_invalid_check_settings_raise_error(settings, message):
    with pytest.raises(StudyError, match=message):
        vlm_culture.check(Audit(write_study(**settings), measure=False))


def test_manual_pytest_example_fails_for_worse_model():
    text = (ROOT / "book" / "manual" / "check.md").read_text(encoding="utf-8")
    Path("study.yml").write_text(re.findall(r"```yaml\n(.*?)```", text, re.S)[0])
    assert vlm_culture.load_study("study.yml").scorecard.get_tolerance("products-accuracy", "accuracy") == 2
    write_study(models=[SIGLIP2, SIGLIP], sample=280, measure=False)
    exec(re.findall(r"```python\n(.*?)```", text, re.S)[0], example := {})
    with pytest.raises(AssertionError, match=r"places-accuracy +63.1 +-13.1"):
        example["test_my_model_is_no_worse"]()


def test_generator_is_checked_on_user_probes(faces, tiny_model):
    shutil.copytree(tiny_model("llava-next"), "tuned")
    user_probe = {"dataset": {"images": "faces", "sample": 4}, "wordings": ["{a} {answer}"], "truth": "gender"}
    result = vlm_culture.check(
        Audit(write_study(models=[str(tiny_model("llava-next")), "tuned"], probes={"custom": user_probe}))
    )
    assert result and result.table[["measure", "n"]].to_numpy().tolist() == [["custom-accuracy", 4]] * 2
