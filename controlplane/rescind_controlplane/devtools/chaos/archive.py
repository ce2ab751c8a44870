"""Reads an archived intent's file, so that the checker can audit it too."""

import re
from pathlib import Path

import msgspec

import rescind
from rescind_controlplane.devtools.chaos.logs import Entry
from rescind_fence.forensics import export
from rescind_fence.forensics.fold import deciding


def read(folder: Path, archived: rescind.Archived) -> tuple[list[rescind.Event], list[Entry]]:
    """Its events, and its operations as a replay of them has it."""
    [name] = re.findall(r" as (\S+\.jsonl)", str(archived))
    lines = (folder / name).read_text().splitlines()
    operations = export.read(lines).fold.operations.values()
    attempts = {op.key: deciding(op.attempts) for op in operations if op.attempts}
    entries = [
        Entry(key, a.admitted.run, a.number, "failed" if a.failed else a.state) for key, a in attempts.items()
    ]
    parts = map(msgspec.json.decode, lines)
    return [msgspec.convert(part, rescind.Event) for part in parts if part["type"] == "event"], entries
