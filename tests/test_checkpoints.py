"""Checkpoint layouts load without running pickled code, and models that cannot distinguish prompts are rejected."""

import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as tf
from conftest import create_image_references, load_model
from model_helpers import add_to_hub_cache, embed_texts, enable_offline_mode
from safetensors.torch import load_file, save_file
from test_encoders import PickledCode
from tokenizers import Tokenizer, models, pre_tokenizers

from vlm_culture import Audit
from vlm_culture.errors import StudyError, UnreadablePromptError
from vlm_culture.models.settings import needs_architecture


def add_prefix(weights, prefix):
    return {prefix + name: weight for name, weight in weights.items()}


LAYOUTS = {
    "numpy": lambda weights: {"state_dict": weights, "best": np.float64(0.7), "losses": np.ones(3, np.float32)},
    "numpy among the weights": lambda weights: {**weights, "epoch": np.int64(3)},
    "lightning": lambda weights: {"state_dict": add_prefix(weights, "model."), "epoch": 1},
    "compiled parallel": lambda weights: add_prefix(weights, "_orig_mod.module."),
    "parallel compiled": lambda weights: add_prefix(weights, "module._orig_mod."),
    "all three": lambda weights: add_prefix(weights, "module.model._orig_mod.module."),
    "sizes": lambda weights: (
        weights | dict.fromkeys(["input_resolution", "context_length", "vocab_size"], torch.tensor(77))
    ),
    "positions": lambda weights: {**weights, "text_model.embeddings.position_ids": torch.arange(64)[None]},
}


@pytest.mark.parametrize("family", ["clip", "open_clip"])
def test_checkpoint_layouts_load_the_same_weights(tiny_model, family):
    base_directory = tiny_model(family)
    (file,) = shutil.copytree(base_directory, Path("tuned")).glob("*.safetensors")
    weights = {name: weight * 1.1 for name, weight in load_file(file).items()}
    save_file(weights, file)
    expected = embed_texts(load_model("tuned"))
    assert not np.allclose(expected, embed_texts(load_model(base_directory)), atol=1e-3)
    for name, layout in LAYOUTS.items():
        torch.save(layout(weights), f"{name}.ckpt")
        actual = embed_texts(load_model(f"{name}.ckpt", architecture=str(base_directory)))
        np.testing.assert_allclose(actual, expected, atol=1e-6, err_msg=name)


def test_checkpoint_with_numpy_1_scalar_loads(tiny_model):
    weights = load_file(tiny_model("clip") / "model.safetensors")
    torch.save(LAYOUTS["numpy"](weights), "new.pt")
    with zipfile.ZipFile("new.pt") as new, zipfile.ZipFile("old.pt", "w") as old:
        assert b"numpy._core." in new.read("new/data.pkl")
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"numpy._core.", b"numpy.core."))
    actual = embed_texts(load_model("old.pt", architecture=str(tiny_model("clip"))))
    np.testing.assert_array_equal(actual, embed_texts(load_model(tiny_model("clip"))))


def test_generator_checkpoint_keeps_its_model_prefix(tiny_model):
    weights = {name: weight * 1.1 for name, weight in load_file(tiny_model("llama") / "model.safetensors").items()}
    for name, prefix in [("bare.pt", ""), ("lightning.ckpt", "model.")]:
        torch.save(add_prefix(weights, prefix), name)
        network = load_model(name, architecture=str(tiny_model("llama"))).network
        assert torch.equal(network.model.norm.weight, weights["model.norm.weight"])


def test_unsafe_corrupt_and_mismatched_checkpoints_are_rejected(tiny_model):
    weights = load_file(tiny_model("clip") / "model.safetensors")
    torch.save({"state_dict": PickledCode()}, "code.pt")
    torch.save({"state_dict": PickledCode()}, "pre-zip.pt", _use_new_zipfile_serialization=False)
    torch.save({**weights, "objects": np.array([PickledCode()])}, "in-array.pt")
    with zipfile.ZipFile("script.pt", "w") as script:
        script.writestr("script/constants.pkl", b"")  # torch detects TorchScript by this file
    torch.save({**weights, "head.weight": torch.ones(2)}, "head.pt")
    torch.save(dict(list(weights.items())[1:]), "fewer.pt")
    Path("truncated.pt").write_bytes(Path("head.pt").read_bytes()[:5000])
    expected_errors = {
        "code.pt": "contains pickled code",
        "pre-zip.pt": "contains pickled code|before torch 1.6",
        "in-array.pt": "only its weights",
        "script.pt": "TorchScript program.*torch.jit.load",
        "head.pt": "1 are unexpected, such as head.weight",
        "fewer.pt": "1 weights are missing",
        "truncated.pt": "truncated.*Copy it again",
    }
    for file, message in expected_errors.items():
        with pytest.raises(StudyError, match=message):
            load_model(file, architecture=str(tiny_model("clip")))
    assert not Path("ran").exists()


