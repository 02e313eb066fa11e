"""The command line: parse, call the public API, print."""

import os
import shlex
import shutil
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from fa_torch.errors import Interrupted, RankLost, UserError

app = typer.Typer(
    help="Function approximation in PyTorch: a whole study trains at once.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Config = Annotated[Path, typer.Argument(help="A YAML file that describes the study.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the config.")]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]
Trust = Annotated[bool, typer.Option("--trust", help="Run the code that a run from elsewhere names, now and later.")]


def _beside_python(program: str) -> str:
    """A program of this environment, as the user must type it."""
    own = Path(sys.executable).with_name(program)
    if not own.exists() or shutil.which(program) == str(own):
        return program
    return shlex.quote(os.path.relpath(own) if own.is_relative_to(Path.cwd()) else str(own))


@app.command()
def train(
    config: Config,
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(help="The run folder; by default a new one under runs/.")] = None,
    trust: Trust = False,
) -> None:
    """Train a study, or resume it."""
    from fa_torch import api
    from fa_torch.console import TerminalProgress, show
    from fa_torch.report.elements import read_page

    try:
        with closing(TerminalProgress(_beside_python("tensorboard"))) as terminal:
            run = api.train(config, out, overrides=overrides or (), listener=terminal, trust=trust)
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        raise typer.Exit(128 + stop.number) from None
    if os.environ.get("RANK", "0") == "0":
        show(read_page(run.path))
        page = run.path / "report.html"
        print(f"\nResults: {page if page.exists() else run.path}")
        terminal.opened(run.path)


@app.command()
def predict(
    run: RunFolder,
    table: Annotated[Path, typer.Argument(help="The rows to predict.")],
    out: Annotated[Path | None, typer.Option(help="A CSV file to write; by default, standard output.")] = None,
    trust: Trust = False,
) -> None:
    """Write a table's own columns, then the run's predictions."""
    from fa_torch import api

    count = api.predict(run, table, out or sys.stdout.buffer, trust=trust)
    if out:
        print(f"Wrote {count:,} predictions to {out}")


@app.command()
def init(
    table: Annotated[Path, typer.Argument(help="Your table.")],
    target: Annotated[list[str], typer.Option(help="The column to predict. Repeat it for several.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Keys such as data.missing=-200.")
    ] = None,
) -> None:
    """Print a starter config for a table."""
    from fa_torch import api

    sys.stdout.buffer.write(api.starter_config(table, target, overrides or ()).encode())


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Finished run folders.")],
    out: Annotated[Path | None, typer.Option(help="Where a comparison goes; by default comparison.html.")] = None,
) -> None:
    """Rebuild one run's report, or compare several runs."""
    from fa_torch.console import show
    from fa_torch.report.elements import read_page
    from fa_torch.report.html import write_report
    from fa_torch.study.comparison import compare
    from fa_torch.study.folder import Run

    finished = [Run(run) for run in runs]
    if len(finished) == 1:
        if out:
            raise UserError(f"--out is for a comparison of several runs. One run's page is {runs[0] / 'report.html'}.")
        write_report(read_page(runs[0]), runs[0])
        out = runs[0] / "report.html"
    else:
        out = out or Path("comparison.html")
        show(compare(finished, out.expanduser()))
    print(f"Wrote {out}")


@app.command()
def submit(
    config: Config,
    out: Annotated[Path, typer.Option(help="The run folder, on a file system that the nodes share.")],
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the script, and submit nothing.")] = False,
    trust: Trust = False,
) -> None:
    """Train a study on Slurm, or what is missing of it."""
    from fa_torch import api

    print(api.submit(config, out, overrides=overrides or (), dry_run=dry_run, trust=trust))
    if not dry_run:
        print(f"Progress: {_beside_python('fa-torch')} status {shlex.quote(str(out))}")


@app.command()
def status(run: RunFolder) -> None:
    """Show a run's progress, its failures and where their logs are."""
    from fa_torch.storage.files import interpreting
    from fa_torch.study.status import status

    with interpreting(run):
        print(status(run))


@app.command()
def examples(folder: Annotated[Path, typer.Argument(help="A new folder.")] = Path("configs")) -> None:
    """Copy the example configs to a folder."""
    if folder.exists():
        raise UserError(f"{folder} already exists. Name a new folder.")
    source = Path(__file__).with_name("examples")
    for path in (*source.rglob("*.yaml"), *source.rglob("*.py")):  # Not copytree: an install may be read-only.
        (copy := folder / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    print(f"Try: {_beside_python('fa-torch')} train {shlex.quote(str(folder / 'wdbc_mlp.yaml'))}")


@app.command()
def schema() -> None:
    """Print the JSON Schema of configs, for an editor."""
    from fa_torch.config.reference import json_schema

    print(json_schema(), end="")


def main() -> None:
    try:
        app(prog_name="fa-torch")
    except (UserError, OSError, RankLost) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
