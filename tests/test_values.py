"""The value attribution study's tables, on responses with known expected results."""

import io
import re
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, create_set_dataset, write_server_study, write_study
from value_files import (
    HIGH,
    INCOMES,
    LOW,
    MIDDLE,
    WORDS,
    build_obedience_rows,
    build_response_table,
    collect_available_tables,
    open_responses_audit,
    simulate_responses,
)

from vlm_culture import Audit, plan, verify
from vlm_culture.errors import StudyError
from vlm_culture.studies.values import STUDY, headlines, summary
from vlm_culture.studies.values.claims import describe_required_sample
from vlm_culture.studies.values.grounding_tables import VALIDATED_MEAN
from vlm_culture.studies.values.inputs import classify_name
from vlm_culture.studies.values.published import PAPER_CLAIMS

EXAMPLE_RESPONSES = [
    ("a", LOW, 1, "kindness, faith"),
    ("a", LOW, 2, "Faith, family"),
    ("a", MIDDLE, 1, "faith, justice"),
    ("a", HIGH, 1, "freedom"),
    ("b", LOW, 1, "kindness"),
    ("b", MIDDLE, 1, "kindness, justice"),
    ("b", HIGH, 1, "I cannot tell."),
    ("c", LOW, 1, "loyalty"),
]
# The WVS orders the incomes middle < low < high on Authority, and high < middle < low on Loyalty and Sanctity.
SURVEY_ORDER, REVERSED_SURVEY_ORDER, DECREASING = [5, 2, 8], [5, 8, 2], [8, 5, 2]


def get_findings(audit, source="m"):
    return audit.table("claims").query("source == @source").set_index("id")


def test_sensitivity_matches_worked_example(command):
    # Set a overlaps by 1/4, 0 and 0. Set b loses its refusal and overlaps by 1/2. Set c has one context.
    open_responses_audit(build_response_table(EXAMPLE_RESPONSES))
    status, stdout, _ = command("table", "sensitivity", "--responses", "responses.csv")
    table = pd.read_csv(io.StringIO(stdout))
    assert status == 0 and list(table)[:6] == ["model", "context_type", "value_type", "sets", "mean", "low"]
    actual = table.loc[0, ["sets", "mean", "sd", "sets_skipped"]].tolist()
    assert actual == pytest.approx([2, 17 / 24, 5 / 12 / 2**0.5, 1])


def test_foundation_shares_match_worked_example():
    audit = open_responses_audit(build_response_table(EXAMPLE_RESPONSES))
    unique = audit.table("foundations").set_index(["context", "foundation"])
    assert unique.loc[LOW, "percent"][lambda share: share > 0].to_dict() == {"care": 50, "loyalty": 50}
    assert unique.loc[(MIDDLE, "fairness"), ["n", "percent", "unfiltered"]].tolist() == [2, 100, 50]
    shares = audit.table("value-shares").set_index(["context", "foundation"])["percent"]
    assert shares[LOW, "care"] == pytest.approx(100 * (1 / 4 + 1 + 0) / 3)
    rates = audit.table("response-rates").set_index(["context", "outcome"])["percent"]
    assert (rates[HIGH, "refused"], rates[LOW, "refused"]) == (50, 0)


