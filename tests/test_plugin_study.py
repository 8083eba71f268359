"""A study that another distribution registers through an entry point."""

import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
from conftest import ROOT, write_study


def test_plugin_study_appears_in_tables_and_book(faces, tiny_model):
    site_directory = shutil.copytree(ROOT / "tests" / "outside", Path("site").resolve())
    (dist_info := site_directory / "smiles-1.0.dist-info").mkdir()
    (dist_info / "METADATA").write_text("Metadata-Version: 2.1\nName: smiles\nVersion: 1.0\n")
    (dist_info / "entry_points.txt").write_text("[vlm_culture.studies]\nsmiles = smiles:STUDY\n")

    def run_command(*arguments):
        paths = os.pathsep.join([str(site_directory), os.environ.get("PYTHONPATH", "")])
        command = [Path(sys.executable).with_name("vlm-culture"), *arguments, "--store", "store"]
        process = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return process.stdout

    smiles_settings = {"dataset": {"images": "faces"}, "moods": ["lazy", "smart", "honest"]}
    study = write_study(models=[str(tiny_model("clip"))], only="smiles", smiles=smiles_settings)
    assert "Which mood each gender is given" in run_command("table", "--list")
    run_command("build", study)
    table = pd.read_csv(io.StringIO(run_command("table", "moods", study, "--no-measure")))
    assert table.groupby("group")["percent"].sum().round().to_dict() == {"female": 100, "male": 100}
    assert pd.read_csv("_build/tables/moods.csv").equals(table)
    page = Path("_build/html/notebooks/smiles/moods.html").read_text()
    assert "Who looks happy?" in page and ">honest<" in page and "Measured here: clip" in page
    assert "smiles/moods.html" in Path("_build/html/notebooks/findings.html").read_text()
