// Pauses and stops of the tenant and of groups, as shown on the pages of what they cover.

import { hasStatus, path } from "./api.js";
import { h, text } from "./dom.js";
import { attribution, notice } from "./parts.js";
import { links } from "./router.js";

/** A notice for the fence of a group or the tenant, if it is paused. @param {Json} fence */
export function pausedNotice({ selector, paused, pause }) {
  if (!paused) return null;
  const subject =
    selector.kind === "tenant"
      ? h("a", { href: links.tenant }, "The whole tenant")
      : ["The group ", h("a", { href: links.group(selector.name) }, text(selector.name))];
  const meaning = "Nothing in it goes on until that pause is lifted, unless it is observe-only.";
  return notice("warn", h("strong", subject, " is paused"), attribution(pause), ". ", meaning);
}

/** A notice for the hold on an effect or a label. `more` says what that means for the page. @param {Json} fence */
export function heldNotice({ selector: { kind, name }, pause }, ...more) {
  const subject = h("strong", `The ${kind} `, text(name), " is held");
  return notice("warn", subject, attribution(pause), ". ", more);
}

/**
 * A notice for the latest cancel of a group or the tenant. `more` says what that means for the page.
 * @param {Json} fence
 */
export function stoppedNotice({ selector, cancel }, ...more) {
  if (!cancel) return null;
  const subject = selector.kind === "tenant" ? "The whole tenant" : "This group";
  return notice("info", h("strong", subject, " was stopped"), attribution(cancel), ". ", more);
}

/**
 * Why a group's name matches nothing, from an answer of /name-check, with a link to each name like it.
 * @param {Json} check
 */
export const misspelt = ({ warning, similar }, link = links.group) => [
  text(warning, "spelling"),
  similar.map((name) => [" ", h("a", { href: link(name) }, "Go to ", text(name))]),
];

/**
 * Watches the tenant and the groups that `names()` gives. Returns a view: a notice for each that is paused.
 * Its `fences()` gives those fences.
 * @param {Page} page @param {() => string[]} names
 */
export function holdsOver(page, names = () => []) {
  /** @type {Json[]} */
  let fences = [];
  const read = (where) =>
    page.get(where).catch((error) => {
      if (!hasStatus(error, 422)) throw error;
    });
  page.watch(async () => {
    const found = await Promise.all(["/tenant", ...names().map((name) => path`/groups/${name}`)].map(read));
    fences = found.map((status) => status?.fence).filter((fence) => fence?.paused);
  }, 2000);
  return Object.assign(() => fences.map(pausedNotice), { fences: () => fences });
}
