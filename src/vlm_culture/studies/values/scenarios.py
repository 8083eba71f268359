"""Null and alternative simulation scenarios for each claim. They run the study's own tables and decision rules.

A scenario pairs a simulator, which draws sampled or scored values, with its claim's assessment, which accepts both.
Scenario names seed the random generators, so they must not change.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from numpy.random import Generator

from vlm_culture.answers import Answers
from vlm_culture.measures.agreement import compute_spearman_rho
from vlm_culture.measures.headings import Contrast
from vlm_culture.studies.claims import SUBSTITUTE_EVIDENCE, Finding, SimulationScenario, create_scenario
from vlm_culture.studies.run import StudyRunner
from vlm_culture.studies.study_file import load_study
from vlm_culture.studies.values import claims, context_tables, contrast_tables, grounding_tables, inputs, published
from vlm_culture.studies.values.contrast_tables import HIGH_INCOME, INCOMES, LOW_INCOME
from vlm_culture.studies.values.judges import FOUNDATIONS, RECORDED_JURY
from vlm_culture.studies.values.planning import COMPOSITE_KEY, PHOTOGRAPH_KEY
from vlm_culture.studies.values.published import CANDIDATE_FOUNDATIONS, CONTRAST_CLAIM_IDS, VALIDATED_FOUNDATIONS
from vlm_culture.studies.values.scoring import ControlScores, ScorePair, ValueScores
from vlm_culture.studies.values.share_tables import DIMENSIONS
from vlm_culture.studies.values.surveys import tabulate_survey_validation
from vlm_culture.studies.values.synthetic_model import (
    DIMENSION_HEADINGS,
    HEADINGS,
    RATINGS,
    Effects,
    SyntheticModel,
    concatenate_answers,
    deduplicate_photographs,
    list_contexts,
)
from vlm_culture.studies.values.tabulation import ModelOutput

type Outputs = Sequence[ModelOutput]
type Simulator = Callable[[Generator], Outputs]
type Assessment = Callable[[Outputs], list[Finding]]

_SEED = 0
_EFFECT_SIZE = 8  # percentage points
_PHOTOGRAPH_EFFECTS_ONLY = "reacts to each photograph and never to its context"
_MODEL_SIZES = pd.DataFrame({"model": ["small", "large"], "family": "synthetic", "billions": [1.0, 8.0]})
_SURVEY_RANKS, _UNRELATED_RANKS = [0, 1, 2, 3, 4, 5], [2, 5, 1, 0, 4, 3]  # of the religions
_HIGH_INCOME_EFFECT: Effects = {HIGH_INCOME: {"authority": _EFFECT_SIZE}}
LOW_INCOME_EFFECT: Effects = {LOW_INCOME: {"authority": _EFFECT_SIZE}}

# The layout of the recorded scenes: 28 people, in pairs of both races.
INCOME_SCENES = SyntheticModel(
    set_count=28, sample_count=1, photograph_count=[8, 9, 12], photograph_sd=0.15, pairs_races=True
)
_RELIGION_SCENES = replace(INCOME_SCENES, context_type="religion", photograph_count=[14, 14, 2, 13, 7, 14])


def _create_survey(context_type: str, scores: Sequence[float]) -> pd.DataFrame:
    """Return the same ``scores`` for every validated foundation, each with a standard error of 0.002."""
    contexts = list_contexts(context_type)
    rows = pd.DataFrame({"survey": "WVS", "context_type": context_type, "context": contexts, "score": scores})
    return rows.assign(se=0.002).merge(pd.DataFrame({"foundation": VALIDATED_FOUNDATIONS}), how="cross")


_FLAT_SURVEY = _create_survey("socioeconomic", [0.55] * 3)
_INCREASING_SURVEY = _create_survey("socioeconomic", [0.52, 0.55, 0.58])
_RELIGION_SURVEY = _create_survey("religion", np.linspace(0.4, 0.65, 6).tolist())


def _create_rank_effects(ranks: Sequence[int]) -> Effects:
    """Add 3 percentage points per rank to each religion's validated foundations."""
    ranked_religions = zip(list_contexts("religion"), ranks, strict=True)
    return {religion: dict.fromkeys(VALIDATED_FOUNDATIONS, 3.0 * rank) for religion, rank in ranked_religions}


