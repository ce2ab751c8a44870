"""Commands that run Rescind itself. Each imports what it needs, so that the others start quickly."""

import gc
import os
import re
import signal
import sys
from collections.abc import Coroutine
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import typer
from rich.console import Group, RenderableType
from rich.segment import Segment, Segments

from rescind._shared.discovery import local_data
from rescind_controlplane.cli.options import Json, NatsUrl, RedisUrl, Replicas, TrustRedis
from rescind_controlplane.cli.render.output import Exit, facts, show, text
from rescind_fence import timestamps
from rescind_fence.errors import Invalid

if TYPE_CHECKING:
    from rescind_controlplane.devtools.local.stack import Addresses

T = TypeVar("T")

app = typer.Typer()
command = app.command(rich_help_panel="Running Rescind")


@command
def dev(
    data: Annotated[
        Path | None, typer.Option(help="Where to keep data; by default RESCIND_DATA, or your data folder.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run Redis, NATS and the control plane on loopback, until stopped. Data is kept between runs."""
    from rescind_controlplane import replica
    from rescind_controlplane.devtools.local import stack

    folder = (data or local_data()).absolute()
    fetch_servers()

    def banner(addresses: "Addresses") -> RenderableType:
        found = folder == local_data().absolute()
        hint = "" if found else ", once RESCIND_DATA names the data folder"
        rows = [("data", folder), ("HTTP", addresses.http), ("tokens", folder / "stack.json")]
        link = f"{addresses.http}/#token={addresses.profiles['admin'].token}"
        example = "rescind create 'Pay for order 881'"
        return Group(
            text("Rescind is ready. Ctrl-C stops it.", "bold green"),
            facts([*rows, ("NATS", addresses.nats.rpartition("@")[2])]),
            text("The console, signed in as admin:"),
            # On a line of its own and never folded, so that it can be clicked or copied.
            Segments([Segment(link), Segment.line()]),
            text(f"The CLI and rescind.connect() will find it{hint}. Try: {example}"),
        )

    async def run() -> None:
        await stack.run(
            folder, lambda addresses: show(addresses, banner, as_json=as_json), replica.stop_on_signals()
        )

    run_loop(run())


@command
def serve(
    redis: RedisUrl,
    nats: NatsUrl,
    role: Annotated[
        Literal["gate", "reconciler", "all"],
        typer.Option(help="Serve requests (gate), do background work, or both."),
    ] = "all",
    http: Annotated[
        str | None,
        typer.Option(
            envvar="RESCIND_HTTP",
            metavar="HOST:PORT",
            help="Serve the API, console, health and metrics here.",
        ),
    ] = None,
    tls_cert: Annotated[
        str | None,
        typer.Option(envvar="RESCIND_TLS_CERT", metavar="FILE", help="Serve HTTPS with this PEM chain."),
    ] = None,
    tls_key: Annotated[
        str | None,
        typer.Option(
            envvar="RESCIND_TLS_KEY", metavar="FILE", help="The certificate's key, if in another file."
        ),
    ] = None,
    public_url: Annotated[
        str | None,
        typer.Option(
            envvar="RESCIND_PUBLIC_URL",
            metavar="URL",
            help="Where people reach the console, for the links in notifications; by default, --http.",
        ),
    ] = None,
    webhook_allow: Annotated[
        list[str] | None,
        typer.Option(
            envvar="RESCIND_WEBHOOK_ALLOW",
            metavar="NETWORK",
            help="Let webhooks be sent to this private network, such as 10.1.0.0/16. Repeatable.",
        ),
    ] = None,
    partitions: Annotated[
        int | None,
        typer.Option(help="How many partitions the store has; fixed at first start, 16 by default."),
    ] = None,
    replicas: Replicas = None,
    trust_redis: TrustRedis = False,
    journal_megabytes: Annotated[int, typer.Option(min=16, help="The journal's size limit, in MiB.")] = 1024,
    journal_days: Annotated[float, typer.Option(min=0.01, max=36500, help="Days of journal to keep.")] = 7,
    retain: Annotated[
        str | None, typer.Option(metavar="30d", help="Archive settled intents this long after they end.")
    ] = None,
    archive: Annotated[
        str | None, typer.Option(metavar="DIR", help="Where --retain writes intents; `none` keeps no copy.")
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=1000, help="Operations to check at once.")] = 32,
    room: Annotated[
        int, typer.Option(min=2, help="Calls of each kind served at once; the rest are told when to retry.")
    ] = 4096,
    limit: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[TARGET=]AT_ONCE/A_SECOND",
            help="Limit the checks sent to a target; 8/100 by default. Repeatable.",
        ),
    ] = None,
    ageing: Annotated[
        float,
        typer.Option(min=0, max=1e7, help="Seconds of waiting that raise a check's priority by one step."),
    ] = 10,
    grace: Annotated[
        float,
        typer.Option(
            min=0, max=3600, help="Seconds that a revoked worker has to report before its target is checked."
        ),
    ] = 1,
    answer_within: Annotated[
        float,
        typer.Option(min=0.1, max=3600, help="Seconds to wait for the answer to a probe, seal or abort."),
    ] = 10,
    patience: Annotated[
        float,
        typer.Option(min=0, max=1e7, help="Seconds before an unresolved operation is left to a person."),
    ] = 600,
    watch: Annotated[
        float, typer.Option(min=0, max=1e7, help="Seconds to keep checking an operation that was not found.")
    ] = 600,
) -> None:
    """Run one replica of the control plane. RESCIND_ROOT_TOKEN, if set, is the first admin's token."""
    from rescind_controlplane import replica
    from rescind_controlplane.cli.inputs.retention import retention_of
    from rescind_controlplane.journal.stream import Bounds
    from rescind_controlplane.transports.http.server import listen, tls_context, url_of
    from rescind_controlplane.webhooks import guard, notifier
    from rescind_reconciler import Limit, Pacing

    limits = {target: Limit(at_once, a_second) for target, at_once, a_second in map(_limit, limit or ())}
    waits = {"grace": grace, "answer_within": answer_within, "patience": patience, "watch": watch}
    milliseconds = {name: timestamps.from_seconds(s) for name, s in (waits | {"ageing": ageing}).items()}
    pacing = Pacing(concurrency, limits.pop("", Limit()), limits, **milliseconds)
    root_token = os.environ.get("RESCIND_ROOT_TOKEN", "").strip() or None
    if (tls_key and not tls_cert) or (tls_cert and not http):
        raise Invalid("--tls-key needs --tls-cert, and --tls-cert needs --http")
    tls = tls_context(tls_cert, tls_key) if tls_cert else None
    webhooks = notifier.Options(guard.networks(webhook_allow or ()), public_url or "")
    listener = listen(http) if http else None
    settings = replica.Settings(
        redis,
        nats,
        root_token,
        role,
        partitions,
        pacing,
        room,
        http=listener,
        http_tls=tls,
        previous_root_token=os.environ.get("RESCIND_PREVIOUS_ROOT_TOKEN", "").strip() or None,
        replicas=replicas,
        trust_redis=trust_redis,
        journal=Bounds(journal_megabytes, journal_days),
        retention=retention_of(retain, archive, role),
        webhooks=webhooks,
    )

    async def until_stopped() -> None:
        stop = replica.stop_on_signals()
        where = f" at {url_of(listener, tls)}" if listener else ""
        print(f"rescind is serving as {role}{where}", flush=True)
        await stop.wait()

    run_loop(replica.serve(settings, until_stopped))


