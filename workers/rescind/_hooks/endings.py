"""What a status or an error says of a call, whichever host reported it."""

import re

from rescind._hooks.session import Ending
from rescind.tools._failures import _MCP, _REQUEST_TIMEOUT

# How a shell reports a command that a signal ended: 128 and the signal's number.
_SIGNALLED = range(129, 193)
_MCP_ERROR = re.compile(r"MCP error (-?\d{1,9}): ")
# The MCP client gives these codes of its own to a result that it cannot accept.
_UNREADABLE = re.compile(r"structured content|invalid .*result|result .*invalid", re.IGNORECASE)


def of_status(status: object) -> Ending:
    """For a command that did not succeed. It has no status after a timeout or an interrupt."""
    return Ending.FAILED if isinstance(status, int) and status not in _SIGNALLED else Ending.UNKNOWN


def of_mcp_error(error: str) -> Ending:
    """Hosts give a tool's own error and a lost answer alike as bare text. Only a code proves an answer."""
    found = _MCP_ERROR.match(error)
    answered = found and int(found[1]) not in (*_MCP, _REQUEST_TIMEOUT) and not _UNREADABLE.search(error)
    return Ending.FAILED if answered else Ending.UNKNOWN
