"""Scopes are paths such as `implementation/backend`. The empty path is the whole intent."""

from rescind_fence import limits
from rescind_fence.errors import Invalid

ROOT = ""


def check(scope: str) -> None:
    if scope == ROOT:
        return
    segments = scope.split("/")
    if len(segments) > limits.SCOPE_DEPTH:
        raise Invalid(f"scope is {len(segments)} levels deep; the limit is {limits.SCOPE_DEPTH}")
    if "" in segments:
        raise Invalid(
            f"scope {scope[:80]!r} has an empty segment; write it as 'a/b', with no slash at the ends"
        )
    for segment in segments:
        limits.name("scope segment", segment)


def path(scope: str) -> list[str]:
    """The scope and everything above it, from the root down."""
    if scope == ROOT:
        return [ROOT]
    segments = scope.split("/")
    return ["/".join(segments[:depth]) for depth in range(len(segments) + 1)]


def covers(outer: str, inner: str) -> bool:
    return outer in (ROOT, inner) or inner.startswith(outer + "/")


def overlap(one: str, other: str) -> str | None:
    """The scope that both cover, if there is one."""
    if covers(one, other):
        return other
    return one if covers(other, one) else None


def join(outer: str, inner: str) -> str:
    return f"{outer}/{inner}" if outer and inner else outer or inner
