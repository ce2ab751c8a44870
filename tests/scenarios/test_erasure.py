"""An ended intent's content can be erased. Its account stays, and so does its fence."""

import asyncio
from functools import partial

import pytest
from msgspec.structs import replace

import rescind
from rescind import ERASED
from rescind.tools import ToolGate
from rescind_fence.actions import retention, successors
from rescind_fence.forensics import export
from rescind_fence.model.findings import Committed
from rescind_fence.model.operations import Report
from rescind_fence.model.turns import successor
from rescind_fence.records import groups, intents, operations
from rescind_fence.rules.turns import TurnSnapshot
from rescind_fence.store.store import open_store
from rescind_reconciler.jobs.retention import Retention, retire
from tests.support import personal
from tests.support.api import ok, problem
from tests.support.harness import perform, refusal, until
from tests.support.personal import keys_with, mail, pay, reads_with


@pytest.fixture
def marker():
    return personal.new_marker()


@pytest.fixture
async def admin(world):
    return await world.connect("admin", actor="dpo")


def account(read):
    receipt = read["receipt"]
    return {
        "status": (read["get"]["status"], read["replay"]["status"]),
        "receipt": [
            receipt[name] for name in ("outcome", "certain", "settled", "counts", "runs", "cleanups")
        ],
        "operations": [
            [op[name] for name in ("key", "effect", "state", "admitted_at")]
            for op in read["operations"]["items"]
        ],
        "events": [
            [event[name] for name in ("kind", "sequence", "at", "actor", "epoch")] + sorted(event["details"])
            for event in read["history"]
            if event["kind"] != "erased"
        ],
    }


async def test_content_goes_from_everywhere_and_the_account_stays(world, admin, marker):
    owner, id, other = world.owner, "order: {881}*é", await world.intent("Another")
    api, creation = await personal.fill(world, id, marker)
    async with open_store(world.deployment.redis.url, watched=True, replicas=0) as store:
        keys = store.intent(world.tenant, id)
        # Until the reconciler has nothing to add to its history.
        await until(lambda: retention.judge(store, keys, store.now(), store.now()))
    before = await personal.everything_read(owner, id)
    kinds = {key.split(":")[-1 if ":intent:" in key else 2] for key in keys_with(world.deployment, marker)}
    assert kinds >= {"state", "values", "operations", "history", "news", "answer", "idempotency", "calls"}

    erased = await admin.erase(id, reason="request 17")
    assert keys_with(world.deployment, marker) == []
    assert await reads_with(owner, id, marker) == []
    assert (erased.done, erased.actor, (erased.journal_until - erased.at).days) == (True, "dpo", 7)
    after = await personal.everything_read(owner, id)
    assert account(after) == account(before)
    assert export.read(after["export"]).fold.last.kind == "erased"
    [event] = await world.events(id, "erased")
    assert (event.actor, event.reason, event.at) == ("dpo", "request 17", erased.at)

    intent, paid = await owner.get(id), await owner.operation(id, "paid")
    assert (intent.erased_at, intent.objective, intent.parameters) == (erased.at, ERASED, {ERASED: ERASED})
    assert (paid.arguments, paid.result, paid.detail, paid.undoable) == (None, ERASED, "", False)
    assert (await owner.diff(id, 1, 2)).relation == (await owner.get(id, version=2)).relation != "identical"
    assert (await owner.search_operations(value=marker)).unsearched.erased
    assert ((await owner.get(other)).objective, (await owner.get(other)).erased_at) == ("Another", None)
    assert "erased" in problem(await api.send(creation), 404, "not_found")["detail"]
    assert await admin.erase(id, reason="again") == erased
    assert len(await world.events(id, "erased")) == 1


async def test_the_fence_holds_and_no_content_gets_back_in(world, admin, marker):
    owner, agent, id = world.owner, await world.connect(), await world.intent(groups=["g"])
    async with agent.run(id, version=1) as run:
        await run.perform(pay("ana"), key="paid")
    await owner.cancel(id)
    await admin.erase(id, reason="asked")

    for change in (
        lambda: owner.reopen(id, expected_version=2, objective=marker),
        lambda: owner.create(marker, id=id),
        lambda: owner.constrain(id, marker),
    ):
        with pytest.raises(rescind.Conflict, match=r"was erased on .* cannot be changed or reopened"):
            await change()
    with pytest.raises(rescind.Revoked, match="cancelled"):
        await perform(agent, id, pay(marker), "paid")
    async with agent.run(await world.intent(), version=1) as sender:
        with pytest.raises(rescind.Conflict, match="erased"):
            await sender.send("news", marker, intent=id)
    [undo] = (await owner.undo(id, reason=marker)).operations
    assert (undo.remedy, undo.detail) == ("by_hand", "its arguments were erased")
    await owner.resolve(id, "paid", "compensated", reason=marker)
    assert (await owner.cancel(id, scope="part", reason=marker)).fenced
    await owner.cancel_group("g")
    assert [(op.key, op.state) for op in await owner.operations(id)] == [("paid", "compensated")]
    assert (await owner.get(id)).status == "cancelled"
    assert keys_with(world.deployment, marker) == []


