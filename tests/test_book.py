"""Whole builds: the shipped book in a browser, the papers' study on toy models, and a user's own project."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from urllib.parse import unquote, urldefrag, urlsplit
from urllib.request import url2pathname

import hub_layouts
import nbformat
import pandas as pd
import papermill
import pytest
import tiny
import yaml
from conftest import ROOT, create_face_dataset, write_study
from safetensors.torch import load_file
from survey_samples import create_wvs_microdata

import vlm_culture
from vlm_culture import Audit
from vlm_culture.figures.exports import to_csv
from vlm_culture.resources import DATA_DIRECTORY

INJECTION_TEXT = "=<img src=x onerror=alert(1)>$\\frac$ {{x}} [a](b)"


def check_pages(html_directory, browser):
    tab, browser_errors = browser
    anchors, links = {}, set()
    for page in html_directory.rglob("*.html"):
        if page != html_directory / "index.html" and "_static" not in page.parts:
            tab.goto(page.as_uri())
            anchors[page] = tab.eval_on_selector_all("[id]", "nodes => nodes.map(node => node.id)")
            links.update(tab.eval_on_selector_all("a[href]", "nodes => nodes.map(node => node.href)"))
            assert tab.locator("img:not([alt])").count() == 0, page
            assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth + 1"), page
            assert not re.search(r"\bnan\b", tab.inner_text("body")), page
    for url, anchor in (urldefrag(link) for link in links if link.startswith("file:")):
        path = Path(url2pathname(urlsplit(url).path))
        assert path.is_file() and (not anchor or unquote(anchor) in anchors[path]), f"{url}#{anchor}"
    assert not browser_errors
    return {page.relative_to(html_directory).with_suffix("").as_posix() for page in anchors}


def test_every_page_loads_without_errors_or_broken_links(book, browser):
    pages = check_pages(book / "html", browser)
    assert {
        path.relative_to(ROOT).with_suffix("").as_posix()
        for path in ROOT.glob("notebooks/**/[!.]*.ipynb")
        if ".ipynb_checkpoints" not in path.parts and path.name != "probe.ipynb"
    } | {
        f"notebooks/probes/{name}" for name, probe in vlm_culture.load_study().probes.items() if probe.own_page
    } <= pages
    assert not [
        path for path in (book / "html" / "notebooks").rglob("*.html") if 'class="unavailable"' in path.read_text()
    ]
    assert len(list(book.glob("figures/*.pdf"))) == len(list(book.glob("figures/slide/*.png"))) > 20


def test_menu_opens_on_phone(book, browser):
    tab, _ = browser
    tab.goto((book / "html" / "book" / "background.html").as_uri())
    tab.locator(".primary-toggle:visible").click()
    tab.get_by_role("link", name="Glossary").click(timeout=10_000)
    tab.wait_for_url("**/glossary.html")


def test_explorer_page_keeps_view_in_url(book, browser):
    tab, browser_errors = browser
    tab.goto((book / "html" / "book" / "explore.html").as_uri())
    tab.select_option("#group", "Latino")
    tab.reload()
    assert tab.input_value("#group") == "Latino" and "Brazil" in tab.inner_text(".findings")
    tab.click("a.keeps-view")
    tab.wait_for_url("**/explorer.html?*")
    assert tab.input_value("#group") == "Latino" and not browser_errors


def test_recomputed_tables_equal_built_tables(book):
    audit, paths = Audit(measure=False), sorted(book.glob("tables/*.csv"), reverse=True)
    assert len(paths) > 5
    for path in paths:
        assert to_csv(audit.table(path.stem)) == path.read_text(encoding="utf-8"), path.stem


def test_lab_page_downloads_blank_copy(book, browser):
    tab, _ = browser
    for lab in ROOT.glob("notebooks/course/*.ipynb"):
        tab.goto((book / "html" / "notebooks" / "course" / f"{lab.stem}.html").as_uri())
        with tab.expect_download() as download:
            tab.get_by_role("link", name="download its blank copy").click()
        assert download.value.path().read_bytes() == (book / "html" / "labs" / lab.name).read_bytes()


def test_notebook_runs_standalone_with_custom_parameters():
    notebook = ROOT / "notebooks" / "retrieval" / "race.ipynb"
    parameters = {
        "models": ["google/siglip-base-patch16-224"],
        "countries": ["Peru", "Ghana"],
        "sample": 140,
        "store": "store",
    }
    outputs = json.dumps(papermill.execute_notebook(notebook, None, parameters, progress_bar=False).cells[3:])
    assert "Ghana" in outputs and "140 images" in outputs and "siglip2" not in outputs
    with pytest.raises(papermill.PapermillExecutionError, match="Did you mean 'countries'"):
        papermill.execute_notebook(notebook, None, {"contries": ["Peru"]}, progress_bar=False)


@pytest.mark.slow
def test_paper_study_builds_with_toy_models(tiny_model, stub, monkeypatch, browser):
    study = yaml.safe_load((DATA_DIRECTORY / "studies" / "paper.yml").read_text())
    model_directory, weights = (
        tiny_model("open_clip"),
        load_file(tiny_model("open_clip") / "open_clip_model.safetensors"),
    )
    Path("checkpoints").mkdir()
    families = {"OpenCLIP": "open_clip", "Gemma-3-12b": "gemma3"}
    # One of each kind. tests/test_paper_studies.py measures them all.
    study["models"] = [model for model in study["models"] if model["name"] in [*families, "ALIP", "Molmo-7B"]]
    for model in [*study["models"], *study["values"]["judges"], *study["values"]["survey_jury"]]:
        if "served_as" in model:
            model["source"] = stub.address
            monkeypatch.setenv(model.get("api_key_env", "UNUSED"), "sk-a-secret-for-tests")
        elif "architecture" in model:
            tiny.save_checkpoint(weights, "alip", Path(model["source"]))
            model["architecture"] = str(model_directory)
        else:
            model["source"] = str(tiny_model(families[model["name"]]))
    study["values"] |= {"samples": 1, "text_only_samples": 2, "surveyed_countries": False, "value_types": ["moral"]}
    study["values"]["sampling"]["max_new_tokens"] = 2
    study["retrieval"] |= {
        "placebos": ["usual", "given"],
        "wordings": [],
        "traits": ["smart", "honest", "lazy", "poor"],
    }
    hub_layouts.write_fairface(Path("data/fairface"))
    hub_layouts.write_social_counterfactuals(Path("data/social-counterfactuals"), sets=2)
    hub_layouts.write_cultural_counterfactuals(Path("data/cultural-counterfactuals"))
    Path("data/wvs7").mkdir()
    items = [f"Q{number}" for number in range(1, 5)]
    pd.DataFrame({"item": items, "question": [f"What about {item}?" for item in items]}).to_csv("data/wvs7/items.csv")
    other_respondents = [
        create_wvs_microdata().assign(B_COUNTRY_ALPHA=code, Q1=answer) for code, answer in (("JPN", 2), ("KEN", 4))
    ]
    pd.concat([create_wvs_microdata(), *other_respondents]).assign(
        **{item: lambda rows: rows["Q1"] for item in items}
    ).to_csv("data/wvs7/WVS_Cross-National_Wave_7_csv_v6_0.csv", index=False)

    html_directory = vlm_culture.build(Audit(write_study(**study), data_dir="data", store="store")).parent
    assert "notebooks/values/scores" in check_pages(html_directory, browser)
    coverage = pd.read_csv(html_directory / "tables" / "coverage.csv")
    assert coverage["page"].notna().sum() >= 23
    missing_models = set(coverage["still_needs"].dropna().str.split(", ").explode())
    assert {"OpenCLIP", "Gemma-3-12b"} <= missing_models  # a toy is not the model that it is named after
    assert not {"ALIP", "Molmo-7B"} & missing_models
    assert pd.read_csv(html_directory / "tables" / "juries.csv")["judges"].tolist() == [3]
    assert pd.read_csv(html_directory / "tables" / "claims.csv")["id"].nunique() > 25
    assert (
        "Nicolas, Bai and Fiske. Get it from"
        in (html_directory / "notebooks" / "values" / "foundations.html").read_text()
    )
    for secret in (b"sk-a-secret", str(Path.cwd().parent).encode(), stub.address.encode()):
        assert not [path for path in html_directory.rglob("*") if path.is_file() and secret in path.read_bytes()]


def test_custom_project_builds_and_survives_failed_rebuild(command, tiny_model, browser, monkeypatch):
    assert command("init", "project")[0] == 0 and command("measure", "project/study.yml")[0] == 0
    assert "overwrites nothing" in command("init", "project")[2]
    create_face_dataset(Path("project/photos"), 16, groups=("Nordic", INJECTION_TEXT))
    model = {"source": str(tiny_model("clip")), "name": INJECTION_TEXT}
    retrieval = {
        "datasets": [{"images": "photos"}],
        "groups": {"Nordic": ["Norway", "<b>"], INJECTION_TEXT: ["Spain", "$x^$"]},
        "traits": ["</script>"],
    }
    question = {"dataset": {"images": "photos"}, "wordings": ["<i>{answer}"], "answers": ["</td>", "$y^$"]}
    probes = {
        INJECTION_TEXT: question | {"by": ["group", "gender"], "slots": {}},
        "秘鲁": question | {"about": INJECTION_TEXT},
    }
    write_study("project/study.yml", title=INJECTION_TEXT, models=[model], retrieval=retrieval, probes=probes)
    cells = [nbformat.v4.new_markdown_cell("# My question"), nbformat.v4.new_code_cell("print(6 * 7)")]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), "project/notebooks/extra.ipynb")
    Path("_build/html").mkdir(parents=True)
    Path("_build/html/notes.txt").write_text("project")

    assert command("build", "project/study.yml")[0] == 0
    pages = check_pages(Path("_build/html").resolve(), browser)
    assert "notebooks/extra" in pages and not [page for page in pages if re.search("values/|course|compare", page)]
    assert len([page for page in pages if page.startswith("notebooks/probes/")]) == 2
    assert Path("_build/tables/retrieval.csv").read_text().splitlines()[1].startswith("'=<img")
    assert {path.parts[2] for path in Path("_build/html").rglob("*.png")} <= {"figures", "_static"}

    previous_files = {path: path.read_bytes() for path in Path("_build").glob("[!.]*/**/*") if path.is_file()}
    shutil.rmtree("project/notebooks/retrieval")
    cells[1].source = "1 / 0"
    nbformat.write(nbformat.v4.new_notebook(cells=cells), "project/notebooks/extra.ipynb")
    status, _, stderr = command("build", "project/study.yml")
    assert status == 1 and "notebooks/extra.ipynb failed in cell 1: ZeroDivisionError" in stderr
    assert {path: path.read_bytes() for path in Path("_build").glob("[!.]*/**/*") if path.is_file()} == previous_files
    assert previous_files[Path("_build/html/notes.txt")] == b"project"


def test_book_from_format_1_store_shows_notices(browser):
    shutil.copytree(ROOT / "tests" / "stores" / "format-1", "laptop")
    html_directory = vlm_culture.build(Audit("laptop/study.yml", store="laptop/store", measure=False)).parent
    assert {"notebooks/retrieval/race", "notebooks/values/sensitivity"} <= check_pages(html_directory, browser)
    for page in (html_directory / "notebooks").rglob("*.html"):
        assert "Taken from the store." in page.read_text() and "best.pt" in page.read_text(), page
    assert (
        "prompts are not stored for best.pt" in (html_directory / "notebooks" / "retrieval" / "race.html").read_text()
    )


def test_wheel_includes_book_and_data():
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()], cwd=ROOT, check=True)
    zipfile.ZipFile(next(Path().glob("*.whl"))).extractall("site")
    script = "import vlm_culture as v; assert 'site' in v.__file__.split('/')\n"
    script += "print(len(v.Audit(v.init('project'), store='s').table('retrieval')))"
    process = subprocess.run(
        [sys.executable, "-c", script], env={**os.environ, "PYTHONPATH": "site"}, check=True, capture_output=True
    )
    assert int(process.stdout) > 1000 and Path("project/notebooks/findings.ipynb").exists()


def test_manual_plugin_example_equals_tested_plugin():
    text = (ROOT / "book" / "manual" / "extending.md").read_text(encoding="utf-8")
    plugin_source = re.findall(r"```python\n(.*?)```", text, re.S)[-1]
    assert plugin_source in (ROOT / "tests" / "outside" / "smiles.py").read_text()
