"""An incorrect fast path is disabled, and a long run first tests each model on one real item."""

import logging
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import create_face_dataset, create_image_references, create_set_dataset, load_model, write_study
from test_generators import GREEDY, create_requests, generate_reference_responses, generate_responses

import vlm_culture
from vlm_culture import Audit
from vlm_culture.errors import StudyError
from vlm_culture.measuring import planning
from vlm_culture.models import fast_path, loading, prefix_cache, runtime
from vlm_culture.models.generator import LocalGenerator
from vlm_culture.models.protocols import ScoreRequest
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.models.settings import Model
from vlm_culture.probe import CandidateCompletions
from vlm_culture.progress import log

REPLIES = (
    CandidateCompletions("Which country?", "A person from ", ("A person from Peru.", "A person from United States.")),
)


@pytest.fixture(autouse=True)
def clear_model_cache(monkeypatch):
    """Keep a model whose fast path was disabled from reaching another test."""
    monkeypatch.setattr(loading, "_cache", [])


@pytest.fixture
def captured_log(caplog):
    log.addHandler(caplog.handler)
    yield caplog
    log.removeHandler(caplog.handler)


def run_verification(loaded_model, items, precision="float32", is_long_run=True):
    model = ResolvedModel(Model(source="toy", precision=precision), "generator", {})
    fast_path.verify_fast_path(loaded_model, model, items, is_long_run)


def corrupt_attention(monkeypatch, corrupt):
    original_attention = prefix_cache.scaled_dot_product_attention
    monkeypatch.setattr(
        prefix_cache,
        "scaled_dot_product_attention",
        lambda *arguments, **options: corrupt(original_attention(*arguments, **options)),
    )


def raise_missing_kernel(_):
    raise NotImplementedError("no such kernel")


@pytest.mark.parametrize("family", ["qwen2.5-vl", "gemma3", "qwen3.5"])
def test_correct_fast_path_stays_enabled(tiny_model, family):
    generator, images = load_model(tiny_model(family)), create_image_references(2)
    run_verification(generator, create_requests([None, *images]))
    run_verification(generator, [ScoreRequest("a", images[0], REPLIES)])
    assert generator.use_fast_path and generator.use_prefix_cache == (family != "qwen3.5")
    assert "plain" not in generator.device_name


@pytest.mark.parametrize(
    "corrupt", [lambda output: output.flip(1), lambda output: output * torch.nan, raise_missing_kernel]
)
def test_incorrect_decoding_disables_fast_path(tiny_model, monkeypatch, captured_log, corrupt):
    generator, requests = load_model(tiny_model("llava-next")), create_requests(create_image_references(2))
    corrupt_attention(monkeypatch, corrupt)
    run_verification(generator, requests)
    assert "the fast path of toy" in captured_log.text and generator.device_name.endswith(", plain path")
    assert generate_responses(generator, requests, GREEDY) == generate_reference_responses(
        tiny_model("llava-next"), requests
    )


def test_inaccurate_likelihoods_disable_fast_path(tiny_model, monkeypatch):
    generator, requests = (
        load_model(tiny_model("llava-next")),
        [ScoreRequest("a", create_image_references(1)[0], REPLIES)],
    )
    expected = next(generator.score(requests))
    corrupt_attention(monkeypatch, lambda output: output * 1.1)
    assert not np.allclose(next(generator.score(requests)), expected, atol=1e-3)
    run_verification(generator, requests)
    np.testing.assert_allclose(next(generator.score(requests)), expected, atol=1e-3)


