"""The table of requests, by method. An action enters it through `@serves`, when its module is imported."""

import importlib
import pkgutil

from rescind_controlplane.server import gateways  # noqa: F401
from rescind_fence import actions
from rescind_fence.actions.registry import ROUTES

__all__ = ["ROUTES"]

for _module in pkgutil.iter_modules(actions.__path__, f"{actions.__name__}."):
    importlib.import_module(_module.name)
