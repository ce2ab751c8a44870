import contextlib
import os
import pty

import pytest

import rescind
from rescind_controlplane.devtools.local.child import Child
from rescind_controlplane.devtools.local.launch import RESCIND
from tests.support.harness import perform, until
from tests.support.shop import charge_effect
from tests.support.tool_calls import stopped_in_doubt


async def test_an_intents_whole_life_in_json(cli):
    made = await cli("create", "Pay", "--id", "o", "--group", "g", "--parameters", '{"cents": 500}', "--json")
    assert (made["version"], made["parameters"], made["groups"]) == (1, {"cents": 500}, ["g"])
    assert (await cli("supersede", "o", "Pay less", "--expected-version", "1", "--json"))["version"] == 2
    assert (await cli("pause", "o", "--json"))["status"] == "paused"
    assert (await cli("resume", "o", "--json"))["status"] == "active"
    receipt = await cli("cancel", "o", "-r", "mistake", "--json")
    assert (receipt["outcome"], receipt["cause"]["reason"]) == ("cancelled_before_execution", "mistake")
    assert (await cli("receipt", "o", "--epoch", "2", "--json"))["outcome"] == "superseded"
    assert [i["id"] for i in (await cli("list", "--status", "cancelled", "--json"))["items"]] == ["o"]
    assert (await cli("reopen", "o", "--expected-version", "3", "--json"))["objective"] == "Pay less"
    assert (await cli("complete", "o", "--json"))["status"] == "completed"
    assert (await cli("get", "o", "--version", "1", "--json"))["objective"] == "Pay"
    assert (await cli("history", "o", "--json"))[0]["kind"] == "created"


async def test_each_kind_of_error_has_its_exit_code(cli, world):
    intent, viewer = await world.intent(), await world.profile("viewer")
    assert "not JSON" in await cli("create", "Pay", "--parameters", "{", exits=2)
    assert "no intent 'nope'" in await cli("cancel", "nope", exits=3)
    stale = await cli("supersede", intent, "x", "--expected-version", "9", "--json", exits=4)
    assert (stale["error"], stale["current_version"]) == ("conflict", 1)
    assert "has viewer" in await cli("cancel", intent, exits=5, RESCIND_TOKEN=viewer.token)
    assert "rescind dev" in await cli("list", exits=6, RESCIND_URL="")


async def test_an_operator_is_led_from_an_unsettled_receipt_to_resolving_it(cli, world, bank, hold):
    intent, worker = await world.intent(), await world.connect()
    charge = charge_effect(bank.port, checks=None, before=hold, lose_reply=True, timeout=120)
    world.spawn(perform(worker, intent, charge(intent, 500), "pay"))
    await until(lambda: hold.arrivals)
    assert "may still take effect" in await cli("cancel", intent, "--wait", "0", exits=7)

    hold.release()
    assert "rescind resolve" in await cli("receipt", intent, "--wait", "60", exits=8)
    assert bank.payments(intent)[0].key in await cli("operation", intent, "pay")
    assert "attested" in await cli("resolve", intent, "pay", "committed", "-r", "it is on the statement")
    assert "committed_before_cancel" in await cli("receipt", intent)
    assert (await cli("operations", intent)).splitlines()[-1].split()[:4] == [
        "pay",
        "charge",
        "committed",
        "attested",
    ]


async def test_in_a_terminal_cancel_shows_the_receipt_while_it_settles(cli, world, bank, hold):
    intent, worker = await world.intent(), await world.connect()
    with pytest.raises(rescind.Ambiguous):
        await perform(
            worker, intent, charge_effect(bank.port, lose_reply=True, looking=hold)(intent, 500), "pay"
        )

    screen, terminal = pty.openpty()
    world.callback(os.close, screen)
    os.set_blocking(screen, False)
    shown = bytearray()

    def shows(words):
        with contextlib.suppress(OSError):
            shown.extend(os.read(screen, 65536))
        return words in shown

    env = cli.env | {"TERM": "xterm", "COLUMNS": "120"}
    with Child([*RESCIND, "cancel", intent], env=env, stdout=terminal) as cancelling:
        os.close(terminal)
        await until(lambda: shows(b"cancellation_pending_external_confirmation") and shows(b"Fenced."))
        hold.release()
        await until(lambda: shows(b"committed_before_cancel") and not cancelling.alive)
        assert cancelling.process.returncode == 0


