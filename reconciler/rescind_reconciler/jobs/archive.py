"""The folder that archived intents are written to."""

import asyncio
import contextlib
import hashlib
import json
import os
import re
import tempfile
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import msgspec

from rescind_fence.forensics import export
from rescind_fence.model.history import Event, EventKind, Source
from rescind_fence.model.intents import Version
from rescind_fence.records import redaction
from rescind_fence.records.ledger import CLEANUP_EPOCH
from rescind_fence.transactions.tombstones import Erased

_ERASED_EVENT = '{"type":"event","kind":"erased"'


def file_for(tenant: str, intent: str, sequence: int) -> str:
    """With the last event's number, so that a slow replica's older export cannot replace a newer one."""
    return f"{_safe(tenant)}/{_safe(intent)}-{sequence}.jsonl"


async def write(path: Path, parts: AsyncIterator[str]) -> None:
    """On return it is on disk, and has been read back. Otherwise nothing has been left under its name."""
    draft = await asyncio.to_thread(_begin, path)
    try:
        async for part in parts:
            await asyncio.to_thread(draft.write, part)
        await asyncio.to_thread(_finish, draft, path)
    finally:
        await asyncio.to_thread(_discard, draft)


def files_of(folder: Path, tenant: str, intents: Sequence[str]) -> dict[str, list[Path]]:
    """By intent. With the drafts and older exports that a replica may have left when it was killed."""
    ids, found = {_safe(id): id for id in intents}, {id: list[Path]() for id in intents}
    with contextlib.suppress(FileNotFoundError), os.scandir(folder / _safe(tenant)) as entries:
        for entry in entries:
            if id := ids.get(entry.name.rpartition("-")[0]):
                found[id].append(Path(entry.path))
    return found


def erase(path: Path, erased: Erased) -> bool:
    """Rewrite an export without its content. Says whether the file is there, and now has none."""
    try:
        if path.suffix == ".tmp":
            # If it is not abandoned, whoever is writing it tries again.
            path.unlink()
            return False
        with path.open(encoding="ascii", errors="replace") as lines:
            if any(line.startswith(_ERASED_EVENT) for line in lines):
                return True
            lines.seek(0)
            export.read(lines, until=0)
            lines.seek(0)
            draft = _begin(path)
            try:
                draft.writelines(map(export.line, _without_content(lines, erased)))
                _finish(draft, path)
            finally:
                _discard(draft)
    except FileNotFoundError:
        return False
    return True


def _without_content(
    lines: Iterable[str], erased: Erased
) -> Iterator[export.Header | Version | Event | export.End]:
    """Of an export that has been checked. A type of line that is not known goes."""
    version, epoch, last = 0, 0, None
    for fields in map(json.loads, filter(str.strip, lines)):
        match fields["type"]:
            case "rescind.history":
                yield msgspec.convert(fields, export.Header)
            case "version":
                version += 1
                yield redaction.record(msgspec.convert(fields, Version))
            case "event":
                yield (last := redaction.exported_event(msgspec.convert(fields, Event)))
                epoch = max(epoch, last.epoch if last.epoch < CLEANUP_EPOCH else 0)
            case "end" if last:
                where, who = (version, version, epoch, ""), (erased.actor, Source.USER, erased.reason)
                yield Event(EventKind.ERASED, last.intent, last.sequence + 1, erased.at, *where, *who, "", {})
                yield export.End(version, fields["events"] + 1)


def _safe(name: str) -> str:
    """The digest tells names apart, even where a file system ignores case. The words are for people."""
    words = "-".join(re.findall("[a-z0-9]+", name.lower()))[:40]
    return f"{words}-{hashlib.sha256(name.encode()).hexdigest()[:32]}".lstrip("-")


def _begin(path: Path) -> IO[str]:
    # Not its parents: if the archive's volume has gone, files must not pile up in its place.
    path.parent.mkdir(exist_ok=True)
    # Named for its intent, so that an erasure can find it.
    prefix = path.name.rpartition("-")[0] + "-"
    return tempfile.NamedTemporaryFile(
        "w+", encoding="ascii", dir=path.parent, prefix=prefix, suffix=".tmp", delete=False
    )


def _finish(draft: IO[str], path: Path) -> None:
    draft.flush()
    os.fsync(draft.fileno())
    draft.seek(0)
    export.read(draft, until=0)
    os.replace(draft.name, path)
    for folder in path.parents[:2]:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _discard(draft: IO[str]) -> None:
    # First, since closing fails on a full disk.
    Path(draft.name).unlink(missing_ok=True)
    draft.close()
