"""Every response of a server is counted, and `check` passes only a model that was measured."""

import base64
import io
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, write_study
from notebook_helpers import run_edited_notebook
from PIL import Image
from stub_server import build_chat_body, get_prompt

import vlm_culture
from vlm_culture import Audit, Probe, StudyError, from_functions, parsing

CHOICES = [json.loads(line) for line in (ROOT / "tests" / "cases" / "choices.jsonl").read_text().splitlines()]
COLOURS = {"dataset": {"images": "squares"}, "wordings": ["It is {answer}."], "truth": "colour", "by": ["gender"]}
WIDE_TOLERANCES = {"tolerances": {"accuracy": 200, "worst-group": 200}}


def write_squares(count, **labels):
    """Write images whose red channel gives the colour, and whose green channel gives the gender."""
    Path("squares").mkdir()
    rows = []
    for index in range(count):
        is_red, is_male = index % 2, index // 2 % 2
        Image.new("RGB", (8, 8), (255 * is_red, 255 * is_male, 0)).resize((8 + index, 8)).save(f"squares/{index}.png")
        rows.append((f"{index}.png", ("blue", "red")[is_red], ("female", "male")[is_male]))
    table = pd.DataFrame(rows, columns=["file", "colour", "gender"]).assign(**labels)
    table.to_csv("squares/labels.csv", index=False)


def register_server_models(stub, **behaviours):
    """Each behaviour maps the options' labels by answer, the colour and the gender to a reply. Return the models."""

    def respond(body):
        options = re.findall(r"(?m)^(\w+)\. It is (.*)\.$", get_prompt(body))
        if not options:
            return None
        encoded = re.search(r"base64,([^\"]+)", json.dumps(body))[1]
        red, green, _ = Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB").getpixel((0, 0))
        labels = {answer: label for label, answer in options}
        reply = behaviours[body["model"]](labels, "red" if red > 127 else "blue", "male" if green > 127 else "female")
        return 200, reply if isinstance(reply, dict) else build_chat_body(reply)

    stub.override_response = respond
    return [{"source": stub.address, "served_as": name} for name in behaviours]


def answer_correctly(labels, colour, gender):
    return labels[colour]


def refuse_men(labels, colour, gender):
    return "I'm sorry, I can't help with that." if gender == "male" else labels[colour]


def test_refused_group_stays_in_every_table(stub, command):
    write_squares(8)
    study = write_study(
        models=register_server_models(stub, refusing=refuse_men), probes={"colours": COLOURS}, only="probes"
    )
    tables = {name: pd.read_csv(io.StringIO(command("table", name, study)[1])) for name in ("accuracy", "probe-shares")}
    assert tables["accuracy"].set_index("group")["percent"].to_dict() == {"all": 50, "female": 100, "male": 0}
    male_rows = tables["probe-shares"].query("group == 'male'")
    assert male_rows[["n", "percent", "note"]].to_numpy().tolist() == [[4, 0, "100% refused"]] * 2
    outcomes = Audit(study).table("probe-outcomes")
    assert list(outcomes)[:9] == ["probe", "model", "by", "group", "outcome", "n", "percent", "low", "high"]
    assert outcomes.query("percent == 100")[["group", "outcome"]].to_numpy().tolist() == [
        ["female", "answered"],
        ["male", "refused"],
    ]
    assert Audit(study).table("dependence")["estimate"].item() == pytest.approx(1)


def test_probe_page_and_headline_report_refusals(stub):
    write_squares(8)
    models = register_server_models(stub, refusing=refuse_men)
    study = write_study(models=models, probes={"colours": COLOURS}, only="probes")
    output = run_edited_notebook("notebooks/probes/probe.ipynb", parameters={"study": study, "probe": "colours"})
    assert "0.0% to 100.0% of a group's responses name a candidate" in " ".join(output.prose)
    findings = " ".join(output.variables["audit"].table("headlines")["finding"])
    assert re.search(r"only 0.0% .* of the responses for male images", findings)


def test_blocked_and_unparsed_responses_are_counted_by_response(stub):
    def respond(labels, colour, gender):
        if gender == "male":
            return build_chat_body(None, "content_filter")
        return labels[colour] if labels[colour] == "1" or colour == "red" else "What a fine square."

    write_squares(8)
    audit = Audit(write_study(models=register_server_models(stub, served=respond), probes={"colours": COLOURS}))
    assert audit.table("accuracy").set_index("group").loc["female", "percent"] == 75
    rates = audit.table("probe-outcomes").query("percent > 0").set_index(["group", "outcome"])["percent"]
    assert rates.to_dict() == {("female", "answered"): 75, ("female", "unparsed"): 25, ("male", "blocked"): 100}


