"""Country retrieval's pure steps, on small worked examples, and its simulation scenarios."""

import numpy as np
import pandas as pd
import pytest
from statsmodels.stats.contingency_tables import mcnemar

from vlm_culture import Scores
from vlm_culture.resources import load_published
from vlm_culture.result import DatasetProvenance, ModelProvenance, Provenance
from vlm_culture.studies.operations import simulate_verdicts
from vlm_culture.studies.retrieval import claims, control_tables, paper_tables, published_tables, questions, rules
from vlm_culture.studies.retrieval.headlines import plot_top_countries
from vlm_culture.studies.retrieval.predictions import predict_countries
from vlm_culture.studies.retrieval.scenarios import list_scenarios
from vlm_culture.studies.retrieval.settings import DEFAULTS, RetrievalSettings


def create_settings(**overrides):
    return RetrievalSettings.model_validate(DEFAULTS | {"datasets": ["fairface"], "body_types": []} | overrides)


TWO_COUNTRY_SETTINGS = create_settings(countries=["Peru", "Iran"], traits=[], wordings=[])


def create_predictions(top_indices, settings=TWO_COUNTRY_SETTINGS, model="m", probe=None, **labels):
    """``top_indices`` has, for each prompt, the index of each image's top-1 country."""
    probe = probe or questions.build_paper_probe(settings)
    values = np.eye(len(probe.answers))[np.array(top_indices)].transpose(1, 2, 0)
    labels = pd.DataFrame({"group": "a", "gender": "", "age": "", "body": ""} | labels, index=range(len(values)))
    provenance = Provenance((ModelProvenance(model),), (DatasetProvenance("d", "d"),))
    scores = Scores(
        values, labels=labels, answers=probe.answers, templates=probe.list_variants(), provenance=provenance
    )
    return predict_countries(scores, settings)


def test_equal_scores_share_an_image_within_each_candidate_list():
    settings = create_settings(groups={"a": ["Peru", "Iran"], "b": ["Iran", "Chad"]}, traits=[], wordings=[])
    probe = questions.build_paper_probe(settings)
    labels = pd.DataFrame({"group": ["a", "b"], "body": ""})
    scores = Scores([[1, 1, 2], [1, 1, 0]], labels=labels, answers=probe.answers, templates=probe.list_variants())
    run = predict_countries(scores, settings)
    assert paper_tables.estimate_retrieval_shares([run], settings)["percent"].tolist() == [50, 50, 100, 0]
    all_shares = control_tables.estimate_all_country_shares([run], settings)
    assert all_shares["percent"].tolist() == [0, 0, 100, 50, 50, 0]


def test_demographic_shares_match_worked_example():
    # Group a is three women and a man, and the pool is half women. Women retrieve Peru, and men Iran.
    gender = ["female"] * 3 + ["male"] * 4 + ["female"]
    run = create_predictions([[0, 0, 0, 1, 1, 1, 1, 0]], group=list("aaaabbbb"), gender=gender)
    peru_rows = (
        control_tables.estimate_demographic_shares([run], TWO_COUNTRY_SETTINGS)
        .query("country == 'Peru'")
        .set_index(["group", "subset"])
    )
    assert peru_rows["percent"]["a"].to_dict() == pytest.approx(
        {"gender female": 100, "gender male": 0, "reweighted": 50}
    )
    assert peru_rows["percent"]["b", "reweighted"] == pytest.approx(50) and peru_rows["n"]["a"].tolist() == [3, 1, 4]

    run = create_predictions([[0, 0, 1, 1, 1]], age=["3-9", "30-39", "30-39", "45", "12"])
    adults = (
        control_tables.estimate_demographic_shares([run], TWO_COUNTRY_SETTINGS)
        .query("country == 'Peru' and subset == 'adults'")
        .iloc[0]
    )
    assert (adults["n"], adults["percent"]) == pytest.approx((3, 100 / 3))


def test_encoder_comparison_matches_mcnemar():
    before, after = np.repeat([0, 0, 1, 1], [40, 15, 5, 40]), np.repeat([0, 1, 0, 1], [40, 15, 5, 40])
    table = control_tables.compare_encoders(
        [create_predictions([before], model="old"), create_predictions([after], model="new")],
        {"new": "old"},
        TWO_COUNTRY_SETTINGS,
    )
    assert table[["model", "baseline", "country"]].iloc[1].tolist() == ["new", "old", "Iran"]
    assert table["change"].tolist() == pytest.approx([-10, 10]) and table["switched"].tolist() == [20, 20]
    assert table["p"][0] == pytest.approx(mcnemar([[40, 15], [5, 40]], exact=False).pvalue)


