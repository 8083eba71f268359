"""Device selection, weight placement and out-of-memory handling."""

import os
from pathlib import Path

import pytest
import torch
import transformers
from conftest import create_image_references, create_set_dataset, load_model, write_study
from model_helpers import resolve_source
from test_generators import GREEDY, create_requests, generate_reference_responses, generate_responses

from vlm_culture.errors import StudyError
from vlm_culture.models import generator as generator_module
from vlm_culture.models import loading
from vlm_culture.models.runtime import BatchRunner, select_device

CUDA = torch.device("cuda")
requires_no_gpu = pytest.mark.skipif(torch.cuda.is_available() or torch.backends.mps.is_available(), reason="has a GPU")


def mock_nvidia_smi(monkeypatch, driver_output):
    """Put a fake nvidia-smi first on PATH."""
    Path("nvidia-smi").write_text(f"#!/bin/sh\necho '{driver_output}'\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@requires_no_gpu
@pytest.mark.parametrize("driver_output", ["GPU 0: NVIDIA A10 (UUID: GPU-1)", "NVML: Driver/library version mismatch"])
def test_unusable_gpu_is_an_error_unless_cpu_is_requested(monkeypatch, driver_output):
    mock_nvidia_smi(monkeypatch, driver_output)
    with pytest.raises(StudyError, match="cannot use this machine's GPU.*VLM_CULTURE_DEVICE=cpu"):
        select_device()
    for name, value in [("VLM_CULTURE_DEVICE", "CPU"), ("CUDA_VISIBLE_DEVICES", "")]:
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert select_device().type == "cpu"


@requires_no_gpu
def test_machine_without_gpu_uses_cpu_unless_gpu_is_requested(monkeypatch):
    mock_nvidia_smi(monkeypatch, "No devices found.")
    assert select_device().type == "cpu"
    for name, message in [("cuda", "cannot use"), ("mps", "cannot use"), ("cudda", "Did you mean 'cuda'")]:
        monkeypatch.setenv("VLM_CULTURE_DEVICE", name)
        with pytest.raises(StudyError, match=message):
            select_device()


def mock_gpus(monkeypatch, *free_bytes):
    monkeypatch.setattr(generator_module, "select_device", lambda: CUDA)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Mock GPU")
    monkeypatch.setattr(generator_module, "get_max_memory", lambda: {**dict(enumerate(free_bytes)), "cpu": 200e9})


def test_dry_run_reports_offloading_of_7b_model_on_24_gb_gpu(monkeypatch, command):
    config = transformers.LlavaConfig(architectures=["LlavaForConditionalGeneration"])
    config.save_pretrained("llava")  # its default sizes are those of LLaVA-1.5 7B
    Path("llava/model.safetensors").touch()
    create_set_dataset(Path("sets"))
    models = [{"source": "llava", "name": precision, "precision": precision} for precision in ("float32", "bfloat16")]
    study = write_study(models=models, values={"dataset": {"images": "sets"}})
    mock_gpus(monkeypatch, 24e9)
    status, table, warnings = command("measure", study, "--dry-run")
    assert status == 0, warnings
    assert "Mock GPU, 6.7 GB offloaded, float32" in table and "Mock GPU, bfloat16" in table  # 7.06e9 * 4 - 0.9 * 24e9
    assert warnings.count("does not fit the GPU") == 1 and "precision: bfloat16" in warnings

    mock_gpus(monkeypatch, 24e9, 24e9)
    assert generator_module.predict_device_name(resolve_source("llava")) == "Mock GPU x 2"
    assert generator_module.choose_device_map(resolve_source("llava"), CUDA)["device_map"] == "auto"
    assert generator_module.choose_device_map(resolve_source("llava", precision="bfloat16"), CUDA) == {
        "device_map": {"": 0}
    }


@pytest.mark.filterwarnings("ignore:The following device_map keys")
def test_offloaded_generator_warns_and_generates_the_same_text(tiny_model, monkeypatch, capsys):
    directory, requests = tiny_model("llava-next"), create_requests(create_image_references(2))
    layers = {"model.language_model.layers.0": "cpu", "model.language_model.layers.1": "disk"}
    cpu_modules = ["vision_tower", "multi_modal_projector", "image_newline"]
    cpu_modules += [f"language_model.{name}" for name in ("embed_tokens", "norm", "rotary_emb")]
    device_map = layers | {f"model.{name}": "cpu" for name in cpu_modules} | {"lm_head": "cpu"}
    monkeypatch.setattr(
        generator_module, "choose_device_map", lambda *_: {"device_map": device_map, "offload_folder": "offload"}
    )
    monkeypatch.setenv("VLM_CULTURE_DEVICE", "cpu")
    monkeypatch.setattr(loading, "_cache", [])
    generator = load_model(directory)
    assert generator.device_name.endswith("GB offloaded") and "does not fit the GPU" in capsys.readouterr().err
    assert generator.use_prefix_cache and generate_responses(
        generator, requests, GREEDY
    ) == generate_reference_responses(directory, requests)


@pytest.mark.parametrize("allocate", [lambda size: torch.empty(size, dtype=torch.uint8), bytearray])
def test_batch_size_is_halved_on_out_of_memory_error(allocate):
    def process_batch(batch):
        allocate(2**60 if len(batch) > 2 else 1)
        return list(batch)

    assert list(BatchRunner(8).map_batches(process_batch, range(5))) == [[0, 1], [2, 3], [4]]
    with pytest.raises(StudyError, match="on a single item"):
        list(BatchRunner(8).map_batches(lambda batch: allocate(2**60), range(5)))
    with pytest.raises(RuntimeError, match="must match"):
        list(BatchRunner(8).map_batches(lambda batch: torch.ones(2) + torch.ones(3), range(5)))
