"""Validate the judges: agreement with human labels, cross-validation on the glossary, and inter-rater agreement.

The embedded judge has two paths: a glossary lookup and, for other phrases, a classifier on sentence embeddings.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from vlm_culture.answers import Answers
from vlm_culture.errors import StudyError, Unavailable
from vlm_culture.measures.agreement import estimate_cohens_kappa
from vlm_culture.measures.intervals import compute_wilson_bounds
from vlm_culture.measures.tables import add_missing_value_notes
from vlm_culture.measuring import judging
from vlm_culture.measuring.context import ExecutionContext
from vlm_culture.measuring.derived_tables import ReferenceSource, TableDerivation, derive_table
from vlm_culture.parsing import normalize_phrase
from vlm_culture.resources import load_protocol
from vlm_culture.result import Provenance, Result
from vlm_culture.studies.steps import BENCH, IfAvailable, section, step, table
from vlm_culture.studies.values import inputs, judges, sources
from vlm_culture.studies.values.settings import ValuesSettings
from vlm_culture.studies.values.surveys import load_item_votes
from vlm_culture.tabular import normalize_label, read_table, read_text, reject_rows, require_cells

LOOKUP, NEIGHBOURS, CHAT = "lookup", "neighbours", "chat"
_ALL_LABELS = "all"
_SHARPNESSES, _RIDGES = (1.0, 3.0, 10.0), (0.03, 0.3, 3.0)
_SETTINGS = section("values")
_AGREEMENT_COLUMNS = ["labels", "n", "kappa", "low", "high", "percent_agreed", "percent_no_foundation", "liberty_found"]
_COUNT_COLUMNS = ["labels", "foundation", "n", "agreed", "given"]
IN_GLOSSARY = "MFD 2.0, in the glossary"
_MAX_DICTIONARY_BYTES = 10_000_000
_STEM_LENGTHS = (3, 4, 5)
_NON_MORAL_LABELS = ("social norms", "social norm", judges.NO_FOUNDATION)


def read_dictionary_labels(path: Path) -> dict[str, pd.Series]:
    """Return three test sets of single-foundation entries: in the glossary, not in it, and sharing no stem with it."""
    entries = _read_liwc_dictionary(path).drop_duplicates().drop_duplicates("phrase", keep=False)
    truth = entries.set_index("phrase")["foundation"]
    glossary = judges.load_glossary()
    stems = {word[: max(_STEM_LENGTHS)] for phrase in glossary for word in phrase.split()}

    def has_glossary_stem(phrase: str) -> bool:
        return any(word[:length] in stems for word in phrase.split() for length in _STEM_LENGTHS)

    is_in_glossary = truth.index.isin(list(glossary))
    unseen = truth[~is_in_glossary]
    return {
        IN_GLOSSARY: truth[is_in_glossary],
        "MFD 2.0, not in the glossary": unseen,
        "MFD 2.0, no stem in the glossary": unseen.loc[
            [phrase for phrase in unseen.index if not has_glossary_stem(phrase)]
        ],
    }


def _read_liwc_dictionary(path: Path) -> pd.DataFrame:
    """Parse numbered categories between two % lines, then each phrase with its tab-separated category numbers."""
    rows = []
    try:
        _, header, body = read_text(path, _MAX_DICTIONARY_BYTES).split("%", 2)
        categories = [line.split() for line in header.splitlines() if line.strip()]
        foundations = {number: name.split(".")[0] for number, name in categories}
        for line in body.splitlines():
            phrase, *numbers = line.split("\t")
            rows += [(normalize_phrase(phrase), foundations[number.strip()]) for number in numbers if number.strip()]
    except ValueError, KeyError:
        rows = []
    if not rows or not set(foundations.values()) <= set(judges.FOUNDATIONS):
        raise StudyError(f"{path} is not the dictionary in its published form. Download it again.")
    return pd.DataFrame(rows, columns=["phrase", "foundation"])


def read_vignette_labels(path: Path) -> dict[str, pd.Series]:
    """Return the vignettes as a test set. Violations of social norms, which are controls, get the label 'none'."""
    table = read_table(path, ["text", "foundation"]).drop_duplicates("text")
    require_cells(path, table, ["text"])
    labels = (
        table["foundation"]
        .map(normalize_label)
        .replace({"purity": "sanctity"} | dict.fromkeys(_NON_MORAL_LABELS, judges.NO_FOUNDATION))
    )
    valid_labels = ", ".join([*judges.FOUNDATIONS, "social norms"])
    reject_rows(path, table["foundation"][~labels.isin(judges.JUDGE_LABELS)], f"a foundation is one of {valid_labels}")
    return {"vignettes": labels.set_axis(table["text"])}


def compare_labels(truth: pd.Series, predicted: pd.Series) -> pd.DataFrame:
    """Return one row of overall agreement, then one row of counts for each label."""
    labels = [*judges.JUDGE_LABELS, judges.UNLABELLED]
    counts = pd.crosstab(truth.to_numpy(), predicted.to_numpy()).reindex(index=labels, columns=labels, fill_value=0)
    kappa = estimate_cohens_kappa(counts.to_numpy())
    counts_by_label = pd.DataFrame({"n": counts.sum(axis=1), "agreed": np.diag(counts), "given": counts.sum(axis=0)})
    overall = {
        "foundation": _ALL_LABELS,
        "n": len(truth),
        "kappa": kappa.estimate,
        "low": kappa.low,
        "high": kappa.high,
        "percent_agreed": 100 * counts_by_label["agreed"].sum() / len(truth),
        "percent_no_foundation": 100 * (~predicted.isin(judges.FOUNDATIONS)).mean(),
        "liberty_found": f"{counts.loc['liberty', 'liberty']} of {counts.loc['liberty'].sum()}",
    }
    label_rows = counts_by_label.loc[judges.JUDGE_LABELS].rename_axis("foundation").reset_index()
    return pd.concat([pd.DataFrame([overall]), label_rows], ignore_index=True)


def _evaluate_judge(
    execution: ExecutionContext,
    source: ReferenceSource,
    source_key: str,
    read_test_sets: Callable[[Path], dict[str, pd.Series]],
) -> Result:
    def evaluate(files: list[Path]) -> pd.DataFrame:
        test_sets = {name: truth for name, truth in read_test_sets(files[0]).items() if len(truth)}
        phrases = list(dict.fromkeys(phrase for truth in test_sets.values() for phrase in truth.index))
        # Storing the phrases would copy the source file.
        predicted = judges.label_phrases(execution, phrases, store_phrases=False)
        tables = [
            compare_labels(truth, predicted[truth.index]).assign(labels=name) for name, truth in test_sets.items()
        ]
        return pd.concat(tables, ignore_index=True)

    spec = {**judges.get_judge_spec(execution), "against": source_key}
    derivation = TableDerivation(spec, [judges.load_glossary(), judges.JUDGE_LABELS], evaluate)
    if judges.get_values_settings(execution).judges:
        return judges.derive_from_votes(execution, source, derivation)
    return derive_table(execution, source, derivation)


@step(BENCH)
def evaluate_on_dictionary(execution: ExecutionContext) -> Result:
    return _evaluate_judge(execution, sources.DICTIONARY, "mfd2", read_dictionary_labels)


@step(BENCH)
def evaluate_on_vignettes(execution: ExecutionContext) -> Result:
    return _evaluate_judge(execution, sources.VIGNETTES, "vignettes", read_vignette_labels)


@step(evaluate_on_dictionary, IfAvailable(evaluate_on_vignettes), _SETTINGS)
def combine_evaluations(
    dictionary_rows: pd.DataFrame, vignette_rows: pd.DataFrame | None, settings: ValuesSettings
) -> pd.DataFrame:
    rows = pd.concat([dictionary_rows, vignette_rows], ignore_index=True)
    rows = rows.reindex(columns=list(dict.fromkeys([*_AGREEMENT_COLUMNS, *_COUNT_COLUMNS])))
    path = CHAT if settings.judges else np.where(rows["labels"] == IN_GLOSSARY, LOOKUP, NEIGHBOURS)
    return rows.assign(judge=judges.get_judge_name(settings), path=path)


@table("judge-agreement", "The judge against human-made labels", reads=[combine_evaluations])
def tabulate_judge_agreement(rows: pd.DataFrame) -> pd.DataFrame:
    """Cohen's kappa between the judge and human-made labels, on each of the judge's paths. Zero is chance.

    The judge may always say 'none' or 'liberty'. ``not_tested`` names the labels that the test set does not contain.
    """
    untested_labels = (
        rows[(rows["foundation"] != _ALL_LABELS) & (rows["n"] == 0)].groupby("labels")["foundation"].agg(", ".join)
    )
    overall = rows.loc[rows["foundation"] == _ALL_LABELS, ["judge", *_AGREEMENT_COLUMNS, "path"]].reset_index(drop=True)
    return overall.assign(not_tested=[untested_labels.get(name, "") for name in overall["labels"]])


@table("judge-classes", "The judge against human-made labels, by foundation", reads=[combine_evaluations])
def tabulate_judge_classes(rows: pd.DataFrame) -> pd.DataFrame:
    """The judge's recall (``percent``, with a Wilson interval) and precision (``percent_confirmed``) for each label.

    ``n`` counts the phrases with that human label, and ``given`` those with that predicted label.
    """
    rows = rows[rows["foundation"] != _ALL_LABELS].reset_index(drop=True)
    if rows.empty:
        raise Unavailable("This table requires the files of human labels. Pass their directory as --data-dir.")
    is_tested = rows["n"] > 0
    low, high = compute_wilson_bounds(rows["agreed"], rows["n"])
    classes = rows[["judge", "labels", "path", "foundation", "n"]].assign(
        percent=100 * rows["agreed"] / rows["n"].where(is_tested),
        low=100 * low,
        high=100 * high,
        given=rows["given"].astype(int),
        percent_confirmed=100 * rows["agreed"] / rows["given"].where(is_tested & (rows["given"] > 0)),
    )
    return add_missing_value_notes(
        classes,
        percent="cannot be tested: these labels have no such class",
        percent_confirmed="the judge never gave it",
    )


@table(
    "judge-paths",
    "Values labelled by each judge path, in image, repeated and text-only responses",
    reads=[inputs.load_answers, _SETTINGS],
)
def tabulate_judge_paths(answers: list[Answers], settings: ValuesSettings) -> pd.DataFrame:
    """For each model, the distinct ``phrases`` and the ``mentions`` that each of the judge's paths labels.

    A mention is one value in one response. These are counts of all the responses, so they have no interval.
    """
    glossary, rows = list(judges.load_glossary()), []
    for model in dict.fromkeys(model_answers.model for model_answers in answers):
        counts = [
            pd.Series(model_answers.indicators.sum(axis=0), model_answers.vocabulary)
            for model_answers in answers
            if model_answers.model == model
        ]
        mentions = pd.concat(counts).astype(int).groupby(level=0).sum()
        is_in_glossary = mentions.index.isin(glossary)
        paths = (
            {CHAT: mentions}
            if settings.judges
            else {LOOKUP: mentions[is_in_glossary], NEIGHBOURS: mentions[~is_in_glossary]}
        )
        for path, path_mentions in paths.items():
            rows.append(
                (
                    model,
                    path,
                    (path_mentions > 0).sum(),
                    path_mentions.sum(),
                    100 * path_mentions.sum() / max(mentions.sum(), 1),
                )
            )
    return pd.DataFrame(rows, columns=["model", "path", "phrases", "mentions", "percent"])


@step(BENCH)
def cross_validate_judge(execution: ExecutionContext) -> Result:
    if judges.get_values_settings(execution).judges:
        raise Unavailable("This validates the embedded judge, but the study sets values.judges.")
    judge = judges.create_glossary_judge()
    hits = judging.cross_validate_glossary(
        execution, judge, sorted({*_SHARPNESSES, judge.sharpness}), sorted({*_RIDGES, judge.ridge})
    )
    return Result(hits, Provenance(sources=("the model-labelled glossary",)))


@table(
    "judge-settings", "Leave-one-out accuracy for the embedded judge's hyperparameters", reads=[cross_validate_judge]
)
def tabulate_judge_settings(hits: pd.DataFrame) -> pd.DataFrame:
    """Leave-one-out accuracy on the glossary for each hyperparameter pair, with a Wilson interval."""
    low, high = compute_wilson_bounds(hits["hits"], hits["n"])
    protocol = load_protocol("judging")
    return hits[["sharpness", "ridge", "n"]].assign(
        percent=100 * hits["hits"] / hits["n"],
        low=100 * low,
        high=100 * high,
        used=(hits["sharpness"] == protocol["sharpness"]) & (hits["ridge"] == protocol["ridge"]),
    )


@step(BENCH)
def get_value_jury(execution: ExecutionContext) -> judges.Jury:
    entries = judges.get_values_settings(execution).judges
    if len(entries) < 2:
        raise Unavailable("A jury needs two judges.")
    return judges.describe_jury(execution, entries)


@step(
    BENCH, get_value_jury, inputs.collect_vocabulary
)  # the jury comes first, so that without one nothing is generated
def collect_value_votes(execution: ExecutionContext, jury: judges.Jury, phrases: list[str]) -> pd.DataFrame:
    if not phrases:
        raise Unavailable("No response lists a value.")
    return judges.collect_votes(execution, judges.get_values_settings(execution).judges, "value_prompt", phrases)


@table(
    "juries",
    "Fleiss' kappa within each jury",
    reads=[judges.get_survey_jury, load_item_votes, IfAvailable(get_value_jury), IfAvailable(collect_value_votes)],
)
def tabulate_juries(
    item_jury: judges.Jury,
    item_jury_votes: pd.DataFrame,
    value_jury: judges.Jury | None,
    value_jury_votes: pd.DataFrame | None,
) -> pd.DataFrame:
    """Fleiss' kappa within the jury for WVS items and, if there is one, the jury for values. Zero is chance."""
    rows = [{"subject": "WVS items"} | judges.summarize_jury(item_jury, item_jury_votes)]
    if value_jury and value_jury_votes is not None:
        rows.append({"subject": "values"} | judges.summarize_jury(value_jury, value_jury_votes))
    return add_missing_value_notes(pd.DataFrame(rows), kappa="kappa needs two judges and two labels")
