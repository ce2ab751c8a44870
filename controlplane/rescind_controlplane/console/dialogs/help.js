import { Dialog } from "../dialog.js";
import { h } from "../dom.js";
import { facts } from "../parts.js";

const KEYS = [
  ["/", "Search the fleet"],
  ["j k", "Next and previous row; then the arrows work too"],
  ["Enter", "Open the row"],
  ["g f", "Go to the fleet"],
  ["g i", "Go to the inbox"],
  ["g g", "Go to groups"],
  ["s", "Stop this intent or group, after showing what that would touch"],
  ["t", "Stop the turn that is running, in a conversation"],
  ["p", "Pause, likewise"],
  ["a", "Amend this intent"],
  ["u", "Undo what it did, after a dry run"],
  ["Esc", "Close a dialog, or leave a field"],
  ["?", "Show this list"],
];

/** @param {Page} page */
export function help(page) {
  const keys = (names) => names.split(" ").map((name) => h("kbd", name));
  const body = () => facts(KEYS.map(([names, does]) => [keys(names), does]));
  new Dialog(page).show(() => ({ title: "Keyboard", body: body() }));
}
