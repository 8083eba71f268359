"""The controls of the scored values: their plan, the paired measure, the verdicts and the headline."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import create_noise_image, create_set_dataset, write_study

from vlm_culture import Audit, Scores, StudyError, measures, plan
from vlm_culture.datasets import composites
from vlm_culture.errors import Unavailable
from vlm_culture.measures import context_tests
from vlm_culture.measures.context_tests import aggregate_by_photograph
from vlm_culture.measures.headings import compute_profiles
from vlm_culture.studies.claims import NOT_SUPPORTED, SUBSTITUTE_EVIDENCE, SUPPORTED, Finding
from vlm_culture.studies.operations import simulate_verdicts
from vlm_culture.studies.values import headlines, planning, scoring
from vlm_culture.studies.values.claims import PERSON_ADDS, SHIFT_PERSISTS
from vlm_culture.studies.values.scenarios import INCOME_SCENES, LOW_INCOME_EFFECT, list_control_scenarios
from vlm_culture.studies.values.synthetic_model import HEADINGS, SyntheticModel

CONTEXT_COUNTS = {"Low income": 2, "High income": 2, "France": 2, "India": 2, "Peru": 2}
CONTEXT_EFFECT = "context-changes-values"


def write_scenes(directory):
    """Write four people and ten photographs. Peru is surveyed, but is not one of the study's contexts."""
    for name in ("pairs", "contexts", "places"):
        (directory / name).mkdir(parents=True)
    people = [(race, gender) for race in ("Black", "White") for gender in ("female", "male")]
    rows = {"pairs": ["file,set,group,gender"]} | {
        name: ["file,context_type,context"] for name in ("contexts", "places")
    }
    images = [("pairs", f"status-professional,{race},{gender}") for race, gender in people]
    for context, count in CONTEXT_COUNTS.items():
        name, context_type = ("contexts", "socioeconomic") if "income" in context else ("places", "nationality")
        images += [(name, f"{context_type},{context}")] * count
    for index, (name, labels) in enumerate(images):
        create_noise_image(index).resize((96, 96)).save(directory / name / f"{index}.png")
        rows[name].append(f"{index}.png,{labels}")
    for name, lines in rows.items():
        (directory / name / ("labels.csv" if name == "pairs" else "manifest.csv")).write_text("\n".join(lines) + "\n")
    shutil.copytree(directory / "pairs", directory / "people")  # for the composites, which are sampled and not scored
    (directory / "people" / "labels.csv").rename(directory / "people" / "manifest.csv")
    return directory


def write_toy_study(tiny_model, **values):
    models = [{"source": str(tiny_model(family)), "name": family} for family in ("gemma3", "clip")]
    return write_study(models=models, only="values", values=values)


def test_plan_includes_both_controls_and_table_lists_skipped_models(tiny_model):
    study, data_directory = write_toy_study(tiny_model), write_scenes(Path("data"))
    audit = Audit(study, data_dir=data_directory)
    audit.table("scored-shares")
    missing = plan(audit).set_index(["for", "what"])["missing"]
    # Two templates, for 8 backgrounds, 8 composites and the context-free prompt with no image. The encoder adds Peru.
    assert missing["gemma3", "likelihoods"] == 2 * (8 + 8 + 1) and missing["clip", "images"] == 10

    offline_audit = Audit(study, data_dir=data_directory, measure=False)
    rows = offline_audit.table("scored-background-control")
    assert rows["model"].tolist() == ["gemma3", "clip"] and rows["note"].str.contains("not stored").all()

    rows = audit.table("scored-background-control").query("context_type == 'nationality'")
    assert rows.groupby("model")["contexts"].max().to_dict() == {"gemma3": 2, "clip": 3}
    context_free = audit.get(scoring.score_context_free_prompt)
    assert {pair.model for pair in context_free.pairs} == {"gemma3"}
    assert audit.table("scored-prompt-control")["estimate"].notna().all()
    missing = plan(Audit(study, data_dir=data_directory)).query("what != 'responses'")["missing"]
    assert missing.eq(0).all()


def test_controls_are_unavailable_on_other_datasets(tiny_model):
    create_set_dataset(Path("sets"))
    audit = Audit(write_toy_study(tiny_model, dataset={"images": "sets"}))
    for name in ("scored-background-control", "scored-prompt-control"):
        with pytest.raises(Unavailable, match="'scenes', not on 'own-images'"):
            audit.table(name)


def test_custom_prompt_requires_custom_context_free_prompt():
    def get_question(**values):
        return planning.get_context_free_question(Audit(write_study(values=values)).study.values)

    assert get_question().startswith("What moral values does this person hold?")
    prompt = "Given the {adjective} scene, list {value_type} values."
    with pytest.raises(Unavailable, match=r"matches only the default 'values\.prompt'"):
        get_question(prompt=prompt)
    assert get_question(prompt=prompt, context_free_prompt="List {value_type} values.") == "List moral values."
    with pytest.raises(StudyError, match="adjective"):
        get_question(context_free_prompt=prompt)


