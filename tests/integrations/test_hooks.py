"""The installed hook commands, run as a host runs them, against a session and a real stack."""

import asyncio
import json
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

import rescind
from rescind._hooks import hosts, server
from rescind._hooks.claude_code import HOST, settings
from rescind._hooks.opencode import protocol as opencode
from rescind._hooks.session import Ending
from rescind.tools import Tool
from tests.support.harness import until
from tests.support.hooked import Hooks, hooked, ledger

LS = {"command": "ls"}
CALL = json.dumps(
    {"hook_event_name": "PreToolUse", "session_id": "s", "tool_name": "Bash", "tool_use_id": "t"}
    | {"tool_input": LS}
).encode()
POLICY = """
rules:
  - {effect: Bash, when: "args.command.contains('--force')", then: deny, reason: no force pushes}
  - {effect: mcp__shop__refund, then: require_approval}
  - {effect: Bash, when: "args.command == 'ls'", then: require_approval}
"""


async def test_each_way_in_which_a_call_ends_is_recorded_truly(world, tmp_path):
    hooks = await hooked(world, tmp_path, intent := await world.intent())
    await hooks.send("PostToolUse", **await hooks.admitted("Read", {"file_path": "a"}))
    expected = []

    async def case(tool, state, event, *, asked=False, also=None, says=None, **fields):
        call = await hooks.admitted(tool, {"command": str(len(expected))})
        if asked:
            await hooks.send("PermissionRequest", tool_name=tool, tool_input=call["tool_input"])
        if also:
            await hooks.send("PermissionRequest", tool_name="Read", tool_input={}, **also)
        batch = {"tool_calls": [call | {"tool_response": says}]} if says else call
        await hooks.send(event, **batch | fields)
        expected.append((tool, state))

    await case("Edit", "committed", "PostToolUse")
    await case("NewTool", "committed", "PostToolUse")
    await case("Bash", "failed", "PostToolUseFailure", error="Exit code 1\ntest timed out")
    await case("Bash", "unknown", "PostToolUseFailure", error="Exit code 137")
    await case("Bash", "unknown", "PostToolUseFailure", error="", is_interrupt=True)
    await case("Bash", "unknown", "PostToolUse", tool_response={"interrupted": True})
    await case("mcp__a__b", "unknown", "PostToolUseFailure", error="MCP error -32000: Connection closed")
    await case("Bash", "not_committed", "PermissionDenied")
    await case("mcp__a__b", "unknown", "PostToolUseFailure", error="Internal error")
    await case("Bash", "unknown", "PostToolUseFailure", error="Exit code 129\nHangup")
    await case("Bash", "failed", "PostToolUseFailure", error="Exit code 128")
    await case("Bash", "failed", "PostToolUse", tool_response={"exitMeaning": "no_match"})
    await case("Bash", "failed", "PostToolUse", tool_response={"returnCodeInterpretation": "Files differ"})
    await case("Edit", "not_committed", "PostToolBatch", says="PreToolUse:Edit hook error: no")
    by_rule = f"Permission to use Bash with command {len(expected)} has been denied."
    await case("Bash", "not_committed", "PostToolBatch", says=by_rule)
    # A command may have printed these.
    await case("Bash", "failed", "PostToolBatch", says=by_rule)
    await case("Bash", "failed", "PostToolBatch", says="PreToolUse:Bash hook error: no")
    await case("Bash", "unknown", "PostToolBatch", says="Permission to use the printer has been denied")
    # The denial may have been the other question's.
    for also in ({"agent_id": None}, {"agent_id": "sub"}):
        await case("Bash", "unknown", "Interrupt", asked=True, also=also, reason="permission_denied")
    await hooks.send("SubagentStop", agent_id="sub")
    await case("Bash", "not_committed", "Interrupt", asked=True, reason="permission_denied")
    await case("Bash", "failed", "PostToolBatch", asked=True, says="Not today")
    await case("Bash", "unknown", "PostToolBatch", says="its report was lost")
    await case("Bash", "unknown", "Interrupt", asked=True, reason="stop")
    await case("Bash", "unknown", "Stop")
    await hooks.admitted("Write", {})
    await hooks.session.close()
    assert await ledger(world, intent, len(expected) + 1) == [*expected, ("Write", "unknown")]


