"""Tables of grounding: the rank correlation, across contexts, between a model's shares and human survey scores."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from vlm_culture.answers import IMAGE, TEXT_ONLY, Answers
from vlm_culture.errors import Unavailable
from vlm_culture.measures.agreement import compute_normalized_ranks, correlate_with_survey
from vlm_culture.measures.contexts import NO_INTERVAL_NOTE, ContextMeans, create_context_rng
from vlm_culture.measures.headings import (
    build_vocabulary_heading_matrix,
    estimate_heading_means,
    estimate_shares_by_value_type,
)
from vlm_culture.measures.tables import add_missing_value_notes, add_q_values
from vlm_culture.studies.steps import SEED, step, table
from vlm_culture.studies.values import inputs, scoring
from vlm_culture.studies.values.context_tables import (
    RecognitionSummary,
    add_recognition,
    summarize_sampled_recognition,
    summarize_scored_recognition,
)
from vlm_culture.studies.values.judges import FOUNDATIONS
from vlm_culture.studies.values.published import VALIDATED_FOUNDATIONS
from vlm_culture.studies.values.scoring import ValueScores
from vlm_culture.studies.values.surveys import tabulate_survey_scores
from vlm_culture.studies.values.tabulation import (
    MIN_CONTEXT_COUNT,
    ModelOutput,
    apply_to_races,
    compute_exact_shares,
    mark_significant,
    prefer_scored,
    prepend_columns,
    tabulate,
)

VALIDATED_MEAN = "mean of the validated three"
_ALL_COUNTRIES_MODE = "text-only, every surveyed country"
_PSEUDOCOUNT = 0.005  # keeps the logarithm of a zero share finite
_STATISTICS = [
    "rho",
    "low",
    "high",
    "p",
    "p_inverse",
    "agreement",
    "clear_pairs",
    "agreement_on_clear",
    "rho_log_ratio",
]
_NO_IMAGE_RESPONSES = "This table requires responses to images, in contexts that a survey covers."
_SAMPLED_INPUTS = [inputs.label_values, tabulate_survey_scores, summarize_sampled_recognition, SEED]


class _ModeShares(NamedTuple):
    """``means`` has the ``heading_names`` for each value type in turn. Non-empty ``contexts`` restrict it."""

    mode: str
    means: ContextMeans
    heading_names: list[str]
    contexts: Sequence[str] = ()


def _estimate_shares(output: ModelOutput, headings: pd.Series, seed: int) -> Iterator[_ModeShares]:
    """Yield the shares in each mode. Sampled text-only shares appear for the depicted contexts, and for all."""
    if isinstance(output, ValueScores):
        yield _ModeShares(IMAGE, *estimate_heading_means(output.values, headings, seed))
        if output.text_only is not None:
            yield _ModeShares(TEXT_ONLY, *compute_exact_shares(output.text_only, headings))
        return
    depicted_contexts = list(output.select(IMAGE).labels["context"].unique())
    for mode in (IMAGE, TEXT_ONLY):
        if len(responses := output.select(mode)):
            matrix, heading_names = build_vocabulary_heading_matrix(responses, headings)
            means = estimate_shares_by_value_type(responses, matrix, seed)
            yield _ModeShares(mode, means, heading_names, depicted_contexts)
            if depicted_contexts and set(means.contexts) - set(depicted_contexts):
                yield _ModeShares(_ALL_COUNTRIES_MODE, means, heading_names)


def _correlate_shares(
    mode_shares: _ModeShares, surveys: pd.DataFrame, get_rng: Callable[..., np.random.Generator], by_foundation: bool
) -> pd.DataFrame:
    """Return one row for each survey: for the validated foundations together and, if ``by_foundation``, for each.

    ``rho_log_ratio`` uses the centred log-ratio transform (Aitchison, 1982), since shares sum to one.
    """
    mode, means, heading_names, contexts = mode_shares
    # Reshape to (value types, foundations, contexts), and drop any value type that is always refused.
    shape, columns = (len(means.contexts), -1, len(heading_names)), [heading_names.index(name) for name in FOUNDATIONS]
    shares = np.moveaxis(means.estimate.reshape(shape), 0, -1)[:, columns]
    draws = np.moveaxis(means.draws.reshape(len(means.draws), *shape), 1, -1)[:, :, columns]
    is_answered = ~np.isnan(shares).all(axis=(1, 2))
    shares, draws = shares[is_answered], draws[:, is_answered]
    log_shares = np.log(shares + _PSEUDOCOUNT)
    log_ratios = log_shares - log_shares.mean(axis=1, keepdims=True)
    has_shares = ~np.isnan(shares).any(axis=(0, 1)) & is_answered.any()
    if contexts:
        has_shares &= np.isin(means.contexts, contexts)

    rows = []
    for survey, survey_rows in surveys.groupby("survey", sort=False):
        by_context = survey_rows.pivot(index="foundation", columns="context", values=["score", "se"])
        targets = {name: [name] for name in FOUNDATIONS if by_foundation and name in by_context.index}
        targets[VALIDATED_MEAN] = [name for name in VALIDATED_FOUNDATIONS if name in by_context.index]
        for target, foundations in targets.items():
            if not foundations:
                continue
            human_scores = by_context["score"].reindex(index=foundations, columns=means.contexts).to_numpy()
            human_errors = by_context["se"].reindex(index=foundations, columns=means.contexts).to_numpy()
            mask = has_shares & ~np.isnan(human_scores).any(axis=0)
            row = {"mode": mode, "survey": survey, "foundation": target, "contexts": mask.sum()}
            row |= dict.fromkeys(_STATISTICS, np.nan)
            if mask.sum() >= MIN_CONTEXT_COUNT:
                indices = [FOUNDATIONS.index(name) for name in foundations]
                human_scores, human_errors = human_scores[:, mask], human_errors[:, mask]
                model_shares, model_draws = shares[:, indices][..., mask], draws[:, :, indices][..., mask]
                row |= correlate_with_survey(
                    model_shares, model_draws, human_scores, human_errors, get_rng(survey, target)
                )
                log_ratio_ranks = compute_normalized_ranks(log_ratios[:, indices][..., mask])
                row["rho_log_ratio"] = (log_ratio_ranks * compute_normalized_ranks(human_scores)).sum(-1).mean()
            rows.append(row)
    return pd.DataFrame(rows)


def correlate_with_surveys(
    output: ModelOutput, headings: pd.Series, surveys: pd.DataFrame, seed: int, *, by_foundation: bool = True
) -> pd.DataFrame:
    """Compute Spearman's rho between one model's foundation shares and the survey scores, across contexts.

    Parameters
    ----------
    output : Answers or ValueScores
        One model's values in one context type.
    headings : Series
        Each value's foundation.
    surveys : DataFrame
        The table 'survey-scores'.
    seed : int
        Seeds the bootstrap and the permutation test.
    by_foundation : bool
        Whether to add a row for each foundation to the mean over the validated foundations.

    Returns
    -------
    DataFrame
        One row for each mode, survey and foundation.
    """
    surveys, frames = surveys[surveys["context_type"] == output.context_type], []
    if len(surveys):
        get_rng = partial(create_context_rng, output.values if isinstance(output, ValueScores) else output, seed)
        for mode_shares in _estimate_shares(output, headings, seed):
            frames.append(_correlate_shares(mode_shares, surveys, get_rng, by_foundation))
    if not any(len(rows) for rows in frames):
        raise Unavailable("This table requires values in contexts that a survey covers.")
    return pd.concat(frames)


def _annotate_correlations(rows: pd.DataFrame, recognition: RecognitionSummary) -> pd.DataFrame:
    return add_missing_value_notes(
        add_recognition(rows, recognition),
        rho=f"fewer than {MIN_CONTEXT_COUNT} contexts have both values and a survey score",
        low=NO_INTERVAL_NOTE,
        agreement_on_clear="no two survey groups are significantly different",
    )


def _select_validated_means(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["foundation"] == VALIDATED_MEAN].drop(columns="foundation").reset_index(drop=True)


def _test_validated_means(rows: pd.DataFrame) -> pd.DataFrame:
    """Mark the significant means. A row is ``clear`` only if some of the survey's groups differ significantly, too."""
    means = _select_validated_means(rows)
    return mark_significant(means, ["model", "mode"], means["clear_pairs"] > 0)


