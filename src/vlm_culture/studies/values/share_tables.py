"""Tables of the values' distribution by context: over moral foundations, and over warmth and competence."""

import numpy as np
import pandas as pd

from vlm_culture.answers import IMAGE, REPEAT, TEXT_ONLY, Answers
from vlm_culture.errors import Unavailable
from vlm_culture.measures import probabilities
from vlm_culture.measures.agreement import compute_normalized_ranks, correlate_with_survey
from vlm_culture.measures.contexts import (
    NO_INTERVAL_NOTE,
    ContextMeans,
    assign_photograph_ids,
    create_context_rng,
    estimate_distinct_share,
)
from vlm_culture.measures.headings import (
    build_vocabulary_heading_matrix,
    estimate_heading_means,
    estimate_pooled_shares,
    estimate_share_change,
    estimate_unique_shares,
    estimate_value_shares,
    heading_shares,
)
from vlm_culture.measures.intervals import compute_percentile_bounds
from vlm_culture.measures.responses import require_responses
from vlm_culture.measures.tables import add_missing_value_notes
from vlm_culture.measuring.baselines import select_baselines
from vlm_culture.studies.steps import SEED, IfAvailable, Step, table
from vlm_culture.studies.values import inputs, scoring
from vlm_culture.studies.values.context_tables import SAMPLED_DESIGN, SCORED_DESIGN, add_photograph_notes
from vlm_culture.studies.values.judges import FOUNDATIONS
from vlm_culture.studies.values.scoring import ValueScores
from vlm_culture.studies.values.tabulation import (
    MIN_CONTEXT_COUNT,
    NO_VALUES,
    SAMPLED,
    SCORED,
    apply_to_modes,
    apply_to_races,
    apply_to_values,
    mark_significant,
    prepend_columns,
    tabulate,
)

DIMENSIONS = ["warmth", "competence"]
_NAME_CATEGORIES = ["religion", "party", "nation"]
_NO_PROBABILITY_MASS = "an encoder gives similarities, which have no probability mass"
_NAME_INPUTS = [inputs.load_answers, inputs.label_values, inputs.classify_names]
_SHARE_INPUTS: list[Step | IfAvailable] = [inputs.load_answers, inputs.label_values, IfAvailable(SAMPLED_DESIGN), SEED]


def _count_mentions(answer_sets: list[Answers]) -> pd.Series:
    """Return the number of responses that list each value."""
    counts = [
        pd.Series(np.bincount(answers.ranks.indices, minlength=len(answers.vocabulary)), answers.vocabulary)
        for answers in answer_sets
    ]
    return pd.concat(counts).groupby(level=0).sum()


@table("values", "Every value, with its foundation and its count in each mode", reads=_NAME_INPUTS)
def tabulate_values(answer_sets: list[Answers], headings: pd.Series, name_categories: pd.Series) -> pd.DataFrame:
    """List the vocabulary. ``name_of`` marks a value that only names a religion, a party or a nation.

    ``responses`` is the sum of ``with_image``, ``repeated`` (the second round on some images) and ``text_only``.
    """
    columns = {
        "responses": _count_mentions(answer_sets),
        "foundation": headings.astype(str),
        "name_of": name_categories,
    }
    rows = pd.DataFrame(columns)
    for column, mode in {"with_image": IMAGE, "repeated": REPEAT, "text_only": TEXT_ONLY}.items():
        counts = _count_mentions([answers.select(mode) for answers in answer_sets])
        rows[column] = counts.reindex(rows.index, fill_value=0)
    rows = rows.rename_axis("value").reset_index()
    return rows.sort_values(["responses", "value"], ascending=[False, True], ignore_index=True)


