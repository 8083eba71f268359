"""Runs the examples of the README and the manual from their own text. A ``text`` block after one is its output."""

import doctest
import re
import shlex
import shutil
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from zlib import crc32

import numpy as np
import pandas as pd
import pytest
import typer.main
from conftest import ROOT, create_face_dataset, create_set_dataset
from markdown_it import MarkdownIt

import vlm_culture
from vlm_culture import figures, measures
from vlm_culture.cli import app

PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted((ROOT / "book" / "manual").glob("*.md"))]}
# Here an example with no output is about the reader's own encoder, and gets toy images in place of FairFace.
TOY_DATA_PAGES = ("README", "check", "training")
# Their commands need the papers' models, a cluster or the real images, so only their arguments are checked.
PARSE_ONLY_PAGES = ("cluster", "extending")


class Example(NamedTuple):
    language: str
    text: str
    output: str | None


def iter_examples(page):
    blocks = [block for block in MarkdownIt().parse(PAGES[page].read_text(encoding="utf-8")) if block.level == 0]
    for block, next_block in zip(blocks, [*blocks[1:], None], strict=True):
        if block.type == "fence" and block.info != "text":
            has_output = next_block is not None and next_block.info == "text"
            yield Example(block.info, block.content, next_block.content if has_output else None)


def extract_commands(script):
    """The arguments of each call of our command."""
    script = script.replace("\\\n", " ").replace('"$@"', "")
    lines = [shlex.split(line, comments=True) for line in script.splitlines()]
    return [words[words.index("vlm-culture") + 1 :] for words in lines if "vlm-culture" in words]


def parse_arguments(arguments):
    name, *options = arguments
    typer.main.get_command(app).commands[name].make_context(name, options)


def shorten_command(arguments):
    """A build becomes its dry run, since test_book.py builds books. Whatever takes a sample gets a small one."""
    name, *options = arguments
    if name == "build":
        name, options = "measure", [*options, "--dry-run"]
    return [name, *options, "--sample", "28"] if name in ("measure", "table", "export-mitigation") else arguments


def write_toy_datasets():
    """FairFace, the objects and the places, each with its usual labels file."""
    for name, file, columns in [
        ("fairface", "fairface_label_val.csv", {}),
        ("objects", "labels.csv", {"label": ["cup", "mug"] * 6}),
        ("places", "manifest.csv", {"context_type": "nationality", "context": ["Peru", "Ghana"] * 6}),
    ]:
        labels = create_face_dataset(Path("data", name)) / "labels.csv"
        table = pd.read_csv(labels).assign(region=["North", "South"] * 6, setting="city", site="one", **columns)
        labels.unlink()
        table.to_csv(labels.with_name(file), index=False)


@pytest.fixture
def example_namespace(tiny_model):
    """Create the files that the examples assume, and return the variables that their Python code uses."""
    for name, family in {"base-model": "clip", "my-model": "clip", "my-generator": "llava-next"}.items():
        shutil.copytree(tiny_model(family), name)
    labels = create_face_dataset(Path("photos"), 4) / "labels.csv"
    pd.read_csv(labels).assign(label=["cup", "mug"] * 2).to_csv(labels, index=False)
    create_set_dataset(Path("sets"))
    write_toy_datasets()

    def embed(items):
        return np.random.default_rng(0).normal(size=(len(items), 768))

    def embed_files(files):
        return np.array([np.random.default_rng(crc32(file.read_bytes())).normal(size=768) for file in files])

    pipeline = SimpleNamespace(embed_files=embed_files, embed_texts=embed)
    return {"study": "default", "my_pipeline": pipeline, "embeddings": embed(range(3))}


def assert_output_matches(actual_output, expected_output):
    actual_output = re.sub(r" +$", "", actual_output.replace("\N{NO-BREAK SPACE}", " "), flags=re.M)
    matches = doctest.OutputChecker().check_output(expected_output, actual_output, doctest.ELLIPSIS)
    assert matches, f"It prints:\n{actual_output}"


