// How a request was decided, whether the decision made on this page counted, and what came of it.

import { h, text } from "../dom.js";
import { moment, sentence } from "../format.js";
import { revocationName, rewordCancelled } from "../labels.js";
import { attribution, notice, scoped } from "../parts.js";
import { links } from "../router.js";
import { may } from "../session.js";

const DECISIONS = {
  approve: "approval",
  reject: "rejection",
  answer: "answer",
  accept: "acceptance",
  decline: "decision to decline",
};

const FATES = {
  in_flight: "It is running.",
  ambiguous: "It was started, and nobody knows whether it took effect.",
  partial: "It has already run, and took effect in part.",
  committed: "It has already run.",
  compensated: "It has already run, and was then undone.",
  not_found: "It was started, and may still take effect.",
  not_committed: "It was tried, and had no effect.",
  failed: "It has already run and failed, perhaps in part.",
};
const LANDED = ["committed", "partial", "compensated"];

/** A rejection still counts for something: it keeps the operation from starting, or from being tried again. */
export const canTakeBack = ({ state, operation }) =>
  state === "approved" && !LANDED.includes(operation?.state);

/**
 * `sent` is {verb, late} for the latest decision from this page. A name cannot tell: two people may share one.
 */
export function outcome(request, sent, linked) {
  const lapsed = request.state === "void" || request.state === "expired";
  const used = request.kind === "approval" && use(request);
  return notice(
    lapsed || sent?.late ? "warn" : "info",
    sent?.late && h("p", h("strong", "Too late: "), lateness(request, sent.verb)),
    used && h("p", used, " ", remedy(request, linked)),
    h("p", lapsed ? lapse(request) : decision(request, sent)),
  );
}

function lateness({ state, approved_by }, verb) {
  if (verb === "reject" && state === "rejected" && approved_by)
    return "your rejection did not stop it. It will not be tried again.";
  return `your ${DECISIONS[verb]} changed nothing.`;
}

function use({ state, operation, approved_by }) {
  if (operation) return h("strong", FATES[operation.failed ? "failed" : operation.state]);
  if (state === "approved") return "The approval has not been used yet.";
  return approved_by && "The approval was taken back before it was used.";
}

function remedy({ intent, state: decided, operation, approved_by, hold, context }, linked) {
  if (context?.erased_at) return null;
  const at = (permission, words) => {
    if (!may(permission)) return `An owner can ${words}.`;
    const place = linked ? h("a", { href: links.intent(intent) }, "the intent's page") : "this page";
    return [`You can ${words} on `, place, "."];
  };
  const state = operation?.state ?? "not_committed";
  if (state === "not_committed")
    return approved_by && hold !== null && ["The other work was not stopped. ", at("cancel", "stop it")];
  if (state === "compensated") return null;
  if (operation.undoable) return at("undo", "undo it");
  const stop = decided !== "void" && at("cancel", "stop the rest of the work");
  return [LANDED.includes(state) && "Rescind has no way to undo it. ", stop];
}

function decision({ state, decided_by, decided_at, note, answer, approved_by }, sent) {
  const words = answer ?? note;
  return [
    approved_by && ["Approved by ", text(approved_by), ". "],
    h("strong", sentence(state)),
    [" by ", text(decided_by), " at ", moment(decided_at)],
    sent && !sent.late && sent.at === decided_at && ", from this page",
    words ? [": ", h("q", text(words))] : ".",
  ];
}

function lapse({ state, version, note, decided_by, context }) {
  const fence = context?.last_revocation;
  const since = state === "void" &&
    fence?.version > version && [` ${revocationName(fence)}`, scoped(fence.scope), attribution(fence)];
  // An expired approval still has its reviewer's note, which is not why it lapsed.
  const why = state === "void" && note ? text(rewordCancelled(note)) : "it expired";
  // Of all decisions, just a yes can lapse.
  const given = decided_by && ["Approved by ", text(decided_by), ". "];
  return [given, h("strong", "No longer open: "), why, ".", since];
}
