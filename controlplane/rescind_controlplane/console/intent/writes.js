// What an intent has written to the world, or may have.

import { inspect, resolve } from "../dialogs/operation.js";
import { h, text } from "../dom.js";
import { count, moment } from "../format.js";
import { OPERATIONS, stateOf, wouldRefuse } from "../labels.js";
import { badge, button, card, code, empty, loading, muted, Pager, row, scoped, table } from "../parts.js";
import { may } from "../session.js";

const ROWS = 10;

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
    const state = [badge(OPERATIONS, stateOf(op)), op.needs_person && may("resolve") && [" ", resolver()]];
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
  const pager = new Pager(model.refresh);
  model.watch(async () => (listed = await model.get("/operations", { limit: ROWS, cursor: pager.cursor })));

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
