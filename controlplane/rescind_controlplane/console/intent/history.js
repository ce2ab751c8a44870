// An intent's events: a bounded stretch of the latest, and any earlier stretch that is asked for.

import { parameter } from "../address.js";
import { messageOf } from "../api.js";
import { h, text } from "../dom.js";
import { clock, number, sentence, spaced } from "../format.js";
import { asRevocation, FENCES, revocationName, rewordCancelled, stateOf, wouldRefuse } from "../labels.js";
import { button, card, input, loading, muted, notice, row, table } from "../parts.js";
import { follow } from "../stream.js";
import { cursorBefore } from "./positions.js";
import { inScope } from "./scopes.js";

const KEPT = 1000;
const ROWS = 12;
// Details whose values are the control plane's own words. The others may be anyone's.
const CODES = ["state", "reason_code", "via", "evidence", "outcome"];
const NAMES = ["effect", "key", "task", "name"];
const REASON_STAYS = ["run_ended", "run_learned", "cleanup_ended", "erased"];
const KINDS = {
  cancel_requested: "Stop requested",
  run_learned: "Run learned",
  unfenced: "Abilities outside the gate",
  erased: "Content erased",
  recovered: "Recovered after a loss of data",
};

export class History {
  /** @type {Json[]} */
  recent = [];
  /** @type {{last: number, events: Json[]} | null} Set while an earlier stretch is shown. */
  earlier = null;
  /** @type {string | null} */
  error = null;
  /** The sequence of the oldest event. Sequences rise, but not always by one. */
  first = 1;
  /** Whether an event that has been read tells of a loss of data. */
  recovered = false;
  #started = false;
  #position = parameter("event", () => this.#followAddress());

  /** @param {Page} page */
  constructor(page, where, onEvents) {
    this.page = page;
    this.where = where;
    this.onEvents = onEvents;
  }

  get sequence() {
    return this.recent.at(-1)?.sequence ?? 0;
  }

  get shown() {
    return this.earlier?.events ?? this.recent;
  }

  #read = async (cursor, limit) => (await this.page.get(`${this.where}/history`, { cursor, limit })).items;

  #next = async (cursor) => (await this.#read(cursor, 1))[0]?.sequence ?? Infinity;

  #note(events) {
    this.recovered ||= events.some(({ kind }) => kind === "recovered");
  }

  async start() {
    if (this.#started) return;
    // The packet says where the history ends, so a long one is joined near its end.
    const { sequence } = await this.page.get(`${this.where}/packet`);
    const [first, after] = await Promise.all([this.#next(0), cursorBefore(sequence, KEPT, this.#next)]);
    this.first = first;
    this.#started = true;
    follow(this.page, `${this.where}/events`, after, (events) => {
      this.#note(events);
      this.recent = [...this.recent, ...events].slice(-KEPT);
      this.onEvents();
      // Events come in batches, and an address can be followed once the last of those on record is here.
      if (this.wanted === undefined && this.sequence >= sequence) this.#followAddress();
    });
  }

  #followAddress() {
    const asked = Number(this.#position.read()[0]);
    return this.#show(Number.isSafeInteger(asked) ? asked : Infinity);
  }

  /** Show the events up to this sequence; or, from the end on, follow the latest again. */
  goTo(wanted) {
    this.#position.write(wanted < this.sequence ? [String(wanted)] : [], true);
    return this.#show(wanted);
  }

  async #show(wanted) {
    const last = Math.max(wanted, this.first + ROWS - 1);
    this.wanted = last;
    try {
      const events =
        last < this.sequence && (await this.#read(await cursorBefore(last, KEPT / 2, this.#next), KEPT));
      if (events) this.#note(events);
      if (last === this.wanted) this.earlier = events ? { last, events } : null;
      this.error = null;
    } catch (error) {
      this.error = messageOf(error);
    }
    this.page.draw();
  }
}

/** An event may have been read while its intent's erasure was under way. */
const withoutContent = (event) =>
  event.reason && !REASON_STAYS.includes(event.kind) ? { ...event, reason: "[erased]" } : event;

/** @param {IntentModel} model */
export function historyCard({ history, erased }) {
  if (!history.sequence) return card("History", null, loading());
  const last = history.earlier?.last ?? history.sequence;
  const events = history.shown.filter(({ sequence }) => sequence <= last).slice(-ROWS);
  const rows = (erased ? events.map(withoutContent) : events).toReversed().map(eventRow);
  const later = history.shown.filter(({ sequence }) => sequence > last).slice(0, ROWS);
  const oldest = events[0]?.sequence ?? history.first;
  const onsubmit = ({ target }) => history.goTo(Number(target.elements.sequence.value));
  const box = { type: "number", min: 1, required: true, placeholder: "Go to #", "aria-label": "Go to event" };
  const turn = (label, to, off) => button(label, () => history.goTo(to), { off });
  return card(
    "History",
    h("form.jump", { onsubmit }, input("sequence", box)),
    history.error && h("div.body", notice("bad", text(history.error))),
    table(["#", "UTC", "Event", "By"], rows, "events stacked"),
    h(
      "footer",
      muted(`The latest is #${number(history.sequence)}`),
      h(
        "div.pager",
        turn("Latest", Infinity, !history.earlier),
        turn("Later", later.at(-1)?.sequence ?? Infinity, !history.earlier),
        turn("Earlier", oldest - 1, oldest <= history.first),
      ),
    ),
  );
}

/** @param {Json} event */
function eventRow(event) {
  const { sequence, at, kind, actor, scope, reason, details } = event;
  const named = [...NAMES.map((name) => details[name]), ...(kind === "unfenced" ? details.names : [])];
  const names = named.filter((name) => typeof name === "string").map((name) => text(name, "code"));
  const said = { ...details, state: stateOf(details) };
  const codes = CODES.filter((name) => said[name]).map((name) => rewordCancelled(spaced(String(said[name]))));
  const unfenced = details.observe_only && "observe-only, not fenced";
  const title =
    kind in FENCES && (details.turn || details.idle)
      ? revocationName(asRevocation(event))
      : (KINDS[kind] ?? sentence(kind));
  const notes = [...names, ...codes, wouldRefuse(details), unfenced, reason && text(reason)]
    .filter(Boolean)
    .map((note) => [" · ", note]);
  const what = h("span.clamp.two", title, muted(inScope(scope), notes));
  return row(sequence, number(sequence), clock(at, true), what, h("span.clamp", text(actor)));
}
