// A list of inbox requests, or of operations in doubt, that wait for a person to decide.
//
// An entry that leaves the listing stays in place, closed and with the reason, and new ones go at the end.
// So nothing vanishes while it is being read, and no other button slides under the pointer.

import { path } from "./api.js";

const CAPACITY = 40;

export class DecisionList {
  loaded = false;
  overflowing = false;
  #entries = new Map();

  static ofRequests = (page) =>
    new DecisionList(page, {
      name: ({ intent, id }) => `${intent}\n${id}`,
      address: ({ intent, id }) => path`/intents/${intent}/inbox/${id}`,
      isOpen: (request) => request.state === "open",
    });

  static ofOperations = (page) =>
    new DecisionList(page, {
      name: ({ intent, key, attempt }) => `${intent}\n${key}\n${attempt}`,
      address: ({ intent, key }) => path`/intents/${intent}/operations/${key}`,
      isOpen: (now, listed) => now.needs_person && now.attempt === listed.attempt,
    });

  /** @param {Page} page */
  constructor(page, kind) {
    this.page = page;
    this.kind = kind;
  }

  /** Each is {key, item, now, open}: as it was listed, and as it stands once it has left the listing. */
  get entries() {
    return [...this.#entries.values()];
  }

  async take(items) {
    const { name, address, isOpen } = this.kind;
    const listed = new Map(items.map((item) => [name(item), item]));
    for (const [key, item] of listed) {
      const known = this.#entries.get(key);
      // An operation can come back into doubt; a listing requested before our own decision is just old.
      if (known?.open || known?.unlisted)
        Object.assign(known, { item, open: true, now: null, unlisted: false });
      else if (!known && this.#entries.size < CAPACITY) this.#entries.set(key, { key, item, open: true });
    }
    this.overflowing = [...listed.keys()].some((key) => !this.#entries.has(key));
    this.loaded = true;
    const gone = this.entries.filter((entry) => !listed.has(entry.key));
    await Promise.all(
      gone.map(async (entry) => {
        entry.unlisted = true;
        if (!entry.open) return;
        // It may just have been pushed on to the next page.
        const now = await this.page.get(address(entry.item));
        if (!isOpen(now, entry.item)) Object.assign(entry, { now, open: false });
        this.page.draw();
      }),
    );
  }

  clearClosed() {
    for (const { key, open } of this.entries) if (!open) this.#entries.delete(key);
    this.page.draw();
  }

  reset() {
    this.#entries.clear();
    this.loaded = false;
    this.page.draw();
  }
}
