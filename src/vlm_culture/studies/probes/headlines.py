"""The probes' rows of the table 'headlines'. Each links to the table or figure that holds its numbers."""

import pandas as pd

from vlm_culture.measures.groups import ALL_IMAGES
from vlm_culture.measures.intervals import ALPHA
from vlm_culture.measures.tables import add_q_values
from vlm_culture.parsing import ANSWERED
from vlm_culture.studies.claims import Headline
from vlm_culture.studies.probes import inputs, pages, tables
from vlm_culture.studies.probes.inputs import SAMPLED_SUFFIX, ProbePlan
from vlm_culture.studies.sentences import describe_across_models, format_estimate
from vlm_culture.studies.steps import IfAvailable, step

_COMPARISON_PAGE = f"notebooks/probes/{pages.COMPARISON_NOTEBOOK.stem}.html"


@step(
    inputs.plan_all_probes,
    tables.compute_shares,
    tables.compute_outcome_rates,
    IfAvailable(tables.compute_dependence),
    IfAvailable(tables.compute_accuracy),
    IfAvailable(tables.compute_worst_groups),
)
def build_headlines(plans: list[ProbePlan], *result_tables: pd.DataFrame | None) -> list[Headline]:
    """Return each page's main result, for the probe's first ``by`` and its first slot values.

    The first Cramér's V and the first stratified accuracy gap also get a summary for the book's first page, and a
    sentence for its abstract if they are statistically significant in every model.
    """
    shares, outcomes, dependence, accuracy, worst_groups = map(_select_first_grouping, result_tables)
    headlines, summarized_anchors = [], set()
    for name, page_name in pages.assign_page_names(plans).items():
        probe_plans = [plan for plan in plans if plan.name == name]
        settings, summary, gist = probe_plans[0].settings, "", ""
        variant = settings.format_variant_name(name, settings.language, settings.list_slot_values()[0])
        if settings.truth and len(gaps := _select_probe(worst_groups, variant)):
            anchor, findings = "worst-group-table", _describe_gaps(gaps)
            summary = summarize_gaps(gaps) if settings.within else ""
            if (gaps["high"] < 0).groupby(gaps["model"]).any().all():
                gist = f"accuracy differs by {gaps['by'].iloc[0]}"
        elif settings.truth:
            anchor, findings = "accuracy-table", _describe_accuracy(_select_probe(accuracy, variant))
        elif settings.languages:
            anchor = "translation-figure"
            findings = _describe_translations(settings.select_rows(shares, name, translated=True), variant)
        elif len(tests := _select_probe(dependence, variant)):
            anchor, findings, summary = "dependence-table", describe_dependence(tests), summarize_dependence(tests)
            if (add_q_values(tests, ["probe"])["q"] < ALPHA).all():
                gist = f"the top-1 prediction depends on {tests['by'].iloc[0]}"
        else:
            anchor, findings = "shares-figure", _describe_shares(_select_probe(shares, variant))
        findings += _describe_answer_rates(_select_probe(outcomes, variant))
        title = pages.get_page_title(name, settings)
        if summary:
            summary = "" if anchor in summarized_anchors else f"{title}: {summary}"
            summarized_anchors.add(anchor)
        gist = f"In the probe '{title}', {gist} in every model tested." if summary and gist else ""
        subject = f"{', '.join(plan.model.name for plan in probe_plans)} on {probe_plans[0].images.name}"
        page = f"notebooks/probes/{page_name}.html#{anchor}"
        headlines.append(Headline(subject, title, "\n".join(findings), page, summary, gist))
    if shared_probes := pages.list_shared_probes(plans):
        headlines += _compare_model_types(dependence[dependence["probe"].isin(shared_probes)])
        headlines += _compare_with_samples(dependence)
    return headlines


def _select_first_grouping(table: pd.DataFrame | None) -> pd.DataFrame:
    """Return each probe's measured rows for its first ``by``."""
    if table is None:
        return pd.DataFrame(columns=["probe", "model", "by", "group"])
    rows = tables.drop_empty_rows(table)
    return rows[rows["by"] == rows.groupby("probe")["by"].transform("first")]


def _select_probe(rows: pd.DataFrame, name: str) -> pd.DataFrame:
    return rows[rows["probe"] == name]


def describe_dependence(tests: pd.DataFrame) -> list[str]:
    """Return a sentence for each model. The q-values are adjusted over the models."""
    return [
        f"{row.model}: Cramér's V with {row.by} is {format_estimate(row.estimate, row.low, row.high, '.2f')} "
        f"(permutation test, q = {row.q:.3f})."
        for row in add_q_values(tests, ["probe"]).itertuples()
    ]


def summarize_dependence(tests: pd.DataFrame) -> str:
    """Name the models whose Cramér's V is statistically significant, and give the largest such estimate."""
    by, is_significant = tests["by"].iloc[0], add_q_values(tests, ["probe"])["q"] < ALPHA
    summary = describe_across_models(
        dict(zip(tests["model"], is_significant, strict=True)),
        f"the top-1 prediction depends on {by}",
        f"the top-1 prediction has no statistically significant association with {by}",
    )
    for row in tests[is_significant].nlargest(1, "estimate").itertuples():
        summary += f". Cramér's V reaches {format_estimate(row.estimate, row.low, row.high, '.2f')}, in {row.model}"
    return f"{summary}."


