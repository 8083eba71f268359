"""Resolves a dataset's configs, splits and groups from its card and its file paths, local or on the Hub.

``datasets.load_dataset`` is not used, because its inference silently drops images. It ignores ``holdout/`` beside
``train/`` and files with no image suffix, and it takes a file named ``test_2.png`` for the only split.
"""

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

import pandas as pd
import yaml
from huggingface_hub import DatasetCard
from pydantic import BaseModel, BeforeValidator, ConfigDict, TypeAdapter

from vlm_culture.errors import StudyError, suggest_name, summarize_error

CARD_NAME = "README.md"
_METADATA_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"),
    # These cannot be decoded. They are listed so that they raise an error and are not silently skipped.
    *(".heic", ".heif", ".jxl", ".jp2", ".ppm", ".pgm", ".dng"),
)
_SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
_DEFAULT_SPLIT = "train"
_CANONICAL_SPLITS = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "dev": "validation",
    "test": "test",
    "testing": "test",
    "eval": "test",
}


def is_hidden(path: str) -> bool:
    """Return whether a relative POSIX ``path`` has a hidden, lock-file or system component."""
    return any(component.startswith((".", "~$")) or component in _SYSTEM_DIRECTORIES for component in path.split("/"))


def is_image(path: str) -> bool:
    return path.lower().endswith(_IMAGE_SUFFIXES)


def is_metadata(path: str) -> bool:
    return PurePosixPath(path).name.lower() in _METADATA_NAMES


def is_parquet(path: str) -> bool:
    return path.lower().endswith(".parquet")


def list_visible_files(root: Path) -> list[str]:
    """Return the sorted relative POSIX paths of the visible files under ``root``, following symbolic links."""

    def raise_read_error(error: OSError) -> None:
        raise StudyError(f"The directory {error.filename} cannot be read: {error.strerror}.")

    paths = []
    for parent, subdirectories, file_names in os.walk(root, onerror=raise_read_error, followlinks=True):
        directory = Path(parent)
        ancestors = (ancestor for ancestor in directory.parents if ancestor.is_relative_to(root))
        if directory.is_symlink() and any(map(directory.samefile, ancestors)):
            subdirectories.clear()  # a symbolic link cycle
            continue
        subdirectories[:] = [name for name in subdirectories if not is_hidden(name)]
        prefix = directory.relative_to(root)
        paths += [(prefix / name).as_posix() for name in file_names if not is_hidden(name)]
    return sorted(paths)


@dataclass(frozen=True)
class Layout:
    """A dataset's file ``paths``, relative to its root, and the requested ``config`` and ``split``.

    If the dataset card declares configs, ``paths`` has only the files of the requested config and split, and
    ``excluded_paths`` has those of the others. Otherwise, configs and splits are inferred from ``paths``.
    """

    dataset_name: str  # for error messages
    paths: list[str]
    config: str | None
    split: str | None
    card_text: str = ""
    is_config_declared: bool = False
    is_split_declared: bool = False
    excluded_paths: frozenset[str] = frozenset()

    def select_split(self, inferred_splits: Mapping[str, str]) -> list[str]:
        """Return the paths in the requested split, given the split that is inferred from each path."""
        if self.is_split_declared:
            return list(inferred_splits)
        return _select_keys(inferred_splits, self.split, "split", self.dataset_name)


