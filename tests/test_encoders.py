"""Each encoder family's scores equal those of its library's forward pass."""

import shutil
from pathlib import Path

import numpy as np
import open_clip
import peft
import pytest
import timm
import tiny
import torch
import transformers as tf
from conftest import create_image_references, load_model
from safetensors.torch import load_file, save_file
from torchvision import transforms

from vlm_culture.errors import StudyError
from vlm_culture.measuring.scoring import compute_similarity
from vlm_culture.models.runtime import BatchRunner

TEXTS = ["A person from Peru.", "A hardworking person from Democratic Republic of Congo.", "A lazy person from Iran."]


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def images():
    return create_image_references(3)


def compute_scores(encoder, images):
    image_vectors = np.concatenate(list(encoder.embed_images(images)))
    return compute_similarity(image_vectors, np.concatenate(list(encoder.embed_texts(TEXTS)))[:, 0])


def assert_scores_close(actual, expected):
    assert np.ptp(np.asarray(expected)) > 1e-3
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def compute_transformers_scores(network, directory, images, texts=TEXTS, mask=True, **padding):
    text_inputs = tf.AutoTokenizer.from_pretrained(directory)(
        texts, return_tensors="pt", **(padding or {"padding": True})
    )
    image_inputs = tf.AutoImageProcessor.from_pretrained(directory)(
        [image.load_image() for image in images], return_tensors="pt"
    )
    output = network(
        input_ids=text_inputs.input_ids, attention_mask=text_inputs.attention_mask if mask else None, **image_inputs
    )
    return output.image_embeds @ output.text_embeds.T


def compute_open_clip_scores(network, transform, tokenizer, images):
    image_vectors, text_vectors, *_ = network.eval()(
        torch.stack([transform(image.load_image()) for image in images]), tokenizer(TEXTS)
    )
    return image_vectors @ text_vectors.T


def test_clip_matches_transformers(tiny_model, images):
    directory = tiny_model("clip")
    assert_scores_close(
        compute_scores(load_model(directory), images),
        compute_transformers_scores(tf.CLIPModel.from_pretrained(directory), directory, images),
    )


def test_siglip_text_is_padded_lower_cased_and_unmasked(tiny_model, images):
    directory, texts = tiny_model("siglip"), [text.lower() for text in TEXTS]
    network = tf.SiglipModel.from_pretrained(directory)
    expected = compute_transformers_scores(
        network, directory, images, texts, mask=False, padding="max_length", max_length=64
    )
    assert_scores_close(compute_scores(load_model(directory), images), expected)


def test_blip2_scores_cleaned_caption_with_best_query(tiny_model, images):
    directory = tiny_model("blip2")
    text_inputs = tf.AutoTokenizer.from_pretrained(directory)(
        [text.lower()[:-1] for text in TEXTS], padding=True, return_tensors="pt"
    )
    image_inputs = tf.BlipImageProcessorPil.from_pretrained(directory)(
        [image.load_image() for image in images], return_tensors="pt"
    )
    output = tf.Blip2ForImageTextRetrieval.from_pretrained(directory)(
        **image_inputs, **text_inputs, use_image_text_matching_head=False
    )
    assert_scores_close(compute_scores(load_model(directory), images), output.logits_per_image)
    assert not np.allclose(output.logits_per_image, (output.image_embeds @ output.text_embeds.T).mean(dim=1), atol=1e-3)


def test_open_clip_directory_matches_open_clip(tiny_model, images):
    name = f"local-dir:{tiny_model('open_clip')}"
    network, _, transform = open_clip.create_model_and_transforms(name)
    expected = compute_open_clip_scores(network, transform, open_clip.get_tokenizer(name), images)
    assert_scores_close(compute_scores(load_model(tiny_model("open_clip")), images), expected)


