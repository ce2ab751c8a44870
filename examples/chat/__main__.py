"""Serve the chat, with a bank and, unless RESCIND_URL names one, a Rescind of its own. Ctrl-C stops them."""

import argparse
import asyncio
import contextlib
import importlib.util
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import uvicorn

import rescind
from rescind_controlplane.devtools.local.child import Child
from rescind_controlplane.devtools.local.launch import temporary_stack


def start_rescind(running: contextlib.ExitStack) -> None:
    stack = running.enter_context(temporary_stack())
    admin, worker, reviewer = (stack.profiles[role] for role in ("admin", "worker", "reviewer"))
    with rescind.blocking.connect(admin.url, admin.token) as client:
        # The app can start turns, stop them and refund. It cannot approve its own refunds.
        token, _ = client.create_token("chat", "worker", grants=[rescind.Grant("refund")], turns=True)
    os.environ.update(RESCIND_URL=worker.url, RESCIND_TOKEN=token)
    print(f"Reviewer: {stack.http}/#token={reviewer.token}")


def start_bank(running: contextlib.ExitStack, database: str | None, seconds: float) -> None:
    database = database or f"{running.enter_context(tempfile.TemporaryDirectory())}/bank.sqlite"
    command = [sys.executable, str(Path(__file__).with_name("bank.py")), database, str(seconds)]
    bank = running.enter_context(Child(command, stdout=subprocess.PIPE, text=True))
    port = os.environ["CHAT_BANK_PORT"] = bank.process.stdout.readline().strip()
    if not port:
        sys.exit("The bank did not start.")
    print(f"Bank:     http://127.0.0.1:{port}/")


def is_worth_logging(record: logging.LogRecord) -> bool:
    """Uvicorn logs a traceback for each stream that is still open at Ctrl-C."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))


def main() -> None:
    parser = argparse.ArgumentParser("python examples/chat", description=__doc__)
    parser.add_argument("--port", type=int, default=0, help="the chat's port (default: a free one)")
    parser.add_argument("--bank-seconds", type=float, default=4, help="how long a payment takes (default: 4)")
    parser.add_argument("--bank-file", help="keep the bank's payments in this SQLite file")
    options = parser.parse_args()
    if not importlib.util.find_spec("pydantic_ai"):
        sys.exit("The chat needs Rescind's pydantic-ai extra: pip install '.[pydantic-ai]'")
    # So that a plain `kill` cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as running:
        try:
            listener = running.enter_context(socket.create_server(("127.0.0.1", options.port)))
        except (OSError, OverflowError) as error:
            sys.exit(f"Cannot listen on port {options.port}: {error}")
        if not os.environ.get("RESCIND_URL"):
            start_rescind(running)
        start_bank(running, options.bank_file, options.bank_seconds)
        print(f"Chat:     http://127.0.0.1:{listener.getsockname()[1]}/", flush=True)
        server = uvicorn.Server(uvicorn.Config("app:app", log_level="warning", timeout_graceful_shutdown=2))
        logging.getLogger("uvicorn.error").addFilter(is_worth_logging)
        server.run([listener])


main()
