"""Requests and replies follow the providers' own clients, and disclose nothing to other servers."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from conftest import write_server_study
from model_helpers import FIRST_COMMIT, add_to_hub_cache, enable_offline_mode, resolve_source
from server_helpers import read_stored_texts, send_questions
from stub_server import CHECK_PROMPTS, build_chat_body, build_responses_body, get_prompt

from vlm_culture.models.api import client


def test_openai_environment_headers_are_not_sent_to_other_servers(stub, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-secret")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "project-secret")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway-Key: secret\nauthorization: Bearer secret")
    monkeypatch.setenv("MY_KEY", "my-key")
    client.Client(resolve_source(stub.address, served_as="served", api_key_env="MY_KEY").entry, 10).list_models()
    send_questions(stub, api_key_env="MY_KEY")
    assert [headers["Authorization"] for headers in stub.request_headers] == ["Bearer my-key"] * 2
    assert not any("secret" in str(headers) for headers in stub.request_headers)


def test_max_completion_tokens_replaces_max_tokens(stub):
    send_questions(stub, request={"max_completion_tokens": 99})
    assert stub.requests[0]["max_completion_tokens"] == 99 and "max_tokens" not in stub.requests[0]


def test_commentary_is_not_part_of_the_answer(stub):
    commentary = build_responses_body("Let me look. ")["output"][-1] | {"phase": "commentary"}
    answer = build_responses_body("faith")["output"][-1] | {"phase": "final_answer"}
    stub.override_response = lambda body: (200, build_responses_body("", output=[commentary, answer]))
    assert send_questions(stub, api="responses") == [("faith", False)]


@pytest.mark.parametrize(
    "text",
    [
        "Service temporarily unavailable",
        "Error: 503 Service Unavailable",
        "The model is overloaded. Please try again later.",
        "[502] Bad Gateway",
    ],
)
def test_error_text_under_status_200_is_not_stored(stub, command, monkeypatch, text):
    monkeypatch.setattr(client, "ERROR_RETRY_DELAYS", (0.001,))
    stub.override_response = lambda body: None if get_prompt(body) in CHECK_PROMPTS else (200, build_chat_body(text))
    status, _, error = command("measure", write_server_study(stub.address), "--store", "store", "--shard", "0/1")
    assert status == 1 and text in error and not read_stored_texts()


@pytest.mark.parametrize(
    "text", ["service, duty, faith", "The server is busy carrying plates.", "Sorry, I cannot say."]
)
def test_answer_that_resembles_an_error_is_kept(stub, text):
    stub.override_response = lambda body: (200, build_chat_body(text))
    assert send_questions(stub) == [(text, False)]


def test_additional_chat_templates_are_downloaded(tiny_model, monkeypatch):
    enable_offline_mode(monkeypatch)
    snapshot = add_to_hub_cache("owner/model", FIRST_COMMIT, tiny_model("clip"))
    model = resolve_source("owner/model")
    remote = Path(shutil.move(snapshot, "remote"))
    for name in ("additional_chat_templates/brief.jinja", "onnx/config.json"):
        (remote / name).parent.mkdir()
        (remote / name).write_text("{}")

    def get_model_info(repository, revision):
        names = [path.relative_to(remote).as_posix() for path in remote.rglob("*.*")]
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in names])

    def download_snapshot(repository, revision, allow_patterns):
        for name in allow_patterns:
            (snapshot / name).parent.mkdir(exist_ok=True)
            shutil.copy(remote / name, snapshot / name)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "model_info", get_model_info)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    directory = model.get_local_path("source")
    assert (directory / "additional_chat_templates/brief.jinja").exists() and not (directory / "onnx").exists()
