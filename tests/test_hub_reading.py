"""Range requests to the Hub, and its access errors."""

import io

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem
from huggingface_hub.errors import GatedRepoError

from vlm_culture.datasets import parquet
from vlm_culture.errors import StudyError
from vlm_culture.models import hub


def test_labels_are_read_without_downloading_images(monkeypatch):
    rng, file, request_sizes = np.random.default_rng(0), io.BytesIO(), []
    images = [{"bytes": rng.bytes(20_000), "path": ""} for _ in range(400)]
    table = pa.table({"image": images, "race": ["a", "b"] * 200, "age": range(400)})
    pq.write_table(table, file, row_group_size=40)
    content = file.getvalue()

    class RemoteFile(AbstractBufferedFile):
        """The base class of the Hub's files, whose default is to read ahead."""

        def _fetch_range(self, start, end):
            request_sizes.append(len(content[start:end]))
            return content[start:end]

    class RemoteFileSystem(AbstractFileSystem):
        def _open(self, path, mode, **options):
            return RemoteFile(self, path, mode, size=len(content), **options)

    monkeypatch.setattr(fsspec, "url_to_fs", lambda url: (RemoteFileSystem(), "file"))
    assert parquet.read_labels("hf://datasets/o/n/file")["race"].tolist() == ["a", "b"] * 200
    assert sum(request_sizes) < len(content) / 20
    assert len(request_sizes) <= 10 + 2  # one request a row group, and the footer


def test_gated_model_error_explains_access():
    with pytest.raises(StudyError, match="huggingface.co/google/gemma.*gated: accept its licence"):  # noqa: SIM117
        with hub.translate_errors("Gemma", "google/gemma-3-12b-it"):
            raise GatedRepoError.__new__(GatedRepoError)