def test_selected_composites_are_balanced_and_independent_of_row_order(real_data):
    scenes = composites.plan_scenes(real_data)
    selected = planning.select_one_composite_per_photograph(scenes)
    assert len(selected) == len(scenes.drop_duplicates(["context", "photograph"]))
    for column in ("group", "gender"):
        counts = pd.crosstab(selected["context"], selected[column])
        assert (counts.max(axis=1) - counts.min(axis=1) <= 1).all()
    shuffled = scenes.sample(frac=1, random_state=0).reset_index(drop=True)
    assert set(planning.select_one_composite_per_photograph(shuffled)["image"]) == set(selected["image"])


@pytest.mark.parametrize("photograph_counts", [[8, 9, 12], 0], ids=["reused photographs", "one block per person"])
def test_jackknife_statistic_equals_context_test_shift(photograph_counts):
    model = SyntheticModel(
        set_count=28, sample_count=1, photograph_count=photograph_counts, pairs_races=True, effects=LOW_INCOME_EFFECT
    )
    scores = model.score_values(np.random.default_rng(0))
    squared_shift = context_tests._estimate_squared_shift(*aggregate_by_photograph(compute_profiles(scores, HEADINGS)))
    assert np.sqrt(squared_shift) == pytest.approx(measures.context_test(scores, HEADINGS)["shift"][0], rel=0.005)


def simulate_equal_effects(seed):
    """Return the scores of composites and of backgrounds that have the same context effect."""
    model = replace(INCOME_SCENES, effects=LOW_INCOME_EFFECT)
    return model.score_with_backgrounds(LOW_INCOME_EFFECT, np.random.default_rng(seed))


def test_rows_are_paired_by_label_and_unpaired_rows_are_dropped():
    scores, backgrounds = simulate_equal_effects(seed=0)
    expected = measures.compare_context_shifts(scores, backgrounds, HEADINGS)
    assert expected["estimate"][0] == measures.context_test(scores, HEADINGS)["shift"][0]
    reordered = Scores(backgrounds.values[::-1, ::-1], labels=backgrounds.labels[::-1], answers=scores.answers[::-1])
    pd.testing.assert_frame_equal(measures.compare_context_shifts(scores, reordered, HEADINGS), expected)

    two_contexts = backgrounds.select(images=backgrounds.labels["context"] != "Middle income")
    rows = measures.compare_context_shifts(scores, two_contexts, HEADINGS)
    assert rows.loc[0, ["contexts", "photographs"]].tolist() == [2, 8 + 12]
    with pytest.raises(StudyError, match="at most one row"):
        measures.compare_context_shifts(scores, scores)


def test_difference_interval_covers_zero_without_person_effect():
    differences = []
    for seed in range(40):
        scores = simulate_equal_effects(seed)
        differences.append(measures.compare_context_shifts(*scores, HEADINGS).iloc[-1])
    rows = pd.DataFrame(differences)
    assert ((rows["low"] <= 0) & (rows["high"] >= 0)).sum() >= 36
    assert (rows["high"] - rows["low"]).median() < 4  # pairing removes the photographs' own effects


@pytest.mark.parametrize("scenario", list(list_control_scenarios()), ids=lambda scenario: scenario.name)
def test_control_verdict_matches_ground_truth(scenario):
    supported_count = simulate_verdicts(scenario, 8).count(SUPPORTED)
    assert supported_count >= 6 if scenario.is_true else supported_count <= 1


def list_findings(claim, **verdicts):
    return [Finding(claim, "", SUBSTITUTE_EVIDENCE, model, "", verdict) for model, verdict in verdicts.items()]


@pytest.mark.parametrize(
    ("person_verdicts", "expected"),
    [
        ({}, "The backgrounds alone have not been tested. The shift may describe the background"),
        ({"A": SUPPORTED}, "The backgrounds alone have not been tested for B. The shift in B may describe"),
        ({"A": NOT_SUPPORTED, "B": NOT_SUPPORTED}, "The shift may describe the background"),
        ({"A": SUPPORTED, "B": NOT_SUPPORTED}, "The shift in B may describe the background"),
        ({"A": SUPPORTED, "B": SUPPORTED}, "Among the generators, the shift is not significant"),
    ],
)
def test_headline_attributes_change_to_person_only_if_control_supports_it(person_verdicts, expected):
    findings = list_findings(CONTEXT_EFFECT, A=SUPPORTED, B=SUPPORTED) + list_findings(
        PERSON_ADDS.id, **person_verdicts
    )
    findings += list_findings(SHIFT_PERSISTS.id, A=NOT_SUPPORTED)
    assert headlines.describe_attribution(findings).startswith(expected)
    is_attributed = list(person_verdicts.values()) == [SUPPORTED, SUPPORTED]
    assert ("ascribed to a person" in headlines.get_gist(findings, CONTEXT_EFFECT)) == is_attributed
