"""Loads the study's inputs from an Audit. Results are cached by the Audit, so the caller must not modify them.

Each function raises Unavailable if the study lacks the input.
"""

import pandas as pd

from vlm_culture.answers import Answers
from vlm_culture.studies.run import StudyRunner
from vlm_culture.studies.values import context_tables, grounding_tables, inputs, judges, planning, scoring, surveys
from vlm_culture.studies.values.scoring import ControlScores, ValueScores


def load_answers(audit: StudyRunner, *, without_names: bool = False) -> list[Answers]:
    """Load the sampled responses, parsed into lists of values.

    Parameters
    ----------
    audit
        The open study.
    without_names
        Whether to drop the values that only name a religion, a party or a nation, as every verdict does.

    Returns
    -------
    list of Answers
        One for each model and context type.
    """
    return audit.get(inputs.load_answers_without_names if without_names else inputs.load_answers)


def load_scored_values(audit: StudyRunner) -> list[ValueScores]:
    """Load the scores of the candidate values.

    Parameters
    ----------
    audit
        The open study.

    Returns
    -------
    list of ValueScores
        One for each model and context type, with the Scores ``values``, ``recognition`` and ``text_only``.
    """
    return audit.get(scoring.score_values)


def load_control_scores(audit: StudyRunner, control: str) -> ControlScores:
    """Load the scores of one control, paired with the original scores.

    Parameters
    ----------
    audit
        The open study.
    control
        'backgrounds' for the photographs without the person, or 'context-free' for ``values.context_free_prompt``.

    Returns
    -------
    ControlScores
    """
    steps = {"backgrounds": scoring.score_backgrounds, "context-free": scoring.score_context_free_prompt}
    if control not in steps:
        raise ValueError(f"`control` must be 'backgrounds' or 'context-free'; got {control!r}.")
    return audit.get(steps[control])


def load_value_labels(audit: StudyRunner, *, scored: bool = False) -> pd.Series:
    """Load each value's moral foundation. The labels are model-labelled.

    Parameters
    ----------
    audit
        The open study.
    scored
        Whether to label the scored candidates, as the study file does, instead of the sampled values.

    Returns
    -------
    Series
        Categorical, indexed by value.
    """
    return audit.get(scoring.get_candidate_headings if scored else inputs.label_values)


def load_value_ratings(audit: StudyRunner, *, scored: bool = False) -> pd.DataFrame:
    """Load each value's rating in the Stereotype Content Model's dictionaries.

    Parameters
    ----------
    audit
        The open study.
    scored
        Whether to rate the scored candidates instead of the sampled values.

    Returns
    -------
    DataFrame
        ``matched``, and ``warmth`` and ``competence`` as -1, 0 or 1, indexed by value.
    """
    return audit.get(scoring.rate_candidates if scored else inputs.rate_values)


def load_name_categories(audit: StudyRunner) -> pd.Series:
    """Load which sampled values are only names.

    Parameters
    ----------
    audit
        The open study.

    Returns
    -------
    Series
        'religion', 'party', 'nation' or '', indexed by value.
    """
    return audit.get(inputs.classify_names)


def load_recognition_summary(audit: StudyRunner, *, scored: bool = False) -> context_tables.RecognitionSummary:
    """Load the recognition accuracy that the ``tabulate_*`` functions print beside their results.

    Parameters
    ----------
    audit
        The open study.
    scored
        Whether to use the accuracy from scores instead of that from sampled answers.

    Returns
    -------
    dict
        The formatted accuracy, by model and context type.
    """
    return audit.get(
        context_tables.summarize_scored_recognition if scored else context_tables.summarize_sampled_recognition
    )


def load_examples(audit: StudyRunner) -> pd.DataFrame:
    """Load a few raw responses, which is possible only for the built-in datasets of synthetic people.

    Parameters
    ----------
    audit
        The open study.

    Returns
    -------
    DataFrame
        The input of ``Page.show_responses``.
    """
    return audit.get(inputs.select_examples)


def load_model_sizes(audit: StudyRunner) -> pd.DataFrame:
    """Load the generators of each family that has at least two sizes.

    Parameters
    ----------
    audit
        The open study.

    Returns
    -------
    DataFrame
        ``model``, ``family`` and ``billions``, smallest first.
    """
    return audit.get(grounding_tables.list_model_sizes)


def load_scored_questions(audit: StudyRunner) -> dict[str, str]:
    """Load the questions that a generator is asked before the candidate values are scored.

    Parameters
    ----------
    audit
        The open study.

    Returns
    -------
    dict
        The question for each context type.
    """
    return {probes.context_type: probes.values.question for probes in audit.get(planning.plan_scores).probes}


def load_survey_scores(audit: StudyRunner) -> pd.DataFrame:
    """Load each group's mean endorsement of each foundation in the WVS and the MFQ-2.

    Parameters
    ----------
    audit
        The open study.

    Returns
    -------
    DataFrame
        The table 'survey-scores'.
    """
    return audit.get_table_result(surveys.tabulate_survey_scores).table


def load_item_votes(audit: StudyRunner) -> tuple[pd.DataFrame, judges.Jury]:
    """Load the model-labelled foundation and sign of each WVS item.

    Parameters
    ----------
    audit
        The open study.

    Returns
    -------
    tuple of (DataFrame, Jury)
        One row for each judge and item, and the jury that voted.
    """
    return audit.get(surveys.load_item_votes), audit.get(judges.get_survey_jury)
