"""The overview pages: the first page, the claims, the coverage and the provenance."""

import re

import pandas as pd
import pytest
from notebook_helpers import run_edited_notebook

from vlm_culture import Audit, Result
from vlm_culture.result import ModelProvenance, Provenance
from vlm_culture.studies.claims import (
    MEASURED_EVIDENCE,
    NOT_ASSESSED,
    NOT_MEASURED,
    NOT_SUPPORTED,
    PUBLISHED_EVIDENCE,
    SUBSTITUTE_EVIDENCE,
    SUPPORTED,
    TOO_LITTLE_DATA,
    Finding,
)


def run_claims_page(monkeypatch, verdicts):
    """Run the claims page on a table with the given (id, evidence, verdict) rows."""
    findings = [
        Finding(claim_id, f"The claim {claim_id}", evidence, "model", "numbers", verdict, f"data for {claim_id}")
        for claim_id, evidence, verdict in verdicts
    ]
    claims = pd.DataFrame(findings).assign(paper="retrieval")
    monkeypatch.setattr(Audit, "result", lambda audit, name: {"claims": Result(claims, Provenance())}[name])
    return run_edited_notebook("notebooks/claims.ipynb")


def test_claim_with_several_verdicts_is_counted_once(monkeypatch):
    output = run_claims_page(
        monkeypatch,
        [
            ("split", PUBLISHED_EVIDENCE, SUPPORTED),
            ("split", PUBLISHED_EVIDENCE, TOO_LITTLE_DATA),
            ("split", SUBSTITUTE_EVIDENCE, SUPPORTED),
            ("split", SUBSTITUTE_EVIDENCE, SUPPORTED),
            ("wrong", PUBLISHED_EVIDENCE, NOT_SUPPORTED),
            ("wrong", SUBSTITUTE_EVIDENCE, SUPPORTED),
            ("wrong", SUBSTITUTE_EVIDENCE, TOO_LITTLE_DATA),
        ],
    )
    assert re.match("Of 2 claims, .* support 0, contradict 1, and leave 1 undecided", output.prose[0])
    assert "support 1 for every model and dataset, and 1 for some" in output.prose[0]
    assert list(output.tables[0]["measured on substitutes"]) == ["supported (2)", "supported (1); too little data (1)"]


def test_unassessed_claims_are_confined_to_one_table(monkeypatch):
    output = run_claims_page(
        monkeypatch,
        [
            ("a", PUBLISHED_EVIDENCE, NOT_ASSESSED),
            ("a", MEASURED_EVIDENCE, SUPPORTED),
            ("b", PUBLISHED_EVIDENCE, NOT_ASSESSED),
            ("b", NOT_MEASURED, NOT_ASSESSED),
        ],
    )
    *other_tables, unassessed = output.tables
    assert other_tables and not any(NOT_ASSESSED in table.to_csv() for table in other_tables)
    assert list(unassessed["claims"]) == ["2", "1"]
    assert list(unassessed["would need"]) == ["data for a; data for b", "data for b"]


@pytest.mark.parametrize(
    ("paper_names", "expected"),
    [
        ({"a": ""}, "a, as a substitute for the paper's models,"),
        ({"a": "", "b": ""}, "a, b, as substitutes for the paper's models,"),
        ({"a": "OpenCLIP", "b": ""}, "a, b, with b as a substitute for the paper's models,"),
        ({"a": "OpenCLIP"}, "Measured here: a on"),
    ],
)
def test_caption_names_substitute_models(paper_names, expected):
    models = tuple(ModelProvenance(name, paper_name=paper_name) for name, paper_name in paper_names.items())
    assert expected in Provenance(models, is_replication=True).format_caption()


def open_article(tab, book, page):
    tab.goto((book / "html" / "notebooks" / f"{page}.html").as_uri())
    return tab.locator("article.bd-article")


def test_first_page_has_the_sections_of_a_paper(book, browser):
    article = open_article(browser[0], book, "findings")
    headings = [text.rstrip("#") for text in article.locator("h2").all_text_contents()]
    expected = ["Abstract", "Replication", "Findings that survive their controls", "Extensions"]
    assert [heading for heading in headings if heading in expected] == expected
    assert not re.search(r"Show (code|param)|google/|HuggingFace|stand-in", article.inner_text())
    assert article.locator("a[href^='https://arxiv.org/abs/']").count() == 2
    summary_count = pd.read_csv(book / "tables" / "headlines.csv")["plain"].count()
    assert article.get_by_role("link", name="Evidence", exact=True).count() == summary_count >= 4


def test_abstract_is_computed_from_the_tables(book, browser):
    abstract = open_article(browser[0], book, "findings").locator("p:visible").first.inner_text()
    agreement = pd.read_csv(book / "tables" / "replication-agreement.csv").query("protocol == 'literal'")
    assert f"{agreement['match_count'].sum()} of its {agreement['cell_count'].sum()} top-1 countries" in abstract
    gists = pd.read_csv(book / "tables" / "headlines.csv")["gist"].dropna()
    assert len(gists) and all(gist in abstract for gist in gists)
    assert "substitute models" in abstract


def test_claims_page_starts_with_the_verdict_counts(book, browser):
    opening = open_article(browser[0], book, "claims").locator("p:visible:not(summary p)").first.inner_text()
    assert opening.startswith(f"Of {pd.read_csv(book / 'tables' / 'claims.csv')['id'].nunique()} claims, ")


@pytest.mark.parametrize("table_name", ["headlines", "claims", "coverage"])
def test_every_evidence_link_has_an_existing_anchor(book, table_name):
    links = pd.read_csv(book / "tables" / f"{table_name}.csv")["page"].dropna().unique()
    broken_links = []
    for link in links:
        path, _, anchor = link.partition("#")
        if not anchor or f'id="{anchor}"' not in (book / "html" / path).read_text(encoding="utf-8"):
            broken_links.append(link)
    assert len(links) and not broken_links


def test_provenance_lists_every_dataset_and_survey(book):
    sources = " ".join(pd.read_csv(book / "tables" / "provenance.csv").query("subject == 'data'")["value"])
    for source in ("PAIRS (Fraser", "700 images", "10,954 images", "World Values Survey", "MFQ-2", "Nicolas"):
        assert source in sources