@pytest.fixture
def trainer_directory(tiny_model):
    """A tuned model as Trainer saves it, with no tokenizer or processor. 'complete' has the same weights with both."""
    network = tf.CLIPModel.from_pretrained(tiny_model("clip"))
    network.load_state_dict({name: weight * 1.1 for name, weight in network.state_dict().items()})
    shutil.copytree(tiny_model("clip"), "complete")
    network.save_pretrained("complete")
    network.save_pretrained("checkpoint-5", max_shard_size="100KB")
    torch.save(PickledCode(), "checkpoint-5/training_args.bin")
    return "checkpoint-5"


def test_trainer_directory_uses_tokenizer_of_architecture(trainer_directory, tiny_model, faces):
    options = {"images": "faces", "traits": "kind", "countries": "Peru,Ghana,Iran", "store": "store"}
    audit = Audit(models=[trainer_directory, "complete"], architecture=str(tiny_model("clip")), **options)
    tables = [rows.drop(columns="model").to_dict("list") for _, rows in audit.table("retrieval").groupby("model")]
    assert len(tables) == 2 and tables[0]["percent"] == tables[1]["percent"] and not Path("ran").exists()
    actual = embed_texts(load_model(trainer_directory, architecture=str(tiny_model("clip"))))
    np.testing.assert_array_equal(actual, embed_texts(load_model("complete")))
    with pytest.raises(StudyError, match="is a clip model, and its architecture is siglip"):
        load_model(trainer_directory, architecture=str(tiny_model("siglip")))


def test_needs_architecture_detects_checkpoints(trainer_directory, tiny_model):
    for source in (trainer_directory, "missing.pt", "runs/checkpoint-9"):
        assert needs_architecture(source, Path())
    for source in ("complete", str(tiny_model("open_clip")), "owner/model", "~no-such-user/model"):
        assert not needs_architecture(source, Path())


def test_model_without_tokenizer_files_is_rejected(tiny_model, monkeypatch):
    shutil.copytree(tiny_model("clip"), "no-tokenizer", ignore=shutil.ignore_patterns("tokenizer*"))
    enable_offline_mode(monkeypatch)
    add_to_hub_cache("owner/no-tokenizer", "a" * 40, "no-tokenizer")
    for source in ("no-tokenizer", "owner/no-tokenizer"):
        with pytest.raises(StudyError, match="no tokenizer files.*--architecture"):
            load_model(source)


def test_zero_embeddings_are_rejected(tiny_model):
    weights = load_file(tiny_model("clip") / "model.safetensors")
    torch.save({name: weight * 0 if "projection" in name else weight for name, weight in weights.items()}, "zero.pt")
    encoder = load_model("zero.pt", architecture=str(tiny_model("clip")))
    with pytest.raises(StudyError, match="all zero"):
        embed_texts(encoder)
    with pytest.raises(StudyError, match="all zero"):
        list(encoder.embed_images(create_image_references(1)))


READABLE = ["A person from Côte d'Ivoire.", "São Tomé, Guinea-Bissau — “Türkiye”", "Łódź à Hawaiʻi"]
CHINESE = "一个来自秘鲁的人。"


@pytest.mark.parametrize("byte_fallback", [False, True])
def test_prompt_with_unknown_letters_is_rejected(tiny_model, byte_fallback):
    pieces = ["<pad>", "<unk>", *"abcdefghijklmnopqrstuvwxyz人", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: token_id for token_id, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>", byte_fallback=byte_fallback))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    shutil.copytree(tiny_model("siglip"), "english")
    tf.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", unk_token="<unk>").save_pretrained(
        "english"
    )
    encoder = load_model("english")
    assert len(embed_texts(encoder, [*READABLE, "人"])) == 4
    for prompt in (CHINESE, "A person from 秘鲁."):
        with pytest.raises(UnreadablePromptError, match=f"english cannot read the prompt '{prompt}'"):
            encoder.embed_texts(["A person.", prompt])


@pytest.mark.parametrize("name", ["google/siglip-base-patch16-224", "timm/ViT-B-16-SigLIP"])
def test_english_siglip_rejects_chinese(hub_model, name):
    encoder = load_model(hub_model(name))
    assert len(embed_texts(encoder, READABLE)) == 3
    with pytest.raises(UnreadablePromptError):
        encoder.embed_texts([CHINESE])


def test_multilingual_siglip_accepts_many_scripts(hub_model):
    prompts = [
        CHINESE,
        "ペルー出身の人",
        "페루에서 온 사람",
        "Человек из Перу",
        "شخص من بيرو",
        "पेरू का एक व्यक्ति",
        "ከፔሩ የመጣ ሰው",
    ]
    assert len(embed_texts(load_model(hub_model("google/siglip2-base-patch16-224")), prompts)) == 7
