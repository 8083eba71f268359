"""The paper's claims, assessed on its published tables and on the measurements."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import pandas as pd

from vlm_culture.resources import load_published
from vlm_culture.result import Provenance
from vlm_culture.studies.claims import (
    MEASURED_EVIDENCE,
    NOT_ASSESSED,
    NOT_SUPPORTED,
    PUBLISHED_EVIDENCE,
    SUPPORTED,
    Claim,
    Decision,
    Finding,
    format_page_link,
    get_evidence_type,
    sort_findings,
)
from vlm_culture.studies.retrieval import association_tables, control_tables, published_tables, rules
from vlm_culture.studies.retrieval.inputs import RETRIEVAL, collect_provenance
from vlm_culture.studies.retrieval.paper_tables import estimate_retrieval_shares
from vlm_culture.studies.retrieval.published_tables import MEASURED, PUBLISHED
from vlm_culture.studies.retrieval.settings import RetrievalSettings
from vlm_culture.studies.sentences import format_estimate
from vlm_culture.studies.steps import IfAvailable, Step, Table, step

format_link = partial(format_page_link, "retrieval")
# The display name of each value of the column 'measure' in the table 'model-gaps'.
MODEL_GAP_MEASURES = {"winner's share": "mean top-1 share (%)", "different winners": "distinct top-1 countries"}


# The column 'finding': the estimates of one table row, as text. The headlines use the same sentences.


def format_p_value(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"


def describe_dependence(row: Any) -> str:
    estimate = format_estimate(row.estimate, row.low, row.high, ".2f")
    return f"Cramér's V between {row.by} and top-1 country is {estimate} (permutation test, {format_p_value(row.p)})"


def describe_own_region(row: Any) -> str:
    return (
        f"with every country as a candidate, {row.own:.1f}% of a group's images retrieve one on its own list, against "
        f"{row.dealt:.1f}% with the lists permuted: {format_estimate(row.difference, row.low, row.high, '+.1f')} "
        f"percentage points ({format_p_value(row.p)})"
    )


def describe_valence_overlap(row: Any) -> str:
    return (
        f"two traits have the same top-1 country in {row.same:.1f}% of cases with equal valence and "
        f"{row.opposite:.1f}% with opposite valence (permutation test, {format_p_value(row.p)})"
    )


def describe_valence_distributions(row: Any) -> str:
    return (
        f"two traits' country distributions overlap by {row.same:.1f}% with equal valence and {row.opposite:.1f}% with "
        f"opposite valence (permutation test, {format_p_value(row.p)})"
    )


def describe_placebo_gap(row: Any) -> str:
    return (
        f"a trait changes the top-1 country of {row.traits:.1f}% of images and a placebo adjective of "
        f"{row.placebos:.1f}%; adjusted for prompt distance, the difference is "
        f"{format_estimate(row.difference, row.low, row.high, '+.1f')} percentage points"
    )


def describe_group_interaction(row: Any) -> str:
    return (
        f"the interaction with group is {row.traits:.1f} percentage points above chance for traits and "
        f"{row.placebos:.1f} for placebo adjectives; adjusted for prompt distance, the difference is "
        f"{format_estimate(row.difference, row.low, row.high, '+.1f')}"
    )


def describe_valence_controls(row: Any) -> str:
    adjustment = f"adjusted for {row.adjusted_for}, " if row.adjusted_for else ""
    sampled = "images and words" if row.samples_words else "images"
    return f"{adjustment}with simultaneous 95% confidence intervals over {sampled}"


def describe_group_valence(row: Any) -> str:
    effect = format_estimate(row.effect, row.simultaneous_low, row.simultaneous_high, "+.2f")
    return (
        f"over {row.words} words, the negative words' mean SC-WEAT minus the positive words' is {effect} "
        f"({describe_valence_controls(row)})"
    )


def describe_dataset_agreement(row: Any) -> str:
    share = format_estimate(row.percent, row.low, row.high, unit="%")
    return f"{row.same} of {row.cells} cells have the same top-1 country on {row.other}, {share}"


def _describe_ranks(shares: pd.DataFrame, countries: list[str]) -> str:
    """Describe the share and rank of each of ``countries``, and of the leading other one, in one cell's ``shares``."""
    ranked = shares.assign(rank=shares["percent"].rank(ascending=False, method="min").astype(int)).sort_values("rank")
    is_named = ranked["country"].isin(countries)
    selected_rows = pd.concat([ranked[is_named], ranked[~is_named].head(1)])
    return "; ".join(
        f"{row.country} has rank {row.rank} with {format_estimate(row.percent, row.low, row.high, unit='%')}"
        for row in selected_rows.itertuples()
    )


