"""A turn's briefing, and whether the next turn's model must be told the same again."""

from dataclasses import dataclass

from rescind_fence.model.briefings import Briefing


@dataclass(slots=True)
class BriefingUse:
    given: Briefing
    # The program has read it; a wrapper sees the model's requests; and one that had it was answered.
    read: bool = False
    watched: bool = False
    told: bool = False
    # A call of this turn ended, or will, without its caller learning how.
    unanswered: bool = False

    @property
    def still_owed(self) -> bool:
        delivered = not self.given.text or self.told or (self.read and not self.watched)
        return self.unanswered or not delivered or self.given.unsettled
