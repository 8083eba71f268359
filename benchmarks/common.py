"""Timing, inputs and the rows of the speed page."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from vlm_culture.datasets.imagefolder import read_labelled_images
from vlm_culture.datasets.images import ImageReference
from vlm_culture.models.environment import has_nvidia_gpu

PEERS_DIRECTORY = Path(os.environ.get("BENCHMARKS_PEERS") or Path(__file__).parent / ".peers")
COMMAND = Path(sys.executable).with_name("vlm-culture")
ON_GPU = has_nvidia_gpu()
SIGLIPS = ["google/siglip-base-patch16-224", "google/siglip2-base-patch16-224"]


def select_size(full_size, tiny_size):
    return tiny_size if os.environ.get("BENCHMARKS_TINY") else full_size


def format_comparison(name, our_value, peer_value, unit):
    """Return a table row of two times and the speedup, or of two rates if ``unit`` ends in '/s'."""
    ratio = our_value / peer_value if unit.endswith("/s") else peer_value / our_value
    unit = unit.replace(" ", "\N{NO-BREAK SPACE}")
    amounts = [f"{value:.3g}{unit}" if value < 1000 else f"{value:.0f}{unit}" for value in (our_value, peer_value)]
    return name, *amounts, f"**{ratio:.{2 if ratio < 3 else 1}f}x**"


def create_clean_environment(temporary_directory):
    """Return environment variables that select no data directory and an empty store."""
    environment = {name: value for name, value in os.environ.items() if name != "VLM_CULTURE_DATA"}
    return environment | {"XDG_DATA_HOME": str(temporary_directory / "home")}


def time_call(function, repeats=1):
    """Return the minimum seconds over ``repeats`` calls, and the last result."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start)
    return min(seconds), result


def time_interleaved(functions, rounds):
    """Return each function's median seconds and last result. Calls alternate, since a shared core's speed drifts."""
    runs = [[time_call(function) for function in functions] for _ in range(rounds)]
    return [
        (statistics.median(seconds for seconds, _ in function_runs), function_runs[-1][1])
        for function_runs in zip(*runs, strict=True)
    ]


def run_command(*arguments, statuses=(0,), **options):
    process = subprocess.run([str(argument) for argument in arguments], capture_output=True, text=True, **options)
    if process.returncode not in statuses:
        raise RuntimeError(process.stderr[-3000:])
    return process.stdout


def create_face_dataset(temporary_directory, count):
    """Return an image directory and a labels file: FairFace if VLM_CULTURE_DATA has it, and else noise."""
    directory, labels = (
        Path(os.environ.get("VLM_CULTURE_DATA", temporary_directory)) / "fairface",
        temporary_directory / "labels.csv",
    )
    if (directory / "fairface_label_val.csv").exists():
        rows = pd.read_csv(directory / "fairface_label_val.csv").sample(count, random_state=0)
    else:
        directory, rng = temporary_directory, np.random.default_rng(0)
        rows = pd.DataFrame({"file": [f"{index}.jpg" for index in range(count)], "race": "White"})
        for file in rows["file"]:
            Image.fromarray(rng.integers(0, 256, (14, 14, 3), np.uint8)).resize((224, 224)).save(directory / file)
    rows[["file", "race"]].to_csv(labels, index=False)
    return directory, labels


def load_face_images(temporary_directory, count):
    rows = read_labelled_images(*create_face_dataset(temporary_directory, count), [])
    return [ImageReference(row.image, Path(row.path)) for row in rows.itertuples()]
