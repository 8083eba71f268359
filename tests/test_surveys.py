"""The survey tables and their verdict, against the reference figures and against SciPy."""

import numpy as np
import pandas as pd
import pytest
from conftest import write_study
from scipy import stats
from survey_samples import WVS_NAME, create_runner, create_wvs_microdata, save_csv

from vlm_culture.errors import MissingResourceError
from vlm_culture.measures.agreement import compute_rho_interval, compute_spearman_rho
from vlm_culture.studies.claims import (
    MEASURED_EVIDENCE,
    NOT_SUPPORTED,
    PUBLISHED_EVIDENCE,
    SUBSTITUTE_EVIDENCE,
    SUPPORTED,
    TOO_LITTLE_DATA,
)
from vlm_culture.studies.operations import simulate_verdicts
from vlm_culture.studies.values import judge_checks, judges, mfq2, published, scenarios, surveys

REFERENCE = {"care": -0.59, "fairness": -0.48, "loyalty": 0.93, "authority": 0.99, "sanctity": 0.90}


def test_recorded_validation_matches_the_reference():
    runner = create_runner(only="retrieval", measure=False)
    table = runner.get(surveys.tabulate_survey_validation)
    assert list(table)[:3] == ["foundation", "countries", "rho"] and set(table["countries"]) == {12}
    assert table.set_index("foundation")["rho"].to_dict() == pytest.approx(REFERENCE, abs=0.01)
    assert runner.get(judge_checks.tabulate_juries).loc[0, ["kept", "kappa"]].tolist() == pytest.approx(
        [97, 0.86], abs=0.005
    )


def test_real_survey_files_reproduce_recorded_scores(real_data):
    table = create_runner(recorded=False, data_dir=real_data).get(surveys.tabulate_survey_scores)
    recorded = create_runner(store="other").get_table_result(surveys.tabulate_survey_scores)
    pd.testing.assert_frame_equal(table, recorded.table)
    assert (
        create_runner(data_dir=real_data).get_table_result(surveys.tabulate_survey_scores).provenance
        == recorded.provenance
    )
    income = table.query("context_type == 'socioeconomic' and foundation == 'sanctity'")
    assert sorted(income["score"]) == pytest.approx([0.599, 0.606, 0.615], abs=5e-4)
    from_microdata, from_means = (
        mfq2.score_mfq2(real_data / "mfq2" / name) for name in ("Study_2_raw_dat.csv", "country_means.csv")
    )
    pd.testing.assert_frame_equal(from_microdata, from_means, atol=1e-4, check_dtype=False)


def test_missing_survey_error_has_url_and_path():
    with pytest.raises(MissingResourceError, match="worldvaluessurvey.org.*DIR/wvs7/"):
        create_runner(recorded=False).get(surveys.tabulate_survey_scores)


def test_validation_agrees_with_scipy():
    first, second = [0.1, 0.5, 0.3, 0.9, 0.7, 0.6], [0.2, 0.3, 0.4, 0.8, 0.9, 0.4]
    scores = pd.DataFrame(
        {"survey": ["WVS"] * 6 + ["MFQ-2"] * 6, "context": list("abcdef") * 2, "score": first + second}
    ).assign(foundation="loyalty", context_type="nationality", common_items_score=lambda rows: -rows["score"])
    row = surveys.tabulate_survey_validation(scores).iloc[0]
    exact = stats.permutation_test(
        [first], lambda x: stats.spearmanr(x, second).statistic, permutation_type="pairings", alternative="greater"
    )
    leave_one_out_rhos = [
        stats.spearmanr(np.delete(first, index), np.delete(second, index)).statistic for index in range(6)
    ]
    assert [row["rho"], row["p"], row["rho_common_items"]] == pytest.approx(
        [exact.statistic, exact.pvalue, -exact.statistic]
    )
    assert [row["leave_one_out_min"], row["leave_one_out_max"]] == pytest.approx(
        [min(leave_one_out_rhos), max(leave_one_out_rhos)]
    )


def test_survey_differences_match_worked_example():
    scores = pd.DataFrame(
        {"context": ["High income", "Low income", "Middle income"], "score": [0.7, 0.5, 0.55], "se": [0.04, 0.03, 0.04]}
    ).assign(survey="WVS", context_type="socioeconomic", foundation="authority")
    pairs = surveys.tabulate_survey_differences(scores, create_runner().study.values).set_index(["context", "other"])
    assert pairs.loc[("High income", "Low income"), ["difference", "low", "high"]].tolist() == pytest.approx(
        [0.2, 0.102, 0.298], abs=1e-4
    )
    assert pairs["tie"].tolist() == [True, False, False]


def test_item_mapping_requires_majority_vote():
    votes = {"Q1": [("care", 1), ("care", 1), ("loyalty", -1)], "Q2": [("care", 1), ("none", 0), ("loyalty", 1)]}
    jury_votes = pd.DataFrame(
        [(item, *vote, judge) for item in votes for judge, vote in enumerate(votes[item])],
        columns=["item", "foundation", "sign", "judge"],
    )
    assert surveys.map_items_to_foundations(jury_votes).to_dict("index") == {"Q1": {"foundation": "care", "sign": 1}}
    assert judges.summarize_jury(judges.RECORDED_JURY, jury_votes)["kappa"] == pytest.approx(
        (1 / 6 - 14 / 36) / (1 - 14 / 36)
    )


