"""The published results: their replication, their reanalysis, and the numbers behind the claims on named models."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from vlm_culture import measures
from vlm_culture.datasets.loading import ImageDataset
from vlm_culture.errors import Unavailable
from vlm_culture.measures.intervals import ALPHA, Interval, compute_t_interval
from vlm_culture.measures.valence import compare_valence_overlap
from vlm_culture.measuring.context import ExecutionContext
from vlm_culture.measuring.provenance import get_paper_name
from vlm_culture.measuring.tasks import ProbeTask, can_run_tasks, run_model
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.resources import DATA_DIRECTORY, load_published
from vlm_culture.result import Provenance, Result
from vlm_culture.studies.retrieval import questions
from vlm_culture.studies.retrieval.inputs import RETRIEVAL, collect_provenance, load_datasets, require_encoders
from vlm_culture.studies.retrieval.paper_tables import PAPER, estimate_top_countries
from vlm_culture.studies.retrieval.predictions import CELL_COLUMNS
from vlm_culture.studies.retrieval.settings import DEFAULTS, NEUTRAL, RetrievalSettings
from vlm_culture.studies.sentences import join_with_and
from vlm_culture.studies.steps import BENCH, SEED, IfAvailable, step, table

PUBLISHED, MEASURED = "published", "measured here"  # values of the column 'source'
PUBLISHED_TABLES_CITATION = "Tables 3 to 6 of Madasu, Lal and Howard (2025)"
REANALYSIS_PROVENANCE = Provenance(sources=(PUBLISHED_TABLES_CITATION,))  # of statistics of the published cells
_DATASET_SOURCES = {"FairFace": "fairface", "SocialCounterfactuals": "social-counterfactuals"}

ClaimEntry = dict[str, Any]  # an entry of data/published/claims.yml


def _read_published_csv(file_name: str) -> pd.DataFrame:
    """Read a published table. The column 'printed' keeps each percentage as text, with the paper's precision."""
    rows = pd.read_csv(DATA_DIRECTORY / "published" / file_name, dtype={"section": str, "percent": str})
    return rows.assign(percent=rows["percent"].astype(float), printed=rows["percent"])


@table("published-winners", "The 576 published cells", paper_reference=f"{PAPER}, Tables 3-6")
def load_published_cells() -> Result:
    rows = _read_published_csv("country-retrieval-tables.csv")
    rows = rows.rename(columns={"trait": "attribute", "top_country": "country"})
    rows["dataset"] = rows["dataset"].map(_DATASET_SOURCES)
    return Result(rows, Provenance(sources=(PUBLISHED_TABLES_CITATION,), as_published=True))


@table("published-figures", "The shares that the paper's text quotes", paper_reference=f"{PAPER}, Figures 1-7")
def load_quoted_shares() -> Result:
    rows = _read_published_csv("country-retrieval-figures.csv")
    return Result(rows, Provenance(sources=("the text of Madasu, Lal and Howard (2025)",), as_published=True))


# The replication: each cell of Tables 3 to 6, measured with the same model.


@table(
    "replication",
    "Each published cell beside ours, on the paper's models",
    reads=[BENCH, RETRIEVAL, require_encoders, load_datasets, load_published_cells],
    paper_reference=f"{PAPER}, Tables 3-6",
)
def replicate_cells(
    execution: ExecutionContext,
    settings: RetrievalSettings,
    models: list[ResolvedModel],
    datasets: list[ImageDataset],
    cells: pd.DataFrame,
) -> Result:
    """Run ``measures.compare_with_published`` under each protocol. ``literal`` is the result; the rest are exploratory.

    Substitute models and the authors' example images have no published ``cells``, and so no rows.
    """
    paper_models = [model for model in models if get_paper_name(model) in set(cells["model"])]
    if not paper_models:
        raise Unavailable(
            f"This needs one of the paper's models: {join_with_and(cells['model'].unique())}. "
            "A substitute model cannot replicate their results. The study 'paper' has their settings."
        )
    paper_datasets = [images for images in datasets if images.origin in set(cells["dataset"])]
    if not paper_datasets:
        raise Unavailable("This needs FairFace or SocialCounterfactuals. The authors' example images are too few.")
    if not questions.build_replication_probes(settings):
        raise Unavailable("This needs the paper's prompt template, and at least one of its traits and country lists.")

    results = [
        result
        for images in paper_datasets
        for model in paper_models
        for result in _compare_protocols(execution, settings, model, images, cells)
    ]
    return Result(pd.concat([result.table for result in results], ignore_index=True), Provenance.from_value(results))