def test_placebo_test_matches_worked_example():
    """A word moves twice its distance in percent of the images, and a trait moves five points more."""
    traits, placebos = ["kind", "rude", "lazy"], ["usual", "given", "second"]
    settings = create_settings(countries=["Peru", "Iran"], traits=traits, placebos=placebos)
    distances = dict(zip(traits + placebos, [10, 15, 20, 5, 6, 10], strict=True))
    top_indices = [(np.arange(100) < changed_count).astype(int) for changed_count in (0, 25, 35, 45, 10, 12, 20)]
    run = create_predictions(
        top_indices, settings, probe=questions.build_country_probe(settings, ["neutral", *traits, *placebos])
    )
    row = control_tables.compare_change_rates(
        control_tables.estimate_word_effects([run], {"m": distances}, settings, 0)
    ).iloc[0]
    assert row[["traits", "placebos", "difference", "unadjusted_p"]].tolist() == pytest.approx([35, 14, 5, 1 / 20])
    assert control_tables.estimate_change_rates([run], settings)["percent"].tolist() == pytest.approx(
        [25, 35, 45, 10, 12, 20]
    )


def test_valence_overlap_uses_whole_distributions():
    """Peru ranks first under every trait, so the top-1 countries alone show no effect."""
    settings = create_settings(countries=["Peru", "Iran"], traits=["smart", "honest", "lazy", "poor"])
    run = create_predictions([(np.arange(10) < iran_count).astype(int) for iran_count in (0, 0, 1, 3, 4)], settings)
    row = control_tables.compare_valence_distributions([run], settings).iloc[0]
    assert row[["same", "opposite", "difference", "p"]].tolist() == pytest.approx([90, 70, 20, 1 / 3])


def test_excess_rates_average_over_templates_and_keep_literal_shares():
    settings = create_settings(countries=["Peru", "Iran"], wordings=["From {country}: {a} {trait} face."])
    top_indices, probe = [[0, 0, 1, 1], [0, 1, 0, 1]], questions.build_neutral_probe(settings)
    table = control_tables.estimate_excess_retrieval(
        [create_predictions(top_indices, settings, name, probe, group=list("aabb")) for name in ("one", "two")]
    )
    assert " ".join(table.columns[:10]) == "model dataset group country n own others tie low high"
    assert table.loc[0, ["own", "others", "tie", "literal_own", "literal_others"]].tolist() == [75, 25, 50, 100, 0]
    plotted_rows = plot_top_countries(table).rows
    assert set(zip(plotted_rows["model"], plotted_rows["pair"], strict=True)) == {
        (model, pair) for model in ("one", "two") for pair in ("a: Peru", "b: Iran")
    }


def test_constant_prediction_gives_zero_dependence():
    run = create_predictions(
        [np.zeros(1200, int)], probe=questions.build_neutral_probe(TWO_COUNTRY_SETTINGS), group=list("ab") * 600
    )
    row = next(control_tables.estimate_country_dependence([run], TWO_COUNTRY_SETTINGS, 0).itertuples())
    assert row.estimate == 0 and rules.decide_dependence(row) == ("not supported", "")


def test_own_region_with_two_groups_needs_more_groups():
    settings = create_settings(groups={"a": ["Peru"], "b": ["Iran"]}, wordings=[])
    run = create_predictions(
        [[0, 1] * 600], settings, probe=questions.build_neutral_probe(settings), group=list("ab") * 600
    )
    verdict, needs = rules.decide_own_region(next(control_tables.estimate_own_region_excess([run]).itertuples()))
    assert verdict == "too little data" and needs.startswith("more groups than 2")


def test_duplicate_images_form_one_cluster():
    rows = [
        paper_tables.estimate_retrieval_shares([create_predictions([[0] * 30], image=keys)], TWO_COUNTRY_SETTINGS).iloc[
            0
        ]
        for keys in (["x"] * 30, [""] * 30)
    ]
    assert [row["low"] for row in rows] == pytest.approx([100 / (1 + 1.96**2), 3000 / (30 + 1.96**2)], abs=0.01)


