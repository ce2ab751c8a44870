"""A rental car is added to a trip that is half booked. Nothing is booked twice, and the budget survives."""

import asyncio

import rescind
from rescind import Step

worker = rescind.Worker()
half_booked = asyncio.Event()


@rescind.effect(reversibility="compensatable", key=lambda what, city: f"{what} in {city}")
def book(op: rescind.Operation, what: str, city: str) -> str:
    print("booked", what)
    return f"{what}-1"


async def find_and_book(run: rescind.Run, what: str, city: str) -> str:
    print("searching for", what, "within", run.intent.constraints[0])
    if what == "hotel" and run.version == 1:
        half_booked.set()
        await asyncio.sleep(3600)  # A long search, which the amendment interrupts.
    return await run.perform(book(what, city))


@worker.task
async def trip(run: rescind.Run) -> None:
    wanted = run.intent.parameters
    await run.plan(steps := ["flight", "hotel", *(["car"] if wanted.get("car") else [])])
    for what in steps:
        await run.step(Step(what, depends_on=["constraints"]), find_and_book, run, what, wanted["city"])


async def main() -> None:
    async with worker.serve() as client:
        intent = await client.create("Book a trip", parameters={"city": "Porto"}, constraints=["900 EUR"])
        task = await client.submit(trip(), intent.id, version=1)
        await half_booked.wait()

        print("-- and a car, please")
        await client.amend(intent.id, expected_version=1, parameters={"car": True})
        await client.result(intent.id, task)
        for step in (await client.progress(intent.id)).steps:
            print(f"{step.name}: {step.state} {step.why}".strip())


asyncio.run(main())
