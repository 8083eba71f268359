"""oneDNN is selected by a fixed rule, and changes results by rounding only."""

import numpy as np
import pytest
import torch
from conftest import create_image_references, load_model
from model_helpers import TEXTS

from vlm_culture.models import loading, runtime

pytestmark = pytest.mark.skipif(
    not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()), reason="requires MKL and oneDNN"
)


def count_onednn_calls(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return sum(event.name == "aten::mkldnn_linear" for event in profile.events())


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [
        ({"cpu_name": "AMD EPYC 9655", "avx512_f": True}, True),
        ({"cpu_name": "AMD EPYC 7763", "avx512_f": False}, False),
        ({"cpu_name": "Intel Xeon Platinum 8480C", "avx512_f": True}, False),
        ({"cpu_name": "Apple M4", "neon": True}, False),
    ],
)
def test_onednn_is_selected_only_on_amd_with_avx512(monkeypatch, capabilities, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert runtime.is_onednn_preferred() == expected


@pytest.mark.parametrize(
    ("shape", "is_transposed", "expected_calls"),
    [((3, 20, 256), False, 2), ((256, 40), True, 2), ((2, 4, 8, 256), False, 2), ((1, 256), False, 0)],
)
def test_onednn_linear_matches_default_linear(shape, is_transposed, expected_calls):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(256, 512), torch.nn.Linear(512, 256, bias=False), torch.nn.Linear(256, 4)]
    network = torch.nn.Sequential(*layers).requires_grad_(False)
    inputs = torch.randn(shape).T if is_transposed else torch.randn(shape)
    expected = network(inputs)

    runtime.set_onednn_enabled(network, True)
    torch.testing.assert_close(network(inputs), expected)
    assert count_onednn_calls(lambda: network(inputs)) == expected_calls
    with torch.autocast("cpu", torch.bfloat16):
        assert network(inputs).dtype == torch.bfloat16

    runtime.set_onednn_enabled(network, False)
    assert count_onednn_calls(lambda: network(inputs)) == 0
    assert torch.equal(network(inputs), expected)


@pytest.mark.parametrize("family", ["siglip", "blip2", "open_clip"])
def test_onednn_preserves_embeddings_and_fingerprints(tiny_model, monkeypatch, family):
    images = create_image_references(3)
    monkeypatch.setenv("VLM_CULTURE_DEVICE", "cpu")
    monkeypatch.setattr(runtime, "_ONEDNN_MIN_WEIGHT_COUNT", 0)
    results = []
    for is_preferred in (False, True):
        monkeypatch.setattr(runtime, "is_onednn_preferred", lambda value=is_preferred: value)
        monkeypatch.setattr(loading, "_cache", [])
        encoder = load_model(tiny_model(family))
        assert bool(count_onednn_calls(lambda encoder=encoder: list(encoder.embed_images(images)))) == is_preferred
        vectors = [chunk.ravel() for chunk in [*encoder.embed_images(images), *encoder.embed_texts(TEXTS * 4)]]
        results.append((np.concatenate(vectors), loading.compute_fingerprints(loading._cache[0][0])))
    (expected_vectors, expected_fingerprints), (actual_vectors, actual_fingerprints) = results
    np.testing.assert_allclose(actual_vectors, expected_vectors, atol=1e-5)
    assert actual_fingerprints == expected_fingerprints
