"""A push lands with its marker or not at all, and the receipt says what the remote shows."""

import asyncio
import os
import secrets
import shlex
import subprocess

import pytest

import rescind
from rescind.targets.git import ABSENT, push_effect
from rescind.testing import check_effect
from rescind_controlplane.devtools.demo.processes import DemoProcess
from tests.support.harness import PATIENCE, perform, refusal, states, until

AGENT = """
import sys, rescind
from rescind.targets.git import push_effect

_, clone, intent, commit, seen = sys.argv
push = push_effect(clone, timeout=120)

# It has no seal, so that the questions go to a process that can answer them.
@rescind.effect(name="push", timeout=120)
def telling(op, branch, commit):
    try:
        print("ended:", push._function(op, branch, commit), flush=True)
    except Exception as error:
        print("ended:", type(error).__name__, error, flush=True)
        raise

with rescind.blocking.connect() as client, client.run(intent, version=1) as run:
    try:
        run.perform(telling("main", commit), key="push", state=seen)
    finally:
        sys.stdin.readline()
"""


def git(folder, *arguments):
    ended = subprocess.run(["git", "-C", folder, *arguments], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout.strip()


class Project:
    """A remote whose `main` is at `base`, the agent's clone with `change` on top, and someone else's."""

    def __init__(self, folder, *options):
        self.folder = folder
        self.remote, self.clone, self.other = folder / "remote.git", folder / "a clone", folder / "other"
        git(folder, "init", "--bare", "-b", "main", *options, self.remote)
        git(folder, "init", "-b", "main", *options, self.clone)
        git(self.clone, "remote", "add", "origin", self.remote)
        self.base = self.commit(self.clone, "base")
        git(self.clone, "push", "origin", "main")
        git(folder, "clone", self.remote, self.other)
        self.change = self.commit(self.clone, "change")
        self.push, self.checker = push_effect(self.clone), push_effect(self.other)

    def commit(self, clone, message):
        git(
            clone,
            "-c",
            "user.name=A",
            "-c",
            "user.email=a@a.invalid",
            "commit",
            "--allow-empty",
            "-m",
            message,
        )
        return git(clone, "rev-parse", "HEAD")

    def someone_pushes(self):
        theirs = self.commit(self.other, "theirs")
        git(self.other, "push", "origin", "main")
        return theirs

    def head(self, branch="main"):
        return git(self.remote, "rev-parse", branch)

    def markers(self):
        return git(self.remote, "for-each-ref", "refs/rescind").splitlines()

    def attempt(self, number, intent="intent"):
        return self.push._function(self._operation(number, intent), "main", self.change)

    def seal(self, number):
        return self.checker._hooks["seal"](self._operation(number), "main", self.change)

    def script(self, path, text):
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)
        return shlex.quote(str(path))

    def hold(self, where):
        """Stop the next push, until `release`. Returns a function that says whether it has got there."""
        held, released = (shlex.quote(str(self.folder / name)) for name in ("held", "released"))
        wait = f"if mkdir {held} 2>/dev/null; then until [ -e {released} ]; do sleep 0.02; done; fi"
        if where == "before it connects":
            late = self.script(self.folder / "late", f'{wait}\nexec git receive-pack "$@"')
            git(self.clone, "config", "remote.origin.receivepack", late)
        else:
            self.script(self.remote / "hooks/pre-receive", f"cat >/dev/null\n{wait}")
        return (self.folder / "held").exists

    def release(self):
        (self.folder / "released").touch()

    def _operation(self, number, intent="intent"):
        return rescind.Operation(intent, "push", number, 1, 1, "", "any ~ key: *", state=self.base)


@pytest.fixture(autouse=True)
def _plain_git(monkeypatch):
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")


@pytest.fixture
def project(tmp_path):
    yield (made := Project(tmp_path))
    made.release()


anywhere = pytest.mark.parametrize("where", ["before it connects", "at the remote"])


@anywhere
async def test_a_frozen_worker_cannot_push_once_the_receipt_says_it_did_not(world, project, where):
    intent, held = await world.intent(), project.hold(where)
    await world.connect(effects=[project.checker])
    arguments = ["-c", AGENT, project.clone, intent, project.change, project.base]
    agent = world.enter_context(DemoProcess(arguments, await world.profile("worker")))
    await until(held)
    agent.freeze()

    receipt = await world.owner.cancel(intent, wait=PATIENCE)
    assert (receipt.outcome, receipt.certain) == ("cancelled_before_execution", True)
    assert states(receipt) == [("push", "not_committed", "sealed")]

    project.release()
    agent.thaw()
    assert (await agent.reaches("ended:")).startswith("NotCommitted the push was rejected")
    assert project.head() == project.base


