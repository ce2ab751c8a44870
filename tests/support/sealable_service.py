"""A sealable service, and a worker that pays it. Each runs in a process of its own."""

import asyncio
import contextlib
import json
import socket
import sqlite3
import sys
import threading
from pathlib import Path

import rescind
from rescind.targets.http import Request, Service

SHOP = {"Authorization": "Bearer shop"}


def charge_effect(url, *, sealable=True, before=lambda: None, **options):
    till = Service(url, headers=SHOP, sealable=sealable)

    @till.effect(**options)
    def charge(op, order: str, cents: int) -> Request:
        before()
        return Request("POST", "/charges", json={"order": order, "cents": cents})

    async def find(op, order, cents):
        return await till.probe(["charges", op.idempotency_key])

    if not sealable:
        charge.probe(find)
    return charge


def paid(folder):
    with contextlib.closing(sqlite3.connect(folder / "till.sqlite", timeout=30)) as database:
        return database.execute("SELECT name, cents FROM payments").fetchall()


def wait():
    print("waiting", flush=True)
    sys.stdin.readline()


def serve(folder, port=0, wait_after_paying=False):
    import uvicorn
    from starlette.applications import Starlette
    from starlette.middleware import Middleware
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    from rescind.targets.asgi import Sealable, SQLiteStore

    database = sqlite3.connect(Path(folder, "till.sqlite"), timeout=30, isolation_level=None)
    database.execute("CREATE TABLE IF NOT EXISTS payments (name, cents)")

    async def charge(request):
        payment = await request.json()
        row = database.execute("INSERT INTO payments VALUES (:order, :cents)", payment).lastrowid
        if wait_after_paying:
            await asyncio.to_thread(wait)
        return JSONResponse({"payment": row}, 201)

    def authenticate(scope):
        return "shop" if (b"authorization", b"Bearer shop") in scope["headers"] else None

    def telling(app):
        async def tell(scope, receive, send):
            async def sent(message):
                if scope.get("method") and message["type"] == "http.response.start":
                    print(scope["method"], message["status"], flush=True)
                await send(message)

            await app(scope, receive, sent)

        return tell

    store = SQLiteStore(Path(folder, "records.sqlite"))
    app = Starlette(
        routes=[Route("/charges", charge, methods=["POST"])],
        middleware=[Middleware(Sealable, store=store, authenticate=authenticate, refusals=[404])],
    )
    listener = socket.create_server(("127.0.0.1", port))
    print("port", listener.getsockname()[1], flush=True)
    config = uvicorn.Config(telling(app), log_level="error", lifespan="on", timeout_graceful_shutdown=1)
    uvicorn.Server(config).run([listener])


def work(url, intent, wait_at, **effect):
    send = socket.socket.send

    def send_after_waiting(self, data, *flags):
        # The last instant at which a process can freeze: nothing it learns on waking can stop this write.
        if bytes(data).startswith(b'{"order"'):
            wait()
        return send(self, data, *flags)

    if wait_at == "the last write":
        socket.socket.send = send_after_waiting
    else:
        effect["before"] = wait
    charge = charge_effect(url, **effect)
    with rescind.blocking.connect() as client:
        with contextlib.suppress(rescind.RescindError), client.run(intent, version=1) as run:
            run.perform(charge(intent, 500), key="pay")
        print("done", flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    {"serve": serve, "work": work}[sys.argv[1]](**json.loads(sys.argv[2]))
