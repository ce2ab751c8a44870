"""A text search that has to look at every intent, by two releases that serve one store."""

import asyncio
import contextlib
import itertools
import time
from collections import defaultdict
from typing import NamedTuple
from urllib.parse import urlencode

from benchmarks.http_client import HttpClient
from benchmarks.release import THIS, Release
from benchmarks.scale.site import Cpu, Site, for_each, require

MATCHES = 10
_TEXT = "refund quimby"
_VERBS = "Refund", "Ship", "Pay for", "Look into"
_CUSTOMERS = "Okafor", "Lindqvist", "Müller", "Tanaka", "Silva", "O'Brien", "Haddad"


class Search(NamedTuple):
    seconds: float
    pages: int
    cpu: Cpu


async def compare(count: int, rounds: int, other: Release) -> dict[str, list[Search]]:
    """This code's searches, and then the other's. They take turns."""
    async with Site() as site:
        wanted, found = await _fill(site, count), defaultdict[str, list[Search]](list)
        replicas = {release.name: await site.gate(release) for release in (THIS, other)}
        for _, (name, replica) in itertools.product(range(rounds), replicas.items()):
            searching = asyncio.create_task(
                asyncio.to_thread(_search, replica.http, site.profile("owner").token)
            )
            used, _ = await site.cpu_during(searching, plane=replica.process)
            ids, pages, took = searching.result()
            require(sorted(ids) == wanted, f"{name} found {ids}, and not {wanted}")
            found[name].append(Search(took, pages, used))
        return found


async def _fill(site: Site, count: int) -> list[str]:
    """Returns the ids that match. They are spread evenly, starting with the oldest."""
    rare = range(0, count, max(count // MATCHES, 1))[:MATCHES]

    async def create(n: int) -> None:
        verb, customer = _VERBS[n % len(_VERBS)], _CUSTOMERS[n % len(_CUSTOMERS)]
        verb, customer = ("Refund", "Quimby") if n in rare else (verb, customer)
        await site.owner.create(
            f"{verb} order {n}, which {customer} asked about",
            id=f"order-{n:07}",
            parameters={"order": n, "cents": 500},
            groups=[f"shop-{n % 20}"],
        )

    with site.filling():
        await for_each(range(count), create, 256)
    await site.caught_up()
    return [f"order-{n:07}" for n in rare]


def _search(http: str, token: str) -> tuple[list[str], int, float]:
    """As the console does it: page after page, until there is no cursor."""
    pages, began = [], time.monotonic()
    with contextlib.closing(HttpClient(http, token)) as api:
        pages.append(api.get(path := f"/v1/intents?{urlencode({'text': _TEXT})}"))
        while cursor := pages[-1].get("cursor"):
            pages.append(api.get(f"{path}&{urlencode({'cursor': cursor})}"))
    return [intent["id"] for page in pages for intent in page["items"]], len(pages), time.monotonic() - began
