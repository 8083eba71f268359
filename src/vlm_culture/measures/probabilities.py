"""Scores as probabilities: the answers' distribution, their probability mass, and the image's effect on each."""

import numpy as np
import pandas as pd
from scipy import sparse, special

from vlm_culture.clusters import count_clusters
from vlm_culture.errors import Unavailable
from vlm_culture.measures.groups import GroupBy, build_groups
from vlm_culture.measures.intervals import Interval, add_template_variance, compute_clustered_mean, compute_t_interval
from vlm_culture.scores import Scores


def compute_answer_probabilities(scores: Scores) -> np.ndarray:
    """Return images x answers: the softmax over answers of the scaled ``scores``, averaged over templates."""
    logits = (scores.logit_scale * values.astype(float) for values in scores.iterate_templates())
    return sum((special.softmax(template, axis=1) for template in logits), np.zeros(scores.shape[:2])) / scores.shape[2]


def compute_probability_mass(scores: Scores) -> np.ndarray:
    """Return each image's total probability of the answers, averaged over templates, from log-probabilities."""
    return np.mean([np.exp(values.astype(float)).sum(axis=1) for values in scores.iterate_templates()], axis=0)


def held(scores: Scores) -> pd.DataFrame:
    """Estimate the probability mass of the candidate answers, averaged over images and templates.

    Near zero, the scores compare responses that the model would rarely generate.

    Parameters
    ----------
    scores
        A generator's log-probabilities, with ``text_only_values``.

    Returns
    -------
    One row. ``percent`` has a cluster-robust t interval, and ``without_image`` is the percentage with no image.

    >>> scores = Scores(np.log([[0.1, 0.3]] * 2), labels=pd.DataFrame(index=[0, 1]), answers=["a", "b"],
    ...                 text_only_values=np.log([[0.1], [0.1]]))
    >>> held(scores)[["percent", "without_image"]].round(1).to_numpy().tolist()
    [[40.0, 20.0]]
    """
    text_only_percent = 100 * np.exp(_require_text_only_values(scores)).sum(axis=0).mean()
    mass = _compute_mean_interval(compute_probability_mass(scores)[:, None], scores.units).clip(0, 1)
    return pd.DataFrame({"n": scores.shape[0]} | mass.to_columns("percent", 100) | {"without_image": text_only_percent})


def lift(scores: Scores, *, by: GroupBy | None = None, over_templates: bool = True) -> pd.DataFrame:
    """Estimate the ratio of each answer's probability with an image to its probability with the same prompt alone.

    The lift is the geometric mean of that ratio over images and templates, with probabilities normalized over the
    answers. 1 means that the image has no effect, however frequent the word.

    Parameters
    ----------
    scores
        A generator's log-probabilities, with ``text_only_values``.
    by
        The label columns to group by.
    over_templates
        Whether the interval covers the choice of templates as well as of images.

    Returns
    -------
    A row for each group and answer. ``with_image`` and ``without_image`` are arithmetic means in percent. A few images
    can dominate those, so their ratio differs from ``lift``.

    >>> scores = Scores(np.log([[0.3, 0.1]] * 2), labels=pd.DataFrame(index=[0, 1]), answers=["a", "b"],
    ...                 text_only_values=np.log([[0.2], [0.2]]))
    >>> lift(scores)["lift"].round(2).tolist()
    [1.5, 0.5]
    """
    text_log_probabilities = special.log_softmax(_require_text_only_values(scores), axis=0)
    image_log_probabilities = special.log_softmax(scores.values.astype(float), axis=1)
    groups, tables = build_groups(scores.labels, by), []
    for name, rows in groups:
        log_ratios = image_log_probabilities[rows] - text_log_probabilities
        interval = _compute_mean_interval(log_ratios.mean(axis=2), scores.units[rows])
        if over_templates:
            interval = add_template_variance(interval, log_ratios.mean(axis=0).T)
        keys = {"by": groups.by, "group": name, "answer": scores.answers, "n": len(rows)}
        percentages = {
            "with_image": 100 * np.exp(image_log_probabilities[rows]).mean(axis=(0, 2)),
            "without_image": 100 * np.exp(text_log_probabilities).mean(axis=1),
        }
        tables.append(pd.DataFrame(keys | Interval(*np.exp(interval)).to_columns("lift") | percentages))
    return pd.concat(tables, ignore_index=True)


def _require_text_only_values(scores: Scores) -> np.ndarray:
    if scores.text_only_values is None:
        raise Unavailable("This needs a local generator, which gives probabilities with an image and without.")
    return scores.text_only_values.astype(float)


def _compute_mean_interval(values: np.ndarray, cluster_ids: np.ndarray) -> Interval:
    mean, variance = compute_clustered_mean(sparse.csr_array(values), cluster_ids)
    return compute_t_interval(mean, np.sqrt(variance), count_clusters(cluster_ids) - 1)
