// What each state is called, as [words, tone, icon].
//
// "Cancelled" is an outcome. It is kept for an intent whose stop has settled, and never names the request,
// a task or a version, all of which the API calls cancelled from the first moment.

import { text } from "./dom.js";
import { sentence, spaced } from "./format.js";

export const STATUSES = {
  active: ["Active", "info", "play"],
  paused: ["Paused", "warn", "pause"],
  deferred: ["Deferred", "warn", "clock"],
  cancel_requested: ["Stop requested", "warn", "clock"],
  cancelling: ["Stopping", "warn", "clock"],
  cancelled: ["Cancelled", "plain", "stop"],
  partially_committed: ["Partly committed", "bad", "alert"],
  reconciliation_required: ["Outcome unknown", "bad", "alert"],
  committed: ["Committed, unverified", "effect", "diamond"],
  completed: ["Completed", "good", "check"],
  conditionally_complete: ["Complete but for a step", "info", "check"],
  blocked: ["Blocked", "bad", "barred"],
  blocked_by_policy: ["Blocked by policy", "bad", "barred"],
  already_satisfied: ["Already satisfied", "plain", "check"],
  unachievable: ["Unachievable", "plain", "cross"],
  superseded: ["Superseded", "plain", "edit"],
};

/** What is shown in place of an intent's status, or beside it. */
export const MODES = {
  idle: ["Idle", "plain", "clock"],
  observed: ["Not fenced", "bad", "alert"],
};

export const TURNS = {
  queued: ["Queued", "plain", "ring"],
  running: ["Running", "info", "play"],
  finished: ["Finished", "plain", "check"],
  failed: ["Failed", "bad", "cross"],
  stopped: ["Stopped", "plain", "stop"],
  interrupted: ["Interrupted", "plain", "edit"],
  lost: ["Out of contact", "warn", "question"],
  dropped: ["Never ran", "plain", "cross"],
};

export const OPERATIONS = {
  committed: ["Took effect", "effect", "diamond"],
  partial: ["Partly applied", "bad", "alert"],
  compensated: ["Took effect, undone", "effect", "undo"],
  ambiguous: ["Unknown", "bad", "question"],
  in_flight: ["In flight", "warn", "clock"],
  not_found: ["Not found, may land", "warn", "question"],
  not_committed: ["No effect", "plain", "cross"],
  failed: ["Failed", "warn", "alert"],
};

/** The key in `OPERATIONS` of an operation or an event. To the API, a failed call is ambiguous. */
export const stateOf = ({ state, failed }) => (failed ? "failed" : state);

export const OUTCOMES = {
  reconciliation_required: ["Needs a person", "bad", "alert"],
  cancellation_pending_external_confirmation: ["Not settled", "warn", "clock"],
  cancellation_blocked: ["A run is still going", "bad", "alert"],
  committed_before_cancel: ["Took effect", "effect", "diamond"],
  cancelled_after_partial_work: ["Reversible work done", "effect", "diamond"],
  no_effect_found: ["None found, not certain", "warn", "question"],
  superseded: ["Replaced, no effect", "plain", "edit"],
  cancelled_before_execution: ["No effect", "plain", "cross"],
};

/** For a receipt that is incomplete, where no record of an effect is not evidence that there was none. */
export const OUTCOMES_ON_RECORD = {
  ...OUTCOMES,
  superseded: ["Replaced, no effect on record", "warn", "question"],
  cancelled_before_execution: ["No effect on record", "warn", "question"],
};

export const TASKS = {
  queued: ["Queued", "plain", "ring"],
  blocked: ["Blocked", "warn", "barred"],
  running: ["Running", "info", "play"],
  cancel_requested: ["Stop requested", "warn", "clock"],
  cancelling: ["Stopping", "warn", "clock"],
  cancellation_blocked: ["Will not stop", "bad", "alert"],
  succeeded: ["Succeeded", "plain", "check"],
  failed: ["Failed", "bad", "cross"],
  cancelled: ["Stopped", "plain", "stop"],
  dropped: ["Will not run", "plain", "stop"],
  superseded: ["Superseded", "plain", "edit"],
};

export const STEPS = {
  pending: ["To do", "plain", "ring"],
  in_progress: ["Begun", "info", "play"],
  completed: ["Done", "plain", "check"],
  replaced: ["Set aside", "plain", "cross"],
};

/** For a step that was set aside, by how far it had got. */
export const REACHED = {
  pending: STEPS.replaced,
  in_progress: ["Begun, not finished", "plain", "edit"],
  completed: ["Done, now out of date", "plain", "check"],
};

export const REMEDIES = {
  reversed: ["Reversed", "plain", "undo"],
  compensated: ["Offset", "plain", "undo"],
  offered: ["Can be undone", "info", "undo"],
  pending: ["Being undone", "warn", "clock"],
  failed: ["Undo failed", "bad", "alert"],
  in_doubt: ["Undo in doubt", "bad", "question"],
  by_hand: ["Undo by hand", "warn", "alert"],
  call_failed: ["Call failed", "warn", "alert"],
  beyond_recall: ["Beyond recall", "bad", "barred"],
  unsettled: ["Not settled", "warn", "question"],
};

export const REQUEST_KINDS = {
  approval: ["Approval", "warn", "shield"],
  question: ["Question", "info", "question"],
  proposal: ["Proposal", "info", "edit"],
};

export const RELATIONS = {
  identical: "Nothing differs",
  narrower_scope: "Narrower",
  broader_scope: "Broader",
  modified_objective: "Modified",
  conflicting_objective: "Conflicting",
  cancelled: "Withdrawn",
};

/** What a revocation is called, by its kind or by the kind of its event. */
export const FENCES = {
  cancelled: "Stop",
  cancel_requested: "Stop",
  superseded: "Change",
  amended: "Change",
  paused: "Pause",
  deferred: "Deferral",
  completed: "Completion",
  conditionally_complete: "Conditional completion",
  already_satisfied: "Already satisfied",
  unachievable: "Unachievable",
  blocked: "Block",
};

/** A kind that is newer than the console shows as it is. */
export const fenceName = (kind) => FENCES[kind] ?? sentence(kind);

/** The same for a revocation. To the API a turn's stop is a cancel, and an idle ending a completion. */
export function revocationName(made) {
  const { kind, turn, idle, actor, source } = made;
  if (!turn) return idle ? "Idle ending" : fenceName(kind);
  if (FENCES[kind] !== "Stop") return `Message after turn ${turn.number}`;
  // The control plane itself closes the last turn of a conversation that goes idle.
  return `${actor === "rescind" && source === "system" ? "Closing" : "Stop"} of turn ${turn.number}`;
}

/** What a hold is called, with the group or tenant that it comes from. */
export function holdName({ kind, group }) {
  if (group == null) return fenceName(kind);
  return [fenceName(kind), group ? [" of the group ", text(group)] : " of the whole tenant"];
}

/** An event, with the details that `revocationName` reads. */
export const asRevocation = (event) => ({ ...event, turn: event.details.turn, idle: event.details.idle });

/** Among a receipt's `unfenced`, for work that is observe-only. */
export const OBSERVE_ONLY = "(observe-only mode)";

export const SUSPENSIONS = ["paused", "deferred", "blocked"];

/** For the control plane's own phrases, which say "cancelled" of the request. What they quote is kept. */
export const rewordCancelled = (phrase) => phrase.replace(/^([^'"]*?)cancelled/, "$1told to stop");

/** For an operation of observe-only work, or the details of its admission. */
export const wouldRefuse = ({ would_refuse }) =>
  would_refuse && `would have been refused: ${rewordCancelled(spaced(would_refuse))}`;
