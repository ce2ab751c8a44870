"""The owner process: it takes intents through their scripts, and writes down all that it is told."""

import asyncio
import contextlib
import itertools
import re
import zlib
from collections import Counter
from collections.abc import Awaitable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import uvloop
from msgspec.structs import replace

import rescind
from rescind_controlplane.devtools.chaos import commands, logs, workload
from rescind_controlplane.devtools.chaos.logs import Entry, Log, now
from rescind_controlplane.devtools.chaos.target_client import Target
from rescind_fence import limits
from rescind_fence.forensics import export
from rescind_fence.forensics.fold import deciding

_REFUSALS = (rescind.Conflict, rescind.NotFound)
# A store that has been emptied knows no token until it is restored.
_NO_ANSWER = (rescind.Unavailable, rescind.Forbidden)
_AUDITORS = 16


def _read_archived(folder: Path, archived: rescind.Archived) -> tuple[list[rescind.Event], list[Entry]]:
    """An archived intent's events, and its operations as a replay of them has it."""
    [name] = re.findall(r" as (\S+\.jsonl)", str(archived))
    lines = (folder / name).read_text().splitlines()
    operations = export.read(lines).fold.operations.values()
    attempts = {op.key: deciding(op.attempts) for op in operations if op.attempts}
    entries = [
        Entry(key, a.admitted.run, a.number, "failed" if a.failed else a.state) for key, a in attempts.items()
    ]
    parts = map(msgspec.json.decode, lines)
    return [msgspec.convert(part, rescind.Event) for part in parts if part["type"] == "event"], entries


