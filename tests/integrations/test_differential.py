"""With nobody stopping it, a fenced agent does what the bare one does, and its receipt is true.

`RESCIND_TEST_SEEDS=100-199` plays other conversations, and `RESCIND_TEST_SEEDS=7` plays one.
"""

import os

import pytest

from tests.integrations.differential.conversations import generate
from tests.integrations.differential.features import OF_AN_AGENT, OF_ANY_CLIENT, features
from tests.integrations.differential.playing import Target, play
from tests.integrations.differential.verdicts import differences, receipt_faults
from tests.integrations.differential.with_langchain import LangChain, LangChainSync
from tests.integrations.differential.with_mcp import Mcp
from tests.integrations.differential.with_openai_agents import OpenAIAgents
from tests.integrations.differential.with_pydantic_ai import PydanticAI

# An MCP conversation starts processes, so there are fewer and they are longer.
SEEDS = dict.fromkeys([PydanticAI, LangChain, LangChainSync, OpenAIAgents], range(6)) | {Mcp: range(2)}


def cases(first=None):
    ends = [int(end) for end in os.environ.get("RESCIND_TEST_SEEDS", "").split("-") if end]
    return [
        pytest.param(framework, seed, id=f"{framework.__name__}-{seed}")
        for framework, seeds in SEEDS.items()
        for seed in (range(ends[0], ends[-1] + 1) if ends else seeds[:first])
    ]


def conversation_for(framework, seed):
    return generate(seed, agent=framework is not Mcp)


def require_none(faults, seed):
    if faults:
        pytest.fail("\n".join([f"RESCIND_TEST_SEEDS={seed}", *faults]), pytrace=False)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    with Target(tmp_path_factory.mktemp("target")) as process:
        yield process


@pytest.fixture(scope="module")
def bare(target):
    played = {}

    async def once(framework, seed):
        if (framework, seed) not in played:
            played[framework, seed] = await play(framework, conversation_for(framework, seed), target)
        return played[framework, seed]

    return once


@pytest.mark.parametrize(("framework", "seed"), cases())
async def test_a_fenced_agent_does_what_the_bare_one_does(world, target, bare, framework, seed):
    conversation = conversation_for(framework, seed)
    fenced = await play(framework, conversation, target, world)
    faults = differences(await bare(framework, seed), fenced)
    faults += await receipt_faults(world.owner, conversation, fenced, over_mcp=framework is Mcp)
    require_none(faults, seed)


@pytest.mark.parametrize(("framework", "seed"), cases(first=1))
async def test_a_bare_agent_does_the_same_each_time(target, bare, framework, seed):
    again = await play(framework, conversation_for(framework, seed), target)
    assert again.rows
    require_none(differences(await bare(framework, seed), again), seed)


@pytest.mark.parametrize("framework", SEEDS)
async def test_the_conversations_have_every_feature(bare, framework):
    found = set()
    for seed in SEEDS[framework]:
        found |= features(conversation_for(framework, seed), await bare(framework, seed))
    assert (OF_ANY_CLIENT if framework is Mcp else OF_AN_AGENT) - found == set()
