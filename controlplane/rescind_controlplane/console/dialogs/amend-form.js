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

/** What each field holds before it is edited. A text area gives every line ending back as \n. */
const fieldsOf = (intent) => ({
  objective: intent.objective.replace(/\r\n?/g, "\n"),
  parameters: JSON.stringify(intent.parameters, null, 2),
  ceiling: intent.ceiling,
  deadline: deadlineOf(intent),
  done_when: intent.done_when.join("\n"),
  needs: intent.needs.join("\n"),
});

/**
 * Bring the form from one version to a later one: what was not edited follows, and what was typed stays.
 * Returns what the edits now count against, and the names of the fields that both people changed.
 */
export function carryOver(before, after, dialog) {
  const [old, fresh] = [fieldsOf(before), fieldsOf(after)];
  const changed = Object.keys(old).filter((name) => old[name] !== fresh[name]);
  const contested = changed.filter((name) => ![old[name], fresh[name]].includes(dialog.value(name)));
  for (const name of changed.filter((it) => !contested.includes(it))) {
    const control = document.querySelector(`dialog[open] [name=${name}]`);
    if (control) Object.assign(control, { value: fresh[name] });
  }
  // Compared with the new parameters, the typed ones would take back each that the other person changed.
  const { parameters } = contested.includes("parameters") ? before : after;
  return { base: { ...after, parameters }, contested };
}

/** `intent` is the version that the form was opened on, and `constraints` are the latest. */
export function editor(intent, constraints) {
  const removal = (words) =>
    h("label.choice", { key: words }, input("drop", { type: "checkbox", value: words }), text(words));
  const { parameters } = fieldsOf(intent);
  return [
    field("Objective", area("objective", 2, intent.objective, { autofocus: true })),
    field("Parameters", area("parameters", 4, parameters, { class: "code", spellcheck: "false" }), "JSON"),
    field("Add constraints", area("add", 1), "one to a line"),
    constraints.length > 0 &&
      h("div.field", { role: "group" }, h("span", "Remove constraints"), constraints.map(removal)),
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
    remove_constraints: dialog.values("drop"),
  };
  if (typed("objective") !== fieldsOf(intent).objective) changes.objective = typed("objective");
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
