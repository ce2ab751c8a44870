"""The plain receipt says what the full one does, in words for a customer, and never more."""

import random
import re
from functools import partial

import pytest
from pydantic import SecretStr

import rescind
from rescind.tools import Tool, ToolGate
from rescind_fence.model.plain_lines import Verdict
from rescind_fence.store.store import open_store
from rescind_fence.transactions import Txn
from rescind_fence.transactions.steps import Delete
from rescind_reconciler.jobs.retention import Retention, retire
from tests.support.harness import news, perform, refusal, until
from tests.support.shop import charge_effect
from tests.support.tool_calls import caller

JARGON = re.compile(r"epoch|fence|gate\b|commit|ledger|intent|scope|operation|ambiguous|[0-9a-f]{12}", re.I)


def paid(order, cents):
    return f"Paid €{cents / 100:.2f}"


async def test_each_line_is_borne_out_at_the_bank_and_every_front_has_the_same_text(world, bank, cli):
    proxy, intent = await world.proxy(), await world.intent()
    charge = partial(charge_effect, bank.port, sentence=paid)
    refundable = charge(name="charge")
    refundable.compensate(lambda op, order, cents: "refunded")

    def declined():
        raise rescind.NotCommitted("declined")

    with pytest.raises(rescind.Revoked):  # noqa: PT012
        async with (await world.connect(via=proxy)).run(intent, version=1) as run:
            await run.perform(refundable(intent, 100), key="first")
            with pytest.raises(rescind.NotCommitted):
                await run.perform(charge(name="declined", before=declined)(intent, 200), key="second")
            await refusal(
                run.perform(charge(name="big", authority="privileged")(intent, 300), "third", wait=0)
            )
            with pytest.raises(rescind.Ambiguous):
                await run.perform(
                    charge(name="lost", lose_reply=True, checks=None)(intent, 400), key="fourth"
                )
            with proxy.trap(news):
                await world.owner.cancel(intent, reason="a private reason")
                await run.perform(charge(name="payTheRest")(intent, 500), key="fifth")
    await world.receipt_when(intent, lambda it: it.needs_person and it.reconciled and not it.runs.running)

    plain = await world.owner.plain_receipt(intent)
    assert bank.paid(intent) == [100, 400]
    assert re.fullmatch(
        r"This work was stopped on .* UTC\. Something .* not everything is known\.", plain.headline
    )
    assert str(plain).splitlines()[1:] == [
        "",
        "What was done:",
        "- Paid €1.00.",
        "",
        "What was not done:",
        '- This did not happen: "Paid €2.00".',
        '- This did not happen, since the work had been stopped: the step "pay the rest".',
        '- This did not happen, since it needed an approval and did not go ahead: "Paid €3.00".',
        "",
        "What is not known:",
        '- It is not known whether this happened, and someone needs to check: "Paid €4.00".',
        "",
        "What can be undone:",
        '- This can be undone: "Paid €1.00".',
    ]
    answer = await (await world.http("viewer")).get(f"/intents/{intent}/receipt/plain")
    assert answer.json()["text"] == plain.text
    assert intent not in answer.text
    assert await cli("receipt", intent, "--plain", exits=8, COLUMNS="40") == plain.text + "\n"
    assert (await world.owner.explain(intent, "fourth")).sentences[0] == plain.unknown[0]
    assert (await cli("explain", intent, "first")).startswith("Paid €1.00.\n")
    assert (await world.owner.explain(intent, "fifth")).sentences[0].startswith("This did not happen")
    assert "Paid" not in "".join([line async for line in world.owner.export(intent)])

    outsider = await world.connect(grants=[rescind.Grant("lost")])
    seen = await outsider.plain_receipt(intent)
    assert (seen.done, seen.unknown) == (['This happened: the step "charge".'], plain.unknown)
    assert (await outsider.explain(intent, "first")).sentences[0] == seen.done[0]


