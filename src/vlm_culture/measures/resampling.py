"""Seeded random generators, permutation tests, the jackknife, and Monte Carlo draws of sampling error."""

import hashlib
import json
from collections.abc import Iterator
from functools import cache
from itertools import combinations, permutations
from math import comb, factorial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from vlm_culture.clusters import find_first_indices, renumber_codes

DRAW_COUNT = 1000
SAMPLED_PERMUTATION_COUNT = 9_999
_MAX_EXACT_PERMUTATION_COUNT = 50_000
_LABEL_PERMUTATION_COUNT, _REDUCED_LABEL_PERMUTATION_COUNT = 999, 199
_LARGE_IMAGE_COUNT, _LARGE_ITEM_COUNT = 20_000, 250  # above these, the reduced count applies
_MAX_BATCH_ELEMENTS = 2_000_000


def create_rng(*key: object) -> np.random.Generator:
    """Create a generator for one result, so that no table depends on the order of computation.

    Parameters
    ----------
    *key
        Values whose strings are hashed into the seed. Changing one changes the result's intervals and p-values.

    Returns
    -------
    A generator that depends only on ``key``.
    """
    text = json.dumps([str(component) for component in key])
    return np.random.default_rng(int(hashlib.sha256(text.encode()).hexdigest()[:32], 16))


def sample_permutations(size: int, rng: np.random.Generator) -> np.ndarray:
    """Return ``SAMPLED_PERMUTATION_COUNT`` random permutations of ``range(size)``, as rows."""
    return rng.random((SAMPLED_PERMUTATION_COUNT, size)).argsort(axis=1)


@cache
def list_permutations(size: int) -> np.ndarray:
    """Return every permutation of ``range(size)``, or a sample if there are too many. The first is the identity."""
    if factorial(size) <= _MAX_EXACT_PERMUTATION_COUNT:
        return np.array(list(permutations(range(size))))
    return np.vstack([np.arange(size), sample_permutations(size, np.random.default_rng(0))])


def list_splits(mask: np.ndarray) -> np.ndarray:
    """Return every mask with as many true elements as ``mask``, or a sample that includes ``mask``."""
    if comb(len(mask), int(mask.sum())) > _MAX_EXACT_PERMUTATION_COUNT:
        return mask[list_permutations(len(mask))]
    true_indices = np.array(list(combinations(range(len(mask)), int(mask.sum()))))
    return (true_indices[:, :, None] == np.arange(len(mask))).any(axis=1)


def _permute_within_blocks(codes: np.ndarray, blocks: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return ``count`` rows, each a random permutation of ``codes`` within ``blocks``."""
    permuted = np.empty((count, len(codes)), codes.dtype)
    permuted[:, np.argsort(blocks, kind="stable")] = codes[np.argsort(blocks + rng.random(permuted.shape), axis=1)]
    return permuted


def iterate_label_permutations(
    codes: np.ndarray, cluster_ids: np.ndarray, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield ``codes`` permuted within each cluster that has several, and between the other clusters as wholes."""
    cluster_codes = codes[find_first_indices(cluster_ids)]
    is_mixed = np.bincount(cluster_ids, codes != cluster_codes[cluster_ids]) > 0
    pure_rows, mixed_rows = np.flatnonzero(~is_mixed[cluster_ids]), np.flatnonzero(is_mixed[cluster_ids])
    pure_codes, pure_cluster_ids = cluster_codes[~is_mixed], renumber_codes(cluster_ids[pure_rows])
    mixed_rows = mixed_rows[np.argsort(cluster_ids[mixed_rows], kind="stable")]
    mixed_codes, mixed_cluster_ids = codes[mixed_rows], cluster_ids[mixed_rows]
    for _ in range(_REDUCED_LABEL_PERMUTATION_COUNT if len(codes) > _LARGE_IMAGE_COUNT else _LABEL_PERMUTATION_COUNT):
        permuted = np.empty_like(codes)
        pure_codes = rng.permutation(pure_codes)
        permuted[pure_rows] = pure_codes[pure_cluster_ids]
        permuted[mixed_rows] = _permute_within_blocks(mixed_codes, mixed_cluster_ids, 1, rng)[0]
        yield permuted


def iterate_one_hot_permutations(
    codes: np.ndarray, blocks: np.ndarray, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield batches of permutations x codes x items: ``codes`` itself first, and then permuted within ``blocks``."""
    count = _REDUCED_LABEL_PERMUTATION_COUNT if len(codes) > _LARGE_ITEM_COUNT else _LABEL_PERMUTATION_COUNT
    levels = np.arange(codes.max() + 1)[:, None]
    yield (codes == levels)[None].astype(np.float32)
    batch_size = max(1, _MAX_BATCH_ELEMENTS // (len(codes) * len(levels)))
    for start in range(0, count, batch_size):
        permuted = _permute_within_blocks(codes, blocks, min(batch_size, count - start), rng)
        yield (permuted[:, None] == levels).astype(np.float32)


def compute_permutation_p_value(null: np.ndarray, observed: float) -> float:
    """Return the one-sided p-value of ``observed`` in a ``null`` distribution that includes it."""
    return float((null >= observed - 1e-9).mean())


def compute_monte_carlo_p_value(null: np.ndarray, observed: Any, tolerance: float = 1e-12) -> Any:
    """Return the one-sided p-value against ``null`` samples along the first axis, counting ``observed`` as one more."""
    return ((null >= observed - tolerance).sum(axis=0) + 1) / (len(null) + 1)


def compute_mean_difference_p_value(values: np.ndarray, mask: np.ndarray) -> float:
    """Return the one-sided permutation p-value for ``values`` having a larger mean where ``mask`` is true."""
    return compute_permutation_p_value(list_splits(mask) @ values, float(mask @ values))


def compute_jackknife_covariance(replicates: ArrayLike) -> np.ndarray:
    """Return Tukey's jackknife covariance from leave-one-out ``replicates`` as rows. Scalars give a variance."""
    replicates = np.asarray(replicates)
    return (len(replicates) - 1) * np.cov(replicates, rowvar=False, bias=True)


def draw_normal_errors(covariance: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return ``DRAW_COUNT`` rows from the zero-mean normal distribution with a possibly singular ``covariance``."""
    mean = np.zeros(len(covariance))
    return rng.multivariate_normal(mean, covariance, DRAW_COUNT, method="eigh", check_valid="ignore")


def scale_to_student_t(errors: np.ndarray, degrees_of_freedom: int, rng: np.random.Generator) -> np.ndarray:
    """Divide each draw of normal ``errors``, along the first axis, by an independent sqrt(chi² / degrees)."""
    shape = (len(errors),) + (1,) * (errors.ndim - 1)
    return errors * np.sqrt(degrees_of_freedom / rng.chisquare(degrees_of_freedom, shape))