@pytest.mark.parametrize("hashes", ["sha1", "sha256"])
def test_a_seal_shuts_out_earlier_attempts_and_lets_a_later_one_push_once(tmp_path, hashes):
    project = Project(tmp_path, f"--object-format={hashes}")
    assert [project.seal(1), project.seal(2), project.seal(1)] == [rescind.Absent()] * 3
    for number in (1, 2):
        with pytest.raises(rescind.NotCommitted, match="sealed out"):
            project.attempt(number)
    assert project.head() == project.base

    assert project.attempt(3) == project.head() == project.change
    git(project.remote, "update-ref", "refs/heads/main", project.base)
    assert (project.attempt(4), project.seal(4)) == (project.change, rescind.Committed(project.change))
    assert (project.head(), len(project.markers())) == (project.base, 1)
    git(project.remote, "fsck", "--strict")


async def test_a_late_push_does_not_bring_back_what_a_retry_pushed_and_someone_removed(world, project):
    held = project.hold("before it connects")
    late = world.spawn(asyncio.to_thread(project.attempt, 1))
    await until(held)
    project.seal(1)
    project.attempt(2)
    git(project.remote, "update-ref", "refs/heads/main", project.base)
    project.release()
    with pytest.raises(rescind.NotCommitted, match="rejected"):
        await late
    assert (project.seal(1), project.head()) == (rescind.Absent(), project.base)


def test_a_sealed_attempt_does_not_claim_what_another_intent_pushed_under_its_key(project):
    project.seal(1)
    assert project.attempt(2, "another") == project.change
    with pytest.raises(rescind.NotCommitted, match="sealed out"):
        project.attempt(1)
    assert (project.seal(1), project.seal(2)) == (rescind.Absent(), rescind.Committed(project.change))


async def test_a_push_passes_the_conformance_check(project):
    git(project.remote, "config", "core.logAllRefUpdates", "true")

    def count(op, branch, commit):
        log = project.remote / "logs/refs/heads" / branch
        return len(log.read_text().splitlines()) if log.exists() else 0

    push = project.push
    await check_effect(push, fresh=lambda: push(secrets.token_hex(4), project.change), count=count, races=5)


def test_a_mirror_can_push_and_seal_and_sends_nothing_else(project):
    git(project.clone, "config", "remote.origin.mirror", "true")
    git(project.clone, "branch", "private")
    project.checker = project.push
    assert (project.seal(1), project.attempt(2)) == (rescind.Absent(), project.change)
    assert git(project.remote, "branch", "--format=%(refname:short)") == "main"


async def test_a_seal_that_loses_the_race_finds_the_push(world, project):
    held = project.hold("at the remote")
    sealing = world.spawn(asyncio.to_thread(project.seal, 1))
    await until(held)
    project.attempt(1)
    project.release()
    assert await sealing == rescind.Committed(project.change)


async def test_a_push_is_bound_to_the_head_that_was_seen(world, project):
    intent, worker, theirs = await world.intent(), await world.connect(), project.someone_pushes()
    call = project.push("main", project.change)
    decision = await refusal(perform(worker, intent, call, "push", state=project.base))
    assert (decision.reason_code, decision.current) == ("stale_state_reference", theirs)
    with pytest.raises(rescind.NotCommitted, match=f"'main' is at {theirs}"):
        project.attempt(1)
    assert (project.head(), project.markers()) == (theirs, [])


@anywhere
async def test_a_branch_that_moves_during_the_push_is_not_overwritten(world, project, where):
    held = project.hold(where)
    pushing = world.spawn(asyncio.to_thread(project.attempt, 1))
    await until(held)
    theirs = project.someone_pushes()
    project.release()
    with pytest.raises(rescind.NotCommitted, match="rejected"):
        await pushing
    assert (project.head(), project.markers()) == (theirs, [])


async def test_history_is_rewritten_only_with_force(world, project):
    intent, worker, theirs = await world.intent(), await world.connect(), project.someone_pushes()
    git(project.clone, "fetch")
    with pytest.raises(rescind.NotCommitted, match="does not descend"):
        await perform(worker, intent, project.push("main", project.change), "push", state=theirs)
    assert project.head() == theirs
    forced = push_effect(project.clone, force=True)
    await perform(worker, intent, forced("main", project.change), "push", state=theirs)
    assert project.head() == project.change


async def test_a_new_branch_is_pushed_to_a_url_and_its_name_stays_text(world, project):
    intent, branch = await world.intent(), "fix/$(naïve);+x"
    push = push_effect(project.clone, project.remote.as_uri(), key=lambda branch, commit: branch)
    await perform(await world.connect(), intent, push(branch, project.change), None, state=ABSENT)
    assert (project.head(branch), project.head()) == (project.change, project.base)
    [op] = (await world.owner.cancel(intent)).operations
    assert (op.key, op.state_before, op.state_after) == (branch, ABSENT, project.change)


