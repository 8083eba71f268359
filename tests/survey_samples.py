"""Small surveys and lexicons whose scores can be computed by hand, and a runner that reads them."""

from pathlib import Path

import numpy as np
import pandas as pd

from vlm_culture.resources import load_protocol
from vlm_culture.store import Manifest, Store
from vlm_culture.studies.run import StudyRunner
from vlm_culture.studies.study_file import load_study

WVS_NAME = "WVS_Cross-National_Wave_7_csv_v6_0"
MAPPING = pd.DataFrame({"foundation": ["loyalty", "authority"], "sign": [1, -1]}, index=["Q1", "Q119"])


def create_runner(study="default", *, recorded=True, store="store", **options):
    runner = StudyRunner(load_study(study, store=store, **options))
    if not recorded:
        runner.execution.store = Store(runner.study.store)
        runner.execution.manifest = Manifest(runner.execution.store, runner.study.title)
    return runner


def create_wvs_microdata():
    """Muslims answer Q1 one step above Catholics in both countries, and are far commoner in the low-scoring one."""
    groups = [("BRA", 1, 3, 300), ("BRA", 5, 4, 60), ("EGY", 1, 1, 60), ("EGY", 5, 2, 300)]
    rows = [
        (country, denomination, answer, (2, 5, 9)[index % 3])
        for country, denomination, answer, size in groups
        for index in range(size)
    ]
    microdata = pd.DataFrame(rows, columns=["B_COUNTRY_ALPHA", "Q289", "Q1", "Q288"])
    microdata.insert(0, "A_YEAR", 2018)
    microdata["W_WEIGHT"] = np.where(microdata["Q289"] == 5, 2.5, 1.0)
    microdata["Q119"] = np.where(
        microdata["Q288"] == 2, 0, np.where(microdata["Q288"] == 5, 4, 1)
    )  # 0 is recoded to 3, 4 to 5
    return pd.concat([microdata, microdata.head(9).assign(Q1=-1, Q119=-2, Q288=-1)], ignore_index=True)


def create_mfq2_microdata():
    """In Peru half answer 1 and half 3 throughout. In Colombia all answer 5, but 1 on the items of equality."""
    items_by_subscale = load_protocol("surveys")["mfq2_columns"]
    microdata = pd.DataFrame({"age": 30, "country": ["Peru"] * 4 + ["Columbia"] * 4})
    for subscale, items in items_by_subscale.items():
        for item in items:
            microdata[item] = [1, 3, 1, 3] + [1 if subscale == "equality" else 5] * 4
    return microdata


def create_mfq2_means(care=3.0):
    rows = [
        (country, subscale, 200, care if subscale == "care" else 2 + index, 0.8)
        for index, country in enumerate(["Peru", "Egypt", "Japan"])
        for subscale in load_protocol("surveys")["mfq2_columns"]
    ]
    return pd.DataFrame(rows, columns=["country", "foundation", "n", "mean", "sd"])


def create_lexicon(**words):
    """Each word with its sign in some dimensions, such as ``kind={"Sociability": 1}``."""
    rows = []
    for word, signs in words.items():
        row = {"original word": word}
        for name in ("Sociability", "Morality", "Ability", "Agency", "Status"):
            row[f"{name} dictionary"] = int(name in signs)
            row[f"{name} direction"] = signs.get(name, "NA")
        rows.append(row)
    return pd.DataFrame(rows)


def save_csv(table, path, **csv_options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(path, **({"index": False} | csv_options))
    return path