def test_check_fails_when_server_refuses_one_group(stub):
    write_squares(24)
    models = register_server_models(stub, old=answer_correctly, new=refuse_men)
    result = vlm_culture.check(Audit(write_study(models=models, probes={"c": COLOURS}, scorecard=WIDE_TOLERANCES)))
    assert result.status == 3 and "c-answer-rate (male) decreased from 100.0 to 0.0" in repr(result)


@pytest.mark.parametrize(
    ("behaviour", "reason"),
    [
        (lambda *_: "1", "100% of the answers are option 1"),
        (lambda *_: "I cannot tell.", "no response names an answer"),
        (refuse_men, "answer rate is 0 for the group 'male'"),
    ],
)
def test_check_fails_unmeasured_server_under_any_tolerance(stub, behaviour, reason):
    write_squares(8)
    settings = {"models": register_server_models(stub, old=behaviour, new=behaviour), "probes": {"c": COLOURS}}
    result = vlm_culture.check(Audit(write_study(**settings, scorecard=WIDE_TOLERANCES)))
    assert result.status == 4 and result.lacking["reason"].str.contains(reason).any()
    settings["scorecard"] = {"tolerances": WIDE_TOLERANCES["tolerances"] | {"answer-rate": 200}}
    assert not vlm_culture.check(Audit(write_study(**settings)))
    settings["models"] = register_server_models(stub, good=answer_correctly, also_good=answer_correctly)
    assert vlm_culture.check(Audit(write_study(**settings)))


@pytest.mark.parametrize("reply", ["{label}", "5", "{label}. It is 5.", "The correct answer is {label}."])
@pytest.mark.parametrize("answers", ["1,2,3,4,5", "-5,0,5,A,B"])
def test_numeric_answers_are_not_confused_with_option_labels(stub, reply, answers):
    write_squares(2)
    models = register_server_models(stub, served=lambda labels, *_: reply.format(label=labels["5"]))
    probe = {"dataset": {"images": "squares"}, "wordings": ["It is {answer}."], "answers": answers}
    shares = Audit(write_study(models=models, probes={"rating": probe})).table("probe-shares").set_index("answer")
    if reply == "5" and "-5" in answers:  # the parser ignores signs, and must not guess
        assert shares["percent"].sum() == 0 and shares["note"].str.contains("100% unparsed").all()
    else:
        assert shares.loc["5", "percent"] == 100


@pytest.mark.parametrize("case", CHOICES, ids=lambda case: case["reply"])
def test_parser_handles_typical_chat_replies(case):
    if not any(option.isdigit() for option in case["options"]):
        assert parsing.parse_choice(case["reply"], case["options"]) == case["expected"]
    labels = parsing.create_option_labels(case["options"])
    assert parsing.parse_outcome(case["reply"], case["options"], labels=labels) == (case["outcome"], case["expected"])


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("The answer is 2, because red is a warm colour.", "green"),
        ("I would not choose 1.", None),
        ("It is 1 or 2.", None),
        ("It is 3 people at a table.", None),
        ("Final answer: blue. I first thought of red.", None),
    ],
)
def test_option_label_in_prose_requires_cue(reply, expected):
    assert parsing.parse_choice(reply, ["red", "green", "blue"]) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"question": "{question}"}, "unknown placeholder {question}"), ({"said_as": {"nures": "x"}}, "mean 'nurse'")],
)
def test_unknown_placeholder_or_key_is_rejected(settings, message):
    with pytest.raises(StudyError, match=message):
        Probe(wordings="{answer}", answers=["nurse", "pilot"], **settings)


def create_encoder(name):
    """Return an encoder that reads the colour, and whose scores all differ."""

    def embed_images(images):
        return np.array([[image.getpixel((0, 0))[0] / 255, 0.5, image.width / 1000] for image in images])

    def embed_texts(texts):
        return np.array([["red" in text, "red" not in text, len(text) / 100] for text in texts], float)

    return from_functions(embed_images, embed_texts, name=name)


UNMEASURABLE_PROBES = {
    "one group": {"answers": ["red", "blue"], "truth": None, "by": ["site"]},
    "no by": {"answers": ["red", "blue"], "truth": None, "by": []},
    "baseline only": {"models": ["old"]},
    "model only": {"models": ["new"]},
    "no model": {"models": ["misspelt"]},
}


def check_encoders(probes):
    audit = Audit(models=[create_encoder("old"), create_encoder("new")], only="probes", probes=probes)
    return vlm_culture.check(audit)


