"""Selects, pivots and formats the rows of result tables for display."""

import re

import numpy as np
import pandas as pd

from vlm_culture.resources import load_protocol
from vlm_culture.result import Provenance

MISSING_CELL = "–"
_IDENTIFIER = re.compile(r"[\w/@-]+(?:\.[\w/@-]+)*")
_INTERVAL = r"\[-?[\d.]+,\s-?[\d.]+\]"
_NUMERIC_CELL = rf"[-+<]?\d[\d.,]*%?|.*{_INTERVAL}.*|{MISSING_CELL}|"
_P_VALUE_COLUMNS = ("p", "q", "p_inverse")
_SUBJECT_COLUMNS = ("model", "dataset")
_SIZE_COLUMNS = ("n", "sets", "sets_skipped", "photographs", "units", "groups", "wordings", "words", "smallest_group")
# Secondary estimates, each with the prefix of its `_low` and `_high` columns.
_SECONDARY_ESTIMATES = {"lift": "lift", "beyond_neutral": "beyond", "human_contrast": "human"}


def shorten_names(text: str) -> str:
    """Replace each known model or dataset ID with its display name, unless it is part of a longer ID.

    >>> shorten_names("google/siglip2-base-patch16-224 on fairface.")
    'SigLIP 2 on FairFace.'
    >>> shorten_names("google/siglip2-base-patch16-224@75de2d5, my/fairface, fairface.csv")
    'google/siglip2-base-patch16-224@75de2d5, my/fairface, fairface.csv'
    """
    short_names = load_protocol("short_names")
    return _IDENTIFIER.sub(lambda match: short_names.get(match[0], match[0]), text)


def select_top_countries(table: pd.DataFrame, count: int, per: str | None = None) -> pd.DataFrame:
    """Select the rows of each group's most retrieved countries.

    Parameters
    ----------
    table
        Rows with ``dataset``, ``attribute``, ``group``, ``country`` and ``percent``.
    count
        The number of countries for each dataset, attribute and group.
    per
        A column such as ``model``, to take the union of the top countries of each of its values. By default, a
        country is ranked by its maximum over all rows.

    Returns
    -------
    DataFrame
        The selected rows, in descending order of each country's maximum.
    """
    keys = ["dataset", "attribute", "group"]
    if per:
        rank = table.groupby([*keys, per])["percent"].rank(ascending=False, method="first")
        top_countries = table[(rank <= count) & (table["percent"] > 0)][[*keys, "country"]].drop_duplicates()
        return select_top_countries(table.merge(top_countries), len(table))
    maximum = table.groupby([*keys, "country"])["percent"].transform("max")
    ordered = table.assign(group_index=table.groupby(keys, sort=False).ngroup(), sort_key=-maximum).sort_values(
        ["group_index", "sort_key", "country"], kind="stable"
    )
    rank = (~ordered.duplicated([*keys, "country"])).groupby(ordered["group_index"]).cumsum()
    return ordered[rank <= count].drop(columns=["group_index", "sort_key"])


def select_top_answers(table: pd.DataFrame, count: int, value: str = "percent", *, per: str = "by") -> pd.DataFrame:
    """Select the rows of the answers with the largest absolute values.

    Parameters
    ----------
    table
        Rows with an ``answer`` column.
    count
        The number of answers for each value of ``per``.
    value
        The column by whose maximum absolute value answers are ranked.
    per
        The column within whose values answers are ranked.

    Returns
    -------
    DataFrame
        The selected rows, with the top answer first.
    """
    selections = []
    for _, rows in table.groupby(per, sort=False):
        answers = rows[value].abs().groupby(rows["answer"]).max().nlargest(count).index
        selected = rows[rows["answer"].isin(answers)]
        selections.append(selected.sort_values("answer", key=answers.get_indexer, kind="stable"))
    return pd.concat(selections)


def pivot_traits(winners: pd.DataFrame) -> pd.DataFrame:
    """Arrange one model's top-1 countries as the retrieval paper does.

    Parameters
    ----------
    winners
        Rows of the table ``winners`` or ``published-winners``.

    Returns
    -------
    DataFrame
        A row for each trait and a column for each group. A dagger marks a lead that is not statistically significant.
    """
    percent = winners["printed"] if "printed" in winners else winners["percent"].map("{:.1f}".format)
    text = winners["country"] + " " + percent
    if "low" in winners:
        interval = winners["low"].map(" [{:.0f},".format) + winners["high"].map("\N{NO-BREAK SPACE}{:.0f}]".format)
        text = text + interval + np.where(winners["q"] < 0.05, "", "†")
    grid = winners.assign(text=text).pivot(index="attribute", columns="group", values="text")
    grid = grid.reindex(index=winners["attribute"].unique(), columns=winners["group"].unique())
    return grid.rename_axis(index="trait", columns=None).reset_index()


