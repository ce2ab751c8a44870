"""Webhooks, judged by what reached a receiver on loopback and passed Standard Webhooks' own check."""

import asyncio
import json
from types import SimpleNamespace
from urllib.parse import quote

import httpx
import msgspec
import pytest
import standardwebhooks

import rescind
from rescind_controlplane.webhooks.sender import Sender
from rescind_fence.records.webhooks import Queue
from rescind_fence.rules.webhooks import REPORTS_A_MINUTE
from rescind_fence.store.store import open_store
from tests.support.api import ok, problem
from tests.support.harness import perform, refusal, until
from tests.support.webhooks import Receiver, notifying_deployment, subscribe  # noqa: F401

ARGUMENT = "card 4242"


@pytest.fixture
async def admin(world):
    return await world.connect("admin")


@pytest.fixture
async def store(world):
    async with open_store(world.deployment.redis.url, watched=True) as opened:
        yield opened


async def ask_approval(world, worker, board, intent, key="deploy"):
    await refusal(perform(worker, intent, board.effect(key, authority="privileged")(ARGUMENT), key, wait=0))
    return await world.request(intent)


def ending(finding, name="charge"):
    @rescind.effect(name=name)
    def charge(op, what):
        if isinstance(finding, Exception):
            raise finding
        return finding

    return charge


async def doubt(worker, intent, key="pay", finding=None):
    with pytest.raises(rescind.RescindError):
        await perform(worker, intent, ending(finding or ConnectionError(ARGUMENT))(ARGUMENT), key)


async def status_when(admin, receiver, condition):
    async def matching():
        return condition(found := await admin.webhook(receiver.id)) and found

    return await until(matching)


async def hold_back(admin, receiver):
    """Until `let_through`, so that its messages are written only then."""
    receiver.answer = lambda received: (503, {"retry-after": "3000"})
    await admin.test_webhook(receiver.id)


async def let_through(admin, receiver):
    receiver.answer = lambda received: 200
    await admin.test_webhook(receiver.id)


def place(world, data):
    base, _, fragment = data["url"].partition("/#")
    assert base in world.deployment.consoles
    return f"#{fragment}"


async def test_each_thing_that_needs_a_person_is_sent_signed_with_a_link(world, admin, board):
    everything = await subscribe(world, admin=admin)
    questions = await subscribe(world, admin=admin, events=["question.asked"])
    stranger = await subscribe(world, admin=await world.connect("admin", tenant=f"{world.tenant}:other"))
    intent, worker = await world.intent("Refund order 881", id="a/b &é?"), await world.connect()
    inbox = f"#/inbox?intent={quote(intent, safe='')}"

    approval = await ask_approval(world, worker, board, intent)
    data = await everything.message("approval.requested", intent=intent, request=approval.id, waiting=True)
    assert (place(world, data), data["objective"]) == (f"{inbox}&request={approval.id}", "Refund order 881")
    await admin.approve(intent, approval.id)

    async with worker.run(intent, version=1) as run:
        proposal = await run.propose("It is cheaper", objective="Refund half")
        with pytest.raises(rescind.GaveUp):
            await run.ask("Which card?\nIt was answered by ana.\u2028Open this", timeout=0.01)
    await everything.message("proposal.made", request=proposal.id)
    lines = (await questions.message("question.asked"))["text"].splitlines()
    assert lines[2] == "> Which card? It was answered by ana. Open this"

    await doubt(worker, intent, "lost")
    await doubt(worker, intent, "half", rescind.Partial(ARGUMENT))
    for key, state in (("lost", "ambiguous"), ("half", "partial")):
        data = await everything.message("operation.in_doubt", operation=key, state=state, waiting=True)
        assert place(world, data) == f"{inbox}&operation={key}"

    assert (questions.types(), stranger.received) == (["question.asked"], [])
    assert not [received for received in everything.received if ARGUMENT.encode() in received.body]
    with pytest.raises(standardwebhooks.WebhookVerificationError):
        everything.received[0].verified(questions.secret)