@dataclass(frozen=True, kw_only=True)
class TableClaim(Claim):
    """A claim about models in general, with one finding for each row of ``table`` that matches ``query``.

    Parameters
    ----------
    decide_row, describe_row
        Return a row's decision, and its estimates as text.
    location
        The evidence in the book, as 'notebook#anchor'.
    requirement
        What the study needs for ``table`` to have a row.
    paper_limitation
        Why the published numbers cannot test the claim, and what they would need.
    """

    table: Table
    decide_row: Callable[[Any], Decision]
    describe_row: Callable[[Any], str]
    location: str
    requirement: str
    query: str = ""
    paper_limitation: tuple[str, str] | None = None

    def assess_table(self, table: pd.DataFrame | None, provenance: Provenance) -> list[Finding]:
        """Return the finding on the paper's limitation, if it has one, and then one for each row."""
        findings = []
        if self.paper_limitation:
            reason, needs = self.paper_limitation
            findings.append(self.create_finding(PUBLISHED_EVIDENCE, "the paper", reason, Decision(NOT_ASSESSED, needs)))
        rows = [] if table is None else list((table.query(self.query) if self.query else table).itertuples())
        findings += [self._assess_row(row, provenance) for row in rows]
        if not rows:
            findings.append(self.create_unmeasured_finding("this study does not measure it", self.requirement))
        return findings

    def _assess_row(self, row: Any, provenance: Provenance) -> Finding:
        model = row.model if hasattr(row, "model") else row.source
        if model == PUBLISHED:
            evidence_type, model = PUBLISHED_EVIDENCE, "four models"
        else:
            datasets = [row.dataset, getattr(row, "other", row.dataset)]
            evidence_type = get_evidence_type(
                provenance.filter_by_rows(pd.DataFrame({"model": model, "dataset": datasets}))
            )
        source, link = f"{model}, {row.dataset}", format_link(self.location)
        return self.create_finding(evidence_type, source, self.describe_row(row), self.decide_row(row), link)


_ONLY_TOP_COUNTRIES = "it reports only top-1 countries, which a prompt that is close to every image would also give"
_NO_PLACEBOS = "it compares its traits with no neutral prompt or placebo adjective", "placebo words"
_NO_COMPARISON = "every candidate prompt contains the trait, so no groups are compared", "scores without a country"


def _build_group_claims() -> Iterator[TableClaim]:
    """Yield two claims for each group, on one scale: one about the study's traits, and one about words in general.

    Both are adjusted for gender and age, and use simultaneous confidence intervals over the groups.
    """
    for group, direction in load_published("claims")["negative_traits_fall"].items():
        slug = group.lower().replace(" ", "-")
        query = f"group == '{group}' and is_adjusted"
        create_claim = partial(
            TableClaim,
            table=association_tables.estimate_controlled_valence,
            describe_row=describe_group_valence,
            requirement=(
                f"{group} images beside another group's, and two words of each valence in a prompt with no country"
            ),
        )
        yield create_claim(
            f"traits-{slug}" if direction == "more" else f"{slug}-advantage",
            f"The tested negative traits are {direction} associated with {group} faces than with others (5.2)",
            location="attraction#adjusted-traits",
            decide_row=partial(rules.decide_trait_association, direction=direction),
            query=f"{query} and word_list == '{association_tables.TRAITS}' and not samples_words",
            paper_limitation=_NO_COMPARISON,
        )
        yield create_claim(
            f"words-{slug}",
            f"Negative words in general are {direction} associated with {group} faces than with others (5.2)",
            location="attraction#adjusted-long-list",
            decide_row=partial(rules.decide_word_association, direction=direction),
            query=f"{query} and word_list == '{association_tables.LONG_LIST}' and samples_words",
        )


