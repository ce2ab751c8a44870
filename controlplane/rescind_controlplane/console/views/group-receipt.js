// The receipt of the latest stop to cover a group or the tenant, and each intent's line in it.

import { keepFilter, readFilters } from "../address.js";
import { get, getAll, hasStatus, messageOf, open } from "../api.js";
import { h, text } from "../dom.js";
import { clock, count, moment, number } from "../format.js";
import { receiptSummary } from "../intent/receipt.js";
import { FENCES, OUTCOMES, OUTCOMES_ON_RECORD } from "../labels.js";
import {
  badge,
  button,
  card,
  damagedNotice,
  empty,
  intentLink,
  loading,
  muted,
  notice,
  Pager,
  row,
  select,
  table,
} from "../parts.js";

const ROWS = 50;
// A receipt may read many members. The next waits this many times as long as the last took.
const WAIT_FACTOR = 4;
const RECEIPT_TIMEOUT = 900_000;
// The browser reads a saved file some time after the click.
const KEPT_FOR = 60_000;
const CLEAN = ["superseded", "cancelled_before_execution"];

const nameOf = (stop) => stop && `${stop.generation} ${stop.group}`;
export const coversAny = ({ outcomes, already_ended, archived, damaged }) =>
  Object.keys(outcomes).length + already_ended + archived + damaged.length > 0;

export class GroupReceipt {
  /** `receipt` is null if the tenant's stop found nothing here. @type {Json | null} */
  #reading = null;
  /** @type {Json | null} */
  #lines = null;
  #filters = readFilters("outcome");
  #saving = false;
  /** @type {string | null} */
  #unsaved = null;
  /** Someone has asked not to wait for the reconciler. */
  wanted = false;

