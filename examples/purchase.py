"""After a hold, a charge and an email, the buyer says "undo that". Two can be; the third is owned up to."""

import rescind


@rescind.effect(reversibility="reversible")
def hold(op: rescind.Operation, item: str) -> None:
    print("held", item)


@hold.compensate
def release(op: rescind.Operation, item: str) -> None:
    print("released", item)


@rescind.effect(reversibility="compensatable")
def charge(op: rescind.Operation, cents: int) -> str:
    print("charged", cents)
    return "payment-7"


@charge.compensate
def refund(op: rescind.Operation, cents: int) -> None:
    # A real one sends op.idempotency_key, which is the refund's own.
    print("refunded", op.undoes.result)


@rescind.effect(reversibility="irreversible")
def email(op: rescind.Operation, to: str) -> None:
    print("emailed", to)


with rescind.blocking.connect(effects=[hold, charge, email]) as client:
    intent = client.create("Buy the lamp")
    with client.run(intent.id, version=1) as run:
        run.perform(hold("lamp"), key="stock")
        run.perform(charge(4500), key="payment")
        run.perform(email("the buyer"), key="confirmation")

    client.cancel(intent.id, reason="wrong colour")
    print(client.undo(intent.id).summary)
