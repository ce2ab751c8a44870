"""A worker process that pays once, and waits for a line on standard input `before` or `after` paying."""

import json
import sys
import threading

import rescind
from tests.support.shop import charge_effect


def wait():
    print("waiting", flush=True)
    sys.stdin.readline()


def main(bank, intent, wait_at, lease=30, **effect):
    charge = charge_effect(bank, **{wait_at: wait}, **effect)
    with rescind.blocking.connect(effects=[charge], lease=lease) as client:
        try:
            with client.run(intent, version=1) as run:
                run.perform(charge(intent, 500), key="pay")
            print("done: paid", flush=True)
        except rescind.RescindError as error:
            print("done:", error.code, flush=True)
        # Stay connected, as a real worker would: an effect that outlasted its timeout may yet report.
        threading.Event().wait()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
