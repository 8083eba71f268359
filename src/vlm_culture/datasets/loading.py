"""Loads a dataset's rows. They depend only on the study and the files that it names.

Named files take precedence, and their record in the store is used only if they are missing. If no files are named,
the order is: the recorded rows, a copied store's record, the Hub, and the recorded rows with the user's own results.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from vlm_culture.clusters import CLUSTER_ID
from vlm_culture.datasets import hub, imagefolder, labels, parquet, records, registry
from vlm_culture.datasets.filtering import filter_rows, find_query_columns
from vlm_culture.datasets.images import ImageReference
from vlm_culture.datasets.records import SourceRows
from vlm_culture.datasets.settings import Dataset
from vlm_culture.errors import MissingResourceError, StudyError
from vlm_culture.progress import log
from vlm_culture.settings import expand_user
from vlm_culture.store import Manifest, Store, compute_hash
from vlm_culture.tabular import normalize_column_name


@dataclass(frozen=True)
class ImageDataset:
    """A dataset's image hashes and labels.

    Attributes
    ----------
    name : str
    rows : pandas.DataFrame
        One row per image. It has a ``path`` column only if the image files are available.
    origin : str
        The registered source, or "folder" for a custom dataset.
    description, limitations : str
        Text for the provenance of every result.
    warnings : tuple of str
        Anomalies in ``rows``.
    is_modified : bool
        Whether a registered source's rows differ from the original's.
    """

    name: str
    rows: pd.DataFrame
    origin: str
    description: str
    limitations: str = ""
    warnings: tuple[str, ...] = ()
    is_modified: bool = False

    @property
    def is_substitute(self) -> bool:
        """Whether this dataset substitutes for one that a paper used."""
        return self.origin in (*registry.ORIGINAL_SOURCES, "scenes", "backgrounds")

    @property
    def has_image_files(self) -> bool:
        return "path" in self.rows

    @property
    def labels(self) -> pd.DataFrame:
        """The rows without their local paths."""
        return self.rows.drop(columns=labels.PATH_COLUMNS, errors="ignore")

    def get_image_references(self, keys: Iterable[str]) -> list[ImageReference]:
        """Return one reference for each distinct image whose hash is in ``keys``, in row order."""
        rows = self.rows[self.rows["image"].isin(set(keys))].drop_duplicates("image")
        if not self.has_image_files:  # under --no-measure, the references are only counted
            return [ImageReference(key, Path()) for key in rows["image"]]
        background_paths = rows["background_path"].map(Path) if "background_path" in rows else [None] * len(rows)
        fields = zip(rows["image"], rows["path"].map(Path), background_paths, strict=True)
        return [ImageReference(*values, is_cropped=self.origin == "backgrounds") for values in fields]


class DownloadRequiredError(StudyError):
    """The dataset is on the Hub, and ``LoadOptions.can_download`` is False."""

    def __init__(self, source: str, byte_count: int) -> None:
        super().__init__(f"The dataset '{source}' has to be downloaded.")
        self.source, self.byte_count = source, byte_count


@dataclass(frozen=True)
class LoadOptions:
    """The run settings that determine where a dataset is searched for, and how it is sampled."""

    data_dir: Path | None
    sample_size: int | None
    seed: int
    can_measure: bool
    can_download: bool


@dataclass(frozen=True)
class Candidate:
    """One version of a dataset's rows.

    If ``required_store`` is set, the image files are unavailable, and the rows are usable only if that store already
    has the results that the caller needs.
    """

    dataset: ImageDataset
    required_store: Store | None = None
    notice: str = ""

    def accept(self, manifest: Manifest) -> ImageDataset:
        """Report the notice and the dataset's warnings through ``manifest``, and return the dataset."""
        if self.notice:
            manifest.add_notice(self.notice)
        for warning in self.dataset.warnings:
            manifest.warn_once(warning)
        return self.dataset


