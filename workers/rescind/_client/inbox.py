"""The client's calls for approvals, questions, proposals and policy."""

from collections.abc import Sequence
from datetime import datetime

from rescind._connection.connected import Connected
from rescind._values import choice, sequence
from rescind_fence import limits
from rescind_fence.model import inbox as model
from rescind_fence.model.inbox import InboxRequest, RequestState
from rescind_fence.model.policy import ApplyPolicy, GetPolicy, Policy, Rehearsal, RehearsePolicy
from rescind_fence.wire import Page

_OBJECTIONS = 1000


class InboxCalls(Connected):
    """Each decision returns the request as it then stands. One that came too late has changed nothing."""

    async def inbox(
        self,
        id: str | None = None,
        *,
        states: Sequence[RequestState | str] = (RequestState.OPEN,),
        limit: int = 50,
        cursor: str | None = None,
    ) -> Page[InboxRequest]:
        """List the approvals, questions and proposals of intent `id`, or of all intents, newest first.

        By default these are the ones that wait for a person. A page may be short and still have a cursor.
        """
        wanted = [choice(RequestState, "a state", state) for state in sequence("states", states)]
        return await self._call(model.ListInbox(id, wanted, limit, cursor))

    async def request(self, id: str, request: InboxRequest | str) -> InboxRequest:
        """Read one approval, question or proposal of intent `id`, as it stands now."""
        return await self._call(model.GetInboxRequest(id, _id(request)))

    async def approve(
        self, id: str, request: InboxRequest | str, *, reason: str = "", valid_for: float | None = None
    ) -> InboxRequest:
        """Allow one operation for `valid_for` seconds, and for no longer than the policy allows.

        Check the `state` of the result: a decision that comes after the request has lapsed changes nothing.
        """
        limits.between("valid_for, in seconds,", valid_for, 0.001, limits.DELAY_SECONDS)
        return await self._call(model.DecideApproval(id, _id(request), reason, True, valid_for))

    async def reject(self, id: str, request: InboxRequest | str, *, reason: str = "") -> InboxRequest:
        """Refuse an operation, or take back an approval. If the request holds a scope, that is cancelled."""
        return await self._call(model.DecideApproval(id, _id(request), reason, False))

    async def answer(self, id: str, request: InboxRequest | str, answer: str) -> InboxRequest:
        """Answer a question that a run has asked with `Run.ask`. Check the `state` of the result."""
        return await self._call(model.AnswerQuestion(id, _id(request), "", answer))

    async def accept(self, id: str, request: InboxRequest | str, *, reason: str = "") -> InboxRequest:
        """Make the change that was proposed, unless the intent has moved on. Check the result's `state`."""
        return await self._call(model.DecideProposal(id, _id(request), reason, True))

    async def decline(self, id: str, request: InboxRequest | str, *, reason: str = "") -> InboxRequest:
        """Turn down a proposal, and leave the intent as it is."""
        return await self._call(model.DecideProposal(id, _id(request), reason, False))

    async def policy(self, version: int | None = None) -> Policy | None:
        """Read the tenant's policy, at its latest version unless one is named. None if there is none."""
        return await self._call(GetPolicy(version))

    async def apply_policy(
        self, text: str, *, reason: str = "", expected_version: int | None = None
    ) -> Policy:
        """Replace the tenant's policy with the YAML in `text`, and return once it is in force.

        A policy with a mistake raises `Invalid`, which gives the line, and the old one stays.
        """
        return await self._call(ApplyPolicy(text, reason, expected_version))

    async def check_policy(self, text: str, *, since: datetime) -> Rehearsal:
        """Try a policy on the operations admitted since then, without applying it.

        Stops at 1,000 objections.
        """
        limits.moment("since", since)
        total = await self._call(RehearsePolicy(text, since))
        while total.cursor and len(total.objections) < _OBJECTIONS:
            more = await self._call(RehearsePolicy(text, since, total.cursor))
            total = Rehearsal(
                total.operations + more.operations, total.objections + more.objections, more.cursor
            )
        return total


def _id(request: InboxRequest | str) -> str:
    return request.id if isinstance(request, InboxRequest) else request