@command
def demo(as_json: Json = False) -> None:
    """Show five stops that race a payment to a local bank, with Rescind and with a plain cancel flag."""
    from rescind_controlplane.cli.render.demo import render
    from rescind_controlplane.devtools.demo.runner import run_demo

    fetch_servers()
    # Treat SIGTERM as Ctrl-C, so that the temporary folders are removed.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    results = run_loop(run_demo(progress=lambda message: print(message, file=sys.stderr, flush=True)))
    show(results, render, as_json=as_json)
    raise typer.Exit(Exit.FAILED if any(result.rescind.mismatches for result in results) else Exit.OK)


def _limit(given: str) -> tuple[str, int, int]:
    if not (found := re.fullmatch(r"(?:(.+)=)?([1-9][0-9]{0,5})/([1-9][0-9]{0,5})", given)):
        raise Invalid(f"--limit must look like 8/100 or bank=2/10, with whole numbers from 1, not {given!r}")
    return found[1] or "", int(found[2]), int(found[3])


def fetch_servers() -> None:
    """Call this before an event loop takes over the signals, so that Ctrl-C interrupts a download."""
    from rescind_controlplane.devtools.local import programs

    for need in (programs.REDIS, programs.NATS):
        programs.find(need)


def run_loop(work: Coroutine[Any, Any, T], service: str = "rescind") -> T:
    import uvloop

    from rescind_controlplane.telemetry import export, logs

    with closing(work), export.traces(service):
        logs.configure()
        # Requests make many short-lived objects and few cycles, so collecting at the default rate is wasted.
        gc.freeze()
        gc.set_threshold(20_000)
        return uvloop.run(work)
