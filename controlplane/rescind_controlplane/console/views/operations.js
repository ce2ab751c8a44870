// Searching operations across the tenant, by an argument's value, a group, an effect or a state.

import { keepFilter, readFilters } from "../address.js";
import { get, hasStatus } from "../api.js";
import { h, text } from "../dom.js";
import { clock, count, moment, number } from "../format.js";
import { misspelt } from "../holds.js";
import { icon } from "../icons.js";
import { OPERATIONS, REMEDIES, stateOf } from "../labels.js";
import {
  badge,
  button,
  card,
  code,
  damagedNotice,
  empty,
  heading,
  input,
  intentLink,
  loading,
  muted,
  notice,
  Pager,
  row,
  select,
  table,
  value,
} from "../parts.js";
import { links } from "../router.js";
import { failedUndos } from "./failed-undos.js";

const ROWS = 50;
const TYPING = 300;
const EVERY = 3000;
// A search that looked through more operations than this is not repeated unasked.
const CHEAP = 500;
const GAPS = {
  erased: (some) => `${some} whose arguments were erased`,
  forbidden: (some) => `${some} whose arguments this token may not read`,
  abridged: (some) => `the parts of ${some} that were too large to store, or were not JSON`,
};

/** @param {Page} page @param {unknown} [_address] */
export function operations(page, _address) {
  page.title = "Operations";
  const filters = readFilters("value", "argument", "group", "effect", "state", "since", "until");
  const pager = new Pager(() => search(0), "page");
  const undos = failedUndos(page);
  const start = page.searches(EVERY);
  /** @type {Json} */
  let found;

  function search(delay) {
    /** @type {Json} */
    const mine = nothingYet();
    found = mine;

    const read = async (signal) => {
      if (mine.refusal || (mine.at && isSnapshot(mine))) return;
      const onPage = (soFar) => {
        if (!mine.at) Object.assign(mine, soFar);
        page.draw();
      };
      try {
        Object.assign(mine, await follow(asked(filters), pager.cursor, signal, onPage), { at: Date.now() });
        if (mine.members === 0)
          mine.spelling ??= await get("/name-check", { group: filters.group }, { signal });
      } catch (error) {
        if (!hasStatus(error, 400, 422)) throw error;
        mine.refusal = error.message;
      }
    };
    start(delay, read);
  }

  function change(name, to) {
    filters[name] = to;
    keepFilter(name, to);
    pager.reset();
    search(TYPING);
  }

  function controls() {
    const states = Object.entries(OPERATIONS).map(([name, [words]]) => [
      name,
      name === "ambiguous" ? "Unknown or failed" : words,
    ]);
    const box = (name, label, more) =>
      input(name, { "aria-label": label, placeholder: label, value: filters[name], maxlength: 200, ...more });
    const hint = { id: "search", placeholder: "An argument's value, such as 881", maxlength: 1000 };
    const clear = (name) =>
      filters[name] && button(`${name} ${filters[name]}`, () => change(name, ""), { shape: "cross" });
    return h(
      "form.filters",
      {
        role: "search",
        oninput: ({ target }) => change(target.name, target.value),
        onsubmit: () => search(0),
      },
      h("div.search", icon("search"), box("value", "Value", hint), h("kbd", "/")),
      box("argument", "Argument's name"),
      box("group", "Group"),
      box("effect", "Effect"),
      select({ name: "state", "aria-label": "State" }, [["", "Any state"], ...states], filters.state),
      ["since", "until"].map(clear),
      h("button", { hidden: true }),
    );
  }

  function results() {
    const { items, at, cursor, refusal, searched } = found;
    if (refusal)
      return [h("div.body", notice("bad", text(refusal))), pager.cursor && h("footer", pager.view(null))];
    const gaps = gapsIn(found);
    const matched = items.some((op) => op.matches.length);
    const columns = ["Operation", "State", ...(matched ? ["Matched"] : []), "Intent", "Admitted"];
    const asOf = at && isSnapshot(found) && [` as of ${clock(at)} UTC `, button("Refresh", () => search(0))];
    return [
      damagedNotice(found),
      gaps.length > 0 && h("div.body", notice("warn", `Not searched: ${gaps.join("; ")}.`)),
      !at &&
        loading(searched ? `Searching… ${number(searched)} read, ${number(items.length)} found` : undefined),
      items.length > 0 && table(columns, items.map(operationRow), "stacked"),
      at && !items.length && empty(nothing(gaps)),
      at &&
        h(
          "footer",
          h("span.muted", { role: "status" }, count(items.length, "operation"), cursor && " so far", asOf),
          pager.view(cursor),
        ),
    ];
  }

  function nothing(gaps) {
    const withGroup = (group) => `${links.operations}?${new URLSearchParams({ ...filters, group })}`;
    if (found.members === 0 && found.spelling?.warning) return misspelt(found.spelling, withGroup);
    if (found.members === 0) return ["No intent is in the group ", h("q", text(filters.group)), "."];
    const where = gaps.length || found.damaged.length ? " among those that could be searched" : "";
    return `No ${pager.cursor ? "more operations match" : "operation matches"}${where}.`;
  }

  search(0);
  return () => [
    heading("Operations", "What was done, across all intents. A value has to match a whole argument."),
    card("Results", controls(), results()),
    undos(),
  ];
}

