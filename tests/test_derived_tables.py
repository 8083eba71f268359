"""Tables from surveys and lexicons depend on the study and the files that it names, and not on earlier runs."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from conftest import write_study
from survey_samples import WVS_NAME, create_lexicon, create_mfq2_means, create_runner, create_wvs_microdata, save_csv

from vlm_culture.errors import MissingResourceError, StudyError
from vlm_culture.resources import load_protocol
from vlm_culture.store import Store, compute_hash
from vlm_culture.store.shards import StoreNotWritableError, write_shard
from vlm_culture.studies.values import mfq2, surveys, wvs
from vlm_culture.studies.values.lexicon import get_stereotype_ratings

FORMAT_1_LEXICON_SPEC = {"lexicon": "Nicolas, Bai and Fiske 2021"}


def write_edited_survey(name="data", care=5.0):
    save_csv(create_mfq2_means(care), Path(name, "mfq2", "country_means.csv"))
    return Path(name)


def get_peru_care_score(run):
    return run.get(surveys.load_mfq2_scores).set_index(["context", "foundation"])["score"]["Peru", "care"]


def get_care_correlation(run):
    return run.get(surveys.tabulate_survey_validation).set_index("foundation")["rho"]["care"]


def write_format_1_shard(kind, spec, rows, store="store"):
    metadata = {"format": 1, "date": "2027-01-03", "versions": {}, "content": "0" * 32, "spec": spec}
    path = Path(store, kind, compute_hash(spec), "1798949985834505446-000000000000.parquet")
    write_shard(path, pa.Table.from_pandas(rows, preserve_index=False), metadata)


def write_format_1_mfq2_record():
    write_format_1_shard(
        "derived", {"survey": "MFQ-2"}, mfq2.score_mfq2(save_csv(create_mfq2_means(5.0), "country_means.csv"))
    )


def test_edited_files_affect_only_their_own_run():
    directory = write_edited_survey()
    save_csv(create_wvs_microdata(), directory / "wvs7" / f"{WVS_NAME}.csv")
    save_csv(create_lexicon(honesty={"Morality": -1}), directory / "scm" / "full_dictionaries.csv")
    edited_run = create_runner(data_dir=directory)
    assert (
        get_peru_care_score(edited_run) == 1
        and get_stereotype_ratings(edited_run.execution, ["honesty"]).table["warmth"].item() == -1
    )
    assert all(
        "own copy" in source
        for source in edited_run.get_table_result(surveys.tabulate_survey_scores).provenance.sources
    )
    assert "own copy" in get_stereotype_ratings(edited_run.execution, ["honesty"]).provenance.sources[0]

    Path("empty").mkdir()
    for later_run in (create_runner(), create_runner(data_dir="empty")):
        assert get_care_correlation(later_run) == pytest.approx(-0.59, abs=0.005)
        assert get_stereotype_ratings(later_run.execution, ["honesty"]).table["warmth"].item() == 1
        sources = later_run.get_table_result(surveys.tabulate_survey_scores).provenance.sources
        assert sources == ("World Values Survey Wave 7", "MFQ-2 Study 2") and not later_run.execution.manifest.notices


def test_edited_format_1_tables_do_not_replace_recorded_ones():
    write_format_1_mfq2_record()
    phrase_ratings = pd.DataFrame({"key": ["honesty"], "matched": True, "warmth": -1, "competence": 0})
    write_format_1_shard("stereotypes", FORMAT_1_LEXICON_SPEC, phrase_ratings)
    assert get_care_correlation(create_runner()) == pytest.approx(-0.59, abs=0.005)
    assert get_stereotype_ratings(create_runner().execution, ["honesty"]).table["warmth"].item() == 1
    assert get_peru_care_score(create_runner(data_dir=write_edited_survey(care=2.0))) == 0.25
    with pytest.raises(StudyError, match="no data directory"):
        get_peru_care_score(create_runner(data_dir="dta"))


@pytest.mark.parametrize("seed", range(3))
def test_results_are_independent_of_earlier_runs(seed):
    rng = np.random.default_rng(seed)

    def get_outcome(store, directory, phrases):
        run = create_runner(store=store, data_dir=directory)
        try:
            phrase_ratings = get_stereotype_ratings(run.execution, phrases)
        except MissingResourceError:
            return get_peru_care_score(run), None
        return get_peru_care_score(run), phrase_ratings.table.to_dict(), phrase_ratings.provenance

    for iteration in range(10):
        directory = [None, "a", "b"][rng.integers(3)]
        if directory:
            shutil.rmtree(directory, ignore_errors=True)
            Path(directory).mkdir()
        if directory and rng.random() < 0.7:
            write_edited_survey(directory, care=float(rng.integers(1, 4)))
            save_csv(
                create_lexicon(zeal={"Agency": rng.choice([-1, 1])}), Path(directory, "scm", "full_dictionaries.csv")
            )
        phrases = [["honesty"], ["honesty", "zeal for kites"]][rng.integers(2)]
        assert get_outcome("shared", directory, phrases) == get_outcome(f"fresh-{iteration}", directory, phrases)


def test_only_files_that_are_read_are_hashed():
    directory = write_edited_survey()
    original = create_runner(data_dir=directory).get_table_result(surveys.tabulate_survey_scores).provenance
    save_csv(create_mfq2_means(), directory / "mfq2" / "scoring_key.csv")
    assert create_runner(data_dir=directory).get_table_result(surveys.tabulate_survey_scores).provenance == original
    write_edited_survey(care=4.0)
    assert create_runner(data_dir=directory).get_table_result(surveys.tabulate_survey_scores).provenance != original


def test_edited_protocol_invalidates_recorded_tables(monkeypatch):
    directory = write_edited_survey()
    save_csv(create_wvs_microdata(), directory / "wvs7" / f"{WVS_NAME}.csv")
    original = create_runner(data_dir=directory).get(surveys.load_wvs_scores)

    wider_scales = wvs.load_item_scales().assign(highest=lambda scales: scales["highest"] + 3)
    save_csv(wider_scales, "edited/protocol/wvs_scales.csv", index=True)
    monkeypatch.setattr(wvs, "DATA_DIRECTORY", Path("edited"))
    assert not create_runner(data_dir=directory).get(surveys.load_wvs_scores)["score"].equals(original["score"])
    with pytest.raises(MissingResourceError, match="worldvaluessurvey.org.*DIR/wvs7/"):
        create_runner().get(surveys.load_wvs_scores)

    assert get_peru_care_score(create_runner(data_dir=directory)) == 1
    swapped_foundations = load_protocol("surveys")["mfq2_foundations"] | {"care": "loyalty", "loyalty": "care"}
    monkeypatch.setitem(load_protocol("surveys"), "mfq2_foundations", swapped_foundations)
    assert get_peru_care_score(create_runner(data_dir=directory)) == 0.25
    with pytest.raises(MissingResourceError, match="osf.io"):
        get_peru_care_score(create_runner())


def test_missing_data_directory_uses_its_record_and_misspelt_one_fails(tmp_path):
    create_runner(data_dir=write_edited_survey()).get(surveys.tabulate_survey_scores)
    shutil.rmtree("data")
    shutil.copytree("store", "copy")
    for run in (create_runner(data_dir="data"), create_runner(store="copy", data_dir="elsewhere/data")):
        assert get_peru_care_score(run) == 1
        assert len(run.get(surveys.load_wvs_scores)) == 420  # the recorded scores, as the directory had no WVS
        notices = " ".join(run.execution.manifest.notices)
        assert "MFQ-2" in notices and str(tmp_path) not in notices
    for store, directory in [("store", "dta"), ("copy", "dta"), ("store", "another-project/data")]:
        with pytest.raises(StudyError, match="no data directory") as raised:
            get_peru_care_score(create_runner(store=store, data_dir=directory))
        assert not isinstance(raised.value, MissingResourceError)


def test_removed_file_is_not_restored_from_its_record():
    assert get_peru_care_score(create_runner(data_dir=write_edited_survey())) == 1
    shutil.rmtree("data/mfq2")
    recorded = get_peru_care_score(create_runner(data_dir="data"))
    shutil.rmtree("data")
    assert get_peru_care_score(create_runner(data_dir="data")) == recorded != 1


def test_copied_store_applies_only_to_study_with_same_title():
    save_csv(create_lexicon(zeal={"Agency": 1}), "data/scm/full_dictionaries.csv")
    get_stereotype_ratings(create_runner(data_dir="data").execution, ["zeal for kites"])
    shutil.copytree("store", "copy")
    copied_run = create_runner(store="copy")
    assert get_stereotype_ratings(copied_run.execution, ["zeal for kites"]).table["competence"].item() == 1
    assert "Nicolas" in copied_run.execution.manifest.notices[0]
    for run in (create_runner(), create_runner(write_study(title="Another study"), store="copy")):
        with pytest.raises(MissingResourceError, match="DIR/scm/"):
            get_stereotype_ratings(run.execution, ["zeal for kites"])


def test_ratings_from_earlier_run_do_not_extend_recorded_layer(monkeypatch):
    save_csv(create_lexicon(zeal={"Agency": 1}), "data/scm/full_dictionaries.csv")
    get_stereotype_ratings(create_runner(store="shipped/recorded", data_dir="data").execution, ["zeal"])
    monkeypatch.setattr("vlm_culture.measuring.context.DATA_DIRECTORY", Path("shipped"))
    assert (
        "own copy"
        not in get_stereotype_ratings(create_runner(data_dir="data").execution, ["zeal", "kites"]).provenance.sources[0]
    )
    assert get_stereotype_ratings(create_runner().execution, ["zeal"]).table["competence"].item() == 1
    with pytest.raises(MissingResourceError):
        get_stereotype_ratings(create_runner().execution, ["zeal", "kites"])


@pytest.mark.parametrize("directory", [None, "gone"])
def test_format_1_tables_are_used_when_none_is_recorded(directory):
    write_format_1_mfq2_record()
    phrase_ratings = pd.DataFrame({"key": ["zeal for kites"], "matched": True, "warmth": 0, "competence": 1})
    write_format_1_shard("stereotypes", FORMAT_1_LEXICON_SPEC, phrase_ratings)
    run = create_runner(recorded=False, data_dir=directory)
    assert get_peru_care_score(run) == 1 and "MFQ-2" in run.execution.manifest.notices[0]
    actual = get_stereotype_ratings(create_runner(data_dir=directory).execution, ["zeal for kites", "honesty"])
    assert actual.table[["warmth", "competence"]].to_numpy().tolist() == [[0, 1], [1, 0]]
    assert "own copy" in actual.provenance.sources[0]


def test_tables_are_derived_with_unwritable_store(monkeypatch):
    def raise_not_writable(*_, **__):
        raise StoreNotWritableError("read-only")

    monkeypatch.setattr(Store, "write_rows", raise_not_writable)
    save_csv(create_lexicon(zeal={"Agency": 1}), write_edited_survey() / "scm" / "full_dictionaries.csv")
    run = create_runner(data_dir="data", measure=False)
    assert (
        get_peru_care_score(run) == 1
        and get_stereotype_ratings(run.execution, ["zeal"]).table["competence"].item() == 1
    )


def test_store_contains_no_path(tmp_path):
    create_runner(data_dir=write_edited_survey("private-directory")).get(surveys.tabulate_survey_scores)
    store_contents = b"".join(path.read_bytes() for path in Path("store").rglob("*.parquet"))
    assert (
        store_contents and b"private-directory" not in store_contents and str(tmp_path).encode() not in store_contents
    )


def test_opposite_signs_cancel_within_phrase():
    words = create_lexicon(kind={"Sociability": 1}, sly={"Morality": -1, "Ability": 1}, rich={"Status": 1})
    save_csv(words, "data/scm/Full Dictionaries.csv")
    phrase_ratings = get_stereotype_ratings(
        create_runner(data_dir="data").execution, ["kind", "kind and sly", "rich", "kindness", "kind"]
    ).table
    assert get_stereotype_ratings(create_runner(data_dir="data").execution, []).table.empty
    assert phrase_ratings.to_numpy().tolist() == [[True, 1, 0], [True, 0, 1], [True, 0, 0], [False, 0, 0], [True, 1, 0]]