async def test_a_push_whose_answer_was_lost_is_found_by_the_seal(world, project):
    intent = await world.intent()
    project.script(project.remote / "hooks/reference-transaction", '[ "$1" != committed ] || kill -9 $PPID')
    call = project.push("main", project.change)
    with pytest.raises(rescind.Ambiguous):
        await perform(await world.connect(), intent, call, "push", state=project.base)
    assert (await world.reaches(intent, "push", "committed")).evidence == "sealed"
    assert project.head() == project.change


def test_a_remote_that_declines_every_push_is_not_said_to_be_sealed(project):
    project.script(
        project.remote / "hooks/pre-receive", "cat >/dev/null; echo see https://a:secret@b/; exit 1"
    )
    with pytest.raises(rescind.NotCommitted, match=r"hook declined.*see https://b/"):
        project.attempt(1)
    with pytest.raises(Exception, match="hook declined"):
        project.seal(1)


def test_a_push_that_hangs_is_ended_and_not_called_a_failure(project):
    project.hold("at the remote")
    project.push = push_effect(project.clone, timeout=3)
    with pytest.raises(Exception, match="git push did not finish in time") as raised:
        project.attempt(1)
    assert not isinstance(raised.value, rescind.NotCommitted)
    assert (project.seal(1), project.head()) == (rescind.Absent(), project.base)


def test_what_fails_before_the_push_is_not_committed(project):
    project.push = project.checker
    with pytest.raises(rescind.NotCommitted, match="has no commit"):
        project.attempt(1)
    git(project.other, "remote", "set-url", "--push", "origin", project.folder / "missing")
    with pytest.raises(rescind.NotCommitted, match="ls-remote failed"):
        project.attempt(1)
    git(project.other, "remote", "set-url", "--add", "--push", "origin", project.remote)
    with pytest.raises(rescind.NotCommitted, match="several push URLs"):
        project.attempt(1)
    assert (project.head(), project.markers()) == (project.base, [])


def test_bad_input_is_named(project):
    for branch in ("", "--all", "a:b", "a b", "a*", "a..b", ".a", "a.lock", "a\n", "refs/heads/main", None):
        with pytest.raises(rescind.Invalid, match="branch takes"):
            project.push(branch, project.change)
    for commit in ("", "HEAD", project.change[:12], "0" * 40, None):
        with pytest.raises(rescind.Invalid, match="commit takes"):
            project.push("main", commit)
    for option, value in [("repository", project.folder / "none"), ("remote", "--all"), ("markers", "mine")]:
        with pytest.raises(rescind.Invalid, match=f"{option} takes"):
            push_effect(**{"repository": project.clone, option: value})


@pytest.mark.parametrize("cause", ["does not support --atomic", "no write access"])
async def test_a_host_that_refuses_before_it_takes_anything_leaves_no_doubt(world, project, cause):
    if "atomic" in cause:
        git(project.remote, "config", "receive.advertiseAtomic", "false")
    else:
        refusing = project.script(project.folder / "read-only", f"echo {cause} >&2; exit 1")
        git(project.clone, "config", "remote.origin.receivepack", refusing)
    intent = await world.intent()
    with pytest.raises(rescind.NotCommitted, match=cause):
        await perform(
            await world.connect(), intent, project.push("main", project.change), "push", state=project.base
        )
    receipt = await world.owner.cancel(intent)
    assert (states(receipt), receipt.certain) == ([("push", "not_committed", "reported")], True)
    assert (project.head(), project.markers()) == (project.base, [])


async def test_a_rejected_marker_leaves_no_doubt_though_the_branch_was_not_to_move(world, project):
    git(project.remote, "config", "receive.hideRefs", "refs/rescind")
    intent = await world.intent()
    with pytest.raises(rescind.NotCommitted, match="hidden ref"):
        await perform(
            await world.connect(), intent, project.push("main", project.base), "push", state=project.base
        )
    assert (await world.owner.cancel(intent)).certain


def test_a_host_without_atomic_pushes_can_be_sealed(project):
    git(project.remote, "config", "receive.advertiseAtomic", "false")
    assert project.seal(1) == rescind.Absent()
    git(project.remote, "config", "receive.advertiseAtomic", "true")
    with pytest.raises(rescind.NotCommitted, match="sealed out"):
        project.attempt(1)


async def test_a_push_gives_its_sentence(world, tmp_path):
    project, intent = Project(tmp_path), await world.intent()
    push = push_effect(project.clone, sentence="Pushed to {branch}")
    await perform(await world.connect(), intent, push("main", project.change), "push", state=project.base)
    assert (await world.owner.operation(intent, "push")).sentence == "Pushed to main"