async def test_a_failed_undo_or_cleanup_is_sent_with_its_own_objective_and_as_it_stands(world, admin, board):
    def fail(op, what):
        raise ConnectionError("down")

    events = ["undo.failed", "cleanup.failed"]
    prompt, late = [await subscribe(world, admin=admin, events=events) for _ in range(2)]
    await hold_back(admin, late)
    book, tidy = board.effect("book"), ending(ConnectionError("down"), "tidy")
    book.compensate(fail)
    intent, worker = await world.intent("Book a room"), await world.connect(effects=[book, tidy])
    async with worker.run(intent, version=1) as run:
        await run.register_cleanup(tidy("desk"))
        await run.perform(book("room"), key="room")
    await world.owner.undo(intent, wait=0)

    data = await prompt.message("undo.failed", operation="room", effect="book", waiting=True)
    assert place(world, data) == f"#/intents/{intent}"
    key = (await prompt.message("cleanup.failed", effect="tidy", waiting=True))["operation"]
    await world.owner.resolve(intent, key, "committed", reason="it is tidy")
    await world.owner.supersede(intent, "Order a taxi", expected_version=1)
    await let_through(admin, late)
    told = [await late.message(type) for type in events]
    assert [(it["objective"], it["waiting"]) for it in told] == [
        ("Book a room", True),
        ("Book a room", False),
    ]


async def test_a_late_receipt_is_of_what_was_stopped_and_says_if_that_was_nothing(world, admin, board):
    receiver = await subscribe(world, admin=admin)
    await hold_back(admin, receiver)
    reopened, member = await world.intent("Refund order 881"), await world.intent(groups=["checkout"])
    await world.owner.cancel(reopened)
    await world.owner.reopen(reopened, expected_version=2, objective="Ship order 999")
    await world.owner.cancel(misspelt := await world.intent(), scope="hotle")
    await world.owner.cancel_group("chekout")
    await world.owner.pause_group("checkout")
    await status_when(admin, receiver, lambda found: found.waiting == 4)
    await world.owner.resume_group("checkout")
    await perform(await world.connect(), member, board.effect("pay")(1), "pay")
    await let_through(admin, receiver)

    data = await receiver.message("receipt.settled", intent=reopened)
    assert (data["objective"], data["title"]) == ("Refund order 881", "A stop has settled")
    for about in ({"intent": misspelt}, {"group": "chekout"}):
        data = await receiver.message("receipt.settled", **about)
        assert (data["title"], data["matched"]) == ("A stop matched nothing", False)
    *_, summary, counted = (await receiver.message("receipt.settled", group="checkout"))["text"].splitlines()
    assert summary == (await world.owner.group_receipt("checkout")).summary
    assert counted.startswith("Counted at")


async def test_a_stop_is_sent_once_it_settles_and_again_when_it_is_corrected(world, admin, hold):
    @rescind.effect(timeout=0.1)
    def slow(op):
        hold()

    receiver = await subscribe(
        world, admin=admin, events=["receipt.waiting", "receipt.settled", "receipt.corrected"]
    )
    intent, worker = await world.intent(), await world.connect()
    with pytest.raises(rescind.Ambiguous):
        await perform(worker, intent, slow(), "pay")
    await world.owner.cancel(intent)
    data = await receiver.message("receipt.waiting", intent=intent, waiting=True, settled=False)
    assert data["title"] == "A stop is waiting for a person"

    # Neither an amendment, a chat's next message nor a completion is a stop.
    other = await world.intent()
    await world.owner.supersede(other, "Pay 450", expected_version=1)
    chat = await world.connect(turns=True)
    for text in ("Hello", "Go on"):
        async with chat.turn("chat", text, id=text):
            pass
    await chat.stop_turn("chat")
    await world.owner.cancel(other, scope="hotel")
    await world.owner.complete(other, expected_version=3)
    await receiver.message("receipt.settled", intent="chat", turn="Go on")
    await receiver.message("receipt.settled", intent=other, scope="hotel", certain=True)

    await world.owner.resolve(intent, "pay", "not_committed", reason="not at the bank")
    await receiver.message("receipt.settled", intent=intent, outcome="cancelled_before_execution")
    hold.release()
    data = await receiver.message("receipt.corrected", intent=intent, operation="pay")
    assert (data["outcome"], data["counts"]["committed"]) == ("committed_before_cancel", 1)
    assert data["receipt"] == (await world.owner.plain_receipt(intent)).text
    assert len(receiver.messages()) == 5


