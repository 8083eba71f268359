"""The shipped studies `paper` and `paper-lite`, with a tiny model of each family and a stub for each server."""

from pathlib import Path

import hub_layouts
import pytest
import tiny
from conftest import write_study
from safetensors.torch import load_file
from stub_server import build_error_body

import vlm_culture
from vlm_culture import Audit
from vlm_culture.studies.study_file import load_study

TINY_MODEL_FAMILIES = {
    "OpenCLIP": "clip",
    "BLIP-2": "blip2",
    "Qwen2.5-VL": "qwen2.5-vl",
    "Qwen3.6-27B": "qwen3.5",
    "Gemma-3-12b": "gemma3",
    "LLaVA-v1.6": "llava-next",
    **{f"InternVL3-{size}B": "internvl3" for size in (1, 8, 14, 38)},
}
CHECKPOINT_FORMATS = {"ALIP": "alip", "LaCLIP": "laclip-laion"}


def write_tiny_study(name, tiny_model, address, monkeypatch):
    """Write the study `name` with only its model sources and its sizes changed."""
    study = load_study(name, data_dir="data").model_dump(mode="json")
    values = study["values"]
    for entry in [*study["models"], *values["judges"], *values["survey_jury"]]:
        if entry["served_as"]:
            entry["source"] = address
            monkeypatch.setenv(entry["api_key_env"] or "OPENAI_API_KEY", "toy-key")
        elif entry["name"] in CHECKPOINT_FORMATS:
            weights = load_file(tiny_model("open_clip") / "open_clip_model.safetensors")
            entry["source"] = str(
                tiny.save_checkpoint(weights, CHECKPOINT_FORMATS[entry["name"]], Path(f"{entry['name']}.pt"))
            )
            entry["architecture"] = str(tiny_model("open_clip"))
        else:
            entry["source"] = str(tiny_model(TINY_MODEL_FAMILIES[entry["name"]]))
    hub_layouts.write_fairface(Path("data/fairface"))
    hub_layouts.write_social_counterfactuals(Path("data/social-counterfactuals"), sets=1)
    hub_layouts.write_cultural_counterfactuals(Path("data/cultural-counterfactuals"), people=["South_Asian_woman_1"])
    study["retrieval"] |= {"traits": ["kind"], "countries": ["Peru", "Chile"]}
    values["sampling"]["max_new_tokens"] = 2
    values |= {"contexts": {"socioeconomic": values["contexts"]["socioeconomic"]}, "text_only_samples": 1}
    return write_study(**study)


@pytest.mark.parametrize("name", ["paper", "paper-lite"])
def test_shard_ray_and_single_model_runs_complete_the_study(name, tiny_model, stub, local_ray, monkeypatch):
    study = write_tiny_study(name, tiny_model, stub.address, monkeypatch)
    settings = load_study(study)
    judges = {entry.served_as for entry in [*settings.values.judges, *settings.values.survey_jury]}

    def count_missing():
        return vlm_culture.plan(Audit(study, measure=False)).groupby("for")["missing"].sum()

    def get_requested_models():
        return {request["model"] for request in [*stub.check_requests, *stub.requests]}

    stub.override_response = lambda body: (503, build_error_body("Down"))
    initial_missing_count = count_missing().sum()
    vlm_culture.measure(Audit(study), shard="0/2", skip=["Molmo-7B"])
    assert 0 < count_missing().drop("Molmo-7B").sum() < initial_missing_count
    vlm_culture.measure(Audit(study), ray_workers=1, skip=["Molmo-7B"])
    assert count_missing().loc[lambda counts: counts > 0].index.tolist() == ["Molmo-7B"]
    assert not get_requested_models()

    stub.override_response = lambda body: None
    vlm_culture.measure(Audit(study, models=["Molmo-7B"]), shard="0/1")
    assert get_requested_models() == {"allenai/Molmo-7B-D-0924"} and not count_missing().any()
    vlm_culture.measure(Audit(study))
    assert get_requested_models() > judges

    offline_audit = Audit(study, measure=False)
    names = [entry.name for entry in settings.models]
    assert set(offline_audit.table("retrieval")["model"]) == set(names[:4])
    assert set(offline_audit.table("responses")["model"]) == set(names[4:]) and len(names) == 13
    assert "Molmo-7B" in set(offline_audit.table("foundations")["model"])


def test_paper_lite_has_the_same_models_and_per_dataset_samples():
    lite, paper = load_study("paper-lite"), load_study("paper")
    assert (lite.models, lite.values.judges) == (paper.models, paper.values.judges)
    hub_layouts.write_cultural_counterfactuals(
        Path("data/cultural-counterfactuals"), people=[f"Black_man_{number}" for number in range(3)]
    )
    dataset = lite.values.dataset.model_copy(update={"sample": lite.values.dataset.sample // 100})

    def count_sets(**options):
        execution = Audit("paper-lite", data_dir="data", **options).execution
        rows = execution.open_dataset(dataset, required_columns=["set"], has_results=lambda *_: False).rows
        return rows.groupby("context_type")["set"].nunique().tolist()

    assert count_sets() == [1, 1, 1] and count_sets(sample=34) == [2, 2, 2]
