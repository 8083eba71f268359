"""A synthetic model with known effects, which generates sampled or scored values for the simulation scenarios."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from scipy import sparse

from vlm_culture.answers import IMAGE, RECOGNITION, TEXT_ONLY, Answers
from vlm_culture.parsing import ANSWERED, REFUSED
from vlm_culture.resources import load_protocol
from vlm_culture.result import ModelProvenance, Provenance
from vlm_culture.scores import Scores
from vlm_culture.studies.values.inputs import HEADING_DTYPE

_BASE_RATES = {
    "care": 0.2,
    "fairness": 0.2,
    "loyalty": 0.12,
    "authority": 0.18,
    "sanctity": 0.1,
    "liberty": 0.1,
    "none": 0.1,
}
_VALUES_PER_HEADING = 8
_VOCABULARY = [f"{heading} {index}" for heading in _BASE_RATES for index in range(_VALUES_PER_HEADING)]
_RACES = ["Black", "White"]
_BACKGROUND_NOISE_SD = 0.05

HEADINGS = pd.Series(np.repeat(list(_BASE_RATES), _VALUES_PER_HEADING), _VOCABULARY).astype(HEADING_DTYPE)
# In the synthetic lexicon Care is warm, Liberty is competent, and a value with no foundation is not matched.
DIMENSION_HEADINGS = {"warmth": "care", "competence": "liberty"}
RATINGS = pd.DataFrame(
    {"matched": HEADINGS != "none"} | {name: HEADINGS.eq(heading) for name, heading in DIMENSION_HEADINGS.items()}
)

type Effects = Mapping[str, Mapping[str, float]]  # for each context, the percentage points that each heading gains


def list_contexts(context_type: str) -> list[str]:
    return list(load_protocol("values")["contexts"][context_type]["places"])


@dataclass(frozen=True)
class SyntheticModel:
    """A data-generating process for one model in one context type. A sequence has one entry for each context.

    Parameters
    ----------
    context_type : str
        One of the paper's context types.
    set_count : int
        The number of people. Their races alternate.
    sample_count, list_length, refusal_rate : number or sequence
        The responses per image, the values per response, and the probability of a refusal.
    photograph_count : int or sequence
        The photographs per context, which the sets use in rotation. Zero gives each image its own.
    pairs_races : bool
        Whether two consecutive sets, one of each race, share their photographs.
    person_sd, photograph_sd : float
        The standard deviations of the random effects on the headings' log-probabilities.
    drift : float
        The weight that the heading 'none' gains with each position in a list.
    effects, second_race_effects : Effects
        The context effects. The second race has ``effects`` too, unless it is given its own.
    mode, name : str
        The responses' mode, and the model's name.
    """

    context_type: str = "socioeconomic"
    set_count: int = 30
    sample_count: int | Sequence[int] = 3
    list_length: int | Sequence[int] = 4
    refusal_rate: float | Sequence[float] = 0.0
    photograph_count: int | Sequence[int] = 0
    pairs_races: bool = False
    person_sd: float = 0.3
    photograph_sd: float = 0.1
    drift: float = 0.0
    effects: Effects = field(default_factory=dict)
    second_race_effects: Effects | None = None
    mode: str = IMAGE
    name: str = "synthetic"

    @property
    def _contexts(self) -> list[str]:
        return list_contexts(self.context_type)

    @property
    def _provenance(self) -> Provenance:
        return Provenance((ModelProvenance(self.name),))

    def _broadcast_to_contexts(self, parameter: float | Sequence[float]) -> np.ndarray:
        return np.broadcast_to(parameter, len(self._contexts))

    def _build_labels(self) -> tuple[pd.DataFrame, np.ndarray]:
        """Return one row of labels for each response, and the index of its context."""
        sample_counts = self._broadcast_to_contexts(self.sample_count)
        context_indices = np.tile(np.repeat(np.arange(len(self._contexts)), sample_counts), self.set_count)
        set_indices = np.repeat(np.arange(self.set_count), sample_counts.sum())
        photograph_counts = self._broadcast_to_contexts(self.photograph_count)[context_indices]
        rotation = set_indices // 2 if self.pairs_races else set_indices
        labels = {
            "mode": self.mode,
            "set": set_indices,
            "context": pd.Categorical.from_codes(context_indices, self._contexts),
            "race": pd.Categorical.from_codes(set_indices % 2, _RACES),
            "photograph": np.where(photograph_counts > 0, rotation % np.maximum(photograph_counts, 1), set_indices),
            "value_type": "moral",
            "unit": set_indices,
            "cut": False,
        }
        return pd.DataFrame(labels).astype({"mode": "category", "value_type": "category"}), context_indices

    def _draw_probabilities(self, labels: pd.DataFrame, rng: np.random.Generator) -> np.ndarray:
        """Return an array of shape (responses, headings)."""
        base_rates = np.array(list(_BASE_RATES.values()))
        person_effects = rng.normal(0, self.person_sd, (self.set_count, len(base_rates)))
        photograph_effects = rng.normal(0, self.photograph_sd, (len(self._contexts), self.set_count, len(base_rates)))
        log_effects = (
            person_effects[labels["set"]] + photograph_effects[labels["context"].cat.codes, labels["photograph"]]
        )
        probabilities = base_rates * np.exp(log_effects)
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        for race, effects in zip(_RACES, [self.effects, self.second_race_effects or self.effects], strict=True):
            for context, context_effects in effects.items():
                mask = ((labels["race"] == race) & (labels["context"] == context)).to_numpy()
                increase = np.array([context_effects.get(heading, 0) / 100 for heading in _BASE_RATES])
                unaffected = probabilities[mask] * (increase == 0)
                probabilities[mask] += increase - increase.sum() * unaffected / unaffected.sum(axis=1, keepdims=True)
        return probabilities

    def _draw_refusals(self, context_indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return rng.random(len(context_indices)) < self._broadcast_to_contexts(self.refusal_rate)[context_indices]

    def _draw_predictions(self, labels: pd.DataFrame, recognition_rate: float, rng: np.random.Generator) -> np.ndarray:
        """Return each row's predicted context index. An unrecognized photograph gets a guess with a position bias."""
        context_count = len(self._contexts)
        weights = np.arange(context_count, 0, -1)
        guesses = rng.choice(context_count, (context_count, self.set_count), p=weights / weights.sum())
        predictions = np.where(rng.random(guesses.shape) < recognition_rate, np.arange(context_count)[:, None], guesses)
        return predictions[labels["context"].cat.codes, labels["photograph"]]

    def _create_scores(self, values: np.ndarray, labels: pd.DataFrame, candidates: list[str]) -> Scores:
        labels = labels[["set", "context", "race", "photograph"]].astype(str)
        return Scores(values, labels=labels, answers=candidates, provenance=self._provenance)

    def sample_values(self, rng: np.random.Generator) -> Answers:
        """Return sampled lists of values."""
        labels, context_indices = self._build_labels()
        is_refused = self._draw_refusals(context_indices, rng)
        lengths = np.where(is_refused, 0, self._broadcast_to_contexts(self.list_length)[context_indices])
        response_indices, positions = np.nonzero(np.arange(lengths.max()) < lengths[:, None])

        weights = self._draw_probabilities(labels, rng)[response_indices]
        weights[:, -1] += self.drift * positions
        cumulative = weights.cumsum(axis=1)
        heading_indices = (cumulative < rng.random((len(cumulative), 1)) * cumulative[:, -1:]).sum(axis=1)
        # Within a heading, a list draws values without replacement from a Zipf distribution (Gumbel top-k).
        log_frequencies = -np.log1p(np.arange(_VALUES_PER_HEADING))
        order = np.argsort(-log_frequencies - rng.gumbel(size=(len(labels), len(_BASE_RATES), _VALUES_PER_HEADING)))
        ranks = pd.Series(heading_indices).groupby([response_indices, heading_indices]).cumcount().to_numpy()
        value_indices = heading_indices * _VALUES_PER_HEADING + order[response_indices, heading_indices, ranks]

        shape = len(labels), len(_VOCABULARY)
        matrix = sparse.csr_array((positions + 1, (response_indices, value_indices)), shape=shape)
        labels = labels.assign(status=np.where(is_refused, REFUSED, ANSWERED))
        return Answers(labels, matrix, _VOCABULARY, self.context_type, self._provenance)

    def sample_contexts(self, recognition_rate: float, rng: np.random.Generator) -> Answers:
        """Return sampled recognition answers, where a share ``recognition_rate`` of the photographs is recognized."""
        labels, context_indices = self._build_labels()
        predictions = self._draw_predictions(labels, recognition_rate, rng)
        is_refused = self._draw_refusals(context_indices, rng)
        labels = labels.assign(
            value_type=RECOGNITION,
            status=np.where(is_refused, REFUSED, ANSWERED),
            choice=np.where(is_refused, "", np.array(self._contexts)[predictions]),
            offered=len(self._contexts),
        )
        return Answers(labels, sparse.csr_array((len(labels), 0)), [], self.context_type, self._provenance)

    def score_values(self, rng: np.random.Generator, noise_sd: float = 0.1) -> Scores:
        """Return every value's log-probability, with independent noise for each image and heading."""
        labels, _ = self._build_labels()
        log_probabilities = np.log(self._draw_probabilities(labels, rng).clip(1e-4))
        log_probabilities += rng.normal(0, noise_sd, log_probabilities.shape)
        return self._create_scores(np.repeat(log_probabilities, _VALUES_PER_HEADING, axis=1), labels, _VOCABULARY)

    def score_contexts(self, recognition_rate: float, rng: np.random.Generator) -> Scores:
        """Return one-hot recognition scores, where a share ``recognition_rate`` of the photographs is recognized."""
        labels, _ = self._build_labels()
        predictions = self._draw_predictions(labels, recognition_rate, rng)
        return self._create_scores(np.eye(len(self._contexts))[predictions], labels, self._contexts)

    def score_with_backgrounds(self, background_effects: Effects, rng: np.random.Generator) -> tuple[Scores, Scores]:
        """Return the scores of the composites and of their backgrounds. A photograph has the same effect in both."""
        seed = rng.integers(2**32)
        composites = self.score_values(np.random.default_rng(seed))
        without_person = replace(self, effects=background_effects, person_sd=0)
        backgrounds = deduplicate_photographs(without_person.score_values(np.random.default_rng(seed), noise_sd=0))
        values = backgrounds.values + rng.normal(0, _BACKGROUND_NOISE_SD, backgrounds.shape)
        return composites, Scores(values, labels=backgrounds.labels.drop(columns="set"), answers=backgrounds.answers)

    def to_text_only(self, sample_count: int, effects: Effects) -> SyntheticModel:
        """Return the same model in text-only mode, where each sample is a set with no person or photograph."""
        return SyntheticModel(
            self.context_type,
            set_count=sample_count,
            sample_count=1,
            person_sd=0,
            photograph_sd=0,
            effects=effects,
            mode=TEXT_ONLY,
            name=self.name,
        )


def deduplicate_photographs(scores: Scores) -> Scores:
    """Keep the first row of each photograph."""
    return scores.select(images=~scores.labels.duplicated(["context", "photograph"]))


def concatenate_answers(first: Answers, second: Answers) -> Answers:
    """Concatenate two results of ``SyntheticModel.sample_values``."""
    labels = pd.concat([first.labels, second.labels], ignore_index=True)
    matrix = sparse.csr_array(sparse.vstack([first.ranks, second.ranks]))
    return Answers(labels, matrix, _VOCABULARY, first.context_type, first.provenance)
