"""The folder that archived intents are written to."""

import asyncio
import hashlib
import os
import re
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO

from rescind_fence.forensics import export


def file_for(tenant: str, intent: str, sequence: int) -> str:
    """With the last event's number, so that a slow replica's older export cannot replace a newer one."""
    return f"{_safe(tenant)}/{_safe(intent)}-{sequence}.jsonl"


async def write(path: Path, parts: AsyncIterator[str]) -> None:
    """On return it is on disk, and has been read back. Otherwise nothing has been left under its name."""
    draft = await asyncio.to_thread(_begin, path.parent)
    try:
        async for part in parts:
            await asyncio.to_thread(draft.write, part)
        await asyncio.to_thread(_finish, draft, path)
    finally:
        await asyncio.to_thread(_discard, draft)


def _safe(name: str) -> str:
    """The digest tells names apart, even where a file system ignores case. The words are for people."""
    words = "-".join(re.findall("[a-z0-9]+", name.lower()))[:40]
    return f"{words}-{hashlib.sha256(name.encode()).hexdigest()[:32]}".lstrip("-")


def _begin(folder: Path) -> IO[str]:
    # Not its parents: if the archive's volume has gone, files must not pile up in its place.
    folder.mkdir(exist_ok=True)
    return tempfile.NamedTemporaryFile("w+", encoding="ascii", dir=folder, suffix=".tmp", delete=False)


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
