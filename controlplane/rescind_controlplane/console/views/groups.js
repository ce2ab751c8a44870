// Finding a group, and the pauses and holds that cover many intents.

import { h, text } from "../dom.js";
import { ago } from "../format.js";
import {
  badge,
  button,
  card,
  damagedNotice,
  empty,
  heading,
  input,
  loading,
  Pager,
  row,
  table,
} from "../parts.js";
import { links } from "../router.js";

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
  let holds = null;
  /** @type {string[] | null} */
  let recent = null;
  const pager = new Pager(() => refresh(), "holds");
  const refresh = page.watch(async () => (holds = await page.get("/holds", { cursor: pager.cursor })), 2000);
  page.watch(async () => {
    const { items } = await page.get("/intents");
    recent = [...new Set(items.flatMap((intent) => intent.groups))].slice(0, 20).sort();
  }, 10_000);

  const onsubmit = ({ target }) => (location.hash = links.group(target.elements.group.value));
  const finder = () =>
    h(
      "form.filters",
      { onsubmit },
      input("group", { "aria-label": "Group name", placeholder: "Group name", required: true }),
      button("Open", null, { type: "submit" }),
    );
  const groupRow = (name) => row(name, h("a", { href: links.group(name) }, text(name)));
  const holdRow = ({ selector, pause }) => {
    const cells = [holdName(selector), text(pause.actor), h("span.clamp", text(pause.reason)), ago(pause.at)];
    return row(`${selector.kind} ${selector.name}`, badge(HELD, selector.kind), ...cells);
  };
  const listing = (rows, columns, none) =>
    rows ? (rows.length ? table(columns, rows) : empty(none)) : loading();

  return () => [
    heading(
      "Groups",
      "Stop or pause many intents at once.",
      h("a.button", { href: links.tenant }, "Whole tenant"),
    ),
    card(
      "In force",
      pager.view(holds?.cursor),
      damagedNotice(holds),
      listing(
        holds?.items.map(holdRow),
        ["Hold", "On", "By", "Reason", "Since"],
        "Nothing is paused or held.",
      ),
    ),
    card(
      "Find a group",
      finder(),
      listing(recent?.map(groupRow), ["Groups of the newest intents"], "The newest intents are in no group."),
    ),
  ];
}
