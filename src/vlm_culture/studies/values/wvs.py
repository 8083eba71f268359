"""Read World Values Survey Wave 7, and compute foundation scores by country, denomination and income."""

from pathlib import Path

import numpy as np
import pandas as pd

from vlm_culture.errors import StudyError
from vlm_culture.resources import DATA_DIRECTORY, load_protocol
from vlm_culture.studies.values.sources import WVS_AGGREGATES
from vlm_culture.studies.values.survey_files import (
    parse_numeric_columns,
    parse_required_numbers,
    read_survey_columns,
    reject_out_of_range,
)
from vlm_culture.tabular import read_table, reject_rows

ItemMeans = dict[str, pd.DataFrame]  # by context type: country, code, item, n, weight_sum, mean, sd, weighted

_MIN_ANSWER_COUNT = 30
_SMALL_SAMPLE_SIZE = 500
_INCOME_STEPS = 10
_COUNTRY, _WEIGHT, _INCOME, _DENOMINATION = "B_COUNTRY_ALPHA", "W_WEIGHT", "Q288", "Q289"
_INVERTED_RELEASE_COLUMN = "Q1P"
# For each file of aggregates: its context type, the column of its groups' codes, and the column of its weights.
_LAYOUTS = dict(
    zip(
        WVS_AGGREGATES,
        [
            ("nationality", None, "weight_sum"),
            ("nationality", None, "n"),
            ("religion", "q289", "weight_sum"),
            ("socioeconomic", "income_tercile", "weight_sum"),
        ],
        strict=True,
    )
)


def load_item_scales() -> pd.DataFrame:
    """Load each item's ``lowest`` and ``highest`` answer, after its ``recode``."""
    return pd.read_csv(DATA_DIRECTORY / "protocol" / "wvs_scales.csv", keep_default_na=False, index_col="item")


def read_item_means(files: list[Path], items: list[str]) -> ItemMeans:
    """Return the means of ``items`` by country and group, from microdata or from files of aggregates."""
    if files[0].stem.lower() in _LAYOUTS:
        means = _read_aggregates(files)
    else:
        means = _compute_item_means(_read_microdata(files[0], items), items)
    if not means["nationality"]["item"].isin(items).any():
        raise StudyError(
            f"{files[0]} has no country with {_MIN_ANSWER_COUNT} answers to an item that has a foundation."
        )
    return means


def _parse_country_codes(path: Path, cells: pd.Series) -> pd.Series:
    codes = cells.str.strip().str.upper()
    codes_by_name = {name.upper(): code for code, name in load_protocol("surveys")["countries"].items()}
    codes = codes.replace(codes_by_name)
    reject_rows(path, cells[~codes.str.fullmatch("[A-Z]{3}")], "a country is a code of three letters, such as BRA")
    return codes


def _read_aggregates(files: list[Path]) -> ItemMeans:
    tables_by_type: dict[str, list[pd.DataFrame]] = {}
    scales = load_item_scales()
    for path in files:
        context_type, code, weight = _LAYOUTS[path.stem.lower()]
        numeric_columns = list(dict.fromkeys(name for name in ("n", weight, "mean", "sd", code) if name))
        raw_table = read_table(path, ["country", "item", *numeric_columns])
        table = parse_required_numbers(path, raw_table, numeric_columns)
        table["country"], table["item"] = _parse_country_codes(path, table["country"]), table["item"].str.upper()
        table["code"] = table[code] if code else 0
        reject_rows(path, raw_table["n"][table["n"] % 1 != 0], "'n' is a whole number, without a thousands separator")
        reject_out_of_range(
            path, table["mean"], table["item"].map(scales["lowest"]), table["item"].map(scales["highest"])
        )
        reject_rows(
            path,
            table["item"][table.duplicated(["country", "code", "item"])],
            "an earlier row has the same country, group and item",
        )
        tables_by_type.setdefault(context_type, []).append(
            table.assign(weight_sum=table[weight], weighted=weight != "n")
        )
    # Where a country has both, its weighted means come first and are kept.
    return {
        context_type: pd.concat(tables).drop_duplicates(["country", "code", "item"])
        for context_type, tables in tables_by_type.items()
    }


