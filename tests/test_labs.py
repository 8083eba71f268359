"""Solves each lab from its blank copy. Checks must accept correct answers, and give each incorrect one its hint."""

import ast
import builtins
import functools
import io
import re
import symtable
import sys
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import nbformat
import numpy as np
import pytest
from conftest import ROOT
from lab_answers import CORRECT_ANSWERS, INCORRECT_ANSWERS

from vlm_culture.exercises import IncorrectAnswerError
from vlm_culture.report import labs
from vlm_culture.report.labs import ANSWER_PLACEHOLDER

SOLUTION_PATHS = {path.stem: path for path in sorted((ROOT / labs.COURSE_PREFIX).glob("*.ipynb"))}
COMMON_NAMES = ["rows", "row", "labels", "label", "scores", "groups", "countries", "images", "model", "name", "p", "i"]
INVALID_ANSWERS = ["None", "...", "''", "'text'", "[]", "{}", "{'a': 1}", "True", "[[1], [2, 3]]"]


def read_code_cells(text):
    return [cell for cell in nbformat.reads(text, 4).cells if cell.cell_type == "code"]


def read_blank_sources(lab):
    return [cell.source for cell in read_code_cells(labs.create_blank_copy(SOLUTION_PATHS[lab]))]


@pytest.fixture(scope="module")
def solve_lab():
    """Return a function that runs a blank lab alone, with its solutions, and returns its namespace, checks and output.

    Before each cell, it rebinds names that students commonly use for loop variables.
    """

    @functools.cache
    def execute_solutions(lab):
        sources, namespace = read_blank_sources(lab), {}
        solution_cells = read_code_cells(SOLUTION_PATHS[lab].read_text(encoding="utf-8"))
        solutions = (cell.source for cell in solution_cells if "solution" in cell.metadata.get("tags", []))
        with redirect_stdout(io.StringIO()) as output:
            for source in sources:
                namespace.update(dict.fromkeys(COMMON_NAMES, object()))
                exec(next(solutions) if source == ANSWER_PLACEHOLDER else source, namespace)
        checks = [sources[index + 1] for index, source in enumerate(sources) if source == ANSWER_PLACEHOLDER]
        return SimpleNamespace(namespace=namespace, checks=checks, output=output.getvalue())

    return execute_solutions


def submit_answer(solve_lab, lab, exercise, source):
    """Run an answer and its check in the lab's namespace, which its functions read, and restore the namespace."""
    solved_lab = solve_lab(lab)
    namespace, original_variables = solved_lab.namespace, dict(solved_lab.namespace)
    try:
        namespace["rng"] = np.random.default_rng(1)
        exec(source, namespace)
        exec(solved_lab.checks[exercise - 1], namespace)
    finally:
        namespace.update(original_variables)


def list_answer_names(check_source):
    """Return the names of the student's variables that a check reads: its positional parameters."""
    return [parameter.arg for parameter in ast.parse(check_source).body[-1].args.args]


def create_cases(answers):
    return [
        pytest.param(lab, *case, id=f"{lab} {case[0]} {''.join(case[2:])}") for lab in answers for case in answers[lab]
    ]


@pytest.mark.parametrize(("lab", "exercise", "source", "hint"), create_cases(INCORRECT_ANSWERS))
def test_incorrect_answer_raises_its_hint(solve_lab, capsys, lab, exercise, source, hint):
    solve_lab(lab)
    capsys.readouterr()
    with pytest.raises(IncorrectAnswerError, match=re.escape(hint)):
        submit_answer(solve_lab, lab, exercise, source)
    assert "Correct" not in capsys.readouterr().out


@pytest.mark.parametrize(("lab", "exercise", "source"), create_cases(CORRECT_ANSWERS))
def test_alternative_correct_answer_is_accepted(solve_lab, capsys, lab, exercise, source):
    solve_lab(lab)
    capsys.readouterr()
    submit_answer(solve_lab, lab, exercise, source)
    assert capsys.readouterr().out.startswith("Correct.")


@pytest.mark.parametrize("lab", SOLUTION_PATHS)
def test_blank_copy_has_every_exercise_and_no_solution(lab):
    text = labs.create_blank_copy(SOLUTION_PATHS[lab])
    exercises = set(range(1, text.count("## Exercise") + 1))
    assert {case[0] for case in INCORRECT_ANSWERS[lab]} == {case[0] for case in CORRECT_ANSWERS[lab]} == exercises
    assert text.count(ANSWER_PLACEHOLDER) == text.count("source_hidden") == len(exercises)
    assert "Instructor" not in text and "<script" not in text


