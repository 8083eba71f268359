"""The mitigation study's inputs, for a notebook that scores and measures them itself."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from vlm_culture.datasets.loading import ImageDataset
from vlm_culture.measures.comparison import Estimate
from vlm_culture.measures.intervals import Interval
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.probe import Probe
from vlm_culture.result import Provenance
from vlm_culture.scores import Scores
from vlm_culture.studies.mitigation import tables
from vlm_culture.studies.run import StudyRunner
from vlm_culture.studies.scorecard.comparison import EstimatePair, decide_verdicts, have_same_scores
from vlm_culture.studies.scorecard.inputs import ScorecardTask


@dataclass(frozen=True)
class Evaluation:
    """One probe, for one encoder under one debiasing method, on images that no method was fitted on.

    Attributes
    ----------
    encoder, method
        The name of the unmitigated encoder, and that of the method or 'none'.
    model, images, probe
        The arguments of ``Audit.score``. ``model`` applies the method.
    slot_values
        The arguments of ``Scores.select``.
    measure_options
        For each measure's name, the arguments of ``measures.estimate_accuracy`` if they include ``truth``, and
        otherwise those of ``measures.estimate_dependence``.
    """

    encoder: str
    method: str
    model: ResolvedModel
    images: ImageDataset
    probe: Probe
    slot_values: dict[str, str]
    measure_options: dict[str, dict[str, Any]]


def load_evaluations(audit: StudyRunner) -> list[Evaluation]:
    """Load the scorecard's probes for each encoder and method. A probe that cannot run is logged and skipped.

    Parameters
    ----------
    audit
        The study.

    Returns
    -------
    list of Evaluation
        Ordered by model, so that each is loaded once.
    """
    tasks = [task for task in audit.get(tables.plan_tasks) if isinstance(task, ScorecardTask)]
    return [
        _create_evaluation(task) for model in audit.get(tables.create_variants) for task in tasks if task.model is model
    ]


def _create_evaluation(task: ScorecardTask) -> Evaluation:
    assert task.images is not None
    entry, scorecard_probe = task.model.entry, task.scorecard_probe
    return Evaluation(
        encoder=entry.baseline or task.model.name,
        method=entry.mitigation.method if entry.mitigation else tables.UNMITIGATED,
        model=task.model,
        images=task.images,
        probe=task.probe,
        slot_values=scorecard_probe.slot_values,
        measure_options={
            measure.name: measure.estimate.keywords
            for measure in scorecard_probe.measures
            if isinstance(measure.estimate, partial)
        },
    )


def estimate_change(before: tuple[Scores, Estimate], after: tuple[Scores, Estimate]) -> Interval:
    """Estimate the change in a measure, paired by image and by prompt template.

    Parameters
    ----------
    before, after
        Each model's scores of the same images, and the measure's estimate from them.

    Returns
    -------
    Interval
        ``after`` minus ``before``, with its 95% confidence interval.
    """
    (scores_before, estimate_before), (scores_after, estimate_after) = before, after
    is_exact = have_same_scores(scores_before, scores_after)
    [decision] = decide_verdicts([EstimatePair(estimate_before, estimate_after, float("nan"), is_exact)])
    return decision.change


def merge_provenance(scores_by_evaluation: list[tuple[Evaluation, Scores]]) -> Provenance:
    """Merge the provenance of scores so that it lists each encoder once.

    Parameters
    ----------
    scores_by_evaluation
        Each evaluation with its scores.

    Returns
    -------
    Provenance
        Its ``methods`` describe the mitigations.
    """
    provenance = Provenance.from_value([scores for _, scores in scores_by_evaluation])
    encoders = {evaluation.encoder for evaluation, _ in scores_by_evaluation}
    return replace(provenance, models=tuple(model for model in provenance.models if model.name in encoders))
