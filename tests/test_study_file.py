"""Parsing of settings from a study file, from command-line options and from papermill parameters."""

import subprocess
import sys
from pathlib import Path

import pytest
from conftest import write_study

from vlm_culture import StudyError, load_study
from vlm_culture.studies.registry import list_builtin_study_names


def load_study_text(text):
    Path("study.yml").write_text(text, encoding="utf-8")
    return load_study("study.yml")


@pytest.mark.parametrize("revision", ["1.10", "007", "1e+5", "2026-01-02", "1:30", "0x10"])
def test_revision_keeps_its_source_text(revision):
    assert load_study_text(f"models:\n- source: a/b\n  revision: {revision}").models[0].revision == revision


def test_request_is_passed_through_and_survives_json_round_trip():
    request = "{generationConfig: {thinking-Budget: 0, topP: 1.50, Stop: [{eachOne: 1.0e-5}]}}"
    study = load_study_text(f"models: [{{Source: 'http://localhost:1/v1', served_as: m, Request: {request}}}]")
    expected = {"generationConfig": {"thinking-Budget": 0, "topP": 1.5, "Stop": [{"eachOne": 1e-5}]}}
    assert study.models[0].request == expected
    assert load_study_text(study.model_dump_json()).model_dump() == study.model_dump()


def test_default_study_survives_json_round_trip():
    study = load_study()
    assert load_study_text(study.model_dump_json()).probes == study.probes and not load_study_text("title: Mine").probes


@pytest.mark.parametrize(
    "text",
    [
        "retrieval: {countries: [Peru], Countries: [Ghana]}",
        "retrieval: {body types: [old], body_types: [young]}",
        "retrieval: {groups: {Nordic: [Norway], nordic: [Sweden]}}",
    ],
)
def test_duplicate_key_in_two_spellings_is_rejected(text):
    with pytest.raises(StudyError, match="given twice"):
        load_study_text(text)


def test_user_defined_key_may_equal_a_setting_name():
    study = load_study_text(
        "probes: {request: {Wordings: '{answer}', Answers: [a, b]}, places: {Wordings: '{answer}', Truth: X}}"
    )
    assert study.probes["request"].answers == ["a", "b"] and study.probes["places"].truth == "x"


@pytest.mark.parametrize("option_text", ['["Peru","NO"]', "['Peru', 'NO']", "[Peru, NO]", "Peru, NO,", '"Peru","NO"'])
def test_list_option_is_parsed_from_text(option_text):
    study = load_study(countries=option_text, models=option_text)
    assert study.retrieval.countries == [model.source for model in study.models] == ["Peru", "NO"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"countries": '["Peru", "Ghana"'}, "check its brackets"),
        ({"models": '["a/b"'}, "check its brackets"),
        ({"store": "~nobody-at-all/store"}, "Use an absolute path"),
        ({"images": "~nobody-at-all/faces"}, "Use an absolute path"),
        ({"sampling": "{temprature: 0}"}, "Did you mean 'temperature'"),
    ],
)
def test_invalid_option_raises_study_error(options, message):
    with pytest.raises(StudyError, match=message):
        load_study(**options)


def test_sampling_seed_and_wordings_options_override_the_file():
    study = load_study(sampling='{"temperature": 0}', seed=3, wordings="Look, a {trait} man of {country}.")
    assert (study.values.sampling.temperature, study.values.sampling.top_k, study.seed) == (0, 50, 3)
    assert study.retrieval.wordings == ["Look, a {trait} man of {country}."]


def test_checkpoints_with_equal_file_names_get_distinct_labels():
    study = load_study(models=["run1/best.pt", "run2/best.pt"], architecture="ViT-B-32/scratch")
    assert [model.label for model in study.models] == ["best.pt (run1)", "best.pt (run2)"]


def test_study_names_limits_the_imported_studies():
    program = (
        "import sys; from vlm_culture import Audit; "
        "Audit(only='probes', study_names=['probes']).list_active_studies(); "
        "print(*sys.modules)"
    )
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert [name for name in list_builtin_study_names() if f"vlm_culture.studies.{name}" in modules] == ["probes"]


def test_study_names_still_rejects_unknown_keys():
    with pytest.raises(StudyError, match="unknown setting 'retreival'"):
        load_study(write_study(retreival={}), study_names=["probes"])
    with pytest.raises(StudyError, match="unknown setting 'porbes'.*probes"):
        load_study(write_study(porbes={}), study_names=["probes"])
    with pytest.raises(StudyError, match="no built-in study 'probe'.*probes"):
        load_study(study_names=["probe"])
