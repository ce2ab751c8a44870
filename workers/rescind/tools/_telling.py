"""What a model is to be told of earlier operations, and seeing that a request to it really did tell it."""

import json
import logging
import threading
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

from rescind._run.run import Run
from rescind_fence import limits
from rescind_fence.errors import RescindError
from rescind_fence.model import call_outcomes
from rescind_fence.model.briefings import Told
from rescind_fence.model.call_outcomes import MarkTold

log = logging.getLogger("rescind")

_EXPECTED = 4 * limits.NAMED_KEYS
# Where the frameworks' message objects have what is sent to a model.
_SENT = ("parts", "content")


class Telling:
    def __init__(self, run: Run) -> None:
        self._run, self._lock = run, threading.Lock()
        # By the words that tell of them. Or, with a call's id, by the whole of the result that does.
        self._expected: dict[tuple[str | None, str], tuple[Told, ...]] = {}
        if briefing := run._state.briefing:
            self.expect(briefing.given.text.strip(), briefing.given.operations)

    def expect(self, text: str, operations: Iterable[Told], call_id: str | None = None) -> None:
        if told := tuple(operations):
            with self._lock:
                # A sibling's like call may be told in the very same words.
                known = self._expected.pop((call_id, text), ())
                self._expected[call_id, text] = tuple(dict.fromkeys((*known, *told)))[-limits.NAMED_KEYS :]
                trim(self._expected, _EXPECTED)

    def expect_result(self, call_id: str, content: object, operations: Iterable[Told]) -> None:
        """A tool's own result may be as short as "ok", so it counts only as the answer to its call."""
        self.expect(repr(content), operations, call_id)

    def found_in(self, prompt: object, *, once: bool) -> list[Told]:
        with self._lock:
            expected = dict(self._expected)
        briefing = self._run._state.briefing
        untold = briefing.given.text.strip() if briefing and not briefing.told else ""
        if not (expected or untold):
            return []
        ids, texts, results = {call_id for call_id, _ in expected if call_id is not None}, [], set()
        for node in _nodes(prompt):
            if isinstance(node, str):
                texts.append(node)
            elif isinstance(id := _field(node, "tool_call_id", "call_id"), str) and id in ids:
                results.add((id, repr(_field(node, "content", "output"))))
        whole = "\0".join(texts)
        if briefing and untold:
            briefing.told = any(spelling in whole for spelling in _spellings(untold))
        found = [
            (call_id, text)
            for call_id, text in expected
            if (call_id, text) in results or (call_id is None and any(s in whole for s in _spellings(text)))
        ]
        with self._lock:
            for words in found if once else ():
                self._expected.pop(words, None)
        return list(dict.fromkeys(told for words in found for told in expected[words]))

    async def record(self, told: list[Told]) -> None:
        state = self._run._state
        try:
            for start in range(0, len(told), call_outcomes.KEYS):
                some = tuple(told[start : start + call_outcomes.KEYS])
                await state.session.caller.call(MarkTold(state.authority, self._run.scope, some))
        except RescindError as error:
            # This run's calls name them in `after=` all the same, and a later run's model is told again.
            log.info("it was not recorded what the model has been told: %s", error)


def trim(table: dict[Any, Any], most: int) -> None:
    while len(table) > most:
        oldest: Hashable = next(iter(table))
        del table[oldest]


def _spellings(text: str) -> set[str]:
    """As it is, and within a result that has been turned into JSON or printed."""
    printed = repr(text + '"')[1:-2]
    return {text, json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1], printed}


def _field(node: object, *names: str) -> Any:
    values = (node.get(name) if isinstance(node, Mapping) else getattr(node, name, None) for name in names)
    return next((value for value in values if value is not None), None)


def _nodes(prompt: object) -> Iterator[object]:
    waiting = [prompt]
    # Each is kept, so that its id stays its own.
    seen: dict[int, object] = {}
    while waiting:
        node = waiting.pop()
        if node is None or id(node) in seen:
            continue
        yield seen.setdefault(id(node), node)
        if isinstance(node, Mapping):
            waiting += node.values()
        elif isinstance(node, list | tuple):
            waiting += node
        elif not isinstance(node, str):
            waiting += (getattr(node, name, None) for name in _SENT)