def iter_candidates(
    dataset: Dataset, options: LoadOptions, manifest: Manifest, required_columns: list[str]
) -> Iterator[Candidate]:
    """Yield the versions of a dataset's rows lazily, in order of precedence. The caller accepts the first usable one.

    Parameters
    ----------
    dataset : Dataset
    options : LoadOptions
    manifest : Manifest
    required_columns : list of str
        The label columns that the caller reads.

    Yields
    ------
    Candidate
        If none is usable without a ``required_store``, iteration ends with a ``StudyError`` that gives the cause.
    """
    if dataset.where:
        required_columns = [*required_columns, *find_query_columns(dataset.where)]
    loader = _Loader(dataset, options, manifest, required_columns)
    if dataset.images:
        return loader.iter_custom_local_candidates()
    if dataset.hub:
        return loader.iter_custom_hub_candidates()
    if options.data_dir:
        return loader.iter_data_directory_candidates(expand_user(options.data_dir).resolve())
    return loader.iter_default_candidates()


@dataclass(frozen=True)
class _Loader:
    """Yields the candidates for one dataset from each kind of location."""

    dataset: Dataset
    options: LoadOptions
    manifest: Manifest
    required_columns: list[str]

    def iter_custom_local_candidates(self) -> Iterator[Candidate]:
        dataset, sample_size, seed = self.dataset, self.options.sample_size, self.options.seed
        path = imagefolder.get_images_path(dataset).resolve()
        try:
            source_rows = imagefolder.load_rows(dataset, self.required_columns, sample_size, seed)
        except imagefolder.ImagesMissingError as error:
            record = records.find_local_record(self.manifest, dataset, path, sample_size, seed)
            if record is None:
                raise
            if tables := imagefolder.find_remaining_label_tables(dataset):
                record = imagefolder.relabel_record(record, tables, self.required_columns)
            if not self._has_required_columns(record):
                stored_columns = ", ".join(labels.list_label_columns(record.rows))
                raise StudyError(
                    f"{error} The store has only these of its columns: {stored_columns}. "
                    f"To use {', '.join(self.required_columns)}, restore the images and run once."
                ) from error
            stored_fields = "their hashes" if tables else "their hashes and labels"
            notice = f"The images of '{dataset.label}' are not here: {stored_fields} come from the store."
            yield self._create_stored_candidate(self._build_dataset(record), notice)
            raise
        records.save_local_record(self.manifest, dataset, path, source_rows, self.required_columns, seed)
        yield Candidate(self._build_dataset(source_rows))

    def iter_custom_hub_candidates(self) -> Iterator[Candidate]:
        dataset, store = self.dataset, self.manifest.store
        sample_size, seed = self.options.sample_size, self.options.seed
        hub_records = records.list_hub_records(store, dataset, sample_size, seed)
        yield from self._iter_cached_candidates(filter(self._has_required_columns, hub_records))
        snapshot = hub.fetch_snapshot(dataset, records.find_pinned_commit(store, dataset))
        if not self.options.can_download:
            raise DownloadRequiredError(str(dataset.hub), sum(snapshot.file_sizes.values()))
        source_rows = hub.load_rows(dataset, snapshot, self.required_columns, sample_size, seed)
        previous_columns = [name for record in hub_records for name in record.rows]
        records.save_hub_record(store, dataset, source_rows, [*self.required_columns, *previous_columns], seed)
        yield Candidate(self._build_dataset(source_rows))

    def iter_data_directory_candidates(self, directory: Path) -> Iterator[Candidate]:
        dataset, manifest, seed = self.dataset, self.manifest, self.options.seed
        # In a copied store, the directory's name distinguishes a missing directory from a misspelt one.
        metadata = {"data_folder": compute_hash(directory.name)}
        if directory.is_dir():
            if source_rows := registry.load_local_rows(dataset, directory, self.options.sample_size, seed):
                columns = registry.SOURCES[source_rows.origin].columns
                records.save_local_record(manifest, dataset, directory, source_rows, columns, seed, **metadata)
                yield Candidate(self._build_dataset(source_rows, is_user_copy=True))
                return
            records.save_absence_record(manifest, dataset, directory)
        else:
            record = records.find_local_record(manifest, dataset, directory, self._extraction_size, seed, **metadata)
            if record:
                notice = f"The data directory is missing: the rows of '{dataset.label}' come from the store."
                yield self._create_stored_candidate(self._build_dataset(record, is_user_copy=True), notice)
            if record or not records.has_absence_record(manifest, dataset, directory):
                raise StudyError(f"There is no data directory {self.options.data_dir}.")
            manifest.add_notice(
                f"The data directory is missing: the store records that it did not contain '{dataset.label}'."
            )
        yield from self.iter_default_candidates()

    def iter_default_candidates(self) -> Iterator[Candidate]:
        """Yield the candidates for a registered dataset that no data directory provides."""
        dataset, store = self.dataset, self.manifest.store
        recorded_rows = records.find_recorded_rows(store, dataset)
        recorded_dataset = self._build_dataset(recorded_rows) if recorded_rows else None
        if recorded_dataset:
            yield Candidate(recorded_dataset, store.open_recorded_layers())

        copied_rows = records.find_local_record(self.manifest, dataset, None, self._extraction_size, self.options.seed)
        copied_dataset = self._build_dataset(copied_rows, is_user_copy=True) if copied_rows else None
        copy_notice = f"The images of '{dataset.label}' are not here: its rows come from the store."
        if copied_dataset:
            yield Candidate(copied_dataset, store, copy_notice)

        try:
            yield from self._iter_registered_hub_candidates()
        except hub.HubUnavailableError, MissingResourceError:
            if recorded_dataset:
                notice = (
                    f"The images of '{dataset.label}' are not here: the recorded rows are used, "
                    "with measurements that an earlier run left in the store."
                )
                yield Candidate(recorded_dataset, store, notice)
            if not self.options.can_measure:  # the caller reports which results are missing
                if copied_dataset:
                    yield Candidate(copied_dataset, notice=copy_notice)
                if recorded_dataset:
                    yield Candidate(recorded_dataset)
            raise

    def _iter_registered_hub_candidates(self) -> Iterator[Candidate]:
        dataset, store, seed = self.dataset, self.manifest.store, self.options.seed
        source, sample_size = registry.get_original_source(dataset), self._extraction_size
        if source not in registry.HUB_SOURCES:
            setup = registry.SOURCES[source].setup
            raise MissingResourceError(
                f"The images of '{source}' are not in the data directory. {setup} Then pass --data-dir DIR."
            )
        yield from self._iter_cached_candidates(records.list_hub_records(store, dataset, sample_size, seed))
        pinned_commit = records.find_pinned_commit(store, dataset)
        commit, file_sizes = registry.list_hub_files(source, dataset.split_or_default, pinned_commit)
        if not self.options.can_download:
            raise DownloadRequiredError(source, sum(file_sizes.values()))
        if source != dataset.source:
            log.warning(f"The substitute images are not in the data directory: sampling whole sets from {source}.")
        source_rows = replace(registry.load_parquet_rows(source, list(file_sizes), sample_size, seed), commit=commit)
        records.save_hub_record(store, dataset, source_rows, [], seed)
        yield Candidate(self._build_dataset(source_rows))

    def _iter_cached_candidates(self, hub_records: Iterable[SourceRows]) -> Iterator[Candidate]:
        """Yield the rows of earlier downloads. Afterwards, raise an error if another download is not allowed."""
        for record in hub_records:
            image_dataset = self._build_dataset(record)
            if parquet.are_images_cached(image_dataset.rows["image"]):
                yield Candidate(replace(image_dataset, rows=parquet.add_cache_paths(image_dataset.rows)))
            else:
                yield self._create_stored_candidate(image_dataset)
        if not self.options.can_measure:
            name = self.dataset.label
            raise hub.HubUnavailableError(f"The dataset '{name}' is not in the store. Run without --no-measure.")

    @property
    def _extraction_size(self) -> int | None:
        return registry.get_extraction_size(self.dataset, self.options.sample_size)

    def _has_required_columns(self, source_rows: SourceRows) -> bool:
        required_columns = {normalize_column_name(name) for name in self.required_columns}
        return required_columns <= set(labels.list_label_columns(source_rows.rows))

    def _create_stored_candidate(self, image_dataset: ImageDataset, notice: str = "") -> Candidate:
        """Wrap rows that have no image files. A run that measures nothing can always use them."""
        return Candidate(image_dataset, self.manifest.store if self.options.can_measure else None, notice)

    def _build_dataset(self, source_rows: SourceRows, *, is_user_copy: bool = False) -> ImageDataset:
        """Select the columns, filter and sample. ``is_user_copy`` marks rows that may differ from the original's."""
        name, source = self.dataset.label, registry.SOURCES.get(source_rows.origin)
        rows = source_rows.rows
        labels.require_columns(rows, self.required_columns, f"The dataset '{name}'")
        if source is None:
            numbered_rows = rows.set_axis(rows.index + 1)
            labels.require_valid_cells(numbered_rows, self.required_columns, f"The stored labels of '{name}'")
        columns = [*(source.columns if source else ()), *self.required_columns]
        rows = labels.select_columns(rows, columns, is_registered=source is not None)
        if source and source.cluster_column:
            rows[CLUSTER_ID] = rows[source.cluster_column]
        if self.dataset.where:
            rows = filter_rows(rows, self.dataset.where)
        matching_row_count = len(rows)
        if not source_rows.sample_size:
            draw_sample = labels.sample_rows_by_position if source_rows.is_sampled_by_position else labels.sample_rows
            rows = draw_sample(rows, self.options.sample_size, self.options.seed)

        is_modified = bool(source and source.layout_name and is_user_copy) and not self._matches_original(source_rows)
        description = self._describe_source(source_rows, is_modified=is_modified)
        if self.dataset.where:
            description += f", where {self.dataset.where}"
        if source_rows.sample_size or len(rows) < matching_row_count:
            description = f"a sample of {description}"
        limitations = source.limitations if source else ""
        if is_modified:
            limitations = f"The original dataset has these limits. {limitations}"
        warnings = _list_warnings(name, rows)
        return ImageDataset(name, rows, source_rows.origin, description, limitations, warnings, is_modified)

    def _describe_source(self, source_rows: SourceRows, *, is_modified: bool) -> str:
        dataset, commit = self.dataset, source_rows.commit
        source = registry.SOURCES.get(source_rows.origin)
        if source and is_modified:
            return f"the data directory's own {len(source_rows.rows):,} rows, in the layout of {source.layout_name}"
        if source:
            description = source.description.format(split=dataset.split_or_default)
            return f"{description}, Hugging Face Hub revision {commit[:8]}" if commit else description
        if commit:
            subset = "".join(f", {name}" for name in (dataset.config, dataset.split) if name)
            return f"{dataset.hub}{subset} (Hugging Face Hub, revision {commit[:8]})"
        return "the study's own images"

    def _matches_original(self, source_rows: SourceRows) -> bool:
        """Compare with the recorded rows in any order or, if none are recorded, with the original's row count."""
        recorded_rows = records.find_recorded_rows(self.manifest.store, self.dataset)
        if recorded_rows is None:
            return len(source_rows.rows) == registry.get_original_row_count(self.dataset)
        columns = [*labels.STANDARD_COLUMNS, *registry.SOURCES[source_rows.origin].columns]
        actual, expected = (sorted(table.rows[columns].to_numpy().tolist()) for table in (source_rows, recorded_rows))
        return actual == expected


def _list_warnings(name: str, rows: pd.DataFrame) -> tuple[str, ...]:
    conflict_count = labels.count_label_conflicts(rows)
    if not conflict_count:
        return ()
    subject = "1 image has" if conflict_count == 1 else f"{conflict_count:,} images have"
    return (f"In '{name}', {subject} exact copies with conflicting labels.",)
