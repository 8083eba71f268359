"""Seeded simulations for the tests of the measures."""

import numpy as np
import pytest

# In 300 runs, a true rate of 5% gives up to about 8.5% by chance.
RUN_COUNT, MAX_FALSE_POSITIVE_RATE, MIN_COVERAGE = 300, 0.085, 0.915
_CLUSTERINGS = {"independent images": np.arange(240), "clusters of six": np.repeat(np.arange(40), 6)}
parametrize_cluster_ids = pytest.mark.parametrize("cluster_ids", _CLUSTERINGS.values(), ids=_CLUSTERINGS)


def average_trials(run_trial, run_count=RUN_COUNT):
    return np.mean([run_trial(np.random.default_rng(seed)) for seed in range(run_count)], axis=0)


def sample_predictions(rng, cluster_ids, probabilities):
    """Return correlated answer indices: 80% of the images take their cluster's."""
    by_cluster, by_image = (
        rng.choice(len(probabilities), size, p=probabilities) for size in (cluster_ids.max() + 1, len(cluster_ids))
    )
    return np.where(rng.random(len(cluster_ids)) < 0.8, by_cluster[cluster_ids], by_image)
