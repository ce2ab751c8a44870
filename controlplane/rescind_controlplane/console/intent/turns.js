// A conversation turn by turn: each message, what it did, what it asked for, and its receipt.

import { stopTurn } from "../dialogs/stop-turn.js";
import { h, text } from "../dom.js";
import { moment, number, sentence } from "../format.js";
import { MODES, REQUEST_KINDS, revocationName, TURNS } from "../labels.js";
import { attribution, badge, button, card, code, loading, muted } from "../parts.js";
import { may } from "../session.js";
import { plainReceiptButton } from "./plain-receipt.js";
import { headline, receiptSummary } from "./receipt.js";
import { operations } from "./writes.js";

/** @typedef {import("./turn-list.js").TurnList} TurnList */

/** @param {Page} page @param {IntentModel} model @param {TurnList} list */
export function turnsCard(page, model, list) {
  if (!list.shown) return card("Turns", null, loading());
  const { turns, cursor, moreRequests } = list.shown;
  const pageButtons = list.pager.view(cursor);
  const range = `${number(turns[0]?.number ?? 0)} to ${number(turns.at(-1)?.number ?? 0)}`;
  return card(
    "Turns",
    [muted(turns.length > 1 && `${range}, newest first`), pageButtons],
    h(
      "ol.turns",
      turns.map((turn) => entry(page, model, list, turn)),
    ),
    moreRequests && h("footer", muted("These turns made more requests than are shown.")),
  );
}

/** Once a turn has finished, a stop still voids its approvals, and has its open operations looked into. */
function stoppable(turn) {
  const { state, receipt, requests, operations } = turn;
  if (state === "running" || state === "queued") return true;
  const usable = requests.some((request) => ["open", "approved"].includes(request.state));
  return !receipt && (usable || operations.some((op) => op.state === "in_flight"));
}

/** @param {Page} page @param {IntentModel} model @param {TurnList} list @param {Json} turn */
function entry(page, model, list, turn) {
  const name = `Turn ${number(turn.number)}`;
  const shortcut = turn.state === "running" && "t";
  const stopper = { shape: "stop", "aria-keyshortcuts": shortcut };
  const expand = turn.more && list.expander(turn);
  const none = model.lostData ? "No operation is on record." : "No operation has been admitted.";
  const account = h(
    "div.turn",
    { role: "group", "aria-label": name },
    h(
      "header",
      h("h3", name),
      badge(TURNS, turn.state),
      turn.observed && badge(MODES, "observed"),
      muted(moment(turn.at)),
      may("stop_turn") &&
        stoppable(turn) &&
        button("Stop this turn…", () => stopTurn(page, model, turn), stopper),
    ),
    h("p.prose.message", text(turn.made?.objective ?? turn.text)),
    turn.operations.length > 0
      ? operations(page, model, turn.operations)
      : turn.version && !turn.ownReceipt && h("p.muted", none),
    turn.more &&
      h("p", expand ? button("More operations", expand) : muted("The rest are in “Writes so far”.")),
    turn.requests.length > 0 && h("ul.asked", turn.requests.map(request)),
    turn.ownReceipt &&
      receipt(turn.ownReceipt, plainReceiptButton(page, { intent: model.id, turn: turn.id })),
  );
  return h("li", { key: turn.id, "data-row": true, tabindex: -1 }, account);
}

/** @param {Json} asked */
function request({ id, kind, effect, key, text: words, state, decided_by, answer }) {
  const what = kind === "approval" ? [text(effect, "who"), " ", code(key)] : text(words);
  const lapsed = state === "void" || state === "expired";
  // Of all decisions, just a yes can lapse.
  const decided = [lapsed ? "Approved" : sentence(state), " by ", text(decided_by ?? "")];
  const verdict = decided_by ? decided : lapsed ? "Lapsed with no decision" : "Waiting for a decision";
  const said = answer && [": ", h("q", text(answer))];
  return h(
    "li",
    { key: id },
    badge(REQUEST_KINDS, kind),
    h("span.clamp.two", what, muted(" · ", verdict, said, decided_by && lapsed && "; no longer usable")),
  );
}

/** @param {Json} ownReceipt */
function receipt(ownReceipt, plain) {
  const { cause } = ownReceipt;
  const [words, tone] = headline(ownReceipt, false);
  const stopped = cause.kind === "cancelled" && [" · ", revocationName(cause), attribution(cause)];
  return h(
    "details",
    { open: !["plain", "effect"].includes(tone) },
    h("summary", "Receipt: ", words, stopped),
    receiptSummary(ownReceipt, false),
    h("p.plain-form", plain),
  );
}
