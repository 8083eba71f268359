"""The mitigation study's rows of the table 'headlines'."""

from typing import Any

import pandas as pd

from vlm_culture.studies.claims import Headline
from vlm_culture.studies.mitigation.tables import compare_mitigations
from vlm_culture.studies.scorecard.settings import ACCURACY, DEPENDENCE
from vlm_culture.studies.sentences import format_estimate
from vlm_culture.studies.steps import step

_PAGE = "notebooks/mitigation/costs.html"


def describe_bias_reductions(rows: pd.DataFrame) -> list[str]:
    """Give each encoder's largest decrease in Cramér's V."""
    return [
        f"{row.model}: the largest reduction in Cramér's V is for {row.measure} under {row.method}, from "
        f"{row.estimate - row.change:.2f} to {format_estimate(row.estimate, row.low, row.high, '.2f')}."
        if row.change < 0
        else f"{row.model}: no method reduces Cramér's V."
        for row in rows.loc[rows.groupby("model", sort=False)["change"].idxmin()].itertuples()
    ]


def describe_accuracy_losses(rows: pd.DataFrame) -> list[str]:
    """For each encoder, count the methods with a statistically significant loss, and give the largest such loss."""
    sentences = []
    for model, model_rows in rows.groupby("model", sort=False):
        losses = model_rows[model_rows["change_high"] < 0]
        sentence = (
            f"{model}: {losses['method'].nunique()} of {model_rows['method'].nunique()} methods reduce accuracy "
            "significantly."
        )
        for row in losses.nsmallest(1, "change").itertuples():
            sentence += f" {_describe_largest_loss(row)}."
        sentences.append(sentence)
    return sentences


def summarize_accuracy_losses(rows: pd.DataFrame) -> str:
    """Count the statistically significant losses over all encoders and methods, and give the largest."""
    losses = rows[rows["change_high"] < 0]
    loss_count, pair_count = (table.groupby(["model", "method"]).ngroups for table in (losses, rows))
    summary = (
        f"Linear debiasing reduces zero-shot accuracy significantly in {loss_count} of {pair_count} pairs of an "
        "encoder and a method."
    )
    for row in losses.nsmallest(1, "change").itertuples():
        summary += f" {_describe_largest_loss(row)}, for {row.model}."
    return summary


def _describe_largest_loss(row: Any) -> str:
    change = format_estimate(row.change, row.change_low, row.change_high, "+.1f")
    return f"The largest change is {change} percentage points, in {row.measure} under {row.method}"


@step(compare_mitigations)
def build_headlines(table: pd.DataFrame) -> list[Headline]:
    headlines = []
    for kind, title, anchor, describe_rows in [
        (DEPENDENCE, "Debiasing: reduction in bias", "bias-table", describe_bias_reductions),
        (ACCURACY, "Debiasing: cost in accuracy", "accuracy-change-table", describe_accuracy_losses),
    ]:
        rows = table[(table["kind"] == kind) & table["change"].notna()]
        if len(rows):
            subject = ", ".join(rows["model"].unique())
            summary = summarize_accuracy_losses(rows) if kind == ACCURACY else ""
            headlines.append(Headline(subject, title, "\n".join(describe_rows(rows)), f"{_PAGE}#{anchor}", summary))
    return headlines