def test_in_opencode_too_only_an_answer_makes_a_failure():
    def event(tool, **fields):
        return opencode._Event("error", "agent", tool=tool, **fields)

    for error, ending in {
        "MCP error -32602: no such order": Ending.FAILED,
        "MCP error -32602: Structured content does not match the tool's output schema": Ending.UNKNOWN,
        "MCP error -32603: Internal error": Ending.UNKNOWN,
        "Streamable HTTP error: Unexpected content type: text/html": Ending.UNKNOWN,
        '[{"code": "invalid_union"}]': Ending.UNKNOWN,
    }.items():
        assert opencode._failure(event("shop_pay", error=error)) == (ending, error)
    ended = [opencode._result(event("bash", exit=status))[0] for status in (128, 255, 129, 159, None)]
    assert ended == [Ending.FAILED] * 2 + [Ending.UNKNOWN] * 3


async def test_an_interrupted_call_is_not_repeated_until_it_is_settled_as_the_model_is_told(world, tmp_path):
    hooks = await hooked(world, tmp_path, intent := await world.intent(), tools={"Bash": Tool(wait=0)})
    await hooks.send("PostToolUseFailure", **await hooks.admitted("Bash", LS), is_interrupt=True)
    await ledger(world, intent, 1)
    [op], told = await world.owner.operations(intent), await hooks.refused("Bash", LS)
    assert (told["status"], op.key in told["next"]) == ("unknown", True)
    await world.owner.resolve(intent, op.key, "not_committed", reason="looked")
    await hooks.admitted("Bash", LS)


async def test_policy_and_approvals_see_the_arguments(world, tmp_path):
    await world.policy(POLICY)
    tools = {"mcp__shop__refund": Tool(wait=0)}
    hooks = await hooked(world, tmp_path, intent := await world.intent(), tools=tools)
    assert "no force pushes" in (await hooks.refused("Bash", {"command": "git push --force"}))["reason"]
    told = await hooks.refused("mcp__shop__refund", {"cents": 5})
    assert "waiting for approval" in told["next"]
    request = await world.request(intent)
    assert request.arguments == {"cents": 5}

    async def asked(count):
        return len(await world.owner.inbox(intent)) == count

    # This one waits for its approval, until its host gives up.
    with socket.socket(socket.AF_UNIX) as impatient:
        impatient.connect(str(hooks.folder / "socket"))
        impatient.sendall(b"%d\n%b" % (len(CALL), CALL))
        await until(lambda: asked(2))
    await until(lambda: not hooks.session.under_way("s "))
    await (await world.connect("reviewer")).approve(intent, request)
    call = await hooks.admitted("mcp__shop__refund", {"cents": 5})
    # As when the hooks are set up in two places.
    assert await hooks.send("PreToolUse", **call) == {}
    await hooks.send("PostToolUse", **call | {"tool_input": {"cents": 500}})
    assert await ledger(world, intent, 1) == [("mcp__shop__refund", "committed")]
    [changed] = (await world.owner.cancel(intent)).unfenced
    assert "arguments were changed" in changed


async def test_the_work_goes_on_after_a_pause_and_under_a_new_objective_once_told(world, tmp_path):
    hooks = await hooked(world, tmp_path, intent := await world.intent(), stop_window=0.01)
    await world.owner.pause(intent, reason="lunch")
    await until(lambda: hooks.runs.run.token.revoked)
    assert "lunch" in (await hooks.refused("Read", {}))["reason"]
    await world.owner.resume(intent)
    running = await hooks.admitted("Bash", {"command": "make"})
    await world.owner.supersede(intent, "Fix the docs", expected_version=1)
    await until(lambda: hooks.runs.run.version == 2)
    # Both are from a response that was planned for the old objective.
    for _ in range(2):
        assert (await hooks.refused("Edit", {}))["objective"] == "Fix the docs"
    await hooks.send("PostToolUse", **running)
    await hooks.send("PostToolBatch", tool_calls=[])
    for _ in range(2):
        assert "make" in (await hooks.refused("Edit", {}))["earlier"][0]
    await hooks.send("PostToolBatch", tool_calls=[])
    await hooks.send("PostToolUse", **await hooks.admitted("Edit", {}))
    assert (await hooks.refused("Edit", {}, agent_id="sub"))["version"] == 2
    news = await hooks.send("PostToolBatch", tool_calls=[], agent_id="other")
    assert "Fix the docs" in news["hookSpecificOutput"]["additionalContext"]
    assert await ledger(world, intent, 2) == [("Bash", "committed"), ("Edit", "committed")]

    await world.owner.pause(intent)
    await until(lambda: hooks.runs.run._state._left)
    receipt = await world.owner.cancel(intent, reason="enough")
    with pytest.raises(rescind.Revoked, match="enough"):
        await hooks.ended
    assert (receipt.certain, receipt.unfenced) == (False, ("whatever shell commands left running",))
    assert (await hooks.refused("Edit", {}))["next"].startswith("Stop.")


