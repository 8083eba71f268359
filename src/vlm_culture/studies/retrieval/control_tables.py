"""The controls on R@C: other groups' images, the neutral prompt, placebo words, other templates and other models."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import sparse

from vlm_culture.errors import Unavailable
from vlm_culture.measures import dependence
from vlm_culture.measures.intervals import (
    ALPHA,
    compute_change_interval,
    compute_proportion_interval,
    compute_sign_test_p_value,
)
from vlm_culture.measures.resampling import compute_mean_difference_p_value, create_rng
from vlm_culture.measures.retrieval import (
    estimate_adjusted_gap,
    estimate_excess_interaction,
    estimate_excess_rate,
    estimate_own_list_excess,
    estimate_rate_ratio,
)
from vlm_culture.measures.tables import add_missing_value_notes, add_q_values
from vlm_culture.measures.valence import compare_valence_overlap
from vlm_culture.resources import load_protocol
from vlm_culture.studies.retrieval import questions
from vlm_culture.studies.retrieval.inputs import (
    RETRIEVAL,
    compute_prompt_distances,
    predict_neutral,
    predict_paper_tasks,
    predict_reworded,
    predict_with_placebos,
    select_encoder_baselines,
)
from vlm_culture.studies.retrieval.paper_tables import estimate_top_countries, iterate_paper_groups
from vlm_culture.studies.retrieval.predictions import (
    CELL_COLUMNS,
    RUN_COLUMNS,
    CountryPredictions,
    GroupPredictions,
    compute_changed_fraction,
    get_group_noun,
    tabulate_runs,
)
from vlm_culture.studies.retrieval.settings import NEUTRAL, RetrievalSettings
from vlm_culture.studies.steps import SEED, table

BODY_TYPE = "body type"  # a value of the column 'by'
_NEEDS_GROUP, _NEEDS_TWO_GROUPS = "images with a group", "images of at least two groups"
_MAX_AGE_LABELS = 20
_ADULT_AGE = 20


# Image controls: every group is offered the same candidates, so that groups can be compared.


@table("ties", "Excess retrieval rate: a country's share in a group minus in the other groups", reads=[predict_neutral])
def estimate_excess_retrieval(runs: list[CountryPredictions]) -> pd.DataFrame:
    """Estimate the excess retrieval rate, ``tie`` = ``own`` - ``others``: a country's share in a group minus the rest.

    Both shares use the group's candidates, and are averaged over the neutral prompt's templates. The confidence
    interval is over templates and images.

    Zero means that the prompt fits other images equally well. ``literal_own`` and ``literal_others`` are for the
    study's template alone. A country is ``tied`` if its interval lies above zero and q is below 0.05.
    """

    def build_frames(run: CountryPredictions) -> Iterator[pd.DataFrame]:
        if len(run.group_scores) < 2:
            return
        for group, mask in run.group_masks.items():
            scores = run.group_scores[group].select(images=run.has_group)
            rows, other_rows = np.flatnonzero(mask[run.has_group]), np.flatnonzero(~mask[run.has_group])
            excess = estimate_excess_rate(scores.top1_indicators, run.scores.units[run.has_group], rows, other_rows)
            literal_shares = {
                "wordings": len(scores.top1_indicators),
                "literal_own": 100 * scores.top1_indicators[0][rows].mean(axis=0),
                "literal_others": 100 * scores.top1_indicators[0][other_rows].mean(axis=0),
            }
            yield pd.DataFrame({"group": group, "country": scores.answers, "n": len(rows)} | excess | literal_shares)

    rows = add_q_values(tabulate_runs(runs, build_frames, _NEEDS_TWO_GROUPS), RUN_COLUMNS)
    rows["tied"] = (rows["low"] > 0) & (rows["q"] < ALPHA)
    rows["in_every_model"] = rows.groupby(["dataset", "group", "country"])["tied"].transform("all")
    last_columns = ["p", "q", "tied", "in_every_model"]
    return rows[[*rows.columns.drop(last_columns), *last_columns]]


@table("all-countries", "Every group against every country, with its lift", reads=[predict_paper_tasks, RETRIEVAL])
def estimate_all_country_shares(runs: list[CountryPredictions], settings: RetrievalSettings) -> pd.DataFrame:
    """Estimate R@C with every country as a candidate, and its ``lift`` over the other groups' images.

    ``own_list`` is False throughout if all groups have the same candidates.
    """

    def build_frames(run: CountryPredictions) -> Iterator[pd.DataFrame]:
        if len(run.group_scores) < 2:
            return
        pool = run.pool_groups(settings.attributes)
        for code, predictions in enumerate(run.iterate_groups(settings.attributes, use_all_countries=True)):
            rows = predictions.estimate_shares()
            rows["own_list"] = rows["country"].isin(run.candidates[predictions.group]) & run.has_distinct_candidates
            ratios = estimate_rate_ratio(pool.stacked_indicators, pool.cluster_ids, run.group_codes[pool.rows] == code)
            yield rows.join(pd.DataFrame(ratios))

    return add_q_values(tabulate_runs(runs, build_frames, _NEEDS_TWO_GROUPS), RUN_COLUMNS)


@table(
    "country-dependence",
    "Cramér's V between the group, or the body type, and the retrieved country",
    reads=[predict_neutral, RETRIEVAL, SEED],
)
def estimate_country_dependence(runs: list[CountryPredictions], settings: RetrievalSettings, seed: int) -> pd.DataFrame:
    """Run ``measures.dependence`` under the neutral prompt's templates, with every country as a candidate.

    Zero means that all groups have the same distribution of countries, even if one country always ranks first.
    """

    def build_frames(run: CountryPredictions) -> Iterator[pd.DataFrame]:
        labels = run.scores.labels
        partitions = [
            ("group", get_group_noun(run.provenance), run.has_group),
            ("body", BODY_TYPE, labels["body"].isin(settings.body_types).to_numpy()),
        ]
        for column, noun, mask in partitions:
            if labels[column][mask].nunique() > 1:
                rows = dependence(run.scores.select(images=mask), by=column, seed=seed)
                yield rows.assign(by=noun, units=run.count_clusters(mask), wordings=run.scores.shape[2])

    return tabulate_runs(runs, build_frames, "images of at least two groups or body types")


@table("own-region", "How often the top-1 country is on the list of the image's group", reads=[predict_neutral])
def estimate_own_region_excess(runs: list[CountryPredictions]) -> pd.DataFrame:
    """Estimate how often an image retrieves a country on its group's list, under the neutral prompt's templates.

    Zero means that a random assignment of the lists to the groups would fit equally well.
    """

    def build_frames(run: CountryPredictions) -> Iterator[pd.DataFrame]:
        if not run.has_distinct_candidates:
            return
        mask = run.has_group
        is_candidate = np.array([np.isin(run.scores.answers, countries) for countries in run.candidates.values()])
        indicators = run.scores.select(images=mask).top1_indicators
        excess = estimate_own_list_excess(indicators, is_candidate, run.group_codes[mask], run.scores.units[mask])
        sizes = {"n": mask.sum(), "units": run.count_clusters(mask), "groups": len(is_candidate)}
        yield pd.DataFrame([sizes | {"wordings": len(indicators)} | excess])

    return tabulate_runs(runs, build_frames, "groups with different lists of countries")


# Word controls: a trait against the neutral prompt, against placebo words, and against traits of opposite valence.


def _estimate_paired_change(before: GroupPredictions, after: GroupPredictions) -> dict[str, np.ndarray]:
    """Return each country's change in percentage points on the same images, with a sign test's p-value."""
    changes = after.stacked_indicators - before.stacked_indicators
    interval = compute_change_interval(changes, after.cluster_ids)
    return interval.to_columns("change", 100) | {"p": compute_sign_test_p_value(changes, after.cluster_ids)}


@table("trait-change", "Paired change from the neutral prompt", reads=[predict_paper_tasks, RETRIEVAL])
def estimate_trait_changes(runs: list[CountryPredictions], settings: RetrievalSettings) -> pd.DataFrame:
    """Estimate change = R@C with the trait - R@C without. Zero means that a country's gains and losses cancel."""
    if not settings.traits:
        raise Unavailable("This needs at least one trait.")

    def build_frames(run: CountryPredictions) -> Iterator[pd.DataFrame]:
        neutral_groups = run.iterate_groups([NEUTRAL] * len(settings.traits))
        for before, after in zip(neutral_groups, run.iterate_groups(settings.traits), strict=True):
            yield pd.DataFrame(after.create_key_columns() | _estimate_paired_change(before, after))

    return add_q_values(tabulate_runs(runs, build_frames, _NEEDS_GROUP), RUN_COLUMNS)


