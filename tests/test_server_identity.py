"""Stored responses are not reused after the weights behind a server's URL and model name change."""

import random
import time
from itertools import count
from pathlib import Path

import pytest
from conftest import write_server_study
from model_helpers import create_manifest, resolve_source, write_format_1_shard

from vlm_culture import Audit
from vlm_culture.errors import StudyError
from vlm_culture.models.api.identity import check_server_identity
from vlm_culture.models.api.payloads import CHECK_PROMPTS

CHANGED_WEIGHTS_MESSAGE = "does not run the weights whose answers are stored.*new 'revision'"


def collect_notices(stub, store="store", **settings):
    manifest = create_manifest(store)
    check_server_identity(resolve_source(stub.address, manifest, served_as="served", **settings), manifest)
    return manifest.notices


def test_changed_weights_stop_the_run_until_revision_changes(stub):
    study = write_server_study(stub.address)
    expected = Audit(study).table("responses")
    stub.get_check_answer = lambda prompt: f"{prompt} No."
    with pytest.raises(StudyError, match=CHANGED_WEIGHTS_MESSAGE):
        Audit(study).table("responses")
    stub.check_requests.clear()
    assert Audit(study, measure=False).table("responses").equals(expected) and not stub.check_requests
    Audit(write_server_study(stub.address, revision="tuned")).table("responses")
    assert stub.answered_count == 2 * len(expected)


def test_unchanged_server_receives_each_check_prompt_once(stub):
    job_ids = count()
    stub.list_models = lambda: [
        {"id": "served", "created": time.time_ns(), "root": f"/job{next(job_ids)}/secret-weights"}
    ]
    assert not collect_notices(stub, request={"temperature": 0.9})
    stub.check_requests.clear()
    assert not collect_notices(stub, request={"temperature": 0.9})
    assert [body["temperature"] for body in stub.check_requests] == [0] * len(CHECK_PROMPTS)
    (shard,) = Path("store/servers").rglob("*.parquet")
    assert not any(text in shard.read_bytes() for text in (b"secret", b"127.0.0.1", b"Gladly"))


def test_changed_image_tower_is_detected(stub):
    collect_notices(stub)
    get_original_answer = stub.get_check_answer
    stub.get_check_answer = lambda prompt: "A cat." if CHECK_PROMPTS[prompt] else get_original_answer(prompt)
    with pytest.raises(StudyError, match=CHANGED_WEIGHTS_MESSAGE):
        collect_notices(stub)
    assert sum(len(body["messages"][0]["content"]) == 2 for body in stub.check_requests[: 3 * len(CHECK_PROMPTS)]) == 6


def test_text_only_judge_is_checked_with_text_prompts(stub):
    stub.get_check_answer = lambda prompt: 400 if CHECK_PROMPTS[prompt] else "Yes."
    assert not collect_notices(stub)
    stub.get_check_answer = lambda prompt: 400 if CHECK_PROMPTS[prompt] else "No."
    with pytest.raises(StudyError, match=CHANGED_WEIGHTS_MESSAGE):
        collect_notices(stub)


@pytest.mark.parametrize("field", ["root", "size", "snapshot"])
def test_changed_metadata_is_detected_on_a_nondeterministic_server(stub, field):
    counter = count()
    stub.get_check_answer = lambda prompt: str(next(counter))
    metadata = {"root": "/runs/step-1", "size": 100, "snapshot": "served-2026-01"}
    stub.list_models = lambda: [{"id": "served", "root": metadata["root"], "meta": {"size": metadata["size"]}}]
    stub.reported_model = metadata["snapshot"]
    collect_notices(stub)
    collect_notices(stub)
    metadata[field] = {"root": "/runs/step-2", "size": 200, "snapshot": "served-2026-02"}[field]
    stub.reported_model = metadata["snapshot"]
    with pytest.raises(StudyError, match="reports another model"):
        collect_notices(stub)


@pytest.mark.parametrize("usual_probability", [0.5, 0.9])
def test_nondeterministic_server_does_not_stop_the_run(stub, usual_probability):
    rng = random.Random(0)
    stub.get_check_answer = lambda prompt: "usual" if rng.random() < usual_probability else "rare"
    notices = [notice for run_index in range(24) for notice in collect_notices(stub, f"store-{run_index // 6}")]
    assert notices and all("unchecked" in notice for notice in notices)


def test_one_changed_answer_or_sampled_answers_only_warn(stub):
    collect_notices(stub)
    collect_notices(stub, request={"temperature": None})
    get_original_answer = stub.get_check_answer
    stub.get_check_answer = lambda prompt: "Once." if "lighthouse" in prompt else get_original_answer(prompt)
    assert "one fixed prompt" in collect_notices(stub)[0]
    stub.get_check_answer = lambda prompt: "Other."
    assert "no repeatable answers" in collect_notices(stub, request={"temperature": None})[0]


def test_unreachable_server_only_warns(stub):
    assert "unchecked" in collect_notices(stub, api_key_env="NO_SUCH_KEY")[0] and not stub.check_requests
    for status in (401, 429, 500):
        stub.get_check_answer = lambda prompt, status=status: status
        assert "unchecked" in collect_notices(stub)[0]
    stub.shutdown()
    stub.server_close()
    (notice,) = collect_notices(stub)
    assert "does not respond" in notice and "127.0.0.1" not in notice


def test_format_1_responses_warn_and_later_changes_are_detected(stub):
    write_format_1_shard("responses", {"model": resolve_source(stub.address, served_as="served").spec}, device="server")
    for _ in range(2):
        assert "older than the store's first record" in collect_notices(stub)[0]
    assert not collect_notices(stub, revision="new")
    stub.get_check_answer = lambda prompt: "Other."
    with pytest.raises(StudyError, match=CHANGED_WEIGHTS_MESSAGE):
        collect_notices(stub)
