"""opencode as a host."""

from rescind._hooks.host import Host
from rescind._hooks.opencode import settings
from rescind._hooks.opencode.protocol import Protocol

HOST = Host("opencode", "opencode", Protocol, settings.install, settings.uninstall, settings.start)