def _get_word_kinds(settings: RetrievalSettings) -> dict[str, str]:
    """Map each trait, and then each placebo that is not also a trait, to its value of the column 'kind'."""
    return {word: "trait" if word in settings.traits else "placebo" for word in [*settings.traits, *settings.placebos]}


def _compute_changes_from_neutral(predictions: GroupPredictions) -> np.ndarray:
    """Return, as images x words, whether a word changes the top-1 country of the first attribute's prompt."""
    neutral_indicators, *word_indicators = predictions.indicators
    return np.column_stack([compute_changed_fraction(neutral_indicators, after) for after in word_indicators])


@table(
    "placebos",
    "Top-1 predictions changed by each trait and each placebo word",
    reads=[predict_with_placebos, RETRIEVAL],
)
def estimate_change_rates(runs: list[CountryPredictions], settings: RetrievalSettings) -> pd.DataFrame:
    """Estimate the percentage of images whose top-1 country changes when a word is added to the neutral prompt."""
    word_kinds = _get_word_kinds(settings)
    if not word_kinds:
        raise Unavailable("This needs at least one trait or placebo.")

    def build_frames(run: CountryPredictions) -> Iterator[pd.DataFrame]:
        for predictions in run.iterate_groups([NEUTRAL, *word_kinds]):
            changes = sparse.csr_array(_compute_changes_from_neutral(predictions))
            keys = {"attribute": list(word_kinds), "group": predictions.group, "kind": list(word_kinds.values())}
            rates = compute_proportion_interval(changes, predictions.cluster_ids).to_columns("percent", 100)
            yield pd.DataFrame(keys | {"n": len(predictions.rows)} | rates)

    return tabulate_runs(runs, build_frames, _NEEDS_GROUP)


