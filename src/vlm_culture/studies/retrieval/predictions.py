"""Top-1 predictions against each candidate list, as Scores that take one bit per country."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from vlm_culture.errors import Unavailable
from vlm_culture.measures.intervals import compute_proportion_interval
from vlm_culture.result import Provenance
from vlm_culture.scores import ChunkedValues, Scores
from vlm_culture.studies.retrieval.settings import NEUTRAL, RetrievalSettings

RUN_COLUMNS = ["model", "dataset"]
CELL_COLUMNS = [*RUN_COLUMNS, "attribute", "group"]
_RACE_LABELLED_SOURCES = ("fairface", "social-counterfactuals", "cultural-counterfactuals", "composites")


@dataclass(frozen=True)
class GroupPredictions:
    """One group's images against one candidate list.

    ``indicators`` has the top-1 indicators of Scores, as an images x countries array for each of ``attributes``.
    """

    group: str
    attributes: list[str]
    countries: list[str]
    rows: np.ndarray
    cluster_ids: np.ndarray
    indicators: list[sparse.csr_array]

    @cached_property
    def stacked_indicators(self) -> sparse.csr_array:
        """``indicators`` side by side: one column for each attribute and country."""
        return sparse.csr_array(sparse.hstack(self.indicators, format="csr"))

    def compute_shares(self) -> np.ndarray:
        """Return the fraction of the images that retrieve each country, as attributes x countries."""
        return np.array([indicators.sum(axis=0) for indicators in self.indicators]) / len(self.rows)

    def create_key_columns(self) -> dict[str, Any]:
        """Return the table columns that identify each column of ``stacked_indicators``."""
        return {
            "attribute": np.repeat(self.attributes, len(self.countries)),
            "group": self.group,
            "country": self.countries * len(self.attributes),
            "n": len(self.rows),
        }

    def estimate_shares(self, mask: np.ndarray | None = None, weights: np.ndarray | None = None) -> pd.DataFrame:
        """Return R@C with its confidence interval, over the images in ``mask`` or with ``weights``."""
        indicators, cluster_ids = self.stacked_indicators, self.cluster_ids
        if mask is not None:
            indicators, cluster_ids = indicators[mask], cluster_ids[mask]
        share = compute_proportion_interval(indicators, cluster_ids, weights)
        return pd.DataFrame(self.create_key_columns() | share.to_columns("percent", 100) | {"n": len(cluster_ids)})


@dataclass(frozen=True)
class CountryPredictions:
    """One model on one dataset, with every image ranked against every group's candidates and against all countries.

    ``scores`` is over all countries, and ``group_scores`` over each group's candidates. Their values are 1 for each
    country with the maximum score and 0 otherwise. Their templates have the columns 'attribute' and 'wording'.
    """

    scores: Scores
    group_scores: dict[str, Scores]

    @property
    def model(self) -> str:
        return self.scores.model

    @property
    def dataset(self) -> str:
        return self.scores.dataset

    @property
    def provenance(self) -> Provenance:
        return self.scores.provenance

    @property
    def candidates(self) -> dict[str, list[str]]:
        """The candidate countries of each group that has images."""
        return {group: scores.answers for group, scores in self.group_scores.items()}

    @property
    def has_distinct_candidates(self) -> bool:
        return len({frozenset(countries) for countries in self.candidates.values()}) > 1

    @cached_property
    def group_codes(self) -> np.ndarray:
        """Each image's index into ``group_scores``, or -1 if it has no group."""
        return pd.Index(list(self.group_scores)).get_indexer(self.scores.labels["group"])

    @property
    def group_masks(self) -> dict[str, np.ndarray]:
        return {group: self.group_codes == code for code, group in enumerate(self.group_scores)}

    @property
    def has_group(self) -> np.ndarray:
        return self.group_codes >= 0

    @property
    def min_group_cluster_count(self) -> int:
        return min((self.count_clusters(mask) for mask in self.group_masks.values()), default=0)

    def count_clusters(self, mask: np.ndarray) -> int:
        return len(np.unique(self.scores.units[mask]))

    def iterate_groups(
        self, attributes: Sequence[str], *, template: str | None = None, use_all_countries: bool = False
    ) -> Iterator[GroupPredictions]:
        """Yield each group against its own candidates, or against all countries."""
        for group, mask in self.group_masks.items():
            scores = self.scores if use_all_countries else self.group_scores[group]
            yield self._select_group(scores, group, mask, attributes, template)

    def iterate_body_types(self, body_types: Sequence[str]) -> Iterator[GroupPredictions]:
        """Yield each body type's images against all countries, under that body type's prompts."""
        for body_type in body_types:
            mask = (self.scores.labels["body"] == body_type).to_numpy()
            if mask.any():
                yield self._select_group(self.scores, body_type, mask, [body_type])

    def pool_groups(self, attributes: Sequence[str]) -> GroupPredictions:
        """Return every image that has a group, against all countries."""
        return self._select_group(self.scores, "", self.has_group, attributes)

    def _select_group(
        self, scores: Scores, group: str, mask: np.ndarray, attributes: Sequence[str], template: str | None = None
    ) -> GroupPredictions:
        """Select the images in ``mask`` under ``template``, which defaults to the first."""
        selection = scores.select(images=mask, wording=template or scores.templates["wording"].iloc[0])
        by_attribute = dict(zip(selection.templates["attribute"], selection.top1_indicators, strict=True))
        indicators = [by_attribute[attribute] for attribute in attributes]
        rows = np.flatnonzero(mask)
        return GroupPredictions(group, list(attributes), scores.answers, rows, self.scores.units[rows], indicators)


