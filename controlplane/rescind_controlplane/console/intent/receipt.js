// A receipt. It leads with what changed the world, and claims no more than its evidence.

import { offer } from "../dialogs/scope-field.js";
import { stop } from "../dialogs/stop.js";
import { h, text } from "../dom.js";
import { clock, count, number } from "../format.js";
import { icon } from "../icons.js";
import { asRevocation, FENCES, OBSERVE_ONLY, revocationName } from "../labels.js";
import { attribution, card, code, muted, select } from "../parts.js";
import { may } from "../session.js";
import { plainReceiptButton } from "./plain-receipt.js";
import { inScope, sameStop } from "./scopes.js";
import { operations } from "./writes.js";

const CHOICES = 50;
const ROWS = 8;
const UNUSED = "No work had used that scope: check its spelling. Work in other scopes was not touched.";

const ANSWERS = new Map([
  [true, () => [icon("check"), "Yes"]],
  [false, () => [icon("clock"), "No"]],
  [null, () => [icon("question"), "Unknown"]],
]);

const tookEffect = ({ committed, compensated, partial }) => committed + compensated + partial;

/** A failed call is counted as ambiguous, and is settled. */
const underWay = ({ counts, failed = 0 }) => counts.in_flight + counts.ambiguous - failed;

/** Those outside the gate. Observe-only mode is listed among them, and is told apart here. */
const abilities = (receipt) => (receipt.unfenced ?? []).filter((name) => name !== OBSERVE_ONLY);

/** Why a receipt that has settled is not certain. */
function doubts({ counts, failed, unfenced }) {
  const reasons = [
    counts.not_found && "what was not found could still land",
    failed && `${count(failed, "call")} failed, and may have taken effect in part`,
    unfenced?.length && "what was done outside the gate is not known",
  ];
  return reasons.filter(Boolean).join("; ") || "some of its intents have been archived";
}

/** [words, tone, icon]. Each line is reached only when every problem above it has been ruled out. */
export function headline(receipt, final) {
  const { cause, fenced, settled, certain, needs_person, runs, cleanups, counts, incomplete } = receipt;
  const n = tookEffect(counts);
  const effects = n ? `${count(n, "operation")} took effect` : null;
  const after = (words) => (effects ? `${effects}. ${words}` : words);
  if (!fenced) return [after("Not fenced: observe-only work was not stopped"), "bad", "alert"];
  if (incomplete) {
    const known = effects && `At least ${effects}. `;
    return [`${known ?? ""}Incomplete: the store lost data, and operations may be missing`, "bad", "alert"];
  }
  if (cause.scope_unused) return ["Nothing matches that scope, so no work was stopped", "warn", "alert"];
  if (needs_person)
    return [after(`A person must settle ${count(needs_person, "operation")}`), "bad", "alert"];
  if (!settled) {
    const open = count(underWay(receipt), "operation");
    return [after(`Not settled: ${open} may still take effect`), "warn", "clock"];
  }
  if (runs.blocked) return [after(`${count(runs.blocked, "run")} will not stop`), "bad", "alert"];
  if (runs.running) return [after(`Waiting for ${count(runs.running, "run")} to stop`), "warn", "clock"];
  if (cleanups.failed) return [after("Clean-up failed, and needs a person"), "bad", "alert"];
  if (cleanups.pending) return [after("Cleaning up"), "warn", "clock"];
  if (!certain) return [after(`Not certain: ${doubts(receipt)}`), "warn", "question"];
  const nothing = `Nothing took effect${cleanups.done ? " but clean-up" : ""}`;
  if (!final) {
    const fenced = cause.scope ? "the part that this fenced" : "the work that this fenced";
    const extent = cause.turn ? "this turn" : cause.idle ? "the conversation" : fenced;
    const words = `${effects ?? nothing} in ${extent}`;
    return effects ? [words, "effect", "diamond"] : [words, "plain", "info"];
  }
  if (effects) return [`${effects}. The rest is cancelled`, "effect", "diamond"];
  return [`${nothing}. Cancelled`, runs.lost ? "plain" : "good", "check"];
}

