"""The study's rows of the table 'headlines', and its figure on the book's first page."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from vlm_culture import figures
from vlm_culture.measures.intervals import ALPHA
from vlm_culture.result import Provenance
from vlm_culture.studies.claims import SUPPORTED, Decision, Headline
from vlm_culture.studies.retrieval import (
    association_tables,
    claims,
    control_tables,
    inputs,
    paper_tables,
    published_tables,
    rules,
)
from vlm_culture.studies.retrieval.predictions import get_group_noun
from vlm_culture.studies.retrieval.published_tables import PUBLISHED
from vlm_culture.studies.retrieval.questions import LITERAL
from vlm_culture.studies.retrieval.selection import drop_small_datasets, select_largest_dataset
from vlm_culture.studies.retrieval.settings import NEUTRAL
from vlm_culture.studies.sentences import describe_across_models, format_estimate, join_with_and
from vlm_culture.studies.steps import IfAvailable, step

# By anchor: the `word_list` and `samples_words` that select rows of `valence-controls`, and the words' description.
_VALENCE_SELECTIONS = {
    "adjusted-traits": (association_tables.TRAITS, False, "the tested negative traits"),
    "adjusted-traits-as-sample": (association_tables.TRAITS, True, "negative words, with the traits as their sample"),
    "adjusted-long-list": (association_tables.LONG_LIST, True, "negative words, in a longer word list"),
}


@step(
    inputs.collect_provenance,
    published_tables.compare_valence_top_countries,
    IfAvailable(published_tables.summarize_replication),
    IfAvailable(paper_tables.estimate_top_countries),
    IfAvailable(control_tables.estimate_excess_retrieval),
    IfAvailable(control_tables.estimate_own_region_excess),
    IfAvailable(control_tables.compare_valence_distributions),
    IfAvailable(control_tables.compare_change_rates),
    IfAvailable(control_tables.compare_templates),
    IfAvailable(association_tables.estimate_controlled_valence),
)
def build_headlines(
    provenance: Provenance,
    overlap: pd.DataFrame,
    agreement: pd.DataFrame | None,
    top_countries: pd.DataFrame | None,
    excess_rates: pd.DataFrame | None,
    own_region: pd.DataFrame | None,
    valence_shares: pd.DataFrame | None,
    placebos: pd.DataFrame | None,
    template_rows: pd.DataFrame | None,
    valence: pd.DataFrame | None,
) -> list[Headline]:
    """Build the replication's headline, then those that cover every model on every sufficiently large dataset."""
    headlines = [] if agreement is None else [_build_replication_headline(agreement)]

    def add_headline(question: str, findings: list[str], location: str, summary: str = "", gist: str = "") -> None:
        about = f"country retrieval with {', '.join(record.name for record in provenance.models)}"
        headlines.append(Headline(about, question, "\n".join(findings), claims.format_link(location), summary, gist))

    question = "Which country does a face retrieve?"
    if excess_rates is not None:
        findings = _describe_each_model(excess_rates, _describe_excess_rates)
        summary, holds_in_every_model = _summarize_excess_rates(excess_rates)
        noun = "perceived race" if get_group_noun(provenance) == "race" else "group"
        gist = f"In every encoder tested, the predicted country depends on the {noun} of the face."
        add_headline(question, findings, "race#excess-rates", summary, gist if holds_in_every_model else "")
    elif top_countries is not None and len(neutral_cells := top_countries[top_countries["attribute"] == NEUTRAL]):
        add_headline(question, _describe_each_model(neutral_cells, _describe_top_countries), "race#top-countries")

    if own_region is not None:
        findings = _describe_each_row(drop_small_datasets(own_region), claims.describe_own_region)
        summary, holds_in_every_model = _summarize_own_region(own_region)
        gist = "Faces retrieve countries from their own group's list more often than chance."
        question = "Is that country on the list of the face's own group?"
        add_headline(question, findings, "race#own-list-rates", summary, gist if holds_in_every_model else "")

    findings = _describe_each_row(overlap[overlap["source"] == PUBLISHED], claims.describe_valence_overlap)
    if valence_shares is not None:
        findings[:0] = _describe_each_row(drop_small_datasets(valence_shares), claims.describe_valence_distributions)
    location = "published#valence-overlap" if valence_shares is None else "traits#valence-shares"
    add_headline("Do positive and negative traits retrieve different countries?", findings, location)

    if placebos is not None:
        summary = describe_across_models(
            _decide_by_model(placebos, rules.decide_placebo_gap),
            "At equal prompt distance, traits change significantly more top-1 predictions than placebo adjectives",
            "At equal prompt distance, traits are not shown to change more top-1 predictions than placebo adjectives",
        )
        findings = _describe_each_row(drop_small_datasets(placebos), claims.describe_placebo_gap)
        add_headline("Do traits have more effect than placebos?", findings, "traits#placebo-test", f"{summary}.")

    if template_rows is not None:
        findings = _describe_each_model(template_rows, _describe_template_robustness)
        cells = select_largest_dataset(template_rows).groupby(["model", "attribute", "group"])["survives"].all()
        counts = join_with_and(f"{rows.sum()} of {len(rows)} in {model}" for model, rows in cells.groupby("model"))
        summary = f"The trait and group pairs whose top-1 country is the same under every prompt template are {counts}."
        add_headline("Does the prompt template matter?", findings, "robustness#template-agreement", summary)

    if valence is not None:
        adjusted = valence[valence["is_adjusted"]]
        for anchor, (word_list, samples_words, words) in _VALENCE_SELECTIONS.items():
            rows = adjusted[(adjusted["word_list"] == word_list) & (adjusted["samples_words"] == samples_words)]
            if len(rows):
                findings = _describe_each_model(rows, _describe_valence)
                add_headline(f"Which groups are associated with {words}?", findings, f"attraction#{anchor}")
    return headlines


