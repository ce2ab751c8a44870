"""The timer that a process's stopped runs share."""

import asyncio

import pytest

from rescind._shared.background import Delayed


@pytest.fixture(params=[False, True], ids=["asyncio", "uvloop"])
def anyio_backend(request):
    """The two loops order timers differently."""
    return "asyncio", {"use_uvloop": request.param}


async def test_a_task_that_was_woken_beside_a_call_runs_first_even_with_no_delay_left():
    delayed, order, woken, made = Delayed(0), [], asyncio.Event(), asyncio.Event()

    async def body():
        await woken.wait()
        order.append("body")

    task = asyncio.create_task(body())
    await asyncio.sleep(0)
    delayed.add(lambda: order.append("call"))
    delayed.add(made.set)
    woken.set()
    await asyncio.gather(task, made.wait())
    assert order == ["body", "call"]


async def test_each_call_is_made_once_and_in_order_whenever_it_was_added():
    delayed, made, last = Delayed(0.01), [], asyncio.Event()
    for number in range(6):
        delayed.add(lambda number=number: made.append(number))
        if number % 2:
            await asyncio.sleep(0)
    delayed.add(lambda: delayed.add(last.set))
    await last.wait()
    assert made == [*range(6)]
