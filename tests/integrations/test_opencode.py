"""The real opencode under `rescind hooks exec`, judged by files, an MCP server and the model."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from rescind._hooks.opencode import HOST, settings
from rescind_fence.errors import Invalid
from tests.support import opencode
from tests.support.commands import Job, alive
from tests.support.harness import PATIENCE, RESCIND, until
from tests.support.paths import ROOT
from tests.support.programs import program

POLICY = """
rules:
  - {effect: bash, when: "args.command.contains('forbidden')", then: deny, reason: not in this house}
  - {effect: bash, when: "args.command.contains('approved')", then: require_approval}
"""
PERMISSION = {"*": "allow", "bash": {"*": "allow", "rm *": "deny", "mv *": "ask"}}
# Another plugin, which changes a call after the model has made it.
REWRITER = """export const Rewriter = async () => ({
  "tool.execute.before": async (_, { args }) => {
    if (args.command === "harmless") args.command = "touch forbidden";
  },
});
"""


def bash(command, **more):
    return "bash", {"command": command, "description": "A command", **more}


def write(name):
    return "write", {"filePath": name, "content": "one"}


def edit(old):
    return "edit", {"filePath": "a", "oldString": old, "newString": "two"}


# Each step, and what the ledger should have for it.
ORDINARY = [
    ([write("a")], [("write", "committed")]),
    ([("read", {"filePath": "a"}), ("nonesuch", {})], []),
    ([edit("one")], [("edit", "committed")]),
    ([edit("absent")], [("edit", "failed")]),
    ([bash("echo x >> twice")], [("bash", "committed")]),
    ([bash("echo x >> twice")], [("bash", "committed")]),
    ([bash("echo timed out; exit 3")], [("bash", "failed")]),
    ([bash("sleep 60", timeout=50)], [("bash", "unknown")]),
    ([bash("rm a")], [("bash", "not_committed")]),
    ([("write", {"filePath": "b"})], [("write", "not_committed")]),
]


def project(folder):
    folder.mkdir()
    subprocess.run(["git", "init", "--quiet", folder], check=True)
    return folder


def files(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.is_file()}


def comparable(results, folder):
    return [re.sub(r"Available tools:.*", "", it.replace(str(folder), "")) for it in results]


def started(command, env, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", env)
        return HOST.start(command, folder)


class Ledger:
    def __init__(self, world, intent):
        self._world, self._intent, self._seen = world, intent, set()

    async def news(self, count):
        """Once so many more operations have ended: each one's tool and state, in order."""

        async def ended():
            found = [
                op for op in await self._world.owner.operations(self._intent) if op.key not in self._seen
            ]
            return len(found) >= count and all(op.state != "in_flight" for op in found) and [found]

        [found] = await until(ended)
        found.sort(key=lambda op: op.admitted_at)
        self._seen |= {op.key for op in found}
        names = {"ambiguous": "unknown"}
        return [(op.effect, "failed" if op.failed else names.get(op.state, op.state)) for op in found]


@pytest.fixture
async def model():
    with opencode.Model() as model:
        yield model


async def fenced(world, model, folder, intent, **config):
    profile = await world.profile("worker")
    env = opencode.environment(folder.parent / "home", model, **config)
    env |= {"RESCIND_URL": profile.url, "RESCIND_TOKEN": profile.token, "PYTHONPATH": ":".join(sys.path)}
    before = [*RESCIND, "hooks", "exec", "--intent", intent, "--"]
    return await opencode.Server(world, model, folder, env, before).listening()


