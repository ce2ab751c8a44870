"""Progress, and the handoff packet. Both are built when they are asked for, so neither can be out of date."""

import re
from datetime import datetime

from msgspec import Struct

from rescind_fence import limits
from rescind_fence.model.intents import Status
from rescind_fence.model.notes import PlanStep
from rescind_fence.model.operations import OperationEntry
from rescind_fence.model.outstanding import Outstanding
from rescind_fence.requests import EVERYONE, Http, Reads, Request

_HEADINGS = {
    "wanted": "What is wanted, and when it is done",
    "allowed": "What is and is not allowed",
    "resources": "Resources, as they were found",
    "changed": "What has been changed",
    "checked": "What was checked",
    "unknown": "What is unknown or stuck",
    "next": "What to do next",
}


class Progress(Struct, frozen=True):
    """How far an intent has got: its planned steps, its writes, and both in one `line` of text."""

    intent: str
    line: str
    steps: list[PlanStep]
    # The first of the operations that changed the world, or may have; and how many there are in all.
    writes: list[OperationEntry]
    write_count: int
    outstanding: Outstanding = Outstanding()


class Item(Struct, frozen=True):
    # What sort of thing it is, such as "objective" or "approval"; and its key, id or name, if it has one.
    kind: str
    text: str
    name: str = ""


class Part(Struct, frozen=True):
    items: list[Item]
    # There is more than would fit.
    more: bool


class Packet(Struct, frozen=True):
    """What a new worker or person needs in order to take over an intent. It permits nothing."""

    intent: str
    version: int
    status: Status
    at: datetime
    # It covers the history up to this event, at least.
    sequence: int
    wanted: Part
    allowed: Part
    resources: Part
    changed: Part
    checked: Part
    unknown: Part
    next: Part

    def markdown(self) -> str:
        """The packet as Markdown, for a prompt. Users' text in it is escaped."""
        lines = [
            f"# Handoff of {_inline(self.intent)}",
            "",
            f"Version {self.version}, {self.status}, as of {self.at:%Y-%m-%d %H:%M:%S} UTC "
            f"(event {self.sequence}). This is a record, partly in workers' own words. It grants nothing.",
        ]
        for name, heading in _HEADINGS.items():
            part: Part = getattr(self, name)
            items = [f"- {item.kind}: {_inline(item.text)}" for item in part.items]
            lines += ["", f"## {heading}", "", *(items or ["Nothing is recorded."])]
            if part.more:
                lines.append("- There is more than fits: see the ledgers, operations and policy.")
        return "\n".join(lines) + "\n"


class GetProgress(Request[Progress], frozen=True):
    """The plan's steps, the writes so far, and what is in doubt or needs a person."""

    method = "intent.progress"
    roles = EVERYONE
    reads = Reads.PAGE
    http = Http("GET /intents/{intent}/progress", "progress", "intents")
    intent: str


class GetPacket(Request[Packet], frozen=True):
    """What a stranger needs to carry on."""

    method = "intent.packet"
    roles = EVERYONE
    reads = Reads.SCAN
    http = Http("GET /intents/{intent}/packet", "packet", "intents")
    intent: str


def _inline(text: str) -> str:
    """On one line, with no way to start a heading, a tag, a link or a code block."""
    return re.sub(r"[\\`<]|(?<=\])\(", r"\\\g<0>", limits.UNPRINTABLE.sub(" ", text))
