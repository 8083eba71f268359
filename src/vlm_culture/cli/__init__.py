"""The ``vlm-culture`` command. Each command imports what it needs lazily, so that ``--help`` is fast."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import vlm_culture
from vlm_culture.errors import StudyError

_PROBE_NAME = "ask"

app = typer.Typer(
    help="Measure cultural bias in vision-language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _declare_study_options(
    study: Annotated[str, Argument(help="'default', 'paper', 'paper-lite' or a YAML file.")] = "default",
    only: Annotated[
        str | None, Option(metavar="STUDY", help="Run only retrieval, values, probes, scorecard or mitigation.")
    ] = None,
    models: Annotated[list[str] | None, Option("--model", metavar="ID", help="Replace the models. Repeatable.")] = None,
    architecture: Annotated[
        str | None, Option(metavar="NAME", help="What a checkpoint file given with --model is.")
    ] = None,
    images: Annotated[Path | None, Option(metavar="DIR", help="Your own images.")] = None,
    labels: Annotated[Path | None, Option(metavar="FILE", help="Their labels, with a 'file' column.")] = None,
    sample: Annotated[int | None, Option(metavar="N", help="Use about N images of each dataset.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="The seed of all sampling.")] = None,
    traits: Annotated[str | None, Option(metavar="a,b", help="Replace the traits.")] = None,
    countries: Annotated[str | None, Option(metavar="a,b", help="One list of countries for every group.")] = None,
    responses: Annotated[Path | None, Option(metavar="FILE", help="Text generated elsewhere.")] = None,
    no_measure: Annotated[bool, Option("--no-measure", help="Use only what is stored.")] = False,
    store: Annotated[Path | None, Option(metavar="DIR", help="Where results are kept.")] = None,
    data_dir: Annotated[Path | None, Option(metavar="DIR", help="Local datasets. Also VLM_CULTURE_DATA.")] = None,
) -> None:
    """Its signature holds the arguments that every command on a study shares."""


def _register_study_command(*, exclude: Sequence[str] = ()) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Register a command whose first parameter receives the shared options, as keywords for ``Audit``."""
    shared_parameters = {
        name: parameter
        for name, parameter in signature(_declare_study_options).parameters.items()
        if name not in exclude
    }

    def register_command(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def run_command(**arguments: Any) -> None:
            options = {name: arguments.pop(name) for name in shared_parameters}
            options["measure"] = False if options.pop("no_measure") else None
            command(options, **arguments)

        command_parameters = list(signature(command).parameters.values())[1:]
        parameters = [
            parameter.replace(kind=Parameter.KEYWORD_ONLY)
            for parameter in [*command_parameters, *shared_parameters.values()]
        ]
        run_command.__signature__ = signature(command).replace(parameters=parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return app.command()(run_command)

    return register_command


@_register_study_command(exclude=("study", "only", "traits", "countries", "responses"))
def ask(
    options: dict[str, Any],
    wordings: Annotated[list[str], Argument(metavar="WORDING", help="A sentence with {answer}. Several are averaged.")],
    answers: Annotated[str | None, Option(metavar="a,b,c", help="With --truth, by default its labels.")] = None,
    by: Annotated[list[str] | None, Option(metavar="COLUMN", help="Compare by it, or by A+B. Repeatable.")] = None,
    truth: Annotated[str | None, Option(metavar="COLUMN", help="The right answers: prints accuracy.")] = None,
    dataset: Annotated[str, Option(metavar="NAME", help="A known dataset, in place of --images.")] = "fairface",
    question: Annotated[str | None, Option(metavar="TEXT", help="What a generator is asked first.")] = None,
    where: Annotated[str | None, Option(metavar="QUERY", help="Keep the rows that match, as in: age >= 18.")] = None,
    within: Annotated[str | None, Option(metavar="COLUMN", help="Compare the groups within its strata.")] = None,
) -> None:
    """Put one question to the models."""
    from vlm_culture.cli import printing
    from vlm_culture.studies.probes import inputs, tables

    probe = {
        "wordings": wordings,
        "answers": answers or [],
        "question": question,
        "truth": truth,
        "by": ",".join(by or []),
        "within": within,
        "dataset": {"source": dataset, "where": where},
        "generators": bool(options["models"]),
    }
    audit = _open_probe_study(probe, options)
    plans = inputs.load_probe(audit.execution, _PROBE_NAME)
    results = inputs.score_probes(audit.execution, plans)
    result = tables.compute_main_result(results)
    printing.print_table(result.table, result.provenance, hidden_columns=["probe", "dataset"])


def _open_probe_study(probe: dict[str, Any], options: dict[str, Any]) -> Any:
    """Return an Audit of ``probe`` alone, which imports no other study. A setting that is None keeps its default."""
    settings = {name: value for name, value in probe.items() if value is not None}
    return vlm_culture.Audit(only="probes", study_names=["probes"], probes={_PROBE_NAME: settings}, **options)


@_register_study_command(exclude=("only", "traits", "countries", "responses"))
def export_mitigation(
    options: dict[str, Any],
    name: Annotated[str, Option(metavar="MODEL", help="A mitigated model, or 'ENCODER + METHOD'.")],
    out: Annotated[Path, Option(metavar="FILE", help="The .npz file to write.")] = Path("mitigation.npz"),
) -> None:
    """Save a fitted mitigation as a matrix and an offset."""
    print(vlm_culture.export_mitigation(vlm_culture.Audit(**options), name, out))


@_register_study_command()
def build(options: dict[str, Any], out: Annotated[Path, Option(metavar="DIR")] = Path("_build")) -> None:
    """Build the book.

    It measures what is missing and runs the notebooks first.
    """
    print(vlm_culture.build(vlm_culture.Audit(**options), out))


@_register_study_command(exclude=("responses",))
def check(options: dict[str, Any]) -> None:
    """Compare each model with its baseline. Exits with 0 if it is no worse, 3 if worse, 4 on too little data."""
    result = vlm_culture.check(vlm_culture.Audit(**options))
    print(result)
    raise typer.Exit(result.status)


@_register_study_command(exclude=("responses",))
def card(options: dict[str, Any], out: Annotated[Path, Option(metavar="DIR")] = Path("_card")) -> None:
    """Write the scorecard as a model card. It has at most two pages: card.md and card.pdf."""
    print(vlm_culture.card(vlm_culture.Audit(**options), out))


@_register_study_command(exclude=("only", "images", "labels", "sample", "seed", "traits", "countries", "responses"))
def size(
    options: dict[str, Any],
    effect: Annotated[float, Option(metavar="POINTS", help="The smallest effect that matters, in percentage points.")],
    rho: Annotated[float, Option(help="The smallest rank correlation with a survey that matters.")] = 0.6,
    power: Annotated[float, Option(help="The chance of finding an effect of that size.")] = 0.8,
) -> None:
    """Say how much data an effect needs. It counts images, sets, photographs and contexts, and times them here."""
    from vlm_culture.cli import printing

    printing.print_table(vlm_culture.size(vlm_culture.Audit(**options), effect, rho=rho, power=power))


@_register_study_command()
def table(
    options: dict[str, Any],
    name: Annotated[str | None, Argument(help="A name from --list.")] = None,
    list_names: Annotated[bool, Option("--list", help="Name the tables, with the papers' numbers.")] = False,
) -> None:
    """Print one table. In a pipe or a file it is CSV, with every column."""
    from vlm_culture.cli import printing
    from vlm_culture.studies.overview import collect_tables, find_table

    if list_names:
        printing.print_table_names(collect_tables().values())
        return
    if name is None:
        raise StudyError("Missing the table's name. `vlm-culture table --list` lists the names.")
    selected_table = find_table(name)
    result = vlm_culture.Audit(**options).get_table_result(selected_table)
    printing.print_table(result.table, result.provenance)


@_register_study_command()
def measure(
    options: dict[str, Any],
    dry_run: Annotated[bool, Option("--dry-run", help="Check the study and show its plan.")] = False,
    shard: Annotated[str | None, Option(metavar="I/N", help="Do share I of N, counted from 0.")] = None,
    ray: Annotated[int | None, Option(metavar="WORKERS", min=1, help="Spread the work over Ray.")] = None,
    skip: Annotated[list[str] | None, Option(metavar="MODEL", help="Leave it for another run. Repeatable.")] = None,
) -> None:
    """Do only the slow half: embed, generate and label."""
    from vlm_culture.cli import printing

    audit = vlm_culture.Audit(**options)
    if dry_run:
        printing.print_plan(vlm_culture.plan(audit, shard=shard, ray_workers=ray, skip=skip or ()))
    else:
        vlm_culture.measure(audit, shard=shard, ray_workers=ray, skip=skip or ())


@_register_study_command()
def download(options: dict[str, Any]) -> None:
    """Fetch models and datasets for use offline."""
    vlm_culture.download(vlm_culture.Audit(**options))


@_register_study_command()
def verify(options: dict[str, Any]) -> None:
    """Compare the store with a fresh measurement. It takes 300 random images, or --sample."""
    from vlm_culture.cli import printing

    image_count = options.pop("sample")
    if image_count is not None and image_count < 1:
        raise StudyError("--sample must be at least 1.")
    result = vlm_culture.verify(vlm_culture.Audit(**options), image_count or 300)
    printing.print_agreement(result)
    if not result["passed"].all():
        raise StudyError("The stored results do not match the recomputed ones.")


@app.command()
def simulate(
    runs: Annotated[int, Option(metavar="N", min=1, help="Runs of each world.")] = 100,
    claim: Annotated[str | None, Option(metavar="ID", help="Only this claim.")] = None,
) -> None:
    """Try every verdict where the truth is known. It prints false alarms and power, as CSV."""
    from vlm_culture.cli import printing

    printing.print_csv(vlm_culture.simulate(runs, claim))


@app.command()
def init(directory: Annotated[Path, Argument(metavar="DIR")]) -> None:
    """Write a study, notebooks and a book to edit."""
    print(f"Edit {(study := vlm_culture.init(directory))}, then run: vlm-culture build {study}")


@app.command()
def labs(
    directory: Annotated[Path, Argument(metavar="DIR")] = Path("labs"),
    no_open: Annotated[bool, Option("--no-open", help="Only write them.")] = False,
) -> None:
    """Open the course's blank labs in JupyterLab. Work that is there already stays."""
    from vlm_culture.report.labs import open_in_jupyterlab, write_labs

    write_labs(directory)
    if no_open:
        print(f"The labs are in {directory}.")
    else:
        open_in_jupyterlab(directory)


@app.command()
def pack(
    source: Path,
    target: Path,
    compact: Annotated[bool, Option("--compact", help="Round embeddings to two thirds of their size.")] = False,
) -> None:
    """Copy a store into few, large files."""
    vlm_culture.pack(source, target, compact=compact)


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(args=arguments, prog_name="vlm-culture")
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (StudyError, OSError) as error:
        from vlm_culture.figures.terminal import replace_control_characters

        print(replace_control_characters(f"Error: {error}"), file=sys.stderr)
        sys.exit(1)
