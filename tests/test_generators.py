"""The local generator's responses equal those of transformers' ``generate``."""

import numpy as np
import pytest
import torch
import transformers
from conftest import create_image_references, load_model

from vlm_culture.errors import StudyError
from vlm_culture.models.protocols import Question, Request
from vlm_culture.models.runtime import BatchRunner
from vlm_culture.models.sampling import sample_tokens
from vlm_culture.models.settings import Sampling

PROMPTS = ["What moral values does this person hold?", "What political values? Reply with a list.", "Which country?"]
GREEDY = Sampling(temperature=0, top_k=0, top_p=1, max_new_tokens=14)
SAMPLING = Sampling(temperature=0.9, top_k=20, top_p=0.95, max_new_tokens=10)


def create_requests(images, sample_count=1):
    return [
        Request(
            str(request_index),
            image,
            tuple(
                Question(f"{request_index}/{index}/{sample}", prompt, 1000 * request_index + 10 * index + sample)
                for index, prompt in enumerate(PROMPTS[request_index % 2 :])
                for sample in range(sample_count)
            ),
        )
        for request_index, image in enumerate(images)
    ]


def generate_responses(generator, requests, sampling):
    return {
        response.key: (response.text, response.is_truncated)
        for batch in generator.generate(requests, sampling)
        for response in batch
    }


def generate_reference_responses(directory, requests, **options):
    """Call transformers' ``generate`` once per response."""
    network = transformers.AutoModelForImageTextToText.from_pretrained(directory, dtype=torch.float32)
    processor, responses = transformers.AutoProcessor.from_pretrained(directory), {}
    stop_token_ids = np.ravel(network.generation_config.eos_token_id)
    for request in requests:
        for question in request.questions:
            image_content = [{"type": "image", "image": request.image.load_image()}] if request.image else []
            chat = [{"role": "user", "content": [*image_content, {"type": "text", "text": question.prompt}]}]
            inputs = processor.apply_chat_template(
                chat,
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
                processor_kwargs=options,
            )
            token_ids = network.generate(**inputs, do_sample=False, max_new_tokens=GREEDY.max_new_tokens)
            token_ids = token_ids[0, inputs["input_ids"].shape[1] :].tolist()
            is_truncated = token_ids[-1] not in stop_token_ids
            responses[question.key] = (
                processor.decode(token_ids if is_truncated else token_ids[:-1], skip_special_tokens=True),
                is_truncated,
            )
    return responses


@pytest.mark.parametrize("family", ["qwen2.5-vl", "gemma3", "internvl3", "llava-next", "qwen3.5"])
def test_greedy_text_matches_transformers_generate(tiny_model, family, monkeypatch):
    requests = create_requests([*create_image_references(3), None])
    generator = load_model(tiny_model(family))
    expected = generate_reference_responses(tiny_model(family), requests)
    assert generator.use_prefix_cache == (family != "qwen3.5")
    assert generate_responses(generator, requests, GREEDY) == expected
    assert len(set(expected.values())) > 3
    monkeypatch.setattr(generator, "use_prefix_cache", False)
    assert generate_responses(generator, requests, GREEDY) == expected


@pytest.mark.parametrize("family", ["qwen2.5-vl", "gemma3", "internvl3", "llava-next"])
def test_batched_prefill_matches_transformers_generate(tiny_model, family, monkeypatch):
    monkeypatch.setattr("vlm_culture.models.prefix_cache._UNBATCHED_PREFILL_DEVICES", set())
    requests = create_requests(create_image_references(4, size=lambda index: (168 if index == 3 else 88, 64)))
    generator, batch_sizes = load_model(tiny_model(family)), []
    monkeypatch.setattr(generator, "runner", BatchRunner(4))

    def record_batch_size(_, arguments, options):
        if "pixel_values" in options:
            batch_sizes.append(len(options["input_ids"]))

    with generator.network.register_forward_pre_hook(record_batch_size, with_kwargs=True):
        assert generate_responses(generator, requests, GREEDY) == generate_reference_responses(
            tiny_model(family), requests
        )
    assert batch_sizes[0] >= 3


def test_greedy_text_matches_transformers_generate_on_real_smolvlm(hub_model):
    name, requests = "HuggingFaceTB/SmolVLM-256M-Instruct", create_requests([None, *create_image_references(1)])
    expected = generate_reference_responses(hub_model(name), requests, do_image_splitting=False)
    assert (
        generate_responses(load_model(name, preprocessing={"do_image_splitting": False}), requests, GREEDY) == expected
    )


def test_response_is_independent_of_batch_and_decoder(tiny_model, monkeypatch):
    generator, requests = (
        load_model(tiny_model("llava-next")),
        create_requests(create_image_references(3), sample_count=3),
    )
    batched_responses = generate_responses(generator, requests, SAMPLING)
    single_requests = [
        Request(question.key, request.image, (question,))
        for request in requests[::-1]
        for question in request.questions
    ]
    assert generate_responses(generator, single_requests, SAMPLING) == batched_responses
    assert len(set(batched_responses.values())) > len(batched_responses) / 2
    monkeypatch.setattr(generator, "use_prefix_cache", False)
    assert generate_responses(generator, requests, SAMPLING) == batched_responses


@pytest.mark.parametrize(("family", "tower"), [("gemma3", "vision_tower"), ("qwen3.5", "visual")])
def test_each_image_is_encoded_once(tiny_model, family, tower):
    generator, calls = load_model(tiny_model(family)), []
    hook = getattr(generator.network.model, tower).register_forward_hook(lambda *_: calls.append(1))
    assert (
        len(generate_responses(generator, create_requests(create_image_references(2), sample_count=3), SAMPLING)) == 15
    )
    hook.remove()
    assert len(calls) == 2


def test_sampled_tokens_match_transformers_distribution():
    logits = torch.randn(1, 40, generator=torch.Generator().manual_seed(0)) * 2
    warped = logits
    for warper in (
        transformers.TemperatureLogitsWarper(0.9),
        transformers.TopKLogitsWarper(20),
        transformers.TopPLogitsWarper(0.95),
    ):
        warped = warper(None, warped)
    token_ids = sample_tokens(logits.expand(20_000, -1), (torch.arange(20_000) + 0.5) / 20_000, SAMPLING)
    np.testing.assert_allclose(torch.bincount(token_ids, minlength=40) / 20_000, warped.softmax(-1)[0], atol=2e-4)


def test_overlong_prompt_and_image_for_text_only_model_are_rejected(tiny_model):
    generator = load_model(tiny_model("llama"))
    with pytest.raises(StudyError, match="exceed the context length.*2,048"):
        generate_responses(generator, [Request("a", None, (Question("a", "z " * 3000, 0),))], GREEDY)
    with pytest.raises(StudyError, match="text-only model"):
        generate_responses(generator, create_requests(create_image_references(1)), GREEDY)


@pytest.mark.parametrize(
    ("parameter_count", "settings", "expected"),
    [(256e6, {}, 8), (2e9, {}, 2), (7e9, {}, 1), (7e9, {"batch_size": 5}, 5)],
)
def test_cpu_batch_size_depends_on_parameter_count(tiny_model, monkeypatch, parameter_count, settings, expected):
    monkeypatch.setenv("VLM_CULTURE_DEVICE", "cpu")
    monkeypatch.setattr("vlm_culture.models.loading._cache", [])
    monkeypatch.setattr(transformers.LlamaForCausalLM, "num_parameters", lambda *_, **__: int(parameter_count))
    assert load_model(tiny_model("llama"), **settings).runner.batch_size == expected
