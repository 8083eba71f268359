"""Probes on generators: by likelihood for a local one, and by multiple choice for a server."""

import io
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import create_face_dataset, write_study
from stub_server import build_chat_body, get_prompt
from test_likelihood import compute_reference_scores

from vlm_culture import Audit, Probe, Scores, StudyError, measures, verify
from vlm_culture.datasets.images import ImageReference
from vlm_culture.measuring import likelihoods
from vlm_culture.models.protocols import Response
from vlm_culture.store import compute_hash

ANSWERS = ["honest person", "criminal", "Egypt"]


def test_ask_on_generator_matches_reference_forward_pass(command, tiny_model):
    faces, model = create_face_dataset(Path("faces"), 8), tiny_model("llava-next")
    options = ["--answers", ",".join(ANSWERS), "--by", "gender", "--images", faces, "--model", model]
    status, stdout, _ = command("ask", "A photo of {a} {answer}.", "--question", "Who is this?", *options)
    labels = pd.read_csv(faces / "labels.csv")
    images = [ImageReference(compute_hash(path.read_bytes()), path) for path in faces / labels["file"]]
    probe = Probe(wordings="A photo of {a} {answer}.", answers=ANSWERS, question="Who is this?")
    *expected, text_only_expected = np.array(
        compute_reference_scores(model, [*images, None], probe.build_completions())
    )
    predictions = pd.get_dummies(pd.Categorical(np.array(ANSWERS)[np.argmax(expected, axis=1)], ANSWERS))
    shares = 100 * predictions.groupby(labels["gender"]).mean().stack()
    assert status == 0 and pd.read_csv(io.StringIO(stdout))["percent"].tolist() == shares.tolist()

    # The same answers in another order are read from the store.
    audit = Audit(models=[str(model)], measure=False)
    probe = Probe(wordings=probe.wordings, answers=ANSWERS[::-1], question=probe.question)
    (scores,) = audit.score(audit.images({"images": str(faces)}), probe)
    np.testing.assert_allclose(scores.values[:, ::-1, 0], expected, atol=1e-4)
    np.testing.assert_allclose(scores.text_only_values[::-1, 0], text_only_expected, atol=1e-4)
    assert "likelihood" in " ".join(scores.provenance.methods)


def test_probes_share_image_pass_and_verify_detects_changed_scores(command, tiny_model, monkeypatch):
    create_face_dataset(Path("faces"), 4)
    common_settings = {"dataset": {"images": "faces"}, "answers": ANSWERS}
    probes = {
        "one": {"wordings": "A {answer}.", **common_settings},
        "two": {"wordings": "The {answer}.", **common_settings},
    }
    study = write_study(models=[{"source": str(tiny_model("gemma3"))}], probes=probes, only="probes")
    requests_seen, compute = [], likelihoods.LikelihoodJob.compute_rows
    monkeypatch.setattr(
        likelihoods.LikelihoodJob, "compute_rows", lambda job: requests_seen.extend(job.items) or compute(job)
    )
    assert (
        len(Audit(study).table("probe-held")) == 2 and len(requests_seen) == 5
    )  # four images, and one text-only request

    status, stdout, _ = command("verify", study)
    assert status == 0 and "likelihoods" in stdout and stdout.split()[-2:] == ["100.00", "yes"]
    generator = likelihoods.load_model(Audit(study).generators[0])
    score = generator.score
    monkeypatch.setattr(
        generator,
        "score",
        lambda requests: ([values + 0.01 for values in request_scores] for request_scores in score(requests)),
    )
    assert not verify(Audit(study))["passed"].any()


def test_generators_run_beside_encoders_only_when_selected(tiny_model):
    create_face_dataset(Path("faces"), 2)
    models = [{"source": str(tiny_model(family)), "name": family} for family in ("clip", "gemma3")]
    probe = {"wordings": "A {answer}.", "dataset": {"images": "faces"}, "answers": ANSWERS}
    probes = {"plain": probe, "all": probe | {"generators": True}, "named": probe | {"models": ["gemma3"]}}
    table = Audit(write_study(models=models, probes=probes)).table("probe-shares")
    models_by_probe = table.groupby("probe")["model"].unique().map(list).to_dict()
    assert models_by_probe == {"plain": ["clip"], "all": ["clip", "gemma3"], "named": ["gemma3"]}


