"""A modified network is measured with its modifications or is rejected. It never reuses the original's results."""

import copy
import shutil

import numpy as np
import open_clip
import pytest
import torch
import transformers as tf
from conftest import load_model, write_study
from safetensors.torch import load_file, save_file
from test_in_memory import compute_scores, load_components

import vlm_culture
from vlm_culture import Audit, StudyError, from_functions, from_model, scorecard


class CLIPWithHead(tf.CLIPModel):
    def forward(self, **inputs):
        output = super().forward(**inputs)
        output.image_embeds = output.image_embeds.flip(-1)
        output.logits_per_image = output.image_embeds @ output.text_embeds.T
        return output


class CLIPWithLoss(tf.CLIPModel):
    def forward(self, **inputs):
        return super().forward(**inputs, return_loss=True)


class CLIPWithLabels(tf.CLIPModel):
    def forward(self, labels, **inputs):
        return torch.nn.functional.cross_entropy(super().forward(**inputs).logits_per_image, labels)


class OpenClipWithHead(open_clip.CLIP):
    def forward(self, image, text):
        image_features, *other_outputs = super().forward(image, text)
        return image_features.flip(-1), *other_outputs


@pytest.fixture
def clip_components(tiny_model, faces):
    return load_components(tiny_model("clip"))


@pytest.fixture
def study(faces):
    probe = {"dataset": {"images": "faces"}, "wordings": ["{answer}"], "truth": "gender", "by": ["group"]}
    return write_study(only="probes", probes={"gender": probe})


@pytest.mark.parametrize(
    ("family", "subclass"), [("clip", CLIPWithHead), ("clip", CLIPWithLabels), ("open_clip", OpenClipWithHead)]
)
def test_forward_that_the_towers_do_not_reproduce_is_rejected(tiny_model, faces, family, subclass):
    network, *processors = load_components(tiny_model(family))
    network.__class__ = subclass
    with pytest.raises(StudyError, match="forward of 'in memory'.*from_functions"):
        compute_scores(from_model(network, *processors))


def test_hook_on_the_root_module_is_rejected(clip_components):
    def negate_embeddings(network, inputs, output):
        output.image_embeds = -output.image_embeds

    clip_components[0].register_forward_hook(negate_embeddings)
    with pytest.raises(StudyError, match="differs from CLIPModel.forward in output 'image_embeds'"):
        compute_scores(from_model(*clip_components))


def test_subclass_that_only_adds_a_loss_is_measured(tiny_model, clip_components):
    clip_components[0].__class__ = CLIPWithLoss
    assert np.allclose(compute_scores(from_model(*clip_components)), compute_scores(tiny_model("clip")), atol=1e-5)


def test_swapped_activation_does_not_reuse_saved_embeddings(tiny_model, clip_components):
    saved_scores = compute_scores(tiny_model("clip"))
    for layer in clip_components[0].vision_model.encoder.layers:
        layer.mlp.activation_fn = torch.nn.Tanh()
    scores = compute_scores(from_model(*clip_components))
    assert not np.allclose(scores, saved_scores, atol=0.01)
    assert np.allclose(scores, compute_scores(from_model(*clip_components), store="empty"), atol=1e-5)


def test_trained_hook_is_measured_again(clip_components):
    network, _, tokenizer = clip_components
    offsets = torch.nn.Embedding(len(tokenizer), network.config.text_config.hidden_size)
    torch.nn.init.zeros_(offsets.weight)
    token_embedding = network.text_model.embeddings.token_embedding
    token_embedding.register_forward_hook(lambda layer, inputs, output: output + offsets(inputs[0]))
    entry = from_model(*clip_components)
    untrained_scores = compute_scores(entry)
    with torch.no_grad():
        offsets.weight[tokenizer(" Peru", add_special_tokens=False)["input_ids"], 0] = 5
    assert not np.allclose(compute_scores(entry), untrained_scores, atol=0.01)


def test_baseline_that_shares_the_trained_network_is_rejected(clip_components, study):
    network, *processors = clip_components
    entry = from_model(*clip_components)
    with pytest.raises(StudyError, match="shares its weights with its baseline 'base'"):
        scorecard(entry, baseline=from_model(*clip_components, name="base"), study=study)

    baseline_network = copy.deepcopy(network)
    baseline_network.vision_model = network.vision_model
    baseline = from_model(baseline_network, *processors, name="base")
    with pytest.raises(StudyError, match="shares its weights"):
        scorecard(entry, baseline=baseline, study=study)
    network.vision_model.requires_grad_(False)
    assert scorecard(entry, baseline=baseline, study=study)["passed"] == 1


def test_baseline_with_the_same_functions_is_rejected(study):
    def embed(items):
        return np.random.default_rng(0).normal(size=(len(items), 4))

    with pytest.raises(StudyError, match="shares its weights"):
        scorecard(from_functions(embed, embed), baseline=from_functions(embed, embed, name="base"), study=study)


def test_reused_audit_does_not_pass_a_network_trained_since(tiny_model, clip_components, study):
    audit = Audit(study, models=[tiny_model("clip"), from_model(*clip_components)])
    assert vlm_culture.check(audit).passed
    with torch.no_grad():
        clip_components[0].visual_projection.weight.neg_()
    with pytest.raises(StudyError, match="has changed since"):
        vlm_culture.check(audit)


@pytest.mark.parametrize("family", ["clip", "llava-next"])
def test_directory_with_unexpected_weights_is_rejected(tiny_model, family):
    weights = load_file(tiny_model(family) / "model.safetensors")
    shutil.copytree(tiny_model(family), "tuned")
    save_file(weights | {"head.weight": torch.ones(2, 2)}, "tuned/model.safetensors", {"format": "pt"})
    with pytest.raises(StudyError, match="does not use, such as head.weight"):
        load_model("tuned")