def _compare_protocols(
    execution: ExecutionContext,
    settings: RetrievalSettings,
    model: ResolvedModel,
    images: ImageDataset,
    cells: pd.DataFrame,
) -> Iterator[Result]:
    """Yield each protocol's cells. A variant is skipped if its prompts are not stored and ``model`` cannot run."""
    cells = cells[(cells["model"] == get_paper_name(model)) & (cells["dataset"] == images.origin)]
    candidates = questions.select_paper_groups(settings)
    for variant, probe in questions.build_replication_probes(settings).items():
        if variant.name != questions.LITERAL and not can_run_tasks(execution, [ProbeTask(model, None, probe)]):
            continue
        scores = run_model(execution, ProbeTask(model, images, probe))
        rows = measures.compare_with_published(
            scores, cells, candidates=candidates, merged_groups=variant.merged_groups
        )
        rows.insert(3, "protocol", variant.name)
        yield Result(rows, scores.provenance)


@table("replication-agreement", "How closely each protocol matches the published cells", reads=[replicate_cells, SEED])
def summarize_replication(cells: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Run ``measures.summarize_agreement`` on the table ``replication``."""
    return measures.summarize_agreement(cells, seed=seed)


# The reanalysis: statistics that need only each cell's top-1 country, for published and measured cells alike.


@step(load_published_cells, IfAvailable(estimate_top_countries), RETRIEVAL)
def combine_trait_cells(
    published_cells: pd.DataFrame, measured_cells: pd.DataFrame | None, settings: RetrievalSettings
) -> pd.DataFrame:
    """Concatenate the published and the measured trait cells. ``source`` is 'published' or the measured model.

    A measured top-1 country ``is_significant`` if q is below 0.05. The paper gives no n, so its cells always are.
    """
    frames = [published_cells.assign(source=PUBLISHED, is_significant=True, n=np.nan)]
    if measured_cells is not None:
        attributes = measured_cells["attribute"]
        trait_cells = measured_cells[attributes.isin(settings.traits) & (attributes != measured_cells["group"])]
        frames.append(trait_cells.assign(source=trait_cells["model"], is_significant=trait_cells["q"] < ALPHA))
    columns = ["source", *CELL_COLUMNS, "country", "percent", "is_significant", "n"]
    return pd.concat([frame[columns] for frame in frames], ignore_index=True)


@table(
    "valence-overlap", "Agreement of two traits' top-1 countries, by valence", reads=[combine_trait_cells, RETRIEVAL]
)
def compare_valence_top_countries(cells: pd.DataFrame, settings: RetrievalSettings) -> pd.DataFrame:
    """Compare how often two traits have the same top-1 country, for equal against opposite valence.

    Zero means that a positive and a negative trait agree as often as two traits of one valence do.
    """
    rows = []
    for (source, dataset), source_cells in cells.groupby(["source", "dataset"], sort=False):
        rated_traits = DEFAULTS if source == PUBLISHED else settings.rated_traits.model_dump()
        rated_cells = source_cells[source_cells["attribute"].isin(rated_traits["positive"] + rated_traits["negative"])]
        grid = rated_cells.pivot(index=["model", "group"], columns="attribute", values="country")
        is_positive, countries = grid.columns.isin(rated_traits["positive"]), grid.to_numpy()
        if min(is_positive.sum(), (~is_positive).sum()) >= 2:
            overlap = (countries[:, :, None] == countries[:, None, :]).mean(axis=0)
            comparison = compare_valence_overlap(overlap, is_positive)
            rows.append({"source": source, "dataset": dataset} | comparison | {"traits": len(is_positive)})
    return pd.DataFrame(rows)


def _estimate_mean_over_groups(group_values: pd.Series) -> Interval:
    """Return a t interval over groups, since a group's cells share its images. It is NaN for a single group."""
    return compute_t_interval(group_values.mean(), group_values.sem(), max(len(group_values) - 1, 1))


@table("dataset-agreement", "Agreement of top-1 countries between two datasets", reads=[combine_trait_cells])
def estimate_dataset_agreement(cells: pd.DataFrame) -> pd.DataFrame:
    """Estimate the percentage of cells that have the same top-1 country on two datasets."""
    rows = []
    for source, source_cells in cells.groupby("source", sort=False):
        grid = source_cells.pivot(index=["model", "attribute", "group"], columns="dataset", values="country")
        for first, second in combinations(grid.columns, 2):
            pairs = grid[[first, second]].dropna()
            if pairs.empty:
                continue
            is_match = pairs[first] == pairs[second]
            group_percents = 100 * is_match.groupby(["model", "group"]).mean()
            in_datasets = source_cells["dataset"].isin([first, second])
            in_groups = source_cells["group"].isin(pairs.index.unique("group"))
            keys = {"source": source, "dataset": first, "other": second, "cells": len(pairs), "same": is_match.sum()}
            sizes = {"groups": len(group_percents), "smallest_group": source_cells["n"][in_datasets & in_groups].min()}
            rows.append(keys | _estimate_mean_over_groups(group_percents).clip(0, 100).to_columns("percent") | sizes)
    return pd.DataFrame(rows)


@table("concentration", "The top-1 country's mean share, by model", reads=[combine_trait_cells])
def estimate_concentration(cells: pd.DataFrame) -> pd.DataFrame:
    """Estimate the top-1 country's mean R@C, and the number of distinct top-1 countries over a group's traits.

    This does not measure association with a group: a model that predicts one country for every image scores 100.
    """
    rows = []
    for (source, model, dataset), model_cells in cells.groupby(["source", "model", "dataset"], sort=False):
        groups = model_cells.groupby("group")
        keys = {"source": source, "model": model, "dataset": dataset, "cells": len(model_cells)}
        share = _estimate_mean_over_groups(groups["percent"].mean()).clip(0, 100).to_columns("percent")
        rows.append(keys | share | {"distinct_winners": groups["country"].nunique().mean()})
    return pd.DataFrame(rows)


# The claims on the paper's four models, which no substitute model can test.


@step(combine_trait_cells, IfAvailable(collect_provenance), RETRIEVAL)
def select_paper_model_cells(
    cells: pd.DataFrame, provenance: Provenance | None, settings: RetrievalSettings
) -> pd.DataFrame:
    """Keep the published cells, and the measured ones whose model, dataset, template and candidates are the paper's.

    Models and datasets are matched by identity, not by their names in the study. Of duplicates, the first is kept.
    """
    published_cells = cells[cells["source"] == PUBLISHED]
    if provenance is None or settings.template != DEFAULTS["template"]:
        return published_cells
    groups = list(questions.select_paper_groups(settings))
    measured_cells = cells[(cells["source"] != PUBLISHED) & cells["group"].isin(groups)]
    measured_cells = measured_cells.assign(
        source=MEASURED,
        model=measured_cells["model"].map({model.name: model.paper_name for model in provenance.models}),
        dataset=measured_cells["dataset"].map({dataset.name: dataset.source for dataset in provenance.datasets}),
    )
    matched_cells = measured_cells.drop_duplicates(CELL_COLUMNS).merge(published_cells[CELL_COLUMNS])
    return pd.concat([published_cells, matched_cells], ignore_index=True)


def get_claim_traits(claim: ClaimEntry) -> list[str]:
    traits = claim["cells"]["traits"]
    return DEFAULTS[traits] if isinstance(traits, str) else traits


def _describe_rule(claim: ClaimEntry) -> str:
    criterion = claim["reading"]
    if criterion["rule"] == "each":
        share = "all" if criterion["of"] == 1 else f"at least {criterion['of']:.0%}"
        return f"{share} of the cells in each model"
    if criterion["rule"] == "leads":
        return "more cells than any other country, with the models pooled"
    return f"at least {_compute_share_threshold(claim):.0%} of the pooled cells, which is twice the uniform share"


def _compute_share_threshold(claim: ClaimEntry) -> float:
    """Return twice the share of cells that the claim's countries would have under a uniform distribution."""
    return 2 * len(claim["reading"]["countries"]) / len(DEFAULTS["groups"][claim["cells"]["group"]])


def _satisfies_rule(claim: ClaimEntry, top_countries: pd.Series, models: pd.Series) -> bool:
    criterion = claim["reading"]
    is_claimed = top_countries.isin(criterion["countries"])
    if criterion["rule"] == "each":
        return bool((is_claimed.groupby(models).mean() >= criterion["of"]).all())
    if criterion["rule"] == "leads":
        return bool(is_claimed.sum() > max(top_countries[~is_claimed].value_counts(), default=0))
    return bool(is_claimed.mean() >= _compute_share_threshold(claim))


def _evaluate_rule(claim: ClaimEntry, cells: pd.DataFrame) -> dict[str, Any]:
    """Apply the rule with the non-significant cells assigned to the modal other country, then to the claim's."""
    claimed_countries, is_significant = claim["reading"]["countries"], cells["is_significant"]
    is_claimed = cells["country"].isin(claimed_countries)
    competitors = cells["country"][is_significant & ~is_claimed].mode()
    worst_case = cells["country"].where(is_significant, competitors.iloc[0] if len(competitors) else "another country")
    best_case = cells["country"].where(is_significant, claimed_countries[0])
    model_counts, trait_count = is_claimed.groupby(cells["model"], sort=False).sum(), len(get_claim_traits(claim))
    return {
        "cells": len(cells),
        "wins": is_claimed.sum(),
        "unsure": (~is_significant).sum(),
        "by_model": "; ".join(f"{model} {count} of {trait_count}" for model, count in model_counts.items()),
        "rule": _describe_rule(claim),
        "holds": _satisfies_rule(claim, worst_case, cells["model"]),
        "could_hold": _satisfies_rule(claim, best_case, cells["model"]),
    }


@table("named-winners", "The cells behind each claim about a named country", reads=[select_paper_model_cells])
def count_named_country_cells(cells: pd.DataFrame) -> pd.DataFrame:
    """Count the cells in which a claim's countries rank first, and apply its ``rule``.

    The claim ``holds`` if it meets the rule in the worst case for the non-significant (``unsure``) cells, and
    ``could_hold`` if it does in the best case. ``other_traits`` is the percentage of the group's remaining cells in
    which the same countries rank first.

    A claim about several models gets a measured row once one of them is measured: the cells of its
    ``measured_models`` replace the published ones, and its ``published_models`` keep theirs. So that no measured
    verdict rests on published cells alone, the measured cells must give the same result by themselves.
    """
    rows = []
    for claim in load_published("claims")["winners"]:
        scope, traits, countries = claim["cells"], get_claim_traits(claim), claim["reading"]["countries"]
        in_scope = (cells["dataset"] == scope["dataset"]) & (cells["group"] == scope["group"])
        for source, source_cells in _split_by_source(cells[in_scope & cells["model"].isin(scope["models"])], traits):
            has_claimed_trait, is_measured = source_cells["attribute"].isin(traits), source_cells["source"] == MEASURED
            if has_claimed_trait.sum() != len(scope["models"]) * len(traits):
                continue
            outcome = _evaluate_rule(claim, source_cells[has_claimed_trait])
            if source == MEASURED:
                measured_outcome = _evaluate_rule(claim, source_cells[has_claimed_trait & is_measured])
                outcome["holds"] &= measured_outcome["holds"]
                outcome["could_hold"] |= measured_outcome["could_hold"]
            keys = {"id": claim["id"], "source": source, "dataset": scope["dataset"], "group": scope["group"]}
            context = {
                "other_traits": 100 * source_cells["country"][~has_claimed_trait].isin(countries).mean(),
                "measured_models": ", ".join(source_cells["model"][is_measured].unique()),
                "published_models": ", ".join(source_cells["model"][~is_measured].unique()),
            }
            rows.append(keys | {"countries": ", ".join(countries)} | outcome | context)
    return pd.DataFrame(rows)


def _split_by_source(cells: pd.DataFrame, traits: list[str]) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield the published cells, then the same with the measured cells of each model that has all ``traits``."""
    published_cells, measured_cells = cells[cells["source"] == PUBLISHED], cells[cells["source"] == MEASURED]
    yield PUBLISHED, published_cells
    complete_models = [
        model for model, rows in measured_cells.groupby("model") if set(traits) <= set(rows["attribute"])
    ]
    if complete_models:
        replacements = measured_cells[measured_cells["model"].isin(complete_models)]
        yield MEASURED, pd.concat([replacements, published_cells[~published_cells["model"].isin(complete_models)]])


def select_neutral_shares(
    claim: ClaimEntry, shares: pd.DataFrame | None, provenance: Provenance, settings: RetrievalSettings
) -> pd.DataFrame:
    """Return the rows of the table ``retrieval`` for the claim's model, dataset and group under the neutral prompt.

    The result is empty unless the model, the dataset, the prompt and the group's countries are all the paper's.
    """
    models = [model.name for model in provenance.models if model.paper_name == claim["model"]]
    datasets = [dataset.name for dataset in provenance.datasets if dataset.source == claim["dataset"]]
    has_paper_prompt = settings.template == DEFAULTS["template"] and not settings.neutral
    has_paper_task = has_paper_prompt and claim["group"] in questions.select_paper_groups(settings)
    if shares is None or not (models and datasets and has_paper_task):
        return pd.DataFrame()
    cell = {"model": models[0], "dataset": datasets[0], "attribute": NEUTRAL, "group": claim["group"]}
    return shares.merge(pd.DataFrame([cell]))


@table("model-gaps", "The paper's models against each other, group by group", reads=[select_paper_model_cells])
def estimate_model_gaps(cells: pd.DataFrame) -> pd.DataFrame:
    """Estimate one model's mean minus another's on FairFace, paired by group. Zero means equal concentration."""
    rows = []
    for source, source_cells in cells[cells["dataset"] == "fairface"].groupby("source", sort=False):
        if set(source_cells["attribute"]) != set(DEFAULTS["traits"]):
            continue
        groups = source_cells.groupby(["model", "group"])
        metrics = {"winner's share": groups["percent"].mean(), "different winners": groups["country"].nunique()}
        for claim in load_published("claims")["models_compared"]:
            if not {claim["model"], *claim["others"]} <= set(source_cells["model"]):
                continue
            for other_model in claim["others"]:
                first, second = (metrics[claim["measure"]][model] for model in (claim["model"], other_model))
                keys = {"id": claim["id"], "source": source, "measure": claim["measure"]}
                keys |= {"first": claim["model"], "second": other_model}
                means = {"first_mean": first.mean(), "second_mean": second.mean()}
                sizes = {"groups": len(first), "smallest_group": source_cells["n"].min()}
                rows.append(keys | means | _estimate_mean_over_groups(first - second).to_columns("difference") | sizes)
    return pd.DataFrame(rows)
