import argparse
import os
import platform
import re
import sys
import tempfile
import time
import traceback
from importlib import import_module
from pathlib import Path

from benchmarks.common import ON_GPU

DEFAULT_PARTS = ["building", "asking", "images", "text", "generation", "likelihood", "commands"]
GPU_PARTS = ["images", "generation", "likelihood"]
PARTS = [*DEFAULT_PARTS, "scale"]
PAGE = Path(__file__).parents[1] / "book" / "manual" / "speed.md"


def describe_processor():
    cpuinfo_path = Path("/proc/cpuinfo")
    fields = (
        dict(re.findall(r"^(model name|cpu family)\s*: (.*)", cpuinfo_path.read_text(), re.M))
        if cpuinfo_path.exists()
        else {}
    )
    return f"{fields['model name']}, family {fields['cpu family']}" if len(fields) == 2 else platform.processor()


def write_to_page(name, row):
    """Replace the page's row of that name."""
    text, count = re.subn(rf"^\| {re.escape(name)} \|.*$", lambda _: row, PAGE.read_text(encoding="utf-8"), flags=re.M)
    if count == 1:
        PAGE.write_text(text, encoding="utf-8")
    else:
        print(f"The page has {count} rows called '{name}'.", file=sys.stderr)


def run_part(part, write):
    with tempfile.TemporaryDirectory() as temporary_directory:
        for label, *cells in import_module(f"benchmarks.{part}").run_benchmarks(Path(temporary_directory)):
            name = f"GPU: {label}" if ON_GPU else label
            row = f"| {' | '.join(map(str, [name, *cells]))} |"
            print(row, flush=True)
            if write:
                write_to_page(name, row)


parser = argparse.ArgumentParser(description="Time vlm-culture beside its peers. Run nothing else meanwhile.")
parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all but scale)")
parser.add_argument("--tiny", action="store_true", help="smoke test: the times are not meaningful")
parser.add_argument("--write", action="store_true", help="put each row in book/manual/speed.md")
options = parser.parse_args()
if unknown := set(options.parts) - set(PARTS):
    parser.error(f"unknown part: {', '.join(unknown)}")
if options.tiny and options.write:
    parser.error("the times of --tiny are not for the page")
os.environ["BENCHMARKS_TINY"] = "1" if options.tiny else ""
print(
    f"{describe_processor()}; {os.cpu_count()} cores; OMP_NUM_THREADS={os.environ.get('OMP_NUM_THREADS', '')}",
    flush=True,
)
failed = []
for part in options.parts or (GPU_PARTS if ON_GPU else DEFAULT_PARTS):
    start = time.perf_counter()
    try:
        run_part(part, options.write)
    except Exception:  # the other parts can still run
        traceback.print_exc()
        failed.append(part)
    print(f"({part} took {time.perf_counter() - start:.0f} s)", file=sys.stderr)
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
