"""Selects table rows: those of the large datasets, and those that correspond to a table or figure of the paper."""

from typing import Any

import pandas as pd

from vlm_culture.resources import load_published
from vlm_culture.result import Provenance
from vlm_culture.studies.retrieval.rules import MIN_GROUP_SIZE

PaperItem = dict[str, Any]  # a table or figure of the paper: an entry of data/published/coverage.yml


def drop_small_datasets(table: pd.DataFrame) -> pd.DataFrame:
    """Drop each dataset whose largest ``n`` is below ``MIN_GROUP_SIZE``, unless that would drop every dataset."""
    is_large = table.groupby("dataset")["n"].transform("max") >= MIN_GROUP_SIZE
    return table[is_large] if is_large.any() else table


def select_largest_dataset(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of the dataset that has the largest ``n``."""
    return table[table["dataset"] == table["dataset"].iloc[table["n"].argmax()]] if len(table) else table


def list_paper_items(notebook_name: str) -> list[PaperItem]:
    """Return the paper's tables and figures that have a dataset and are reproduced in ``notebook_name``."""
    items = load_published("coverage")["retrieval"]
    return [item for item in items if item["page"].startswith(f"{notebook_name}#") and "dataset" in item]


def select_item_rows(item: PaperItem, rows: pd.DataFrame, provenance: Provenance) -> pd.DataFrame:
    """Return the ``rows`` on the item's dataset or its authors' examples, and of its body type if it has one."""
    datasets = [dataset.name for dataset in provenance.datasets if dataset.source.startswith(item["dataset"])]
    rows = rows[rows["dataset"].isin(datasets)]
    return rows[rows["group"] == item["group"]] if "group" in item else rows


def select_trait_table_rows(item: PaperItem, top_countries: pd.DataFrame, provenance: Provenance) -> pd.DataFrame:
    """Return the rows for one of a dataset's two trait tables. A model that is not the paper's goes in the first."""
    first_item, second_item = (other for other in list_paper_items("traits") if other["dataset"] == item["dataset"])
    second_models = [model.name for model in provenance.models if model.paper_name in second_item["models"]]
    rows = select_item_rows(item, top_countries, provenance)
    in_second_table = rows["model"].isin(second_models)
    return rows[~in_second_table] if item == first_item else rows[in_second_table]


def select_unassigned_rows(notebook_name: str, rows: pd.DataFrame, provenance: Provenance) -> pd.DataFrame:
    """Return the ``rows`` that correspond to none of the notebook's paper items."""
    items = list_paper_items(notebook_name)
    return rows.drop(index={index for item in items for index in select_item_rows(item, rows, provenance).index})


def join_quoted_shares(quoted_shares: pd.DataFrame, shares: pd.DataFrame, provenance: Provenance) -> pd.DataFrame:
    """Return each row of ``published-figures`` beside the same model's row of ``retrieval``, where it was measured.

    The authors' example images count as SocialCounterfactuals here, as they do in ``select_item_rows``.
    """
    sources = {dataset.name: dataset.source.removesuffix("-examples") for dataset in provenance.datasets}
    measured_shares = shares.assign(
        paper_model=shares["model"].map({model.name: model.paper_name for model in provenance.models}),
        source=shares["dataset"].map(sources),
    )
    quoted_shares = quoted_shares.drop(columns="percent").rename(
        columns={"model": "paper_model", "dataset": "source", "printed": "published_percent"}
    )
    quoted_shares["figure"] = quoted_shares["figure"].map("Figure {}".format)
    columns = ["model", "dataset", "figure", "section", "group", "country", "published_percent"]
    return quoted_shares.merge(measured_shares)[[*columns, "percent", "low", "high", "n"]]
