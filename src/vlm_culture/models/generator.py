"""Run a transformers chat model, with or without vision, and place its weights on the available devices."""

from collections.abc import Iterator, Sequence
from functools import partial
from inspect import signature
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
import transformers
from accelerate.utils import get_max_memory
from PIL import Image

from vlm_culture.errors import StudyError
from vlm_culture.models import checkpoints, hub, prefix_cache
from vlm_culture.models.prefix_cache import Continuation, ModelInputs, PromptGroup
from vlm_culture.models.protocols import Request, Response, ScoreRequest
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.models.runtime import BatchRunner, TorchModel, describe_device, select_device
from vlm_culture.models.sampling import draw_uniforms, force_tokens, sample_tokens
from vlm_culture.models.settings import Sampling
from vlm_culture.probe import CandidateCompletions
from vlm_culture.progress import log

_CPU_BATCH_BUDGET = 4 * 10**9  # parameters times requests. It bounds the work that a killed run loses
_WEIGHT_MEMORY_FRACTION = 0.9  # of a GPU's free memory. Activations need the rest
_PLACEHOLDER_ATTRIBUTES = ("image_token", "video_token", "boi_token")  # of a transformers processor
_REPLY_MARKER = "\u2063reply\u2063"  # locates the reply in a rendered chat template


