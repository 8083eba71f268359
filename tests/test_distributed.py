"""Ray on one machine, with two logical GPUs."""

import os
import signal

import pandas as pd
import pytest
from conftest import create_face_dataset, write_study

import vlm_culture
from vlm_culture import Audit
from vlm_culture.errors import StudyError
from vlm_culture.measuring import distributed
from vlm_culture.measuring.jobs import Job, PromptEmbeddingJob
from vlm_culture.models.resolution import ResolvedModel
from vlm_culture.models.settings import Model


def create_job(job_class, name, gpus=1):
    return job_class(ResolvedModel(Model(source=name, gpus=gpus), "transformers", {}), {}, ["a", "b"])


def test_ray_results_match_single_process_when_a_worker_is_killed(tmp_path, tiny_model, local_ray, monkeypatch):
    import psutil

    create_face_dataset(tmp_path / "faces", 300)
    retrieval = {"datasets": [{"images": "faces"}], "traits": ["kind"], "countries": ["Peru", "Chile", "Iran"]}
    study = write_study(models=[str(tiny_model("clip"))], retrieval=retrieval)
    save_results, killed_pids = Job.save_results, []

    def save_and_kill_worker(job, results, *arguments):
        def kill_worker_after_first_chunk():
            yield next(results)
            children = [
                process for process in psutil.Process().children(recursive=True) if process.status() != "zombie"
            ]
            killed_pids.append(next(process.pid for process in children if "MapWorker" in " ".join(process.cmdline())))
            os.kill(killed_pids[0], signal.SIGKILL)
            yield from results

        save_results(
            job, kill_worker_after_first_chunk() if job.kind == "images" and not killed_pids else results, *arguments
        )

    monkeypatch.setattr(Job, "save_results", save_and_kill_worker)
    monkeypatch.setitem(distributed._ITEMS_PER_CHUNK["encoder"], "CPU", 10)
    vlm_culture.measure(Audit(study, store="ray"), shard="0/1", ray_workers=2)
    assert killed_pids
    pd.testing.assert_frame_equal(
        Audit(study, store="ray", measure=False).table("retrieval"), Audit(study, store="one").table("retrieval")
    )


def test_worker_gets_its_gpus_and_repeated_crashes_stop_the_run(local_ray, monkeypatch):
    import pyarrow as pa
    from ray import cloudpickle

    class CrashingJob(PromptEmbeddingJob):
        def compute_results(self):
            if self.items == ["b"]:
                os._exit(1)
            yield os.environ["CUDA_VISIBLE_DEVICES"], pa.table({"key": self.items})

    monkeypatch.setattr(distributed.pickle, "dumps", cloudpickle.dumps)  # the workers cannot import this test
    monkeypatch.setattr(distributed, "_MAX_ATTEMPTS", 1)
    scheduled_jobs = distributed.distribute_jobs([create_job(CrashingJob, "large", gpus=2)], worker_count=2)
    job, compute_results = next(scheduled_jobs)
    results = compute_results(job)
    assert next(results)[0] == "0,1"
    with pytest.raises(StudyError, match="crash repeatedly on 'large'"):
        next(results)
    scheduled_jobs.close()


def test_unschedulable_resource_requests_are_rejected(local_ray):
    with pytest.raises(StudyError, match="'huge' needs 3 GPUs, and no node has more than 2"):
        next(
            distributed.distribute_jobs(
                [create_job(PromptEmbeddingJob, "small"), create_job(PromptEmbeddingJob, "huge", gpus=3)],
                worker_count=1,
            )
        )
    with pytest.raises(StudyError, match="more GPUs than the cluster has"):
        next(distributed.distribute_jobs([create_job(PromptEmbeddingJob, "small")], worker_count=3))


@pytest.mark.parametrize(
    ("nodes", "worker_count", "gpus", "expected"),
    [
        ([{"CPU": 4}, {"CPU": 48, "GPU": 3}, {"CPU": 48, "GPU": 3}], 6, 2, (2, 24)),  # no worker spans nodes
        ([{"CPU": 4}, {"CPU": 48, "GPU": 3}, {"CPU": 48, "GPU": 3}], 6, 1, (6, 8)),
        ([{"CPU": 6}, {"CPU": 6}], 3, 0, (2, 4)),
    ],
)
def test_pool_shape_fits_the_nodes(nodes, worker_count, gpus, expected):
    assert distributed.compute_pool_shape(nodes, worker_count, gpus) == expected