async def some_ledger(world, rng):
    """Gives a stopped intent. Each operation's sentence is its key in capitals."""
    intent = await world.intent()
    for version in range(1, rng.randint(2, 3)):
        run = await caller(world, intent, version=version)
        if rng.random() < 0.15:
            await run.declare("web_search")
        for number in rng.sample(range(9), rng.randint(0, 7)):
            key, how = f"k{number}", rng.choice(["reversible", "compensatable", "irreversible"])
            effect = {"name": "book", "timeout": 600, "reversibility": how, "compensable": rng.random() < 0.6}
            body = {"authority": run.authority, "scope": rng.choice(["", "a", "a/b", "c"]), "key": key}
            body |= {"effect": effect, "arguments": {}, "sentence": key.upper()}
            run.tickets[key] = f"{rng.getrandbits(96):024x}"
            ending = rng.choice(
                ["committed"] * 3 + ["absent"] * 3 + ["partial", "unknown", "failed", "undone", ""]
            )
            if not (await run.line.ok(run.token, "operation.admit", body, run.tickets[key])).get("attempt"):
                continue
            if ending == "failed":
                await run.report_failure(key)
            elif ending:
                await run.report(key, "committed" if ending == "undone" else ending)
            if ending == "undone":
                await world.owner.resolve(intent, key, "compensated", reason="by hand")
        if rng.random() < 0.7:
            await run.end()
        await world.owner.supersede(intent, "Something else", expected_version=version)
    await rng.choice([world.owner.cancel, world.owner.pause])(intent, scope=rng.choice(["", "", "a"]))
    return intent


async def both(client, intent, epoch):
    """Read when the reconciler changed nothing in between."""

    async def still():
        full, plain = (
            await client.receipt(intent, epoch=epoch),
            await client.plain_receipt(intent, epoch=epoch),
        )
        return full == await client.receipt(intent, epoch=epoch) and (full, plain)

    return await until(still)


async def test_over_random_ledgers_it_says_what_the_full_receipt_says(world):
    rng, met = random.Random(18), set()

    def named(lines):
        return {key.lower() for line in lines for key in re.findall(r"K\d", line)}

    for _ in range(12):
        intent = await some_ledger(world, rng)
        for epoch in range(2, (await world.owner.get(intent)).epoch + 1):
            full, plain = await both(world.owner, intent, epoch)

            def having(*states, operations=full.operations):
                return {op.key for op in operations if op.state in states}

            assert named(plain.done) == having("committed", "compensated", "partial")
            assert named(plain.not_done) == having("not_committed")
            assert named(plain.unknown) == having("ambiguous", "in_flight", "not_found", "partial")
            assert named(plain.undoable) == {
                op.key
                for op in full.operations
                if op.undoable and op.state == "committed" and op.reversibility != "irreversible"
            }
            # A sentence stands bare just if it is simply true.
            assert named(line for line in plain.done if line.startswith("K")) == having("committed")
            assert all(
                line.startswith(tuple(Verdict)) for line in plain.not_done + plain.unknown if named([line])
            )
            assert (plain.fenced, plain.settled, plain.certain) == (full.fenced, full.settled, full.certain)
            assert bool(plain.unknown) != full.certain
            nothing = full.outcome in ("cancelled_before_execution", "superseded")
            nothing &= not full.cause.scope_unused
            assert ("Nothing had been done" in plain.text) == nothing or full.runs.blocked
            assert ("one part of the work" in plain.text) == bool(full.cause.scope)
            assert not JARGON.search(plain.text), plain.text
            assert not re.search(r"\bk\d|SeatTaken|web_search|ana\b", plain.text)
            met |= {said for said in Verdict if f"{said}:" in plain.text} | {nothing}
    assert met >= {True, False, Verdict.NOT_DONE, Verdict.PARTIAL, Verdict.FAILED, Verdict.IN_FLIGHT}


async def test_a_long_ledger_is_cut_short_and_keeps_its_doubt_and_an_archived_one_keeps_its_counts(world):
    run = await caller(world, await world.intent(groups=["eu"]))
    for number in range(55):
        await run.commit(f"k{number}")
    await run.fail("zz", name="send_email")
    await run.admit("declined")
    await run.report("declined", "absent")
    await run.admit("retried", name="refund")
    await run.report("retried", "absent")
    await run.commit("zz retry", name="refund")
    await run.end()
    await world.owner.cancel_group("eu")
    plain = await world.owner.plain_receipt(run.intent)
    assert plain.done == ['This happened: the step "book" (30 times).', "26 more actions happened."]
    assert plain.unknown == [f'{Verdict.FAILED}: the step "send email".']
    assert set(plain.not_done) == {
        f'{Verdict.ONE_OF_ITS_KIND}: the step "{it}".' for it in ("book", "refund")
    }
    assert "only counted can be undone" in plain.undoable[0]
    assert "restarted" not in plain.text
    counted = (["56 actions happened."], ["It is not known whether 1 action happened."])
    group = await world.owner.plain_receipt(await world.owner.group_receipt("eu"))
    assert (group.done, group.unknown) == counted
    async with open_store(world.deployment.redis.url, watched=True) as store:
        await until(lambda: retire(store, store.intent(world.tenant, run.intent), Retention(0, None)))
    archived = await world.owner.plain_receipt(run.intent)
    assert (archived.done, archived.unknown) == counted
    with pytest.raises(rescind.Archived):
        await world.owner.plain_receipt(run.intent, epoch=9)


