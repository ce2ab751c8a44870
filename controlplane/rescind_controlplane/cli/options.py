"""Arguments and options that several commands take."""

import re
import sys
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import typer

from rescind_controlplane.cli.scope_check import checked_afterwards
from rescind_fence.errors import Invalid
from rescind_fence.limits import PAGE_ITEMS
from rescind_fence.model.intents import Level
from rescind_fence.wire import Page

T = TypeVar("T")

Id = Annotated[str, typer.Argument(metavar="ID", help="The intent's id.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
Reason = Annotated[str, typer.Option("--reason", "-r", help="Why; kept in the history and shown to workers.")]
Scope = Annotated[
    str, typer.Option(help="Only this part of the work, as a path such as a/b.", callback=checked_afterwards)
]
Expected = Annotated[int, typer.Option("--expected-version", help="The version that you mean to change.")]
MaybeExpected = Annotated[
    int | None, typer.Option("--expected-version", help="Refuse unless this is the intent's latest version.")
]
Parameters = Annotated[str | None, typer.Option(help="Structured parameters, as a JSON object.")]
Constraints = Annotated[list[str] | None, typer.Option("--constraint", help="A rule, in words; repeatable.")]
Wait = Annotated[float, typer.Option(min=0, help="Seconds to wait for the receipt to settle.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Count what it would touch, and change nothing.")]
Limit = Annotated[int, typer.Option(min=1, help="The most items to show.")]
Cursor = Annotated[str | None, typer.Option(help="Continue from the cursor that the last page printed.")]
Deadline = Annotated[
    str | None,
    typer.Option(help="When to cancel it: a time such as 2030-01-02T10:00Z, or a wait such as 2h."),
]
Budget = Annotated[
    list[str] | None,
    typer.Option(metavar="POT=AMOUNT", help="An allowance, such as execution=100; repeatable."),
]

Source = Annotated[
    Literal["policy", "external_event", "system"] | None,
    typer.Option("--source", help="What prompted the change. Needs a system or admin token."),
]
Needs = Annotated[
    list[str] | None, typer.Option("--need", help="A label that workers must have; repeatable.")
]
DoneWhen = Annotated[
    list[str] | None, typer.Option(help="A check that must pass to complete it; repeatable.")
]
Ceiling = Annotated[Level | None, typer.Option(help="The highest authority level that its effects may use.")]

Column = Annotated[
    str | None, typer.Option(help="The ids' column: a heading, a number from 1, or 0 for whole lines.")
]
Attested = Annotated[
    str, typer.Argument(metavar="STATE", help="committed, not_committed, partial or compensated.")
]
Checked = Annotated[str, typer.Option("--reason", "-r", help="What you checked at the target.")]

# `rescind doctor` must be given these as `rescind serve` is.
RedisUrl = Annotated[str, typer.Option(envvar="RESCIND_REDIS_URL", help="The URL of Redis 7.0+ or Valkey.")]
NatsUrl = Annotated[str, typer.Option(envvar="RESCIND_NATS_URL", help="NATS 2.9+ URLs, separated by commas.")]
Replicas = Annotated[
    int | None, typer.Option(min=0, help="Redis replicas that must confirm a write; by default, all online.")
]
TrustRedis = Annotated[
    bool, typer.Option("--trust-redis", help="Accept a Redis that may evict or lose what it acknowledged.")
]

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


def parse_time(option: str, given: str | None, direction: int = 1) -> datetime | None:
    """A length of time counts from now, forwards or backwards. A time with no zone is in UTC."""
    if given is None:
        return None
    try:
        if length := re.fullmatch(r"([0-9]{1,6})([smhd])", given):
            return datetime.now(UTC) + direction * timedelta(**{_UNITS[length[2]]: int(length[1])})
        moment = datetime.fromisoformat(given)
    except (ValueError, OverflowError):
        raise Invalid(
            f"{option} must be a time such as 2030-01-02T10:00Z, or a length such as 15m, not {given!r}"
        ) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def parse_budget(given: list[str] | None) -> dict[str, float | None]:
    amounts = {}
    for pot, _, amount in (item.partition("=") for item in given or ()):
        try:
            amounts[pot] = None if amount == "none" else float(amount)
        except ValueError:
            raise Invalid(
                f"a budget must look like execution=100 or execution=none, not {pot}={amount}"
            ) from None
    return amounts


def parse_json(option: str, text: str | None) -> Any:
    try:
        return None if text is None else msgspec.json.decode(text)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise Invalid(f"{option} is not JSON: {error}") from None


def read_file(file: str) -> bytes:
    try:
        return sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    except OSError as error:
        raise Invalid(f"{file} cannot be read: {error.strerror}") from None


def fetch_pages(fetch: Callable[..., Page[T]], limit: int, cursor: str | None) -> Page[T]:
    """Fetch pages until there are `limit` items. A filtered page may be short without being the last."""
    found: list[T] = []
    damaged: list[str] = []
    while True:
        page = fetch(limit=min(limit - len(found), PAGE_ITEMS), cursor=cursor)
        found += page.items
        damaged += page.damaged
        if (cursor := page.cursor) is None or len(found) >= limit:
            return Page(found, cursor, tuple(dict.fromkeys(damaged)))
