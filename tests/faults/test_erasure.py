"""An erasure survives restores and crashes, and reaches the archive."""

import asyncio
import contextlib
import shutil
from functools import partial

import nats
import pytest

import rescind
from rescind import ERASED
from rescind_controlplane.devtools.local.servers import CONTROL_PLANE_USER
from rescind_controlplane.journal import erasures, pages, stream
from rescind_fence.actions import erasing
from rescind_fence.forensics import export
from rescind_fence.records import erasure as records
from rescind_fence.store.store import open_store
from rescind_reconciler.jobs.retention import Retention, retire
from tests.support import personal
from tests.support.api import problem
from tests.support.harness import perform, until
from tests.support.nats_accounts import JwtNats
from tests.support.personal import keys_with, pay, reads_with, unlock

SMALL = "--partitions", "1", "--journal-megabytes", "16"


async def ended(world, id, marker):
    await world.owner.create(marker, id=id)
    await perform(await world.connect(), id, pay(marker), "paid")
    await world.owner.cancel(id, reason=marker)


async def jetstream(world):
    bus = await nats.connect(world.deployment.nats.url(CONTROL_PLANE_USER))
    world.push_async_callback(bus.close)
    return bus.jetstream()


async def test_no_restore_brings_content_back(own, worlds):
    own.start_plane(*SMALL)
    world, marker = await worlds(own), personal.new_marker()
    owner, admin, js = world.owner, await world.connect("admin"), await jetstream(world)
    await ended(world, "ended", marker)
    await owner.create(marker, id="active then")
    await perform(await world.connect(), "active then", pay(marker), "paid")
    profile, untidy = await world.profile("worker"), await world.intent(id="untidy")
    async with rescind.connect(profile.url, profile.token) as leaving, leaving.run(untidy, version=1) as run:
        await run.register_cleanup(unlock(marker))
        # So that it cannot be performed before the backup.
        await admin.hold(effect="unlock")
    await owner.cancel(untidy, wait=0)
    await world.journalled()
    backup = own.back_up()
    await admin.release(effect="unlock")
    await world.connect(effects=[unlock])
    await world.receipt_when("untidy", lambda receipt: receipt.cleanups.done)
    await owner.complete("active then")
    await ended(world, "made since", marker)
    # As if they had expired before the erasure. A replay of the journal makes them again.
    own.db.delete(*own.db.keys("*:answer:*"))
    for id in ("ended", "active then", "made since", "untidy"):
        assert (await admin.erase(id, reason="asked")).done

    async def readable():
        """As soon as anything can be read, nothing is left."""
        try:
            intent = await owner.get("ended")
        except rescind.Unavailable:
            return False
        assert (intent.objective, keys_with(own, marker)) == (ERASED, [])
        return True

    for snapshot in (backup, None):
        await asyncio.to_thread(own.restore, snapshot)
        await until(readable)
        assert (await owner.get("active then")).status == "completed"

    # The journal is left with one page, which is about none of them.
    await world.reopened()
    await world.journalled()
    await world.intent()
    await world.journalled()
    await js.purge_stream(stream.NAME, keep=1)
    await asyncio.to_thread(own.restore, backup)

    async def waits_for_admin():
        return all(p.needs_admin for p in await world.root.partitions())

    await until(waits_for_admin)
    await world.root.recover("accept_loss", reason="the backup is all there is")
    await until(readable)
    for id in ("ended", "active then"):
        assert await reads_with(owner, id, marker) == []
        assert (await owner.get(id)).erased_at
        assert not (await owner.receipt(id)).certain
    assert (await owner.get("active then")).status == "cancelled"
    with pytest.raises(rescind.Conflict, match="erased"):
        await owner.create("Again", id="made since")
    # The backup has its clean-up as still to do, which nothing can now perform.
    await world.receipt_when("untidy", lambda receipt: receipt.cleanups.failed)
    # Nor has the restore written any content to the journal again.
    await world.journalled()
    state = (await js.stream_info(stream.NAME)).state
    for seq in range(state.first_seq, state.last_seq + 1):
        with contextlib.suppress(nats.js.errors.NotFoundError):
            page = pages.part((await js.get_msg(stream.NAME, seq)).data)
            assert marker not in repr(pages.entries(page.data))


