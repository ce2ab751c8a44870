// The details of one operation, and the dialog in which a person records how it ended.

import { get, parse, path } from "../api.js";
import { Dialog } from "../dialog.js";
import { h, text } from "../dom.js";
import { moment } from "../format.js";
import { OPERATIONS, stateOf, wouldRefuse } from "../labels.js";
import { badge, button, code, facts, field, input, json, loading, muted, scoped } from "../parts.js";
import { may } from "../session.js";
import { explanation } from "./explanation.js";

const FINDINGS = [
  ["committed", "It took effect"],
  ["not_committed", "It did not, and never will"],
  ["partial", "Part of it was applied"],
  ["compensated", "It did, and has been undone"],
];

/** Keeps an operation's details current for as long as the dialog is open. */
function watched(dialog, intent, key) {
  const { page, signal } = dialog;
  /** @type {{now: Json | null}} */
  const seen = { now: null };
  const read = async () => (seen.now = await get(path`/intents/${intent}/operations/${key}`, {}, { signal }));
  page.watch(read, 700, { signal });
  return seen;
}

function details(op, erased = false) {
  if (!op) return loading();
  return facts([
    ["State", [badge(OPERATIONS, stateOf(op)), op.evidence && ` ${op.evidence}`]],
    ["Not fenced", op.would_refuse && `It was observe-only, and ${wouldRefuse(op)}.`],
    ["Effect", [text(op.effect), " on ", text(op.target), ` (${op.reversibility})`]],
    [
      "Admitted",
      [moment(op.admitted_at), `, attempt ${op.attempt}, version ${op.version}`, scoped(op.scope)],
    ],
    ["Idempotency key", code(op.idempotency_key)],
    ["Arguments", erased ? muted("Erased") : op.arguments && json(op.arguments)],
    ["Result", op.result !== null && (erased ? muted("Erased") : json(op.result))],
    ["Target before", op.state_before && code(op.state_before)],
    ["Target after", op.state_after && code(op.state_after)],
    ["Undoes", op.undoes && code(op.undoes)],
    [op.failed ? "Error" : "Detail", op.detail && text(op.detail)],
    ["Note", op.failed && "It may have taken effect in part before it failed."],
    ["Waiting for", op.waiting_for && text(op.waiting_for)],
  ]);
}

/** @param {Page} page @param {IntentModel} model */
export function inspect(page, model, key) {
  const dialog = new Dialog(page);
  const seen = watched(dialog, model.id, key);
  const explained = explanation(dialog, model, key);
  const go = () => {
    dialog.close();
    resolve(page, model.id, seen.now);
  };
  dialog.show(() => ({
    title: ["Operation ", code(key)],
    wide: true,
    body: h("div.halves", h("div", details(seen.now, model.erased)), explained()),
    extra: seen.now?.needs_person && may("resolve") && button("Resolve…", go, { off: page.whyDisabled }),
  }));
}

/** @param {Page} page */
export function resolve(page, intent, operation) {
  const { key, attempt } = operation;
  let second = false;
  // A finding that agrees with an earlier one is accepted, and changes nothing. A long reason is cut short.
  const onDone = (answer) => {
    const [recorded, typed] = [answer.detail, dialog.value("reason")].map((it) => it.slice(0, 400));
    second = answer.evidence !== "attested" || recorded !== typed;
    if (!second) dialog.close();
  };
  const dialog = new Dialog(page, { stay: true, onDone });
  const seen = watched(dialog, intent, key);
  const committed = () => dialog.value("state") === "committed";

  function result() {
    try {
      return { result: parse((committed() && dialog.value("result")) || "null") };
    } catch {
      return null;
    }
  }

  function whyDisabled() {
    if (second) return "Too late: the same outcome had already been recorded, so yours changed nothing.";
    if (!seen.now) return true;
    if (seen.now.attempt !== attempt) return `There has been another attempt since attempt ${attempt}.`;
    if (!seen.now.needs_person) return "It no longer needs a person.";
    return result() ? page.whyDisabled : "The result is not JSON. Put text in double quotes.";
  }

  function act() {
    const body = { state: dialog.value("state"), reason: dialog.value("reason"), attempt, ...result() };
    dialog.change.send(path`/intents/${intent}/operations/${key}/resolve`, body);
  }

  const choice = (/** @type {string[]} */ [value, words]) =>
    h("label.choice", input("state", { type: "radio", value, required: true }), words);
  dialog.show(() => ({
    title: ["Resolve ", code(key)],
    body: [
      h("p", "Look at the target yourself, then record what you found. This cannot be taken back."),
      details(seen.now),
      h("div.choices", { role: "radiogroup", "aria-label": "What you found" }, FINDINGS.map(choice)),
      field("What you checked", input("reason", { required: true })),
      committed() && field("Result", input("result"), "optional JSON, given to a retry of the same key"),
    ],
    confirm: { label: "Record finding", off: whyDisabled(), act },
  }));
}
