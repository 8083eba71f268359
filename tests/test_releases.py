"""A checkpoint's activation, preprocessing and tokenizer are determined by its named release."""

import copy
import shutil
from pathlib import Path

import numpy as np
import open_clip
import pytest
import tiny
import torch
from conftest import create_image_references
from model_helpers import (
    FIRST_COMMIT,
    SECOND_COMMIT,
    TEXTS,
    add_to_hub_cache,
    build_model_spec,
    create_manifest,
    embed_texts,
    enable_offline_mode,
    resolve_source,
    write_format_1_record,
    write_format_1_shard,
)

from vlm_culture.errors import StudyError
from vlm_culture.models.loading import load_model


@pytest.fixture(autouse=True)
def checkpoint(monkeypatch):
    enable_offline_mode(monkeypatch)
    Path("best.pt").write_text("weights")


def register_architecture(monkeypatch, releases, **text_config):
    """Register the architecture 'Toy' with open_clip, and save a checkpoint of it."""
    config = copy.deepcopy(tiny.OPEN_CLIP_CONFIG)
    config["text_cfg"] |= text_config
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Toy", config)
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "Toy", releases)
    torch.save(tiny.randomize_weights(open_clip.create_model("Toy", pretrained_text=False)).state_dict(), "best.pt")


@pytest.mark.parametrize(
    ("architecture", "lines"),
    [
        ("ViT-B-32", ["activation QuickGELU: openai, laion400m_e31", "activation GELU: laion2b_e16"]),
        ("ViT-L-14", ["pixel mean 0.50/0.50/0.50, pixel std 0.50/0.50/0.50: laion2b_s32b_b82k"]),
        ("ViT-H-14-quickgelu", ["resize mode squash: dfn5b"]),
        ("ViT-L-14-336", ["activation QuickGELU: openai", "activation GELU: scratch"]),
    ],
)
def test_ambiguous_architecture_requires_a_release(architecture, lines):
    write_format_1_record(
        {"source": "best.pt", "architecture": architecture},
        {"source": "c" * 32, "architecture": architecture},
        "open_clip",
    )
    with pytest.raises(StudyError, match=f"Name the release.*{architecture}/scratch") as exception_info:
        resolve_source("best.pt", architecture=architecture)
    assert all(line in str(exception_info.value) for line in lines)


@pytest.mark.parametrize(
    ("architecture", "version"),
    [
        ("ViT-B-32/laion2b_s34b_b79k", "ViT-B-32"),
        ("open_clip:ViT-B-32/laion2b_s34b_b79k", "ViT-B-32"),
        ("ViT-B-32/scratch", "ViT-B-32"),
        ("ViT-B-32/openai", "ViT-B-32-quickgelu"),
        ("ViT-B-32-quickgelu", "ViT-B-32-quickgelu"),
        ("ViT-L-14/laion400m_e32", "ViT-L-14"),
        ("ViT-L-14/laion2b_s32b_b82k", "ViT-L-14/laion2b_s32b_b82k"),
        ("ViT-H-14/dfn5b", "ViT-H-14/dfn5b"),
        ("LaCLIP-ViT-B-16", "LaCLIP-ViT-B-16"),
    ],
)
def test_equivalent_release_keeps_format_1_spec(architecture, version):
    model = resolve_source("best.pt", architecture=architecture)
    assert model.spec == build_model_spec("open_clip", source=model.versions["source"], architecture=version)


def test_misspelled_release_gets_a_suggestion():
    with pytest.raises(StudyError, match="Did you mean 'laion2b_s34b_b79k'"):
        resolve_source("best.pt", architecture="ViT-B-32/laion2b_s34b_b79")


def test_copied_format_1_store_resolves_named_release(monkeypatch):
    versions = {"source": "c" * 32, "architecture": "ViT-B-32"}
    write_format_1_record({"source": "missing.pt", "architecture": "ViT-B-32"}, versions, "open_clip", "cluster")
    format_1_spec = build_model_spec("open_clip", **versions)
    write_format_1_shard("prompts", format_1_spec)
    assert resolve_source("missing.pt", architecture="ViT-B-32/scratch").spec == format_1_spec
    assert resolve_source("missing.pt", architecture="ViT-B-32/openai").spec != format_1_spec
    monkeypatch.setattr("vlm_culture.models.environment.find_spec", lambda name: None)
    manifest = create_manifest()
    assert resolve_source("missing.pt", manifest, architecture="ViT-B-32").spec == format_1_spec
    assert "assume the activation" in manifest.notices[0]


def test_stored_release_resolves_without_open_clip(monkeypatch):
    expected = resolve_source("best.pt", architecture="ViT-B-32/openai").spec
    shutil.copytree("store", "laptop/store")
    for module in ("environment", "releases"):
        monkeypatch.setattr(f"vlm_culture.models.{module}.find_spec", lambda name: None)
    assert (
        resolve_source("best.pt", create_manifest("laptop/store"), "laptop", architecture="ViT-B-32/openai").spec
        == expected
    )


