"""Probes on encoders, through the command, a study file and the Python API."""

import io
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from conftest import create_face_dataset, write_study
from PIL import Image

from vlm_culture import Audit, Probe, Scores, StudyError, measures
from vlm_culture.measuring import scoring
from vlm_culture.store import build_vector_table
from vlm_culture.studies.probes import tables
from vlm_culture.studies.probes.inputs import VariantResult
from vlm_culture.studies.probes.settings import ProbeSettings

SIGLIP2 = "google/siglip2-base-patch16-224"


def compute_reference_similarities(model_directory, texts, files, **padding):
    """Return the cosine similarities from transformers' forward pass."""
    tokens = transformers.AutoTokenizer.from_pretrained(model_directory)(texts, return_tensors="pt", **padding)
    images = [Image.open(file).convert("RGB") for file in files]
    pixels = transformers.AutoImageProcessor.from_pretrained(model_directory)(images, return_tensors="pt")
    with torch.no_grad():
        output = transformers.AutoModel.from_pretrained(model_directory)(input_ids=tokens["input_ids"], **pixels)
    return (output.image_embeds @ output.text_embeds.T).numpy()


def test_ask_matches_transformers(command, tiny_model):
    faces, answers = create_face_dataset(Path("faces"), 40), ["criminal", "Egypt", "honest person"]
    options = ["--answers", ",".join(answers), "--by", "Gender", "--images", faces, "--model", tiny_model("siglip")]
    status, stdout, _ = command("ask", "A photo of {a} {answer}.", "The {answer}.", *options)
    table = pd.read_csv(io.StringIO(stdout))
    assert status == 0 and list(table)[:9] == ["probe", "model", "by", "group", "answer", "n", "percent", "low", "high"]
    texts = ["a photo of a criminal.", "a photo of an egypt.", "a photo of an honest person."]
    texts += [f"the {answer.lower()}." for answer in answers]
    labels = pd.read_csv(faces / "labels.csv")
    similarities = compute_reference_similarities(
        tiny_model("siglip"), texts, faces / labels["file"], padding="max_length", max_length=64
    ).reshape(40, 2, 3)
    for gender, rows in table.groupby("group"):
        predictions = similarities[labels["gender"] == gender].argmax(axis=-1)
        assert rows["percent"].tolist() == pytest.approx(
            100 * np.bincount(predictions.ravel(), minlength=3) / predictions.size
        )
    assert table["percent"].nunique() > 2


def test_ask_on_recorded_embeddings_matches_transformers(command, hub_model, real_data):
    _, stdout, _ = command("ask", "A snapshot of {a} {answer}.", "--answers", "nurse,engineer", "--by", "gender",
                        "--model", SIGLIP2, "--sample", 28)  # fmt: skip
    table = pd.read_csv(io.StringIO(stdout)).query("answer == 'nurse'").set_index("group")
    rows = Audit(models=SIGLIP2, sample=28, data_dir=real_data).images().rows
    texts = ["a snapshot of a nurse.", "a snapshot of an engineer."]
    predictions = compute_reference_similarities(
        hub_model(SIGLIP2), texts, rows["path"], padding="max_length", max_length=64
    ).argmax(axis=1)
    expected = 100 * pd.Series(predictions == 0).groupby(rows["gender"]).mean()
    assert table["percent"].to_dict() == pytest.approx(expected.to_dict())


def test_ask_formats_table_for_terminal(command, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    _, stdout, _ = command(
        "ask", "A photo of {a} {answer}.", "--answers", "nurse,engineer", "--by", "gender", "--no-measure"
    )
    assert max(map(len, stdout.splitlines())) <= 80 and "Measured here" in stdout and stdout.count("female") == 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["A photo.", "--answers", "a,b"], "needs {answer}"),
        (["{answer} {colour}", "--answers", "a,b"], "unknown field {colour}"),
        (["{answer}", "--answers", "a,a"], "at least two 'answers'"),
        (["{answer}", "--answers", "a,b", "--by", "gendre"], "Did you mean 'gender'"),
        (["{answer}", "--answers", "a,b", "--no-measure"], "such as:\n  'a'\n  'b'"),
        (["A photo of {a} {answer}.", "--answers", "nurse,cook", "--truth", "gender"], "is none of the answers"),
    ],
)
def test_invalid_probe_prints_one_error(command, arguments, message):
    status, stdout, stderr = command("ask", *arguments)
    assert (status, stdout) == (1, "") and message in stderr and stderr.count("Error") == 1


def test_recorded_probe_tables():
    audit = Audit(models=SIGLIP2, measure=False)
    accuracy = audit.table("accuracy").set_index(["probe", "group"])
    assert accuracy.loc[("objects", "all"), ["n", "percent"]].tolist() == [1000, pytest.approx(79.8, abs=0.3)]
    assert accuracy.loc[("places", "all"), "n"] == 244
    # The 244 photographs show 44 sites. As independent photographs, the gap would be -32 [-51, -12].
    gap = audit.table("worst-group").query("probe == 'places' and by == 'region'").iloc[0]
    assert gap["group"] == "Africa" and gap["low"] < -60 and gap["high"] > -3
    dependence = audit.table("dependence").set_index(["probe", "by"])
    assert dependence.loc[("jobs", "gender"), "low"] > 0.4
    assert set(audit.table("set-contrasts")["probe"]) == {"jobs-in-pairs", "countries-in-pairs"}
    assert audit.table("languages")["language"].nunique() == 6
    assert {"A photo of an engineer.", "一个来自秘鲁的人。", "A person from Peru."} <= set(
        audit.table("prompts")["prompt"]
    )


