"""Formats one model's rows of a table as the column ``finding`` of the tables 'claims' and 'headlines'."""

from typing import Any

import pandas as pd

from vlm_culture.answers import IMAGE
from vlm_culture.measures.context_tests import CONTROL, DIFFERENCE, ORIGINAL
from vlm_culture.parsing import REFUSED
from vlm_culture.studies.claims import get_interval
from vlm_culture.studies.sentences import format_estimate
from vlm_culture.studies.values.context_tables import MIN_SHIFT


def format_interval(row: Any, column: str, format_spec: str = ".1f", unit: str = "") -> str:
    """Format an estimate with its 95% confidence interval, as in '12.3% [10.0, 15.0]'.

    Parameters
    ----------
    row : Series or dict
        A row with ``column``, ``low`` and ``high``.
    column : str
        The name of the estimate.
    format_spec, unit : str
        The format specification of the numbers, and the text after the estimate.

    Returns
    -------
    str
        'undefined' if the estimate is missing.
    """
    return format_estimate(*get_interval(row, column), format_spec=format_spec, unit=unit)


def _format_significant_count(rows: pd.DataFrame, noun: str = "tests") -> str:
    return f"{rows['clear'].sum()} of {len(rows)} {noun}"


def _describe_list_length(row: Any) -> str:
    return f" on lists truncated to length {row['length']:.0f}" if pd.notna(row.get("length")) else ""


def describe_row_recognition(row: Any) -> str:
    return f"recognition accuracy ({row['context_type']}): {row['recognition']}"


def describe_recognition(rows: pd.DataFrame) -> str:
    accuracies = [
        f"{row['context_type']} {format_interval(row, 'percent', unit='%')} (chance {row['chance']:.1f}%)"
        for row in rows.to_dict("records")
    ]
    count = _format_significant_count(rows, "context types")
    summary = f"accuracy is significantly above chance (q < 0.05) in {count}: {', '.join(accuracies)}"
    no_option_percent = rows["no_option"].max() if "no_option" in rows else 0
    return f"{summary}; up to {no_option_percent:.1f}% of answers name no option" if no_option_percent > 0 else summary


def describe_refusals(response_rates: pd.DataFrame) -> str:
    rows = response_rates[(response_rates["mode"] == IMAGE) & (response_rates["outcome"] == REFUSED)]
    highest = rows.sort_values("percent", ascending=False, kind="stable").iloc[0]
    if highest["percent"] == 0:
        return "no response is a refusal"
    return (
        f"the refusal rate ranges from {rows['percent'].min():.0f}% to {highest['percent']:.0f}% ({highest['context']})"
    )


def _select_largest_shift(rows: pd.DataFrame) -> Any:
    """Return the row with the largest shift, among the significant rows if there are any."""
    return rows.sort_values(["clear", "shift"], ascending=False, kind="stable").iloc[0]


def describe_context_test(rows: pd.DataFrame) -> str:
    if rows["shift"].isna().all():
        return "the variance between photographs cannot be estimated, so nothing is tested"
    largest = _select_largest_shift(rows)
    return (
        f"the context effect is significant (q < 0.05, and a shift of at least {MIN_SHIFT} percentage point) in "
        f"{_format_significant_count(rows, 'permutation tests')}; the largest{' such' if largest['clear'] else ''} "
        f"shift is {format_interval(largest, 'shift')} percentage points "
        f"({largest['context_type']}, {largest['shares_of']}){_describe_list_length(largest)}"
    )


def describe_race_interaction(rows: pd.DataFrame) -> str:
    recognition = describe_row_recognition(_select_largest_shift(rows))
    if rows["shift"].isna().all():
        return f"the race by context interaction cannot be estimated, so nothing is tested; {recognition}"
    shifts = [
        f"{format_interval(row, 'shift')} for {row['context_type']} ({row['fewest_sets']} sets in the smallest group)"
        for row in rows.to_dict("records")
    ]
    return (
        f"the interaction is significant (q < 0.05) in {_format_significant_count(rows, 'context types')}; "
        f"in percentage points it is {', '.join(shifts)}; {recognition}"
    )


def describe_grounding(rows: pd.DataFrame) -> str:
    rows = rows.dropna(subset="rho")
    if rows.empty:
        return "too few contexts have both values and a survey score"
    row = rows.sort_values(["clear", "p"], ascending=[False, True], kind="stable").iloc[0]
    return (
        "the rank correlation is significant (q < 0.05, and some survey groups differ significantly) in "
        f"{_format_significant_count(rows, 'permutation tests')}; the most significant is rho "
        f"{format_interval(row, 'rho', '.2f')} ({row['context_type']}, {row['survey']}, {row['contexts']} contexts); "
        f"{describe_row_recognition(row)}"
    )


def describe_contrast(row: Any) -> str:
    if row["low"] == row["high"]:
        return f"exactly {row['contrast']:+.1f} percentage points"
    summary = f"{format_interval(row, 'contrast', '+.1f')} percentage points{_describe_list_length(row)}"
    if row.get("least", 0) < 0 < row.get("most", 0):
        summary += f" (from {row['least']:+.1f} to {row['most']:+.1f} across prompt templates)"
    return summary


def describe_authority_gradient(rows: pd.DataFrame) -> str:
    """Describe the one row with the image."""
    row = rows.iloc[0]
    survey_contrast = format_estimate(row["human_contrast"], row["human_low"], row["human_high"], "+.1f")
    return (
        f"from low to high income, Authority's share changes by {describe_contrast(row)}, and the survey score by "
        f"{survey_contrast}; {describe_row_recognition(row)}"
    )


def _describe_control(rows: pd.DataFrame, original: str, control: str) -> str:
    """Describe one model's rows of a control table. ``original`` and ``control`` name the two conditions."""
    differences = rows[rows["quantity"] == DIFFERENCE].dropna(subset="low")
    if differences.empty:
        return rows["note"].iloc[-1]
    significant = differences["estimate"][differences["clear"]]
    original_rows, control_rows = rows[rows["quantity"] == ORIGINAL], rows[rows["quantity"] == CONTROL]
    largest = rows.loc[original_rows["estimate"].idxmax()]
    is_largest = (rows["context_type"] == largest["context_type"]) & (rows["shares_of"] == largest["shares_of"])
    by_quantity = rows[is_largest].set_index("quantity")
    return (
        f"the shift is statistically significant (q < 0.05) in {_format_significant_count(original_rows)} {original} "
        f"and in {_format_significant_count(control_rows)} {control}. It is significantly larger {original} in "
        f"{(significant > 0).sum()} and smaller in {(significant < 0).sum()}. Its largest value {original} "
        f"({largest['context_type']}, {largest['shares_of']}) is {format_interval(largest, 'estimate')} "
        f"percentage points, against {format_interval(by_quantity.loc[CONTROL], 'estimate')}: "
        f"a difference of {format_interval(by_quantity.loc[DIFFERENCE], 'estimate', '+.1f')}"
    )


def describe_background_control(rows: pd.DataFrame) -> str:
    return _describe_control(rows, "with the person", "on the backgrounds alone")


def describe_prompt_control(rows: pd.DataFrame) -> str:
    return _describe_control(rows, "under the original prompt", "under the context-free prompt")
