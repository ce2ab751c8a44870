// Resuming paused work, and reopening work that has ended.

import { path } from "../api.js";
import { Dialog } from "../dialog.js";
import { h, text } from "../dom.js";
import { fenceName } from "../labels.js";
import { attribution, field, input, notice, scoped } from "../parts.js";

/**
 * `stillThere` says whether the hold is in force; `body` names it, so that no later one is lifted.
 * @param {Page} page
 */
export function resume(page, { hold, where, body, stillThere, onDone }) {
  const dialog = new Dialog(page, { onDone });
  const act = () => dialog.change.send(where, { ...body, reason: dialog.value("reason") });
  dialog.show(() => ({
    title: "Resume the work?",
    body: [
      h("p", "This lifts the ", fenceName(hold.kind).toLowerCase(), scoped(hold.scope), attribution(hold)),
      field("Reason", input("reason", { autofocus: true })),
    ],
    confirm: {
      label: "Resume",
      off: stillThere() ? page.whyDisabled : "It has been lifted or replaced.",
      act,
    },
  }));
}

/** @param {Page} page @param {IntentModel} model */
export function reopen(page, model, hold) {
  const { version, objective } = model.loaded;
  const dialog = new Dialog(page, { onDone: model.showLatest });
  const moved = () =>
    model.loaded.version !== version && "The intent has changed. Close this and look again.";

  function act() {
    const body = { scope: hold.scope, reason: dialog.value("reason") };
    if (dialog.value("objective")) body.objective = dialog.value("objective");
    if (dialog.value("deadline")) body.deadline = new Date(`${dialog.value("deadline")}Z`).toISOString();
    dialog.change.send(path`/intents/${model.id}/reopen`, body, { version });
  }

  dialog.show(() => ({
    title: ["Reopen the work", scoped(hold.scope), "?"],
    body: [
      h("p.subject.clamp", text(objective)),
      h("p.muted", `This makes version ${version + 1}, under which new work is admitted.`),
      model.receipt?.settled === false &&
        notice("warn", "Some operations have not settled, and may still land."),
      field("Reason", input("reason", { autofocus: true })),
      field("New objective", input("objective"), "empty to keep it"),
      field("New deadline", input("deadline", { type: "datetime-local" }), "UTC, optional"),
    ],
    confirm: { label: "Reopen", off: moved() || page.whyDisabled, act },
  }));
}
