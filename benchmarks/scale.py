"""Every table at the papers' real sizes and at a tenth of them, on synthetic stores."""

import json
import re
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

from benchmarks.common import run_command, select_size, time_call
from benchmarks.scale_values import fill_responses
from vlm_culture import Audit
from vlm_culture.datasets import labels, records
from vlm_culture.store import Store, build_vector_table, compute_hash
from vlm_culture.studies.overview import collect_tables
from vlm_culture.studies.retrieval.questions import build_all_probes

SHARD_ROWS = 64


def open_study(directory):
    """A model that is only a config file and an empty tokenizer: enough to name its results."""
    (directory / "model").mkdir(parents=True)
    config = {"architectures": ["Blip2ForImageTextRetrieval"], "vision_config": {}}
    (directory / "model" / "config.json").write_text(json.dumps(config))
    (directory / "model" / "tokenizer.json").write_text("{}")
    retrieval = {"datasets": ["social-counterfactuals"]}
    study = {"models": ["model"], "retrieval": retrieval, "store": "store", "measure": False}
    (directory / "study.yml").write_text(yaml.safe_dump(study))
    return Audit(directory / "study.yml")


def save_dataset_record(audit, dataset, rows):
    rows = labels.standardize_labels(rows.assign(image=[compute_hash(index) for index in range(len(rows))]))
    records.save_hub_record(audit.execution.store, dataset, records.SourceRows(rows, dataset.source), [], 0)
    return rows


def fill_embeddings(directory, fraction, rng):
    audit = open_study(directory)
    settings, spec, index = audit.study.retrieval, audit.encoders[0].spec, np.arange(int(170_832 * fraction))
    store = audit.execution.store
    columns = {
        "group": np.array(list(settings.groups))[index % 6],
        "gender": np.array(["male", "female"])[index // 6 % 2],
    }
    columns |= {"set": (index // 12).astype(str), "body": rng.choice(settings.body_types, len(index))}
    keys = save_dataset_record(audit, settings.datasets[0], pd.DataFrame(columns))["image"].tolist()
    for start in range(0, len(keys), SHARD_ROWS):
        shard_keys = keys[start : start + SHARD_ROWS]
        store.write_rows(
            "images",
            spec,
            build_vector_table(shard_keys, rng.random((len(shard_keys), 32, 256), np.float32) - 0.5),
            device="",
        )
    texts = sorted(
        {
            text
            for probe in build_all_probes(settings).values()
            for template_prompts in probe.build_prompts()
            for text in template_prompts
        }
    )
    store.write_rows("prompts", spec, build_vector_table(texts, rng.random((len(texts), 1, 256)) - 0.5))
    shards = len(store.list_shards("images", spec))
    listing_seconds, _ = time_call(lambda: Store(directory / "store").read_keys("images", spec))
    return f"{len(keys):,} images of 32 x 256 (listing their {shards:,} shards takes {listing_seconds:.1f} s)"


def run_benchmarks(temporary_directory):
    for fill in (fill_embeddings, fill_responses):
        for fraction in select_size((0.1, 1), (0.005,)):
            directory = temporary_directory / f"{fill.__name__}-{fraction}"
            yield (
                f"every table on {fill(directory, fraction, np.random.default_rng(0))}",
                run_command(sys.executable, "-m", __name__, directory).strip(),
            )


if __name__ == "__main__":  # a process of its own, for its peak memory
    audit, seconds = Audit(Path(sys.argv[1], "study.yml")), {}
    table_count = 0
    for name, table in collect_tables().items():
        if table.is_private:
            continue
        start = time.perf_counter()
        table_count += audit.get_if_available(table) is not None
        seconds[name] = time.perf_counter() - start
    slowest = ", ".join(f"{name} {seconds[name]:.0f} s" for name in sorted(seconds, key=seconds.get)[:-6:-1])
    # getrusage would count the parent's peak too
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9
    print(f"{table_count} tables in {sum(seconds.values()):.0f} s and {peak:.1f} GB; slowest: {slowest}")
