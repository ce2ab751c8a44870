// What an intent has written to the world, or may have.

import { inspect, resolve } from "../dialogs/operation.js";
import { h, text } from "../dom.js";
import { count, moment } from "../format.js";
import { OPERATIONS, REMEDIES, stateOf, wouldRefuse } from "../labels.js";
import { badge, button, card, code, empty, loading, muted, notice, row, scoped, table } from "../parts.js";
import { may } from "../session.js";

const ROWS = 10;
const NAMED = 5;

/** A few operations in a line, each with its state. */
export function named(entries) {
  const one = (op) => [text(op.effect, "who"), " ", code(op.key), " ", badge(OPERATIONS, stateOf(op))];
  const shown = entries.slice(0, NAMED).map((op, n) => [n > 0 && ", ", one(op)]);
  return [shown, entries.length > NAMED && " and more"];
}

/** A notice of the writes that a change of plan leaves as they are. */
export function standing(entries, lead) {
  const own = entries.filter(({ undoes }) => !undoes);
  return own.length > 0 && notice("info", h("strong", lead), h("div", named(own)));
}

/** @param {Page} page @param {IntentModel} model */
export function operations(page, model, entries, { brief = false } = {}) {
  const line = (op) => {
    const name = [text(op.effect, "who"), " ", code(op.key)];
    const open = button(name, () => inspect(page, model, op.key), { kind: "link", key: "open" });
    const resolver = () => button("Resolve…", () => resolve(page, model.id, op), { off: page.whyDisabled });
    const awaited = op.waiting_for && `waiting for ${op.waiting_for}`;
    const evidence = op.failed ? op.detail : op.evidence;
    const straddled = op.open_when_revoked && !op.would_refuse && !model.intent?.observe_only;
    const notes = [straddled && "open at the fence", evidence, awaited].filter(Boolean);
    const waived = op.would_refuse && h("div.waived", "Not fenced; ", wouldRefuse(op));
    const setback = model.outstanding.setbacks?.find(({ key, undo }) => undo && key === op.key);
    const undoing = setback && [" ", badge(REMEDIES, setback.in_doubt ? "in_doubt" : "failed")];
    const state = [
      badge(OPERATIONS, stateOf(op)),
      undoing,
      op.needs_person && may("resolve") && [" ", resolver()],
    ];
    const cells = [[open, muted(scoped(op.scope)), waived], state, text(op.target), op.reversibility];
    return row(
      op.key,
      ...cells,
      brief ? moment(op.admitted_at) : h("span.muted.clamp.two", text(notes.join(" · "))),
    );
  };
  const columns = ["Operation", "State", "Target", "Reversibility", brief ? "Admitted" : "Evidence"];
  return table(columns, entries.map(line), "operations");
}

/** @param {Page} page @param {IntentModel} model */
export function writes(page, model) {
  /** @type {Json | null} */
  let listed = null;
  const pager = model.paged("writes", async (cursor) => {
    listed = await model.get("/operations", { limit: ROWS, cursor });
  });

  return () => {
    if (!listed) return card("Writes so far", null, loading());
    const total = model.progress?.write_count;
    const pageButtons = pager.view(listed.cursor);
    return card(
      "Writes so far",
      total > 0 && muted(`${count(total, "operation")} changed the world, or may have`),
      listed.items.length
        ? operations(page, model, listed.items, { brief: true })
        : empty(model.lostData ? "No operation is on record." : "No operation has been admitted."),
      pageButtons && h("footer", pageButtons),
    );
  };
}
