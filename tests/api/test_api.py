"""The HTTP API as people and outside systems use it."""

import asyncio
from urllib.parse import quote

import httpx
import msgspec
import pytest

import rescind
from rescind_controlplane.transports.http.api import ENDPOINTS
from tests.support.api import following, ok, problem
from tests.support.harness import perform, refusal, until


@pytest.fixture
async def api(world):
    return await world.http("owner", actor="ana")


async def test_a_task_is_submitted_on_the_same_terms_as_from_the_sdk(world, api):
    intent = await world.intent()
    terms = {"goal": "be kind", "effects": ["mail"], "ceiling": "minor", "speculative": True}
    terms |= {"artifact": "card", "evidence": ["proof"], "priority": 3, "budget": {"execution": 5}}
    body = {"name": "greet", "version": 1, "task_id": "over-http", **terms}
    ok(await api.post(f"/intents/{intent}/tasks", json=body), 201)
    twin = await world.owner.submit(rescind.TaskCall("greet", {}), intent, version=1, **terms)
    assert (await world.owner.task(intent, "over-http")).terms == twin.terms


async def test_a_budget_given_with_a_task_bounds_what_that_task_spends(world, api, worker):
    intent = await world.intent(budget={"execution": 10})

    @worker.task
    async def spend(run):
        for spent in range(10):
            try:
                await run.spend(1)
            except rescind.Refused as refused:
                return [spent, refused.decision.reason_code]
        return "unbounded"

    path, body = f"/intents/{intent}/tasks", {"name": "spend", "version": 1}
    problem(await api.post(path, json=body | {"budget": {"execution": 11}}), 403, "forbidden")
    task = ok(await api.post(path, json=body | {"budget": {"execution": 3}}), 201)["id"]
    await world.serve(worker)
    assert (await world.owner.result(intent, task, wait=30)).value == [3, "budget_exhausted"]
    assert ok(await api.get(f"/intents/{intent}/budget"))["execution"]["left"] == 7


async def test_a_cancel_over_http_stops_a_run_and_gives_its_receipt(world, api, board):
    intent = ok(await api.post("/intents", json={"objective": "Pay 500"}), 201)["id"]
    run, stopped = await world.idle_run(await world.connect(), intent)
    await run.perform(board.effect("pay")(500), key="pay")
    assert ok(await api.get(f"/intents/{intent}/impact"))["runs"] == 1

    receipt = ok(await api.post(f"/intents/{intent}/cancel?wait=20", json={"reason": "a mistake"}))
    assert (receipt["outcome"], receipt["settled"]) == ("committed_before_cancel", True)
    assert ((await stopped).actor, (await stopped).reason) == ("ana", "a mistake")


async def test_a_change_needs_the_etag_of_the_version_that_was_read(world, api):
    path = f"/intents/{await world.intent()}"
    tag, change = (await api.get(path)).headers["etag"], {"changes": {"add_constraints": ["by card"]}}
    problem(await api.post(f"{path}/amend", json=change), 428, "version_required")
    assert ok(await api.post(f"{path}/forecast", json=change))["difference"]["relation"] == "narrower_scope"

    amended = await api.post(f"{path}/amend", json=change, headers={"If-Match": tag})
    assert (ok(amended)["constraints"], amended.headers["etag"]) == (["by card"], '"2"')
    for action, body in (("amend", change), ("supersede", {"objective": "Other"}), ("cancel", {})):
        stale = await api.post(f"{path}/{action}", json=body, headers={"If-Match": tag})
        assert problem(stale, 412, "conflict")["current_version"] == 2
    problem(await api.post(f"{path}/pause", headers={"If-Match": tag}), 400, "malformed")
    assert ok(await api.get(path))["status"] == "active"
    assert ok(await api.get(f"{path}/difference"))["changes"][0]["after"] == "by card"


async def test_a_resend_under_one_key_gets_the_first_answer_and_changes_nothing(world, api):
    def create(objective):
        return api.post("/intents", json={"objective": objective}, headers={"Idempotency-Key": "one"})

    first, *rest = [ok(answer, 201) for answer in await asyncio.gather(*(create("Pay") for _ in range(5)))]
    assert rest == [first] * 4
    problem(await create("Pay twice"), 422, "key_reused")
    assert [intent.id for intent in await world.owner.list()] == [first["id"]]

    other = await world.http("owner", actor="bo")
    theirs = await other.post("/intents", json={"objective": "Pay"}, headers={"Idempotency-Key": "one"})
    assert ok(theirs, 201)["id"] != first["id"]


