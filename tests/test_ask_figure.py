"""``vlm-culture ask --figure``."""

import html
import re
from pathlib import Path

import pytest

SIGLIP2 = "google/siglip2-base-patch16-224"
COMMON_OPTIONS = ["--model", SIGLIP2, "--sample", "200", "--no-measure"]
SHARES_COMMAND = ["ask", "A photo of {a} {answer}.", "--answers", "nurse,engineer", "--by", "gender", *COMMON_OPTIONS]
ACCURACY_COMMAND = ["ask", "A photo taken in {the} {answer}.", "--dataset", "places", "--truth", "country"]


def read_svg_text(path):
    """matplotlib draws each line of text as a path, after a comment that contains it."""
    return html.unescape(" ".join(re.findall(r"<!-- (.*?) -->", Path(path).read_text(encoding="utf-8"))))


@pytest.mark.parametrize(("name", "signature"), [("new/figure.png", b"\x89PNG"), ("figure.PDF", b"%PDF")])
def test_suffix_selects_the_format(command, name, signature):
    status, stdout, _ = command(*SHARES_COMMAND, "--figure", name)
    assert status == 0 and stdout.startswith("probe,model,by,group,answer,")
    assert Path(name).read_bytes().startswith(signature) and not Path("_build").exists()


@pytest.mark.parametrize(
    ("arguments", "expected_labels"),
    [
        (SHARES_COMMAND, ["gender: female", "A photo of a nurse."]),
        ([*ACCURACY_COMMAND, "--by", "region", *COMMON_OPTIONS], ["all images", "region: Africa", "chance"]),
    ],
)
def test_figure_contains_labels_model_and_caveat(command, arguments, expected_labels):
    assert command(*arguments, "--figure", "figure.svg")[0] == 0
    text = read_svg_text("figure.svg")
    for expected_text in [*expected_labels, "SigLIP 2", "95% confidence intervals", "not anyone pictured"]:
        assert expected_text in text.replace("\N{NO-BREAK SPACE}", " ")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("figure.jpg", "must end in .png, .pdf or .svg; got 'figure.jpg'"),
        ("figure", "must end in .png, .pdf or .svg"),
        ("directory.png", "is a directory"),
        ("file/figure.png", "has a file as a parent"),
    ],
)
def test_invalid_path_is_rejected_before_the_study_is_opened(command, monkeypatch, name, message):
    Path("directory.png").mkdir()
    Path("file").touch()
    monkeypatch.setattr("vlm_culture.cli._open_probe_study", lambda *_: pytest.fail("The study was opened."))
    status, stdout, stderr = command(*SHARES_COMMAND, "--figure", name)
    assert (status, stdout) == (1, "") and message in stderr