class Owner:
    def __init__(self, config: workload.ProcessConfig, client: rescind.Client, target: Target) -> None:
        self._seed, self._load, self._client, self._target = config.seed, config.load, client, target
        self._log, self._board = Log(Path(config.folder), config.name), workload.Board(Path(config.folder))
        self._archive = Path(config.folder, workload.ARCHIVE)
        self._tags = (f"change {n}" for n in itertools.count())
        self._unaudited_groups = set[str]()
        self.working = True

    async def lane(self, lane: int) -> None:
        for number in itertools.count():
            if not self.working:
                return
            intent = f"{'chat' if lane in workload.CHAT_LANES else 'intent'}-{lane}-{number}"
            group = f"group-{lane // 3}-{number // 4}"
            if number % 4 == 0:
                self._unaudited_groups.add(group)
                await self._add_idle_member(f"idle-{lane}-{number}", group, queued=lane % 2 == 1)
            await self._run_script(lane, intent, group)

    async def _add_idle_member(self, id: str, group: str, *, queued: bool) -> None:
        """From then on, nothing but its group's cancel touches it. No worker serves its task."""
        with contextlib.suppress(rescind.Revoked, *_REFUSALS, *_NO_ANSWER):
            await self._client.create("Stay idle", id=id, groups=[group])
            if queued:
                await self._client.submit(rescind.TaskCall("unserved", {}), id, version=1)

    async def audit(self, intents: Iterator[str]) -> None:
        """Cancel each intent and log its final receipt and history. The runner asks again after a failure."""
        for intent in intents:
            with contextlib.suppress(*_REFUSALS, *_NO_ANSWER):
                try:
                    await self._audit_stored(intent)
                except rescind.Archived as archived:
                    await self._audit_archived(intent, archived)

    async def audit_groups(self) -> None:
        """Log each group's receipt once. One that has none yet is cancelled, as its intents have been."""

        async def audit(group: str) -> None:
            with contextlib.suppress(*_REFUSALS, *_NO_ANSWER):
                if not (await self._client.group(group)).fence.cancel:
                    await self._client.cancel_group(group, reason="audit")
                if await self._read_group(group):
                    self._unaudited_groups.remove(group)

        for some in range(0, len(groups := sorted(self._unaudited_groups)), _AUDITORS):
            await asyncio.gather(*map(audit, groups[some : some + _AUDITORS]))

    async def _audit_stored(self, intent: str) -> None:
        # A loss may have taken the intent, or its creation may never have arrived.
        receipt = await self._client.cancel(intent, reason="audit", leave_fence=True)
        if receipt.cause.epoch:
            whole, history = await self._whole(receipt), await self._history(intent)
            self._log.write(logs.Audit(intent, now(), history, whole))
            if intent.startswith("chat"):
                await self._read_turns(intent)
            if receipt.needs_person:
                await self._resolve_tool_calls(intent)

    async def _audit_archived(self, intent: str, archived: rescind.Archived) -> None:
        """Audit from the archive file that the error names, as a person would."""
        asked, receipt = now(), await self._client.cancel(intent, reason="audit")
        if receipt.archived_at:
            events, entries = _read_archived(self._archive, archived)
            history = logs.History(intent, asked, now(), list(map(_event, events)))
            commits = receipt.counts[rescind.State.COMMITTED]
            whole = replace(_receipt(receipt), entries=entries, archived=commits)
            self._log.write(logs.Audit(intent, now(), history, whole))

    async def _resolve_tool_calls(self, intent: str) -> None:
        """Resolve unanswered tool calls by hand. Effects are left alone, since they must settle unaided."""
        for op in await self._operations(intent, None):
            if op.needs_person and op.effect == workload.TOOL:
                found = await self._target.ask("seal", intent, op.key, op.attempt)
                state = "committed" if found else "not_committed"
                await self._client.resolve(intent, op.key, state, reason="audit", attempt=op.attempt)

    async def _run_script(self, lane: int, intent: str, group: str) -> None:
        version, epochs, chat = 1, list[int](), lane in workload.CHAT_LANES
        if not chat and not await self._change("create", intent, "", version, group):
            return await asyncio.sleep(0.1)
        for after, kind, scope in workload.script(self._seed, intent, self._load, chat=chat):
            self._board.post(lane, intent, version)
            await asyncio.sleep(after)
            if not self.working:
                return None
            with contextlib.suppress(*_REFUSALS, *_NO_ANSWER):
                if kind == "look":
                    self._log.write(await self._history(intent))
                    for epoch in epochs[-2:]:
                        self._log.write(await self._whole(await self._client.receipt(intent, epoch=epoch)))
                    if chat:
                        await self._read_turns(intent)
                    else:
                        await self._read_group(group)
                    continue
                answer = await self._change(kind, intent, scope, version, group)
                epochs += [epoch] if (epoch := _epoch(kind, answer)) else []
                if isinstance(answer, rescind.Receipt):
                    version = max(version, answer.cause.version)
                else:
                    known = answer if isinstance(answer, rescind.Intent) else await self._client.get(intent)
                    version = known.latest_version
        return None

    async def _read_turns(self, chat: str) -> None:
        """Log the receipts of its turns, those that the next message interrupted among them."""

        async def read(epoch: int) -> None:
            with contextlib.suppress(*_REFUSALS, *_NO_ANSWER):
                # That of an archived intent lists nothing.
                if not (receipt := await self._client.receipt(chat, epoch=epoch)).archived_at:
                    self._log.write(await self._whole(receipt))

        await asyncio.gather(*(read(turn.receipt) for turn in await self._client.turns(chat) if turn.receipt))

    async def _read_group(self, group: str) -> bool:
        """Log its receipt with each member's line. They are read apart, so they must have held still."""
        asked, receipt = now(), await self._client.group_receipt(group)
        if not receipt.settled:
            return False
        lines = await self._client.group_outcomes(group, limit=limits.PAGE_ITEMS)
        own = await asyncio.gather(*(self._client.receipt(line.intent, epoch=line.epoch) for line in lines))
        whole = not (lines.cursor or any(each.archived_at for each in own))
        if still := whole and receipt == await self._client.group_receipt(group):
            members = [_member(*pair, receipt) for pair in zip(lines, own, strict=True)]
            self._log.write(_group_receipt(group, asked, receipt, members))
        return still

    async def _change(self, kind: str, intent: str, scope: str, version: int, group: str) -> object:
        tag, asked, answer = next(self._tags), now(), None
        try:
            answer = await self._send(kind, intent, scope, version, group, tag)
            # A Stop that finds no turn has no receipt.
            word = "refused" if answer is None else "made"
        except _REFUSALS as error:
            # A late copy of the request may find the conversation, once a worker's message has created it.
            early = intent.startswith("chat") and isinstance(error, rescind.NotFound)
            word = "unknown" if early else "refused"
        except _NO_ANSWER:
            word = "unknown"
        if isinstance(answer, rescind.Receipt):
            word = "made" if answer.cause.reason == tag else "moot"
        about, epoch = group if kind == "cancel_group" else intent, _epoch(kind, answer)
        unjournalled, joins = getattr(answer, "unjournalled", False), group if kind == "create" else ""
        self._log.write(logs.Change(tag, kind, about, scope, asked, now(), word, epoch, unjournalled, joins))
        # One without an epoch is waiting for its partition, and claims nothing but the fence.
        # That of an archived intent lists nothing, and is left to the audit.
        if isinstance(answer, rescind.Receipt) and epoch and not answer.archived_at:
            with contextlib.suppress(*_REFUSALS, *_NO_ANSWER):
                self._log.write(await self._whole(answer))
        return answer

    def _send(self, kind: str, id: str, scope: str, version: int, group: str, tag: str) -> Awaitable[object]:
        client = self._client
        plain: dict[str, Any] = {"scope": scope, "reason": tag}
        versioned: dict[str, Any] = plain | {"expected_version": version}
        requests: dict[str, Any] = {
            "create": lambda: client.create("Write keys", id=id, groups=[group], reason=tag),
            "amend": lambda: client.amend(id, objective=f"Write keys, after {tag}", **versioned),
            "supersede": lambda: client.supersede(id, f"Write keys, after {tag}", **versioned),
            "pause": lambda: client.pause(id, **plain),
            "resume": lambda: client.resume(id, **plain),
            "cancel": lambda: client.cancel(id, **plain),
            "cancel_group": lambda: client.cancel_group(group, reason=tag),
            "stop_turn": lambda: client.stop_turn(id, reason=tag),
            "reopen": lambda: client.reopen(id, **versioned),
        }
        sent: Awaitable[object] = requests[kind]()
        return sent

    async def _whole(self, receipt: rescind.Receipt) -> logs.Receipt:
        """Read all of a receipt's pages, and start again if the counts show that an operation moved."""
        client, intent, epoch = self._client, receipt.intent, receipt.cause.epoch
        while receipt.cursor:
            rest = await self._operations(
                intent, receipt.cursor, epoch=epoch, since=receipt.cause.since or None
            )
            listed = list({each.key: each for each in (*receipt.operations, *rest)}.values())
            if Counter(each.state for each in listed) == Counter(receipt.counts):
                return _receipt(replace(receipt, operations=listed))
            receipt = await client.receipt(intent, epoch=epoch)
        return _receipt(receipt)

    async def _operations(
        self, intent: str, cursor: str | None, **which: Any
    ) -> list[rescind.OperationEntry]:
        found = list[rescind.OperationEntry]()
        while True:
            page = await self._client.operations(intent, limit=limits.PAGE_ITEMS, cursor=cursor, **which)
            found += page
            if not (cursor := page.cursor):
                return found

    async def _history(self, intent: str) -> logs.History:
        asked, events = now(), await self._client.history(intent)
        return logs.History(intent, asked, now(), list(map(_event, events)))