def pivot_shares(shares: pd.DataFrame) -> pd.DataFrame:
    """Arrange the shares of moral foundations as a grid.

    Parameters
    ----------
    shares
        Rows with ``context``, ``model``, ``foundation``, ``percent``, ``low``, ``high`` and optionally ``note``.

    Returns
    -------
    DataFrame
        A row for each context and model, and a column for each foundation.
    """
    note = shares.get("note", pd.Series("", shares.index))
    context = shares["context"].astype(str) + (" (" + note + ")").where(note != "", "")
    rows = shares.assign(context=context, text=format_with_interval(shares))
    return _pivot_text(rows, ["context", "model"], "foundation")


def pivot_top_answers(top_answers: pd.DataFrame) -> pd.DataFrame:
    """Arrange each model's most frequent answer as a grid.

    Parameters
    ----------
    top_answers
        One row for each ``group`` and ``model``, with ``answer``, ``percent``, ``low`` and ``high``.

    Returns
    -------
    DataFrame
        A row for each group and a column for each model.
    """
    text = top_answers["answer"] + " " + format_with_interval(top_answers)
    return _pivot_text(top_answers.assign(text=text), ["group"], "model")


def _pivot_text(rows: pd.DataFrame, index: list[str], column: str) -> pd.DataFrame:
    grid = rows.pivot_table("text", index, column, "first", sort=False)
    return grid.rename_axis(columns=None).reset_index()


def format_claims(claims: pd.DataFrame) -> pd.DataFrame:
    """Arrange claims for display.

    Parameters
    ----------
    claims
        Rows of the table ``claims``.

    Returns
    -------
    DataFrame
        ``claim``, which is blank where it repeats the row above, ``verdict``, ``evidence``, ``would_need``, ``page``.
    """
    claim = claims["claim"].where(claims["claim"] != claims["claim"].shift(), "")
    evidence = (claims["source"] + ": ").where(claims["source"] != "", "") + claims["finding"]
    columns = {"claim": claim, "verdict": claims["verdict"], "evidence": evidence, "would_need": claims["needs"]}
    return pd.DataFrame(columns).assign(page=claims["page"])


def find_estimate_column(table: pd.DataFrame) -> str | None:
    """Return the last numeric column before ``low`` or, in a table with no interval, the first float column."""
    names = list(table.columns)
    if "low" in names[1:]:
        earlier_names = names[: names.index("low")]
        return next((name for name in reversed(earlier_names) if table[name].dtype.kind in "fiu"), earlier_names[-1])
    return next((name for name in names if table[name].dtype.kind == "f"), None)


def format_with_interval(rows: pd.DataFrame, estimate: str = "percent") -> pd.Series:
    """Return the column ``estimate`` as text of the form ``estimate [low, high]``."""
    return format_cells(rows[[estimate, "low", "high"]])[estimate]


def format_cells(table: pd.DataFrame) -> pd.DataFrame:
    """Format every cell as text.

    Parameters
    ----------
    table
        A result table.

    Returns
    -------
    DataFrame
        Rounded text, with ``low`` and ``high`` merged into their estimate's column, and without empty columns.
    """
    cells = pd.DataFrame({name: _format_column(column) for name, column in table.items()})
    estimate = find_estimate_column(table)
    if estimate and "low" in table:
        decimals = _choose_decimals(table[estimate])
        low, high = (table[name].map(f"{{:z.{decimals}f}}".format) for name in ("low", "high"))
        cells[estimate] += (" [" + low + ",\N{NO-BREAK SPACE}" + high + "]").where(table["low"].notna(), "")
        cells = cells.drop(columns=["low", "high"])
    return cells.loc[:, (cells != "").any()].rename(columns=lambda name: str(name).replace("_", " "))


def _choose_decimals(column: pd.Series) -> int:
    if column.name == "clear_pairs":
        return 0
    magnitude = column.abs().max()
    if column.name in (*_P_VALUE_COLUMNS, "score") or magnitude < (1 if column.name == "difference" else 0.2):
        return 3
    return 2 if magnitude < 5 else 1


def _format_column(column: pd.Series) -> pd.Series:
    if column.dtype.kind == "b":
        return column.map({True: "yes", False: "no"})
    if column.dtype.kind == "f":
        text = column.map(f"{{:z.{_choose_decimals(column)}f}}".format).where(column.notna(), MISSING_CELL)
        return text.where(~(column < 0.001), "<0.001") if column.name in _P_VALUE_COLUMNS else text
    if column.dtype.kind == "i":
        return column.map("{:,}".format)
    return column.astype(object).fillna(MISSING_CELL).astype(str)


