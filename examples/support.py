"""The agent is waiting for an answer when the customer closes the ticket. Its lock is still released."""

import asyncio

import rescind

locked: set[str] = set()


@rescind.effect(reversibility="reversible")
def lock(op: rescind.Operation, account: str) -> None:
    locked.add(account)


@rescind.effect
def unlock(op: rescind.Operation, account: str) -> None:
    locked.discard(account)


worker = rescind.Worker(effects=[lock, unlock])


@worker.task
async def handle(run: rescind.Run, account: str) -> str:
    await run.register_cleanup(unlock(account))
    await run.perform(lock(account), key="lock")
    return await run.ask("Refund or replace?", options=["refund", "replace"], timeout=3600)


async def main() -> None:
    async with worker.serve() as client:
        ticket = (await client.create("Deal with the broken kettle")).id
        await client.submit(handle("account-9"), ticket, version=1)
        async for event in client.watch(ticket):
            if event.kind == "asked":
                print("asked:", event.reason, "locked:", locked)
                why = "the customer closed the ticket"
                await client.end(ticket, "already_satisfied", reason=why, source="external_event")
            elif event.kind == "cleanup_ended":
                break
        ended = await client.get(ticket)
        print(ended.status, "from", ended.source, "locked:", locked)
        print("waiting for a person:", len(await client.inbox(ticket)))


asyncio.run(main())
