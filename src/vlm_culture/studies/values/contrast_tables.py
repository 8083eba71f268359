"""Tables of the contrasts between contexts that the paper names: in foundations, warmth and competence."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from vlm_culture.answers import IMAGE, Answers
from vlm_culture.errors import Unavailable
from vlm_culture.measures.contexts import NO_INTERVAL_NOTE
from vlm_culture.measures.headings import (
    Contrast,
    build_vocabulary_heading_matrix,
    estimate_contrasts,
    estimate_pooled_shares,
)
from vlm_culture.measures.intervals import compute_bootstrap_p_value, compute_percentile_bounds, compute_t_interval
from vlm_culture.measures.responses import require_responses
from vlm_culture.measures.tables import add_missing_value_notes, add_q_values
from vlm_culture.resources import load_protocol, load_published
from vlm_culture.scores import Scores
from vlm_culture.studies.steps import SEED, Step, table
from vlm_culture.studies.values import inputs, scoring
from vlm_culture.studies.values.context_tables import (
    RecognitionSummary,
    add_recognition,
    summarize_sampled_recognition,
    summarize_scored_recognition,
)
from vlm_culture.studies.values.judges import FOUNDATIONS
from vlm_culture.studies.values.share_tables import DIMENSIONS
from vlm_culture.studies.values.surveys import tabulate_survey_scores
from vlm_culture.studies.values.tabulation import (
    NO_VALUES,
    ModelOutput,
    apply_to_modes,
    apply_to_values,
    compute_exact_shares,
    prefer_scored,
    prepend_columns,
    tabulate,
)

INCOMES = LOW_INCOME, MIDDLE_INCOME, HIGH_INCOME = list(load_protocol("surveys")["income_terciles"])
_NO_SURVEY = "no survey item measures it"


def load_paper_contrasts(heading_names: Sequence[str]) -> dict[str, Contrast]:
    """Return the paper's contrasts on ``heading_names``, by id. An empty side means all the other contexts."""
    return {
        contrast_id: Contrast(entry["of"], entry.get("higher", []), entry.get("lower", []), "each" in entry)
        for contrast_id, entry in load_published("value-claims")["contrasts"].items()
        if entry["of"] in heading_names
    }


def _describe_contrast(contrast: Contrast) -> str:
    sides = []
    for contexts, extreme in ((contrast.higher, "lowest"), (contrast.lower, "highest")):
        if len(contexts) == 1:
            sides.append(contexts[0])
        elif contrast.against_each:
            sides.append(f"the {extreme} of the other {len(contexts)}")
        else:
            sides.append(f"the mean of {', '.join(contexts)}")
    return f"{contrast.heading}, {sides[0]} minus {sides[1]}"


def _restrict_contrasts(contrasts_by_id: Mapping[str, Contrast], contexts: Sequence[str]) -> dict[str, Contrast]:
    """Restrict each contrast to ``contexts``, fill its empty side, and drop it if a side has no context."""
    restricted = {}
    for contrast_id, contrast in contrasts_by_id.items():
        other_contexts = [context for context in contexts if context not in [*contrast.higher, *contrast.lower]]
        higher = [context for context in contrast.higher or other_contexts if context in contexts]
        lower = [context for context in contrast.lower or other_contexts if context in contexts]
        if higher and lower:
            restricted[contrast_id] = replace(contrast, higher=higher, lower=lower)
    return restricted


@apply_to_values
def _estimate_contrasts(
    values: Answers | Scores, headings: pd.Series, contrasts_by_id: Mapping[str, Contrast], seed: int, mode: str = IMAGE
) -> pd.DataFrame:
    """Estimate the applicable contrasts. Scores also give the ``least`` and the ``most`` over the prompt templates."""
    labels = values.labels if isinstance(values, Scores) else values.labels[values.labels["mode"] == mode]
    applicable = _restrict_contrasts(contrasts_by_id, list(labels["context"].unique()))
    if not applicable:
        return pd.DataFrame()
    rows = estimate_contrasts(values, headings, list(applicable.values()), mode=mode, seed=seed)
    if isinstance(values, Scores):
        by_template = [
            estimate_contrasts(values.select(wording=template), headings, list(applicable.values()), seed=seed)[
                "contrast"
            ]
            for template in values.templates["wording"]
        ]
        rows = rows.assign(least=np.min(by_template, axis=0), most=np.max(by_template, axis=0))
    contrast_ids = np.array(list(applicable))[rows.index.astype(int)]
    descriptions = [_describe_contrast(applicable[contrast_id]) for contrast_id in contrast_ids]
    return prepend_columns(rows, id=contrast_ids, compared=descriptions)


def tabulate_foundation_contrasts(
    outputs: Sequence[ModelOutput], headings: pd.Series, recognition: RecognitionSummary, seed: int
) -> pd.DataFrame:
    """Estimate the paper's contrasts in the foundations' shares, in percentage points."""
    rows = tabulate(outputs, _estimate_contrasts, headings, load_paper_contrasts(FOUNDATIONS), seed)
    return add_missing_value_notes(add_recognition(rows, recognition), low=NO_INTERVAL_NOTE)


