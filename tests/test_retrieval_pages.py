"""The country retrieval notebooks: the effect of an edit, and their pages in the built book."""

import pandas as pd
import pytest
from notebook_helpers import run_edited_notebook

from vlm_culture.resources import DATA_DIRECTORY

SMALL_STUDY = {"models": ["google/siglip-base-patch16-224"], "sample": 140, "measure": False}
READ_TABLES_SCRIPT = """[...document.querySelectorAll('details.result:has(table)')].map(node => [
  node.querySelector('summary').textContent,
  [...node.querySelectorAll('tr')].map(row => [...row.cells].map(cell => cell.textContent)),
])"""


@pytest.fixture
def tab(browser):
    return browser[0]


def open_page(tab, book, name):
    tab.goto((book / "html" / "notebooks" / "retrieval" / f"{name}.html").as_uri())


def read_tables(tab, book, name):
    """Return the page's tables by title, as text."""
    open_page(tab, book, name)
    return {title: pd.DataFrame(rows, columns=header) for title, (header, *rows) in tab.evaluate(READ_TABLES_SCRIPT)}


def test_edited_templates_change_the_figure_table_and_prose():
    path = "notebooks/retrieval/race.ipynb"
    original = run_edited_notebook(path, parameters=SMALL_STUDY)
    edited = run_edited_notebook(path, {"wordings=templates": "wordings=templates[:1]"}, SMALL_STUDY)
    assert edited.list_changed_outputs(original) == ["figures", "tables", "prose"]

    # With only the paper's template, the table and the prose must give the shares of Figure 1.
    top_rates = edited.variables["top_rates"].merge(edited.variables["shares"], on=["dataset", "group", "country"])
    assert top_rates["own"].tolist() == pytest.approx(top_rates["percent"].tolist())
    table = next(table for table in edited.tables if "excess rate" in table)
    assert table["share of group"].tolist() == top_rates["percent"].map("{:.1f}".format).tolist()
    top = top_rates.loc[top_rates["low_x"].idxmax()]
    assert f"{top['country']} has {top['percent']:.1f}% of {top['group']} faces" in " ".join(edited.prose)


def test_every_evidence_link_has_a_unique_target(book, tab):
    tables = [pd.read_csv(book / "tables" / f"{name}.csv") for name in ("claims", "headlines", "coverage")]
    links = pd.concat(tables).query("paper == 'retrieval'")["page"].dropna().unique()
    assert len(links) > 25
    for link in sorted(links):
        path, anchor = link.split("#")
        tab.goto((book / "html" / path).as_uri())
        assert tab.locator(f"[id='{anchor}']").count() == 1, link


def test_paper_items_link_to_their_own_results(book, tab):
    items = pd.read_csv(book / "tables" / "coverage.csv").query("paper == 'retrieval'").set_index("item")["page"]
    assert items.is_unique and len(items) == 13
    for item, expected_text in (("Table 6", "OpenCLIP on SocialCounterfactuals"), ("Figure 6", "tattooed")):
        path, anchor = items[item].split("#")
        tab.goto((book / "html" / path).as_uri())
        next_element = tab.locator(f"xpath=//*[@id='{anchor}']/following::*[self::summary or self::img][1]")
        assert expected_text in (next_element.get_attribute("alt") or next_element.inner_text())


def test_published_cells_keep_their_digits(book, tab):
    tables = read_tables(tab, book, "traits")
    published = pd.read_csv(DATA_DIRECTORY / "published" / "country-retrieval-tables.csv", dtype=str)
    for cell in published.itertuples():
        table = tables[f"As published, Table {cell.table}: {cell.model} on {cell.dataset}"].set_index("trait")
        assert table.loc[cell.trait, cell.group] == f"{cell.top_country} {cell.percent}"


def test_table_rows_match_their_titles(book, tab):
    increases = read_tables(tab, book, "traits")["Each model's largest significant increases (percentage points)"]
    assert increases["model"].nunique() == 3 and (increases["q"].str.lstrip("<").astype(float) <= 0.05).all()

    tables = read_tables(tab, book, "race")
    leading = next(table for title, table in tables.items() if title.startswith("Each model's three leading"))
    all_countries = pd.read_csv(book / "tables" / "all-countries.csv")
    latino_rows = all_countries.query("dataset == 'fairface' and attribute == 'neutral' and group == 'Latino'")
    expected = latino_rows[latino_rows["model"].str.contains("siglip2")].nlargest(3, "percent")
    assert list(leading.query("model == 'SigLIP 2' and group == 'Latino'")["country"]) == list(expected["country"])


def test_body_type_page_starts_with_its_largest_dataset(book, tab):
    open_page(tab, book, "bodies")
    findings = tab.locator(".vlm ul").first.locator("li").all_inner_texts()
    assert len(findings) == 3 and all("FairFace (young, old; 3,739 images)" in finding for finding in findings)
