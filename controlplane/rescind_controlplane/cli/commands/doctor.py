"""The command that checks a deployment."""

import asyncio
import math
from typing import Annotated

import typer
from rich.console import Group, RenderableType

from rescind_controlplane.cli.options import Json, NatsUrl, RedisUrl, Replicas, TrustRedis
from rescind_controlplane.cli.render.output import Exit, show, table, text
from rescind_controlplane.doctor.model import CheckOptions, Finding
from rescind_fence.errors import Invalid

app = typer.Typer()

_STYLES = {"ok": "green", "warning": "yellow", "problem": "bold red"}


@app.command(rich_help_panel="Running Rescind")
def doctor(
    redis: RedisUrl,
    nats: NatsUrl,
    replicas: Replicas = None,
    trust_redis: TrustRedis = False,
    lag: Annotated[
        float, typer.Option(min=0, help="Seconds that work may wait for the reconciler or the journal.")
    ] = 10,
    as_json: Json = False,
) -> None:
    """Check a deployment, and say how to fix what is wrong. It changes nothing.

    Give it the same Redis and NATS options as `rescind serve`.
    """
    from rescind_controlplane.doctor.examination import examine

    if math.isnan(lag):
        raise Invalid("--lag must be a number of seconds")
    found = asyncio.run(examine(CheckOptions(redis, nats, replicas, trust_redis, lag)))
    show(found, _report, as_json=as_json)
    raise typer.Exit(Exit.FAILED if any(finding.level == "problem" for finding in found) else Exit.OK)


def _report(found: list[Finding]) -> RenderableType:
    rows: list[tuple[object, ...]] = []
    for finding in found:
        rows.append((finding.check, text(finding.level, _STYLES[finding.level]), finding.detail))
        if finding.fix:
            rows.append(("", "", text(f"Fix: {finding.fix}", "bold")))
    levels = [finding.level for finding in found]
    totals = f"Problems: {levels.count('problem')}. Warnings: {levels.count('warning')}."
    return Group(table(["check", "result", "finding"], rows), text(totals))
