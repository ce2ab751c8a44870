"""The order of a conversation's turns: which starts, which waits, and which a Stop reaches."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from rescind_fence import limits, scopes, timestamps
from rescind_fence.errors import Conflict, Forbidden, NotFound
from rescind_fence.model import intents as model
from rescind_fence.model.history import EventKind, Source
from rescind_fence.model.intents import Revocation, StopKind
from rescind_fence.model.refusals import Decision, ReasonCode, refuse
from rescind_fence.model.runs import Ending
from rescind_fence.model.turns import Started, StartTurn, StopTurn, TurnState, WhenBusy
from rescind_fence.records import fences, groups, intents, runs, successors
from rescind_fence.records import turns as records
from rescind_fence.records.turns import Conversation, Turn
from rescind_fence.requests import Role
from rescind_fence.rules import intents as intent_rules
from rescind_fence.rules import runs as run_rules
from rescind_fence.rules.intent_edit import Edit
from rescind_fence.transactions import IntentKeys, Plan, RequestContext, Stored, Txn, system

# A caller that waits, or that has yet to open its run, is taken for dead after so many silent milliseconds.
PATIENCE = 5_000


class TurnSnapshot(NamedTuple):
    state: intents.State
    conversation: Stored[Conversation] | None
    # The turn that the request names, and a Stop that came before it.
    named: Turn | None = None
    early_stop: Revocation | None = None
    # The current turn's run, and the lease that its process holds now.
    run: Stored[runs.Run] | None = None
    lease: str | None = None
    # The groups that the request names, and that the conversation is not yet in.
    joining: Sequence[groups.Membership] = ()
    # The erased intents that the conversation was in; and the last one's state, if this one has yet to exist.
    erased: Sequence[str] = ()
    predecessor: intents.State | None = None
    # The turn that the request names, if it began in one of those.
    began_before: Turn | None = None


class _ConversationEdit:
    """One change to a conversation, and to its intent."""

    def __init__(
        self, keys: IntentKeys, ctx: RequestContext, found: TurnSnapshot, reason: str, now: int
    ) -> None:
        self.keys, self.found, self.now = keys, found, now
        self.edit = Edit(keys, ctx, model.Change(keys.id, reason=reason), found.state, now)
        if ctx.principal.turns:
            # A chat's backend speaks for the person in the chat.
            self.edit.source = Source.USER
        self.conversation = found.conversation.record if found.conversation else Conversation()
        self.txn = Txn([records.unchanged(keys, found.conversation)])

    def save(self, turn: Turn) -> Turn:
        self.txn.write(*records.save_turn(self.keys, turn))
        return turn

    def set(self, **fields: object) -> None:
        self.conversation = replace(self.conversation, **fields)
        self.txn.write(records.save(self.keys, self.conversation))

    def drop(self, turns: list[Turn], kind: StopKind | None) -> None:
        """Take them out of the queue: for a stop of this kind, or else because nobody is asking for them."""
        for turn in turns:
            self.save(
                replace(turn, dropped_by=self.stop_of(turn.ref, kind)) if kind else replace(turn, lapsed=True)
            )
        self.set(waiting=tuple(turn for turn in self.conversation.waiting if turn not in turns))

    def stop_current(self, turn: Turn) -> int:
        """Even if it has finished: the person is owed its receipt, and its approvals must not be used."""
        epoch = self.edit.withdraw(StopKind.CANCELLED, turn=turn.ref).epoch
        self.txn.include(self.edit.txn(EventKind.CANCEL_REQUESTED))
        self.set(current=self.save(replace(turn, closed_by=epoch)))
        return epoch

    def stop_of(self, turn: model.TurnRef, kind: StopKind) -> Revocation:
        """For a turn that never began. With no authority to withdraw, it takes no epoch."""
        edit = self.edit
        who = edit.ctx.actor, edit.source, edit.change.reason
        return Revocation(
            kind, 0, 0, scopes.ROOT, *who, timestamps.to_date(self.now), edit.ctx.trace_id, turn=turn
        )


def require_right(ctx: RequestContext) -> None:
    """A worker that could start turns could give itself authority, so its token has to allow that."""
    if ctx.principal.role is Role.WORKER and not ctx.principal.turns:
        raise Forbidden(
            f"the token of {ctx.actor!r} may not start or stop turns. "
            "Make one with `rescind token create NAME --role worker --all-effects --turns`"
        )


def start(
    keys: IntentKeys, ctx: RequestContext, request: StartTurn, found: TurnSnapshot, now: int
) -> Plan[Started]:
    return _Start(keys, ctx, request, found, now).decide()


class _Start(_ConversationEdit):
    def __init__(
        self, keys: IntentKeys, ctx: RequestContext, request: StartTurn, found: TurnSnapshot, now: int
    ) -> None:
        super().__init__(keys, ctx, found, "", now)
        self.request, self.id = request, request.turn or request.run
        # A stop that was made while the conversation was fenced holds even against an observe-only turn.
        head = (found.predecessor or found.state).head
        self._observed = request.observe_only and (not head or head.current.observe_only)

    def decide(self) -> Plan[Started]:
        found, request, head = self.found, self.request, self.edit.head
        if request.observe_only:
            self.edit.ctx.principal.require_observe_only()
        hold = self.edit.fence.hold
        own = [] if hold and hold.idle else found.state.fences
        if found.predecessor:
            # A group's cancel has reached the erased intent, where there was no other to reach.
            own = [fence for fence in found.predecessor.fences if fence.hold and not fence.hold.idle]
        path = own + groups.as_fences([*found.state.groups, *found.joining])
        if not self._observed and (refusal := run_rules.closed(head.current.version + 1, head.epoch, path)):
            # It gives up its place, so that it holds up no other and can be sent again after a resume.
            if own_place := [turn for turn in self.conversation.waiting if turn.run == request.run]:
                self.drop(own_place, None)
            return Plan(
                self._refused(refusal).answer, self.txn if own_place else None, remember=bool(own_place)
            )
        if found.state.head and not found.conversation and self.edit.ctx.principal.role is not Role.ADMIN:
            raise Conflict(f"intent {self.keys.id!r} is not a conversation; give the chat an id of its own")
        if request.text is None:
            return self._continue()
        if stop := (not self._observed and found.early_stop) or (found.named and found.named.dropped_by):
            return self._stopped(stop)
        if found.began_before:
            return self._duplicate(found.began_before)
        self.txn.require(records.no_early_stop(self.keys, self.id))
        if (known := found.named) is None or (known.lapsed and known.run != request.run):
            return self._arrive(request.text)
        if known.lapsed:
            message = f"turn {self.id!r} lost its place, since its process was silent while it waited"
            return self._refused(refuse(ReasonCode.LEASE_LOST, message))
        return self._again(known, request.text)

    def _arrive(self, text: str) -> Plan[Started]:
        waiting, when_busy = list(self.conversation.waiting), self.request.when_busy
        if self.found.named:
            self.txn.write(records.unlist(self.keys, self.found.named))
        turn = Turn(
            self.id, self.conversation.count + 1, limits.clip(text), self.now, self.request.run, self.now
        )
        if when_busy is WhenBusy.INTERRUPT or not (self._busy() or any(map(self._asking, waiting))):
            self.set(count=turn.number)
            # Run afterwards, an earlier message would have the last word.
            self.drop(waiting, StopKind.SUPERSEDED if when_busy is WhenBusy.INTERRUPT else None)
            return self._begin(turn, text)
        if when_busy is WhenBusy.REJECT:
            return self._turn_away("a turn is under way")
        if len(waiting) >= limits.WAITING_TURNS:
            return self._turn_away(f"{len(waiting)} turns are waiting, which is the limit")
        self.set(count=turn.number, waiting=(*waiting, self.save(turn)))
        return self._wait(turn, self.txn)

    def _again(self, known: Turn, text: str) -> Plan[Started]:
        """Its caller is asking again, or the message has been delivered a second time."""
        own = known.run == self.request.run
        if not known.version:
            turn = next(turn for turn in self.conversation.waiting if turn.id == known.id)
            return self._in_queue(turn, text) if own or not self._asking(turn) else self._duplicate(known)
        if own:
            return Plan(self._started(known))
        unanswered = known == self.conversation.current and not (known.handed or known.closed_by)
        # The first delivery may die before its program has the turn, and must not take the message with it.
        return self._take_over(known) if unanswered else self._duplicate(known)

    def _in_queue(self, turn: Turn, text: str) -> Plan[Started]:
        waiting = list(self.conversation.waiting)
        ahead = waiting[: waiting.index(turn)]
        # One that was away itself, as in an outage, cannot judge the others by their silence.
        was_away = not self._asking(turn)
        if not (self._busy() or (ahead and was_away) or any(map(self._asking, ahead))):
            self.drop(ahead, None)
            self.set(waiting=self.conversation.waiting[1:])
            return self._begin(replace(turn, run=self.request.run), text)
        if self.now - turn.seen < PATIENCE // 4:
            return self._wait(turn, None)
        mine = self.save(replace(turn, run=self.request.run, seen=self.now))
        others = (replace(other, seen=self.now) if was_away else other for other in waiting)
        self.set(waiting=tuple(mine if other.id == mine.id else other for other in others))
        return self._wait(mine, self.txn)

    def _continue(self) -> Plan[Started]:
        """Another run under the same instruction, which is what can use an approval that came late."""
        turn = self.found.named if self.request.turn else self.conversation.current
        if turn is None or not turn.version:
            which = f"turn {self.id!r} that has begun" if self.request.turn else "turn"
            raise NotFound(f"the conversation {self.request.conversation!r} has no {which} to go on with")
        exempt = self._observed and turn == self.conversation.current
        if not exempt and (stale := run_rules.closed(turn.version, turn.epoch, self.found.state.fences)):
            return self._refused(stale, turn)
        if turn.run == self.request.run:
            return Plan(self._started(turn))
        if self._busy() and self.request.when_busy is WhenBusy.REJECT:
            return self._turn_away("a turn is under way")
        return self._take_over(turn)

    def _take_over(self, turn: Turn) -> Plan[Started]:
        if self._busy():
            return self._wait(turn, None)
        self.txn.require(intents.unchanged(self.keys, self.edit.head))
        return self._make_current(replace(turn, run=self.request.run))

    def _begin(self, turn: Turn, text: str) -> Plan[Started]:
        edit, before = self.edit, self.conversation.current
        wanted = model.Wanted(text, observe_only=self.request.observe_only)
        if joining := self.found.joining:
            names = (*edit.head.current.groups, *(membership.group for membership in joining))
            limits.count("groups", len(names), limits.GROUPS)
            edit.groups = names
            self.txn.write(*groups.join(self.keys, joining))
        if edit.state.head is None:
            made = intent_rules.create(edit, model.Create(edit.change, wanted, self.request.groups))
        elif edit.fence.hold and edit.fence.hold.idle:
            made = intent_rules.reopen(edit, model.Reopen(edit.change, wanted))
        else:
            ending = before if before and not before.closed_by else None
            edit.new_version(wanted)
            cause = edit.revoke(StopKind.SUPERSEDED, turn=ending.ref if ending else None)
            made = edit.plan(EventKind.SUPERSEDED)
            if ending:
                self.save(replace(ending, closed_by=cause.epoch))
        assert made.txn is not None
        self.txn.include(made.txn)
        self.txn.write(*(successors.follow(self.keys, id) for id in self.found.erased))
        return self._make_current(replace(turn, version=edit.head.current.version, epoch=edit.head.epoch))

    def _make_current(self, turn: Turn) -> Plan[Started]:
        before, run = self.conversation.current, self.found.run
        if before and run:
            version, since = before.version, 0
            if run.record.ending is not Ending.FINISHED or run.record.owes_briefing:
                # Its model may not have read its briefing, so that is owed to the next as well.
                version = self.conversation.previous[1] or before.version
                since = self.conversation.cut_short_from or before.epoch
            self.set(previous=(before.run, version), cut_short_from=since)
        elif before:
            # Or it could open now, and two would have authority.
            self.txn.require(runs.unchanged(self.keys, before.run, None))
        idle = timestamps.from_seconds(self.request.idle)
        self.set(current=self.save(replace(turn, seen=self.now)), idle=idle)
        self.txn.write(records.end_when_idle(self.keys, self.now + idle))
        return Plan(self._started(turn), self.txn, remember=True)

    def _busy(self) -> bool:
        """The current turn has authority, or is about to open its run."""
        turn, state = self.conversation.current, self.found.state
        if turn is None or fences.stale(state.fences, turn.version):
            return False
        if self.found.run is None:
            return self._asking(turn)
        run = self.found.run.record
        fenced = run.authority.epoch < fences.min_epoch(state.fences)
        return run.live and not fenced and run.authority.lease == self.found.lease

    def _asking(self, turn: Turn) -> bool:
        return self.now - turn.seen < PATIENCE

    def _started(self, turn: Turn) -> Started:
        return Started(self.keys.id, turn.id, turn.number, turn.version)

    def _wait(self, turn: Turn, txn: Txn | None) -> Plan[Started]:
        refusal = refuse(ReasonCode.TURN_QUEUED, f"turn {turn.id!r} waits for an earlier one")
        return Plan(replace(self._started(turn), refusal=refusal), txn)

    def _turn_away(self, why: str) -> Plan[Started]:
        refused = self._refused(refuse(ReasonCode.CONVERSATION_BUSY, f"the message was not taken: {why}"))
        # Remembered, or a copy that is still on its way could start a turn that nobody runs.
        return Plan(refused.answer, Txn(), remember=True)

    def _duplicate(self, known: Turn) -> Plan[Started]:
        message = f"the message {known.id!r} has been delivered before, and is turn {known.number}"
        return self._refused(refuse(ReasonCode.DUPLICATE_MESSAGE, message, current=known.number), known)

    def _stopped(self, stop: Revocation) -> Plan[Started]:
        message = f"the turn was {stop.describe()}, before it began"
        return self._refused(refuse(ReasonCode.INTENT_CANCELLED, message, revocation=stop))

    def _refused(self, refusal: Decision, turn: Turn | None = None) -> Plan[Started]:
        return Plan(replace(self._started(turn) if turn else Started(self.keys.id, self.id), refusal=refusal))


def hand_over(keys: IntentKeys, stored: Stored[Conversation] | None, run: str) -> Txn:
    """Note that the program has the turn, if it is still this run's."""
    turn = stored.record.current if stored else None
    if stored is None or turn is None or turn.run != run or turn.handed:
        return Txn()
    turn = replace(turn, handed=True)
    writes = [records.save(keys, replace(stored.record, current=turn)), *records.save_turn(keys, turn)]
    return Txn([records.unchanged(keys, stored)], writes)


