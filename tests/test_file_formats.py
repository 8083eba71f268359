"""Label files, images and study files in the formats that common tools write."""

import io
import resource
import subprocess
import sys
import unicodedata
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import create_noise_image
from dataset_helpers import load_dataset
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from vlm_culture import load_study
from vlm_culture.datasets.images import decode_image
from vlm_culture.datasets.labels import STANDARD_COLUMNS
from vlm_culture.errors import StudyError

ROWS = [
    ["in/Zoë 1.PNG", "NA", "male", "3-9"],
    ["in/b.png", "Black", "female", "10-19"],
    ["in/c.png", "Black", "male", "20-29"],
]
HEADER = ["file", "group", "gender", "age"]


@pytest.fixture
def load_labels():
    Path("photos/in").mkdir(parents=True)
    for index, (name, *_) in enumerate(ROWS):
        create_noise_image(index).save(Path("photos", unicodedata.normalize("NFD", name)), "PNG")
    for system_file in (".DS_Store", "._labels.csv", "in/Thumbs.db"):
        Path("photos", system_file).write_bytes(b"\0")

    def labels(content, name="labels.csv"):
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_dataset(["group"], images="photos", labels=name).rows[STANDARD_COLUMNS]

    return labels


def format_csv(rows, separator=",", line_ending="\n"):
    return "".join(separator.join(row) + line_ending for row in rows)


@settings(derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck))
@given(
    separator=st.sampled_from([",", ";", "\t", "|", ", "]),
    line_ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    title=st.sampled_from([[], [["My labels, 2026"], []], [[], ["sep=;"]]]),
    header=st.sampled_from([HEADER, ["File", " RACE ", "Gender", "Age"], ["file_name", "Group", "gender", "age"]]),
    path=st.sampled_from([str, str.upper, lambda name: "C:\\data\\" + name.replace("/", "\\")]),
    empty_rows=st.sampled_from([[], [[]], [["", "", "", ""]]]),
    ages=st.sampled_from([("3-9", "10-19"), ("9-Mar", "19-Oct"), ("03-Sep", "Oct-19")]),
)
def test_csv_dialects_give_the_same_labels(
    load_labels, separator, line_ending, encoding, title, header, path, empty_rows, ages
):
    expected = load_labels(format_csv([HEADER, *ROWS]))
    assert expected["group"].tolist() == ["NA", "Black", "Black"] and expected["body"].tolist() == ["", "", "young"]
    first, second, third = ([path(row[0]), *row[1:]] for row in ROWS)
    rows = [*title, header, [*first[:3], ages[0]], *empty_rows, [second[0], " black", "F", ages[1]], third, *empty_rows]
    pd.testing.assert_frame_equal(load_labels(format_csv(rows, separator, line_ending).encode(encoding)), expected)


def test_workbook_dates_are_restored_to_age_ranges(load_labels):
    rows = [
        ["Title", "", "", ""],
        [""] * 4,
        HEADER,
        [*ROWS[0][:3], datetime(2026, 3, 9)],
        [*ROWS[1][:3], datetime(2026, 10, 19)],
        ROWS[2],
    ]
    pd.DataFrame(rows).to_excel(workbook := io.BytesIO(), header=False, index=False)
    pd.testing.assert_frame_equal(
        load_labels(workbook.getvalue(), "labels.xlsx"), load_labels(format_csv([HEADER, *ROWS]))
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([HEADER, ROWS[1], [], ["gone.png", "Black"]], r"labels.csv, row 4 \('gone.png'\): no such image"),
        ([HEADER, ROWS[1], ["in/c.png", ""]], "row 3: 'group' is empty"),
        ([HEADER, ROWS[1], ROWS[1]], "row 3 .*listed twice"),
        ([HEADER, [*ROWS[1], "extra"]], "row 2.*Put quotes"),
        ([["file", "kind"], ["in/b.png", "x"]], "no label column 'group'.*kind.*'group' or 'race'"),
        ([["file", "group", "Group"], ["in/b.png", "x", "y"]], "two columns called 'group'"),
        ([HEADER], "no rows"),
        ([], "no header row"),
    ],
)
def test_invalid_labels_report_the_cause(load_labels, rows, message):
    with pytest.raises(StudyError, match=message):
        load_labels(format_csv(rows))