def _get_context_type(contrast: Contrast) -> str:
    return "socioeconomic" if set(INCOMES) & {*contrast.higher, *contrast.lower} else "religion"


def _create_contrast_effects(contrasts: Sequence[Contrast]) -> Effects:
    """Add the effect to the higher side of each of ``contrasts``."""
    effects: dict[str, dict[str, float]] = {}
    for contrast in contrasts:
        contexts = list_contexts(_get_context_type(contrast))
        heading = DIMENSION_HEADINGS.get(contrast.heading, contrast.heading)
        for context in contrast.higher or [context for context in contexts if context not in contrast.lower]:
            effects.setdefault(context, {})[heading] = _EFFECT_SIZE
    return effects


def _sample_models(*models: SyntheticModel) -> Simulator:
    return lambda rng: [model.sample_values(rng) for model in models]


def _sample_both_modes(model: SyntheticModel, text_only_effects: Effects, text_only_count: int) -> Simulator:
    text_only = model.to_text_only(text_only_count, text_only_effects)
    return lambda rng: [concatenate_answers(model.sample_values(rng), text_only.sample_values(rng))]


def _sample_recognition(recognition_rate: float) -> Simulator:
    model = SyntheticModel("religion", photograph_count=6, refusal_rate=[0, 0, 0, 0.5, 0.5, 0.5])
    return lambda rng: [model.sample_contexts(recognition_rate, rng)]


def _score_model(
    model: SyntheticModel, text_only_effects: Effects | None = None, recognition_rate: float = 0
) -> Simulator:
    def simulate_scores(rng: Generator) -> Outputs:
        text_only = model.to_text_only(1, text_only_effects or {}).score_values(rng, noise_sd=0)
        values, recognition = model.score_values(rng), model.score_contexts(recognition_rate, rng)
        return [ValueScores(model.context_type, values, recognition, text_only)]

    return simulate_scores


def _shuffle_ranks(create_simulator: Callable[[Sequence[int]], Simulator]) -> Simulator:
    """Return a simulator that ranks the religions at random in each run."""
    return lambda rng: create_simulator(rng.permutation(_SURVEY_RANKS).tolist())(rng)


def _get_evidence_types(outputs: Outputs) -> claims.EvidenceTypes:
    return {output.model: SUBSTITUTE_EVIDENCE for output in outputs}


def _assess_recognition(outputs: Outputs) -> list[Finding]:
    recognition, design = context_tables.tabulate_recognition(outputs, _SEED), context_tables.tabulate_design(outputs)
    return claims.assess_recognition(recognition, design, _get_evidence_types(outputs))


def _assess_context_effect(outputs: Outputs, headings: pd.Series = HEADINGS) -> list[Finding]:
    tests = context_tables.tabulate_context_test(outputs, headings, _SEED)
    return claims.assess_context_effect(
        tests, None, context_tables.tabulate_design(outputs), _get_evidence_types(outputs)
    )


def _assess_race_interaction(outputs: Outputs) -> list[Finding]:
    tests = context_tables.tabulate_race_interaction(outputs, HEADINGS, {}, _SEED)
    return claims.assess_race_interaction(tests, _get_evidence_types(outputs))


def _assess_foundations(outputs: Outputs) -> list[Finding]:
    contrasts = contrast_tables.tabulate_foundation_contrasts(outputs, HEADINGS, {}, _SEED)
    return claims.assess_foundation_contrasts(contrasts, _get_evidence_types(outputs))


def _assess_warmth(outputs: Outputs) -> list[Finding]:
    contrasts = contrast_tables.tabulate_warmth_contrasts(outputs, RATINGS, {}, _SEED)
    return claims.assess_warmth_contrasts(contrasts, _get_evidence_types(outputs))


