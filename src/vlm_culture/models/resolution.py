"""Resolve a model entry to the exact versions that identify its results. A stored entry resolves without torch."""

import os
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from vlm_culture.errors import StudyError
from vlm_culture.models import hub, local, releases
from vlm_culture.models.environment import has_torch, require_torch
from vlm_culture.models.protocols import InMemoryModelEntry, TowerState
from vlm_culture.models.settings import OPEN_CLIP_PREFIX, Model, get_base_name, get_public_name, is_path
from vlm_culture.progress import log
from vlm_culture.store import Manifest, Shard, Store, compute_hash, compute_stat_hash, hash_files, migration

IN_MEMORY_LOADER = "given"  # hashed as part of the model's spec
_RECORD_KIND = "models"


@dataclass(frozen=True)
class ResolvedModel:
    """A model entry with its loader and the version of each component: source, architecture, adapter and tokenizer.

    A version is a Hub pin, a content hash or an open_clip name. It never contains a path.
    """

    entry: Model
    loader: str
    versions: dict[str, str]
    stat_hashes: dict[str, str] = field(default_factory=dict)  # of each local component when its content was hashed
    recorded_name: str = ""  # for a missing directory `a/b`, whose label would otherwise look like a Hub id
    tokenizer_in_key: bool = True  # False if the store has results whose keys lack the tokenizer
    towers: dict[str, TowerState] = field(default_factory=dict)  # only for an in-memory model
    # Why ``versions`` come from the store and not from the model itself. Empty if they were verified in this run.
    unverified_reason: str = field(default="", compare=False)

    @property
    def name(self) -> str:
        return self.recorded_name or self.entry.label

    @property
    def identity(self) -> str:
        """The Hub id, file name or served name, regardless of the entry's ``name``."""
        if self.entry.is_server:
            base_name = get_public_name(self.entry.served_as or "")
        elif self.loader == IN_MEMORY_LOADER:
            base_name = self.name
        elif hub.is_pin(self.versions["source"]):
            base_name = hub.split_pin(self.versions["source"])[0]
        else:
            base_name = get_base_name(self.entry.source)
        return " + ".join([base_name, *self.entry.modifier_names])

    @property
    def is_encoder(self) -> bool:
        return self.loader in ("transformers", "open_clip", IN_MEMORY_LOADER)

    @property
    def is_loaded_from_files(self) -> bool:
        """False for a server or an in-memory model, which do not require torch and cannot be sent to a worker."""
        return self.loader not in ("server", IN_MEMORY_LOADER)

    @property
    def spec(self) -> dict[str, Any]:
        """Everything that determines the model's outputs. It has no file name, so renaming a file does not alter it."""
        versions = dict(self.versions)
        if self.entry.is_server:  # the full served name, since two served paths may have the same base name
            versions["source"] = _format_server_version(self.entry, self.entry.served_as)
        if not self.tokenizer_in_key:
            del versions["tokenizer"]
        settings = self.entry.model_dump(include={"precision", "preprocessing", "chat_template", "request"})
        settings |= self.entry.model_dump(include={"system_message", "api"}, exclude_defaults=True)
        return {"loader": self.loader, **versions, **settings}

    @property
    def local_components(self) -> list[str]:
        return [component for component, version in self.versions.items() if is_content_hash(version)]

    @property
    def open_clip_name(self) -> str | None:
        """The architecture and any release, if open_clip builds the model from a name and not from a directory."""
        if self.entry.source.startswith(OPEN_CLIP_PREFIX):
            return self.entry.source
        version = self.versions.get("architecture")
        return version if version and _is_open_clip_version(version) else None

    def get_local_path(self, component: str) -> Path:
        """Return the file or directory of ``component``, and download it first if necessary."""
        version = self.versions[component]
        if hub.is_pin(version):
            with hub.translate_errors(self.name, hub.split_pin(version)[0]):
                return hub.download_snapshot(version, weights=component != "tokenizer")
        path = local.find_path(self.entry.components[component], self.entry.folder)
        if path is None:
            raise _create_missing_path_error(self.entry, component)
        return path

    def get_config_directory(self) -> Path:
        """Return the directory with the network's configuration, and download it first if necessary."""
        return local.find_network_directory(self.get_local_path(self.entry.config_component))

    def get_download_size(self) -> int:
        """Return the number of bytes that loading the model would download."""
        byte_count = 0
        for component, version in self.versions.items():
            if hub.is_pin(version) and self.loader != "server":
                with hub.translate_errors(self.name, hub.split_pin(version)[0]):
                    byte_count += hub.get_download_size(version, weights=component != "tokenizer")
        return byte_count

    def compute_stat_hashes(self) -> dict[str, str]:
        """Return the current hash of each local component's file metadata."""
        return {component: compute_stat_hash(self._list_files(component)) for component in self.local_components}

    def matches_content_hash(self, component: str) -> bool:
        """Hash a local ``component`` again, bypassing the hash cache, and return whether it equals its version."""
        with tempfile.TemporaryDirectory() as empty_directory:
            return hash_files(self._list_files(component), Store(Path(empty_directory))) == self.versions[component]

    def _list_files(self, component: str) -> list[Path]:
        return local.list_model_files(self.get_local_path(component))