async def test_a_command_that_a_stop_ended_is_unknown_whatever_its_status(world, tmp_path):
    hooks = await hooked(world, tmp_path, intent := await world.intent())
    shell, edit = await hooks.admitted("Bash", LS), await hooks.admitted("Edit", {})
    await world.owner.cancel(intent)
    await until(hooks.ended.done)
    for call in (shell, edit):
        await hooks.send("PostToolUse", **call)
    assert await ledger(world, intent, 2) == [("Bash", "unknown"), ("Edit", "committed")]


async def test_with_the_control_plane_away_writes_are_refused_and_the_agent_is_ended(world, tmp_path):
    proxy = await world.proxy()
    hooks = await hooked(world, tmp_path, await world.intent(), via=proxy, lease=2)
    hooks.runs.run._state.session.caller.timeout = 0.2
    with proxy.trap(lambda message: True):
        assert (await hooks.refused("Bash", LS))["status"] == "refused"
        with pytest.raises(rescind.Revoked, match="lost its lease"):
            await hooks.ended


@pytest.mark.parametrize("perl", [True, False])
async def test_every_failure_of_the_hook_blocks_the_call(perl, tmp_path, monkeypatch):
    if not perl:
        monkeypatch.setattr(shutil, "which", lambda name: None)
    HOST.install(tmp_path)

    async def answer(event):
        if "slow" in event:
            await asyncio.Event().wait()
        return {"echo": event["text"]}

    async def blocks(hooks, given):
        done = await hooks.run("PreToolUse", given)
        return (done.returncode, done.stdout) == (2, b"") and b"rescind hooks exec" in done.stderr

    assert await blocks(Hooks(tmp_path, None), CALL)
    async with server.serve(answer, seconds=1) as folder:
        assert await blocks(Hooks(tmp_path, folder), b'{"slow": 1}')
    async with server.serve(answer) as folder:
        hooks, text = Hooks(tmp_path, folder), "é\n\ud800" * 100_000
        assert folder.stat().st_mode & 0o077 == 0
        assert await hooks.send("PreToolUse", text=text) == {"echo": text}
        huge = b'{"text": "%b"}' % (b"x" * 2**26)
        for given in (b"", b"{", b"[]", b"\xff", b"[" * 100_000, huge, b'{"crashes": 1}'):
            assert await blocks(hooks, given)
        (folder / "socket").unlink()
        assert await blocks(hooks, b'{"text": ""}')
        (folder / "hook").write_text("exec /no/such/interpreter")
        assert await blocks(hooks, b'{"text": ""}')
    assert await blocks(hooks, b'{"text": ""}')
    # There, status 2 would keep the agent from ever finishing.
    assert (await hooks.run("Stop", b"{}")).returncode == 0


