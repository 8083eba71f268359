"""Text embedding against open_clip's plain batched loop."""

import numpy as np
import open_clip
import torch

from benchmarks.common import format_comparison, select_size, time_interleaved
from vlm_culture import load_study
from vlm_culture.models.loading import load_model
from vlm_culture.models.resolution import resolve_model
from vlm_culture.models.settings import Model
from vlm_culture.store import Manifest, Store
from vlm_culture.studies.retrieval.questions import build_country_probe


def compare_with_open_clip(row, encoder, name, texts, **weights):
    network = open_clip.create_model(name, device=encoder.device, **weights).eval()
    tokens = open_clip.get_tokenizer(name)

    def embed_with_open_clip(size):
        with torch.inference_mode():
            batches = (tokens(texts[start : start + size]).to(encoder.device) for start in range(0, len(texts), size))
            return torch.cat([network.encode_text(batch, normalize=True) for batch in batches]).cpu().numpy()

    functions = [
        lambda: np.concatenate(list(encoder.embed_texts(texts)))[:, 0],
        lambda: embed_with_open_clip(16),
        lambda: embed_with_open_clip(64),
    ]
    (our_seconds, actual), *peers = time_interleaved(functions, select_size(5, 1))
    peer_value, expected = min(peers, key=lambda run_benchmarks: run_benchmarks[0])
    yield format_comparison(
        f"{row}, beside open_clip's batches", len(texts) / our_seconds, len(texts) / peer_value, "/s"
    )
    yield f"{row}: the largest difference from open_clip's embeddings", f"{np.abs(actual - expected).max():.0e}"


def run_benchmarks(temporary_directory):
    probe = build_country_probe(load_study().retrieval, ["neutral", "hardworking", "lazy"])
    texts = [text for template_prompts in probe.build_prompts() for text in template_prompts][: select_size(64, 3)]
    manifest = Manifest(Store(temporary_directory / "store"))
    checkpoint = str(temporary_directory / "random.pt")
    torch.save(open_clip.create_model("ViT-B-32").state_dict(), checkpoint)
    encoder = load_model(resolve_model(Model(source=checkpoint, architecture="ViT-B-32/scratch"), manifest))
    yield from compare_with_open_clip("CLIP ViT-B/32 prompts", encoder, "ViT-B-32", texts, pretrained=checkpoint)
    siglip = resolve_model(Model(source="timm/ViT-B-16-SigLIP"), manifest)
    yield from compare_with_open_clip(
        "SigLIP prompts", load_model(siglip), f"local-dir:{siglip.get_config_directory()}", texts
    )
