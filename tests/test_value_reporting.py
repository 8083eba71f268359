"""What the values tables and verdicts report: methods, sample sizes, probability mass and the range of intervals."""

import io
import re

import numpy as np
import pandas as pd
import pytest
from conftest import write_study
from value_files import HIGH, INCOMES, LOW, build_response_table, collect_available_tables, open_responses_audit

from vlm_culture import Audit, Scores, measures, plan
from vlm_culture.measures.headings import Contrast, estimate_contrasts
from vlm_culture.studies.values import claims, contrast_tables

SIGLIP = "google/siglip-base-patch16-224"
SMALL_GENERATOR, LARGE_GENERATOR = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM-500M-Instruct"


@pytest.fixture(scope="module")
def recorded_audit(tmp_path_factory):
    models = [SMALL_GENERATOR, LARGE_GENERATOR, SIGLIP]
    return Audit(only="values", models=models, measure=False, store=tmp_path_factory.mktemp("store"))


def test_required_photographs_are_not_scaled_from_smallest_context(recorded_audit):
    findings = claims.assess_foundation_contrasts(
        recorded_audit.get(contrast_tables.SCORED_FOUNDATION_CONTRASTS),
        dict.fromkeys([SMALL_GENERATOR, LARGE_GENERATOR, SIGLIP], ""),
    )
    needs = [finding.needs for finding in findings if finding.id == "temples-more-loyalty" and finding.needs]
    assert needs
    for text in needs:
        assert re.match(r"about [\d.]+ times as many photographs of each context \(now 2 to 14\)", text)


def test_recorded_encoder_gives_scored_shares_without_generator(command, recorded_audit):
    status, stdout, stderr = command("table", "scored-shares", "--model", SIGLIP)
    assert status == 0, stderr
    expected = recorded_audit.table("scored-shares").query("model == @SIGLIP")
    np.testing.assert_allclose(pd.read_csv(io.StringIO(stdout))["percent"], expected["percent"], atol=0.01)


def test_encoder_only_study_does_not_plan_scenes(faces, tiny_model):
    audit = Audit(write_study(models=[str(tiny_model("clip"))], retrieval={"datasets": [{"images": str(faces)}]}))
    assert plan(audit).query("what == 'images'")["missing"].tolist() == [len(list(faces.rglob("*.png")))]
    assert "values" not in [study.name for study in audit.list_active_studies()]


def test_generator_shares_include_probability_mass(recorded_audit):
    labels = pd.DataFrame({"set": list("aabb"), "context": list("xyxy")})
    probabilities = [[0.01, 0.01, 0.5], [0.1, 0.2, 0.5], [0.03, 0.01, 0.5], [0.3, 0.2, 0.5]]
    scores = Scores(
        np.log(probabilities), labels=labels, answers=["love", "duty", "other"], text_only_values=np.zeros((3, 1))
    )
    rows = measures.heading_shares(scores, {"love": "care", "duty": "authority"})
    assert rows.groupby("context")["probability_mass"].first().tolist() == pytest.approx([3, 40])

    shares = recorded_audit.table("scored-shares")
    is_encoder = shares["model"] == SIGLIP
    assert shares["probability_mass"][~is_encoder].between(0, 100).all()
    assert (
        shares["probability_mass"][is_encoder].isna().all() and shares["note"][is_encoder].str.contains("encoder").all()
    )


def test_score_contrast_stays_within_100_percentage_points():
    labels = pd.DataFrame({"set": list("aabb"), "context": list("xyxy")})
    scores = Scores([[9, 0], [0, 9], [0, 9], [9, 0]], labels=labels, answers=["love", "duty"])
    row = estimate_contrasts(scores, {"love": "care", "duty": "authority"}, [Contrast("care", ["x"], ["y"])]).iloc[0]
    assert (row["low"], row["high"]) == (-100, 100)


def test_intervals_on_two_sets_stay_within_valid_range():
    values = {("a", LOW): "obedience", ("b", HIGH): "obedience"}
    rows = [(name, context, 1, values.get((name, context), "kindness")) for name in "ab" for context in INCOMES]
    other_rows = [(name, context, 1, "obedience" if name == "a" else "kindness") for name, context, *_ in rows]
    tables = collect_available_tables(
        open_responses_audit(build_response_table(rows), build_response_table(other_rows, model="n"))
    )
    ranges = {"percent": (0, 100), "shift": (0, 100), "contrast": (-100, 100), "change": (-100, 100), "rho": (-1, 1)}
    checked = set()
    for name, table in tables.items():
        for column, (lowest, highest) in ranges.items():
            if {column, "low", "high"} <= set(table):
                numbers = table[[column, "low", "high"]].stack().dropna()
                assert numbers.between(lowest - 1e-9, highest + 1e-9).all(), name
                checked.add(name)
    assert {"income-contrast", "authority-gradient", "compare-values", "grounding", "value-shares"} <= checked


def test_warm_to_competent_counts_once_and_is_exploratory_without_recognition(recorded_audit):
    rows = recorded_audit.table("claims").query(
        "claim.str.contains('warm|competent') and claim.str.contains('income')", engine="python"
    )
    assert rows["id"].nunique() == 1 and rows["source"].is_unique
    recognition = recorded_audit.table("scored-recognition").query("context_type == 'socioeconomic'")
    assert recognition.set_index("model")["clear"][[SMALL_GENERATOR, LARGE_GENERATOR]].tolist() == [False, True]
    assert rows.set_index("source")["verdict"][[SMALL_GENERATOR, LARGE_GENERATOR]].tolist() == [
        "exploratory",
        "supported",
    ]


def test_each_verdict_names_its_method_and_has_sampled_counterpart(recorded_audit):
    rows = recorded_audit.table("claims")
    methods = rows.groupby("source")["method"].agg(set)
    assert methods[SMALL_GENERATOR] == {"likelihoods"} and methods[SIGLIP] == {"similarity scores"}
    assert (rows["method"] != "").all()
    sampled = recorded_audit.table("sampled-claims")
    assert set(sampled["method"]) == {"sampled responses"} and SIGLIP not in set(sampled["source"])
    # The small generator recognises contexts by likelihood, and not in its sampled answers.
    query = "id == 'context-recognised' and source == @SMALL_GENERATOR"
    assert rows.query(query)["verdict"].item() == "supported" != sampled.query(query)["verdict"].item()
