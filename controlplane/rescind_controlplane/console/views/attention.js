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
import { HELD, holdName } from "./groups.js";

const SHOWN = 4;

/** @param {Page} page */
export function attention(page) {
  /** @type {Json[] | null} */
  let lists = null;
  const pager = new Pager(() => refresh());
  const some = (where, query) => getAll(where, { limit: SHOWN, ...query }, { signal: page.signal });
  const refresh = page.watch(async () => {
    lists = await Promise.all([
      some("/operations", { needs_person: true }),
      some("/inbox"),
      some("/intents", { needs_person: true, cursor: pager.cursor }),
      page.get("/holds"),
    ]);
  }, 2000);

  return () => {
    if (!lists) return card("Needs a person", null, loading());
    const [operations, requests, blocked, holds] = lists;
    const rows = [
      ...operations.items.map(operationRow),
      ...requests.items.map(requestRow),
      ...blocked.items.map(blockedRow),
      ...holds.items.slice(0, SHOWN).map(holdRow),
    ];
    const more = [
      (operations.cursor || requests.cursor) && h("a", { href: links.inbox }, "More in the inbox"),
      holds.items.length > SHOWN && h("a", { href: links.groups }, "More holds"),
    ];
    const pageButtons = pager.view(blocked.cursor);
    return card(
      "Needs a person",
      more,
      damagedNotice(...lists),
      rows.length
        ? table(["Kind", "What", "Intent", "Since"], rows, "attention")
        : empty("Nothing is waiting for a person."),
      pageButtons && h("footer", muted("Blocked intents"), pageButtons),
    );
  };
}

const line = (href, ...words) => h("a.clamp.plain-link", { href }, words);

function operationRow({ intent, key, effect, state, admitted_at }) {
  const what = line(links.inbox, "Did ", text(effect, "who"), " ", code(key), " take effect?");
  return row(`op ${intent}\n${key}`, badge(OPERATIONS, state), what, intentLink(intent), ago(admitted_at));
}

function requestRow({ intent, id, kind, effect, target, text: words, at }) {
  const what = kind === "approval" ? [text(effect, "who"), " on ", text(target), ": "] : null;
  const cells = [
    badge(REQUEST_KINDS, kind),
    line(links.inbox, what, text(words)),
    intentLink(intent),
    ago(at),
  ];
  return row(`request ${intent}\n${id}`, ...cells);
}

function blockedRow(intent) {
  const { id, objective, holds, at } = intent;
  const block = holds.find((hold) => hold.kind === "blocked");
  const what = line(links.intent(id), text(objective), block?.reason && muted(" · ", text(block.reason)));
  return row(`intent ${id}`, statusBadges(intent), what, intentLink(id), ago(block?.at ?? at));
}

function holdRow({ selector, pause }) {
  const what = h("span.clamp", holdName(selector), pause.reason && muted(" · ", text(pause.reason)));
  return row(`${selector.kind} ${selector.name}`, badge(HELD, selector.kind), what, null, ago(pause.at));
}
