// Stopping, pausing or resuming a group or the whole tenant. A stop's impact is counted page by page.

import { get } from "../api.js";
import { Dialog } from "../dialog.js";
import { h, text } from "../dom.js";
import { count, number } from "../format.js";
import { pausedNotice } from "../holds.js";
import { attribution, field, input, meter, notice } from "../parts.js";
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
 * `group` is {where, subject, whole, status, unmatched, onDone}. Its status is undefined if it could not be read.
 * @param {Page} page
 */
export function stopGroup(page, group, action) {
  const [verb, kind, meaning] = ACTIONS[action];
  const dialog = new Dialog(page, { onDone: group.onDone });
  const mustConfirm = group.whole && action === "cancel";
  const size = () => group.status()?.intents;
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
    // Both take a meter and one line, so that Stop does not move from under the pointer.
    const words = finished
      ? `Counted all ${number(counted)}; ${number(total.already_ended)} had ended.`
      : `Counted ${number(counted)} so far. No need to wait.`;
    return [finished ? meter("Counted", 1, 1) : meter("Counted", counted, size()), h("p.muted", words)];
  }

  const act = () => dialog.change.send(`${group.where}/${action}`, { reason: dialog.value("reason") });
  dialog.show(() => ({
    title: [verb, " ", group.subject(), "?"],
    body: [
      group.unmatched() ?? [
        h("p.subject", size() === undefined ? "Its size is not known." : count(size(), "intent")),
        h("div.preview", impactFigures(total), counting()),
      ],
      h("p.muted", meaning),
      field("Reason", input("reason", { autofocus: true }), "goes on every receipt"),
      mustConfirm && field(`Type “${CONFIRMATION}” to confirm`, input("sure")),
    ],
    confirm: {
      label: size() ? `${verb} ${count(size(), "intent")}` : `${verb}${size() === 0 ? " anyway" : ""}`,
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

/** Lifts the pause that is in force now, and no later one. @param {Page} page */
export function resumeGroup(page, group) {
  const { pause } = group.status().fence;
  const dialog = new Dialog(page, { onDone: group.onDone });
  const act = () =>
    dialog.change.send(`${group.where}/resume`, { pause: pause.generation, reason: dialog.value("reason") });
  dialog.show(() => {
    const { fence, tenant } = group.status();
    const stands = fence.paused && fence.pause.generation === pause.generation;
    return {
      title: ["Lift the pause of ", group.subject(), "?"],
      body: [
        h("p", "This lifts the pause", attribution(pause)),
        tenant && pausedNotice(tenant),
        h("p.muted", "An intent that is stopped, or is paused by itself or with another group, stays so."),
        field("Reason", input("reason", { autofocus: true })),
      ],
      confirm: { label: "Resume", off: stands ? page.whyDisabled : "It has been lifted or replaced.", act },
    };
  });
}
