"""Ambiguous tables, labels and pixels give the correct result, or an error that gives the cause."""

import csv
import io
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from dataset_helpers import load_dataset
from hub_layouts import write_images
from PIL import Image

from vlm_culture import Probe
from vlm_culture.datasets.images import decode_image
from vlm_culture.errors import StudyError
from vlm_culture.tabular import read_csv_columns, read_table

LABELS = pd.DataFrame({"file": [f"{index}.jpg" for index in range(300)], "group": ["Black"] * 150 + ["White"] * 150})


def write_workbook(sheets, hidden_titles=()):
    with pd.ExcelWriter("labels.xlsx") as writer:
        for title, table in sheets.items():
            table.to_excel(writer, sheet_name=title, index=False)
        for title in hidden_titles:
            writer.sheets[title].sheet_state = "hidden"
    return Path("labels.xlsx")


def test_workbook_with_two_label_sheets_is_rejected():
    path = write_workbook({"Black": LABELS[:150], "White": LABELS[150:]})
    with pytest.raises(StudyError, match="has 2 sheets .*Black, White"):
        read_table(path, ["file"])


def test_hidden_and_unrelated_sheets_are_skipped():
    sheets = {"Old": LABELS[:10], "Notes": pd.DataFrame({"note": ["checked"]}), "Labels": LABELS}
    table = read_table(write_workbook(sheets, hidden_titles=["Old"]), ["file"])
    assert table.to_dict("list") == LABELS.to_dict("list")
    with pytest.raises(StudyError, match="Hidden sheets are not read: Old, Labels"):
        read_table(write_workbook(sheets, hidden_titles=["Old", "Labels"]), ["file"])


@pytest.mark.parametrize("closing_index", [41, 150])
@pytest.mark.parametrize("notes_index", [0, 1, 2])
def test_rows_between_two_stray_quotes_are_reported(notes_index, closing_index):
    notes = [""] * 300
    notes[40], notes[closing_index] = '"blurry', 'print is 5"'
    table = LABELS.copy()
    table.insert(notes_index, "notes", notes)
    table.to_csv("labels.csv", index=False, quoting=csv.QUOTE_NONE, quotechar="'")
    with pytest.raises(StudyError, match=f"row 42: a quote opens a cell of {closing_index - 39} lines"):
        read_table(Path("labels.csv"), ["file"])


@pytest.mark.parametrize(
    "note", ["blurry\ndark, old, torn", "see also\n12.jpg, the same person", 'Values:\n1, 2, 3\n\n"faith", 1,000']
)
def test_multi_line_cells_are_read(note):
    expected = LABELS.assign(notes=note, year="2020")
    expected.to_csv("labels.csv", index=False)
    assert read_table(Path("labels.csv"), ["file"]).to_dict("list") == expected.to_dict("list")


@pytest.mark.parametrize("line_ending", ["", "\n"])
def test_unterminated_quote_is_rejected_with_its_row(line_ending):
    Path("labels.csv").write_text(f'file,group\na.jpg,Black\nb.jpg,"White\nc.jpg,White{line_ending}')
    for read_file in (read_table, read_csv_columns):
        with pytest.raises(StudyError, match="row 3: a quote is never closed"):
            read_file(Path("labels.csv"), ["file"])


def test_cell_above_default_csv_field_limit_is_read():
    default_limit = csv.field_size_limit()
    Path("labels.csv").write_text(f"file,notes\na.jpg,{'x' * (default_limit + 1)}\n")
    assert len(read_table(Path("labels.csv"), ["file"]).loc[2, "notes"]) == default_limit + 1
    assert csv.field_size_limit() == default_limit


def test_selected_csv_columns_are_read_in_bounded_memory():
    path = Path("survey.csv")
    path.write_text("Title\nCOUNTRY;unused;q1\n" + f"BRA;{'x' * 1000}; 4\n" * 20_001)
    tracemalloc.start()
    table = read_csv_columns(path, ["Country"], ["Q1", "Q2"])
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert table.index.tolist() == list(range(3, 20_004))
    assert table.drop_duplicates().to_dict("records") == [{"Country": "BRA", "Q1": "4"}]
    assert peak_bytes < path.stat().st_size / 2
    with pytest.raises(StudyError, match="The closest row lacks: weight"):
        read_csv_columns(path, ["country", "weight"])


@pytest.mark.parametrize(
    ("encoding", "label"), [("gbk", "中国"), ("cp1251", "Россия"), ("mac_roman", "México"), ("cp1252", "México")]
)
def test_legacy_encoding_is_rejected_with_its_line(encoding, label):
    text = f"file,group\r\na.jpg,Peru\r\nb.jpg,{label}\r\n"
    Path("labels.csv").write_bytes(text.encode(encoding))
    with pytest.raises(StudyError, match="labels.csv, line 3: .*not valid UTF-8.*Save the file as UTF-8"):
        read_table(Path("labels.csv"), ["file"])
    for unicode_encoding in ("utf-8", "utf-8-sig", "utf-16"):
        Path("labels.csv").write_bytes(text.encode(unicode_encoding))
        assert read_table(Path("labels.csv"), ["file"])["group"].tolist() == ["Peru", label]


@pytest.mark.parametrize(("dtype", "message"), [(np.int32, "32-bit"), (np.uint16, "reach only 231 of 65,535")])
def test_8_bit_values_in_a_wider_tiff_are_rejected(dtype, message):
    Image.fromarray(np.arange(232, dtype=dtype).reshape(8, 29)).save(buffer := io.BytesIO(), "TIFF")
    with pytest.raises(StudyError, match=f"scan.tif cannot be read: .*{message}"):
        decode_image(buffer.getvalue(), Path("scan.tif"))


@pytest.mark.parametrize("column", ["age", "gender", "body"])
def test_integer_and_float_spellings_are_one_group(column):
    write_images(Path("photos"), ["a.png", "b.png", "c.png"])
    Path("photos/labels.csv").write_text(f"file,{column}\na.png,25\nb.png,25.0\nc.png,30.0\n")
    assert load_dataset([column], images="photos").rows[column].tolist() == ["25", "25", "30"]


@pytest.mark.parametrize(("column", "value"), [("race", "#N/A"), ("age", "#DIV/0!"), ("region", "#REF!")])
def test_spreadsheet_error_in_a_required_column_is_rejected(column, value):
    write_images(Path("photos"), ["a.png", "b.png"])
    Path("photos/labels.csv").write_text(f"file,gender,{column}\na.png,male,1\nb.png,female,{value}\n")
    assert len(load_dataset(["gender"], images="photos").rows) == 2
    with pytest.raises(StudyError, match="row 3 .*is a spreadsheet's error value"):
        load_dataset([column], images="photos")


def test_answers_that_differ_only_in_case_are_rejected(command):
    arguments = ["ask", "A photo of {answer}.", "--answers", "Turkey,turkey,Peru", "--by", "race", "--no-measure"]
    status, _, error = command(*arguments)
    assert status == 1 and "'Turkey' and 'turkey' differ only in letter case" in error
    assert Probe(wordings=["{answer}"], answers="Peru,Turkey,Peru").answers == ["Peru", "Turkey"]
