"""SmolVLM 256M with one tile an image: 3 prompts x 3 samples for each image, all of 32 tokens, in float32."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
import transformers

from benchmarks import llama_peer
from benchmarks.common import ON_GPU, format_comparison, load_face_images, select_size, time_call, time_interleaved
from vlm_culture import Audit
from vlm_culture.models.api.payloads import build_chat_content, encode_image
from vlm_culture.models.loading import load_model
from vlm_culture.models.protocols import Question, Request

MODEL, SAMPLES = "HuggingFaceTB/SmolVLM-256M-Instruct", 3
TOKENS = select_size(32, 4)
# Images for us, the careful script and the padded batch. On a CPU the slow ones get fewer, to keep the run short.
OUR_IMAGE_COUNT, SHARED_IMAGE_COUNT, PADDED_IMAGE_COUNT = select_size((64, 64, 32) if ON_GPU else (16, 4, 2), (1, 1, 1))


class TransformersBaseline:
    """Two ways to use ``generate``. Both put every response of their images in one left-padded batch."""

    def __init__(self, directory, device):
        self.network = transformers.AutoModelForImageTextToText.from_pretrained(directory, dtype=torch.float32).to(
            device
        )
        self.processor = transformers.AutoProcessor.from_pretrained(directory)
        self.processor.tokenizer.padding_side = "left"

    def generate_padded(self, requests, **options):
        """Each row has its own copy of the image."""
        prompt_pairs = [(item.prompt, request.image.load_image()) for request in requests for item in request.questions]
        return self._generate(self._build_inputs(prompt_pairs), options)

    @torch.inference_mode()
    def generate_shared(self, requests, **options):
        """Each image is prepared and encoded once."""
        features, rows = [], []
        for request in requests:
            prompt = request.questions[0].prompt
            inputs = self._build_inputs([(prompt, request.image.load_image())])
            encoded = self.network.model.get_image_features(inputs["pixel_values"], inputs["pixel_attention_mask"])
            features += list(encoded.pooler_output) * len(request.questions)
            chat = self.processor.decode(inputs["input_ids"][0])
            rows += [chat.replace(prompt, item.prompt) for item in request.questions]
        inputs = self.processor.tokenizer(rows, padding=True, add_special_tokens=False, return_tensors="pt")
        images = {"image": type(encoded)(pooler_output=features)}
        return self._generate({**inputs.to(self.network.device), "mm_encoder_outputs": images}, options)

    def _build_inputs(self, prompt_pairs):
        contents = [[{"type": "image"}, {"type": "text", "text": prompt}] for prompt, _ in prompt_pairs]
        chats = [[{"role": "user", "content": content}] for content in contents]
        texts = self.processor.apply_chat_template(chats, add_generation_prompt=True)
        options = {"do_image_splitting": False, "padding": True, "add_special_tokens": False, "return_tensors": "pt"}
        return self.processor(text=texts, images=[[image] for _, image in prompt_pairs], **options).to(
            self.network.device
        )

    def _generate(self, inputs, options):
        tokens = self.network.generate(**inputs, **options)[:, inputs["input_ids"].shape[1] :]
        return self.processor.batch_decode(tokens, skip_special_tokens=True)


def time_per_image(function, requests, **options):
    return time_call(lambda: function(requests, **options))[0] / len(requests)


def run_benchmarks(temporary_directory):
    audit = Audit(models=[MODEL], store=temporary_directory / "store")
    settings, model = audit.study.values, audit.execution.generators[0]
    prompts = [settings.prompt.format(adjective="national", value_type=name) for name in settings.value_types]
    sample_prompts = [prompt for prompt in prompts for _ in range(select_size(SAMPLES, 1))]
    requests = [
        Request(
            item.key,
            item,
            tuple(Question(str(index), prompt, 9 * image_index + index) for index, prompt in enumerate(sample_prompts)),
        )
        for image_index, item in enumerate(load_face_images(temporary_directory, max(OUR_IMAGE_COUNT, 16)))
    ]
    generator, sampling = load_model(model), settings.sampling.model_copy(update={"max_new_tokens": TOKENS})
    peer = TransformersBaseline(model.get_config_directory(), generator.network.device)

    def generate_ours(selected, **changes):
        return [
            item.text for batch in generator.generate(selected, sampling.model_copy(update=changes)) for item in batch
        ]

    # These also warm each one up.
    unique_requests = [
        replace(requests[0], questions=tuple({item.prompt: item for item in requests[0].questions}.values()))
    ]
    greedy = {"do_sample": False, "max_new_tokens": TOKENS}
    expected = peer.generate_padded(unique_requests, **greedy)
    greedy_texts = {
        "ours": generate_ours(unique_requests, temperature=0),
        "the careful script": peer.generate_shared(unique_requests, **greedy),
    }

    generator.stop_token_ids = torch.tensor([-1])  # so that every response runs to the cap
    sampling_options = {"do_sample": True, "temperature": sampling.temperature, "top_k": sampling.top_k}
    sampling_options |= {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    functions = [
        lambda: generate_ours(requests[:OUR_IMAGE_COUNT]),
        lambda: peer.generate_shared(requests[:SHARED_IMAGE_COUNT], **sampling_options),
        lambda: peer.generate_padded(requests[:PADDED_IMAGE_COUNT], **sampling_options),
    ]
    runs = zip(
        time_interleaved(functions, select_size(3, 1)),
        (OUR_IMAGE_COUNT, SHARED_IMAGE_COUNT, PADDED_IMAGE_COUNT),
        strict=True,
    )
    seconds, shared_seconds, padded_seconds = (total_seconds / images for (total_seconds, _), images in runs)
    name = "an image's 9 responses, beside"
    yield format_comparison(f"{name} a careful script", seconds, shared_seconds, " s")
    yield format_comparison(f"{name} a padded batch", seconds, padded_seconds, " s")

    if shutil.which("cmake") and not ON_GPU:
        with llama_peer.start_server(model.get_config_directory(), torch.get_num_threads(), slots=9) as post:

            def generate_served(selected, workers=1, **options):
                body = {"max_tokens": TOKENS, "top_k": sampling.top_k, "top_p": 1, "min_p": 0, **options}
                chats = [
                    build_chat_content(prompt, encode_image(item.image.load_image()))
                    for item in selected
                    for prompt in prompts
                ]
                with ThreadPoolExecutor(workers) as pool:
                    replies = pool.map(
                        lambda chat: post(body | {"messages": [{"role": "user", "content": chat}]}), chats
                    )
                    return [reply["choices"][0]["message"]["content"] for reply in replies]

            greedy_texts["llama.cpp"] = generate_served(unique_requests, temperature=0)
            sampling_options = {"n": SAMPLES, "temperature": sampling.temperature, "ignore_eos": True}
            # One request at a time reuses the cached image, and three at a time fill the batch. It gets the better.
            peer_value = min(
                time_per_image(
                    generate_served, requests[2 * workers :][: select_size(2, 1)], workers=workers, **sampling_options
                )
                for workers in select_size((1, 3), (1,))
            )
        yield format_comparison(f"{name} llama.cpp's server", seconds, peer_value, " s")
    match_counts = {
        system: sum(a.strip() == b.strip() for a, b in zip(texts, expected, strict=True))
        for system, texts in greedy_texts.items()
    }
    yield (
        "greedy texts that equal the padded batch's, of 3",
        "; ".join(f"{system} {count}" for system, count in match_counts.items()),
    )
