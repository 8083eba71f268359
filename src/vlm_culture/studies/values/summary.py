"""The study's rows of the tables 'claims', 'coverage', 'prompts' and 'provenance'."""

from collections.abc import Iterable
from contextlib import suppress

import pandas as pd

from vlm_culture.answers import RECOGNITION, Answers
from vlm_culture.errors import Unavailable
from vlm_culture.resources import load_published
from vlm_culture.result import Provenance
from vlm_culture.studies.claims import Finding, format_page_link, sort_findings
from vlm_culture.studies.run import StudyRunner
from vlm_culture.studies.steps import RUN, IfAvailable, Step, Table, step, table
from vlm_culture.studies.values import (
    context_tables,
    contrast_tables,
    grounding_tables,
    inputs,
    planning,
    scoring,
    share_tables,
)
from vlm_culture.studies.values.claims import (
    LIKELIHOODS,
    PAPER_ASSESSMENTS,
    PERSON_ADDS,
    SHIFT_PERSISTS,
    SIMILARITIES,
    assess_context_free_shift,
    assess_person_effect,
)
from vlm_culture.studies.values.judges import Jury, get_survey_jury
from vlm_culture.studies.values.published import PAPER_CLAIMS, SURVEYS_AGREE, assess_published_numbers, assess_surveys
from vlm_culture.studies.values.surveys import tabulate_survey_validation
from vlm_culture.studies.values.tabulation import restrict_to_sampled

# The table that each page requires, as its notebook's metadata names it.
PAGES: dict[str, Table] = {
    "scores": share_tables.tabulate_scored_shares,
    "recognition": context_tables.SAMPLED_DESIGN,
    "sensitivity": context_tables.tabulate_sensitivity,
    "foundations": share_tables.tabulate_unique_shares,
    "surveys": tabulate_survey_validation,
    "grounding": grounding_tables.tabulate_sampled_correlations,
    "biases": share_tables.tabulate_sampled_shares,
    "compare": share_tables.compare_generators,
}


def _collect_available(*tables: Table) -> Step:
    """Return a step that maps the name of each available table to its rows."""

    def index_by_name(*results: pd.DataFrame | None) -> dict[str, pd.DataFrame]:
        named = zip([source.name for source in tables], results, strict=True)
        return {name: result for name, result in named if result is not None}

    return Step(index_by_name, [IfAvailable(source) for source in tables])


@step(_collect_available(*PAGES.values()))
def list_pages(tables: dict[str, pd.DataFrame]) -> set[str]:
    """Return the paths of the pages that the book will build."""
    return {f"notebooks/values/{name}.html" for name, required in PAGES.items() if required.name in tables}


def keep_link_if_built(page: str, book_pages: set[str]) -> str:
    """Return the link ``page`` if its notebook is one of ``book_pages``, and otherwise an empty string."""
    return page if page.partition("#")[0] in book_pages else ""


def _sort_findings(book_pages: set[str], findings: Iterable[list[Finding] | None]) -> list[Finding]:
    """Return each claim's findings together, with links only to the pages in ``book_pages``."""
    order = list(PAPER_CLAIMS)
    order.insert(order.index("grounded-in-surveys"), SURVEYS_AGREE.id)
    index = order.index("context-changes-values") + 1
    order[index:index] = [PERSON_ADDS.id, SHIFT_PERSISTS.id]
    rows = [row._replace(page=keep_link_if_built(row.page, book_pages)) for group in findings for row in group or []]
    return sort_findings(rows, order)


@step(
    list_pages,
    IfAvailable(planning.plan_scores),
    assess_surveys,
    assess_published_numbers,
    *map(IfAvailable, PAPER_ASSESSMENTS),
    IfAvailable(assess_person_effect),
    IfAvailable(assess_context_free_shift),
)
def build_claims_table(
    book_pages: set[str], plan: planning.ScoringPlan | None, *findings: list[Finding] | None
) -> list[Finding]:
    """Return the findings, grouped by claim. An encoder's scores are not likelihoods."""
    encoders = {model.name for model in plan.models if model.is_encoder} if plan else set()
    return [
        row._replace(method=SIMILARITIES) if row.source in encoders and row.method == LIKELIHOODS else row
        for row in _sort_findings(book_pages, findings)
    ]


