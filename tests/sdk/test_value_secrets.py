"""A secret that an effect was given stays out of whatever is recorded afterwards."""

from urllib.parse import quote, quote_plus

import pytest
from pydantic import BaseModel, Field, PrivateAttr, SecretStr, computed_field

import rescind
from rescind import _values
from rescind._effects.known_secrets import KnownSecrets
from tests.support.harness import until

KEY = "sk-live/a b+\u00e9=="


@pytest.fixture
async def run(world):
    return (await world.idle_run(await world.connect(), await world.intent()))[0]


@pytest.fixture
def shown(world, run):
    async def everything():
        intent = run.intent.id
        operations = [
            await world.owner.operation(intent, op.key) for op in await world.owner.operations(intent)
        ]
        return repr([operations, await world.owner.history(intent), await run.kept()])

    return everything


async def test_a_secret_that_is_quoted_in_a_url_is_left_out_of_errors_and_results(run, shown):
    quoted = [quote(KEY), quote_plus(KEY), quote(KEY, safe="=+").lower(), quote(quote_plus(KEY))]

    @rescind.effect
    async def fetch(op, key: SecretStr, number: int, fails: bool):
        if fails:
            raise ValueError(f"401 for /send?key={quoted[number]}&to=ana")
        return f"/send?key={quoted[number]}"

    for number in range(len(quoted)):
        await run.perform(fetch(SecretStr(KEY), number, False), key=f"result {number}")
        with pytest.raises(rescind.Ambiguous, match=r"key=\*+&to=ana"):
            await run.perform(fetch(SecretStr(KEY), number, True), key=f"error {number}")
    assert "sk-live" not in await shown()


async def test_what_has_to_come_back_is_refused_if_it_repeats_a_secret(run, shown):
    echo = rescind.effect(name="echo")(lambda op, key: {"password": key.get_secret_value()})
    result = await run.perform(echo(SecretStr(KEY)), key="k")
    for keep in (
        lambda: run.step("log in", lambda: result),
        lambda: run.checkpoint(result),
        lambda: run.send("mailbox", result),
        lambda: run.wait_for("job", lambda: result),
    ):
        with pytest.raises(rescind.Invalid, match="'password' is a secret"):
            await keep()
    assert "sk-live" not in await shown()


@pytest.mark.parametrize("way", ["seal", "probe"])
async def test_a_secret_is_left_out_of_what_a_seal_or_a_probe_finds(world, run, shown, way):
    @rescind.effect
    async def create(op, key: SecretStr):
        raise ConnectionError

    getattr(create, way)(lambda op, key: rescind.Committed({"password": KEY, "user": "ana"}))
    with pytest.raises(rescind.Ambiguous):
        await run.perform(create(SecretStr(KEY)), key="k")

    async def result():
        return (await world.owner.operation(run.intent.id, "k")).result

    assert await until(result) == {"password": {"$omitted": "secret"}, "user": "ana"}
    assert "sk-live" not in await shown()


class Excluded(BaseModel):
    key: SecretStr = Field(SecretStr(KEY), exclude=True)

    @computed_field
    def address(self) -> str:
        return self.key.get_secret_value()


class Private(BaseModel):
    _key: SecretStr = PrivateAttr(SecretStr(KEY))

    @computed_field
    def address(self) -> str:
        return self._key.get_secret_value()


@pytest.mark.parametrize("model", [Excluded, Private])
def test_a_computed_field_does_not_show_a_secret_that_its_model_hides(model):
    assert _values.dump("it", model()).view == {}


def test_a_process_forgets_its_oldest_secrets():
    known = KnownSecrets()
    for number in range(100):
        known.add(f"intent {number}", [f"{number}" * 100_000])
    assert (known.of("intent 0"), known.of("intent 99")) == ([], ["99" * 100_000])