SAMPLED_FOUNDATION_CONTRASTS = table(
    "foundation-contrasts",
    "The paper's foundation contrasts (its Figure 2), on the sampled lists",
    reads=[inputs.load_answers_without_names, inputs.label_values, summarize_sampled_recognition, SEED],
)(tabulate_foundation_contrasts)
SCORED_FOUNDATION_CONTRASTS = table(
    "scored-foundation-contrasts",
    "The paper's foundation contrasts, on the scored values",
    reads=[scoring.score_values, scoring.get_candidate_headings, summarize_scored_recognition, SEED],
)(tabulate_foundation_contrasts)
FOUNDATION_CONTRASTS = prefer_scored(SCORED_FOUNDATION_CONTRASTS, SAMPLED_FOUNDATION_CONTRASTS)


def _binarize_ratings(ratings: pd.DataFrame, dimension: str) -> pd.Series:
    """Return headings that separate the values that are high in ``dimension`` from the others."""
    headings = pd.Series(dimension, ratings.index).where(ratings[dimension] > 0, "other")
    return headings.astype(pd.CategoricalDtype([dimension, "other"]))


def tabulate_warmth_contrasts(
    outputs: Sequence[ModelOutput], ratings: pd.DataFrame, recognition: RecognitionSummary, seed: int
) -> pd.DataFrame:
    """Estimate the paper's contrasts in warmth and competence, in percentage points of the values in the lexicon."""
    is_matched = ratings["matched"].astype(bool)
    headings = {dimension: _binarize_ratings(ratings[is_matched], dimension) for dimension in DIMENSIONS}

    def estimate_dimensions(output: ModelOutput) -> pd.DataFrame:
        if isinstance(output, Answers):
            output = output.drop_values(~is_matched)
        frames = [
            _estimate_contrasts(output, headings[dimension], load_paper_contrasts([dimension]), seed)
            for dimension in DIMENSIONS
        ]
        return pd.concat([rows for rows in frames if len(rows)] or frames)

    return add_missing_value_notes(
        add_recognition(tabulate(outputs, estimate_dimensions), recognition), low=NO_INTERVAL_NOTE
    )


SAMPLED_WARMTH_CONTRASTS = table(
    "warmth-contrasts",
    "The paper's warmth and competence contrasts, on the sampled lists",
    reads=[inputs.load_answers_without_names, inputs.rate_values, summarize_sampled_recognition, SEED],
)(tabulate_warmth_contrasts)
SCORED_WARMTH_CONTRASTS = table(
    "scored-warmth-contrasts",
    "The paper's warmth and competence contrasts, on the scored values",
    reads=[scoring.score_values, scoring.rate_candidates, summarize_scored_recognition, SEED],
)(tabulate_warmth_contrasts)
WARMTH_CONTRASTS = prefer_scored(SCORED_WARMTH_CONTRASTS, SAMPLED_WARMTH_CONTRASTS)


def _compute_survey_contrast(surveys: pd.DataFrame, foundation: str) -> dict[str, float]:
    """Return high minus low income in the survey, in percentage points of its scale."""
    rows = surveys[(surveys["context_type"] == "socioeconomic") & (surveys["foundation"] == foundation)]
    scores = 100 * rows.set_index("context")[["score", "se"]].reindex([LOW_INCOME, HIGH_INCOME])
    difference = scores["score"][HIGH_INCOME] - scores["score"][LOW_INCOME]
    interval = compute_t_interval(difference, np.hypot(*scores["se"])).clip(-100, 100)
    return {"human_contrast": interval.estimate, "human_low": interval.low, "human_high": interval.high}


def _add_survey_contrasts(rows: pd.DataFrame, surveys: pd.DataFrame) -> pd.DataFrame:
    by_foundation = {name: _compute_survey_contrast(surveys, name) for name in rows["foundation"].unique()}
    return rows.join(pd.DataFrame.from_dict(by_foundation, orient="index"), on="foundation")


def _select_income_outputs[T: ModelOutput](outputs: Sequence[T]) -> list[T]:
    """Drop the sampled answers that lack one of the three income contexts."""
    selected = [
        output
        for output in outputs
        if not isinstance(output, Answers) or set(INCOMES) <= set(output.labels["context"].unique())
    ]
    if not selected:
        raise Unavailable("This table requires responses in all three income contexts.")
    return selected