async def test_users_text_reaches_the_terminal_as_text(cli, world):
    hostile = "[red]x[/nope] :smile: \x1b[2J\x9b31m\u202e"
    await world.owner.create(hostile, id="[/bold]", reason=hostile)
    await world.owner.cancel("[/bold]", reason=hostile)

    for arguments in (["get", "[/bold]"], ["list"], ["history", "[/bold]"], ["receipt", "[/bold]"]):
        assert r"[red]x[/nope] :smile: \x1b[2J\x9b31m\u202e" in await cli(*arguments)
    assert (await cli("get", "[/bold]", "--json"))["objective"] == hostile
    await world.intent("café")
    assert "caf\\xe9" in await cli("list", PYTHONIOENCODING="ascii")


async def test_a_workers_token_is_granted_what_was_named(cli, world):
    made = await cli(
        "token", "create", "bot", "--role", "worker", "--effect", "charge", "--target", "staging", "--json"
    )
    assert made["principal"]["grants"] == [{"effect": "charge", "target": "staging", "remote": False}]
    assert "No intents" in await cli("list", RESCIND_TOKEN=made["token"])
    assert "charge on staging" in await cli("token", "list")
    await cli("token", "revoke", made["principal"]["id"])
    assert "bot" not in await cli("token", "list")


async def test_a_group_is_counted_paused_resumed_and_cancelled(cli, world, bank):
    paid, _ = [await world.intent(groups=["[g]"]) for _ in range(2)]
    await perform(await world.connect(), paid, charge_effect(bank.port)(paid, 500), "pay")

    assert "or pass --whole-tenant" in await cli("group", "cancel", exits=2)
    assert (await cli("group", "cancel", "--whole-tenant", "--dry-run", "--json"))["intents"] == 2
    assert (await cli("cancel", paid, "--dry-run", "--json"))["committed_operations"] == 1
    assert "check the spelling" in await cli("group", "cancel", "[gg]", exits=3)
    assert "the group '[g]'" in await cli("group", "pause", "[g]")
    assert not (await cli("group", "resume", "[g]", "--json"))["fence"]["paused"]
    shown = await cli("group", "cancel", "[g]", "-r", "incident")
    assert (
        "1 operation took effect. The cancel by 'ana' has fenced all earlier work in the group '[g]'."
        in shown
    )
    assert shown.splitlines()[-1].split() == [paid, "committed_before_cancel"]
    assert paid in await cli("search", "--effect", "charge", "--state", "committed", "--since", "15m")
    assert "No operations" in await cli("search", "--until", "2001-01-01")


async def test_an_effect_is_held_and_released(cli):
    await cli("hold", "--effect", "refund", "-r", "no refunds for now")
    assert "no refunds for now" in await cli("holds")
    assert await cli("release", "--effect", "refund") == "Released the effect 'refund'.\n"
    assert "Nothing is held" in await cli("holds")


async def test_a_list_is_cancelled_and_the_ids_not_found_are_named(cli, world, tmp_path):
    for id in ("a", "b", "spared"):
        await world.intent(id=id)
    (sheet := tmp_path / "stop.csv").write_bytes(
        b"\xef\xbb\xbfID;note\r\nnope;x\r\na;\r\n;\r\nbad\xe2\x80\xae;\r\nb;y\r\n"
    )

    assert (await cli("cancel-many", sheet, "--dry-run", "--json", exits=3))["impact"]["intents"] == 2
    assert (await world.owner.get("a")).status == "active"
    shown = await cli("cancel-many", sheet, exits=3)

    assert shown.endswith("Not found (2):\n  nope\n  bad\\u202e\n")
    assert [(await world.owner.get(id)).status for id in ("a", "b", "spared")] == [
        "cancelled",
        "cancelled",
        "active",
    ]


async def test_a_submitted_task_is_confined_only_if_asked(cli):
    await cli("create", "Greet", "--id", "o")
    submit = ("submit", "o", "greet", "--version", "1", "--json")
    bounds = ("--goal", "be kind", "--effect", "mail", "--effect", "post", "--ceiling", "minor")
    confined, free = (await cli(*submit, *bounds))["terms"], (await cli(*submit))["terms"]
    assert (confined["goal"], confined["ceiling"]) == ("be kind", "minor")
    assert confined["effects"] == ["mail", "post"]
    assert (free.get("effects"), free.get("ceiling")) == (None, None)
    expected = (await cli(*submit, "--artifact", "card", "--evidence", "proof"))["terms"]
    assert (expected["artifact"], expected["evidence"]) == ("card", ["proof"])