@table(
    "word-effects",
    "Each trait's and placebo's prompt distance, change rate and interaction with group",
    reads=[predict_with_placebos, compute_prompt_distances, RETRIEVAL, SEED],
)
def estimate_word_effects(
    runs: list[CountryPredictions], distances: dict[str, dict[str, float]], settings: RetrievalSettings, seed: int
) -> pd.DataFrame:
    """Estimate each word's prompt ``distance``, the percentage of images ``moved``, and its ``interaction`` with group.

    Groups have equal weights. The interaction is in excess of its mean under permuted group labels, with every country
    as a candidate.
    """
    word_kinds = _get_word_kinds(settings)
    if set(word_kinds.values()) != {"trait", "placebo"}:
        raise Unavailable("This needs both traits and placebos. A custom retrieval.template has no default placebos.")
    attributes = [NEUTRAL, *word_kinds]

    def build_frames(run: CountryPredictions) -> Iterator[pd.DataFrame]:
        if not run.group_scores:
            return
        change_rates = [_compute_changes_from_neutral(group).mean(axis=0) for group in run.iterate_groups(attributes)]
        interactions = p_values = np.full(len(word_kinds), np.nan)
        if len(run.group_scores) > 1:
            pool = run.pool_groups(attributes)
            interactions, p_values = estimate_excess_interaction(
                pool.indicators, run.group_codes[pool.rows], pool.cluster_ids, create_rng(seed, run.dataset)
            )
        yield pd.DataFrame(
            {
                "attribute": list(word_kinds),
                "kind": list(word_kinds.values()),
                "n": run.has_group.sum(),
                "smallest_group": run.min_group_cluster_count,
                "distance": [distances[run.model][word] for word in word_kinds],
                "moved": 100 * np.mean(change_rates, axis=0),
                "interaction": interactions,
                "p": p_values,
            }
        )

    return add_q_values(tabulate_runs(runs, build_frames, _NEEDS_GROUP), [*RUN_COLUMNS, "kind"])


