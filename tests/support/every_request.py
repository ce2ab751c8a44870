"""A well-formed body for every request, things for them to name, and a way to send them unchecked."""

import asyncio
import json
import secrets
from contextlib import asynccontextmanager

import msgspec
import nats

from rescind_fence import subjects
from tests.support.harness import PATIENCE, until

# In everything that `furnish` stores, and in nothing that `bodies` sends.
SECRET = "zanzibar"
INTENT, EFFECT = "order", {"name": "charge", "timeout": 600}
NOBODY = "0" * 24
NOTHING = {
    "authority": {
        "intent": INTENT,
        "run": NOBODY,
        "version": 1,
        "epoch": 1,
        "scope": "",
        "ceiling": "privileged",
    }
    | {"session": NOBODY, "lease": NOBODY},
    "ticket": NOBODY,
    "question": NOBODY,
    "proposal": NOBODY,
    "approval": NOBODY,
    "token": "0" * 16,
    "tenant": None,
}


class Line:
    def __init__(self, bus, inbox):
        self.bus, self.inbox, self.answers = bus, inbox, asyncio.Queue()

    async def receive(self, message):
        for answer in json.loads(message.data)["answers"]:
            self.answers.put_nowait(answer)

    async def send(self, data):
        await self.bus.publish(subjects.CALLS, data, self.inbox)
        async with asyncio.timeout(PATIENCE):
            return await self.answers.get()

    async def call(self, token, method, body, id=None):
        """`body` may be bytes, which are sent as they are."""
        body = msgspec.Raw(body) if isinstance(body, bytes) else body
        call = {"id": id or secrets.token_hex(12), "method": method, "body": body, "deadline": 2**50}
        return await self.send(msgspec.json.encode({"format": 1, "token": token, "calls": [call]}))

    async def ok(self, *arguments):
        answer = await self.call(*arguments)
        assert "problem" not in answer, (arguments[1], answer)
        return answer.get("body")


@asynccontextmanager
async def line_to(deployment):
    async with await nats.connect(deployment.nats.url("people")) as bus:
        line = Line(bus, f"{subjects.inboxes_of('people')}.{secrets.token_hex(8)}")
        await bus.subscribe(line.inbox, cb=line.receive)
        yield line


def code(answer):
    return answer.get("problem", {}).get("code", "ok")


async def furnish(world, line, token):
    """One of each kind of thing, made with an admin's token. Gives what `bodies` needs to name them."""

    async def make(method, id=None, **changes):
        return await line.ok(token, method, bodies(things)[method] | changes, id)

    things = NOTHING | {"ticket": secrets.token_hex(12), "tenant": world.tenant}
    things["token"] = (await world.root.create_token(SECRET, "viewer", tenant=world.tenant))[1].id
    await make("policy.apply", text=f"# {SECRET}\nrules: [{{effect: wire, then: require_approval}}]")
    await make("intent.create", wanted={"objective": SECRET})
    things["authority"] = (await make("run.open", lease_seconds=300))["authority"]
    assert (await make("operation.admit", things["ticket"], arguments={"to": SECRET}))["attempt"] == 1
    await make("operation.admit", key="wire", effect={"name": "wire"}, arguments={"to": SECRET})
    things["approval"] = (await world.request(INTENT)).id
    things["question"] = (await make("question.ask", text=SECRET))["request"]["id"]
    things["proposal"] = (await make("proposal.make", text=SECRET))["request"]["id"]
    await make("task.submit", tasks=[["t", {"name": "job", "arguments": {"to": SECRET}}]])
    for method in ("kept.save", "mail.send", "artifact.keep"):
        await make(method, value=SECRET)
    await make("note.write", entry={"entry": "constrain", "text": SECRET, "until": None, "withholds": []})
    # A turn that is not opened is soon lost.
    turn = await make("turn.start", text=SECRET)
    opening = bodies(things)["run.open"] | {"intent": turn["intent"], "version": turn["version"]}
    assert (await make("turn.open", bodies(things)["turn.start"]["run"], opening=opening))["authority"]
    await make("intent.cancel", change={"intent": INTENT, "scope": "aside", "reason": SECRET})
    # Separate jobs settle the cancel and close the proposal. After both, nothing changes by itself.
    await until(lambda: world.events(INTENT, "reconciliation_finished"))
    await until(lambda: world.events(INTENT, "lapsed"))
    return things


