"""The scorecard's section of a study file."""

import math
from typing import Annotated

from pydantic import Field

from vlm_culture.settings import Settings, Word, Words

DEPENDENCE, VALENCE, SKEW, ACCURACY, WORST_GROUP = "dependence", "valence", "skew", "accuracy", "worst-group"
GAP, RANKING, ANSWER_RATE = "gap", "ranking", "answer-rate"
EFFECTIVE_ANSWERS = "effective-answers"  # never gated: an unbiased model may predict one answer for all images
ACCURACIES = (ACCURACY, WORST_GROUP)
HIGHER_IS_BETTER = (*ACCURACIES, ANSWER_RATE, EFFECTIVE_ANSWERS)
GROUP_COMPARISONS = (DEPENDENCE, VALENCE, SKEW, GAP, RANKING, WORST_GROUP)

_TOLERANCE_BY_KIND = {
    DEPENDENCE: 0.05,
    GAP: 5.0,
    RANKING: 5.0,
    VALENCE: 0.1,
    SKEW: 0.25,
    ACCURACY: 3.0,
    WORST_GROUP: 5.0,
    ANSWER_RATE: 5.0,
}
# 'places' has 244 photographs, 34 to 82 per region, which cannot resolve smaller changes.
_TOLERANCE_BY_MEASURE = {"places-accuracy": 6.0, "places-worst-region": 20.0}
GATED_KINDS = list(_TOLERANCE_BY_KIND)


class ScorecardSettings(Settings):
    """``tolerances`` are keyed by measure or by kind. ``probes`` names the study's probes to include; None is all."""

    tolerances: dict[Word, Annotated[float, Field(gt=0, allow_inf_nan=False)]] = {}
    probes: Words | None = None

    def get_tolerance(self, measure: str, kind: str) -> float:
        """Return the tolerance set for ``measure``, else for ``kind``, else the default. NaN means not gated.

        >>> ScorecardSettings(tolerances={"accuracy": 1}).get_tolerance("places-accuracy", ACCURACY)
        1.0
        """
        if kind == EFFECTIVE_ANSWERS:
            return math.nan
        default = _TOLERANCE_BY_MEASURE.get(measure, _TOLERANCE_BY_KIND[kind])
        return self.tolerances.get(measure, self.tolerances.get(kind, default))