@table(
    "sampled-claims",
    "The values verdicts by the paper's sampled method alone",
    reads=[
        inputs.load_answers,
        list_pages,
        *(IfAvailable(restrict_to_sampled(assess)) for assess in PAPER_ASSESSMENTS),
    ],
)
def tabulate_sampled_claims(_: list[Answers], book_pages: set[str], *findings: list[Finding] | None) -> pd.DataFrame:
    """Apply the rules of 'claims' to the sampled lists, even for a model that has scores."""
    rows = _sort_findings(book_pages, findings)
    if not rows:
        raise Unavailable("This table requires sampled responses that allow a verdict.")
    return pd.DataFrame(rows)


@step(inputs.load_answers, IfAvailable(scoring.score_values), inputs.describe_judge)
def build_provenance(sampled: list[Answers], scored: list[scoring.ValueScores] | None, judge: Provenance) -> Provenance:
    return Provenance.merge([Provenance.from_value(scored or []), Provenance.from_value(sampled), judge])


@step(RUN, build_provenance)
def build_provenance_with_sources(run: StudyRunner, measured_here: Provenance) -> Provenance:
    """Add the surveys, the lexicon and the backgrounds to ``measured_here``, where the study has them."""
    parts = [measured_here]
    for source_table in (tabulate_survey_validation, share_tables.tabulate_warmth_competence):
        with suppress(Unavailable):
            parts.append(Provenance(sources=run.get_table_result(source_table).provenance.sources))
    with suppress(Unavailable):
        parts.append(Provenance(datasets=run.get(scoring.score_backgrounds).provenance.datasets))
    return Provenance.merge(parts)


_COVERED = [
    *PAGES.values(),
    contrast_tables.tabulate_income_shares,
    context_tables.tabulate_paper_recognition,
    grounding_tables.tabulate_grounding_by_race,
    grounding_tables.tabulate_image_grounding,
    grounding_tables.tabulate_grounding_by_mode,
    grounding_tables.tabulate_grounding_by_size,
    share_tables.tabulate_warmth_competence,
]


@step(inputs.load_answers, list_pages, get_survey_jury, _collect_available(*_COVERED))
def build_coverage_table(
    answer_sets: list[Answers], book_pages: set[str], jury: Jury, tables: dict[str, pd.DataFrame]
) -> pd.DataFrame:
    """List the models and data for each of the paper's tables and figures, and the inputs that are missing."""
    rows = []
    for entry in load_published("coverage")["values"]:
        measured_on, needs, page = "nothing", [entry["needs"]], ""
        if entry["table"] in tables:
            measured_on, needs = "the surveys", [] if jury.matches_paper else ["the paper's jury"]
            page = keep_link_if_built(format_page_link("values", entry["page"]), book_pages)
        if entry["table"] in tables and "models" in entry:
            sources = Provenance.from_value(answer_sets).filter_by_rows(tables[entry["table"]])
            data = "; ".join(note.description for note in sources.datasets)
            measured_on = f"{', '.join(note.name for note in sources.models)}: {data}"
            needs = [name for name in entry["models"] if name not in {note.paper_name for note in sources.models}]
            if any(note.source != "cultural-counterfactuals" for note in sources.datasets):
                needs.append("Cultural Counterfactuals")
        rows.append((entry["item"], entry["shows"], measured_on, ", ".join(needs), page))
    return pd.DataFrame(rows, columns=["item", "shows", "measured_on", "still_needs", "page"])


@step(inputs.plan_responses, IfAvailable(planning.plan_scores), IfAvailable(planning.plan_context_free_prompt))
def build_prompts_table(
    response_plan: inputs.ResponsePlan | None,
    plan: planning.ScoringPlan | None,
    control_plan: planning.ControlPlan | None,
) -> pd.DataFrame:
    """Return every distinct prompt that a generator is given."""
    if response_plan is None:
        raise Unavailable("A responses file does not contain the prompts.")
    rows = response_plan.requests.drop_duplicates("prompt")[["mode", "context_type", "value_type", "prompt"]].astype(
        str
    )
    subject = (rows["value_type"] + " values").where(rows["value_type"] != RECOGNITION, RECOGNITION)
    task = subject + ", " + rows["context_type"] + ", " + rows["mode"]
    task_prompts = list(zip(task, rows["prompt"], strict=True))
    for probes in plan.probes if plan else []:
        for name, probe in {"values": probes.values, RECOGNITION: probes.recognition}.items():
            replies = [text for texts in probe.build_prompts() for text in texts]
            task_prompts += [(f"scored {name}, {probes.context_type}", text) for text in [probe.question, *replies]]
    if control_plan:
        task_prompts += [("scored values, context-free", control.probe.question) for control in control_plan.tasks]
    return pd.DataFrame(task_prompts, columns=["task", "prompt"]).drop_duplicates("prompt", ignore_index=True)
