"""A remote repository as the git program shows it: reading refs, and moving them by compare-and-set."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rescind._shared.process_group import ProcessGroup

# Set when the worker was itself started by git, and would point every command at another repository.
_LOCATIONS = {"GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY", "GIT_NAMESPACE"}
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")
_REJECTION = re.compile(r"^!\t[^\t]*:([^\t:]+)\t\[(?:remote )?rejected\] ?(.*)$", re.MULTILINE)
_UP_TO_DATE = re.compile(r"^=\t[^\t]*:([^\t:]+)\t", re.MULTILINE)


class GitFailed(Exception):
    """Says nothing of whether a push landed."""


class Rejected(GitFailed):
    """Every ref that a push would have moved was turned down, by git or by the remote."""


class Move(NamedTuple):
    ref: str
    # None: the ref must not exist.
    old: str | None
    new: str


class Remote:
    """Its commands share one deadline, `seconds` from now."""

    def __init__(self, repository: Path, remote: str, seconds: float) -> None:
        self._repository, self._remote = repository, remote
        self._deadline = time.monotonic() + seconds
        # Read where the pushes go, which need not be where fetches come from.
        named = self._run("remote", "get-url", "--push", "--all", "--", remote)
        self._url, *others = named.stdout.splitlines() if named.returncode == 0 else [remote]
        # Git refuses to push chosen refs to a remote that is set up as a mirror.
        self._unmirrored = ["-c", f"remote.{remote}.mirror=false"] if named.returncode == 0 else []
        if others:
            raise GitFailed(f"{remote!r} has several push URLs, and a push to them all cannot be atomic")

    def heads(self, *refs: str) -> list[str | None]:
        listed = (line.split("\t") for line in self._git("ls-remote", "--", self._url, *refs).split("\n"))
        # A pattern also matches longer names that end with it.
        found = {line[-1]: line[0] for line in listed}
        return [found.get(ref) for ref in refs]

    def descends(self, commit: str, ancestor: str) -> bool:
        return self._run("merge-base", "--is-ancestor", ancestor, commit).returncode == 0

    def has_commit(self, commit: str) -> bool:
        return self._run("cat-file", "-t", commit).stdout.strip() == "commit"

    def write_note(self, text: str) -> str:
        """A commit with no files and no parents, which is cheap to fetch and which any host will store."""
        tree = self._git("hash-object", "-w", "-t", "tree", "--stdin")
        who = f"Rescind <rescind@rescind.invalid> {int(time.time())} +0000"
        body = f"tree {tree}\nauthor {who}\ncommitter {who}\n\n{text}\n"
        return self._git("hash-object", "-w", "-t", "commit", "--stdin", given=body)

    def read_note(self, ref: str, commit: str) -> str:
        if not self.has_commit(commit):
            quietly = "--no-tags", "--no-write-fetch-head", "--no-auto-gc", "--no-recurse-submodules"
            self._git("fetch", *quietly, "--refmap=", "--", self._url, ref)
        return self._git("cat-file", "commit", commit).partition("\n\n")[2]

    def push(self, *moves: Move, hooks: bool) -> None:
        """All of the moves or none. The remote checks each `old` while it holds the refs' locks."""
        self._push(moves, "--verify" if hooks else "--no-verify")

    def rehearse(self, *moves: Move) -> None:
        """Sends nothing, and fails if the remote would not take such a push from us at all."""
        # Whether a ref has moved is for the push itself to find out.
        with contextlib.suppress(Rejected):
            self._push(moves, "--dry-run", "--no-verify")

    def _push(self, moves: Sequence[Move], *flags: str) -> None:
        ended = self._run(
            "push",
            # One ref moves atomically on any host.
            "--atomic" if len(moves) > 1 else "--no-atomic",
            *("--porcelain", "--no-follow-tags", "--no-recurse-submodules", *flags),
            *(f"--force-with-lease={move.ref}:{move.old or ''}" for move in moves),
            "--",
            self._remote,
            *(f"{move.new}:{move.ref}" for move in moves),
            options=self._unmirrored,
        )
        if ended.returncode == 0:
            return
        reasons = dict(_REJECTION.findall(ended.stdout))
        if reasons and {*reasons, *_UP_TO_DATE.findall(ended.stdout)} == {move.ref for move in moves}:
            raise Rejected(", ".join(f"{ref} {why}" for ref, why in reasons.items()) + f": {_said(ended)}")
        raise GitFailed(f"git push failed: {_said(ended)}")

    def _git(self, *arguments: str, given: str = "") -> str:
        ended = self._run(*arguments, given=given)
        if ended.returncode:
            raise GitFailed(f"git {arguments[0]} failed: {_said(ended)}")
        return ended.stdout.strip()

    def _run(
        self, *arguments: str, given: str = "", options: Sequence[str] = ()
    ) -> subprocess.CompletedProcess[str]:
        env = {name: value for name, value in os.environ.items() if name not in _LOCATIONS}
        pipe = subprocess.PIPE
        git = ProcessGroup(
            ["git", "-C", self._repository, *options, *arguments],
            env=env | {"LC_ALL": "C", "GIT_TERMINAL_PROMPT": "0"},
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            encoding="utf-8",
            errors="replace",
        )
        with git.process as process:
            try:
                output, errors = process.communicate(given, timeout=self._deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                # Killed outright, git would leave its lock files behind.
                git.signal_group(signal.SIGTERM)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(1)
                raise GitFailed(f"git {arguments[0]} did not finish in time") from None
            finally:
                git.kill_group()
        return subprocess.CompletedProcess(arguments, process.returncode, output, errors)


def _said(ended: subprocess.CompletedProcess[str]) -> str:
    """This goes into the ledger, so without any password that a URL holds."""
    return _CREDENTIALS.sub("", " ".join(ended.stderr.split())) or f"it exited with {ended.returncode}"
