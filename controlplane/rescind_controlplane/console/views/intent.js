// One intent: what it is for, what it did, and the means to stop or change it.

import { path } from "../api.js";
import { amend } from "../dialogs/amend.js";
import { reopen, resume } from "../dialogs/resume.js";
import { stop } from "../dialogs/stop.js";
import { undo } from "../dialogs/undo.js";
import { h, text } from "../dom.js";
import { moment, spaced } from "../format.js";
import { icon } from "../icons.js";
import { exporter } from "../intent/export.js";
import { historyCard } from "../intent/history.js";
import { IntentModel } from "../intent/model.js";
import { planCard } from "../intent/plan.js";
import { receiptCard } from "../intent/receipt.js";
import { timeline } from "../intent/timeline.js";
import { tree } from "../intent/tree.js";
import { TurnList } from "../intent/turn-list.js";
import { doubtNotice, turnsCard } from "../intent/turns.js";
import { versions } from "../intent/versions.js";
import { writes } from "../intent/writes.js";
import { fenceName, rewordCancelled, SUSPENSIONS } from "../labels.js";
import {
  attribution,
  button,
  code,
  groupChip,
  heading,
  loading,
  muted,
  notice,
  scoped,
  statusBadges,
} from "../parts.js";
import { links } from "../router.js";
import { may } from "../session.js";
import { requestCard } from "./request.js";

const HOLDS = 10;
const OBSERVED =
  "This work is observe-only. Its calls are recorded, with what would have been refused, but no stop, " +
  "pause or policy applies to its runs.";

/** @param {Page} page */
export function intent(page, { name: id }) {
  page.title = id;
  const model = new IntentModel(page, id);
  const parts = [timeline, writes, tree, versions].map((part) => part(page, model));
  const [timelineCard, writesCard, treeCard, versionCards] = parts;
  const exporting = exporter(page, model);
  const turns = new TurnList(page, model);

  return () => {
    if (model.missing) {
      const search = h("a", { href: links.fleet({ text: id }) }, "Search for it");
      const later = model.successor && h("a", { href: links.intent(model.successor) }, "See its later turns");
      return heading("No such intent", [text(model.missing), later || search]);
    }
    if (!model.intent) return page.stale ? unread(page, model) : loading();
    const { conversation, progress } = model;
    const title = conversation ? [muted("Conversation "), text(id)] : text(model.loaded.objective);
    return [
      heading(h("span.clamp.two", title), about(model.loaded, conversation), actions(page, model, exporting)),
      exporting.failure(),
      model.lostData &&
        notice("warn", h("strong", "The store lost data. "), "This page may lack runs and operations."),
      model.loaded.observe_only && notice("bad", h("strong", "Not fenced. "), OBSERVED),
      holds(page, model),
      doubtNotice(page, model, turns),
      receiptCard(page, model),
      model.requests.entries.map((entry) => requestCard(page, entry, null)),
      model.moreRequests && h("p", h("a", { href: links.inbox }, "More requests are in the inbox")),
      conversation && turnsCard(page, model, turns),
      timelineCard(),
      h(
        "div.columns",
        h(
          "div.stack",
          writesCard(),
          (!conversation || model.scopes().size > 0 || model.tasks.length > 0) && treeCard(),
          historyCard(model.history),
        ),
        h("div.stack", (!conversation || progress?.steps.length > 0) && planCard(model), versionCards()),
      ),
    ];
  };
}

/**
 * A stop needs nothing but the id, and may get through when no read does.
 * @param {Page} page @param {IntentModel} model
 */
function unread(page, model) {
  const more = { kind: "danger", shape: "stop", "aria-keyshortcuts": "s" };
  const stopper = may("cancel") && button("Stop…", () => stop(page, model, "cancel"), more);
  return [heading(text(model.id), "This intent cannot be read for now.", stopper), receiptCard(page, model)];
}

