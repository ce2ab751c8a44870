"""A tool's arguments as its framework has validated them, with what the values alone cannot say."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any


class Validated(dict[str, Any]):
    """The wrapper reads this when it starts the tool, so the gate can put recorded values in."""

    def __init__(
        self,
        values: Mapping[str, Any],
        defaults: Mapping[str, Any],
        generated: Collection[str],
        generated_fields: Mapping[int, Collection[str]],
        as_json: Callable[[bool], Mapping[str, Any]],
    ) -> None:
        """`generated` names what a default factory made, and `generated_fields` that within objects, by id.

        A default may be given as its JSON. `as_json` takes whether to write secrets as stars.
        """
        super().__init__(values)
        self.defaults, self.generated, self.generated_fields = defaults, generated, generated_fields
        self._as_json = as_json

    @property
    def for_a_key(self) -> Mapping[str, Any]:
        """A business key has to stay the same across replays and releases."""
        return self._as_json(False)

    @functools.cached_property
    def first_release(self) -> dict[str, Any]:
        return dict(self._as_json(True))
