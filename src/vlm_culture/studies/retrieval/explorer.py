"""The study's views in the explorer: one for each dataset, group and trait."""

import pandas as pd

from vlm_culture.measures.intervals import ALPHA
from vlm_culture.result import Provenance
from vlm_culture.studies.retrieval import questions
from vlm_culture.studies.retrieval.control_tables import estimate_excess_retrieval, estimate_trait_changes
from vlm_culture.studies.retrieval.inputs import RETRIEVAL, collect_provenance
from vlm_culture.studies.retrieval.paper_tables import estimate_retrieval_shares, estimate_top_countries
from vlm_culture.studies.retrieval.settings import NEUTRAL, RetrievalSettings
from vlm_culture.studies.sentences import add_text_column, describe_top_answer
from vlm_culture.studies.steps import IfAvailable, step
from vlm_culture.studies.study import Panel, View

_VIEW_COLUMNS = ["dataset", "group", "attribute"]
_SHARE_TITLE = "Top-1 share (% of images)"
_CHANGE_TITLE = "Change from the neutral prompt (percentage points)"
_CHANGE_NOTE = f"A filled marker is a statistically significant change (q < {ALPHA})."
_EXCESS_TITLE = "Excess retrieval rate (percentage points)"
_EXCESS_NOTE = (
    "The excess retrieval rate is a country's share of this group's images minus its share of the other groups' "
    "images. Both are averaged over all neutral prompt templates, while the top-1 share uses only the prompt above. "
    f"A filled marker is a statistically significant positive rate (q < {ALPHA})."
)


@step(
    estimate_retrieval_shares,
    estimate_top_countries,
    IfAvailable(estimate_trait_changes),
    IfAvailable(estimate_excess_retrieval),
    RETRIEVAL,
    collect_provenance,
)
def build_views(
    shares: pd.DataFrame,
    top_countries: pd.DataFrame,
    changes: pd.DataFrame | None,
    excess_rates: pd.DataFrame | None,
    settings: RetrievalSettings,
    provenance: Provenance,
) -> list[View]:
    """Build each cell's view. A trait's control is its change from neutral; the neutral one's is its excess rate."""
    control_panels = {}
    if changes is not None:
        for cell, rows in _group_by_cell(changes.assign(clear=changes["q"] < ALPHA), "change").items():
            control_panels[cell] = [Panel(estimate_trait_changes.name, _CHANGE_TITLE, rows, _CHANGE_NOTE)]
    if excess_rates is not None:
        excess_rates = excess_rates.assign(attribute=NEUTRAL, clear=excess_rates["tied"])
        for cell, rows in _group_by_cell(excess_rates, "tie").items():
            control_panels[cell] = [Panel(estimate_excess_retrieval.name, _EXCESS_TITLE, rows, _EXCESS_NOTE)]

    views, top_countries_by_cell = [], _group_by_cell(top_countries, "percent")
    for cell, rows in _group_by_cell(shares, "percent").items():
        dataset, group, trait = cell
        probe = questions.build_country_probe(settings, [trait])
        example_prompt = probe.build_prompts()[0][probe.answers.index(rows["answer"].iloc[0])]
        prompt = f"Example prompt: “{example_prompt}” Each candidate country has one such prompt."
        findings = {
            row.model: describe_top_answer(
                row.answer, row.runner_up, share=row.text, n=row.n, is_significant=row.q < ALPHA
            )
            for row in top_countries_by_cell[cell].itertuples()
        }
        menus = {"question": "country retrieval", "dataset": dataset, "group": group, "trait": trait}
        panels = [Panel(estimate_retrieval_shares.name, _SHARE_TITLE, rows), *control_panels.get(cell, [])]
        views.append(View(menus, prompt, findings, panels, provenance.filter_by_rows(rows)))
    return views


def _group_by_cell(table: pd.DataFrame, estimate_column: str) -> dict[tuple[str, ...], pd.DataFrame]:
    rows = add_text_column(table, estimate_column).rename(columns={"country": "answer"})
    return dict(list(rows.groupby(_VIEW_COLUMNS, sort=False)))
