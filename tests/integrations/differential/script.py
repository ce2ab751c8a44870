"""The part of an agent that is the same in every framework: a scripted model, and tools that follow it."""

import contextlib
from dataclasses import replace

from tests.integrations.differential.conversations import DELEGATES


class Script:
    def __init__(self, cue, seen):
        # Shared with sub-agents: what a model was shown, and how each turn ended, by step.
        self.cue, self.seen = cue, seen

    def begin(self, name, steps):
        self.name, self._steps = name, enumerate([*steps, ()])

    def answer(self, shown):
        """The calls of the next step. None ends the turn."""
        number, calls = next(self._steps)
        self.cue = replace(self.cue, step=f"{self.name}.{number}", calls=calls)
        self.seen.append((self.cue.step, shown))
        return calls

    @contextlib.contextmanager
    def delegating(self, item, gate):
        """Gives a sub-agent's script and gate."""
        cue = self.cue
        fenced = cue.call(item).tool == DELEGATES[1]
        inner = Script(replace(cue, gated=fenced), self.seen)
        inner.begin(f"{cue.step}/{item}", cue.call(item).inner)
        try:
            yield inner, gate if fenced else None
        except Exception:
            cue.tell("failed in its sub-agent", item)
            raise
        cue.tell("returned", item)