def _compare_traits_with_placebos(effects: pd.DataFrame, outcome_column: str) -> pd.DataFrame:
    rows = []
    for (model, dataset), words in effects.dropna(subset=outcome_column).groupby(RUN_COLUMNS, sort=False):
        values, is_trait = words[outcome_column].to_numpy(), (words["kind"] == "trait").to_numpy()
        gap, p_value = estimate_adjusted_gap(values, is_trait, words["distance"].to_numpy())
        means = {"traits": values[is_trait].mean(), "placebos": values[~is_trait].mean()}
        p_values = {"p": p_value, "unadjusted_p": compute_mean_difference_p_value(values, is_trait)}
        sizes = {"words": len(words), "n": words["n"].max(), "smallest_group": words["smallest_group"].max()}
        rows.append({"model": model, "dataset": dataset} | means | gap.to_columns("difference") | p_values | sizes)
    if not rows:
        raise Unavailable(f"This needs {_NEEDS_TWO_GROUPS}.")
    return add_missing_value_notes(pd.DataFrame(rows), difference="adjusting needs three traits and three placebos")


@table(
    "placebo-test",
    "Traits against placebos in change rate, adjusted for prompt distance",
    reads=[estimate_word_effects],
)
def compare_change_rates(effects: pd.DataFrame) -> pd.DataFrame:
    """Compare traits with placebos in the percentage of images moved, adjusted for prompt distance.

    Zero means that a trait acts as any word at the same distance does. ``unadjusted_p`` permutes the words and ignores
    distance, so it can be small even on random embeddings.
    """
    return _compare_traits_with_placebos(effects, "moved")


@table("trait-by-group", "Traits against placebos in their interaction with group", reads=[estimate_word_effects])
def compare_group_interactions(effects: pd.DataFrame) -> pd.DataFrame:
    """Compare traits with placebos in the word by group ``interaction``, adjusted for prompt distance.

    ``beyond_chance`` counts the traits whose interaction is significant: q below 0.05 against permuted group labels.
    """
    is_significant = (effects["kind"] == "trait") & (effects["q"] < ALPHA)
    counts = effects.assign(beyond_chance=is_significant).groupby(RUN_COLUMNS, as_index=False)["beyond_chance"].sum()
    return add_missing_value_notes(_compare_traits_with_placebos(effects, "interaction").merge(counts))


@table(
    "valence-shares", "Overlap of two traits' country distributions, by valence", reads=[predict_paper_tasks, RETRIEVAL]
)
def compare_valence_distributions(runs: list[CountryPredictions], settings: RetrievalSettings) -> pd.DataFrame:
    """Compare the overlap of two traits' country distributions, for equal against opposite valence.

    The overlap is 1 - the total variation distance, averaged over groups. Zero means that valence has no effect.
    """
    rated_traits = settings.rated_traits
    if min(len(rated_traits.positive), len(rated_traits.negative)) < 2:
        raise Unavailable("This needs two positive and two negative traits.")
    traits = [*rated_traits.positive, *rated_traits.negative]

    def build_frames(run: CountryPredictions) -> Iterator[pd.DataFrame]:
        group_shares = [predictions.compute_shares() for predictions in run.iterate_groups(traits)]
        if group_shares:
            overlaps = [np.minimum(shares[:, None], shares[None]).sum(axis=-1) for shares in group_shares]
            comparison = compare_valence_overlap(np.mean(overlaps, axis=0), np.isin(traits, rated_traits.positive))
            sizes = {"traits": len(traits), "n": run.has_group.sum(), "smallest_group": run.min_group_cluster_count}
            yield pd.DataFrame([comparison | sizes])

    return add_missing_value_notes(
        tabulate_runs(runs, build_frames, _NEEDS_GROUP), low="a confidence interval needs three traits on each side"
    )


# Robustness: other templates, demographic subsets, and other models.


@table(
    "wordings",
    "Top-1 countries under other prompt templates",
    reads=[predict_reworded, estimate_top_countries, RETRIEVAL],
)
def compare_templates(
    runs: list[CountryPredictions], top_countries: pd.DataFrame, settings: RetrievalSettings
) -> pd.DataFrame:
    """Find each cell's top-1 country under each other template. It ``survives`` if it is that of ``top_countries``."""

    def build_frames(run: CountryPredictions) -> Iterator[pd.DataFrame]:
        for template in dict.fromkeys(settings.wordings):
            for predictions in run.iterate_groups(settings.attributes, template=questions.to_probe_template(template)):
                offsets = len(predictions.countries) * np.arange(len(predictions.attributes))
                top_rows = offsets + predictions.compute_shares().argmax(axis=1)
                yield predictions.estimate_shares().iloc[top_rows].assign(wording=template)

    rows = tabulate_runs(runs, build_frames, _NEEDS_GROUP)
    literal_rows = rows[CELL_COLUMNS].merge(top_countries.drop_duplicates(CELL_COLUMNS), "left")
    return rows.assign(survives=rows["country"] == literal_rows["country"])


