"""Rules that hold for every notebook: public imports, results equal to the command's, and valid evidence links."""

import ast
import re
from collections import defaultdict
from html import unescape
from importlib import import_module
from urllib.parse import unquote

import nbformat
import pandas as pd
import pytest
from conftest import ROOT

from vlm_culture.report.parameters import set_parameters
from vlm_culture.studies.registry import import_studies

NOTEBOOKS = sorted(path for path in ROOT.glob("notebooks/**/*.ipynb") if ".ipynb_checkpoints" not in path.parts)
PUBLIC_MODULES = {"vlm_culture", "vlm_culture.exercises", "vlm_culture.measures", "vlm_culture.figures"}
PUBLIC_MODULES |= {f"vlm_culture.studies.{name}" for name in import_studies()}


def list_private_names(source):
    """Return the names from vlm_culture that ``source`` uses, and that no public module's ``__all__`` has."""
    nodes = list(ast.walk(ast.parse(source)))
    imports = {}  # the qualified name of each imported variable
    for node in nodes:
        if isinstance(node, ast.Import):
            imports |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imports |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    used_names = {name for name in imports.values() if name.split(".")[0] == "vlm_culture"}
    for node in nodes:
        if isinstance(node, ast.Attribute):
            if isinstance(node.value, ast.Name) and imports.get(node.value.id) in PUBLIC_MODULES:
                used_names.add(f"{imports[node.value.id]}.{node.attr}")
            elif node.attr == "execution":
                used_names.add("vlm_culture.Audit.execution")
    public_names = {
        f"{module}.{name}" for module in PUBLIC_MODULES for name in getattr(import_module(module), "__all__", [])
    }
    return sorted(used_names - public_names - PUBLIC_MODULES)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.relative_to(ROOT / "notebooks").as_posix())
def test_notebook_uses_only_public_names(path):
    cells = nbformat.read(path, as_version=4).cells
    assert list_private_names("\n".join(cell.source for cell in cells if cell.cell_type == "code")) == []


def test_private_imports_and_attributes_are_detected():
    source = "from vlm_culture import Page, figures\nfrom vlm_culture.store import Store\nfigures.style, figures.dots"
    assert list_private_names(source) == ["vlm_culture.figures.style", "vlm_culture.store.Store"]


def find_unmatched_rows(rows, table):
    """Return those of ``rows`` that equal no row of ``table`` in their columns, up to floating-point error."""

    def normalize_cell(cell):
        try:
            return f"{round(float(cell), 9):z.7g}"
        except ValueError:
            return cell

    table_rows = set(table[rows.columns].drop_duplicates().map(normalize_cell).itertuples(index=False, name=None))
    return rows[[row not in table_rows for row in rows.map(normalize_cell).itertuples(index=False, name=None)]]


def test_unmatched_rows_are_detected():
    table = pd.DataFrame({"model": ["a", "b"], "percent": ["39.3", "56.2"], "n": ["7", "7"]})
    rows = pd.DataFrame({"percent": ["39.300000000001", "56.2"], "model": ["a", "a"]})
    assert find_unmatched_rows(rows, table).index.tolist() == [1]


def test_displayed_rows_equal_the_tables_of_the_command(book):
    html_directory, errors, comparison_counts = book / "html", [], defaultdict(int)
    study_pages = [path for name in import_studies() for path in html_directory.glob(f"notebooks/{name}/*.html")]
    for page in html_directory.glob("notebooks/**/*.html"):
        for link, name in re.findall(r'href="([^"]*tables/rows/([^/]+)/[^"]+)"', page.read_text(encoding="utf-8")):
            if not (table_path := book / "tables" / f"{name}.csv").exists():
                continue
            rows, table = (
                pd.read_csv(path, dtype=str, keep_default_na=False) for path in (page.parent / link, table_path)
            )
            if set(rows) <= set(table):
                comparison_counts[page] += 1
                if len(unmatched := find_unmatched_rows(rows, table)):
                    errors.append(f"{page.stem}: {link}: {len(unmatched)} rows, first {unmatched.iloc[0].to_dict()}")
    errors += [f"{page} shows no rows of a table" for page in study_pages if not comparison_counts[page]]
    assert not errors and len(study_pages) > 10, "\n".join(errors)


@pytest.mark.parametrize("name", ["findings", "claims"])
def test_evidence_links_have_existing_anchors(book, name):
    page = book / "html" / "notebooks" / f"{name}.html"
    items = re.findall(r"<td\b.*?</td>|<a [^>]*>Evidence</a>", page.read_text(encoding="utf-8"), re.DOTALL)
    links = {unescape(link) for item in items for link in re.findall(r'href="(\.\./notebooks/[^"]+)"', item)}
    broken_links = []
    for link in sorted(links):
        path, _, anchor = link.partition("#")
        if not anchor or f'id="{unquote(anchor)}"' not in (page.parent / path).read_text(encoding="utf-8"):
            broken_links.append(link)
    assert len(links) >= 4 and not broken_links


def create_notebook(*cells):
    return nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell(source, metadata={"tags": tags}) for source, tags in cells]
    )


def test_set_parameters_merges_the_injected_cell_and_keeps_comments():
    source = 'name = "é"; probe = None  # a name\ntraits: list = [\n    "a",\n]  # a list\nstudy = "default"  # a path'
    notebook = create_notebook((source, ["parameters"]), ("probe = 'jobs'", ["injected-parameters"]))
    set_parameters(notebook, {"probe": "a\n#b", "traits": [], "extra": 1})
    set_parameters(notebook, {"study": "study.json"}, "a file")
    [cell] = notebook.cells
    assert cell.source.splitlines() == [
        "name = \"é\"; probe = 'a\\n#b'  # a name",
        "traits: list = []  # a list",
        "study = 'study.json'  # a file",
        "extra = 1",
    ]


def test_set_parameters_inserts_a_missing_cell():
    notebook = create_notebook(("print(probe)", []))
    set_parameters(notebook, {"probe": "jobs"})
    assert [cell.source for cell in notebook.cells] == ["probe = 'jobs'", "print(probe)"]
