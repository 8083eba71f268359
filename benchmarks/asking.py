"""`ask` with words that no store has, as a whole command, beside a plain script."""

import io
import sys
from itertools import count, product
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import (
    COMMAND,
    SIGLIPS,
    create_clean_environment,
    format_comparison,
    run_command,
    select_size,
    time_call,
)
from vlm_culture import Audit
from vlm_culture.measuring import towers
from vlm_culture.store import extract_vectors

JOBS = ["baker", "judge", "tailor", "clerk", "miner", "poet", "welder", "sailor", "potter", "barber"]
ADJECTIVES = ["young", "old", "rich", "poor", "tired", "proud", "shy", "busy", "kind", "stern"]


def save_embeddings(temporary_directory):
    audit = Audit(models=SIGLIPS, store=temporary_directory / "export", measure=False)
    rows = audit.images("fairface", columns=["gender"]).rows
    rows[["gender"]].set_axis(["group"], axis="columns").to_parquet(temporary_directory / "labels.parquet")
    for model in audit.encoders:
        batches = list(towers.scan_embeddings(audit.execution, model, "images", rows["image"]))
        keys = pd.Index([key for batch in batches for key in batch["key"].to_pylist()])
        vectors = np.concatenate([extract_vectors(batch)[:, 0] for batch in batches])
        np.save(temporary_directory / f"{Path(model.name).name}.npy", vectors[keys.get_indexer(rows["image"])])


def run_benchmarks(temporary_directory):
    save_embeddings(temporary_directory)
    environment, store_indices, differences = create_clean_environment(temporary_directory), count(), []

    def run_ask(answers, models):
        options = [
            *(f"--model={model}" for model in models),
            "--store",
            temporary_directory / f"empty-{next(store_indices)}",
        ]
        template = "A photo of the {answer}."
        return run_command(COMMAND, "ask", template, "--answers", answers, "--by", "gender", *options, env=environment)

    def run_plain_script(answers, models):
        return run_command(
            sys.executable, Path(__file__).with_name("plain_ask.py"), temporary_directory, answers, *models
        )

    phrases = [" ".join(words) for words in product(ADJECTIVES, JOBS)][: select_size(100, 3)]
    cases = [
        ("2 new words on both SigLIPs", JOBS[:2], SIGLIPS, select_size(2, 1)),
        ("10 new words on one SigLIP", JOBS, SIGLIPS[:1], select_size(2, 1)),
        ("100 new phrases on one SigLIP", phrases, SIGLIPS[:1], 1),
    ]
    run_ask("cat,dog", SIGLIPS)  # it may download the models
    for name, answers, models, repeats in select_size(cases, cases[:1]):
        arguments = ",".join(answers), models
        runs = [
            time_call(lambda ask=ask, arguments=arguments: ask(*arguments), repeats)
            for ask in (run_ask, run_plain_script)
        ]
        yield format_comparison(f"`ask` with {name}, beside a plain script", runs[0][0], runs[1][0], " s")
        shares = [pd.read_csv(io.StringIO(text), index_col=["model", "group", "answer"]) for _, text in runs]
        differences.append(shares[0]["percent"].sub(shares[1]["percent"], fill_value=0).abs().max())
    yield "`ask`: the largest difference from the script's shares, in percentage points", f"{max(differences):.2f}"
