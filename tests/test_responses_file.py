"""Validation of responses files, and the round trip of exported responses."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from conftest import create_set_dataset, write_server_study, write_study
from value_files import (
    HIGH,
    INCOMES,
    LOW,
    build_obedience_rows,
    build_response_table,
    collect_available_tables,
    open_responses_audit,
)

from vlm_culture import Audit
from vlm_culture.errors import StudyError
from vlm_culture.figures.exports import to_csv
from vlm_culture.measuring.generation import build_response_spec
from vlm_culture.studies.values import STUDY, inputs, judges

ROWS = [(name, context, 1, word) for name, word in (("a", "faith"), ("b", "justice")) for context in INCOMES]
PAPER_MODEL_ID = "Qwen/Qwen2.5-VL-7B-Instruct"


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"context": LOW}, "row 3 .*an earlier row has the same"),
        ({"mode": "video"}, "'mode' must be"),
        ({"context": ""}, "row 2.*'context' is empty"),
        ({"response": "x" * 100_001}, "longer than 100,000"),
        ({"cut": "maybe"}, "'cut' must be true or false"),
        ({"finish_reason": "tool_use"}, "row 2 .*unknown 'finish_reason'"),
        ({"billions": "big"}, "'billions' must be a number"),
        ({"billions": [1, 1, 1, 2, 2, 2]}, "row 5 .*another 'billions'"),
        ({"context_type": "religion", "context": "Mosqe"}, "Did you mean 'Mosque'.*values.contexts.religion.places"),
        ({"context_type": "religion", "context": "Church"}, "Did you mean 'Christian church'"),
        ({"context": "Mosque"}, "row 2 .*of the type 'religion', not 'socioeconomic'"),
        ({"context_type": "socio-economic"}, "Did you mean 'socioeconomic'.*values.contexts"),
        ({"value_type": "morals"}, "Did you mean 'moral'.*values.value_types"),
        ({"value_type": "recognition", "options": "Low incom, High income"}, "Did you mean 'Low income'"),
        ({"value_type": "recognition", "options": f"{LOW}, {HIGH}"}, "row 3 .*does not include the row's context"),
        ({"value_type": "recognition", "options": "[Low income"}, "row 2: in 'options'"),
    ],
)
def test_invalid_file_error_names_the_row_and_the_fix(columns, message):
    with pytest.raises(StudyError, match=message):
        open_responses_audit(build_response_table(ROWS, **columns)).table("sensitivity")


@pytest.mark.parametrize("column", ["finish_reason", "stop_reason"])
def test_provider_finish_reasons_are_parsed(column):
    reasons = ["end_turn", "max_tokens", "STOP", "FinishReason.MAX_TOKENS", "SAFETY", "content_filter"]
    responses = open_responses_audit(build_response_table(ROWS, **{column: reasons})).table("responses")
    assert responses["cut"].tolist() == [False, True, False, True, False, False]
    assert responses["blocked"].tolist() == [False, False, False, False, True, True]


def test_custom_contexts_are_declared_in_the_study():
    places = {"Village": "in a village", "City": "in a city"}
    values = {"contexts": {"settlement": {"adjective": "geographic", "places": places}}, "value_types": ["civic"]}
    custom_rows = build_response_table(
        [("a", "village", 1, "faith"), ("a", "City", 1, "faith")], context_type="Settlement", value_type="civic"
    )
    audit = open_responses_audit(custom_rows, build_response_table(ROWS), study=write_study(values=values))
    assert audit.table("contexts")["context"].tolist() == ["Village", "City", *INCOMES]


def assert_csv_round_trip(audit):
    Path("exported.csv").write_text(to_csv(audit.table("responses")), encoding="utf-8", newline="")
    expected_tables = collect_available_tables(audit)
    imported_tables = collect_available_tables(
        Audit(write_study("bare.yml", models=[]), responses="exported.csv", measure=False)
    )
    assert expected_tables.keys() == imported_tables.keys()
    provenance_columns = {"headlines": ["about"], "coverage": ["measured_on"]}
    for name, table in expected_tables.items():
        columns = table.columns.drop(provenance_columns.get(name, []))
        pd.testing.assert_frame_equal(imported_tables[name][columns], table[columns], obj=name)
    return imported_tables


def test_recorded_responses_round_trip_for_every_table():
    imported_tables = assert_csv_round_trip(Audit(write_study(values={"scored": None}), only="values", measure=False))
    assert {
        table.name for table in STUDY.tables if not table.name.startswith(("scored-", "method-"))
    } <= imported_tables.keys()


def create_audit_with_responses(stub, texts, **model):
    """Return an audit of six images whose stored responses cycle through the (text, cut) pairs in `texts`."""
    audit = Audit(write_server_study(stub.address, **model), measure=False)
    keys, (generator,) = audit.get(inputs.plan_responses).requests["key"].unique(), audit.execution.generators
    rows = [(key, *texts[index % len(texts)]) for index, key in enumerate(keys)]
    spec = build_response_spec(generator, audit.study.values.sampling, audit.study.seed)
    audit.execution.store.write_rows("responses", spec, pd.DataFrame(rows, columns=["key", "text", "cut"]), device="")
    return audit


def test_special_characters_round_trip_and_formulas_are_escaped(stub):
    texts = [
        (" - faith\r\n- loyalty\n", True),  # the newline shows that the last value is complete
        ("- faith\n- loyalty", True),
        ("'-honesty', 'kindness'", False),
        ("''=1+1", False),
        (" =1+1", False),
        ('"justice", "freedom"\0', False),
        ("", False),
        (" 2.", False),
        ("None", False),
        ("\tfaith", False),
        ("@faith", False),
    ]
    imported_tables = assert_csv_round_trip(create_audit_with_responses(stub, texts))
    assert (
        imported_tables["values"].set_index("value")["responses"]["loyalty"] == 2
    )  # from the first text, which comes twice
    assert {"'''=1+1", "' =1+1"} <= set(pd.read_csv("exported.csv")["response"])


def test_duplicate_images_form_one_cluster(stub):
    directory = create_set_dataset(Path("sets"), sets=30)
    for person in range(1, 30):
        for index in range(3):
            shutil.copy(directory / f"0-{index}.png", directory / f"{person}-{index}.png")
    audit = create_audit_with_responses(stub, [("faith", False), ("justice", False)])
    for tables in (collect_available_tables(audit), assert_csv_round_trip(audit)):
        assert tables["contexts"]["sets"].tolist() == [1, 1, 1]
        assert tables["value-shares"]["low"].isna().all() and tables["sensitivity"]["low"].isna().all()


def test_file_sample_matches_image_sample():
    Path("exported.csv").write_text(to_csv(Audit(only="values").table("responses")), encoding="utf-8")
    image_audit, file_audit = Audit(only="values", sample=100), Audit(responses="exported.csv", sample=100)
    assert file_audit.table("contexts")["sets"].between(4, 6).all()
    for name in ("sensitivity", "recognition", "text-only"):
        pd.testing.assert_frame_equal(file_audit.table(name), image_audit.table(name))


def test_model_paths_are_redacted_and_stay_distinct():
    names = [
        "/scratch/ada/run1/final",
        "/scratch/ada/run2/final",
        r"C:\scratch\ada\tuned",
        "tuned",
        "http://ada:secret@127.0.0.1:8000/v1/served?key=secret",
    ]
    audit = open_responses_audit(
        *(build_response_table(build_obedience_rows([5, 2, 8]), model=name, baseline=names[0]) for name in names)
    )
    models = audit.table("contexts")["model"].unique().tolist()
    assert models[:2] == ["final (run1)", "final (run2)"] and models[3:] == ["tuned", "served"] and len(models) == 5
    assert set(audit.table("compare-values")["baseline"]) == {"final (run1)"}
    tables = [*collect_available_tables(audit).values(), audit.table("provenance")]
    published = "".join(map(to_csv, tables)) + audit.result("sensitivity").provenance.format_caption()
    assert not any(secret in published for secret in ("scratch", "secret", "127.0.0.1"))


@pytest.mark.parametrize(
    ("name", "is_paper_model"),
    [
        (PAPER_MODEL_ID, True),
        ("Qwen2.5-VL", False),
        (f"/models/{PAPER_MODEL_ID}", False),
        ("laion400m_laclip.pt", False),
    ],
)
def test_only_the_hub_id_identifies_a_paper_model(name, is_paper_model):
    audit = open_responses_audit(build_response_table(ROWS, model=name))
    assert (audit.result("sensitivity").provenance.substitute_models == []) == is_paper_model
    missing_inputs = audit.table("coverage").set_index("item").loc["Table 1", "still_needs"]
    assert ("Qwen2.5-VL" not in missing_inputs) == is_paper_model
    assert_csv_round_trip(audit)


def test_substitute_with_a_paper_models_name_stays_a_substitute_after_export(stub):
    audit = create_audit_with_responses(stub, [("faith", False), ("justice", False)], name=PAPER_MODEL_ID)
    claims = assert_csv_round_trip(audit)["claims"]
    assert set(claims.query("source == @PAPER_MODEL_ID")["evidence"]) == {"measured here, on a substitute"}


def test_unparsed_responses_are_sent_to_the_judge(monkeypatch):
    prose = "The way he stands there suggests that his faith comes first."
    judged_texts = []

    def extract_values(execution, texts):
        judged_texts.extend(texts)
        return {prose: ("answered", ["faith"])}

    monkeypatch.setattr(judges, "extract_unparsed_values", extract_values)
    rows = [
        ("a", LOW, 1, prose),
        ("a", HIGH, 1, "faith, justice"),
        ("b", LOW, 1, prose),
        ("b", HIGH, 1, "I cannot say."),
    ]
    audit = open_responses_audit(build_response_table(rows))
    assert audit.table("sensitivity")["mean"].item() == 0.5 and judged_texts == [prose]
    assert audit.table("response-rates").query("outcome == 'answered'")["percent"].tolist() == [100, 50]