const nothingYet = () => ({ items: [], damaged: [], searched: 0, pages: 0, unsearched: {} });

/** @param {Json} found */
const isSnapshot = ({ searched, pages }) => searched > CHEAP || pages > 1;

/** To the API, a failed call is no state of its own. */
function asked({ state, value, argument, effect, ...rest }) {
  const trimmed = { value: value.trim(), argument: argument.trim(), effect: effect.trim() };
  return { ...rest, ...trimmed, ...(state === "failed" ? { failed: true } : { state }) };
}

/** A page may be empty and still have a cursor, so this goes on until the table is full or the search ends. */
async function follow(query, cursor, signal, onPage) {
  /** @type {Json} */
  const all = nothingYet();
  do {
    const page = await get("/operations", { ...query, cursor, limit: ROWS - all.items.length }, { signal });
    all.items.push(...page.items);
    all.damaged.push(...page.damaged);
    for (const [name, n] of Object.entries(page.unsearched)) {
      all.unsearched[name] = (all.unsearched[name] ?? 0) + n;
    }
    ({ cursor } = page);
    Object.assign(all, { cursor, members: page.members, searched: all.searched + page.searched });
    all.pages += 1;
    onPage(all);
  } while (cursor && all.items.length < ROWS);
  return all;
}

/** @param {Json} found */
function gapsIn({ unsearched }) {
  const counted = Object.entries(GAPS).filter(([name]) => unsearched[name]);
  const gaps = counted.map(([name, words]) => words(count(unsearched[name], "operation")));
  return unsearched.archived ? [...gaps, "any intent that has been archived"] : gaps;
}

function operationRow(op) {
  const { intent, key, effect, target, matches } = op;
  const inbox = `#/inbox?intent=${encodeURIComponent(intent)}&operation=${encodeURIComponent(key)}`;
  const matched = matches.map((it) => h("div.clamp.two", muted(text(it.path), " = "), value(it.value)));
  return row(
    `${intent}\n${key}`,
    [h("div", text(effect, "who"), " on ", text(target)), h("span.clamp", code(key))],
    [
      badge(OPERATIONS, stateOf(op)),
      op.undoes && op.state === "not_committed" && [" ", badge(REMEDIES, "failed")],
      op.needs_person && h("div", h("a", { href: inbox }, "Needs a person")),
    ],
    ...(matches.length ? [matched] : []),
    intentLink(intent),
    moment(op.admitted_at),
  );
}