@table("names", "Names of religions, parties and nations among the values", reads=_NAME_INPUTS)
def tabulate_names(answer_sets: list[Answers], headings: pd.Series, name_categories: pd.Series) -> pd.DataFrame:
    """Return the percentage of each foundation's mentions that are only names."""
    frames = []
    for model in dict.fromkeys(answers.model for answers in answer_sets):
        mention_counts = _count_mentions([answers.select(IMAGE) for answers in answer_sets if answers.model == model])
        values = pd.DataFrame({"foundation": headings, "category": name_categories, "count": mention_counts}).dropna()
        counts = values.groupby(["foundation", "category"], observed=True)["count"].sum().unstack(fill_value=0)
        counts = counts[counts.sum(axis=1) > 0]
        percent = 100 * counts.reindex(columns=_NAME_CATEGORIES, fill_value=0).div(counts.sum(axis=1), axis=0)
        totals = {"foundation": counts.index.astype(str), "n": counts.sum(axis=1).astype(int)}
        frames.append(prepend_columns(percent, model=model, **totals, percent=percent.sum(axis=1)))
    rows = pd.concat(frames, ignore_index=True).rename_axis(columns=None)
    if rows.empty:
        raise Unavailable("This table requires responses to images that list values.")
    return rows


@table(
    "foundations",
    "Foundations of context-unique values",
    reads=_SHARE_INPUTS,
    paper_reference="values paper, Figures 2-5",
)
def tabulate_unique_shares(
    answer_sets: list[Answers], headings: pd.Series, design: pd.DataFrame | None, seed: int
) -> pd.DataFrame:
    """Return each foundation's percentage of the values that occur in only one context of their set."""
    rows = add_photograph_notes(tabulate(answer_sets, estimate_unique_shares, headings, seed=seed), design)
    return add_missing_value_notes(
        rows, percent="no value is unique to this context", low=NO_INTERVAL_NOTE, unique_to_a_repeat="no repeats here"
    )


@table("value-shares", "Each foundation's share of all values, and the unlabelled share", reads=_SHARE_INPUTS)
def tabulate_sampled_shares(
    answer_sets: list[Answers], headings: pd.Series, design: pd.DataFrame | None, seed: int
) -> pd.DataFrame:
    """Return the mean share of a response's values under each heading, which grounding compares with the surveys."""
    rows = tabulate(answer_sets, apply_to_modes(estimate_value_shares), headings, seed=seed)
    return add_missing_value_notes(add_photograph_notes(rows, design), percent=NO_VALUES, low=NO_INTERVAL_NOTE)


@table("shares-by-race", "Shares by race, context and foundation", reads=_SHARE_INPUTS)
def tabulate_shares_by_race(
    answer_sets: list[Answers], headings: pd.Series, design: pd.DataFrame | None, seed: int
) -> pd.DataFrame:
    """Return 'value-shares' for each race's sets separately."""
    rows = tabulate(answer_sets, apply_to_races(estimate_value_shares), headings, seed=seed)
    return add_missing_value_notes(add_photograph_notes(rows, design), percent=NO_VALUES, low=NO_INTERVAL_NOTE)


@table(
    "scored-shares",
    "Each foundation's share of the scored values, by context",
    reads=[scoring.score_values, scoring.get_candidate_headings, SCORED_DESIGN, SEED],
)
def tabulate_scored_shares(
    score_sets: list[ValueScores], headings: pd.Series, design: pd.DataFrame, seed: int
) -> pd.DataFrame:
    """Return shares in percent of the candidates' ``probability_mass``, which is itself a percentage of all replies."""
    rows = tabulate(score_sets, apply_to_values(heading_shares), headings, seed=seed)
    rows["probability_mass"] = rows.get("probability_mass", np.nan)
    return add_missing_value_notes(
        add_photograph_notes(rows, design), low=NO_INTERVAL_NOTE, probability_mass=_NO_PROBABILITY_MASS
    )


@table("scored-held", "Probability mass of the candidate values", reads=[scoring.score_values])
def tabulate_probability_mass(score_sets: list[ValueScores]) -> pd.DataFrame:
    return tabulate(score_sets, apply_to_values(probabilities.held))