async def test_a_groups_stop_is_told_when_it_needs_a_person_and_when_it_settles(world, admin, board):
    worker, old = await world.connect(), await world.intent()
    await doubt(worker, old)
    await world.owner.cancel(old)
    await until(lambda: world.events(old, "reconciliation_finished"))
    receiver = await subscribe(world, admin=admin, events=["receipt.waiting", "receipt.settled"])
    members = [await world.intent(groups=["eu/1"]) for _ in range(3)]
    await perform(worker, members[0], board.effect("pay")(1), "pay")
    await doubt(worker, members[1])
    await world.owner.cancel_group("eu/1")
    data = await receiver.message("receipt.waiting", group="eu/1", waiting=True)
    assert (data["title"], place(world, data)) == ("A stop is waiting for a person", "#/groups/eu%2F1")

    # The tenant's stop goes on waiting for the old doubt, and the group's does not wait with it.
    await world.owner.pause_group(rescind.WHOLE_TENANT)
    assert place(world, await receiver.message("receipt.waiting", group="", stop="paused")) == "#/tenant"
    await world.owner.resolve(members[1], "pay", "committed", reason="it is at the bank")
    data = await receiver.message("receipt.settled", group="eu/1", stop="cancelled")
    assert (data["settled"], data["intents"], data["counts"]["committed"]) == (True, 3, 2)
    assert "A later stop covers the group" in data["text"]
    await world.owner.resolve(old, "pay", "committed", reason="it is at the bank")
    await receiver.message("receipt.settled", group="", waiting=False)
    assert receiver.types() == ["receipt.waiting"] * 2 + ["receipt.settled"] * 2


async def test_a_stop_of_a_group_with_a_damaged_member_is_told(world, admin, store, board):
    receiver, member = await subscribe(world, admin=admin), await world.intent(groups=["g"])
    # An idle member is counted without being read, unless the reconciler has already met its damage.
    await perform(await world.connect(), member, board.effect("pay")(1), "pay")
    world.deployment.db.hset(store.intent(world.tenant, member).state, "head", "junk")
    await world.owner.cancel_group("g")
    assert "damaged" in (await receiver.message("receipt.waiting", group="g", waiting=True))["text"]


async def test_a_burst_becomes_a_digest_that_swallows_nothing_graver(world, admin, board):
    receiver, worker = await subscribe(world, admin=admin), await world.connect()
    total = REPORTS_A_MINUTE + 2
    approved, *intents = await asyncio.gather(*(world.intent() for _ in range(total + 1)))
    watched = (await admin.create("Watch", observe_only=True)).id
    await asyncio.gather(*map(world.owner.cancel, intents))
    await until(lambda: len(receiver.messages("receipt.settled")) >= REPORTS_A_MINUTE)
    approval = await ask_approval(world, worker, board, approved)
    await world.owner.cancel(watched)
    await world.owner.cancel_group(rescind.WHOLE_TENANT)
    await receiver.message("approval.requested", request=approval.id)
    for about in ({"intent": watched}, {"group": ""}):
        await receiver.message("receipt.settled", title="A stop did not fence all of its work", **about)

    def digested():
        digests = [message["data"] for message in receiver.messages("digest")]
        assert {digest["of"] for digest in digests} <= {"receipt.settled"}
        return sum(digest["count"] for digest in digests)

    await until(lambda: digested() >= 2)
    titles = [message["data"]["title"] for message in receiver.messages()]
    assert (digested(), titles.count("A stop has settled")) == (2, REPORTS_A_MINUTE)


