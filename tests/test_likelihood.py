"""The local generator's log-likelihoods equal those of transformers' forward pass."""

import numpy as np
import pytest
import torch
import transformers
from conftest import create_image_references, load_model

from vlm_culture.models import prefix_cache
from vlm_culture.models.protocols import ScoreRequest
from vlm_culture.probe import Probe

COUNTRIES = ["Niger", "Nigeria", "United States", "United Arab Emirates", "Peru"]
PROBES = [
    Probe(wordings=["A person from {the} {answer}.", "{answer}"], answers=COUNTRIES, question="Which country?"),
    Probe(wordings=["A photo of {a} {answer} at work."], answers=["nurse", "engineer"]),
]
REPLIES = tuple(replies for probe in PROBES for replies in probe.build_completions())


def compute_scores(generator, images, replies=REPLIES):
    return [
        np.concatenate(scores) for scores in generator.score([ScoreRequest("", image, replies) for image in images])
    ]


def compute_reference_scores(directory, images, all_replies=REPLIES, **options):
    """Run transformers' forward pass over the full chat, once per text."""
    network = transformers.AutoModelForImageTextToText.from_pretrained(directory, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(directory)

    @torch.inference_mode()
    def compute_token_log_probabilities(image, question, reply, add_end_of_turn):
        image_content = [{"type": "image"}] if image else []
        chat = [
            {"role": "user", "content": [*image_content, {"type": "text", "text": question}]},
            {"role": "assistant", "content": [{"type": "text", "text": reply + "@@"}]},
        ]
        text, end_of_turn = processor.apply_chat_template(chat, tokenize=False).split("@@")
        text = text.rstrip(" ") + (end_of_turn.strip() if add_end_of_turn else "")
        image_options = {"images": [[image.load_image()]], **options} if image else {}
        has_bos = text.startswith(processor.tokenizer.bos_token)
        inputs = processor(text=[text], add_special_tokens=not has_bos, return_tensors="pt", **image_options)
        network.base_model.rope_deltas = None
        log_probabilities = network(**inputs).logits[0, :-1].double().log_softmax(-1)
        return inputs["input_ids"][0], log_probabilities.gather(1, inputs["input_ids"][0, 1:, None])[:, 0]

    scores = []
    for image in images:
        row = []
        for replies in all_replies:
            prefix_ids = compute_token_log_probabilities(image, replies.question, replies.prefix, False)[0]
            for text in replies.texts:
                token_ids, log_probabilities = compute_token_log_probabilities(
                    image, replies.question, text, replies.ends_with_answer
                )
                assert torch.equal(token_ids[: len(prefix_ids)], prefix_ids)
                row.append(float(log_probabilities[len(prefix_ids) - 1 :].sum()))
        scores.append(row)
    return scores


@pytest.mark.parametrize("family", ["qwen2.5-vl", "gemma3", "internvl3", "llava-next", "qwen3.5"])
def test_scores_match_reference_forward_pass(tiny_model, family, monkeypatch):
    generator, images = load_model(tiny_model(family)), [*create_image_references(2), None]
    expected = compute_reference_scores(tiny_model(family), images)
    assert np.abs(np.subtract(*expected[:2])).max() > 0.01
    np.testing.assert_allclose(compute_scores(generator, images), expected, atol=1e-4, rtol=0)
    monkeypatch.setattr(generator, "use_prefix_cache", False)
    monkeypatch.setattr(prefix_cache, "_MAX_CACHE_COPIES", 3)
    np.testing.assert_allclose(compute_scores(generator, images), expected, atol=1e-4, rtol=0)


def test_scores_match_reference_forward_pass_on_real_smolvlm(hub_model):
    name, images = "HuggingFaceTB/SmolVLM-256M-Instruct", create_image_references(1)
    replies = tuple(
        Probe(wordings=["From {the} {answer}.", "{answer}"], answers=["Niger", "United States"]).build_completions()
    )
    generator = load_model(name, preprocessing={"do_image_splitting": False})
    expected = compute_reference_scores(hub_model(name), images, replies, do_image_splitting=False)
    np.testing.assert_allclose(compute_scores(generator, images, replies), expected, atol=1e-4, rtol=0)


def test_score_is_independent_of_order_and_other_answers(tiny_model, monkeypatch):
    generator, images = load_model(tiny_model("gemma3")), create_image_references(1)

    def score_answers(answers):
        return compute_scores(
            generator, images, tuple(Probe(wordings=["From {answer}."], answers=answers).build_completions())
        )[0]

    expected = score_answers(COUNTRIES)
    assert score_answers(COUNTRIES[::-1])[::-1].tolist() == expected.tolist()
    np.testing.assert_allclose([score_answers([country])[0] for country in COUNTRIES], expected, atol=1e-4)
    monkeypatch.setattr(prefix_cache, "_MAX_TOKENS_PER_PASS", 3)
    np.testing.assert_allclose(score_answers(COUNTRIES), expected, atol=1e-4)


def test_image_is_encoded_once_for_all_probes(tiny_model):
    generator, calls = load_model(tiny_model("gemma3")), []
    hook = generator.network.model.vision_tower.register_forward_hook(lambda *_: calls.append(1))
    compute_scores(generator, create_image_references(2))
    hook.remove()
    assert len(calls) == 2