  /** `group` is {where, name, stop, reached}. The last two are functions. @param {Page} page */
  constructor(page, group) {
    this.page = page;
    this.group = group;
    this.pager = new Pager(() => this.#turn(), "page");
    page.watch(() => this.#read(), 700, { overdue: 0 });
    this.refreshLines = page.watch(() => this.#readLines(), 700, { overdue: 0 });
  }

  /** Undefined until the latest stop's has been read, and null if that stop gives this group none. */
  get current() {
    return this.#reading?.of === nameOf(this.group.stop()) ? this.#reading?.receipt : undefined;
  }

  async #read() {
    const { page, group, current } = this;
    const stop = group.stop();
    const due = current ? Date.now() > this.#reading?.next : group.reached() || this.wanted;
    if (!stop || current === null || !due) return;
    const at = Date.now();
    const options = { signal: page.signal, timeout: RECEIPT_TIMEOUT };
    const receipt = await get(`${group.where}/receipt`, {}, options).catch((error) => {
      // 409: it was stopped again while this was being counted.
      if (!hasStatus(error, 404, 409)) throw error;
      return error.status === 404 ? null : undefined;
    });
    const next = Date.now() + WAIT_FACTOR * (Date.now() - at);
    this.#reading = { receipt, of: nameOf(receipt?.cause ?? stop), at, next };
    this.wanted = false;
    this.refreshLines();
  }

  #turn() {
    this.#lines = null;
    this.page.draw();
    this.refreshLines();
  }

  /** They can take as long to find as the receipt, so they are read again only when it has changed. */
  async #readLines() {
    const { current: receipt, pager } = this;
    if (!receipt || !coversAny(receipt)) return;
    const state = () => JSON.stringify([this.current, this.#filters, pager.cursor]);
    const of = state();
    if (this.#lines?.of === of) return;
    const { outcome } = this.#filters;
    const filter = outcome === "any" ? {} : outcome ? { outcome } : { notable: true };
    const query = { ...filter, limit: ROWS, cursor: pager.cursor };
    const lines = await getAll(`${this.group.where}/outcomes`, query, { signal: this.page.signal }).catch(
      (error) => {
        if (hasStatus(error, 404, 409)) return null;
        if (!hasStatus(error, 400, 422)) throw error;
        return { items: [], refusal: error.message };
      },
    );
    // There has been another stop, whose lines start afresh.
    if (!lines) {
      if (query.cursor && query.cursor === pager.cursor) pager.reset();
      this.#lines = null;
      return;
    }
    // A busy receipt changes all the time, and must not keep its lines from being shown.
    if (query.cursor === pager.cursor && outcome === this.#filters.outcome) this.#lines = { ...lines, of };
  }

  async #save() {
    [this.#saving, this.#unsaved] = [true, null];
    this.page.draw();
    try {
      const response = await open(`${this.group.where}/export`, { signal: this.page.signal });
      const href = URL.createObjectURL(await response.blob());
      const name = (this.group.name ?? "tenant").replace(/[^\p{L}\p{N}_-]+/gu, "_").slice(0, 60);
      h("a", { href, download: `${name}.csv` }).click();
      setTimeout(URL.revokeObjectURL, KEPT_FOR, href);
    } catch (error) {
      this.#unsaved = error instanceof TypeError ? "the connection was lost" : messageOf(error);
    }
    this.#saving = false;
    this.page.draw();
  }

  /** `note` goes above the receipt. */
  view(note) {
    const receipt = this.current;
    if (!receipt) return null;
    const asOf = muted(`As of ${clock(this.#reading?.at)} UTC`);
    if (!coversAny(receipt)) return card("Receipt", asOf, empty(text(receipt.summary)));
    const names = receipt.incomplete ? OUTCOMES_ON_RECORD : OUTCOMES;
    const outcomes = Object.keys(OUTCOMES).filter((outcome) => receipt.outcomes[outcome]);
    const tally = (outcome) =>
      h("span", badge(names, outcome), ` ${count(receipt.outcomes[outcome], "intent")}`);
    return card(
      "Receipt",
      asOf,
      note && h("div.body", notice("plain", note)),
      // Never final: a member may have been reopened or have joined since.
      receiptSummary({ fenced: !receipt.observed, ...receipt }, false),
      outcomes.length > 0 && h("div.tally", outcomes.map(tally)),
      this.#controls(names),
      this.#unsaved && h("div.body", notice("bad", h("strong", "Not exported: "), text(this.#unsaved), ".")),
      this.#table(names, receipt),
    );
  }

  #controls(names) {
    const onchange = ({ target }) => {
      this.#filters = { outcome: target.value };
      keepFilter("outcome", target.value);
      this.pager.reset();
      this.#turn();
    };
    const options = [
      ["", "Something did or may have happened"],
      ["any", "Every intent"],
      ...Object.keys(OUTCOMES).map((outcome) => [outcome, (names[outcome] ?? OUTCOMES[outcome])[0]]),
    ];
    const saver = { key: "export", shape: "save", off: this.#saving };
    return h(
      "div.group-controls",
      select({ "aria-label": "Intents to list", onchange }, options, this.#filters.outcome),
      button(this.#saving ? "Exporting…" : "Export all as CSV", () => this.#save(), saver),
    );
  }

  #table(names, receipt) {
    const lines = this.#lines;
    if (!lines) return [loading(), h("footer", this.pager.view(null, true))];
    const line = ({ intent, outcome, counts, stop, actor, at, reopened_since, resumed_since, fenced }) => {
      const effects = counts.committed + counts.partial + counts.compensated;
      const since = [
        reopened_since && ", reopened since",
        resumed_since && ", resumed since",
        !fenced && ", not fenced",
      ];
      const ended = muted(FENCES[stop] ?? stop, " by ", text(actor), " at ", moment(at), since);
      return row(
        intent,
        intentLink(intent),
        badge(names, outcome),
        effects > 0 && count(effects, "operation"),
        ended,
      );
    };
    const columns = ["Intent", "Outcome", "Took effect", "Up to"];
    const notable = Object.entries(receipt.outcomes).filter(([outcome]) => !CLEAN.includes(outcome));
    const total = !this.#filters.outcome && notable.reduce((sum, [, n]) => sum + n, 0);
    const none = this.pager.cursor
      ? "There are no more."
      : `No ${receipt.archived ? "other " : ""}intent matches.`;
    const archived = `This leaves out what was done in ${count(receipt.archived, "archived intent")}.`;
    return [
      receipt.archived > 0 && h("div.body", notice("warn", archived)),
      lines.refusal ? h("div.body", notice("bad", text(lines.refusal))) : damagedNotice(lines),
      lines.items.length > 0
        ? table(columns, lines.items.map(line), "stacked")
        : !lines.refusal && empty(none),
      h(
        "footer",
        Boolean(total) && muted(`${number(lines.items.length)} of ${count(total, "intent")}`),
        this.pager.view(lines.cursor),
      ),
    ];
  }
}