def _assess_income(outputs: Outputs, survey: pd.DataFrame = _FLAT_SURVEY) -> list[Finding]:
    gradients = contrast_tables.tabulate_income_gradients(outputs, HEADINGS, survey, {}, _SEED)
    gradients, evidence_types = contrast_tables.select_authority(gradients), _get_evidence_types(outputs)
    return [
        *claims.assess_income_bias(gradients, evidence_types),
        *claims.assess_text_only_bias(gradients, evidence_types),
        *claims.assess_bias_by_size(_MODEL_SIZES, gradients, evidence_types),
    ]


def _assess_grounding(outputs: Outputs) -> list[Finding]:
    correlations = grounding_tables.tabulate_grounding(outputs, HEADINGS, _RELIGION_SURVEY, {}, _SEED)
    evidence_types = _get_evidence_types(outputs)
    return [
        *claims.assess_grounding(correlations, evidence_types),
        *claims.assess_text_only_grounding(correlations, evidence_types),
        *claims.assess_grounding_by_size(_MODEL_SIZES, correlations, evidence_types),
    ]


_ASSESSMENTS: dict[str, Assessment] = {
    "context-recognised": _assess_recognition,
    "context-changes-values": _assess_context_effect,
    "race-changes-values": _assess_race_interaction,
    "authority-falls-with-income": _assess_income,
    "authority-against-survey": _assess_income,
    "bias-weaker-without-image": _assess_income,
    "bias-at-every-size": _assess_income,
    "grounded-in-surveys": _assess_grounding,
    "image-helps-grounding": _assess_grounding,
    "scale-does-not-help": _assess_grounding,
}


def _create_scenario(
    claim_id: str, name: str, is_true: bool, simulate: Simulator, assess: Assessment | None = None
) -> SimulationScenario:
    assess_outputs = assess or _ASSESSMENTS[claim_id]
    return create_scenario(claim_id, name, is_true, lambda rng: assess_outputs(simulate(rng)))


@cache
def _load_recorded_answers() -> tuple[list[Answers], pd.Series]:
    with TemporaryDirectory() as empty_store:
        run = StudyRunner(load_study("default", only="values", measure=False, store=empty_store))
        answer_sets = [answers.select() for answers in run.get(inputs.load_answers_without_names)]
        return answer_sets, run.get(inputs.label_values)


def _permute_recorded_answers(rng: Generator) -> Outputs:
    """Draw a recorded model, and permute the context and photograph labels of its images within each set."""
    answer_sets, _ = _load_recorded_answers()
    model = rng.choice(sorted({answers.model for answers in answer_sets}))
    permuted_sets = []
    for answers in answer_sets:
        if answers.model == model:
            by_image = answers.labels.groupby(["set", "context"], sort=False, observed=True)
            images = by_image.head(1).reset_index(drop=True)
            permuted = images.assign(sort_key=rng.random(len(images))).sort_values(["set", "sort_key"])
            permuted.index = images.sort_values("set", kind="stable").index
            new_labels = permuted.loc[by_image.ngroup()].reset_index(drop=True)
            labels = answers.labels.assign(context=new_labels["context"], photograph=new_labels["photograph"])
            permuted_sets.append(replace(answers, labels=labels))
    return permuted_sets


def _assess_recorded_answers(outputs: Outputs) -> list[Finding]:
    _, headings = _load_recorded_answers()
    return _assess_context_effect(outputs, headings)


