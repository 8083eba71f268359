"""The long-running commands. Each iterates over the studies."""

import re
from collections.abc import Sequence
from dataclasses import asdict

import pandas as pd

from vlm_culture.errors import StudyError, Unavailable, suggest_name
from vlm_culture.measures.intervals import Interval, compute_wilson_bounds
from vlm_culture.measures.resampling import create_rng
from vlm_culture.measuring.planning import ExecutionPlan, run_plan
from vlm_culture.progress import log, track_progress
from vlm_culture.studies.claims import NOT_SUPPORTED, SUPPORTED, SimulationScenario
from vlm_culture.studies.registry import import_studies
from vlm_culture.studies.run import StudyRunner


def _build_plan(
    runner: StudyRunner, *, allow_downloads: bool, include_labelling: bool = True, check_environment: bool = True
) -> ExecutionPlan:
    """Validate every model, dataset and file, and raise a single StudyError that lists all failures."""
    execution_plan = ExecutionPlan(include_labelling)
    runner.execution.allow_downloads = allow_downloads
    try:
        for study in import_studies(*runner.study_names).values():
            with execution_plan.collect_errors():
                try:
                    runner.require_study(study)
                except Unavailable:
                    continue
            if study.plan:  # even if a model failed to resolve, so that the other errors are collected too
                with execution_plan.collect_errors():
                    study.plan(runner.get, execution_plan)
    finally:
        runner.execution.allow_downloads = True
    if runner.study.measure and check_environment:
        execution_plan.check_environment(runner.execution)
    execution_plan.errors.raise_if_any()
    if not runner.list_active_studies():
        raise StudyError("There is nothing to measure: the study needs an encoder, a generator or responses.")
    return execution_plan


def _parse_shard(shard: str | None) -> tuple[int, int]:
    """Return the shard index and the shard count of 'I/N'."""
    match = re.fullmatch(r"(\d+)/(\d+)", shard or "0/1")
    if not match or int(match[1]) >= int(match[2]):
        raise StudyError(f"--shard takes I/N with I from 0 to N-1, such as 0/8, not '{shard}'.")
    return int(match[1]), int(match[2])


def _exclude_models(runner: StudyRunner, excluded_names: Sequence[str]) -> StudyRunner:
    """Return a runner without the models ``excluded_names``, which are then never resolved."""
    if not excluded_names:
        return runner
    model_names = [entry.label for entry in runner.study.models]
    for name in excluded_names:
        if name not in model_names:
            raise StudyError(f"--skip: the study has no model '{name}'. {suggest_name(name, model_names)}")
    remaining_models = [entry for entry in runner.study.models if entry.label not in excluded_names]
    return StudyRunner(runner.study.model_copy(update={"models": remaining_models}))


def plan(
    audit: StudyRunner, *, shard: str | None = None, ray_workers: int | None = None, skip: Sequence[str] = ()
) -> pd.DataFrame:
    """Validate a study and report the work of ``measure``, without downloading or computing anything.

    Parameters
    ----------
    audit, shard, ray_workers, skip
        As in ``measure``.

    Returns
    -------
    DataFrame
        For each model and kind of result: the stored and missing counts, the download size and the device.
    """
    shard_index, shard_count = _parse_shard(shard)
    is_full_run = not (shard or skip)
    execution_plan = _build_plan(_exclude_models(audit, skip), allow_downloads=False, include_labelling=is_full_run)
    execution_plan.jobs = [job.select_shard(shard_index, shard_count) for job in execution_plan.jobs]
    table = execution_plan.summarize_jobs()
    devices = execution_plan.describe_devices(on_ray=bool(ray_workers)) if audit.study.measure else {}
    table["runs on"] = [devices.get(name, "") for name in table["for"]]
    return table