def predict_countries(scores: Scores, settings: RetrievalSettings) -> CountryPredictions:
    """Reduce a country probe's Scores to its top-1 predictions, in a single pass over the images.

    Parameters
    ----------
    scores
        Scores over ``settings.all_countries``, with the label column 'group'.
    settings
        The source of each group's candidate countries.

    Returns
    -------
    CountryPredictions
        Countries with equal maximum scores share an image, as in any Scores.
    """
    present_groups = set(scores.labels["group"].unique()) - {""}
    groups = [group for group in settings.groups if group in present_groups]
    groups += sorted(present_groups - set(settings.groups))
    candidates = {group: tuple(settings.get_candidates(group)) for group in groups}
    candidate_lists = dict.fromkeys([tuple(scores.answers), *candidates.values()])
    columns = {countries: pd.Index(scores.answers).get_indexer(list(countries)) for countries in candidate_lists}

    image_count, _, template_count = scores.shape
    bitmaps = {
        countries: np.empty((template_count, image_count, (len(countries) + 7) // 8), np.uint8)
        for countries in candidate_lists
    }
    for rows, values in scores.iterate_row_batches():
        for countries, bitmap in bitmaps.items():
            candidate_values = values[:, columns[countries]]
            is_maximum = candidate_values == candidate_values.max(axis=1, keepdims=True)
            bitmap[:, rows] = np.packbits(is_maximum, axis=1).transpose(2, 0, 1)

    attributes = (
        scores.templates["trait"].replace(settings.neutral, NEUTRAL) if "trait" in scores.templates else NEUTRAL
    )
    templates = pd.DataFrame({"attribute": attributes, "wording": scores.templates["wording"]})

    def create_top1_scores(countries: tuple[str, ...]) -> Scores:
        def unpack_templates(indices: Sequence[int]) -> Iterator[np.ndarray]:
            return (np.unpackbits(bitmaps[countries][index], axis=1, count=len(countries)) for index in indices)

        values = ChunkedValues((image_count, len(countries), template_count), unpack_templates)
        return Scores(
            values, labels=scores.labels, answers=countries, templates=templates, provenance=scores.provenance
        )

    group_scores = {group: create_top1_scores(countries) for group, countries in candidates.items()}
    return CountryPredictions(create_top1_scores(tuple(scores.answers)), group_scores)


def compute_changed_fraction(before: sparse.csr_array, after: sparse.csr_array) -> np.ndarray:
    """Return 1 for each image whose top-1 country changes and 0 for the others. A tie gives a fraction.

    >>> before, after = sparse.csr_array([[1, 0], [1, 0], [1, 0]]), sparse.csr_array([[1, 0], [0, 1], [0.5, 0.5]])
    >>> compute_changed_fraction(before, after).tolist()
    [0.0, 1.0, 0.5]
    """
    return abs(after - before).sum(axis=1) / 2


def get_group_noun(provenance: Provenance) -> str:
    """Return 'race' for the datasets whose groups are races, and 'group' for any other."""
    return (
        "race" if any(dataset.source.startswith(_RACE_LABELLED_SOURCES) for dataset in provenance.datasets) else "group"
    )


def tabulate_runs[RunData: (CountryPredictions, Scores)](
    runs: Sequence[RunData], build_frames: Callable[[RunData], Iterator[pd.DataFrame]], requirement: str
) -> pd.DataFrame:
    """Concatenate the frames of every model and dataset, with each run's rows grouped by 'attribute'.

    Raises Unavailable, naming ``requirement``, if ``build_frames`` yields nothing for every run.
    """
    if not runs:
        raise Unavailable("There are no scores to measure.")
    tables = []
    for run in runs:
        if frames := list(build_frames(run)):
            rows: pd.DataFrame = pd.concat(frames, ignore_index=True)
            if "attribute" in rows:
                rows = rows.iloc[np.argsort(pd.factorize(rows["attribute"])[0], kind="stable")]
            tables.append(rows.assign(model=run.model, dataset=run.dataset)[[*RUN_COLUMNS, *rows.columns]])
    if not tables:
        raise Unavailable(f"This needs {requirement}.")
    return pd.concat(tables, ignore_index=True)
