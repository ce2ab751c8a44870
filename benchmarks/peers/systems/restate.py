"""Restate, as one node. Its server calls the handlers in `restate_worker`."""

import contextlib
import dataclasses
import http.client
import json
import subprocess
import time
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, ClassVar

import pytest

from benchmarks.peers import driver, work
from benchmarks.peers.stage import Broken
from benchmarks.peers.systems import restate_worker
from benchmarks.peers.work import Job
from rescind_controlplane.devtools.local.child import Child
from rescind_controlplane.devtools.local.servers import HOST, free_port
from tests.support.programs import from_npm

_VERSION = "1.8.1"
_PATIENCE = 60
# The most that one request may name.
_BATCH = 1000
# One partition puts every step in one log, so more of them share a write. Nothing here weakens durability.
_TUNED = {
    "default-num-partitions": 1,
    "worker.max-command-batch-size": 256,
    "log-filter": "warn",
    "rocksdb-perf-level": "disable",
    "worker.storage.rocksdb-disable-statistics": True,
    "log-server.rocksdb-disable-statistics": True,
    "log-server.rocksdb-disable-wal-compression": True,
}


class Driver(driver.Driver):
    settings: ClassVar = {
        "default": "One node, which fsyncs its log. `restate.serve` has the handlers, on a two-way HTTP/2 "
        "stream. A job is an invocation, and an effect or waiting work is a `ctx.run_typed`. A crowd is "
        f"cancelled in batches of {_BATCH:,}. An invocation that a cancel has not ended in "
        f"{work.FROZEN_SECONDS} s is killed.",
        "tuned": "One partition for 24, larger batches, no RocksDB statistics or log compression, and a "
        "given serde. Waiting work is ended by `kill`. A cancelled invocation awaits its effect, to record "
        "it, and is never killed.",
    }

    async def open(self) -> str:
        try:
            # The package `restate-server` only wraps these, and reports each install to its makers.
            program = from_npm("restate-server", "@restatedev/restate-server", _VERSION)
        except (pytest.skip.Exception, pytest.fail.Exception) as error:
            raise driver.Unobtainable(str(error)) from None
        stage, admin, ingress, port = self.stage, free_port(), free_port(), free_port()
        settings = {
            "disable-telemetry": True,
            "listen-mode": "tcp",
            "bind-ip": HOST,
            "advertised-host": HOST,
            "bind-port": free_port(),
            "admin.bind-address": f"{HOST}:{admin}",
            "ingress.bind-address": f"{HOST}:{ingress}",
        } | (_TUNED if self.variant == "tuned" else {})
        (home := stage.folder / "restate").mkdir()
        (home / "config.toml").write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items()))
        with (home / "log").open("wb") as log:
            command = [program, "--config-file", "config.toml", "--no-logo"]
            server = Child(command, cwd=home, env={"HOME": str(home)}, stdout=log, stderr=subprocess.STDOUT)
        stage.callback(server.kill)
        stage.worker = await stage.spawn(restate_worker.__name__, port=port, variant=self.variant)
        # The standard library's client blocks, but adds the least to a cancel's time.
        self._admin, self._ingress = (
            stage.enter_context(contextlib.closing(http.client.HTTPConnection(HOST, each, _PATIENCE)))
            for each in (admin, ingress)
        )
        self._invocations: dict[str, str] = {}
        self._cancelled_at = 0.0
        answered = await stage.until(lambda: not server.alive or self._register(port), _PATIENCE)
        if not (answered and server.alive):
            raise Broken(f"Restate did not start: {(home / 'log').read_text(errors='replace')[-500:]}")
        return f"Restate {_VERSION}, restate-sdk {version('restate-sdk')}"

    def _register(self, port: int) -> bool:
        """Says whether it is ready. A query is answered once every partition has a leader."""
        try:
            self._query("SELECT id FROM sys_invocation")
            _ask(self._admin, "POST", "/deployments", {"uri": f"http://{HOST}:{port}"})
            _ask(self._ingress, "GET", "/restate/health")
        except (OSError, Broken):
            self._admin.close()
            self._ingress.close()
            return False
        return True

    async def start(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            sent = _ask(self._ingress, "POST", "/jobs/carry_out/send", dataclasses.astuple(job))
            self._invocations[job.id] = sent["invocationId"]

    async def cancel(self, job: Job) -> None:
        self._cancelled_at = time.monotonic()
        _ask(self._admin, "PATCH", f"/invocations/{self._invocations[job.id]}/{self._verb(job)}")

    async def cancel_crowd(self, jobs: Sequence[Job]) -> None:
        """The documented API takes one invocation at a time. This route, marked internal, takes many."""
        path = f"/internal/invocations_batch_operations/{self._verb(jobs[0])}"
        for first in range(0, len(jobs), _BATCH):
            ids = [self._invocations[job.id] for job in jobs[first : first + _BATCH]]
            if failed := _ask(self._admin, "POST", path, {"invocation_ids": ids})["failed"]:
                raise Broken(f"{len(failed)} were not stopped: {failed[0]}")

    def _verb(self, job: Job) -> str:
        """A kill does not wait for the handler's answer, and runs none of its compensation."""
        return "kill" if job.kind == "wait" and self.variant == "tuned" else "cancel"

    async def last_word(self, job: Job) -> str | None:
        """A cancel needs the handler, so it cannot end a frozen one. Restate's manual then advises a kill."""
        id = self._invocations[job.id]
        [row] = self._query(f"SELECT status, completion_failure FROM sys_invocation WHERE id = '{id}'")
        if row["status"] == "completed":
            return row["completion_failure"]
        if time.monotonic() < self._cancelled_at + work.FROZEN_SECONDS:
            return None
        if self.variant == "tuned":
            return f"still {row['status']}"
        _ask(self._admin, "PATCH", f"/invocations/{id}/kill")
        return None

    async def recorded(self, job: Job) -> set[int]:
        rows = self._query(
            f"SELECT entry_json FROM sys_journal WHERE id = '{self._invocations[job.id]}' "
            "AND entry_type = 'Notification: Run'"
        )
        entries = (json.loads(row["entry_json"]) for row in rows)
        results = (entry["Notification"]["Completion"]["Run"]["result"] for entry in entries)
        return {json.loads(bytes(result["Success"]))[0] for result in results if "Success" in result}

    def _query(self, sql: str) -> list[dict[str, Any]]:
        return _ask(self._admin, "POST", "/query", {"query": sql})["rows"]


def _ask(connection: http.client.HTTPConnection, method: str, path: str, body: object = None) -> Any:
    headers = {"accept": "application/json", "content-type": "application/json"}
    connection.request(method, path, None if body is None else json.dumps(body).encode(), headers)
    response = connection.getresponse()
    answer = response.read()
    if response.status >= 300:
        raise Broken(f"{method} {path} gave {response.status}: {answer[:200]!r}")
    return json.loads(answer) if answer else None