def _epoch(kind: str, answer: object) -> int:
    if isinstance(answer, rescind.Receipt):
        return answer.cause.epoch
    return answer.epoch if isinstance(answer, rescind.Intent) and kind in logs.STOPS else 0


def _receipt(given: rescind.Receipt) -> logs.Receipt:
    entries = [
        logs.Entry(op.key, op.run, op.attempt, "failed" if op.failed else op.state) for op in given.operations
    ]
    claims = given.outcome, given.settled, given.certain, given.incomplete
    live = given.runs.running + given.runs.blocked
    cause, turn = given.cause, given.cause.turn.id if given.cause.turn else ""
    return logs.Receipt(given.intent, cause.epoch, cause.scope, now(), entries, *claims, live, turn=turn)


def _member(line: rescind.MemberOutcome, own: rescind.Receipt, group: rescind.GroupReceipt) -> logs.Member:
    earlier = (own.cause.group, own.cause.generation) != (group.cause.group, group.cause.generation)
    said = line.outcome, line.counts[rescind.State.COMMITTED], line.reopened_since
    return logs.Member(line.intent, line.epoch, *said, earlier, own.runs.stopped, own.dropped_tasks)


def _group_receipt(
    group: str, asked: float, given: rescind.GroupReceipt, members: list[logs.Member]
) -> logs.GroupReceipt:
    outcomes = {str(outcome): count for outcome, count in given.outcomes.items()}
    counts = given.already_ended, given.counts[rescind.State.COMMITTED], given.reopened_since
    stopped = given.ended_earlier, given.runs.stopped, given.dropped_tasks
    return logs.GroupReceipt(group, asked, now(), given.certain, outcomes, *counts, *stopped, members)


def _event(given: rescind.Event) -> logs.Event:
    details = {
        name: value for name in ("run", "key", "attempt", "redeclared") if (value := given.details.get(name))
    }
    digest = zlib.crc32(msgspec.json.encode(given, order="sorted"))
    return logs.Event(
        given.sequence, given.kind, given.epoch, given.scope, given.reason, **details, digest=digest
    )


async def _main(config: workload.ProcessConfig) -> None:
    target = await Target.connect(config.target)
    async with commands.connected() as client, asyncio.TaskGroup() as tasks:
        owner, lanes, listening = Owner(config, client, target), [], tasks.create_task(target.listen())
        async for command, *details in commands.receive():
            if command == "work":
                lanes = [tasks.create_task(owner.lane(n)) for n in range(workload.OWNER_LANES)]
            elif command == "rest":
                owner.working = False
                await asyncio.wait(lanes)
            elif command == "audit":
                intents = iter(details)
                await asyncio.gather(*(owner.audit(intents) for _ in range(_AUDITORS)))
                await owner.audit_groups()
        listening.cancel()


if __name__ == "__main__":
    uvloop.run(_main(commands.config()))
