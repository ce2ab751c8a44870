"""Faults that a test can inject into the delivery of stops. They run on the proxy's thread alone."""

import asyncio
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import msgspec
from anyio.from_thread import BlockingPortal
from msgspec.structs import replace

from rescind_controlplane.devtools.local.proxy import Match, Message, Proxy, events
from rescind_controlplane.pytest_plugin.waiting import TIMEOUT, until, until_async
from rescind_fence import limits, subjects, wire
from rescind_fence.errors import Invalid
from rescind_fence.model.groups import GroupNotice
from rescind_fence.model.history import Notice
from rescind_fence.model.intents import Revocation
from rescind_fence.model.runs import HeartbeatReply

Forward = Callable[[Message], None]


class Fault:
    """An active fault, as given by the `with` block of a method of `Events`."""

    def __init__(self) -> None:
        # Each with its intent, if it has one. A revocation is published more than once, and kept here once.
        self._caught: list[tuple[str, Revocation]] = []

    @property
    def caught(self) -> list[Revocation]:
        """The revocations that this fault has intercepted so far, each once."""
        return [revocation for _, revocation in self._caught]

    def wait(self, count: int = 1, *, timeout: float = TIMEOUT) -> None:
        """Return once it has caught this many revocations."""
        until(lambda: len(self._caught) >= count, timeout, partial(self._shortfall, count))

    async def wait_async(self, count: int = 1, *, timeout: float = TIMEOUT) -> None:
        """The same as `wait`, for async tests."""
        await until_async(lambda: len(self._caught) >= count, timeout, partial(self._shortfall, count))

    def _note(self, revocations: list[tuple[str, Revocation]]) -> None:
        for each in revocations:
            if each not in self._caught:
                self._caught.append(each)

    def _shortfall(self, count: int) -> str:
        return f"{len(self._caught)} of {count} revocations were caught; one is sent only where a run is open"


class Events:
    """Interferes with the events that tell workers of a stop. The `rescind_events` fixture gives one.

    Each fault lasts for a `with` block. Where blocks nest, a message meets the innermost first.
    """

    def __init__(self, portal: BlockingPortal, proxy: Proxy) -> None:
        self._portal, self._proxy = portal, proxy
        self._serials = itertools.count()
        # By serial, which rises with each control that is entered.
        self._active: dict[int, tuple[Match, Forward]] = {}

    def drop(self) -> AbstractContextManager[Fault]:
        """Lose every event."""
        return self._on_events(lambda message, forward: None)

    def delay(self, seconds: float | None = None) -> AbstractContextManager[Fault]:
        """Deliver each event this much later, or else when the block ends."""
        if seconds is None:
            return self._holding(newest_first=False)
        limits.seconds("seconds", seconds)
        return self._on_events(
            lambda message, forward: asyncio.get_running_loop().call_later(seconds, forward, message)
        )

    def duplicate(self, copies: int = 2) -> AbstractContextManager[Fault]:
        """Deliver each event this many times."""
        if not isinstance(copies, int) or not 2 <= copies <= 1000:
            raise Invalid(f"copies must be a whole number from 2 to 1000, not {copies!r}")

        def repeat(message: Message, forward: Forward) -> None:
            for _ in range(copies):
                forward(message)

        return self._on_events(repeat)

    def reorder(self) -> AbstractContextManager[Fault]:
        """Hold the events until the block ends, and then deliver them newest first."""
        return self._holding(newest_first=True)

    def mute_heartbeat(self) -> AbstractContextManager[Fault]:
        """Hide missed revocations from the replies to heartbeats, which still renew the leases."""

        def mute(fault: Fault, forward: Forward, message: Message) -> None:
            bundle = wire.decode("answers", message.payload, wire.Answers)
            answers = []
            for answer in bundle.answers:
                if pulse := _pulse(answer):
                    fault._note(pulse.missed)
                    # Without `changes` the process asks again, so the news comes once the block has ended.
                    quiet = replace(pulse, missed=[], more=False, changes=None)
                    answer = replace(answer, body=msgspec.Raw(msgspec.json.encode(quiet)))
                answers.append(answer)
            forward(message.saying(msgspec.json.encode(replace(bundle, answers=answers))))

        return self._control(_may_list_missed, mute)

    @contextmanager
    def _holding(self, *, newest_first: bool) -> Iterator[Fault]:
        held: list[tuple[int, Callable[[], None]]] = []
        # An event is published more than once, and a late copy is as old as the first.
        places: dict[bytes, int] = {}

        def hold(message: Message, forward: Forward) -> None:
            held.append((places.setdefault(message.payload, len(places)), partial(forward, message)))

        def release() -> None:
            for _, deliver in sorted(held, key=lambda each: -each[0]) if newest_first else held:
                deliver()

        with self._on_events(hold, release) as fault:
            yield fault

    def _on_events(
        self, treat: Callable[[Message, Forward], object], at_end: Callable[[], None] = lambda: None
    ) -> AbstractContextManager[Fault]:
        def take(fault: Fault, forward: Forward, message: Message) -> None:
            treat(message, forward)
            fault._note(_revocations(message))

        return self._control(events, take, at_end)

    @contextmanager
    def _control(
        self,
        match: Match,
        take: Callable[[Fault, Forward, Message], None],
        at_end: Callable[[], None] = lambda: None,
    ) -> Iterator[Fault]:
        fault, serial, undo = Fault(), next(self._serials), ExitStack()

        def begin() -> None:
            # All in one turn of the proxy's loop, so that no newer event overtakes those that were held.
            undo.callback(at_end)
            self._active[serial] = match, partial(take, fault, partial(self._pass, inside=serial))
            undo.callback(self._active.pop, serial)
            undo.enter_context(self._proxy.divert(match, self._pass))

        self._portal.call(begin)
        try:
            yield fault
        finally:
            self._portal.call(undo.close)

    def _pass(self, message: Message, inside: int | None = None) -> None:
        """Hand it to the next control outward from the one with this serial, or deliver it."""
        for serial, (match, take) in sorted(self._active.items(), reverse=True):
            if (inside is None or serial < inside) and match(message):
                return take(message)
        return message.deliver()


def _revocations(message: Message) -> list[tuple[str, Revocation]]:
    # An empty message only wakes a worker to look for tasks or messages.
    if not message.payload:
        return []
    if message.subject.endswith(".groups"):
        return [("", wire.decode("event", message.payload, GroupNotice).stop)]
    event = wire.decode("event", message.payload, Notice).event
    revocation = Revocation.of(event)
    return [(event.intent, revocation)] if revocation else []


def _may_list_missed(message: Message) -> bool:
    # The reconciler's questions come to inboxes too, and may carry any arguments.
    is_answer = message.subject.startswith(subjects.INBOXES) and not message.subject.endswith(".questions")
    return is_answer and b'"missed":[[' in message.payload


def _pulse(answer: wire.Answer) -> HeartbeatReply | None:
    try:
        return msgspec.json.decode(answer.body, type=HeartbeatReply)
    except msgspec.ValidationError:
        return None
