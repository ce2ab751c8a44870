// Amending an intent. What is confirmed is exactly what was previewed, against the same version.

import { messageOf, path, post } from "../api.js";
import { Dialog } from "../dialog.js";
import { h, text } from "../dom.js";
import { count, spaced } from "../format.js";
import { differences } from "../intent/versions.js";
import { RELATIONS } from "../labels.js";
import { button, empty, facts, field, input, loading, muted, notice } from "../parts.js";
import { editor, edits } from "./amend-form.js";
import { impactFigures } from "./impact.js";

const NAMED = 5;

/** @param {Page} page @param {IntentModel} model */
export function amend(page, model) {
  // The form stays as it was opened, so the patch holds this person's edits and reverts nobody else's.
  const base = model.loaded;
  const dialog = new Dialog(page, { onDone: model.showLatest, onRefused: model.refresh });
  /** @type {{of?: Json, forecast?: Json, error?: string}} */
  let preview = {};

  function draft() {
    try {
      return { scope: dialog.value("scope"), changes: edits(base, dialog) };
    } catch (error) {
      return { mistake: messageOf(error) };
    }
  }

  async function loadPreview() {
    const of = draft();
    /** @type {typeof preview} */
    const mine = { of };
    preview = mine;
    page.draw();
    try {
      if (of.mistake) throw new Error(of.mistake);
      mine.forecast = await post(path`/intents/${model.id}/forecast`, of, { signal: dialog.signal });
    } catch (error) {
      mine.error = messageOf(error);
    }
    page.draw();
  }

  const current = () => JSON.stringify(preview.of) === JSON.stringify(draft());
  const outdated = () => preview.forecast?.difference.old_version < model.loaded.version;
  const ready = () => current() && preview.forecast && !outdated();

  function shown() {
    if (!current()) return empty("Preview the amendment to see what it would stop, keep and void.");
    if (preview.error) return notice("bad", text(preview.error));
    if (!preview.forecast) return loading();
    if (!outdated()) return forecast(preview.forecast);
    const { version, actor } = model.loaded;
    return notice("warn", text(actor), ` has made version ${version} since this preview. Preview it again.`);
  }

  function act() {
    const body = { ...preview.of, reason: dialog.value("reason") };
    const version = preview.forecast?.difference.old_version;
    dialog.change.send(path`/intents/${model.id}/amend`, body, { version });
  }

  dialog.show(() => ({
    title: "Amend this intent",
    wide: true,
    body: h(
      "div.halves",
      h(
        "div.stack",
        editor(base),
        h(
          "div.pair",
          field("Scope", input("scope"), "to fence; empty for all"),
          field("Reason", input("reason")),
        ),
      ),
      h("section.stack.forecast", { "aria-label": "Preview", "aria-live": "polite" }, shown()),
    ),
    extra: button("Preview", loadPreview, { kind: !ready() && "primary" }),
    confirm: { label: "Amend", off: page.whyDisabled || !ready(), act },
  }));
}

/** @param {Json} forecast */
function forecast({ difference, impact, artifacts, kept, not_kept, lapsing }) {
  const { old_version, new_version, relation, guidance, changes } = difference;
  const reusable = artifacts.reusable ?? 0;
  const lost = Object.values(artifacts).reduce((sum, n) => sum + n, 0) - reusable;
  const some = (items, total, noun, show) => [
    count(total, noun),
    h(
      "ul",
      items.slice(0, NAMED).map((item) => h("li", h("span.clamp", show(item)))),
    ),
  ];
  return [
    h(
      "h3",
      `Version ${old_version} to ${new_version} `,
      muted(`${RELATIONS[relation]}; ${spaced(guidance)}`),
    ),
    differences(changes),
    impactFigures(impact),
    facts([
      ["Kept", some(kept, reusable, "artifact", (it) => text(it.name))],
      ["Not kept", some(not_kept, lost, "artifact", (it) => [text(it.name), muted(" ", text(it.why))])],
      ["Voided", some(lapsing, lapsing.length, "request", (it) => [`${it.kind}: `, text(it.text)])],
    ]),
  ];
}
