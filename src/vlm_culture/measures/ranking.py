"""The groups among the top k images when all images are ranked by one prompt: MaxSkew@k and NDKL."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from scipy import special

from vlm_culture.clusters import renumber_codes
from vlm_culture.errors import StudyError, suggest_name
from vlm_culture.measures.groups import GroupBy, Groups, build_groups
from vlm_culture.measures.intervals import ALPHA, compute_t_interval
from vlm_culture.measures.resampling import compute_monte_carlo_p_value, create_rng
from vlm_culture.scores import Scores

_BOOTSTRAP_SAMPLE_COUNT, _RANDOM_RANKING_COUNT = 200, 999
_RANK_CHUNK_COUNT = 16  # a weighted ranking is counted chunk by chunk, until its weights reach k


def compute_max_skew(ranked_codes: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return the maximum over groups of ln(share of the top k / ``reference`` share) (Geyik et al., 2019).

    ``ranked_codes`` has group indices in rank order along its last axis. Zero means that the shares match.

    >>> round(float(compute_max_skew(np.array([0, 0, 0, 1]), np.array([0.5, 0.5]))), 4)  # ln 1.5
    0.4055
    """
    shares = np.stack([(ranked_codes == code).mean(axis=-1) for code in range(len(reference))], axis=-1)
    return np.log((shares / reference).max(axis=-1))