def is_content_hash(version: str) -> bool:
    return len(version) == 32 and set(version) <= set("0123456789abcdef")


def resolve_model(entry: Model, manifest: Manifest, *, query_hub: bool = True) -> ResolvedModel:
    """Hash a model's local files and resolve its Hub branches. A model in the recorded data keeps its commit.

    Parameters
    ----------
    entry : Model
        The model's settings.
    manifest : Manifest
        The study's records. They supply the versions of missing files, and receive the new versions.
    query_hub : bool
        If False, a branch that the store has resolved before keeps its last commit, marked as unverified.

    Returns
    -------
    ResolvedModel
    """
    if isinstance(entry, InMemoryModelEntry):
        towers = entry.model.get_tower_states(entry)
        fingerprint = compute_hash([tower.fingerprint for tower in towers.values()])
        version = f"{IN_MEMORY_LOADER} {fingerprint[:16]}"
        return ResolvedModel(entry, IN_MEMORY_LOADER, {"source": version}, towers=towers)
    if entry.is_server:
        version = _format_server_version(entry, get_public_name(entry.served_as or ""))
        return ResolvedModel(entry, "server", {"source": version})
    return _Resolver(entry, manifest, query_hub).resolve()


@dataclass(frozen=True)
class _Record:
    """The stored result of an earlier resolution."""

    loader: str
    versions: dict[str, str]
    label: str
    is_partial: bool  # it has no tokenizer, and its architecture was not checked against open_clip's releases

    @classmethod
    def from_shard(cls, shard: Shard) -> _Record:
        metadata, is_partial = shard.metadata, migration.is_partial_model_record(shard)
        return cls(metadata["loader"], metadata["versions_of_parts"], metadata.get("label", ""), is_partial)


