"""What an amendment costs a task of durable steps, beside starting it again, on a throwaway stack.

Each trial draws a graph of steps and an amendment. The same task is run with its dependencies declared and
without, and every step's result is compared with that of a fresh intent that has the new parameters.
"""

import argparse
import asyncio
import hashlib
import random
import statistics
import time
from typing import Any, NamedTuple

import uvloop

import rescind
from rescind import Step
from rescind_controlplane.devtools.local.launch import temporary_stack

PARAMETERS = [f"p{n}" for n in range(10)]
# For each step: the parameters that it reads, and the earlier steps whose results it takes.
Graph = list[tuple[list[str], list[int]]]

worker = rescind.Worker(timeout=30)


class Trial(NamedTuple):
    kept: int
    wrongly_kept: int
    # Those whose result was the same from scratch, which is the most that could have been kept.
    unchanged: int
    seconds: float


@worker.task
async def pipeline(run: rescind.Run, graph: Graph, seconds: float, declare: str) -> dict[str, Any]:
    results: list[str] = []
    ran: list[int] = []

    async def work(number: int, inputs: list[str]) -> str:
        ran.append(number)
        await asyncio.sleep(seconds)
        read = [run.intent.parameters[name] for name in graph[number][0]]
        return hashlib.sha256(repr((number, read, inputs)).encode()).hexdigest()[:12]

    for number, (parameters, earlier) in enumerate(graph):
        declared = {"all": parameters, "too_little": parameters[1:]}.get(declare)
        name = str(number)
        step = name if declared is None else Step(name, ["arguments", *(f"parameters.{p}" for p in declared)])
        results.append(await run.step(step, work, number, [results[n] for n in earlier]))
    return {"results": results, "ran": ran}


def draw(rng: random.Random, steps: int) -> Graph:
    return [
        (rng.sample(PARAMETERS, rng.randint(0, 2)), rng.sample(range(n), min(n, rng.randint(0, 2))))
        for n in range(steps)
    ]


async def start(
    client: rescind.Client, call: rescind.TaskCall, parameters: dict[str, int]
) -> tuple[rescind.Task, Any]:
    intent = await client.create("Benchmark", parameters=parameters)
    task = await client.submit(call, intent.id, version=1)
    return task, (await client.result(intent.id, task)).value


async def trial(client: rescind.Client, graph: Graph, changed: str, seconds: float, declare: str) -> Trial:
    old = dict.fromkeys(PARAMETERS, 0)
    task, before = await start(client, pipeline(graph, seconds, declare), old)
    began = time.perf_counter()
    await client.amend(task.intent, expected_version=1, parameters={changed: 1})
    after = (await client.result(task.intent, task)).value
    took = time.perf_counter() - began
    _, scratch = await start(client, pipeline(graph, 0, "nothing"), old | {changed: 1})
    kept = [n for n in range(len(graph)) if n not in after["ran"]]
    wrong = sum(after["results"][n] != scratch["results"][n] for n in kept)
    return Trial(
        len(kept),
        wrong,
        sum(a == b for a, b in zip(before["results"], scratch["results"], strict=True)),
        took,
    )


async def measure(url: str, token: str, options: argparse.Namespace) -> bool:
    rng = random.Random(options.seed)
    cases = [(draw(rng, options.steps), rng.choice(PARAMETERS)) for _ in range(options.trials)]
    rows = {"all": "dependencies declared", "nothing": "restarting", "too_little": "control: one left out"}
    wrong = {}
    async with worker.serve(url, token) as client:
        for declare, label in rows.items():
            trials = [await trial(client, *case, options.step_seconds, declare) for case in cases]
            kept, wrong[declare], unchanged = (sum(column) for column in list(zip(*trials, strict=True))[:3])
            times = sorted(each.seconds for each in trials)
            print(
                f"{label:22} kept {kept} of {options.steps * options.trials} ({unchanged} were unchanged), "
                f"wrongly kept {wrong[declare]}, replanned in {statistics.median(times):.2f} s "
                f"({times[0]:.2f} to {times[-1]:.2f})"
            )
    # The control shows that the comparison can fail.
    return wrong["all"] == wrong["nothing"] == 0 and wrong["too_little"] > 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--step-seconds", type=float, default=0.05)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with temporary_stack() as stack:
        admin = stack.profiles["admin"]
        raise SystemExit(not uvloop.run(measure(admin.url, admin.token, options)))


if __name__ == "__main__":
    main()
