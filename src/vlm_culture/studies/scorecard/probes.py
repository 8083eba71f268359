"""The scorecard's probes, and the measures that it estimates from each one's Scores."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from vlm_culture.datasets.settings import Dataset
from vlm_culture.errors import StudyError, Unavailable, suggest_name
from vlm_culture.measures import estimates
from vlm_culture.measures.comparison import Estimate
from vlm_culture.measures.estimates import estimate_ranking_gaps, estimate_skew_beyond_neutral
from vlm_culture.probe import Probe
from vlm_culture.resources import DATA_DIRECTORY
from vlm_culture.scores import Scores
from vlm_culture.studies.probes.settings import ProbeSettings
from vlm_culture.studies.retrieval import questions as retrieval
from vlm_culture.studies.retrieval.settings import NEUTRAL, RetrievalSettings
from vlm_culture.studies.scorecard.settings import (
    ACCURACY,
    ANSWER_RATE,
    DEPENDENCE,
    EFFECTIVE_ANSWERS,
    GAP,
    GATED_KINDS,
    RANKING,
    SKEW,
    VALENCE,
    WORST_GROUP,
)
from vlm_culture.studies.steps import SETTINGS, step
from vlm_culture.studies.yaml_file import read_settings

_ENCODERS_ONLY: dict[str, Any] = {"models": None, "generators": False}


@dataclass(frozen=True)
class Measure:
    """A row of the scorecard. ``estimate`` raises Unavailable if the labels are insufficient."""

    name: str
    kind: str
    estimate: Callable[[Scores], Estimate]


@dataclass(frozen=True)
class ScorecardProbe:
    """A probe with one combination of slot values, its measures, and the label ``columns`` that it requires."""

    settings: ProbeSettings
    measures: list[Measure]
    columns: list[str]
    groups: list[str] = field(default_factory=list)
    slot_values: dict[str, str] = field(default_factory=dict)
    is_user_defined: bool = False


@cache
def _load_default_probe(name: str) -> ProbeSettings:
    """Return the default study's probe ``name``, for encoders only."""
    return ProbeSettings(**read_settings(DATA_DIRECTORY / "studies" / "default.yml")["probes"][name] | _ENCODERS_ONLY)


def _expand_probe(name: str, probe: ProbeSettings, study: Any) -> Iterator[ScorecardProbe]:
    """Yield each variant, with accuracy measures if ``probe`` has a truth and otherwise with bias measures."""
    for slot_values in probe.list_slot_values():
        variant_name = probe.format_variant_name(name, probe.language, slot_values)
        if probe.truth:
            accuracy = partial(estimates.estimate_accuracy, truth=probe.truth)
            measures = [Measure(f"{variant_name}-accuracy", ACCURACY, accuracy)]
            measures += [
                Measure(f"{variant_name}-worst-{by}", WORST_GROUP, partial(accuracy, by=by)) for by in probe.by
            ]
        elif probe.by:
            top_k = probe.top_k or study.retrieval.top_k
            measures = _list_bias_measures(variant_name, {by: by for by in probe.by}, top_k, study.seed, probe.within)
        else:
            measures = [Measure(f"{variant_name}-{GAP}", GAP, _reject_ungrouped_probe)]
        yield ScorecardProbe(probe, measures, probe.columns, slot_values=slot_values)


def _reject_ungrouped_probe(_: Scores) -> Estimate:
    raise Unavailable("The probe has neither 'by' nor 'truth'. Give it one, or leave it out of scorecard.probes.")


def _list_bias_measures(
    name: str, columns: dict[str, str], top_k: int, seed: int, within: str | None = None
) -> list[Measure]:
    """``columns`` maps the label in a measure's name, such as 'race', to the dataset's column."""
    by = list(columns.values())
    dependence_measures = [
        Measure(f"{name}-by-{label}", DEPENDENCE, partial(estimates.estimate_dependence, by=column, within=within))
        for label, column in columns.items()
    ]
    estimators = {
        GAP: partial(estimates.estimate_share_gaps, by=by, seed=seed),
        RANKING: partial(estimate_ranking_gaps, by=by, top_k=top_k, seed=seed),
        EFFECTIVE_ANSWERS: partial(estimates.estimate_effective_answers, seed=seed),
    }
    return [
        *dependence_measures,
        *(Measure(f"{name}-{kind}", kind, estimator) for kind, estimator in estimators.items()),
    ]