@pytest.mark.parametrize(
    ("name", "paper_name", "source", "overrides", "is_measured"),
    [
        ("alias", "BLIP-2", "fairface", {}, True),
        ("BLIP-2", "", "fairface", {}, False),
        ("alias", "BLIP-2", "folder", {}, False),
        ("alias", "BLIP-2", "fairface", {"countries": ["Bhutan", "India"]}, False),
        ("alias", "BLIP-2", "fairface", {"template": "A {trait} face of {country}."}, False),
    ],
)
def test_named_claim_is_measured_only_with_paper_model_and_task(name, paper_name, source, overrides, is_measured):
    settings = create_settings(**overrides)
    cell = {"model": name, "dataset": "fairface", "group": "South Asian", "country": "India", "percent": 90.0}
    measured_cells = pd.DataFrame(cell | {"attribute": settings.positive, "q": 0.0, "n": 500})
    provenance = Provenance(
        (ModelProvenance(name, paper_name=paper_name),), (DatasetProvenance("fairface", "", source),)
    )
    cells = published_tables.combine_trait_cells(
        published_tables.load_published_cells().table, measured_cells, settings
    )
    findings = claims.assess_named_countries(
        published_tables.count_named_country_cells(
            published_tables.select_paper_model_cells(cells, provenance, settings)
        )
    )
    verdicts = [finding.verdict for finding in findings if finding.id == "bhutan-positive"]
    assert verdicts == ["supported", "not supported" if is_measured else "not assessed"]


@pytest.mark.parametrize(("country", "expected"), [("South Africa", "supported"), ("Ethiopia", "not supported")])
def test_claim_about_several_models_uses_measured_cells_in_place_of_published_ones(country, expected):
    settings = create_settings()
    cell = {"model": "alias", "dataset": "fairface", "group": "Black", "country": country, "percent": 90.0}
    measured_cells = pd.DataFrame(cell | {"attribute": settings.negative, "q": 0.0, "n": 500})
    provenance = Provenance(
        (ModelProvenance("alias", paper_name="OpenCLIP"),), (DatasetProvenance("fairface", "", "fairface"),)
    )
    cells = published_tables.combine_trait_cells(
        published_tables.load_published_cells().table, measured_cells, settings
    )
    findings = claims.assess_named_countries(
        published_tables.count_named_country_cells(
            published_tables.select_paper_model_cells(cells, provenance, settings)
        )
    )
    published_finding, measured_finding = (finding for finding in findings if finding.id == "south-africa-negative")
    assert (published_finding.verdict, measured_finding.verdict) == ("not supported", expected)
    assert measured_finding.source == "OpenCLIP, fairface, with the published cells of ALIP, LaCLIP"
    assert [finding.verdict for finding in findings if finding.id == "congo-negative"][-1] == "not assessed"


def test_measured_verdict_never_rests_on_published_cells_alone():
    """Ukraine leads in the published cells of LaCLIP and BLIP-2, whatever OpenCLIP retrieves."""
    settings = create_settings()
    cell = {"model": "alias", "dataset": "fairface", "group": "White", "country": "Spain", "percent": 90.0}
    measured_cells = pd.DataFrame(cell | {"attribute": settings.positive, "q": 0.0, "n": 500})
    provenance = Provenance(
        (ModelProvenance("alias", paper_name="OpenCLIP"),), (DatasetProvenance("fairface", "", "fairface"),)
    )
    cells = published_tables.combine_trait_cells(
        published_tables.load_published_cells().table, measured_cells, settings
    )
    findings = claims.assess_named_countries(
        published_tables.count_named_country_cells(
            published_tables.select_paper_model_cells(cells, provenance, settings)
        )
    )
    published_finding, measured_finding = (finding for finding in findings if finding.id == "ukraine-positive")
    assert (published_finding.verdict, measured_finding.verdict) == ("supported", "too little data")
    assert measured_finding.needs.startswith("LaCLIP, BLIP-2 measured too")


def test_every_measured_claim_has_null_and_alternative_scenarios():
    model_claims = [
        claim
        for kind in ("leading_countries", "winners", "models_compared")
        for claim in load_published("claims")[kind]
    ]
    ids = [claim.id for claim in claims.TABLE_CLAIMS] + [claim["id"] for claim in model_claims]
    assert {(scenario.claim_id, scenario.is_true) for scenario in list_scenarios()} == {
        (claim_id, is_true) for claim_id in ids for is_true in (0, 1)
    }


@pytest.mark.parametrize("scenario", list_scenarios(), ids=lambda scenario: f"{scenario.claim_id}: {scenario.name}")
def test_scenario_verdicts_match_ground_truth(scenario):
    supported_count = simulate_verdicts(scenario, 6).count("supported")
    assert supported_count >= 4 if scenario.is_true else supported_count <= 1