@pytest.mark.parametrize("page", [page for page in PAGES if any(iter_examples(page))])
def test_examples_run_and_print_documented_output(page, example_namespace, command, capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "80")
    for language, text, expected_output in iter_examples(page):
        is_toy = page in TOY_DATA_PAGES and expected_output is None
        monkeypatch.setenv("VLM_CULTURE_DATA", "data" if is_toy else "")
        actual_output = ""
        if language == "yaml" and not text.startswith("- run:"):
            Path("study.yml").write_text(text, encoding="utf-8")
            vlm_culture.load_study("study.yml")
        elif language == "python":
            capsys.readouterr()
            exec(text.replace("google/siglip-base-patch16-224", "base-model") if is_toy else text, example_namespace)
            actual_output = capsys.readouterr().out
        elif language == "bash":
            for arguments in extract_commands(text):
                parse_arguments(arguments)
                if page not in PARSE_ONLY_PAGES and arguments != ["build"]:
                    status, actual_output, error = command(
                        *(arguments if expected_output else shorten_command(arguments))
                    )
                    assert status == (3 if ": worse." in (expected_output or "") else 0), (
                        f"{arguments}\n{actual_output}{error}"
                    )
        if expected_output:
            assert_output_matches(actual_output, expected_output)


@pytest.mark.parametrize("page", PAGES)
def test_commands_and_their_output_fit_80_columns(page):
    texts = [item.text for item in iter_examples(page) if item.language == "bash" and extract_commands(item.text)]
    texts += [item.output for item in iter_examples(page) if item.output]
    assert [line for text in texts for line in text.splitlines() if len(line) > 80] == []


def test_command_reference_lists_every_command_and_option():
    text = PAGES["commands"].read_text(encoding="utf-8")
    registered_commands = typer.main.get_command(app).commands
    options = {
        name
        for item in registered_commands.values()
        for parameter in item.params
        for name in parameter.opts
        if "--" in name
    }
    assert set(re.findall(r"^\| `([a-z][a-z-]+)", text, re.M)) == set(registered_commands)
    assert set(re.findall(r"--[a-z][a-z-]+", text)) - {"--help"} == options


@pytest.mark.parametrize("page", PAGES)
def test_cited_source_files_exist(page):
    paths = re.findall(r"[` ]([\w./-]+\.(?:py|ipynb))\b", PAGES[page].read_text(encoding="utf-8"))
    roots = [ROOT, ROOT / "src" / "vlm_culture"]
    assert [path for path in paths if "/" in path and not any((root / path).exists() for root in roots)] == []


def test_documented_python_names_exist():
    text = PAGES["python"].read_text(encoding="utf-8")
    owners = {"audit": vlm_culture.Audit, "page": vlm_culture.Page, "figures": figures}
    references = [(owners[owner], name) for owner, name in re.findall(r"`(audit|page|figures)\.(\w+)\(", text)]
    for first_cell in re.findall(r"^\| (`.*?) \|", text.partition("## Studies")[0], re.M):
        references += [(measures, name) for name in re.findall(r"`(\w+)", first_cell)]
    for package_name, cells in re.findall(r"^\| `(retrieval|values|probes|mitigation)` \|(.*)", text, re.M):
        package = import_module(f"vlm_culture.studies.{package_name}")
        references += [(package, name) for name in re.findall(r"`([a-z]+_\w+)[`(]", cells)]
    assert references
    assert [f"{owner.__name__}.{name}" for owner, name in references if not hasattr(owner, name)] == []


def test_readme_verdict_counts_match_claims_table(book):
    claims = pd.read_csv(book / "tables" / "claims.csv")
    verdicts = claims["verdict"][claims["paper"].eq("values") & claims["evidence"].str.startswith("measured here")]
    sentence = f'{verdicts.eq("too little data").sum()} of its {len(verdicts)} measured verdicts are "too little data"'
    assert sentence in PAGES["README"].read_text(encoding="utf-8")
