// The list of groups, and the pauses and holds that cover many intents.

import { keepFilter, readFilters } from "../address.js";
import { getAll, hasStatus } from "../api.js";
import { h, text } from "../dom.js";
import { ago, count } from "../format.js";
import { pausedNotice, stoppedNotice } from "../holds.js";
import {
  attribution,
  badge,
  button,
  card,
  damagedNotice,
  empty,
  heading,
  input,
  loading,
  muted,
  notice,
  Pager,
  row,
  table,
} from "../parts.js";
import { links } from "../router.js";

const ROWS = 50;
const CHEAP = 3;
// How often a hold that matched nothing is checked again.
const RECHECK = 10_000;

export const STOPPED = {
  own: ["Stopped", "plain", "stop"],
  tenant: ["Stopped with the tenant", "plain", "stop"],
  ended: ["All have ended", "plain", "stop"],
  // The list does not read the members, which may have been reopened or created since.
  last: ["Last stopped", "plain", "clock"],
};

export const HELD = {
  tenant: ["Tenant paused", "warn", "pause"],
  group: ["Group paused", "warn", "pause"],
  effect: ["Effect held", "warn", "pause"],
  label: ["Label held", "warn", "pause"],
};

export function holdName({ kind, name }) {
  if (kind === "tenant") return h("a", { href: links.tenant }, "The whole tenant");
  return kind === "group" ? h("a", { href: links.group(name) }, text(name)) : text(name, "who");
}

/** @param {Page} page */
export function groups(page) {
  page.title = "Groups";
  /** @type {Json | null} */
  let tenant = null;
  page.watch(async () => (tenant = (await page.get("/tenant")).fence), 2000);
  const [holdsCard, groupsCard] = [holds(page), listing(page)];
  return () => [
    heading(
      "Groups",
      "Stop or pause many intents at once.",
      h("a.button", { href: links.tenant }, "Whole tenant"),
    ),
    tenant && [
      pausedNotice(tenant),
      stoppedNotice(tenant, "That stopped the intents that any group had then, unless observe-only."),
    ],
    holdsCard(),
    groupsCard(tenant),
  ];
}

/** @param {Page} page */
function holds(page) {
  /** @type {Json | null} */
  let listed = null;
  let checks = new Map();
  const nameOf = ({ kind, name }) => `${kind} ${name}`;
  const pager = new Pager(() => refresh(), "holds");
  const refresh = page.watch(async () => {
    listed = await page.get("/holds", { cursor: pager.cursor }).catch(refused);
    if (listed?.items.some(({ selector }) => selector.name && !checks.has(nameOf(selector)))) recheck();
  }, 2000);

  async function check() {
    const found = new Map();
    for (const { selector } of listed?.items.filter((it) => it.selector.name) ?? []) {
      const known = checks.get(nameOf(selector));
      const query = { [selector.kind]: selector.name };
      found.set(nameOf(selector), known?.in_use ? known : await page.get("/name-check", query));
    }
    checks = found;
  }
  const recheck = page.watch(check, RECHECK, { overdue: 0 });

  function line({ selector, pause }) {
    const warning = checks.get(nameOf(selector))?.warning;
    const name = [holdName(selector), warning && h("div.unmatched", text(warning, "spelling"))];
    const cells = [name, text(pause.actor), h("span.clamp", text(pause.reason)), ago(pause.at)];
    return row(nameOf(selector), badge(HELD, selector.kind), ...cells);
  }
  const columns = ["Hold", "On", "By", "Reason", "Since"];
  return () =>
    card("In force", pager.view(listed?.cursor), rows(listed, columns, line, "Nothing is paused or held."));
}

/** @param {Page} page */
function listing(page) {
  const filters = readFilters("text");
  /** @type {Json | null} */
  let listed = null;
  let searching = new AbortController();
  const pager = new Pager(search, "page");
  const refresh = page.watch(read, 3000, { overdue: 0 });

  async function read() {
    // A search that took several requests is not repeated unasked.
    if (listed?.pages > CHEAP) return;
    const signal = AbortSignal.any([page.signal, searching.signal]);
    try {
      const query = { ...filters, limit: ROWS, cursor: pager.cursor };
      const found = await getAll("/groups", query, { signal }).catch(refused);
      if (!signal.aborted) listed = found;
    } catch (error) {
      if (!signal.aborted) throw error;
    }
  }

  function search() {
    searching.abort();
    [searching, listed] = [new AbortController(), null];
    page.draw();
    refresh();
  }

  function oninput({ target }) {
    filters.text = target.value;
    keepFilter("text", target.value);
    pager.reset();
    search();
  }

  // A group with no intents is not listed, and can still be opened and paused.
  const onsubmit = () => (location.hash = links.group(filters.text));
  const box = { "aria-label": "Group name", placeholder: "Group name", required: true, maxlength: 200 };
  const finder = () =>
    h(
      "form.filters",
      { role: "search", oninput, onsubmit },
      input("text", { ...box, value: filters.text, autocapitalize: "none" }),
      button("Open", null, { type: "submit" }),
    );

  return (tenant) => {
    const line = ({ name, intents, fence }) => {
      const states = [
        fence.cancel && h("div", badge(STOPPED, "last"), muted(who(fence.cancel))),
        !fence.cancel &&
          tenant?.cancel &&
          h("div", muted("No stop of its own. Open it for its part in the tenant's.")),
        [fence, tenant].map(
          (it) => it?.paused && h("div", badge(HELD, it.selector.kind), muted(who(it.pause))),
        ),
      ];
      return row(name, h("a", { href: links.group(name) }, text(name)), count(intents, "intent"), states);
    };
    const none = filters.text || pager.cursor ? "No group matches." : "No intent is in a group.";
    const pageButtons = pager.view(listed?.cursor, !listed);
    return card(
      "Find a group",
      finder(),
      rows(listed, ["Group", "Size", "Stops and pauses"], line, none),
      pageButtons && h("footer", pageButtons),
    );
  };
}

const who = (stop) => attribution({ ...stop, reason: "" });

/** An address may have been mistyped, which no retry mends. @returns {Json} */
function refused(error) {
  if (!hasStatus(error, 400, 422)) throw error;
  return { items: [], refusal: error.message };
}

function rows(listed, columns, line, none) {
  if (!listed) return loading();
  if (listed.refusal) return h("div.body", notice("bad", text(listed.refusal)));
  return [
    damagedNotice(listed),
    listed.items.length ? table(columns, listed.items.map(line), "stacked") : empty(none),
  ];
}
