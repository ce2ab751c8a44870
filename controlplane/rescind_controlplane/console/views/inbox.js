// The inbox: everything that waits for a decision, across the tenant.

import { gather, path } from "../api.js";
import { h } from "../dom.js";
import { Pager, button, empty, heading, leftOut, loading } from "../parts.js";
import { Tray } from "../decisions.js";
import { doubtCard } from "./doubt.js";
import { matterCard } from "./request.js";

const PAGE = 20;
const EVERY = 700;
// How many intents are read again in each round, in turn. They are context, and decide nothing.
const REREAD = 2;

export function inbox(page) {
  page.title = "Inbox";
  const intents = new Map();
  const queues = [
    queue(page, "Operations in doubt", "/operations", { needs_person: true }, Tray.ofDoubts, doubtCard),
    queue(page, "Requests", "/inbox", {}, Tray.ofMatters, matterCard),
  ];

  page.watch(async () => {
    const wanted = new Set(queues.flatMap(({ tray }) => tray.entries.map(({ item }) => item.intent)));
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
    const loaded = queues.every(({ tray }) => tray.loaded);
    const nothing = loaded ? empty("Nothing is waiting for a decision.") : loading();
    return [
      heading("Inbox", "Approvals, questions, proposals, and operations whose outcome nobody knows."),
      leftOut(...queues.map((it) => it.listed())),
      sections.length ? sections : h("section.card", nothing),
    ];
  };
}

function queue(page, title, where, query, makeTray, cardOf) {
  const tray = makeTray(page);
  let last = null;
  const pager = new Pager(() => {
    tray.reset();
    refresh();
  });
  const refresh = page.watch(async () => {
    const { cursor } = pager;
    const listed = await gather(where, { ...query, limit: PAGE, cursor }, { signal: page.signal });
    if (cursor !== pager.cursor) return;
    last = listed;
    await tray.take(listed.items);
  }, EVERY);

  function view(intents) {
    if (!tray.entries.length && !pager.cursor) return null;
    const clear = tray.entries.some(({ open }) => !open) && button("Clear closed", () => tray.sweep());
    return h(
      "section.queue",
      { key: title, "aria-label": title },
      h("header", h("h2", title), h("div.tools", clear, pager.view(last?.cursor))),
      tray.entries.map((entry) => cardOf(page, entry, intents.get(entry.item.intent))),
      tray.overflowing && empty("More are waiting. Clear the closed ones to make room."),
    );
  }
  return { tray, view, listed: () => last };
}
