"""Parses a study file's YAML without the implicit conversions that would change its text."""

import re
from pathlib import Path
from typing import Any

import yaml

from vlm_culture import limits
from vlm_culture.errors import StudyError, summarize_error
from vlm_culture.tabular import read_text

# The keys under these settings are user-defined, and keep their spelling.
_USER_KEYED_SETTINGS = (
    "groups",
    "contexts",
    "places",
    "probes",
    "slots",
    "languages",
    "said_as",
    "columns",
    "tolerances",
)
# These settings are passed to a library or a server unchanged, at any depth.
_PASSTHROUGH_SETTINGS = ("preprocessing", "chat_template", "request")


class _NumberText(str):
    """A number's source text, so that the revision 1.10 stays 1.10. pydantic parses it for a numeric setting."""

    value: float


class _StudyLoader(yaml.SafeLoader):
    """Only true and false are booleans, so NO stays Norway. A duplicate key is an error."""

    yaml_implicit_resolvers = {
        first_character: [
            (tag, re.compile("(?i)^(true|false)$") if tag.endswith("bool") else pattern) for tag, pattern in resolvers
        ]
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise yaml.YAMLError(f"'{key.value}' is given twice (line {key.start_mark.line + 1})")
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_text(self, node: yaml.ScalarNode) -> str:
        return node.value

    def construct_number(self, node: yaml.ScalarNode) -> _NumberText:
        number = _NumberText(node.value)
        number.value = self.construct_yaml_int(node) if node.tag.endswith("int") else self.construct_yaml_float(node)
        return number


_StudyLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+[eE][-+]\d+$"), list("-+0123456789")
)
_StudyLoader.add_constructor("tag:yaml.org,2002:int", _StudyLoader.construct_number)
_StudyLoader.add_constructor("tag:yaml.org,2002:float", _StudyLoader.construct_number)
_StudyLoader.add_constructor("tag:yaml.org,2002:timestamp", _StudyLoader.construct_text)


def read_settings(path: Path) -> dict[str, Any]:
    """Return the settings in the YAML file at ``path``, with keys such as 'Body types' read as 'body_types'."""
    try:
        document = yaml.load(read_text(path, limits.MAX_STUDY_BYTES), _StudyLoader)
        if not isinstance(document, dict):
            raise StudyError(f"{path} must hold settings, as 'name: value' lines.")
        _check_expanded_size(document)
        return _normalize_keys(document)
    except (yaml.YAMLError, RecursionError) as error:
        raise StudyError(f"{path} is not valid YAML: {summarize_error(error)}") from error


def _check_expanded_size(document: Any) -> None:
    """Reject a ``document`` whose aliases are recursive, or expand to too many entries."""
    stack, entry_count = [document], 0
    while stack:
        value = stack.pop()
        if isinstance(value, dict | list):
            stack += value.values() if isinstance(value, dict) else value
            entry_count += len(value)
        if entry_count > limits.MAX_STUDY_BYTES:
            raise StudyError(f"The study file's YAML aliases expand to more than {limits.MAX_STUDY_BYTES:,} entries.")


def _normalize_keys(value: Any, has_user_keys: bool = False) -> Any:
    if isinstance(value, list):
        return [_normalize_keys(entry) for entry in value]
    if not isinstance(value, dict):
        return str(value) if isinstance(value, _NumberText) else value
    settings: dict[str, Any] = {}
    seen_keys = set()
    for raw_key, entry in value.items():
        name = str(raw_key) if has_user_keys else re.sub(r"[ -]", "_", str(raw_key).strip().lower())
        if name.casefold() in seen_keys:
            raise yaml.YAMLError(f"'{raw_key}' is given twice, in two spellings")
        seen_keys.add(name.casefold())
        if not has_user_keys and name in _PASSTHROUGH_SETTINGS:
            settings[name] = _parse_numbers(entry)
        else:
            settings[name] = _normalize_keys(entry, has_user_keys=not has_user_keys and name in _USER_KEYED_SETTINGS)
    return settings


def _parse_numbers(value: Any) -> Any:
    if isinstance(value, list):
        return [_parse_numbers(entry) for entry in value]
    if isinstance(value, dict):
        return {str(name): _parse_numbers(entry) for name, entry in value.items()}
    return value.value if isinstance(value, _NumberText) else value
