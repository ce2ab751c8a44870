// Keys that work on every page.

import { help } from "./dialogs/help.js";
import { links } from "./router.js";

const SECTIONS = { f: links.fleet(), i: links.inbox, g: links.groups };
const STEPS = { j: 1, k: -1, ArrowDown: 1, ArrowUp: -1 };

export function listenForKeys(currentPage) {
  let going = false;
  document.addEventListener("keydown", (event) => {
    const { key } = event;
    const target = /** @type {HTMLElement} */ (event.target);
    const page = currentPage();
    if (!page || event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]"))
      return;
    const place = going && SECTIONS[key];
    const typing = target.matches("input, textarea, select");
    going = !typing && !going && key === "g";
    const row = target.closest("[data-row]");

    if (key === "ArrowDown" && target.id === "search") step(null, 1);
    else if (typing) return key === "Escape" && (row ?? page.root).focus({ preventScroll: true });
    else if (place) location.hash = place;
    else if (key === "?") help(page);
    else if (key === "/") search();
    // Outside a list, the arrows scroll the page as they always do.
    else if (key in STEPS && (row || key.length === 1)) step(row, STEPS[key]);
    else if (key === "Enter" && target === row)
      /** @type {HTMLElement | null} */ (row.querySelector("a, button"))?.click();
    else if (/^[a-z]$/.test(key) && shortcut(key)) press(shortcut(key));
    else return;
    event.preventDefault();
  });
}

const shortcut = (key) => document.querySelector(`[aria-keyshortcuts=${key}]`);

function press(button) {
  button.focus();
  button.click();
}

function step(from, by) {
  const rows = [...document.querySelectorAll("[data-row]")];
  const wanted = document.activeElement?.id === "search" && document.querySelector(".intents [data-row]");
  const next = wanted || rows[from ? rows.indexOf(from) + by : 0];
  if (next instanceof HTMLElement) next.focus();
}

function search() {
  const box = () => /** @type {HTMLInputElement | null} */ (document.getElementById("search"));
  const focus = () => box()?.select();
  if (box()) return focus();
  addEventListener("hashchange", () => queueMicrotask(focus), { once: true });
  location.hash = links.fleet();
}
