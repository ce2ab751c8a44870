"""Steps with blanks. A rule is run once on sample values, and the places where those show become the blanks.

So the samples must be random, and nothing else in the steps may depend on them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from rescind_fence.transactions.jobs import BAND
from rescind_fence.transactions.steps import Step

# By name. Each is text, or a time in milliseconds.
Values = Mapping[str, Any]


class Template:
    def __init__(self, steps: Sequence[Step], samples: Values) -> None:
        names = {str(sample): name for name, sample in samples.items()}
        self._texts: list[tuple[Step, str, str]] = []
        # A score is a rank plus a time.
        self._scores: list[tuple[Step, str, int, str]] = []
        for step in steps:
            for field in step.__struct_fields__:
                value = getattr(step, field)
                if isinstance(value, str) and (shown := [sample for sample in names if sample in value]):
                    text = value.replace("%", "%%")
                    for sample in shown:
                        text = text.replace(sample, f"%({names[sample]})s")
                    self._texts.append((step, field, text))
                elif isinstance(value, int) and (name := names.get(str(value % BAND))):
                    self._scores.append((step, field, value - value % BAND, name))
        # The steps whose very key has a blank.
        self.keyed = [step for step, field, _ in self._texts if field == "key"]
        blanks = {f"%({name})s" for name in samples}
        self._whole = [(step, field) for step, field, text in self._texts if text in blanks]

    def fill(self, values: Values) -> None:
        """Changes the steps in place."""
        for step, field, text in self._texts:
            setattr(step, field, text % values)
        for step, field, rank, name in self._scores:
            setattr(step, field, rank + values[name])

    def clear(self) -> None:
        """Let go of each value that fills a whole field, as arguments and results do. They may be large."""
        for step, field in self._whole:
            setattr(step, field, "")