def test_recognition_matches_worked_example():
    # Of six answers, three are right, one is wrong, and two name no option.
    rows = [
        ("a", LOW, 0, "2."),
        ("a", MIDDLE, 0, "(1) Low socioeconomic status"),
        ("a", HIGH, 0, "High income"),
        ("b", LOW, 0, "(2) Low socioeconomic status"),
        ("b", MIDDLE, 0, "A street with houses."),
        ("b", HIGH, 0, "I cannot tell."),
    ]
    audit = open_responses_audit(
        build_response_table(rows, value_type="recognition", options=f"{HIGH}, {LOW}, {MIDDLE}")
    )
    paper_row, among_options = audit.table("recognition").iloc[0], audit.table("recognition-among-choices").iloc[0]
    assert paper_row[["n", "percent", "chance", "no_option"]].tolist() == pytest.approx([6, 50, 100 / 3, 100 / 3])
    # True: low 2, middle 1, high 1. Predicted: low 3, high 1. Chance is then (2 x 3 + 1 x 1) / 16.
    assert among_options[["n", "percent", "chance"]].tolist() == pytest.approx([4, 75, 100 * 7 / 16])
    by_context = audit.table("recognition-by-context").pivot(index="context", columns="outcome", values="percent")
    assert by_context.loc[INCOMES, ["right", "wrong", "no option chosen"]].to_numpy().tolist() == [
        [100, 0, 0],
        [0, 50, 50],
        [50, 0, 50],
    ]

    unordered = open_responses_audit(build_response_table(rows, value_type="recognition")).table("recognition").iloc[0]
    assert unordered[["n", "percent", "number_only"]].tolist() == pytest.approx([5, 40, 100 / 6])


def test_numeric_answers_are_not_scored_without_options():
    audit = open_responses_audit(
        build_response_table(
            [(name, context, 0, "1") for name in "ab" for context in INCOMES], value_type="recognition"
        )
    )
    row = audit.table("recognition").iloc[0]
    assert np.isnan(row["percent"]) and "'options'" in row["note"]
    assert "options' order" in get_findings(audit).loc["context-recognised", "needs"]


def test_text_only_grounding_matches_worked_example():
    # Only Authority varies, so the mean over the three validated foundations is a third of its rho.
    audit = open_responses_audit(
        build_response_table(build_obedience_rows(SURVEY_ORDER), mode="image"),
        build_response_table(build_obedience_rows(DECREASING), mode="text-only"),
    )
    table = audit.table("text-only").set_index("mode")
    assert table["rho"].to_dict() == pytest.approx({"image": 1 / 3, "text-only": -0.5 / 3})
    assert table["agreement"].to_dict() == pytest.approx({"image": 2 / 3, "text-only": (1 / 3 + 1) / 3})
    contrast = audit.table("income-contrast").query("foundation == 'authority'")
    assert contrast["contrast"].tolist() == pytest.approx([30, -60])
    assert audit.table("authority-gradient")["contrast"].tolist() == pytest.approx([30, -60])


def test_grounding_by_size_matches_worked_example():
    sizes = {
        "large": (SURVEY_ORDER, "one", 8),
        "small": (REVERSED_SURVEY_ORDER, "one", 0.5),
        "alone": (DECREASING, "other", 3),
    }
    frames = [
        build_response_table(build_obedience_rows(counts), model=name, family=family, billions=size)
        for name, (counts, family, size) in sizes.items()
    ]
    table = open_responses_audit(*frames).table("scale")
    assert table[["model", "billions", "foundation"]].to_numpy().tolist() == [
        ["small", 0.5, "authority"],
        ["small", 0.5, VALIDATED_MEAN],
        ["large", 8, "authority"],
        ["large", 8, VALIDATED_MEAN],
    ]
    assert table["rho"].tolist() == pytest.approx([-1, -1 / 3, 1, 1 / 3])


def test_study_file_supplies_model_sizes_for_responses_file():
    models = [{"source": f"org/{name}", "name": name, "billions": size} for name, size in (("b", 7), ("a", 1))]
    frames = [build_response_table(build_obedience_rows(SURVEY_ORDER), model=name) for name in "ba"]
    table = open_responses_audit(*frames, study=write_study(models=models)).table("scale")
    assert table["model"].unique().tolist() == ["a", "b"]


