"""Pushing a branch as an effect that can be sealed.

Each idempotency key has one marker ref on the remote. An attempt moves it in the same atomic push as the
branch, and a seal moves it alone. Both name the value that they read, so whichever comes second is refused.
"""

import hashlib
import os
import re
import secrets
import shutil
from pathlib import Path
from typing import Any

import msgspec

from rescind._effects.effect import Call, Effect, Operation, effect
from rescind._errors import NotCommitted
from rescind.targets.git._remote import GitFailed, Move, Rejected, Remote
from rescind_fence.errors import Invalid
from rescind_fence.model.findings import Absent, Committed, Finding

__all__ = ["ABSENT", "push_effect"]

# The state of a branch that does not exist.
ABSENT = "absent"

_OBJECT_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
# What git-check-ref-format(1) forbids. In a refspec, several of these would mean something else.
_NOT_IN_A_REF = re.compile(r"[\x00-\x20\x7f~^:?*\[\\]|\.\.|@\{|//|/\.|\.lock(/|$)|[/.]$")


class _Marker(msgspec.Struct, frozen=True):
    intent: str
    # The attempt that pushed, or the last that is shut out. It never falls.
    attempt: int
    # None in a seal.
    pushed: str | None = None
    # In a push: the seal that it replaced. What that shut out cannot claim it, whichever intent made it.
    sealed_through: int = 0
    # Git skips the lease on a ref that already has the value being pushed, so no two markers may be equal.
    nonce: str = msgspec.field(default_factory=lambda: secrets.token_hex(16))

    def result_for(self, op: Operation) -> str | None:
        # A retry's push is not this attempt's. Claiming it would overturn a receipt that was true.
        retried = self.intent == op.intent and self.attempt > op.attempt
        return None if retried or op.attempt <= self.sealed_through else self.pushed


class _Push(Effect[..., str]):
    def __call__(self, branch: str, commit: str) -> Call[str]:
        _require_fitting(branch, commit)
        return super().__call__(branch, commit)


def push_effect(
    repository: str | os.PathLike[str],
    remote: str = "origin",
    *,
    force: bool = False,
    markers: str = "refs/rescind",
    **options: Any,
) -> Effect[..., str]:
    """Make an effect `push(branch, commit)`, from a local `repository` to the name or URL of a `remote`.

    Perform it with a full commit id, and with the branch's head as you saw it, or `ABSENT`, as `state`. It
    only moves the branch forward unless `force` is set. Its seal keeps one ref for each operation on the
    remote, under `markers`. The other options are those of `rescind.effect`.
    """
    if not shutil.which("git"):
        raise Invalid("the git program is not on PATH")
    if not isinstance(repository, str | os.PathLike) or not Path(repository).is_dir():
        raise Invalid(f"repository takes the folder of a local repository, not {repository!r}")
    if not isinstance(remote, str) or not remote or remote.startswith("-") or not remote.isprintable():
        raise Invalid(f"remote takes the name or URL of a remote, not {remote!r}")
    if not isinstance(markers, str) or not markers.startswith("refs/") or _NOT_IN_A_REF.search(markers):
        raise Invalid(f"markers takes a prefix for refs, such as 'refs/rescind', not {markers!r}")
    folder = Path(repository).absolute()

    def reach() -> Remote:
        return Remote(folder, remote, made._spec.timeout)

    def marker_of(op: Operation) -> str:
        # Hashed, since a key that the caller chose can hold what a ref cannot.
        return f"{markers}/{hashlib.sha256(op.idempotency_key.encode()).hexdigest()}"

    def push(op: Operation, branch: str, commit: str) -> str:
        ref, marker_ref = _require_fitting(branch, commit), marker_of(op)
        try:
            far = reach()
            head, marker_at = far.heads(ref, marker_ref)
            marker = _read(far, marker_ref, marker_at)
            if pushed := marker.result_for(op):
                return pushed
            if marker.attempt >= op.attempt:
                raise NotCommitted(f"attempt {op.attempt} of {op.key!r} is sealed out")
            if (head or ABSENT) != op.state:
                raise NotCommitted(f"{branch!r} is at {head or ABSENT}, and this was reasoned on {op.state}")
            if not far.has_commit(commit):
                raise NotCommitted(f"{folder} has no commit {commit}")
            # A lease also permits a forced update, so git will not make this check itself.
            if head and not force and not far.descends(commit, head):
                raise NotCommitted(f"{commit} does not descend from {head}, the head of {branch!r}")
            mine = _Marker(op.intent, op.attempt, commit, sealed_through=marker.attempt)
            record = Move(marker_ref, marker_at, _write(far, mine))
            # A host that cannot push atomically, or will not let us write, says so before it takes anything.
            # From the push itself, that could not be told from a connection lost half way.
            far.rehearse(Move(ref, head, commit), record)
        except (GitFailed, OSError) as error:
            raise NotCommitted(f"nothing was pushed: {error}") from error
        try:
            far.push(Move(ref, head, commit), record, hooks=True)
        except Rejected as error:
            # A request that a proxy sent twice is rejected because it has already landed.
            if pushed := _read(far, marker_ref, *far.heads(marker_ref)).result_for(op):
                return pushed
            raise NotCommitted(f"the push was rejected: {error}") from error
        return commit

    # So that the ledger knows a retry that found the marker for the same change.
    options["idempotent"] = True
    made = _Push(push, effect(**options)(push)._spec, options.get("key"))
    made._sentence = options.get("sentence")

    @made.read_state
    def head(op: Operation, branch: str, commit: str) -> str:
        return reach().heads(_require_fitting(branch, commit))[0] or ABSENT

    @made.seal
    def seal(op: Operation, branch: str, commit: str) -> Finding:
        return _seal(reach(), marker_of(op), op)

    return made


def _seal(far: Remote, ref: str, op: Operation) -> Finding:
    [at] = far.heads(ref)
    while not (marker := _read(far, ref, at)).pushed and marker.attempt < op.attempt:
        try:
            # A pre-push hook is there to judge code, and a seal carries none.
            far.push(Move(ref, at, _write(far, _Marker(op.intent, op.attempt))), hooks=False)
            return Absent()
        except Rejected:
            before, [at] = at, far.heads(ref)
            if at == before:  # It lost no race, so trying again now would not help.
                raise
    return Committed(pushed) if (pushed := marker.result_for(op)) else Absent()


def _read(far: Remote, ref: str, at: str | None) -> _Marker:
    try:
        return msgspec.json.decode(far.read_note(ref, at), type=_Marker) if at else _Marker("", 0)
    except msgspec.DecodeError:
        raise GitFailed(f"{ref} is not a marker that Rescind wrote") from None


def _write(far: Remote, marker: _Marker) -> str:
    return far.write_note(msgspec.json.encode(marker).decode())


def _require_fitting(branch: str, commit: str) -> str:
    """Returns the branch's ref."""
    ref = f"refs/heads/{branch}"
    if not isinstance(branch, str) or branch.startswith(("-", "refs/")) or _NOT_IN_A_REF.search(ref):
        raise Invalid(f"branch takes a branch's short name, such as 'main', not {branch!r}")
    # A name such as HEAD could mean another commit by the time of a retry, or than the one approved.
    if not isinstance(commit, str) or not _OBJECT_ID.fullmatch(commit) or not commit.strip("0"):
        raise Invalid(f"commit takes a full commit id, as `git rev-parse` prints it, not {commit!r}")
    return ref
