"""Finding an object of the user's own, named as module:name."""

import importlib
import os
import sys

from rescind import Invalid


def load(target: str, what: str) -> object:
    """Import `module:name` and return the object, or None if the module has no such name."""
    module, _, name = target.partition(":")
    if not all(part.isidentifier() for part in (name, *module.split("."))) or module.endswith(".py"):
        raise Invalid(f"name the {what} as module:name, as in shop:{what} for shop.py, not {target!r}")
    sys.path.insert(0, os.getcwd())
    try:
        loaded = importlib.import_module(module)
    except ModuleNotFoundError as error:
        # One that the module itself fails to import deserves its traceback.
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise Invalid(f"there is no module {module!r} in this folder or on the path") from None
    return getattr(loaded, name, None)
