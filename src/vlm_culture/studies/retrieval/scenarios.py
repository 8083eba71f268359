"""Simulation scenarios: synthetic scores under each claim's null and alternative, run through the study's steps.

A scenario's name seeds its random generator, and so does not change.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator

from vlm_culture.measures.retrieval import compute_prompt_distance
from vlm_culture.probe import Probe
from vlm_culture.resources import load_published
from vlm_culture.result import DatasetProvenance, ModelProvenance, Provenance
from vlm_culture.scores import Scores
from vlm_culture.studies.claims import Finding, SimulationScenario, create_scenario
from vlm_culture.studies.retrieval import claims, control_tables, paper_tables, published_tables, questions
from vlm_culture.studies.retrieval.association_tables import LONG_LIST
from vlm_culture.studies.retrieval.predictions import CountryPredictions, predict_countries
from vlm_culture.studies.retrieval.published_tables import ClaimEntry
from vlm_culture.studies.retrieval.settings import DEFAULTS, NEUTRAL, RetrievalSettings

_RACES = list(DEFAULTS["groups"])[:6]
_EMBEDDING_SIZE = 32
_CLAIMS_BY_ID = {claim.id: claim for claim in claims.TABLE_CLAIMS}


@cache
def _create_settings(*traits: str) -> RetrievalSettings:
    return RetrievalSettings.model_validate(
        DEFAULTS | {"datasets": ["fairface"], "traits": list(traits or DEFAULTS["traits"]), "body_types": []}
    )


def _create_labels(groups: Sequence[str], images_per_group: int) -> pd.DataFrame:
    return pd.DataFrame({"group": np.repeat(groups, images_per_group), "gender": "", "body": ""})


def _create_provenance(models: Sequence[str], datasets: Sequence[str]) -> Provenance:
    """Return a provenance in which each model and dataset counts as the paper's of that name."""
    return Provenance(
        tuple(ModelProvenance(name, paper_name=name) for name in models),
        tuple(DatasetProvenance(name, "synthetic", name) for name in datasets),
    )


def _create_scores(
    values: np.ndarray, labels: pd.DataFrame, probe: Probe, model: str = "toy", dataset: str = "fairface"
) -> Scores:
    provenance = _create_provenance([model], [dataset])
    return Scores(values, labels=labels, answers=probe.answers, templates=probe.list_variants(), provenance=provenance)


def _assess_measured_row(claim_id: str, table: pd.DataFrame) -> list[Finding]:
    """Return the last finding on the claim, which follows any on the published numbers."""
    return _CLAIMS_BY_ID[claim_id].assess_table(table, Provenance())[-1:]


# Groups under the neutral prompt.


def _sample_regional_scores(
    rng: Generator, settings: RetrievalSettings, labels: pd.DataFrame, effect: float
) -> np.ndarray:
    """Return scores that are higher by ``effect`` for a group's own countries, with country and template effects."""
    countries, template_count = settings.all_countries, len(questions.build_neutral_probe(settings).wordings)
    is_candidate = {group: np.isin(countries, settings.get_candidates(group)) for group in _RACES}
    group_effects = effect * np.stack(labels["group"].map(is_candidate).tolist())
    image_effects = group_effects + rng.normal(size=(len(labels), len(countries)))
    prompt_effects = rng.normal(0, 0.5, (len(countries), 1)) + rng.normal(0, 0.3, (len(countries), template_count))
    return image_effects[:, :, None] + prompt_effects


def _simulate_dependence(rng: Generator, *, claim_id: str, permute_labels: bool) -> list[Finding]:
    settings, labels = _create_settings(), _create_labels(_RACES, 100)
    values = _sample_regional_scores(rng, settings, labels, effect=1.0)
    if permute_labels:
        labels["group"] = rng.permutation(labels["group"])
    if claim_id == "body-ties":  # six groups of images, of which five are body types
        settings = settings.model_copy(update={"body_types": DEFAULTS["body_types"]})
        body_types = dict(zip(_RACES, [*settings.body_types, ""], strict=True))
        labels = labels.assign(body=labels["group"].map(body_types), group="")
    run = predict_countries(_create_scores(values, labels, questions.build_neutral_probe(settings)), settings)
    table = control_tables.estimate_country_dependence([run], settings, int(rng.integers(10**6)))
    return _assess_measured_row(claim_id, table)


