// What is in doubt or needs a person anywhere in the intent. It leads the page, whichever receipt is shown.

import { inspect } from "../dialogs/operation.js";
import { undo } from "../dialogs/undo.js";
import { h, text } from "../dom.js";
import { count, number } from "../format.js";
import { icon } from "../icons.js";
import { OBSERVE_ONLY, rewordCancelled } from "../labels.js";
import { button, code, muted, notice } from "../parts.js";
import { may } from "../session.js";

const NAMED = 5;

/** @param {Page} page @param {IntentModel} model */
const opener = (page, model, key, label) =>
  button(label, () => inspect(page, model, key), { kind: "link", key });

/** @param {Json} outstanding */
function setbackHeadline({ setbacks, more_setbacks }) {
  const about = (undo, noun) => {
    const alike = setbacks.filter((it) => it.undo === undo);
    const unknown = alike.filter((it) => it.in_doubt).length;
    const failed = alike.length - unknown;
    return [
      failed && `${count(failed, noun)} failed`,
      unknown && `${count(unknown, noun)} may not have worked`,
    ];
  };
  const words = [...about(true, "undo"), ...about(false, "clean-up")].filter(Boolean).join(", and ");
  return more_setbacks ? `At least ${words}` : words;
}

/**
 * Undos and clean-ups that failed, or whose outcome is not known.
 * @param {Page} page @param {IntentModel} model
 */
export function setbackCard(page, model) {
  const { setbacks = [] } = model.outstanding;
  if (!setbacks.length) return null;
  const line = ({ key, effect, undo, in_doubt, by, detail }) => {
    const fate = undo
      ? ` took effect, and ${in_doubt ? "whether it was undone is not known" : "has not been undone"}`
      : ` ${in_doubt ? "may or may not have been" : "was not"} carried out`;
    const name = undo ? opener(page, model, key, [text(effect, "who"), " ", code(key)]) : text(effect, "who");
    const why = detail && [": ", text(by ? detail : rewordCancelled(detail))];
    return h("li", { key }, name, fate, why, ". ", by && opener(page, model, by, "See the attempt"));
  };
  const failed = setbacks.filter((it) => it.undo && !it.in_doubt).map(({ key }) => key);
  const again = may("undo") && !model.erased && failed.length > 0;
  const said = h(
    "div",
    h("div", { role: "alert" }, h("h2", setbackHeadline(model.outstanding))),
    h("ul", setbacks.slice(0, NAMED).map(line)),
    setbacks.length > NAMED && muted(`And ${number(setbacks.length - NAMED)} more.`),
    again && button("Try the undo again…", () => undo(page, model, failed), { off: page.whyDisabled }),
  );
  const outcome = h("div.outcome.bad", icon("alert"), said);
  return h("section.card.setbacks", { "aria-label": "What went wrong" }, outcome);
}

/** @param {Page} page @param {IntentModel} model */
export function doubtNotices(page, model) {
  const { unsettled, needs_person, not_found, pending_undos, blocked_runs, operations } = model.outstanding;
  const whole = model.conversation ? "conversation" : "intent";
  const named = (missing) =>
    operations
      .filter(({ state }) => (state === "not_found") === missing)
      .slice(0, NAMED)
      .map(({ key }) => [" ", opener(page, model, key, code(key))]);
  const person = needs_person > 0 && ` A person must settle ${number(needs_person)}.`;
  const lines = [
    unsettled > 0 && [
      h("strong", `Not settled: ${count(unsettled, "operation")} of this ${whole} may have taken effect.`),
      person,
      named(false),
    ],
    not_found > 0 && [
      h("strong", `Not certain: ${count(not_found, "operation")} could still land.`),
      " The target did not have it when it was asked.",
      named(true),
    ],
    blocked_runs > 0 && h("strong", `${count(blocked_runs, "run")} will not stop.`),
    pending_undos > 0 && h("strong", `Not undone yet: ${count(pending_undos, "undo")} still to finish.`),
  ].filter(Boolean);
  const tone = needs_person || blocked_runs ? "bad" : "warn";
  const items = lines.map((line) => h("li", line));
  return [lines.length > 0 && notice(tone, h("ul.doubts", items)), beyondReceipt(model)];
}

/** These ask for nobody, so they are told only where a receipt that lacks them could pass for the whole. */
function beyondReceipt({ receipt, outstanding, conversation }) {
  if (!receipt) return null;
  const { failed = 0, unfenced = [] } = outstanding;
  const outside = unfenced.filter((name) => name !== OBSERVE_ONLY && !receipt.unfenced.includes(name));
  const reasons = [
    failed > receipt.failed && `${count(failed, "call")} failed, and may have taken effect in part`,
    outside.length > 0 && "what was done outside the gate is not known",
  ].filter(Boolean);
  const whole = conversation ? "conversation" : "intent";
  return reasons.length > 0 && notice("plain", `In this ${whole} as a whole, ${reasons.join("; ")}.`);
}
