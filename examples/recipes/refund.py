"""Issue a refund through Stripe's API, which honours idempotency keys but cannot be sealed.

STRIPE_API_KEY=... python refund.py https://api.stripe.com PAYMENT_INTENT CENTS

A bank can send a refund back weeks after it has succeeded. Each run first records those that were; with
no payment, as from a daily job, it does only that.
"""

import argparse
import os
import sys
from collections.abc import Iterator

import httpx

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
        # These lead from a refund that fails later back to its operation.
        form |= {"metadata[rescind_intent]": op.intent, "metadata[rescind_key]": op.key}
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


def failed_refunds(url: str, api_key: str) -> Iterator[dict]:
    """Those that failed in the last 30 days, which is how long Stripe lists an event."""
    params = {"type": "refund.failed", "limit": 100}
    with httpx.Client(
        base_url=url, headers={"Authorization": f"Bearer {api_key}"}, trust_env=False
    ) as stripe:
        while True:
            page = stripe.get("/v1/events", params=params).raise_for_status().json()
            yield from (event["data"]["object"] for event in page["data"])
            if not page["has_more"]:
                return
            params["starting_after"] = page["data"][-1]["id"]


def record_failure(client: rescind.blocking.Client, refund: dict) -> bool:
    """The money left and came back, which is `compensated`. Safe to repeat, and to call from a webhook."""
    metadata = refund["metadata"] or {}
    intent, key = metadata.get("rescind_intent"), metadata.get("rescind_key")
    if not (intent and key):
        return False
    try:
        operation = client.operation(intent, key)
    except rescind.Archived as archived:
        print(f"the refund {refund['id']} failed, and cannot be recorded: {archived}", file=sys.stderr)
        return False
    except rescind.NotFound:
        return False
    # Another deployment may use the same account, and the same names.
    if operation.state != "committed" or operation.idempotency_key != metadata.get("rescind"):
        return False
    # One that a person attested may have no result.
    if operation.result not in (None, refund["id"]):
        return False
    reason = f"the refund {refund['id']} failed after it had succeeded: {refund.get('failure_reason')}"
    client.resolve(intent, key, "compensated", reason=reason, attempt=operation.attempt)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description="Refund a payment under an intent.")
    parser.add_argument("url")
    parser.add_argument("payment", nargs="?")
    parser.add_argument("cents", type=int, nargs="?")
    given = parser.parse_args()
    if given.payment and given.cents is None:
        parser.error("give the cents to refund")
    api_key = os.environ.get("STRIPE_API_KEY") or parser.error("set STRIPE_API_KEY")

    refund = refund_effect(given.url, api_key)
    with rescind.blocking.connect(effects=[refund]) as client:
        for failed in failed_refunds(given.url, api_key):
            if record_failure(client, failed):
                print("returned", failed["id"])
        if not given.payment:
            return
        call, key = refund(given.payment, given.cents), f"refund {given.payment}"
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
