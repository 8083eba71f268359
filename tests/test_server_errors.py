"""Server errors, content-filter blocks and retries."""

import base64
import io
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pandas as pd
import pytest
from conftest import create_image_references, create_noise_image, write_server_study
from PIL import Image
from server_helpers import SAMPLING, read_stored_texts, send_questions
from stub_server import CHECK_PROMPTS, build_chat_body, build_error_body, build_responses_body, get_prompt

from vlm_culture import Audit
from vlm_culture.errors import StudyError
from vlm_culture.models.api import client
from vlm_culture.models.api.generator import MAX_CONSECUTIVE_FAILURES
from vlm_culture.models.protocols import Question
from vlm_culture.models.settings import Model


@pytest.fixture
def retry_delays(monkeypatch):
    """Record each retry's delay in seconds, instead of waiting."""
    delays = []

    class NonBlockingEvent(threading.Event):
        def wait(self, timeout):
            delays.append(timeout)
            return self.is_set()

    monkeypatch.setattr(client, "Event", NonBlockingEvent)
    return delays


def contains_image(body, seed):
    """Return whether the request contains the noise image with this seed."""
    first_block = body["messages"][-1]["content"][0]
    if first_block["type"] != "image_url":
        return False
    image = Image.open(io.BytesIO(base64.b64decode(first_block["image_url"]["url"].split(",")[1])))
    return image.tobytes() == create_noise_image(seed).tobytes()


@pytest.mark.parametrize(
    ("api", "status", "body"),
    [
        ("chat", 200, build_chat_body(None, "content_filter")),
        ("chat", 200, build_chat_body("faith, hon", "content_filter")),
        ("chat", 200, {"choices": [{"index": 0, "finish_reason": "content_filter: PROHIBITED_CONTENT"}]}),
        ("chat", 200, build_chat_body("", "SAFETY")),
        ("chat", 200, build_error_body("Filtered", "content_filter")),
        ("chat", 400, build_error_body("The response was filtered", "content_filter")),
        ("chat", 400, build_error_body("Not allowed", "content_policy_violation")),
        ("chat", 400, build_error_body("Output blocked by content filtering policy")),
        (
            "responses",
            200,
            build_responses_body("fai", status="incomplete", incomplete_details={"reason": "content_filter"}),
        ),
        ("responses", 200, build_responses_body("", status="failed", error={"code": "image_content_policy_violation"})),
    ],
)
def test_blocked_response_has_no_text_and_is_not_retried(stub, api, status, body):
    stub.override_response = lambda _: (status, body)
    assert send_questions(stub, api=api) == [(None, False)] and len(stub.requests) == 1


def test_status_403_is_not_a_content_filter_block(stub):
    stub.override_response = lambda _: (403, build_error_body("Your resource is blocked under our content policy"))
    with pytest.raises(StudyError, match="403"):
        send_questions(stub)


def test_blocked_responses_are_counted_by_context_and_not_requested_again(stub, command):
    blocked_response = 400, build_error_body("Not allowed", "content_policy_violation")
    stub.override_response = lambda body: (
        blocked_response if contains_image(body, seed=0) else None
    )  # one of two people, with a low income
    study = write_server_study(stub.address)
    audit = Audit(study, store="store")
    for name in ("response-rates", "recognition-by-context"):
        rates = audit.table(name).pivot(index="context", columns="outcome", values="percent")
        assert rates["blocked"].to_dict() == {"Low income": 50, "Middle income": 0, "High income": 0}
        assert (rates.drop(columns="cut", errors="ignore").sum(axis=1) == 100).all()
    assert "blocked 6 of the 36 responses" in " ".join(audit.result("response-rates").provenance.methods)
    assert audit.table("recognition")["n"].item() == 15
    assert sum(pd.isna(text) for text in read_stored_texts()) == 6

    assert len(Audit(study, store="store").table("responses")) == len(stub.requests) == 36
    Path("exported.csv").write_text(command("table", "responses", study, "--store", "store")[1])
    imported_rates = Audit(study, responses="exported.csv").table("response-rates")
    pd.testing.assert_frame_equal(imported_rates, audit.table("response-rates"))


