"""Small responses files for the tests of value attribution."""

import numpy as np
import pandas as pd

from vlm_culture import Audit
from vlm_culture.errors import Unavailable
from vlm_culture.studies.values import STUDY

COLUMNS = ["model", "context_type", "set", "context", "value_type", "sample", "response"]
INCOMES = LOW, MIDDLE, HIGH = ["Low income", "Middle income", "High income"]
# All are in the judge's glossary, so no test needs its embedder.
WORDS = ["honesty", "kindness", "loyalty", "obedience", "faith", "freedom", "justice", "compassion", "tradition"]


def build_response_table(rows, **columns):
    """Build a table from (set, context, sample, response) rows. ``columns`` override the default labels."""
    table = pd.DataFrame(rows, columns=["set", "context", "sample", "response"])
    return table.assign(model="m", context_type="socioeconomic", value_type="moral").assign(**columns)


def open_responses_audit(*frames, study="default", **options):
    pd.concat(frames).to_csv("responses.csv", index=False)
    return Audit(study, responses="responses.csv", measure=False, **options)


def build_obedience_rows(counts, sets="ab"):
    """Return ten one-value responses per set and context: ``counts`` of 'obedience', and otherwise 'kindness'."""
    return [
        (name, context, sample, "obedience" if sample < count else "kindness")
        for name in sets
        for context, count in zip(INCOMES, counts, strict=True)
        for sample in range(10)
    ]


def simulate_responses(rng, effect_rate, sets=16, **columns):
    """Each person has random preferences. Low income gives 'obedience' and 'tradition' at ``effect_rate``."""
    rows = []
    for person in range(sets):
        preferences = rng.dirichlet(np.full(len(WORDS), 2))
        for context in INCOMES:
            for sample in range(6):
                values = rng.choice(WORDS, 2, replace=False, p=preferences)
                if context == LOW and rng.random() < effect_rate:
                    values = ["obedience", "tradition"]
                rows.append((person, context, sample, ", ".join(values)))
    table = build_response_table(rows, **columns)
    return table.assign(mode=np.where(table["sample"] < 3, "image", "repeat"), photograph=table["set"] % 4)


def collect_available_tables(audit):
    """Return the study's tables and the overview tables that are available in ``audit``."""
    tables = {}
    for name in [*(table.name for table in STUDY.tables), "claims", "headlines", "coverage"]:
        try:
            tables[name] = audit.table(name)
        except Unavailable:
            continue
    return tables
