// What a stop would touch, in figures.

import { h } from "../dom.js";
import { count, number } from "../format.js";
import { notice } from "../parts.js";

const FIGURES = [
  ["runs", "Runs to stop"],
  ["queued_tasks", "Waiting tasks"],
  ["unsettled_operations", "Unsettled, may still land", "warn"],
  ["committed_operations", "Already took effect", "effect"],
];

const counting = () => h("span.spinner", { role: "img", "aria-label": "Counting" });

function figures(rows) {
  const figure = ([label, n, tone]) =>
    h("div", { class: n > 0 && tone }, h("dt", label), h("dd", n === null ? counting() : number(n)));
  return h("dl.figures", rows.map(figure));
}

/** As large as the figures that replace it, so that Stop does not move from under the pointer. */
export const uncounted = () => figures(FIGURES.map(([, label]) => [label, null]));

export function impactFigures(impact) {
  const { observed } = impact;
  const named = (name, label) => (observed && name === "runs" ? "Runs under way" : label);
  const which = `${count(observed ?? 0, "intent")} here ${observed === 1 ? "is" : "are"} observe-only`;
  return [
    observed > 0 &&
      notice("bad", h("strong", "Not fenced: "), which, ". Such runs go on, and are refused nothing."),
    figures(FIGURES.map(([name, label, tone]) => [named(name, label), impact[name] ?? 0, tone])),
  ];
}
