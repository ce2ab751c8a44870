"""A run that is driven request by request, to test what the control plane makes of tool calls."""

import secrets

from rescind_fence import limits
from rescind_fence.model import call_keys
from tests.support.every_request import line_to

ERROR = "SeatTaken: 14C is taken"


class Caller:
    def __init__(self, line, token, authority):
        self.line, self.token, self.authority = line, token, authority
        self.intent, self.tickets = authority["intent"], {}

    async def send(self, method, **body):
        """A request of the run's. Gives the whole answer."""
        run = {"authority": self.authority, "scope": self.authority["scope"]}
        return await self.line.call(self.token, method, run | body)

    async def ok(self, method, **body):
        answer = await self.send(method, **body)
        assert "problem" not in answer, answer
        return answer.get("body")

    async def admit(self, key, *, scope=None, arguments=None, **effect):
        ticket = secrets.token_hex(12)
        body = {"authority": self.authority, "scope": scope or self.authority["scope"], "key": key}
        body |= {"effect": {"name": "book", "timeout": 600} | effect, "arguments": arguments or {}}
        admission = await self.line.ok(self.token, "operation.admit", body, ticket)
        if admission.get("attempt"):
            self.tickets[key] = ticket
        return admission

    async def about(self, method, key, **body):
        return await self.ok(
            method, **{"intent": self.intent, "key": key, "ticket": self.tickets[key]} | body
        )

    async def report(self, key, found, **body):
        return await self.about("operation.report", key, finding={"found": found}, **body)

    async def report_failure(self, key, error=ERROR, **body):
        finding = {"found": "unknown", "detail": error}
        return await self.about("operation.report", key, finding=finding, failed=True, **body)

    async def fail(self, key, error=ERROR, **options):
        assert (await self.admit(key, **options))["attempt"]
        await self.report_failure(key, error)

    async def commit(self, key, **options):
        assert (await self.admit(key, **options))["attempt"]
        await self.report(key, "committed")

    async def declare(self, *names, **body):
        return await self.ok("run.unfenced", names=names, **body)

    async def identify(self, call_id="", *, tool="book", arguments=None, **body):
        stem = call_keys.stem(tool, arguments or {})
        digests = {"call_id": call_id and limits.digest(call_id), "written": limits.digest(stem)}
        return (await self.ok("call.identify", stem=stem, **digests | body))["key"]

    async def end(self):
        name = {"intent": self.intent, "run": self.authority["run"]}
        await self.ok("run.tell", news=[{"name": name, "last_word": {"ending": "finished"}}])


async def caller(world, intent=None, *, version=1, scope=""):
    """Opens a run, in a new intent if none is given."""
    line = await world.enter_async_context(line_to(world.deployment))
    token = (await world.profile("worker")).token
    opening = {"intent": intent or await world.intent(), "version": version, "scope": scope}
    opened = await line.ok(
        token, "run.open", opening | {"session": secrets.token_hex(12), "lease_seconds": 300}
    )
    return Caller(line, token, opened["authority"])


async def stopped_in_doubt(world, error=ERROR, ability="web_search", **options):
    """A cancelled intent whose one run had an ability outside the gate, and a call that failed."""
    run = await caller(world, await world.intent(**options))
    await run.declare(ability)
    await run.fail("seat", error)
    await run.end()
    await world.owner.cancel(run.intent)
    await world.status_becomes(run.intent, "cancelled")
    return run.intent
