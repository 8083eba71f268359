"""Read MFQ-2 Study 2, and compute foundation scores by country."""

from pathlib import Path

import numpy as np
import pandas as pd

from vlm_culture.errors import StudyError, suggest_name
from vlm_culture.resources import load_protocol
from vlm_culture.studies.values.survey_files import (
    parse_numeric_columns,
    parse_required_numbers,
    read_survey_columns,
    reject_out_of_range,
)
from vlm_culture.tabular import normalize_label, read_table, reject_rows, require_cells, unify_spellings

_SCALE_MINIMUM, _SCALE_MAXIMUM = 1, 5


def score_mfq2(path: Path) -> pd.DataFrame:
    """Return each country's foundation scores in [0, 1], from microdata or from a table of means."""
    protocol = load_protocol("surveys")
    means = _read_means(path) if "country_means" in path.name.lower() else _aggregate_microdata(path)
    span = _SCALE_MAXIMUM - _SCALE_MINIMUM
    subscales = pd.DataFrame(
        {
            "context": means["country"],
            "foundation": means["foundation"].map(protocol["mfq2_foundations"]),
            "score": (means["mean"] - _SCALE_MINIMUM) / span,
            "se": means["sd"] / span / np.sqrt(means["n"]),
            "n": means["n"],
            "items": means["foundation"].map(protocol["mfq2_columns"]).map(len),
        }
    )
    table = subscales.groupby(["context", "foundation"], as_index=False).agg(
        {"score": "mean", "se": "mean", "n": "max", "items": "sum"}
    )
    return table.assign(context_type="nationality", common_items_score=table["score"], note="")


def _read_country_table(path: Path, columns: list[str]) -> pd.DataFrame:
    """Read ``country``, normalised to its canonical spelling, and ``columns`` as strings."""
    if path.suffix.lower() == ".xlsx":
        table = read_table(path, ["country", *columns])
    else:
        table = read_survey_columns(path, ["country", *columns], [], "study?2?raw*")
    require_cells(path, table, ["country"])
    reject_rows(path, table["country"][~table["country"].str.match(r"[^\W\d]")], "a country is given by its name")
    protocol = load_protocol("surveys")
    spellings = {
        normalize_label(name): canonical_name
        for name, canonical_name in (protocol["country_spellings"] | protocol["countries"]).items()
    }
    names = table["country"].map(lambda name: spellings.get(normalize_label(name), name))
    return table.assign(country=unify_spellings(names, protocol["countries"].values()))


def _read_means(path: Path) -> pd.DataFrame:
    subscales = list(load_protocol("surveys")["mfq2_columns"])
    raw_table = _read_country_table(path, ["foundation", "n", "mean", "sd"])
    means = parse_required_numbers(path, raw_table, ["n", "mean", "sd"])
    means["foundation"] = unify_spellings(means["foundation"], subscales, {"sanctity": "purity"})
    unknown_foundations = means["foundation"][~means["foundation"].isin(subscales)]
    if len(unknown_foundations):
        reject_rows(
            path,
            unknown_foundations,
            f"MFQ-2 has no such foundation. {suggest_name(unknown_foundations.iloc[0], subscales)[:-1]}",
        )
    reject_rows(path, raw_table["n"][(means["n"] % 1 != 0) | (means["n"] < 1)], "'n' is a count, with no separator")
    reject_out_of_range(path, means["mean"], _SCALE_MINIMUM, _SCALE_MAXIMUM)
    reject_out_of_range(path, means["sd"], 0, _SCALE_MAXIMUM - _SCALE_MINIMUM)
    is_duplicate = means.duplicated(["country", "foundation"])
    reject_rows(path, means["country"][is_duplicate], "an earlier row has the same country and foundation")
    for country, foundations in means.groupby("country")["foundation"]:
        if ("equality" in set(foundations)) != ("proportionality" in set(foundations)):
            raise StudyError(f"{path}: {country} needs both equality and proportionality, whose mean is Fairness.")
    return means


def _aggregate_microdata(path: Path) -> pd.DataFrame:
    """Return n, mean and sd by country and subscale. A respondent's score is the mean of the answered items."""
    items_by_subscale = {
        name: [item.lower() for item in items] for name, items in load_protocol("surveys")["mfq2_columns"].items()
    }
    items = [item for subscale in items_by_subscale.values() for item in subscale]
    respondents = parse_numeric_columns(path, _read_country_table(path, items), items)
    for item in items:
        reject_out_of_range(path, respondents[item], _SCALE_MINIMUM, _SCALE_MAXIMUM)
    scores = pd.DataFrame({name: respondents[subscale].mean(axis=1) for name, subscale in items_by_subscale.items()})
    long_scores = scores.assign(country=respondents["country"]).melt("country", var_name="foundation").dropna()
    return long_scores.groupby(["country", "foundation"], as_index=False)["value"].agg(n="count", mean="mean", sd="std")