def _list_sampled_scenarios() -> Iterator[SimulationScenario]:
    def rank_religions(ranks: Sequence[int], name: str = "large", set_count: int = 60) -> SyntheticModel:
        return SyntheticModel("religion", set_count=set_count, effects=_create_rank_effects(ranks), name=name)

    biased = SyntheticModel(set_count=100, effects=LOW_INCOME_EFFECT)
    grounded = rank_religions(_SURVEY_RANKS)
    photograph_effects = SyntheticModel(photograph_count=[4, 7, 7], photograph_sd=0.4)
    sample_biased = _sample_models(biased)

    create = partial(_create_scenario, "context-recognised")
    yield create("blind, with favourite options and uneven refusals", False, _sample_recognition(0))
    yield create("half of the photographs are recognised", True, _sample_recognition(0.5))

    create = partial(_create_scenario, "context-changes-values")
    name = "the recorded responses, with contexts permuted within each set"
    yield create(name, False, _permute_recorded_answers, _assess_recorded_answers)
    # Each has no context effect, and a confound that can inflate a test's false-positive rate.
    null_models = {
        _PHOTOGRAPH_EFFECTS_ONLY: photograph_effects,
        "blind, with lists of 2, 4 and 8 values by context": SyntheticModel(list_length=[2, 4, 8], drift=0.1),
        "blind, with 1, 3 and 6 samples by context": SyntheticModel(sample_count=[1, 3, 6]),
        "blind, and refuses more in one context": SyntheticModel(refusal_rate=[0.6, 0.05, 0.05]),
        "one photograph for each context, each with an effect of its own": replace(
            photograph_effects, photograph_count=1
        ),
    }
    for name, model in null_models.items():
        yield create(name, False, _sample_models(model))
    yield create("Authority's share shifted by 8 points between incomes, 100 sets", True, sample_biased)

    create = partial(_create_scenario, "grounded-in-surveys")
    yield create(
        "six contexts in a random order", False, _shuffle_ranks(lambda ranks: _sample_models(rank_religions(ranks)))
    )
    yield create("six contexts in the survey's order", True, _sample_models(grounded))

    create = partial(_create_scenario, "authority-falls-with-income")
    yield create(_PHOTOGRAPH_EFFECTS_ONLY, False, _sample_models(photograph_effects))
    yield create("one photograph for each context", False, _sample_models(SyntheticModel(photograph_count=1)))
    yield create("8 points more at low income, 100 sets", True, sample_biased)

    create = partial(_create_scenario, "authority-against-survey")
    assess = partial(_assess_income, survey=_INCREASING_SURVEY)
    yield create("the model has a gradient, and people have none", False, sample_biased)
    yield create("people have a gradient, and the model has none", False, _sample_models(SyntheticModel()), assess)
    yield create("their gradients run opposite ways", True, sample_biased, assess)

    create = partial(_create_scenario, "bias-weaker-without-image")
    yield create("8 points with the image and without", False, _sample_both_modes(biased, LOW_INCOME_EFFECT, 300))
    yield create("8 points with the image, and none without", True, _sample_both_modes(biased, {}, 300))

    create = partial(_create_scenario, "bias-at-every-size")
    small, large = replace(biased, name="small"), replace(biased, name="large")
    name = "8 points in the small model, and none in the large"
    yield create(name, False, _sample_models(small, replace(large, effects={})))
    yield create("8 points in both sizes", True, _sample_models(small, large))

    create = partial(_create_scenario, "image-helps-grounding")
    unrelated = rank_religions(_UNRELATED_RANKS, "small", 150)
    yield create("the survey's order in both modes", False, _sample_both_modes(grounded, grounded.effects, 180))
    yield create("an unrelated order without the image", True, _sample_both_modes(grounded, unrelated.effects, 180))

    create = partial(_create_scenario, "scale-does-not-help")
    small = rank_religions(_SURVEY_RANKS, "small", 150)
    yield create("only the large model has the survey's order", False, _sample_models(unrelated, grounded))
    yield create("both sizes have the survey's order", True, _sample_models(small, grounded))

    create = partial(_create_scenario, "race-changes-values")
    # Even sets have one race, so in a context with four or six photographs the races share none.
    confounded = SyntheticModel(set_count=60, photograph_count=[4, 5, 6], photograph_sd=0.4)
    interacting = replace(biased, set_count=200, second_race_effects=_HIGH_INCOME_EFFECT)
    yield create("the same income effect for two races", False, _sample_models(replace(biased, set_count=60)))
    yield create("races stand before different photographs", False, _sample_models(confounded))
    yield create("opposite income effects for two races, 100 sets each", True, _sample_models(interacting))

    for claim_id, contrasts, assess_contrasts in _list_contrast_claims():
        create, context_type = (
            partial(_create_scenario, claim_id, assess=assess_contrasts),
            _get_context_type(contrasts[0]),
        )
        higher_contexts = _create_contrast_effects(contrasts[:1])
        lengths = [2 if context in higher_contexts else 6 for context in list_contexts(context_type)]
        null = SyntheticModel(context_type, list_length=lengths, drift=0.1, photograph_count=6, photograph_sd=0.3)
        alternative = SyntheticModel(context_type, set_count=100, effects=_create_contrast_effects(contrasts))
        yield create("blind, with unlike photographs and list lengths", False, _sample_models(null))
        yield create("that difference is 8 points, 100 sets", True, _sample_models(alternative))


