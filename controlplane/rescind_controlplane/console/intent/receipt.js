// A receipt. It leads with what changed the world, and claims no more than its evidence.

import { h, text } from "../dom.js";
import { clock, count, number } from "../format.js";
import { icon } from "../icons.js";
import { Pager, card, code, muted, scoped, select, signed } from "../parts.js";
import { FENCES } from "../words.js";
import { operations } from "./writes.js";

const CHOICES = 50;
const ROWS = 8;

const landed = ({ committed, compensated, partial }) => committed + compensated + partial;

/** [words, tone, icon]. Each line is reached only when every worry above it has been ruled out. */
function headline({ settled, certain, needs_person, runs, cleanups, counts }, final) {
  const n = landed(counts);
  const effects = n ? `${count(n, "operation")} took effect` : null;
  const after = (words) => (effects ? `${effects}. ${words}` : words);
  if (needs_person)
    return [after(`A person must settle ${count(needs_person, "operation")}`), "bad", "alert"];
  if (!settled) {
    const open = count(counts.in_flight + counts.ambiguous, "operation");
    return [after(`Not settled: ${open} may still take effect`), "warn", "clock"];
  }
  if (runs.blocked) return [after(`${count(runs.blocked, "run")} will not stop`), "bad", "alert"];
  if (runs.running) return [after(`Waiting for ${count(runs.running, "run")} to stop`), "warn", "clock"];
  if (cleanups.failed) return [after("Clean-up failed, and needs a person"), "bad", "alert"];
  if (cleanups.pending) return [after("Cleaning up"), "warn", "clock"];
  if (!certain) return [after("Not certain: what was not found could still land"), "warn", "question"];
  const nothing = `Nothing took effect${cleanups.done ? " but clean-up" : ""}`;
  if (!final) {
    const words = `${effects ?? nothing} in the work that this fenced`;
    return effects ? [words, "effect", "diamond"] : [words, "plain", "info"];
  }
  if (effects) return [`${effects}. The rest is cancelled`, "effect", "diamond"];
  return [`${nothing}. Cancelled`, runs.lost ? "plain" : "good", "check"];
}

function checks({ fenced, settled, certain, runs, counts }) {
  const worries = {
    "not yet seen to stop": runs.running,
    "still going": runs.blocked,
    "out of contact": runs.lost,
  };
  const rest = Object.entries(worries)
    .filter(([, n]) => n)
    .map(([how, n]) => `${number(n)} ${how}`);
  const stopped = runs.total ? `${number(runs.stopped)} of ${number(runs.total)}` : "None was running";
  const open = `${number(counts.in_flight + counts.ambiguous + counts.partial)} still open`;
  const doubt = settled
    ? `${number(counts.not_found)} not found, could still land`
    : "Not until it has settled";
  return [
    ["Fenced", fenced, fenced ? "Earlier work is refused" : "Work may be admitted"],
    ["Runs stopped", runs.stopped === runs.total, [stopped, ...rest].join(", ")],
    ["Effects settled", settled, settled ? "None is open" : open],
    ["Certain", certain, certain ? "Every outcome has evidence" : doubt],
  ];
}

/** What an intent's receipt and a group's have in common. `final` is for a whole stop that still stands. */
export function account(receipt, final) {
  const [words, tone, shape] = headline(receipt, final);
  const check = ([name, yes, detail]) =>
    h(
      "div",
      { key: name, role: "group", "aria-label": name },
      h("dt", name),
      h(
        "dd",
        h("strong", { class: !yes && "warn" }, icon(yes ? "check" : "clock"), yes ? "Yes" : "No"),
        muted(detail),
      ),
    );
  return [
    h(
      "div.outcome",
      { class: tone },
      icon(shape),
      h("div", h("h3", { "aria-live": "polite" }, words), h("p", text(receipt.summary))),
    ),
    h("dl.checks", checks(receipt).map(check)),
  ];
}

export function receiptCard(page, model) {
  const { receipt } = model;
  if (!receipt) return null;
  const { cause, checkpoints } = receipt;
  const listing = ledger(model);
  const saved = checkpoints.slice(0, 3).map(({ name }, n) => [n > 0 && ", ", code(name)]);
  const standing = model.intent.holds.some((hold) => hold.epoch === cause.epoch);
  const final = standing && cause.kind === "cancelled" && !cause.scope;
  const content = [
    account(receipt, final),
    listing.items.length > 0 && operations(page, model, listing.items),
    (saved.length > 0 || listing.turner) &&
      h("footer", muted(saved.length > 0 && ["Last saved: ", saved]), listing.turner),
  ];
  // A receipt is true of its own revocation, and must not be read as the state of work that has gone on.
  // So one that is in the past starts folded, unless it has a worry or was asked for.
  const calm = ["plain", "effect"].includes(headline(receipt, false)[1]);
  const past = h("summary", "This is about earlier work. Other work may have gone on since.");
  return card(
    "Receipt",
    [h("span.muted.clamp", FENCES[cause.kind], scoped(cause.scope), signed(cause)), chooser(model)],
    standing ? content : h("details", { open: !calm || model.chosen !== null }, past, content),
  );
}

/** The receipt's operations, a few at a time. Its own first page keeps them in step with its counts. */
function ledger(model) {
  const { cause, operations: first, cursor } = model.receipt;
  const paging = (model.receiptPaging ??= pages(model));
  if (paging.epoch !== cause.epoch) {
    paging.pager.reset();
    Object.assign(paging, { epoch: cause.epoch, page: null });
  }
  const long = cursor || first.length > ROWS;
  const items = (paging.pager.cursor && paging.page?.items) || first.slice(0, ROWS);
  return { items, turner: long && paging.pager.view(paging.page?.cursor) };
}

function pages(model) {
  const paging = { pager: new Pager(model.refresh) };
  model.watch(async () => {
    if (!(model.receipt?.cursor || model.receipt?.operations.length > ROWS)) return;
    const { epoch, pager } = paging;
    const page = await model.get("/operations", { epoch, limit: ROWS, cursor: pager.cursor });
    if (epoch === paging.epoch) paging.page = page;
  });
  return paging;
}

/** Each revocation takes the next epoch, from 2, so all can be offered without having read them. */
function chooser({ intent, chosen, choose, history }) {
  if (intent.epoch <= 2) return null;
  const known = new Map(history.recent.filter(({ kind }) => kind in FENCES).map((it) => [it.epoch, it]));
  const newest = Math.min(intent.epoch, (chosen ?? intent.epoch) + CHOICES / 2);
  const epochs = Array.from({ length: Math.min(CHOICES, newest - 1) }, (_, n) => newest - n);
  const label = (epoch, event = known.get(epoch)) =>
    `${epoch - 1}. ${event ? `${FENCES[event.kind]}, ${clock(event.at)}` : "Earlier fence"}`;
  const onchange = ({ target }) => choose(Number(target.value) || null);
  const options = [[0, "Latest"], ...epochs.map((epoch) => [epoch, label(epoch)])];
  return select({ "aria-label": "Which receipt", onchange }, options, chosen ?? 0);
}
