"""Every request against every role, and against another tenant's things."""

import json
import re

import pytest

import rescind
from rescind_controlplane.server.routes import ROUTES
from rescind_controlplane.transports.http.api import ENDPOINTS
from tests.support.every_request import NOTHING, SECRET, bodies, code, furnish, line_to

# Written out, and never derived from the routes: to add or loosen one takes a change here too.
MATRIX = {
    "admin owner system reviewer viewer worker gateway": """
        hello intent.get intent.list intent.preview intent.progress intent.packet history.read receipt.get
        receipt.plain
        intent.scopes
        operation.list operation.get operation.search group.get group.paused group.preview group.receipt
        group.members group.outcomes group.list group.check_name turn.list feed.read
        task.get task.list task.count limits.get kept.recall kept.list mail.receive budget.get artifact.get
        artifact.list inbox.get inbox.list policy.get note.read""",
    "admin owner system reviewer worker": "proposal.make",
    "admin owner system worker": "intent.end task.submit task.adopt note.write turn.stop",
    "admin owner system": """
        intent.create intent.supersede intent.cancel intent.reopen intent.pause intent.defer intent.resume
        intent.amend group.change budget.set""",
    "admin owner reviewer": "question.answer",
    "admin owner": "operation.resolve proposal.decide intent.undo",
    "admin reviewer": "approval.decide",
    "admin worker gateway": """
        operation.admit operation.enquire operation.report operation.report_state operation.redeclare
        operation.extend effects.offer cleanup.register""",
    "admin worker": """
        run.open run.get run.check run.tell heartbeat gateway.perform task.reserve task.start task.rest
        kept.save mail.send budget.spend artifact.keep artifact.cache_key question.ask task.queued
        call.link call.outcomes call.describe call.told
        acknowledgements.get acknowledgements.add
        run.unfenced call.identify turn.start turn.open turn.briefing""",
    "admin": """
        limits.set policy.apply policy.rehearse token.create token.declare token.list token.rotate
        token.revoke token.declare_set intent.erase intent.erasure
        webhook.add webhook.list webhook.get webhook.test webhook.rotate webhook.remove""",
    "root": "store.partitions store.recover",
}
MAY = {method: roles.split() for roles, methods in MATRIX.items() for method in methods.split()}


@pytest.fixture
async def line(deployment):
    async with line_to(deployment) as opened:
        yield opened


def test_the_matrix_and_the_bodies_cover_every_route():
    assert sorted(" ".join(MATRIX.values()).split()) == sorted(ROUTES) == sorted(bodies(NOTHING))
    assert not [
        method for method, roles in MAY.items() if "viewer" in roles and ROUTES[method].request.changes
    ]


@pytest.mark.parametrize("role", rescind.Role)
async def test_a_role_is_let_through_where_the_matrix_says_and_nowhere_else(world, line, role):
    api, allowed = await world.http(role), set()
    for method, body in bodies(NOTHING).items():
        answer = await line.call(api.token, method, body)
        assert code(answer) in outcomes(method), (method, answer)
        if not re.search("needs one of the roles|needs the root token", json.dumps(answer)):
            allowed.add(method)
    assert allowed == {method for method, roles in MAY.items() if role in roles}

    for endpoint in ENDPOINTS:
        path = re.sub(r"{\w+}", "1", endpoint.path.removeprefix("/v1"))
        # The role is checked before the query, so nothing here is carried out.
        response = await api.request(endpoint.method, path, params={"no-such": "parameter"})
        assert (response.status_code != 403) == (role in MAY[endpoint.request.method]), endpoint.name


async def test_without_a_token_nothing_is_answered(line):
    for token in ("", "rsc_unknown"):
        assert {code(await line.call(token, *asked)) for asked in bodies(NOTHING).items()} == {"forbidden"}


@pytest.mark.parametrize("role", ["admin", "worker", "gateway"])
async def test_another_tenants_things_are_as_if_they_did_not_exist(world, line, role):
    # The same actor in all three tenants, so that nothing but the tenant tells them apart.
    own = (await world.profile("admin", actor="sam")).token
    stranger, control = [
        (await world.profile(role, actor="sam", tenant=f"{world.tenant}:{n}")).token for n in (1, 2)
    ]
    things = await furnish(world, line, own)
    asked = bodies(things)

    async def seen():
        # These two tell the time.
        reads = [
            m
            for m in asked
            if not ROUTES[m].request.changes and m not in ("intent.packet", "intent.progress")
        ]
        answers = {method: await line.call(own, method, asked[method]) for method in reads}
        return {method: answer.get("problem") or answer.get("body") for method, answer in answers.items()}

    before = await seen()
    showing = {method for method, body in before.items() if SECRET in json.dumps(body)}
    assert showing >= {
        "intent.get",
        "history.read",
        "receipt.get",
        "operation.get",
        "task.get",
        "kept.recall",
    }
    assert showing >= {"mail.receive", "artifact.get", "inbox.get", "policy.get", "note.read", "token.list"}

    # What the control names exists in no tenant.
    unreal = json.loads(json.dumps(bodies(NOTHING | {"tenant": "nobody's"})).replace('"order"', '"no order"'))
    unreal["gateway.perform"]["order"] = unreal["gateway.perform"].pop("no order")
    for method, body in asked.items():
        answer = await line.call(stranger, method, body)
        assert code(answer) in outcomes(method), (method, answer)
        assert SECRET not in json.dumps(answer), method
        assert outline(answer) == outline(await line.call(control, method, unreal[method])), method
    assert await seen() == before


def outcomes(method):
    """The body of `webhook.add` is refused on purpose."""
    return "ok", "not_found", "conflict", "forbidden", *["invalid"] * (method == "webhook.add")


def outline(answer):
    def shape(value):
        if isinstance(value, dict):
            return {name: item if name == "code" else shape(item) for name, item in value.items()}
        return [shape(item) for item in value] if isinstance(value, list) else type(value)

    return shape(answer.get("problem") or answer.get("body"))
