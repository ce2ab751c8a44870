// The intents that have an undo which failed. No receipt covers those, since an undo comes after its stop.

import { getAll, hasStatus } from "../api.js";
import { h, text } from "../dom.js";
import { ago } from "../format.js";
import { REMEDIES } from "../labels.js";
import { badge, card, code, damagedNotice, empty, intentLink, Pager, row, table } from "../parts.js";
import { links } from "../router.js";

const SHOWN = 5;

/** @param {Json} intent */
export function undoRow({ id, needs_person: [{ about, key, since }, ...others] }) {
  const words = [
    text(about, "who"),
    " ",
    code(key),
    " has not been undone",
    others.length > 0 && ", and others",
  ];
  const what = h("a.clamp.plain-link", { href: links.intent(id) }, words);
  return row(`undo ${id}`, badge(REMEDIES, "failed"), what, intentLink(id), since && ago(since));
}

/**
 * Watches those of a group, or of the whole tenant. Returns a view, which is empty while there are none.
 * @param {Page} page @param {string} [group]
 */
export function failedUndos(page, group) {
  /** @type {Listing | null} */
  let listed = null;
  const pager = new Pager(() => refresh(), "undos");
  const query = { need: "failed_undo", group, limit: SHOWN };
  const refresh = page.watch(async () => {
    try {
      listed = await pager.read((cursor) =>
        getAll("/intents", { ...query, cursor }, { signal: page.signal }),
      );
    } catch (error) {
      // A group's page says what is wrong with its name.
      if (!hasStatus(error, 422)) throw error;
    }
  }, 2000);

  return () => {
    if (!listed || !(listed.items.length || listed.damaged.length || pager.cursor)) return null;
    const rows = listed.items.map(undoRow);
    return card(
      "Undos that failed",
      pager.view(listed.cursor),
      damagedNotice(listed),
      rows.length ? table(["Kind", "What", "Intent", "Since"], rows, "attention") : empty("No more here."),
    );
  };
}
