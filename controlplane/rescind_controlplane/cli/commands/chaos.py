"""`rescind chaos`, which tests the guarantees under injected faults."""

import logging
import secrets
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from msgspec.structs import replace
from rich.console import Group, RenderableType

from rescind_controlplane.cli.commands.processes import fetch_servers
from rescind_controlplane.cli.options import Json
from rescind_controlplane.cli.render.output import Exit, facts, show, text
from rescind_fence import limits
from rescind_fence.errors import Invalid

if TYPE_CHECKING:
    from rescind_controlplane.devtools.chaos.report import Report

app = typer.Typer()


@app.command(rich_help_panel="Running Rescind")
def chaos(
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**48, help="Chooses the workload and faults; random by default.")
    ] = None,
    seconds: Annotated[float, typer.Option(help="How long each run's faults go on, from 1 to 300.")] = 30,
    runs: Annotated[int, typer.Option(min=1, max=10_000, help="How many runs, with consecutive seeds.")] = 1,
    load: Annotated[
        int, typer.Option(min=1, max=100, help="Multiplies each intent's keys and each run's effects.")
    ] = 1,
    topology: Annotated[
        Literal["alone", "plain", "sentinel", "cluster"],
        typer.Option(help="How Redis is deployed. With sentinel or cluster, NATS has three servers."),
    ] = "alone",
    fault: Annotated[
        list[str] | None, typer.Option(metavar="KIND", help="Inject only this kind of fault; repeatable.")
    ] = None,
    keep: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Keep the files of each failed run in here.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Start a temporary local stack, inject random faults, and check that the guarantees held."""
    import uvloop

    from rescind_controlplane.devtools.chaos import report, runner, schedule

    limits.seconds("--seconds", seconds, 1, 300)
    first, done = secrets.randbelow(10**6) if seed is None else seed, []
    try:
        if keep:
            keep.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Invalid(f"--keep needs a folder, and {str(keep)!r} cannot be one: {error.strerror}") from None
    fetch_servers()
    # Treat SIGTERM as Ctrl-C, so that the temporary folder is removed.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    # The runner's own client would log a warning for every fault.
    logging.getLogger("rescind").setLevel(logging.ERROR)
    for each in range(first, first + runs):
        plan = schedule.plan(each, seconds, topology, fault or ())
        print(f"seed {each}: ", end="", file=sys.stderr, flush=True)
        with tempfile.TemporaryDirectory(prefix=f"rescind-chaos-{each}-") as folder:
            run = uvloop.run(runner.run(Path(folder), each, seconds, topology, plan, load))
            if run.violations and keep:
                run = replace(run, kept=str(shutil.copytree(folder, keep / Path(folder).name)))
        figures = f"{run.counts['operations']:,} operations in {run.seconds:g} s"
        print(f"{figures}, {_verdict(run.violations)}", file=sys.stderr, flush=True)
        done.append(run)
    flags = f"--seconds {seconds:g} --topology {topology}" + "".join(f" --fault {f}" for f in fault or ())
    flags += f" --load {load}" if load > 1 else ""
    total = report.of_runs(topology, done)
    show(total, lambda _: _render(total, flags), as_json=as_json)
    raise typer.Exit(Exit.FAILED if total.violations else Exit.OK)


def _render(report: "Report", flags: str) -> RenderableType:
    rows: list[tuple[str, object]] = [("runs", f"{len(report.runs)}, in {report.seconds:g} s")]
    rows += ((name.replace("_", " "), f"{count:,}") for name, count in report.counts.items())
    parts: list[RenderableType] = [facts([*rows, ("faults", _listed(report.faults))])]
    for run in (run for run in report.runs if run.violations):
        parts.append(text(f"Seed {run.seed} failed: rescind chaos --seed {run.seed} {flags}", "bold red"))
        parts += [text(f"Its files are in {run.kept}")] if run.kept else []
        for shown in run.examples:
            parts.append(text(": ".join(filter(None, (shown.guarantee, shown.intent, shown.what))), "bold"))
            parts += map(text, shown.timeline)
    return Group(*parts, text(_verdict(report.violations), "bold red" if report.violations else "bold green"))


def _verdict(violations: dict[str, int]) -> str:
    return f"violations: {_listed(violations)}" if violations else "no violation"


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())
