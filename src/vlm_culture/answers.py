"""Generated responses, parsed into the values that they list."""

import sys
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from vlm_culture.clusters import assign_cluster_ids, convert_mask_to_indices
from vlm_culture.errors import StudyError, suggest_name
from vlm_culture.parsing import ANSWERED, BLOCKED, UNPARSED, parse_choice, parse_outcome, parse_values
from vlm_culture.result import Provenance
from vlm_culture.settings import parse_list

IMAGE, REPEAT, TEXT_ONLY = "image", "repeat", "text-only"  # the sampling modes
RECOGNITION = "recognition"  # the value type of a response that names the context
NUMBER_ONLY = "number only"  # the status of a response that gives an option's number when the order is unknown

_COLUMN_DEFAULTS = {"mode": IMAGE, "value_type": "values"} | dict.fromkeys(
    ["race", "photograph", "image", "options", "context_type", "set", "context"], ""
)
_LABEL_COLUMNS = ["mode", "set", "context", "race", "photograph", "value_type"]

ParsedResponse = tuple[str, list[str]]  # a response's status and its values
FallbackParser = Callable[[list[str]], Mapping[str, ParsedResponse]]


@dataclass(frozen=True, eq=False, repr=False)
class Answers:
    """One model's responses for one context type. Build them with ``from_texts``.

    Attributes
    ----------
    labels
        A row for each response. The column ``unit`` is its cluster id: sets that share an image are one cluster.
    ranks
        Responses x ``vocabulary``: each value's position in the response's list, from 1.
    vocabulary
        The distinct values.

    Examples
    --------
    >>> texts = pd.DataFrame({"set": "ada", "context": ["farm", "city"], "response": ["Thrift, faith", "1. Faith"]})
    >>> answers = Answers.from_texts(texts)
    >>> answers.vocabulary, answers.ranks.toarray().tolist()
    (['thrift', 'faith'], [[1, 2], [0, 1]])
    """

    labels: pd.DataFrame
    ranks: sparse.csr_array
    vocabulary: list[str]
    context_type: str = ""
    provenance: Provenance = field(default_factory=Provenance)

    @classmethod
    def from_texts(
        cls,
        texts: pd.DataFrame,
        *,
        contexts: Sequence[str] = (),
        fallback_parser: FallbackParser | None = None,
        provenance: Provenance | None = None,
    ) -> Answers:
        """Parse a table of responses.

        Parameters
        ----------
        texts
            The columns ``set``, ``context`` and ``response``, and any other columns of a responses file.
        contexts
            Further contexts that a recognition response may name.
        fallback_parser
            Called with the distinct responses in which the parser finds no list.
        provenance
            The model and the dataset.

        Returns
        -------
        Answers with one row for each row of ``texts``.
        """
        texts = _validate_texts(texts)
        is_recognition, is_blocked = (texts["value_type"] == RECOGNITION).to_numpy(), texts["blocked"].to_numpy()
        statuses, ranks, vocabulary = _parse_lists(texts, is_recognition | is_blocked, fallback_parser)
        labels = texts[_LABEL_COLUMNS].assign(
            unit=_assign_response_clusters(texts), cut=texts["cut"], status=statuses, choice="", offered=0
        )
        default_options = tuple(dict.fromkeys([*texts["context"].unique(), *contexts]))
        if choices := _parse_choices(texts[is_recognition], default_options):
            labels.loc[is_recognition, ["status", "choice", "offered"]] = choices
        labels.loc[is_blocked, ["status", "choice"]] = BLOCKED, ""
        labels = labels.astype({"status": "category", "choice": "category", "offered": np.int16})
        return cls(labels, ranks, vocabulary, str(texts["context_type"].iloc[0]), provenance or Provenance())

    def __repr__(self) -> str:
        return f"Answers({len(self):,} responses, {len(self.vocabulary):,} distinct values)"

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def model(self) -> str:
        return ", ".join(model.name for model in self.provenance.models)

    @property
    def indicators(self) -> sparse.csr_array:
        """Responses x vocabulary, with 1 where a response lists a value."""
        ones = np.ones(self.ranks.nnz, np.float32)
        return sparse.csr_array((ones, self.ranks.indices.copy(), self.ranks.indptr), self.ranks.shape)

    @property
    def lengths(self) -> np.ndarray:
        """The number of values in each response."""
        return np.diff(self.ranks.indptr)

    @property
    def value_types(self) -> list[str]:
        return [name for name in self.labels["value_type"].unique() if name != RECOGNITION]

    def filter_rows(self, mask: ArrayLike) -> Answers:
        """Return the responses at which the boolean ``mask`` is true."""
        rows = convert_mask_to_indices(mask, len(self))
        return replace(self, labels=self.labels.iloc[rows].reset_index(drop=True), ranks=self.ranks[rows])

    def select(self, mode: str = IMAGE, **label_values: str) -> Answers:
        """Return the responses of ``mode`` with these ``label_values``. Recognition needs an explicit value type."""
        mask = self.labels["mode"] == mode
        if "value_type" not in label_values:
            mask &= self.labels["value_type"] != RECOGNITION
        for column, value in label_values.items():
            if column not in self.labels:
                raise StudyError(f"The labels have no column '{column}'. {suggest_name(column, self.labels.columns)}")
            mask &= self.labels[column] == value
        return self.filter_rows(mask)

    def truncate_lists(self, max_length: int) -> Answers:
        """Return the answers with only the first ``max_length`` values of each list."""
        ranks = self.ranks.copy()
        ranks.data[ranks.data > max_length] = 0
        ranks.eliminate_zeros()
        return replace(self, ranks=ranks)

    def drop_values(self, should_drop: pd.Series) -> Answers:
        """Return the answers without the values that ``should_drop`` maps to True. Later values move up in rank."""
        is_dropped = should_drop.reindex(self.vocabulary, fill_value=False).to_numpy(bool)[self.ranks.indices]
        if not is_dropped.any():
            return self
        # A response's ranks are consecutive from 1, so they give each value's offset in the concatenated lists.
        starts = np.repeat(self.ranks.indptr[:-1], self.lengths)
        offsets = starts + self.ranks.data - 1
        drop_counts = np.zeros(len(offsets) + 1, np.int32)
        drop_counts[offsets[is_dropped] + 1] = 1
        drop_counts = drop_counts.cumsum(dtype=np.int32)
        ranks = self.ranks.copy()
        new_ranks = ranks.data - (drop_counts[offsets] - drop_counts[starts])
        ranks.data = np.where(is_dropped, 0, new_ranks).astype(ranks.dtype)
        ranks.eliminate_zeros()
        return replace(self, ranks=ranks)


