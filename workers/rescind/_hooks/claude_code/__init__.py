"""Claude Code as a host."""

from rescind._hooks.claude_code import settings
from rescind._hooks.claude_code.protocol import Protocol
from rescind._hooks.host import Host

HOST = Host("claude-code", "claude", Protocol, settings.install, settings.uninstall, settings.start)