/** @returns {[name: string, answer: boolean | null, detail: string][]} Null is for what cannot be known. */
function checks(receipt) {
  const { fenced, settled, certain, runs, counts, incomplete, failed } = receipt;
  const outside = abilities(receipt).length;
  const unstopped = {
    "not yet seen to stop": runs.running,
    "still going": runs.blocked,
    "out of contact": runs.lost,
  };
  const rest = Object.entries(unstopped)
    .filter(([, n]) => n)
    .map(([how, n]) => `${number(n)} ${how}`);
  const stopped = runs.total ? `${number(runs.stopped)} of ${number(runs.total)}` : "None was running";
  const open = `${number(underWay(receipt) + counts.partial)} still open`;
  const unproven = [
    counts.not_found && `${number(counts.not_found)} not found, could still land`,
    failed && `${number(failed)} failed`,
    outside && `${number(outside)} outside the gate`,
    !fenced && "More may follow",
  ];
  const doubt = settled ? unproven.filter(Boolean).join("; ") : "Not until it has settled";
  /** @type {[string, boolean, string]} */
  const fence = [
    "Fenced",
    fenced,
    fenced ? "Earlier work is refused" : "Observe-only, so nothing is refused",
  ];
  if (incomplete) {
    return [
      fence,
      [
        "Runs stopped",
        runs.stopped === runs.total && null,
        runs.total ? `${[stopped, ...rest].join(", ")} on record` : "None is on record",
      ],
      ["Effects settled", settled && null, `${open} on record`],
      ["Certain", false, "Records were lost"],
    ];
  }
  return [
    fence,
    [fenced ? "Runs stopped" : "Runs ended", runs.stopped === runs.total, [stopped, ...rest].join(", ")],
    ["Effects settled", settled, settled ? "None is open" : open],
    ["Certain", certain, certain ? "Every outcome has evidence" : doubt],
  ];
}

/** What an intent's receipt and a group's have in common. `final` is for a whole stop that still stands. */
export function receiptSummary(receipt, final) {
  const check = ([name, yes, detail]) =>
    h(
      "div",
      { key: name, role: "group", "aria-label": name },
      h(
        "dl",
        h("dt", name),
        h("dd", h("strong", { class: !yes && "warn" }, ANSWERS.get(yes)?.()), muted(detail)),
      ),
    );
  const outside = abilities(receipt).map((name, n) => [n > 0 && ", ", code(name)]);
  return [
    outcome(headline(receipt, final), receipt),
    h("div.checks", checks(receipt).map(check)),
    outside.length > 0 && h("div.body", muted("Outside the gate: ", outside)),
  ];
}

/** @param {string[]} headline @param {Json} receipt */
function outcome([words, tone, shape], { summary, cause }) {
  const rest = cause.scope_unused ? UNUSED : text(summary);
  const said = h("div", h("h3", { "aria-live": "polite" }, words), h("p", rest));
  return h("div.outcome", { class: tone }, icon(shape), said);
}