/** @param {Json} intent @param {boolean} conversation */
function about(intent, conversation) {
  const { id, version, groups, waiting_for } = intent;
  return [
    h("span", { role: "status", "aria-label": "Status" }, statusBadges(intent)),
    !conversation && code(id),
    `Version ${version}`,
    groups.length > 0 && h("span", groups.map(groupChip)),
    waiting_for && muted("Waiting for ", text(rewordCancelled(waiting_for))),
  ];
}

const ends = (hold) => !SUSPENSIONS.includes(hold.kind);

/** @param {Page} page @param {IntentModel} model */
function actions(page, model, exporting) {
  const whole = model.loaded.holds.filter((hold) => !hold.scope);
  const ending = whole.find(ends);
  const cancelLabel = model.conversation ? "Cancel conversation…" : "Stop…";
  const action = (operation, label, key, shape, act, more) =>
    may(operation) && button(label, act, { shape, "aria-keyshortcuts": key, off: page.whyDisabled, ...more });
  const stopper = (operation, label, key, shape, kind) =>
    action(operation, label, key, shape, () => stop(page, model, operation), { kind, off: null });
  return [
    exporting.button(),
    model.progress?.write_count > 0 && action("undo", "Undo…", "u", "undo", () => undo(page, model)),
    ending && !ending.idle && action("reopen", "Reopen…", null, "play", () => reopen(page, model, ending)),
    !ending && action("amend", "Amend…", "a", "edit", () => amend(page, model)),
    !whole.length && stopper("pause", "Pause…", "p", "pause"),
    // A stale view cannot know that the intent has not been reopened. An idle one still takes messages.
    (!ending || ending.idle || page.stale) && stopper("cancel", cancelLabel, "s", "stop", "danger"),
  ];
}

/**
 * What is in force, apart from the end of the whole intent, which the receipt tells.
 * @param {Page} page @param {IntentModel} model
 */
function holds(page, model) {
  const shown = model.loaded.holds.filter((hold) => hold.scope || !ends(hold) || hold.remainder);
  const line = (hold) =>
    h(
      "div.notice.hold",
      { key: `${hold.epoch} ${hold.group}`, class: ends(hold) ? "plain" : "warn" },
      icon(ends(hold) ? "stop" : "pause"),
      h("div", h("strong", fenceName(hold.kind)), scoped(hold.scope), attribution(hold), terms(hold)),
      holdAction(page, model, hold),
    );
  const rest = shown.length - HOLDS;
  const idle = model.loaded.holds.find((hold) => hold.idle);
  return [
    idle && notice("plain", "Idle since ", moment(idle.at), ". A later message reopens the conversation."),
    shown.slice(0, HOLDS).map(line),
    rest > 0 && h("p.muted", `And ${rest} more, marked in the scope tree.`),
  ];
}

function terms({ until, remainder }) {
  return [
    until && [" · until ", moment(until)],
    remainder?.blocker && ` · on ${spaced(remainder.blocker)}`,
    remainder?.needs && [" · needs ", text(remainder.needs)],
    remainder?.owner && [" from ", text(remainder.owner)],
  ];
}

/** @param {Page} page @param {IntentModel} model */
function holdAction(page, model, hold) {
  const off = page.whyDisabled;
  if (ends(hold))
    return hold.scope && may("reopen") && button("Reopen…", () => reopen(page, model, hold), { off });
  if (hold.group === "") return h("a", { href: links.tenant }, "Paused with the tenant");
  if (hold.group) return h("a", { href: links.group(hold.group) }, "Paused with ", text(hold.group));
  const lifting = {
    hold,
    where: path`/intents/${model.id}/resume`,
    body: { scope: hold.scope, pause: hold.epoch },
    stillThere: () => model.loaded.holds.some(({ epoch }) => epoch === hold.epoch),
    onDone: model.refresh,
  };
  return may("resume") && button("Resume…", () => resume(page, lifting), { shape: "play", off });
}
