"""Prints the commands' tables."""

import sys
from collections.abc import Iterable

import pandas as pd

from vlm_culture.figures.exports import to_csv
from vlm_culture.figures.tables import MISSING_CELL, find_estimate_column, format_cells
from vlm_culture.figures.terminal import (
    fits_terminal,
    format_terminal_table,
    replace_control_characters,
    wrap_paragraph,
)
from vlm_culture.result import Provenance
from vlm_culture.studies.steps import Table

_TABLE_NAME_WIDTH = 26


def print_csv(table: pd.DataFrame) -> None:
    sys.stdout.buffer.write(to_csv(table).encode())
    sys.stdout.flush()


def print_table(
    rows: pd.DataFrame, provenance: Provenance | None = None, *, hidden_columns: Iterable[str] = ()
) -> None:
    """Print CSV to a pipe. To a terminal, print a block for each model without ``hidden_columns``, and a caption."""
    if not sys.stdout.isatty():
        print_csv(rows)
        return
    if rows.empty:
        print("The table has no rows.")
        return
    provenance = provenance or Provenance()
    limitations = [dataset.limitations for dataset in provenance.datasets]
    notes = [provenance.format_caption(), *provenance.methods, *limitations, provenance.caveat]
    if "low" in rows:
        notes.insert(0, "Brackets are 95% confidence intervals.")
    cells = _format_rows(rows.drop(columns=[name for name in hidden_columns if name in rows]))
    cells = cells.fillna(MISSING_CELL).replace("<NA>", MISSING_CELL)  # from nullable integer and boolean columns
    blocks = _format_model_blocks(cells, find_estimate_column(rows))
    _print_blocks([*blocks, wrap_paragraph(" ".join(filter(None, notes)))])


def print_table_names(tables: Iterable[Table]) -> None:
    for table in tables:
        description = f"{table.description} ({table.paper_reference})" if table.paper_reference else table.description
        print(wrap_paragraph(f"{table.name:<{_TABLE_NAME_WIDTH}} {description}", indent=" " * (_TABLE_NAME_WIDTH + 1)))


def print_plan(plan: pd.DataFrame) -> None:
    """Print the counts of stored and missing results, then each download and each model's device."""
    counts = plan.loc[(plan["stored"] != 0) | (plan["missing"] != 0), ["for", "what", "stored", "missing"]]
    if counts.empty:
        print("There is nothing to generate or embed.")
        return
    counts = counts.sort_values("for", key=_rank_by_first_occurrence, kind="stable")
    counts = counts.map(lambda cell: cell if isinstance(cell, str) else f"{cell:,}")
    counts["for"] = counts["for"].mask(counts["for"].duplicated(), "")
    blocks = [format_terminal_table(counts)]

    resources = plan.groupby("for", sort=False)[["download", "runs on"]].max()  # at most one value is not empty
    resources = resources.loc[resources.ne("").any(axis="columns"), resources.ne("").any()]
    if not resources.empty:
        blocks.append(format_terminal_table(resources.reset_index()))
    if (plan["missing"] == 0).all():
        blocks.append("Nothing is missing.")
    _print_blocks(blocks)


def print_agreement(rows: pd.DataFrame) -> None:
    """Print the result of ``verify``."""
    _print_blocks(_format_model_blocks(format_cells(rows.assign(percent=rows["percent"].map("{:.2f}".format)))))


def _format_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Format the cells. In a scorecard, each ``kind`` of measure has its own scale and is rounded separately."""
    if "change_low" not in rows or "kind" not in rows:
        return format_cells(rows)
    cells = pd.concat(format_cells(kind_rows) for _, kind_rows in rows.groupby("kind", sort=False)).loc[rows.index]
    interval = " [" + cells.pop("change low") + ",\N{NO-BREAK SPACE}" + cells.pop("change high") + "]"
    return cells.assign(change=cells["change"] + interval.where(rows["change_low"].notna(), ""))


def _format_model_blocks(cells: pd.DataFrame, estimate_column: str | None = None) -> list[str]:
    """Return a block for each model or, if the columns do not fit, for each model and dataset."""
    if "model" not in cells:
        return [_format_block(cells, [], estimate_column)]
    splits_datasets = "dataset" in cells and not fits_terminal(cells.drop(columns="model"))
    return [
        _format_block(rows.drop(columns="model"), [] if model == MISSING_CELL else [str(model)], estimate_column)
        for (model, *_), rows in cells.groupby(["model", "dataset"] if splits_datasets else ["model"], sort=False)
    ]


def _format_block(cells: pd.DataFrame, headings: list[str], estimate_column: str | None) -> str:
    """If the columns do not fit, the constant ones move into the heading."""
    cells = cells.loc[:, ~cells.isin([MISSING_CELL, ""]).all()]
    if cells.empty:
        return "\n".join([*headings, "Every cell is empty."])
    if len(cells) > 1 and not fits_terminal(cells):
        constants = cells.loc[:, (cells.nunique() == 1) & (cells.columns != estimate_column)].iloc[0]
        if 0 < len(constants) < len(cells.columns):
            headings = [*headings, "; ".join(f"{name}: {cell}" for name, cell in constants.items())]
            cells = cells.drop(columns=constants.index)
    table = format_terminal_table(cells, estimate_column if estimate_column in cells else None)
    return "\n".join([*map(wrap_paragraph, headings), table])


def _rank_by_first_occurrence(names: pd.Series) -> pd.Series:
    return pd.Series(pd.factorize(names)[0], index=names.index)


def _print_blocks(blocks: Iterable[str]) -> None:
    print(replace_control_characters("\n\n".join(filter(None, blocks))))