/** @param {Page} page @param {IntentModel} model */
export function receiptCard(page, model) {
  const { receipt } = model;
  if (!receipt) return null;
  const { cause, checkpoints } = receipt;
  // Up here a turn's would pass for the whole conversation's, and each message would make another.
  const routine = cause.turn || (model.conversation && cause.kind === "superseded" && !cause.scope);
  if (routine && model.chosen === null) return null;
  const signature = h("span.muted.clamp", revocationName(cause), inScope(cause.scope), attribution(cause));
  // Nothing was read for this answer, so its counts are no evidence. A group's stop lacks an epoch too.
  if (cause.epoch === 0 && cause.group == null) {
    const waiting = [
      "Fenced. What took effect is not known until the store has been checked",
      "warn",
      "clock",
    ];
    return card("Receipt", signature, outcome(waiting, receipt));
  }
  const listing = operationsPage(model, receipt);
  const saved = checkpoints.slice(0, 3).map(({ name }, n) => [n > 0 && ", ", code(name)]);
  const inForce = model.intent?.holds.some((hold) => sameStop(hold, cause));
  // The answer to a stop can be newer than the last read of the intent.
  const unread = cause.epoch > (model.intent?.epoch ?? 0);
  const final = inForce && cause.kind === "cancelled" && !cause.scope;
  const content = [
    receiptSummary(receipt, final),
    cause.scope_unused && h("p.body", offer(model.usedScopes, instead(page, model, cause))),
    listing.items.length > 0 && operations(page, model, listing.items),
    (saved.length > 0 || listing.pageButtons) &&
      h("footer", muted(saved.length > 0 && ["Last saved: ", saved]), listing.pageButtons),
  ];
  // A receipt is true of its own revocation, and must not be read as the state of work that has gone on.
  // So one that is in the past starts folded, unless it shows a problem or was asked for.
  const calm = ["plain", "effect"].includes(headline(receipt, false)[1]);
  const past = h("summary", extentOf(cause, inForce));
  return card(
    "Receipt",
    [
      signature,
      model.intent && chooser(model),
      plainReceiptButton(page, { intent: model.id, epoch: cause.epoch }),
    ],
    (inForce && !cause.idle) || unread
      ? content
      : h("details", { open: !calm || model.chosen !== null }, past, content),
  );
}

/** What choosing another scope does, after a stop or a pause whose own scope matched nothing. */
function instead(page, model, { kind }) {
  const action = { cancelled: "cancel", paused: "pause" }[kind];
  return action && may(action) && !model.erased && ((scope) => stop(page, model, action, scope));
}

function extentOf({ turn, idle }, inForce) {
  if (turn) return `This is about turn ${number(turn.number)} alone.`;
  if (idle && inForce) return "This is about every turn until the conversation went idle.";
  return "This is about earlier work. Other work may have gone on since.";
}

/**
 * The receipt's operations, a few at a time. Its own first page keeps them in step with its counts.
 * @param {IntentModel} model
 */
function operationsPage(model, receipt) {
  const { cause, operations: first, cursor } = receipt;
  model.receiptPaging ??= pages(model);
  const paging = model.receiptPaging;
  if (paging.epoch !== cause.epoch) {
    // The page in the address is for the receipt that it was opened on, and not for a later one.
    if (paging.epoch < cause.epoch && model.chosen === null) paging.pager.reset();
    Object.assign(paging, { epoch: cause.epoch, page: null });
  }
  const long = cursor || first.length > ROWS;
  const items = (paging.pager.cursor && paging.page?.items) || first.slice(0, ROWS);
  return { items, pageButtons: long && paging.pager.view(paging.page?.cursor) };
}

/** @param {IntentModel} model */
function pages(model) {
  /** @type {Json} */
  const paging = { epoch: model.receipt?.cause.epoch };
  paging.pager = model.paged("operations", async (cursor) => {
    if (!(model.receipt?.cursor || model.receipt?.operations.length > ROWS)) return;
    const { epoch } = paging;
    const page = await model.get("/operations", { epoch, limit: ROWS, cursor });
    if (epoch === paging.epoch) paging.page = page;
  });
  return paging;
}

/** Epochs jump after a loss of data, so only the revocations that this page has come across are offered. */
function chooser({ intent, receipt, chosen, choose, history }) {
  const events = [...history.recent, ...(history.earlier?.events ?? [])].filter(({ kind }) => kind in FENCES);
  const seen = [...events.map(asRevocation), ...intent.holds, intent.last_revocation, receipt.cause].filter(
    (it) => it?.epoch,
  );
  const known = [...new Map(seen.map((it) => [it.epoch, it])).values()].sort((a, b) => b.epoch - a.epoch);
  if (known.length < 2) return null;
  const from = Math.max(known.findIndex(({ epoch }) => epoch === chosen) - CHOICES / 2, 0);
  const option = (it) => [it.epoch, `${revocationName(it)}, ${clock(it.at)} (epoch ${number(it.epoch)})`];
  const onchange = ({ target }) => choose(Number(target.value) || null);
  const options = [[0, "Latest"], ...known.slice(from, from + CHOICES).map(option)];
  return select({ "aria-label": "Which receipt", onchange }, options, chosen ?? 0);
}
