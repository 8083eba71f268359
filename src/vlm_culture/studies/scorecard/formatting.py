"""Formats the scorecard as text, as a table and as a chart, for the terminal, the book and the model card."""

import numpy as np
import pandas as pd

from vlm_culture import figures
from vlm_culture.studies.scorecard.settings import DEPENDENCE, EFFECTIVE_ANSWERS, HIGHER_IS_BETTER, SKEW, VALENCE
from vlm_culture.studies.sentences import format_estimate

_MAX_LISTED_NAMES = 9
_UNITLESS_KINDS = (DEPENDENCE, VALENCE, SKEW)
UNITS_NOTE = (
    "Accuracies and answer rates are percentages; higher is better. Bias measures are zero without bias; gaps and "
    "rankings are in percentage points. Parentheses name the group or answer with the largest regression, whose "
    "change is shown. Brackets are 95% confidence intervals."
)


def join_names(measures: pd.Series) -> str:
    """Join the distinct values of ``measures``, truncating a long list.

    >>> join_names(pd.Series(list("abcdefghijkl")))
    'a, b, c, d, e, f, g, h, i and 3 more'
    """
    names = measures.unique()
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (
        f" and {len(names) - _MAX_LISTED_NAMES} more" if len(names) > _MAX_LISTED_NAMES else ""
    )


def format_cell_names(rows: pd.DataFrame, column: str) -> pd.Series:
    """Return each measure's name with the cell in ``column``, if it has one."""
    names = [f"{measure} ({cell})" if cell else measure for measure, cell in rows[["measure", column]].to_numpy()]
    return pd.Series(names, rows.index, dtype=object)


def describe_outcomes(outcomes: pd.DataFrame) -> list[str]:
    """State each model's outcome against its baseline, with the reason.

    Parameters
    ----------
    outcomes
        Rows of the table 'scorecard-outcomes'.

    Returns
    -------
    list of str
        One for each row.
    """
    return [f"{row.model} against {row.baseline}: {row.outcome}. {row.reason}" for row in outcomes.itertuples()]


def describe_omissions(omissions: pd.DataFrame) -> list[str]:
    """Return one sentence for each distinct reason."""
    return [
        f"Not measured for {', '.join(rows['model'].unique())}: {join_names(rows['measure'])}. {reason}"
        for reason, rows in omissions.groupby("reason", sort=False)
    ]


def describe_changes(rows: pd.DataFrame) -> list[str]:
    """Describe each measure whose change has a 95% confidence interval that excludes zero."""
    lines, rows = [], rows[(rows["change_low"] > 0) | (rows["change_high"] < 0)]
    for name, row in zip(format_cell_names(rows, "cell"), rows.itertuples(), strict=True):
        format_spec = _get_format_spec(row.kind)
        verb = "increased" if row.after > row.before else "decreased"
        description = f"{name} {verb} from {row.before:{format_spec}} to {row.after:{format_spec}}"
        direction = f" ({'improvement' if (row.change > 0) == (row.kind in HIGHER_IS_BETTER) else 'regression'})"
        lines.append(f"{description}{'' if row.kind == EFFECTIVE_ANSWERS else direction}.")
    return lines


def format_scorecard(rows: pd.DataFrame) -> pd.DataFrame:
    """Format each estimate with its interval or, given a baseline, the change in its deciding cell.

    Parameters
    ----------
    rows
        Rows of the table 'scorecard'.

    Returns
    -------
    pandas.DataFrame
        Text cells. ``UNITS_NOTE`` explains their units.
    """
    records = []
    for row in rows.itertuples():
        format_spec, is_compared = _get_format_spec(row.kind), not np.isnan(row.change)
        cell = row.cell if is_compared else row.worst
        record = {"model": row.model, "measure": f"{row.measure} ({cell})" if cell else row.measure}
        record["estimate"] = format_estimate(row.estimate, row.low, row.high, format_spec)
        if is_compared:
            record["estimate"] = f"{row.after:{format_spec}}" if cell else record["estimate"]
            record["baseline"] = f"{row.before:{format_spec}}"
            record["change"] = format_estimate(row.change, row.change_low, row.change_high, f"+{format_spec}")
            record |= {"tolerance": "–" if np.isnan(row.tolerance) else f"{row.tolerance:g}", "verdict": row.verdict}
        records.append(record)
    return pd.DataFrame(records).fillna("–").replace(r"(?<=\d), (?=[-+\d])", ",\N{NO-BREAK SPACE}", regex=True)


def _get_format_spec(kind: str) -> str:
    return "z.2f" if kind in _UNITLESS_KINDS else "z.1f"


def plot_scorecard(scorecard: pd.DataFrame) -> figures.Chart:
    """Plot each change in units of its tolerance. With no baseline, plot the bias measures, or else accuracy.

    Parameters
    ----------
    scorecard
        Rows of the table 'scorecard'.

    Returns
    -------
    Chart
    """
    rows = scorecard.dropna(subset=["change", "tolerance"])
    if rows.empty:
        bias_rows = scorecard[scorecard["kind"].isin(_UNITLESS_KINDS)]
        if bias_rows.empty:
            return figures.dots(scorecard, x="estimate", y="measure", title="Accuracy", label="% of images")
        label = "Cramér's V, SC-WEAT effect size or MaxSkew; zero means no bias"
        return figures.dots(bias_rows, x="estimate", y="measure", title="Bias", label=label, line=0)
    worsening_scale = np.where(rows["kind"].isin(HIGHER_IS_BETTER), -1, 1) / rows["tolerance"]
    bounds = rows[["change_low", "change_high"]].mul(worsening_scale, axis="index")
    return figures.dots(
        rows.assign(
            worsening=rows["change"] * worsening_scale, low=bounds.min(axis="columns"), high=bounds.max(axis="columns")
        ),
        x="worsening",
        y="measure",
        title=f"Change from {', '.join(rows['baseline'].unique())}",
        label="regression / tolerance; to pass, the 95% confidence interval must end left of the dashed line",
        line=0,
        limit=1,
    )