async def test_what_is_open_is_named_and_a_late_report_corrects_the_account(world, admin, marker, cli):
    owner, agent, id = world.owner, await world.connect(), await world.intent()
    with pytest.raises((rescind.RescindError, ConnectionError)):
        await perform(agent, id, mail("ana"), "mail", wait=0)
    with pytest.raises(rescind.Conflict, match="it has not ended"):
        await admin.erase(id, reason="asked")
    await owner.cancel(id)
    with pytest.raises(rescind.Conflict, match="operations for a person to resolve: 1"):
        await admin.erase(id, reason="asked")
    with pytest.raises(rescind.NotFound):
        await admin.erase("no such", reason="asked")
    assert (await owner.operation(id, "mail")).arguments == {"to": "ana"}
    await owner.resolve(id, "mail", "not_committed", reason="not in the outbox")

    assert "pass --yes" in await cli("erase", id, "--reason", "asked", exits=2)
    assert "The journal drops its copy by" in await cli("erase", id, "--reason", "asked", "--yes")
    async with open_store(world.deployment.redis.url, watched=True, replicas=0) as store:
        keys = store.intent(world.tenant, id)
        ticket = (await store.read(keys.partition, operations.operation(keys, "mail"))).record.deciding.ticket
    assert await agent._call(Report(id, "", "mail", ticket, Committed(marker))) == "committed"
    assert (await owner.operation(id, "mail")).result == ERASED
    assert (await owner.receipt(id)).counts["committed"] == 1
    assert await world.events(id, "receipt_corrected")
    assert keys_with(world.deployment, marker) == []


async def test_an_idle_conversation_goes_on_in_another_intent_which_a_cancel_reaches(world, admin, marker):
    owner, chat = world.owner, await world.connect(turns=True)
    async with chat.turn("chat", marker, idle=1):
        pass
    await world.status_becomes("chat", "completed")
    with pytest.raises(rescind.NotFound, match="has been erased"):
        await admin.erasure("chat")
    api = await world.http("admin")
    post = partial(
        api.post, "/intents/chat/erase", json={"reason": "asked"}, headers={"Idempotency-Key": "e"}
    )
    ok(await post())
    assert (first := await admin.erase("chat", reason="asked")).done
    assert [turn.text for turn in await owner.turns("chat")] == [ERASED]

    async with chat.turn("chat", f"again {marker}"):
        pass
    [later] = await owner.turns("chat")
    assert (later.text, (await owner.get("chat")).objective) == (f"again {marker}", ERASED)
    with pytest.raises(rescind.Conflict, match="has not ended"):
        await admin.erase("chat", reason="asked")
    assert await admin.erasure("chat") == first
    assert (await owner.cancel("chat", reason=marker)).intent == later.intent
    # A resend of the first request leaves alone what came after it.
    assert (ok(await post())["done"], (await owner.turns("chat"))[0].text) == (True, later.text)
    second = await admin.erase("chat", reason="asked again")
    assert (second.continued_in, second.reason) == ((later.intent,), "asked again")
    assert keys_with(world.deployment, marker) == []


async def test_a_stop_of_its_group_or_tenant_holds_for_an_erased_conversation(world, admin, board):
    owner, chat, book = world.owner, await world.connect(turns=True), board.effect("book")
    names = "grouped", "went on", "racing", "alone"

    async def message(name, **options):
        async with chat.turn(name, "book it", **options) as turn:
            await turn.perform(book(name), key="k")

    for name in names:
        async with chat.turn(name, "hello", idle=1, groups=[] if name == "alone" else [name]):
            pass
    for name in names:
        await world.status_becomes(name, "completed")
    await asyncio.gather(*(admin.erase(name, reason="asked", wait=0) for name in names))
    await message("went on")
    await owner.cancel_group("grouped")
    await owner.cancel_group("went on")
    async with open_store(world.deployment.redis.url, watched=True, replicas=0) as store:
        # As if the cancel had been copied to the next intent's partition, and not yet to the erased one's.
        erased, later = (store.intent(world.tenant, id) for id in ("racing", successor("racing")))
        [member] = [m for m in await store.read(erased.partition, groups.memberships(erased)) if m.group]
        ahead = replace(
            await store.read(later.partition, intents.state(later, "")),
            groups=[member._replace(generation=9)],
        )
        found = await successors.inherit(store, later, ["racing"], "m", TurnSnapshot(ahead, None))
        assert [m.generation for m in found.state.groups] == [member.generation]
    for name in ("grouped", "went on"):
        with pytest.raises(rescind.Revoked, match="cancelled"):
            await message(name)
    await admin.cancel_group(rescind.WHOLE_TENANT)
    with pytest.raises(rescind.Revoked, match="cancelled"):
        await message("alone")
    assert board.writes == ["book went on"]

    # Archived as cancelled, it still leads to the intent that it went on in.
    await admin.erase("went on", reason="asked")
    async with open_store(world.deployment.redis.url, watched=True, replicas=0) as store:
        await until(partial(retire, store, store.intent(world.tenant, "went on"), Retention(0, None)))
    assert (await admin.erasure("went on")).continued_in == (successor("went on"),)


