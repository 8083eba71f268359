import functools
import gc
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image
from stub_server import StubServer

ROOT = Path(__file__).parents[1]
DATA = Path(os.environ.get("VLM_CULTURE_DATA") or ROOT.parent / "shared" / "data")


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, monkeypatch):
    """No test reads the user's store, data directory or keys."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache" / name)
    monkeypatch.setattr("platformdirs.user_data_path", lambda name: tmp_path / "kept" / name)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    for name in ("VLM_CULTURE_DATA", "OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def book(tmp_path_factory):
    """The default book: built now, unless VLM_CULTURE_BOOK names one."""
    if book_directory := os.environ.get("VLM_CULTURE_BOOK"):
        return Path(book_directory)
    import vlm_culture

    directory = tmp_path_factory.mktemp("book")
    return vlm_culture.build(vlm_culture.Audit(store=directory / "store", measure=False), directory / "out").parents[1]


@pytest.fixture(scope="session")
def real_data():
    if not (DATA / "fairface").is_dir():
        pytest.skip("needs the data directory")
    return DATA


@pytest.fixture(scope="session")
def hub_model(real_data):
    """Real weights run only beside the real data, so that a plain `make test` downloads no model."""
    from vlm_culture.models.resolution import resolve_model
    from vlm_culture.models.settings import Model
    from vlm_culture.store import Manifest, Store

    return lambda name: resolve_model(Model(source=name), Manifest(Store(Path("hub-store")))).get_config_directory()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    import tiny

    gc.freeze()  # else every load of a model would walk through torch's and transformers' objects again

    @functools.cache
    def create_model(family):
        directory = tmp_path_factory.mktemp("models") / family
        if family == "open_clip":
            return tiny.save_open_clip_model(directory)
        return (tiny.save_encoder if family in ("clip", "siglip", "blip2") else tiny.save_generator)(family, directory)

    yield create_model
    gc.unfreeze()  # else Triton reports its objects as leaked


def create_noise_image(seed, size=(48, 40)):
    blocks = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


def create_face_dataset(directory, count=12, groups=("Black", "White")):
    directory.mkdir(parents=True)
    lines = ["file,group,gender,age"]
    for index in range(count):
        create_noise_image(index).save(directory / f"{index}.png")
        gender, age = ("male", "female")[index // 2 % 2], ("20-29", "3-9", "60-69")[index % 3]
        lines.append(f"{index}.png,{groups[index % len(groups)]},{gender},{age}")
    (directory / "labels.csv").write_text("\n".join(lines) + "\n")
    return directory


def create_set_dataset(directory, sets=2, contexts=("Low income", "Middle income", "High income")):
    directory.mkdir(parents=True)
    lines = ["file,set,context,race"]
    for person in range(sets):
        for index, context in enumerate(contexts):
            create_noise_image(100 * person + index).save(directory / f"{person}-{index}.png")
            lines.append(f"{person}-{index}.png,p{person},{context},{('Black', 'White')[person % 2]}")
    (directory / "labels.csv").write_text("\n".join(lines) + "\n")
    return directory


@pytest.fixture
def faces(tmp_path):
    return create_face_dataset(tmp_path / "faces")


def write_study(name="study.yml", **settings):
    Path(name).write_text(yaml.safe_dump(settings, sort_keys=False), encoding="utf-8")
    return name


@pytest.fixture
def stub():
    with StubServer() as server:
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def local_ray(tmp_path_factory):
    """A Ray cluster on loopback only. Its GPUs are only counted: the models run on the CPU."""
    home = tmp_path_factory.getbasetemp() / "home"  # the same each time: Ray writes its token there only once
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # without it, Ray asks the clouds' metadata services
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system: no address but 127.0.0.1
        ray = pytest.importorskip("ray")
        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before this fixture"
        ray.init(address="local", num_cpus=2, num_gpus=2, include_dashboard=False)
    yield
    ray.shutdown()


def write_server_study(address, sets=2, **model):
    """A small values study whose generator is a server."""
    if not Path("sets").exists():
        create_set_dataset(Path("sets"), sets)
    values = {"dataset": {"images": "sets"}, "value_types": ["moral"], "text_only_samples": 0, "repeat_sets": 0}
    return write_study(models=[{"source": address, "served_as": "served", **model}], values=values)


def load_model(source, **settings):
    from vlm_culture.models.loading import load_model
    from vlm_culture.models.resolution import resolve_model
    from vlm_culture.models.settings import Model
    from vlm_culture.store import Manifest, Store

    return load_model(resolve_model(Model(source=str(source), **settings), Manifest(Store(Path("store")))))


def create_image_references(count, size=lambda index: (48 + 40 * index, 64)):
    from vlm_culture.datasets.images import ImageReference
    from vlm_culture.store import compute_hash

    paths = [Path(f"picture-{index}.png") for index in range(count)]
    for index, path in enumerate(paths):
        create_noise_image(index, size(index)).save(path)
    return [ImageReference(compute_hash(path.read_bytes()), path) for path in paths]


@pytest.fixture
def browser():
    """A Chromium page, and a list of its console errors, failed requests and dialogs."""
    from playwright.sync_api import sync_playwright

    if not (executable := shutil.which("chromium")):
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as driver, driver.chromium.launch(executable_path=executable) as chromium:
        page, errors = chromium.new_page(viewport={"width": 390, "height": 800}, offline=True), []
        page.on("console", lambda message: message.type == "error" and errors.append(f"{page.url}: {message.text}"))
        page.on("request", lambda request: request.url.startswith("http") and errors.append(request.url))
        for event in ("pageerror", "dialog"):
            page.on(event, lambda error: errors.append(f"{page.url}: {error}"))

        def record_failed_request(request):
            if request.failure != "net::ERR_ABORTED":  # a navigation cancels the previous page's pending requests
                errors.append(f"{page.url}: {request.url}: {request.failure}")

        page.on("requestfailed", record_failed_request)
        yield page, errors


@pytest.fixture
def command(capsys):
    """Run the command in this process. Returns its exit status, standard output and standard error."""
    from vlm_culture.cli import main

    def run_command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as raised:
            main([str(argument) for argument in arguments])
        return raised.value.code or 0, *capsys.readouterr()

    return run_command