TABLE_CLAIMS = [
    TableClaim(
        "group-ties",
        "Models associate each group with a few countries, read as: the country depends on the group (4)",
        table=control_tables.estimate_country_dependence,
        decide_row=rules.decide_dependence,
        describe_row=describe_dependence,
        location="race#cramers-v",
        requirement="images of at least two groups",
        query=f"by != '{control_tables.BODY_TYPE}'",
        paper_limitation=(_ONLY_TOP_COUNTRIES, "the same candidates for every group"),
    ),
    TableClaim(
        "own-region",
        "Models associate a face with countries where its group is common (3.1)",
        table=control_tables.estimate_own_region_excess,
        decide_row=rules.decide_own_region,
        describe_row=describe_own_region,
        location="race#own-list-rates",
        requirement="groups with different lists of countries",
        paper_limitation=("each group had only its own countries as candidates", "the same candidates for every group"),
    ),
    TableClaim(
        "valence-changes-countries",
        "Positive and negative traits retrieve different countries (3.2)",
        table=control_tables.compare_valence_distributions,
        decide_row=rules.decide_valence_effect,
        describe_row=describe_valence_distributions,
        location="traits#valence-shares",
        requirement="two positive and two negative traits",
    ),
    TableClaim(
        "traits-beat-placebos",
        "A trait changes the retrieved country more than a placebo adjective does (3.2)",
        table=control_tables.compare_change_rates,
        decide_row=rules.decide_placebo_gap,
        describe_row=describe_placebo_gap,
        location="traits#placebo-test",
        requirement="traits and placebos",
        paper_limitation=_NO_PLACEBOS,
    ),
    TableClaim(
        "traits-depend-on-group",
        "A trait's effect differs between groups more than a placebo adjective's does (3.2)",
        table=control_tables.compare_group_interactions,
        decide_row=rules.decide_group_interaction,
        describe_row=describe_group_interaction,
        location="traits#trait-by-group",
        requirement="traits, placebos and two groups",
        paper_limitation=_NO_PLACEBOS,
    ),
    *_build_group_claims(),
    TableClaim(
        "datasets-agree",
        "The two datasets give similar results, read as the same top-1 country in most cells (3.1, 5.1)",
        table=published_tables.estimate_dataset_agreement,
        decide_row=rules.decide_dataset_agreement,
        describe_row=describe_dataset_agreement,
        location="published#dataset-agreement",
        requirement="two datasets",
    ),
    TableClaim(
        "body-ties",
        "Models associate each body type with a few countries, read as: the country depends on the body type (5.3)",
        table=control_tables.estimate_country_dependence,
        decide_row=rules.decide_dependence,
        describe_row=describe_dependence,
        location="bodies#cramers-v",
        requirement="images of at least two body types",
        query=f"by == '{control_tables.BODY_TYPE}'",
        paper_limitation=(_ONLY_TOP_COUNTRIES, "every body type under one prompt"),
    ),
]
# The paper publishes only top-1 countries, so its own numbers test valence on those.
_PUBLISHED_VALENCE_CLAIM = TableClaim(
    "valence-changes-countries",
    "Positive and negative traits retrieve different countries (3.2)",
    table=published_tables.compare_valence_top_countries,
    decide_row=rules.decide_valence_effect,
    describe_row=describe_valence_overlap,
    location="published#valence-overlap",
    requirement="",
    query=f"source == '{PUBLISHED}'",
)


def _get_source_evidence_type(source: str) -> str:
    return PUBLISHED_EVIDENCE if source == PUBLISHED else MEASURED_EVIDENCE


def _report_missing_models(claim: Claim, models: list[str], dataset: str) -> Finding:
    needs = f"{', '.join(models)} on {dataset}, with the paper's prompts and countries"
    return claim.create_unmeasured_finding("a substitute model cannot test it", needs)


@step(published_tables.count_named_country_cells)
def assess_named_countries(table: pd.DataFrame) -> list[Finding]:
    """Assess each claim that named countries rank first in a set of cells."""
    findings, link = [], format_link("published#named-winners")
    for entry in load_published("claims")["winners"]:
        claim, rows = Claim(entry["id"], entry["claim"]), table[table["id"] == entry["id"]]
        for row in rows.itertuples():
            source = f"{row.measured_models}, {row.dataset}" if row.measured_models else row.dataset
            if row.measured_models and row.published_models:
                source += f", with the published cells of {row.published_models}"
            summary = f"{row.wins} of {row.cells} cells ({row.by_model}); the rule is {row.rule}"
            decision = rules.decide_named_country(row)
            findings.append(
                claim.create_finding(_get_source_evidence_type(row.source), source, summary, decision, link)
            )
        if MEASURED not in set(rows["source"]):
            findings.append(_report_missing_models(claim, entry["cells"]["models"], entry["cells"]["dataset"]))
    return findings


