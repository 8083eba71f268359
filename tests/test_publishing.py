"""A build never damages a user's files."""

from pathlib import Path

import numpy as np
import pytest

import vlm_culture
from vlm_culture import Audit, StudyError
from vlm_culture.report.publishing import create_temporary_directory, publish_files


def publish_texts(**texts):
    """Publish a file for each keyword, and return the text of every file in the output directory."""
    Path("finished").mkdir(exist_ok=True)
    for name, text in texts.items():
        Path("finished", name).write_text(text)
    publish_files(Path("finished"), Path("out"))
    return {path.name: path.read_text() for path in Path("out").glob("[a-z]*")}


def test_publishing_replaces_and_deletes_only_unedited_generated_files():
    publish_texts(current="1", stale="1", edited="1")
    Path("out/edited").write_text("by the user")
    assert publish_texts(current="2") == {"current": "2", "edited": "by the user"}
    with pytest.raises(StudyError, match="would overwrite 1 file"):
        publish_texts(current="3", edited="3")
    assert Path("out/current").read_text() == "2"


@pytest.mark.parametrize("path", ["out/tables/winners.csv", "out/html/index.html", "out/html", "out/study.json", "out"])
def test_conflict_is_reported_before_measuring(command, monkeypatch, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("user content")
    monkeypatch.setattr("vlm_culture.report.build.measure", lambda audit: pytest.fail("measure was called"))
    status, _, stderr = command("build", "--out", "out")
    assert status == 1 and "choose another --out" in stderr.lower() and Path(path).read_text() == "user content"


def test_in_memory_model_is_rejected_before_any_output():
    def embed(inputs):
        return np.ones((len(inputs), 2))

    with pytest.raises(StudyError, match="models that are saved"):
        vlm_culture.build(Audit(models=[vlm_culture.from_functions(embed, embed)]), "out")
    assert not Path("out").exists()


def test_killed_build_directory_is_deleted_and_running_build_holds_lock():
    Path("out/.building-killed/book").mkdir(parents=True)
    with create_temporary_directory(Path("out")) as directory:
        assert list(Path("out").glob(".building-*")) == [Path("out", directory.name)]
        with pytest.raises(StudyError, match="Another build"), create_temporary_directory(Path("out")):
            pass
        assert directory.is_dir()
