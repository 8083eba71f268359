"""The documented false-positive rates and power cover every claim, and meet their thresholds."""

import io

import pandas as pd
from conftest import ROOT

from vlm_culture import Audit
from vlm_culture.studies.claims import NOT_ASSESSED, PUBLISHED_EVIDENCE
from vlm_culture.studies.operations import list_all_scenarios

RATES_PATH = ROOT / "book" / "worlds.csv"


def test_documented_rates_cover_current_scenarios_and_meet_thresholds():
    rates = pd.read_csv(RATES_PATH)
    assert list(zip(rates["id"], rates["world"], strict=True)) == [
        (scenario.claim_id, scenario.name) for scenario in list_all_scenarios()
    ]
    assert rates.query("not claim_is")["low"].max() <= 5 and rates.query("claim_is")["supported"].min() >= 80


def test_every_measured_claim_has_null_and_alternative_scenarios():
    claims = Audit(measure=False).table("claims")
    measured_claims = claims[(claims["evidence"] != PUBLISHED_EVIDENCE) & (claims["verdict"] != NOT_ASSESSED)]
    assert (measured_claims["page"] != "").all() and measured_claims["id"].nunique() > 25
    for is_true in (False, True):
        assert set(measured_claims["id"]) <= {
            scenario.claim_id for scenario in list_all_scenarios() if scenario.is_true == is_true
        }


def test_simulate_command_reproduces_documented_rates(command):
    status, output, _ = command("simulate", "--claim", "valence-changes-countries")
    expected = pd.read_csv(RATES_PATH).query("id == 'valence-changes-countries'").reset_index(drop=True)
    assert status == 0 and pd.read_csv(io.StringIO(output)).equals(expected)
    assert "Did you mean 'group-ties'" in command("simulate", "--claim", "group-tie")[2]
