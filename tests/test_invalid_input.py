"""Invalid or corrupt input raises a ``StudyError`` that gives the cause."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import create_noise_image

from vlm_culture import Answers, Probe, Scores, StudyError, measures
from vlm_culture.datasets.images import ImageReference
from vlm_culture.measuring.derived_tables import find_matching_files
from vlm_culture.tabular import read_table

SCORES = Scores(np.eye(4), labels=pd.DataFrame({"group": list("xxyy")}), answers=list("abcd"))


@pytest.mark.parametrize("rows", [[2, 3], [3, 2, 1, 0], [True, False], [[True] * 4]])
def test_row_indices_are_rejected_as_mask(rows):
    answers = Answers.from_texts(pd.DataFrame({"set": "s", "context": list("wxyz"), "response": "duty"}))
    with pytest.raises(StudyError, match="must be a boolean array"):
        SCORES.select(images=rows)
    with pytest.raises(StudyError, match="must be a boolean array"):
        answers.filter_rows(rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": []}, "at least one label column"),
        ({"by": "group", "top_k": 0}, "top_k must be at least 1"),
        ({"by": "group", "kinds": [("maxskew", "pool")]}, "Did you mean 'MaxSkew'"),
        ({"by": "group", "kinds": [("NDKL", "even")]}, "pool, uniform"),
    ],
)
def test_invalid_skew_options_are_reported(options, message):
    with pytest.raises(StudyError, match=message):
        measures.skew(SCORES, **options)


@pytest.mark.parametrize("answers", ["[" * 2000, "x" * 200_000], ids=["deep", "long"])
def test_unparsable_list_is_rejected(answers):
    with pytest.raises(StudyError, match="cannot read"):
        Probe(wordings=["{answer}"], answers=answers)


@pytest.mark.parametrize("metadata", ["{cut off", "[]", '{"info": {"features": []}}'])
def test_invalid_class_name_metadata_is_rejected(metadata):
    pq.write_table(pa.table({"file": ["a.png"]}).replace_schema_metadata({"huggingface": metadata}), "labels.parquet")
    with pytest.raises(StudyError, match=r"labels\.parquet.*metadata"):
        read_table(Path("labels.parquet"), ["file"])


def test_composite_background_is_checked_before_the_run():
    create_noise_image(0).save("person.png")
    Path("street.png").write_text("no image")
    with pytest.raises(StudyError, match=r"street\.png"):
        ImageReference("key", Path("person.png"), Path("street.png")).check_headers()


def test_survey_in_system_directory_is_ignored():
    for directory in ("data/wvs7", "data/$RECYCLE.BIN", "data/@eaDir"):
        Path(directory).mkdir(parents=True)
        Path(directory, "wvs.csv").write_text(directory)
    assert find_matching_files(Path("data"), "wvs*") == [Path("data/wvs7/wvs.csv")]


def test_error_output_contains_no_terminal_escape(command):
    status, _, error = command("table", "\x1b[2Jwinners")
    assert status == 1 and "winners" in error and "\x1b" not in error
