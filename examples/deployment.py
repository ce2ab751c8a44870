"""A yes for build 41 arrives after build 42 is wanted. It admits nothing, and 42 is asked about afresh."""

import asyncio

import rescind

worker = rescind.Worker()
live = {"revision": 7, "build": 40}


@rescind.effect(target="production", authority="privileged", key=lambda build: f"deploy-{build}")
def deploy(op: rescind.Operation, build: int) -> None:
    if op.state != str(live["revision"]):
        raise rescind.NotCommitted("someone else has deployed")
    live.update(revision=live["revision"] + 1, build=build)


@deploy.read_state
def revision(op: rescind.Operation, build: int) -> int:
    return live["revision"]


@worker.task
async def ship(run: rescind.Run) -> None:
    build = run.intent.parameters["build"]
    seen = await run.observe("production", live["revision"])
    # With wait=0 the refusal ends this attempt, and the task is parked until a reviewer decides.
    await run.perform(deploy(build), state=seen, final=True, wait=0)
    await run.verify("healthy", live["build"] == build)
    await run.complete(f"build {build} is serving")


async def next_request(client: rescind.Client, intent: str) -> rescind.InboxRequest:
    async for _ in client.watch(intent):
        if waiting := await client.inbox(intent):
            break
    return waiting[0]


async def main() -> None:
    async with worker.serve() as client:
        intent = await client.create("Ship it", parameters={"build": 41}, done_when=["healthy"])
        task = await client.submit(ship(), intent.id, version=1)
        first = await next_request(client, intent.id)

        await client.amend(intent.id, expected_version=1, parameters={"build": 42})
        print("the yes for 41:", (await client.approve(intent.id, first)).state)
        print("live:", live["build"])

        second = await next_request(client, intent.id)
        print("the yes for 42:", (await client.approve(intent.id, second)).state)
        await client.result(intent.id, task)
        print("live:", live["build"], "and the intent is", (await client.get(intent.id)).status)


asyncio.run(main())