@pytest.mark.parametrize("already_cancelled", [False, True])
async def test_a_resent_cancel_does_not_cancel_what_was_reopened_since(world, api, already_cancelled):
    intent = await world.intent()
    if already_cancelled:
        await world.owner.cancel(intent)
    first = ok(await api.post(f"/intents/{intent}/cancel", headers={"Idempotency-Key": "k"}))
    await world.owner.reopen(intent, expected_version=2)
    again = ok(await api.post(f"/intents/{intent}/cancel?wait=1", headers={"Idempotency-Key": "k"}))
    assert again["cause"] == first["cause"]
    assert (await world.owner.get(intent)).status == "active"

    db = world.deployment.db
    remembered = [k for k in db.scan_iter(f"*:answer:{quote(world.tenant)}:*", 10_000) if db.ttl(k) > 86_000]
    assert len(remembered) == 1


async def test_a_resume_lifts_the_pause_that_it_names_and_no_later_one(world, api):
    path = f"/intents/{await world.intent()}"
    earlier = {"pause": ok(await api.post(f"{path}/pause"))["epoch"]}
    problem(await api.post(f"{path}/resume"), 400, "malformed")
    assert ok(await api.post(f"{path}/resume", json=earlier))["status"] == "active"
    ok(await api.post(f"{path}/pause"))
    problem(await api.post(f"{path}/resume", json=earlier), 409, "conflict")
    assert ok(await api.get(path))["status"] == "paused"


async def test_a_system_ends_an_intent_whose_ticket_was_closed(world):
    intent, system = await world.intent(), await world.http("system", actor="helpdesk")
    _, stopped = await world.idle_run(await world.connect(), intent)
    ending = {"how": "already_satisfied", "reason": "ticket 7 was closed", "source": "external_event"}
    problem(await (await world.http()).post(f"/intents/{intent}/end", json=ending), 403, "forbidden")

    ended = ok(await system.post(f"/intents/{intent}/end", json=ending))
    assert (ended["status"], ended["source"]) == ("already_satisfied", "external_event")
    assert (await stopped).actor == "helpdesk"


async def test_a_late_approval_is_no_success(world, board):
    intent, reviewer = await world.intent(), await world.http("reviewer")
    deploy = board.effect("deploy", authority="privileged")
    await refusal(perform(await world.connect(), intent, deploy(1), "deploy", wait=0))
    [request] = ok(await reviewer.get("/inbox"))["items"]
    await world.owner.supersede(intent, "Keep it as it is", expected_version=1)

    late = await reviewer.post(f"/intents/{intent}/inbox/{request['id']}/approve")
    assert "void" in problem(late, 409, "too_late")["detail"]
    assert ok(await reviewer.get("/inbox"))["items"] == []
    assert len(await world.events(intent, "decided_late")) == 1


async def test_a_group_is_counted_stopped_and_accounted_for(world, api):
    members = [await world.intent(groups=["a/b"]) for _ in range(3)]
    outsider = await world.intent()
    assert ok(await api.get("/groups/a%2Fb/impact"))["items"][0]["intents"] == 3
    ok(await api.post("/groups/a%2Fb/cancel", json={"reason": "bad prompt"}))
    assert ok(await api.get("/groups/a%2Fb/receipt"))["outcomes"] == {"cancelled_before_execution": 3}
    assert {(await world.owner.get(id)).status for id in members} == {"cancelled"}

    assert (await api.post("/groups//cancel")).status_code == 404
    assert (await world.owner.get(outsider)).status == "active"
    pause = ok(await api.post("/tenant/pause"))["generation"]
    assert (await world.owner.get(outsider)).status == "paused"
    assert not ok(await api.post("/tenant/resume", json={"pause": pause}))["paused"]


async def test_a_search_pages_through_every_match_once(world, api):
    ids = [f"order-{n}" for n in range(1500)]
    for start in range(0, len(ids), 100):
        await asyncio.gather(
            *(
                world.intent("Refund the STRAßE" if id.endswith("7") else "Pay", id=id)
                for id in ids[start:][:100]
            )
        )

    async def everything(**query):
        found, cursor = [], {}
        while True:
            page = ok(await api.get("/intents", params=query | cursor))
            found += [intent["id"] for intent in page["items"]]
            if not page["cursor"]:
                return found
            cursor = {"cursor": page["cursor"]}

    assert sorted(await everything(text="strasse refund", limit=40)) == sorted(ids[7::10])
    assert await everything(text="order-1499") == ["order-1499"]
    assert sorted(await everything(limit=400)) == sorted(ids)


