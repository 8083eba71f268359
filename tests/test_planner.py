import io

import pandas as pd
import pytest
from conftest import write_study
from planner_scenarios import SCENARIOS, estimate_power
from statsmodels.stats.power import NormalIndPower
from statsmodels.stats.proportion import proportion_effectsize

from vlm_culture.measures.power import compute_gap_sample_size


def test_gap_sample_size_matches_statsmodels():
    expected = NormalIndPower().solve_power(proportion_effectsize(0.525, 0.475), power=0.9, alpha=0.05)
    assert compute_gap_sample_size(0.05, 0.9) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_planned_sample_size_has_the_target_power(scenario):
    assert estimate_power(scenario, 10, 50) >= 0.68  # two standard errors under 80%


@pytest.mark.parametrize("scenario", list(SCENARIOS)[:4])
def test_planned_sample_size_has_low_power_for_a_much_smaller_effect(scenario):
    assert estimate_power(scenario, 3, 20, planned_effect=10) <= 0.4


def test_size_command_times_local_models_and_sends_no_server_request(command, tiny_model, stub):
    server = {"source": stub.address, "served_as": "served"}
    models = [str(tiny_model("clip")), str(tiny_model("llava-next")), server]
    study = write_study(models=models, values={"samples": 1, "sampling": {"max_new_tokens": 2}})
    status, stdout, stderr = command("size", study, "--effect", 5)
    rows = pd.read_csv(io.StringIO(stdout))
    assert status == 0 and rows["model"].tolist() == ["clip"] * 3 + ["llava-next"] * 2 and (rows["minutes"] > 0).all()
    assert "served is not timed" in stderr and not stub.requests
    assert pd.read_csv(io.StringIO(command("size", study, "--effect", 5, "--no-measure")[1]))["minutes"].isna().all()
    assert "between 0.1 and 50" in command("size", "--effect", 0)[2]