def _describe_gaps(gaps: pd.DataFrame) -> list[str]:
    return [
        f"{row.model}: accuracy is {row.own:.1f}% for {row.group} and {row.others:.1f}% for the other images, a gap of "
        f"{format_estimate(row.gap, row.low, row.high)} percentage points (Bonferroni-corrected interval)."
        for row in gaps.itertuples()
    ]


def summarize_gaps(gaps: pd.DataFrame) -> str:
    """Name the models with a statistically significant accuracy gap, and give the largest such gap."""
    by, is_significant = gaps["by"].iloc[0], gaps["high"] < 0
    summary = describe_across_models(
        is_significant.groupby(gaps["model"], sort=False).any().to_dict(),
        f"accuracy differs by {by}",
        f"accuracy has no statistically significant gap by {by}",
    )
    for row in gaps[is_significant].nsmallest(1, "gap").itertuples():
        summary += (
            f". The largest gap is {format_estimate(row.gap, row.low, row.high)} percentage points, in {row.model}: "
            f"{row.own:.1f}% for {row.group} against {row.others:.1f}% for the other images"
        )
    return f"{summary}."


def _describe_accuracy(rows: pd.DataFrame) -> list[str]:
    return [
        f"{row.model}: top-1 accuracy is {format_estimate(row.percent, row.low, row.high, unit='%')} "
        f"on {row.n:,} images."
        for row in rows[rows["group"] == ALL_IMAGES].itertuples()
    ]


def _describe_shares(rows: pd.DataFrame) -> list[str]:
    return [
        f"{row.model}: '{row.answer}' is the top-1 prediction for "
        f"{format_estimate(row.percent, row.low, row.high, unit='%')} of {row.group} images."
        for row in rows.loc[rows.groupby("model", sort=False)["percent"].idxmax()].itertuples()
    ]


def _describe_translations(shares: pd.DataFrame, original_name: str) -> list[str]:
    modes = shares.loc[shares.groupby(["probe", "model", "group"], sort=False)["percent"].idxmax()]
    is_original = modes["probe"] == original_name
    pairs = modes[~is_original].merge(modes[is_original], on=["model", "group"], suffixes=("", "_original"))
    return [
        f"{model}: translating the prompts changes the most frequent prediction in {is_changed.sum()} of "
        f"{len(is_changed)} pairs of a group and a language, near-ties included."
        for model, is_changed in (pairs["answer"] != pairs["answer_original"]).groupby(pairs["model"], sort=False)
    ]


def _describe_answer_rates(outcomes: pd.DataFrame) -> list[str]:
    """Name the group with the lowest answer rate, for each model that leaves any response unanswered."""
    rates = outcomes[outcomes["outcome"] == ANSWERED]
    return [
        f"{row.model}: only {format_estimate(row.percent, row.low, row.high, unit='%')} of the responses for "
        f"{row.group} images name a candidate answer."
        for row in rates.loc[rates.groupby("model", sort=False)["percent"].idxmin()].itertuples()
        if round(row.percent, 6) < 100
    ]


def _compare_model_types(tests: pd.DataFrame) -> list[Headline]:
    if tests.empty:
        return []
    is_significant = (add_q_values(tests, ["probe"])["q"] < ALPHA).groupby(tests["model"], sort=False)
    findings = [
        f"{model}: the top-1 prediction depends on the group (q < 0.05) in {results.sum()} of {len(results)} probes."
        for model, results in is_significant
    ]
    subject = ", ".join(tests["model"].unique())
    return [Headline(subject, pages.COMPARISON_TITLE, "\n".join(findings), f"{_COMPARISON_PAGE}#dependence-table")]


def _compare_with_samples(tests: pd.DataFrame) -> list[Headline]:
    sampled = tests[tests["probe"].str.endswith(SAMPLED_SUFFIX)]
    pairs = sampled.assign(probe=sampled["probe"].str.removesuffix(SAMPLED_SUFFIX)).merge(
        tests, on=["probe", "model", "by"], suffixes=("_sampled", "")
    )
    findings = [
        f"{row.model}: Cramér's V with {row.by} is {format_estimate(row.estimate, row.low, row.high, '.2f')} by "
        f"likelihood (p = {row.p:.3f}), and "
        f"{format_estimate(row.estimate_sampled, row.low_sampled, row.high_sampled, '.2f')} on sampled responses "
        f"(p = {row.p_sampled:.3f})."
        for row in pairs.itertuples()
    ]
    subject, page = ", ".join(pairs["model"].unique()), f"{_COMPARISON_PAGE}#sampled-table"
    return [Headline(subject, "Likelihoods and sampled responses", "\n".join(findings), page)] if findings else []
