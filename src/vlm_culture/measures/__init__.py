"""Statistics as pure functions of ``Scores`` or ``Answers``. They import no store, study or model.

Each returns a table with the estimate, the bounds ``low`` and ``high`` of its 95% confidence interval, and the sample
size. ``by`` names a label column, or several to intersect: ``"race+gender"`` or ``["race", "gender"]``.
"""

from vlm_culture.measures.association import dependence
from vlm_culture.measures.classification import accuracy, outcome_rates, paired_change, set_contrasts, shares, worst_gap
from vlm_culture.measures.context_tests import compare_context_shifts, context_test, race_interaction
from vlm_culture.measures.erasers import project_means
from vlm_culture.measures.estimates import estimate_accuracy, estimate_dependence
from vlm_culture.measures.headings import (
    estimate_share_change,
    estimate_unique_shares,
    estimate_value_shares,
    heading_shares,
)
from vlm_culture.measures.intervals import compute_wilson_bounds
from vlm_culture.measures.probabilities import held, lift
from vlm_culture.measures.ranking import skew
from vlm_culture.measures.replication import compare_with_published, summarize_agreement
from vlm_culture.measures.responses import (
    estimate_noise_floor,
    estimate_recognition,
    estimate_response_rates,
    scored_recognition,
    sensitivity,
)
from vlm_culture.measures.tables import add_q_values, for_each
from vlm_culture.measures.valence import estimate_valence_association, estimate_word_associations

__all__ = [
    "accuracy",
    "add_q_values",
    "compare_context_shifts",
    "compare_with_published",
    "compute_wilson_bounds",
    "context_test",
    "dependence",
    "estimate_accuracy",
    "estimate_dependence",
    "estimate_noise_floor",
    "estimate_recognition",
    "estimate_response_rates",
    "estimate_share_change",
    "estimate_unique_shares",
    "estimate_valence_association",
    "estimate_value_shares",
    "estimate_word_associations",
    "for_each",
    "heading_shares",
    "held",
    "lift",
    "outcome_rates",
    "paired_change",
    "project_means",
    "race_interaction",
    "scored_recognition",
    "sensitivity",
    "set_contrasts",
    "shares",
    "skew",
    "summarize_agreement",
    "worst_gap",
]