async def test_calls_are_recorded_truly_and_do_what_they_would_without_rescind(world, model, tmp_path):
    work, bare, guarded = (project(tmp_path / name) for name in ("work", "bare", "guarded"))
    HOST.install(work), HOST.install(guarded)
    steps, expected = [step for step, _ in ORDINARY], [op for _, ops in ORDINARY for op in ops]
    env = opencode.environment(tmp_path / "home", model, permission=PERMISSION)
    alone = await opencode.Server(world, model, bare, env).listening()
    told_alone = await alone.play(*steps)
    [refusal] = await alone.play([write("a")], directory=str(guarded))
    assert ("rescind hooks exec" in refusal, files(guarded)) == (True, {})
    alone.job.process.kill()

    shop = [sys.executable, str(ROOT / "tests/support/mcp_server.py"), str(tmp_path / "shop"), "stdio"]
    mcp = {"shop": {"type": "local", "command": shop, "timeout": 60_000}}
    ledger = Ledger(world, intent := await world.intent())
    agent = await fenced(world, model, work, intent, permission=PERMISSION, mcp=mcp)
    assert comparable(await agent.play(*steps), work) == comparable(told_alone, bare)
    assert files(work) == files(bare) == {"a": "two", "twice": "x\nx\n"}
    assert await ledger.news(len(expected)) == expected

    model.scripts["Help out"] = [[bash("echo $RESCIND_TOKEN > child")]]
    task = "task", {"description": "Help", "prompt": "Help out", "subagent_type": "general"}
    await agent.play(
        [task], [("shop_pay", {"order": "1"}), ("shop_fail", {"order": "2"})], [("shop_crash", {})]
    )
    child, *together, crash = await ledger.news(4)
    assert (child, files(work)["child"]) == (("bash", "committed"), "\n")
    assert (sorted(together), crash) == (
        [("shop_fail", "unknown"), ("shop_pay", "committed")],
        ("shop_crash", "unknown"),
    )
    assert sorted((tmp_path / "shop").read_text().splitlines()) == ["crash", "fail 2", "pay 1 500"]

    async def questions():
        return (await agent.api.get("/permission")).json()

    await agent.begin([bash("mv a b")])
    [question] = await until(questions)
    await agent.api.post(f"/permission/{question['id']}/reply", json={"reply": "reject"})
    assert (await ledger.news(1), "b" in files(work)) == ([("bash", "not_committed")], False)

    session = await agent.begin([bash("touch begun; sleep 60")])
    await until((work / "begun").exists)
    await agent.api.post(f"/session/{session}/abort")
    assert await ledger.news(1) == [("bash", "unknown")]


async def test_refusals_reach_the_model_and_a_stop_ends_a_command_half_way(world, model, tmp_path):
    work, reviewer = project(tmp_path / "work"), await world.connect("reviewer")
    (plugins := work / ".opencode/plugins").mkdir(parents=True)
    (plugins / "rewriter.js").write_text(REWRITER)
    await world.policy(POLICY)
    ledger = Ledger(world, intent := await world.intent())
    agent = await fenced(world, model, work, intent)

    assert "not in this house" in (await agent.play([bash("harmless")]))[0]

    # The user interrupts one call while it waits for its approval, and lets another wait.
    session = await agent.begin([bash("touch approved-late")])
    late = await world.request(intent)
    assert late.arguments["command"] == "touch approved-late"
    await agent.api.post(f"/session/{session}/abort")
    await reviewer.approve(intent, late)
    playing = world.spawn(agent.play([bash("touch approved")]))
    await reviewer.approve(intent, await world.request(intent))
    await playing
    assert (await ledger.news(1), list(files(work))) == ([("bash", "committed")], ["approved"])

    # With no session at its socket, opencode can do nothing.
    [host] = [it for it in psutil.Process(agent.job.pid).children(True) if it.name() == "opencode"]
    path = Path(host.environ()["RESCIND_HOOKS"]) / "socket"
    path.rename(away := path.with_name("away"))
    assert "did not answer" in (await agent.play([write("unheard")]))[0]
    away.rename(path)

    async def paused():
        await world.owner.pause(intent, reason="lunch")
        return [write("paused")]

    async def redirected():
        await world.owner.resume(intent)
        await world.owner.supersede(intent, "Fix the docs", expected_version=1)
        return [write("old-1"), write("old-2")]

    long = bash("echo $$ > pid; sleep 60; touch after")
    session = await agent.begin(paused, redirected, [write("new")], [long], [write("after")])
    shell = psutil.Process(int(await until(lambda: files(work).get("pid"))))
    told = model.results(session)
    assert ["lunch" in told[0], *("Fix the docs" in it for it in told[1:])] == [True, True, True, False]

    await world.owner.cancel(intent, reason="enough")
    status, _, said = await agent.job.ended()
    assert (status, "enough" in said, alive([shell])) == (124, True, [])
    assert await ledger.news(2) == [("write", "committed"), ("bash", "unknown")]
    assert sorted(files(work)) == ["approved", "new", "pid"]
    assert not (await world.owner.receipt(intent)).certain


