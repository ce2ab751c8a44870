"""Issue a refund through Stripe's API, which honours idempotency keys but cannot be sealed.

STRIPE_API_KEY=... python refund.py https://api.stripe.com PAYMENT_INTENT CENTS
"""

import argparse
import os

import rescind
from rescind.targets.http import Request, Service


def progress(refund: dict) -> rescind.Finding:
    """A refund that exists has not necessarily paid anything."""
    if refund["status"] == "succeeded":
        return rescind.Committed(refund["id"])
    if refund["status"] in ("pending", "requires_action"):
        return rescind.Pending(refund["id"])
    # Not `Absent`: a retry under the same key would be given Stripe's first answer again.
    return rescind.Unknown(f"the refund {refund['id']} is {refund['status']}")


def refund_effect(url: str, api_key: str) -> rescind.Effect:
    stripe = Service(url, headers={"Authorization": f"Bearer {api_key}"})

    # Not `idempotent=True`: Stripe may forget a key after a day, and a retry can come later than that.
    @stripe.effect(
        target="stripe",
        reversibility="irreversible",
        settles_within=10,
        # Not 409, which may mean that a request with this key is under way.
        refusals=[400, 401, 402, 403, 404],
        result=lambda response: progress(response.json()),
    )
    def refund(op: rescind.Operation, payment: str, cents: int) -> Request:
        # Refunds cannot be looked up by idempotency key, so it goes into the metadata as well.
        form = {"payment_intent": payment, "amount": cents, "metadata[rescind]": op.idempotency_key}
        return Request("POST", "/v1/refunds", form=form)

    @refund.probe
    async def find_refund(op: rescind.Operation, payment: str, cents: int) -> rescind.Finding:
        def ours(page):
            for each in page.json()["data"]:
                if (each["metadata"] or {}).get("rescind") == op.idempotency_key:
                    return progress(each)
            return None

        def more(page):
            listing = page.json()
            return {"starting_after": listing["data"][-1]["id"]} if listing["has_more"] else None

        params = {"payment_intent": payment, "limit": 100}
        return await stripe.probe("/v1/refunds", params=params, find=ours, more=more)

    return refund


def main() -> None:
    parser = argparse.ArgumentParser(description="Refund a payment under an intent.")
    parser.add_argument("url")
    parser.add_argument("payment")
    parser.add_argument("cents", type=int)
    given = parser.parse_args()
    api_key = os.environ.get("STRIPE_API_KEY") or parser.error("set STRIPE_API_KEY")

    refund = refund_effect(given.url, api_key)
    call, key = refund(given.payment, given.cents), f"refund {given.payment}"
    with rescind.blocking.connect(effects=[refund]) as client:
        intent = client.create(f"Refund {given.cents} of {given.payment}")
        with client.run(intent.id, version=intent.version) as run:
            try:
                issued = run.perform(call, key=key)
            except rescind.Ambiguous:
                issued = rescind.Pending()
            if isinstance(issued, rescind.Pending):
                # This waits for the probe. It sends nothing while the first request may have landed.
                issued = run.perform(call, key=key, wait=60)
            print("refunded", issued)


if __name__ == "__main__":
    main()