@table("scored-lift", "Each value's lift over the same prompt with no image, by context", reads=[scoring.score_values])
def tabulate_lift(score_sets: list[ValueScores]) -> pd.DataFrame:
    rows = tabulate(score_sets, apply_to_values(probabilities.lift), by="context", over_templates=False)
    return rows.drop(columns="by").rename(columns={"group": "context"})


@table(
    "compare-values",
    "Paired differences between two generators",
    reads=[inputs.load_answers_without_names, inputs.label_values, SEED],
)
def compare_generators(answer_sets: list[Answers], headings: pd.Series, seed: int) -> pd.DataFrame:
    """Return the change in each foundation's share from a baseline model, in percentage points, on the same images."""
    notes = [note for answers in answer_sets for note in answers.provenance.models]
    baselines = select_baselines({note.name: dict(note.details).get("baseline") for note in notes})
    answers_by_key = {(answers.model, answers.context_type): answers for answers in answer_sets}

    def compare_with_baseline(answers: Answers) -> pd.DataFrame:
        baseline = answers_by_key.get((baselines.get(answers.model, ""), answers.context_type))
        if baseline is None:
            raise Unavailable("This table requires two generators with responses to the same images.")
        changes = estimate_share_change(baseline, answers, headings, seed=seed)
        return prepend_columns(changes[changes["heading"].isin(FOUNDATIONS)], baseline=baseline.model)

    return add_missing_value_notes(
        mark_significant(tabulate(answer_sets, compare_with_baseline), ["model"]), low=NO_INTERVAL_NOTE
    )


def compute_phrase_shares(answers: Answers, ratings: pd.DataFrame) -> pd.DataFrame:
    """Return the share of distinct phrases that are high in warmth, high in competence, or matched by the lexicon."""
    ratings = ratings.reindex(answers.vocabulary)
    is_matched = ratings["matched"].to_numpy(bool)
    indicators = {dimension: ratings[dimension].to_numpy() > 0 for dimension in DIMENSIONS} | {"coverage": is_matched}
    responses = require_responses(answers)
    labels = responses.labels.assign(photograph=assign_photograph_ids(responses.labels))
    rows = []
    for (value_type, context), group in labels.groupby(["value_type", "context"], sort=False, observed=True):
        response_indices, phrase_indices = responses.ranks[group.index.to_numpy()].nonzero()
        for dimension, indicator in indicators.items():
            is_counted = is_matched[phrase_indices] | (dimension == "coverage")
            phrases = phrase_indices[is_counted]
            clusters = [group[column].to_numpy()[response_indices[is_counted]] for column in ("unit", "photograph")]
            share, low, high = estimate_distinct_share(phrases, indicator[phrases], *clusters)
            rows.append((value_type, context, dimension, len(np.unique(phrases)), share, low, high))
    return pd.DataFrame(rows, columns=["value_type", "context", "dimension", "phrases", "share", "low", "high"])


@table(
    "warmth-competence",
    "Warmth, competence and coverage",
    reads=[inputs.load_answers, inputs.rate_values, IfAvailable(SAMPLED_DESIGN)],
    paper_reference="values paper, Tables 37-39",
)
def tabulate_warmth_competence(
    answer_sets: list[Answers], ratings: pd.DataFrame, design: pd.DataFrame | None
) -> pd.DataFrame:
    """Return distinct phrases that are high on a dimension / those that the lexicon matches (arXiv 2603.02370).

    The dimension ``coverage`` is the share of distinct phrases that the lexicon matches.
    """
    rows = add_photograph_notes(tabulate(answer_sets, compute_phrase_shares, ratings), design)
    return add_missing_value_notes(
        rows, share=f"{NO_VALUES} that the lexicon matches", low="an interval needs two sets and two photographs"
    )


