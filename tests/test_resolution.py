"""Resolution of model entries to content hashes, commits and names."""

import hashlib
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from model_helpers import (
    FIRST_COMMIT,
    SECOND_COMMIT,
    add_to_hub_cache,
    build_model_spec,
    create_manifest,
    embed_texts,
    enable_offline_mode,
    resolve_source,
    write_format_1_record,
)
from safetensors.torch import load_file, save

from vlm_culture import Audit
from vlm_culture.errors import StudyError
from vlm_culture.models import checkpoints, loading
from vlm_culture.models.loading import load_model
from vlm_culture.models.settings import Model, disambiguate_names, get_public_name
from vlm_culture.store import compute_hash


@pytest.fixture(autouse=True)
def offline_mode(monkeypatch):
    enable_offline_mode(monkeypatch)
    loading._cache.clear()


@pytest.fixture
def clip(tiny_model):
    return tiny_model("clip")


def hash_file_contents(*files):
    return compute_hash([hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in files])


def create_project(name, content=None):
    Path(name).mkdir()
    if content:
        Path(name, "best.pt").write_text(content)
    return name


def test_missing_file_ignores_records_of_other_projects(clip):
    options = {"architecture": str(clip)}
    resolve_source("best.pt", directory=create_project("one", "weights"), **options)
    with pytest.raises(StudyError, match="does not exist"):
        resolve_source("best.pt", directory=create_project("two"), **options)

    expected = hash_file_contents("one/best.pt")
    resolve_source("best.pt", directory=create_project("three", "other weights"), **options)
    Path("one/best.pt").unlink()
    manifest = create_manifest()
    assert resolve_source("best.pt", manifest, "one", **options).versions["source"] == expected
    (notice,) = manifest.notices
    assert "'best.pt' is missing" in notice and "/" not in notice


def test_copied_store_resolves_only_the_same_study(clip):
    for run in ("run1", "run2"):
        shutil.copytree(clip, f"cluster/{run}/final")
    entries = disambiguate_names([Model(source=f"{run}/final", folder=Path("cluster")) for run in ("run1", "run2")])
    cluster_models = [resolve_source(entry.source, directory="cluster", name=entry.name) for entry in entries]
    shutil.copytree("store", "laptop/store")
    manifest = create_manifest("laptop/store")
    laptop_models = [resolve_source(entry.source, manifest, "laptop") for entry in entries]
    assert [model.name for model in laptop_models] == ["final (run1)", "final (run2)"] and len(manifest.notices) == 2
    assert [(model.spec, model.identity) for model in laptop_models] == [
        (model.spec, "final") for model in cluster_models
    ]
    with pytest.raises(StudyError, match="did not serve it"):
        resolve_source("run1/final", create_manifest("laptop/store", "another study"), "laptop")


@pytest.mark.parametrize("directory", ["cluster", "laptop"])
def test_format_1_record_resolves_missing_directory(directory):
    write_format_1_record({"source": "runs/final"}, {"source": "c" * 32}, "transformers", "cluster")
    manifest = create_manifest()
    model = resolve_source("runs/final", manifest, directory)
    assert (
        model.spec == build_model_spec("transformers", source="c" * 32) and "/" not in model.name + manifest.notices[0]
    )


@pytest.mark.parametrize("format_1", [False, True])
def test_hub_id_has_priority_over_missing_directory(clip, tiny_model, format_1):
    add_to_hub_cache("owner/model", FIRST_COMMIT, tiny_model("siglip"))
    if format_1:
        write_format_1_record({"source": "owner/model"}, {"source": "c" * 32}, "transformers")
    else:
        shutil.copytree(clip, "owner/model")
        tuned = resolve_source("owner/model")
        assert (tuned.name, tuned.identity) == ("model", "model")
        shutil.rmtree("owner")
    for directory in (".", create_project("other")):
        model = resolve_source("owner/model", directory=directory)
        assert (model.name, model.versions) == ("owner/model", {"source": f"owner/model@{FIRST_COMMIT}"})


def test_only_recorded_hub_model_keeps_its_commit(clip):
    add_to_hub_cache("owner/model", FIRST_COMMIT, clip)
    for store in ("recorded", "store"):
        resolve_source("owner/model", create_manifest(store))
    add_to_hub_cache("owner/model", SECOND_COMMIT, clip)
    assert resolve_source("owner/model").versions["source"] == f"owner/model@{SECOND_COMMIT}"
    layered_manifest = create_manifest(recorded=["recorded"])
    assert resolve_source("owner/model", layered_manifest).versions["source"] == f"owner/model@{FIRST_COMMIT}"
    Path("best.pt").write_text("weights")
    assert (
        resolve_source("best.pt", layered_manifest, architecture="owner/model").versions["architecture"]
        == f"owner/model@{FIRST_COMMIT}"
    )
    assert not layered_manifest.notices


