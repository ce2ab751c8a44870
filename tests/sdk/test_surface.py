from concurrent.futures import ThreadPoolExecutor

import pytest

import rescind
from tests.support.shop import charge_effect


@pytest.fixture
def client(deployment):
    with rescind.blocking.connect(
        deployment.nats.url("people"), deployment.root_token, timeout=20
    ) as connected:
        yield connected


def test_threads_share_a_run_and_all_learn_of_its_end(client, bank):
    intent, charge = client.create("Pay").id, charge_effect(bank.port)

    def work():
        with client.run(intent, version=1) as run, ThreadPoolExecutor(4) as threads:
            list(
                threads.map(
                    lambda n: run.within(f"part-{n}").perform(charge(intent, n), key=f"pay-{n}"), range(4)
                )
            )
            sleepers = [threads.submit(run.token.sleep, 3600) for _ in range(4)]
            client.cancel(intent)
            assert [type(sleeper.exception()) for sleeper in sleepers] == [rescind.Revoked] * 4

    with pytest.raises(rescind.Revoked, match="cancelled"):
        work()
    assert sorted(bank.paid(intent)) == [0, 1, 2, 3]
    assert client.receipt(intent).counts["committed"] == 4
    assert next(client.watch(intent)).kind == "created"
    assert client.replay(intent, at=1).status == "active"
    assert client.explain(intent, "pay-0").operation.state == "committed"
    assert list(client.export(intent))[-1].startswith('{"type":"end"')


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_the_bodys_error_passes_through_and_the_run_is_closed(client, deployment, error):
    intent = client.create("Pay").id
    with (
        pytest.raises(error),
        rescind.blocking.connect(deployment.nats.url("people"), deployment.root_token) as worker,
        worker.run(intent, version=1),
    ):
        raise error
    assert client.history(intent)[-1].kind == "run_ended"
