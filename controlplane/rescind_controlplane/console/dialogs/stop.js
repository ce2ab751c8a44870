// Stopping or pausing one intent. Neither waits for the preview, or for the view to be live.

import { get, messageOf, path } from "../api.js";
import { Dialog } from "../dialog.js";
import { h, text } from "../dom.js";
import { field, input, loading, notice } from "../parts.js";
import { impactFigures } from "./impact.js";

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
  let version = model.intent?.version;
  /** @type {{asked?: string, impact?: Json, error?: unknown}} */
  let preview = {};
  const dialog = new Dialog(page, {
    onDone: model.showLatest,
    // The refusal names the newer version, so that a second press works even from a stale view.
    onRefused: ({ problem }) => (version = problem?.current_version ?? version),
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
    if (preview.asked !== dialog.value("scope")) return loading("Counting what this would touch…");
    if (preview.error)
      return notice("warn", "The impact is not known: ", text(messageOf(preview.error)), ".");
    const idle = preview.asked && !model.scopes().has(preview.asked);
    return [
      impactFigures(preview.impact),
      idle && notice("warn", "This page has seen no work in that scope. Check its spelling."),
    ];
  }

  function act() {
    const body = { scope: dialog.value("scope"), reason: dialog.value("reason") };
    // Each message makes a version, and none of them is a reason to spare a conversation.
    const guarded = action === "cancel" && !model.conversation;
    dialog.change.send(path`/intents/${model.id}/${action}`, body, guarded && { version });
  }

  const whole = () => model.conversation && !dialog.value("scope");
  const cancelsAll = () => whole() && action === "cancel";
  const subject = () =>
    whole() ? "the whole conversation" : `${dialog.value("scope") ? "part of " : ""}this intent`;
  const scopes = [...model.scopes()];
  dialog.show(() => ({
    title: `${cancelsAll() ? "Cancel" : verb} ${subject()}?`,
    body: [
      h("p.subject.clamp", text((!model.conversation && model.intent?.objective) || model.id)),
      h("div.preview", impact()),
      h("p.muted", model.intent?.observe_only ? NOT_FENCED : cancelsAll() ? OF_CONVERSATION : meaning),
      field("Reason", input("reason", { autofocus: true }), "goes on the receipt"),
      field(
        "Scope",
        input("scope", { value: scope, list: "scopes", oninput: () => reload() }),
        "empty for all",
      ),
      h(
        "datalist",
        { id: "scopes" },
        scopes.map((value) => h("option", { value })),
      ),
    ],
    confirm: { label: cancelsAll() ? "Cancel conversation" : verb, kind, act },
  }));
  const reload = page.watch(loadPreview, 2000, { signal, overdue: 0 });
}