def test_resolution_works_without_writable_store(clip):
    Path("store").write_text("a file, so that nothing can be written below it even by root")
    add_to_hub_cache("owner/model", FIRST_COMMIT, clip)
    assert resolve_source("owner/model").loader == resolve_source(clip).loader == "transformers"


def test_complete_read_only_store_works_for_another_project(clip, faces, monkeypatch):
    options = {"models": [clip], "images": faces, "traits": "kind", "store": Path("store").resolve()}
    expected = Audit(**options).table("retrieval")

    def raise_permission_error(*_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("vlm_culture.store.shards.write_shard", raise_permission_error)
    monkeypatch.chdir(create_project("other"))
    assert Audit(**options, measure=False).table("retrieval").equals(expected)


def test_model_cached_by_transformers_loads_offline(clip):
    snapshot = add_to_hub_cache("owner/model", FIRST_COMMIT, clip)
    model = resolve_source("owner/model")
    assert model.get_download_size() == 0
    np.testing.assert_array_equal(embed_texts(load_model(model)), embed_texts(load_model(resolve_source(clip))))
    (snapshot / "model.safetensors").unlink()
    with pytest.raises(StudyError, match="HF_HUB_OFFLINE is set"):
        load_model(model)


def overwrite_weights(file):
    """Overwrite the file in place with different weights, as training does."""
    content = save({name: weight.flip(0) if weight.ndim else weight for name, weight in load_file(file).items()})
    with open(file, "r+b") as output_file:
        output_file.write(content)
        output_file.truncate()


@pytest.mark.parametrize("component", ["source", "architecture", "adapter"])
def test_component_rewritten_after_hashing_is_rejected(clip, component):
    import peft
    import transformers

    shutil.copytree(clip, "base")
    shutil.copy(clip / "model.safetensors", "best.safetensors")
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(transformers.CLIPModel.from_pretrained(clip), lora).save_pretrained("lora")
    worker_model = pickle.loads(pickle.dumps(resolve_source("best.safetensors", architecture="base", adapter="lora")))
    files = {"source": "best", "architecture": "base/model", "adapter": "lora/adapter_model"}
    overwrite_weights(f"{files[component]}.safetensors")
    with pytest.raises(StudyError, match="rewritten during this run"):
        load_model(worker_model)


def test_checkpoint_rewritten_during_loading_is_rejected(clip, monkeypatch):
    shutil.copy(clip / "model.safetensors", "best.safetensors")

    def overwrite_and_load(path):
        overwrite_weights(path)
        return load_file(path)

    monkeypatch.setattr(checkpoints, "load_file", overwrite_and_load)
    with pytest.raises(StudyError, match="rewritten during this run"):
        load_model(resolve_source("best.safetensors", architecture=str(clip)))


def test_identical_copy_loads_and_loaded_weights_survive_overwrite(clip):
    expected = embed_texts(load_model(resolve_source(clip)))
    shutil.copytree(clip, "model")
    model = resolve_source("model")
    shutil.rmtree("model")
    shutil.copytree(clip, "model")
    encoder = load_model(model)
    overwrite_weights("model/model.safetensors")
    np.testing.assert_array_equal(embed_texts(encoder), expected)


def test_directory_hash_covers_loaded_files(clip):
    shutil.copytree(clip, "flat")
    shutil.copytree(clip, "flat/checkpoint-10")
    assert resolve_source("flat").versions["source"] == hash_file_contents(*sorted(clip.iterdir()))

    shutil.copytree(clip, "nested/0_CLIPModel")
    modules = [{"path": "0_CLIPModel", "type": "sentence_transformers.models.CLIPModel"}]
    Path("nested/modules.json").write_text(json.dumps(modules))
    before = resolve_source("nested")
    np.testing.assert_array_equal(embed_texts(load_model(before)), embed_texts(load_model(resolve_source(clip))))
    overwrite_weights("nested/0_CLIPModel/model.safetensors")
    assert resolve_source("nested").spec != before.spec

    modules.append({"path": "1_Dense", "type": "sentence_transformers.models.Dense"})
    Path("nested/modules.json").write_text(json.dumps(modules))
    with pytest.raises(StudyError, match="unsupported sentence-transformers module"):
        resolve_source("nested")


def test_corrupt_config_and_unknown_user_raise_specific_errors(clip):
    shutil.copytree(clip, "model")
    Path("model/config.json").write_bytes((clip / "config.json").read_bytes()[:50])
    with pytest.raises(StudyError, match="config.json is truncated or corrupt. Copy"):
        resolve_source("model")
    with pytest.raises(StudyError, match="no such user. Use an absolute path"):
        resolve_source("~no-such-user/model")
    with pytest.raises(StudyError, match="does not exist"):
        resolve_source("~nobody/model")


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("/scratch/ada/tuned/", "tuned"),
        ("C:\\Users\\ada\\tuned", "tuned"),
        ("C:/tuned", "tuned"),
        ("\\\\ada\\share\\tuned", "tuned"),
        ("./tuned", "tuned"),
        ("../tuned", "tuned"),
        ("~/tuned", "tuned"),
        ("~ada", "model"),
        ("home/ada/tuned", "tuned"),
        ("ada/tuned.gguf", "tuned.gguf"),
        ("s3://ada/tuned?key=ada", "tuned"),
        ("http://ada.example:8000", "model"),
        ("ada.example:8000/tuned", "tuned"),
        ("allenai/Molmo-7B-D-0924", "allenai/Molmo-7B-D-0924"),
        ("library/llava:7b", "library/llava:7b"),
        ("CLIP ViT-B/32", "CLIP ViT-B/32"),
        ("gpt-5.4", "gpt-5.4"),
    ],
)
def test_served_path_is_not_published(text, name):
    model = resolve_source("http://127.0.0.1:1/v1", served_as=text, revision="r1")
    assert get_public_name(text) == model.name == model.identity == name
    assert model.versions == {"source": f"{name} r1"}
    assert model.spec == build_model_spec("server", source=f"{text} r1")