async def test_an_erased_conversation_keeps_its_message_ids_and_keys(world, admin, board):
    chat, book = await world.connect(turns=True), board.effect("book")

    async def message(id, key, what=1):
        async with chat.turn("chat", "book it", id=id, idle=1) as turn:
            await turn.perform(book(what), key=key)
            await ToolGate(turn).call("note", {"text": "noted"}, lambda: board.write("noted"))
        return turn.intent.id

    # Twice, so that what it must remember is two intents back.
    await world.owner.stop_turn("chat", turn="stopped")
    for id in ("m1", "m2"):
        await world.status_becomes(await message(id, f"key of {id}"), "completed")
        await admin.erase("chat", reason="asked")
    for id in ("m1", "m2"):
        assert (await refusal(message(id, "new"))).reason_code == "duplicate_message"
        with pytest.raises(rescind.ResultLost, match="erased"):
            await message(f"like {id}", f"key of {id}")
    assert (await refusal(message("m3", "key of m1", 2))).reason_code == "key_conflict"
    with pytest.raises(rescind.Revoked, match="cancelled in turn 'stopped'"):
        await message("stopped", "new")
    assert board.writes == ["book 1", "noted"] * 2


async def test_a_failed_undo_or_clean_up_keeps_its_arguments_unless_the_admin_insists(world, admin, cli):
    @rescind.effect(reversibility="compensatable")
    def book(op, name): ...

    @book.compensate
    def unbook(op, name):
        raise rescind.NotCommitted("closed")

    @rescind.effect(reversibility="reversible")
    def release(op, name):
        raise rescind.NotCommitted("closed")

    owner, agent, id = world.owner, await world.connect(effects=[book, release]), await world.intent()
    async with agent.run(id, version=1) as run:
        await run.perform(book("ana"), key="k")
        await run.register_cleanup(release("ana"))
    await owner.cancel(id)
    await owner.undo(id)
    await until(lambda: world.events(id, "undo_failed"))
    await world.receipt_when(id, lambda receipt: receipt.cleanups.failed)
    with pytest.raises(rescind.Conflict, match=r"failed undos or clean-ups.*: 2"):
        await admin.erase(id, reason="asked")
    await cli("erase", id, "--reason", "asked", "--yes", "--despite-failures")
    assert "is erased" in await cli("erasure", id)
    assert [intent.id for intent in await owner.list(needs_person=True)] == [id]
    await owner.resolve(id, "k", "compensated", reason="by hand")
    assert not await owner.list(needs_person=True)


async def test_a_plain_receipt_says_that_it_was_erased_and_keeps_its_meaning(world, admin):
    @rescind.effect(sentence="Paid {to}")
    def send(op, to):
        if to == "bob":
            raise rescind.NotCommitted("closed")

    agent, id = await world.connect(), await world.intent()
    await perform(agent, id, send("ana"), "a")
    with pytest.raises(rescind.NotCommitted):
        await perform(agent, id, send("bob"), "b")
    await world.owner.cancel(id)
    assert "erased" not in (await world.owner.plain_receipt(id)).text
    await admin.erase(id, reason="asked")
    text = (await world.owner.plain_receipt(id)).text
    assert 'One action of this kind did not happen: the step "send"' in text
    assert "The details have been erased" in text


async def test_a_large_intent_is_erased_in_short_steps_over_http(world, marker):
    owner, api, id = world.owner, await world.http("admin"), await world.intent()
    async with (await world.connect()).run(id, version=1) as run:
        for start in range(0, 150, 30):
            await asyncio.gather(*(run.perform(pay(marker), key=str(n)) for n in range(start, start + 30)))
    await owner.complete(id, reason=marker)

    async def done():
        answer = await api.post(
            f"/intents/{id}/erase", json={"reason": "asked"}, headers={"Idempotency-Key": "e"}
        )
        return answer.json()["done"]

    await until(done)
    assert await done()
    assert keys_with(world.deployment, marker) == []
    events = await owner.history(id)
    assert [event.sequence for event in events] == list(range(1, len(events) + 1))
    assert sum(event.kind == "reported" for event in events) == 150
