"""Encoding results and handles. An operation is recorded as committed even if its result cannot be stored."""

from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from rescind._values import equality, large, secrets, stored
from rescind._values.annotations import Options
from rescind._values.encoding import Encoder
from rescind._values.shapes import JSON, Shape, Unfit
from rescind_fence import limits
from rescind_fence.errors import Invalid
from rescind_fence.model import findings
from rescind_fence.model.checkpoints import Stamped


def encode_result(value: Any, among: Options | None, hide: Collection[str] = ()) -> stored.Encoded:
    """Without `among`, JSON will be read as the effect's annotation says, as suits what a probe found."""
    if isinstance(value, stored.Encoded):
        return value
    encoded = stored.encode(Encoder(hide), value, "the result")
    if among is None or encoded.shape is JSON:
        return encoded if among is None else stored.pinned(encoded, among)
    try:
        back = stored.load(encoded, among)
    except Unfit:
        # Reading it will say so, unless a later deploy has named its class by then.
        return encoded
    try:
        equality.require_same(value, back)
    except Unfit as unfit:
        why = f"has a part that is not stored exactly: {unfit.text}"
        return stored.Encoded(encoded.view, Shape("inexact", why, (encoded.shape,)))
    return encoded


def encode_tool_result(value: Any, hide: Collection[str]) -> stored.Encoded:
    encoded = stored.encode(Encoder(hide, None, limits.RESULT_BYTES), value, "the result", strict=False)
    return large.fitted(encoded, limits.RESULT_BYTES, preview=not hide)


def for_the_ledger(
    finding: findings.Finding,
    among: Options | None = None,
    hide: Collection[str] = (),
    *,
    of_tool: bool = False,
) -> findings.WireFinding:
    """`hide` has the call's secrets, which its target may have repeated."""
    try:
        if isinstance(finding, findings.Committed):
            value = finding.result
            encoded = encode_tool_result(value, hide) if of_tool else encode_result(value, among, hide)
            finding = findings.Committed(encoded.stored)
        elif isinstance(finding, findings.Pending):
            finding = findings.Pending(stored.encode(Encoder(hide), finding.handle, "the handle").stored)
        else:
            finding = replace(finding, detail=secrets.redact(str(finding.detail), hide))
    except Invalid as error:
        why = secrets.redact(str(error), hide)
        return (
            findings.Pending()
            if isinstance(finding, findings.Pending)
            else findings.recordable(findings.CommittedUnrecorded(why))
        )
    return findings.recordable(finding)


def restored(stamped: Stamped, annotation: Any = None) -> Stamped:
    if stamped.exact is None and annotation is None:
        return stamped
    what = f"the {stamped.kind} {stamped.name!r}"
    value = stored.restore(what, stored.Encoded.read(stamped.value, stamped.exact), annotation)
    return replace(stamped, value=value, exact=None)
