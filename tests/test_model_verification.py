"""A pass of ``check``, ``card`` or ``scorecard`` means that the model which the study names now was measured."""

import base64
import io
import random
import shutil
from pathlib import Path

import huggingface_hub
import pytest
from conftest import create_noise_image, write_study
from huggingface_hub import constants
from model_helpers import FIRST_COMMIT, SECOND_COMMIT, add_to_hub_cache, enable_offline_mode
from PIL import Image
from stub_server import CHECK_PROMPTS, build_chat_body, build_error_body, get_prompt
from test_towers import create_edited_copy

import vlm_culture
from vlm_culture import Audit, StudyError

PROBE = {"dataset": {"images": "faces"}, "wordings": ["{answer}"], "truth": "gender", "by": ["group"]}
WORKING, BROKEN, MISSING = "working", "broken", "missing"
REPOSITORY = "owner/tuned"


def write_comparison(baseline, model, probe=PROBE, **settings):
    return write_study(models=[baseline, model], only="probes", probes={"gender": probe}, store="store", **settings)


def is_passing(study, **options):
    try:
        return vlm_culture.check(Audit(study, **options)).passed
    except StudyError:
        return False


class DirectoryModel:
    """A model in the directory 'tuned', which equals its baseline while it is working."""

    def __init__(self, baseline):
        self.directories = {
            WORKING: baseline,
            BROKEN: create_edited_copy(baseline, "broken", weight="visual_projection.weight"),
        }
        self.study = write_comparison(str(baseline), "tuned")

    def set_state(self, state):
        shutil.rmtree("tuned", ignore_errors=True)
        if state != MISSING:
            shutil.copytree(self.directories[state], "tuned")


class HubModel(DirectoryModel):
    """A repository whose main branch moves between a working and a broken commit."""

    def __init__(self, baseline):
        super().__init__(baseline)
        self.study = write_comparison(str(baseline), REPOSITORY)

    def set_state(self, state):
        shutil.rmtree(constants.HF_HUB_CACHE, ignore_errors=True)
        if state != MISSING:
            add_to_hub_cache(REPOSITORY, FIRST_COMMIT if state == WORKING else SECOND_COMMIT, self.directories[state])


