"""Seeing what an agent does when a fenced tool starts it, though it has no fence of its own.

Each framework's watcher does nothing outside a fenced tool.
"""

import importlib
import logging
import sys
from collections.abc import Callable

log = logging.getLogger("rescind")

_WATCHERS = {"pydantic_ai": "pydantic_ai", "langchain_core": "langchain", "agents.run": "openai_agents"}
_loaded: dict[str, Callable[[], None] | None] = {}


def watch() -> None:
    """In the context of the tool that is about to start. A framework that is not in use is not imported."""
    for framework, watcher in _WATCHERS.items():
        if framework not in _loaded and framework in sys.modules:
            try:
                _loaded[framework] = importlib.import_module(f"{__name__}.{watcher}").watch
            except (ImportError, AttributeError) as error:
                _loaded[framework] = None
                log.warning("sub-agents in this version of %s hear of a stop late: %s", framework, error)
        if begin := _loaded.get(framework):
            begin()