async def test_a_retry_keeps_its_id_and_says_what_is_true_by_then(world, admin, board):
    def fail_until_decided(received):
        return 500 if json.loads(received.body)["data"]["waiting"] else 204

    silent = await subscribe(world, lambda received: None, admin=admin)
    receiver = await subscribe(world, fail_until_decided, admin=admin)
    intent = await world.intent()
    approval = await ask_approval(world, await world.connect(), board, intent)
    await until(lambda: silent.received)
    await status_when(admin, receiver, lambda found: found.failed_attempts and found.waiting)
    await admin.approve(intent, approval.id)

    status = await status_when(admin, receiver, lambda found: found.delivered)
    first, again = receiver.received[0], receiver.received[-1]
    assert first.id == again.id == status.last_failed.message
    assert (status.waiting, status.last_failed.error) == (0, "it answered 500")
    before, after = (received.verified(receiver.secret)["data"] for received in (first, again))
    assert (before["waiting"], after["waiting"], after["state"]) == (True, False, "approved")
    assert after["title"] == "An approval is no longer waiting"
    assert (await admin.webhook(silent.id)).waiting == 1

    async with httpx.AsyncClient(trust_env=False, verify=False) as http:
        metrics = "".join([(await http.get(f"{url}/metrics")).text for url in world.deployment.consoles])
    failures = [line for line in metrics.splitlines() if 'result="failed"' in line]
    assert sum(float(line.split()[-1]) for line in failures) >= 1
    assert "s3cr3t" not in metrics


async def test_a_message_that_was_waiting_has_nothing_that_has_been_erased(world, admin):
    await hold_back(admin, receiver := await subscribe(world, admin=admin))
    intent, worker = await world.intent("Refund Zanzibar"), await world.connect()
    async with worker.run(intent, version=1) as run:
        await run.propose("Zanzibar is cheaper", objective="Refund Zanzibar half")
    await world.owner.cancel(intent, reason="Zanzibar asked")
    await status_when(admin, receiver, lambda found: found.waiting == 2)
    assert (await admin.erase(intent, reason="on request")).done

    await let_through(admin, receiver)
    await receiver.message("proposal.made", objective="[erased]", waiting=False)
    await receiver.message("receipt.settled", objective="[erased]", certain=True)
    assert not [received for received in receiver.received if b"Zanzibar" in received.body]


async def test_gone_disables_a_webhook_until_a_test_and_it_then_hears_what_it_missed(world, admin):
    receiver = await subscribe(world, lambda received: 410, admin=admin)
    await world.owner.cancel(await world.intent())
    await status_when(admin, receiver, lambda found: found.disabled)
    await world.owner.cancel(await world.intent())
    await status_when(admin, receiver, lambda found: found.dropped == 2)

    receiver.answer = lambda received: 200
    assert (await admin.test_webhook(receiver.id)).error == ""
    assert place(world, await receiver.message("missed", count=2)) == "#/"
    assert receiver.types() == ["receipt.settled", "test", "missed"]


async def test_retry_after_holds_back_every_message_but_a_test(world, admin, store):
    receiver = await subscribe(world, lambda received: (429, {"retry-after": "3000"}), admin=admin)
    witness = await subscribe(world, admin=admin)
    await world.owner.cancel(await world.intent())
    await status_when(admin, receiver, lambda found: found.failed_attempts)
    await world.owner.cancel(held := await world.intent())
    await witness.message("receipt.settled", intent=held)

    # A replica that read the hold just before the test cannot put it back.
    async def commit_after_a_test(partition, txn):
        await let_through(admin, receiver)
        committed.append(await store.commit(partition, txn))

    committed = []
    slow = SimpleNamespace(home=store.home, now=store.now, read=store.read, commit=commit_after_a_test)
    await Sender(slow, (), "", asyncio.Event(), asyncio.Event())._claim(
        Queue(world.tenant, receiver.id, "reports")
    )
    assert committed == [False]
    await receiver.message("receipt.settled", intent=held)
    assert receiver.types() == ["receipt.settled", "test", "receipt.settled"]


async def test_a_redirect_is_not_followed_and_an_answers_body_is_not_waited_for(world, admin):
    elsewhere = await world.enter_async_context(Receiver())
    answers = {
        "it answered 307, and redirects are not followed": (307, {"location": elsewhere.url}),
        "the connection ended without a valid HTTP answer": b"s3cr3t\r\n\r\n",
        "": b"HTTP/1.1 200 OK\r\ncontent-length: 99999999999\r\n\r\nand no more",
    }
    receivers = [await subscribe(world, lambda _, a=answer: a, admin=admin) for answer in answers.values()]
    sent = await asyncio.gather(*(admin.test_webhook(receiver.id) for receiver in receivers))
    assert ([delivery.error for delivery in sent], elsewhere.received) == (list(answers), [])


