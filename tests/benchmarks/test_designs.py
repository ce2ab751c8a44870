"""The comparison in `benchmarks/designs` can count each fault, on stories that leave nothing to luck."""

from benchmarks.designs import workload
from benchmarks.designs.stage import staged
from benchmarks.designs.workload import Change, Job, Step
from tests.support.harness import until


async def play(design):
    careless = [Step(0.01, "a0"), Step(0.01, "s0", declared=False)]
    amended = Job("amended", 0, {"a": careless}, Change(0, "s0"))
    unheard = Job("unheard", 0, {"a": [Step(0.01, "a0")] * 2}, Change(0))
    orphaned = Job("orphaned", 0, {"a": [Step(0.01, "a0")]}, Change(0))

    async with staged(design, workload.Faults(dropped={"unheard": 600}), workers=2) as stage:
        await stage.start(amended)
        await stage.owner.result(amended)
        await stage.change(amended)
        await stage.follow(amended)

        def sender(job):
            return next((m.pid for m in stage.marks() if m.kind == "sent" and m.place.job == job.id), None)

        for job in (unheard, orphaned):
            # The request waits in the target's socket until the cancel has returned.
            stage.target.freeze()
            await stage.start(job)
            await until(lambda job=job: sender(job))
            if job is orphaned:
                stage.kill(next(each for each in stage.workers if each.process.pid == sender(job)))
            await stage.change(job)
            stage.target.thaw()
            await stage.follow(job)
        if design == "token":
            await until(lambda: any(each.place.job == "orphaned" for each in stage.landings()))
        return await stage.verdict()


async def test_a_token_lets_an_effect_begin_after_the_stop_and_loses_track_of_another():
    figures = await play("token")
    assert figures["stale"] > figures["begun_after"] == 1
    assert figures["unaccounted_at_close"] >= figures["unaccounted"] == 1
    assert (figures["reused"], figures["wrongly_reused"], figures["wrong_jobs"]) == (0, 0, 0)
    assert figures["wasted"] > 0


async def test_rescind_accounts_for_every_effect_and_reuses_wrongly_what_was_not_declared():
    figures = await play("rescind")
    # Each request that was under way lands, unless its seal gets there first.
    assert figures["landed"] == 2 + figures["stale"]
    assert (figures["begun_after"], figures["unaccounted_at_close"], figures["unaccounted"]) == (0, 0, 0)
    assert (figures["reused"], figures["wrongly_reused"], figures["wrong_jobs"]) == (2, 1, 1)
