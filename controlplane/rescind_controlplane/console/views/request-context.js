// What stands around a request: the objective that it acts under, what changes, and the pauses over it.

import { h, text } from "../dom.js";
import { count, moment, sentence } from "../format.js";
import { heldNotice } from "../holds.js";
import { MODES } from "../labels.js";
import { attribution, badge, code, intentLink, muted, notice, scoped, value } from "../parts.js";

const OBSERVED = "That does not stop observe-only work.";
const HELD = "If this is approved, it does not run during the hold, and can run as soon as that is released.";

/** The line that says which intent a card is about. */
export const about = (id, ...more) => h("div.context", intentLink(id), more);

export const objective = (words) => h("div.long", { tabindex: 0 }, text(words));

export const erasedNotice = (at) =>
  at && notice("plain", h("strong", "Erased"), " at ", moment(at), ". Its words and values are gone.");

export const missingNotice = ({ message }) =>
  notice("warn", h("strong", "It can no longer be read: "), text(message), ".");

/** Each part that changes, with its old value beside its new one. */
export function oldAndNew(changes, omitted, old, fresh) {
  const side = (tag, label, it) =>
    h(tag, h("div", h("small", label), h("div", it === null ? "Not set" : value(it))));
  const name = (part) =>
    part.includes(".") ? ["Parameter ", code(part.slice(part.indexOf(".") + 1))] : sentence(part);
  const change = ({ part, before, after }) =>
    h("li", muted(name(part)), h("div.sides", side("del", old, before), side("ins", fresh, after)));
  return h(
    "ul.changes",
    changes.map(change),
    omitted > 0 && h("li", `And ${count(omitted, "more change")}.`),
  );
}

/** The control plane reads the context with the request, so it is as fresh as the buttons beside it. */
export function surroundings(request, linked) {
  const { context, intent, state } = request;
  const observed = context?.observe_only && badge(MODES, "observed");
  const live = state === "open" || (state === "approved" && !request.operation);
  return [
    linked && about(intent, observed),
    erasedNotice(context?.erased_at),
    context && !context.erased_at && amendment(request, live),
    live && context?.pauses?.map((hold) => pause(hold, context)),
    live && context?.effect_holds?.map((fence) => heldNotice(fence, context.observe_only ? OBSERVED : HELD)),
  ];
}

function amendment({ kind, version, context, aftermath }, live) {
  const { latest_version: latest, amended = [], omitted } = context;
  if (kind === "proposal" || latest === version) return null;
  const now = `The intent has changed, and is now at version ${latest}. `;
  const why = aftermath ? "A clean-up or an undo outlives its version" : "The change was to another scope";
  return notice(
    live ? "warn" : "plain",
    h("p", h("strong", now), live && `${why}, so this still acts under version ${version}.`),
    amended.length > 0 && oldAndNew(amended, omitted, `Version ${version}`, `Version ${latest}`),
  );
}

function pause(hold, { observe_only }) {
  const { kind, group, scope } = hold;
  const own = ["The work", scoped(scope)];
  const subject = group === null ? own : group ? ["The group ", text(group)] : "The whole tenant";
  const lasts = observe_only
    ? OBSERVED
    : "Whatever is decided here, the work does not go on until that is lifted.";
  return notice("warn", h("strong", subject, ` is ${kind}`), attribution(hold), ". ", lasts);
}
