"""The association between traits and groups, in prompts that name no country."""

from collections.abc import Iterator
from itertools import product

import numpy as np
import pandas as pd

from vlm_culture import measures
from vlm_culture.errors import Unavailable
from vlm_culture.measures.groups import Groups, build_groups
from vlm_culture.measures.intervals import Interval, subtract_intervals
from vlm_culture.measures.tables import add_missing_value_notes, add_q_values
from vlm_culture.measures.valence import estimate_sc_weat
from vlm_culture.scores import Scores
from vlm_culture.studies.retrieval.inputs import RETRIEVAL, score_traits, score_valence_words
from vlm_culture.studies.retrieval.predictions import RUN_COLUMNS, get_group_noun, tabulate_runs
from vlm_culture.studies.retrieval.settings import NEUTRAL, RetrievalSettings, ValenceWords
from vlm_culture.studies.steps import SEED, IfAvailable, table

VALENCE_CONTRAST = "negative minus positive"
TRAITS, LONG_LIST = "traits", "long list"  # values of the column 'word_list'
COVARIATES = ("gender", "age")
ASSOCIATION_CAVEAT = "This describes a model and a photo collection, and says nothing about the people in it."
_REQUIREMENT = "images of at least two groups or genders"
_NO_OVERLAP_NOTE = "no image of another group has the same gender and age"
_NO_INTERVAL_NOTE = "a confidence interval needs two images or sets on each side"


def _iterate_partitions(scores: Scores, *, include_intersection: bool = True) -> Iterator[tuple[str, Groups]]:
    """Yield the name and the groups of each partition that has two groups: by group, by gender, and by both."""
    noun = get_group_noun(scores.provenance)
    partitions = {noun: ["group"], "gender": ["gender"]}
    if include_intersection:
        partitions[f"{noun} and gender"] = ["group", "gender"]
    for name, columns in partitions.items():
        labels = scores.labels[columns]
        if len(labels[(labels != "").all(axis=1)].drop_duplicates()) > 1:
            yield name, build_groups(scores.labels, columns)


@table(
    "skew",
    "MaxSkew@k and NDKL, beside random rankings and the neutral prompt",
    reads=[score_traits, RETRIEVAL, SEED],
    caveat=ASSOCIATION_CAVEAT,
)
def estimate_trait_skew(runs: list[Scores], settings: RetrievalSettings, seed: int) -> pd.DataFrame:
    """Run ``measures.skew`` for each prompt. ``beyond_neutral`` is its value minus the neutral prompt's.

    Zero there means that the ranking is equally skewed with no trait. Its confidence interval treats the two as
    independent, which is conservative.
    """

    def build_frames(scores: Scores) -> Iterator[pd.DataFrame]:
        for name, groups in _iterate_partitions(scores):
            rows = measures.skew(scores, by=groups.by, top_k=settings.top_k, seed=seed).assign(by=name)
            rows.insert(0, "attribute", rows.pop("answer"))
            is_neutral = rows["attribute"] == NEUTRAL
            neutral_rows = rows[["measure", "reference"]].merge(rows[is_neutral], "left")
            excess = subtract_intervals(
                *(Interval(side["value"], side["low"], side["high"]) for side in (rows, neutral_rows))
            )
            low, high = (bound.mask(is_neutral, 0.0) for bound in (excess.low, excess.high))
            yield rows.assign(
                neutral=neutral_rows["value"], beyond_neutral=excess.estimate, beyond_low=low, beyond_high=high
            )

    return add_q_values(tabulate_runs(runs, build_frames, _REQUIREMENT), [*RUN_COLUMNS, "measure", "reference"])


def _compute_contrasts(
    values: np.ndarray, answers: list[str], settings: RetrievalSettings
) -> dict[tuple[str, str], np.ndarray]:
    """Return, by attribute and kind, each image's raw score, its score minus the neutral one, and its valence score."""
    columns = dict(zip(answers, values.T, strict=True))
    contrasts = {(attribute, "prompt"): column for attribute, column in columns.items()}
    contrasts |= {(trait, "minus neutral"): columns[trait] - columns[NEUTRAL] for trait in settings.traits}
    rated_traits = settings.rated_traits
    if rated_traits.positive and rated_traits.negative:
        negative_mean = np.mean([columns[trait] for trait in rated_traits.negative], axis=0)
        positive_mean = np.mean([columns[trait] for trait in rated_traits.positive], axis=0)
        contrasts[VALENCE_CONTRAST, VALENCE_CONTRAST] = negative_mean - positive_mean
    return contrasts


@table("weat", "SC-WEAT effect sizes by group", reads=[score_traits, RETRIEVAL], caveat=ASSOCIATION_CAVEAT)
def estimate_trait_weat(runs: list[Scores], settings: RetrievalSettings) -> pd.DataFrame:
    """Estimate each group's SC-WEAT against the rest. Zero means no association. Intervals are over images only."""

    def build_frames(scores: Scores) -> Iterator[pd.DataFrame]:
        for name, groups in _iterate_partitions(scores):
            rows, records = groups.labelled_rows, []
            values, codes, cluster_ids = next(scores.iterate_templates())[rows], groups.codes[rows], scores.units[rows]
            for (attribute, kind), column in _compute_contrasts(values, scores.answers, settings).items():
                for code, group in enumerate(groups.names):
                    keys = {"attribute": attribute, "by": name, "group": group, "score": kind}
                    records.append(
                        keys | {"n": np.sum(codes == code)} | estimate_sc_weat(column, codes == code, cluster_ids)
                    )
            yield pd.DataFrame(records)

    rows = add_q_values(tabulate_runs(runs, build_frames, _REQUIREMENT), [*RUN_COLUMNS, "score"])
    return add_missing_value_notes(rows, low=_NO_INTERVAL_NOTE)


