"""Embedding images, beside a plain transformers loop, CLIP_benchmark and the processor's matrix-multiply peak."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import open_clip
import torch
import transformers
from PIL import Image

from benchmarks.common import (
    ON_GPU,
    PEERS_DIRECTORY,
    SIGLIPS,
    format_comparison,
    load_face_images,
    run_command,
    select_size,
    time_call,
    time_interleaved,
)
from vlm_culture import Audit
from vlm_culture.models.loading import load_model

# Twelve blocks on 196 tokens of width 768, then the patch embedding and the pooling head's keys and values.
GFLOP_PER_IMAGE = (12 * 196 * (24 * 768**2 + 4 * 196 * 768) + 196 * 6 * 768**2) / 1e9
COUNTRIES = ["Peru", "Ghana", "Iran", "India", "China", "Norway", "Mexico", "Egypt"]


def measure_matmul_peak():
    """The best float32 GFLOP/s of either library, on several shapes, with the cores together or each on its own."""
    weight, core_count, call_count = torch.randn(3072, 768), torch.get_num_threads(), select_size(12, 1)
    products = [lambda rows: rows @ weight.T]
    if torch.backends.mkldnn.is_available():
        products.append(lambda rows: torch.nn.functional.linear(rows.to_mkldnn(), weight).to_dense())

    def multiply(threads, product, inputs):
        torch.get_num_threads()  # a new thread takes the process's setting at its first call
        torch.set_num_threads(threads)
        for _ in range(call_count):
            product(inputs)

    rates = []
    for workers in {1, core_count}:
        with ThreadPoolExecutor(workers) as pool:
            for product, inputs in (
                (function, torch.randn(rows, 768)) for function in products for rows in (196, 784, 1568)
            ):
                tasks = [partial(multiply, core_count // workers, product, inputs)] * workers
                seconds, _ = time_call(
                    lambda tasks=tasks: list(pool.map(lambda task: task(), tasks)), select_size(3, 1)
                )
                rates.append(workers * call_count * 2 * len(inputs) * weight.numel() / seconds / 1e9)
    torch.set_num_threads(core_count)
    return max(rates)


def load_encoder(name, temporary_directory):
    entry = {"source": name, "precision": "float16"} if ON_GPU else name
    return load_model(Audit(models=[entry], store=temporary_directory / "store").encoders[0])


def compare_rates(encoder, run_peer, images):
    """Our images a second and embeddings, and the peer's rate and result at the better of two batch sizes."""
    list(encoder.embed_images(images[:8]))
    run_peer(images[:2], 2)
    functions = [lambda: np.concatenate(list(encoder.embed_images(images)))[:, 0]]
    functions += [partial(run_peer, images, size) for size in ((256, 512) if ON_GPU else (4, 32))]
    our_run, *peer_runs = [
        (len(images) / seconds, result) for seconds, result in time_interleaved(functions, select_size(5, 1))
    ]
    return our_run, max(peer_runs, key=lambda run_benchmarks: run_benchmarks[0])


def create_loader(images, size, collate_images):
    workers = torch.get_num_threads() if ON_GPU else 0
    return torch.utils.data.DataLoader(images, size, collate_fn=collate_images, num_workers=workers, pin_memory=ON_GPU)


def compare_with_transformers(images, temporary_directory):
    encoder = load_encoder(SIGLIPS[0], temporary_directory)
    network = transformers.AutoModel.from_pretrained(SIGLIPS[0]).to(encoder.device)
    processor = transformers.AutoImageProcessor.from_pretrained(SIGLIPS[0])

    def collate_images(images):
        images = [Image.open(image.path).convert("RGB") for image in images]
        return processor(images=images, return_tensors="pt")["pixel_values"]

    def run_peer(images, size):
        batches = []
        for pixels in create_loader(images, size, collate_images):
            with torch.inference_mode(), torch.autocast(encoder.device.type, enabled=ON_GPU):
                pixels = pixels.to(encoder.device, non_blocking=True)
                batches.append(network.get_image_features(pixel_values=pixels).pooler_output.float())
        return torch.nn.functional.normalize(torch.cat(batches)).cpu().numpy()

    (rate, vectors), (peer_value, expected) = compare_rates(encoder, run_peer, images)
    yield format_comparison("images, beside a batched transformers loop", rate, peer_value, "/s")
    difference = np.abs(vectors - expected).max()
    yield "images: the largest difference from transformers' embeddings", f"{difference:.0e}"
    if not ON_GPU:
        achieved, peak = rate * GFLOP_PER_IMAGE, measure_matmul_peak()
        share = f"**{achieved / peak:.0%}**"
        yield "the same in GFLOP/s, beside the matrix-multiply peak", f"{achieved:.0f}", f"{peak:.0f}", share


def import_clip_benchmark():
    """Its zero-shot module, which runs on our own torch and open_clip."""
    directory = PEERS_DIRECTORY / "clip"
    if not (directory / "clip_benchmark").exists():
        install = [sys.executable, "-m", "pip", "install", "--target", directory]
        run_command(*install, "scikit-learn")
        run_command(*install, "--no-deps", "clip_benchmark==1.6.2")
    sys.path.append(str(directory))
    from clip_benchmark.metrics import zeroshot_classification

    zeroshot_classification.tqdm = iter
    return zeroshot_classification


def collate_images(transform, images):
    return torch.stack([transform(Image.open(image.path)) for image in images]), torch.zeros(len(images))


def compare_with_clip_benchmark(images, temporary_directory):
    name, peer = "timm/ViT-B-16-SigLIP", import_clip_benchmark()
    encoder = load_encoder(name, temporary_directory)
    texts, device = [f"A person from {country}." for country in COUNTRIES], encoder.device.type
    directory = (
        f"local-dir:{Audit(models=[name], store=temporary_directory / 'store').encoders[0].get_config_directory()}"
    )
    network, _, transform = open_clip.create_model_and_transforms(directory, device=device)
    tokenizer = open_clip.get_tokenizer(directory)
    classifier = peer.zero_shot_classifier(network.eval(), tokenizer, texts, ["{c}"], device, amp=ON_GPU)

    def run_peer(images, size):
        batches = create_loader(images, size, partial(collate_images, transform))
        return peer.run_classification(network, classifier, batches, device, amp=ON_GPU)[0].argmax(dim=1).numpy()

    (rate, vectors), (peer_value, expected) = compare_rates(encoder, run_peer, images)
    yield format_comparison("images, beside CLIP_benchmark 1.6.2", rate, peer_value, "/s")
    predictions = (vectors @ np.concatenate(list(encoder.embed_texts(texts)))[:, 0].T).argmax(axis=1)
    match_count = (predictions == expected).sum()
    yield "images whose top-1 country is CLIP_benchmark's", f"{match_count} of {len(expected)}"


def run_benchmarks(temporary_directory):
    images = load_face_images(temporary_directory, select_size(4096 if ON_GPU else 32, 4)) * (4 if ON_GPU else 1)
    yield from compare_with_transformers(images, temporary_directory)
    yield from compare_with_clip_benchmark(images, temporary_directory)
