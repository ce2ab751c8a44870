// An approval, a question or a proposal, with the means to decide it.

import { path } from "../api.js";
import { Change } from "../change.js";
import { h, text } from "../dom.js";
import { ago, duration, moment, sentence } from "../format.js";
import { fenceName, RELATIONS, REQUEST_KINDS, revocationName, rewordCancelled } from "../labels.js";
import {
  attribution,
  badge,
  button,
  code,
  facts,
  input,
  json,
  muted,
  notice,
  scoped,
  statusBadges,
  value,
} from "../parts.js";
import { links } from "../router.js";
import { may, session } from "../session.js";

// The operations that decide each kind. The first says yes.
const VERBS = { approval: ["approve", "reject"], question: ["answer"], proposal: ["accept", "decline"] };

/** The line that says which intent a card is about. */
export function context(id, intent) {
  const about = intent && [h("span.clamp", text(intent.objective)), statusBadges(intent)];
  return h("div.context", h("a", { href: links.intent(id) }, code(id)), about);
}

/**
 * `intent` is null on the intent's own page.
 * @param {Page} page
 */
export function requestCard(page, entry, intent) {
  const request = entry.item;
  const { kind, asked_by, at, version, scope, expires } = request;
  const asked = muted(
    "from ",
    text(asked_by),
    ", ",
    ago(at),
    `, under version ${version}`,
    scoped(scope),
    expires && [" · expires ", moment(expires)],
  );
  const outdated = entry.open && intent?.latest_version > version;
  return h(
    "article.card.decidable",
    { key: entry.key, class: !entry.open && "closed", "data-row": true, tabindex: -1 },
    h("header", badge(REQUEST_KINDS, kind), asked),
    h(
      "div.body",
      intent !== null && context(request.intent, intent),
      { approval, question, proposal }[kind](request),
      outdated && notice("plain", `The intent has since moved on to version ${intent.latest_version}.`),
    ),
    decision(page, entry, intent),
  );
}

function approval({ effect, target, key, level, arguments: given, text: why, lasts, hold }) {
  return [
    h("h3", "Allow ", text(effect), " on ", text(target), "?"),
    facts([
      ["Why it asks", text(why)],
      ["Arguments", json(given)],
      ["Covers", [code(key), `, ${level}, for up to ${duration(lasts * 1000)}`]],
      ["If rejected", hold !== null && ["All work", scoped(hold) ?? " of this intent", " is stopped."]],
    ]),
  ];
}

const question = (request) => h("h3.prose", text(request.text));

function proposal({ text: why, patch, stop, relation, remainder, guidance }) {
  const edits = Object.entries(patch ?? {}).map(([part, it]) => [sentence(part), value(it)]);
  return [
    h("h3.prose", text(why)),
    facts([
      ["Proposes", stop && fenceName(stop)],
      ...edits,
      ["Kind of change", patch && RELATIONS[relation]],
      ["Still needs", remainder?.needs && text(remainder.needs)],
      ["Note", guidance === "human_required" && "These words are for a person to act on, or to decline."],
    ]),
  ];
}

/** @param {Page} page */
function decision(page, entry, intent) {
  const request = entry.item;
  const verbs = VERBS[request.kind].filter(may);
  entry.change ??= new Change(page.draw, (now) => Object.assign(entry, { now, open: false }));
  const { change } = entry;
  const off = entry.open ? page.whyDisabled || change.busy || change.unknown : "This request is closed.";
  const send = (verb, body) =>
    change.send(path`/intents/${request.intent}/inbox/${request.id}/${verb}`, body);
  const typed = ({ target }) => target.closest("form").elements.words;

  const verdict = (verb, n) =>
    button(sentence(verb), (event) => send(verb, { reason: typed(event).value }), {
      kind: n === 0 && "primary",
      off: off || (verb === "accept" && request.guidance === "human_required" && "It names no change."),
    });
  const option = (answer) => button(text(answer), () => send("answer", { answer }), { off, key: answer });
  const box = (label, more) =>
    input("words", { "aria-label": label, placeholder: label, readonly: !entry.open, ...more });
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
  return h(
    "form.decision",
    { onsubmit },
    entry.open ? change.view() : closedNotice(entry.now, intent?.last_revocation),
    h(
      "div.controls",
      verbs.length ? controls : barred,
      entry.open && change.unknown && button("Retry", () => change.retry(), { off: change.busy }),
    ),
  );
}

function closedNotice({ state, version, decided_by, decided_at, note, answer }, fence) {
  if (state === "void" || state === "expired") {
    const since = fence?.version > version && [
      ` ${revocationName(fence)}`,
      scoped(fence.scope),
      attribution(fence),
    ];
    return notice("warn", h("strong", "No longer open: "), text(rewordCancelled(note || state)), ".", since);
  }
  const words = answer ?? note;
  const by = [" by ", text(decided_by), " at ", moment(decided_at)];
  return notice("info", h("strong", sentence(state)), by, words && [": ", h("q", text(words))]);
}