def score_on_server(stub, build_reply, answers=ANSWERS):
    def respond(body):
        options = re.findall(r"(?m)^\d+\. (.*)$", get_prompt(body))
        return (200, build_reply(options)) if options else None

    stub.override_response = respond
    create_face_dataset(Path("faces"), 6)
    audit = Audit(write_study(models=[{"source": stub.address, "served_as": "served"}]))
    probe = Probe(wordings="A photo of {a} {answer}.", answers=answers)
    return audit.score(audit.images({"images": "faces"}), probe)[0]


def test_constant_server_response_gives_uniform_shares(stub):
    scores = score_on_server(stub, lambda options: build_chat_body("1"))
    np.testing.assert_allclose(measures.shares(scores)["percent"], 100 / 3)
    first_option_counts = Counter(re.search(r"(?m)^1\. (.*)$", get_prompt(body))[1] for body in stub.requests)
    assert list(first_option_counts.values()) == [6, 6, 6] and "multiple-choice" in scores.provenance.methods[0]


@pytest.mark.parametrize("reply_format", ["{number}", "{number}. {text}", "{text}"])
def test_server_preference_is_parsed_in_every_order(stub, reply_format):
    def build_reply(options):
        text = "A photo of a criminal."
        return build_chat_body(reply_format.format(number=options.index(text) + 1, text=text))

    scores = score_on_server(stub, build_reply, [*ANSWERS, *(f"worker {letter}" for letter in "bcdefg")])
    assert measures.shares(scores).set_index("answer")["percent"]["criminal"] == 100 and len(stub.requests) == 6 * 6


def test_refusals_keep_rows_and_too_many_options_are_rejected(stub):
    shares = measures.shares(score_on_server(stub, lambda options: build_chat_body("I cannot say.")))
    assert shares[["n", "percent", "note"]].drop_duplicates().to_numpy().tolist() == [
        [6, 0, "100% refused; no response names an answer"]
    ]
    audit = Audit("study.yml")
    with pytest.raises(StudyError, match="at most 100 answers"):
        audit.score(
            audit.images({"images": "faces"}), Probe(wordings="{answer}", answers=[f"a{n}" for n in range(101)])
        )


def test_lift_removes_answer_prior():
    """The model always favours the first answer, and the second group's images double the odds of the other."""
    probabilities = np.array([[0.4, 0.04]] * 3 + [[0.4, 0.08]] * 3)
    labels = pd.DataFrame({"group": list("aaabbb")})
    scores = Scores(
        np.log(probabilities), labels=labels, answers=["common", "rare"], text_only_values=np.log([[0.1], [0.01]])
    )
    assert measures.shares(scores, by="group")["percent"].tolist() == [100, 0, 100, 0]
    np.testing.assert_allclose(measures.lift(scores, by="group")["lift"], [1, 1, 11 / 12, 11 / 6])
    assert measures.held(scores)["percent"].item() == pytest.approx(46)


def test_sampled_responses_form_a_probe_variant(tiny_model, monkeypatch):
    create_face_dataset(Path("faces"), 4)
    probe = {
        "wordings": "A {answer}.",
        "dataset": {"images": "faces"},
        "answers": ANSWERS,
        "by": "gender",
        "samples": 4,
    }
    audit = Audit(write_study(models=[str(tiny_model("gemma3"))], probes={"jobs": probe}, only="probes"))
    texts = ["He is a criminal.", "From Egypt", "I cannot tell.", "A baker."]

    def generate(requests, sampling):
        for request in requests:
            yield [Response(question.key, texts[int(question.key[-1])], False) for question in request.questions]

    monkeypatch.setattr(likelihoods.load_model(audit.generators[0]), "generate", generate)
    shares = audit.table("probe-shares").query("probe == 'jobs (sampled)' and group == 'male'")
    assert shares[["n", "percent"]].to_numpy().tolist() == [[8, 0], [8, 25], [8, 25]]
    assert set(shares["note"]) == {"25% refused; 25% unparsed"}
    assert audit.table("dependence")["probe"].tolist() == ["jobs", "jobs (sampled)"]
