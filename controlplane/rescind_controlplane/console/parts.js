// The pieces that views are made of.

import { parameter } from "./address.js";
import { hasStatus } from "./api.js";
import { h, text } from "./dom.js";
import { moment, sentence } from "./format.js";
import { icon } from "./icons.js";
import { MODES, STATUSES } from "./labels.js";
import { links } from "./router.js";

const NOTICE_ICONS = { bad: "alert", warn: "alert", info: "info", plain: "info" };

/** A state from one of the tables in labels.js. One that is newer than the console shows as it is. */
export function badge(table, state) {
  const [words, tone, shape] = table[state] ?? [sentence(state), "plain", "ring"];
  return h("span.badge", { class: tone }, icon(shape), words);
}

/** A conversation that went idle is `completed` to the API, though nothing was achieved. */
export function statusBadges(intent) {
  const { status, holds, observe_only } = intent;
  const idle = status === "completed" && holds.some((hold) => hold.idle);
  return [
    idle ? badge(MODES, "idle") : badge(STATUSES, status),
    observe_only && [" ", badge(MODES, "observed")],
  ];
}

/**
 * A disabled button stays focusable, so that disabling it does not move the focus.
 * @param {unknown} label
 * @param {((event: Event) => unknown) | null} onclick
 * @param {{kind?: string | false, shape?: string, off?: Off, [attribute: string]: unknown}} options
 */
export function button(label, onclick, { kind, shape, off, ...more } = {}) {
  const state = { "aria-disabled": off ? "true" : null, title: typeof off === "string" ? off : null };
  const attributes = { type: "button", key: label, class: kind, onclick, ...state, ...more };
  return h("button", attributes, shape && icon(shape), label);
}

export function notice(tone, ...words) {
  const role = tone === "bad" || tone === "warn" ? "alert" : "status";
  return h("div.notice", { class: tone, role }, icon(NOTICE_ICONS[tone]), h("div", words));
}

/** Names the records that these pages of listings left out because they are damaged. */
export function damagedNotice(...lists) {
  const names = [...new Set(lists.flatMap((list) => list?.damaged ?? []))];
  if (!names.length) return null;
  const listed = names.flatMap((name) => [" ", code(name)]);
  return notice("bad", "Left out, since a stored record is damaged:", listed);
}

export function card(title, tools, ...content) {
  const head = h("header", h("h2", title), tools && h("div.tools", tools));
  return h("section.card", { key: title, "aria-label": title }, head, content);
}

export const heading = (title, about, actions) =>
  h("div.heading", h("div", h("h1", title), h("div.about", about)), h("div.actions", actions));

export const empty = (...words) => h("p.empty", words);
export const loading = (words = "Loading…") => h("p.empty", { role: "status" }, h("span.spinner"), words);
export const code = (words) => text(words, "code");
export const muted = (...words) => h("span.muted", words);
export const intentLink = (id) => h("a", { href: links.intent(id) }, code(id));
export const groupChip = (name) => h("a.chip", { href: links.group(name), key: name }, text(name));
export const scoped = (scope) => (scope ? [" in ", code(scope)] : null);
export const json = (it) => h("pre", { tabindex: 0 }, isolated(JSON.stringify(it, null, 2)));
export const value = (it) => (typeof it === "string" ? text(it) : h("code", isolated(JSON.stringify(it))));

/** Each string is isolated, or right-to-left ones would change places with their keys and neighbours. */
const isolated = (source) =>
  source.split(/("(?:[^"\\]|\\.)*")/).map((piece, n) => (n % 2 ? text(piece) : piece));

/** Who, when and why, of a revocation or a version. @param {Json} change */
export const attribution = ({ actor, at, reason }) => [
  " by ",
  text(actor, "who"),
  " at ",
  moment(at),
  reason && [": ", h("q", text(reason))],
];

export function table(columns, rows, className) {
  const head = h(
    "thead",
    h(
      "tr",
      columns.map((name) => h("th", { scope: "col" }, name)),
    ),
  );
  // A table that is wider than a phone must be scrollable by keyboard.
  return h("div.scroll", { tabindex: 0 }, h("table", { class: className }, head, h("tbody", rows)));
}

/** A row that j and k can reach. Enter follows its first link or button. */
export const row = (key, ...cells) =>
  h(
    "tr",
    { key, "data-row": true, tabindex: -1 },
    cells.map((cell) => h("td", cell)),
  );

/** Pairs of a name and what it has. Those that have nothing are left out. */
export function facts(pairs) {
  const present = pairs.filter(([, it]) => it || it === 0);
  return h(
    "dl.facts",
    present.map(([name, it]) => [h("dt", name), h("dd", it)]),
  );
}

export const field = (label, control, hint) =>
  h("label.field", { key: label }, h("span", label, hint && h("small", " ", hint)), control);

export const input = (name, more) => h("input", { name, autocomplete: "off", spellcheck: "false", ...more });

export function select(attributes, options, chosen) {
  const option = ([value, label]) => h("option", { key: value, value, selected: value === chosen }, label);
  return h("select", attributes, options.map(option));
}

export const meter = (label, value, max) => h("progress", { "aria-label": label, value, max: max || 1 });

function inMemory() {
  let kept = [];
  return { read: () => kept, write: (values, _step) => (kept = values) };
}

/** The current page of a listing that has cursors. With a `name`, they are kept in the address, as strings. */
export class Pager {
  #cursors;
  #turned = false;

  /** @param {() => unknown} onChange @param {string} [name] */
  constructor(onChange, name) {
    this.onChange = onChange;
    this.#cursors = name ? parameter(name, () => this.onChange()) : inMemory();
  }

  /** @returns {Json[string]} */
  get cursor() {
    return this.#cursors.read().at(-1);
  }

  reset() {
    this.#cursors.write([], false);
  }

  /**
   * Call `load` with the cursor. If the address has one that is refused, go back to the first page.
   * @template T @param {(cursor: Json[string]) => Promise<T>} load @returns {Promise<T>}
   */
  async read(load) {
    const { cursor } = this;
    try {
      return await load(cursor);
    } catch (error) {
      if (!cursor || !hasStatus(error, 400, 422)) throw error;
      if (cursor === this.cursor) this.reset();
      return this.read(load);
    }
  }

  /** While a page is `loading`, the buttons stay, and so keep the focus. */
  view(next, loading = false) {
    const cursors = this.#cursors.read();
    if (!next && !cursors.length && !(loading && this.#turned)) return null;
    const turn = (to) => () => {
      this.#cursors.write(to, true);
      this.#turned = true;
      this.onChange();
    };
    return h(
      "div.pager",
      muted(`Page ${cursors.length + 1}`),
      button("Previous", turn(cursors.slice(0, -1)), { off: !cursors.length }),
      button("Next", turn([...cursors, next]), { off: !next }),
    );
  }
}
