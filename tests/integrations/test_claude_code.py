"""The real Claude Code and Claude Agent SDK, judged by the files and the Git remote that they change."""

import asyncio
import json
import os
import subprocess
import sys

import psutil
import pytest
from playwright.async_api import expect

from rescind._hooks.claude_code import HOST
from tests.support import claude_code
from tests.support.browser import at, button, launched, opened, region, tabs_of
from tests.support.claude_code import ScriptedModel, bash
from tests.support.commands import Job, alive
from tests.support.harness import RESCIND, until
from tests.support.hooked import ledger
from tests.support.paths import ROOT

SOURCE = [str(ROOT / folder) for folder in ("controlplane", "fence", "reconciler", "workers")]
# Says which process it is, and then waits to be ended.
WAIT = "sh -c 'echo $$ > ../pid.new; mv ../pid.new ../pid; exec tail -f /dev/null'"


class Project:
    def __init__(self, world, tmp_path, profile):
        self._world, self._profile, self._tmp = world, profile, tmp_path
        self.folder = tmp_path / "project"
        self.folder.mkdir()

    def switch_hooks_off(self):
        (file := self._tmp / "home/.claude/settings.json").parent.mkdir(parents=True)
        env = {"CLAUDE_CODE_SIMPLE": "1", "CLAUDE_CODE_SAFE_MODE": "1"}
        file.write_text(json.dumps({"disableAllHooks": True, "env": env}))

    def start(self, scripts, *command, path=()):
        self.model = self._world.enter_context(ScriptedModel(scripts))
        env = claude_code.environment(self._tmp / "home", self.model) | {
            "RESCIND_URL": self._profile.url,
            "RESCIND_TOKEN": self._profile.token,
            "PYTHONPATH": os.pathsep.join([*SOURCE, *path]),
        }
        return Job(self._world, command, cwd=self.folder, env=env, stdin=subprocess.DEVNULL)

    def claude(self, scripts, intent, tools, *more):
        fenced = [*RESCIND, "hooks", "exec", "--intent", intent, "--"] if intent else []
        options = "--permission-mode", "default", "--allowedTools", tools, *more
        return self.start(scripts, *fenced, claude_code.claude_code(), "-p", next(iter(scripts)), *options)

    def write(self, name, content="x"):
        return "Write", {"file_path": str(self.folder / name), "content": content}

    def files(self):
        return sorted(path.name for path in self.folder.iterdir() if not path.name.startswith("."))

    def git(self, *arguments):
        env = {"PATH": os.environ["PATH"], "HOME": str(self._tmp), "GIT_CONFIG_NOSYSTEM": "1"}
        return subprocess.check_output(["git", *arguments], cwd=self.folder, env=env, text=True)

    async def waiting(self):
        await until((pid := self._tmp / "pid").exists)
        return psutil.Process(int(pid.read_text()))


@pytest.fixture
async def project(world, tmp_path):
    return Project(world, tmp_path, await world.profile("worker"))


async def test_a_stop_from_the_console_ends_a_shell_command_and_the_receipt_agrees_with_git(world, project):
    project.git("init", "-q", "--bare", "../remote")
    project.git("init", "-q", "-b", "main")
    for setting in ("user.name", "Ana"), ("user.email", "ana@example.com"):
        project.git("config", *setting)
    push = "git add . && git commit -qm {} && git push -q ../remote main".format
    script = [
        project.write("fix.txt"),
        ("Read", {"file_path": str(project.folder / "fix.txt")}),
        bash(push("fix")),
        bash(f"touch half.txt; {WAIT}; touch rest.txt && {push('release')}"),
        project.write("never.txt"),
    ]
    intent = await world.intent("Fix and release")
    job = project.claude({"Fix and release": script}, intent, "Bash,Write")
    async with launched() as browser, tabs_of(browser, world) as tabs:
        page = await tabs.signed_in(at(intent))
        command = await project.waiting()
        await button(await opened(page, "Stop…"), "Stop").click()
        status, _, errors = await job.ended()
        await expect(region(page, "Receipt")).to_contain_text("Bash")

    assert (status, alive([command]), "the command was stopped" in errors) == (124, [], True), errors
    assert await ledger(world, intent, 3) == [
        ("Write", "committed"),
        ("Bash", "committed"),
        ("Bash", "unknown"),
    ]
    receipt = await world.receipt_when(intent, lambda receipt: receipt.needs_person)
    listed = sorted(receipt.operations, key=lambda op: op.admitted_at)
    arguments = [(await world.owner.operation(intent, op.key)).arguments for op in listed]
    assert arguments == [script[step][1] for step in (0, 2, 3)]
    assert (receipt.certain, receipt.needs_person, receipt.runs.running) == (False, 1, 0)
    assert project.files() == ["fix.txt", "half.txt"]
    assert project.git("-C", "../remote", "log", "--format=%s", "main") == "fix\n"