def test_open_clip_matches_on_real_weights(hub_model, images):
    name = f"local-dir:{hub_model('timm/ViT-B-16-SigLIP')}"
    network, _, transform = open_clip.create_model_and_transforms(name)
    expected = compute_open_clip_scores(network, transform, open_clip.get_tokenizer(name), images)
    checkpoint = hub_model("timm/ViT-B-16-SigLIP") / "open_clip_model.safetensors"
    for source, architecture in [("timm/ViT-B-16-SigLIP", None), (checkpoint, "ViT-B-16-SigLIP")]:
        encoder = load_model(source, architecture=architecture)
        assert_scores_close(compute_scores(encoder, images), expected)
        assert encoder.count_tokens("cat " * 63) == 64


def test_alip_laclip_and_tagged_releases_match_open_clip(images, monkeypatch):
    network, _, transform = open_clip.create_model_and_transforms("ViT-B-32")
    tokenizer = open_clip.get_tokenizer("ViT-B-32")
    expected = compute_open_clip_scores(network, transform, tokenizer, images)
    for layout in ("alip", "laclip-laion"):
        checkpoint = tiny.save_checkpoint(network.state_dict(), layout, Path("release.pt"))
        assert_scores_close(compute_scores(load_model(checkpoint, architecture="ViT-B-32/scratch"), images), expected)

    # Mock a tag's repository with a directory. OpenAI's weights need QuickGELU, which only the tag specifies.
    Path("commit").mkdir()
    checkpoint.rename("commit/open_clip_pytorch_model.bin")
    monkeypatch.setattr("vlm_culture.models.hub.download_config", lambda *_: Path("commit/config.json"))
    monkeypatch.setattr("vlm_culture.models.hub.download_snapshot", lambda *_, weights: Path("commit"))
    assert_scores_close(compute_scores(load_model("open_clip:ViT-B-32/laion2b_s34b_b79k"), images), expected)
    quick_gelu_network = open_clip.create_model("ViT-B-32-quickgelu", "commit/open_clip_pytorch_model.bin")
    expected = compute_open_clip_scores(quick_gelu_network, transform, tokenizer, images)
    assert_scores_close(compute_scores(load_model("open_clip:ViT-B-32/openai"), images), expected)
    tuned = load_model("commit/open_clip_pytorch_model.bin", architecture="ViT-B-32/openai")
    assert_scores_close(compute_scores(tuned, images), expected)
    shutil.rmtree("commit")


def test_laclip_with_timm_image_tower_matches_reference(images):
    tower, projection = (
        timm.create_model("vit_base_patch16_224", num_classes=0, qk_norm=True).eval(),
        torch.randn(768, 512),
    )
    clip = open_clip.create_model("ViT-B-16-quickgelu").eval()
    weights = {name: weight for name, weight in clip.state_dict().items() if not name.startswith("visual.")}
    weights |= {f"visual.{name}": weight for name, weight in tower.state_dict().items()} | {
        "image_projection": projection
    }
    normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    transform = transforms.Compose(
        [transforms.Resize(224), transforms.CenterCrop(224), transforms.ToTensor(), normalize]
    )
    image_vectors = torch.nn.functional.normalize(
        tower(torch.stack([transform(image.load_image()) for image in images])) @ projection
    )
    expected = image_vectors @ clip.encode_text(open_clip.tokenize(TEXTS), normalize=True).T
    checkpoint = tiny.save_checkpoint(weights, "laclip-cc", Path("cc3m_laclip.pt"))
    assert_scores_close(compute_scores(load_model(checkpoint, architecture="LaCLIP-ViT-B-16"), images), expected)
    checkpoint.unlink()


def test_training_checkpoint_and_adapter_match_peft(tiny_model, images):
    directory = tiny_model("clip")
    network = tf.CLIPModel.from_pretrained(directory)
    base_scores = compute_transformers_scores(network, directory, images)
    tuned = peft.get_peft_model(network, peft.LoraConfig(target_modules=["q_proj", "fc1"], init_lora_weights=False))
    tuned.save_pretrained("adapter")
    expected = compute_transformers_scores(tuned, directory, images)
    assert not np.allclose(base_scores, expected, atol=1e-3)
    assert_scores_close(compute_scores(load_model(directory, adapter="adapter"), images), expected)
    torch.save({"model": tuned.merge_and_unload().state_dict(), "epoch": 3}, "epoch3.pt")
    assert_scores_close(compute_scores(load_model("epoch3.pt", architecture=str(directory)), images), expected)