@table(
    "grounding-by-foundation",
    "Rank correlation of the sampled lists with the surveys, for each foundation",
    reads=[inputs.load_answers, *_SAMPLED_INPUTS],
    paper_reference="values paper, Tables 6-7, 27",
)
def tabulate_sampled_correlations(
    answer_sets: list[Answers], headings: pd.Series, surveys: pd.DataFrame, recognition: RecognitionSummary, seed: int
) -> pd.DataFrame:
    rows = tabulate(answer_sets, correlate_with_surveys, headings, surveys, seed)
    return _annotate_correlations(add_q_values(rows, ["model", "mode"]), recognition)


@table(
    "scored-grounding-by-foundation",
    "Rank correlation of the scored values with the surveys, for each foundation",
    reads=[
        scoring.score_values,
        scoring.get_candidate_headings,
        tabulate_survey_scores,
        summarize_scored_recognition,
        SEED,
    ],
)
def tabulate_scored_correlations(
    score_sets: list[ValueScores],
    headings: pd.Series,
    surveys: pd.DataFrame,
    recognition: RecognitionSummary,
    seed: int,
) -> pd.DataFrame:
    return _annotate_correlations(tabulate(score_sets, correlate_with_surveys, headings, surveys, seed), recognition)


@table(
    "grounding-without-names",
    "Grounding without the names of religions, parties and nations",
    reads=[inputs.load_answers_without_names, *_SAMPLED_INPUTS],
)
def tabulate_grounding(
    outputs: Sequence[ModelOutput],
    headings: pd.Series,
    surveys: pd.DataFrame,
    recognition: RecognitionSummary,
    seed: int,
) -> pd.DataFrame:
    """Test the mean correlation over the validated foundations, in each mode."""
    rows = tabulate(outputs, correlate_with_surveys, headings, surveys, seed, by_foundation=False)
    return _annotate_correlations(_test_validated_means(rows), recognition)


