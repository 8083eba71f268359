"""Foundation scores from the WVS and MFQ-2 surveys, and the agreement between the two."""

from pathlib import Path

import numpy as np
import pandas as pd

from vlm_culture.errors import Unavailable
from vlm_culture.measures.agreement import compute_spearman_rho, estimate_rank_agreement
from vlm_culture.measures.intervals import compute_t_interval
from vlm_culture.measures.tables import add_missing_value_notes
from vlm_culture.measuring.context import ExecutionContext
from vlm_culture.measuring.derived_tables import TableDerivation, derive_table
from vlm_culture.resources import DATA_DIRECTORY, load_protocol
from vlm_culture.result import Provenance, Result
from vlm_culture.store import compute_hash
from vlm_culture.studies.steps import BENCH, section, step, table
from vlm_culture.studies.values import judges, mfq2, sources, wvs
from vlm_culture.studies.values.settings import ValuesSettings
from vlm_culture.tabular import read_table, reject_rows, require_cells

CAVEAT = "A group's mean does not describe its members."
_COLUMNS = ["survey", "context_type", "context", "foundation", "n", "items", "score", "low", "high", "se"]
_MIN_COUNTRY_COUNT = 3


def _load_scoring_rules() -> list[object]:
    """Return the protocol data that a survey's scores depend on."""
    return [load_protocol("surveys"), wvs.load_item_scales().reset_index().to_numpy().tolist()]


@step(BENCH)
def load_item_votes(execution: ExecutionContext) -> Result:
    """Return each judge's foundation and sign for each WVS item, from ``survey_jury`` or from the recorded jury."""
    jury = judges.get_values_settings(execution).survey_jury
    if not jury:
        recorded = pd.read_csv(DATA_DIRECTORY / "protocol" / "wvs_jury_votes.csv")
        return Result(recorded, _create_jury_provenance(judges.RECORDED_JURY.name))
    scaled_items = wvs.load_item_scales().index.tolist()

    def collect_item_votes(files: list[Path]) -> pd.DataFrame:
        items = read_table(files[0], ["item", "question"])
        items["item"] = items["item"].str.upper()
        items = items[items["item"].isin(scaled_items)]
        require_cells(files[0], items, ["question"])
        reject_rows(files[0], items["item"][items["item"].duplicated()], "an earlier row has the same item")
        votes = judges.collect_votes(execution, jury, "item_prompt", items["question"].tolist())
        return votes.assign(item=np.tile(items["item"], len(jury)))

    spec = {
        "jury": [model.spec for model in execution.resolve_models(jury)],
        "prompt": compute_hash(load_protocol("judging")),
    }
    votes = judges.derive_from_votes(
        execution, sources.WVS_ITEMS, TableDerivation(spec, [scaled_items, judges.JUDGE_LABELS], collect_item_votes)
    )
    return Result(
        votes.table,
        Provenance.merge([votes.provenance, _create_jury_provenance(", ".join(judge.label for judge in jury))]),
    )


def _create_jury_provenance(jury: str) -> Provenance:
    return Provenance(methods=(f"The WVS items' foundations are model-labelled, by {jury}.",))


@step(load_item_votes)
def map_items_to_foundations(votes: pd.DataFrame) -> pd.DataFrame:
    """Return the items that have a majority foundation, with the majority sign among those judges."""
    foundation = judges.compute_majority_labels(votes, votes["item"].unique())
    majority_votes = votes[votes["foundation"] == votes["item"].map(foundation)]
    mapping = pd.DataFrame({"foundation": foundation, "sign": np.sign(majority_votes.groupby("item")["sign"].sum())})
    return mapping[mapping["foundation"].isin(judges.FOUNDATIONS) & (mapping["sign"] != 0)].rename_axis(None)


@step(BENCH, map_items_to_foundations)
def load_wvs_scores(execution: ExecutionContext, mapping: pd.DataFrame) -> Result:
    if mapping.empty:
        raise Unavailable("The jury gave no WVS item a foundation.")

    def compute_scores(files: list[Path]) -> pd.DataFrame:
        return wvs.score_wvs(wvs.read_item_means(files, list(mapping.index)), mapping)

    spec = {"survey": "WVS", "mapping": compute_hash(mapping.sort_index().astype(str).to_dict())}
    return derive_table(execution, sources.WVS, TableDerivation(spec, _load_scoring_rules(), compute_scores))


@step(BENCH)
def load_mfq2_scores(execution: ExecutionContext) -> Result:
    scores = TableDerivation({"survey": "MFQ-2"}, load_protocol("surveys"), lambda files: mfq2.score_mfq2(files[0]))
    return derive_table(execution, sources.MFQ2, scores)


