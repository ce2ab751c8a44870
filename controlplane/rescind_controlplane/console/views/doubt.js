// An operation whose outcome a person has to find out.

import { nullIfMissing, path } from "../api.js";
import { resolve } from "../dialogs/operation.js";
import { h, text } from "../dom.js";
import { ago } from "../format.js";
import { OPERATIONS, stateOf, wouldRefuse } from "../labels.js";
import { badge, button, code, facts, json, muted, notice, scoped } from "../parts.js";
import { may, session } from "../session.js";
import { about, erasedNotice, missingNotice, objective } from "./request-context.js";

const SOURCES = {
  reported: "Its worker reported that",
  probed: "A check at the target found that",
  sealed: "A check at the target found that",
  attested: "A person recorded that",
};

/**
 * Returns what draws a card. Each shows the version that its operation was admitted under.
 * @param {Page} page
 */
export function doubtCards(page) {
  // A version never changes unless it is erased, and that changes the operation's detail too.
  const mark = (op) => `${op.version} ${op.detail} ${op.arguments === null}`;
  return (entry) => {
    const op = entry.now ?? entry.item;
    if (entry.versionFor !== mark(op)) {
      entry.versionFor = mark(op);
      page
        .get(path`/intents/${op.intent}`, { version: op.version })
        .catch(nullIfMissing)
        .then((version) => {
          entry.version = version;
          page.draw();
        })
        .catch(() => (entry.versionFor = null));
    }
    return doubtCard(page, entry);
  };
}

/** @param {Page} page */
function doubtCard(page, { key, item, now, open, version, missing }) {
  const op = now ?? item;
  const admitted = muted(`attempt ${op.attempt}, admitted `, ago(op.admitted_at), scoped(op.scope));
  const off = open ? page.whyDisabled : "It is no longer in doubt.";
  const action = may("resolve")
    ? button("Resolve…", () => resolve(page, op.intent, op), { kind: "primary", off })
    : muted(`The ${session.principal?.role} role cannot resolve this.`);
  return h(
    "article.card.decidable",
    { key, class: !open && "closed", "data-row": true, tabindex: -1 },
    h("header", badge(OPERATIONS, stateOf(op)), admitted),
    h(
      "div.body",
      h("h3", "Did ", text(op.effect), " take effect at ", text(op.target), "?"),
      facts([
        ["Objective", version ? objective(version.erased_at ? "[erased]" : version.objective) : "…"],
        [
          "Operation",
          [code(op.key), `, ${op.reversibility === "unknown" ? "reversibility " : ""}${op.reversibility}`],
        ],
        ["Undoes", op.undoes && code(op.undoes)],
        ["Arguments", item.arguments && op.arguments && !version?.erased_at && json(op.arguments)],
        ["Not fenced", op.would_refuse && `It ${wouldRefuse(op)}`],
        ["Last heard", open && op.detail && text(op.detail)],
        ["Waiting for", op.waiting_for && text(op.waiting_for)],
      ]),
      about(op.intent),
      erasedNotice(version?.erased_at),
    ),
    h("div.decision", h("div.controls", action), missing ? missingNotice(missing) : now && finding(now)),
  );
}

/** Whose word stands, so that someone whose finding came second does not take it for their own. */
function finding(op) {
  const source = !op.failed && SOURCES[op.evidence];
  return notice(
    "info",
    h("strong", op.needs_person ? "A later attempt is in doubt: " : "It does not need a person: "),
    `attempt ${op.attempt} is `,
    badge(OPERATIONS, stateOf(op)),
    source && [". ", source],
    op.detail ? [": ", h("q", text(op.detail))] : ".",
  );
}
