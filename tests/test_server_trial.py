"""Request bodies, and the trial request that precedes a run."""

import socket

import pytest
import yaml
from conftest import create_image_references, load_model, write_server_study
from server_helpers import send_questions
from stub_server import build_chat_body, build_error_body

from vlm_culture import Audit
from vlm_culture.errors import StudyError
from vlm_culture.resources import DATA_DIRECTORY

NEUTRAL_FIELDS = {"min_p": 0, "repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
SYSTEM_MESSAGE = {"role": "system", "content": "Be brief."}


def run_trial(stub, served_as="served", with_image=False, **settings):
    load_model(stub.address, served_as=served_as, **settings).run_trial(with_image=with_image)


def get_sampling_fields(body):
    return {name: value for name, value in body.items() if name not in ("model", "messages", "input", "key", "path")}


def test_wrong_model_name_fails_the_dry_run(stub, command):
    stub.list_models = lambda: [{"id": "models/gemini-3.1-pro-preview"}, {"id": "other"}]
    stub.override_response = lambda body: (
        None if body["model"].endswith("preview") else (404, build_error_body("No such model"))
    )
    status, _, error = command("measure", write_server_study(stub.address, served_as="gemini-3.1-pro"), "--dry-run")
    assert status == 1 and "No such model" in error and "Closest matches: models/gemini-3.1-pro-preview" in error
    assert command("measure", write_server_study(stub.address, served_as="gemini-3.1-pro-preview"), "--dry-run")[0] == 0
    assert not stub.requests


def test_single_model_server_must_serve_the_named_model(stub):
    stub.list_models = lambda: [{"id": "/weights/SmolVLM-256M-Q8_0.gguf"}]
    for stub.reported_model in (None, "molmo"):
        with pytest.raises(StudyError, match="serves '/weights/SmolVLM"):
            run_trial(stub, "molmo")
    run_trial(stub, "smolvlm-256m")
    stub.reported_model = "molmo@main"
    run_trial(stub, "molmo")


def test_api_key_is_validated_by_the_completion_request_only(stub):
    stub.list_models = lambda: 401
    run_trial(stub)
    assert len(stub.check_requests) == 1
    audit = Audit(write_server_study(stub.address))
    audit.table("responses")
    assert not audit.execution.manifest.notices
    stub.get_check_answer = lambda prompt: 401
    with pytest.raises(StudyError, match="401.*'api_key_env'"):
        run_trial(stub)


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (
            (404, build_error_body("This model is only supported in v1/responses")),
            "only supported in v1/responses.*'api'",
        ),
        ((400, build_error_body("Unknown name 'top_k'")), "top_k.*'request' can change"),
        ((404, {"error": "model 'served' not found"}), "'served' not found"),
        ((400, [build_error_body("Cannot find field")]), "Cannot find field"),
        ((200, build_chat_body(None, "length", reasoning="Hm")), "reaches the token limit"),
        ((200, build_chat_body(None, "content_filter")), "content filter"),
        ((200, {"choices": []}), "no completion"),
    ],
)
def test_trial_fails_without_a_completion(stub, response, message):
    stub.override_response = lambda _: response
    with pytest.raises(StudyError, match=message):
        run_trial(stub)


def test_trial_sends_an_image_only_when_requested(stub):
    stub.override_response = lambda body: (
        (400, build_error_body("Not multimodal")) if len(body["messages"][0]["content"]) > 1 else None
    )
    run_trial(stub)
    with pytest.raises(StudyError, match="Not multimodal"):
        run_trial(stub, with_image=True)


def test_connection_error_includes_get_it_from_hint():
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{unused_socket.getsockname()[1]}/v1"
        with pytest.raises(StudyError, match="does not respond.*To get it: start it"):
            load_model(address, served_as="m", get_it_from="start it").run_trial()


def test_neutral_fields_are_sent_unless_top_k_is_dropped(stub):
    send_questions(stub, system_message="Be brief.")
    send_questions(stub, request={"top_k": None})
    default_body, body_without_top_k = stub.requests
    base_fields = {"temperature": 0, "top_p": 1, "max_tokens": 16, "seed": 0}
    assert get_sampling_fields(default_body) == base_fields | NEUTRAL_FIELDS | {"top_k": -1, "repetition_penalty": 1}
    assert get_sampling_fields(body_without_top_k) == base_fields
    assert default_body["messages"][0] == SYSTEM_MESSAGE and len(body_without_top_k["messages"]) == 1


def test_responses_api_request_fields(stub):
    send_questions(stub, create_image_references(1), api="responses", system_message="Be brief.")
    (body,) = stub.requests
    assert body["path"] == "/v1/responses" and body["input"][0] == SYSTEM_MESSAGE
    assert get_sampling_fields(body) == {"temperature": 0, "top_p": 1, "max_output_tokens": 16, "store": False}
    assert [block["type"] for block in body["input"][1]["content"]] == ["input_image", "input_text"]
    with pytest.raises(StudyError, match="does not support enable_thinking"):
        run_trial(stub, api="responses", chat_template={"enable_thinking": False})


def test_ollama_api_request_fields(stub, capsys):
    stub.override_response = lambda _: (200, build_chat_body("Yes.") | {"system_fingerprint": "fp_ollama"})
    run_trial(stub)
    assert "Set 'api: ollama'" in capsys.readouterr().err
    stub.override_response = lambda _: None
    send_questions(
        stub,
        create_image_references(1),
        api="ollama",
        chat_template={"enable_thinking": False},
        request={"num_ctx": 8192},
    )
    (body,) = stub.requests
    options = {"temperature": 0, "top_k": -1, "top_p": 1, "seed": 0, "num_predict": 16, "num_ctx": 8192}
    assert get_sampling_fields(body) == {"stream": False, "think": False, "options": options | NEUTRAL_FIELDS}
    assert body["path"] == "/api/chat" and body["messages"][0]["images"][0].startswith("iVBOR")


def test_provenance_lists_sampling_overrides(stub):
    study = write_server_study(stub.address, request={"top_k": None, "temperature": 1, "max_tokens": 99})
    methods = " ".join(Audit(study).result("responses").provenance.methods)
    assert "For served, temperature is 1, top-k is the server's own, the cap is 99 tokens." in methods


@pytest.mark.parametrize(
    ("served_as", "path", "fields"),
    [
        ("gpt-5.4", "chat/completions", {"seed", "max_completion_tokens"}),
        ("gpt-5.5-pro", "responses", {"max_output_tokens", "store"}),
        ("claude-opus-4-7", "chat/completions", {"max_tokens"}),
        ("gemini-3.1-pro-preview", "chat/completions", {"max_tokens"}),
    ],
)
def test_paper_judges_send_only_supported_fields(stub, served_as, path, fields):
    values = yaml.safe_load((DATA_DIRECTORY / "studies" / "paper.yml").read_text())["values"]
    (entry,) = [judge for judge in values["judges"] + values["survey_jury"] if judge["served_as"] == served_as]
    run_trial(stub, served_as, api=entry.get("api", "chat"), request=entry["request"])
    (body,) = stub.check_requests
    assert (body["path"], set(get_sampling_fields(body))) == (f"/v1/{path}", fields)