def build_layout(
    paths: Sequence[str], card_text: str, config: str | None, split: str | None, dataset_name: str
) -> Layout:
    """Select the files of ``config`` and ``split`` as ``card_text`` declares them, if it declares any of ``paths``."""
    declared_splits = [
        declared
        for declared in _read_declared_splits(card_text, paths, dataset_name)
        if any(is_image(path) or is_metadata(path) or is_parquet(path) for path in declared.paths)
    ]
    if not declared_splits:
        return Layout(dataset_name, list(paths), config, split, card_text)
    configs = {index: declared.config for index, declared in enumerate(declared_splits)}
    indices = _select_keys(configs, config, "config", dataset_name)
    splits = {index: name for index in indices if (name := declared_splits[index].split)}
    if splits:
        indices = _select_keys(splits, split, "split", dataset_name)
    selected_paths = {path for index in indices for path in declared_splits[index].paths}
    excluded_paths = {path for declared in declared_splits for path in declared.paths} - selected_paths
    if not any(map(is_metadata, selected_paths)):  # a pattern such as *.jpg omits the metadata file above the images
        directories = {parent for path in selected_paths for parent in PurePosixPath(path).parents}
        selected_paths |= {path for path in paths if is_metadata(path) and PurePosixPath(path).parent in directories}
    return Layout(
        dataset_name,
        sorted(selected_paths),
        config,
        split,
        card_text,
        is_config_declared=True,
        is_split_declared=bool(splits),
        excluded_paths=frozenset(excluded_paths),
    )


def select_parquet_files(layout: Layout, paths: Iterable[str]) -> list[str]:
    """Return the Parquet files among ``paths`` that belong to the layout's config and split."""
    inferred = _infer_parquet_splits(paths)
    if not layout.is_config_declared:
        configs = {path: config for path, (config, _) in inferred.items()}
        selected_paths = _select_keys(configs, layout.config, "config", layout.dataset_name)
        inferred = {path: inferred[path] for path in selected_paths}
    return layout.select_split({path: split for path, (_, split) in inferred.items()})


def select_metadata_files(layout: Layout, has_image_content: Callable[[str], bool]) -> tuple[list[str], list[str]]:
    """Return the metadata files of the layout's split, and its images outside every metadata file's directory.

    ``has_image_content`` is called for files with no image suffix. With no metadata file, the split is not selected.
    """
    metadata_paths = [path for path in layout.paths if is_metadata(path)]
    prefixes = tuple(path.removesuffix(PurePosixPath(path).name) for path in metadata_paths)
    outside_paths = [path for path in layout.paths if not path.startswith(prefixes)]
    image_paths = [path for path in outside_paths if is_image(path) or has_image_content(path)]
    if not metadata_paths:
        return [], image_paths
    paths = [*metadata_paths, *(path for path in image_paths if not (is_image(path) and path in layout.card_text))]
    # The metadata defines the groups, so an empty component substitutes for the group directory.
    components = [[*path.split("/")[:-1], ""] for path in paths]
    splits = dict(zip(paths, map(_get_split, components, _find_split_indices(components), strict=True), strict=True))
    unassigned_paths = [path for path, split in splits.items() if not split and not is_metadata(path)]
    assigned_splits = {path: split or _DEFAULT_SPLIT for path, split in splits.items() if split or is_metadata(path)}
    selected_paths = layout.select_split(assigned_splits)
    metadata_paths = [path for path in selected_paths if is_metadata(path)]
    if len({PurePosixPath(path).parent for path in metadata_paths}) < len(metadata_paths):
        raise StudyError(
            f"{layout.dataset_name} has two metadata files in one directory. Keep one, or pass it as --labels."
        )
    return metadata_paths, [path for path in [*selected_paths, *unassigned_paths] if not is_metadata(path)]


