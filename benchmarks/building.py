"""A first build, and a rebuild after each kind of edit."""

import nbformat

from benchmarks.common import COMMAND, create_clean_environment, format_comparison, run_command, select_size, time_call
from vlm_culture.resources import DATA_DIRECTORY

PAGE, NOTEBOOK = "book/glossary.md", "notebooks/retrieval/traits.ipynb"


def add_cell(path, cell):
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.append(cell)
    nbformat.write(notebook, path)


def read_outputs(output_directory):
    return {
        path.relative_to(output_directory): path.read_bytes()
        for path in output_directory.glob("[!.]*/**/*")
        if path.is_file()
    }


def run_benchmarks(temporary_directory):
    environment = create_clean_environment(temporary_directory) | {
        "SOURCE_DATE_EPOCH": "1798761600"
    }  # else each PDF holds its own time
    project_directory, output_directory, options = (
        temporary_directory / "mine",
        temporary_directory / "out",
        select_size([], ["--only", "retrieval", "--sample", 70]),
    )
    run_command(COMMAND, "init", project_directory)
    # The shipped book, with what the name 'default' adds to that file.
    extras = select_size("course: true\nslides: true\nscorecard: {probes: []}\n", "")
    (project_directory / "study.yml").write_bytes(
        (DATA_DIRECTORY / "studies" / "default.yml").read_bytes() + extras.encode()
    )

    def time_build():
        return time_call(
            lambda: run_command(
                COMMAND, "build", project_directory / "study.yml", "--out", output_directory, *options, env=environment
            )
        )[0]

    first_seconds, expected = time_build(), read_outputs(output_directory)
    yield "a first `build`, in seconds", f"{first_seconds:.0f}"

    originals = {name: (project_directory / name).read_bytes() for name in (PAGE, NOTEBOOK)}
    edits = {
        "nothing": lambda: None,
        "a Markdown page": lambda: (project_directory / PAGE).write_bytes(originals[PAGE] + b"\nOne more line.\n"),
        "a notebook's prose": lambda: add_cell(
            project_directory / NOTEBOOK, nbformat.v4.new_markdown_cell("One more line.")
        ),
        "a notebook's code": lambda: add_cell(
            project_directory / NOTEBOOK, nbformat.v4.new_code_cell("page.say('One more.')")
        ),
    }
    for name, edit in edits.items():
        edit()
        yield format_comparison(f"`build` with {name} changed, beside the first", time_build(), first_seconds, " s")

    edited = read_outputs(output_directory)
    for name, content in originals.items():
        (project_directory / name).write_bytes(content)
    time_build()
    reverted = read_outputs(output_directory)
    difference_counts = [
        sum(files.get(name) != expected.get(name) for name in files.keys() | expected.keys())
        for files in (edited, reverted)
    ]
    yield (
        "files that differ from the first build's, after those edits; after reverting them",
        f"{difference_counts[0]}; {difference_counts[1]} of {len(expected)}",
    )