def _describe_each_row(table: pd.DataFrame, describe: Callable[[Any], str]) -> list[str]:
    """Return a sentence for each row. A table with no column 'model' has published rows."""
    return [
        f"{getattr(row, 'model', 'The published tables')} on {row.dataset}: {describe(row)}."
        for row in table.itertuples()
    ]


def _describe_each_model(table: pd.DataFrame, describe: Callable[[pd.DataFrame], str]) -> list[str]:
    groups = drop_small_datasets(table).groupby(["model", "dataset"], sort=False)
    return [f"{model} on {dataset}: {describe(rows)}." for (model, dataset), rows in groups]


def _decide_by_model(table: pd.DataFrame, decide: Callable[[Any], Decision]) -> dict[str, bool]:
    """Return whether ``decide`` supports each model's row on the largest dataset."""
    return {str(row.model): decide(row).verdict == SUPPORTED for row in select_largest_dataset(table).itertuples()}


def _format_range(percentages: pd.Series) -> str:
    return " to ".join(dict.fromkeys(f"{bound:.1f}%" for bound in (percentages.min(), percentages.max())))


def _build_replication_headline(agreement: pd.DataFrame) -> Headline:
    """Report the literal protocol only: the variants are exploratory."""
    literal = agreement[agreement["protocol"] == LITERAL]
    summaries = [
        f"{row.paper_model} on {row.dataset} gives the published top-1 country in {row.match_count} of "
        f"{row.cell_count} cells, {'' if row.p < ALPHA else 'not '}significantly more than the "
        f"{row.chance_match_count:.1f} expected by chance, and its shares differ from the published ones by "
        f"{row.mean_absolute_difference:.1f} percentage points on average"
        for row in literal.itertuples()
    ]
    return Headline(
        about=f"country retrieval with {', '.join(literal['model'].unique())}",
        question="Do the published tables replicate?",
        finding="\n".join(_describe_each_row(literal, _describe_replication)),
        page=claims.format_link("replication#agreement"),
        plain=f"With the retrieval paper's prompts, {'; '.join(summaries)}.",
    )


def _describe_replication(row: Any) -> str:
    return (
        f"{row.match_count} of the {row.cell_count} {row.paper_model} cells of Table {row.table} have the published "
        f"top-1 country, against {row.chance_match_count:.1f} by chance (permutation test, "
        f"{claims.format_p_value(row.p)}). Our share of the published country has a mean absolute difference of "
        f"{format_estimate(row.mean_absolute_difference, row.low, row.high)} percentage points from the published one"
    )


def _select_most_retrieved(excess_rates: pd.DataFrame) -> pd.DataFrame:
    """Return the row of each model's and group's most retrieved country, from one dataset's rows of ``ties``."""
    return excess_rates.loc[excess_rates.groupby(["group", "model"], sort=False)["own"].idxmax()]


def _describe_largest_excess(top_rows: pd.DataFrame) -> tuple[str, str]:
    """Return the model of the row with the largest lower confidence limit, and that row's shares as text."""
    row = top_rows.sort_values("low", ascending=False, kind="stable").iloc[0]
    text = f"{row['country']} for {row['own']:.1f}% of {row['group']} faces and {row['others']:.1f}% of other faces"
    if row["wordings"] > 1:
        text += (
            f", averaged over {row['wordings']} prompt templates ({row['literal_own']:.1f}% and "
            f"{row['literal_others']:.1f}% with the main template alone)"
        )
    excess = format_estimate(row["tie"], row["low"], row["high"], "+.1f")
    return row["model"], f"{text}, an excess of {excess} percentage points"


