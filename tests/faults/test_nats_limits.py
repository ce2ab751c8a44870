"""A NATS that is short of servers or of storage works, or says what it is short of."""

import asyncio
import itertools
import os
import re
import shutil
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path

import nats
import pytest

import rescind
from rescind_controlplane.devtools.local import programs
from rescind_controlplane.devtools.local.servers import CONTROL_PLANE_USER, Nats
from rescind_controlplane.devtools.local.topologies import NatsCluster
from rescind_controlplane.doctor import nats_checks
from rescind_controlplane.journal import jetstream, register, stream
from rescind_fence import subjects
from tests.faults.test_doctor import complaints
from tests.faults.test_nats_credentials import connected
from tests.support.harness import perform, until
from tests.support.nats_accounts import JwtNats

MIB = 2**20
SMALL = "--partitions", "1", "--journal-megabytes", "16"


@rescind.effect
async def ring(op) -> str:
    return "rung"


@pytest.fixture
def log(tmp_path):
    with (tmp_path / "log").open("w") as file:
        file.says = lambda words: words in (tmp_path / "log").read_text()
        yield file


async def works(world):
    await world.reopened()
    intent = await world.intent()
    assert await perform(await world.connect(), intent, ring(), "ring") == "rung"
    assert not (await world.owner.cancel(intent)).unjournalled


async def declared_copies(bus):
    async def declared():
        with suppress(rescind.Unavailable):
            await stream.Stream(bus, stream.Bounds(16), 1).declare()
            with jetstream.context(bus) as js:
                return [
                    (await js.stream_info(name)).config.num_replicas for name in (stream.NAME, register.NAME)
                ]

    return await until(declared)


async def test_a_cluster_of_two_works_and_the_doctor_says_what_it_risks(deploy, worlds):
    own = await asyncio.to_thread(deploy, bus=partial(NatsCluster, servers=2))
    own.start_plane(*SMALL)
    await works(await worlds(own))
    for check in ("journal", "register"):
        [said] = await complaints(own, check)
        assert said.startswith("warning: it is on 2 of the cluster's servers, and stops if one is lost")


async def test_streams_made_on_two_servers_get_a_third_copy_when_there_is_a_third(tmp_path):
    passwords = {CONTROL_PLANE_USER: "pw"}
    with NatsCluster(tmp_path, passwords, 2) as cluster:
        async with connected(cluster.url(CONTROL_PLANE_USER)) as bus:
            assert await declared_copies(bus) == [2, 2]
            third = Nats(tmp_path / "third", passwords)
            third.settings["cluster"] = cluster.nodes[0].settings["cluster"] | {"listen": "127.0.0.1:-1"}
            cluster.enter_context(third)

            async def grown():
                return await declared_copies(bus) == [3, 3]

            await until(grown)


async def test_of_writers_that_race_on_a_cluster_one_wins_and_the_others_are_overtaken(tmp_path):
    """Left to itself, NATS 2.9 takes them all. From 2.11, it refuses them with another error code."""

    async def write(bus, place):
        with suppress(jetstream.WriteConflict):
            return await jetstream.publish_after(bus, subjects.REGISTER, place, b"")

    with NatsCluster(tmp_path, {CONTROL_PLANE_USER: "pw"}) as cluster:
        async with connected(cluster.url(CONTROL_PLANE_USER)) as bus:
            await declared_copies(bus)
            place = 0
            for _ in range(20):
                [place] = filter(None, await asyncio.gather(*(write(bus, place) for _ in range(8))))


