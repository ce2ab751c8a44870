// Amending an intent. What is confirmed is exactly what was previewed, against the same version.

import { messageOf, path, post } from "../api.js";
import { Dialog } from "../dialog.js";
import { h, text } from "../dom.js";
import { count, spaced } from "../format.js";
import { covers } from "../intent/scopes.js";
import { differences } from "../intent/versions.js";
import { standing } from "../intent/writes.js";
import { RELATIONS, SUSPENSIONS } from "../labels.js";
import { attribution, button, empty, facts, field, input, loading, muted, notice } from "../parts.js";
import { carryOver, editor, edits } from "./amend-form.js";
import { impactFigures } from "./impact.js";
import { ScopeField } from "./scope-field.js";

const NAMED = 5;

/** @param {Page} page @param {IntentModel} model */
export function amend(page, model) {
  const opened = model.loaded;
  /** What the form has been brought up to. The patch holds this person's edits to it, and nothing else. */
  let base = opened;
  /** @type {{changes: Json[], contested: string[]}} What others have done since the form was opened. */
  let since = { changes: [], contested: [] };
  const dialog = new Dialog(page, { onDone: model.showLatest, onRefused: model.refresh });
  /** @type {{of?: Json, version?: number, forecast?: Json, error?: string}} */
  let preview = {};
  const where = new ScopeField(dialog, model, {
    hint: "to fence; empty for all",
    anyway: "Amend anyway, and stop none of the work under way",
  });

  async function catchUp() {
    const latest = model.loaded;
    if (latest.version === base.version || dialog.change.busy || dialog.change.unknown) return;
    const { changes } = await model.get("/difference", { old: opened.version, new: latest.version });
    if (dialog.signal.aborted || latest.version <= base.version) return;
    const carried = carryOver(base, latest, dialog);
    since = { changes, contested: [...new Set([...since.contested, ...carried.contested])] };
    base = carried.base;
  }

  function overtaken() {
    if (base === opened) return null;
    const both = since.contested.map(spaced).join(", ");
    return h(
      "section.overtaken",
      { "aria-label": "Newer version" },
      notice(
        "warn",
        h("strong", `Version ${base.version} was made while this was open`),
        attribution(base),
        ". What you typed is kept, and the other fields have followed.",
        both && ` You both changed: ${both}. Where they clash, your edit would replace theirs.`,
      ),
      differences(since.changes),
    );
  }

  function draft() {
    try {
      return { scope: dialog.value("scope"), changes: edits(base, dialog) };
    } catch (error) {
      return { mistake: messageOf(error) };
    }
  }

  async function loadPreview() {
    await catchUp().catch(model.refresh);
    const of = draft();
    /** @type {typeof preview} */
    const mine = { of, version: base.version };
    preview = mine;
    page.draw();
    try {
      if (of.mistake) throw new Error(of.mistake);
      mine.forecast = await post(path`/intents/${model.id}/forecast`, of, { signal: dialog.signal });
      if (mine.forecast?.difference.old_version !== base.version) model.refresh();
    } catch (error) {
      mine.error = messageOf(error);
    }
    page.draw();
    // On a phone the preview is below the form.
    queueMicrotask(() => document.querySelector(".forecast")?.scrollIntoView({ block: "nearest" }));
  }

  const current = () => JSON.stringify(preview.of) === JSON.stringify(draft());
  const latest = () => Math.max(model.loaded.version, preview.forecast?.difference.old_version ?? 0);
  const outdated = () => preview.version !== undefined && preview.version !== latest();
  const ready = () => current() && preview.forecast && !outdated();

  function shown() {
    if (outdated()) {
      const { version, actor } = model.loaded;
      const who = version === latest() ? text(actor) : "Someone";
      return notice("warn", who, ` has made version ${latest()} since this preview. Preview it again.`);
    }
    if (!current()) return empty("Preview the amendment to see what it would stop, keep and void.");
    if (preview.error) return notice("bad", text(preview.error));
    if (!preview.forecast) return loading();
    const writes = (model.progress?.writes ?? []).filter(({ scope }) => covers(where.value, scope));
    return forecast(preview.forecast, writes);
  }

  function whyDisabled() {
    const ending = model.loaded.holds.find(
      ({ kind, idle, scope }) => !SUSPENSIONS.includes(kind) && !idle && covers(scope, where.value),
    );
    if (ending) return "The work has ended, and has to be reopened first.";
    return page.whyDisabled || where.unconfirmed || !ready();
  }

  async function act() {
    if (where.value && !((await where.accepted()) && ready())) return;
    const body = { ...preview.of, reason: dialog.value("reason") };
    dialog.change.send(path`/intents/${model.id}/amend`, body, { version: preview.version });
  }

  dialog.show(() => ({
    title: "Amend this intent",
    wide: true,
    body: [
      overtaken(),
      h(
        "div.halves",
        h("div.stack", editor(opened, base.constraints), field("Reason", input("reason")), where.view()),
        h("section.stack.forecast", { "aria-label": "Preview", "aria-live": "polite" }, shown()),
      ),
    ],
    extra: button("Preview", loadPreview, { kind: !ready() && "primary" }),
    confirm: { label: "Amend", off: whyDisabled(), act },
  }));
  where.watch();
  page.watch(catchUp, 200, { signal: dialog.signal, overdue: 0 });
}

/** @param {Json} forecast @param {Json[]} writes */
function forecast({ difference, impact, artifacts, kept, not_kept, lapsing }, writes) {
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
    standing(writes, "An amendment undoes nothing. "),
    impactFigures(impact),
    facts([
      ["Reused", some(kept, reusable, "artifact", (it) => text(it.name))],
      ["Not reused", some(not_kept, lost, "artifact", (it) => [text(it.name), muted(" ", text(it.why))])],
      ["Voided", some(lapsing, lapsing.length, "request", (it) => [`${it.kind}: `, text(it.text)])],
    ]),
  ];
}
