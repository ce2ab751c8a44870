"""The hosts that Rescind can fence."""

from pathlib import Path

from rescind._hooks import claude_code, opencode
from rescind._hooks.host import Host
from rescind_fence.errors import Invalid

HOSTS = {host.name: host for host in (claude_code.HOST, opencode.HOST)}


def named(name: str) -> Host:
    if name not in HOSTS:
        raise Invalid(f"there are no hooks for {name!r}; the agents are {', '.join(HOSTS)}")
    return HOSTS[name]


def of_program(program: str) -> Host:
    for host in HOSTS.values():
        if Path(program).name == host.program:
            return host
    raise Invalid(f"say which agent {program!r} starts, with --agent and one of {', '.join(HOSTS)}")