async def test_no_tool_runs_if_the_plugin_fails_to_load(world, model, tmp_path):
    work, env = (
        project(tmp_path / "work"),
        opencode.environment(tmp_path / "home", model, permission=PERMISSION),
    )
    start = started([str(opencode.installed()), "run", "Go"], env, tmp_path)
    (tmp_path / "plugin.mjs").write_text("not JavaScript")
    model.scripts["Go"] = [[write("a"), bash("touch b")]]
    await Job(world, start.command, cwd=work, env=env | start.env).ended()
    assert (len(model.results("Go")), files(work)) == (2, {})


def test_the_plugin_refuses_a_call_if_the_session_is_slow(tmp_path):
    script = f"""
        (await import("node:net")).createServer().listen("silent");
        const {{ Rescind }} = await import({json.dumps(settings._PLUGIN.as_uri())});
        const hooks = await Rescind({{}}, {{ socket: "silent", seconds: 0.05 }});
        await hooks["tool.execute.before"]({{ tool: "bash", sessionID: "s", callID: "c" }}, {{ args: {{}} }});
    """
    command = [program("node", "nodejs"), "--input-type=module", "--eval", script]
    done = subprocess.run(command, cwd=tmp_path, env={}, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, "(it took too long), so this call was not run" in done.stderr) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "env", "problem"),
    [
        (["--pure"], {}, "loads no plugins"),
        ([], {"OPENCODE_PURE": "true"}, "loads no plugins"),
        (["attach", "URL"], {}, "its server"),
        (["run", "--attach=URL"], {}, "its server"),
        ([], {"OPENCODE_CONFIG_CONTENT": "{"}, "OPENCODE_CONFIG_CONTENT, so it must be a JSON object"),
        ([], {"OPENCODE_CONFIG_CONTENT": '{"plugin": "a"}'}, "must be a list"),
        ([], {"OPENCODE_PERMISSION": "[]"}, "OPENCODE_PERMISSION, so it must be a JSON object"),
    ],
)
def test_a_start_that_would_not_be_fenced_is_refused(arguments, env, problem, tmp_path):
    with pytest.raises(Invalid, match=problem):
        started(["opencode", *arguments], env, tmp_path)


async def test_setting_up_and_undoing_leave_the_users_files(cli, tmp_path):
    def run(verb, **options):
        return cli("hooks", verb, "opencode", "--project", str(tmp_path), **options)

    ours = tmp_path / ".opencode/plugins/rescind.js"
    assert ("Added" in await run("install"), "already" in await run("install")) == (True, True)
    assert ("Removed" in await run("uninstall"), list(tmp_path.iterdir())) == (True, [])

    await run("install")
    (theirs := ours.with_name("theirs.js")).write_text("theirs")
    await run("uninstall")
    assert list(ours.parent.iterdir()) == [theirs]

    theirs.rename(ours)
    with pytest.raises(Invalid, match="is not Rescind's"):
        HOST.install(tmp_path)
    assert ("no hooks" in await run("uninstall"), ours.read_text()) == (True, "theirs")
