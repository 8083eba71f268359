import os
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import write_study

from vlm_culture.studies.overview import collect_tables


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["table", "retreival"], "Did you mean 'retrieval'?"),
        (["build", "--only", "valeus"], "Did you mean 'values'?"),
        (["build", "nowhere.yml"], "no study file"),
        (["build", "--model", "./gone"], "does not exist"),
        (["build", "--images", "gone"], "no image directory"),
        (["build", "--data-dir", "gone"], "no data directory"),
        (["build", "--traits", "x" * 300], "at most 200 characters"),
        (["build", "--traits", "unrecorded", "--no-measure"], "The store is missing"),
        (["table", "sensitivity", "--only", "retrieval"], "needs the values study"),
        (["measure", "--shard", "2/2"], "from 0 to N-1"),
    ],
)
def test_invalid_arguments_print_one_error(command, arguments, message):
    status, stdout, stderr = command(*arguments)
    assert (status, stdout) == (1, "") and message in stderr and stderr.count("Error") == 1
    assert not Path("_build").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"retrieval": {"trats": []}}, "Did you mean 'traits'?"),
        ({"values": {"sampling": {"temprature": 1}}}, "Did you mean 'temperature'?"),
        ({"retrieval": {"groups": {"Black": []}}}, "'Black' has no countries"),
        ({"retrieval": {"groups": {"Black": ["Ghana", "Kenya"]}}}, "have no countries: East Asian"),
        ({"retrieval": {"template": "A {trait} from {contry}"}}, "Did you mean 'country'?"),
        ({"retrieval": {"template": "{trait.__class__} {country}"}}, "unknown field"),
        ({"models": [{"source": "http://me:key@localhost/v1", "served_as": "m"}]}, "must not contain credentials"),
        ({"models": ["a/b", "a/b"]}, "Give each its own 'name'"),
    ],
)
def test_invalid_study_file_is_rejected(command, settings, message):
    status, _, stderr = command("measure", write_study(**settings))
    assert status == 1 and message in stderr


def test_unknown_model_prints_one_line(command, monkeypatch):
    def raise_not_found(*_):
        raise OSError("not found")

    monkeypatch.setattr("vlm_culture.models.hub.download_config", raise_not_found)
    status, _, stderr = command("measure", "--model", "nobody/nothing")
    assert status == 1 and "huggingface.co/nobody/nothing did not serve it" in stderr and stderr.count("\n") == 1


def test_table_list_names_every_table(command):
    lines = command("table", "--list")[1].splitlines()
    assert [line.split()[0] for line in lines if not line.startswith(" ")] == list(collect_tables())
    assert "Figures 1-7" in " ".join(" ".join(lines).split()) and max(map(len, lines)) <= 80


def test_help_and_recorded_tables_skip_heavy_imports():
    script = """
import sys, contextlib, vlm_culture.cli
with contextlib.suppress(SystemExit):
    vlm_culture.cli.main(["--help"])
assert not {"torch", "pandas", "numpy"} & set(sys.modules)
for name in ("retrieval", "grounding"):
    vlm_culture.Audit(store="store").table(name)
assert not {"torch", "transformers"} & set(sys.modules)
"""
    assert "build" in subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert not Path("store").exists()


def test_ask_imports_no_other_study():
    script = """
import sys, vlm_culture.cli
try:
    vlm_culture.cli.main(["ask", "A photo of {a} {answer}.", "--answers", "nurse,engineer", "--by", "gender",
                          "--sample", "200", "--no-measure", "--store", "store"])
except SystemExit as stop:
    assert stop.code == 0
assert "vlm_culture.studies.probes" in sys.modules
for study in ("retrieval", "values", "scorecard", "mitigation"):
    assert f"vlm_culture.studies.{study}" not in sys.modules, study
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.startswith("probe,model,by,group,answer,")


def test_measure_works_offline_after_download(real_data):
    study = ["--model", "google/siglip-base-patch16-224", "--traits", "punctual", "--countries", "Peru,Ghana"]

    def run_command(*arguments, **env):
        command = [Path(sys.executable).with_name("vlm-culture"), *arguments, *study, "--store", "store"]
        return subprocess.run(command, env={**os.environ, "HF_HOME": "hf", **env}, capture_output=True, text=True)

    assert "0.8 GB" in run_command("measure", "--dry-run").stdout
    assert "did not serve it" in run_command("measure", HF_HUB_OFFLINE="1").stderr
    assert run_command("download").returncode == 0
    assert run_command("measure", HF_HUB_OFFLINE="1").returncode == 0
    assert ",punctual,Black,Peru," in run_command("table", "retrieval", "--no-measure").stdout