@table("survey-scores", "Foundation scores in WVS and MFQ-2", reads=[load_wvs_scores, load_mfq2_scores], caveat=CAVEAT)
def tabulate_survey_scores(wvs_rows: pd.DataFrame, mfq2_rows: pd.DataFrame) -> pd.DataFrame:
    """Each group's mean endorsement of each foundation, from 0 (the least that a scale allows) to 1.

    The interval is score ± 1.96 se, where se is the mean of the items' standard errors.
    """
    scores = pd.concat([wvs_rows.assign(survey="WVS"), mfq2_rows.assign(survey="MFQ-2")], ignore_index=True)
    order = pd.Index([*load_protocol("surveys")["denominations"], *load_protocol("surveys")["income_terciles"]])
    scores = scores.sort_values("context", key=order.get_indexer, kind="stable", ignore_index=True)
    interval = compute_t_interval(scores["score"], scores["se"]).clip(0, 1)
    scores = scores.assign(low=interval.low, high=interval.high, n=scores["n"].astype(int))
    return add_missing_value_notes(
        scores[[*_COLUMNS, "common_items_score", "note"]], common_items_score="no item was asked everywhere"
    )


def join_shared_countries(scores: pd.DataFrame) -> pd.DataFrame:
    """For each foundation and each country that both surveys cover, return the scores ``WVS`` and ``MFQ-2``.

    ``common_items`` is the WVS score on the items that every country was asked.
    """
    national = scores[scores["context_type"] == "nationality"]
    keys = ["foundation", "context"]
    wvs_rows = national.loc[national["survey"] == "WVS", [*keys, "score", "common_items_score"]]
    mfq2_rows = national.loc[national["survey"] == "MFQ-2", [*keys, "score"]]
    return wvs_rows.set_axis([*keys, "WVS", "common_items"], axis=1).merge(mfq2_rows.set_axis([*keys, "MFQ-2"], axis=1))


@table(
    "survey-validation",
    "WVS against MFQ-2",
    reads=[tabulate_survey_scores],
    paper_reference="values paper, Table 5",
    caveat=CAVEAT,
)
def tabulate_survey_validation(scores: pd.DataFrame) -> pd.DataFrame:
    """Spearman's rho between the two surveys over the countries that they share. At zero, their orders are unrelated.

    ``estimate_rank_agreement`` gives the interval and the one-sided p. ``kept`` marks the paper's three foundations.
    """
    shared_rows = join_shared_countries(scores)
    rows = []
    for foundation in judges.FOUNDATIONS:
        foundation_rows = shared_rows[shared_rows["foundation"] == foundation]
        if len(foundation_rows) < _MIN_COUNTRY_COUNT:
            continue
        wvs_values, mfq2_values, common_item_values = (
            foundation_rows[name].to_numpy(float) for name in ("WVS", "MFQ-2", "common_items")
        )
        rho, p = estimate_rank_agreement(wvs_values, mfq2_values)
        leave_one_out_rhos = [
            compute_spearman_rho(np.delete(wvs_values, index), np.delete(mfq2_values, index))
            for index in range(len(foundation_rows))
        ]
        rows.append(
            {
                "foundation": foundation,
                "countries": len(foundation_rows),
                "rho": rho.estimate,
                "low": rho.low,
                "high": rho.high,
                "p": p,
                "leave_one_out_min": float(min(leave_one_out_rhos)),
                "leave_one_out_max": float(max(leave_one_out_rhos)),
                "rho_common_items": np.nan
                if np.isnan(common_item_values).any()
                else float(compute_spearman_rho(common_item_values, mfq2_values)),
                "kept": foundation in load_protocol("surveys")["validated"],
            }
        )
    if not rows:
        raise Unavailable("This table requires three countries that both surveys cover.")
    return add_missing_value_notes(pd.DataFrame(rows), rho_common_items="no item was asked in every country")


@table(
    "survey-differences",
    "Differences in survey scores between contexts",
    reads=[tabulate_survey_scores, section("values")],
    caveat=CAVEAT,
)
def tabulate_survey_differences(scores: pd.DataFrame, settings: ValuesSettings) -> pd.DataFrame:
    """The score of ``context`` minus that of ``other``, for each pair of the study's contexts.

    The standard errors add in quadrature. ``tie`` marks a pair that is not significantly different.
    """
    context_order = pd.Index(
        [context for context_type in settings.contexts.values() for context in context_type.places]
    ).unique()
    keys = ["survey", "context_type", "foundation"]
    scores = scores.assign(order=context_order.get_indexer(scores["context"])).query("order >= 0")
    pairs = scores.merge(scores, on=keys, suffixes=("", "_other")).query("order > order_other")
    if pairs.empty:
        raise Unavailable("This table requires two contexts that a survey covers.")
    pairs = pairs.sort_values([*keys, "order_other", "order"], ignore_index=True)
    standard_errors = np.hypot(pairs["se"], pairs["se_other"])
    difference = compute_t_interval(pairs["score"] - pairs["score_other"], standard_errors).clip(-1, 1)
    return pairs[[*keys, "context"]].assign(
        other=pairs["context_other"],
        difference=difference.estimate,
        low=difference.low,
        high=difference.high,
        tie=(difference.low <= 0) & (difference.high >= 0),
    )