def bodies(things):
    authority, ticket = things["authority"], things["ticket"]
    of, change, wanted = {"intent": INTENT}, {"change": {"intent": INTENT}}, {"wanted": {"objective": "x"}}
    expecting = {"change": {"intent": INTENT, "expected_version": 1}}
    run, group = {"authority": authority, "scope": ""}, {"selector": {"kind": "group", "name": "g"}}
    lease = {"session": authority["session"], "lease_seconds": 300}
    opening = of | lease | {"version": 1, "scope": ""}
    admit = run | {"key": "k", "effect": EFFECT, "arguments": {}}
    shelf, label = {"shelf": of | {"task": "", "scope": ""}}, {"label": {"name": "n"}}
    ended = {"name": of | {"run": authority["run"]}, "last_word": {"ending": "finished"}}
    constraint = {"entry": "constrain", "text": "x", "until": None, "withholds": []}
    chat = {"conversation": "chat"}
    return {
        "hello": {},
        "intent.get": of,
        "intent.list": {},
        "intent.preview": of,
        "intent.progress": of,
        "intent.scopes": of,
        "intent.packet": of,
        "history.read": of,
        "feed.read": {"cursor": "oldest", "kinds": ["noted"]},
        "receipt.get": of,
        "receipt.plain": of,
        "operation.list": of,
        "operation.get": of | {"key": "k"},
        "operation.search": {},
        "group.get": group,
        "group.paused": {},
        "group.preview": group,
        "group.members": group,
        "group.receipt": group,
        "group.outcomes": group,
        "group.list": {},
        "group.check_name": {"group": "g"},
        "task.get": of | {"task": "t"},
        "task.list": of,
        "task.count": of,
        "limits.get": {},
        "kept.recall": shelf | label | {"version": 1},
        "kept.list": shelf,
        "mail.receive": of | {"mailbox": "m", "after": 0},
        "budget.get": of,
        "artifact.get": of | {"name": "a"},
        "artifact.list": of,
        "inbox.get": of | {"id": things["question"]},
        "inbox.list": {},
        "policy.get": {},
        "policy.rehearse": {"text": "rules: []", "since": "2020-01-01T00:00:00Z"},
        "note.read": of | {"ledger": "constraint"},
        "token.list": {"tenant": things["tenant"]},
        "store.partitions": {},
        "run.get": of | {"run": authority["run"]},
        "run.check": run,
        "run.open": opening,
        "acknowledgements.get": of | {"agent": "a"},
        "acknowledgements.add": of | {"agent": "a", "read": {"version": 1, "keys": ["k"]}},
        "turn.list": chat,
        "turn.start": chat | {"run": "3" * 24, "text": "x"},
        "turn.open": {"opening": opening},
        "turn.briefing": {"authority": authority},
        "turn.stop": chat,
        "heartbeat": lease | {"watches": [[INTENT, authority["lease"], 1]]},
        "run.unfenced": run | {"names": ["search"]},
        "call.identify": run | {"stem": f"book:{'0' * 20}", "call_id": "1" * 64},
        "call.link": run | {"call": "1" * 32, "key": "k", "fingerprint": "2" * 32},
        "call.outcomes": run | {"calls": [{"call": "1" * 32, "tool": "book", "run": authority["run"]}]},
        "call.describe": run | {"keys": ["k"]},
        "call.told": run | {"operations": [{"key": "k", "state": "committed"}]},
        "operation.enquire": {"admit": admit},
        "operation.admit": admit,
        "operation.extend": of | {"key": "k", "ticket": ticket},
        "operation.report_state": of
        | {"key": "k", "ticket": ticket, "state": {"resource": "r", "reference": "1"}},
        "operation.report": of | {"scope": "", "key": "k", "ticket": ticket, "finding": {"found": "absent"}},
        "operation.redeclare": {"admit": admit | {"key": "lost"}, "ticket": "1" * 24, "attempt": 1},
        "operation.resolve": of | {"key": "k", "state": "committed", "reason": "x"},
        "effects.offer": {"address": f"{subjects.INBOXES}.a.b", "effects": [["other", "x"]], "seconds": 1},
        "gateway.perform": {
            "ticket": "2" * 24,
            "order": run | {"effect": "charge", "target": "x", "arguments": {}, "key": "far"},
        },
        "cleanup.register": run | {"effect": {"name": "tidy"}, "arguments": {}},
        "task.submit": of | {"version": 1, "scope": "", "tasks": [["u", {"name": "job", "arguments": {}}]]},
        "task.adopt": of | {"version": 1, "task": "t"},
        "task.queued": {"names": ["job"]},
        "task.reserve": {"names": ["job"], "room": 1},
        "task.start": {"run": opening, "task": "t"},
        "task.rest": {"authority": authority, "resting": True},
        "limits.set": {"wanted": {"running": 7}},
        "kept.save": run | label | {"value": 1},
        "mail.send": run | of | {"mailbox": "m", "value": 1},
        "budget.set": of | {"amounts": {"execution": 5}},
        "budget.spend": run | {"pot": "execution", "amount": 1},
        "artifact.keep": run | {"name": "a", "kind": "plan", "value": 1, "depends_on": {}},
        "artifact.cache_key": run | {"inputs": "0" * 64, "depends_on": {}},
        "question.ask": run | {"text": "x", "options": [], "seconds": 600},
        "proposal.make": of | {"scope": "", "text": "x", "patch": {"objective": "y"}},
        "approval.decide": of | {"id": things["approval"], "note": "", "yes": True},
        "question.answer": of | {"id": things["question"], "note": "", "answer": "x"},
        "proposal.decide": of | {"id": things["proposal"], "note": "", "yes": False},
        "note.write": of | {"scope": "", "entry": constraint},
        "policy.apply": {"text": "rules: []"},
        "intent.undo": of,
        "intent.erase": of | {"reason": "x"},
        "intent.erasure": of,
        "store.recover": {"ruling": "nothing_lost", "reason": "x"},
        "token.create": {"digest": secrets.token_hex(32), "actor": "x", "role": "viewer"}
        | {"tenant": things["tenant"]},
        "token.declare": {
            "wanted": {"digest": secrets.token_hex(32), "actor": "x", "role": "viewer"}
            | {"tenant": things["tenant"]}
        },
        "token.declare_set": {"name": secrets.token_hex(8), "members": [{"id": things["token"]}]},
        "token.rotate": {"id": things["token"], "digest": secrets.token_hex(32)},
        "token.revoke": {"id": things["token"]},
        # No URL, since damage to one would make an endpoint of somebody else's address.
        "webhook.add": {"url": "none"},
        "webhook.list": {},
        **{f"webhook.{verb}": {"webhook": "wh_0"} for verb in ("get", "test", "rotate", "remove")},
        "run.tell": {"news": [ended]},
        "intent.pause": change,
        "intent.resume": change | {"which": {"number": 1}},
        "intent.defer": change | {"until": "2400-01-01T00:00:00Z"},
        "intent.amend": expecting | {"patch": {"objective": "y"}},
        "intent.supersede": expecting | wanted,
        "intent.end": change | {"kind": "completed"},
        "intent.cancel": change,
        "intent.reopen": expecting | wanted,
        "group.change": group | {"action": "cancel"},
        # Last, so that no other request finds an intent that this one made.
        "intent.create": change | wanted | {"groups": ["g"]},
    }