async def test_a_sequence_that_comes_round_again_can_be_followed_again(tmp_path):
    """As when a copy that has missed a message, and so has lower sequences, becomes the leader."""
    with NatsCluster(tmp_path, {CONTROL_PLANE_USER: "pw"}) as cluster:
        async with connected(cluster.url(CONTROL_PLANE_USER)) as bus:
            await declared_copies(bus)
            journal = stream.Stream(bus, stream.Bounds(), 1)
            await journal.add_cancel(0, "missed")
            for position in range(3):
                await journal.append(0, await journal.tip(0), position, position + 1, [])
            with jetstream.context(bus) as js:
                kept = [await js.get_msg(stream.NAME, seq) for seq in (2, 3, 4)]
                await js.delete_stream(stream.NAME)
            await declared_copies(bus)
            for page in kept:
                ids = {name: value for name, value in page.headers.items() if name == "Nats-Msg-Id"}
                await jetstream.publish(bus, page.subject, page.data, ids)
            assert await journal.append(0, await journal.tip(0), 3, 4, []) == (4, 4)


@pytest.mark.parametrize("drift", [-2, -1, 0, 1, 2, 9])
async def test_no_waiting_cancel_is_skipped_by_a_copy_whose_sequences_differ(own, drift):
    async with connected(own.nats.url(CONTROL_PLANE_USER)) as bus:
        journal = stream.Stream(bus, stream.Bounds(), 1)

        async def fill(pages):
            await journal.declare()
            for position in range(pages):
                await journal.append(0, await journal.tip(0), position, position + 1, [(position + 1, [])])
            for cancel in "abcde":
                await journal.add_cancel(0, cancel)

        await fill(2)
        cursor = (await journal.cancels(0, None))[2].cursor
        with jetstream.context(bus) as js:
            await js.delete_stream(stream.NAME)
        await journal.declare()
        assert await journal.cancels(0, cursor) == []
        await fill(2 + drift)
        found = "".join(cancel.text for cancel in await journal.cancels(0, cursor))
        assert found == ("abcde" if drift else "de")


class CrampedNats(Nats):
    def __init__(self, folder, users):
        super().__init__(folder, users)
        self.settings["jetstream"] = {"store_dir": ".", "max_file_store": 32 * MIB}


async def test_a_journal_that_is_too_large_is_named_and_the_advice_works(deploy, worlds, log):
    own = deploy(bus=CrampedNats)
    refused = own.start_plane("--partitions", "1", stderr=log)
    assert log.says("storage limit")
    assert log.says("lower --journal-megabytes")
    refused.stop()
    own.start_plane(*SMALL)
    await works(await worlds(own))


async def test_an_account_that_may_have_only_single_copies_works(deploy, worlds):
    tiers = {"R1": {"disk_storage": 64 * MIB, "streams": 2, "max_bytes_required": True}}
    own = deploy(bus=partial(JwtNats, disk_storage=0, streams=0, tiered_limits=tiers))
    own.start_plane(*SMALL)
    await works(await worlds(own))
    assert not await complaints(own, "register")


@pytest.mark.parametrize(
    ("limit", "cause"),
    [
        ({"disk_storage": 8 * MIB}, "storage limit.*lower --journal-megabytes"),
        ({"disk_max_stream_bytes": 8 * MIB}, "storage limit for each stream"),
        ({"streams": 1}, "limit on streams, and Rescind needs two"),
    ],
)
async def test_each_limit_of_an_account_is_named(tmp_path, limit, cause):
    with JwtNats(tmp_path / "nats", [CONTROL_PLANE_USER], **limit) as server:
        async with connected(server.url(CONTROL_PLANE_USER)) as bus:
            with pytest.raises(rescind.Unavailable, match=cause):
                await stream.Stream(bus, stream.Bounds(16), 1).declare()


