import sys
import time

import pandas as pd
import pytest
import typer.main
from rich.cells import cell_len

from vlm_culture.cli import app, printing
from vlm_culture.figures.terminal import format_terminal_table

SIGLIP2 = "google/siglip2-base-patch16-224"
ASK_ARGUMENTS = [
    "ask",
    "A photo of {a} {answer}.",
    "--answers",
    "nurse,zookeeper,engineer,astronaut",
    "--model",
    SIGLIP2,
]


@pytest.fixture(autouse=True)
def set_terminal_width(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def get_max_line_length(text):
    return max(map(len, text.splitlines()))


@pytest.mark.parametrize(
    ("arguments", "expected_texts"),
    [
        (["check", "--only", "scorecard", "--sample", 70], ["country-by-race", "tolerance", "too little data"]),
        (["size", "--effect", 5], ["gap between two groups", "3,140", "contexts"]),
        (
            ["table", "winners", "--sample", 70, "--model", SIGLIP2],
            ["percent", "dataset: fairface", "Measured here", "Columns omitted"],
        ),
        (["measure", "--dry-run", "--sample", 70, "--only", "probes"], [SIGLIP2, "Nothing is missing"]),
    ],
)
def test_command_output_fits_terminal(command, monkeypatch, arguments, expected_texts):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    _, stdout, stderr = command(*arguments, "--no-measure")
    assert all(text in stdout for text in expected_texts) and get_max_line_length(stdout) <= 80, stdout + stderr


def test_help_fits_terminal_without_truncation(command):
    summaries = command("--help")[1].partition("Commands:")[2]
    assert "Build the book." in summaries and "..." not in summaries
    assert all(get_max_line_length(command(name, "--help")[1]) <= 80 for name in typer.main.get_command(app).commands)


def test_plan_omits_empty_rows_and_lists_downloads_and_devices(capsys):
    long_name = f"{SIGLIP2} + prompt-projection"
    rows = [
        (long_name, "likelihoods", 1_200_000, 345_000, "0.8 GB", "NVIDIA H100 80GB HBM3, 6.7 GB offloaded, float32"),
        ("idle", "images", 0, 0, "", ""),
        ("fairface", "dataset", 0, "all", "up to 0.6 GB", ""),
    ]
    printing.print_plan(pd.DataFrame(rows, columns=["for", "what", "stored", "missing", "download", "runs on"]))
    stdout = capsys.readouterr().out
    assert (
        get_max_line_length(stdout) <= 80
        and "idle" not in stdout
        and "Nothing is missing" not in stdout
        and "omitted" not in stdout
    )
    assert all(text in stdout for text in ("1,200,000", "0.8 GB", "up to 0.6 GB", "offloaded", "prompt-projection"))


def test_agreement_table_fits_with_long_model_name(capsys):
    row = {"model": "HuggingFaceTB/SmolVLM-500M-Instruct", "what": "likelihoods", "images": 4, "compared": 12_000}
    printing.print_agreement(pd.DataFrame([row | {"same": 11_879, "percent": 98.992, "passed": False}]))
    stdout = capsys.readouterr().out
    assert get_max_line_length(stdout) <= 80 and stdout.split()[-3:] == ["11,879", "98.99", "no"]


def test_empty_table_prints_message(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    printing.print_table(pd.DataFrame({"model": [], "percent": [], "low": [], "high": []}))
    assert capsys.readouterr().out == "The table has no rows.\n"


def test_text_wraps_before_column_is_dropped(monkeypatch):
    cells = pd.DataFrame({"claim": ["word " * 30], "n": ["7"]})
    assert (
        get_max_line_length(format_terminal_table(cells)) <= 80
        and format_terminal_table(cells).count("word") == 30
        and "7" in format_terminal_table(cells)
    )
    numbers = pd.DataFrame({f"column {index}": ["1"] for index in range(10)})
    assert format_terminal_table(numbers).splitlines()[-1] == "Columns omitted to fit the terminal: column 8, column 9."
    monkeypatch.setenv("COLUMNS", "100")
    assert "omitted" not in format_terminal_table(numbers)


def test_error_lists_unrecorded_words(command):
    status, _, stderr = command(*ASK_ARGUMENTS, "--no-measure")
    assert status == 1 and "zookeeper" in stderr and "astronaut" in stderr and "nurse" not in stderr
    stderr = command("table", "retrieval", "--traits", "lazy,wistful,overpunctual", "--no-measure")[2]
    assert "wistful" in stderr and "overpunctual" in stderr and "lazy" not in stderr


@pytest.mark.parametrize(
    "arguments", [ASK_ARGUMENTS, ["measure", "--only", "retrieval", "--traits", "zookeeper,astronaut"]]
)
def test_error_lists_unrecorded_words_without_torch(command, monkeypatch, arguments):
    monkeypatch.setattr("vlm_culture.models.environment.find_spec", lambda name: None)
    status, _, stderr = command(*arguments)
    assert status == 1 and "zookeeper" in stderr and "astronaut" in stderr and stderr.count("pip install") == 1


def test_terminal_table_keeps_markup_as_text_and_aligns_wide_characters():
    cells = pd.DataFrame({"[red]name": ["[bold]x[/] :smile:", "秘鲁", "\x1b[2J"], "n": ["1", "22", "3"]})
    assert format_terminal_table(cells).splitlines() == [
        "[red]name            n",
        "[bold]x[/] :smile:   1",
        "秘鲁                22",
        "?[2J                 3",
    ]


def test_long_table_formats_quickly():
    cells = pd.DataFrame({"answer": [f"answer {index}" for index in range(41_000)], "group": "Black", "n": "1,200"})
    start = time.process_time()
    lines = format_terminal_table(cells).splitlines()
    assert time.process_time() - start < 3  # rich's Table needs more than 10 s
    assert len(lines) == 41_001 and lines[-1] == "answer 40999  Black  1,200"


def test_wide_characters_wrap_within_their_column():
    lines = format_terminal_table(pd.DataFrame({"answer": ["秘" * 100], "n": ["7"]})).splitlines()
    assert max(map(cell_len, lines)) <= 80 and "".join(lines).count("秘") == 100