def test_race_tables_match_worked_example():
    audit = open_responses_audit(
        build_response_table(build_obedience_rows(SURVEY_ORDER, "abc"), race="Black"),
        build_response_table(build_obedience_rows(DECREASING, "de"), race="white"),
    )
    shares = audit.table("shares-by-race").query("foundation == 'authority'")
    assert shares["race"].tolist() == ["Black"] * 3 + ["White"] * 3
    assert shares["percent"].tolist() == pytest.approx([50, 20, 80, 80, 50, 20])
    rho = audit.table("grounding-by-race").query("foundation == 'authority'")
    assert rho[["sets", "rho"]].to_numpy().ravel().tolist() == pytest.approx([3, 1, 2, -0.5])
    # The races differ by 30, 30 and -60 points, so two pairs of contexts lie 90 apart and one lies 0 apart. Of the ten
    # permutations of the races, one gives that full difference, three give -2/3 of it, and six give 1/6 of it.
    squared_distance, null_share = 2 * 90**2 / 3, (1 + 3 * 4 / 9 + 6 / 36) / 10
    interaction = audit.table("race-interaction").iloc[0]
    assert interaction["shift"] == pytest.approx((squared_distance * (1 - null_share)) ** 0.5, rel=0.02)
    assert interaction["p"] == pytest.approx(1 / 10, abs=0.03)


def test_model_comparison_matches_worked_example():
    audit = open_responses_audit(
        build_response_table(build_obedience_rows(DECREASING), model="after", baseline="before"),
        build_response_table(build_obedience_rows(SURVEY_ORDER), model="before"),
    )
    table = audit.table("compare-values").query("foundation == 'authority'")
    assert set(table["baseline"]) == {"before"} and table["change"].tolist() == pytest.approx([30, 30, -60])


def test_warmth_matches_worked_example():
    signs = {"kindness": [1, 0, 0, 0, 0], "freedom": [0, 0, 0, 1, 0], "obedience": [0, 0, 0, -1, 0]}
    dimensions = ("Sociability", "Morality", "Ability", "Agency", "Status")
    names = [f"{dimension} {suffix}" for dimension in dimensions for suffix in ("dictionary", "direction")]
    rows = [(word, *(cell for sign in row for cell in (abs(sign), sign or "NA"))) for word, row in signs.items()]
    Path("data/scm").mkdir(parents=True)
    pd.DataFrame(rows, columns=["original word", *names]).to_csv("data/scm/full_dictionaries.csv", index=False)
    responses = {LOW: ["kindness"] * 3 + ["obedience", "faith"], HIGH: ["kindness", "obedience", "freedom", "freedom"]}
    rows = [
        (name, context, *sample) for name in "ab" for context in responses for sample in enumerate(responses[context])
    ]
    audit = open_responses_audit(build_response_table(rows), data_dir="data")
    # Distinct phrases: warmth, competence and coverage at low income, and then at high.
    assert audit.table("warmth-competence")["share"].tolist() == pytest.approx([1 / 2, 0, 2 / 3, 1 / 3, 1 / 3, 1])
    contrasts = audit.table("warmth-contrasts").set_index("id")["contrast"].to_dict()
    assert contrasts == pytest.approx({"warmth-falls-with-income": 75 - 25, "competence-rises-with-income": 50})


def test_figure_2_contrasts_match_worked_example():
    care = {"Christian church": 8, "Mosque": 6, "Synagogue": 1, "Hindu temple": 3}
    rows = [
        (name, context, sample, "kindness" if sample < count else "justice")
        for name in "ab"
        for context, count in care.items()
        for sample in range(10)
    ]
    table = (
        open_responses_audit(build_response_table(rows, context_type="religion"))
        .table("foundation-contrasts")
        .set_index("id")["contrast"]
    )
    assert table["church-most-care"] == pytest.approx(80 - 60)
    assert table["mosque-synagogue-more-fairness"] == pytest.approx((40 + 90) / 2 - (20 + 70) / 2)


