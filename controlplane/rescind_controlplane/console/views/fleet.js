// The fleet: what needs a person, then every intent.

import { keepFilter, readFilters } from "../address.js";
import { get, getAll, hasStatus, path } from "../api.js";
import { h, text } from "../dom.js";
import { ago, clock, count, number } from "../format.js";
import { holdsOver, misspelt } from "../holds.js";
import { icon } from "../icons.js";
import { STATUSES } from "../labels.js";
import {
  button,
  card,
  code,
  damagedNotice,
  empty,
  groupChip,
  heading,
  input,
  loading,
  muted,
  notice,
  Pager,
  row,
  select,
  statusBadges,
  table,
} from "../parts.js";
import { links } from "../router.js";
import { attention } from "./attention.js";

const ROWS = 50;
const TYPING = 200;
const EVERY = 3000;
// A search that took more requests than this is not repeated unasked.
const CHEAP = 3;

/** @param {Page} page */
export function fleet(page) {
  page.title = "Fleet";
  const needs = attention(page);
  const filters = readFilters("text", "status", "group");
  const held = holdsOver(page, () => (filters.group ? [filters.group] : []));
  const pager = new Pager(() => search(0), "page");
  const start = page.searches(EVERY);
  let found;

  function search(delay) {
    /** @type {Listing & {exact?: Json | null, at?: number, refusal?: string, spelling?: Json, frozen?: boolean}} */
    const mine = { items: [], pages: 0, damaged: [] };
    found = mine;

    const onPage = (sofar) => {
      if (!mine.at) Object.assign(mine, sofar);
      page.draw();
    };
    const read = async (signal) => {
      // New intents would push the row that someone has reached off the page.
      mine.frozen = Boolean(document.activeElement?.closest(".intents"));
      if (mine.refusal || (mine.at && (mine.frozen || mine.pages > CHEAP))) return;
      try {
        mine.exact = pager.cursor ? null : await exactly(filters.text, signal);
        const asked = { ...filters, limit: ROWS, cursor: pager.cursor };
        if (filters.group && !mine.spelling?.in_use)
          mine.spelling = await get("/name-check", { group: filters.group }, { signal });
        // Finding nothing would take a search of every intent.
        const none = mine.spelling?.warning && { items: [], cursor: null };
        Object.assign(mine, none || (await getAll("/intents", asked, { signal, onPage })), {
          at: Date.now(),
        });
      } catch (error) {
        if (!hasStatus(error, 400, 422)) throw error;
        mine.refusal = error.message;
      }
    };
    start(delay, read);
  }

  function oninput({ target }) {
    filters[target.name] = target.value;
    keepFilter(target.name, target.value);
    pager.reset();
    search(TYPING);
  }

  function onsubmit() {
    if (found.exact) location.hash = links.intent(found.exact.id);
  }

  function controls() {
    const statuses = [
      ["", "Any status"],
      ...Object.entries(STATUSES).map(([name, [words]]) => [
        name,
        name === "completed" ? "Completed or idle" : words,
      ]),
    ];
    const box = (name, label, more) =>
      input(name, { "aria-label": label, value: filters[name], maxlength: 200, ...more });
    const searchBox = box("text", "Search", {
      id: "search",
      placeholder: "Search by id, objective or group",
    });
    return h(
      "form.filters",
      { role: "search", oninput, onsubmit },
      h("div.search", icon("search"), searchBox, h("kbd", "/")),
      select({ name: "status", "aria-label": "Status" }, statuses, filters.status),
      box("group", "Group", { placeholder: "In group" }),
      h("button", { hidden: true }),
    );
  }

  function results() {
    const { exact, items, pages, at, cursor, refusal, frozen, spelling } = found;
    if (refusal)
      return [h("div.body", notice("bad", text(refusal))), pager.cursor && h("footer", pager.view(null))];
    const others = items.filter((it) => it.id !== exact?.id);
    const rows = [exact && intentRow(exact, true), ...others.map((it) => intentRow(it))].filter(Boolean);
    const nothing = Object.values(filters).some(Boolean)
      ? "No intent matches."
      : ["No intents yet. Make one with ", h("code", "rescind create 'Pay for order 881'"), "."];
    const old = at &&
      (frozen || pages > CHEAP) && [` as of ${clock(at)} UTC `, button("Refresh", () => search(0))];
    return [
      damagedNotice(found),
      !at &&
        loading(pages ? `Searching… ${count(pages, "page")} read, ${number(items.length)} found` : undefined),
      rows.length > 0 && table(["Objective", "Status", "Id", "Groups", "Version", "Set"], rows, "intents"),
      at && !rows.length && empty(nothing),
      spelling?.warning &&
        h(
          "div.body",
          notice(
            "warn",
            misspelt(spelling, (group) => links.fleet({ ...filters, group })),
          ),
        ),
      h(
        "footer",
        at && h("span.muted", { role: "status" }, count(rows.length, "intent"), old),
        pager.view(at && cursor, !at),
      ),
    ];
  }

  search(0);
  return () => [heading("Fleet"), held(), needs(), card("Intents", controls(), results())];
}

/** An id is looked up directly, so it is found at once however old the intent is. */
async function exactly(id, signal) {
  if (!id) return null;
  return get(path`/intents/${id}`, {}, { signal }).catch((error) => {
    if (hasStatus(error, 404, 422)) return null;
    throw error;
  });
}

function intentRow(intent, exact) {
  const { id, objective, groups, version, at } = intent;
  return row(
    id,
    h("a.clamp.plain-link", { href: links.intent(id) }, text(objective)),
    statusBadges(intent),
    h("span.clamp", code(id), exact && muted(" exact id")),
    [groups.slice(0, 2).map(groupChip), groups.length > 2 && muted(`+${groups.length - 2}`)],
    `v${version}`,
    ago(at),
  );
}
