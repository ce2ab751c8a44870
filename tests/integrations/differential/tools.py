"""What every tool does, whichever framework or process it is in. It tells the target of all of it."""

import json
import socket
from dataclasses import dataclass

from tests.integrations.differential.conversations import PAUSES
from tests.integrations.differential.values import RESULTS, shown


class SeatTaken(Exception):
    def __init__(self, *, reason):
        super().__init__(reason)


def _with_a_cause(reason):
    error = RuntimeError(reason)
    error.__cause__ = KeyError("seat")
    return error


# An OSError need not be a lost connection.
_CRASHES = ValueError, KeyError, FileNotFoundError, lambda reason: SeatTaken(reason=reason), _with_a_cause


@dataclass(frozen=True)
class Cue:
    """The step that the tools are in."""

    port: int
    # The name under which the target keeps this playing of the conversation.
    account: str
    # Whether these calls pass the gate, where there is one.
    gated: bool
    step: str = ""
    calls: tuple = ()

    def call(self, item):
        return next(call for call in self.calls if call.arguments["item"] == item)

    def tell(self, event, item, value=None):
        row = json.dumps([self.step, item, self.call(item).tool, shown(value, 60), event, self.gated])
        request = {"id": 0, "verb": "write", "intent": self.account, "key": "", "attempt": 1, "call": row}
        with socket.create_connection(("127.0.0.1", self.port), 30) as link, link.makefile("rb") as answers:
            link.sendall(json.dumps(request).encode() + b"\n")
            assert answers.readline()

    def act(self, item, value, signals, image):
        """`signals` are the framework's ways to refuse or pause. A pause that is over does not raise."""
        call, reason = self.call(item), f"{item} is taken at {self.step}"
        try:
            if call.does in signals:
                signals[call.does](reason)
            elif call.does == "crashes":
                raise _CRASHES[int(item.split()[1]) % len(_CRASHES)](reason)
        except Exception:
            kind = "paused" if call.does in PAUSES else "retry" if call.does.endswith("retry") else "failed"
            self.tell(f"{kind} {'after' if call.half_way else 'before'} writing", item, value)
            raise
        self.tell("returned", item, value)
        return image() if call.result == "image" else RESULTS[call.result](self.step, value)


def raising(kind):
    def signal(reason):
        raise kind(reason)

    return signal