async def test_a_change_records_the_source_that_it_was_given(cli):
    source = ("--source", "external_event")
    await cli("create", "Greet", "--id", "o", "--group", "g", *source)
    for change in (("pause", "o"), ("resume", "o"), ("defer", "o", "1h"), ("cancel", "o")):
        await cli(*change, *source)
    await cli("reopen", "o", "--expected-version", "2", *source)
    await cli("group", "pause", "g", *source)
    made = [event for event in await cli("history", "o", "--json") if event["actor"] == "ana"]
    assert [event["source"] for event in made[:6]] == ["external_event"] * 6
    assert (await cli("group", "get", "g", "--json"))["history"][0]["source"] == "external_event"


async def test_listings_can_be_narrowed_to_what_needs_a_person(cli, world, board):
    stuck, fine = await world.intent(), await world.intent()
    await world.owner.block(stuck, blocker="decision", reason="two quotes", needs="a choice")
    assert [each["id"] for each in (await cli("list", "--needs-person", "--json"))["items"]] == [stuck]

    @rescind.effect
    async def mail(op):
        raise TimeoutError

    worker = await world.connect()
    await perform(worker, fine, board.effect("pay")(1), "pay")
    with pytest.raises(rescind.Ambiguous):
        await perform(worker, fine, mail(), "mail")
    await until(lambda: world.owner.search_operations(needs_person=True))
    assert [each["key"] for each in (await cli("search", "--needs-person", "--json"))["items"]] == ["mail"]


async def test_tasks_budgets_and_limits_from_the_command_line(cli, world, worker):
    worker.task(name="greet")(lambda run, name: f"hello {name}")
    made = await cli("create", "Greet", "--id", "o", "--deadline", "2h", "--budget", "execution=5", "--json")
    assert made["deadline"] > made["at"]
    assert (await cli("defer", "o", "1h", "--json"))["status"] == "deferred"
    await cli("submit", "o", "greet", '{"name": "[red]\\u001b"}', "--version", "1", "--task-id", "t")
    assert "0 running, 1 waiting" in await cli("tasks", "o", "--live")
    await world.serve(worker)
    await cli("resume", "o")
    await world.owner.result("o", "t")
    assert "hello [red]\\u001b" in await cli("task", "o", "t")
    assert "submitted" in await cli("history", "o")

    pots = await cli("budget", "o", "--set", "exploration=2.5", "--json")
    assert (pots["exploration"]["left"], pots["execution"]["left"]) == (2.5, 5)
    await cli("limits", "--running", "4", "--speculative", "1")
    assert await cli("limits", "--speculative", "none", "--json") == {"running": 4, "speculative": None}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["worker", "shop"], "module:name"),
        (["worker", "no_such_shop:worker"], "no module 'no_such_shop'"),
        (["worker", "json:loads"], "no rescind.Worker named 'loads'"),
        (["budget", "o", "--set", "execution"], "execution=100"),
        (["defer", "o", "soon"], "2030-01-02"),
        (["submit", "o", "t", "[1]", "--version", "1"], "object"),
    ],
)
async def test_a_mistake_about_tasks_is_explained(cli, arguments, message):
    assert message in await cli(*arguments, exits=2)


async def test_a_failed_call_is_shown_as_failed_and_an_unfenced_ability_is_named(cli, world):
    intent = await stopped_in_doubt(world, "[red]taken[/red]", id="o", groups=["eu"])
    commands = {
        "receipt o": ("[red]taken[/red]", "outside the gate  web_search", "settled, not certain"),
        "operations o": ("[red]taken[/red]",),
        "operation o seat": ("error", "[red]taken[/red]", "may have taken effect in part"),
        "search --failed": ("seat",),
        "undo o": ("may have taken effect in part", "outside the gate"),
        "history o": ("names=web_search",),
        "replay o": ("outside the gate  web_search",),
        "explain o seat": ("'web_search'",),
    }
    for command, phrases in commands.items():
        shown = await cli(*command.split(), COLUMNS="300")
        assert not [words for words in ("failed", *phrases) if words not in shown], shown
        assert not [
            words for words in ("ambiguous", "person", "resolve", "Nothing took") if words in shown
        ], shown
    found = await (await world.http("viewer")).get("/operations", params={"failed": "true"})
    assert [(op["intent"], op["failed"]) for op in found.json()["items"]] == [(intent, True)]
