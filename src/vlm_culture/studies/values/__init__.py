"""Value attribution."""

from vlm_culture.resources import protocol
from vlm_culture.studies.steps import tables_in
from vlm_culture.studies.study import Study
from vlm_culture.studies.values import (
    contrasts,
    foundations,
    grounding,
    judge_checks,
    measured,
    methods,
    plain,
    planning,
    published,
    race,
    rates,
    scored_tables,
    scoring,
    sensitivity,
    stereotypes,
    summary,
    surveys,
    worlds,
)
from vlm_culture.studies.values.settings import Values

STUDY = Study(
    name="values",
    title="Value attribution",
    tables=tables_in(
        scored_tables,
        methods,
        measured,
        rates,
        foundations,
        sensitivity,
        stereotypes,
        judge_checks,
        surveys,
        grounding,
        race,
        contrasts,
        published,
    ),
    settings=Values,
    defaults=protocol("values"),
    requires=measured.generators,
    caveat="These are a model's guesses. They say nothing about any person or culture.",
    paper="values paper",
    plan=planning.plan,
    after_measuring=[
        measured.headings,
        measured.ratings,
        scoring.rated_if_scored,
        surveys.survey_scores,
        judge_checks.judge_agreement,
    ],
    verify=planning.verify,
    claims=summary.claims,
    headlines=plain.headlines,
    coverage=summary.coverage,
    prompts=summary.prompts,
    provenance=summary.provenance_with_sources,
    worlds=worlds.worlds,
    picture=(methods.deciding_context_test, summary.lead_chart),
    position=2,
)
