"""A user's tests. `test_pytest_plugin.py` runs them in a project and a pytest of their own."""

import asyncio
import os
import secrets
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress

import psutil
import pytest

import rescind
from rescind_controlplane.devtools.local.proxy import Message, events
from tests.support.shop import charge_effect

charge = charge_effect(int(os.environ["BANK_PORT"]), timeout=2)
worker = rescind.Worker(effects=[charge], timeout=20)
WORKER = f"{__name__}:worker"


@rescind.effect
async def note(op, path: str):
    os.mkdir(path)


@worker.task
async def checkout(run, order: str, first: str = ""):
    if first:
        await run.perform(note(first), key="note")
    await run.perform(charge(order, 500), key="pay")


@worker.task
async def take_note(run, path: str):
    await run.perform(note(path), key="note")


def paid(order):
    with closing(sqlite3.connect(os.environ["BANK_DATA"], timeout=30)) as bank:
        return bank.execute('SELECT count(*) FROM payments WHERE "order" = ?', [order]).fetchone()[0]


def until(condition):
    give_up = time.monotonic() + 40
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.01)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def owner(rescind_tenant):
    return rescind_tenant.client("owner", actor="ana")


@pytest.fixture
def order(owner):
    return owner.create("Pay", id=secrets.token_hex(4)).id


@pytest.fixture
def delivered(monkeypatch):
    """The reason of each event after the creation, as the proxy writes it to a client."""
    reasons, deliver = [], Message.deliver

    def watch(message):
        # The relay may publish `created` again before any control has begun.
        if (
            events(message)
            and b'"reason":"' in message.payload
            and b'"kind":"created"' not in message.payload
        ):
            reasons.append(message.payload.split(b'"reason":"')[1].split(b'"')[0].decode())
        deliver(message)

    monkeypatch.setattr(Message, "deliver", watch)
    return reasons


@pytest.mark.parametrize("turn", [1, 2])
def test_each_test_has_an_empty_tenant_that_a_bare_connect_reaches(rescind_tenant, turn):
    with rescind.blocking.connect(timeout=20) as client:
        assert (client.principal.tenant, client.principal.role) == (rescind_tenant.name, "admin")
        assert not list(client.list())
        client.create("Pay", id="the same id")


def test_the_developers_settings_are_back_after_a_test():
    assert os.environ["RESCIND_TOKEN"] == "the developer's"


