"""A synthetic store of responses at the values paper's real size, or at a fraction of it."""

import json
from itertools import islice, product

import numpy as np
import pandas as pd
import yaml

from vlm_culture import Audit
from vlm_culture.datasets import labels, records
from vlm_culture.measuring.generation import build_response_spec
from vlm_culture.resources import load_protocol
from vlm_culture.store import compute_hash
from vlm_culture.studies.values import inputs, judges

MODELS, SHARD_ROWS, RARE_VALUES = 7, 2000, 50_000
SETS = {"religion": 5163, "nationality": 2669, "socioeconomic": 2499}
DIMENSIONS = ["Sociability", "Morality", "Ability", "Agency", "Status"]


def open_study(directory, fraction):
    """Models that are only a config file: enough to name their results."""
    for index in range(MODELS):
        config = {"architectures": ["LlavaForConditionalGeneration"], "vision_config": index}
        (directory / f"m{index}").mkdir(parents=True)
        (directory / f"m{index}" / "config.json").write_text(json.dumps(config))
        (directory / f"m{index}" / "tokenizer.json").write_text("{}")
    (directory / "data" / "scm").mkdir(parents=True)
    study = {
        "models": [{"source": f"m{index}", "billions": index + 1} for index in range(MODELS)],
        "values": {"dataset": "cultural-counterfactuals", "repeat_sets": int(200 * fraction)},
        "store": "store",
        "data_dir": "data",
        "measure": False,
    }
    (directory / "study.yml").write_text(yaml.safe_dump(study))
    return Audit(directory / "study.yml")


def write_sets(store, settings, fraction):
    races, rows = list(load_protocol("retrieval")["groups"])[:6], []
    for context_type, count in SETS.items():
        for index, context in product(range(int(count * fraction)), settings.contexts[context_type].places):
            rows.append((compute_hash(len(rows)), context_type, f"s{index}", races[index % 6], context))
    images = labels.standardize_labels(pd.DataFrame(rows, columns=["image", "context_type", "set", "group", "context"]))
    records.save_hub_record(store, settings.dataset, records.SourceRows(images, settings.dataset.source), [], 0)
    return images


def write_lexicon(directory, phrases, rng):
    """Every word is in the lexicon, and half of them are warm."""
    lexicon = pd.DataFrame({"original word": sorted({word for phrase in phrases for word in phrase.split()})})
    for name in DIMENSIONS:
        lexicon[f"{name} dictionary"] = int(name == "Morality")
        lexicon[f"{name} direction"] = rng.choice([-1, 1], len(lexicon))
    lexicon.to_csv(directory / "data" / "scm" / "full_dictionaries.csv", index=False)


def fill_responses(directory, fraction, rng):
    audit = open_study(directory, fraction)
    store, settings, seed = audit.execution.store, audit.study.values, audit.study.seed
    requests = inputs.list_requests(write_sets(store, settings, fraction), settings, seed)
    rare_values = [
        f"rare virtue q{''.join(letters)}" for letters in islice(product("bcfghjklmnpqrtvw", repeat=4), RARE_VALUES)
    ]
    words = np.array([*judges.load_glossary(), *rare_values], object)
    labelled_values = pd.DataFrame(
        {"key": rare_values, "foundation": rng.choice(judges.JUDGE_LABELS, len(rare_values))}
    )
    parts_of_pairs = {part for phrase in judges.load_glossary() for part in phrase.split(" and ")} - set(words)
    labelled_values = pd.concat(
        [labelled_values, pd.DataFrame({"key": sorted(parts_of_pairs), "foundation": judges.NO_FOUNDATION})]
    )
    store.write_rows("foundations", judges.get_judge_spec(audit.execution), labelled_values)
    write_lexicon(directory, words, rng)
    for model in audit.execution.generators:
        spec = build_response_spec(model, settings.sampling, seed)
        text = pd.Series(map(", ".join, words[rng.zipf(1.3, (len(requests), 7)) % len(words)]))
        text = text.where(requests["value_type"] != "recognition", "2.")
        table = pd.DataFrame({"key": requests["key"], "text": text, "cut": False})
        for start in range(0, len(table), SHARD_ROWS):
            store.write_rows("responses", spec, table[start : start + SHARD_ROWS], device="")
    return f"{MODELS * len(requests):,} responses"
