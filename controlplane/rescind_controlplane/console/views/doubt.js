// An operation whose outcome a person has to find out.

import { resolve } from "../dialogs/operation.js";
import { h, text } from "../dom.js";
import { ago } from "../format.js";
import { OPERATIONS, stateOf, wouldRefuse } from "../labels.js";
import { badge, button, code, facts, muted, notice, scoped } from "../parts.js";
import { may, session } from "../session.js";
import { context } from "./request.js";

/** @param {Page} page */
export function doubtCard(page, entry, intent) {
  const { item: op, now, open } = entry;
  const admitted = muted(`attempt ${op.attempt}, admitted `, ago(op.admitted_at), scoped(op.scope));
  const off = open ? page.whyDisabled : "It is no longer in doubt.";
  const action = may("resolve")
    ? button("Resolve…", () => resolve(page, op.intent, op), { kind: "primary", off })
    : muted(`The ${session.principal?.role} role cannot resolve this.`);
  return h(
    "article.card.decidable",
    { key: entry.key, class: !open && "closed", "data-row": true, tabindex: -1 },
    h("header", badge(OPERATIONS, op.state), admitted),
    h(
      "div.body",
      context(op.intent, intent),
      h("h3", "Did ", text(op.effect), " take effect at ", text(op.target), "?"),
      facts([
        [
          "Operation",
          [code(op.key), `, ${op.reversibility === "unknown" ? "reversibility " : ""}${op.reversibility}`],
        ],
        ["Not fenced", op.would_refuse && `It ${wouldRefuse(op)}`],
        ["Last heard", op.detail && text(op.detail)],
        ["Waiting for", op.waiting_for && text(op.waiting_for)],
      ]),
    ),
    h(
      "div.decision",
      !open &&
        notice(
          "info",
          h("strong", "No longer open: "),
          `attempt ${now.attempt} is `,
          badge(OPERATIONS, stateOf(now)),
        ),
      h("div.controls", action),
    ),
  );
}
