// What is wanted now and who set each part, and how each version differs from the one before.

import { h, text } from "../dom.js";
import { moment, sentence, spaced } from "../format.js";
import { asRevocation, RELATIONS, revocationName } from "../labels.js";
import { attribution, card, code, loading, muted, Pager, value } from "../parts.js";
import { inScope } from "./scopes.js";

const LISTED = 5;
const PARTS = 100;
// Versions that set a part of the current one are read for their author, up to this many.
const AUTHORS = 20;

export function differences(changes) {
  const side = (tag, sign, it) => it !== null && h(tag, h("span.sign", sign), value(it));
  const change = ({ part, before, after }) =>
    h("li", h("span.muted", text(part)), side("del", "−", before), side("ins", "+", after));
  const rest = changes.length - PARTS;
  return h("ul.differences", changes.slice(0, PARTS).map(change), rest > 0 && h("li", `And ${rest} more.`));
}

/** @param {Page} _page @param {IntentModel} model */
export function versions(_page, model) {
  // Only an erasure changes a version, so otherwise each is read once while it is on show.
  let known = new Map();
  const pager = new Pager(model.refresh, "versions");
  const listed = () => {
    const asked = Math.trunc(Number(pager.cursor));
    const newest = asked > 0 ? Math.min(asked, model.loaded.version) : model.loaded.version;
    return Array.from({ length: Math.min(LISTED, newest) }, (_, n) => newest - n);
  };

  async function read(version) {
    const difference = version > 1 ? model.get("/difference", { new: version }) : { changes: [] };
    const [made, { changes = [] }] = await Promise.all([model.get("", { version }), difference]);
    return { ...made, changes };
  }

  model.watch(async () => {
    const authors = [...new Set(Object.values(model.loaded.set_by))].slice(0, AUTHORS);
    const fresh = new Map();
    const kept = model.erased ? new Map() : known;
    for (const n of new Set([...listed(), ...authors])) fresh.set(n, kept.get(n) ?? (await read(n)));
    known = fresh;
  });

  function part([key, label, shown]) {
    const version = model.loaded.set_by[key];
    const author = known.get(version)?.actor;
    const by = version && h("span.muted.by", `v${version}`, author && [" · ", text(author)]);
    return h("li", { key }, h("span.muted", label), h("div.long", shown), by);
  }

  /** A version does not say whether it stopped one turn or the whole conversation. Its event does. */
  function inConversation({ version, relation }) {
    if (relation !== "cancelled") return "New instruction";
    const made = model.history.shown.find((it) => it.new_version === version && it.old_version < version);
    if (!made) return "Stop of a turn, or of the conversation";
    return made.details.turn ? revocationName(asRevocation(made)) : RELATIONS.cancelled;
  }

  function entry(n) {
    const made = known.get(n);
    if (!made) return h("li", { key: n }, loading());
    const change = model.conversation ? inConversation(made) : (RELATIONS[made.relation] ?? "Reopened");
    const what = n === 1 ? "Created" : change;
    const source = made.source !== "user" && ` (${spaced(made.source)})`;
    const words = h("p.long", h("strong", what), muted(inScope(made.scope), attribution(made), source));
    return h("li", { key: n }, h("span.chip", `v${n}`), h("div", words, differences(made.changes)));
  }

  return () => {
    const parts = partsOf(model.loaded);
    const pageButtons = pager.view(Math.min(...listed()) - 1);
    const { taken_up } = model.loaded;
    return [
      card(
        model.conversation ? "Latest instruction" : "What is wanted",
        taken_up && muted("Taken up by ", text(taken_up.actor)),
        model.erased && h("p.body.muted", "Its objective, parameters and constraints have been erased."),
        h("ul.wanted", parts.slice(0, PARTS).map(part)),
        parts.length > PARTS && h("footer", muted(`And ${parts.length - PARTS} more parts.`)),
      ),
      card("Versions", null, h("ol.versions", listed().map(entry)), pageButtons && h("footer", pageButtons)),
    ];
  };
}

/** @param {Json} intent @returns Each part as [its name in `set_by`, a label, its value]. */
function partsOf({ objective, parameters, constraints, ceiling, deadline, needs, done_when }) {
  const lists = Object.entries({ needs, done_when }).filter(([, items]) => items.length);
  return [
    ["objective", "Objective", text(objective)],
    ...Object.entries(parameters).map(([name, it]) => [`parameters.${name}`, code(name), value(it)]),
    ...constraints.map((words) => [`constraints.${words}`, "Constraint", text(words)]),
    ["ceiling", "Ceiling", ceiling],
    ...(deadline ? [["deadline", "Deadline", moment(deadline)]] : []),
    ...lists.map(([name, items]) => [name, sentence(name), text(items.join(", "))]),
  ];
}