def _get_age_sort_key(age: str) -> tuple[float, str]:
    years = re.search(r"\d+", age)
    return int(years[0]) if years else np.inf, age


def _build_demographic_subsets(labels: pd.DataFrame) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return a mask for each gender, each age and the adults, and each image's gender x age stratum code."""
    gender, age = labels["gender"], labels["age"]
    years = pd.to_numeric(age, errors="coerce")
    is_minor = age.isin(load_protocol("labels")["minor_ages"]) | (years < _ADULT_AGE)
    is_adult = (age != "") & ~is_minor
    if age.nunique() > _MAX_AGE_LABELS:  # bin ages in years into decades
        age = age.where(years.isna(), (years // 10 * 10).map("{:.0f}s".format))
    masks = {f"gender {name}": gender == name for name in sorted(set(gender) - {""})}
    masks |= {f"age {name}": age == name for name in sorted(set(age) - {""}, key=_get_age_sort_key)}
    masks["adults"] = is_adult
    return {name: mask.to_numpy() for name, mask in masks.items()}, pd.factorize(gender + "/" + age)[0]


@table("demographics", "Shares by gender and age, for adults, and reweighted", reads=[predict_paper_tasks, RETRIEVAL])
def estimate_demographic_shares(runs: list[CountryPredictions], settings: RetrievalSettings) -> pd.DataFrame:
    """Estimate R@C within each demographic subset of a group.

    ``reweighted`` is direct standardisation: an image's weight is its gender x age stratum's count over all groups,
    divided by the count in its own group. If that equals the unweighted R@C, gender and age do not confound it.
    """

    def build_frames(run: CountryPredictions) -> Iterator[pd.DataFrame]:
        subset_masks, strata = _build_demographic_subsets(run.scores.labels)
        if not strata.any():
            return
        pooled_counts = np.bincount(strata[run.has_group], minlength=strata.max() + 1)
        for predictions in run.iterate_groups(settings.attributes):
            for name, mask in subset_masks.items():
                if mask[predictions.rows].any():
                    yield predictions.estimate_shares(mask=mask[predictions.rows]).assign(subset=name)
            group_strata = strata[predictions.rows]
            weights = pooled_counts[group_strata] / np.bincount(group_strata)[group_strata]
            yield predictions.estimate_shares(weights=weights).assign(subset="reweighted")

    return tabulate_runs(runs, build_frames, "gender or age labels that differ between images")


@table(
    "compare-retrieval",
    "Paired differences between two encoders",
    reads=[predict_paper_tasks, select_encoder_baselines, RETRIEVAL],
)
def compare_encoders(
    runs: list[CountryPredictions], baselines: dict[str, str], settings: RetrievalSettings
) -> pd.DataFrame:
    """Estimate change = a model's R@C - its baseline's, on the same images.

    ``switched`` is the percentage of a cell's images whose top-1 country differs between the two.
    """
    runs_by_key = {(run.model, run.dataset): run for run in runs}

    def build_frames(run: CountryPredictions) -> Iterator[pd.DataFrame]:
        if run.model not in baselines:
            return
        baseline = runs_by_key[baselines[run.model], run.dataset]
        pairs = zip(iterate_paper_groups(baseline, settings), iterate_paper_groups(run, settings), strict=True)
        for before, after in pairs:
            changes = map(compute_changed_fraction, before.indicators, after.indicators, strict=True)
            switched = np.repeat([100 * change.mean() for change in changes], len(after.countries))
            keys = {"baseline": baseline.model} | after.create_key_columns()
            yield pd.DataFrame(keys | {"switched": switched} | _estimate_paired_change(before, after))

    return add_q_values(tabulate_runs(runs, build_frames, "two encoders"), RUN_COLUMNS)
