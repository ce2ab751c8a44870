// The inbox: everything that waits for a decision across the tenant, or the one item that a link names.

import { getAll, hasStatus } from "../api.js";
import { DecisionList } from "../decisions.js";
import { h, text } from "../dom.js";
import { button, damagedNotice, empty, heading, loading, muted, notice, Pager } from "../parts.js";
import { links } from "../router.js";
import { session } from "../session.js";
import { identity } from "../shell.js";
import { doubtCards } from "./doubt.js";
import { failedUndos } from "./failed-undos.js";
import { requestCard } from "./request.js";

const PAGE = 20;
const EVERY = 700;

/** @param {Page} page */
export function inbox(page, { query }) {
  page.title = "Inbox";
  page.aroundDraw = keepButtonsStill;
  const requests = { list: DecisionList.ofRequests(page), card: (entry) => requestCard(page, entry) };
  const doubts = { list: DecisionList.ofOperations(page), card: doubtCards(page) };
  const intent = query.get("intent") ?? "";
  if (query.has("request")) return linked(page, requests, "request", { intent, id: query.get("request") });
  if (query.has("operation"))
    return linked(page, doubts, "operation", { intent, key: query.get("operation") });

  const queues = [
    queue(page, doubts, "Operations in doubt", "/operations", { needs_person: true }),
    queue(page, requests, "Requests", "/inbox", {}),
  ];
  const undos = failedUndos(page);
  const clear = () => {
    for (const { list } of queues) list.clearClosed();
  };

  return () => {
    const loaded = queues.every(({ list }) => list.loaded);
    const all = queues.flatMap((from) => from.list.entries.map((entry) => ({ from, entry })));
    // What comes later goes below both kinds, or a new doubt would push every request down.
    const later = all.filter(({ entry }) => entry.arrival).sort((a, b) => a.entry.arrival - b.entry.arrival);
    const first = (wanted) => all.filter(({ from, entry }) => from === wanted && !entry.arrival);
    const sections = [...queues.map((it) => section(it.title, first(it))), section("New", later)];
    const paged = queues.some(({ pager }) => pager.cursor);
    const nothing = empty(paged ? "Nothing is waiting on this page." : "Nothing is waiting for a decision.");
    const about = "Approvals, questions, proposals, operations whose outcome nobody knows, and failed undos.";
    const off = all.every(({ entry }) => entry.open);
    // One listing may be failing while the other has something to show.
    const ready = loaded || page.stale;
    return [
      heading("Inbox", about, button("Clear closed", clear, { off })),
      damagedNotice(...queues.map((it) => it.listed())),
      ready && all.length ? sections : h("section.card", loaded ? nothing : loading()),
      queues.some(({ list }) => list.overflowing) &&
        empty("More are waiting. Clear the closed ones to make room."),
      queues.map((it) => it.paging()),
      undos(),
    ];
  };
}

/**
 * When a card grows, scroll so that the buttons which are about to be pressed stay where they are.
 * A browser's own anchoring keeps the top of the screen still, which is not where the finger is.
 */
function keepButtonsStill() {
  const top = (it) => it.getBoundingClientRect().top;
  const fromMiddle = (it) => Math.abs(top(it) - innerHeight / 2);
  const pointed =
    matchMedia("(hover: hover)").matches && document.querySelector(".decidable:hover .controls");
  const open = [...document.querySelectorAll(".decidable:not(.closed) .controls")];
  const anchor = [pointed, ...open.sort((a, b) => fromMiddle(a) - fromMiddle(b))].find(
    (it) => it && top(it) > 0 && top(it) < innerHeight,
  );
  if (!anchor) return () => {};
  const before = top(anchor);
  return () => {
    const moved = anchor.isConnected ? top(anchor) - before : 0;
    if (Math.abs(moved) >= 1) scrollBy(0, moved);
  };
}

function section(title, shown) {
  const cards = shown.map(({ from, entry }) => from.card(entry));
  return cards.length > 0 && h("section.queue", { key: title, "aria-label": title }, h("h2", title), cards);
}

/** @param {Page} page */
function queue(page, { list, card }, title, where, query) {
  /** @type {Listing | null} */
  let last = null;
  const turn = () => {
    list.reset();
    last = null;
    refresh();
  };
  const pager = new Pager(turn, where === "/inbox" ? "requests" : "doubts");
  const refresh = page.watch(async () => {
    const { cursor } = pager;
    const listed = await getAll(where, { ...query, limit: PAGE, cursor }, { signal: page.signal }).catch(
      (error) => {
        // The address has a cursor that the control plane never gave.
        if (!cursor || !hasStatus(error, 400, 422)) throw error;
        pager.reset();
      },
    );
    if (!listed || cursor !== pager.cursor) return;
    last = listed;
    await list.take(listed.items);
  }, EVERY);

  function paging() {
    const buttons = pager.view(last?.cursor);
    const named = { key: title, role: "group", "aria-label": `Pages of ${title.toLowerCase()}` };
    return buttons && h("div.tools", named, muted(title), buttons);
  }
  return { title, list, card, pager, paging, listed: () => last };
}

/**
 * What a notification links to, in whatever state it is now. Opening it only reads.
 * @param {Page} page
 */
function linked(page, { list, card }, noun, name) {
  /** @type {Json | null} */
  let entry = null;
  /** @type {Json | null} */
  let missing = Object.values(name).every(Boolean) ? null : { message: "the link is incomplete" };

  async function load() {
    // An operation may be in doubt again on a later attempt, which is a new decision.
    if (entry && !(entry.now?.needs_person && !entry.missing)) return entry.reread();
    try {
      const found = await page.get(list.kind.address(name));
      entry = list.entry({ ...found, intent: name.intent });
      entry?.learn(found);
      missing = null;
    } catch (error) {
      if (!hasStatus(error, 400, 404, 422)) throw error;
      missing = error;
    }
  }

  if (!missing) page.watch(load, EVERY);
  return () => [
    heading("Inbox"),
    h(
      "section.queue",
      h("h2.unshown", `The ${noun} in the link`),
      missing ? notFound(noun, missing) : entry ? card(entry) : loading(),
    ),
    // After the card, so that a phone shows the card's buttons at once.
    h("p", h("a.button", { href: links.inbox }, "See the whole inbox")),
  ];
}

/** @param {string} noun @param {Json} error */
function notFound(noun, { message, problem }) {
  if (problem?.code === "archived")
    return notice("info", h("strong", "Nothing is left to decide: "), text(message), ".");
  return notice(
    "warn",
    h("p", h("strong", `This ${noun} was not found: `), text(message), "."),
    h(
      "p",
      ["You are signed in as ", identity(session.principal), ". "],
      "If the link is for another tenant, sign out, and sign in here with a token of that one.",
    ),
  );
}
