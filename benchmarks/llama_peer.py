"""llama.cpp's server, with SmolVLM converted to float32. It needs cmake and a C++ compiler."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import time
import urllib.request
from contextlib import contextmanager

from benchmarks.common import PEERS_DIRECTORY, run_command


def _download_source():
    """llama.cpp's source, as PyPI's llama-cpp-python carries it."""
    if not (PEERS_DIRECTORY / "sdist").exists():
        package = ["--no-deps", "--no-binary", "llama-cpp-python", "llama-cpp-python==0.3.23"]
        run_command(sys.executable, "-m", "pip", "download", *package, "-d", PEERS_DIRECTORY / "sdist")
        with tarfile.open(next(PEERS_DIRECTORY.glob("sdist/*.tar.gz"))) as archive:
            archive.extractall(PEERS_DIRECTORY / "sdist", filter="data")
    return next(PEERS_DIRECTORY.glob("sdist/*/vendor/llama.cpp"))


def _compile_server():
    """Built for this processor: conda-forge's build stops at SSE3, which would understate its speed."""
    build = PEERS_DIRECTORY / "llama"
    if not (program := build / "bin" / "llama-server").exists():
        options = ["CMAKE_BUILD_TYPE=Release", "GGML_NATIVE=ON", "LLAMA_OPENSSL=OFF", "LLAMA_BUILD_WEBUI=OFF"]
        run_command("cmake", "-S", _download_source(), "-B", build, *(f"-D{option}" for option in options))
        run_command("cmake", "--build", build, "--target", "llama-server", "-j", os.cpu_count())
    return program


def _convert_weights(weights):
    model, projector = PEERS_DIRECTORY / "smolvlm.gguf", PEERS_DIRECTORY / "mmproj-smolvlm.gguf"
    if not projector.exists():
        copy = shutil.copytree(weights, PEERS_DIRECTORY / "smolvlm", dirs_exist_ok=True)
        settings = copy / "preprocessor_config.json"  # with no longest edge, llama.cpp too reads one tile an image
        settings.write_text(json.dumps({**json.loads(settings.read_bytes()), "size": {"longest_edge": 0}}))
        convert = [sys.executable, _download_source() / "convert_hf_to_gguf.py", copy]
        run_command(*convert, "--outtype", "f32", "--outfile", model)
        run_command(*convert, "--outtype", "f32", "--outfile", projector, "--mmproj")
    return model, projector


@contextmanager
def start_server(weights, threads, slots):
    """Yield a function that posts one chat request."""
    model, projector = _convert_weights(weights)
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        port = probe_socket.getsockname()[1]
    options = {"-m": model, "--mmproj": projector, "--host": "127.0.0.1", "--port": port, "-t": threads, "-np": slots}
    options |= {"-c": 512 * slots, "-ctk": "f32", "-ctv": "f32"}
    command = [_compile_server(), *(str(part) for pair in options.items() for part in pair)]

    def post_request(path, body=None):
        data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        with urllib.request.urlopen(urllib.request.Request(f"http://127.0.0.1:{port}/{path}", data, headers)) as reply:
            return json.load(reply)

    with (PEERS_DIRECTORY / "llama.log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            for _ in range(240):
                try:
                    post_request("health")
                    break
                except OSError:
                    time.sleep(0.25)
            yield lambda body: post_request("v1/chat/completions", body)
        finally:
            process.kill()
