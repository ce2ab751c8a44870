import asyncio
import json
import subprocess

import pytest

import rescind
from rescind_controlplane.cli.inputs.id_lists import read_operations
from tests.support.harness import RESCIND, perform, refusal
from tests.support.shop import charge_effect

HOSTILE = "[red]x\x1b[2J"


def interpreter(words, intent):
    return rescind.Reading("amend", rescind.Patch(parameters={"to": words}))


async def test_amending_previewing_and_telling(cli):
    await cli(
        "create", "Deploy", "--id", "d", "--parameters", '{"to": "live"}', "--need", "eu", "--deadline", "1h"
    )
    assert "conflicting_objective" in await cli("amend", "d", "--parameters", '{"to": "test"}', "--dry-run")
    assert "--expected-version" in await cli("amend", "d", "--objective", "x", exits=2)
    made = await cli(
        "amend", "d", "--expected-version", "1", "--need", "none", "--deadline", "none", "--json"
    )
    assert (made["needs"], made["deadline"], made["parameters"]) == ([], None, {"to": "live"})
    assert "--model" in await cli("tell", "d", "staging", exits=2)
    proposal = await cli(
        "tell", "d", "staging", "--interpreter", "tests.cli.test_steering:interpreter", "--json"
    )
    for shown in (await cli("request", "d", proposal["id"]), await cli("inbox")):
        assert 'parameters.to: "live" -> "staging"' in shown
    await cli("accept", "d", proposal["id"])
    assert "Too late: the request was already accepted" in await cli("accept", "d", proposal["id"])
    assert "already accepted" in await cli("decline", "d", proposal["id"], exits=4)
    assert '"staging"' in await cli("diff", "d", "1")
    assert "a key" in await cli("block", "d", "authority", "-r", "403", "--needs", "a key")
    ended = await cli(
        "end", "d", "already_satisfied", "-r", "done by hand", "--source", "external_event", "--json"
    )
    assert (ended["status"], ended["source"]) == ("already_satisfied", "external_event")


async def test_every_view_shows_users_text_as_text(cli, world, board):
    intent, agent = await world.intent(HOSTILE, constraints=[HOSTILE]), await world.connect()
    run, _ = await world.idle_run(agent, intent)
    await run.plan(["[red]x"])
    await run.keep("[red]x", HOSTILE, kind="evidence", depends_on=[await run.observe("main", "abc")])
    await run.decide(HOSTILE, HOSTILE)
    request = (await refusal(run.perform(board.effect("go")(HOSTILE), key="k", hold=True, wait=0))).awaits
    for command in (
        "inbox",
        "progress",
        "packet",
        "ledgers",
        "artifacts",
        ("artifact", "[red]x"),
        ("request", request),
    ):
        name, *rest = [command] if isinstance(command, str) else command
        shown = await cli(name, intent, *rest)
        assert ("[red]x" in shown, "\x1b" in shown) == (True, False), name
    approve = [*RESCIND, "approve", intent, request, "--valid-for", "20d", "--json"]
    ended = await asyncio.to_thread(subprocess.run, approve, env=cli.env, capture_output=True, text=True)
    approved = json.loads(ended.stdout)
    assert approved["state"] == "approved"
    assert f"--valid-for was cut to {approved['lasts']:.0f} s" in ended.stderr
    await cli("observe", intent, "main", "def")
    assert (await cli("artifact", intent, "[red]x", "--json"))["validity"] == "reverify"
    made = await cli("constrain", intent, "quiet", "--withhold", "go", "--json")
    assert "lifted by ana" in await cli("lift", intent, made["id"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_policy_file_is_read_as_editors_save_it(cli, world, board, tmp_path, encoding):
    await perform(await world.connect(), await world.intent(), board.effect("café")(1), "k")
    (file := tmp_path / "policy.yaml").write_text(
        "rules:\n  - effect: café\n    then: deny\n", encoding, newline="\r\n"
    )
    assert (await cli("policy", "check", file, "--since", "1h", "--json"))["objections"][0][
        "effect"
    ] == "café"
    assert "Policy 1 is in force" in await cli("policy", "apply", file)
    file.write_text("rules:\n  - effect: café\n    then: deny\n", "cp1252")
    assert "line 2: it is not UTF-8" in await cli("policy", "check", file, exits=2, RESCIND_URL="")
    file.write_text("rules:\n  - effect: cafe\u0301\n    then: deny\n", encoding)
    assert "line 2: an accent" in await cli("policy", "check", file, exits=2)
    file.write_text("rules:\n  - then: denny\n")
    assert "line 2" in await cli("policy", "apply", file, exits=2)
    assert "café" in await cli("policy", "get")


async def test_undoing_and_resolving_from_lists(cli, world, board, bank, tmp_path):
    agent, intent = await world.connect(), await world.intent(groups=["g"])
    await perform(agent, intent, board.effect("book", undo="unbook")(1), "book")
    with pytest.raises(rescind.Ambiguous):
        await perform(agent, intent, charge_effect(bank.port, checks=None, lose_reply=True)(intent, 5), "pay")
    assert "Can be undone: book" in await cli("undo", intent, "--dry-run", exits=7)
    (found := tmp_path / "found.json").write_text(
        json.dumps(await cli("search", "--state", "ambiguous", "--json"))
    )
    assert "committed" in await cli("resolve-many", found, "committed", "-r", "the statement")
    assert "For a person to undo: charge" in await cli("undo-many", "--group", "g", exits=8)
    (ids := tmp_path / "ids.txt").write_text(f"nope\n{intent}\n")
    [missing, done] = await cli("undo-many", ids, "--effect", "book", "--json", exits=3)
    assert (missing["error"], done["result"]["finished"], board.writes) == (
        "not_found",
        True,
        ["book 1", "unbook 1"],
    )


@pytest.mark.parametrize(
    "text",
    [
        "intent,key\na,k 1\n",
        "Checked today\n\nKey;Note;Intent ID\r\nk 1;x;a\r\n",
        "intent,key,note\na,k 1,intent id\n",
        "Partial\nintent,key,note\na,k 1,the wrong intent id\nTotal,1,\n",
        "intent,key\nkey,intent id\nk 1,a\n",
        "```\n| intent | key |\n|---|---|\n| `a` | k 1 |\n```\n",
    ],
)
def test_a_sheet_of_operations_is_read_by_its_headings(text):
    assert read_operations(text.encode(), "committed").items == [("a", "k 1")]
    with pytest.raises(rescind.Invalid, match="headings intent and key"):
        read_operations(b"a,k 1\n", "committed")
    with pytest.raises(rescind.Invalid, match=r"line 3.* says not_committed"):
        read_operations(b"intent,key,state\na,1,committed\na,2,Not committed\n", "committed")


async def test_a_rejection_fails_if_the_operation_may_have_run(cli, world, reviewer):
    @rescind.effect(authority="privileged")
    def send(op):
        raise ConnectionError

    intent, agent = await world.intent(), await world.connect()
    request = (await refusal(perform(agent, intent, send(), "k", wait=0))).awaits
    await reviewer.approve(intent, request)
    with pytest.raises(rescind.Ambiguous):
        await perform(agent, intent, send(), "k")
    assert "nobody knows whether it took effect" in await cli("reject", intent, request, exits=4)
