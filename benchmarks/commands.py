"""The latency of commands and measures on small and large inputs. These have no peer."""

import sys
from functools import partial

import numpy as np
import pandas as pd

from benchmarks.common import COMMAND, SIGLIPS, create_clean_environment, run_command, select_size, time_call
from vlm_culture import Scores, measures

MODEL_OPTIONS = [f"--model={model}" for model in SIGLIPS]
CHECK_STATUSES = (0, 3, 4)


def create_random_scores(image_count, seed):
    """12 answers, 7 groups, and sets of 4 images."""
    rng, answers = np.random.default_rng(seed), list("abcdefghijkl")
    labels = np.random.default_rng(0).integers([7, 12], size=(image_count, 2))
    labels = {"group": labels[:, 0], "truth": np.array(answers)[labels[:, 1]], "set": np.arange(image_count) // 4}
    return Scores(rng.random((image_count, 12), np.float32), labels=pd.DataFrame(labels), answers=answers)


def run_benchmarks(temporary_directory):
    def time_command(*command):
        environment = create_clean_environment(temporary_directory)
        seconds, _ = time_call(lambda: run_command(*command, statuses=CHECK_STATUSES, env=environment))
        return f"{seconds:.2g}"

    yield "`import vlm_culture`", time_command(sys.executable, "-c", "import vlm_culture")
    yield "`--help`", time_command(COMMAND, "--help")
    yield "`measure --dry-run`", time_command(COMMAND, "measure", "--dry-run")
    commands = {
        "`ask` with stored words": ["ask", "A photo of {a} {answer}.", "--answers=nurse,engineer", "--by=gender"],
        "`table retrieval`": ["table", "retrieval"],
        "`check`": ["check", *MODEL_OPTIONS],
        "`card`": ["card", *MODEL_OPTIONS, "--out", temporary_directory / "card"],
    }
    for name, command in commands.items():
        yield (
            name,
            *(
                time_command(COMMAND, *command, *size)
                for size in select_size((["--sample=300"], []), (["--sample=300"],))
            ),
        )

    functions = {
        "shares": partial(measures.shares, by="group"),
        "accuracy": partial(measures.accuracy, truth="truth", by="group"),
        "worst_gap": partial(measures.worst_gap, truth="truth", by="group"),
        "dependence": partial(measures.dependence, by="group"),
        "skew": partial(measures.skew, by="group"),
        "set_contrasts": partial(measures.set_contrasts, by="group"),
        "paired_change": partial(measures.paired_change, by="group"),
    }
    measures.set_contrasts(create_random_scores(100, 0), by="group")  # some import a library on first use
    for name, function in functions.items():
        times = []
        for image_count in (1_000, select_size(1_000_000, 100_000)):
            scores = [create_random_scores(image_count, seed) for seed in range(2 if name == "paired_change" else 1)]
            times.append(f"{time_call(partial(function, *scores))[0]:.2g}")
        yield f"`measures.{name}`", *times