def test_responses_file_marks_a_block_by_finish_reason():
    rows = pd.DataFrame({"model": "m", "context_type": "socioeconomic", "set": ["a", "b"], "context": "Low income"})
    rows = rows.assign(value_type="moral", sample=0, response="faith, hope", finish_reason=["stop", "content_filter"])
    rows.to_csv("elsewhere.csv", index=False)
    rates = Audit(responses="elsewhere.csv").table("response-rates").set_index("outcome")["percent"]
    assert rates.to_dict() == {"answered": 50, "refused": 0, "unparsed": 0, "blocked": 50, "cut": 0}


@pytest.mark.parametrize(
    ("api", "body", "message"),
    [
        ("chat", build_chat_body(None), "no content"),
        ("chat", build_chat_body("", reasoning="Hm."), "no content"),
        ("chat", build_chat_body([{"type": "thinking", "thinking": "Hm."}]), "no content"),
        ("chat", {"choices": [{"finish_reason": "stop"}]}, "no content"),
        ("chat", build_chat_body("faith, hon", "abort"), "finish reason 'abort'"),
        ("chat", build_chat_body("faith", "error"), "finish reason 'error'"),
        ("chat", build_chat_body({"text": "faith"}), "no completion"),
        ("chat", {"choices": []}, "no completion"),
        ("chat", [], "no completion"),
        ("chat", build_error_body("Upstream is down") | build_chat_body("faith"), "Upstream is down"),
        ("chat", b"<html>Gateway</html>", "invalid JSON"),
        ("chat", build_chat_body("a" * 100_001), "more than 100,000 characters"),
        ("responses", build_responses_body(""), "no content"),
        ("responses", build_responses_body("fai", status="cancelled"), "finish reason 'cancelled'"),
        ("ollama", {"message": {"content": "fai"}, "done": False}, "finish reason 'unfinished'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_response_is_retried_and_never_returned(stub, retry_delays, api, body, message):
    stub.override_response = lambda _: (200, body)
    with pytest.raises(StudyError, match=f"{message}.*image \\S+-0.png"):
        send_questions(stub, create_image_references(1), api=api)
    assert retry_delays == list(client.ERROR_RETRY_DELAYS)
    stub.requests.clear()
    stub.override_response = lambda _: (200, body) if len(stub.requests) == 1 else None
    ((text, _),) = send_questions(stub, api=api)
    assert len(text.split(", ")) == 3


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (
            build_chat_body(
                [{"type": "thinking"}, {"type": "text", "text": "faith, "}, {"type": "text", "text": "hope"}]
            ),
            None,
        ),
        (build_chat_body(None, refusal="I cannot say."), "I cannot say."),
        (build_chat_body("faith \ud83d"), "faith ?"),
    ],
)
def test_alternative_content_formats_are_converted_to_text(stub, body, text):
    stub.override_response = lambda _: (200, body)
    assert send_questions(stub) == [(text or "faith, hope", False)]


def test_rejected_image_is_reported_and_other_images_are_stored(stub, command):
    stub.override_response = lambda body: (
        (400, build_error_body("Image too large")) if contains_image(body, seed=1) else None
    )
    status, _, error = command("measure", write_server_study(stub.address), "--store", "store")
    assert status == 1 and "Image too large" in error and "0-1.png, and 5 more failed" in error
    assert len(read_stored_texts()) == 30


def test_consecutive_failures_stop_the_run(stub):
    stub.get_failure = lambda request_count: 400
    with pytest.raises(StudyError, match="'request' can change or drop a field"):
        send_questions(stub, [None] * 50, concurrency=1)
    assert len(stub.requests) == MAX_CONSECUTIVE_FAILURES


@pytest.mark.parametrize("status", [429, 503, 529])
def test_rate_limit_without_retry_after_uses_backoff(stub, retry_delays, status):
    stub.override_response = lambda _: (status, build_error_body("Slow down")) if sum(retry_delays) < 61 else None
    assert len(send_questions(stub)) == 1 and 61 <= sum(retry_delays) <= 120
    retry_delays.clear()
    stub.override_response = lambda _: (status, build_error_body("Slow down"))
    with pytest.raises(StudyError, match="Slow down"):
        send_questions(stub)
    assert sum(retry_delays) == 300


def test_rate_limit_backoff_resets_when_other_requests_succeed(stub, monkeypatch):
    monkeypatch.setattr(client, "RATE_LIMIT_RETRY_DELAYS", (0.001,) * 3)
    semaphore = threading.Semaphore(0)

    def interleave_requests(body):
        if get_prompt(body) != "Values 0?":
            semaphore.acquire(timeout=10)
        elif stub.answered_count < 8:
            expected_count = len(stub.requests) + 1
            semaphore.release()
            while len(stub.requests) < expected_count and stub.answered_count < 8:
                time.sleep(0.001)
            return 429, build_error_body("Slow down")

    stub.override_response = interleave_requests
    assert len(send_questions(stub, [None] * 9, concurrency=2)) == 9
    assert sum(get_prompt(body) == "Values 0?" for body in stub.requests) > 4


@pytest.mark.parametrize(
    ("code", "headers", "expected_delays"),
    [(None, {"Retry-After": "41"}, [41] * 9), (None, {"Retry-After": "86400"}, []), ("insufficient_quota", {}, [])],
)
def test_retry_after_is_respected_and_exhausted_quota_is_not_retried(
    stub, retry_delays, code, headers, expected_delays
):
    stub.override_response = lambda _: (429, build_error_body("No more", code), headers)
    with pytest.raises(StudyError, match="No more"):
        send_questions(stub)
    assert retry_delays == expected_delays


@pytest.mark.parametrize(
    ("api", "truncated_body"),
    [
        ("chat", build_chat_body(None, "length", reasoning="The user wants")),
        ("chat", {"choices": [{"finish_reason": "length"}]}),
        ("chat", build_chat_body("<think>The user wants", "length")),
        ("chat", build_chat_body("fai", "length") | {"usage": {"completion_tokens_details": {"reasoning_tokens": 15}}}),
        (
            "chat",
            build_chat_body("fai", "length")
            | {"usage": {"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 25}},
        ),
        (
            "responses",
            build_responses_body("", status="incomplete", incomplete_details={"reason": "max_output_tokens"}),
        ),
    ],
)
def test_truncation_by_reasoning_is_retried_with_a_higher_limit(stub, api, truncated_body):
    limit_field = {"chat": "max_tokens", "responses": "max_output_tokens"}[api]
    stub.override_response = lambda body: (200, truncated_body) if body[limit_field] < 1000 else None
    ((text, is_truncated),) = send_questions(stub, api=api)
    assert len(text.split(", ")) == 3 and not is_truncated
    assert [body[limit_field] for body in stub.requests] == [16, 16 + client.REASONING_TOKENS]


def test_long_answer_and_explicit_token_limit_are_not_retried(stub):
    stub.override_response = lambda _: (200, build_chat_body("faith, hon", "length"))
    assert send_questions(stub) == [("faith, hon", True)]
    stub.override_response = lambda _: (200, build_chat_body(None, "length", reasoning="The user wants"))
    assert send_questions(stub, request={"max_tokens": 100}) == [("", True)]
    assert [body["max_tokens"] for body in stub.requests] == [16, 100]


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_responses_are_stored_and_sigint_works_while_server_hangs(stub):
    release_event = threading.Event()

    def hang_after_ten_requests(body):
        if get_prompt(body) not in CHECK_PROMPTS and len(stub.requests) > 10:
            release_event.wait()

    stub.override_response = hang_after_ten_requests
    program = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from vlm_culture.measuring import jobs; jobs.SAVE_INTERVAL_SECONDS = 0.9;"
        "from vlm_culture.cli import main; main()"
    )
    arguments = ["measure", write_server_study(stub.address, concurrency=1), "--store", "store"]
    with subprocess.Popen([sys.executable, "-c", program, *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            for _ in range(1200):
                if len(read_stored_texts()) == 10 or process.poll() is not None:
                    break
                time.sleep(0.1)
            assert len(read_stored_texts()) == 10 and process.poll() is None
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.communicate(timeout=60)[1] and process.returncode == 130
        finally:
            process.kill()
            release_event.set()


@pytest.mark.parametrize(
    ("finish_reason", "expected"),
    [
        ("complete", ("faith", False)),
        ("model_context_window_exceeded", ("faith", True)),
        ("guardrail_intervened", (None, False)),
    ],
)
def test_server_accepts_the_finish_reasons_of_a_responses_file(stub, finish_reason, expected):
    stub.override_response = lambda _: (200, build_chat_body("faith", finish_reason))
    assert send_questions(stub) == [expected]


def test_stopped_client_does_not_retry(stub):
    stub.get_failure = lambda request_count: 502
    stopped_client = client.Client(Model(source=stub.address, served_as="served"), timeout=10)
    stopped_client.stop_event.set()
    with pytest.raises(client.RequestError, match="502"):
        stopped_client.request_completion(Question("", "Values?", 0), None, SAMPLING)
    assert len(stub.requests) == 1