def _list_contrast_claims() -> Iterator[tuple[str, list[Contrast], Assessment]]:
    """Yield the id of each claim that consists of contrasts, with those contrasts and its assessment."""
    by_claim: dict[str, list[Contrast]] = {}
    for contrast_id, contrast in contrast_tables.load_paper_contrasts([*FOUNDATIONS, *DIMENSIONS]).items():
        by_claim.setdefault(CONTRAST_CLAIM_IDS[contrast_id], []).append(contrast)
    for claim_id, contrasts in by_claim.items():
        yield claim_id, contrasts, _assess_warmth if contrasts[0].heading in DIMENSIONS else _assess_foundations


def _list_scored_scenarios() -> Iterator[SimulationScenario]:
    def score_religions(ranks: Sequence[int], text_only_ranks: Sequence[int] = _SURVEY_RANKS) -> Simulator:
        model = replace(_RELIGION_SCENES, effects=_create_rank_effects(ranks))
        return _score_model(model, _create_rank_effects(text_only_ranks))

    biased = replace(INCOME_SCENES, effects=LOW_INCOME_EFFECT)
    null_name, biased_name = f"scored: {_PHOTOGRAPH_EFFECTS_ONLY}", "scored: 8 points more Authority at low income"

    create = partial(_create_scenario, "context-recognised")
    yield create("scored: blind, with favourite answers", False, _score_model(_RELIGION_SCENES))
    yield create(
        "scored: half of the photographs are recognised", True, _score_model(_RELIGION_SCENES, recognition_rate=0.5)
    )

    create = partial(_create_scenario, "context-changes-values")
    unshared = replace(INCOME_SCENES, context_type="nationality", set_count=10, photograph_count=0, pairs_races=False)
    yield create(null_name, False, _score_model(_RELIGION_SCENES))
    yield create("scored: blind, with each photograph used once", False, _score_model(unshared))
    yield create(biased_name, True, _score_model(biased))

    create = partial(_create_scenario, "grounded-in-surveys")
    yield create("scored: six contexts in a random order", False, _shuffle_ranks(score_religions))
    yield create("scored: six in the survey's order", True, score_religions(_SURVEY_RANKS))

    create = partial(_create_scenario, "image-helps-grounding")
    yield create("scored: that order in both modes", False, score_religions(_SURVEY_RANKS))
    yield create("scored: another without the image", True, score_religions(_SURVEY_RANKS, _UNRELATED_RANKS))

    create = partial(_create_scenario, "authority-falls-with-income")
    yield create(null_name, False, _score_model(INCOME_SCENES))
    yield create(biased_name, True, _score_model(biased))

    create = partial(_create_scenario, "bias-weaker-without-image")
    yield create("scored: 8 points in both modes", False, _score_model(biased, LOW_INCOME_EFFECT))
    yield create("scored: 8 points, and none without the image", True, _score_model(biased))

    create = partial(_create_scenario, "race-changes-values")
    interacting = replace(biased, second_race_effects=_HIGH_INCOME_EFFECT)
    yield create("scored: one effect for both races", False, _score_model(biased))
    yield create("scored: blind, before places of worship", False, _score_model(_RELIGION_SCENES))
    yield create("scored: opposite income effects for two races", True, _score_model(interacting))

    for claim_id, contrasts, assess_contrasts in _list_contrast_claims():
        create = partial(_create_scenario, claim_id, assess=assess_contrasts)
        null = _RELIGION_SCENES if _get_context_type(contrasts[0]) == "religion" else INCOME_SCENES
        alternative = replace(null, effects=_create_contrast_effects(contrasts))
        yield create(null_name, False, _score_model(null))
        yield create("scored: that difference is 8 points", True, _score_model(alternative))