@pytest.mark.parametrize("lab", SOLUTION_PATHS)
def test_checks_pass_when_every_other_global_and_builtin_is_rebound(solve_lab, capsys, lab):
    solved_lab = solve_lab(lab)
    names = [name for name in [*solved_lab.namespace, *dir(builtins)] if not name.startswith("__")]
    for check in solved_lab.checks:
        # The answers' functions keep their own globals, so only the check sees the rebound names.
        namespace = solved_lab.namespace | dict.fromkeys(set(names) - set(list_answer_names(check)), object())
        exec(check, namespace)
        assert capsys.readouterr().out.startswith("Correct.")


@pytest.mark.parametrize("lab", SOLUTION_PATHS)
def test_missing_answer_raises_hint_that_names_it(solve_lab, lab):
    solved_lab = solve_lab(lab)
    for check in solved_lab.checks:
        for name in list_answer_names(check):
            namespace = {key: value for key, value in solved_lab.namespace.items() if key != name}
            with pytest.raises(IncorrectAnswerError, match=f"`{name}` is not defined"):
                exec(check, namespace)


@pytest.mark.parametrize("lab", SOLUTION_PATHS)
def test_invalid_answer_or_return_value_raises_hint(solve_lab, capsys, lab):
    for exercise, check in enumerate(solve_lab(lab).checks, start=1):
        for name in list_answer_names(check):
            for value in [*INVALID_ANSWERS, *(f"lambda *args: {value}" for value in INVALID_ANSWERS)]:
                with pytest.raises(IncorrectAnswerError):
                    submit_answer(solve_lab, lab, exercise, f"{name} = {value}")
                assert "Correct" not in capsys.readouterr().out


@pytest.mark.parametrize("lab", SOLUTION_PATHS)
def test_given_cells_read_no_variable_from_a_solution(lab):
    defined_names = set(dir(builtins))
    for source in read_blank_sources(lab):
        tables = [symtable.symtable(source, "cell", "exec")]
        defined_names |= {symbol.get_name() for symbol in tables[0].get_symbols() if symbol.is_local()}
        while tables:
            table = tables.pop()
            tables += table.get_children()
            read_names = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global()}
            assert read_names <= defined_names, source


@pytest.mark.parametrize("lab", SOLUTION_PATHS)
def test_introduction_names_the_methods(lab):
    assert "**Methods:**" in nbformat.read(SOLUTION_PATHS[lab], 4).cells[0].source


def test_judge_agreement_uses_independent_labels(solve_lab):
    assert 0 < float(re.search(r"kappa is (\S+)\.", solve_lab("3-generators").output)[1]) < 1


def test_debiasing_reduces_bias_and_accuracy(solve_lab):
    solved_lab = solve_lab("5-debiasing")
    before, after, objects_change, places_change = (
        float(re.search(rf"  {label}.*: (\S+)", solved_lab.output)[1])
        for label in ("before", "after", "objects", "places")
    )
    assert after < before / 5
    assert places_change < min(solved_lab.namespace["control_changes"]) < objects_change


def test_labs_command_launches_jupyterlab_and_keeps_existing_files(command, monkeypatch):
    launch_arguments = []
    app = SimpleNamespace(LabApp=SimpleNamespace(launch_instance=launch_arguments.append))
    monkeypatch.setitem(sys.modules, "jupyterlab.labapp", app)
    monkeypatch.setattr(labs, "find_spec", lambda name: True)
    monkeypatch.setenv("JUPYTER_PREFER_ENV_PATH", "0")
    assert command("labs", "--no-open")[0] == 0 and not launch_arguments
    Path("labs/1-scores.ipynb").write_text("my work")
    Path("labs/2-controls.ipynb").unlink()
    assert command("labs")[0] == 0 and launch_arguments == [[str(Path("labs").resolve())]]
    assert [path.stem for path in sorted(Path("labs").iterdir())] == list(SOLUTION_PATHS)
    assert Path("labs/1-scores.ipynb").read_text() == "my work"


def test_labs_command_names_extra_when_jupyterlab_is_missing(command, monkeypatch):
    monkeypatch.setattr(labs, "find_spec", lambda name: None)
    status, _, stderr = command("labs", "mine")
    assert status == 1 and '".[course]"' in stderr and Path("mine/1-scores.ipynb").exists()


def test_blank_copy_downloads_from_file_url(browser):
    tab, browser_errors = browser
    labs.write_downloads(SOLUTION_PATHS.values(), Path("labs"))
    page = Path(labs.COURSE_PREFIX, "page.html").resolve()
    page.parent.mkdir(parents=True)
    for solution in SOLUTION_PATHS.values():
        download_cell = next(
            cell for cell in nbformat.read(solution, 4).cells if "download" in cell.metadata.get("tags", [])
        )
        page.write_text(download_cell.source, encoding="utf-8")
        tab.goto(page.as_uri())
        with tab.expect_download() as download:
            tab.get_by_role("link", name="blank copy").click()
        assert download.value.suggested_filename == solution.name
        assert download.value.path().read_text(encoding="utf-8") == labs.create_blank_copy(solution)
    assert not browser_errors