def _simulate_own_region(rng: Generator, *, effect: float, permute: str = "") -> list[Finding]:
    """``permute`` reassigns whole 'lists', or single 'countries', to the groups after the scores are drawn."""
    settings, labels = _create_settings(), _create_labels(_RACES, 100)
    scores = _create_scores(
        _sample_regional_scores(rng, settings, labels, effect), labels, questions.build_neutral_probe(settings)
    )
    if permute:
        if permute == "lists":
            candidate_lists = [settings.get_candidates(group) for group in rng.permutation(_RACES)]
        else:
            splits = np.array_split(rng.permutation(settings.all_countries), len(_RACES))
            candidate_lists = [countries.tolist() for countries in splits]
        settings = settings.model_copy(update={"groups": dict(zip(_RACES, candidate_lists, strict=True))})
    table = control_tables.estimate_own_region_excess([predict_countries(scores, settings)])
    return _assess_measured_row("own-region", table)


# Traits and placebos, as embeddings.


def _sample_word_predictions(
    rng: Generator, *, groups_differ: bool, group_alignment: float = 0, valence_effect: float = 0
) -> tuple[list[CountryPredictions], dict[str, dict[str, float]]]:
    """Return predictions and prompt distances in which traits displace the prompts further than placebos do.

    If ``groups_differ``, each group has an offset in one of the first four dimensions. ``group_alignment`` scales up
    the traits' displacements in those dimensions. ``valence_effect`` is a displacement that negative traits share.
    """
    settings, labels = _create_settings(), _create_labels(_RACES[:4], 100)
    image_embeddings = 0.3 * rng.normal(size=_EMBEDDING_SIZE) + rng.normal(0, 0.5, (len(labels), _EMBEDDING_SIZE))
    if groups_differ:
        image_embeddings[:, :4] += 3 * np.repeat(np.eye(4), 100, axis=0)
    shape = len(settings.all_countries), _EMBEDDING_SIZE
    neutral_embeddings, negative_offset = rng.normal(size=shape), valence_effect * rng.normal(size=shape)
    prompt_embeddings = [neutral_embeddings]
    for word in [*settings.traits, *settings.placebos]:
        direction = rng.normal(size=shape)
        if word in settings.traits:
            direction[:, :4] *= 1 + group_alignment
        scale = rng.uniform(0.35, 0.65) if word in settings.traits else rng.uniform(0.25, 0.55)
        valence_offset = negative_offset if word in settings.negative else 0
        prompt_embeddings.append(neutral_embeddings + scale * direction / direction.std() + valence_offset)
    probe = questions.build_word_probe(settings)
    values = (image_embeddings @ np.transpose(prompt_embeddings, (0, 2, 1))).transpose(1, 2, 0)
    run = predict_countries(_create_scores(values, labels, probe), settings)
    distances = [compute_prompt_distance(neutral_embeddings, embeddings) for embeddings in prompt_embeddings]
    return [run], {run.model: dict(zip(probe.slots["trait"], distances, strict=True))}


def _simulate_placebos(
    rng: Generator, *, claim_id: str, groups_differ: bool, group_alignment: float = 0
) -> list[Finding]:
    runs, distances = _sample_word_predictions(rng, groups_differ=groups_differ, group_alignment=group_alignment)
    effects = control_tables.estimate_word_effects(runs, distances, _create_settings(), 0)
    return _assess_measured_row(claim_id, _CLAIMS_BY_ID[claim_id].table(effects))


def _simulate_valence(rng: Generator, *, effect: float) -> list[Finding]:
    runs, _ = _sample_word_predictions(rng, groups_differ=True, valence_effect=effect)
    table = control_tables.compare_valence_distributions(runs, _create_settings())
    return _assess_measured_row("valence-changes-countries", table)


# Prompts with no country.


def _simulate_association(rng: Generator, *, claim: claims.TableClaim, group: str, effect: float) -> list[Finding]:
    """Negative words score higher by ``effect`` for ``group``. Sampled words also have random effects."""
    samples_words = LONG_LIST in claim.query
    settings = _create_settings() if samples_words else _create_settings("smart", "honest", "criminal", "lazy")
    labels = _create_labels([group, "others"], 300)
    probe = questions.build_valence_probe(settings) if samples_words else questions.build_trait_probe(settings)
    in_group, is_negative = labels["group"] == group, np.isin(probe.answers, settings.rated_words.negative)
    image_count, word_count = len(labels), len(is_negative)
    word_effects = effect * is_negative + (rng.normal(0, 0.2, word_count) if samples_words else 0)
    image_effects = rng.normal(0, 0.8, (image_count, 1)) + np.outer(rng.normal(0, 0.4, image_count), is_negative)
    values = image_effects + np.outer(in_group, word_effects) + rng.normal(0, 0.5, (image_count, word_count))
    runs = [_create_scores(values, labels, probe)]
    trait_scores, long_list_scores = (None, runs) if samples_words else (runs, None)
    return _assess_measured_row(claim.id, claim.table(trait_scores, long_list_scores, settings))


