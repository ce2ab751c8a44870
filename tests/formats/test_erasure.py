"""Data that an earlier release stored can be erased."""

import asyncio
import json

from scripts import format_fixture
from tests.formats import test_stored_data
from tests.support import personal
from tests.support.harness import until

stored, opened = test_stored_data.stored, test_stored_data.opened


async def test_its_content_can_be_erased(own, stored, opened):
    # Nothing may pass for erased by expiring.
    lasting = {
        key: {**record, "lifetime": 100 * record["lifetime"]} for key, record in stored["redis"].items()
    }
    format_fixture.load_snapshot(own.redis.url, lasting)
    world, _ = await opened()
    await asyncio.to_thread(own.start_plane)
    admin, words = await world.connect("admin"), ("Zürich", "Launch", "paid 100", "by train", "Which colour")
    before = await personal.everything_read(admin, "ended")
    assert all(word in json.dumps(before, ensure_ascii=False) for word in words)
    assert (await admin.erase("ended", reason="asked")).done
    after = await personal.everything_read(admin, "ended")
    assert not [word for word in words if word in json.dumps(after, ensure_ascii=False)]
    assert after["receipt"]["counts"] == before["receipt"]["counts"]
    assert (await admin.erase("old", reason="asked", wait=0)).actor == "admin"

    def keys_left():
        # Release 0.1 kept a note's answer with no sign of its intent, so that one has to expire.
        notes = {key for key in personal.keys_with(own, '[1,{"note":') if ":answer:" in key}
        return {key for word in words[1:] for key in personal.keys_with(own, word)} - notes

    # The archived intent had the same content.
    await until(lambda: not keys_left())