async def test_what_needs_a_person_is_listed_until_it_no_longer_does(world, api, board):
    blocked, denied, doubtful, _ = [await world.intent(id=id) for id in "abcd"]
    worker = await world.connect()

    @rescind.effect
    def lost(op):
        raise ConnectionError

    async def needing():
        intents, operations = [
            ok(await api.get(f"/{kind}?needs_person=true")) for kind in ("intents", "operations")
        ]
        return [i["id"] for i in intents["items"]], [op["intent"] for op in operations["items"]]

    await world.policy("rules: [{effect: pay, then: deny}]")
    await world.owner.block(blocked, "decision", reason="two accounts", needs="which one")
    await refusal(perform(worker, denied, board.effect("pay")(1), "pay"))
    with pytest.raises(rescind.Ambiguous):
        await perform(worker, doubtful, lost(), "k")
    await world.owner.pause(denied)
    await world.owner.resume(denied)
    assert await needing() == ([blocked, denied, doubtful], [doubtful])

    await world.owner.resume(blocked)
    await world.owner.cancel(denied)
    attestation = {"state": "not_committed", "reason": "not in the books"}
    ok(await api.post(f"/intents/{doubtful}/operations/k/resolve", json=attestation))
    assert await needing() == ([], [])


async def test_a_stream_resumes_from_its_last_event_with_no_gap_or_repeat(world, api):
    intent = await world.intent()
    async with following(api, intent) as stream:
        assert (await anext(stream))[1]["kind"] == "created"
        await world.owner.pause(intent, reason="line one\n\ndata: line two")
        last, event = await anext(stream)
        assert event["reason"] == "line one\n\ndata: line two"
    await world.owner.resume(intent)
    await world.owner.cancel(intent, wait=10)
    missed = await world.owner.history(intent, after=last)
    async with following(api, intent, **{"Last-Event-ID": str(last)}) as stream:
        heard = [await anext(stream) for _ in missed]
    assert [(id, event["kind"]) for id, event in heard] == [(e.sequence, e.kind) for e in missed]
    problem(await api.get("/intents/nobody/events"), 404, "not_found")


@pytest.mark.parametrize("how", ["revoked", "rotated"])
async def test_a_stream_ends_with_its_token(world, api, how):
    async with following(api, await world.intent()) as stream:
        await anext(stream)
        id = ok(await api.get("/me"))["principal"]["id"]
        await (world.root.revoke_token(id) if how == "revoked" else world.root.rotate_token(id, grace=0.2))
        assert [message async for message in stream] == []


@pytest.mark.parametrize("id", ["a/b", "a%2Fb", "..", ".", "?x=1#y", "<b> é 支払い", "a/cancel", " "])
async def test_any_id_is_one_path_segment(world, api, id):
    await world.intent(id=id)
    segment = quote(id, safe="") + ("%09" if id in (".", "..") else "")
    assert ok(await api.post(f"/intents/{segment}/cancel"))["intent"] == id


@pytest.mark.parametrize(
    ("suffix", "content", "status", "named"),
    [
        ("", b'{"scop": "a"}', 400, "scop"),
        ("", b'{"leave_fence": "1"}', 400, "leave_fence"),
        ("", b'{"reason": "\xff"}', 400, "UTF-8"),
        ("", b"[" * 100_000, 400, "malformed body"),
        ("", b'{"scope": "a//b"}', 422, "scope"),
        ("", b" " * 1_100_000, 413, "KiB"),
        ("", b'{"scope": "a", "scope": ""}', 400, "'scope' is given twice"),
        ("", b'{"scope": "a", "\\u0073cope": ""}', 400, "'scope' is given twice"),
        ("?scope=a", b"", 400, "scope"),
        ("?wait=1&wait=2", b"", 400, "twice"),
        ("?wait=nan", b"", 400, "wait"),
    ],
    ids=range(11),
)
async def test_a_cancel_that_could_be_misread_is_not_made(world, api, suffix, content, status, named):
    intent = await world.intent()
    headers = {"Content-Type": "application/json"}
    answer = await api.post(f"/intents/{intent}/cancel{suffix}", content=content, headers=headers)
    assert named in ok(answer, status)["detail"]
    assert (await world.owner.get(intent)).status == "active"


async def test_another_site_cannot_make_a_browser_act(world, api):
    path = f"/intents/{(intent := await world.intent())}/cancel"
    problem(await api.post(path, headers={"Sec-Fetch-Site": "cross-site"}), 403, "forbidden")
    problem(await api.post(path, data={"reason": "a form"}), 415, "malformed")
    ambient = {"Authorization": "", "Cookie": f"token={api.token}"}
    problem(await api.post(path, headers=ambient), 401, "unauthenticated")
    preflight = await api.options(path, headers={"Origin": "http://elsewhere.invalid"})
    assert not [name for name in preflight.headers if name.startswith("access-control")]
    assert (await world.owner.get(intent)).status == "active"


