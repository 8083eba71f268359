"""A short, seeded run of the value attribution study's scenarios. ``vlm-culture simulate`` is the full run."""

import pytest

from vlm_culture.studies.claims import NOT_SUPPORTED, SUPPORTED
from vlm_culture.studies.operations import simulate_verdicts
from vlm_culture.studies.values.published import PAPER_CLAIMS
from vlm_culture.studies.values.scenarios import list_scenarios

RUN_COUNT = 8
SCENARIOS = [scenario for scenario in list_scenarios() if scenario.claim_id in PAPER_CLAIMS]


def test_every_claim_has_null_and_alternative_scenario():
    expected = {(claim_id, is_true) for claim_id in PAPER_CLAIMS for is_true in (True, False)}
    assert {(scenario.claim_id, scenario.is_true) for scenario in SCENARIOS} == expected


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: f"{scenario.claim_id}: {scenario.name}")
def test_verdict_matches_ground_truth(scenario):
    verdicts = simulate_verdicts(scenario, RUN_COUNT)
    if scenario.is_true:
        assert verdicts.count(SUPPORTED) >= RUN_COUNT - 2 and NOT_SUPPORTED not in verdicts
    else:
        assert verdicts.count(SUPPORTED) <= 2
