// The inbox: everything that waits for a decision, across the tenant.

import { getAll, path } from "../api.js";
import { DecisionList } from "../decisions.js";
import { h } from "../dom.js";
import { button, damagedNotice, empty, heading, loading, Pager } from "../parts.js";
import { doubtCard } from "./doubt.js";
import { requestCard } from "./request.js";

const PAGE = 20;
const EVERY = 700;
// How many intents are read again in each round, in turn. They are context, and decide nothing.
const REREAD = 2;

/** @param {Page} page */
export function inbox(page) {
  page.title = "Inbox";
  const intents = new Map();
  const queues = [
    queue(
      page,
      "Operations in doubt",
      "/operations",
      { needs_person: true },
      DecisionList.ofOperations,
      doubtCard,
    ),
    queue(page, "Requests", "/inbox", {}, DecisionList.ofRequests, requestCard),
  ];

  page.watch(async () => {
    const wanted = new Set(queues.flatMap(({ list }) => list.entries.map(({ item }) => item.intent)));
    for (const id of intents.keys()) if (!wanted.has(id)) intents.delete(id);
    const unread = [...wanted].filter((id) => !intents.has(id)).slice(0, PAGE);
    for (const id of [...unread, ...[...intents.keys()].slice(0, REREAD)]) {
      const intent = await page.get(path`/intents/${id}`);
      intents.delete(id);
      intents.set(id, intent);
    }
  }, EVERY);

  return () => {
    const sections = queues.map((it) => it.view(intents)).filter(Boolean);
    const loaded = queues.every(({ list }) => list.loaded);
    const nothing = loaded ? empty("Nothing is waiting for a decision.") : loading();
    return [
      heading("Inbox", "Approvals, questions, proposals, and operations whose outcome nobody knows."),
      damagedNotice(...queues.map((it) => it.listed())),
      sections.length ? sections : h("section.card", nothing),
    ];
  };
}

/** @param {Page} page */
function queue(page, title, where, query, makeList, cardOf) {
  const list = makeList(page);
  /** @type {Listing | null} */
  let last = null;
  const pager = new Pager(() => {
    list.reset();
    refresh();
  });
  const refresh = page.watch(async () => {
    const { cursor } = pager;
    const listed = await getAll(where, { ...query, limit: PAGE, cursor }, { signal: page.signal });
    if (cursor !== pager.cursor) return;
    last = listed;
    await list.take(listed.items);
  }, EVERY);

  function view(intents) {
    if (!list.entries.length && !pager.cursor) return null;
    const clear = list.entries.some(({ open }) => !open) && button("Clear closed", () => list.clearClosed());
    return h(
      "section.queue",
      { key: title, "aria-label": title },
      h("header", h("h2", title), h("div.tools", clear, pager.view(last?.cursor))),
      list.entries.map((entry) => cardOf(page, entry, intents.get(entry.item.intent))),
      list.overflowing && empty("More are waiting. Clear the closed ones to make room."),
    );
  }
  return { list, view, listed: () => last };
}
