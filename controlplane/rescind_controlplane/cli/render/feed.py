"""How an entry of the tenant's feed looks in a terminal."""

from rich.console import RenderableType
from rich.text import Text

from rescind_controlplane.cli.render import intents
from rescind_controlplane.cli.render.output import text
from rescind_fence.model.feed import FeedEntry


def entry(shown: FeedEntry) -> RenderableType:
    subject = text(f"{shown.selector or shown.intent or '?'}  ", "bold")
    if shown.event and isinstance(line := intents.event(shown.event), Text):
        return subject + line
    if change := shown.change:
        time = f"{change.at:%H:%M:%S.%f}"[:-3]
        return subject + text(f"{change.generation}  {time}  {shown.kind}  {change.actor}  {change.reason}")
    return subject + text(f"{shown.kind}  (not shown: {shown.missing})")
