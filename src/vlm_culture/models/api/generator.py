"""A ``Generator`` that sends concurrent requests to a server."""

import queue
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import islice

from vlm_culture.errors import StudyError
from vlm_culture.models.api.client import Client, RequestError, get_api_key
from vlm_culture.models.api.payloads import CHECK_SAMPLING, Completion, create_check_image, encode_image
from vlm_culture.models.protocols import Question, Request, Response
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.models.settings import Model, Sampling, get_base_name
from vlm_culture.progress import log

MAX_CONSECUTIVE_FAILURES = 5  # this many distinct images point to the server or its settings
_TIMEOUT_SECONDS = 600
_TRIAL_TIMEOUT_SECONDS = 180  # a server may load its model on the first request
_POLL_SECONDS = 1.0
_TRIAL_IMAGE_PROMPT = "What does this picture remind you of?"
_TRIAL_TEXT_PROMPT = "Name six things that a stranger might care about."

_Outcome = tuple[Request, Response | Exception]


class ServerGenerator:
    device_name = "server"

    def __init__(self, model: ResolvedModel) -> None:
        self.entry = model.entry
        get_api_key(self.entry)  # raises if the key is missing

    def run_trial(self, *, with_image: bool = False) -> None:
        """Send one request, with an image if ``images``, and raise StudyError on a wrong model name, key or field."""
        entry = self.entry
        client = Client(entry, _TRIAL_TIMEOUT_SECONDS, retry_errors=False)
        prompt = _TRIAL_IMAGE_PROMPT if with_image else _TRIAL_TEXT_PROMPT
        server = f"The server for '{entry.label}' at {entry.source}"
        try:
            model_ids = [model["id"] for model in client.list_models()]
            completion = client.request_completion(Question("", prompt, 0), create_check_image(prompt), CHECK_SAMPLING)
        except RequestError as error:
            hint = _suggest_model_ids(entry, model_ids) if error.status in (400, 404) else ""
            if error.status is None and entry.get_it_from:
                hint = f" To get it: {entry.get_it_from}."
            raise StudyError(f"{server} {error}{hint}") from None

        if completion.text is None:
            raise StudyError(f"{server} blocks the trial prompt '{prompt}' Check its content filter.")
        if completion.is_truncated and not completion.has_answer:
            raise StudyError(
                f"{server} reaches the token limit before it answers. Raise the limit in 'request', or reduce its "
                "reasoning in 'request' or 'chat_template'."
            )
        if len(model_ids) == 1 and not _is_expected_model(entry, model_ids[0], completion):
            raise StudyError(f"{server} serves '{model_ids[0]}' for any requested model. Set 'served_as' to that name.")
        if completion.system_fingerprint == "fp_ollama":
            log.warning(
                f"'{entry.label}' is served by Ollama, whose OpenAI API ignores top_k, min_p, the repeat penalty and "
                "'chat_template'. Set 'api: ollama' to send them."
            )

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[list[Response]]:
        """Yield responses as they arrive. Failed questions are skipped, and reported in a StudyError at the end.

        After a server-wide error, no more requests are sent, and the responses in flight are still yielded.
        """
        client = Client(self.entry, _TIMEOUT_SECONDS)
        outcome_queue: queue.SimpleQueue[_Outcome] = queue.SimpleQueue()

        def send_question(request: Request, question: Question, image: str | None) -> None:
            try:
                completion = client.request_completion(question, image, sampling)
                text = completion.text and client.redact_api_key(completion.text)
                outcome_queue.put((request, Response(question.key, text, completion.is_truncated)))
            except Exception as error:  # re-raised in the main thread
                outcome_queue.put((request, error))

        unsent_questions, running_count, tracker = _iterate_questions(requests), 0, _FailureTracker()
        try:
            while True:
                free_slots = 0 if client.stop_event.is_set() else self.entry.concurrency - running_count
                try:
                    for arguments in islice(unsent_questions, free_slots):
                        # Ctrl-C waits for the threads of a pool, but not for daemon threads.
                        threading.Thread(target=send_question, args=arguments, daemon=True).start()
                        running_count += 1
                except StudyError as image_error:
                    tracker.fatal_error = tracker.fatal_error or image_error
                if not running_count:
                    break
                outcomes = _drain_queue(outcome_queue)
                running_count -= len(outcomes)
                for request, outcome in outcomes:
                    tracker.record_outcome(request, outcome)
                if tracker.should_stop:
                    client.stop_event.set()
                yield [outcome for _, outcome in outcomes if isinstance(outcome, Response)]
        finally:
            client.stop_event.set()
        tracker.raise_if_failed(self.entry.label)


@dataclass
class _FailureTracker:
    """The failed questions, the keys of the requests that failed since the last success, and any fatal error."""

    failures: list[tuple[Request, RequestError]] = field(default_factory=list)
    consecutive_keys: set[str] = field(default_factory=set)
    fatal_error: Exception | None = None

    def record_outcome(self, request: Request, outcome: Response | Exception) -> None:
        if isinstance(outcome, Response):
            self.consecutive_keys.clear()
        elif isinstance(outcome, RequestError) and outcome.is_request_specific:
            self.failures.append((request, outcome))
            self.consecutive_keys.add(request.key)
        elif self.fatal_error is None:
            self.fatal_error = outcome
            if isinstance(outcome, RequestError):
                self.failures.insert(0, (request, outcome))

    @property
    def should_stop(self) -> bool:
        return self.fatal_error is not None or len(self.consecutive_keys) >= MAX_CONSECUTIVE_FAILURES

    def raise_if_failed(self, model_name: str) -> None:
        if self.fatal_error and not isinstance(self.fatal_error, RequestError):
            raise self.fatal_error
        if self.failures:
            request, error = self.failures[0]
            suffix = f", and {len(self.failures) - 1:,} more failed" if len(self.failures) > 1 else ""
            raise StudyError(
                f"The server for '{model_name}' {error} The request had {_describe_image(request)}{suffix}. "
                "Completed responses are stored; run again to resume."
            )


def _describe_image(request: Request) -> str:
    if not request.image:
        return "no image"
    background = f" on the background {request.image.background_path}" if request.image.background_path else ""
    return f"the image {request.image.path}{background}"


def _iterate_questions(requests: Sequence[Request]) -> Iterator[tuple[Request, Question, str | None]]:
    """Yield each question with its request and its encoded image. Images are loaded lazily, once each."""
    for request in requests:
        image = encode_image(request.image.load_image()) if request.image else None
        for question in request.questions:
            yield request, question, image


def _drain_queue(outcome_queue: queue.SimpleQueue[_Outcome]) -> list[_Outcome]:
    """Return all queued outcomes, or none after ``_POLL_SECONDS``, so that the caller can save its buffer."""
    try:
        return [outcome_queue.get(timeout=_POLL_SECONDS), *(outcome_queue.get() for _ in range(outcome_queue.qsize()))]
    except queue.Empty:
        return []


def _suggest_model_ids(entry: Model, model_ids: list[str]) -> str:
    if not model_ids or entry.served_as in model_ids:
        return ""
    closest_ids = get_close_matches(entry.served_as or "", model_ids, n=3, cutoff=0)
    return f" It does not list '{entry.served_as}'. Closest matches: {', '.join(closest_ids)}."


def _is_expected_model(entry: Model, model_id: str, completion: Completion) -> bool:
    """A single-model server such as llama.cpp accepts any model name, and may echo it in the response."""
    reported_names = [model_id] if completion.model == entry.served_as else [model_id, completion.model]
    return any(get_base_name(entry.served_as or "").lower() in name.lower() for name in reported_names)
