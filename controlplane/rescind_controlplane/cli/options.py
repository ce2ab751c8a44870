"""Arguments and options that several commands take."""

from typing import Annotated, Any

import msgspec
import typer

from rescind_fence.errors import Invalid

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
Limit = Annotated[int, typer.Option(min=1, help="The most to show.")]
Cursor = Annotated[str | None, typer.Option(help="Go on from an earlier page.")]


def parse_json(option: str, text: str | None) -> Any:
    try:
        return None if text is None else msgspec.json.decode(text)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise Invalid(f"{option} is not JSON: {error}") from None
