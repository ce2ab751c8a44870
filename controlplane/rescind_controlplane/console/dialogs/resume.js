// Resuming paused work, and reopening work that has ended.

import { path } from "../api.js";
import { Dialog } from "../dialog.js";
import { h, text } from "../dom.js";
import { inScope } from "../intent/scopes.js";
import { fenceName } from "../labels.js";
import { attribution, field, input, notice } from "../parts.js";

/**
 * `stillThere` says whether the hold is in force; `body` names it, so that no later one is lifted.
 * `remaining` gives a notice of the other holds over the same work, if there are any.
 * @param {Page} page
 * @param {{hold: Json, where: string, body: Json, stillThere(): unknown, remaining?(): unknown,
 *   onDone(answer: Json): void}} lifting
 */
export function resume(page, { hold, where, body, stillThere, remaining, onDone }) {
  const dialog = new Dialog(page, { onDone });
  const name = fenceName(hold.kind).toLowerCase();
  const act = () => dialog.change.send(where, { ...body, reason: dialog.value("reason") });
  dialog.show(() => ({
    title: `Lift this ${name}?`,
    body: [
      h("p", "This lifts the ", name, inScope(hold.scope), attribution(hold)),
      remaining?.(),
      field("Reason", input("reason", { autofocus: true })),
    ],
    confirm: {
      label: "Resume",
      off: stillThere() ? page.whyDisabled : "It has been lifted or replaced.",
      act,
    },
  }));
}

/** @param {Page} page @param {IntentModel} model @param {Json} hold @param {() => unknown} remaining */
export function reopen(page, model, hold, remaining) {
  const opened = model.loaded.version;
  const dialog = new Dialog(page, { onDone: model.showLatest, onRefused: model.refresh });
  const seen = () => Number(dialog.value("seen")) || opened;

  function act() {
    const body = { scope: hold.scope, reason: dialog.value("reason") };
    if (dialog.value("objective")) body.objective = dialog.value("objective");
    if (dialog.value("deadline")) body.deadline = new Date(`${dialog.value("deadline")}Z`).toISOString();
    dialog.change.send(path`/intents/${model.id}/reopen`, body, { version: seen() });
  }

  dialog.show(() => {
    const { version, objective, actor, holds } = model.loaded;
    const ended = holds.some(({ scope, kind }) => scope === hold.scope && kind === hold.kind);
    const gone = model.erased ? "Its content has been erased." : !ended && "It has been reopened.";
    const box = input("seen", { type: "checkbox", value: version });
    const moved = [
      notice("warn", text(actor), ` has made version ${version} since this was opened.`),
      !gone && h("label.choice", { key: version }, box, `Go on from version ${version}`),
    ];
    return {
      title: ["Reopen the work", inScope(hold.scope), "?"],
      body: [
        h("p.subject.clamp", text(objective)),
        version !== opened && moved,
        h("p.muted", `This makes version ${version + 1}.`, !remaining() && " New work is admitted under it."),
        !gone && remaining(),
        model.outstanding.unsettled > 0 &&
          notice("warn", "Some operations have not settled, and may still land."),
        field("Reason", input("reason", { autofocus: true })),
        field("New objective", input("objective"), "empty to keep it"),
        field("New deadline", input("deadline", { type: "datetime-local" }), "UTC, optional"),
      ],
      confirm: { label: "Reopen", off: gone || page.whyDisabled || seen() !== version, act },
    };
  });
}