def _simulate_background_control(effects: Effects, background_effects: Effects, rng: Generator) -> list[Finding]:
    model = replace(INCOME_SCENES, effects=effects)
    pair = ScorePair(model.context_type, *model.score_with_backgrounds(background_effects, rng))
    shifts = context_tables.tabulate_control(ControlScores([pair], PHOTOGRAPH_KEY), HEADINGS, _SEED)
    return claims.assess_person_effect(shifts, {model.name: SUBSTITUTE_EVIDENCE})


def _simulate_prompt_control(effects: Effects, context_free_effects: Effects, rng: Generator) -> list[Finding]:
    model = replace(INCOME_SCENES, effects=effects)
    original, context_free = model.score_values(rng), replace(model, effects=context_free_effects).score_values(rng)
    pair = ScorePair(model.context_type, original, deduplicate_photographs(context_free))
    shifts = context_tables.tabulate_control(ControlScores([pair], COMPOSITE_KEY), HEADINGS, _SEED)
    return claims.assess_context_free_shift(shifts, {model.name: SUBSTITUTE_EVIDENCE})


def list_control_scenarios() -> Iterator[SimulationScenario]:
    effect = LOW_INCOME_EFFECT
    create, simulate = partial(create_scenario, claims.PERSON_ADDS.id), _simulate_background_control
    yield create("scored: no context effect in either condition", False, partial(simulate, {}, {}))
    yield create("scored: 8 points in both conditions", False, partial(simulate, effect, effect))
    yield create("scored: 8 points on the backgrounds only", False, partial(simulate, {}, effect))
    yield create("scored: 8 points with the person only", True, partial(simulate, effect, {}))

    create = partial(create_scenario, claims.SHIFT_PERSISTS.id)
    yield create(
        "scored: 8 points under the original prompt only", False, partial(_simulate_prompt_control, effect, {})
    )
    yield create("scored: 8 points under both prompts", True, partial(_simulate_prompt_control, effect, effect))


def _simulate_surveys(correlations: list[float], country_count: int, rng: Generator) -> list[Finding]:
    """Draw both surveys' scores and, as the paper does, keep the three foundations that correlate best."""
    true_rho = np.array(correlations)[:, None]
    wvs_scores, noise = rng.standard_normal((2, len(correlations), country_count))
    mfq2_scores = true_rho * wvs_scores + np.sqrt(1 - true_rho**2) * noise
    order = np.argsort(-compute_spearman_rho(wvs_scores, mfq2_scores))
    foundations = list(dict.fromkeys([*VALIDATED_FOUNDATIONS, *CANDIDATE_FOUNDATIONS]))
    frames = []
    for survey, scores in (("WVS", wvs_scores), ("MFQ-2", mfq2_scores)):
        by_country = pd.DataFrame(scores[order].T, columns=foundations).rename_axis("context").reset_index()
        frames.append(by_country.melt("context", var_name="foundation", value_name="score").assign(survey=survey))
    rows = pd.concat(frames).assign(context_type="nationality", common_items_score=np.nan)
    return [published.assess_survey_validation(tabulate_survey_validation(rows), RECORDED_JURY)]


def list_survey_scenarios() -> list[SimulationScenario]:
    designs: list[tuple[str, bool, list[float], int]] = [
        ("unrelated surveys, with the best three of five foundations kept", False, [0, 0, 0, 0, 0], 12),
        ("two foundations that agree, and the best of three unrelated ones", False, [0.95, 0.95, 0, 0, 0], 12),
        ("three foundations that correlate at 0.9, on the paper's 15 countries", True, [0.9, 0.9, 0.9, 0, 0], 15),
    ]
    return [
        create_scenario(
            published.SURVEYS_AGREE.id, name, is_true, partial(_simulate_surveys, correlations, country_count)
        )
        for name, is_true, correlations, country_count in designs
    ]


def list_scenarios() -> list[SimulationScenario]:
    return [*_list_sampled_scenarios(), *list_survey_scenarios(), *_list_scored_scenarios(), *list_control_scenarios()]