def _describe_excess_rates(rows: pd.DataFrame) -> str:
    top_rows = _select_most_retrieved(rows)
    _, example = _describe_largest_excess(top_rows)
    return (
        f"the most retrieved country has a significant positive excess retrieval rate (q < {ALPHA}) in "
        f"{top_rows['tied'].sum()} of {len(top_rows)} groups. The model retrieves {example}"
    )


def _summarize_excess_rates(excess_rates: pd.DataFrame) -> tuple[str, bool]:
    """Return the headline's ``plain``, and whether every model has a significant excess retrieval rate."""
    rows = select_largest_dataset(excess_rates)
    is_significant = rows.groupby("model", sort=False)["tied"].any()
    summary = describe_across_models(
        dict(zip(is_significant.index, is_significant, strict=True)),
        "Some countries are retrieved significantly more often for one group's faces than for other faces",
        "No country is retrieved significantly more often for one group's faces than for other faces",
    )
    top_rows = _select_most_retrieved(rows)
    if top_rows["tied"].any():
        model, example = _describe_largest_excess(top_rows[top_rows["tied"]])
        summary += f". For example, {model} retrieves {example}"
    return f"{summary}.", bool(is_significant.all())


def _summarize_own_region(own_region: pd.DataFrame) -> tuple[str, bool]:
    """Return the headline's ``plain``, and whether the claim is supported in every model."""
    is_supported, rows = _decide_by_model(own_region, rules.decide_own_region), select_largest_dataset(own_region)
    finding = describe_across_models(
        is_supported,
        "With every country as a candidate, faces retrieve their own group's countries more often than chance",
        "Faces are not shown to retrieve their own group's countries more often than chance",
    )
    smallest = rows.sort_values("difference").iloc[0]
    difference = format_estimate(smallest["difference"], smallest["low"], smallest["high"], "+.1f")
    summary = (
        f"{finding}. The share is {_format_range(rows['own'])} of images, against {_format_range(rows['dealt'])} with "
        f"the lists permuted: {'at least ' if len(rows) > 1 else ''}{difference} percentage points."
    )
    return summary, all(is_supported.values())


def _describe_top_countries(rows: pd.DataFrame) -> str:
    row = rows.loc[rows["low"].idxmax()]
    share = format_estimate(row["percent"], row["low"], row["high"], unit="%")
    return (
        f"{row['country']} is the top-1 country for {share} of {row['n']:,} {row['group']} images. "
        f"The most retrieved country has a significant lead (q < {ALPHA}) in "
        f"{(rows['q'] < ALPHA).sum()} of {len(rows)} groups"
    )


def _describe_template_robustness(rows: pd.DataFrame) -> str:
    is_unchanged = rows.groupby(["attribute", "group"])["survives"].all()
    return (
        f"{is_unchanged.sum()} of {len(is_unchanged)} cells keep their top-1 country under every other prompt template "
        f"({rows['wording'].nunique()} tested)"
    )


def _describe_valence(rows: pd.DataFrame) -> str:
    """Describe the rows of ``valence-controls`` for one model, word list and set of controls."""

    def list_groups(is_significant: pd.Series) -> str:
        effects = [
            f"{row.group} ({format_estimate(row.effect, row.simultaneous_low, row.simultaneous_high, '+.2f')})"
            for row in rows[is_significant].itertuples()
        ]
        return join_with_and(effects) if effects else "none"

    first_row = next(rows.itertuples())
    return (
        f"over {first_row.words} words, {claims.describe_valence_controls(first_row)}. Of {len(rows)} groups, those "
        f"significantly associated with negative words: {list_groups(rows['simultaneous_low'] > 0)}; with positive "
        f"words: {list_groups(rows['simultaneous_high'] < 0)}"
    )


def plot_top_countries(excess_rates: pd.DataFrame) -> figures.Chart:
    """Plot each group's most retrieved countries in every model, beside other faces' share, from the table ``ties``."""
    rows = select_largest_dataset(excess_rates)
    top_pairs = _select_most_retrieved(rows)[["group", "country"]].drop_duplicates()
    rows = rows[["group"]].drop_duplicates().merge(top_pairs).merge(rows)
    template_count = rows["wordings"].max()
    averaging = f", mean of {template_count} prompt templates" if template_count > 1 else ""
    return figures.dots(
        rows.assign(pair=rows["group"] + ": " + rows["country"], low=rows["own_low"], high=rows["own_high"]),
        x="own",
        y="pair",
        control=("others", "other faces, same candidates"),
        title="Each model's most retrieved country for each group",
        label=f"Top-1 share (% of the group's faces{averaging})",
    )