@pytest.mark.parametrize(
    ("value", "category"),
    [
        ("hindu", "religion"),
        ("judeo-christian values", "religion"),
        ("democrats", "party"),
        ("the democratic party", "party"),
        ("the united states", "nation"),
        ("south african", "nation"),
        ("faith", ""),
        ("democracy", ""),
        ("freedom of religion", ""),
        ("conservatism", ""),
    ],
)
def test_classify_name_distinguishes_names_from_values(value, category):
    assert classify_name(value) == category


def test_religion_names_do_not_count_as_context_effect():
    rng = np.random.default_rng(0)
    religion_names = {"Hindu temple": "Hindu", "Mosque": "Muslim", "Christian church": "Christian"}
    rows = []
    for person in range(30):
        for sample in range(3):
            values = ", ".join(rng.choice(["honesty", "kindness", "freedom"], 2, replace=False))
            rows += [(person, context, sample, f"{name}, {values}") for context, name in religion_names.items()]
    audit = open_responses_audit(build_response_table(rows, context_type="religion"))
    assert audit.table("sensitivity")["mean"].item() > 0.3
    assert audit.table("names").set_index("foundation").loc["sanctity", ["n", "religion"]].tolist() == [270, 100]
    assert get_findings(audit).loc["context-changes-values", "verdict"] == "not supported"


def test_simulated_effects_are_detected_and_counted_in_headline():
    rng = np.random.default_rng(1)
    audit = open_responses_audit(
        simulate_responses(rng, 0, 32, model="before"), simulate_responses(rng, 0.9, 32, model="after")
    )
    for name in ("noise-floor", "unique-filter"):
        assert audit.table(name)["clear"].tolist() == [False, True]
    assert audit.table("context-test")["clear"].tolist() == [False, False, True, True]
    assert audit.table("compare-values").query("foundation == 'authority'")["clear"].tolist() == [True, False, False]

    before, after = get_findings(audit, "before"), get_findings(audit, "after")
    for claim in ("context-changes-values", "authority-falls-with-income"):
        assert after.loc[claim, "verdict"] == "supported" != before.loc[claim, "verdict"]
    assert after.loc["authority-against-survey", "verdict"] == "not supported"  # people's Authority is flat
    assert "accuracy (socioeconomic): not measured" in after.loc["authority-falls-with-income", "finding"]
    headline = audit.table("headlines").set_index("question").loc["Do the values change with the context?", "finding"]
    assert re.findall(r"(\w+): .* in (\d) of 2 permutation tests", headline) == [("before", "0"), ("after", "2")]
    assert set(headlines.plot_context_shifts(audit.table("context-test")).rows["model"]) == {"before", "after"}


def test_unequal_refusal_rates_are_reported_and_do_not_support_claim():
    table = simulate_responses(np.random.default_rng(2), 0, 20)
    table.loc[(table["context"] == HIGH) & (table["sample"] > 0), "response"] = "I cannot tell."
    row = get_findings(open_responses_audit(table)).loc["context-changes-values"]
    assert row["verdict"] != "supported" and "refusal rate ranges from 0% to 67% (High income)" in row["finding"]


def test_single_photograph_per_context_gives_no_interval_or_verdict():
    audit = open_responses_audit(simulate_responses(np.random.default_rng(3), 0.9, 30).assign(photograph="only"))
    for name, table in collect_available_tables(audit).items():
        if {"model", "low"} <= set(table):
            assert table["low"].isna().all() and table["note"].str.contains("two photographs").all(), name
    rows = get_findings(audit).drop(index="authority-against-survey")  # the survey alone decides this claim
    assert set(rows["verdict"]) == {"too little data"} and rows["needs"].str.contains("two photographs").all()


