"""Seeing what an agent does when a fenced tool starts it, though it has no fence of its own.

Each framework's watcher does nothing outside a fenced tool.
"""

import functools
import importlib
import logging
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any

import wrapt

from rescind.tools._running import RunningTool, current

log = logging.getLogger("rescind")

# By package: a module that shows it to be the framework, and its watcher.
_WATCHERS = {
    "pydantic_ai": ("pydantic_ai", "pydantic_ai"),
    "langchain_core": ("langchain_core", "langchain"),
    "agents": ("agents.run", "openai_agents"),
}
_loaded: dict[str, Callable[[], None] | None] = {}


def watch() -> None:
    """In the context of the tool that is about to start. A framework that is not in use is not imported."""
    _follow_tools()
    for package in _WATCHERS:
        _watch(package)


def _watch(package: str) -> None:
    module, watcher = _WATCHERS[package]
    if package not in _loaded and module in sys.modules:
        try:
            _loaded[package] = importlib.import_module(f"{__name__}.{watcher}").watch
        except (ImportError, AttributeError) as error:
            _loaded[package] = None
            log.warning("sub-agents in this version of %s hear of a stop late: %s", package, error)
    if begin := _loaded.get(package):
        begin()


@functools.cache
def _follow_tools() -> None:
    """A tool may import its framework itself, or hand its agent to a pool, which copies no context."""
    for package in _WATCHERS.keys() - sys.modules.keys():
        wrapt.register_post_import_hook(_imported, package)
    submit: Any = ThreadPoolExecutor.submit

    @functools.wraps(submit)
    def submit_within(pool: ThreadPoolExecutor, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if running := current.get():
            function = functools.partial(_within, running, function)
        return submit(pool, function, *args, **kwargs)

    ThreadPoolExecutor.submit = submit_within  # type: ignore[method-assign, assignment]


def _imported(package: ModuleType) -> None:
    if current.get():
        _watch(package.__name__)


def _within(running: RunningTool, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer = current.set(running)
    try:
        watch()
        return function(*args, **kwargs)
    finally:
        current.reset(outer)