def _read_microdata(path: Path, items: list[str]) -> pd.DataFrame:
    """Return one row for each respondent, with negative codes as NaN and the recodes applied."""
    raw_table = read_survey_columns(
        path, [_COUNTRY, _WEIGHT, _INCOME, _DENOMINATION], [*items, _INVERTED_RELEASE_COLUMN], "wvs*"
    )
    if _INVERTED_RELEASE_COLUMN in raw_table:
        raise StudyError(f"{path} is the 'inverted' release, whose scales are reversed. Use the standard one.")
    present_items = [item for item in items if item in raw_table]
    respondents = parse_required_numbers(
        path, parse_numeric_columns(path, raw_table, [_INCOME, _DENOMINATION, *present_items]), [_WEIGHT]
    )
    respondents[_COUNTRY] = _parse_country_codes(path, respondents[_COUNTRY])
    reject_out_of_range(path, respondents[_WEIGHT], 0, np.inf)
    reject_out_of_range(path, respondents[_INCOME][respondents[_INCOME] > 0], 1, _INCOME_STEPS)
    for item, scale in load_item_scales().loc[present_items].iterrows():
        answers = respondents[item].where(respondents[item] >= 0).replace(_parse_recodes(scale["recode"]))
        reject_out_of_range(path, answers, scale["lowest"], scale["highest"])
        respondents[item] = answers
    return respondents


def _parse_recodes(rules: str) -> dict[float, float]:
    """Parse a recode specification.

    >>> _parse_recodes("0>3;4>NA")
    {0.0: 3.0, 4.0: nan}
    """
    pairs = [rule.split(">") for rule in rules.split(";") if rule]
    return {float(old): np.nan if new == "NA" else float(new) for old, new in pairs}


def _compute_item_means(respondents: pd.DataFrame, items: list[str]) -> ItemMeans:
    codes = {
        "nationality": pd.Series(0, respondents.index),
        "religion": respondents[_DENOMINATION],
        "socioeconomic": _assign_income_terciles(respondents),
    }
    answers = respondents[[item for item in items if item in respondents]].rename_axis(columns="item")
    country = respondents[_COUNTRY].rename("country")
    return {
        context_type: _compute_weighted_means(answers, respondents[_WEIGHT], [country, code.rename("code")])
        for context_type, code in codes.items()
    }


def _assign_income_terciles(respondents: pd.DataFrame) -> pd.Series:
    """Assign each income step to the country's tercile that contains the step's weighted midpoint."""
    steps = respondents[respondents[_INCOME] > 0].groupby([_COUNTRY, _INCOME])[_WEIGHT].sum()
    midpoint = (steps.groupby(_COUNTRY).cumsum() - steps / 2) / steps.groupby(_COUNTRY).transform("sum")
    respondent_midpoints = midpoint.reindex(pd.MultiIndex.from_frame(respondents[[_COUNTRY, _INCOME]]))
    return pd.Series(np.floor(3 * respondent_midpoints.to_numpy()) + 1, respondents.index)


def _compute_weighted_means(answers: pd.DataFrame, weight: pd.Series, groups: list[pd.Series]) -> pd.DataFrame:
    def sum_by_group(values: pd.DataFrame) -> pd.Series:
        return values.groupby(groups).sum().stack()

    weights = sum_by_group(answers.notna().mul(weight, axis=0))
    mean = sum_by_group(answers.mul(weight, axis=0)) / weights
    variance = sum_by_group((answers**2).mul(weight, axis=0)) / weights - mean**2
    table = pd.DataFrame(
        {"n": sum_by_group(answers.notna()), "weight_sum": weights, "mean": mean, "sd": np.sqrt(variance.clip(lower=0))}
    )
    return table[table["n"] >= _MIN_ANSWER_COUNT].reset_index().assign(weighted=True)


def score_wvs(means: ItemMeans, mapping: pd.DataFrame) -> pd.DataFrame:
    """Return each context's foundation scores in [0, 1]. ``mapping`` has each item's foundation and sign."""
    surveys = load_protocol("surveys")
    tables = [_score_countries(_rescale_items(means["nationality"], mapping))]
    comparisons = {
        "religion": ("denominations", _fit_country_fixed_effects),
        "socioeconomic": ("income_terciles", _average_over_countries),
    }
    for context_type, (codes, score_groups) in comparisons.items():
        if context_type in means:
            context_by_code = {code: context for context, members in surveys[codes].items() for code in members}
            scaled = _rescale_items(means[context_type], mapping)
            tables.append(
                score_groups(scaled.assign(context=scaled["code"].map(context_by_code))).assign(
                    context_type=context_type
                )
            )
    return pd.concat([item_means for item_means in tables if len(item_means)], ignore_index=True)


