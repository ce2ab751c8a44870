"""Commands that change an intent's course, or say how it ended."""

import time
from typing import Annotated, Literal, cast

import typer

from rescind import Blocker, Interpreter, Invalid, Progress, RescindError
from rescind._effects.invoke import describe
from rescind._run.changes import Changes
from rescind.blocking import connect
from rescind_controlplane.cli import options as opt
from rescind_controlplane.cli.inputs.loading import load
from rescind_controlplane.cli.render import inbox, intents, steering
from rescind_controlplane.cli.render.output import Exit, show

app = typer.Typer()
command = app.command(rich_help_panel="Steering")

Evidence = Annotated[str, typer.Option("--reason", "-r", help="The evidence for this; kept in the history.")]
Tried = Annotated[list[str] | None, typer.Option(help="What was tried; may be repeated.")]
Texts = Annotated[list[str] | None, typer.Option(help="The text of a constraint; repeatable.")]

_POLL_SECONDS = 0.1


@command
def amend(
    id: opt.Id,
    expected_version: Annotated[
        int | None, typer.Option(help="The version to change; required unless --dry-run.")
    ] = None,
    objective: Annotated[str | None, typer.Option(help="The new objective, in words.")] = None,
    parameters: Annotated[str | None, typer.Option(help="JSON to merge in; null removes a key.")] = None,
    add_constraint: Texts = None,
    remove_constraint: Texts = None,
    ceiling: opt.Ceiling = None,
    deadline: opt.Deadline = None,
    needs: opt.Needs = None,
    done_when: opt.DoneWhen = None,
    scope: opt.Scope = "",
    reason: opt.Reason = "",
    source: opt.Source = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would stop, stay and lapse.")] = False,
    wait: Annotated[float, typer.Option(min=0, help="Seconds to wait for a run of the new version.")] = 0,
    as_json: opt.Json = False,
) -> None:
    """Patch an intent. What is not mentioned is kept; `none` clears the deadline, needs or checks."""
    given = {
        "objective": objective,
        "parameters": opt.parse_json("--parameters", parameters),
        "add_constraints": add_constraint,
        "remove_constraints": remove_constraint,
        "ceiling": ceiling,
        "needs": () if needs == ["none"] else needs,
        "done_when": () if done_when == ["none"] else done_when,
    }
    changes = cast(Changes, {name: value for name, value in given.items() if value is not None})
    if deadline is not None:
        changes["deadline"] = None if deadline == "none" else opt.parse_time("--deadline", deadline)
    with connect() as client:
        if dry_run:
            return show(client.preview_amend(id, scope=scope, **changes), steering.forecast, as_json=as_json)
        if expected_version is None:
            raise Invalid("--expected-version is required, so that nobody's change is overwritten unseen")
        made = client.amend(
            id, expected_version=expected_version, scope=scope, reason=reason, source=source, **changes
        )
        give_up = time.monotonic() + wait
        while not made.taken_up and made.version == made.latest_version and time.monotonic() < give_up:
            time.sleep(_POLL_SECONDS)
            made = client.get(id, made.version)
    show(made, intents.intent, as_json=as_json)
    raise typer.Exit(Exit.UNSETTLED if wait and not made.taken_up else Exit.OK)


@command
def diff(
    id: opt.Id,
    old: Annotated[
        int | None, typer.Argument(help="The earlier version; by default the one before NEW.")
    ] = None,
    new: Annotated[int | None, typer.Argument(help="The later version; by default the latest.")] = None,
    as_json: opt.Json = False,
) -> None:
    """Show how two versions differ."""
    with connect() as client:
        show(client.diff(id, old, new), steering.difference, as_json=as_json)


@command
def tell(
    id: opt.Id,
    words: Annotated[str, typer.Argument(help="Your message, such as 'no, staging'.")],
    model: Annotated[
        str | None, typer.Option(envvar="RESCIND_MODEL", help="The pydantic-ai model that interprets it.")
    ] = None,
    interpreter: Annotated[
        str | None, typer.Option(metavar="MODULE:NAME", help="Your own function, in place of a model.")
    ] = None,
    scope: opt.Scope = "",
    as_json: opt.Json = False,
) -> None:
    """Have a model turn a message into a proposed change, or a progress report. It changes nothing."""
    reader = _interpreter(model, interpreter)
    with connect() as client:
        try:
            told = client.tell(id, words, reader, scope=scope)
        except RescindError:
            raise
        except Exception as error:
            raise RescindError(f"the interpreter failed, and nothing was filed: {describe(error)}") from None
    if isinstance(told, Progress):
        show(told, steering.progress, as_json=as_json)
    else:
        show(told, inbox.request, as_json=as_json)


@command
def complete(
    id: opt.Id,
    reason: opt.Reason = "",
    needs: Annotated[str | None, typer.Option(help="A step that is left for someone else.")] = None,
    owner: Annotated[str | None, typer.Option(help="Who must take the step in --needs.")] = None,
    expected_version: opt.MaybeExpected = None,
    source: opt.Source = None,
    as_json: opt.Json = False,
) -> None:
    """Declare an intent achieved, and fence whatever is still running."""
    with connect() as client:
        ended = client.complete(
            id, reason=reason, needs=needs, owner=owner, expected_version=expected_version, source=source
        )
    show(ended, intents.intent, as_json=as_json)


@command
def end(
    id: opt.Id,
    how: Annotated[
        Literal["already_satisfied", "unachievable"],
        typer.Argument(help="Whether it was already done, or cannot be."),
    ],
    reason: Evidence,
    tried: Tried = None,
    expected_version: opt.MaybeExpected = None,
    source: opt.Source = None,
    as_json: opt.Json = False,
) -> None:
    """Stop the work as a cancel would, and say why. `rescind receipt` has what it had done."""
    with connect() as client:
        ended = client.end(
            id, how, reason=reason, tried=tried or (), expected_version=expected_version, source=source
        )
    show(ended, intents.intent, as_json=as_json)


@command
def block(
    id: opt.Id,
    blocker: Annotated[Blocker, typer.Argument(help="What kind of thing is in the way.")],
    reason: Evidence,
    needs: Annotated[str, typer.Option(help="What would unblock the work.")],
    tried: Tried = None,
    scope: opt.Scope = "",
    source: opt.Source = None,
    as_json: opt.Json = False,
) -> None:
    """Halt the work on a named condition, until it is resumed or amended."""
    with connect() as client:
        blocked = client.block(
            id, blocker, reason=reason, needs=needs, tried=tried or (), scope=scope, source=source
        )
    show(blocked, intents.intent, as_json=as_json)


def _interpreter(model: str | None, own: str | None) -> Interpreter:
    if own is not None:
        if not callable(found := load(own, "interpreter")):
            raise Invalid(f"{own} is not a function of the words and the intent")
        return found
    if model is None:
        raise Invalid("say what is to read the words: --model, or --interpreter MODULE:NAME")
    try:
        from rescind.integrations import pydantic_ai

        return pydantic_ai.Interpreter(model)
    except ImportError as error:
        raise Invalid(
            f"--model needs `pip install '.[pydantic-ai]'` and its provider's package: {error}"
        ) from None
    except RuntimeError as error:
        raise Invalid(f"the model {model!r} cannot be used: {error}") from None
