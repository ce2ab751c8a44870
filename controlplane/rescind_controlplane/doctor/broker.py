"""Whether NATS keeps the journal, and whether a gate answers through it."""

from collections.abc import AsyncIterator

from nats.js import api
from nats.js.errors import NotFoundError, ServiceUnavailableError

from rescind._bus import FAULTS, Bus
from rescind._calls import Caller
from rescind_controlplane.doctor.model import Finding
from rescind_controlplane.journal.stream import NAME
from rescind_fence.errors import Forbidden, RescindError
from rescind_fence.tokens.model import Hello

SECONDS = 5


async def journal(bus: Bus) -> AsyncIterator[Finding]:
    js = bus.jetstream(SECONDS)
    try:
        info = await js.stream_info(NAME)
        yield _copies(info)
        oldest = await js.get_msg(NAME, 1, ">", next=True) if info.state.messages else None
    except NotFoundError:
        yield Finding(
            "journal", "problem", f"there is no stream {NAME}", "start rescind serve, which makes it"
        )
    except FAULTS as error:
        if isinstance(error, ServiceUnavailableError) and error.code is None:
            yield Finding("journal", "problem", "NATS has no JetStream", "start nats-server with -js")
        else:
            fix = "bring most of its servers up, and let this user publish to $JS.API.> and read _INBOX.>"
            yield Finding("journal", "problem", f"JetStream did not answer: {error}", fix)
    else:
        size = f"{info.state.bytes / 2**20:.1f} MiB of {(info.config.max_bytes or 0) / 2**20:.0f}"
        since = oldest and oldest.time and oldest.time.isoformat(timespec="seconds")
        yield Finding("journal", "ok", f"it reaches back to {since}, in {size}" if since else "it is empty")


def _copies(info: api.StreamInfo) -> Finding:
    copies, cluster = info.config.num_replicas or 1, info.cluster or api.ClusterInfo()
    if info.config.storage == api.StorageType.MEMORY:
        fix = f"back Redis up, and delete the stream {NAME} for rescind serve to make it again"
        return Finding("journal", "problem", "it is kept in memory, and a restart would lose it", fix)
    if copies > 1 and not cluster.leader:
        return Finding("journal", "problem", "it has no leader", "bring most of its servers up")
    if behind := [peer.name or "?" for peer in cluster.replicas or () if peer.offline or not peer.current]:
        detail = f"of its {copies} copies, these are down or behind: {', '.join(behind)}"
        return Finding("journal", "warning", detail, "bring those servers back")
    if cluster.name and copies < 3:
        detail = f"it is on {copies} of the cluster's servers, and stops if one is lost"
        return Finding("journal", "warning", detail, f"nats stream edit {NAME} --replicas 3")
    return Finding("journal", "ok", f"it is kept on {copies} server{'s' * (copies > 1)}")


async def gate(caller: Caller) -> Finding:
    """The caller's token is nobody's. To refuse it, a gate must have read Redis."""
    try:
        await caller.call(Hello())
    except Forbidden:
        pass
    except RescindError as error:
        fix = "run rescind serve with the role gate or all, and read its log"
        return Finding("gate", "problem", f"no gate answers: {error.__cause__ or error}", fix)
    return Finding("gate", "ok", "a gate answers")
