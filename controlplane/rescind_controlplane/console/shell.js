// The bar above every page: where you are, who you are, and whether the page is live.

import { help } from "./dialogs/help.js";
import { h, text } from "./dom.js";
import { clock, duration, sentence } from "./format.js";
import { icon } from "./icons.js";
import { button } from "./parts.js";
import { links } from "./router.js";
import { session, signOut } from "./session.js";
import { nextTheme, theme } from "./theme.js";

const COUNTED = 20;
/** @type {[name: string, href: string, sections: string[]][]} */
const SECTIONS = [
  ["Fleet", links.fleet(), ["", "intents"]],
  ["Inbox", links.inbox, ["inbox"]],
  ["Operations", links.operations, ["operations"]],
  ["Groups", links.groups, ["groups", "tenant"]],
];

export const brand = () => h("span.brand", h("img", { src: "/console/icon.svg", alt: "" }), "Rescind");

export const identity = (who) =>
  h("span.identity", text(who.actor, "who"), " ", h("span.chip", who.role), " in ", text(who.tenant));

/** @param {Page} page */
export function shell(page, section) {
  let waiting = "";
  page.watch(async () => {
    const lists = await Promise.all([
      page.get("/inbox", { limit: COUNTED }),
      page.get("/operations", { needs_person: true, limit: COUNTED }),
      page.get("/intents", { need: "failed_undo", limit: COUNTED }),
    ]);
    const total = lists.flatMap((list) => list.items).length;
    waiting = total ? `${total}${lists.some((list) => list.cursor) ? "+" : ""}` : "";
  }, 3000);

  const place = ([name, href, sections]) =>
    h(
      "a",
      { href, "aria-current": sections.includes(section) && "page" },
      name,
      name === "Inbox" && waiting && h("span.count", { "aria-label": `${waiting} waiting` }, waiting),
    );
  const changeTheme = () => {
    nextTheme();
    page.draw();
  };
  const quiet = { kind: "quiet" };
  const themed = { ...quiet, key: "theme", shape: "theme" };

  return () => [
    button("Skip to content", () => page.root.focus(), { kind: "skip" }),
    h(
      "header.bar",
      brand(),
      h("nav", { "aria-label": "Sections" }, SECTIONS.map(place)),
      h("span.liveness", { class: page.stale && "stale" }, page.stale ? "Stale" : "Live"),
      identity(session.principal),
      h(
        "div.tools",
        button(sentence(theme()), changeTheme, { ...themed, "aria-label": `Theme: ${theme()}` }),
        button("Keys", () => help(page), { kind: "quiet keys" }),
        button("Sign out", signOut, quiet),
      ),
    ),
    page.stale && staleness(page.stale),
  ];
}

function staleness({ since, why }) {
  return h(
    "section.staleness",
    { "aria-label": "Connection" },
    icon("alert"),
    h(
      "span",
      { role: "alert" },
      h("strong", `This view is stale since ${clock(since)} UTC`),
      ": ",
      text(why),
      ". Decisions are off. You can still try to stop work.",
    ),
    h("span.age", `${duration(Math.max(Date.now() - since, 1000))} old, retrying`),
  );
}