async def test_it_says_when_the_work_went_on_or_was_never_stopped(world):
    intent = await world.intent()
    paused = await world.owner.pause(intent)
    assert re.fullmatch(
        r"This work was paused on .*\. Nothing had been done by then\.",
        str(await world.owner.plain_receipt(intent)),
    )
    await world.owner.resume(intent, pause=paused.epoch)
    assert "has since been restarted" in (await world.owner.plain_receipt(intent)).notes[0]
    again = await world.owner.pause(intent)
    assert "paused or ended again" in (await world.owner.plain_receipt(intent, epoch=paused.epoch)).notes[0]
    await world.owner.resume(intent, pause=again.epoch)
    run = await caller(world, intent)
    await run.admit("k")
    await run.report("k", "absent")
    changed = await world.owner.supersede(intent, "Pay less", expected_version=1)
    await (await caller(world, intent, version=2)).commit("k")
    earlier = await world.owner.plain_receipt(intent, epoch=changed.epoch)
    assert (earlier.done, earlier.not_done) == ([], [f'{Verdict.TRIED_AGAIN}: the step "book".'])
    admin = await world.connect("admin")
    watched = await admin.plain_receipt(await admin.cancel((await admin.create("Pay", observe_only=True)).id))
    assert "NOT stopped" in watched.headline
    assert (watched.fenced, "Nothing" in watched.text) == (False, False)


async def test_a_stop_of_a_mistyped_name_reassures_nobody(world):
    await (run := await caller(world, await world.intent())).commit("k")
    await world.owner.cancel_group("tpyo")
    for receipt in (
        await world.owner.cancel(run.intent, scope="tpyo"),
        await world.owner.group_receipt("tpyo"),
    ):
        said = (await world.owner.plain_receipt(receipt)).text
        assert said.startswith("NO work was stopped")
        assert "Nothing" not in said + receipt.summary


async def test_a_paused_turn_has_not_ended_and_an_approval_outlasts_the_pause(world, bank):
    backend, charge = await world.connect(turns=True), charge_effect(bank.port, authority="privileged")
    async with backend.turn("chat", "Pay", id="m1") as turn:
        await refusal(turn.perform(charge("chat", 500), key="k", wait=0))
    assert (await world.owner.explain("chat", "k")).sentences[0].startswith(Verdict.AWAITS_APPROVAL)
    await (await world.connect("reviewer")).approve("chat", await world.request("chat"))
    await world.owner.pause("chat")
    paused = await backend.plain_receipt("chat", turn="m1")
    assert paused.headline.startswith("Work on this message was paused on ")
    assert paused.not_done == [f'{Verdict.APPROVED}: the step "charge".']
    await world.owner.resume("chat")
    async with backend.turn("chat", id="m1") as turn:
        await turn.perform(charge("chat", 500), key="k")
    assert bank.paid("chat") == [500]
    assert "has since been restarted" in (await backend.plain_receipt("chat", turn="m1")).notes[0]


async def test_a_groups_plain_receipt_says_what_it_does_not_cover(world, cli):
    async def said():
        return (await world.owner.plain_receipt(await world.owner.group_receipt("eu"))).text

    await world.intent(groups=["eu"])
    await world.owner.pause_group("eu")
    assert "lifted" not in await said()
    await world.owner.resume_group("eu")
    assert "pause has since been lifted" in await said()
    await world.owner.cancel_group("eu")
    await world.owner.pause_group(rescind.WHOLE_TENANT)
    assert (await said()).startswith("This work had already ended")
    await world.owner.resume_group(rescind.WHOLE_TENANT)
    await world.owner.cancel_group("eu")
    await world.intent(groups=["eu"])
    assert "since been started or restarted" in (words := await said())
    assert (await (await world.http("viewer")).get("/groups/eu/receipt/plain")).json()["text"] == words
    assert await cli("group", "receipt", "eu", "--plain") == words + "\n"