def stop(
    keys: IntentKeys, ctx: RequestContext, request: StopTurn, found: TurnSnapshot, now: int
) -> Plan[int]:
    """Answers with the epoch of the turn's receipt, or with 0 if it has none."""
    change = _ConversationEdit(keys, ctx, found, request.reason, now)
    edit, conversation = change.edit, change.conversation
    if found.state.head and not found.conversation:
        raise Conflict(
            f"intent {keys.id!r} is not a conversation, so it has no turn to stop; cancel it instead"
        )
    hold, epoch = edit.fence.hold, 0
    # A conversation that has gone idle has no turn to stop, though one that is named still gives its receipt.
    turn = found.named if request.turn else None if hold and hold.idle else conversation.current
    if request.turn and (turn is None or turn.lapsed):
        early = change.stop_of(model.TurnRef(request.turn), StopKind.CANCELLED)
        change.txn.write(records.save_early_stop(keys, request.turn, early))
    elif turn and not turn.version:
        change.drop([other for other in conversation.waiting if other.id == turn.id], StopKind.CANCELLED)
    elif turn and (turn.closed_by or turn != conversation.current):
        epoch = turn.closed_by
    elif turn and hold and hold.kind in model.ENDINGS:
        change.txn.require(intents.unchanged(keys, edit.head))
        epoch = hold.epoch
    elif turn:
        epoch = change.stop_current(turn)
    return Plan(epoch, change.txn, remember=True)