def test_names_versions_and_shards_contain_no_paths(clip):
    shutil.copytree(clip, "secret/base")
    shutil.copytree(clip, "secret/lora")
    torch.save({}, "secret/best.pt")
    models = [
        resolve_source("secret/base"),
        resolve_source("secret/base", adapter="secret/lora"),
        resolve_source("secret/best.pt", architecture=str(Path("secret/base").resolve())),
    ]
    assert [model.name for model in models] == ["base", "base + lora", "best.pt"]
    assert "secret" not in str([model.versions for model in models])
    shards = list(Path("store").rglob("*.parquet"))
    assert shards and not any(b"secret" in shard.read_bytes() for shard in shards)


def test_identity_ignores_display_name(clip):
    add_to_hub_cache("owner/model", FIRST_COMMIT, clip)
    shutil.copytree(clip, "runs/lora")
    Path("runs/best.pt").write_text("weights")
    assert resolve_source("owner/model", name="BLIP-2").identity == "owner/model"
    assert resolve_source("owner/model", name="BLIP-2", adapter="runs/lora").identity == "owner/model + lora"
    assert resolve_source("runs/best.pt", name="BLIP-2", architecture="owner/model").identity == "best.pt"
    add_to_hub_cache("laion/CLIP-ViT-B-32-laion2B-s34B-b79K", FIRST_COMMIT, clip)
    assert resolve_source("open_clip:ViT-B-32/laion2b_s34b_b79k").identity == "laion/CLIP-ViT-B-32-laion2B-s34B-b79K"


@pytest.mark.parametrize(
    ("sources", "names"),
    [
        (["/u/run1/out/best.pt", "/u/run2/out/best.pt", "last.pt"], ["best.pt (run1)", "best.pt (run2)", "last.pt"]),
        (["best.pt", "old/best.pt"], ["best.pt", "best.pt (old)"]),
        (["a/x/best.pt", "a/y/best.pt", "b/x/best.pt"], ["best.pt (1)", "best.pt (2)", "best.pt (3)"]),
        (["best.pt", "best.pt"], ["best.pt", "best.pt"]),
        (["alice/clip", "bob/clip"], ["alice/clip", "bob/clip"]),
    ],
)
def test_duplicate_names_are_disambiguated(sources, names):
    entries = disambiguate_names([Model(source=source) for source in sources])
    assert [entry.label for entry in entries] == names
    assert disambiguate_names(entries) == entries


def test_adapters_are_disambiguated_and_baseline_accepts_source():
    adapter_entries = disambiguate_names(
        [Model(source="owner/model", adapter=f"{run}/lora") for run in ("run1", "run2")]
    )
    assert [entry.label for entry in adapter_entries] == ["owner/model + lora (run1)", "owner/model + lora (run2)"]
    entries = disambiguate_names([Model(source="run1/best.pt"), Model(source="run2/best.pt", baseline="run1/best.pt")])
    assert entries[1].baseline == "best.pt (run1)"