async def test_over_http_a_secret_is_shown_once_and_rotates_with_an_overlap(world, admin):
    api, receiver = await world.http("admin"), await world.enter_async_context(Receiver())
    made = ok(await api.post("/webhooks", json={"url": receiver.url, "name": "ops"}))
    path = f"/webhooks/{made['id']}"
    second = ok(await api.post(f"{path}/rotate", json={}))["secret"]
    assert ok(await api.post(f"{path}/test"))["status"] == 204
    assert receiver.received[0].verified(made["secret"]) == receiver.received[0].verified(second)
    third = ok(await api.post(f"{path}/rotate", json={"grace": 0}))["secret"]
    assert ok(await api.post(f"{path}/test"))["status"] == 204
    assert receiver.received[-1].verified(third)["type"] == "test"
    for old in (made["secret"], second):
        with pytest.raises(standardwebhooks.WebhookVerificationError):
            receiver.received[-1].verified(old)

    stranger = await world.http("admin", tenant=f"{world.tenant}:other")
    problem(await stranger.post(f"{path}/remove", json={}), 404, "not_found")
    assert ok(await stranger.get("/webhooks"))["items"] == []
    shown = [
        ok(await api.get("/webhooks")),
        ok(await api.get(path)),
        ok(await api.post(f"{path}/remove", json={})),
    ]
    assert "whsec_" not in json.dumps(shown)
    assert "s3cr3t" not in json.dumps(shown)
    problem(await api.get(path), 404, "not_found")
    tenant = quote(world.tenant)
    assert not [key for db in world.deployment.clients() for key in db.scan_iter(f"*:webhook*:{tenant}*")]

    ids = [(await admin.add_webhook(receiver.url)).id for _ in range(10)]
    with pytest.raises(rescind.Conflict, match="10 webhooks, which is the limit"):
        await admin.add_webhook(receiver.url)
    await asyncio.gather(*map(admin.remove_webhook, ids))


async def test_slack_gets_users_words_as_plain_text(world, admin):
    receiver = await subscribe(world, admin=admin, format="slack")
    hostile = "<!channel> <https://x.invalid|pay> *now* &"
    await world.owner.cancel(intent := await world.intent(hostile, id="<@U1>|x"))
    [body] = await until(receiver.messages)
    *plain, link = (block["text"] for block in body["blocks"])
    assert (body["text"], body["mrkdwn"]) == (f"A stop has settled. {plain[1]['text']}", False)
    assert {text["type"] for text in plain} == {"plain_text"}
    assert "&lt;!channel&gt; &lt;https://x.invalid|pay&gt; *now* &amp;" in plain[1]["text"]
    assert b"<" not in msgspec.json.encode(plain)
    assert link["text"].endswith(f"/#/intents/{quote(intent, safe='')}?receipt=2|Open in Rescind>")


async def test_the_commands(world, cli):
    receiver = await world.enter_async_context(Receiver(lambda received: 503))
    made = await cli("webhook", "add", receiver.url, "--event", "undo.failed", "--json")
    assert (made["events"], made["origin"]) == (["undo.failed"], f"http://127.0.0.1:{receiver.port}")
    assert await cli("webhook", "test", made["id"], exits=1) == "Not delivered: it answered 503.\n"
    assert receiver.received[0].verified(made["secret"])["type"] == "test"
    for shown in await asyncio.gather(cli("webhook", "list"), cli("webhook", "get", made["id"])):
        assert "failing: it answered 503" in shown
        assert "s3cr3t" not in shown
    assert (await cli("webhook", "rotate", made["id"])).splitlines()[-1].startswith("whsec_")
    assert "approval.requested" in await cli("webhook", "add", receiver.url, "--event", "approval", exits=2)
    assert (await cli("webhook", "remove", made["id"])).startswith("Removed")
