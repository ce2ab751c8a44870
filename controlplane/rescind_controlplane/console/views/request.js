// An approval, a question or a proposal, with the means to decide it.

import { path } from "../api.js";
import { Change } from "../change.js";
import { h, text } from "../dom.js";
import { ago, duration, moment, sentence } from "../format.js";
import { fenceName, RELATIONS, REQUEST_KINDS } from "../labels.js";
import { badge, button, code, facts, input, json, muted, scoped } from "../parts.js";
import { may, session } from "../session.js";
import { missingNotice, objective, oldAndNew, surroundings } from "./request-context.js";
import { canTakeBack, outcome } from "./request-outcome.js";

// The operations that decide each kind. The first says yes.
const VERBS = { approval: ["approve", "reject"], question: ["answer"], proposal: ["accept", "decline"] };
const LOOKS = [
  { kind: "primary", shape: "check" },
  { kind: "refusal", shape: "cross" },
];

/**
 * `linked` is whether the card links to its intent, which it need not on the intent's own page.
 * @param {Page} page @param {Json} entry @param {boolean | null} linked
 */
export function requestCard(page, entry, linked = true) {
  const request = entry.now ?? entry.item;
  const { kind, asked_by, at, version, scope, expires } = request;
  const asked = muted(
    "from ",
    text(asked_by),
    ", ",
    ago(at),
    `, under version ${version}`,
    scoped(scope),
    entry.item.expires && [" · expires ", moment(expires)],
  );
  return h(
    "article.card.decidable",
    { key: entry.key, class: !entry.open && "closed", "data-row": true, tabindex: -1 },
    h("header", badge(REQUEST_KINDS, kind), asked),
    h("div.body", { approval, question, proposal }[kind](request), surroundings(request, linked)),
    decision(page, entry, Boolean(linked)),
  );
}

const purpose = ({ context }) => ["Objective", context && objective(context.objective)];

function approval(request) {
  const { effect, target, key, level, arguments: given, text: why, lasts, hold, context, state } = request;
  const holding = state === "open" && hold !== null;
  const rejected = context?.observe_only
    ? "The stop is recorded, but observe-only work goes on."
    : ["All work", scoped(hold) ?? " of this intent", " is stopped."];
  return [
    h("h3", "Allow ", text(effect), " on ", text(target), "?"),
    facts([
      purpose(request),
      ["Why it asks", text(why)],
      ["Arguments", context?.erased_at ? "[erased]" : json(given)],
      ["Covers", [code(key), `, ${level}, for up to ${duration(lasts * 1000)}`]],
      ["If rejected", holding && rejected],
    ]),
  ];
}

const question = (request) => [h("h3.prose", text(request.text)), facts([purpose(request)])];

function proposal(request) {
  const { text: why, patch, stop, scope, relation, remainder, guidance, context, state, version } = request;
  const { proposed = [], omitted = 0, erased_at } = context ?? {};
  const old = state === "open" ? "Now" : `Version ${version}`;
  return [
    h("h3.prose", text(why)),
    proposed.length > 0 && oldAndNew(proposed, omitted, old, "Proposed"),
    facts([
      !proposed.some(({ part }) => part === "objective") ? purpose(request) : [],
      ["Proposes", stop && [fenceName(stop), scoped(scope)]],
      ["The whole change", patch && !erased_at && (omitted > 0 || !context) && json(patch)],
      ["Kind of change", patch && RELATIONS[relation]],
      ["Still needs", remainder?.needs && text(remainder.needs)],
      ["Note", guidance === "human_required" && "These words are for a person to act on, or to decline."],
    ]),
  ];
}

/** The decisions that this page sends about one request. `entry.sent` says how the latest went. */
function decider(page, entry) {
  const done = (answer) => {
    entry.sent = { verb: entry.verb, late: answer.too_late, at: answer.decided_at };
    entry.learn(answer);
  };
  const refused = ({ problem }) => {
    if (problem.code !== "too_late") return;
    // Until the request has been read again, the refusal's own words are the latest that is known.
    const { verb } = entry;
    const told = () => (entry.sent = { verb, late: true, refusal: change.error });
    entry
      .reread()
      .then(told, () => {})
      .finally(page.draw);
  };
  const change = new Change(page.draw, done, refused);
  return change;
}

/** @param {Page} page */
function decision(page, entry, linked) {
  const request = entry.item;
  const verbs = VERBS[request.kind].filter(may);
  entry.change ??= decider(page, entry);
  const { change, now, sent, missing } = entry;
  const blocked = page.whyDisabled || change.busy || change.unknown;
  const off = entry.open ? blocked : "This request is closed.";
  const send = (verb, body) => {
    entry.verb = verb;
    change.send(path`/intents/${request.intent}/inbox/${request.id}/${verb}`, body);
  };
  const typed = ({ target }) => target.closest("form").elements.words;
  const withReason = (verb) => (event) => send(verb, { reason: typed(event).value });

  const verdict = (verb, n) =>
    button(sentence(verb), withReason(verb), {
      ...LOOKS[n],
      off: off || (verb === "accept" && request.guidance === "human_required" && "It names no change."),
    });
  const option = (answer) => button(text(answer), () => send("answer", { answer }), { off, key: answer });
  const revocable = now && !missing && canTakeBack(now) && may("reject");
  const box = (label, more) =>
    input("words", { "aria-label": label, placeholder: label, readonly: !entry.open && !revocable, ...more });
  const answering = () =>
    request.options.length
      ? request.options.map(option)
      : [
          box("Your answer", { required: true }),
          button("Answer", null, { type: "submit", kind: "primary", off }),
        ];
  // Enter in the reason decides nothing: which way would it go?
  const onsubmit = (event) =>
    request.kind === "question" && !off && send("answer", { answer: typed(event).value });

  const controls = request.kind === "question" ? answering() : [box("Reason (optional)"), verbs.map(verdict)];
  const barred = muted(`The ${session.principal?.role} role cannot decide this.`);
  const afterwards = [
    // Like a stop, this may be tried from a stale view.
    revocable && !change.unknown && button("Take back", withReason("reject"), { off: change.busy }),
    change.unknown && button("Retry", () => change.retry(), { off: change.busy }),
  ].filter(Boolean);
  // All that can appear comes below the buttons, so that they stay where they are.
  return h(
    "form.decision",
    { onsubmit },
    h("div.controls", verbs.length ? controls : barred),
    change.error !== sent?.refusal && change.view(),
    missing ? missingNotice(missing) : now && outcome(now, sent, linked),
    afterwards.length > 0 && h("div.afterwards", afterwards),
  );
}
