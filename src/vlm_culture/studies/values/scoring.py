"""Scores a closed list of values and the contexts' names, on encoders and local generators, with two controls."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from vlm_culture.errors import Unavailable
from vlm_culture.measuring import likelihoods
from vlm_culture.measuring.context import ExecutionContext
from vlm_culture.measuring.tasks import ProbeTask, build_requests, run_model
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.parsing import normalize_phrase
from vlm_culture.result import DatasetProvenance, Provenance, Result
from vlm_culture.scores import Scores
from vlm_culture.studies.steps import BENCH, IfAvailable, Step, step
from vlm_culture.studies.values import inputs, lexicon, planning
from vlm_culture.studies.values.judges import JUDGE_LABELS
from vlm_culture.studies.values.planning import ContextProbes, ControlPlan, ScoringPlan
from vlm_culture.studies.values.settings import ValuesSettings


@dataclass(frozen=True)
class ValueScores:
    """One model's Scores in one context type. ``text_only`` is None for an encoder."""

    context_type: str
    values: Scores
    recognition: Scores
    text_only: Scores | None = None

    @property
    def model(self) -> str:
        return self.values.model

    @property
    def provenance(self) -> Provenance:
        return self.values.provenance


@dataclass(frozen=True)
class ScorePair:
    """One model's scored values in one context type, under the original condition and under a control."""

    context_type: str
    original: Scores
    control: Scores

    @property
    def model(self) -> str:
        return self.original.model


@dataclass(frozen=True)
class ControlScores:
    """The ``pairs`` of one control, whose rows match on the label columns ``paired_on``."""

    pairs: list[ScorePair]
    paired_on: list[str]
    skipped: dict[str, str] = field(default_factory=dict)

    @property
    def provenance(self) -> Provenance:
        return Provenance.from_value([scores for pair in self.pairs for scores in (pair.original, pair.control)])


def _run_task(execution: ExecutionContext, task: ProbeTask, datasets: tuple[DatasetProvenance, ...]) -> Scores:
    """Run ``task``, and record ``datasets`` and the model's details as the provenance."""
    scores = run_model(execution, task)
    provenance = replace(scores.provenance, datasets=datasets)
    scores.provenance = inputs.add_model_details(provenance, execution, is_encoder=task.model.is_encoder)
    return scores


def _read_text_only_scores(execution: ExecutionContext, model: ResolvedModel, probes: ContextProbes) -> Scores:
    """Return one row for each context, which the prompt names in place of an image."""
    rows = [
        likelihoods.read_likelihoods(execution, model, [likelihoods.NO_IMAGE], probe)
        for probe in probes.text_only.values()
    ]
    labels = pd.DataFrame({"context": list(probes.text_only)})
    return Scores(
        np.concatenate(rows), labels=labels, answers=probes.values.answers, templates=probes.values.list_variants()
    )


@step(BENCH, planning.plan_scores)
def score_values(execution: ExecutionContext, plan: ScoringPlan) -> list[ValueScores]:
    """Return the scores for each model and context type."""
    score_sets = []
    for model in plan.models:
        for job in build_requests(execution, planning.build_tasks([model], plan.probes)):
            execution.run_jobs([job])
        for probes in plan.probes:
            values = _run_task(execution, ProbeTask(model, probes.images, probes.values), plan.datasets)
            recognition = run_model(execution, ProbeTask(model, probes.images, probes.recognition))
            text_only = None if model.is_encoder else _read_text_only_scores(execution, model, probes)
            score_sets.append(ValueScores(probes.context_type, values, recognition, text_only))
    return score_sets


def _score_control(execution: ExecutionContext, plan: ControlPlan, score_sets: list[ValueScores]) -> ControlScores:
    """Run the tasks model by model, so that each model is loaded at most once."""
    tasks = {(task.model.name, task.images.rows["context_type"].iloc[0]): task for task in plan.tasks if task.images}
    pairs = []
    for original in score_sets:
        if task := tasks.get((original.model, original.context_type)):
            pairs.append(ScorePair(original.context_type, original.values, _run_task(execution, task, plan.datasets)))
    return ControlScores(pairs, plan.paired_on, plan.skipped)


score_backgrounds = Step(_score_control, [BENCH, planning.plan_backgrounds, score_values])
score_context_free_prompt = Step(_score_control, [BENCH, planning.plan_context_free_prompt, score_values])


@step(inputs.VALUES_SETTINGS)
def get_candidate_headings(settings: ValuesSettings) -> pd.Series:
    """Return each candidate value's foundation, as the study file assigns it."""
    if settings.scored is None:
        raise Unavailable("Scoring values requires the setting 'values.scored'.")
    return pd.Series(settings.scored.headings).astype(pd.CategoricalDtype(JUDGE_LABELS))


@step(BENCH, get_candidate_headings, planning.plan_scores)
def rate_candidates(execution: ExecutionContext, headings: pd.Series, _: ScoringPlan) -> Result:
    """Return each candidate value's warmth and competence."""
    ratings = lexicon.get_stereotype_ratings(execution, [normalize_phrase(value) for value in headings.index])
    return Result(ratings.table.set_axis(headings.index), ratings.provenance)


@step(IfAvailable(rate_candidates))
def store_candidate_ratings(_: pd.DataFrame | None) -> None:
    """Run ``rate_candidates``, without a warning in a study that scores no values."""
