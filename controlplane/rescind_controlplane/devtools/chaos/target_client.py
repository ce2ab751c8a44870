"""A process's connection to the target."""

import asyncio
import itertools
import json
from typing import Any


class Target:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._numbers, self._answers = itertools.count(), dict[int, asyncio.Future[str | None]]()

    @classmethod
    async def connect(cls, port: int) -> "Target":
        return cls(*await asyncio.open_connection("127.0.0.1", port))

    async def listen(self) -> None:
        async for line in self._reader:
            id, found = json.loads(line)
            if not (answer := self._answers.pop(id)).done():
                answer.set_result(found)

    async def ask(self, verb: str, intent: str, key: str, attempt: int, **more: Any) -> str | None:
        id = next(self._numbers)
        answer = self._answers[id] = asyncio.Future[str | None]()
        request = {"id": id, "verb": verb, "intent": intent, "key": key, "attempt": attempt}
        self._writer.write(json.dumps(request | more).encode() + b"\n")
        return await answer