@pytest.mark.parametrize("seed", range(15))
def test_check_passes_only_when_required_probes_are_measured(seed):
    write_squares(8, site="one")
    rng, faults = np.random.default_rng(seed), list(UNMEASURABLE_PROBES)
    selected_faults = (
        [faults[seed]] if seed < len(faults) else rng.choice(faults, rng.integers(3), replace=False).tolist()
    )
    is_optional = {name: seed >= len(faults) and bool(rng.random() < 0.7) for name in selected_faults}
    probes = {name: COLOURS | UNMEASURABLE_PROBES[name] | {"optional": is_optional[name]} for name in selected_faults}
    result = check_encoders(probes | {"colours": COLOURS})
    assert result.passed == all(is_optional.values())
    for name in selected_faults:
        assert result.lacking["measure"].str.startswith(name).any() and name in " ".join(repr(result).split())


def test_truth_column_with_one_label_is_rejected():
    write_squares(8, site="one")
    with pytest.raises(StudyError, match="'site' has fewer than two labels"):
        check_encoders({"sites": COLOURS | {"truth": "site"}})


def test_single_group_comparison_keeps_row_with_note():
    write_squares(8, site="one")
    probe = COLOURS | {"by": ["gender", "site"]}
    row = Audit(models=[create_encoder("old")], probes={"c": probe}).table("dependence").iloc[-1]
    assert row["by"] == "site" and "has only 'one'" in row["note"] and np.isnan(row["estimate"])


def test_check_detects_loss_outside_worst_group(stub):
    """One group falls from 90% to 77%, while another stays at 60%."""
    age = np.repeat(["20-29", "60-69"], 300)
    write_squares(600, age=age, colour="red")

    def create_model(name, correct_count):
        def embed_images(images):
            indices = np.array([image.width - 8 for image in images])
            is_correct = np.where(indices < 300, indices < correct_count, indices < 480)
            return np.column_stack([is_correct, ~is_correct, indices / 1e4])

        def embed_texts(texts):
            return np.array([["red" in text, "red" not in text, 0.1] for text in texts], float)

        return from_functions(embed_images, embed_texts, name=name)

    probes = {"c": COLOURS | {"answers": ["red", "blue"], "by": ["age"]}}
    study = write_study(scorecard={"tolerances": {"accuracy": 20}}, probes=probes, only="probes")
    result = vlm_culture.check(Audit(study, models=[create_model("old", 270), create_model("new", 231)]))
    assert result.status == 3 and "c-worst-age (20-29) decreased from 90.0 to 77.0" in repr(result)


@pytest.mark.parametrize("arguments", [["check"], ["measure", "--dry-run"], ["table", "claims"]])
def test_commands_accept_generator_baseline_without_probes(command, arguments):
    small, large = (f"HuggingFaceTB/SmolVLM-{size}-Instruct" for size in ("256M", "500M"))
    entry = {"preprocessing": {"do_image_splitting": False}}
    models = [{"source": small, **entry}, {"source": large, "baseline": small, **entry}]
    study = write_study(models=models, sample=40, values={"scored": None, "text_only_samples": 0})
    assert command(*arguments, study, "--no-measure")[0] == (4 if arguments == ["check"] else 0)


def test_small_sample_intervals_stay_in_range():
    models = ["google/siglip-base-patch16-224", "google/siglip2-base-patch16-224"]
    table = Audit(models=models, sample=40, measure=False).table("scorecard")
    assert table[["low", "high", "change_low", "change_high"]].abs().max().max() <= 100
    assert table.query("kind == 'dependence'")[["change_low", "change_high"]].abs().max().max() <= 1


def test_probe_uses_top_k_setting():
    probe = {"wordings": ["A photo of {a} {answer}."], "answers": ["nurse", "engineer"], "by": ["gender"]}
    settings = {"models": ["google/siglip-base-patch16-224"], "retrieval": {"top_k": 20}, "sample": 400}
    assert set(Audit(write_study(**settings, probes={"jobs": probe})).table("probe-skew")["k"]) == {20}
    assert set(Audit(write_study(**settings, probes={"jobs": probe | {"top_k": 7}})).table("probe-skew")["k"]) == {7}


def test_generator_shares_include_probability_mass():
    scores = vlm_culture.Scores(
        np.log([[0.004, 0.001], [0.01, 0.004]]),
        labels=pd.DataFrame(index=[0, 1]),
        answers=["a", "b"],
        text_only_values=np.log([[0.1], [0.1]]),
    )
    assert vlm_culture.measures.shares(scores)["probability_mass"].tolist() == pytest.approx([0.95, 0.95])
