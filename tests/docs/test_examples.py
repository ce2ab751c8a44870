"""Each example is run as the docs say, and must tell its story."""

import asyncio
import os
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

EXAMPLES = ROOT / "examples"
STORIES = {
    "coding": """
        scanning the repository
        patch: invalid_for_commit
        research on A: historical_only
        scan: reusable
        tests: invalid
        candidate_invalid: 'patch' is invalid_for_commit, since it rests on 'research on A'
        merged: ['use B']
    """,
    "purchase": """
        held lamp
        charged 4500
        emailed the buyer
        refunded payment-7
        released lamp
        Beyond recall: email 'confirmation'. Took effect, and offset since: charge 'payment'. \
Reversed: hold 'stock'.
    """,
    "deployment": """
        the yes for 41: void
        live: 40
        the yes for 42: approved
        live: 42 and the intent is completed
    """,
    "research": """
        proposed: {'measure': 'cost'} conflicting_objective
        claims: reverify (parameters.measure has changed)
        conclusion: invalid (it rests on 'claims')
        sources: reusable
        active at version 2; no run has taken it up yet; nothing written
    """,
    "support": """
        asked: Refund or replace? locked: {'account-9'}
        already_satisfied from external_event locked: set()
        waiting for a person: 0
    """,
    "travel": """
        searching for flight within 900 EUR
        booked flight
        searching for hotel within 900 EUR
        -- and a car, please
        searching for hotel within 900 EUR
        booked hotel
        searching for car within 900 EUR
        booked car
        flight: completed kept from version 1
        hotel: completed
        car: completed
    """,
}


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda script: script.stem)
async def test_an_example_tells_its_story(world, script):
    profile = await world.profile("admin")
    env = os.environ | {"RESCIND_URL": profile.url, "RESCIND_TOKEN": profile.token}
    ended = await asyncio.to_thread(
        subprocess.run,
        [sys.executable, "-W", "error", script],
        env=env,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (ended.returncode, ended.stderr) == (0, "")
    assert ended.stdout.splitlines() == [line.strip() for line in STORIES[script.stem].strip().splitlines()]
