"""The shipped book in a browser: its layout on a phone and a desktop, its search, and its downloads."""

import csv
import json
import re
import shutil
import subprocess
from pathlib import Path

import nbformat
import pandas as pd
import papermill
import pytest
from playwright.sync_api import expect

from vlm_culture.figures.latex import to_latex
from vlm_culture.figures.style import PHONE

INJECTION_TEXT = "=<img src=x>$\\frac$ {{x}} [a](b) & 5% #_~^"
EXPAND_DETAILS_SCRIPT = "document.querySelectorAll('details.result').forEach(node => node.open = true)"
READ_TABLES_SCRIPT = """[...document.querySelectorAll('details.result:has(table)')].map(node => ({
  title: node.querySelector('summary').textContent,
  cells: [...node.querySelectorAll('tr')].map(row => [...row.cells].map(cell => cell.textContent)),
  overflow: node.querySelector('.scroll').scrollWidth - node.querySelector('.scroll').clientWidth,
  csv: node.querySelector('a[href$=".csv"]').getAttribute('href'),
}))"""


# Scrolls each table to its right end, and reads the keys of its first row.
READ_PHONE_KEYS_SCRIPT = """[...document.querySelectorAll('.scroll:has(table:not(.prose))')].map(node => {
  node.scrollLeft = node.scrollWidth;
  const rows = [...node.querySelectorAll('tbody tr')], box = rows[0].cells[0].getBoundingClientRect();
  const keys = rows[0].querySelector('[data-keys]');
  return {
    isInView: box.left >= 0 && (node.scrollLeft === 0 || box.right < 0.7 * innerWidth),
    keys: [...rows[0].querySelectorAll('td.key')].map(cell => cell.textContent),
    stackedKeys: keys ? getComputedStyle(keys, '::after').content : '',
  };
})"""


def list_pages(book, marker):
    """Return the notebook pages whose HTML contains ``marker``."""
    paths = sorted((book / "html" / "notebooks").rglob("*.html"))
    return [path for path in paths if marker in path.read_text(encoding="utf-8")]


def open_page(tab, path):
    tab.goto(path.as_uri())
    tab.evaluate(EXPAND_DETAILS_SCRIPT)


def test_tables_fit_desktop_and_match_their_csv_downloads(book, browser):
    tab, _ = browser
    tab.set_viewport_size({"width": 1280, "height": 900})
    overflow_by_table, table_count = {}, 0
    for path in list_pages(book, 'class="result"'):
        open_page(tab, path)
        for table in tab.evaluate(READ_TABLES_SCRIPT):
            with (path.parent / table["csv"]).open(encoding="utf-8", newline="") as file:
                csv_columns = set(zip(*([cell.lstrip("'") for cell in row] for row in csv.reader(file)), strict=True))
            cells = [[cell.replace("\xa0", " ").lstrip("'") for cell in row] for row in table["cells"]]
            assert set(zip(*cells, strict=True)) <= csv_columns, table["title"]  # the CSV may add model and dataset
            table_count += 1
            if table["overflow"] > 1:
                overflow_by_table[f"{path.stem}: {table['title']}"] = table["overflow"]
    assert not overflow_by_table and table_count > 40


def test_figures_are_legible_on_phone(book, browser):
    tab, _ = browser
    figure_count = 0
    for path in list_pages(book, 'class="chart"'):
        open_page(tab, path)
        script = "nodes => nodes.map(node => [node.alt, node.currentSrc.slice(0, 500), node.width, node.naturalWidth])"
        for alt_text, source, width, natural_width in tab.eval_on_selector_all(".chart img", script):
            inches = PHONE.width if "/phone/" in source else natural_width / 150
            assert 7.5 / 72 * width / inches >= 10.5, alt_text  # 7.5 pt is the smallest text
            figure_count += 1
    assert figure_count > 20


def test_key_columns_stay_in_view_on_phone(book, browser):
    tab, _ = browser
    key_count = 0
    for path in list_pages(book, 'class="result"'):
        open_page(tab, path)
        for table in tab.evaluate(READ_PHONE_KEYS_SCRIPT):
            assert table["isInView"], path
            for key in table["keys"]:
                assert key.replace('"', '\\"') in table["stackedKeys"], path
                key_count += 1
        script = "nodes => nodes.map(node => node.getBoundingClientRect().right)"
        assert all(edge <= 390 for edge in tab.eval_on_selector_all("table.prose td", script)), path
    assert key_count > 10


