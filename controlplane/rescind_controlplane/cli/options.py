"""Arguments and options that several commands take."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec
import typer

from rescind_fence.errors import Invalid
from rescind_fence.limits import PAGE_ITEMS
from rescind_fence.wire import Page

T = TypeVar("T")

Id = Annotated[str, typer.Argument(metavar="ID", help="The intent's id.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
Reason = Annotated[str, typer.Option("--reason", "-r", help="Why; kept in the history and shown to workers.")]
Scope = Annotated[str, typer.Option(help="Only this part of the work, as a path such as a/b.")]
Expected = Annotated[int, typer.Option("--expected-version", help="The version that you mean to change.")]
MaybeExpected = Annotated[
    int | None, typer.Option("--expected-version", help="Refuse if this is not the latest.")
]
Parameters = Annotated[str | None, typer.Option(help="Structured parameters, as a JSON object.")]
Constraints = Annotated[list[str] | None, typer.Option("--constraint", help="May be repeated.")]
Wait = Annotated[float, typer.Option(min=0, help="Seconds to wait for the receipt to settle.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Count what it would touch, and change nothing.")]
Limit = Annotated[int, typer.Option(min=1, help="The most to show.")]
Cursor = Annotated[str | None, typer.Option(help="Go on from an earlier page.")]


def parse_json(option: str, text: str | None) -> Any:
    try:
        return None if text is None else msgspec.json.decode(text)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise Invalid(f"{option} is not JSON: {error}") from None


def fill(fetch: Callable[[int, str | None], Page[T]], limit: int, cursor: str | None) -> Page[T]:
    """Honour `--limit` and `--cursor` over a listing whose filtered pages may come back short."""
    found: list[T] = []
    while True:
        page = fetch(min(limit - len(found), PAGE_ITEMS), cursor)
        found += page.items
        if (cursor := page.cursor) is None or len(found) >= limit:
            return Page(found, cursor)
