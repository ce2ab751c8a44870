"""Conversations from a seed: what the model asks for, and what each tool will do about it."""

import itertools
import random
from dataclasses import dataclass, replace

from tests.integrations.differential.values import ARGUMENTS, RESULTS

# What an application keeps from one user's message to the next.
LIFETIMES = "one run", "a version for each turn", "a run for each turn"
# The framework hands these to the model, each in its own way.
TOLD = "refuses", "asks for a retry"
PAUSES = "asks for approval", "defers"
DELEGATES = "delegate", "delegate_fenced"
MISTAKES = "unknown tool", "wrong type", "missing argument"


@dataclass(frozen=True)
class Call:
    id: str
    tool: str
    # A tool finds its part by the `item`, so those with one item in one step do the same.
    arguments: dict
    # "returns", "crashes", or one of TOLD, PAUSES and MISTAKES.
    does: str = "returns"
    # Whether it has changed the target by the time that it raises.
    half_way: bool = False
    result: str = "text"
    value_kind: str = ""
    # The steps of its sub-agent.
    inner: tuple = ()


@dataclass(frozen=True)
class Turn:
    prompt: str
    # Each step is the calls that the model makes at once.
    steps: tuple
    # The application has trimmed the earlier messages away.
    afresh: bool


@dataclass(frozen=True)
class Conversation:
    seed: int
    lifetime: str
    turns: tuple


def generate(seed, *, agent=True):
    """Without `agent` there are no sub-agents or pauses, which an MCP client lacks, and more turns."""
    chance = random.Random(seed)
    author = _Author(chance, reuses_ids=seed % 2 == 0)
    turns = [
        Turn(f"message {number}", author.steps(3, 5, outer=agent), number > 0 and chance.random() < 0.2)
        for number in range(3 if agent else 12)
    ]
    return Conversation(seed, LIFETIMES[seed % len(LIFETIMES)], tuple(turns))


def _without_crash(call):
    return replace(call, inner=tuple(step for step in call.inner if step[0].does != "crashes"))


class _Author:
    def __init__(self, chance, reuses_ids):
        self.chance, self.reuses_ids = chance, reuses_ids
        self.numbers, self.earlier = itertools.count(), []

    def steps(self, least, most, *, outer):
        steps = []
        for _ in range(self.chance.randint(least, most)):
            steps.append(self.step(outer))
            self.earlier += [call for call in steps[-1] if call.does not in MISTAKES and not call.inner]
        if self.chance.random() < 0.25:
            crash = replace(self.write("purge"), does="crashes")
            steps.append((replace(crash, id=self.id(0)),))
            self.earlier.append(steps[-1][0])
        return tuple(steps)

    def step(self, outer):
        calls = []
        for place in range(self.chance.choice([1, 1, 1, 2, 3])):
            call = self.twin(calls[-1]) if calls and self.chance.random() < 0.4 else self.call(outer, calls)
            taken = {each.id for each in calls}
            calls.append(
                call if call.id and call.id not in taken else replace(call, id=self.id(place, taken))
            )
        # A call that ends the run is made alone, since it is a race how far its siblings would get.
        return tuple(map(_without_crash, calls) if len(calls) > 1 else calls)

    def id(self, place, taken=()):
        again = self.reuses_ids and f"call_{place}" not in taken
        return f"call_{place}" if again else f"call_n{next(self.numbers)}"

    def twin(self, call):
        """The same call, or one with a value that is nearly the same."""
        if "value" in call.arguments and self.chance.random() < 0.4:
            value = self.chance.choice(ARGUMENTS[call.value_kind])
            return replace(call, arguments=call.arguments | {"value": value})
        return call

    def call(self, outer, siblings):
        chance, items = self.chance, {call.arguments.get("item") for call in siblings}
        earlier = [call for call in self.earlier if call.arguments["item"] not in items]
        roll = chance.random()
        if roll < 0.4 and earlier:
            # Most often the latest, as a model does after an error.
            again = earlier[-1] if chance.random() < 0.6 else chance.choice(earlier)
            again = self.twin(replace(again, id=chance.choice(["", again.id])))
            return replace(again, does="returns") if again.tool == "purge" else self.acting(again, outer)
        if roll > 0.92:
            return self.mistake(chance.choice(MISTAKES))
        if roll > 0.78 and outer:
            inner = self.steps(1, 2, outer=False)
            return Call("", chance.choice(DELEGATES), {"item": self.item()}, inner=inner)
        return self.acting(self.write(chance.choice([*["write", "write_async"] * 2, "charge"])), outer)

    def write(self, tool):
        chance, kind = self.chance, "plain"
        if tool == "charge":
            arguments = {"amount": chance.choice([5, 5.0]), "item": self.item()}
        else:
            kind = chance.choice(list(ARGUMENTS))
            arguments = {"item": self.item(), "value": chance.choice(ARGUMENTS[kind])}
        result = chance.choice(["text", "text", "echo", "image", *RESULTS])
        return Call("", tool, arguments, half_way=chance.random() < 0.5, result=result, value_kind=kind)

    def acting(self, call, outer):
        does = self.chance.choice([*["returns"] * 7, *TOLD, *TOLD, *(PAUSES if outer else ())])
        return replace(call, does=does, half_way=self.chance.random() < 0.5)

    def mistake(self, kind):
        tool = "no_such_tool" if kind == "unknown tool" else "charge"
        amount = {} if kind == "missing argument" else {"amount": "five"}
        return Call("", tool, {"item": self.item(), **amount}, does=kind)

    def item(self):
        return f"item {next(self.numbers)}"