def test_a_child_process_reaches_the_tenant_too(rescind_tenant, order):
    script = (
        "import rescind\nwith rescind.blocking.connect(timeout=20) as c: print(*(i.id for i in c.list()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [order]


def test_code_that_clears_the_settings_finds_no_stack(rescind_tenant, monkeypatch):
    monkeypatch.delenv("RESCIND_URL")
    monkeypatch.delenv("RESCIND_TOKEN")
    with pytest.raises(rescind.Unavailable, match="no local stack"), rescind.blocking.connect():
        pass


def test_a_gateway_may_perform_what_it_is_given(rescind_tenant, order):
    rescind_tenant.client("gateway", effects=[charge])
    agent = rescind_tenant.client("worker", grants=[rescind.Grant("charge", remote=True)])
    with agent.run(order, version=1) as run:
        run.perform(charge(order, 500), key="pay", wait=10)
    assert paid(order) == 1


def test_each_role_has_its_own_rights(rescind_tenant, order):
    assert [rescind_tenant.client(role).principal.role for role in rescind.Role] == list(rescind.Role)
    with pytest.raises(rescind.Forbidden):
        rescind_tenant.client("worker").cancel(order)
    with pytest.raises(rescind.Forbidden):
        rescind_tenant.client("worker", grants=[], effects=[charge])


@pytest.mark.anyio
async def test_with_events_dropped_the_heartbeat_brings_the_news(rescind_tenant, rescind_events, order):
    async with rescind_tenant.connect("owner") as owner, rescind_tenant.connect("worker") as agent:
        with rescind_events.drop() as dropped, suppress(rescind.Revoked):
            async with agent.run(order, version=1) as run:
                with rescind_events.mute_heartbeat():
                    await owner.cancel(order, reason="by mistake")
                    await dropped.wait_async()
                await asyncio.Event().wait()
    assert run.token.via == "heartbeat"
    assert [revocation.reason for revocation in dropped.caught] == ["by mistake"]


def test_with_the_heartbeat_muted_too_the_gate_is_left(rescind_tenant, rescind_events, owner, order):
    agent = rescind_tenant.client("worker")
    with (
        rescind_events.drop(),
        rescind_events.mute_heartbeat() as muted,
        suppress(rescind.Revoked),
        agent.run(order, version=1) as run,
    ):
        owner.cancel(order)
        muted.wait()
        renewed = run._state.lease._until
        until(lambda: run._state.lease._until > renewed)
        assert not run.token.revoked
        run.perform(charge(order, 500), key="pay")
    assert (run.token.via, run.token.kind, paid(order)) == ("gate", "cancelled", 0)


def test_a_blocked_event_loop_does_not_stop_the_proxy(rescind_tenant, rescind_events, owner, order):
    async def main():
        async with rescind.connect(timeout=20) as agent, agent.run(order, version=1):
            with rescind_events.mute_heartbeat(), rescind_events.delay() as held:
                owner.cancel(order)
                held.wait()
            await asyncio.Event().wait()

    with pytest.raises(rescind.Revoked):
        asyncio.run(main())


def test_a_delayed_event_arrives_no_sooner(rescind_tenant, rescind_events, owner, order):
    agent = rescind_tenant.client("worker")
    with rescind_events.mute_heartbeat(), suppress(rescind.Revoked), agent.run(order, version=1) as run:
        started = time.monotonic()
        with rescind_events.delay(0.5):
            owner.cancel(order)
            run.token.sleep(40)
    assert run.token.via == "event"
    assert time.monotonic() - started >= 0.5


@pytest.mark.parametrize(("control", "first"), [("delay", "a"), ("reorder", "b")])
def test_held_events_arrive_when_the_block_ends(rescind_tenant, rescind_events, owner, order, control, first):
    agent = rescind_tenant.client("worker")
    with rescind_events.mute_heartbeat(), suppress(rescind.Revoked), agent.run(order, version=1) as run:
        with getattr(rescind_events, control)() as held:
            owner.pause(order, reason="a")
            held.wait(1)
            owner.cancel(order, reason="b")
            held.wait(2)
            assert not run.token.revoked
        run.token.sleep(40)
    assert (run.token.via, run.token.reason) == ("event", first)


def test_a_late_copy_of_an_old_event_is_not_taken_for_the_newest(
    rescind_tenant, rescind_events, owner, order
):
    agent, copies = rescind_tenant.client("worker"), []

    def copy(message, onward):
        if b'"reason":"a"' in message.payload:
            copies.append(lambda: onward(message))
        onward(message)

    with rescind_events.mute_heartbeat(), suppress(rescind.Revoked), agent.run(order, version=1) as run:
        with rescind_events.reorder() as held, rescind_events._on_events(copy):
            owner.pause(order, reason="a")
            held.wait(1)
            owner.cancel(order, reason="b")
            held.wait(2)
            # As the relay does, some time after the first was sent.
            rescind_events._portal.call(copies[0])
        run.token.sleep(40)
    assert (run.token.via, run.token.reason) == ("event", "b")


def test_duplicates_pass_through_an_outer_control(rescind_tenant, rescind_events, owner, order, delivered):
    with rescind_tenant.client("worker").run(order, version=1) as run:
        with rescind_events.delay() as held, rescind_events.duplicate(50):
            owner.cancel(order, scope="part", reason="again")
            held.wait()
            assert delivered == []
        assert delivered.count("again") >= 50
        until(lambda: run.revoked_scopes)
    assert len(held.caught) == 1


def test_a_groups_event_is_caught(rescind_tenant, rescind_events, owner):
    with rescind_events.drop() as dropped:
        owner.create("Pay", groups=["checkout"])
        owner.cancel_group("checkout")
        dropped.wait()
    assert dropped.caught[0].group == "checkout"


def test_a_worker_frozen_after_its_admission_is_sealed_out(
    rescind_tenant, rescind_worker, owner, order, tmp_path
):
    process = rescind_worker(WORKER)
    process.freeze_before(charge)
    owner.submit(checkout(order, str(tmp_path / "note")), order, version=1)
    process.wait_frozen()
    assert (tmp_path / "note").exists()
    rescind_tenant.client("worker", effects=[charge])
    owner.cancel(order)
    until(lambda: owner.operation(order, "pay").state == "not_committed")
    process.thaw()
    until(lambda: not owner.receipt(order).runs.running)
    assert (owner.operation(order, "pay").evidence, paid(order)) == ("sealed", 0)


@pytest.mark.anyio
async def test_with_no_seal_the_thawed_effect_lands_after_the_cancel(rescind_worker, owner, order, tmp_path):
    process = rescind_worker(WORKER)
    process.freeze_before()
    owner.submit(take_note(str(tmp_path / "note")), order, version=1)
    await process.wait_frozen_async()
    assert not owner.cancel(order).settled
    assert not (tmp_path / "note").exists()
    process.thaw()
    until((tmp_path / "note").exists)
    until(lambda: owner.receipt(order).outcome == "committed_before_cancel")


def test_a_worker_is_frozen_thawed_and_killed(rescind_worker, owner, order):
    process = rescind_worker(WORKER)
    with pytest.raises(TimeoutError, match="call freeze_before first"):
        process.wait_frozen(timeout=0)
    process.freeze()
    owner.submit(checkout(order), order, version=1)
    assert (psutil.Process(process.pid).status(), paid(order)) == ("stopped", 0)
    process.thaw()
    until(lambda: paid(order))
    process.kill()
    assert not psutil.pid_exists(process.pid)
    with pytest.raises(rescind.RescindError, match="has ended"):
        process.freeze()


def test_mistakes_are_named(rescind_tenant, rescind_events, rescind_worker):
    for mistake, complaint in [
        (lambda: rescind_tenant.client("boss"), "role"),
        (lambda: rescind_events.delay(-1), "seconds"),
        (lambda: rescind_events.duplicate(1), "copies"),
        (lambda: rescind_worker(worker), "module:name"),
    ]:
        with pytest.raises(rescind.Invalid, match=complaint):
            mistake()
    with pytest.raises(rescind.RescindError, match="there is no module 'nowhere'"):
        rescind_worker("nowhere:worker")
    with rescind_events.drop() as dropped, pytest.raises(TimeoutError, match="0 of 1 revocations"):
        dropped.wait(timeout=0.01)
