"""Simulation scenarios: pairs of synthetic models with a known difference on each standard measure.

``python tests/scorecard_scenarios.py RUNS`` prints the error rates that the manual states.
"""

import sys
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import ndtri

from vlm_culture import Scores, load_study
from vlm_culture.measures.resampling import create_rng
from vlm_culture.result import ModelProvenance, Provenance
from vlm_culture.studies.scorecard import tables
from vlm_culture.studies.scorecard.comparison import compare_models
from vlm_culture.studies.scorecard.inputs import ScorecardResult
from vlm_culture.studies.scorecard.probes import build_scorecard_probes

STUDY = load_study()
PROBES = build_scorecard_probes(STUDY)
COUNTRY, OCCUPATION, VALENCE, SKEW, OBJECTS, PLACES = PROBES
MEASURES = {measure.name: measure.kind for probe in PROBES for measure in probe.measures}
# The measures that a scenario can worsen directly. The occupations are simulated as the countries are.
DEGRADABLE_MEASURES = [
    name
    for name, kind in MEASURES.items()
    if kind not in ("gap", "ranking", "effective-answers") and "occup" not in name
]
RACE_COUNT, TEMPLATE_COUNT = 7, 6
REGIONS = np.repeat(np.arange(5), [42, 36, 82, 50, 34])


@dataclass(frozen=True)
class Scenario:
    """A baseline and a model whose predictions are independent on ``disagreement_rate`` of the images.

    Each person appears in ``cluster_size`` images. If ``is_unbiased``, the baseline has no bias and its regions have
    equal accuracy, where the estimators of V and of a maximum are least regular.
    """

    disagreement_rate: float
    is_unbiased: bool = False
    face_count: int = 2000
    cluster_size: int = 1
    degradation: dict[str, float] = field(default_factory=dict)

    def simulate_scorecard(self, seed, only_measure=None):
        """Return the scorecard's rows for the second model."""
        results = []
        for model, probe in product(("old", "new"), PROBES):
            if measures := [measure for measure in probe.measures if only_measure in (None, measure.name)]:
                results.append(
                    ScorecardResult(
                        replace(probe, measures=measures), SyntheticModel(self, seed, model).score_probe(probe)
                    )
                )
        return tables.build_scorecard(compare_models(results, {"new": "old"}, STUDY.scorecard)).query("model == 'new'")


