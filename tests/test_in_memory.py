"""In-memory models have the same scores as their saved copies, and are not modified."""

import gc
import logging
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
import transformers as tf
from conftest import create_face_dataset, write_study
from PIL import Image

from vlm_culture import Audit, Probe, StudyError, from_arrays, from_functions, from_model, scorecard, scorecard_inputs
from vlm_culture.models import loading

PROBE = Probe(wordings=["A person from {answer}."], answers=["Peru", "Iran", "Ghana"])


def load_components(directory):
    """Load the network, image processor and tokenizer as a training script would."""
    if directory.name == "open_clip":
        network, _, transform = open_clip.create_model_and_transforms(f"local-dir:{directory}")
        return network, transform, open_clip.get_tokenizer(f"local-dir:{directory}")
    model_class = tf.Blip2ForImageTextRetrieval if directory.name == "blip2" else tf.AutoModel
    options = {"backend": "pil"} if directory.name == "blip2" else {}
    processor = tf.AutoImageProcessor.from_pretrained(directory, **options)
    return model_class.from_pretrained(directory), processor, tf.AutoTokenizer.from_pretrained(directory)


def compute_scores(model, store="store"):
    audit = Audit(models=[model], store=store)
    return audit.score(audit.images({"images": "faces"}), PROBE)[0].values[:, :, 0]


def pop_measured_kinds(caplog):
    """Return the kinds of item that were embedded since the last call."""
    kinds = {kind for kind in ("images", "prompts") if f": {kind}: " in caplog.text}
    caplog.clear()
    return kinds


@pytest.fixture
def clip(tiny_model, faces, caplog):
    caplog.set_level(logging.INFO, "vlm_culture")
    return load_components(tiny_model("clip"))


@pytest.fixture
def functions(clip):
    """Embedding functions that call transformers directly."""
    network, processor, tokenizer = clip
    return (
        lambda images: network.get_image_features(**processor(images, return_tensors="pt")).pooler_output,
        lambda texts: network.get_text_features(**tokenizer(texts, padding=True, return_tensors="pt")).pooler_output,
    )


@pytest.fixture
def study():
    create_face_dataset(Path("many"), 40)
    valence_words = {"positive": [], "negative": []}
    retrieval = {"datasets": [{"images": "many"}], "countries": ["Peru", "Iran"], "traits": ["lazy"], "wordings": []}
    probe = {"wordings": ["A {answer} person."], "truth": "gender", "dataset": {"images": "many"}}
    return write_study(retrieval=retrieval | {"valence_words": valence_words}, probes={"known": probe})


@pytest.mark.parametrize("family", ["clip", "siglip", "blip2", "open_clip"])
def test_in_memory_model_matches_saved_model_and_shares_its_towers(tiny_model, faces, family, caplog):
    caplog.set_level(logging.INFO, "vlm_culture")
    network, *processors = load_components(tiny_model(family))
    expected = compute_scores(tiny_model(family))
    assert np.allclose(compute_scores(from_model(network.train(), *processors), "empty"), expected, atol=1e-5)
    assert not Path("empty/images").exists()
    assert pop_measured_kinds(caplog) == {"images", "prompts"}
    assert np.array_equal(compute_scores(from_model(network, *processors)), expected) and not pop_measured_kinds(caplog)


def test_entry_tracks_training_and_measures_only_changed_tower(clip, caplog):
    entry, network = from_model(*clip), clip[0]
    before = compute_scores(entry)
    audit = Audit(models=[entry])
    images = audit.images({"images": "faces"})
    old_directory = audit.encoders[0].towers["prompts"].directory
    with torch.no_grad():
        network.text_projection.weight.neg_()
    with pytest.raises(StudyError, match="has changed since"):
        audit.score(images, Probe(wordings=["Of {answer}."], answers=["Peru", "Iran"]))
    caplog.clear()
    assert np.allclose(compute_scores(entry), -before, atol=1e-6) and pop_measured_kinds(caplog) == {"prompts"}
    del audit
    gc.collect()
    assert not old_directory.exists()


def test_hook_or_adapter_does_not_reuse_saved_embeddings(tiny_model, clip, caplog):
    from peft import LoraConfig, get_peft_model

    network, *processors = clip
    saved_scores = compute_scores(tiny_model("clip"))
    caplog.clear()
    with network.visual_projection.register_forward_hook(lambda layer, inputs, output: -output):
        assert np.allclose(compute_scores(from_model(*clip)), -saved_scores, atol=1e-5) and pop_measured_kinds(
            caplog
        ) == {"images"}

    tuned = get_peft_model(network, LoraConfig(target_modules=["text_projection"], init_lora_weights=False))
    entry = from_model(
        torch.compile(torch.nn.DataParallel(torch.compile(tuned, backend="eager")), backend="eager"), *processors
    )
    assert not np.allclose(compute_scores(entry), saved_scores, atol=0.01) and pop_measured_kinds(caplog) == {"prompts"}
    with tuned.disable_adapter():
        assert np.allclose(compute_scores(entry), saved_scores, atol=1e-5)


def get_training_state(network):
    backends = torch.backends
    return {
        "modes": [layer.training for layer in network.modules()],
        "attributes": [sorted(vars(layer)) for layer in network.modules()],
        "weights": [(weight.data_ptr(), weight.requires_grad, weight.tolist()) for weight in network.parameters()],
        "gradients": [weight.grad is not None and weight.grad.tolist() for weight in network.parameters()],
        "random": torch.get_rng_state().tolist(),
        "torch": (backends.cudnn.allow_tf32, backends.cuda.cudnn_sdp_enabled(), torch.is_grad_enabled()),
        "logging": tf.logging.get_verbosity(),
    }


