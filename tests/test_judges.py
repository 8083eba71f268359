"""The judges of values, and the tables that validate them."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import write_study
from stub_server import build_chat_body, get_prompt
from survey_samples import create_runner, save_csv

from vlm_culture.answers import Answers
from vlm_culture.errors import MissingResourceError, StudyError
from vlm_culture.measures import kernel_ridge
from vlm_culture.measuring import judging
from vlm_culture.measuring.planning import ExecutionPlan
from vlm_culture.resources import load_protocol
from vlm_culture.store import compute_hash
from vlm_culture.studies.values import inputs, judge_checks, judges, surveys


def create_judged_runner(address, count=1, **options):
    jury = [{"source": address, "served_as": f"judge-{index}"} for index in range(count)]
    return create_runner(write_study(values={"judges": jury}), **options)


def test_the_recorded_layer_has_every_label_and_rating():
    runner = create_runner(measure=False)
    vocabulary = runner.get(inputs.collect_vocabulary)
    assert len(vocabulary) > 1000 and set(judges.label_phrases(runner.execution, vocabulary)) == set(
        judges.JUDGE_LABELS
    )
    assert runner.get(inputs.rate_values)["matched"].any()
    with pytest.raises(MissingResourceError, match="'models' extra"):
        judges.label_phrases(runner.execution, ["a phrase that no model wrote"])


def test_chat_judge_store_keys_match_format_1(stub):
    runner = create_judged_runner(stub.address, measure=False)
    settings = load_protocol("judging")
    sampling = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "max_new_tokens": 16}
    spec = {
        "model": runner.execution.resolve_models(runner.study.values.judges)[0].spec,
        "sampling": sampling,
        "seed": 0,
    }
    replies = {"thrift": "<think>care?</think> **Purity**", "zeal": "care or loyalty"}
    keys = [
        compute_hash(settings["value_prompt"].format(definitions=settings["definitions"], subject=subject))
        for subject in replies
    ]
    runner.execution.store.write_rows(
        "responses", spec, pd.DataFrame({"key": keys, "text": list(replies.values()), "cut": False})
    )
    assert judges.label_phrases(runner.execution, list(replies)).tolist() == ["sanctity", "unlabelled"]


def respond_with_reasoning(body):
    """A judge whose template opens its reasoning, on a server that does not separate reasoning from content."""
    if body["max_tokens"] < 1000:
        return 200, build_chat_body("Okay, the user wants me to", "length")
    return 200, build_chat_body("Okay, is it care?</think>Loyalty +1")


def test_truncated_reasoning_is_retried_once_with_more_tokens(stub):
    stub.override_response = respond_with_reasoning
    for _ in range(2):
        assert (
            judges.label_phrases(create_judged_runner(stub.address).execution, ["zeal", "duty", "zeal"]).tolist()
            == ["loyalty"] * 3
        )
    assert [body["max_tokens"] for body in stub.requests] == [16, 16, 2048, 2048]


def test_stored_truncated_votes_are_regenerated(stub):
    save_csv(pd.DataFrame({"item": ["Q1"], "question": ["Is family important?"]}), "data/wvs7/items.csv")
    study = write_study(values={"survey_jury": [{"source": stub.address, "served_as": "juror"}]})
    offline_runner = create_runner(study, data_dir="data", measure=False)
    settings = load_protocol("judging")
    prompt = settings["item_prompt"].format(definitions=settings["definitions"], subject="Is family important?")
    sampling = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "max_new_tokens": 16}
    spec = {
        "model": offline_runner.execution.resolve_models(offline_runner.study.values.survey_jury)[0].spec,
        "sampling": sampling,
        "seed": 0,
    }
    offline_runner.execution.store.write_rows(
        "responses", spec, pd.DataFrame({"key": [compute_hash(prompt)], "text": "", "cut": True})
    )
    assert offline_runner.get(surveys.load_item_votes)["foundation"].tolist() == [
        "unlabelled"
    ]  # and this table is stored too
    assert "without --no-measure" in offline_runner.execution.manifest.notices[0] and not stub.requests

    stub.override_response = respond_with_reasoning
    for options in ({}, {}, {"measure": False}):
        assert create_runner(study, data_dir="data", **options).get(surveys.load_item_votes)["foundation"].tolist() == [
            "loyalty"
        ]
    derived = [
        shard
        for directory in offline_runner.execution.store.directory.glob("derived/*")
        for shard in directory.iterdir()
    ]
    assert len(stub.requests) == 1 and sum("foundation" in pd.read_parquet(shard) for shard in derived) == 2


def test_blocked_judge_reply_is_unlabelled_and_reported(stub):
    stub.override_response = lambda body: (
        200,
        build_chat_body("Care", "content_filter" if "zeal" in get_prompt(body) else "stop"),
    )
    execution = create_judged_runner(stub.address).execution
    assert judges.label_phrases(execution, ["zeal", "duty"]).tolist() == ["unlabelled", "care"]
    assert "blocked 1 of the 2 replies" in execution.manifest.notices[-1]


def test_chat_judge_extracts_only_values_present_in_response(stub, monkeypatch):
    texts = ["Thrift {always} seems to guide her.", "Hard to tell, really.", " "]
    assert judges.extract_unparsed_values(create_runner().execution, texts) == {}

    def generate_replies(execution, judge, prompts, max_new_tokens, is_usable):
        return ['["thrift", "courage"]' if texts[0] in prompt else "REFUSED" for prompt in prompts]

    monkeypatch.setattr(judging, "generate_judge_replies", generate_replies)
    extracted = judges.extract_unparsed_values(create_judged_runner(stub.address).execution, texts)
    assert extracted == {texts[0]: ("answered", ["thrift"]), texts[1]: ("refused", [])}


def test_planning_adds_judges_and_rejects_unreadable_survey(stub):
    plan = ExecutionPlan()
    judges.plan_judges(create_judged_runner(stub.address, 2).execution, plan)
    assert len(plan.judges) == 2 and not plan.extra_models
    Path("data/wvs7").mkdir(parents=True)
    Path("data/wvs7/WVS.sav").touch()
    plan = ExecutionPlan()
    judges.plan_judges(create_runner(data_dir="data").execution, plan)
    assert "mpnet" in plan.extra_models[0].name and "WVS.sav" in plan.errors.messages[0]


def test_judge_agreement_is_reported_by_path_and_class(monkeypatch):
    """The glossary has kindness and cruelty under care, and honesty under fairness. The neighbours always say care."""
    entries = {"kindness": 1, "cruelty": 2, "honesty": 2, "zzz": 1, "qqq": 2, "kindnesses": 1, "xxx": "1\t2"}
    body = "".join(f"{phrase}\t{number}\n" for phrase, number in entries.items())
    Path("data/mft").mkdir(parents=True)
    Path("data/mft/mfd2.0.dic").write_text(f"%\n1\tcare.virtue\n2\tfairness.vice\n%\n{body}")
    monkeypatch.setattr(judging, "has_torch", lambda: True)
    monkeypatch.setattr(judging.GlossaryJudge, "predict_labels", lambda self, phrases: [["care"] * len(phrases)])
    runner = create_runner(recorded=False, data_dir="data")

    agreement = runner.get(judge_checks.tabulate_judge_agreement)
    assert agreement[["path", "n"]].to_numpy().tolist() == [["lookup", 3], ["neighbours", 3], ["neighbours", 2]]
    assert agreement["kappa"].tolist() == pytest.approx([(2 / 3 - 4 / 9) / (1 - 4 / 9), 0, 0])
    assert set(agreement["not_tested"]) == {"loyalty, authority, sanctity, liberty, none"}
    lookup = runner.get(judge_checks.tabulate_judge_classes).query("path == 'lookup'").set_index("foundation")
    assert lookup.loc[["care", "fairness"], ["percent", "percent_confirmed"]].to_numpy().tolist() == [
        [100, 50],
        [50, 100],
    ]
    assert "cannot be tested" in lookup["note"]["liberty"]
    assert not runner.execution.store.read_keys("foundations", judges.create_glossary_judge().spec)

    Path("data/mft/mfd2.0.dic").write_text("<html>Not found</html>")
    with pytest.raises(StudyError, match="published form"):
        create_runner(data_dir="data").get(judge_checks.tabulate_judge_agreement)


def test_agreement_table_accepts_format_1_rows():
    stored = pd.DataFrame({"labels": ["vignettes"], "n": 132, "kappa": 0.5, "low": 0.4, "high": 0.6})
    stored = stored.assign(percent_agreed=59.0, percent_no_foundation=9.0, liberty_found="2 of 17")
    migrated = stored.assign(foundation="all")
    table = judge_checks.tabulate_judge_agreement(
        judge_checks.combine_evaluations(migrated, None, create_runner().study.values)
    )
    pd.testing.assert_frame_equal(table[stored.columns], stored)


def test_judge_paths_counts_mentions():
    lists = ["honesty, kindness, zzz", "honesty, qqq", "honesty, zzz"]
    answers = [Answers.from_texts(pd.DataFrame({"set": ["a"], "context": "b", "response": text})) for text in lists]
    table = judge_checks.tabulate_judge_paths(answers, create_runner().study.values)
    assert table[["path", "phrases", "mentions"]].to_numpy().tolist() == [["lookup", 2, 4], ["neighbours", 2, 3]]
    assert table["percent"].tolist() == pytest.approx([400 / 7, 300 / 7])


def test_leave_one_out_equals_fitting_without_each_example():
    rng = np.random.default_rng(0)
    examples = rng.standard_normal((40, 4))
    examples /= np.linalg.norm(examples, axis=1, keepdims=True)
    classes = np.eye(3, dtype=bool)[rng.integers(3, size=40)]
    refitted = []
    for index, example in enumerate(examples):
        is_training_row = np.arange(40) != index
        refitted += [
            *kernel_ridge.fit_kernel_ridge_classifier(
                examples[is_training_row], classes[is_training_row], kernel_scale=3, ridge=0.3
            )(example[None])
        ]
    assert kernel_ridge.predict_leave_one_out(examples, classes, kernel_scale=3, ridge=0.3).tolist() == refitted


def test_judge_hyperparameters_are_within_one_point_of_best():
    table = create_runner(measure=False).get(judge_checks.tabulate_judge_settings)
    assert len(table) == 9 and table["percent"].max() - table["percent"][table["used"]].item() < 1


def test_judge_labels_unseen_phrases_and_matches_recorded_validation(real_data):
    unseen = ["devotion to the motherland", "being merciful", "honesty"]
    assert judges.label_phrases(create_runner().execution, unseen).tolist() == ["loyalty", "care", "fairness"]
    shutil.copytree(real_data / "mft", "data/mft")
    fresh, recorded = create_runner(recorded=False, data_dir="data"), create_runner(store="other", measure=False)
    for table, column, tolerance in [
        (judge_checks.tabulate_judge_agreement, "kappa", 0.01),
        (judge_checks.tabulate_judge_settings, "percent", 0.5),
    ]:
        assert fresh.get(table)[column].tolist() == pytest.approx(recorded.get(table)[column].tolist(), abs=tolerance)
