// The plan, as the workers have reported it.

import { h, text } from "../dom.js";
import { number } from "../format.js";
import { badge, card, empty, loading, meter, muted, scoped } from "../parts.js";
import { STEPS } from "../words.js";

const SHOWN = 200;

export function planCard({ progress }) {
  if (!progress) return card("Plan", null, loading());
  if (!progress.steps.length) return card("Plan", null, empty("No worker has set out a plan."));
  const standing = progress.steps.filter(({ state }) => state !== "replaced");
  const done = standing.filter(({ state }) => state === "completed").length;
  const step = ({ name, scope, state, why }) =>
    h("li", h("span", text(name), muted(scoped(scope), why && [" · ", text(why)])), badge(STEPS, state));
  return card(
    "Plan",
    muted(`${number(done)} of ${number(standing.length)} done`),
    h(
      "div.body",
      meter("Steps done", done, standing.length),
      h("ol.steps", { tabindex: 0, "aria-label": "Steps" }, progress.steps.slice(0, SHOWN).map(step)),
    ),
  );
}