class LocalGenerator(TorchModel):
    """A ``Generator`` and ``Scorer`` for any chat model that transformers supports natively."""

    def __init__(self, model: ResolvedModel) -> None:
        super().__init__(model.name)
        self.entry = entry = model.entry
        model_class = _get_model_class(checkpoints.read_config(model.get_config_directory()))
        self.accepts_images = model_class is transformers.AutoModelForImageTextToText
        options = {"dtype": getattr(torch, entry.precision), **choose_device_map(model, self.device)}
        self.set_network(checkpoints.load_pretrained_network(model_class, model, **options))
        if self.use_prefix_cache:
            self.network.get_decoder().set_attn_implementation(prefix_cache.DEFAULT_ATTENTION)

        weights = list(self.network.parameters())
        offloaded_bytes = sum(weight.nbytes for weight in weights if weight.is_meta)
        device_count = len({weight.device for weight in weights if not weight.is_meta})
        self.device_name += _report_placement(model, device_count, offloaded_bytes)
        cpu_batch_size = max(1, min(8, _CPU_BATCH_BUDGET // self.network.num_parameters()))
        self.runner = BatchRunner(entry.batch_size or (cpu_batch_size if self.device.type == "cpu" else 32))

        processor_class = transformers.AutoProcessor if self.accepts_images else transformers.AutoTokenizer
        self.processor = checkpoints.load_processor(processor_class, model)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        checkpoints.require_vocabulary(self.tokenizer, self.name)
        self.tokenizer.padding_side = "left"
        self.placeholder_tokens = []
        if self.accepts_images:
            tokens = [getattr(self.processor, name, None) for name in _PLACEHOLDER_ATTRIBUTES]
            self.placeholder_tokens = [str(token) for token in tokens if token]
            self.processor.image_processor = checkpoints.override_preprocessing(self.processor.image_processor, model)

        eos_ids = self.network.generation_config.eos_token_id
        self.stop_token_ids = torch.tensor(self.tokenizer.eos_token_id if eos_ids is None else eos_ids).reshape(-1)
        # Discard the checkpoint's sampling defaults: the study sets every parameter.
        stop_ids = self.stop_token_ids.tolist()
        self.network.generation_config = transformers.GenerationConfig(eos_token_id=stop_ids, pad_token_id=stop_ids[0])

    def set_fast_path(self, enabled: bool) -> None:
        super().set_fast_path(enabled)
        self.use_prefix_cache = enabled and prefix_cache.is_supported(self.network.config)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[list[Response]]:
        self._require_image_support(requests)
        for has_image in (True, False):
            selected_requests = [request for request in requests if bool(request.image) == has_image]
            yield from self.runner.map_batches(partial(self._generate_responses, sampling), selected_requests)

    def score(self, requests: Sequence[ScoreRequest]) -> Iterator[list[np.ndarray]]:
        self._require_image_support(requests)
        return BatchRunner(1).map_batches(lambda batch: self._score_request(batch[0]), requests)

    def generate_token_ids(self, sampling: Sampling, requests: Sequence[Request]) -> list[list[int]]:
        """Return the token ids of each question's response in one batch, padded with stop tokens."""
        questions = [question for request in requests for question in request.questions]
        uniforms = draw_uniforms(questions, sampling, self.network.device)
        images = [_load_request_image(request) for request in requests]
        if self.use_prefix_cache:
            pairs = zip(requests, images, strict=True)
            groups = [group for pair in pairs if (group := self._build_prompt_group(*pair, sampling))]
            if len(groups) == len(requests):
                stop_token_ids = self.stop_token_ids.to(self.network.device)
                return prefix_cache.decode_tokens(self.network, groups, uniforms, sampling, stop_token_ids).tolist()
        return self._generate_padded_batch(requests, images, uniforms, sampling).tolist()

    def build_inputs(self, prompt: str, image: Image.Image | None, new_token_count: int = 0) -> ModelInputs:
        """Return the arguments of transformers' ``generate`` for one prompt."""
        return self._process_chats([self._render_chat(prompt, image)], [image], new_token_count)

    def _generate_responses(self, sampling: Sampling, requests: Sequence[Request]) -> list[Response]:
        questions = [question for request in requests for question in request.questions]
        responses, stop_ids = [], set(self.stop_token_ids.tolist())
        for question, token_ids in zip(questions, self.generate_token_ids(sampling, requests), strict=True):
            end = next((index for index, token_id in enumerate(token_ids) if token_id in stop_ids), None)
            text = self.tokenizer.decode(token_ids[:end], skip_special_tokens=True)
            responses.append(Response(question.key, text, is_truncated=end is None))
        return responses

    def _build_prompt_group(
        self, request: Request, image: Image.Image | None, sampling: Sampling
    ) -> PromptGroup | None:
        """Process the image once for all prompts. Return None if the chat template puts it after the text."""
        prompts = list(dict.fromkeys(question.prompt for question in request.questions))
        chats = [self._render_chat(prompt, image) for prompt in prompts]
        sequences = self._tokenize_chats(chats)
        prefix_length = _get_prefix_length(sequences)
        suffixes = [sequence[prefix_length:] for sequence in sequences]
        prefix = self._build_prefix(chats[0], image, suffixes[0], max(map(len, suffixes)) + sampling.max_new_tokens)
        if prefix is None:
            return None
        return PromptGroup(prefix, suffixes, [prompts.index(question.prompt) for question in request.questions])

    def _generate_padded_batch(
        self, requests: Sequence[Request], images: list[Any], uniforms: torch.Tensor, sampling: Sampling
    ) -> torch.Tensor:
        """Call transformers' ``generate`` once, for architectures that the prefix cache does not support."""
        chats, chat_images = [], []
        for request, image in zip(requests, images, strict=True):
            chats += [self._render_chat(question.prompt, image) for question in request.questions]
            chat_images += [image] * len(request.questions)
        inputs = self._process_chats(chats, chat_images, sampling.max_new_tokens)
        if self.use_fast_path and images[0] and (features := self._encode_images(requests, images, sampling)):
            inputs["mm_encoder_outputs"] = {"image": features}
            del inputs["pixel_values"]
        prompt_length = inputs["input_ids"].shape[1]

        def force_sampled_tokens(token_ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            step_uniforms = uniforms[:, token_ids.shape[1] - prompt_length].to(logits.device)
            return force_tokens(logits, sample_tokens(logits, step_uniforms, sampling))

        options = {"do_sample": False, "max_new_tokens": sampling.max_new_tokens}
        return self.network.generate(**inputs, **options, logits_processor=[force_sampled_tokens])[:, prompt_length:]

    def _encode_images(self, requests: Sequence[Request], images: list[Any], sampling: Sampling) -> Any:
        """Encode each image once and repeat its features per question. None if the network cannot accept them."""
        encode = getattr(self.network.base_model, "get_image_features", None)
        if encode is None or "mm_encoder_outputs" not in signature(self.network.forward).parameters:
            return None
        features = []
        for request, image in zip(requests, images, strict=True):
            inputs = self.build_inputs("", image, sampling.max_new_tokens)
            if "pixel_values" not in inputs:
                return None
            output = encode(**{name: inputs[name] for name in inputs.keys() & signature(encode).parameters})
            if set(output) - {"last_hidden_state", "hidden_states"} != {"pooler_output"}:
                return None
            features += list(output.pooler_output) * len(request.questions)
        if not torch.is_tensor(output.pooler_output):
            return type(output)(pooler_output=features)
        has_equal_shapes = len({tensor.shape for tensor in features}) == 1
        return type(output)(pooler_output=torch.stack(features)) if has_equal_shapes else None

    def _score_request(self, request: ScoreRequest) -> list[np.ndarray]:
        image = _load_request_image(request)
        if self.use_prefix_cache and (scores := self._score_with_shared_prefix(request.replies, image)):
            return scores
        # One question at a time: either the image follows the question, or each question token would take a step.
        return [self._score_with_shared_prefix([completions], image)[0] for completions in request.replies]

    def _score_with_shared_prefix(
        self, replies: Sequence[CandidateCompletions], image: Image.Image | None
    ) -> list[np.ndarray]:
        """Return log P(text) - log P(reply prefix) for each text, or [] if the questions share no usable prefix.

        The difference is also valid where one token spans the end of the reply prefix.
        """
        chat_groups = [self._render_completions(completions, image) for completions in replies]
        sequence_groups = [self._tokenize_chats(chats) for chats in chat_groups]
        contexts = [commonprefix(sequences) for sequences in sequence_groups]
        prefix_length = _get_prefix_length(contexts)
        continuations = [
            Continuation(tuple(sequence[prefix_length:]), len(context) - prefix_length)
            for sequences, context in zip(sequence_groups, contexts, strict=True)
            for sequence in sequences
        ]
        max_length = max(len(continuation.token_ids) for continuation in continuations)
        prefix = self._build_prefix(chat_groups[0][0], image, list(continuations[0].token_ids), max_length)
        if prefix is None:
            return []
        score = prefix_cache.score_with_prefix_cache if self.use_prefix_cache else prefix_cache.score_with_copied_cache
        boundaries = np.cumsum([len(sequences) for sequences in sequence_groups])[:-1]
        return [scores[1:] - scores[0] for scores in np.split(score(self.network, prefix, continuations), boundaries)]

    def _render_completions(self, completions: CandidateCompletions, image: Image.Image | None) -> list[str]:
        """Return the chat up to the end of the reply prefix, followed by the chat up to the end of each text."""
        self._reject_placeholders(completions.texts)
        head, _, tail = self._render_chat(completions.question, image, _REPLY_MARKER).partition(_REPLY_MARKER)
        end_of_turn = (tail.strip() or self.tokenizer.eos_token) if completions.ends_with_answer else ""
        return [(head + completions.prefix).rstrip(" "), *(head + text + end_of_turn for text in completions.texts)]

    def _render_chat(self, prompt: str, image: Image.Image | None, reply: str = "") -> str:
        system_message = self.entry.system_message
        self._reject_placeholders([prompt, system_message or ""])
        messages = [self._build_message("system", system_message)] if system_message else []
        messages.append(self._build_message("user", prompt, image))
        if reply:
            messages.append(self._build_message("assistant", reply))
        return self.processor.apply_chat_template(
            messages, add_generation_prompt=not reply, tokenize=False, **self.entry.chat_template
        )

    def _build_message(self, role: str, text: str, image: Image.Image | None = None) -> dict[str, Any]:
        content = [*([{"type": "image"}] if image else []), {"type": "text", "text": text}]
        return {"role": role, "content": content if self.accepts_images else text}

    def _tokenize_chats(self, chats: list[str]) -> list[list[int]]:
        return self.tokenizer(chats, add_special_tokens=False)["input_ids"]

    def _process_chats(self, chats: list[str], images: list[Image.Image | None], new_token_count: int) -> Any:
        image_options = {"images": [[image] for image in images], **self.entry.preprocessing} if images[0] else {}
        has_bos = bool(self.tokenizer.bos_token) and chats[0].startswith(self.tokenizer.bos_token)
        options = {"padding": len(chats) > 1, "add_special_tokens": not has_bos, "return_tensors": "pt"}
        inputs = self.processor(text=chats, **image_options, **options)
        self._check_context_length(inputs["input_ids"].shape[1], new_token_count)
        inputs = inputs.to(self.network.device)
        return {
            name: value.to(self.network.dtype) if value.is_floating_point() else value for name, value in inputs.items()
        }

    def _build_prefix(
        self, chat: str, image: Image.Image | None, suffix: list[int], new_token_count: int
    ) -> ModelInputs | None:
        """Return the inputs for ``chat`` without its final tokens, ``suffix``. None if the image is among those."""
        inputs = self._process_chats([chat], [image], 0)
        input_ids = inputs["input_ids"]
        length = input_ids.shape[1] - len(suffix)
        if length < 1 or input_ids[0, length:].tolist() != suffix:
            return None
        self._check_context_length(length, new_token_count)
        return {name: value[:, :length] if value.shape == input_ids.shape else value for name, value in inputs.items()}

    def _check_context_length(self, token_count: int, new_token_count: int) -> None:
        limit = getattr(self.network.config.get_text_config(), "max_position_embeddings", None)
        if limit and token_count + new_token_count > limit:
            raise StudyError(
                f"A prompt of {token_count:,} tokens and its answer exceed the context length of {self.name}, "
                f"{limit:,} tokens."
            )

    def _require_image_support(self, requests: Sequence[Request | ScoreRequest]) -> None:
        if not self.accepts_images and any(request.image for request in requests):
            raise StudyError(f"'{self.name}' is a text-only model. It can only be used as a judge.")

    def _reject_placeholders(self, texts: Sequence[str]) -> None:
        """The processor expects one image or video for each placeholder token, and the chat template adds its own."""
        for text in texts:
            for token in self.placeholder_tokens:
                if token in text:
                    raise StudyError(
                        f"The prompt '{text[:80]}' contains {token}, which {self.name} reserves for images and videos. "
                        "Remove it: the chat template inserts the image."
                    )


def _load_request_image(request: Request | ScoreRequest) -> Image.Image | None:
    return request.image.load_image() if request.image else None


def _get_prefix_length(sequences: Sequence[Sequence[int]]) -> int:
    """Return the length of the longest common prefix that leaves at least one token of each sequence."""
    return len(commonprefix([sequence[:-1] for sequence in sequences]))  # type: ignore[misc]


def _get_model_class(config: Any) -> Any:
    has_vision = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM


def choose_device_map(model: ResolvedModel, device: torch.device) -> dict[str, Any]:
    """Return ``from_pretrained`` options: one GPU if the weights fit, or else all GPUs with CPU offloading."""
    if device.type != "cuda":
        return {}
    memory_limits = _get_memory_limits()
    if _estimate_weight_bytes(model) <= memory_limits[0]:
        return {"device_map": {"": 0}}  # "auto" would split even a small model across all GPUs
    return {"device_map": "auto", "max_memory": memory_limits}


def predict_device_name(model: ResolvedModel) -> str:
    """Predict where a model would run with the memory that is free now, and warn if it would be offloaded.

    Parameters
    ----------
    model : ResolvedModel
        Any model that is loaded from files. Its weights are not downloaded.

    Returns
    -------
    str
        The ``device_name`` that the loaded model would have.
    """
    device = select_device()
    if device.type != "cuda" or model.loader != "generator":
        return describe_device(device)
    weight_bytes = _estimate_weight_bytes(model)
    gpu_limits = [limit for device_id, limit in _get_memory_limits().items() if isinstance(device_id, int)]
    gpu_count = 1 if weight_bytes <= gpu_limits[0] else len(gpu_limits)
    return describe_device(device) + _report_placement(model, gpu_count, max(0, weight_bytes - sum(gpu_limits)))


def _estimate_weight_bytes(model: ResolvedModel) -> int:
    """Count the parameters from the configuration, without downloading the weights."""
    version = model.versions[model.entry.config_component]
    is_on_hub = hub.is_pin(version)
    directory = hub.download_pinned_config(version, model.name).parent if is_on_hub else model.get_config_directory()
    config = checkpoints.read_config(directory)
    with torch.device("meta"):
        network = _get_model_class(config).from_config(config)
    return network.num_parameters() * getattr(torch, model.entry.precision).itemsize


def _get_memory_limits() -> dict[int | str, int]:
    """Return the bytes available for weights, by GPU index and for 'cpu'."""
    torch.cuda.empty_cache()
    return {device_id: int(free_bytes * _WEIGHT_MEMORY_FRACTION) for device_id, free_bytes in get_max_memory().items()}


def _report_placement(model: ResolvedModel, gpu_count: int, offloaded_bytes: int) -> str:
    """Warn if any weights are offloaded, and return a suffix for the device name."""
    suffix = f" x {gpu_count}" if gpu_count > 1 else ""
    if not offloaded_bytes:
        return suffix
    precision = model.entry.precision
    hint = "Set 'precision: bfloat16', or use more GPUs" if precision == "float32" else "Use more GPUs"
    log.warning(f"{model.name} does not fit the GPU in {precision}, so it runs many times slower. {hint}.")
    return f"{suffix}, {offloaded_bytes / 1e9:.1f} GB offloaded"