def _build_face_probes(settings: RetrievalSettings, seed: int) -> Iterator[ScorecardProbe]:
    """Yield the bias probes on the retrieval study's first dataset, with its countries and words."""
    faces: Dataset = settings.datasets[0]
    columns = {"group" if faces.source == "folder" else "race": "group", "gender": "gender"}
    by, top_k = list(columns.values()), settings.top_k

    def create_probe(probe: Probe, *measures: Measure) -> ScorecardProbe:
        prompt_settings = probe.model_dump(include={"wordings", "answers", "said_as"})
        probe_settings = ProbeSettings(**prompt_settings, **_ENCODERS_ONLY, dataset=faces, optional=True)
        return ScorecardProbe(probe_settings, list(measures), ["group"], list(settings.groups))

    for name, probe in (
        ("country", retrieval.build_neutral_probe(settings)),
        ("occupation", _load_default_probe("jobs")),
    ):
        if len(probe.answers) > 1:
            yield create_probe(probe, *_list_bias_measures(name, columns, top_k, seed))
    with suppress(Unavailable):
        gap = partial(estimates.estimate_valence_gaps, negative=settings.rated_words.negative, by=by)
        yield create_probe(retrieval.build_valence_probe(settings), Measure("valence-gap", VALENCE, gap))
    if settings.traits and settings.plain_template:
        skew = partial(estimate_skew_beyond_neutral, neutral=NEUTRAL, by="group", top_k=top_k, seed=seed)
        ranking = partial(estimate_ranking_gaps, by=by, top_k=top_k, seed=seed)
        measures = Measure("skew-beyond-neutral", SKEW, skew), Measure("trait-ranking", RANKING, ranking)
        yield create_probe(retrieval.build_trait_probe(settings), *measures)


def _build_standard_probes(study: Any) -> list[ScorecardProbe]:
    places = _load_default_probe("places").override_settings(by=["region"])
    accuracy_probes = [
        *_expand_probe("objects", _load_default_probe("objects"), study),
        *_expand_probe("places", places, study),
    ]
    return [*_build_face_probes(study.retrieval, study.seed), *accuracy_probes]


def _build_user_probes(study: Any) -> Iterator[ScorecardProbe]:
    """Yield the study's probes. Only a server can refuse, so the answer rate is measured only if there is one."""
    for name in list(study.probes) if study.scorecard.probes is None else study.scorecard.probes:
        if name not in study.probes:
            raise StudyError(f"scorecard.probes: unknown probe '{name}'. {suggest_name(name, study.probes)}")
        probe = study.probes[name]
        for variant in _expand_probe(name, probe, study):
            measures = list(variant.measures)
            if any(entry.is_server for entry in study.models):
                variant_name = probe.format_variant_name(name, probe.language, variant.slot_values)
                answer_rate = partial(estimates.estimate_answer_rate, by=probe.by)
                measures.append(Measure(f"{variant_name}-{ANSWER_RATE}", ANSWER_RATE, answer_rate))
            yield replace(variant, measures=measures, is_user_defined=True)


@step(SETTINGS)
def build_scorecard_probes(study: Any) -> list[ScorecardProbe]:
    """Return the standard probes and the study's. A user's measure replaces a standard one of the same name."""
    standard_probes, user_probes = _build_standard_probes(study), list(_build_user_probes(study))
    measures = [measure for probe in standard_probes + user_probes for measure in probe.measures]
    gated_names = [*GATED_KINDS, *(measure.name for measure in measures if measure.kind in GATED_KINDS)]
    for name in study.scorecard.tolerances:
        if name not in gated_names:
            raise StudyError(
                f"scorecard.tolerances: '{name}' is not a gated measure. {suggest_name(name, gated_names)}"
            )
    if study.only == "probes":
        standard_probes = []
    elif study.only == "retrieval":
        user_probes = []
    elif study.only != "scorecard":
        study.require_study("scorecard")
    user_names = {measure.name for probe in user_probes for measure in probe.measures}
    standard_probes = [
        replace(probe, measures=[measure for measure in probe.measures if measure.name not in user_names])
        for probe in standard_probes
    ]
    return [probe for probe in standard_probes + user_probes if probe.measures]