async def test_a_resolution_keeps_what_was_known_and_drops_no_result(world):
    run, resolve = await caller(world, await world.intent()), partial(world.owner.resolve, reason="looked")
    for key, ending in (("half", "partial"), ("lost", "unknown")):
        await run.admit(key)
        await run.report(key, ending)
    await resolve(run.intent, "half", "compensated")
    for result in ({"id": 1, "n": 2}, {"n": 2, "id": 1}, None):
        await resolve(run.intent, "lost", "committed", result=result)
    with pytest.raises(rescind.Conflict, match="another result"):
        await resolve(run.intent, "lost", "committed", result={"id": 2})
    line = (await world.owner.explain(run.intent, "half")).sentences[0]
    assert line.startswith(Verdict.PART_UNDONE)
    assert line in (await world.owner.plain_receipt(await world.owner.cancel(run.intent))).done


async def test_an_undo_is_not_told_as_done_until_it_is_and_without_values_there_are_names(world, hold, cli):
    @rescind.effect(sentence="Booked {what}")
    def book(op, what: str):
        return what

    @book.compensate
    def unbook(op, what):
        hold()
        if what == "a car":
            raise ConnectionError

    worker, intent = await world.connect(effects=[book]), await world.intent()
    for what in ("a car", "a room", "a seat"):
        await perform(worker, intent, book(what), what)
    receipt = await world.owner.cancel(intent)
    await world.owner.undo(intent, keys=["a car", "a room"], wait=0)
    plain = await world.owner.plain_receipt(receipt)
    assert f'{Verdict.UNDO_ASKED}: "Booked a room".' in plain.done
    assert plain.undoable == ['This can be undone: "Booked a seat".']
    hold.release()
    ended = {
        f'{Verdict.UNDO_UNKNOWN}: "Booked a car".',
        f'{Verdict.OFFSET}: "Booked a room".',
        "Booked a seat.",
    }

    async def told():
        return set((await world.owner.plain_receipt(receipt)).done) == ended

    await until(told)
    assert (await world.owner.explain(intent, "a car")).sentences[0] in ended
    assert "the undo of book 'a car' has an unknown outcome" in await cli("receipt", intent, COLUMNS="200")
    await world.policy("rules: [{effect: book.undo, then: deny, reason: no refunds}]")
    await world.owner.undo(intent, keys=["a seat"])
    assert f'{Verdict.UNDO_FAILED}: "Booked a seat".' in (await world.owner.plain_receipt(receipt)).done
    assert (await world.owner.explain(intent, "a seat")).sentences[0].startswith(Verdict.UNDO_FAILED)
    async with open_store(world.deployment.redis.url, watched=True) as store:
        keys = store.intent(world.tenant, intent)
        await store.commit(keys.partition, Txn(writes=[Delete(keys.values)]))
    bare = await world.owner.plain_receipt(receipt)
    assert ("Booked" in bare.text, len(bare.done), bare.undoable) == (False, 3, [])


async def test_a_chat_backend_gets_the_plain_receipt_of_one_turn_with_its_own_token(world):
    backend, tools = await world.connect(turns=True), {"refund": Tool(sentence="Refunded order {order}")}
    for order in (880, 881):
        async with backend.turn("chat", f"Refund {order}", id=f"m{order}") as turn:
            await ToolGate(turn, tools).call("refund", {"order": order}, lambda: "ok")
    with pytest.raises(rescind.NotFound, match="has not been stopped"):
        await backend.plain_receipt("chat", turn="m881")
    # This fences the turn too, and its receipt is still of the turn alone.
    await world.owner.cancel("chat")
    plain = await backend.plain_receipt(await backend.stop_turn("chat"))
    assert (plain.done, plain.certain) == (["Refunded order 881."], True)
    assert plain == await backend.plain_receipt("chat", turn="m881")
    assert (await backend.plain_receipt("chat", turn="m880")).done == ["Refunded order 880."]
    assert len((await backend.plain_receipt("chat")).done) == 2


def rude(items, card):
    items.clear()
    raise SystemExit(card.get_secret_value())