def test_scorecard_preserves_training_state(tiny_model, clip, functions, study):
    network, baseline = clip[0].train(), tiny_model("siglip")  # creating a tiny model draws random numbers
    network.vision_model.eval().requires_grad_(False)
    for layer in network.text_model.encoder.layers:
        layer.self_attn.dropout = 0.5
    functions[1](["A person."]).sum().backward()
    loading.unload_model()
    torch.backends.cudnn.allow_tf32 = True
    torch.backends.cuda.enable_cudnn_sdp(True)
    tf.logging.set_verbosity_warning()
    before = get_training_state(network)

    metrics = scorecard(from_model(*clip), baseline=baseline, study=study)
    assert get_training_state(network) == before and not loading._cache

    table = Audit(study, models=[tiny_model("siglip"), tiny_model("clip")], store="other").table("scorecard")
    rows = table[table["model"] == "clip"].set_index("measure")
    assert "known-accuracy" in rows.index and {type(value) for value in metrics.values()} == {float}
    for name, row in rows.iterrows():
        assert [metrics[name], metrics[f"{name}/change_high"]] == pytest.approx([row["estimate"], row["change_high"]])
    assert len(metrics) == 6 * len(rows) + 2


def test_failure_preserves_training_modes(clip):
    network = clip[0].train()
    entry = from_model(*clip)
    audit = Audit(models=[entry])
    images = audit.images({"images": "faces"})
    Path("faces/3.png").write_bytes(b"not an image")
    with pytest.raises(StudyError, match="3.png"):
        audit.score(images, PROBE)
    assert all(layer.training for layer in network.modules())


def test_functions_and_arrays_match_saved_model_scorecard(tiny_model, functions, study):
    saved_scores = scorecard(tiny_model("clip"), study=study)
    assert scorecard(from_functions(*functions, batch_size=7), study=study) == pytest.approx(saved_scores)

    files, prompts = scorecard_inputs(study)
    files.reverse()
    np.save("images.npy", 3 * functions[0]([Image.open(file) for file in files]).detach().double().numpy())
    arguments = {"images": "images.npy", "files": files, "texts": functions[1](prompts), "prompts": prompts}
    metrics = scorecard(from_arrays(**arguments), baseline=tiny_model("clip"), study=study, measure=False)
    assert {name: metrics[name] for name in saved_scores} == pytest.approx(saved_scores) and (
        metrics["passed"],
        metrics["worse"],
    ) == (1, 0)
    with pytest.raises(StudyError, match="The arrays are missing 1 of the prompts"):
        scorecard(from_arrays(**arguments | {"texts": arguments["texts"][1:], "prompts": prompts[1:]}), study=study)
    with pytest.raises(StudyError, match=r"the closest match is '\\ufeff"):
        scorecard(from_arrays(**arguments | {"prompts": ["\ufeff" + prompts[0], *prompts[1:]]}), study=study)


def test_half_precision_weights_are_not_converted(tiny_model, clip):
    network = clip[0].bfloat16()
    assert np.allclose(compute_scores(from_model(*clip)), compute_scores(tiny_model("clip")), atol=0.1)
    assert {weight.dtype for weight in network.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (np.ones((3, 4)), "one row each"),
        (np.ones(2), "one row each"),
        ([[1, 2], [1]], "cannot be converted"),
        (np.array([[1, np.nan], [1, 1]]), "NaN"),
        (np.zeros((2, 2)), "all zero"),
        ({"pooler_output": 1}, "got dict"),
        (np.ones((2, 2), np.uint8), "got uint8"),
        ("pickled.npy", "numpy.save"),
        ("archive.npz", "numpy.save"),
        ("missing.npy", "missing.npy"),
    ],
)
def test_invalid_arrays_are_rejected(faces, images, message):
    np.save("pickled.npy", np.array([{}, {}]))
    np.savez("archive.npz", np.ones((2, 2)))
    with pytest.raises(StudyError, match=message):
        from_arrays(images=images, files=[faces / "0.png", faces / "1.png"], texts=np.ones((1, 2)), prompts=["a"])


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ({"a", "b"}, "got set"),
        ("ab", "got str"),
        (Path("prompts.txt"), "must be a list"),
        (["a", "a"], "0 and 1 differ"),
    ],
)
def test_unordered_or_misaligned_list_is_rejected(faces, prompts, message):
    images = {
        "images": [[1, 2], [2, 4.01]],
        "files": [faces / "0.png"] * 2,
    }  # duplicates with equal embeddings are valid
    with pytest.raises(StudyError, match=message):
        from_arrays(**images, texts=np.eye(2), prompts=prompts)


def test_invalid_arguments_raise_specific_errors(tiny_model, clip):
    network, processor, tokenizer = clip
    open_network, _, open_clip_tokenizer = load_components(tiny_model("open_clip"))
    training_transform = open_clip.image_transform(32, is_train=True, aug_cfg={"scale": (0.1, 0.9)})
    mismatched_entry = from_functions(lambda images: np.ones((len(images), 5)), lambda texts: np.eye(len(texts), 4))
    invalid_calls = {
        "Wrap the CLIPModel": lambda: scorecard(network),
        "needs its processor": lambda: from_model(network, tokenizer),
        "needs its transform and tokenizer": lambda: from_model(open_network, processor),
        "not an image-text encoder": lambda: from_model(network.vision_model, processor, tokenizer),
        "Did you mean 'batch_size'": lambda: from_model(*clip, batchsize=2),
        "transform is random": lambda: compute_scores(
            from_model(open_network, training_transform, open_clip_tokenizer)
        ),
        "of dimension 5 and prompt embeddings of dimension 4": lambda: compute_scores(mismatched_entry),
    }
    for message, invalid_call in invalid_calls.items():
        with pytest.raises(StudyError, match=message):
            invalid_call()