async def test_an_erasure_whose_replica_is_killed_half_way_is_finished_by_another(own, worlds):
    plane = own.start_plane(*SMALL, "--role", "gate")
    world, marker = await worlds(own), personal.new_marker()
    admin, api, id = await world.connect("admin"), await world.http(), "large"
    await api.post("/intents", json={"id": id, "objective": marker}, headers={"Idempotency-Key": "k"})
    async with (await world.connect()).run(id, version=1) as run:
        await asyncio.gather(*(run.perform(pay(marker), key=str(n)) for n in range(70)))
    await world.owner.complete(id, reason=marker)
    await admin.erase(id, reason="asked", wait=0)
    before = [event.kind for event in await admin.history(id)]

    # The first to take it up dies with half of the history copied.
    async with open_store(own.redis.url, watched=True) as store:
        draft = records.draft_history(keys := store.intent(world.tenant, id))

        async def commit(partition, txn):
            if own.db.exists(draft):
                raise ConnectionError
            return not txn.writes or await store.commit(partition, txn)

        with pytest.raises(ConnectionError):
            await erasing.own_records(erasing.Eraser(store, commit), keys)

    # The second cannot list keys, so it is killed with the intent's own records done and their copies left.
    own.db.execute_command("ACL", "SETUSER", "default", "-scan")
    plane.stop()
    plane = own.start_plane(*SMALL)
    await until(lambda: not own.db.exists(draft))
    assert not (await admin.erasure(id)).done
    plane.kill()
    own.db.execute_command("ACL", "SETUSER", "default", "+scan")
    assert {key.split(":")[2] for key in keys_with(own, marker)} >= {"idempotency"}

    own.start_plane(*SMALL)

    async def done():
        return (await admin.erasure(id)).done

    await until(done)
    assert keys_with(own, marker) == []
    assert [event.kind for event in await admin.history(id)][: len(before)] == before


async def test_an_erasure_outlasts_its_replica_and_reaches_each_folder(own, worlds, tmp_path):
    gate = own.start_plane(*SMALL)
    world, marker = await worlds(own), personal.new_marker()
    admin, js = await world.connect("admin"), await jetstream(world)
    (here := tmp_path / "here").mkdir()
    (elsewhere := tmp_path / "elsewhere").mkdir()
    async with open_store(own.redis.url, watched=True) as store:
        for id, folder in (("near", here), ("far", elsewhere)):
            await ended(world, id, marker)
            await until(partial(retire, store, store.intent(world.tenant, id), Retention(0, folder)))
    await ended(world, "kept", marker)
    [near], [far] = here.glob("*/*"), elsewhere.glob("*/*")
    shutil.copy(near, near.with_name(near.name.rpartition("-")[0] + "-1.jsonl"))
    shutil.copy(near, near.with_name(near.name.rpartition("-")[0] + "-draft.tmp"))
    events = len(near.read_text().splitlines())

    gate.stop()
    gate = own.start_plane(*SMALL, "--role", "gate")
    begun = await asyncio.gather(*(admin.erase(id, reason="asked", wait=0) for id in ("near", "far", "kept")))
    assert {(erasure.done, erasure.journal_until) for erasure in begun} == {(False, None)}
    gate.kill()
    await js.delete_stream(erasures.NAME)
    own.start_plane(*SMALL, "--retain", "1000d", "--archive", str(here))

    async def mended():
        return [
            info.state.messages for info in await js.streams_info() if info.config.name == erasures.NAME
        ] == [3]

    await until(mended)
    for id in ("near", "kept"):
        assert (await admin.erase(id, reason="again")).done
    assert not [file for file in here.glob("*/*") if marker in file.read_text()]
    assert len(near.read_text().splitlines()) == events + 1
    assert export.read(near.read_text().splitlines()).fold.operations["paid"].state == "committed"
    with pytest.raises(rescind.Archived, match="Its content was erased on"):
        await admin.get("near")

    async def out_of_redis():
        found = await admin.erase("far", reason="again", wait=0)
        return found.journal_until and found

    left = await until(out_of_redis)
    assert (left.done, left.files_left) == (False, (str(far.relative_to(elsewhere)),))
    far.rename(here / left.files_left[0])
    assert (await admin.erase("far", reason="again")).done
    assert marker not in (here / left.files_left[0]).read_text()
    assert keys_with(own, marker) == []

    async with open_store(own.redis.url, watched=True) as store:
        await until(partial(retire, store, store.intent(world.tenant, "kept"), Retention(0, here)))
    assert (await admin.erase("kept", reason="again")).done


async def test_an_account_with_no_room_for_the_list_erases_nothing(deploy, worlds):
    own = deploy(bus=partial(JwtNats, streams=2))
    own.start_plane(*SMALL)
    world = await worlds(own)
    await ended(world, "a", "Ana")
    answer = await (await world.http("admin")).post("/intents/a/erase", json={"reason": "asked"})
    assert "a third to erase" in problem(answer, 503, "unavailable")["detail"]
    assert (await world.owner.get("a")).objective == "Ana"