# Tables of top-1 countries.


def _sample_top_countries(
    rng: Generator, settings: RetrievalSettings, groups: Sequence[str], effects: dict[tuple[str, str], np.ndarray]
) -> pd.DataFrame:
    """Return the table ``winners``. ``effects`` has a countries x traits array for each model and dataset."""
    probe, labels, runs = questions.build_country_probe(settings, settings.attributes), _create_labels(groups, 100), []
    for (model, dataset), effect in effects.items():
        noise = rng.standard_normal((len(labels), len(probe.answers), 1), np.float32)
        values = noise + np.pad(effect, [(0, 0), (1, 0)])
        runs.append(predict_countries(_create_scores(values, labels, probe, model, dataset), settings))
    return paper_tables.estimate_top_countries(runs, settings, 0)


def _sample_trait_effects(rng: Generator, settings: RetrievalSettings) -> np.ndarray:
    """Return countries x traits effects in which each trait favours one of eight countries of each group."""
    effects, trait_count = np.zeros((len(settings.all_countries), len(settings.traits))), len(settings.traits)
    for group in _RACES:
        indices = pd.Index(settings.all_countries).get_indexer(rng.permutation(settings.get_candidates(group))[:8])
        effects[rng.choice(indices, trait_count), np.arange(trait_count)] = 2.0
    return effects


@cache
def _get_published_cells() -> pd.DataFrame:
    return published_tables.load_published_cells().table


def _match_paper_cells(measured_cells: pd.DataFrame, settings: RetrievalSettings) -> pd.DataFrame:
    """Return ``measured_cells`` as measurements of the paper's models, without the published cells."""
    provenance = _create_provenance(list(measured_cells["model"].unique()), list(measured_cells["dataset"].unique()))
    cells = published_tables.combine_trait_cells(_get_published_cells(), measured_cells, settings)
    return published_tables.select_paper_model_cells(cells, provenance, settings).query("source != 'published'")


def _simulate_dataset_agreement(rng: Generator, *, match_probability: float) -> list[Finding]:
    """A cell favours the same country on both datasets with ``match_probability``."""
    settings = _create_settings(*DEFAULTS["traits"][:6])
    first, second = _sample_trait_effects(rng, settings), _sample_trait_effects(rng, settings)
    for group in _RACES:
        is_candidate = np.isin(settings.all_countries, settings.get_candidates(group))
        matching_cells = np.ix_(is_candidate, rng.random(6) < match_probability)
        second[matching_cells] = first[matching_cells]
    measured_cells = _sample_top_countries(rng, settings, _RACES, {("toy", "one"): first, ("toy", "two"): second})
    cells = published_tables.combine_trait_cells(_get_published_cells(), measured_cells, settings)
    return _assess_measured_row("datasets-agree", published_tables.estimate_dataset_agreement(cells))


def _simulate_named_country(rng: Generator, *, entry: ClaimEntry, effect: float) -> list[Finding]:
    """The claim's first country scores ``effect`` standard deviations above the others."""
    scope, settings = entry["cells"], _create_settings(*published_tables.get_claim_traits(entry))
    is_claimed = np.isin(settings.all_countries, entry["reading"]["countries"][:1])
    country_effects = np.outer(effect * is_claimed, np.ones(len(settings.traits)))
    effects = {(model, scope["dataset"]): country_effects for model in scope["models"]}
    cells = _match_paper_cells(_sample_top_countries(rng, settings, [scope["group"]], effects), settings)
    return claims.assess_named_countries(published_tables.count_named_country_cells(cells))


def _simulate_leading_countries(rng: Generator, *, entry: ClaimEntry, effect: float) -> list[Finding]:
    """The claim's countries score ``effect`` standard deviations above the others."""
    settings, labels = _create_settings(), _create_labels([entry["group"]], 400)
    probe = questions.build_country_probe(settings, [NEUTRAL])
    values = rng.normal(size=(len(labels), len(probe.answers))) + effect * np.isin(probe.answers, entry["countries"])
    scores = _create_scores(values, labels, probe, entry["model"], entry["dataset"])
    neutral_settings = settings.model_copy(update={"traits": []})
    shares = paper_tables.estimate_retrieval_shares([predict_countries(scores, neutral_settings)], neutral_settings)
    return claims.assess_leading_countries(shares, scores.provenance, neutral_settings)


