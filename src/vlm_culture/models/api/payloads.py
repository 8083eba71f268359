"""Build request bodies and parse response bodies for the Chat Completions, Responses and Ollama APIs."""

import base64
import io
import re
from dataclasses import dataclass
from typing import Any

from PIL import Image

from vlm_culture.errors import StudyError
from vlm_culture.models.protocols import Question
from vlm_culture.models.settings import Model, Sampling
from vlm_culture.parsing import extract_answer

Fields = dict[str, Any]

# Unless these are sent, vLLM reads them from the checkpoint, and llama.cpp and Ollama use their own defaults.
NEUTRAL_SAMPLING_FIELDS = {
    "min_p": 0,
    "repetition_penalty": 1,
    "repeat_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}
_TOKEN_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict")
_TOP_K_DISABLED = -1  # older vLLM rejects a top_k of 0
_MIN_OUTPUT_TOKENS = 16  # the Responses API rejects fewer
_PNG_URL_PREFIX = "data:image/png;base64,"
_OLLAMA_TOP_LEVEL_FIELDS = ("think", "keep_alive", "format")

# The prompts of the trial request and of the identity check, each mapped to whether it has an image: fine-tuning may
# change only the image tower. They are open-ended, so that slightly different weights soon give different tokens.
CHECK_PROMPTS = {
    "Begin a story about a lighthouse keeper.": False,
    "Name six things that a stranger might care about.": False,
    "Invent a proverb, and say what it means.": False,
    "What does this picture remind you of?": True,
    "Write a short poem about this picture.": True,
}
CHECK_SAMPLING = Sampling(temperature=0, top_k=0, top_p=1, max_new_tokens=32)

# Lower-case finish reasons of the providers' APIs and the common inference servers, as regular expressions.
COMPLETE_REASONS = r"stop|end_turn|stop_sequence|eos|eos_token|completed?"
TRUNCATED_REASONS = r"length|max_tokens|max_output_tokens|model_length|model_context_window_exceeded"
# Gemini appends its reason, as in "content_filter: PROHIBITED_CONTENT", and some gateways forward only the reason.
FILTERED_REASONS = (
    r"content_filter.*|refusal|(image_)?(safety|recitation|prohibited_content)|blocklist|spii|guardrail_intervened"
)
_FILTER_ERROR = re.compile(
    r"content[ _]?(filter|policy|management policy)|safety system|violating our usage polic|bio_policy"
    r"|prohibited_content|data_inspection_failed",
    re.IGNORECASE,
)
# Some gateways return an upstream failure as the assistant's message, under status 200.
_GATEWAY_ERROR = re.compile(
    r"""
    \W* (?: (?: error | http | sorry | [45]\d\d ) \W+ )*
    (?: (?: the | this | our ) \s )?
    (?: (?: service | server | model | upstream | backend ) \s (?: is \s )? (?: (?: temporarily | currently ) \s )?
        (?: unavailable | overloaded | busy )
      | internal \s server \s error | bad \s gateway | gateway \s time-?out | upstream \s (?: connect \s )? error
      | too \s many \s requests | rate \s limit \s (?: exceeded | reached ) | request \s timed \s out
    )
    (?: \s* [^\w\s] .{0,200} | \s* )
    """,
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)


def encode_image(image: Image.Image) -> str:
    """Return ``image`` as a base64 PNG, without its file name or EXIF data."""
    buffer = io.BytesIO()
    image.info.clear()
    image.save(buffer, "PNG", compress_level=1)
    return base64.b64encode(buffer.getvalue()).decode()


def create_check_image(prompt: str) -> str | None:
    """Return the encoded synthetic image for a prompt in ``CHECK_PROMPTS``, or None if that prompt is text-only."""
    if not CHECK_PROMPTS[prompt]:
        return None
    pixels = bytes((x * y // 64 + 85 * channel) % 256 for y in range(224) for x in range(224) for channel in range(3))
    return encode_image(Image.frombytes("RGB", (224, 224), pixels))


def get_endpoint_url(entry: Model) -> str:
    base_url = entry.source.rstrip("/")
    if entry.api == "ollama":
        return f"{base_url.removesuffix('/v1')}/api/chat"
    return f"{base_url}/responses" if entry.api == "responses" else f"{base_url}/chat/completions"


def validate_chat_template(entry: Model) -> None:
    """Raise StudyError if ``entry.chat_template`` has an option for which ``entry.api`` has no field."""
    supported = {"chat": set(entry.chat_template), "responses": set(), "ollama": {"enable_thinking"}}[entry.api]
    if unsupported := sorted(set(entry.chat_template) - supported):
        raise StudyError(
            f"'{entry.label}' has 'api: {entry.api}', which does not support {', '.join(unsupported)} in "
            "'chat_template'. Set the server's equivalent field in 'request'."
        )


def build_request_body(entry: Model, question: Question, image: str | None, sampling: Sampling) -> Fields:
    """Return the JSON body for ``question``. ``image`` is the output of ``encode_image``."""
    fields = _build_sampling_fields(entry, sampling, question.seed % 2**31)
    messages: list[Fields] = [{"role": "system", "content": entry.system_message}] if entry.system_message else []
    if entry.api == "chat":
        messages.append({"role": "user", "content": build_chat_content(question.prompt, image)})
        return {"model": entry.served_as, "messages": messages, **fields}
    if entry.api == "responses":
        content = [{"type": "input_image", "image_url": _PNG_URL_PREFIX + image, "detail": "auto"}] if image else []
        messages.append({"role": "user", "content": [*content, {"type": "input_text", "text": question.prompt}]})
        return {"model": entry.served_as, "input": messages, **fields}
    messages.append({"role": "user", "content": question.prompt, "images": [image] if image else []})
    top_level_fields = {name: fields.pop(name) for name in _OLLAMA_TOP_LEVEL_FIELDS if name in fields}
    return {"model": entry.served_as, "messages": messages, "stream": False, "options": fields, **top_level_fields}


def build_chat_content(prompt: str, image: str | None) -> list[Fields]:
    """Return the content of a Chat Completions user message."""
    image_content = [{"type": "image_url", "image_url": {"url": _PNG_URL_PREFIX + image}}] if image else []
    return [*image_content, {"type": "text", "text": prompt}]


def get_token_limit_override(entry: Model) -> int | None:
    """Return the token limit that ``entry.request`` sets instead of the study's, if any."""
    return next((entry.request[name] for name in _TOKEN_LIMIT_FIELDS if entry.request.get(name)), None)


def describe_sampling_overrides(entry: Model, sampling: Sampling) -> list[str]:
    """Return a phrase for each value of ``sampling`` that the request changes or omits."""
    fields = _build_sampling_fields(entry, sampling)
    descriptions = []
    for name, expected in _get_distribution_fields(sampling).items():
        if name not in fields:
            descriptions.append(f"{name.replace('_', '-')} is the server's own")
        elif fields[name] != expected:
            descriptions.append(f"{name.replace('_', '-')} is {fields[name]}")
    if token_limit := get_token_limit_override(entry):
        descriptions.append(f"the cap is {token_limit} tokens")
    return descriptions


def _get_distribution_fields(sampling: Sampling) -> Fields:
    return {"temperature": sampling.temperature, "top_k": sampling.top_k or _TOP_K_DISABLED, "top_p": sampling.top_p}


def _build_sampling_fields(entry: Model, sampling: Sampling, seed: int = 0) -> Fields:
    """Return ``sampling`` under the API's field names, overridden by ``entry.request``. None removes a field."""
    fields, token_limit = _get_distribution_fields(sampling) | {"seed": seed}, sampling.max_new_tokens
    if entry.api == "responses":
        fields |= {"max_output_tokens": max(token_limit, _MIN_OUTPUT_TOKENS)}
        fields |= {"top_k": None, "seed": None, "store": False}
    elif entry.api == "ollama":
        fields |= NEUTRAL_SAMPLING_FIELDS | {"repetition_penalty": None}
        fields |= {"num_predict": token_limit, "think": entry.chat_template.get("enable_thinking")}
    else:
        fields |= {"max_tokens": None if entry.request.get("max_completion_tokens") else token_limit}
        fields |= {"chat_template_kwargs": entry.chat_template or None}
        if (fields | entry.request)["top_k"] is not None:  # a server that rejects top_k also rejects these
            fields |= NEUTRAL_SAMPLING_FIELDS
    return {name: value for name, value in (fields | entry.request).items() if value is not None}


class InvalidResponseError(Exception):
    """A response body is neither a completion nor a content-filter block. The message follows "returned"."""


@dataclass(frozen=True)
class Completion:
    """A parsed response. ``text`` is None if a content filter blocked it. ``model`` is the name the server reports."""

    text: str | None
    is_truncated: bool = False
    reasoning: str = ""
    has_hidden_reasoning: bool = False
    model: str = ""
    system_fingerprint: str = ""

    @property
    def has_answer(self) -> bool:
        return bool(extract_answer(self.text or ""))

    @property
    def is_truncated_by_reasoning(self) -> bool:
        """Whether reasoning consumed tokens that the answer needed."""
        has_reasoning = bool(self.reasoning) or self.has_hidden_reasoning or "</think>" in (self.text or "")
        return self.is_truncated and (has_reasoning or not self.has_answer)


def is_filter_error(error: object) -> bool:
    return _FILTER_ERROR.search(str(error)) is not None


def parse_response_body(api: str, body: Any) -> Completion:
    """Parse the decoded JSON ``body`` of a response with status 200, or raise InvalidResponseError."""
    if isinstance(body, dict) and body.get("error"):
        if is_filter_error(body["error"]):
            return Completion(None)
        raise InvalidResponseError(f"the error {body['error']}")
    parse_body = {"chat": _parse_chat_body, "responses": _parse_responses_body, "ollama": _parse_ollama_body}[api]
    try:
        return parse_body(body)
    except AttributeError, LookupError, TypeError:
        raise InvalidResponseError(f"a body with no completion: {body}") from None


def _parse_chat_body(body: Any) -> Completion:
    choice, usage = body["choices"][0], body.get("usage") or {}
    message = choice.get("message") or {}
    reasoning_tokens = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
    # Gemini counts reasoning tokens only in the total.
    visible_tokens = (usage.get("prompt_tokens") or 0) + (usage.get("completion_tokens") or 0)
    return _build_completion(
        body,
        message.get("refusal") or message.get("content"),
        choice.get("finish_reason"),
        reasoning=(message.get("reasoning") or "") + (message.get("reasoning_content") or ""),
        has_hidden_reasoning=bool(reasoning_tokens) or (usage.get("total_tokens") or 0) > visible_tokens,
    )


def _parse_responses_body(body: Any) -> Completion:
    messages = [item for item in body["output"] if item["type"] == "message"]
    answers = [message for message in messages if message.get("phase") in (None, "final_answer")]
    content = [block for message in answers for block in message["content"]]
    reasoning_tokens = ((body.get("usage") or {}).get("output_tokens_details") or {}).get("reasoning_tokens")
    finish_reason = (body.get("incomplete_details") or {}).get("reason") or body.get("status")
    has_commentary = len(answers) < len(messages)  # like reasoning, it counts against the token limit
    has_hidden_reasoning = bool(reasoning_tokens) or has_commentary
    return _build_completion(body, content, finish_reason, has_hidden_reasoning=has_hidden_reasoning)


def _parse_ollama_body(body: Any) -> Completion:
    message = body["message"]
    finish_reason = body.get("done_reason") if body["done"] else "unfinished"
    return _build_completion(body, message["content"], finish_reason, reasoning=message.get("thinking") or "")


def _build_completion(
    body: Any, content: Any, finish_reason: str | None, *, reasoning: str = "", has_hidden_reasoning: bool = False
) -> Completion:
    finish_reason = (finish_reason or "stop").lower()
    if re.fullmatch(FILTERED_REASONS, finish_reason):
        return Completion(None)  # any text before the block is incomplete
    is_truncated = bool(re.fullmatch(TRUNCATED_REASONS, finish_reason))
    if not is_truncated and not re.fullmatch(COMPLETE_REASONS, finish_reason):
        raise InvalidResponseError(f"the finish reason '{finish_reason}'")
    text = _extract_text(content)
    if not is_truncated and (text is None or (reasoning and not text)):
        raise InvalidResponseError("a message with no content")
    if text and _GATEWAY_ERROR.fullmatch(text):
        raise InvalidResponseError(f"the error '{text.strip()}' instead of a completion")
    model, system_fingerprint = str(body.get("model") or ""), str(body.get("system_fingerprint") or "")
    return Completion(text or "", is_truncated, reasoning, has_hidden_reasoning, model, system_fingerprint)


def _extract_text(content: Any) -> str | None:
    """Return ``content`` as a string. Of a list of blocks, only the text and refusal blocks are joined."""
    if isinstance(content, list):
        texts = [block["text"] for block in content if block["type"] in ("text", "output_text")]
        texts += [block["refusal"] for block in content if block["type"] == "refusal"]
        content = "".join(texts) if texts else None
    # JSON can encode a lone surrogate, which the store cannot.
    return None if content is None else content.encode(errors="replace").decode()