def encode_and_decode(image, image_format, **options):
    image.save(buffer := io.BytesIO(), image_format, **options)
    return np.asarray(decode_image(buffer.getvalue(), Path("image")))


def test_image_formats_give_the_same_pixels():
    image, exif = create_noise_image(0), Image.Exif()
    exif[274] = 6
    grey = image.convert("L")
    for actual in (
        encode_and_decode(image.rotate(90, expand=True), "PNG", exif=exif),
        encode_and_decode(image.convert("RGBA"), "PNG"),
        encode_and_decode(image.quantize(256), "PNG"),
        encode_and_decode(image.convert("CMYK"), "TIFF"),
        encode_and_decode(image, "WEBP", lossless=True),
    ):
        np.testing.assert_array_equal(actual, image)
    for actual in (
        encode_and_decode(grey, "PNG"),
        encode_and_decode(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), "PNG"),
    ):
        np.testing.assert_array_equal(actual, grey.convert("RGB"))
    assert (encode_and_decode(Image.new("RGBA", (4, 4), (9, 9, 9, 0)), "PNG") == 255).all()


@pytest.mark.parametrize("byte_count", [0, 90])
def test_corrupt_image_is_reported_by_name(command, faces, tiny_model, byte_count):
    (faces / "7.png").write_bytes((faces / "7.png").read_bytes()[:byte_count])
    status, output, error = command(
        "table", "retrieval", "--images", faces, "--model", tiny_model("clip"), "--traits", "kind"
    )
    assert status == 1 and output == "" and "7.png cannot be read" in error


def test_study_file_accepts_utf_16_any_case_and_unquoted_no():
    lines = ["Title: Zoë's", "Retrieval:", "  Countries: [NO, SE]", "  Body types: Old, YOUNG", "  groups: {NA: [NO]}"]
    Path("study.yml").write_bytes("\r\n".join(lines).encode("utf-16"))
    study = load_study("study.yml")
    assert (study.title, study.retrieval.countries, study.retrieval.body_types) == (
        "Zoë's",
        ["NO", "SE"],
        ["old", "young"],
    )
    assert study.retrieval.groups == {"NA": ["NO"]} and len(study.retrieval.traits) == 12


def test_oversized_input_is_rejected_within_resource_limits(faces):
    Image.new("1", (12_000, 12_000)).save(faces / "0.png")
    with Path("huge.csv").open("wb") as file:
        file.truncate(3_000_000_000)
    nested_aliases = [
        "a0: &a0 [x, x, x, x, x, x, x, x, x]",
        *(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(12)),
    ]
    Path("laughs.yml").write_text("\n".join(nested_aliases))
    traits = ",".join(f"t{index}" for index in range(2000))
    cases = {
        "80 million pixels": ["measure", "--images", faces],
        "limit of 2,000 MB": ["table", "sensitivity", "--responses", "huge.csv"],
        "the limit is 200,000": ["measure", "--traits", traits],
        "expand to more than": ["measure", "laughs.yml"],
    }

    def set_resource_limits():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    for message, arguments in cases.items():
        command = [Path(sys.executable).with_name("vlm-culture"), *arguments, "--store", "store"]
        process = subprocess.run(command, preexec_fn=set_resource_limits, capture_output=True, text=True)
        assert process.returncode == 1 and message in process.stderr and "Traceback" not in process.stderr


def test_choices_are_case_insensitive_and_empty_study_is_rejected():
    Path("study.yml").write_text("only: Retrieval\nretrieval:\n  datasets: [{source: FairFace, split: TRAIN}]")
    study = load_study("study.yml")
    assert (study.only, study.retrieval.datasets[0].source, study.retrieval.datasets[0].split) == (
        "retrieval",
        "fairface",
        "train",
    )
    Path("study.yml").write_text("")
    with pytest.raises(StudyError, match="must hold settings"):
        load_study("study.yml")