def count_key_columns(cells: pd.DataFrame) -> int:
    """Return how many leading columns of formatted ``cells`` identify a row: at least one, and otherwise only labels.

    >>> count_key_columns(pd.DataFrame({"model": ["a", "a"], "group": ["x", "y"], "top": ["u", "v"], "n": ["1", "2"]}))
    2
    """
    key_count = 1
    while (
        key_count < cells.shape[1] - 1
        and cells.iloc[:, :key_count].set_axis(range(key_count), axis="columns").duplicated().any()
        and not all(re.fullmatch(_NUMERIC_CELL, cell) for cell in cells.iloc[:, key_count].unique())
    ):
        key_count += 1
    return key_count


def describe_marks(cells: pd.DataFrame, existing_text: str = "") -> str:
    """Return sentences that explain the notation in formatted ``cells``, except what ``existing_text`` explains."""
    text = "\n".join(pd.unique(cells.to_numpy().ravel()))
    sentences = []
    if re.search(_INTERVAL, text) and "bracket" not in existing_text.lower():
        sentences.append("Brackets are 95% confidence intervals.")
    if "†" in text and not re.search("†|dagger", existing_text):
        sentences.append("† marks a top-1 country whose lead over the second is not statistically significant.")
    if "q" in cells:
        sentences.append("q is the p-value adjusted for the false discovery rate.")
    if MISSING_CELL in text.splitlines():
        sentences.append("A dash marks a missing value.")
    return " ".join(sentences)


def truncate_rows(table: pd.DataFrame, max_rows: int) -> pd.DataFrame:
    """Return at most ``max_rows`` rows, divided equally among the combinations of model and dataset."""
    subject_columns = [name for name in _SUBJECT_COLUMNS if name in table]
    if len(table) <= max_rows or not subject_columns:
        return table.head(max_rows)
    groups = table.groupby(subject_columns, sort=False, dropna=False)
    return groups.head(max(1, max_rows // groups.ngroups))


def format_for_display(table: pd.DataFrame, provenance: Provenance, *, keep_subjects: bool = False) -> pd.DataFrame:
    """Format a table for a page and its downloads.

    Parameters
    ----------
    table
        A result table.
    provenance
        Its provenance. Published numbers keep all their digits. A model or dataset that the caption names, and that
        all rows share, loses its column.
    keep_subjects
        Keep those columns, for a file that has no caption.

    Returns
    -------
    DataFrame
        Text, with display names and headings, and with the key columns before the estimate.
    """
    table = table.drop(columns="page", errors="ignore")
    if "printed" in table:
        table = table.copy()
        table[find_estimate_column(table)] = table.pop("printed")
    if provenance.as_published:
        table = table.apply(lambda column: column.map("{:g}".format) if column.dtype.kind == "f" else column)
    elif provenance.models and not keep_subjects:
        table = table.drop(columns=[name for name in _SUBJECT_COLUMNS if name in table and table[name].nunique() == 1])
    cells = format_cells(_merge_secondary_intervals(_mask_zero_width_intervals(table[_order_columns(table)])))
    headings = {name.replace("_", " "): heading for name, heading in load_protocol("headings").items()}
    return cells.map(shorten_names).rename(columns=headings).rename(columns=shorten_names)


def _mask_zero_width_intervals(table: pd.DataFrame) -> pd.DataFrame:
    if "low" not in table or "high" not in table:
        return table
    return table.assign(low=table["low"].mask(table["low"] == table["high"]))


def _merge_secondary_intervals(table: pd.DataFrame) -> pd.DataFrame:
    for name, prefix in _SECONDARY_ESTIMATES.items():
        bounds = [f"{prefix}_low", f"{prefix}_high"]
        if {name, *bounds} <= set(table):
            interval = table[[name, *bounds]].set_axis(["estimate", "low", "high"], axis="columns")
            table = table.drop(columns=bounds)
            table[name] = format_with_interval(interval, "estimate")
    return table


def _order_columns(table: pd.DataFrame) -> list[str]:
    """Order: labels that distinguish rows, the estimate, other columns, sample sizes, note."""
    names, estimate = list(table.columns), find_estimate_column(table)
    if estimate is None:
        return names
    labels = [name for name in names[: names.index(estimate)] if table[name].dtype.kind not in "fib"]
    labels += [name for name in _SUBJECT_COLUMNS if name in names and name not in labels]
    key_labels = [name for name in labels if table[name].nunique() > 1]
    bounds = [name for name in ("low", "high") if name in table]  # must directly follow the estimate
    remaining = sorted(names, key=lambda name: (name == "note", name in _SIZE_COLUMNS))
    return list(dict.fromkeys([*(key_labels or labels), estimate, *bounds, *labels, *remaining]))