@pytest.mark.parametrize("role", list(rescind.Role))
async def test_each_endpoint_admits_the_roles_of_its_request_and_no_other(world, role):
    api = await world.http(role)
    may = ok(await api.get("/me"))["may"]
    for endpoint in ENDPOINTS:
        path = endpoint.path.removeprefix("/v1").format_map(dict.fromkeys(endpoint.segments, "x"))
        # The unknown parameter keeps whatever is allowed from being done.
        status = (await api.request(endpoint.method, f"{path}?nothing=1")).status_code
        allowed = role in endpoint.request.roles
        assert (status in (400, 428), status == 403, endpoint.name in may) == (allowed, not allowed, allowed)
    changes = {endpoint.name for endpoint in ENDPOINTS if endpoint.method == "POST"} & set(may)
    assert ("cancel" in changes) == (role in ("admin", "owner", "system"))
    assert (changes == {"preview_amend"}) == (role in ("viewer",))


async def test_a_tenant_sees_nothing_of_another(world):
    intent, stranger = await world.intent(), await world.http("admin", tenant=f"not {world.tenant}")
    for path in ("", "/history", "/events", "/operations", "/tasks", "/inbox", "/progress"):
        problem(await stranger.get(f"/intents/{intent}{path}"), 404, "not_found")
    problem(await stranger.post(f"/intents/{intent}/cancel"), 404, "not_found")
    assert ok(await stranger.get("/intents"))["items"] == []


async def test_a_cancel_works_while_nats_is_down_even_on_a_replica_started_since(own, worlds, board):
    own.start_plane()
    world = await worlds(own)
    first, second, api = await world.intent(), await world.intent(), await world.http()
    run, stopped = await world.idle_run(await world.connect(), first)
    own.nats.child.kill()

    async with following(api, first, **{"Last-Event-ID": "2"}) as stream:
        assert ok(await api.post(f"/intents/{first}/cancel"))["fenced"]
        assert (await anext(stream))[1]["kind"] == "cancel_requested"
    newer = (await asyncio.to_thread(own.start_plane)).http
    assert ok(await api.get(f"{newer}/readyz")) == {"ready": True, "redis": True, "nats": False}
    assert ok(await api.post(f"{newer}/v1/intents/{second}/cancel?wait=20"))["reconciled"]

    await asyncio.to_thread(own.nats.start)
    with pytest.raises(rescind.Revoked):
        await run.perform(board.effect("pay")(1), key="pay")
    assert ((await stopped).kind, board.writes) == ("cancelled", [])


async def test_without_redis_a_replica_is_alive_and_not_ready_and_claims_nothing(own, worlds):
    plane = own.start_plane()
    world = await worlds(own)
    intent, api = await world.intent(), await world.http()
    own.redis.child.kill()
    assert ok(await api.get(f"{plane.http}/healthz"))["alive"]
    assert ok(await api.get(f"{plane.http}/readyz"), 503)["redis"] is False
    root = {"Authorization": f"Bearer {own.root_token}"}
    answer = await api.post(f"/intents/{intent}/cancel", headers=root)
    assert problem(answer, 503, "unavailable")["result_unknown"]
    assert "retry-after" in answer.headers
    for token in (root, {}):
        keyed = await api.post(f"/intents/{intent}/cancel", headers=token | {"Idempotency-Key": "k"})
        assert problem(keyed, 503, "unavailable")["result_unknown"]

    await asyncio.to_thread(own.redis.start)
    assert ok(await api.post(f"/intents/{intent}/cancel"))["fenced"]


async def test_a_replica_ends_its_streams_when_it_stops_and_a_reconciler_serves_no_api(own, worlds):
    reconciler, gate = own.start_plane("--role", "reconciler"), own.start_plane("--role", "gate")
    world = await worlds(own)
    api = await world.http()
    assert ok(await api.get(f"{reconciler.http}/readyz"))["ready"]
    problem(await api.get(f"{reconciler.http}/v1/me"), 404, "no_such_endpoint")

    async with following(api, await world.intent()) as stream:
        await anext(stream)
        gate.process.terminate()
        assert [message async for message in stream] == []
    await until(lambda: not gate.alive)
    assert gate.process.returncode == 0
    with pytest.raises(httpx.ConnectError):
        await api.get("/me")


async def test_an_export_a_replay_and_an_explanation_are_the_sdks(world, api, board):
    intent = await world.intent()
    await perform(await world.connect(), intent, board.effect("pay")(1), "a/b")
    await world.owner.cancel(intent, wait=20)
    exported = await api.get(f"/intents/{intent}/export")
    assert exported.text == "".join([line async for line in world.owner.export(intent)])
    for path, ours in (
        ("replay?at=3", await world.owner.replay(intent, at=3)),
        ("operations/a%2Fb/explanation", await world.owner.explain(intent, "a/b")),
    ):
        assert (await api.get(f"/intents/{intent}/{path}")).content == msgspec.json.encode(ours)