def _select_foundations(
    means: ContextMeans, heading_names: list[str], contexts: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the estimates, of shape (foundations, contexts), and their draws."""
    rows = [means.contexts.index(context) for context in contexts]
    columns = [heading_names.index(foundation) for foundation in FOUNDATIONS]
    return means.estimate[rows][:, columns].T, means.draws[:, rows][:, :, columns].swapaxes(1, 2)


def _compare_methods(
    scores: ValueScores, answers: Answers, candidate_headings: pd.Series, judged_headings: pd.Series, seed: int
) -> pd.DataFrame:
    responses = require_responses(answers)
    matrix, sampled_names = build_vocabulary_heading_matrix(responses, judged_headings)
    sampled_means = estimate_pooled_shares(responses, matrix, seed)
    scored_means, scored_names = estimate_heading_means(scores.values, candidate_headings, seed)
    has_values = dict(zip(sampled_means.contexts, ~np.isnan(sampled_means.estimate).any(axis=1), strict=True))
    contexts = [context for context in scored_means.contexts if has_values.get(context)]
    if len(contexts) < MIN_CONTEXT_COUNT:
        raise Unavailable(f"This table requires {MIN_CONTEXT_COUNT} contexts with both sampled lists and scores.")
    scored, scored_draws = _select_foundations(scored_means, scored_names, contexts)
    sampled, sampled_draws = _select_foundations(sampled_means, sampled_names, contexts)
    rng = create_context_rng(scores.values, seed, "agreement")
    correlation = correlate_with_survey(scored[None], scored_draws[:, None], sampled, sampled_draws.std(axis=0), rng)
    row: dict[str, float] = {"contexts": len(contexts)}
    row |= {name: correlation[name] for name in ("rho", "low", "high", "p", "clear_pairs", "agreement_on_clear")}
    row["rho_of_foundations"] = compute_normalized_ranks(scored.mean(axis=1)) @ compute_normalized_ranks(
        sampled.mean(axis=1)
    )
    mention_counts, is_candidate = (
        responses.indicators.sum(axis=0),
        np.isin(responses.vocabulary, candidate_headings.index),
    )
    row["mentions_listed"] = 100 * mention_counts[is_candidate].sum() / mention_counts.sum()
    for method, draws in {SCORED: scored_draws, SAMPLED: sampled_draws}.items():
        low, high = compute_percentile_bounds(draws - np.median(draws, axis=-1, keepdims=True))
        row[f"{method}_width"] = 100 * np.median(high - low)
    return pd.DataFrame([row])


@table(
    "method-agreement",
    "Rank correlation of the scored values with the sampled lists",
    reads=[
        scoring.score_values,
        inputs.load_answers_without_names,
        scoring.get_candidate_headings,
        inputs.label_values,
        SEED,
    ],
)
def tabulate_method_agreement(
    score_sets: list[ValueScores],
    answer_sets: list[Answers],
    candidate_headings: pd.Series,
    judged_headings: pd.Series,
    seed: int,
) -> pd.DataFrame:
    """Correlate the two methods' rankings of the contexts. ``rho`` is the mean over the foundations.

    ``clear_pairs`` counts the context pairs whose sampled shares differ significantly. ``rho_of_foundations``
    correlates the rankings of the foundations, and ``mentions_listed`` is the percentage of sampled values that are
    candidates. Each width is that of the median interval for a context's distance from the median context.
    """
    answers_by_key = {(answers.model, answers.context_type): answers for answers in answer_sets}

    def compare_with_sampled(scores: ValueScores) -> pd.DataFrame:
        answers = answers_by_key[scores.model, scores.context_type]
        return _compare_methods(scores, answers, candidate_headings, judged_headings, seed)

    paired_scores = [scores for scores in score_sets if (scores.model, scores.context_type) in answers_by_key]
    rows = tabulate(paired_scores, compare_with_sampled)
    return add_missing_value_notes(
        rows, low=NO_INTERVAL_NOTE, agreement_on_clear="no two contexts differ significantly in the sampled lists"
    )
