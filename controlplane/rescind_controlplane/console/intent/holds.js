// The stops and pauses that are in force over an intent: its own, its groups' and its tenant's, and holds.

import { path } from "../api.js";
import { reopen, resume } from "../dialogs/resume.js";
import { h, text } from "../dom.js";
import { moment, spaced } from "../format.js";
import { heldNotice } from "../holds.js";
import { icon } from "../icons.js";
import { fenceName, holdName, SUSPENSIONS } from "../labels.js";
import { attribution, button, notice } from "../parts.js";
import { links } from "../router.js";
import { may } from "../session.js";
import { inScope, overlap, sameStop } from "./scopes.js";

const HOLDS = 10;
const HELD = 3;

export const ends = (hold) => !SUSPENSIONS.includes(hold.kind);

/**
 * What is in force, apart from the end of the whole intent, which the receipt tells.
 * @param {Page} page @param {IntentModel} model
 */
export function holds(page, model) {
  const shown = model.loaded.holds.filter((hold) => hold.scope || !ends(hold) || hold.remainder);
  const line = (hold) =>
    h(
      "div.notice.hold",
      { key: `${hold.epoch} ${hold.group}`, class: ends(hold) && !hold.scope_unused ? "plain" : "warn" },
      icon(ends(hold) ? "stop" : "pause"),
      h("div", h("strong", fenceName(hold.kind)), inScope(hold.scope), attribution(hold), terms(hold)),
      holdAction(page, model, hold),
    );
  const rest = shown.length - HOLDS;
  const idle = model.loaded.holds.find((hold) => hold.idle);
  const wakes = `. A later message ${model.erased ? "goes on in a new intent" : "reopens the conversation"}.`;
  return [
    idle && notice("plain", "Idle since ", moment(idle.at), wakes),
    shown.slice(0, HOLDS).map(line),
    rest > 0 && h("p.muted", `And ${rest} more, marked in the scope tree.`),
    held(model),
  ];
}

/** Nobody knows what the work will call next, so each is shown for as long as it can call anything. */
function held({ held: fences, loaded, outstanding }) {
  const ended = loaded.holds.some((hold) => ends(hold) && !hold.scope && !hold.idle);
  if (loaded.observe_only || (ended && !outstanding.pending_undos)) return null;
  const meaning = { effect: "No intent can perform it", label: "No worker that has it can act" };
  return [
    fences.slice(0, HELD).map((it) => heldNotice(it, meaning[it.selector.kind], " until that is released.")),
    fences.length > HELD && h("p", h("a", { href: links.groups }, "More holds")),
  ];
}

function terms({ until, remainder, scope_unused }) {
  return [
    until && [" · until ", moment(until)],
    remainder?.blocker && ` · on ${spaced(remainder.blocker)}`,
    remainder?.needs && [" · needs ", text(remainder.needs)],
    remainder?.owner && [" from ", text(remainder.owner)],
    scope_unused && " · nothing matched that scope",
  ];
}

/** @param {Page} page @param {IntentModel} model */
function holdAction(page, model, hold) {
  if (!ends(hold) && hold.group === "") return h("a", { href: links.tenant }, "Paused with the tenant");
  if (!ends(hold) && hold.group)
    return h("a", { href: links.group(hold.group) }, "Paused with ", text(hold.group));
  if (model.erased) return null;
  // Nothing beneath an ending can be lifted until that is reopened.
  const above = (it) => ends(it) && !it.idle && it.scope.length < hold.scope.length;
  if (othersOver(model, hold).some(above)) return null;
  const off = page.whyDisabled;
  if (ends(hold))
    return hold.scope && may("reopen") && button("Reopen…", () => reopening(page, model, hold), { off });
  const lifting = {
    hold,
    where: path`/intents/${model.id}/resume`,
    body: { scope: hold.scope, pause: hold.epoch },
    stillThere: () => model.loaded.holds.some((it) => sameStop(it, hold)),
    remaining: () => remaining(model, hold),
    onDone: model.refresh,
  };
  return may("resume") && button("Resume…", () => resume(page, lifting), { shape: "play", off });
}

/** @param {Page} page @param {IntentModel} model */
export const reopening = (page, model, hold) => reopen(page, model, hold, () => remaining(model, hold));

/** @param {IntentModel} model */
const othersOver = (model, hold) =>
  model.loaded.holds.filter((it) => !it.idle && !sameStop(it, hold) && overlap(it.scope, hold.scope));

/**
 * What would still keep the work out if this hold were lifted.
 * @param {IntentModel} model
 */
function remaining(model, hold) {
  const others = othersOver(model, hold);
  if (!others.length) return null;
  const all = others.some((it) => it.scope.length <= hold.scope.length);
  const line = (it) => h("li", holdName(it), inScope(it.scope), attribution(it));
  return notice(
    "warn",
    h("strong", all ? "The work will not go on yet." : "Part of the work will not go on yet."),
    " Still in force:",
    h("ul", others.slice(0, HOLDS).map(line)),
  );
}