def end_idle(keys: IntentKeys, found: TurnSnapshot, now: int) -> Txn:
    """The ending's receipt is of the whole conversation, so the last turn is first given its own."""
    change = _ConversationEdit(keys, system(keys.tenant), found, "the conversation was idle", now)
    edit, last = change.edit, change.conversation.current
    if last and not last.closed_by:
        change.stop_current(last)
        edit = Edit(
            keys, edit.ctx, edit.change, replace(found.state, head=edit.saved, fences=[edit.fence]), now
        )
    edit.revoke(StopKind.COMPLETED, idle=True)
    # Guards see the state before any write, so they are of the head that was read.
    change.txn.require(intents.unchanged(keys, found.state.head))
    change.txn.write(*edit.txn(EventKind.COMPLETED).writes)
    return change.txn


def state_of(turn: Turn, run: runs.Run | None, cause: Revocation | None, now: int) -> TurnState:
    """`cause` is the first revocation of the whole conversation since the turn's run opened."""
    if not turn.version:
        if turn.dropped_by or turn.lapsed:
            return TurnState.DROPPED
        # It stays in the queue until a later message passes it, and none may ever come.
        return TurnState.QUEUED if now - turn.seen < PATIENCE else TurnState.LOST
    if run and run.authority.mandate.observed:
        cause = None
    if run and not run.live and not (cause and run.ended_at_epoch):
        endings = {Ending.FINISHED: TurnState.FINISHED, Ending.FAILED: TurnState.FAILED}
        lost = run.state is runs.RunState.LOST or run.ending is Ending.LEASE_LOST
        return TurnState.LOST if lost else endings.get(run.ending or Ending.STOPPED, TurnState.STOPPED)
    if cause:
        if run and cause.run == run.authority.run:
            return TurnState.FINISHED
        return TurnState.INTERRUPTED if cause.kind is StopKind.SUPERSEDED else TurnState.STOPPED
    return TurnState.RUNNING if run or now - turn.seen < PATIENCE else TurnState.LOST
