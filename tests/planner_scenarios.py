"""Simulates data of the planned sample sizes with a true effect, and analyzes it with the package's measures.

``python tests/planner_scenarios.py RUNS`` prints the power that the manual states.
"""

import sys

import numpy as np
import pandas as pd

from vlm_culture import Scores, measures
from vlm_culture.measures.agreement import estimate_rank_agreement
from vlm_culture.measures.estimates import estimate_accuracy
from vlm_culture.measures.headings import Contrast, estimate_contrasts
from vlm_culture.measures.intervals import Interval, subtract_intervals
from vlm_culture.measures.resampling import create_rng
from vlm_culture.studies.scorecard import sample_size
from vlm_culture.studies.scorecard.comparison import NO_WORSE, EstimatePair, decide_verdicts
from vlm_culture.studies.values.synthetic_model import HEADINGS, SyntheticModel

RHO, RESPONSE_COUNT = 0.6, 9


def create_binary_scores(is_yes, **labels):
    return Scores(np.column_stack([is_yes, ~is_yes]), labels=pd.DataFrame(labels), answers=["yes", "no"])


def simulate_two_groups(size, effect, rng, **labels):
    group = np.arange(size.images) % 2
    return create_binary_scores(rng.random(size.images) < 0.5 + (0.5 - group) * effect / 100, group=group, **labels)


def detect_group_gap(size, effect, rng):
    rows = measures.shares(simulate_two_groups(size, effect, rng), by="group").query("answer == 'yes'")
    return subtract_intervals(*(Interval(*row) for row in rows[["percent", "low", "high"]].to_numpy())).low > 0


def detect_non_inferiority(size, effect, rng):
    """Return whether a model of equal accuracy passes with ``effect`` as the tolerance."""
    difficulty, offset = rng.random(size.images), sample_size.MODEL_DISAGREEMENT_RATE / 2
    before, after = (
        estimate_accuracy(create_binary_scores(is_correct, truth=["yes"] * size.images), truth="truth")
        for is_correct in (difficulty < 0.8, (offset < difficulty) & (difficulty < 0.8 + offset))
    )
    return decide_verdicts([EstimatePair(before, after, effect)])[0][1] == NO_WORSE


def detect_set_contrast(size, effect, rng):
    scores = simulate_two_groups(size, effect, rng, set=np.arange(size.images) // 2)
    return measures.set_contrasts(scores, by="group")["low"].iloc[0] > 0


def detect_value_contrast(size, effect, rng):
    model = SyntheticModel(
        set_count=size.sets,
        sample_count=RESPONSE_COUNT,
        photograph_count=size.photographs,
        photograph_sd=0.17,  # on the log scale, which is 3 percentage points for Care
        effects={"Low income": {"care": effect}},
    )
    table = estimate_contrasts(model.sample_values(rng), HEADINGS, [Contrast("care", ["Low income"], ["High income"])])
    return table["low"].item() > 0


def detect_survey_correlation(size, effect, rng):
    pearson = 2 * np.sin(np.pi * RHO / 6)  # the correlation of a bivariate normal whose Spearman's rho is RHO
    survey_means, model_means = rng.multivariate_normal([0, 0], [[1, pearson], [pearson, 1]], size.contexts).T
    return estimate_rank_agreement(survey_means, model_means)[0].low > 0


# In the order of the planner's rows. The keys are hashed into the seeds.
SCENARIOS = {
    "gap": detect_group_gap,
    "accuracy": detect_non_inferiority,
    "within_sets": detect_set_contrast,
    "values": detect_value_contrast,
    "survey": detect_survey_correlation,
}


def estimate_power(scenario, effect, run_count, *, planned_effect=None):
    """Return the proportion of runs that detect ``effect``, at the sample size for ``planned_effect`` or for itself."""
    sizes = sample_size.compute_sample_sizes(
        planned_effect or effect, rho=RHO, power=0.8, response_count=RESPONSE_COUNT
    )
    size, detect_effect = sizes[list(SCENARIOS).index(scenario)], SCENARIOS[scenario]
    return np.mean([detect_effect(size, effect, create_rng(scenario, effect, run)) for run in range(run_count)])


if __name__ == "__main__":
    for name in SCENARIOS:
        print(name, {effect: f"{estimate_power(name, effect, int(sys.argv[1])):.0%}" for effect in (3, 5, 10)})
