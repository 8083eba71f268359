import io
from pathlib import Path

import pandas as pd
import pytest

from vlm_culture import Audit, StudyError
from vlm_culture.datasets.filtering import filter_rows

ROWS = pd.DataFrame({"kind": ["food", "Food", "view", "custom"], "income": ["90", "250.5", "", "-3"]})
ASK_ARGUMENTS = [
    "ask",
    "A photo of {a} {answer}.",
    "--answers",
    "nurse,engineer",
    "--model",
    "google/siglip-base-patch16-224",
]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("kind == 'food'", ["90", "250.5"]),
        ("Kind not in ['food', 'view']", ["-3"]),
        ("income < 100 and not kind == 'custom'", ["90"]),
        ("income == -3 or income >= 250.5", ["250.5", "-3"]),
    ],
)
def test_query_selects_matching_rows(query, expected):
    assert filter_rows(ROWS, query)["income"].tolist() == expected


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("gender != 'femal'", "Did you mean 'female'"),
        ("gender == female", "neither a number nor a label in quotes"),
        ("gendre == 'female'", "Did you mean 'gender'"),
        ("age > 18", "List its labels"),
        ("gender = 'female'", "cannot parse the filter"),
        ("gender == 'male' and gender == 'female'", "No row matches"),
        ("open('written.txt', 'w')", "unsupported filter"),
    ],
)
def test_invalid_query_is_rejected(query, message):
    with pytest.raises(StudyError, match=message):
        Audit(measure=False).images({"source": "fairface", "where": query}, models=[])
    assert not Path("written.txt").exists()


def test_ask_filters_and_stratifies(command):
    _, output, _ = command(
        *ASK_ARGUMENTS, "--by", "gender", "--where", "age not in ['0-2', '3-9', '10-19']", "--within", "age"
    )
    table = pd.read_csv(io.StringIO(output)).query("answer == 'nurse'")
    assert table["n"].sum() == 10_954 - 199 - 1_356 - 1_181 and set(table["within"]) == {"age"}


def test_filter_applies_to_custom_images(command, faces, tiny_model):
    _, output, _ = command(
        *ASK_ARGUMENTS[:4], "--model", tiny_model("clip"), "--images", faces, "--where", "gender == 'male'"
    )
    assert pd.read_csv(io.StringIO(output))["n"].tolist() == [6, 6]
