// One intent: what it is for, what it did, and the means to stop or change it.

import { amend } from "../dialogs/amend.js";
import { stop } from "../dialogs/stop.js";
import { stopTurn } from "../dialogs/stop-turn.js";
import { undo } from "../dialogs/undo.js";
import { h, text } from "../dom.js";
import { moment, number } from "../format.js";
import { exporter } from "../intent/export.js";
import { historyCard } from "../intent/history.js";
import { ends, holds, reopening } from "../intent/holds.js";
import { IntentModel } from "../intent/model.js";
import { doubtNotices, setbackCard } from "../intent/outstanding.js";
import { planCard } from "../intent/plan.js";
import { receiptCard } from "../intent/receipt.js";
import { timeline } from "../intent/timeline.js";
import { tree } from "../intent/tree.js";
import { TurnList } from "../intent/turn-list.js";
import { turnsCard } from "../intent/turns.js";
import { versions } from "../intent/versions.js";
import { writes } from "../intent/writes.js";
import { rewordCancelled } from "../labels.js";
import { button, code, groupChip, heading, loading, muted, notice, statusBadges } from "../parts.js";
import { links } from "../router.js";
import { may } from "../session.js";
import { requestCard } from "./request.js";

const OBSERVED =
  "This work is observe-only. Its calls are recorded, with what would have been refused, but no stop, " +
  "pause or policy applies to its runs.";
const ERASED =
  "Its objective, reasons, arguments and results are gone. What kind of thing happened, when, and how it " +
  "ended are kept.";

/** @param {IntentModel} model */
const objective = ({ erased, loaded }) => (erased ? muted("Objective erased") : text(loaded.objective));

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
    const title = conversation ? [muted("Conversation "), text(id)] : objective(model);
    return [
      heading(
        h("span.clamp.two", title),
        about(model.loaded, conversation),
        actions(page, model, exporting, turns),
      ),
      setbackCard(page, model),
      exporting.failure(),
      model.lostData &&
        notice("warn", h("strong", "The store lost data. "), "This page may lack runs and operations."),
      model.loaded.observe_only && notice("bad", h("strong", "Not fenced. "), OBSERVED),
      doubtNotices(page, model),
      holds(page, model),
      model.erased &&
        notice(
          "plain",
          h("strong", "Its content was erased at ", moment(model.loaded.erased_at), ". "),
          ERASED,
        ),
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
          historyCard(model),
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

/** @param {Page} page @param {IntentModel} model @param {TurnList} turns */
function actions(page, model, exporting, turns) {
  if (model.erased) return exporting.button();
  // A group's pause is lifted elsewhere, so an intent can be given its own beside it.
  const whole = model.loaded.holds.filter((hold) => !hold.scope && (hold.group == null || ends(hold)));
  const running = turns.shown?.turns.find(({ state }) => state === "running");
  const ending = whole.find(ends);
  const cancelLabel = model.conversation ? "Cancel conversation…" : "Stop…";
  const action = (operation, label, key, shape, act, more) =>
    may(operation) && button(label, act, { shape, "aria-keyshortcuts": key, off: page.whyDisabled, ...more });
  const stopper = (operation, label, key, shape, kind) =>
    action(operation, label, key, shape, () => stop(page, model, operation), { kind, off: null });
  return [
    exporting.button(),
    model.progress?.write_count > 0 && action("undo", "Undo…", "u", "undo", () => undo(page, model)),
    ending && !ending.idle && action("reopen", "Reopen…", null, "play", () => reopening(page, model, ending)),
    !ending && action("amend", "Amend…", "a", "edit", () => amend(page, model)),
    !whole.length && stopper("pause", "Pause…", "p", "pause"),
    running &&
      may("stop_turn") &&
      button(`Stop turn ${number(running.number)}…`, () => stopTurn(page, model, running), {
        shape: "stop",
        kind: "turn-stop",
      }),
    // A stale view cannot know that the intent has not been reopened. An idle one still takes messages.
    (!ending || ending.idle || page.stale) && stopper("cancel", cancelLabel, "s", "stop", "danger"),
  ];
}
