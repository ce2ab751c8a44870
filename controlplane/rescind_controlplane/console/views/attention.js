// What needs a person, in brief, most serious first.

import { getAll } from "../api.js";
import { h, text } from "../dom.js";
import { ago } from "../format.js";
import { OPERATIONS, REQUEST_KINDS } from "../labels.js";
import {
  badge,
  card,
  code,
  damagedNotice,
  empty,
  intentLink,
  loading,
  muted,
  Pager,
  row,
  statusBadges,
  table,
} from "../parts.js";
import { links } from "../router.js";
import { undoRow } from "./failed-undos.js";
import { HELD, holdName } from "./groups.js";

const SHOWN = 4;

/** @param {Page} page */
export function attention(page) {
  /** @type {Json[] | null} */
  let lists = null;
  const undoPager = new Pager(() => refresh(), "undos");
  const blockedPager = new Pager(() => refresh(), "blocked");
  const some = (where, query) => getAll(where, { limit: SHOWN, ...query }, { signal: page.signal });
  const refresh = page.watch(async () => {
    lists = await Promise.all([
      undoPager.read((cursor) => some("/intents", { need: "failed_undo", cursor })),
      some("/operations", { needs_person: true }),
      some("/inbox"),
      blockedPager.read((cursor) => some("/intents", { need: "blocked", cursor })),
      page.get("/holds"),
    ]);
  }, 2000);

  return () => {
    if (!lists) return card("Needs a person", null, loading());
    const [undos, operations, requests, blocked, holds] = lists;
    const rows = [
      ...undos.items.map(undoRow),
      ...operations.items.map(operationRow),
      ...requests.items.map(requestRow),
      ...blocked.items.map(blockedRow),
      ...holds.items.slice(0, SHOWN).map(holdRow),
    ];
    const more = [
      (operations.cursor || requests.cursor) && h("a", { href: links.inbox }, "More in the inbox"),
      holds.items.length > SHOWN && h("a", { href: links.groups }, "More holds"),
    ];
    const partial = undoPager.cursor || blockedPager.cursor || lists.some((list) => list.damaged.length);
    return card(
      "Needs a person",
      more,
      damagedNotice(...lists),
      rows.length
        ? table(["Kind", "What", "Intent", "Since"], rows, "attention")
        : empty(partial ? "Nothing more to show here." : "Nothing is waiting for a person."),
      footer("Intents with a failed undo", undoPager.view(undos.cursor)),
      footer("Blocked intents", blockedPager.view(blocked.cursor)),
    );
  };
}

const footer = (about, buttons) => buttons && h("footer", { key: about }, muted(about), buttons);

const line = (href, ...words) => h("a.clamp.plain-link", { href }, words);

const inInbox = (intent, kind, id) =>
  `${links.inbox}?intent=${encodeURIComponent(intent)}&${kind}=${encodeURIComponent(id)}`;

function operationRow({ intent, key, effect, state, admitted_at }) {
  const named = [text(effect, "who"), " ", code(key)];
  // One that is committed needs a person only if two of its attempts were.
  const known = { partial: " was partly applied", committed: " took effect more than once" }[state];
  const what = line(
    inInbox(intent, "operation", key),
    known ? [named, known] : ["Did ", named, " take effect?"],
  );
  return row(`op ${intent}\n${key}`, badge(OPERATIONS, state), what, intentLink(intent), ago(admitted_at));
}

function requestRow({ intent, id, kind, effect, target, text: words, at }) {
  const what = kind === "approval" ? [text(effect, "who"), " on ", text(target), ": "] : null;
  const cells = [
    badge(REQUEST_KINDS, kind),
    line(inInbox(intent, "request", id), what, text(words)),
    intentLink(intent),
    ago(at),
  ];
  return row(`request ${intent}\n${id}`, ...cells);
}

function blockedRow(intent) {
  const { id, objective, holds, needs_person } = intent;
  const [{ about, since }] = needs_person;
  const why = holds.find((hold) => hold.kind === "blocked" && !hold.scope)?.reason || about;
  const what = line(links.intent(id), text(objective), why && muted(" · ", text(why)));
  return row(`intent ${id}`, statusBadges(intent), what, intentLink(id), since && ago(since));
}

function holdRow({ selector, pause }) {
  const what = h("span.clamp", holdName(selector), pause.reason && muted(" · ", text(pause.reason)));
  return row(`${selector.kind} ${selector.name}`, badge(HELD, selector.kind), what, null, ago(pause.at));
}
