"""What an effect, a probe or a seal found out about an operation."""

from typing import Any

from msgspec import Struct

from rescind_fence import limits
from rescind_fence.errors import Invalid


class _Finding(Struct, frozen=True, tag_field="found", tag=str.lower):
    pass


class Committed(_Finding, frozen=True):
    """The finding that an operation took effect. A later call with the same key is given `result`."""

    result: Any = None


class Absent(_Finding, frozen=True, omit_defaults=True):
    """The finding that the target does not have the operation. From a seal, it also never will."""

    detail: str = ""

    def __repr__(self) -> str:
        return f"Absent(detail={self.detail!r})" if self.detail else "Absent()"


class Pending(_Finding, frozen=True):
    """The finding that the target has started and not finished. `handle` comes back as `op.handle`."""

    handle: Any = None


class Partial(_Finding, frozen=True):
    """The finding that some of the operation was applied, and the rest will not be."""

    detail: str = ""


class Unknown(_Finding, frozen=True):
    """The finding that the target cannot tell for now. The reconciler asks again later."""

    detail: str = ""


class CommittedUnrecorded(_Finding, frozen=True):
    """It happened, but its result was too large or could not be encoded."""

    detail: str = ""


Finding = Committed | Absent | Pending | Partial | Unknown
WireFinding = Finding | CommittedUnrecorded


def recordable(finding: WireFinding) -> WireFinding:
    """Cut a finding down to what can be stored. The fact that it states always survives."""
    if isinstance(finding, Committed):
        try:
            limits.document("the result", finding.result, limits.RESULT_BYTES)
        except Invalid as error:
            return CommittedUnrecorded(str(error))
    elif isinstance(finding, Pending):
        try:
            limits.document("the handle", finding.handle, limits.ARGUMENTS_BYTES)
        except Invalid:
            return Pending()
    else:
        return type(finding)(limits.clip(str(finding.detail)))
    return finding
