"""Notes what the live store answers as a story unfolds, to hold the replay of each moment against."""

import asyncio

import rescind
from rescind_fence.forensics import explanation, export, replay
from rescind_fence.records import fences
from rescind_fence.records.runs import Run
from rescind_fence.transactions import codec
from tests.support.harness import attempts, until


class Witness:
    def __init__(self, world, intent):
        self.world, self.owner, self.intent, self.seen = world, world.owner, intent, {}
        self._keys = {}
        self._watching = world.spawn(self._watch())

    async def note(self):
        """Returns the sequence number of a moment at which the store was read."""
        return await until(self._read)

    async def agrees(self):
        """Every moment noted, live and from an export. Returns the last replay."""
        self._watching.cancel()
        assert isinstance(
            (await asyncio.gather(self._watching, return_exceptions=True))[0], asyncio.CancelledError
        )
        await self.note()
        lines = [line async for line in self.owner.export(self.intent)]
        for sequence, held in sorted(self.seen.items()):
            found = await self.owner.replay(self.intent, at=sequence)
            rebuilt = _rebuilt(found)
            if found.unless:
                assert held["status"] in (found.status, "active")
                rebuilt["status"] = held["status"]
            assert rebuilt == held, (sequence, [(rebuilt[n], held[n]) for n in held if rebuilt[n] != held[n]])
            assert replayed(lines, sequence) == found
        _, versions, fold = export.read(lines)
        for key in fold.operations:
            live = await self.owner.explain(self.intent, key)
            if live.sequence == fold.sequence:
                assert explanation.explain(fold, key, versions) == live
        return found

    async def _watch(self):
        """Catches moments between the story's own steps, such as the reconciler's."""
        while True:
            await self._read()
            await asyncio.sleep(0.01)

    async def _read(self):
        owner, id = self.owner, self.intent
        sequence = len(await owner.history(id))
        intent, entries = await owner.get(id), await owner.operations(id)
        operations = [await owner.operation(id, entry.key) for entry in entries]
        requests = await owner.inbox(id, states=list(rescind.RequestState))
        held = {
            "version": (intent.version, intent.objective, intent.parameters),
            "epoch": intent.epoch,
            "status": intent.status,
            "holds": [hold for hold in intent.holds if hold.group is None or hold.kind == "cancelled"],
            "last_revocation": intent.last_revocation,
            "fences": {
                fence.scope: (fence.min_version, fence.min_epoch, fence.ended_through)
                for fence in self._stored("state", fences.Fence, lambda name: name.startswith("fence\0"))
            },
            "runs": {
                run.authority.run: (run.actor, run.authority.version, run.authority.epoch, run.state)
                for run in self._stored("runs", Run, str.isalnum)
            },
            "operations": {
                op.key: (op.effect, op.target, op.state, op.evidence, op.needs_person, attempts(op))
                for op in operations
            },
            "requests": {request.id: request.state for request in requests},
        }
        if await owner.history(id, after=sequence):
            return None
        self.seen[sequence] = held
        return sequence

    def _stored(self, part, kind, wanted):
        """No call lists fences or runs, so they are read from Redis."""
        db = self.world.deployment.db
        if not (key := self._keys.get(part)):
            key = next(db.scan_iter(f"rescind:*:intent:*{self.intent}:{part}", count=10_000), None)
        self._keys[part] = key
        fields = db.hgetall(key) if key else {}
        return [codec.parser(kind)(value) for name, value in fields.items() if wanted(name)]


def replayed(lines, at=None):
    _, versions, fold = export.read(lines, at)
    return replay.replay(fold, versions[fold.version])


def _rebuilt(found):
    return {
        "version": (found.version.version, found.version.objective, found.version.parameters),
        "epoch": found.epoch,
        "status": found.status,
        "holds": [fence.hold for fence in found.fences if fence.hold],
        "last_revocation": found.stops[-1].revocation if found.stops else None,
        "fences": {f.scope: (f.min_version, f.min_epoch, f.ended_through) for f in found.fences},
        "runs": {run.id: (run.actor, run.version, run.epoch, run.state) for run in found.runs},
        "operations": {
            op.key: (op.effect, op.target, op.state, op.evidence, op.needs_person, attempts(op))
            for op in found.operations
            if op.attempts
        },
        "requests": {request.id: request.state for request in found.requests},
    }