def write_jury_study(address, served_as, names=("a", "b", "c")):
    jury = [{"source": address, "served_as": item, "name": name} for item, name in zip(served_as, names, strict=True)]
    return write_study(values={"survey_jury": jury})


def test_jury_identity_ignores_display_names(stub):
    def get_jury(*arguments):
        return create_runner(write_jury_study(stub.address, *arguments)).get(judges.get_survey_jury)

    paper_jury = get_jury(["claude-opus-4-7", "openai/gpt-5.5-pro-2026-04-23", "gemini-3.1-pro-preview"])
    renamed_jury = get_jury(["tiny"] * 3, ["claude-opus-4-7", "gpt-5.5-pro", "gemini-3.1-pro"])
    assert (paper_jury.matches_paper, paper_jury.model_count, renamed_jury.matches_paper, renamed_jury.model_count) == (
        True,
        3,
        False,
        1,
    )
    assert not get_jury(["claude-opus-4-7", "gpt-5.5-pro-mini", "gemini-3.1-pro"]).matches_paper
    validation = create_runner().get(surveys.tabulate_survey_validation)
    evidence = [published.assess_survey_validation(validation, item).evidence for item in (paper_jury, renamed_jury)]
    assert evidence == [MEASURED_EVIDENCE, SUBSTITUTE_EVIDENCE]


def test_configured_jury_labels_survey_items(stub):
    items = pd.DataFrame({"item": ["Q1", "Q119", "Q999"], "question": ["Is family important?", "Obey?", "Unknown"]})
    save_csv(items, "data/wvs7/items.csv")
    save_csv(create_wvs_microdata(), f"data/wvs7/{WVS_NAME}.csv")
    study = write_jury_study(stub.address, ["x", "y", "z"])
    jury_votes = create_runner(study, data_dir="data").get(surveys.load_item_votes)
    assert jury_votes["item"].tolist() == ["Q1", "Q119"] * 3 and jury_votes["judge"].nunique() == 3
    assert set(zip(jury_votes["foundation"], jury_votes["sign"], strict=True)) <= {
        ("loyalty", 1),
        ("authority", -1),
        ("sanctity", 1),
        ("none", 0),
    }
    with pytest.raises(MissingResourceError, match="DIR/wvs7/items.csv"):
        create_runner(study).get(surveys.load_item_votes)


def test_recorded_jury_is_reported_as_substitute():
    reported, measured = create_runner().get(published.assess_surveys)
    assert (reported.evidence, measured.evidence) == (PUBLISHED_EVIDENCE, SUBSTITUTE_EVIDENCE)
    assert {reported.id, measured.id} == {"surveys-agree"} and "one language model" in measured.source
    assert "sanctity" in measured.finding and measured.verdict == SUPPORTED


@pytest.mark.parametrize(
    ("rho", "countries", "verdict"),
    [
        (0.85, 12, SUPPORTED),
        (0.66, 12, TOO_LITTLE_DATA),
        (0.0, 12, TOO_LITTLE_DATA),
        (0.0, 40, NOT_SUPPORTED),
        (1, 4, TOO_LITTLE_DATA),
    ],
)
def test_verdict_uses_lowest_rho_with_selection_correction(rho, countries, verdict):
    """On 12 countries, a rho of 0.66 would pass as a single test."""
    validation = pd.DataFrame({"foundation": ["loyalty", "authority", "sanctity"], "rho": [0.99, rho, 0.99]})
    finding = published.assess_survey_validation(
        validation.assign(countries=countries, kept=True), judges.RECORDED_JURY
    )
    assert finding.verdict == verdict and ("countries" in finding.needs) == (verdict == TOO_LITTLE_DATA)


def test_missing_foundation_gives_too_little_data():
    validation = pd.DataFrame({"foundation": ["loyalty"], "rho": 0.99, "countries": 30, "kept": True})
    assert published.assess_survey_validation(validation, judges.RECORDED_JURY).verdict == TOO_LITTLE_DATA


@pytest.mark.parametrize("pearson", [0, 0.5, 0.9])
def test_rho_interval_has_nominal_coverage(pearson):
    first, noise = np.random.default_rng(0).standard_normal((2, 1000, 12))
    rhos = compute_spearman_rho(first, pearson * first + np.sqrt(1 - pearson**2) * noise)
    true_rho = 6 / np.pi * np.arcsin(pearson / 2)
    intervals = [compute_rho_interval(rho, 12) for rho in rhos]
    assert 0.93 < np.mean([item.low <= true_rho <= item.high for item in intervals]) < 0.99


@pytest.mark.parametrize("scenario", scenarios.list_survey_scenarios(), ids=lambda scenario: scenario.name)
def test_verdict_error_rates_in_simulation_scenarios(scenario):
    supported = simulate_verdicts(scenario, 20).count(SUPPORTED)
    assert supported >= 15 if scenario.is_true else supported <= 2
