"""The base class, field types and validators that all settings share."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from string import Formatter
from typing import Annotated, Any

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    model_validator,
)

from vlm_culture import limits
from vlm_culture.errors import StudyError, suggest_name


def parse_list(value: Any) -> Any:
    """Parse a string as a comma-separated or bracketed list. Other values are returned unchanged.

    >>> parse_list('Peru, "Korea, South"'), parse_list('["Peru","Ghana"]')
    (['Peru', 'Korea, South'], ['Peru', 'Ghana'])
    """
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("["):
        return parse_yaml_value(value)
    try:
        rows = list(csv.reader(value.splitlines(), skipinitialspace=True))
    except csv.Error:
        raise ValueError(f"cannot read {value[:80]}: check its commas and quotes") from None
    return [cell.strip() for row in rows for cell in row if cell.strip()]


def parse_sentence_list(value: Any) -> Any:
    """Like ``parse_list``, except that a string without brackets is one item, even if it contains commas."""
    if isinstance(value, str) and not value.lstrip().startswith("["):
        return [value]
    return parse_yaml_value(value)


def parse_yaml_value(value: Any) -> Any:
    """Parse a string as a YAML list or mapping, since papermill's -p passes every parameter as a string."""
    if not isinstance(value, str):
        return value
    try:
        return yaml.load(value, yaml.BaseLoader)
    except yaml.YAMLError, RecursionError:
        raise ValueError(f"cannot read {value[:80]}: check its brackets and quotes") from None


def _remove_duplicates(words: list[str]) -> list[str]:
    """Drop exact repeats. Reject two words that differ only in case, which labels and replies cannot tell apart."""
    spellings: dict[str, str] = {}
    for word in words:
        first_spelling = spellings.setdefault(word.casefold(), word)
        if first_spelling != word:
            raise ValueError(
                f"'{first_spelling}' and '{word}' differ only in letter case, which is ignored when they are matched. "
                "Remove or reword one of them"
            )
    return list(spellings.values())


def validate_placeholders(text: str, required: Sequence[str], optional: Sequence[str] = ()) -> str:
    """Return ``text``. Raise ValueError if a ``required`` placeholder is missing, or a placeholder is unknown."""
    allowed_names, used_names = [*required, *optional], []
    for _, name, format_spec, conversion in Formatter().parse(text):
        if name is None:
            continue
        if name not in allowed_names or format_spec or conversion:
            raise ValueError(f"unknown field {{{name}}}. {suggest_name(name, allowed_names)}")
        used_names.append(name)
    for name in required:
        if name not in used_names:
            raise ValueError(f"the text needs {{{name}}}")
    return text


def create_template_validator(*required: str, optional: Sequence[str] = ()) -> AfterValidator:
    return AfterValidator(lambda text: validate_placeholders(text, required, optional))


def reject_duplicate_names(plural_noun: str, names: Sequence[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{count} {plural_noun} are called '{name}'. Give each its own 'name'")


def format_validation_error(error: ValidationError) -> str:
    """Format the first 20 validation errors, each with its location. List indices are 1-based."""
    lines = []
    for detail in error.errors()[:20]:
        location = ".".join(
            str(component + 1 if isinstance(component, int) else component)[:40] for component in detail["loc"]
        )
        message = detail["msg"].removeprefix("Value error, ")
        if detail["type"] == "literal_error":
            value = str(detail["input"])[:80]
            choices = re.findall(r"[a-z][a-z0-9-]{2,}", detail["ctx"]["expected"])
            message = f"unknown value '{value}'. {suggest_name(value, choices)}"
        lines.append(f"{location}: {message}" if location else message)
    return "\n- ".join(lines)


Word = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=limits.MAX_WORD_CHARACTERS)]
Words = Annotated[list[Word], BeforeValidator(parse_list), AfterValidator(_remove_duplicates)]
Count = Annotated[int, Field(ge=1)]
CaseInsensitive = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


class Settings(BaseModel):
    """A frozen pydantic model that rejects an unknown key and suggests the closest field."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, value: Any) -> Any:
        if isinstance(value, str) and "source" in cls.model_fields:
            return {"source": value}
        if isinstance(value, dict):
            unknown_keys = [str(name) for name in value if name not in cls.model_fields]
            if unknown_keys:
                raise ValueError(
                    " ".join(
                        f"unknown setting '{name}'. {suggest_name(name, cls.model_fields)}" for name in unknown_keys
                    )
                )
        return value


def expand_user(path: str | Path) -> Path:
    """Return ``path`` with a leading ``~`` expanded to the user's home directory."""
    try:
        return Path(path).expanduser()
    except RuntimeError as error:
        raise StudyError(
            f"The path {path} starts with an unknown user's home directory. Use an absolute path."
        ) from error