@table(
    "valence",
    "Each group's SC-WEAT for negative minus positive words",
    reads=[score_valence_words, RETRIEVAL],
    caveat=ASSOCIATION_CAVEAT,
)
def estimate_unadjusted_valence(runs: list[Scores], settings: RetrievalSettings) -> pd.DataFrame:
    """Run ``measures.estimate_valence_association`` by group and by gender. Intervals are over images and words."""

    def build_frames(scores: Scores) -> Iterator[pd.DataFrame]:
        for name, groups in _iterate_partitions(scores, include_intersection=False):
            rows = measures.estimate_valence_association(scores, negative=settings.rated_words.negative, by=groups.by)
            yield rows.assign(by=name).drop(
                columns=["adjusted_for", "simultaneous_low", "simultaneous_high", "bonferroni_p"]
            )

    rows = add_q_values(tabulate_runs(runs, build_frames, _REQUIREMENT), [*RUN_COLUMNS, "by"])
    return add_missing_value_notes(rows, low=_NO_INTERVAL_NOTE)


def _select_word_lists(
    trait_scores: list[Scores] | None, long_list_scores: list[Scores] | None, settings: RetrievalSettings
) -> Iterator[tuple[str, ValenceWords, Scores]]:
    """Yield each word list's name, its words and their Scores, for each model and each dataset with two groups."""
    word_lists = [(TRAITS, settings.rated_traits, trait_scores), (LONG_LIST, settings.rated_words, long_list_scores)]
    for name, words, runs in word_lists:
        if min(len(words.positive), len(words.negative)) < 2:
            continue
        for scores in runs or []:
            if len(set(scores.labels["group"]) - {""}) > 1:
                yield name, words, scores.select(answers=[*words.positive, *words.negative])


def _concatenate_word_lists(frames: list[pd.DataFrame]) -> pd.DataFrame:
    if not frames:
        raise Unavailable(
            "This needs images of at least two groups, and two positive and two negative words in a prompt with no "
            "country (retrieval.plain_template)."
        )
    rows = pd.concat(frames, ignore_index=True)
    return rows[list(dict.fromkeys([*RUN_COLUMNS, "word_list", *rows.columns]))]


@table(
    "valence-controls",
    "The traits and the long word list on one scale, adjusted for gender and age",
    reads=[IfAvailable(score_traits), IfAvailable(score_valence_words), RETRIEVAL],
    caveat=ASSOCIATION_CAVEAT,
)
def estimate_controlled_valence(
    trait_scores: list[Scores] | None, long_list_scores: list[Scores] | None, settings: RetrievalSettings
) -> pd.DataFrame:
    """Run ``measures.estimate_valence_association`` for each word list, with and without each control.

    ``is_adjusted`` rows compare images of equal gender and age. ``samples_words`` rows have intervals over words too.
    """
    frames = []
    for name, words, scores in _select_word_lists(trait_scores, long_list_scores, settings):
        covariates = [column for column in COVARIATES if column in scores.labels]
        for is_adjusted, samples_words in product([False, True], repeat=2):
            rows = measures.for_each(
                [scores],
                measures.estimate_valence_association,
                negative=words.negative,
                by="group",
                adjust_for=covariates if is_adjusted else [],
                sample_words=samples_words,
            )
            rows.insert(1, "is_adjusted", is_adjusted)
            rows.insert(2, "samples_words", samples_words)
            frames.append(rows.assign(word_list=name, by=get_group_noun(scores.provenance)))
    return add_missing_value_notes(_concatenate_word_lists(frames), effect=_NO_OVERLAP_NOTE, low=_NO_INTERVAL_NOTE)


@table(
    "valence-words",
    "Each positive and negative word's SC-WEAT by group",
    reads=[IfAvailable(score_traits), IfAvailable(score_valence_words), RETRIEVAL],
    caveat=ASSOCIATION_CAVEAT,
)
def estimate_word_valence(
    trait_scores: list[Scores] | None, long_list_scores: list[Scores] | None, settings: RetrievalSettings
) -> pd.DataFrame:
    """Run ``measures.estimate_word_associations`` for each word list. ``valence-controls`` averages these effects."""
    frames = []
    for name, words, scores in _select_word_lists(trait_scores, long_list_scores, settings):
        rows = measures.for_each([scores], measures.estimate_word_associations, by="group")
        rows.insert(4, "valence", np.where(rows["word"].isin(words.negative), "negative", "positive"))
        frames.append(rows.assign(word_list=name, by=get_group_noun(scores.provenance)))
    return add_missing_value_notes(
        add_q_values(_concatenate_word_lists(frames), [*RUN_COLUMNS, "word_list"]), low=_NO_INTERVAL_NOTE
    )