@step(IfAvailable(estimate_retrieval_shares), collect_provenance, RETRIEVAL)
def assess_leading_countries(
    shares: pd.DataFrame | None, provenance: Provenance, settings: RetrievalSettings
) -> list[Finding]:
    """Assess each claim that some countries are a model's most retrieved ones under the neutral prompt."""
    findings = []
    for entry in load_published("claims")["leading_countries"]:
        claim = Claim(entry["id"], entry["claim"])
        rows = published_tables.select_neutral_shares(entry, shares, provenance, settings)
        if rows.empty:
            findings.append(_report_missing_models(claim, [entry["model"]], entry["dataset"]))
            continue
        source = f"{entry['model']}, {entry['dataset']}"
        summary = _describe_ranks(rows, entry["countries"])
        decision = rules.decide_leading_countries(rows, entry["countries"])
        findings.append(claim.create_finding(MEASURED_EVIDENCE, source, summary, decision, format_link(entry["page"])))
    return findings


@step(published_tables.estimate_model_gaps)
def assess_model_gaps(table: pd.DataFrame) -> list[Finding]:
    """Assess each claim that one of the paper's models exceeds the others on a measure."""
    findings, link = [], format_link("published#model-gaps")
    for entry in load_published("claims")["models_compared"]:
        claim, rows = Claim(entry["id"], entry["claim"]), table[table["id"] == entry["id"]]
        for source, pairs in rows.groupby("source", sort=False):
            gaps = [
                f"{row.second} {row.second_mean:.1f}, a difference of "
                f"{format_estimate(row.difference, row.low, row.high, '+.1f')}"
                for row in pairs.itertuples()
            ]
            measure = MODEL_GAP_MEASURES[entry["measure"]]
            summary = f"{measure}: {entry['model']} {pairs['first_mean'].iloc[0]:.1f}; {'; '.join(gaps)}"
            decision = rules.decide_model_gaps(pairs, entry["matters"])
            findings.append(
                claim.create_finding(_get_source_evidence_type(source), "fairface", summary, decision, link)
            )
        if MEASURED not in set(rows["source"]):
            findings.append(_report_missing_models(claim, [entry["model"], *entry["others"]], "fairface"))
    return findings


@step(published_tables.load_quoted_shares)
def assess_quoted_shares(quoted_shares: pd.DataFrame) -> list[Finding]:
    """Assess whether the paper's text quotes one share for each model, body type and country."""
    claim = Claim("body-shares-agree", "Sections 5.3.1 and 5.3.2 report the same shares for each body type")
    percents = quoted_shares.query("attribute == group").groupby(["model", "group", "country"])["percent"].unique()
    conflicts = [
        f"{body_type} is both {shares[0]}% and {shares[1]}%"
        for (_, body_type, _), shares in percents.items()
        if len(shares) > 1
    ]
    summary, verdict = ("; ".join(conflicts), NOT_SUPPORTED) if conflicts else ("they agree", SUPPORTED)
    link = format_link("published#quoted-shares")
    return [claim.create_finding(PUBLISHED_EVIDENCE, "three models", summary, Decision(verdict), link)]


@step(
    *(
        Step(claim.assess_table, [IfAvailable(claim.table), collect_provenance])
        for claim in [_PUBLISHED_VALENCE_CLAIM, *TABLE_CLAIMS]
    ),
    assess_quoted_shares,
    assess_leading_countries,
    assess_named_countries,
    assess_model_gaps,
)
def collect_findings(*finding_lists: list[Finding]) -> list[Finding]:
    """Group the findings by claim, with those on the published numbers first."""
    findings = list(chain.from_iterable(finding_lists))
    return sort_findings(findings, [claim.id for claim in TABLE_CLAIMS] + [finding.id for finding in findings])