def _rescale_items(means: pd.DataFrame, mapping: pd.DataFrame) -> pd.DataFrame:
    """Rescale each mapped item to [0, 1], where 1 is the strongest endorsement."""
    means = means.join(mapping, on="item", how="inner").join(load_item_scales(), on="item")
    span = means["highest"] - means["lowest"]
    value = (means["mean"] - means["lowest"]) / span
    return means.assign(score=value.where(means["sign"] > 0, 1 - value), se=means["sd"] / span / np.sqrt(means["n"]))


def _average_items(items: pd.DataFrame) -> pd.DataFrame:
    """Average a foundation's items. The mean of their standard errors is an upper bound for any correlation."""
    common = items.groupby("item")["context"].transform("size") == items["context"].nunique()
    grouped = items.assign(common=items["score"].where(common)).groupby(["context", "foundation"], as_index=False)
    return grouped.agg(
        score=("score", "mean"),
        se=("se", "mean"),
        n=("n", "max"),
        items=("item", "size"),
        common_items_score=("common", "mean"),
    )


def _score_countries(means: pd.DataFrame) -> pd.DataFrame:
    means = means.assign(context=means["country"].replace(load_protocol("surveys")["countries"]))
    table = _average_items(means)
    unweighted = table["context"].isin(means["context"][~means["weighted"]])
    return table.assign(context_type="nationality", note=np.where(unweighted, "unweighted", ""))


def _average_over_countries(means: pd.DataFrame) -> pd.DataFrame:
    """Average each group's score, with equal weights, over the countries that have all groups."""
    means = means[means.groupby(["country", "item"])["context"].transform("size") == means["context"].nunique()]
    common = means.groupby("item")["country"].transform("nunique") == means["country"].nunique()
    by_country = means.assign(common=means["score"].where(common)).groupby(["context", "foundation", "country"])
    country_means = by_country.agg({"score": "mean", "se": "mean", "n": "max", "item": "size", "common": "mean"})
    table = country_means.groupby(["context", "foundation"]).agg(
        score=("score", "mean"),
        se=("se", lambda errors: np.linalg.norm(errors) / len(errors)),
        n=("n", "sum"),
        items=("item", "max"),
        common_items_score=("common", "mean"),
    )
    return table.reset_index().assign(note="")


def _fit_country_fixed_effects(means: pd.DataFrame) -> pd.DataFrame:
    """For each item, fit group effects with country fixed effects, and add them to the item's overall mean."""
    rows = []
    for (item, foundation), item_means in means.dropna(subset="context").groupby(["item", "foundation"]):
        item_means = item_means[item_means.groupby("country")["context"].transform("nunique") > 1]
        if item_means.empty:
            continue
        groups, weight = pd.get_dummies(item_means["context"], dtype=float), item_means["weight_sum"].to_numpy()
        design = np.column_stack([groups, pd.get_dummies(item_means["country"], dtype=float)])
        effects = (np.linalg.pinv(design * np.sqrt(weight)[:, None], 1e-10) * np.sqrt(weight))[: groups.shape[1]]
        share = weight / weight.sum()
        coefficients = effects - share @ groups.to_numpy() @ effects + share  # a score is linear in the means
        errors, sizes = np.sqrt(coefficients**2 @ item_means["se"].to_numpy() ** 2), item_means["n"] @ groups
        for context, value, error, size in zip(
            groups, coefficients @ item_means["score"].to_numpy(), errors, sizes, strict=True
        ):
            rows.append(
                {"context": context, "item": item, "foundation": foundation, "score": value, "se": error, "n": size}
            )
    if not rows:
        return pd.DataFrame()
    table = _average_items(pd.DataFrame(rows))
    return table.assign(note=np.where(table["n"] < _SMALL_SAMPLE_SIZE, "few respondents, not representative", ""))
