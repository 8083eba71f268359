import os
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pandas as pd
import pytest
from conftest import create_image_references, load_model, write_server_study
from model_helpers import create_manifest, resolve_source
from test_generators import GREEDY, create_requests, generate_responses

from vlm_culture import Audit
from vlm_culture.models.api import client
from vlm_culture.models.api.client import ERROR_RETRY_DELAYS, RATE_LIMIT_RETRY_DELAYS, get_api_key
from vlm_culture.models.api.identity import check_server_identity
from vlm_culture.models.settings import Model

API_KEY = "sk-a-secret-for-tests"


def test_server_crash_loses_no_completed_response(stub, command, monkeypatch):
    monkeypatch.setattr(client, "ERROR_RETRY_DELAYS", (0.001,) * len(ERROR_RETRY_DELAYS))
    study = write_server_study(stub.address, concurrency=4)
    stub.get_failure = lambda request_count: "die" if request_count > 15 else None
    status, _, error = command("measure", study)
    assert status == 1 and "The server for 'served' does not respond" in error
    assert len(stub.requests) <= 15 + 4 * (len(ERROR_RETRY_DELAYS) + 1)
    stub.get_failure = lambda request_count: None
    resumed = Audit(study).table("responses")
    assert stub.answered_count == len(resumed) == 36
    pd.testing.assert_frame_equal(resumed, Audit(study, store="fresh").table("responses"))


@pytest.mark.parametrize(
    ("failure", "attempt_count"),
    [(401, 1), (429, len(RATE_LIMIT_RETRY_DELAYS) + 1), (502, len(ERROR_RETRY_DELAYS) + 1)],
)
def test_retries_are_bounded_and_api_key_is_redacted(stub, command, monkeypatch, failure, attempt_count):
    monkeypatch.setenv("MY_KEY", API_KEY)
    stub.get_failure = lambda request_count: failure if request_count > 1 else None
    status, output, error = command(
        "measure", write_server_study(stub.address, concurrency=1, api_key_env="MY_KEY"), "--store", "store"
    )
    assert status == 1 and len(stub.requests) == 1 + attempt_count and stub.requests[0]["key"] == f"Bearer {API_KEY}"
    assert "Refused Bearer [key]" in error and API_KEY not in output + error
    assert not any(API_KEY.encode() in path.read_bytes() for path in Path().rglob("*") if path.is_file())


def test_default_api_key_is_not_sent_to_third_parties(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    assert get_api_key(Model(source="http://localhost:1/v1", served_as="m")) == API_KEY
    assert get_api_key(Model(source="https://example.invalid/v1", served_as="m")) is None


def test_sampling_values_are_sent_and_a_change_invalidates_the_cache(stub):
    study = write_server_study(
        stub.address, request={"top_k": None, "min_p": 0}, chat_template={"enable_thinking": False}
    )
    Audit(study).table("responses")
    body = stub.requests[0]
    assert (body["temperature"], body["top_p"], body["max_tokens"], body["min_p"]) == (0.7, 1, 64, 0)
    assert "top_k" not in body and body["chat_template_kwargs"] == {"enable_thinking": False}
    assert len({request["seed"] for request in stub.requests}) == 36
    Audit(study).table("responses")
    assert stub.answered_count == 36
    Path(study).write_text(Path(study).read_text() + "  sampling: {temperature: 0.2}\n")
    Audit(study).table("responses")
    assert stub.answered_count == 72


def test_transformers_server_matches_local_generator(tiny_model):
    model_directory = str(tiny_model("gemma3"))
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    serve_command = [
        Path(sys.executable).with_name("transformers"),
        "serve",
        model_directory,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with subprocess.Popen([*serve_command, "--dtype", "float32"], env={**os.environ, "HF_HUB_OFFLINE": "1"}) as server:
        try:
            for _ in range(240):
                try:
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                    break
                except OSError:
                    assert server.poll() is None
                    time.sleep(0.5)
            requests = create_requests([*create_image_references(2), None])
            served_responses = generate_responses(
                load_model(f"http://127.0.0.1:{port}/v1", served_as=model_directory, request={"top_k": None}),
                requests,
                GREEDY,
            )
            load_model(f"http://127.0.0.1:{port}/v1", served_as=model_directory, request={"top_k": None}).run_trial(
                with_image=True
            )
            manifest, settings = create_manifest(), {"served_as": model_directory, "request": {"top_k": None}}
            for _ in range(2):
                check_server_identity(resolve_source(f"http://127.0.0.1:{port}/v1", **settings), manifest)
            assert not manifest.notices
        finally:
            server.kill()
    local_responses = generate_responses(load_model(model_directory), requests, GREEDY)
    truncated_keys = [
        key for key, (_, is_truncated) in local_responses.items() if is_truncated
    ]  # the server keeps this toy model's ordinary stop tokens
    assert truncated_keys and [served_responses[key] for key in truncated_keys] == [
        local_responses[key] for key in truncated_keys
    ]