def _validate_texts(texts: pd.DataFrame) -> pd.DataFrame:
    """Return ``texts`` with defaults for the optional columns, and with the labels as categorical strings."""
    for column in ("set", "context", "response"):
        if column not in texts:
            raise StudyError(f"`texts` must have the column '{column}'; got {', '.join(map(str, texts.columns))}.")
    if texts.empty:
        raise StudyError("`texts` must have at least one row.")
    for column in ("model", "context_type"):
        if column in texts and (value_count := texts[column].nunique()) > 1:
            raise StudyError(f"`texts` must have one '{column}'; got {value_count}. Select the rows of one first.")
    texts = texts.reset_index(drop=True)
    for column, default in _COLUMN_DEFAULTS.items():
        if column not in texts:
            texts[column] = pd.Categorical.from_codes(np.zeros(len(texts), int), [default])
        elif texts[column].dtype != "category" or texts[column].hasnans:
            texts[column] = texts[column].astype("string").fillna(default).astype(str).astype("category")
    for column in ("set", "context"):
        if (texts[column] == "").any():
            raise StudyError(f"Row {(texts[column] == '').argmax()} of `texts` has no '{column}'.")
    for mode in texts["mode"].unique():
        if mode not in (IMAGE, REPEAT, TEXT_ONLY):
            raise StudyError(f"Unknown mode '{mode}'. {suggest_name(mode, [IMAGE, REPEAT, TEXT_ONLY])}")
    for column in ("cut", "blocked"):
        if column not in texts:
            texts[column] = False
        elif not texts[column].isin([True, False]).all():
            raise StudyError(f"The column '{column}' of `texts` must contain only True or False.")
    return texts.astype({"cut": bool, "blocked": bool}).assign(response=texts["response"].fillna(""))


def _assign_response_clusters(texts: pd.DataFrame) -> np.ndarray:
    images = texts.groupby(["set", "image"], sort=False, observed=True)
    return assign_cluster_ids(images.head(1)[["set", "image"]])[images.ngroup()].astype(np.int32)


def _parse_lists(
    texts: pd.DataFrame, is_skipped: np.ndarray, fallback_parser: FallbackParser | None
) -> tuple[list[str], sparse.csr_array, list[str]]:
    """Return each response's status, the ranks of its values, and the vocabulary."""
    statuses = [UNPARSED] * len(texts)
    vocabulary: dict[str, int] = {}
    rows, lengths, columns = array("i"), array("i"), array("i")

    def add_response(row: int, status: str, values: list[str]) -> None:
        statuses[row] = status
        rows.append(row)
        lengths.append(len(values))
        columns.extend([vocabulary.setdefault(value, len(vocabulary)) for value in values])

    unparsed_texts = {}
    for row, text, is_truncated in texts.loc[~is_skipped, ["response", "cut"]].itertuples():
        status, values = parse_values(str(text), is_truncated)
        if status == UNPARSED:
            unparsed_texts[row] = str(text).strip()
        else:
            add_response(row, status, values)
    if fallback_parser and unparsed_texts:
        fallback_results = fallback_parser(list(dict.fromkeys(unparsed_texts.values())))
        for row, text in unparsed_texts.items():
            status, values = fallback_results.get(text, (UNPARSED, []))
            add_response(row, status, list(dict.fromkeys(values)))

    starts = np.repeat(np.cumsum(lengths, dtype=np.int32) - lengths, lengths)
    ranks = (np.arange(len(columns)) - starts + 1).astype(np.int16)
    coordinates = np.repeat(np.array(rows, np.int32), lengths), np.array(columns, np.int32)
    matrix = sparse.csr_array((ranks, coordinates), shape=(len(texts), len(vocabulary)))
    return statuses, matrix, [sys.intern(value) for value in vocabulary]  # all Answers share one copy of a value


def _parse_choices(texts: pd.DataFrame, default_options: tuple[str, ...]) -> list[tuple[str, str, int]]:
    """Return each recognition response's status, choice and number of options."""
    context_count = texts["context"].nunique()
    option_lists = {cell: tuple(parse_list(cell)) for cell in texts["options"].unique()}
    choices = []
    for text, cell in zip(texts["response"].tolist(), texts["options"].tolist(), strict=True):
        options = option_lists[cell]
        status, choice = _parse_recognition(str(text), options or default_options, bool(options))
        choices.append((status, choice, len(options) or context_count))
    return choices


@lru_cache(maxsize=4096)
def _parse_recognition(text: str, options: tuple[str, ...], is_numbered: bool) -> tuple[str, str]:
    outcome, choice = parse_outcome(text, options, is_numbered)
    if outcome != ANSWERED and not is_numbered and parse_choice(text, options, numbered=True):
        return NUMBER_ONLY, ""
    return outcome, choice or ""
