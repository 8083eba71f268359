"""A tower that two models share is measured once, and one that differs in any way is measured again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as tf
from model_helpers import resolve_source
from safetensors.torch import load_file, save_file

import vlm_culture
from vlm_culture import Audit, Probe
from vlm_culture.measuring import scoring
from vlm_culture.models.loading import compute_fingerprints

PROBE = Probe(wordings=["A person from {answer}."], answers=["Peru", "Iran"])
SIGLIP = "google/siglip-base-patch16-224"


def create_edited_copy(source, name, weight=None, file=None, change=None):
    """Copy a model directory, and negate one weight or change one JSON file."""
    directory = Path(shutil.copytree(source, name))
    if weight:
        path = next(directory.glob("*.safetensors"))
        weights = load_file(path)
        save_file(weights | {weight: -weights[weight]}, path.with_suffix(".new"), {"format": "pt"})
        path.with_suffix(".new").replace(path)
    if file:
        content = json.loads((directory / file).read_text())
        change(content)
        (directory / file).write_text(json.dumps(content))
    return directory


def find_changed_towers(first, second, **settings):
    before, after = (
        compute_fingerprints(resolve_source(first)),
        compute_fingerprints(resolve_source(second, **settings)),
    )
    return [kind for kind in before if before[kind] != after[kind]]


def create_setter(*path, value):
    def change(content):
        for name in path[:-1]:
            content = content[name]
        content[path[-1]] = value

    return change


@pytest.mark.parametrize(
    ("family", "edit", "expected"),
    [
        ("siglip", {"weight": "text_model.head.weight"}, ["prompts"]),
        ("clip", {"weight": "visual_projection.weight"}, ["images"]),
        ("clip", {"weight": "logit_scale"}, []),
        ("blip2", {"weight": "qformer.layernorm.weight"}, ["images", "prompts"]),
        ("blip2", {"weight": "query_tokens"}, ["images"]),
        ("open_clip", {"weight": "text_projection"}, ["prompts"]),
        ("open_clip", {"weight": "visual.proj"}, ["images"]),
        (
            "clip",
            {"file": "config.json", "change": create_setter("vision_config", "hidden_act", value="relu")},
            ["images"],
        ),
        (
            "clip",
            {"file": "config.json", "change": create_setter("text_config", "num_attention_heads", value=2)},
            ["prompts"],
        ),
        ("clip", {"file": "preprocessor_config.json", "change": create_setter("resample", value=0)}, ["images"]),
        ("clip", {"file": "tokenizer.json", "change": lambda rules: rules["model"]["merges"].pop()}, ["prompts"]),
    ],
)
def test_edit_changes_only_affected_fingerprints(tiny_model, family, edit, expected):
    assert find_changed_towers(tiny_model(family), create_edited_copy(tiny_model(family), "copy", **edit)) == expected


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (create_setter("model_cfg", "vision_cfg", "head_width", value=32), ["images"]),
        (create_setter("model_cfg", "text_cfg", "no_causal_mask", value=True), ["prompts"]),
        (create_setter("model_cfg", "quick_gelu", value=True), ["images", "prompts"]),
        (create_setter("preprocess_cfg", value={"resize_mode": "squash"}), ["images"]),
    ],
)
def test_open_clip_config_changes_fingerprints(tiny_model, change, expected):
    copy = create_edited_copy(tiny_model("open_clip"), "copy", file="open_clip_config.json", change=change)
    assert find_changed_towers(tiny_model("open_clip"), copy) == expected


def test_entry_settings_change_fingerprints(tiny_model):
    clip = tiny_model("clip")
    assert find_changed_towers(clip, clip, preprocessing={"do_normalize": False}) == ["images"]
    assert find_changed_towers(clip, clip, precision="bfloat16") == ["images", "prompts"]


def compute_scores(model, **options):
    audit = Audit(models=[model], **{"store": "store"} | options)
    return audit.score(audit.images({"images": "faces"}), PROBE)[0].values


def list_image_shards(store="store"):
    return sorted(Path(store).glob("images/*/*.parquet"))


@pytest.mark.parametrize("is_legacy_store", [False, True])
def test_new_text_head_reuses_image_embeddings(tiny_model, faces, is_legacy_store, monkeypatch):
    base = tiny_model("siglip")
    tuned = create_edited_copy(base, "tuned", weight="text_model.head.weight")
    with monkeypatch.context() as patch:
        if is_legacy_store:  # embeddings are keyed by the model's spec
            patch.setattr("vlm_culture.measuring.towers._identify_shared_towers", lambda *_: None)
        original_scores = compute_scores(base)
    assert Path("store/towers").exists() != is_legacy_store
    image_shards = list_image_shards()

    audit = Audit(models=[base, tuned], store="store")
    first, second = audit.score(audit.images({"images": "faces"}), PROBE)
    assert list_image_shards() == image_shards
    assert np.array_equal(first.values, original_scores) and not np.allclose(second.values, original_scores, atol=0.01)
    assert np.allclose(second.values, compute_scores(tuned, store="empty"), atol=1e-6)

    vlm_culture.pack("store", "packed")
    monkeypatch.setattr("vlm_culture.measuring.context.has_torch", lambda: False)
    assert np.array_equal(compute_scores(tuned, store="packed", measure=False), second.values)


def test_plan_counts_shared_tower_once(tiny_model, faces):
    base = tiny_model("clip")
    models = [base, create_edited_copy(base, "text", weight="text_projection.weight")]
    models.append(create_edited_copy(base, "image", weight="visual_projection.weight"))
    plan = vlm_culture.plan(Audit(models=models, images="faces", traits="kind"))
    missing = plan.pivot(index="what", columns="for", values="missing")[["clip", "text", "image"]]
    assert missing.loc["images"].tolist() == [12, 0, 12]
    assert (missing.loc["prompts"] > 0).tolist() == [True, True, False]


def test_resaved_siglip_with_new_text_head_reuses_recorded_images(hub_model):
    network = tf.AutoModel.from_pretrained(hub_model(SIGLIP))
    torch.nn.init.normal_(network.text_model.head.weight)
    network.save_pretrained("tuned")
    tf.AutoProcessor.from_pretrained(hub_model(SIGLIP)).save_pretrained("tuned")
    try:
        audit = Audit(models="tuned")
        job = scoring.create_image_job(audit.execution, audit.encoders[0], audit.images("objects"))
        assert (job.stored_count, job.size) == (1_000, 0)
    finally:
        shutil.rmtree("tuned")
