"""The secrets that this process has given to effects, to keep out of what it later records of those."""

from collections.abc import Iterable

# Past this many characters, the oldest are forgotten. Each entry counts for a little more than its text.
_ROOM = 4 * 1024 * 1024
_ENTRY = 256


class KnownSecrets:
    def __init__(self) -> None:
        self._by_intent: dict[str, dict[str, None]] = {}
        self._size = 0

    def add(self, intent: str, texts: Iterable[str]) -> None:
        for text in texts:
            known = self._by_intent[intent] = self._by_intent.pop(intent, {})
            self._size += 0 if text in known else len(text) + _ENTRY
            known[text] = None
        while self._size > _ROOM:
            oldest, known = next(iter(self._by_intent.items()))
            del known[text := next(iter(known))]
            self._size -= len(text) + _ENTRY
            if not known:
                del self._by_intent[oldest]

    def of(self, intent: str) -> list[str]:
        return list(self._by_intent.get(intent, ()))