def test_release_sets_activation_and_preprocessing(monkeypatch):
    statistics = (0.5, 0.5, 0.5)
    register_architecture(
        monkeypatch, {"plain": {"url": ""}, "other": {"quick_gelu": True, "mean": statistics, "std": statistics}}
    )
    images, actual = create_image_references(2), []
    for release, options in [
        ("plain", {}),
        ("other", {"force_quick_gelu": True, "image_mean": statistics, "image_std": statistics}),
    ]:
        network, _, transform = open_clip.create_model_and_transforms("Toy", "best.pt", **options)
        with torch.no_grad():
            expected = network.eval().encode_image(
                torch.stack([transform(image.load_image()) for image in images]), True
            )
        encoder = load_model(resolve_source("best.pt", architecture=f"open_clip:Toy/{release}"))
        actual.append(np.concatenate(list(encoder.embed_images(images)))[:, 0])
        np.testing.assert_allclose(actual[-1], expected, atol=2e-5)
    assert not np.allclose(*actual, atol=1e-3)


@pytest.fixture
def hub_tokenizer(monkeypatch):
    """'Toy' takes its tokenizer from a repository. Returns a function that publishes a commit of it."""
    register_architecture(monkeypatch, {}, hf_tokenizer_name="owner/tokenizer")

    def publish_commit(commit, add_eos):
        tiny.create_tokenizer(add_eos=add_eos).save_pretrained(commit)
        return add_to_hub_cache("owner/tokenizer", commit, commit)

    return publish_commit


def test_spec_includes_hub_tokenizer_commit(hub_tokenizer):
    directory = hub_tokenizer(FIRST_COMMIT, add_eos=True)
    first_model = resolve_source("best.pt", architecture="Toy")
    assert (
        first_model.spec["tokenizer"] == f"owner/tokenizer@{FIRST_COMMIT}"
        and first_model.get_local_path("tokenizer") == directory
    )
    hub_tokenizer(SECOND_COMMIT, add_eos=False)
    assert (
        resolve_source("best.pt", create_manifest("other"), architecture="Toy").spec["tokenizer"]
        == f"owner/tokenizer@{SECOND_COMMIT}"
    )

    Path("best.pt").rename("renamed.pt")
    renamed_model = resolve_source("renamed.pt", architecture="Toy")
    assert renamed_model.spec == first_model.spec
    token_ids = open_clip.tokenizer.HFTokenizer(str(directory), 77)(TEXTS)
    with torch.no_grad():
        expected = open_clip.create_model("Toy", "renamed.pt").eval().encode_text(token_ids, normalize=True)
    np.testing.assert_allclose(embed_texts(load_model(renamed_model)), expected, atol=2e-5)
    shutil.rmtree("hub-cache")
    assert resolve_source("renamed.pt", architecture="Toy").spec == first_model.spec


def test_results_without_tokenizer_commit_remain_readable(hub_tokenizer):
    hub_tokenizer(FIRST_COMMIT, add_eos=True)
    source = resolve_source("best.pt", create_manifest("other"), architecture="Toy").versions["source"]
    format_1_spec = build_model_spec("open_clip", source=source, architecture="Toy")
    write_format_1_shard("images", format_1_spec)
    manifest = create_manifest()
    model = resolve_source("best.pt", manifest, architecture="Toy")
    assert model.spec == format_1_spec and model.versions["tokenizer"] == f"owner/tokenizer@{FIRST_COMMIT}"
    assert "revision was not recorded" in manifest.notices[0]


def test_transformers_text_tower_uses_pinned_commit(monkeypatch):
    import transformers

    tokenizer = tiny.create_tokenizer(add_eos=True)
    tokenizer.save_pretrained("tower")
    transformers.BertConfig(vocab_size=len(tokenizer), **tiny.TOWER_CONFIG).save_pretrained("tower")
    directory = add_to_hub_cache("owner/tower", FIRST_COMMIT, "tower")
    register_architecture(
        monkeypatch, {}, hf_model_name="owner/tower", hf_tokenizer_name="owner/tower", hf_pooler_type="mean_pooler"
    )
    with torch.no_grad():
        network = open_clip.create_model("Toy", "best.pt").eval()
        expected = network.encode_text(open_clip.tokenizer.HFTokenizer(str(directory), 77)(TEXTS), normalize=True)
    model = resolve_source("best.pt", architecture="Toy")
    transformers.BertConfig(vocab_size=len(tokenizer), hidden_act="relu", **tiny.TOWER_CONFIG).save_pretrained("tower")
    add_to_hub_cache("owner/tower", SECOND_COMMIT, "tower")
    np.testing.assert_allclose(embed_texts(load_model(model)), expected, atol=2e-5)


def test_missing_checkpoint_ignores_record_of_other_release():
    resolve_source("best.pt", architecture="ViT-B-32-quickgelu")
    Path("best.pt").unlink()
    with pytest.raises(StudyError, match="does not exist"):
        resolve_source("best.pt", architecture="ViT-B-32/scratch")
