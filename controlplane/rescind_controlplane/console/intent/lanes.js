// From events to the things on a timeline: runs, attempts at operations, and fences.

import { asRevocation, FENCES, revocationName, stateOf, wouldRefuse } from "../labels.js";
import { covers } from "./scopes.js";

const OPEN = ["in_flight", "ambiguous", "partial"];

/** The history's order decides, except for a group's stop, which enters it some time after it was made. */
const before = (point, fence) => (fence.byTime ? point.at <= fence.at : point.sequence < fence.sequence);

/** A lane is {kind, name, scope, start, end, crossed, ...}. `start` is null if it precedes these events. */
export function lanesOf(events) {
  const lanes = new Map();
  const fences = [];
  /** @type {boolean | undefined} Whether the work was observe-only, as of the latest version. */
  let observed;
  const lane = (key, made) =>
    lanes.get(key) ?? lanes.set(key, { key, start: null, end: null, ...made }).get(key);

  for (const event of events) {
    const { kind, details, scope, sequence, epoch, actor, reason } = event;
    const point = { at: Date.parse(event.at), sequence };
    if (kind in FENCES) {
      const unfenced = observed ?? Boolean(details.observe_only);
      const name = `${revocationName(asRevocation(event))}${unfenced ? " (not fenced)" : ""}`;
      fences.push({ ...point, name, scope, epoch, unfenced, byTime: "group" in details });
    } else if (["run_opened", "run_learned", "run_blocked", "run_ended"].includes(kind)) {
      const run = lane(`run ${details.run}`, {
        kind: "run",
        name: actor,
        id: details.task ?? details.run,
        scope,
      });
      if (kind === "run_opened") run.start = point;
      if (kind === "run_ended") Object.assign(run, { end: point, state: reason });
      if (kind === "run_blocked") run.state = "blocked";
      // Without a reason, it heard of a stop beneath its scope and not of its own.
      if (kind === "run_learned" && reason) {
        run.learned = { at: Date.parse(details.learned_at), via: details.via, epoch: details.revocation };
      }
    } else if (kind === "refused") {
      const made = { kind: "refusal", name: details.effect, id: details.key, scope, start: point };
      Object.assign(lane(`refusal ${details.key}`, made), { end: point, state: details.reason_code });
    } else if (details.key && details.attempt && (kind === "admitted" || details.state)) {
      const made = { kind: "operation", name: details.effect ?? "", id: details.key, scope };
      const op = lane(`operation ${details.attempt} ${details.key}`, { ...made, attempt: details.attempt });
      if (kind === "admitted") Object.assign(op, { start: point, waived: wouldRefuse(details) });
      op.state = stateOf(details) ?? "in_flight";
      // An undo comes long after the operation ended, and does not lengthen it.
      if (OPEN.includes(op.state)) op.end = null;
      else if (!op.end || kind === "receipt_corrected") op.end = point;
    }
    if (event.old_version !== event.new_version) observed = Boolean(details.observe_only);
  }

  for (const it of lanes.values()) {
    const crosses = (fence) =>
      !fence.unfenced &&
      covers(fence.scope, it.scope) &&
      (!it.start || before(it.start, fence)) &&
      !(it.end && before(it.end, fence));
    it.crossed = it.kind === "refusal" ? undefined : fences.find(crosses);
  }
  return { lanes: [...lanes.values()], fences };
}

/** At most `limit` lanes, kept in order: those that straddle a fence, then the open, then the latest. */
export function mostRelevant(lanes, limit) {
  const weight = (it) => (it.crossed ? (it.kind === "operation" ? 4 : 2) : 0) + (it.end ? 0 : 1);
  const kept = new Set(
    lanes
      .toReversed()
      .sort((a, b) => weight(b) - weight(a))
      .slice(0, limit),
  );
  return lanes.filter((it) => kept.has(it));
}
