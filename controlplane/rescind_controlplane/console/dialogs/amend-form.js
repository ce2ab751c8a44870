// The fields of an amendment, and the patch that they add up to.

import { messageOf, parse } from "../api.js";
import { h, text } from "../dom.js";
import { field, input, select } from "../parts.js";

const LEVELS = ["observe", "propose", "minor", "bounded", "consequential", "privileged"];

const area = (name, rows, content = "", more = {}) => h("textarea", { name, rows, ...more }, content);
const lines = (typed) =>
  typed
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);
const same = (a, b) => JSON.stringify(a) === JSON.stringify(b);
const isObject = (it) => it != null && Object.getPrototypeOf(it) === Object.prototype;
const deadlineOf = (intent) => intent.deadline?.slice(0, 16) ?? "";

export function editor(intent) {
  const removal = (words, value) =>
    h("label.choice", input("drop", { type: "checkbox", value }), text(words));
  const parameters = JSON.stringify(intent.parameters, null, 2);
  return [
    field("Objective", area("objective", 2, intent.objective, { autofocus: true })),
    field("Parameters", area("parameters", 4, parameters, { class: "code", spellcheck: "false" }), "JSON"),
    field("Add constraints", area("add", 1), "one to a line"),
    intent.constraints.length > 0 &&
      h("div.field", { role: "group" }, h("span", "Remove constraints"), intent.constraints.map(removal)),
    h(
      "div.pair",
      field(
        "Ceiling",
        select(
          { name: "ceiling" },
          LEVELS.map((level) => [level, level]),
          intent.ceiling,
        ),
      ),
      field("Deadline", input("deadline", { type: "datetime-local", value: deadlineOf(intent) }), "UTC"),
      field("Done when", area("done_when", 1, intent.done_when.join("\n")), "one check to a line"),
      field("Workers need", area("needs", 1, intent.needs.join("\n")), "one label to a line"),
    ),
  ];
}

export function edits(intent, dialog) {
  const typed = (name) => dialog.value(name);
  const changes = {
    parameters: mergePatch(intent.parameters, parameters(typed("parameters"))),
    add_constraints: lines(typed("add")),
    remove_constraints: dialog.values("drop").map((n) => intent.constraints[n]),
  };
  // A text area gives every line ending back as \n.
  if (typed("objective") !== intent.objective.replace(/\r\n?/g, "\n")) changes.objective = typed("objective");
  if (typed("ceiling") !== intent.ceiling) changes.ceiling = typed("ceiling");
  for (const name of ["done_when", "needs"]) {
    if (typed(name) !== intent[name].join("\n")) changes[name] = lines(typed(name));
  }
  if (typed("deadline") !== deadlineOf(intent)) {
    if (typed("deadline")) changes.deadline = new Date(`${typed("deadline")}Z`).toISOString();
    else changes.no_deadline = true;
  }
  return changes;
}

function parameters(typed) {
  let parsed;
  try {
    parsed = parse(typed.trim() || "{}");
  } catch (error) {
    throw new Error(`The parameters are not JSON: ${messageOf(error)}`);
  }
  if (!isObject(parsed)) throw new Error("The parameters must be a JSON object.");
  return parsed;
}

/** The JSON merge patch (RFC 7386) that turns one object into the other. */
function mergePatch(before, after) {
  const removed = Object.keys(before).filter((name) => !Object.hasOwn(after, name));
  const changed = Object.entries(after).filter(([name, it]) => !same(before[name], it));
  const nested = ([name, it]) => [
    name,
    isObject(it) && isObject(before[name]) ? mergePatch(before[name], it) : it,
  ];
  return Object.fromEntries([...removed.map((name) => [name, null]), ...changed.map(nested)]);
}
