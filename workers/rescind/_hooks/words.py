"""What a coding agent's model is told in the place of a call that may not run."""

import json
import shlex
from typing import Any

import msgspec

from rescind._errors import Ambiguous, Refused
from rescind.tools import ToolGate
from rescind_fence.errors import Invalid, RescindError
from rescind_fence.model.intents import Intent
from rescind_fence.model.refusals import ReasonCode

_NOT_RUN = "This call was not run."


def new_objective(intent: Intent, *, refused: bool) -> str:
    parts = "objective", "version", "parameters", "constraints", "done_when", "reason"
    return _text(
        {"status": "refused" if refused else "changed"}
        | {"happened": f"The objective has changed. {_NOT_RUN if refused else ''}".strip()}
        | {part: value for part in parts if (value := getattr(intent, part))}
        | {"next": "Drop the old plan. Plan again for this objective, allowing for what is done, and go on."}
    )


def refusal(gate: ToolGate, error: RescindError) -> str:
    words = gate.explain(error)
    if isinstance(error, Ambiguous):
        words["happened"] = f"{_NOT_RUN} The same call was started earlier, and MAY HAVE TAKEN EFFECT."
        words["next"] = f"Find out what it did, and tell the user. {_settle(gate, error.key)}"
    elif isinstance(error, Refused) and error.decision.reason_code == ReasonCode.PREDECESSOR_UNRESOLVED:
        words["next"] += f" If the earlier call was interrupted, tell the user. {_settle(gate, 'KEY')}"
    elif isinstance(error, Invalid):
        words["next"] = "Correct the call, and make it again."
    return _text(words)


def already_done(result: Any) -> str:
    happened = f"{_NOT_RUN} It has taken effect already."
    return _text({"status": "done", "happened": happened, "result": result, "next": "Do not repeat it."})


def _settle(gate: ToolGate, key: str) -> str:
    command = shlex.join(["rescind", "resolve", gate.intent.id, key])
    return f"The user can settle it with `{command} STATE`, where STATE is committed or not_committed."


def _text(words: dict[str, Any]) -> str:
    return "Rescind: " + json.dumps(msgspec.to_builtins(words), ensure_ascii=False)
