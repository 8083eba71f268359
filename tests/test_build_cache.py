"""A second build reuses what it can, and never serves a page that a first build would not."""

import json
import os
import shutil
from pathlib import Path

import nbformat
import pandas as pd
import pytest
import yaml
from conftest import ROOT, write_study
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

import vlm_culture
from vlm_culture import Audit, StudyError
from vlm_culture.report import artifacts, cache, execution
from vlm_culture.report.cache import BuildCache, BuildInputs
from vlm_culture.report.execution import NotebookExecutor
from vlm_culture.studies.study import NotebookPage

PRINT_RANDOM = "import secrets; print(secrets.token_hex())"  # its output changes whenever the page is executed


@pytest.fixture(autouse=True)
def ignore_process_start_time(monkeypatch):
    """Tests write their package files after this process has started."""
    monkeypatch.setattr(cache, "_PROCESS_START_TIME", float("inf"))


def write_file(path, text="original"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def rewrite_with_same_size_and_mtime(path):
    status = Path(path).stat()
    Path(path).write_text("modified")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


INPUT_FILES = [
    "package/module.py",
    "package/report/explorer/explorer.js",
    "shipped-data/protocol/traits.yml",
    "model/model.safetensors",
    "adapter/adapter.safetensors",
    "photos/group/0.png",
    "linked/1.png",
    "labels.csv",
    "responses.csv",
    "data/wvs7/survey.csv",
    "matplotlib/matplotlibrc",
]


@pytest.fixture
def input_files(monkeypatch):
    for path in INPUT_FILES:
        write_file(path)
    Path("photos/link").symlink_to("../linked")
    Path("photos/cycle").symlink_to(".")
    monkeypatch.setattr(cache, "_PACKAGE_DIRECTORY", Path("package").resolve())
    monkeypatch.setattr(cache, "DATA_DIRECTORY", Path("shipped-data").resolve())
    monkeypatch.setattr("matplotlib.get_configdir", lambda: "matplotlib")
    write_study(
        models=[{"source": "./model", "adapter": "./adapter"}, {"source": "./later/model"}],
        retrieval={"datasets": [{"images": "photos", "labels": "labels.csv"}]},
        values={"responses": "responses.csv"},
        data_dir="data",
        store="store",
    )


def create_inputs(study="study.yml", **options):
    return BuildInputs(Audit(study, **options), Path("photos/out").resolve())


def compute_input_hash(**options):
    return create_inputs(**options).compute_key()


@pytest.mark.parametrize("path", INPUT_FILES)
def test_input_hash_changes_when_file_is_modified_or_deleted(input_files, path):
    original_hash = compute_input_hash()
    rewrite_with_same_size_and_mtime(path)
    modified_hash = compute_input_hash()
    Path(path).unlink()
    assert len({original_hash, modified_hash, compute_input_hash(), None}) == 4


@pytest.mark.parametrize(
    "path", ["photos/new.png", "data/mfq2/new.csv", "later/model/config.json", "store/prompts/spec/new.parquet"]
)
def test_input_hash_changes_when_file_is_added(input_files, path):
    original_hash = compute_input_hash()
    write_file(path)
    assert compute_input_hash() not in (original_hash, None)


def test_input_hash_ignores_timestamps_outputs_and_unrelated_files(input_files):
    original_hash = compute_input_hash()
    for path in [*INPUT_FILES, "notes.txt", "photos/out/index.html", "store/logs/today.log"]:
        write_file(path)
    assert original_hash and compute_input_hash() == original_hash


def test_input_hash_changes_with_study_libraries_variables_and_fonts(input_files, monkeypatch):
    hashes = [compute_input_hash(), compute_input_hash(seed=1)]
    for version in ("1.0", "1.1"):
        write_file(f"site-{version}/library.dist-info/METADATA", f"Name: library\nVersion: {version}\n")
        monkeypatch.syspath_prepend(Path(f"site-{version}").resolve())
        hashes.append(compute_input_hash())
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    hashes.append(compute_input_hash())
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", lambda: ["new.ttf"])
    hashes.append(compute_input_hash())
    assert None not in hashes and len(set(hashes)) == len(hashes)


def test_input_hash_covers_default_store_when_labs_are_built():
    original_hash = compute_input_hash(study="default", store="store")
    write_file(Audit().execution.store.directory / "prompts/spec/new.parquet")
    assert compute_input_hash(study="default", store="store") not in (original_hash, None)


def test_nothing_is_cached_when_file_changes_during_build(input_files):
    inputs = create_inputs()
    assert inputs.compute_key()
    write_file("labels.csv", "modified")
    assert inputs.compute_key() is None


def test_nothing_is_cached_when_package_is_newer_than_process(input_files, monkeypatch):
    monkeypatch.setattr(cache, "_PROCESS_START_TIME", Path("package/module.py").stat().st_mtime - 1)
    assert compute_input_hash() is None


def test_nothing_is_cached_when_plugin_is_installed(monkeypatch):
    inputs = create_inputs("default", only="retrieval", store="store", measure=False)
    assert inputs.compute_key()
    monkeypatch.setattr(cache, "list_builtin_study_names", lambda: ["values"])  # so retrieval counts as a plugin
    assert inputs.compute_key() is None


def test_cache_restores_files_rejects_corrupt_entries_and_deletes_unused_ones():
    write_file("first/tables/a.csv")
    for key in ("valid", "corrupt", "unused"):
        BuildCache(Path("out"), Path("first")).save(key, [Path("first/tables/a.csv")], {"key": key})
    corrupt_path = Path("out", cache.CACHE_DIRECTORY, "corrupt.zip")
    corrupt_path.write_bytes(corrupt_path.read_bytes().replace(b"original", b"modified"))

    build_cache = BuildCache(Path("out"), Path("second"))
    assert build_cache.restore("corrupt") is build_cache.restore("missing") is None and not Path("second").exists()
    assert build_cache.restore("valid") == {"key": "valid"} and Path("second/tables/a.csv").read_text() == "original"
    build_cache.delete_unused_entries()
    assert {path.stem for path in corrupt_path.parent.iterdir()} == {"valid", "corrupt"}


def test_shipped_notebook_hashes_are_current():
    recorded_hashes = json.loads(cache.SHIPPED_HASHES_FILE.read_bytes())
    assert recorded_hashes == cache.hash_shipped_notebooks(), "Run `python -m vlm_culture.report.cache`."


def write_notebook(path, title, *sources):
    cells = [new_markdown_cell(f"# {title}", id="title")]
    cells += [new_code_cell(source, id=f"code-{index}") for index, source in enumerate(sources)]
    cells[1].metadata["tags"] = ["parameters"]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(new_notebook(cells=cells), path)


def read_stdout(path):
    cells = nbformat.read(path, 4).cells
    return "".join(output.get("text", "") for cell in cells for output in cell.get("outputs", []))


@pytest.fixture
def mark_as_shipped(monkeypatch):
    """Return a function that registers the notebooks now in ``project/notebooks`` as the shipped ones."""

    def register():
        with monkeypatch.context() as patch:
            patch.setattr(cache, "ROOT_DIRECTORY", Path("project"))
            write_file("shipped.json", json.dumps(cache.hash_shipped_notebooks()))
        monkeypatch.setattr(cache, "SHIPPED_HASHES_FILE", Path("shipped.json").resolve())

    return register


@pytest.fixture
def executed_pages(monkeypatch):
    """The path of each page that is executed."""
    page_paths, execute_notebook = [], execution._execute_notebook

    def record_execution(notebook, parameters, working_directory, page_path):
        page_paths.append(page_path)
        return execute_notebook(notebook, parameters, working_directory, page_path)

    monkeypatch.setattr(execution, "_execute_notebook", record_execution)
    return page_paths


def build_page(input_hash="inputs", table="rows", **parameters):
    """Stage ``project/notebooks/page.ipynb`` in an empty directory, and return what it printed."""
    staging_directory = Path("staging").resolve()
    shutil.rmtree(staging_directory, ignore_errors=True)
    write_file(staging_directory / artifacts.RESULTS_DIRECTORY / "table.txt", table)
    build_cache = BuildCache(Path("out"), staging_directory)
    executor = NotebookExecutor(Path("project").resolve(), staging_directory, build_cache, input_hash)
    executor.write_pages({"page": NotebookPage("page", Path("notebooks/page.ipynb"), parameters=parameters)})
    executor.cache_outputs()
    return read_stdout(staging_directory / "page.ipynb")


def test_shipped_page_is_executed_again_after_each_kind_of_change(mark_as_shipped):
    write_notebook("project/notebooks/page.ipynb", "Title", "probe = None", PRINT_RANDOM)
    mark_as_shipped()
    outputs = [build_page()]
    write_notebook("project/notebooks/page.ipynb", "Edited prose", "probe = None", PRINT_RANDOM)
    assert outputs[0] and build_page() == outputs[0]

    outputs += [build_page(input_hash="other"), build_page(table="other"), build_page(probe="other")]
    outputs += [build_page(input_hash=None), build_page(input_hash=None)]
    write_file("project/notebooks/matplotlibrc")
    outputs.append(build_page())
    assert len(set(outputs)) == len(outputs)


@pytest.mark.parametrize("is_edited_copy", [False, True])
def test_custom_or_edited_page_reads_current_files(mark_as_shipped, is_edited_copy):
    if is_edited_copy:
        write_notebook("project/notebooks/page.ipynb", "Title", "import pandas as pd")
        mark_as_shipped()
    read_rows = "print(pd.read_parquet('../rows')['value'].sum())"
    write_notebook("project/notebooks/page.ipynb", "Title", "import pandas as pd", read_rows)
    Path("project/rows").mkdir()
    for value in (1, 2):
        pd.DataFrame({"value": [value]}).to_parquet("project/rows/0.parquet")
        assert build_page() == f"{value}\n"


def test_cached_build_equals_clean_build(monkeypatch, mark_as_shipped, executed_pages):
    shutil.copytree(ROOT / "book" / "_static", "project/book/_static")
    for name in ("_config.yml", "book/references.bib"):
        shutil.copyfile(ROOT / name, f"project/{name}")
    toc_parts = [{"caption": "Pages", "chapters": [{"file": "book/text"}]}]
    write_file(
        "project/_toc.yml", yaml.safe_dump({"format": "jb-book", "root": "notebooks/shipped", "parts": toc_parts})
    )
    write_file("project/book/text.md", "# Old title\n")
    write_file("project/note.txt", "first note")
    shipped_sources = [
        "study = 'default'",
        "from vlm_culture import Page; page = Page(study); page.table('sensitivity', title='Table')",
        "import matplotlib.pyplot as plt; plt.plot([1, 2]); page.figure(plt.gcf(), title='Figure')",
    ]
    write_notebook("project/notebooks/shipped.ipynb", "Shipped", *shipped_sources)
    mark_as_shipped()
    plot = "import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()"
    write_notebook("project/notebooks/custom.ipynb", "Custom", "print(open('../note.txt').read())", plot)
    shutil.copytree(ROOT / "tests" / "stores" / "format-1" / "store", "store")
    responses = Path(shutil.copyfile(ROOT / "tests" / "stores" / "format-1" / "responses.csv", "responses.csv"))
    study = write_study("project/study.yml", title="Project", models=[])
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "0")  # PDF files hold their creation date
    table_runs, write_tables = [], artifacts.write_tables
    monkeypatch.setattr(artifacts, "write_tables", lambda *arguments: table_runs.append(write_tables(*arguments)))

    def build_book(output_directory="out"):
        executed_pages.clear()
        table_runs.clear()
        vlm_culture.build(Audit(study, responses=responses, store="store", measure=False), output_directory)
        paths = [path for path in Path(output_directory).glob("[!.]*/**/*") if path.is_file()]
        return {path.relative_to(output_directory).as_posix(): path.read_bytes() for path in paths}

    first_book = build_book()
    for prefix in ("html/_images/", "figures/phone/", "tables/shown/"):
        assert [name for name in first_book if name.startswith(prefix)]
    assert build_book() == first_book and executed_pages == ["notebooks/custom"] and not table_runs

    write_notebook("project/notebooks/shipped.ipynb", "Renamed", *shipped_sources)
    write_file("project/book/text.md", "# New title\n")
    write_file("project/note.txt", "second note")
    second_book = build_book()
    assert executed_pages == ["notebooks/custom"] and not table_runs
    assert b"second note" in second_book["html/notebooks/custom.html"]
    assert b"Renamed" in second_book["html/book/text.html"]
    assert not [name for name, content in second_book.items() if b"Old title" in content]

    lines = responses.read_text().splitlines()
    responses.write_text("\n".join(lines[: len(lines) // 2]))
    third_book = build_book()
    assert table_runs and "notebooks/shipped" in executed_pages
    assert third_book["tables/sensitivity.csv"] != second_book["tables/sensitivity.csv"]
    assert third_book == build_book("clean")

    write_file("project/book/text.md", "# A broken link\n[there](nowhere.md)\n")
    for _ in range(2):
        with pytest.raises(StudyError, match="nowhere"):
            build_book()
