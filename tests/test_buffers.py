"""What a replica or a client keeps on behalf of others does not grow without bound."""

from tests.api import ok, problem
from tests.test_overload import alone  # noqa: F401


async def test_a_history_too_large_to_replay_in_the_replica_is_replayed_by_the_client(alone, own):  # noqa: F811
    intent, api = await alone.intent(), await alone.http()
    await alone.owner.pause(intent, reason="x" * 4096)
    [history] = own.db.keys("*:history")
    own.db.rpush(history, *[own.db.lindex(history, -1)] * 4000)
    for path in ("replay", "operations/key/explanation"):
        refused = problem(await api.get(f"/intents/{intent}/{path}"), 422, "invalid")
        assert "rescind replay" in refused["detail"]
    assert ok(await api.get(f"/intents/{intent}/replay?at=600"))["sequence"] == 600
    assert (await alone.owner.replay(intent)).sequence == 4002