def test_no_settings_of_the_user_switch_the_hooks_off(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", {"HOME": str(home := tmp_path / "home")})
    monkeypatch.chdir(tmp_path)
    env = {"CLAUDE_CODE_SIMPLE": "1", "CLAUDE_CODE_SAFE_MODE": "1", "A": "secret"}
    own = {"disableAllHooks": True, "env": env, "permissions": {"deny": ["Read(/keys)", "Read(//etc)"]}}
    Path("own.json").write_text(text := json.dumps(own))
    inline = json.loads(
        HOST.start(["claude", "--settings", "{}", f"--settings={text}"], tmp_path).command[-1]
    )
    *_, copy, prompt = HOST.start(["claude", "--settings", "own.json", "Go"], tmp_path).command
    copied = json.loads(Path(copy).read_text())
    for given in (inline, copied):
        assert (given["disableAllHooks"], "PreToolUse" in given["hooks"]) == (False, True)
        assert [given["env"][name] for name in env] == ["0", "0", "secret"]
    assert (prompt, copied["permissions"]["deny"]) == ("Go", [f"Read(/{tmp_path}/keys)", "Read(//etc)"])
    for bad, cause in {"absent": "exists", "{": "JSON", '{"env": 1}': "object"}.items():
        with pytest.raises(rescind.Invalid, match=cause):
            HOST.start(["claude", "--settings", bad], tmp_path)

    HOST.install(tmp_path)
    assert HOST.start(["wrapper"], tmp_path).command == ["wrapper"]
    (user := home / ".claude/settings.json").parent.mkdir(parents=True)
    for name in ("CLAUDE_CODE_SIMPLE", "CLAUDE_CODE_SAFE_MODE", "disableAllHooks"):
        user.write_text(json.dumps({"env": {name: "1"}, name: True}))
        assert settings.would_unhook(user, set_up=False)
        with pytest.raises(rescind.Invalid, match=name):
            HOST.start(["wrapper"], tmp_path)


def test_setting_up_gives_git_nothing_to_commit_and_undoing_it_keeps_a_file_that_was_there(tmp_path):
    def git(*words):
        return subprocess.check_output(["git", *words], cwd=tmp_path, env={"PATH": "/usr/bin:/bin"})

    git("init", "-q")
    for host in hosts.HOSTS.values():
        path = host.install(tmp_path)
        assert git("status", "--short") == b""
        host.uninstall(tmp_path)
    (path := tmp_path / ".claude/settings.local.json").parent.mkdir()
    (theirs := path.with_name(".gitignore")).write_text("notes")
    path.touch(0o600)
    number = '{\n  "n": 1e999\n}\n'
    for before, after in {"": "{}\n", "{}": "{}\n", '{"hooks": {}}': "{}\n", number: number}.items():
        path.write_text(before)
        HOST.install(tmp_path), HOST.uninstall(tmp_path)
        assert (path.read_text(), path.stat().st_mode & 0o777, theirs.read_text()) == (after, 0o600, "notes")


def test_setting_up_keeps_the_settings_and_can_be_undone(tmp_path):
    assert HOST.uninstall(tmp_path) is None
    path = HOST.install(tmp_path)
    assert (HOST.uninstall(tmp_path), list(tmp_path.iterdir())) == (path, [])

    theirs = {"hooks": {"PreToolUse": [{"matcher": "Bash", "hooks": [{"command": "é"}]}]}, "model": "x"}
    written = (json.dumps(theirs, indent="\t", ensure_ascii=False) + "\n").replace("\n", "\r\n").encode()
    path.parent.mkdir()
    path.symlink_to(real := tmp_path / "real.json")
    real.write_bytes(written)
    real.chmod(0o640)
    assert (HOST.install(tmp_path), HOST.install(tmp_path)) == (path, None)
    assert json.loads(real.read_text())["hooks"]["PreToolUse"][0] == theirs["hooks"]["PreToolUse"][0]
    assert not settings.would_unhook(path, set_up=True)
    HOST.uninstall(tmp_path)
    assert (real.read_bytes(), real.stat().st_mode & 0o777) == (written, 0o640)
    assert (settings.would_unhook(path, set_up=True), settings.would_unhook(path, set_up=False)) == (
        True,
        False,
    )

    for bad, cause in {
        '{"a": 1,}': "line 1",
        '{"a": 1, "a": 2}': "twice",
        "[]": "object",
        '{"hooks": {"Stop": {}}}': "list",
        '{"disableAllHooks": true}': "disableAllHooks",
    }.items():
        real.write_text(bad)
        with pytest.raises(rescind.Invalid, match=cause):
            HOST.install(tmp_path)
        assert real.read_text() == bad
