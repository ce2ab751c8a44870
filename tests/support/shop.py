"""The effect that most tests perform: a payment at the demo's bank, which is a process of its own."""

import threading

import rescind
from rescind_controlplane.devtools.demo import bank_client


class Hold:
    """Stops an effect's thread at a chosen point until the test lets it go."""

    def __init__(self):
        self.arrivals = 0
        self._released = threading.Event()

    def __call__(self):
        self.arrivals += 1
        assert self._released.wait(60)

    def release(self):
        self._released.set()


def nothing():
    pass


def charge_effect(
    port, *, checks="seal", before=nothing, after=nothing, looking=nothing, lose_reply=False, **options
):
    @rescind.effect(**{"reversibility": "compensatable"} | options)
    def charge(op, order: str, cents: int) -> str:
        before()
        payment = {"key": op.idempotency_key, "attempt": op.attempt, "order": order, "cents": cents}
        try:
            paid = bank_client.post(port, "/charges", lose_reply=lose_reply, **payment)
        except bank_client.Voided:
            raise rescind.NotCommitted("voided") from None
        after()
        return paid

    def look(op, order, cents):
        looking()
        paid = bank_client.post(
            port, {"seal": "/void", "probe": "/find"}[checks], key=op.idempotency_key, attempt=op.attempt
        )
        return rescind.Committed(paid) if paid else rescind.Absent()

    if checks:
        getattr(charge, checks)(look)
    return charge


def unreachable():
    raise ConnectionError("the bank is unreachable")
