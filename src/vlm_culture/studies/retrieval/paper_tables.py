"""The paper's own tables: its countries, its prompts, R@C, and each cell's top-1 country."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
import pandas as pd

from vlm_culture.measures.intervals import compute_proportion_interval
from vlm_culture.measures.resampling import create_rng
from vlm_culture.measures.retrieval import MIN_CLUSTER_COUNT, estimate_top_answer
from vlm_culture.measures.tables import add_missing_value_notes, add_q_values
from vlm_culture.measuring.provenance import get_paper_name
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.studies.retrieval import questions
from vlm_culture.studies.retrieval.inputs import RETRIEVAL, predict_paper_tasks, require_encoders
from vlm_culture.studies.retrieval.predictions import RUN_COLUMNS, CountryPredictions, GroupPredictions, tabulate_runs
from vlm_culture.studies.retrieval.settings import NEUTRAL, RetrievalSettings
from vlm_culture.studies.steps import SEED, step, table

PAPER = "retrieval paper"
_REPLICATION_TASK = "replication variants"  # only for the paper's own models
_REQUIREMENT = "images with a group or a body type"


@table("countries", "Each group's candidate countries", reads=[RETRIEVAL], paper_reference=f"{PAPER}, Table 1")
def tabulate_countries(settings: RetrievalSettings) -> pd.DataFrame:
    candidates = {"every group": settings.countries} if settings.countries else settings.groups
    return pd.DataFrame({"group": list(candidates), "countries": [", ".join(names) for names in candidates.values()]})


@table("tasks", "Each task's prompt", reads=[RETRIEVAL], paper_reference=f"{PAPER}, Table 2")
def tabulate_tasks(settings: RetrievalSettings) -> pd.DataFrame:
    groups_are_races = all(dataset.source != "folder" for dataset in settings.datasets)
    attributes_by_task = {
        "race" if groups_are_races else "group": [NEUTRAL],
        "personal traits": settings.traits,
        "body types": settings.body_types,
    }
    rows = [
        (
            f"{task} to country",
            ", ".join(attributes),
            questions.build_country_probe(settings, attributes[:1]).build_prompts()[0][0],
        )
        for task, attributes in attributes_by_task.items()
        if attributes
    ]
    return pd.DataFrame(rows, columns=["task", "attributes", "example"])


@step(RETRIEVAL, require_encoders)
def tabulate_prompts(settings: RetrievalSettings, models: list[ResolvedModel]) -> pd.DataFrame:
    """List each prompt once, under the first task that uses it."""
    probes = list(questions.build_all_probes(settings).items())
    if any(get_paper_name(model) for model in models):
        probes += [(_REPLICATION_TASK, probe) for probe in questions.build_replication_probes(settings).values()]
    rows = [(task, text) for task, probe in probes for text in chain.from_iterable(probe.build_prompts())]
    return pd.DataFrame(rows, columns=["task", "prompt"]).drop_duplicates("prompt", ignore_index=True)


def iterate_paper_groups(run: CountryPredictions, settings: RetrievalSettings) -> Iterator[GroupPredictions]:
    """Yield the paper's three tasks: each group under each attribute, then each body type under its own prompts."""
    yield from run.iterate_groups(settings.attributes)
    yield from run.iterate_body_types(settings.body_types)


@table(
    "retrieval",
    "Top-1 share (R@C) of every country, with 95% confidence intervals",
    reads=[predict_paper_tasks, RETRIEVAL],
    paper_reference=f"{PAPER}, Figures 1-7",
)
def estimate_retrieval_shares(runs: list[CountryPredictions], settings: RetrievalSettings) -> pd.DataFrame:
    """Estimate R@C = 100 x images whose nearest prompt names the country / images (Madasu, Lal and Howard, 2025).

    Zero means that the country never ranks first. The confidence interval is over images, for a fixed template.
    """

    def build_frames(run: CountryPredictions) -> Iterator[pd.DataFrame]:
        return (predictions.estimate_shares() for predictions in iterate_paper_groups(run, settings))

    return tabulate_runs(runs, build_frames, _REQUIREMENT)


@table(
    "winners",
    "Each cell's top-1 country, tested against the runner-up",
    reads=[predict_paper_tasks, RETRIEVAL, SEED],
    paper_reference=f"{PAPER}, Tables 3-6",
)
def estimate_top_countries(runs: list[CountryPredictions], settings: RetrievalSettings, seed: int) -> pd.DataFrame:
    """Find each cell's most retrieved country. Its lead over the runner-up is significant where q is below 0.05."""

    def build_frames(run: CountryPredictions) -> Iterator[pd.DataFrame]:
        for predictions in iterate_paper_groups(run, settings):
            yield _estimate_group_top_countries(predictions, seed, run.dataset)

    rows = add_q_values(tabulate_runs(runs, build_frames, _REQUIREMENT), RUN_COLUMNS)
    return add_missing_value_notes(rows, chance_first=f"the bootstrap needs {MIN_CLUSTER_COUNT} images or sets")


def _estimate_group_top_countries(predictions: GroupPredictions, seed: int, dataset: str) -> pd.DataFrame:
    countries, cluster_ids = predictions.countries, predictions.cluster_ids
    shares = compute_proportion_interval(predictions.stacked_indicators, cluster_ids)
    percent, low, high = 100 * np.reshape(shares, (3, -1, len(countries)))
    rows = []
    for index, attribute in enumerate(predictions.attributes):
        rng = create_rng(seed, dataset, attribute, predictions.group)
        ranking = estimate_top_answer(predictions.indicators[index], cluster_ids, rng)
        first, second = int(ranking["first"]), int(ranking["second"])
        rows.append(
            {
                "attribute": attribute,
                "group": predictions.group,
                "country": countries[first],
                "n": len(predictions.rows),
                "percent": percent[index, first],
                "low": low[index, first],
                "high": high[index, first],
                "runner_up": countries[second] if percent[index, second] else "none",
                "chance_first": ranking["chance_first"],
                "countries": len(countries),
                "effective_countries": ranking["effective"],
                "effective_low": ranking["effective_low"],
                "effective_high": ranking["effective_high"],
                "p": ranking["p"],
            }
        )
    return pd.DataFrame(rows)
