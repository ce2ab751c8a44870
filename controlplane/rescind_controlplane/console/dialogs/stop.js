// Stopping or pausing one intent. Neither waits for the preview, or for the view to be live, and neither
// names a version: whoever presses Stop means whatever the work has become.

import { get, messageOf, path } from "../api.js";
import { Dialog } from "../dialog.js";
import { h, text } from "../dom.js";
import { field, input, notice } from "../parts.js";
import { impactFigures, uncounted } from "./impact.js";
import { ScopeField } from "./scope-field.js";

const ACTIONS = {
  cancel: ["Stop", "danger", "Nothing more is admitted, and waiting tasks are dropped. Nothing is undone."],
  pause: ["Pause", "primary", "Nothing more is admitted until it is resumed. Waiting tasks are kept."],
};

const OF_CONVERSATION =
  "Every turn is stopped, and later messages are refused until it is reopened. Nothing is undone.";
export const NOT_FENCED =
  "This is recorded, but observe-only runs are not stopped and nothing is refused them.";

/** @param {Page} page @param {IntentModel} model */
export function stop(page, model, action, scope = "") {
  const [verb, kind, meaning] = ACTIONS[action];
  const opened = model.intent?.version;
  /** @type {{asked?: string, impact?: Json, error?: unknown}} */
  let preview = {};
  const dialog = new Dialog(page, { onDone: model.showLatest, onRefused: model.refresh });
  const where = new ScopeField(dialog, model, {
    initial: scope,
    anyway: `${verb} it anyway, to keep later work out of it`,
    onChange: () => reload(),
  });
  const { signal } = dialog;

  async function loadPreview() {
    const asked = dialog.value("scope");
    try {
      preview = { asked, impact: await get(path`/intents/${model.id}/impact`, { scope: asked }, { signal }) };
    } catch (error) {
      preview = { asked, error };
    }
  }

  function impact() {
    if (preview.asked !== dialog.value("scope")) return uncounted();
    if (preview.error)
      return notice("warn", "The impact is not known: ", text(messageOf(preview.error)), ".");
    return impactFigures(preview.impact);
  }

  function moved() {
    const { intent, conversation } = model;
    if (!opened || !intent || intent.version === opened || conversation) return null;
    return notice("info", text(intent.actor), ` has made version ${intent.version} since this was opened.`);
  }

  async function act() {
    if (where.value && !(await where.accepted())) return;
    const body = { scope: where.value, reason: dialog.value("reason") };
    dialog.change.send(path`/intents/${model.id}/${action}`, body);
  }

  const whole = () => model.conversation && !dialog.value("scope");
  const cancelsAll = () => whole() && action === "cancel";
  const subject = () =>
    whole() ? "the whole conversation" : `${dialog.value("scope") ? "part of " : ""}this intent`;
  dialog.show(() => ({
    title: `${cancelsAll() ? "Cancel" : verb} ${subject()}?`,
    body: [
      h("p.subject.clamp", text((!model.conversation && model.intent?.objective) || model.id)),
      moved(),
      h("div.preview", impact()),
      h("p.muted", model.intent?.observe_only ? NOT_FENCED : cancelsAll() ? OF_CONVERSATION : meaning),
      field("Reason", input("reason", { autofocus: true }), "goes on the receipt"),
      where.view(),
    ],
    confirm: { label: cancelsAll() ? "Cancel conversation" : verb, kind, off: where.unconfirmed, act },
  }));
  where.watch();
  const reload = page.watch(loadPreview, 2000, { signal, overdue: 0 });
}