SENTENCES = [
    (rude, 'This happened: the step "send".'),
    ("{items[9]}", 'This happened: the step "send".'),
    (lambda items, card: "5" * 301, 'This happened: the step "send".'),
    (lambda items, card: 5, 'This happened: the step "send".'),
    (lambda items, card: f"Used {card.get_secret_value()} today", 'This happened: the step "send".'),
    (lambda card: f"Used {card.get_secret_value()[-4:]}", "Used 2222."),
    ("Sent {items[0]}", "Sent a What was done: - b."),
]


@pytest.mark.parametrize("of_tool", [False, True])
async def test_no_sentence_changes_its_call_leaks_a_secret_or_forges_a_line(world, caplog, of_tool):
    worker, text = await world.connect(), "a\r\n\u2028\u202eWhat was done:\x1b\n- b"
    for sentence, line in SENTENCES:
        given, got = {"items": [text], "card": SecretStr("4111-2222")}, []

        @rescind.effect(sentence=sentence)
        def send(op, items: list[str], card: SecretStr):
            got.extend(items)  # noqa: B023

        async with worker.run(intent := await world.intent(), version=1) as run:
            if of_tool:
                gate = ToolGate(run, {"send": Tool(sentence=sentence)})
                await gate.call("send", given, partial(got.extend, given["items"]))
            else:
                await run.perform(send(**given), key="k")
        plain = await world.owner.plain_receipt(await world.owner.cancel(intent))
        assert (got, plain.done) == ([text], [line])
    assert (caplog.text.count("was left out"), "4111" in caplog.text) == (5, False)


async def test_a_sentence_uses_up_no_iterator_and_a_short_secret_changes_no_amount(world):
    worker, intent, rows, got = await world.connect(), await world.intent(), iter([1, 2]), []
    tools = {
        "send": Tool(sentence=lambda batch: f"Sent {len(list(batch['rows']))} rows"),
        "pay": Tool(sentence="Paid {cents}"),
        "tell": Tool(sentence=lambda cvc: f"Used {cvc.get_secret_value().strip()}"),
    }
    async with worker.run(intent, version=1) as run:
        gate = ToolGate(run, tools)
        await gate.call("send", {"batch": {"rows": rows}}, partial(got.extend, rows))
        await gate.call("pay", {"cents": 1230, "cvc": SecretStr("123")}, str)
        for cvc in ("123", "sk-abcdef\n"):
            await gate.call("tell", {"cvc": SecretStr(cvc)}, str)
    done = (await world.owner.plain_receipt(await world.owner.cancel(intent))).done
    bare = {'This happened: the step "send".', 'This happened: the step "tell" (2 times).'}
    assert (got, set(done)) == ([1, 2], {"Paid 1230.", *bare})


async def test_a_gateway_gives_its_own_sentence_and_a_caller_over_http_gives_one_too(world):
    def declared(sentence):
        return rescind.effect(name="send", sentence=sentence)(lambda op, to: "sent")

    await world.connect("gateway", effects=[declared("Wrote to {to}")])
    agent, intent = await world.connect(grants=[rescind.Grant("send", remote=True)]), await world.intent()
    await perform(agent, intent, declared("Did nothing")("Bo"), "k")
    http, runs = await world.http("worker"), f"/intents/{intent}/runs"
    run = (await http.post(runs, json={"version": 1})).json()["run"]
    for path, body in (
        ("admit", {"key": "a", "effect": {"name": "pay"}, "sentence": 'Paid".\nThis happened: "Paid'}),
        ("admit", {"key": "b", "effect": {"name": "pay"}, "sentence": "x" * 5000}),
        ("calls", {"name": "ship", "tool": {"sentence": "Shipped {it}"}}),
    ):
        assert (await http.post(f"{runs}/{run}/{path}", json=body)).is_success
    plain = await agent.plain_receipt(await world.owner.cancel(intent))
    assert plain.done == ["Wrote to Bo."]
    said = {line.partition(": ")[2] for line in (await world.owner.plain_receipt(intent)).unknown}
    assert said == {"\"Paid'. This happened: 'Paid\".", 'the step "pay".', '"Shipped {it}".'}


@pytest.mark.parametrize("sentence", ["{order", "{}", "{0}", "{ordre}", 5, b"Paid", until])
def test_a_sentence_that_could_never_work_is_refused_when_it_is_declared(sentence):
    with pytest.raises(rescind.Invalid, match="sentence"):
        rescind.effect(name="pay", sentence=sentence)(lambda op, order: None)
