// A list of inbox requests, or of operations in doubt, that wait for a person to decide.
//
// An entry that leaves the listing stays in place, closed and with the reason, and new ones go at the end.
// So nothing vanishes while it is being read, and no other button slides under the pointer.

import { hasStatus, path } from "./api.js";

const CAPACITY = 40;
const SETTLED = ["committed", "compensated"];

let reads = 0;

export class DecisionList {
  loaded = false;
  overflowing = false;
  #entries = new Map();

  static ofRequests = (page) =>
    new DecisionList(page, {
      name: ({ intent, id }) => `${intent}\n${id}`,
      address: ({ intent, id }) => path`/intents/${intent}/inbox/${id}`,
      isOpen: (request) => request.state === "open",
      // An approval may be used at any moment, and its card says whether it has been.
      isChanging: ({ state, operation }) =>
        operation ? !SETTLED.includes(operation.state) : state === "approved",
    });

  static ofOperations = (page) =>
    new DecisionList(page, {
      name: ({ intent, key, attempt }) => `${intent}\n${key}\n${attempt}`,
      address: ({ intent, key }) => path`/intents/${intent}/operations/${key}`,
      isOpen: (now, listed) => now.needs_person && now.attempt === listed.attempt,
      isChanging: () => false,
      reopens: true,
    });

  /** @param {Page} page */
  constructor(page, kind) {
    this.page = page;
    this.kind = kind;
  }

  /**
   * Each is {key, item, now, open}: as it was listed, and as it stands once it has left the listing.
   * `missing` is the error for one that can no longer be read. `arrival` orders those that came later.
   */
  get entries() {
    return [...this.#entries.values()];
  }

  async take(items) {
    const { name, isChanging, reopens } = this.kind;
    const listed = new Map(items.map((item) => [name(item), item]));
    for (const [key, item] of listed) {
      const known = this.#entries.get(key);
      // An operation can come back into doubt; a listing requested before our own decision is just old.
      if (known?.open || (known?.unlisted && reopens))
        Object.assign(known, { item, open: true, now: null, unlisted: false });
      else if (!known && this.#entries.size < CAPACITY) this.#entries.set(key, this.entry(item));
    }
    this.overflowing = [...listed.keys()].some((key) => !this.#entries.has(key));
    this.loaded = true;
    const gone = this.entries.filter((entry) => !listed.has(entry.key) && !entry.missing);
    for (const entry of gone) entry.unlisted = true;
    // One that is still open has just been pushed on to the next page.
    const due = gone.filter(({ open, now }) => open || isChanging(now));
    // The rest seldom change, so they take turns.
    const rest = gone.filter((entry) => !due.includes(entry)).sort((a, b) => a.read - b.read);
    await Promise.all([...due, ...rest.slice(0, 1)].map((entry) => entry.reread()));
  }

  /** An entry for one item, which need not be in the list. */
  entry(item) {
    const { name, address, isOpen } = this.kind;
    const read = ++reads;
    /** @type {Json} */
    const entry = { key: name(item), item, open: true, read, arrival: this.loaded ? read : 0 };
    /** `started` orders what is learnt, so that a slow read cannot undo the answer to a decision. */
    entry.learn = (found, started = ++reads) => {
      if (started < entry.read) return;
      const now = { ...found, intent: item.intent, context: found.context ?? entry.item.context };
      const open = isOpen(now, entry.item);
      Object.assign(entry, { read: started, open, missing: null }, open ? { item: now, now: null } : { now });
      this.page.draw();
    };
    entry.reread = async () => {
      const started = ++reads;
      try {
        entry.learn(await this.page.get(address(item)), started);
      } catch (error) {
        if (!hasStatus(error, 404)) throw error;
        Object.assign(entry, { open: false, missing: error, now: entry.now ?? entry.item });
        this.page.draw();
      }
    };
    return entry;
  }

  clearClosed() {
    for (const { key, open, change } of this.entries)
      if (!open && !change?.unknown) this.#entries.delete(key);
    this.page.draw();
  }

  reset() {
    this.#entries.clear();
    this.loaded = false;
    this.page.draw();
  }
}
