// Stopping or pausing a group or the whole tenant. Its impact is counted page by page.

import { get } from "../api.js";
import { Dialog } from "../dialog.js";
import { h, text } from "../dom.js";
import { count, number } from "../format.js";
import { field, input, meter, notice } from "../parts.js";
import { impactFigures } from "./impact.js";

const CONFIRMATION = "everything";
const ACTIONS = {
  cancel: [
    "Stop",
    "danger",
    "Every intent now in it is fenced, unless observe-only. Each can be reopened, but only one by one.",
  ],
  pause: [
    "Pause",
    "primary",
    "Its work is fenced and new work is kept out, until it is resumed, unless observe-only.",
  ],
};

/**
 * `group` is {where, subject, whole, size, onDone}, and its size is undefined if it could not be read.
 * @param {Page} page
 */
export function stopGroup(page, group, action) {
  const [verb, kind, meaning] = ACTIONS[action];
  const dialog = new Dialog(page, { onDone: group.onDone });
  const mustConfirm = group.whole && action === "cancel";
  const total = { intents: 0, already_ended: 0 };
  let finished = false;
  /** @type {Error | null} */
  let failure = null;

  async function addUp() {
    let cursor = null;
    do {
      const part = await get(`${group.where}/impact`, { cursor }, { signal: dialog.signal });
      for (const [name, n] of part.items.flatMap(Object.entries)) total[name] = (total[name] ?? 0) + n;
      cursor = part.cursor;
      finished = !cursor;
      page.draw();
    } while (cursor);
  }

  function counting() {
    const counted = total.intents + total.already_ended;
    if (failure) return notice("warn", "The count is incomplete: ", text(failure.message), ".");
    if (finished)
      return h("p.muted", `Counted all ${number(counted)}; ${number(total.already_ended)} had ended.`);
    const words = `Counted ${number(counted)} so far, so these figures will grow. You need not wait.`;
    return [meter("Counted", counted, group.size()), h("p.muted", words)];
  }

  const act = () => dialog.change.send(`${group.where}/${action}`, { reason: dialog.value("reason") });
  dialog.show(() => ({
    title: [verb, " ", group.subject(), "?"],
    body: [
      h("p.subject", group.size() === undefined ? "Its size is not known." : count(group.size(), "intent")),
      h("div.preview", impactFigures(total), counting()),
      h("p.muted", meaning),
      field("Reason", input("reason", { autofocus: true }), "goes on every receipt"),
      mustConfirm && field(`Type “${CONFIRMATION}” to confirm`, input("sure")),
    ],
    confirm: {
      label: group.size() ? `${verb} ${count(group.size(), "intent")}` : verb,
      kind,
      off: mustConfirm && dialog.value("sure").trim().toLowerCase() !== CONFIRMATION,
      act,
    },
  }));
  addUp().catch((error) => {
    failure = error;
    page.draw();
  });
}
