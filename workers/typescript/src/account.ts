/** What has reached a run's model, which decides how the run ends and what the next turn is told. */

import type { Schemas } from "./errors.js";

export class Account {
  /** The program has read the briefing; a fence sees the model's requests; one that had it was answered. */
  read = false;
  watched = false;
  told = false;
  /** A call ended, or will, without its caller learning how. */
  unheard = false;
  /** The latest request to a model failed. A stream reports that to its reader, and throws nothing. */
  modelFailed = false;
  /** The loops whose latest request has had no whole answer. */
  readonly unanswered = new Set<object>();

  constructor(readonly briefing: Schemas["TurnBriefing"] | undefined) {}

  get owesBriefing(): boolean {
    if (!this.briefing) return false;
    const delivered = !this.briefing.text || this.told || (this.read && !this.watched);
    return !delivered || this.briefing.unsettled || this.unheard || this.unanswered.size > 0;
  }
}