async def test_an_account_that_others_have_filled_is_named_and_the_journal_catches_up(deploy, worlds, log):
    own = deploy(bus=partial(JwtNats, disk_storage=32 * MIB))
    own.start_plane(*SMALL, stderr=log)
    world = await worlds(own)
    intent = await world.intent()
    async with connected(own.nats.url(CONTROL_PLANE_USER)) as bus:
        js = bus.jetstream(10)
        await js.add_stream(name="OTHER", subjects=["rescind.other"])
        for size in (2**19, 2**14, 2**9, 1):
            with suppress(nats.js.errors.APIError):
                for _ in range(80):
                    await js.publish("rescind.other", bytes(size))
        receipt = await world.owner.cancel(intent, reason=os.urandom(2000).hex())
        assert receipt.fenced
        assert receipt.unjournalled
        await until(lambda: log.says("account has reached its storage limit"))
        assert [said for said in await complaints(own, "nats", lag=1) if "of its storage limit of 32" in said]
        await js.delete_stream("OTHER")
    await world.journalled()
    await works(world)


class SmallDiskNats(Nats):
    """Its store is a file system of 32 MiB that only it has mounted."""

    def __init__(self, folder, users):
        super().__init__(folder, users)
        (folder / "disk").mkdir(parents=True)
        self._server, env = self._program
        self._program = programs.Program(shutil.which("unshare"), env)
        self.settings["jetstream"] = {"store_dir": "disk", "max_file_store": 64 * MIB}

    def _arguments(self, config):
        return [
            "-rm",
            "sh",
            "-c",
            'mount -t tmpfs -o size=32m none disk && exec "$0" -c "$1"',
            self._server,
            config,
        ]

    def fill(self):
        ballast = Path(f"/proc/{self.child.process.pid}/cwd/disk/ballast")
        with suppress(OSError), ballast.open("ab") as file:
            file.write(bytes(32 * MIB))


async def test_a_full_disk_is_named_to_callers_in_the_log_and_by_the_doctor(deploy, worlds, log):
    if not shutil.which("unshare") or await asyncio.to_thread(subprocess.call, ["unshare", "-rm", "true"]):
        pytest.skip("a small file system takes a mount namespace, which this machine does not allow")
    own = deploy(bus=SmallDiskNats)
    own.start_plane(*SMALL, stderr=log)
    world = await worlds(own)
    intent = await world.intent()
    worker, keys = await world.connect(timeout=5), itertools.count()
    run, _ = await world.idle_run(worker, intent)

    async def refused():
        # Each time, since NATS frees space of its own, and a lease may be renewed in that.
        own.nats.fill()
        try:
            await run.perform(ring(), key=f"ring {next(keys)}")
        except rescind.Unavailable as error:
            return "disk" in str(error)

    await until(refused)
    assert (await world.owner.cancel(intent)).fenced
    assert log.says("disk")
    said = await asyncio.gather(*(complaints(own, check, lag=1) for check in ("journal", "register", "gate")))
    assert not said[-1]
    assert re.search("problem: .*(disk|storage) is full|disk was full", str(said))


async def test_the_journals_lag_is_the_time_for_which_it_has_waited(own, worlds):
    own.start_plane(*SMALL)
    http = await (await worlds(own)).http()

    async def age():
        text = (await http.get(f"{own.http}/metrics")).text
        found = re.search(r'^rescind_backlog_age_seconds{.*queue="journal".*} (\S+)', text, re.MULTILINE)
        return found and float(found[1])

    own.nats.child.kill()
    (await http.post("/intents", json={"objective": "Pay 500"})).raise_for_status()
    assert await until(age) < 3600
    [said] = await complaints(own, "journal", lag=0.5)
    assert 0.5 <= float(re.fullmatch(r"problem: waiting for (\S+) s or more: .*", said)[1]) < 3600


@pytest.mark.parametrize(
    ("version", "level"),
    [
        *[("2.8.4", "problem"), ("2.9.10", "warning"), ("2.10.19", "ok"), ("2.10.20", "problem")],
        *[("2.10.21", "problem"), ("2.10.22", "problem"), ("2.10.23", "ok"), ("2.15.1", "ok")],
    ],
)
def test_the_doctor_knows_the_versions_to_avoid(version, level):
    assert [finding.level for finding in nats_checks.server(tuple(map(int, version.split("."))), MIB)] == [
        level
    ]