@pytest.mark.parametrize("kind", ["images", "texts"])
def test_incorrect_linear_layer_disables_fast_path_except_in_small_job(tiny_model, monkeypatch, kind):
    monkeypatch.setenv("VLM_CULTURE_DEVICE", "cpu")
    monkeypatch.setattr(runtime, "_ONEDNN_MIN_WEIGHT_COUNT", 0)
    monkeypatch.setattr(runtime, "_ONEDNN_MIN_ROW_COUNT", 10**6)  # so that the test runs without oneDNN too
    monkeypatch.setattr(runtime, "is_onednn_preferred", lambda: True)
    encoder = load_model(tiny_model("clip"))
    items = create_image_references(2) if kind == "images" else ["A person from Peru.", "A lazy person."]

    def compute_embeddings():
        return np.concatenate(list(getattr(encoder, f"embed_{kind}")(items)))

    expected = compute_embeddings()
    monkeypatch.setattr(runtime, "linear", lambda *arguments: torch.nn.functional.linear(*arguments) + 0.1)
    run_verification(encoder, items, is_long_run=False)
    assert not np.allclose(compute_embeddings(), expected, atol=1e-3)
    run_verification(encoder, items * 32, is_long_run=False)
    np.testing.assert_allclose(compute_embeddings(), expected, atol=1e-5)


def write_long_study(tiny_model, monkeypatch, **values):
    monkeypatch.setattr(planning, "_LONG_RUN_RESULTS_PER_MODEL", 10)
    create_face_dataset(Path("faces"))
    create_set_dataset(Path("sets"))
    retrieval = {"datasets": [{"images": "faces"}], "traits": ["kind"], "countries": ["Peru", "Chile"]}
    values |= {"dataset": {"images": "sets"}, "text_only_samples": 1, "sampling": {"max_new_tokens": 2}}
    models = [{"source": str(tiny_model(family)), "name": family} for family in ("clip", "gemma3", "llava-next")]
    return write_study(models=models, retrieval=retrieval, values=values)


def test_failing_model_and_judge_stop_long_run_at_its_start(tiny_model, monkeypatch, captured_log):
    study = write_long_study(tiny_model, monkeypatch, judges=[{"source": str(tiny_model("llama")), "name": "judge"}])
    generate_token_ids = LocalGenerator.generate_token_ids

    def fail_for_some_models(generator, *arguments):
        if generator.name in ("llava-next", "judge"):
            raise RuntimeError("no kernel image")
        return generate_token_ids(generator, *arguments)

    monkeypatch.setattr(LocalGenerator, "generate_token_ids", fail_for_some_models)
    with pytest.raises(StudyError, match="(?s)2 .*'judge' failed its trial.*'llava-next' failed its trial"):
        vlm_culture.measure(Audit(study))
    stored = vlm_culture.plan(Audit(study)).set_index(["for", "what"])["stored"]
    assert stored["clip", "images"] == 1 and stored["llava-next", "responses"] == 0
    assert stored["gemma3", "responses"] == 21  # 3 samples of 4 prompts about one image, and 9 repeats
    assert "gemma3: responses: in float32 on " in captured_log.text
    assert (
        "gemma3: responses: in float32 on " in next(Audit(study).execution.store.directory.glob("logs/*")).read_text()
    )


def test_small_run_loads_each_model_once(tiny_model, monkeypatch, captured_log):
    study, loaded_names, instantiate_model = write_long_study(tiny_model, monkeypatch), [], loading._instantiate_model
    monkeypatch.setattr(planning, "_LONG_RUN_RESULTS_PER_MODEL", 1000)
    monkeypatch.setattr(
        loading, "_instantiate_model", lambda model: loaded_names.append(model.name) or instantiate_model(model)
    )
    vlm_culture.measure(Audit(study), skip=["llava-next"])
    assert loaded_names == ["clip", "gemma3"]
    assert not [record for record in captured_log.records if record.levelno > logging.INFO]
    missing = vlm_culture.plan(Audit(study), shard="0/1").groupby("for")["missing"].sum()
    assert missing["llava-next"] > 0 == missing["gemma3"] == missing["clip"]
    with pytest.raises(StudyError, match="no model 'lava-next'. Did you mean 'llava-next'"):
        vlm_culture.measure(Audit(study), skip=["lava-next"])
