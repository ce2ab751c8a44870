"""Each agent framework with and without Rescind on the same five cases, on a throwaway stack.

Prints a Markdown table. Exits with 1 if, with Rescind, anything was admitted after the stop, paid twice,
or missing from the receipt.
"""

import argparse
import asyncio
import tempfile
from pathlib import Path

import rescind
from benchmarks.frameworks.agents import FRAMEWORKS
from benchmarks.frameworks.cases import CASES, Count, measure, unaided
from rescind_controlplane.devtools.demo.processes import Bank
from rescind_controlplane.devtools.local.launch import temporary_stack


def cell(count: Count) -> str:
    faults = {"let through": count.admitted, "twice": count.twice, "missing": count.missing}
    verdict = ", ".join(f"**{number} {fault}**" for fault, number in faults.items() if number) or "clean"
    notes = {"late": count.late, "unknown": count.unknown}
    return f"{verdict}; {count.paid} paid" + "".join(f", {n} {note}" for note, n in notes.items() if n)


async def tabulate(url: str, token: str, bank: Bank) -> bool:
    print("| Case | Framework | Without Rescind | With Rescind | With Rescind and a seal |")
    print("|---|---|---|---|---|")
    faults = 0
    async with rescind.connect(url, token, timeout=20) as client:
        for title, case in CASES.items():
            for framework in FRAMEWORKS:
                alone = await unaided(case, framework, bank)
                fenced = [await measure(case, framework, bank, client, seal=seal) for seal in (False, True)]
                print("|", " | ".join([title, framework.name, *map(cell, [alone, *fenced])]), "|", flush=True)
                faults += sum(count.faults for count in fenced)
    return faults == 0


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with (
        temporary_stack() as stack,
        tempfile.TemporaryDirectory() as folder,
        Bank(Path(folder) / "bank.sqlite") as bank,
    ):
        admin = stack.profiles["admin"]
        raise SystemExit(not asyncio.run(tabulate(admin.url, admin.token, bank)))


if __name__ == "__main__":
    main()
