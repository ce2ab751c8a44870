// The plan, as the workers have reported it.

import { h, text } from "../dom.js";
import { number } from "../format.js";
import { rewordCancelled, STEPS } from "../labels.js";
import { badge, card, empty, loading, meter, muted, scoped } from "../parts.js";

const SHOWN = 200;

export function planCard({ progress }) {
  if (!progress) return card("Plan", null, loading());
  if (!progress.steps.length) return card("Plan", null, empty("No worker has set out a plan."));
  const total = progress.steps.length;
  const done = progress.steps.filter(({ state }) => state === "completed").length;
  const step = ({ name, scope, state, why }, n) => {
    const repeated = why === progress.steps[n - 1]?.why;
    const note = why && !repeated && h("div.muted", text(state === "replaced" ? rewordCancelled(why) : why));
    return h("li", h("div", text(name), muted(scoped(scope)), note), badge(STEPS, state));
  };
  return card(
    "Plan",
    muted(`${number(done)} of ${number(total)} done`),
    h(
      "div.body",
      meter("Steps done", done, total),
      h("ol.steps", { tabindex: 0, "aria-label": "Steps" }, progress.steps.slice(0, SHOWN).map(step)),
    ),
  );
}
