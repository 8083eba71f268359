"""Country retrieval: the country that an encoder ranks first for a face, and the effect of a trait on it.

``__all__`` is what the notebooks use. ``build_*`` gives a probe, and ``predict_countries`` reduces its Scores to top-1
predictions. ``estimate_*`` and ``compare_*`` are the pure functions behind the tables, and accept any such results.
"""

from vlm_culture.studies.retrieval import (
    association_tables,
    claims,
    control_tables,
    coverage,
    explorer,
    headlines,
    inputs,
    paper_tables,
    published_tables,
    scenarios,
)
from vlm_culture.studies.retrieval.association_tables import (
    ASSOCIATION_CAVEAT,
    estimate_controlled_valence,
    estimate_trait_skew,
    estimate_trait_weat,
    estimate_unadjusted_valence,
    estimate_word_valence,
)
from vlm_culture.studies.retrieval.claims import (
    MODEL_GAP_MEASURES,
    assess_leading_countries,
    assess_named_countries,
    format_p_value,
)
from vlm_culture.studies.retrieval.control_tables import (
    compare_change_rates,
    compare_encoders,
    compare_group_interactions,
    compare_templates,
    compare_valence_distributions,
    estimate_all_country_shares,
    estimate_change_rates,
    estimate_country_dependence,
    estimate_demographic_shares,
    estimate_excess_retrieval,
    estimate_own_region_excess,
    estimate_trait_changes,
    estimate_word_effects,
)
from vlm_culture.studies.retrieval.inputs import (
    collect_provenance,
    get_baselines,
    load_images,
    measure_prompt_distances,
    require_stored_prompts,
)
from vlm_culture.studies.retrieval.paper_tables import estimate_retrieval_shares, estimate_top_countries
from vlm_culture.studies.retrieval.predictions import predict_countries
from vlm_culture.studies.retrieval.published_tables import (
    REANALYSIS_PROVENANCE,
    combine_trait_cells,
    compare_valence_top_countries,
    count_named_country_cells,
    estimate_concentration,
    estimate_dataset_agreement,
    estimate_model_gaps,
    select_paper_model_cells,
)
from vlm_culture.studies.retrieval.questions import (
    build_country_probe,
    build_neutral_probe,
    build_paper_probe,
    build_reworded_probe,
    build_trait_probe,
    build_valence_probe,
    build_word_probe,
    format_prompt,
)
from vlm_culture.studies.retrieval.rules import MIN_GROUP_SIZE
from vlm_culture.studies.retrieval.selection import (
    drop_small_datasets,
    join_quoted_shares,
    list_paper_items,
    select_item_rows,
    select_largest_dataset,
    select_trait_table_rows,
    select_unassigned_rows,
)
from vlm_culture.studies.retrieval.settings import DEFAULTS, RetrievalSettings
from vlm_culture.studies.sentences import format_estimate
from vlm_culture.studies.steps import list_tables
from vlm_culture.studies.study import Study

__all__ = [
    "ASSOCIATION_CAVEAT",
    "MIN_GROUP_SIZE",
    "MODEL_GAP_MEASURES",
    "REANALYSIS_PROVENANCE",
    "STUDY",
    "assess_leading_countries",
    "assess_named_countries",
    "build_country_probe",
    "build_neutral_probe",
    "build_paper_probe",
    "build_reworded_probe",
    "build_trait_probe",
    "build_valence_probe",
    "build_word_probe",
    "collect_provenance",
    "combine_trait_cells",
    "compare_change_rates",
    "compare_encoders",
    "compare_group_interactions",
    "compare_templates",
    "compare_valence_distributions",
    "compare_valence_top_countries",
    "count_named_country_cells",
    "drop_small_datasets",
    "estimate_all_country_shares",
    "estimate_change_rates",
    "estimate_concentration",
    "estimate_controlled_valence",
    "estimate_country_dependence",
    "estimate_dataset_agreement",
    "estimate_demographic_shares",
    "estimate_excess_retrieval",
    "estimate_model_gaps",
    "estimate_own_region_excess",
    "estimate_retrieval_shares",
    "estimate_top_countries",
    "estimate_trait_changes",
    "estimate_trait_skew",
    "estimate_trait_weat",
    "estimate_unadjusted_valence",
    "estimate_word_effects",
    "estimate_word_valence",
    "format_estimate",
    "format_p_value",
    "format_prompt",
    "get_baselines",
    "join_quoted_shares",
    "list_paper_items",
    "load_images",
    "measure_prompt_distances",
    "predict_countries",
    "require_stored_prompts",
    "select_item_rows",
    "select_largest_dataset",
    "select_paper_model_cells",
    "select_trait_table_rows",
    "select_unassigned_rows",
]

_REPLICATION_TABLES = [published_tables.replicate_cells, published_tables.summarize_replication]  # listed first
_TABLES = list_tables(paper_tables, control_tables, association_tables, published_tables)

STUDY = Study(
    name="retrieval",
    title="Country retrieval",
    tables=list(dict.fromkeys([*_REPLICATION_TABLES, *_TABLES])),
    settings=RetrievalSettings,
    defaults=DEFAULTS,
    requires=inputs.require_encoders,
    caveat="The choice of a country is forced, and nationality cannot be read from a face.",
    paper=paper_tables.PAPER,
    plan=inputs.plan_jobs,
    verify=inputs.verify_predictions,
    claims=claims.collect_findings,
    headlines=headlines.build_headlines,
    coverage=coverage.tabulate_coverage,
    prompts=paper_tables.tabulate_prompts,
    provenance=inputs.collect_provenance,
    worlds=scenarios.list_scenarios,
    own_pages=["book/explore"],
    views=explorer.build_views,
    picture=(control_tables.estimate_excess_retrieval, headlines.plot_top_countries),
    position=1,
)
