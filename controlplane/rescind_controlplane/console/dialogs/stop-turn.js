// Stopping one turn of a conversation. The request names the turn, so it never reaches the next one.

import { path } from "../api.js";
import { Dialog } from "../dialog.js";
import { h, text } from "../dom.js";
import { field, input, notice } from "../parts.js";
import { NOT_FENCED } from "./stop.js";

/** @param {Page} page @param {IntentModel} model @param {Json} turn */
export function stopTurn(page, model, turn) {
  const dialog = new Dialog(page, { onDone: model.refresh });
  const act = () =>
    dialog.change.send(path`/conversations/${model.id}/stop`, {
      turn: turn.id,
      reason: dialog.value("reason"),
    });
  const meaning = turn.version
    ? "Nothing more is admitted for this turn, and its approvals lapse. Nothing is undone."
    : "This turn is taken out of the queue, or stopped if it has begun by then.";
  dialog.show(() => ({
    title: `Stop turn ${turn.number}?`,
    body: [
      h("p.subject.clamp.two", text(turn.text)),
      (turn.observed ?? model.loaded.observe_only)
        ? notice("bad", h("strong", "Not fenced. "), NOT_FENCED)
        : h("p.muted", meaning),
      h("p.muted", "The conversation can go on, and other turns are not touched."),
      field("Reason", input("reason", { autofocus: true }), "goes on the receipt"),
    ],
    confirm: { label: `Stop turn ${turn.number}`, kind: "danger", act },
  }));
}