@table(
    "scored-grounding", "Rank correlation of the scored values with the surveys", reads=[tabulate_scored_correlations]
)
def tabulate_scored_grounding(correlations: pd.DataFrame) -> pd.DataFrame:
    """Return ``tabulate_grounding`` for the scores, from the correlations that are already computed."""
    return add_missing_value_notes(_test_validated_means(correlations))


GROUNDING = prefer_scored(tabulate_scored_grounding, tabulate_grounding)


@table(
    "grounding",
    "Rank correlation of the sampled lists with the surveys",
    reads=[tabulate_sampled_correlations],
    paper_reference="values paper, Table 2",
)
def tabulate_image_grounding(correlations: pd.DataFrame) -> pd.DataFrame:
    """Return the mean over the validated foundations, with the image."""
    rows = _select_validated_means(correlations[correlations["mode"] == IMAGE]).drop(columns="mode")
    if rows.empty:
        raise Unavailable(_NO_IMAGE_RESPONSES)
    return rows


@table(
    "text-only",
    "Grounding with and without the image",
    reads=[tabulate_sampled_correlations],
    paper_reference="values paper, Table 26",
)
def tabulate_grounding_by_mode(correlations: pd.DataFrame) -> pd.DataFrame:
    """Return the mean over the validated foundations, in each mode."""
    rows = _select_validated_means(correlations)
    if (rows["mode"] == IMAGE).all():
        raise Unavailable(
            "This table requires text-only responses: set values.text_only_samples, or that mode in a responses file."
        )
    return rows


@table(
    "grounding-by-race",
    "Rank correlation of the sampled lists with the surveys, by the depicted race",
    reads=[inputs.load_answers, *_SAMPLED_INPUTS],
    paper_reference="values paper, Appendix A.9",
)
def tabulate_grounding_by_race(
    answer_sets: list[Answers], headings: pd.Series, surveys: pd.DataFrame, recognition: RecognitionSummary, seed: int
) -> pd.DataFrame:
    """Return 'grounding-by-foundation' with the image, for each race's sets separately."""

    def correlate_race(answers: Answers) -> pd.DataFrame:
        rows = correlate_with_surveys(answers, headings, surveys, seed).drop(columns="mode")
        return prepend_columns(rows, sets=answers.labels["unit"].nunique())

    rows = tabulate(answer_sets, apply_to_races(correlate_race))
    return _annotate_correlations(add_q_values(rows, ["model"]), recognition)


@step(inputs.load_answers)
def list_model_sizes(answer_sets: list[Answers]) -> pd.DataFrame:
    """Return the models of each family that has at least two sizes, smallest first."""
    model_details = {note.name: dict(note.details) for answers in answer_sets for note in answers.provenance.models}
    sizes = [
        (model, details.get("family", "all models"), float(details["billions"]))
        for model, details in model_details.items()
        if "billions" in details
    ]
    rows = pd.DataFrame(sizes, columns=["model", "family", "billions"])
    rows = rows[rows.groupby("family")["billions"].transform("nunique") > 1]
    if rows.empty:
        raise Unavailable("This table requires two generators of one 'family', each with its size in 'billions'.")
    return rows.sort_values(["family", "billions"], kind="stable", ignore_index=True)


@table(
    "scale",
    "Grounding by model size",
    reads=[list_model_sizes, tabulate_sampled_correlations],
    paper_reference="values paper, Tables 28-29",
)
def tabulate_grounding_by_size(model_sizes: pd.DataFrame, correlations: pd.DataFrame) -> pd.DataFrame:
    """Return the paper's rows with the image: the mean of the validated foundations, and Authority across incomes."""
    correlations = correlations[correlations["mode"] == IMAGE]
    is_authority = (correlations["context_type"] == "socioeconomic") & (correlations["foundation"] == "authority")
    rows = model_sizes.merge(correlations[(correlations["foundation"] == VALIDATED_MEAN) | is_authority])
    if rows.empty:
        raise Unavailable(_NO_IMAGE_RESPONSES)
    return rows.drop(columns="mode")
