"""The study's rows of the table 'coverage': what each table and figure of the paper is measured on."""

from typing import Any

import pandas as pd

from vlm_culture.resources import load_published
from vlm_culture.result import Provenance
from vlm_culture.studies.retrieval import inputs, paper_tables
from vlm_culture.studies.retrieval.claims import format_link
from vlm_culture.studies.retrieval.selection import select_item_rows
from vlm_culture.studies.retrieval.settings import NEUTRAL, RetrievalSettings
from vlm_culture.studies.steps import SETTINGS, IfAvailable, step


@step(IfAvailable(paper_tables.estimate_top_countries), inputs.collect_provenance, SETTINGS)
def tabulate_coverage(top_countries: pd.DataFrame | None, provenance: Provenance, study: Any) -> pd.DataFrame:
    """List each item of the paper with its models and datasets here, and those of the paper that are missing."""
    rows = []
    for entry in load_published("coverage")["retrieval"]:
        measured_on, needs, location = "the study's settings", "", format_link(entry["page"])
        if "models" in entry:
            cells = None if top_countries is None else _select_item_cells(entry, top_countries, study.retrieval)
            if cells is None or cells.empty:
                missing_input = "images labelled with that body type" if "group" in entry else "traits and groups"
                measured_on, needs, location = "nothing", f"This needs {missing_input}.", ""
            else:
                measured_on, needs = _describe_item_status(entry, provenance.filter_by_rows(cells), study)
                has_own_heading = "Table" in entry["item"] or len(select_item_rows(entry, cells, provenance)) > 0
                if has_own_heading:
                    location = f"{location.partition('#')[0]}#{entry['item'].lower().replace(' ', '-')}"
        rows.append((entry["item"], entry["shows"], measured_on, needs, location))
    return pd.DataFrame(rows, columns=["item", "shows", "measured_on", "still_needs", "page"])


def _select_item_cells(entry: dict[str, Any], top_countries: pd.DataFrame, settings: RetrievalSettings) -> pd.DataFrame:
    is_body_type = top_countries["attribute"] == top_countries["group"]
    if "group" in entry:
        return top_countries[is_body_type & (top_countries["group"] == entry["group"])]
    return top_countries[
        ~is_body_type & top_countries["attribute"].isin(settings.traits if "Table" in entry["item"] else [NEUTRAL])
    ]


def _describe_item_status(entry: dict[str, Any], provenance: Provenance, study: Any) -> tuple[str, str]:
    """Return the item's inputs, and its missing inputs. They are matched by identity, not by name in the study."""
    expected_source = entry["dataset"]
    datasets = [
        record for record in provenance.datasets if record.source.startswith(expected_source)
    ] or provenance.datasets
    splits = {dataset.label: dataset.split for dataset in study.retrieval.datasets}
    exact_datasets = [
        record
        for record in datasets
        if record.source == expected_source and (expected_source != "fairface" or splits[record.name] == "train")
    ]
    needs = [name for name in entry["models"] if name not in {record.paper_name for record in provenance.models}]
    sampled = {dataset.label for dataset in study.retrieval.datasets if study.sample or dataset.sample}
    if all(record.name in sampled for record in exact_datasets):
        needs.append("FairFace train" if expected_source == "fairface" else "the whole of SocialCounterfactuals")
    models = ", ".join(record.name for record in provenance.models)
    return f"{models}: {'; '.join(record.description for record in datasets)}", ", ".join(needs)
