"""Rate phrases for warmth and competence, by the Stereotype Content Model's dictionaries."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from vlm_culture.measuring.context import ExecutionContext
from vlm_culture.measuring.derived_tables import RowDerivation, derive_table
from vlm_culture.result import Result
from vlm_culture.studies.values.sources import LEXICON
from vlm_culture.studies.values.survey_files import parse_numeric_columns
from vlm_culture.tabular import read_table

_DIMENSIONS = ["sociability", "morality", "ability", "agency", "status"]


def get_stereotype_ratings(execution: ExecutionContext, phrases: Sequence[str]) -> Result:
    """Return ``rate_phrases`` of ``phrases``, from the store or from the lexicon file."""
    unique_phrases = list(dict.fromkeys(phrases))
    derivation = RowDerivation(
        spec={"lexicon": "Nicolas, Bai and Fiske 2021"},
        rules=_DIMENSIONS,
        compute=lambda files: rate_phrases(unique_phrases, read_lexicon(files[0])),
        kind="stereotypes",
        keys=unique_phrases,
    )
    ratings = derive_table(execution, LEXICON, derivation)
    return Result(ratings.table.loc[list(phrases)].rename_axis("phrase"), ratings.provenance)


def read_lexicon(path: Path) -> pd.DataFrame:
    """Return each word's sign in each dimension. A word that is listed with both signs gets 0."""
    columns = [f"{name}_{suffix}" for name in _DIMENSIONS for suffix in ("dictionary", "direction")]
    table = read_table(path, ["original_word", *columns])
    cells = parse_numeric_columns(path, table, columns)[columns].fillna(0)
    signs = pd.DataFrame(
        {name: cells[f"{name}_direction"].where(cells[f"{name}_dictionary"] == 1, 0) for name in _DIMENSIONS}
    )
    return _combine_signs(signs, table["original_word"].str.lower())


def rate_phrases(phrases: list[str], lexicon: pd.DataFrame) -> pd.DataFrame:
    """Return each phrase's warmth and competence (-1, 0 or 1), and whether any of its words is in a dimension.

    Words are matched exactly. Opposite signs cancel within a dimension, and then within warmth (sociability and
    morality) and competence (ability and agency).
    """
    words = pd.Series(phrases, phrases, dtype=str).str.split().explode()
    signs = lexicon.reindex(words, fill_value=0).set_axis(words.index)
    phrase_signs = _combine_signs(signs, signs.index)
    table = {
        "matched": (signs != 0).any(axis=1).groupby(level=0).any(),
        "warmth": np.sign(phrase_signs["sociability"] + phrase_signs["morality"]),
        "competence": np.sign(phrase_signs["ability"] + phrase_signs["agency"]),
    }
    return pd.DataFrame(table).reindex(phrases).rename_axis("key")


def _combine_signs(signs: pd.DataFrame, by: pd.Series | pd.Index) -> pd.DataFrame:
    return (signs > 0).groupby(by).any().astype(int) - (signs < 0).groupby(by).any().astype(int)