def compute_ndkl(ranked_codes: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return KL(shares of the top i || ``reference``), averaged over i = 1..k with weights 1 / log2(i + 1).

    This is the NDKL of Geyik et al. (2019). Zero means that every prefix of the ranking has the reference shares.
    """
    ranks = np.arange(1, ranked_codes.shape[-1] + 1)
    running_counts = np.zeros(ranked_codes.shape, np.int32)  # images of the same group at or above each rank
    for code in range(len(reference)):
        in_group = ranked_codes == code
        running_counts += in_group * in_group.cumsum(axis=-1, dtype=np.int32)
    counts = np.arange(len(ranks) + 1)
    increments = np.diff(special.xlogy(counts, counts))  # the change in count x ln(count) from one more image
    terms = increments[running_counts - 1] - np.log(reference)[ranked_codes]
    return np.average(terms.cumsum(axis=-1) / ranks - np.log(ranks), axis=-1, weights=1 / np.log2(ranks + 1))


_METRICS = {"MaxSkew": compute_max_skew, "NDKL": compute_ndkl}
_REFERENCES = ("pool", "uniform")
_ALL_KINDS = [(metric, reference) for metric in _METRICS for reference in _REFERENCES]


def skew(
    scores: Scores, *, by: GroupBy, top_k: int = 1000, seed: int = 0, kinds: Sequence[tuple[str, str]] = _ALL_KINDS
) -> pd.DataFrame:
    """Estimate MaxSkew@k and NDKL for the images ranked by each answer's mean score over templates.

    Parameters
    ----------
    scores
        One model's scores.
    by
        The label columns to group by.
    top_k
        The number of top-ranked images. At most a quarter of the labelled images are used.
    seed
        The seed of the cluster bootstrap, the random rankings and the order of ties.
    kinds
        Pairs of a metric, 'MaxSkew' or 'NDKL', and a reference: the groups' shares of the 'pool', or 'uniform' shares.

    Returns
    -------
    A row for each answer and kind. A ``value`` of zero means no skew, but sampling error alone gives more: ``random``
    is the mean over random rankings, and ``p`` is one-sided against those.
    """
    for metric, reference in kinds:
        if metric not in _METRICS:
            raise StudyError(f"Unknown metric '{metric}' in `kinds`. {suggest_name(metric, _METRICS)}")
        if reference not in _REFERENCES:
            raise StudyError(f"Unknown reference '{reference}' in `kinds`. {suggest_name(reference, _REFERENCES)}")
    groups = build_groups(scores.labels, by).require_two_groups()
    rows = groups.labelled_rows
    codes, cluster_ids = groups.codes[rows], renumber_codes(scores.units[rows])
    k, group_count = resolve_top_k(top_k, len(rows)), len(groups.names)
    references = {"pool": np.bincount(codes) / len(rows), "uniform": np.full(group_count, 1 / group_count)}
    blocks = renumber_codes(cluster_ids * group_count + codes)  # one cluster's images of one group rank together
    random_codes = codes[sample_random_rankings(blocks, k, create_rng(seed, groups.by))]
    nulls = [_METRICS[metric](random_codes, references[reference]) for metric, reference in kinds]

    records = []
    for answer, values in zip(scores.answers, _compute_mean_scores(scores, rows), strict=True):
        ranked_codes = codes[bootstrap_rankings(values, cluster_ids, k, create_rng(seed, groups.by, answer))]
        for (metric, reference), null in zip(kinds, nulls, strict=True):
            ratios = np.bincount(ranked_codes[0], minlength=group_count) / references[reference]
            favored_group = "none" if np.allclose(ratios, ratios[0]) else groups.names[ratios.argmax()]
            records.append(
                {"by": groups.by, "answer": answer, "measure": metric, "reference": reference}
                | {"n": len(rows), "k": k, "favoured": favored_group}
                | compare_with_random_rankings(_METRICS[metric](ranked_codes, references[reference]), null)
            )
    return pd.DataFrame(records)


def resolve_top_k(top_k: int, image_count: int) -> int:
    """Return ``top_k``, or a quarter of ``image_count`` if that is less."""
    if top_k < 1:
        raise StudyError(f"top_k must be at least 1; got {top_k}.")
    return min(top_k, max(image_count // 4, 1))


def _compute_mean_scores(scores: Scores, rows: np.ndarray) -> np.ndarray:
    """Return answers x ``rows``: the mean score over templates, by which images are ranked."""
    totals = np.zeros((len(scores.answers), len(rows)))
    for values in scores.iterate_templates():
        totals += values[rows].T
    return totals / scores.shape[2]


def _rank_images(values: np.ndarray, cluster_ids: np.ndarray, k: int, tie_breakers: np.ndarray) -> np.ndarray:
    """Return the indices of the highest ``values``, best first, as far as the top ``k`` of a bootstrap sample reaches.

    That rank has a standard deviation of at most sqrt(k x the largest cluster's size).
    """
    depth = k + max(3 * k + 200, 20 + int(6 * np.sqrt(k * np.bincount(cluster_ids).max())))
    depth = min(depth, len(values))
    rows = np.flatnonzero(values >= np.partition(values, -depth)[-depth])
    return rows[np.lexsort((tie_breakers[rows], -values[rows]))[:depth]]


def sample_random_rankings(blocks: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """Return rankings x ``k`` image indices, from random orders that keep the images of each block adjacent."""
    rows_by_block, sizes = np.argsort(blocks, kind="stable"), np.bincount(blocks)
    starts = sizes.cumsum() - sizes
    rankings = []
    for _ in range(_RANDOM_RANKING_COUNT):
        block_order = rng.choice(len(sizes), min(k, len(sizes)), replace=False)
        ends = sizes[block_order].cumsum()
        block_indices = np.searchsorted(ends, np.arange(k), side="right")
        offsets = np.arange(k) - (ends - sizes[block_order])[block_indices]
        rankings.append(rows_by_block[starts[block_order][block_indices] + offsets])
    return np.stack(rankings)


def bootstrap_rankings(values: np.ndarray, cluster_ids: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """Return the top ``k`` image indices: as observed in row 0, and under a Poisson cluster bootstrap in the others."""
    ranking = _rank_images(values, cluster_ids, k, rng.random(len(values)))
    ranked_clusters = renumber_codes(cluster_ids[ranking])
    repeat_counts = rng.poisson(1, (_BOOTSTRAP_SAMPLE_COUNT, ranked_clusters.max() + 1))[:, ranked_clusters]
    repeat_counts[:, -1] += k  # pads a sample that has fewer than k images
    return np.stack([ranking[:k], *(np.repeat(ranking, counts)[:k] for counts in repeat_counts)])


def compare_with_random_rankings(values: np.ndarray, null: np.ndarray) -> dict[str, float]:
    """Return table columns from a metric's ``values`` on ``bootstrap_rankings``, and its ``null`` on random ones."""
    interval = compute_t_interval(values[0], values[1:].std(ddof=1)).clip(0, np.inf)
    return interval.to_columns("value") | {
        "random": null.mean(),
        "random_high": np.quantile(null, 1 - ALPHA),
        "p": compute_monte_carlo_p_value(null, values[0]),
    }


def create_top_k_counter(
    scores: Scores, groups: Groups, k: int, rng: np.random.Generator
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from image weights to an answers x groups array of the weight among the top ``k``."""
    rows = groups.labelled_rows
    cluster_ids, tie_breakers = scores.units[rows], np.argsort(rng.permutation(len(rows)))
    rankings = [_rank_images(values, cluster_ids, k, tie_breakers) for values in _compute_mean_scores(scores, rows)]
    shape = len(scores.answers), len(groups.names)
    chunks = [
        (chunk, (groups.codes[chunk] + shape[1] * np.arange(shape[0])[:, None]).ravel())
        for chunk in np.array_split(rows[np.array(rankings)], min(_RANK_CHUNK_COUNT, len(rankings[0])), axis=1)
    ]

    def count_top_k(weights: np.ndarray) -> np.ndarray:
        counts, totals = np.zeros(shape), np.zeros((shape[0], 1))
        for chunk, cell_codes in chunks:
            cumulative = np.minimum(totals + weights[chunk].cumsum(axis=1), k)
            counts += np.bincount(cell_codes, np.diff(cumulative, prepend=totals).ravel(), counts.size).reshape(shape)
            totals = cumulative[:, -1:]
            if totals.min() == k:
                break
        return counts

    return count_top_k