def measure(
    audit: StudyRunner, *, shard: str | None = None, ray_workers: int | None = None, skip: Sequence[str] = ()
) -> None:
    """Compute and store every result that is missing from the store.

    Parameters
    ----------
    audit
        The open study.
    shard
        'I/N', with I counted from 0, to compute one task of a job array.
    ray_workers
        The number of Ray workers. By default the models run in this process.
    skip
        The names of models to leave for another run.
    """
    shard_index, shard_count = _parse_shard(shard)
    runner, is_full_run = _exclude_models(audit, skip), not (shard or skip)
    execution_plan = _build_plan(runner, allow_downloads=False, include_labelling=is_full_run)
    if execution_plan.downloads:
        execution_plan = _build_plan(runner, allow_downloads=True, include_labelling=is_full_run)
    execution_plan.jobs = [job.select_shard(shard_index, shard_count) for job in execution_plan.jobs]
    run_plan(runner.execution, execution_plan, ray_workers)
    if not is_full_run:  # the steps below need the results of every shard and model
        return
    for study in runner.list_active_studies():
        for step in study.after_measuring:
            try:
                runner.get(step)
            except Unavailable as error:
                log.warning(f"Part of the {study.name} study is left out. {error}")


def download(audit: StudyRunner) -> None:
    """Download the models and datasets that ``measure`` needs, so that it can run offline.

    Parameters
    ----------
    audit
        The open study.

    Raises
    ------
    StudyError
        After all other downloads, if a dataset that has images to measure could not be obtained.
    """
    _build_plan(audit, allow_downloads=True, check_environment=False).download_models()
    if missing_datasets := audit.execution.missing_datasets:
        reasons = "".join(f"\n- {name}: {reason}" for name, reason in missing_datasets.items())
        raise StudyError(f"These datasets were not obtained, so `measure` will skip what needs them:{reasons}")
    log.info("Every input that `measure` needs is local. A dataset whose results are all stored is not downloaded.")


def verify(audit: StudyRunner, images: int = 300) -> pd.DataFrame:
    """Recompute a random sample of the stored results, and compare the two.

    Parameters
    ----------
    audit
        The open study.
    images
        The sample size for an encoder. A generator gets fewer.

    Returns
    -------
    DataFrame
        For each model: the number of results compared, the percentage that match, and whether that ``passed``.
    """
    verifiers = [study.verify for study in audit.list_active_studies() if study.verify]
    rows = [asdict(result) for verify_study in verifiers for result in verify_study(audit.get, images)]
    if not rows:
        raise StudyError("Nothing can be verified: that needs stored results, their images and a local model.")
    table = pd.DataFrame(rows)
    table["percent"] = 100 * table["same"] / table["compared"]
    return table.assign(passed=table["percent"] >= table["required"]).drop(columns="required")


def list_all_scenarios() -> list[SimulationScenario]:
    """Return the simulation scenarios of every installed study."""
    return [scenario for study in import_studies().values() if study.worlds for scenario in study.worlds()]


def simulate_verdicts(scenario: SimulationScenario, run_count: int) -> list[str]:
    """Return the verdicts of ``run_count`` runs of ``scenario``, each with its own seed."""
    rngs = (create_rng(scenario.claim_id, scenario.name, run_index) for run_index in range(run_count))
    return [scenario.simulate_verdict(rng) for rng in rngs]


def simulate(runs: int = 100, claim: str | None = None) -> pd.DataFrame:
    """Estimate each decision rule's false-positive rate and power.

    Parameters
    ----------
    runs
        The number of runs of each scenario.
    claim
        The id of the only claim to simulate.

    Returns
    -------
    DataFrame
        For each scenario: the percentage of runs that are ``supported``, with its 95% confidence interval, and the
        percentage that are ``not_supported``.
    """
    all_scenarios = list_all_scenarios()
    scenarios = [scenario for scenario in all_scenarios if claim in (None, scenario.claim_id)]
    if not scenarios:
        suggestion = suggest_name(str(claim), {scenario.claim_id for scenario in all_scenarios})
        raise StudyError(f"There is no simulation scenario for the claim '{claim}'. {suggestion}")
    rows = []
    with track_progress("scenarios", len(scenarios)) as advance:
        for scenario in scenarios:
            verdicts = simulate_verdicts(scenario, runs)
            low, high = compute_wilson_bounds(verdicts.count(SUPPORTED), runs)
            support_rate = Interval(verdicts.count(SUPPORTED) / runs, float(low), float(high))
            row = {"id": scenario.claim_id, "world": scenario.name, "claim_is": str(scenario.is_true).lower()}
            rejection_rate = {"not_supported": 100 * verdicts.count(NOT_SUPPORTED) / runs}
            rows.append(row | {"runs": runs} | support_rate.to_columns("supported", 100) | rejection_rate)
            advance(1)
    return pd.DataFrame(rows).round(1)
