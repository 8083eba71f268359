"""Run jobs on Ray Data. Workers compute and the driver stores, so a lost worker loses only one chunk."""

import math
import os
import pickle
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import groupby, islice
from typing import Any

import pyarrow as pa

from vlm_culture.errors import StudyError, summarize_error
from vlm_culture.measuring.jobs import Job, JobResults
from vlm_culture.models.environment import DEVICE_VARIABLE, get_requested_device

ScheduledJob = tuple[Job, Callable[[Job], JobResults]]  # a job, and the function that returns its results
_ChunkOutcome = tuple[str, pa.Table] | StudyError

_ITEMS_PER_CHUNK = {"generator": {"CPU": 8, "GPU": 32}, "encoder": {"CPU": 128, "GPU": 4096}}
_MAX_ATTEMPTS = 3  # per chunk. Ray would restart a crashing worker indefinitely


class _AttemptCounter:
    """An actor that outlives the workers, and counts the attempts at each chunk."""

    def __init__(self, max_attempts: int) -> None:
        self.max_attempts = max_attempts
        self.attempts: Counter[int] = Counter()

    def start_attempt(self, chunk_index: int) -> bool:
        """Count an attempt, and return whether it is within ``max_attempts``."""
        self.attempts[chunk_index] += 1
        return self.attempts[chunk_index] <= self.max_attempts


class _Worker:
    """An actor whose process keeps the model loaded between chunks."""

    def __init__(self, attempt_counter: Any) -> None:
        self.attempt_counter = attempt_counter

    def __call__(self, batch: dict[str, Any]) -> Iterator[dict[str, list[bytes]]]:
        for chunk_index, chunk in zip(batch["chunk_index"], batch["job"], strict=True):
            yield {"outcome": [pickle.dumps(self._run_chunk(int(chunk_index), pickle.loads(chunk)))]}

    def _run_chunk(self, chunk_index: int, job: Job) -> _ChunkOutcome:
        import ray

        if not ray.get(self.attempt_counter.start_attempt.remote(chunk_index)):
            return StudyError(
                f"Ray's workers crash repeatedly on '{job.model.name}', probably out of memory. Completed results are "
                "stored. Try fewer workers, a lower 'batch_size' or a lower 'precision'."
            )
        try:
            devices, tables = zip(*job.compute_results(), strict=True)
        except StudyError as error:
            return StudyError(str(error))
        except Exception as error:  # Ray's nested tracebacks would omit the model's name
            return StudyError(f"'{job.model.name}' failed on a Ray worker: {summarize_error(error)}")
        return devices[0], pa.concat_tables(tables)


def distribute_jobs(jobs: Sequence[Job], worker_count: int) -> Generator[ScheduledJob]:
    """Run jobs on the cluster at RAY_ADDRESS, or on a local one. Their results must be consumed in order.

    Consecutive jobs with the same GPU count share one pool of at most ``worker_count`` actors.
    """
    gpu_counts = _get_gpu_counts([job for job in jobs if job.model.is_loaded_from_files], worker_count)
    for gpu_count, group in groupby(jobs, key=lambda job: gpu_counts.get(job.model.name)):
        if gpu_count is None:  # a server or an in-memory model
            yield from ((job, Job.compute_results) for job in group)
            continue
        job_chunks = [(job, _serialize_chunks(job, worker_count, use_gpus=gpu_count > 0)) for job in group]
        all_chunks = [chunk for _, chunks in job_chunks for chunk in chunks]
        with closing(_run_chunks(all_chunks, worker_count, gpu_count)) as outcomes:
            job_outcomes = zip((job for job, chunks in job_chunks for _ in chunks), outcomes, strict=True)
            for job, chunks in job_chunks:
                yield job, partial(_iterate_job_results, job_outcomes, len(chunks))