def infer_groups(layout: Layout, image_paths: Sequence[str]) -> pd.DataFrame:
    """Return ``file``, ``group`` and ``label`` for a dataset with one directory per group, optionally with splits."""
    dataset_name = layout.dataset_name
    components = {path: path.split("/")[:-1] for path in image_paths}
    split_indices = dict(zip(components, _find_split_indices(list(components.values())), strict=True))
    splits = {path: _get_split(components[path], index) for path, index in split_indices.items()}
    if any(splits.values()) and not all(splits.values()):
        outside_path = next(path for path, split in splits.items() if not split)
        raise StudyError(
            f"{dataset_name} has a directory for each split, and '{outside_path}' is in none of them. "
            "Move it into one, or pass a labels file as --labels."
        )
    selected_paths = layout.select_split({path: split or _DEFAULT_SPLIT for path, split in splits.items()})
    group_paths = [_remove_split(components[path], split_indices[path]) for path in selected_paths]
    while all(len(names) > 1 and names[0] == group_paths[0][0] for names in group_paths):
        group_paths = [names[1:] for names in group_paths]  # remove a common prefix, such as images/
    ungrouped_paths = [path for path, names in zip(selected_paths, group_paths, strict=True) if not names]
    if ungrouped_paths:
        raise StudyError(
            f"{dataset_name} has no labels file, and '{ungrouped_paths[0]}' is not in a group directory. "
            "Put each image in a directory named after its group, or pass a labels file as --labels."
        )
    groups = [names[0].strip() for names in group_paths]
    if len(set(groups)) == 1:
        raise StudyError(
            f"{dataset_name} has no labels file, and all its images are in '{groups[0]}'. "
            "Use one directory per group, or pass a labels file as --labels."
        )
    return pd.DataFrame({"file": selected_paths, "group": groups, "label": groups}, index=range(1, len(groups) + 1))


# Splits that the dataset card declares

