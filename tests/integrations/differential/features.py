"""What a conversation put to the test. Only the steps that the bare agent reached count."""

from collections import Counter
from itertools import combinations

from tests.integrations.differential.conversations import DELEGATES, LIFETIMES, MISTAKES, PAUSES, TOLD
from tests.integrations.differential.values import ARGUMENTS, RESULTS, shown

OF_ANY_CLIENT = {
    *LIFETIMES[:2],
    *MISTAKES,
    *(f"{does} {when} writing" for does in (*TOLD, "crashes") for when in ("before", "after")),
    *(f"argument: {kind}" for kind in ARGUMENTS),
    *(f"result: {kind}" for kind in (*RESULTS, "image")),
    *("write", "write_async", "charge"),
    "parallel calls",
    "identical parallel calls",
    "a value that is nearly the same",
    "a failed call again in its turn",
    "a failed call again in a later turn",
    "a successful call again in its turn",
    "a successful call again in a later turn",
}
OF_AN_AGENT = OF_ANY_CLIENT | {
    *LIFETIMES,
    *DELEGATES,
    *PAUSES,
    "a sub-agent that fails",
    "an error that ends the turn",
    "trimmed history",
    "an id again for another call",
    "an id again for the same call in its turn",
    "an id again for the same call in a later turn",
}


def features(conversation, bare):
    found, earlier = {conversation.lifetime}, []
    reached = {step for step, _ in bare.seen}
    ran = Counter((row.step, row.item) for row in bare.rows)
    for number, turn in enumerate(conversation.turns):
        found |= {"trimmed history"} if turn.afresh else set()
        for place, calls in enumerate(turn.steps):
            if (step := f"{number:02}.{place}") not in reached:
                break
            found |= {call.does for call in calls if call.does in (*MISTAKES, *PAUSES)}
            calls = [call for call in calls if ran[step, call.arguments["item"]]]
            for call in calls:
                found |= _of_call(call)
                for then, before in earlier:
                    found |= _of_repeat(before, call, "in its turn" if then == number else "in a later turn")
            for one, other in combinations(calls, 2):
                twins = _same(one, other) and ran[step, one.arguments["item"]] > 1
                found.add("identical parallel calls" if twins else "parallel calls")
            earlier += [(number, call) for call in calls]
    if any(row.event == "failed in its sub-agent" for row in bare.rows):
        found.add("a sub-agent that fails")
    if any(step.endswith("the end") and "is taken" in lines[0] for step, lines in bare.seen):
        found.add("an error that ends the turn")
    return found


def _of_call(call):
    ending = f"{call.does} {'after' if call.half_way else 'before'} writing"
    gives = call.does == "returns" and call.tool.startswith("write")
    return {call.tool, f"argument: {call.value_kind}", f"result: {call.result}" if gives else ending}


def _of_repeat(before, call, when):
    if not _same(before, call):
        near = before.arguments["item"] == call.arguments["item"]
        holds = {
            "a value that is nearly the same": near,
            "an id again for another call": before.id == call.id,
        }
    else:
        holds = {
            f"a {'successful' if before.does == 'returns' else 'failed'} call again {when}": True,
            f"an id again for the same call {when}": before.id == call.id and before.does == "returns",
        }
    return {feature for feature, held in holds.items() if held}


def _same(one, other):
    if one.arguments["item"] != other.arguments["item"]:
        return False
    return (one.tool, shown(one.arguments)) == (other.tool, shown(other.arguments))
