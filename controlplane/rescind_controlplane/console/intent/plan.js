// The plan, as the workers have reported it, with what the ledger says of steps that were set aside.

import { h, text } from "../dom.js";
import { number } from "../format.js";
import { OPERATIONS, REACHED, rewordCancelled, STEPS } from "../labels.js";
import { badge, card, empty, loading, meter, muted, scoped } from "../parts.js";
import { standing } from "./writes.js";

const SHOWN = 200;

/** @param {Json} step */
function stateBadge({ state, reached, write_state }) {
  if (state !== "replaced") return badge(STEPS, state);
  if (write_state) return badge(OPERATIONS, write_state);
  return reached ? badge(REACHED, reached) : badge(STEPS, state);
}

/** @param {IntentModel} model */
export function planCard({ progress, loaded }) {
  if (!progress) return card("Plan", null, loading());
  if (!progress.steps.length) return card("Plan", null, empty("No worker has set out a plan."));
  const total = progress.steps.length;
  const done = progress.steps.filter(({ state }) => state === "completed").length;
  const outdated = progress.steps.filter(({ reached }) => reached === "completed").length;
  const setAside = progress.steps.some(({ state }) => state === "replaced");
  const earlier = progress.writes.filter(({ version }) => setAside || version < loaded.version);
  const step = (it, n) => {
    const { name, scope, state, why, writes } = it;
    const repeated = why === progress.steps[n - 1]?.why;
    const note = why && !repeated && h("div.muted", text(state === "replaced" ? rewordCancelled(why) : why));
    const wrote = writes && h("div.wrote", text(writes));
    return h("li", h("div", text(name), muted(scoped(scope)), wrote, note), stateBadge(it));
  };
  return card(
    "Plan",
    muted(
      `${number(done)} of ${number(total)} done`,
      outdated > 0 && `, and ${number(outdated)} done earlier`,
    ),
    h(
      "div.body",
      standing(earlier, "A stop or a change undoes nothing. "),
      meter("Steps done", done, total),
      h("ol.steps", { tabindex: 0, "aria-label": "Steps" }, progress.steps.slice(0, SHOWN).map(step)),
    ),
  );
}