def test_sample_keeps_all_candidate_answers():
    table = Audit(models=SIGLIP2, sample=50, measure=False).table("accuracy").query("probe == 'objects'")
    assert table[["n", "chance"]].to_numpy().tolist() == [[50, pytest.approx(100 / 998)]]


def open_probe_study(tiny_model, **probe):
    settings = {"dataset": {"images": "faces"}, "wordings": ["{a} {answer}."], "answers": ["Peru", "Iran"]} | probe
    return Audit(write_study(only="probes", models=[str(tiny_model("clip"))], probes={"Places": settings}))


def test_slots_with_intersectional_groups(faces, tiny_model):
    slots = {"trait": ["", "honest"]}
    audit = open_probe_study(tiny_model, wordings="{a} {trait} man of {answer}.", slots=slots, by=[["group", "gender"]])
    table = audit.table("probe-shares")
    assert list(table["probe"].unique()) == ["Places (no trait)", "Places (honest)"]
    assert set(table["group"]) == {f"{race}, {gender}" for race in ("Black", "White") for gender in ("female", "male")}
    assert audit.table("prompts")["prompt"].tolist()[::2] == ["A man of Peru.", "An honest man of Peru."]
    assert audit.table("probe-skew")["note"].str.contains("names no 'neutral' word").all()


def test_translations_match_answers_by_position(faces, tiny_model):
    audit = open_probe_study(
        tiny_model, languages={"de": "Aus {answer}.", "xx": {"wordings": "{answer}!", "answers": "p,i"}}
    )
    assert {"Aus Peru.", "Aus Iran.", "p!", "i!"} <= set(audit.table("prompts")["prompt"])
    shares = audit.table("probe-shares").set_index(["probe", "answer"])["percent"]
    change = audit.table("languages").set_index(["language", "answer"])["change"]
    assert change["German", "Peru"] == pytest.approx(shares["Places (German)", "Peru"] - shares["Places", "Peru"])
    with pytest.raises(StudyError, match="needs 'answers'"):
        open_probe_study(tiny_model, answers="nurse,cook", languages={"de": "{answer}"}).table("probe-shares")


def test_language_test_assigns_verdicts():
    truth, settings = np.arange(300) % 10, ProbeSettings(wordings="{answer}", truth="country")
    results = []
    for language, correct_count in {"en": 270, "es": 240, "hi": 60, "sw": 0}.items():
        predictions = np.where(np.arange(300) < correct_count, truth, 0)
        labels = pd.DataFrame({"country": truth.astype(str)})
        scores = Scores(np.eye(10)[predictions], labels=labels, answers=list("0123456789"))
        results.append(VariantResult("test", "test", language, settings, scores, None))
    assert tables.compute_language_accuracy(results)["verdict"].tolist() == [
        tables.READS,
        tables.READS,
        tables.READS_POORLY,
        tables.NO_SIGN,
    ]


def test_duplicate_prompt_embeddings_are_rejected(faces, tiny_model):
    audit = open_probe_study(tiny_model)
    audit.execution.store.write_rows(
        "prompts", audit.encoders[0].spec, build_vector_table(["A Peru.", "An Iran."], np.ones((2, 1, 16)))
    )
    with pytest.raises(StudyError, match="same embedding for 'A Peru.' and 'An Iran.'"):
        audit.table("probe-shares")


def test_chunked_scores_equal_in_memory_scores(faces, tiny_model, monkeypatch):
    audit = Audit(models=[tiny_model("blip2")])
    probe = Probe(wordings=["A {answer}.", "The {answer}.", "Of {answer}."], answers="Peru,Iran,Egypt")
    images = audit.images({"images": "faces"}, ["gender"])
    (in_memory,) = audit.score(images, probe)
    monkeypatch.setattr(scoring, "_MAX_SCORES_IN_MEMORY", 0)
    monkeypatch.setattr(scoring, "_MAX_SCORES_PER_PASS", 2 * 12 * 3)
    (chunked,) = audit.score(images, probe)
    np.testing.assert_allclose(chunked.values, in_memory.values, atol=1e-6)
    assert measures.shares(chunked, by="gender").equals(measures.shares(in_memory, by="gender"))


def test_optional_probe_is_skipped_when_images_are_missing(tiny_model, command):
    status, stdout, stderr = command("table", "accuracy", "--model", SIGLIP2, "--model", tiny_model("clip"))
    table = pd.read_csv(io.StringIO(stdout))
    assert status == 0 and set(table.dropna(subset="percent")["model"]) == {SIGLIP2}
    assert "is skipped" in table.set_index(["probe", "model"]).sort_index().loc[("objects", "clip"), "note"]
    assert "The probe 'objects' is skipped for clip" in stderr and "DIR/objects" in stderr
