"""The work itself, which all four designs call. It leaves marks for the judge that no design reads."""

import asyncio
import contextlib
import http.client
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import msgspec
from msgspec import Struct

from benchmarks.designs.workload import Step, result_of
from rescind_controlplane.devtools.demo import bank_client

_SLICE = 0.05
# A reply that does not come, or comes in part.
NO_REPLY = (OSError, http.client.HTTPException, json.JSONDecodeError)


class Setup(Struct, frozen=True):
    design: str
    nats: str
    redis: str
    token: str
    target: int
    marks: str

    @classmethod
    def given(cls) -> "Setup":
        # Not on the command line, since it has passwords.
        return msgspec.json.decode(os.environ["DESIGNS_SETUP"], type=cls)


class Place(Struct, frozen=True):
    job: str
    branch: str
    version: int


class Mark(Struct, frozen=True, array_like=True):
    kind: Literal["worked", "finished", "sent"]
    place: Place
    result: str
    at: float
    seconds: float
    pid: int


class Work:
    def __init__(self, setup: Setup) -> None:
        self._port = setup.target
        # Unbuffered, so that a killed worker's marks are kept.
        self._marks = os.open(setup.marks, os.O_WRONLY | os.O_APPEND)
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(128))

    async def compute(self, place: Place, number: int, step: Step, read: int, before: str) -> str:
        """A wait that can be interrupted, like a call to a model. Time spent frozen is not counted."""
        result, left = result_of(place.job, place.branch, number, read, before), step.seconds
        while left > 0:
            began, piece = time.monotonic(), min(left, _SLICE)
            try:
                await asyncio.sleep(piece)
            finally:
                self._mark("worked", place, result, min(piece, time.monotonic() - began))
            left -= piece
        self._mark("finished", place, result, step.seconds)
        return result

    async def charge(self, place: Place, key: str, attempt: int) -> None:
        await asyncio.to_thread(self._charge, place, key, attempt)

    async def ask(self, path: str, key: str, attempt: int) -> str | None:
        return await asyncio.to_thread(bank_client.post, self._port, path, key=key, attempt=attempt)

    def _charge(self, place: Place, key: str, attempt: int) -> None:
        stamp = {"place": place, "begun": time.monotonic()}
        request = msgspec.json.encode({"key": key, "attempt": attempt, "stamp": stamp})
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=30)) as target:
            target.request("POST", "/charges", request)
            self._mark("sent", place, key, 0)
            with target.getresponse() as response:
                if response.status == http.HTTPStatus.CONFLICT:
                    raise bank_client.Voided
                json.load(response)

    def _mark(
        self, kind: Literal["worked", "finished", "sent"], place: Place, result: str, seconds: float
    ) -> None:
        mark = Mark(kind, place, result, time.monotonic(), seconds, os.getpid())
        os.write(self._marks, msgspec.json.encode(mark) + b"\n")
