// What a stop would touch, in figures.

import { h } from "../dom.js";
import { number } from "../format.js";

const FIGURES = [
  ["runs", "Runs to stop"],
  ["queued_tasks", "Waiting tasks"],
  ["unsettled_operations", "Unsettled, may still land", "warn"],
  ["committed_operations", "Already took effect", "effect"],
];

export function figures(rows) {
  const figure = ([label, n, tone]) => h("div", { class: n > 0 && tone }, h("dt", label), h("dd", number(n)));
  return h("dl.figures", rows.map(figure));
}

export const impactFigures = (impact) =>
  figures(FIGURES.map(([name, label, tone]) => [label, impact[name] ?? 0, tone]));
