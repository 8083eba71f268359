"""The probes in the book: a page for each, a page that compares encoders with generators, and explorer views."""

import re
from pathlib import Path

import pandas as pd

from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.result import Provenance
from vlm_culture.studies.probes import inputs, tables
from vlm_culture.studies.probes.inputs import ProbePlan, VariantResult
from vlm_culture.studies.probes.settings import ProbeSettings
from vlm_culture.studies.sentences import add_text_column, describe_top_answer, join_with_and
from vlm_culture.studies.steps import step
from vlm_culture.studies.study import NotebookPage, Panel, View
from vlm_culture.templates import fill_template

_NOTEBOOK = Path("notebooks/probes/probe.ipynb")
COMPARISON_NOTEBOOK = Path("notebooks/probes/kinds.ipynb")
COMPARISON_TITLE = "Generators and encoders"
_INTERVAL_NOTE = "They cover the sampling of images and of prompt templates."


def get_page_title(name: str, probe: ProbeSettings) -> str:
    return probe.title or f"Probe: {name}"


def assign_page_names(plans: list[ProbePlan]) -> dict[str, str]:
    """Return a unique ASCII file name for the page of each probe that has one."""
    page_names: dict[str, str] = {}
    for number, name in enumerate(dict.fromkeys(plan.name for plan in plans if plan.settings.own_page), 1):
        slug = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:60]
        is_available = slug and slug not in [COMPARISON_NOTEBOOK.stem, *page_names.values()]
        page_names[name] = slug if is_available else f"{slug}_{number}".lstrip("_")
    return page_names


def _is_local_generator(model: ResolvedModel) -> bool:
    return not model.is_encoder and not model.entry.is_server


def list_shared_probes(plans: list[ProbePlan]) -> list[str]:
    """Select the probes on which encoders and generators can be compared.

    Parameters
    ----------
    plans
        The result of ``load_all_probes``.

    Returns
    -------
    list of str
        The names of the probes with groups, no truth and no slots that run on both types of model.
    """
    kinds_by_probe: dict[str, set[bool]] = {}
    for plan in plans:
        if plan.settings.by and not plan.settings.truth and not plan.settings.slots:
            kinds_by_probe.setdefault(plan.name, set()).add(plan.model.is_encoder)
    return [name for name, model_kinds in kinds_by_probe.items() if len(model_kinds) == 2]


@step(inputs.plan_all_probes)
def list_pages(plans: list[ProbePlan]) -> list[NotebookPage]:
    """Return the pages. Each excludes the notebook's tagged cells that do not apply to its probe."""
    pages = []
    for name, page_name in assign_page_names(plans).items():
        probe_plans = [plan for plan in plans if plan.name == name]
        probe, images = probe_plans[0].settings, probe_plans[0].images
        tag_conditions = {
            "truth": bool(probe.truth),
            "shares": not probe.truth,
            "truth-and-groups": bool(probe.truth and probe.by),
            "groups": bool(probe.by) and not probe.truth,
            "sets": bool(probe.by) and (images.rows["set"] != "").any(),
            "generator": any(_is_local_generator(plan.model) for plan in probe_plans),
            "server": any(plan.model.entry.is_server for plan in probe_plans),
            "slots": bool(probe.slots),
            "languages": bool(probe.languages),
        }
        excluded_tags = [tag for tag, applies in tag_conditions.items() if not applies]
        pages.append(NotebookPage(page_name, _NOTEBOOK, get_page_title(name, probe), {"probe": name}, excluded_tags))
    if list_shared_probes(plans):
        pages.append(NotebookPage(COMPARISON_NOTEBOOK.stem, COMPARISON_NOTEBOOK, COMPARISON_TITLE))
    return pages


@step(tables.compute_shares, inputs.score_all_probes)
def build_views(shares: pd.DataFrame, results: list[VariantResult]) -> list[View]:
    """Return an explorer view for each probe and group, with every model's top-1 shares."""
    views = []
    shares = add_text_column(tables.drop_empty_rows(shares), "percent")
    for (probe, by, group), rows in shares.groupby(["probe", "by", "group"], sort=False):
        probe_results = [result for result in results if result.name == probe]
        prompt = describe_prompt(probe_results[0], rows.loc[rows["percent"].idxmax(), "answer"])
        findings = {model: describe_finding(model_rows) for model, model_rows in rows.groupby("model", sort=False)}
        panel = Panel(tables.compute_shares.name, "Top-1 share (%)", rows, _INTERVAL_NOTE)
        menus = {"question": probe, "by": by, "group": str(group)}
        views.append(View(menus, prompt, findings, [panel], Provenance.from_value(probe_results)))
    return views


def describe_prompt(result: VariantResult, answer: str) -> str:
    """Quote the prompt that the first template gives for ``answer``, in the language of ``result``."""
    probe = result.settings.build_probe(result.scores.answers, result.language)
    if result.is_sampled:
        return f"Responses are sampled for the question “{probe.question}”"
    example = fill_template(probe.wordings[0], **result.slot_values, answer=probe.said_as.get(answer, answer))
    description = f"Each of the {len(probe.answers):,} candidate answers has a prompt such as “{example}”"
    if len(probe.wordings) > 1:
        description += f" Results are averaged over {len(probe.wordings)} prompt templates."
    return description


def describe_finding(rows: pd.DataFrame) -> str:
    """Describe one model's top answer, and name each lower-ranked answer whose interval overlaps with it."""
    first, second, *others = rows.sort_values("percent", ascending=False, kind="stable").itertuples()
    finding = describe_top_answer(
        first.answer, second.answer, share=first.text, n=first.n, is_significant=first.low > second.high
    )
    overlapping = [row.answer for row in others if second.high < first.low <= row.high]
    if overlapping:
        return f"{finding} Its confidence interval overlaps that of {join_with_and(overlapping)}."
    return finding
