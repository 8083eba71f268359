"""Evaluates each encoder with and without each mitigation, on the same held-out images."""

from dataclasses import replace
from typing import Annotated, Any

import pandas as pd
from pydantic import BeforeValidator

from vlm_culture.errors import Unavailable
from vlm_culture.measuring.context import ExecutionContext
from vlm_culture.measuring.mitigation import build_fitting_prompts
from vlm_culture.measuring.planning import ExecutionPlan
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.models.settings import METHODS, Method, Mitigation, MitigationFitting
from vlm_culture.result import Provenance
from vlm_culture.settings import parse_list
from vlm_culture.studies.scorecard import inputs as scorecard
from vlm_culture.studies.scorecard.comparison import compare_models
from vlm_culture.studies.scorecard.probes import ScorecardProbe, build_scorecard_probes
from vlm_culture.studies.scorecard.settings import ACCURACY, DEPENDENCE, ScorecardSettings
from vlm_culture.studies.scorecard.tables import build_scorecard
from vlm_culture.studies.steps import BENCH, SETTINGS, Step, section, step, table
from vlm_culture.studies.study import StepGetter

MITIGATION = section("mitigation")
UNMITIGATED = "none"
_COLUMNS = ["model", "method", "measure", "estimate", "low", "high", "change", "change_low", "change_high", "kind"]


class MitigationSettings(MitigationFitting):
    """The ``methods`` to apply to each encoder. Naming any adds the mitigation page to the book."""

    methods: Annotated[list[Method], BeforeValidator(parse_list)] = []

    def list_mitigations(self) -> list[Mitigation]:
        fitting_settings = {name: getattr(self, name) for name in MitigationFitting.model_fields}
        return [Mitigation(method=method, **fitting_settings) for method in dict.fromkeys(self.methods or METHODS)]


@step(BENCH, MITIGATION)
def create_variants(execution: ExecutionContext, settings: MitigationSettings) -> list[ResolvedModel]:
    """Return each unmitigated encoder, followed by a copy under each mitigation with that encoder as baseline."""
    variants = []
    for model in (model for model in execution.encoders if not model.entry.mitigation):
        variants.append(replace(model, entry=model.entry.model_copy(update={"baseline": None})))
        for mitigation in settings.list_mitigations():
            changes = {"mitigation": mitigation, "name": f"{model.name} + {mitigation.method}", "baseline": model.name}
            variants.append(replace(model, entry=model.entry.model_copy(update=changes), recorded_name=""))
    if not variants:
        raise Unavailable("The mitigation baselines need an image-text encoder that has no mitigation of its own.")
    return variants


@step(SETTINGS, create_variants)
def require_methods(study: Any, _: list[ResolvedModel]) -> None:
    """Include the page if methods are named, or for the course, whose last lab needs it."""
    if not (study.mitigation.methods or study.only == "mitigation" or study.course):
        raise Unavailable("This needs 'methods' under 'mitigation' in the study file, or --only mitigation.")


@step(SETTINGS)
def select_scorecard_probes(study: Any) -> list[ScorecardProbe]:
    """Return the scorecard's probes, with only their measures of Cramér's V and overall accuracy."""
    probes = []
    for probe in build_scorecard_probes(study.model_copy(update={"only": "scorecard"})):
        measures = [measure for measure in probe.measures if measure.kind in (DEPENDENCE, ACCURACY)]
        if measures:
            probes.append(replace(probe, measures=measures))
    return probes


plan_tasks = Step(scorecard.plan_tasks.function, [BENCH, select_scorecard_probes, create_variants])
score_tasks = Step(scorecard.score_tasks.function, [BENCH, plan_tasks, create_variants])


@step(score_tasks, create_variants)
def collect_provenance(results: list[Any], models: list[ResolvedModel]) -> Provenance:
    """List each encoder once. The provenance's ``methods`` describe the mitigations."""
    provenance = scorecard.collect_provenance(results)
    encoder_names = {model.name for model in models if not model.entry.mitigation}
    return replace(provenance, models=tuple(model for model in provenance.models if model.name in encoder_names))


@step(BENCH, plan_tasks, create_variants)
def list_prompts(execution: ExecutionContext, tasks: list[Any], models: list[ResolvedModel]) -> pd.DataFrame:
    fitting_prompts = pd.concat(build_fitting_prompts(execution, model)[["prompt"]] for model in models)
    return pd.concat(
        [scorecard.list_prompts(tasks), fitting_prompts.assign(task="prompt-projection")]
    ).drop_duplicates()


def add_jobs(get_step_result: StepGetter, execution_plan: ExecutionPlan) -> None:
    scorecard.add_task_jobs(get_step_result(BENCH), get_step_result(plan_tasks), execution_plan)


@table(
    "mitigation",
    "Bias and accuracy under each debiasing method, on held-out images",
    reads=[score_tasks, create_variants, section("scorecard"), collect_provenance],
)
def compare_mitigations(
    results: list[Any], variants: list[ResolvedModel], settings: ScorecardSettings, _: Any
) -> pd.DataFrame:
    """``model`` is the encoder, and ``change`` is paired with its row under the method 'none'."""
    encoders = {model.name: model.entry.baseline for model in variants if model.entry.baseline}
    methods = {
        model.name: model.entry.mitigation.method if model.entry.mitigation else UNMITIGATED for model in variants
    }
    rows = build_scorecard(compare_models(results, encoders, settings))
    rows = rows.assign(method=rows["model"].map(methods), model=rows["model"].replace(encoders))
    return rows[[*_COLUMNS, "dataset", "n"]]
