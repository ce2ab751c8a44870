"""The options of `rescind serve` that turn retention on."""

import re
import tempfile
from pathlib import Path

from rescind_fence.errors import Invalid
from rescind_reconciler.jobs.retention import Retention

_MILLISECONDS = {"s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}
_LONGEST = 10_000 * _MILLISECONDS["d"]


def retention_of(retain: str | None, archive: str | None, role: str) -> Retention | None:
    if retain is None:
        if archive is not None:
            raise Invalid("--archive does nothing without --retain, such as --retain 30d")
        return None
    found = re.fullmatch("([1-9][0-9]{0,9})([smhd])", retain)
    if not found or (after := int(found[1]) * _MILLISECONDS[found[2]]) > _LONGEST:
        raise Invalid(f"--retain must look like 30d, 12h, 5m or 90s, from 1s to 10000d, not {retain!r}")
    if not archive:
        raise Invalid(
            "--retain removes intents, so it needs --archive DIR, or --archive none to keep no copy"
        )
    if role == "gate":
        raise Invalid("--retain is the reconciler's work, and this replica has --role gate")
    return Retention(after, None if archive == "none" else _writable(Path(archive).absolute()))


def _writable(folder: Path) -> Path:
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise Invalid(
            f"--archive must be a folder that can be written to; {folder}: {error.strerror}"
        ) from None
    return folder