class _Resolver:
    """Resolves one entry from its local files, the Hub and its records in the store."""

    def __init__(self, entry: Model, manifest: Manifest, query_hub: bool) -> None:
        self.entry, self.manifest, self.store, self.query_hub = entry, manifest, manifest.store, query_hub
        self.base_directory = entry.folder.resolve()
        self.record_spec = {**entry.components, "revision": entry.revision}
        paths = {component: local.find_path(name, entry.folder) for component, name in entry.components.items()}
        self.paths = {component: path for component, path in paths.items() if path}

        # The latest record for this base directory has priority in both orders.
        shards = self.store.list_shards(_RECORD_KIND, self.record_spec)
        directory_hash = compute_hash(str(self.base_directory))
        priority_shards = [shard for shard in shards if shard.metadata["place"] == directory_hash][-1:]
        self.records = [_Record.from_shard(shard) for shard in [*priority_shards, *shards]]
        self.newest_records = [_Record.from_shard(shard) for shard in [*priority_shards, *reversed(shards)]]

        missing_components = [component for component in entry.components if component not in self.paths]
        self.fallback_record = self._find_fallback_record() if missing_components else None
        self.missing_hashes: dict[str, str] = {}  # the recorded content hash of each missing local component
        if self.fallback_record:
            for component in missing_components:
                version = self.fallback_record.versions[component]
                if is_content_hash(version) and not self._is_on_hub(component):
                    self.missing_hashes[component] = version
            if self.missing_hashes:
                self.records.insert(0, self.fallback_record)

    def resolve(self) -> ResolvedModel:
        entry, versions, stat_hashes = self.entry, {}, {}
        reasons = [
            f"its {component} '{entry.components[component]}' does not exist" for component in self.missing_hashes
        ]
        for component, name in entry.components.items():
            if component in self.paths:
                files = local.list_model_files(self.paths[component])
                stat_hashes[component] = compute_stat_hash(files)
                versions[component] = hash_files(files, self.store)
            elif component in self.missing_hashes:
                versions[component] = self.missing_hashes[component]
            elif component == "architecture" and (
                releases.is_open_clip_name(name) or self._list_recorded_architectures(is_partial=False)
            ):
                versions[component] = self._resolve_open_clip_name(name)
            else:
                versions[component], reason = self._resolve_hub_component(component)
                if reason and component != "architecture":  # an architecture supplies no weights
                    reasons.append(reason)
        loader, name = self._detect_loader(versions), self._get_recorded_name()
        model = ResolvedModel(entry, loader, versions, stat_hashes, name, unverified_reason=", and ".join(reasons))
        for component, content_hash in self.missing_hashes.items():
            self.manifest.add_notice(
                f"The {component} of '{model.name}' is missing. Its results are those stored for its last "
                f"recorded files (content hash {content_hash[:8]})."
            )
        return self._resolve_tokenizer_and_save(model)

    def _find_fallback_record(self) -> _Record | None:
        """Return the record that supplies the versions of missing files."""
        queries: list[tuple[Any, dict[str, Any]]] = [(self.record_spec, {})]
        architecture, release = releases.split_name(self.entry.architecture or "")
        if release and releases.is_open_clip_name(self.entry.components["architecture"]):
            queries += migration.list_bare_architecture_queries(self.record_spec, architecture)
        for spec, metadata in queries:
            if shard := self.manifest.find_record(_RECORD_KIND, spec, self.base_directory, **metadata):
                return _Record.from_shard(shard)
        return None

    def _get_recorded_name(self) -> str:
        """Return the name of a missing directory `a/b`, so that it is not published as a Hub id. Otherwise ""."""
        if "source" not in self.missing_hashes or self.entry.name or "/" not in self.entry.label:
            return ""
        if self.fallback_record and self.fallback_record.label:
            return self.fallback_record.label
        parent, _, name = self.entry.label.partition("/")
        return f"{name} ({get_base_name(parent)})"  # the base name alone may equal another model's

    def _is_on_hub(self, component: str) -> bool:
        """Return whether ``component`` is also a Hub id. The Hub then has priority, as it does on an empty store."""
        name = self.entry.components[component]
        if is_path(name) or "/" not in name or not (self._find_stored_pin(component) or hub.has_repository(name)):
            return False
        self.manifest.add_notice(
            f"'{self.entry.label}' is read from the Hub. The store also has a record of a local directory of that "
            "name, which is missing and is not used."
        )
        return True

    def _resolve_hub_component(self, component: str) -> tuple[str, str]:
        """Return the pin of ``component``, and the reason why it may not be the branch's current commit, or ""."""
        if recorded_pin := self._find_pin(component, [], self.store.open_recorded_layers()):
            return recorded_pin, ""
        stored_pin = self._find_stored_pin(component)
        if stored_pin is None:
            return self._fetch_current_pin(component), ""
        if component == "source" and hub.is_commit(self.entry.revision):
            return stored_pin, ""
        repository, stored_commit = hub.split_pin(stored_pin)
        if not self.query_hub or self.missing_hashes:  # a missing file has results only under its stored commits
            return stored_pin, f"the Hub was not queried for the current commit of {repository}"

        try:
            current_pin = self._fetch_current_pin(component)
        except StudyError:
            reason = f"the Hub did not return the current commit of {repository}"
        else:
            if current_pin == stored_pin:
                return current_pin, ""
            reason = f"{repository} has moved from commit {stored_commit} to {hub.split_pin(current_pin)[1]}"
            if has_torch():
                log.warning(f"'{self.entry.label}' is read at a new commit: {reason}.")
                return current_pin, ""
            reason += ", and measuring that needs the 'models' extra"
        self.manifest.add_notice(
            f"The results of '{self.entry.label}' are those stored for commit {stored_commit[:8]}: {reason}."
        )
        return stored_pin, reason

    def _find_stored_pin(self, component: str) -> str | None:
        """Return the pin that ``component`` last resolved to, in this entry or as a model of its own."""
        fallback_records = [self.fallback_record] if self.fallback_record and self.missing_hashes else []
        return self._find_pin(component, [*fallback_records, *self.newest_records], self.store)

    def _find_pin(self, component: str, records: list[_Record], store: Store) -> str | None:
        """Return the first pin in ``records``, or else the newest that ``store`` has for the repository alone."""
        spec = {"source": self.entry.components[component], "revision": self._get_revision(component)}
        shards = reversed(store.list_shards(_RECORD_KIND, spec))
        versions = [record.versions[component] for record in records]
        versions += [_Record.from_shard(shard).versions["source"] for shard in shards]
        return next((version for version in versions if hub.is_pin(version)), None)

    def _get_revision(self, component: str) -> str | None:
        return self.entry.revision if component == "source" else None

    def _fetch_current_pin(self, component: str) -> str:
        repository = name = self.entry.components[component]
        if is_path(name):
            raise _create_missing_path_error(self.entry, component)
        if name.startswith(OPEN_CLIP_PREFIX):
            require_torch(self.entry.label)
            repository = releases.get_repository(name)
        with hub.translate_errors(self.entry.label, repository):
            pin = hub.fetch_current_pin(repository, self._get_revision(component), component)
        return pin if repository == name else f"{name} {pin}"

    def _list_recorded_architectures(self, *, is_partial: bool) -> list[str]:
        """Return the open_clip names that the entry's ``architecture`` has resolved to."""
        versions = [record.versions["architecture"] for record in self.records if record.is_partial == is_partial]
        return [version for version in versions if _is_open_clip_version(version)]

    def _resolve_open_clip_name(self, name: str) -> str:
        if checked_names := self._list_recorded_architectures(is_partial=False):
            return checked_names[0]
        if not has_torch() and name in self._list_recorded_architectures(is_partial=True):
            self.manifest.add_notice(
                f"The stored results of '{self.entry.label}' assume the activation and preprocessing of {name}. "
                "Checking that its releases agree on them needs the 'models' extra."
            )
            return name
        require_torch(self.entry.label)
        return releases.get_canonical_name(name)

    def _list_records_with_config(self, versions: dict[str, str]) -> list[_Record]:
        """Return the records whose network configuration has the same version as in ``versions``."""
        component = self.entry.config_component
        return [record for record in self.records if record.versions[component] == versions[component]]

    def _detect_loader(self, versions: dict[str, str]) -> str:
        entry, version = self.entry, versions[self.entry.config_component]
        if path := self.paths.get(entry.config_component):
            if path.is_file() and not entry.architecture:
                raise StudyError(
                    f"The checkpoint '{entry.source}' needs an architecture, such as ViT-B-32/laion2b_s34b_b79k or "
                    "the Hub id of its base model: a wrong activation would load silently. Pass --architecture, or "
                    "set it in a study file."
                )
            return local.detect_directory_loader(path, entry.label)
        if records := self._list_records_with_config(versions):
            return records[0].loader
        if entry.source.startswith(OPEN_CLIP_PREFIX) or not hub.is_pin(version):
            return "open_clip"
        return local.detect_config_loader(hub.download_pinned_config(version, entry.label), entry.label)

    def _resolve_tokenizer_and_save(self, model: ResolvedModel) -> ResolvedModel:
        """Add the tokenizer that an open_clip architecture takes from another repository, and record the model."""
        if open_clip_name := model.open_clip_name:
            has_unpinned_results = migration.has_embeddings_without_tokenizer(self.store, model.spec)
            try:
                pin = self._resolve_tokenizer_pin(model, open_clip_name)
            except StudyError:
                if has_unpinned_results:
                    return model  # reading them requires neither torch nor a network
                raise
            if pin:
                versions = {**model.versions, "tokenizer": pin}
                model = replace(model, versions=versions, tokenizer_in_key=not has_unpinned_results)
                if has_unpinned_results:
                    self.manifest.add_notice(
                        f"The store has results of '{model.name}' whose tokenizer's revision was not recorded."
                    )
        if not self.missing_hashes:  # only versions that were observed in this run are recorded
            self._save_record(model)
        return model

    def _resolve_tokenizer_pin(self, model: ResolvedModel, open_clip_name: str) -> str | None:
        for record in self._list_records_with_config(model.versions):
            if not record.is_partial:
                return record.versions.get("tokenizer")
        require_torch(model.name)
        if not (repository := releases.get_text_config(open_clip_name).get("hf_tokenizer_name")):
            return None
        # A store has one pin for each tokenizer, so that a renamed checkpoint keeps its results.
        spec = {"tokenizer": repository}
        if shards := self.store.list_shards(_RECORD_KIND, spec):
            return shards[0].metadata["pin"]
        with hub.translate_errors(model.name, repository):
            pin = hub.fetch_current_pin(repository, None, "tokenizer")
        self.store.try_write_rows(_RECORD_KIND, spec, pa.table({"key": [pin]}), pin=pin)
        return pin

    def _save_record(self, model: ResolvedModel) -> None:
        rows = pa.table({"key": [compute_hash(model.versions)]})
        metadata: dict[str, Any] = {"loader": model.loader, "versions_of_parts": model.versions}
        if model.local_components:
            self.manifest.save_record(
                _RECORD_KIND, self.record_spec, self.base_directory, rows, label=model.name, **metadata
            )
        elif not self._is_recorded(model):
            self.store.try_write_rows(_RECORD_KIND, self.record_spec, rows, place=None, **metadata)

    def _is_recorded(self, model: ResolvedModel) -> bool:
        """Return whether the newest record, or one in the read-only recorded data, has the versions of ``model``."""
        shards = self.store.open_recorded_layers().list_shards(_RECORD_KIND, self.record_spec)
        return any(
            record.versions == model.versions and not (record.is_partial and record.loader == "open_clip")
            for record in [*self.newest_records[:1], *map(_Record.from_shard, shards)]
        )


def _is_open_clip_version(version: str) -> bool:
    return not (is_content_hash(version) or hub.is_pin(version))


def _format_server_version(entry: Model, served_name: str | None) -> str:
    return f"{served_name} {entry.revision or compute_hash(entry.source)}"


def _create_missing_path_error(entry: Model, component: str) -> StudyError:
    name = os.path.expanduser(entry.components[component])
    if name.startswith("~"):
        return StudyError(
            f"The model '{entry.label}' needs {name}, but this machine has no such user. "
            "Use an absolute path, or '~/' for your home directory."
        )
    hint = f" Get it from {entry.get_it_from}." if entry.get_it_from else ""
    return StudyError(f"The model '{entry.label}' needs {entry.folder / name}, which does not exist.{hint}")