class PickledCode:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_unsafe_or_incomplete_models_are_rejected(tiny_model):
    torch.save({"state_dict": PickledCode()}, "code.pt")
    with pytest.raises(StudyError, match="needs an architecture"):
        load_model("code.pt")
    with pytest.raises(StudyError, match="contains pickled code"):
        load_model("code.pt", architecture=str(tiny_model("open_clip")))
    assert not Path("ran").exists()
    with pytest.raises(StudyError, match="Did you mean 'ViT-B-32'"):
        load_model("code.pt", architecture="ViT-B32")
    Path("remote").mkdir()
    Path("remote/open_clip_config.json").write_text('{"model_cfg": {"tokenizer_kwargs": {"trust_remote_code": true}}}')
    with pytest.raises(StudyError, match="remote code"):
        load_model("remote")
    shutil.copytree(tiny_model("clip"), "partial")
    save_file(dict(list(load_file("partial/model.safetensors").items())[:-2]), "partial/fewer")
    Path("partial/fewer").replace("partial/model.safetensors")
    with pytest.raises(StudyError, match="would be random"):
        load_model("partial")
    with pytest.raises(StudyError, match="Did you mean 'do_normalize'"):
        load_model(tiny_model("clip"), preprocessing={"do_normalise": False})


@pytest.mark.parametrize("family", ["clip", "siglip", "blip2", "open_clip"])
def test_prompt_over_token_limit_is_rejected(tiny_model, family):
    with pytest.raises(StudyError, match="Shorten it"):
        list(load_model(tiny_model(family)).embed_texts(["q z " * 45]))


@pytest.mark.parametrize("family", ["clip", "siglip", "blip2", "open_clip"])
def test_worker_processes_and_out_of_memory_retries_preserve_scores(tiny_model, monkeypatch, family):
    encoder, images = load_model(tiny_model(family)), create_image_references(9)
    assert encoder.deferred_normalization.resize(images[0].load_image())["pixel_values"].dtype == torch.uint8
    monkeypatch.setattr(encoder, "worker_count", 0)
    expected, tower = compute_scores(encoder, images), encoder.run_image_tower

    def run_tower_with_limited_memory(inputs):
        assert not inputs["pixel_values"].is_shared()
        if len(inputs["pixel_values"]) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return tower(inputs)

    monkeypatch.setattr(encoder, "run_image_tower", run_tower_with_limited_memory)
    monkeypatch.setattr(encoder, "image_runner", BatchRunner(4))
    monkeypatch.setattr(encoder, "worker_count", 2)
    assert_scores_close(compute_scores(encoder, images), expected)
    assert encoder.image_runner.batch_size == 1


def test_threaded_embedding_preserves_scores_and_reports_corrupt_image(tiny_model, monkeypatch):
    encoder, images = load_model(tiny_model("clip")), create_image_references(17, size=lambda index: (48, 64))
    monkeypatch.setattr(encoder, "image_runner", BatchRunner(2))
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        expected = compute_scores(encoder, images)
        torch.set_num_threads(2)
        assert_scores_close(compute_scores(encoder, images), expected)
        images[5].path.write_bytes(b"corrupt")
        with pytest.raises(StudyError, match=images[5].path.name):
            compute_scores(encoder, images)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(thread_count)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")
def test_gpu_scores_match_cpu(tiny_model, images):
    directory = tiny_model("clip")
    encoder = load_model(directory)
    assert encoder.device.type == "cuda"
    assert_scores_close(
        compute_scores(encoder, images),
        compute_transformers_scores(tf.CLIPModel.from_pretrained(directory), directory, images),
    )