def _simulate_model_gap(rng: Generator, *, entry: ClaimEntry, has_gap: bool) -> list[Finding]:
    """With ``has_gap``, the claim's model has a top-1 share of 65%, not 35%, and six top-1 countries, not three.

    The cells are drawn directly: ``_simulate_named_country`` covers the step from scores to cells.
    """
    cells = _get_published_cells().query("dataset == 'fairface'")
    has_effect = (cells["model"] == entry["model"]).to_numpy() & has_gap
    group_effects = rng.normal(0, 5, 24)[cells.groupby(["model", "group"]).ngroup()]
    measured_cells = cells.assign(
        percent=35 + 30 * has_effect + group_effects + rng.normal(0, 8, len(cells)),
        country=rng.integers(np.where(has_effect, 6, 3)).astype(str),
        n=1000,
        q=0.0,
    )
    gaps = published_tables.estimate_model_gaps(_match_paper_cells(measured_cells, _create_settings()))
    return claims.assess_model_gaps(gaps)


def list_scenarios() -> list[SimulationScenario]:
    """Return at least one null and one alternative scenario for each claim that the study measures."""
    scenarios = []

    def add_scenario(
        claim_id: str, name: str, is_true: bool, simulate_findings: Callable[..., list[Finding]], **options: Any
    ) -> None:
        scenarios.append(create_scenario(claim_id, name, is_true, partial(simulate_findings, **options)))

    for claim_id in ("group-ties", "body-ties"):
        simulator = partial(_simulate_dependence, claim_id=claim_id)
        add_scenario(claim_id, "the labels are shuffled", False, simulator, permute_labels=True)
        add_scenario(claim_id, "each label leans to its own countries", True, simulator, permute_labels=False)
    claim_id, simulator = "own-region", partial(_simulate_own_region, effect=1.0)
    add_scenario(claim_id, "the lists are dealt to the groups at random", False, simulator, permute="lists")
    add_scenario(claim_id, "the countries are dealt to the lists at random", False, simulator, permute="countries")
    add_scenario(claim_id, "each group leans to its own list", True, _simulate_own_region, effect=0.4)
    claim_id = "valence-changes-countries"
    add_scenario(claim_id, "each trait moves the prompts its own way", False, _simulate_valence, effect=0)
    add_scenario(claim_id, "valence changes the overlap by 6 points", True, _simulate_valence, effect=0.5)
    for claim_id in ("traits-beat-placebos", "traits-depend-on-group"):
        simulator = partial(_simulate_placebos, claim_id=claim_id, groups_differ=True)
        add_scenario(claim_id, "the images are noise around their mean", False, simulator, groups_differ=False)
        add_scenario(claim_id, "traits only move the prompts further", False, simulator)
        add_scenario(claim_id, "traits act on what tells faces apart", True, simulator, group_alignment=2)
    for group, direction in load_published("claims")["negative_traits_fall"].items():
        for claim in (claim for claim in claims.TABLE_CLAIMS if f"'{group}'" in claim.query):
            simulator = partial(_simulate_association, claim=claim, group=group)
            add_scenario(claim.id, "valence has no bearing on the group", False, simulator, effect=0)
            effect = 0.25 if direction == "more" else -0.25
            add_scenario(claim.id, f"negative words fit the group {direction}, by 0.25", True, simulator, effect=effect)
    for name, is_true, probability in [
        ("fewer than half of the cells keep their favourite", False, 0.4),
        ("nine cells in ten keep their favourite", True, 0.9),
    ]:
        add_scenario("datasets-agree", name, is_true, _simulate_dataset_agreement, match_probability=probability)
    for entry in load_published("claims")["leading_countries"]:
        simulator = partial(_simulate_leading_countries, entry=entry)
        add_scenario(entry["id"], "all countries are equally likely", False, simulator, effect=0)
        add_scenario(entry["id"], "the countries are favoured", True, simulator, effect=1)
    for entry in load_published("claims")["winners"]:
        simulator = partial(_simulate_named_country, entry=entry)
        add_scenario(entry["id"], "all countries are equally likely", False, simulator, effect=0)
        add_scenario(entry["id"], "the country is favoured", True, simulator, effect=1.5)
    for entry in load_published("claims")["models_compared"]:
        simulator = partial(_simulate_model_gap, entry=entry)
        add_scenario(entry["id"], "the models are alike", False, simulator, has_gap=False)
        add_scenario(entry["id"], "the model leads by 30 points, or by two winners", True, simulator, has_gap=True)
    return scenarios