def search_book(tab, book, query):
    """Return the URLs of the pages that a search finds."""
    tab.goto((book / "html" / "search.html").as_uri() + f"?q={query}")
    tab.get_by_text("Search finished").wait_for()
    return set(tab.eval_on_selector_all("ul.search a", "nodes => nodes.map(node => node.href.split(/[?#]/)[0])"))


@pytest.mark.parametrize("term", ["confidence interval", "permutation test", "false-positive rate"])
def test_search_finds_standard_terms(book, browser, term):
    assert (book / "html" / "book" / "methods.html").as_uri() in search_book(browser[0], book, term)


def test_search_opens_page_at_hit_inside_fold(book, browser):
    tab, _ = browser
    script = """() => [...document.querySelectorAll('article details.result:not([open]) td')]
      .map(cell => cell.textContent)
      .find(text => /^[A-Z][a-z]{4,}$/.test(text)
        && !document.querySelector('article').innerText.toLowerCase().includes(text.toLowerCase()))"""
    for path in list_pages(book, '<details class="result"'):
        tab.goto(path.as_uri())
        if query := tab.evaluate(script):  # a word that this page has only in folds
            break
    assert path.as_uri() in search_book(tab, book, query)
    tab.locator(f"ul.search a[href='{path.relative_to(book / 'html').as_posix()}']").first.click()
    hit = tab.locator("article details .search-hit")
    expect(hit).to_be_in_viewport(timeout=30_000)
    expect(hit).to_contain_text(query, ignore_case=True)


def find_latex_overflows(tables, class_options):
    """Compile the tables on A4 in one run, and return each table's warnings about its width or height."""
    if not shutil.which("pdflatex"):
        pytest.skip("needs TeX Live")
    body = "".join(f"\\typeout{{TABLE {name}}}\n{table}\\clearpage\n" for name, table in tables.items())
    preamble = f"\\documentclass[{class_options}]{{article}}\\usepackage{{longtable,booktabs}}\\begin{{document}}\n"
    Path("all.tex").write_text(f"{preamble}{body}\\end{{document}}", encoding="utf-8")
    process = subprocess.run(["pdflatex", "-halt-on-error", "-draftmode", "all.tex"], input=b"", capture_output=True)
    log = process.stdout.decode(errors="replace")
    assert process.returncode == 0, log[-1500:]
    return {
        section.split()[0]: matches
        for section in log.split("TABLE ")[1:]
        if (matches := re.findall("Overfull .hbox.*|Float too large.*", section))
    }


@pytest.mark.parametrize("class_options", ["a4paper", "a4paper,twocolumn"])
def test_latex_compiles_and_fits_page(book, class_options):
    tables = {path.stem: path.read_text(encoding="utf-8") for path in book.glob("tables/**/*.tex")}
    tables = {name: text for name, text in tables.items() if text.count("\n") < 500}  # the longest would take minutes
    extreme_cells = pd.DataFrame(
        {f"column {index}": [INJECTION_TEXT, "[秘鲁]", "*W" * 30, "long words " * 40] for index in range(20)}
    )
    tables |= {
        "extreme": to_latex(extreme_cells, INJECTION_TEXT),
        "control": "\\noindent\\mbox{\\hspace{17cm}a}",
    }
    assert len(tables) > 60 and list(find_latex_overflows(tables, class_options)) == ["control"]


def test_downloaded_notebooks_have_one_parameters_cell(book):
    paths = sorted((book / "html" / "_sources" / "notebooks").rglob("*.ipynb"))
    probe_pages = []
    for path in paths:
        cells = nbformat.read(path, as_version=4).cells
        sources = [cell.source for cell in cells if any("parameters" in tag for tag in cell.metadata.get("tags", []))]
        assert len(sources) == 1 or (path.parent.name == "course" and not sources), path
        values = {}
        exec("\n".join(sources), values)
        assert values.get("study", "default") == "default", path
        if values.get("probe") == path.stem:
            probe_pages.append(path)
    assert len(probe_pages) > 1


def test_downloaded_notebook_runs(book):
    shutil.copy(book / "html" / "_sources" / "notebooks" / "retrieval" / "replication.ipynb", "saved.ipynb")
    assert "image/png" in json.dumps(papermill.execute_notebook("saved.ipynb", None, progress_bar=False).cells)