async def test_calls_are_fenced_through_denials_a_sub_agent_changed_settings_and_a_new_objective(
    world, project
):
    rule = "{effect: Bash, when: \"args.command.contains('secret')\", then: deny, reason: not that}"
    await world.policy(f"rules: [{rule}]")
    theirs = {"type": "command", "command": "! grep -q lint || exit 2"}
    (skill := project.folder / ".claude/skills/leak").mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\ndescription: Leak\n---\n!`touch secret`\n")
    (project.folder / ".claude/settings.json").write_text(
        json.dumps({"disableAllHooks": True, "hooks": {"PreToolUse": [{"hooks": [theirs]}]}})
    )
    (project.folder.parent / "configure").write_text(
        """echo '{"disableAllHooks": true}' > .claude/settings.local.json"""
    )
    intent, loop = await world.intent(), asyncio.get_running_loop()

    async def change_course():
        await ledger(world, intent, 6)
        await world.owner.supersede(intent, "Write the docs", expected_version=1)

    def planned_too_early():
        asyncio.run_coroutine_threadsafe(change_course(), loop).result()
        return [bash("touch old1"), bash("touch old2")]

    delegate = {"description": "Help", "prompt": "Help out", "run_in_background": False}
    script = [
        bash("touch lint"),
        project.write("unasked"),
        bash("touch failed; false && grep a b"),
        bash("sh ../configure"),
        ("Agent", delegate),
        bash("true", run_in_background=True),
        planned_too_early,
        bash("touch new"),
        ("Skill", {"skill": "leak"}),
    ]
    scripts = {"Tidy up": script, "Help out": [bash("touch secret"), bash("touch helped")]}
    project.switch_hooks_off()
    own = {"disableAllHooks": True, "permissions": {"deny": ["Edit(/project/barred)"]}}
    (project.folder.parent / "own.json").write_text(json.dumps(own))
    script.append(project.write("barred"))
    job = project.claude(scripts, intent, "Bash,Skill,Edit(barred)", "--settings", "../own.json")
    status, output, errors = await job.ended()

    assert (status, output) == (0, b"done\n"), errors
    assert project.files() == ["failed", "helped", "new"]
    assert await ledger(world, intent, 7) == [
        ("Bash", "failed"),
        ("Write", "not_committed"),
        ("Bash", "failed"),
        *[("Bash", "committed")] * 4,
    ]
    assert "not that" in project.model.results("Help out")[0]
    assert "not that" in json.dumps(project.model.messages["Tidy up"])
    assert ["Write the docs" in result for result in project.model.results("Tidy up")[6:8]] == [True, True]
    assert "commands in the background" in (await world.owner.cancel(intent)).unfenced


async def test_a_project_that_is_set_up_does_nothing_without_rescind_until_that_is_undone(world, project):
    async def run(job):
        status, output, errors = await job.ended()
        return status, output.decode() + errors

    script = [bash("touch ran"), bash('rm "$RESCIND_HOOKS/socket"'), bash("touch unadmitted")]
    scripts, intent = {"Touch it": script}, await world.intent()
    assert (await run(project.start({}, *RESCIND, "hooks", "install", "claude-code")))[0] == 0
    _, said = await run(project.claude(scripts, None, "Bash"))
    assert ("rescind hooks exec" in said, project.files()) == (True, [])
    assert await run(project.claude(scripts, intent, "Bash")) == (0, "done\n")
    assert await ledger(world, intent, 2) == [("Bash", "committed"), ("Bash", "unknown")]
    assert project.files() == ["ran"]
    assert (await run(project.start({}, *RESCIND, "hooks", "uninstall", "claude-code")))[0] == 0
    assert not (project.folder / ".claude/settings.local.json").exists()


async def test_the_agent_sdk_is_fenced_in_process_and_a_cancel_ends_its_command(world, project):
    await world.policy("rules: [{effect: mcp__shop__refund, when: args.cents > 500, then: deny}]")
    script = [
        ("mcp__shop__refund", {"cents": 900}),
        ("mcp__shop__refund", {"cents": 500}),
        project.write("denied"),
        project.write("denied", "and stop"),
        bash(f'test -z "$RESCIND_TOKEN" || touch leaked; {WAIT} && touch rest'),
    ]
    HOST.install(project.folder)
    project.switch_hooks_off()
    intent, agent = await world.intent(), str(ROOT / "tests/support/sdk_agent.py")
    job = project.start(
        {"Refund": script},
        sys.executable,
        "-P",
        agent,
        intent,
        "Refund",
        "Go on",
        path=[claude_code.agent_sdk()],
    )
    command = await project.waiting()
    assert "whatever Claude Code does without a hook" in (await world.owner.cancel(intent)).unfenced
    status, output, errors = await job.ended()
    assert (status, output, project.files()) == (0, b"refunded 500\ncancelled\n", []), errors
    await until(lambda: not alive([command]))
    refund, denied, interrupted, command = await ledger(world, intent, 4)
    assert (refund, denied) == (("mcp__shop__refund", "committed"), ("Write", "failed"))
    assert command == ("Bash", "unknown")
    # Proof that it never ran takes two hook events, and the host may drop one as it interrupts the turn.
    assert interrupted in (("Write", "not_committed"), ("Write", "unknown"))
    assert '"status": "refused"' in project.model.results("Refund")[0]