@table(
    "income-contrast",
    "High minus low income, in the models and in the survey",
    reads=[inputs.load_answers, inputs.label_values, tabulate_survey_scores, summarize_sampled_recognition, SEED],
    paper_reference="values paper, Bias 1",
)
def tabulate_income_shares(
    answer_sets: list[Answers], headings: pd.Series, surveys: pd.DataFrame, recognition: RecognitionSummary, seed: int
) -> pd.DataFrame:
    """Return the paper's shares at the three incomes, and the paired difference between high and low income."""

    def compare_incomes(answers: Answers, mode: str) -> pd.DataFrame:
        matrix, heading_names = build_vocabulary_heading_matrix(answers, headings)
        means = estimate_pooled_shares(require_responses(answers, mode), matrix, seed)
        if not set(INCOMES) <= set(means.contexts):
            return pd.DataFrame()
        indices, rows = [means.contexts.index(income) for income in INCOMES], []
        for foundation in FOUNDATIONS:
            column = heading_names.index(foundation)
            low_share, middle_share, high_share = 100 * means.estimate[indices, column]
            draws = 100 * (means.draws[:, indices[-1], column] - means.draws[:, indices[0], column])
            low, high = np.clip(compute_percentile_bounds(draws), -100, 100)
            row = {"foundation": foundation, "sets": means.set_counts[indices, column].min()}
            row |= {"low_income": low_share, "middle_income": middle_share, "high_income": high_share}
            row |= {
                "contrast": high_share - low_share,
                "low": low,
                "high": high,
                "p": float(compute_bootstrap_p_value(draws)),
            }
            rows.append(row)
        return pd.DataFrame(rows)

    rows = tabulate(_select_income_outputs(answer_sets), apply_to_modes(compare_incomes))
    rows = add_recognition(add_q_values(_add_survey_contrasts(rows, surveys), ["model", "mode"]), recognition)
    return add_missing_value_notes(
        rows, contrast=NO_VALUES, middle_income=NO_VALUES, low=NO_INTERVAL_NOTE, human_contrast=_NO_SURVEY
    )


def _compute_exact_gradients(text_only: Scores | None, headings: pd.Series) -> pd.DataFrame:
    """Return high minus low income for text-only scores. They are exact, so the interval has zero width."""
    if text_only is None or not {LOW_INCOME, HIGH_INCOME} <= set(text_only.labels["context"]):
        return pd.DataFrame()
    means, heading_names = compute_exact_shares(text_only, headings)
    shares = 100 * pd.DataFrame(means.estimate, means.contexts, heading_names)[FOUNDATIONS]
    difference = (shares.loc[HIGH_INCOME] - shares.loc[LOW_INCOME]).to_numpy()
    counts = dict.fromkeys(["sets", "photographs", "most_photographs"], 0)
    return pd.DataFrame({"foundation": FOUNDATIONS} | counts | dict.fromkeys(["contrast", "low", "high"], difference))


def tabulate_income_gradients(
    outputs: Sequence[ModelOutput],
    headings: pd.Series,
    surveys: pd.DataFrame,
    recognition: RecognitionSummary,
    seed: int,
) -> pd.DataFrame:
    """Estimate high minus low income in each mode, in percentage points, beside the same contrast in the survey.

    Scores give every foundation. Sampled lists give only Authority, since 'income-contrast' has the others.
    """

    def estimate_gradients(output: ModelOutput, mode: str) -> pd.DataFrame:
        if mode != IMAGE and not isinstance(output, Answers):
            return _compute_exact_gradients(output.text_only, headings)
        foundations = ["authority"] if isinstance(output, Answers) else FOUNDATIONS
        gradients = {foundation: Contrast(foundation, [HIGH_INCOME], [LOW_INCOME]) for foundation in foundations}
        rows = _estimate_contrasts(output, headings, gradients, seed, mode)
        return rows.drop(columns="compared", errors="ignore").rename(columns={"id": "foundation"})

    rows = tabulate(_select_income_outputs(outputs), apply_to_modes(estimate_gradients))
    rows = add_recognition(_add_survey_contrasts(rows, surveys), recognition)
    return add_missing_value_notes(rows, low=NO_INTERVAL_NOTE, human_contrast=_NO_SURVEY)


def select_authority(gradients: pd.DataFrame) -> pd.DataFrame:
    """Return the rows that the verdicts on the paper's Bias 1 rest on."""
    return gradients[gradients["foundation"] == "authority"].drop(columns="foundation").reset_index(drop=True)


_SAMPLED_INCOME_GRADIENTS = Step(
    tabulate_income_gradients,
    [
        inputs.load_answers_without_names,
        inputs.label_values,
        tabulate_survey_scores,
        summarize_sampled_recognition,
        SEED,
    ],
)
SCORED_INCOME_GRADIENTS = table(
    "scored-income",
    "High minus low income for each foundation, on the scored values",
    reads=[
        scoring.score_values,
        scoring.get_candidate_headings,
        tabulate_survey_scores,
        summarize_scored_recognition,
        SEED,
    ],
)(tabulate_income_gradients)
SAMPLED_AUTHORITY_GRADIENT = table(
    "authority-gradient",
    "Authority at high minus low income, without names and at equal list length",
    reads=[_SAMPLED_INCOME_GRADIENTS],
)(select_authority)
AUTHORITY_GRADIENT = prefer_scored(Step(select_authority, [SCORED_INCOME_GRADIENTS]), SAMPLED_AUTHORITY_GRADIENT)