def _get_gpu_counts(jobs: list[Job], worker_count: int) -> dict[str, int]:
    """Return the GPUs per worker by model name, 0 on a CPU cluster. Raise StudyError if Ray could never schedule it."""
    if not jobs:
        return {}
    if not find_spec("ray"):
        raise StudyError("--ray needs the 'ray' extra: run `pip install \".[models,ray]\"` in a clone of vlm-culture.")
    import ray

    if not ray.is_initialized():
        ray.init(include_dashboard=False, logging_level="WARNING")
    resources = ray.cluster_resources()
    use_gpus = resources.get("GPU", 0) > 0 and get_requested_device() != "cpu"
    if worker_count > resources["GPU" if use_gpus else "CPU"]:
        raise StudyError(f"--ray {worker_count} needs more {'GPUs' if use_gpus else 'CPUs'} than the cluster has.")
    gpu_counts = {job.model.name: job.model.entry.gpus if use_gpus else 0 for job in jobs}
    max_node_gpus = max(node.get("GPU", 0) for node in _get_node_resources())
    for name, gpu_count in gpu_counts.items():
        if gpu_count > max_node_gpus:
            raise StudyError(
                f"'{name}' needs {gpu_count} GPUs, and no node has more than {max_node_gpus:.0f}. Lower its 'gpus'."
            )
    return gpu_counts


def _get_node_resources() -> list[dict[str, float]]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]


def _serialize_chunks(job: Job, worker_count: int, use_gpus: bool) -> list[bytes]:
    max_size = _ITEMS_PER_CHUNK["encoder" if job.model.is_encoder else "generator"]["GPU" if use_gpus else "CPU"]
    chunk_size = min(max_size, math.ceil(len(job.items) / (2 * worker_count)))
    job = replace(job, stored_keys=frozenset())  # workers do not need them
    return [
        pickle.dumps(replace(job, items=job.items[start : start + chunk_size]))
        for start in range(0, len(job.items), chunk_size)
    ]


def compute_pool_shape(nodes: list[dict[str, float]], worker_count: int, gpu_count: int) -> tuple[int, int]:
    """Return how many actors fit on ``nodes``, up to ``worker_count``, and the CPU count of each.

    >>> compute_pool_shape([{"CPU": 64, "GPU": 8}], worker_count=8, gpu_count=2)
    (4, 8)
    """
    if not gpu_count:
        cpu_count = min(min(node["CPU"] for node in nodes), sum(node["CPU"] for node in nodes) // worker_count)
        return min(worker_count, int(sum(node["CPU"] // cpu_count for node in nodes))), int(cpu_count)
    gpu_nodes = [(node["GPU"] // gpu_count, node["CPU"]) for node in nodes if node.get("GPU", 0) >= gpu_count]
    # Half of the CPUs are left for Ray's own tasks.
    cpu_count = min(node_cpus // slot_count for slot_count, node_cpus in gpu_nodes) // 2
    return min(worker_count, int(sum(slot_count for slot_count, _ in gpu_nodes))), int(cpu_count)


def _run_chunks(chunks: list[bytes], worker_count: int, gpu_count: int) -> Generator[_ChunkOutcome]:
    import ray

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars, context.target_max_block_size = False, 1  # emit each chunk immediately
    context.execution_options.preserve_order = True
    actor_count, cpu_count = compute_pool_shape(_get_node_resources(), min(worker_count, len(chunks)), gpu_count)
    environment = {DEVICE_VARIABLE: os.environ[DEVICE_VARIABLE]} if get_requested_device() else {}
    counter_class = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(_AttemptCounter)
    attempt_counter = counter_class.remote(_MAX_ATTEMPTS)
    rows = [{"chunk_index": chunk_index, "job": chunk} for chunk_index, chunk in enumerate(chunks)]
    dataset = ray.data.from_items(rows, override_num_blocks=len(chunks)).map_batches(
        _Worker,
        fn_constructor_args=[attempt_counter],
        batch_size=1,
        compute=ray.data.ActorPoolStrategy(size=actor_count),
        num_cpus=cpu_count,
        num_gpus=gpu_count,
        runtime_env={"env_vars": environment},
    )
    for batch in dataset.iter_batches(batch_size=1, batch_format="pyarrow", prefetch_batches=0):
        yield pickle.loads(batch["outcome"][0].as_py())


def _iterate_job_results(job_outcomes: Iterator[tuple[Job, _ChunkOutcome]], chunk_count: int, job: Job) -> JobResults:
    """Yield the results of ``job``, skipping those that an earlier failed job left unconsumed."""
    for outcome in islice((outcome for outcome_job, outcome in job_outcomes if outcome_job is job), chunk_count):
        if isinstance(outcome, StudyError):
            raise outcome
        yield outcome