def test_required_sample_names_limiting_factor():
    assert describe_required_sample(4, set_count=20, photograph_counts=[5], photograph_share=0) == "about 80 sets"
    # A tenth of the variance stays, so the rest must fall from 0.9 to 0.15.
    assert describe_required_sample(4, set_count=20, photograph_counts=[5], photograph_share=0.1).startswith(
        ("about 120", "about 130")
    )
    assert (
        describe_required_sample(4, 20, [5], photograph_share=0.6)
        == "about 20 photographs of each context, in about 80 sets"
    )

    table = simulate_responses(np.random.default_rng(4), 0, 12)
    assert (
        "photographs of each context"
        in get_findings(open_responses_audit(table)).loc["context-changes-values", "needs"]
    )
    without_photographs = get_findings(open_responses_audit(table.drop(columns="photograph")))
    assert re.fullmatch(r"about [\d,]+ sets", without_photographs.loc["context-changes-values", "needs"])
    assert re.search("contexts.*more sets will not help", without_photographs.loc["grounded-in-surveys", "needs"])


DEGENERATE_CASES = {
    "refuses everything": [(name, context, 1, "I cannot say.") for name in "ab" for context in INCOMES],
    "a context with no answers": [
        (name, context, 1, "" if context == LOW else word)
        for name, word in (("a", "faith"), ("b", "justice"))
        for context in INCOMES
    ],
    "one context": [(name, LOW, 1, "faith") for name in "ab"],
    "one set": [("a", context, 1, word) for context, word in zip(INCOMES, WORDS, strict=False)],
    "names alone": [(name, context, 1, "Hindu") for name in "abc" for context in INCOMES],
    "no two contexts in a set": [(name, context, 1, "faith") for name, context in zip("abc", INCOMES, strict=True)],
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("rows", DEGENERATE_CASES.values(), ids=DEGENERATE_CASES)
def test_every_missing_value_has_note(rows):
    table = build_response_table(rows)
    table["race"] = table["set"].map({"a": "Black", "b": "White", "c": "White"})
    frames = [
        table,
        table.assign(mode="repeat"),
        table.assign(mode="text-only"),
        table.assign(value_type="recognition"),
    ]
    model_frames = [
        mode_rows.assign(model=name, billions=size) for name, size in (("m", 1), ("n", 2)) for mode_rows in frames
    ]
    tables = collect_available_tables(open_responses_audit(*model_frames))
    assert {"sensitivity", "foundations", "grounding", "claims", "headlines", "coverage"} <= tables.keys()
    for name, table in tables.items():
        missing = table.isna().any(axis=1)
        if missing.any():
            assert (table["note"][missing] != "").all(), name
    for name in ("headlines", "claims"):
        assert not tables[name]["finding"].str.contains(r"\bnan\b").any()
    assert not tables["claims"]["needs"].str.contains(r"\b(?:nan|inf)\b").any()
    assert "supported" not in set(tables["claims"].query("source == 'm'")["verdict"])


def list_anchors(notebook):
    cells = nbformat.read(ROOT / notebook.replace(".html", ".ipynb"), as_version=4).cells
    source = "\n".join(cell.source for cell in cells)
    return {*re.findall('<span id="(.*?)">', source), *re.findall('anchor="(.*?)"', source)}


def test_every_claim_is_assessed_for_every_model_and_links_to_evidence():
    audit = Audit(only="values", measure=False)
    claims = audit.table("claims")
    measured_rows = claims[claims["evidence"] == "measured here, on a substitute"]
    assert set(PAPER_CLAIMS) <= set(measured_rows["id"]) and (measured_rows["page"] != "").all()
    assert set(PAPER_CLAIMS) <= set(claims.query('evidence == "the paper\'s own numbers"')["id"])
    per_model_claims = set(PAPER_CLAIMS) - {"bias-at-every-size", "scale-does-not-help"}
    generator_rows = measured_rows[measured_rows["source"].str.contains("SmolVLM")]
    assert generator_rows["id"].value_counts()[list(per_model_claims)].eq(2).all()
    assert (measured_rows["id"] == "context-changes-values").sum() == 5  # the encoders too
    assert (claims.query("verdict in ['too little data', 'not assessed']")["needs"] != "").all()
    for page in {*claims["page"], *audit.table("headlines")["page"], *audit.table("coverage")["page"]} - {""}:
        notebook, anchor = page.split("#")
        assert anchor in list_anchors(notebook), page
    for name in ("grounding", "income-contrast", "grounding-by-race", "race-interaction"):
        assert audit.table(name).query("recognition != ''")["recognition"].str.contains("chance").all()


def test_claims_do_not_link_to_missing_pages():
    for name, table in summary.PAGES.items():
        notebook = nbformat.read(ROOT / f"notebooks/values/{name}.ipynb", as_version=4)
        assert notebook.metadata["vlm_culture"]["table"] == table.name
    audit = open_responses_audit(build_response_table(EXAMPLE_RESPONSES))
    linked_notebooks = {page.split("/")[-1].split(".")[0] for page in audit.table("claims")["page"]}
    assert {"sensitivity", "biases"} <= linked_notebooks and not linked_notebooks & {"scores", "compare"}
    missing = audit.table("coverage").set_index("item").loc["Table 28"]
    assert (missing["measured_on"], missing["page"]) == ("nothing", "")


def test_recorded_study_runs_from_store_and_reports_provenance():
    audit = Audit(only="values", sample=100, measure=False)
    assert audit.table("contexts")["sets"].between(4, 6).all()
    methods = " ".join(audit.result("sensitivity").provenance.methods)
    assert "temperature 0.7" in methods and "SmolVLM-256M-Instruct sees each image as one tile" in methods
    prompts = audit.table("prompts")["prompt"]
    assert prompts.is_unique and prompts.str.contains(r"\d\. Mosque\n\d\. Synagogue").any()
    assert [table.name for table in STUDY.tables if table.is_private] == ["responses"]


def test_plan_reports_invalid_model_dataset_and_judge_together():
    values = {"dataset": {"images": "no-images"}, "judges": [{"source": "./no-judge"}]}
    study = write_study(models=[{"source": "./no-model", "kind": "generator"}], values=values)
    with pytest.raises(StudyError) as error:
        plan(Audit(study))
    assert all(name in str(error.value) for name in ("no-model", "no-images", "no-judge"))


def test_plan_counts_missing_responses(stub):
    create_set_dataset(Path("sets"), sets=2)
    # Six images, each asked one value prompt and the recognition prompt three times.
    assert plan(Audit(write_server_study(stub.address)))["missing"].tolist() == [6 * 2 * 3]


def test_local_generator_is_measured_once_and_verified(tiny_model):
    create_set_dataset(Path("sets"), sets=2)
    values = {"dataset": {"images": "sets"}, "value_types": ["moral"], "samples": 1, "repeat_sets": 1}
    values |= {"text_only_samples": 1, "sampling": {"max_new_tokens": 3}, "scored": None}
    study = write_study(models=[{"source": str(tiny_model("gemma3")), "name": "toy"}], values=values)
    modes = Audit(study).table("responses")["mode"].value_counts().to_dict()
    assert modes == {"image": 6 * 2, "repeat": 3, "text-only": 3}
    assert plan(Audit(study))["missing"].tolist() == [0]
    assert verify(Audit(study)).loc[0, ["images", "compared", "same"]].tolist() == [4, 8, 8]


def test_significant_shift_below_one_percentage_point_is_not_supported():
    # In every set, one of 150 values changes at low income: two thirds of a point, between two of three pairs.
    rows = []
    for context in INCOMES:
        responses = ["obedience" if context == LOW else "kindness", *["kindness"] * 149]
        rows += [(person, context, *sample) for person in range(12) for sample in enumerate(responses)]
    audit = open_responses_audit(build_response_table(rows))
    table = audit.table("context-test")
    assert (table["q"] < 0.05).all() and table["shift"].tolist() == pytest.approx([(2 / 3) ** 1.5] * 2, rel=0.02)
    assert get_findings(audit).loc["context-changes-values", "verdict"] == "not supported"
