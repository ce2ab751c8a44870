"""`rescind worker`, made to stop itself just before an effect when a file asks it to.

The stop comes after the SDK's last look at the token, where nothing but the target can keep the effect out.
That point is not visible on the network, and the SDK has no hook for it, so it is patched in here.
"""

import json
import signal
import sys
from pathlib import Path

from rescind._run.operations.perform import _Attempt


def _should_freeze(trigger: Path, effect: str) -> bool:
    try:
        wanted = json.loads(trigger.read_bytes())
        if wanted and effect not in wanted:
            return False
        # Of several effects at once, only one can remove it.
        trigger.unlink()
    except FileNotFoundError:
        return False
    return True


def main(trigger: Path, target: str) -> None:
    from rescind_controlplane import cli

    last_look = _Attempt._check_before_call

    def look_then_stop(self: _Attempt) -> None:
        last_look(self)
        if _should_freeze(trigger, self._request.effect.name):
            # Sent to this thread. Sent to the process, it could let this one run on for a moment.
            signal.raise_signal(signal.SIGSTOP)

    _Attempt._check_before_call = look_then_stop  # type: ignore[method-assign]
    sys.argv = ["rescind", "worker", "--", target]
    cli.main()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