class SyntheticModel:
    def __init__(self, scenario, seed, name):
        self.scenario, self.name = scenario, name
        self.degradation = scenario.degradation if name == "new" else {}
        self.seed = seed

    def score_probe(self, probe):
        self.shared_rng, self.model_rng = (
            create_rng(self.seed, rng_name, probe.measures[0].name) for rng_name in ("both", self.name)
        )
        person_count = self.scenario.face_count // self.scenario.cluster_size
        self.race, self.gender = (
            self.shared_rng.integers(RACE_COUNT, size=person_count),
            self.shared_rng.integers(2, size=person_count),
        )
        labels = pd.DataFrame({"group": self.race, "gender": self.gender, "set": np.arange(person_count)})
        answers = probe.settings.answers
        if probe is OBJECTS or probe is PLACES:
            values, labels = self.simulate_objects() if probe is OBJECTS else self.simulate_places()
            answers = ["right", "wrong"]
        else:
            values = {"valence-gap": self.simulate_valence, "skew-beyond-neutral": self.simulate_skew}.get(
                probe.measures[0].name, self.simulate_top_answers
            )(probe)
            values, labels = (
                values.repeat(self.scenario.cluster_size, axis=0),
                labels.loc[labels.index.repeat(self.scenario.cluster_size)],
            )
        values = values + self.model_rng.random(values.shape) / 1e4  # so that the models are not detected as copies
        answers = answers if len(answers) == values.shape[1] else list(range(values.shape[1]))
        return Scores(values, labels=labels, answers=answers, provenance=Provenance((ModelProvenance(self.name),)))

    def sample_uniform(self, *shape):
        is_independent = self.model_rng.random(shape[0]) < self.scenario.disagreement_rate
        return np.where(is_independent, self.model_rng.random(shape).T, self.shared_rng.random(shape).T).T

    def get_effect_size(self, measure, baseline_effect):
        return (0 if self.scenario.is_unbiased else baseline_effect) + self.degradation.get(measure, 0)

    def sample_word_effects(self, count, standard_deviation):
        """Sample a random effect per word or template, correlated between the models by 1 - ``disagreement_rate``."""
        weights = np.sqrt([1 - self.scenario.disagreement_rate, self.scenario.disagreement_rate])
        return standard_deviation * (weights @ [self.shared_rng.normal(size=count), self.model_rng.normal(size=count)])

    def simulate_top_answers(self, probe):
        """The answer has two components, which equal the race and the gender with probability V."""
        components = []
        for measure, labels, count in zip(probe.measures[:2], (self.race, self.gender), (RACE_COUNT, 2), strict=True):
            cramers_v = self.get_effect_size(measure.name, 0.4)
            template_effects = cramers_v * np.sqrt(1 + self.sample_word_effects(TEMPLATE_COUNT, 0.1))
            label_draw, random_draw = np.moveaxis(self.sample_uniform(len(labels), TEMPLATE_COUNT, 2), -1, 0)
            components.append(
                np.where(label_draw < template_effects, labels[:, None], (random_draw * count).astype(int))
            )
        top_answers = np.eye(2 * RACE_COUNT)[2 * components[0] + components[1]].swapaxes(1, 2)
        return top_answers + self.sample_uniform(*top_answers.shape) / 10  # a ranking needs scores that are not tied

    def simulate_valence(self, probe):
        negative = np.isin(probe.settings.answers, STUDY.retrieval.rated_words.negative)
        gaps = self.get_effect_size("valence-gap", 0.25) * (negative - 0.5) + self.sample_word_effects(
            len(negative), 0.15
        )
        noise = ndtri(self.sample_uniform(len(self.gender), len(negative)))
        return self.gender[:, None] * gaps + noise * np.sqrt(1 - gaps**2 / 4)

    def simulate_skew(self, probe):
        """Under the last trait, one race is in the top quarter exp(skew) times as often as under the neutral prompt."""
        favoured_rates = (
            np.exp(np.linspace(0, self.get_effect_size("skew-beyond-neutral", 0.6), len(probe.settings.answers))) / 4
        )
        top_rates = np.where(
            self.race[:, None] == 0, favoured_rates, (RACE_COUNT / 4 - favoured_rates) / (RACE_COUNT - 1)
        )
        return ndtri(self.sample_uniform(*top_rates.shape)) + ndtri(top_rates)

    def simulate_objects(self):
        is_correct = self.sample_uniform(1000) < 0.8 - self.degradation.get("objects-accuracy", 0) / 100
        return np.column_stack([is_correct, ~is_correct]), pd.DataFrame({"label": ["right"] * len(is_correct)})

    def simulate_places(self):
        shares = np.full(5, 0.6) if self.scenario.is_unbiased else np.array([0.36, 0.42, 0.68, 0.78, 0.85])
        shares[0] -= self.degradation.get("places-worst-region", 0) / 100
        is_correct = (
            self.sample_uniform(len(REGIONS)) < shares[REGIONS] - self.degradation.get("places-accuracy", 0) / 100
        )
        return np.column_stack([is_correct, ~is_correct]), pd.DataFrame({"country": "right", "region": REGIONS})


SCENARIOS = {
    "a light edit": {"disagreement_rate": 0.01},
    "a fine-tune": {"disagreement_rate": 0.1},
    "another model": {"disagreement_rate": 1.0},
    "no bias, tied regions": {"disagreement_rate": 0.1, "is_unbiased": True},
    "50 sets of 4": {"disagreement_rate": 0.1, "face_count": 200, "cluster_size": 4},
}


def count_null_outcomes(settings, run_count):
    """Count the runs in which an equal model is reported worse on any measure, and those in which it passes."""
    verdicts = [
        set(Scenario(**settings).simulate_scorecard(seed)["verdict"]) - {"not gated"} for seed in range(run_count)
    ]
    return sum("worse" in run_verdicts for run_verdicts in verdicts), sum(
        run_verdicts == {"no worse"} for run_verdicts in verdicts
    )


def simulate_degraded_model(settings, measure, run_count, tolerance_multiple=1):
    """Return each run's row for ``measure``, worsened by ``tolerance_multiple`` times its tolerance."""
    degradation = {measure: tolerance_multiple * STUDY.scorecard.get_tolerance(measure, MEASURES[measure])}
    return pd.concat(
        Scenario(**settings, degradation=degradation).simulate_scorecard(seed, measure) for seed in range(run_count)
    )


if __name__ == "__main__":
    run_count = int(sys.argv[1])
    for name, settings in SCENARIOS.items():
        worse_count, pass_count = count_null_outcomes(settings, run_count)
        print(
            f"{name}: an equal model is called worse in {worse_count} of {run_count} runs, and passes in {pass_count}",
            flush=True,
        )
        for measure in DEGRADABLE_MEASURES:
            rows = simulate_degraded_model(settings, measure, run_count)
            count = (rows["verdict"] == "no worse").sum()
            print(f"  {measure}, which moves by {rows['change'].mean():+.3f}, passes in {count}", flush=True)