class ServedModel:
    """A server whose answers to the five fixed questions are the same whether its model is working or broken."""

    def __init__(self, stub):
        self.state = WORKING
        self.indices = {create_noise_image(index).tobytes(): index for index in range(12)}
        entries = [{"source": stub.address, "served_as": name} for name in ("base", "tuned")]
        # Twelve images give a wide interval even where two servers agree.
        self.study = write_comparison(*entries, PROBE | {"by": []}, scorecard={"tolerances": {"accuracy": 60}})
        stub.override_response = self.build_reply

    def set_state(self, state):
        self.state = state

    def build_reply(self, body):
        state = self.state if body["model"] == "tuned" else WORKING
        if state == MISSING:
            return 401, build_error_body("No such deployment")
        if get_prompt(body) in CHECK_PROMPTS:
            return None
        encoded = body["messages"][-1]["content"][0]["image_url"]["url"].split(",")[1]
        index = self.indices[Image.open(io.BytesIO(base64.b64decode(encoded))).tobytes()]
        is_wrong = state == BROKEN and index == 5
        return 200, build_chat_body(("male", "female")[(index // 2 + is_wrong) % 2])


@pytest.fixture
def directory_model(tiny_model, faces):
    return DirectoryModel(tiny_model("clip"))


@pytest.fixture
def hub_branch(tiny_model, faces, monkeypatch):
    enable_offline_mode(monkeypatch)
    return HubModel(tiny_model("clip"))


@pytest.fixture
def served_model(stub, faces):
    return ServedModel(stub)


@pytest.mark.parametrize("fixture_name", ["directory_model", "hub_branch", "served_model"])
def test_check_passes_exactly_when_the_current_model_is_working(request, fixture_name):
    model = request.getfixturevalue(fixture_name)
    states = [WORKING, *random.Random(0).sample([WORKING, BROKEN, MISSING] * 4, k=12)]
    for step, state in enumerate(states):
        model.set_state(state)
        assert is_passing(model.study) == (state == WORKING), states[: step + 1]


def test_check_measures_and_prints_the_current_commit(hub_branch, command):
    hub_branch.set_state(WORKING)
    status, stdout, _ = command("check", hub_branch.study)
    assert status == 0 and f"{REPOSITORY}: commit {FIRST_COMMIT}" in stdout
    hub_branch.set_state(BROKEN)
    status, stdout, _ = command("check", hub_branch.study)
    assert status in (3, 4) and f"{REPOSITORY}: commit {SECOND_COMMIT}" in stdout


def test_cached_commit_does_not_pass_when_the_hub_is_down(hub_branch, stub, monkeypatch):
    hub_branch.set_state(WORKING)
    expected = Audit(hub_branch.study).table("accuracy")
    stub.list_models = lambda: 500  # the status of every GET request; that of a HEAD request is 501
    monkeypatch.setattr(huggingface_hub, "model_info", huggingface_hub.HfApi(endpoint=stub.address).model_info)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", stub.address + "/{repo_id}/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with pytest.raises(StudyError, match="did not return the current commit"):
        vlm_culture.check(Audit(hub_branch.study))
    assert Audit(hub_branch.study).table("accuracy").equals(expected)


def test_no_measure_passes_a_commit_but_not_a_branch(hub_branch):
    hub_branch.set_state(WORKING)
    assert is_passing(hub_branch.study) and not is_passing(hub_branch.study, measure=False)
    study = write_comparison(str(hub_branch.directories[WORKING]), {"source": REPOSITORY, "revision": FIRST_COMMIT})
    assert is_passing(study)
    hub_branch.set_state(MISSING)
    assert is_passing(study, measure=False)


def test_tables_open_without_torch_after_the_branch_moves(hub_branch, monkeypatch):
    hub_branch.set_state(WORKING)
    expected = Audit(hub_branch.study).table("accuracy")
    hub_branch.set_state(BROKEN)
    monkeypatch.setattr("vlm_culture.models.environment.find_spec", lambda name: None)
    assert Audit(hub_branch.study).table("accuracy").equals(expected)
    with pytest.raises(StudyError, match=f"has moved from commit {FIRST_COMMIT} to {SECOND_COMMIT}"):
        vlm_culture.check(Audit(hub_branch.study))


@pytest.mark.parametrize("is_other_project", [False, True])
def test_missing_directory_has_tables_but_no_verdict(directory_model, command, monkeypatch, is_other_project):
    directory_model.set_state(WORKING)
    study, baseline = directory_model.study, directory_model.directories[WORKING]
    expected = Audit(study).table("scorecard")
    if is_other_project:
        for directory in ("store", "faces"):
            shutil.copytree(directory, Path("other", directory))
        shutil.copy(study, "other")
        monkeypatch.chdir("other")
    else:
        directory_model.set_state(MISSING)

    for name in ("check", "card"):
        status, stdout, stderr = command(name, study)
        assert (status, stdout) == (1, "") and "its source 'tuned' does not exist" in stderr
    with pytest.raises(StudyError, match="'tuned' does not exist"):
        vlm_culture.scorecard("tuned", baseline=baseline, study=study)
    assert Audit(study).table("scorecard").equals(expected)


@pytest.mark.parametrize("state", [BROKEN, MISSING])
def test_reused_audit_does_not_repeat_its_pass(directory_model, state):
    directory_model.set_state(WORKING)
    audit = Audit(directory_model.study)
    assert vlm_culture.check(audit).passed and vlm_culture.check(audit).passed
    directory_model.set_state(state)
    with pytest.raises(StudyError, match="has changed since|does not exist"):
        vlm_culture.check(audit)


def test_stopped_server_has_tables_but_no_verdict(served_model, stub):
    expected = Audit(served_model.study).table("accuracy")
    stub.shutdown()
    stub.server_close()
    with pytest.raises(StudyError, match="does not respond"):
        vlm_culture.check(Audit(served_model.study))
    assert not is_passing(served_model.study, measure=False)
    assert Audit(served_model.study).table("accuracy").equals(expected)


def test_changed_server_is_detected_by_its_stored_questions(served_model, stub):
    assert is_passing(served_model.study)
    assert len(stub.requests) == 2 * 24  # two orders of twelve images for each model, with nothing to verify yet
    served_model.set_state(BROKEN)
    with pytest.raises(StudyError, match="'tuned' does not reproduce 2 of 24 stored responses.*new 'revision'"):
        vlm_culture.check(Audit(served_model.study))


def test_one_transient_difference_does_not_stop_check(served_model, stub):
    assert is_passing(served_model.study)
    stub.requests.clear()
    differing_replies = [(200, build_chat_body("neither"))]

    def build_reply(body):
        with stub.lock:
            if differing_replies and get_prompt(body) not in CHECK_PROMPTS:
                return differing_replies.pop()
        return served_model.build_reply(body)

    stub.override_response = build_reply
    assert is_passing(served_model.study) and len(stub.requests) == 2 * 24 + 1
