// Undoing what an intent did: a dry run, then the request, then how it is going.

import { hasStatus, path, post } from "../api.js";
import { Dialog } from "../dialog.js";
import { h, text } from "../dom.js";
import { count, number } from "../format.js";
import { REMEDIES } from "../labels.js";
import { badge, code, field, input, loading, muted, notice, table } from "../parts.js";
import { ScopeField } from "./scope-field.js";

const ROWS = 50;
const UNDONE = ["reversed", "compensated"];
const ASKABLE = ["offered", "failed"];

/**
 * With `keys`, it is about those operations alone, whose undo has failed.
 * @param {Page} page @param {IntentModel} model @param {string[]} [keys]
 */
export function undo(page, model, keys) {
  const where = path`/intents/${model.id}/undo`;
  let asked = false;
  /** @type {{scope?: string, sequence?: number, report?: Json, error?: Error}} */
  let seen = {};
  const onDone = (report) => {
    asked = true;
    seen = { scope: dialog.value("scope"), report };
  };
  const dialog = new Dialog(page, { stay: true, onDone });
  const { signal } = dialog;
  const scopeField = new ScopeField(dialog, model, { onChange: () => reload() });
  const current = () => (seen.scope === dialog.value("scope") ? seen : {});

  async function loadPreview() {
    const [scope, wasAsked] = [dialog.value("scope"), asked];
    // A dry run reads the whole history, so it is repeated only when that has grown.
    const { sequence } = model.history;
    if (current().sequence === sequence) return;
    try {
      const report = await post(where, { scope, keys, dry_run: true }, { signal });
      if (wasAsked === asked) seen = { scope, sequence, report };
    } catch (error) {
      if (!hasStatus(error, 422)) throw error;
      seen = { scope, sequence, error };
    }
  }

  function act() {
    // What was admitted after the preview is not what the person agreed to.
    const previewed = { scope: seen.scope, keys, as_of: seen.report?.as_of };
    dialog.change.send(where, { ...previewed, reason: dialog.value("reason") });
  }

  dialog.show(() => {
    const { report, error } = current();
    const n = report?.operations.filter(({ remedy }) => ASKABLE.includes(remedy)).length ?? 0;
    const later = report?.operations.some(({ remedy }) => remedy === "unsettled");
    const label = n ? `Undo ${count(n, "operation")}` : "Undo";
    const all = `Undo what ${model.conversation ? "all of its turns" : "this intent"} did?`;
    return {
      title: asked ? progress(report) : keys ? "Try the undo again?" : all,
      body: [
        h(
          "p.muted",
          asked
            ? !report?.finished && "It goes on if you close this."
            : "Nothing changes until you press Undo.",
        ),
        h("div.preview", error ? notice("bad", text(error.message)) : report ? remedies(report) : loading()),
        field("Reason", input("reason", { autofocus: true, readonly: asked })),
        !keys && h("fieldset", { disabled: asked }, scopeField.view()),
      ],
      confirm: asked ? undefined : { label, kind: "danger", off: page.whyDisabled || !(n || later), act },
    };
  });
  const reload = page.watch(loadPreview, 700, { signal, overdue: 0 });
  if (!keys) scopeField.watch();
}

/** An undo that has nothing left to try has not always undone anything. */
function progress(report) {
  if (report?.operations.some(({ remedy }) => remedy === "failed")) return "An undo failed, or may have";
  if (!report?.finished) return "The undo is under way";
  const stands = report.operations.some(({ remedy }) => !UNDONE.includes(remedy));
  return `The undo has finished${stands ? ", and not everything was undone" : ""}`;
}

/** @param {Json} report */
function remedies({ summary, operations: all }) {
  // A failure must not be among the rows that are left out.
  const [failed, rest] = [true, false].map((is) => all.filter(({ remedy }) => (remedy === "failed") === is));
  const operations = [...failed, ...rest];
  const line = ({ key, effect, remedy, detail, call_failed }) =>
    h(
      "tr",
      { key },
      h("td", badge(REMEDIES, call_failed ? "call_failed" : remedy)),
      h("td", text(effect, "who"), " ", code(key), detail && h("div.muted", text(detail))),
    );
  return [
    h("p", { role: "status" }, text(summary)),
    operations.length > 0 &&
      table(
        ["Remedy", failed.length ? "Operation" : "Operation, latest first"],
        operations.slice(0, ROWS).map(line),
      ),
    operations.length > ROWS && muted(`And ${number(operations.length - ROWS)} more.`),
  ];
}