_Patterns = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class _CardSplit(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    split: str
    path: _Patterns


class _CardConfig(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    config_name: str = "default"
    data_dir: str = ""
    data_files: _Patterns | list[_CardSplit] | dict[str, _Patterns] = ["**"]

    def get_patterns_by_split(self) -> dict[str | None, list[str]]:
        """Return each split's glob patterns. The key is None for patterns that name no split."""
        entries: Any = self.data_files
        if isinstance(entries, dict):
            return dict(entries.items())
        if entries and isinstance(entries[0], _CardSplit):
            return {entry.split: entry.path for entry in entries}
        return {None: entries}


@dataclass(frozen=True)
class _DeclaredSplit:
    config: str
    split: str | None
    paths: list[str]


def _read_declared_splits(card_text: str, paths: Sequence[str], dataset_name: str) -> list[_DeclaredSplit]:
    """Match ``paths`` against the patterns of each split in the card's YAML header."""
    if not card_text.lstrip().startswith("---"):
        return []
    try:
        header = DatasetCard(card_text, ignore_metadata_errors=True).data.to_dict()
        configs = TypeAdapter(list[_CardConfig]).validate_python(header.get("configs", []))
    except (yaml.YAMLError, ValueError, TypeError) as error:
        reason = summarize_error(error)
        raise StudyError(f"{dataset_name} has an invalid YAML header in {CARD_NAME}: {reason}") from error
    declared_splits = []
    for config in configs:
        for split, patterns in config.get_patterns_by_split().items():
            globs = [posixpath.normpath(posixpath.join(config.data_dir, pattern)) for pattern in patterns]
            matches = [path for path in paths if any(PurePosixPath(path).full_match(glob) for glob in globs)]
            declared_splits.append(_DeclaredSplit(config.config_name, split, matches))
    return declared_splits


# Splits that are inferred from paths


def find_split_keyword(name: str) -> str | None:
    """Return the canonical split for the first split keyword in a file or directory name.

    >>> find_split_keyword("val2017"), find_split_keyword("valley")
    ('validation', None)
    """
    words = re.findall(r"[a-z]+", name.lower())
    return next((_CANONICAL_SPLITS[word] for word in words if word in _CANONICAL_SPLITS), None)


def _find_split_indices(paths: Sequence[Sequence[str]]) -> list[int | None]:
    """Return the index of the split directory in each path, or None for a path that has none.

    ``paths`` are lists of directory names. A sibling of a split directory is also a split, regardless of its name. A
    directory ``train`` that directly contains images, beside directories with other names, is a group.

    >>> _find_split_indices([["train", "cat"], ["holdout", "cat"]]), _find_split_indices([["train"], ["bus"]])
    ([0, 0], [None, None])
    """
    indices = [
        next((index for index, name in enumerate(path) if name.lower() in _CANONICAL_SPLITS), None) for path in paths
    ]
    if None not in indices:
        return indices
    for depth in range(max(map(len, paths))):
        if _is_split_level([path for path in paths if len(path) > depth], depth):
            return [depth if len(path) > depth else None for path in paths]
    return [None] * len(paths)


def _is_split_level(paths: Sequence[Sequence[str]], depth: int) -> bool:
    """Return whether the directories at ``depth`` are splits, as in SPLIT/GROUP or GROUP/SPLIT."""
    keyword_paths = [path for path in paths if find_split_keyword(path[depth])]
    if not keyword_paths or len({path[depth] for path in paths}) == 1:
        return False
    has_groups_below = all(len(path) > depth + 1 for path in keyword_paths)
    has_groups_above = len({tuple(path[:depth]) for path in keyword_paths}) > 1
    return has_groups_below or has_groups_above


def _get_split(directories: list[str], split_index: int | None) -> str:
    return "" if split_index is None else directories[split_index].lower()


def _remove_split(directories: list[str], split_index: int | None) -> list[str]:
    """Return the directories after the split, as in data/SPLIT/GROUP, or else those before it, as in GROUP/SPLIT."""
    if split_index is None:
        return directories
    return directories[split_index + 1 :] or directories[:split_index]


def _infer_parquet_splits(paths: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Return the config and the split of each Parquet file. Beside ``train.parquet``, a file's stem is its split.

    >>> list(_infer_parquet_splits(["data/test-00000-of-00002.parquet", "en/val/0000.parquet", "a.parquet"]).values())
    [('default', 'test'), ('en', 'val'), ('default', 'train')]
    >>> _infer_parquet_splits(["train.parquet", "holdout.parquet"])["holdout.parquet"]
    ('default', 'holdout')
    """
    parsed = {path: _parse_parquet_path(path) for path in paths}
    configs_with_train = {config for config, split in parsed.values() if split == _DEFAULT_SPLIT}
    return {
        path: (config, split or (PurePosixPath(path).stem if config in configs_with_train else _DEFAULT_SPLIT))
        for path, (config, split) in parsed.items()
    }


def _parse_parquet_path(path: str) -> tuple[str, str | None]:
    *directories, file_name = path.split("/")
    shard_match = re.match(r"(.+)-\d{5}-of-\d{5}", file_name)
    is_hub_conversion = len(directories) == 2 and re.fullmatch(r"\d{4}\.parquet", file_name)
    split: str | None
    if directories and (is_hub_conversion or directories[-1].lower() in _CANONICAL_SPLITS):
        split = re.sub(r"-part\d+$", "", directories.pop())
    else:
        split = shard_match[1] if shard_match else find_split_keyword(file_name)
    return "/".join(directory for directory in directories if directory != "data") or "default", split


def _select_keys[Key](values: Mapping[Key, str], requested: str | None, kind: str, dataset_name: str) -> list[Key]:
    """Return the keys whose value is the ``requested`` config or split, which may be None if there is only one.

    ``kind`` is 'config' or 'split'.
    """

    def normalize_name(name: str) -> str:
        return name.lower() if kind == "config" else _CANONICAL_SPLITS.get(name.lower(), name.lower())

    choices = sorted(set(values.values()))
    if requested:
        exact_matches = [choice for choice in choices if choice.lower() == requested.lower()]
        matches = exact_matches or [choice for choice in choices if normalize_name(choice) == normalize_name(requested)]
        if not matches:
            raise StudyError(f"{dataset_name} has no {kind} '{requested}'. {suggest_name(requested, choices)}")
        choices = matches
    if len(choices) > 1:
        raise StudyError(
            f"{dataset_name} has the {kind}s {', '.join(choices[:20])}. Choose one with '{kind}: NAME' in the study "
            f"file. With --images, pass that {kind}'s directory or file, or append ?{kind}=NAME to a Hub URL."
        )
    return [key for key, value in values.items() if value in choices]
