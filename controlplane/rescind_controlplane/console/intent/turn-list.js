// One page of a conversation's turns, with what each did. A turn is read again only if it may have changed.

import { path } from "../api.js";

const TURNS = 10;
const OPERATIONS = 8;
const MOST_OPERATIONS = 500;
const REQUESTS = 20;
const REQUEST_PAGES = 10;

export class TurnList {
  /** @type {{turns: Json[], cursor: string | null, moreRequests: boolean} | null} */
  shown = null;
  /** By a turn's id: how many of its operations to show, if more were asked for. */
  #limits = new Map();
  /** By a page's cursor: the cursor of the inbox from which its requests can be found. */
  #inboxCursors = new Map();

  /** @param {Page} page @param {IntentModel} model */
  constructor(page, model) {
    this.page = page;
    this.model = model;
    this.pager = model.paged("turns", (cursor) => model.conversation && this.#read(cursor));
  }

  /** A function that shows more of a turn's operations, or null if no more can be shown. */
  expander(turn) {
    const { id, limit } = turn;
    if (limit >= MOST_OPERATIONS) return null;
    return () => {
      this.#limits.set(id, Math.min(limit * 4, MOST_OPERATIONS));
      this.model.refresh();
    };
  }

  async #read(cursor) {
    const listed = await this.page.get(path`/conversations/${this.model.id}/turns`, { limit: TURNS, cursor });
    const [accounts, { requests, moreRequests }] = await Promise.all([
      Promise.all(listed.items.map((turn) => this.#account(turn))),
      this.#requests(listed, cursor),
    ]);
    if (cursor !== this.pager.cursor) return;
    const asked = Map.groupBy(requests.toReversed(), (request) => request.version);
    const turns = accounts.map((turn) => ({ ...turn, requests: asked.get(turn.version) ?? [] }));
    this.shown = { turns, cursor: listed.cursor, moreRequests };
  }

  /** @param {Json} turn */
  async #account(turn) {
    const { get, history } = this.model;
    if (!turn.version) return { ...turn, operations: [] };
    // An erasure takes a while, and changes what is otherwise at rest.
    const earlier = this.model.erased ? [] : this.shown?.turns;
    const before = earlier?.find(({ id, version }) => id === turn.id && version);
    const limit = this.#limits.get(turn.id) ?? OPERATIONS;
    const keys = new Set(before?.operations.map(({ key }) => key));
    const concerns = (event) => event.new_version === turn.version || keys.has(event.details.key);
    const seen = [turn.state, turn.receipt, limit, history.recent.findLast(concerns)?.sequence].join();
    const own = before?.ownReceipt;
    const atRest = own?.settled && own.reconciled;
    if (before && atRest && before.seen === seen) return before;

    const [made, ownReceipt] = await Promise.all([
      before?.made ?? get("", { version: turn.version }),
      turn.receipt && get("/receipt", { epoch: turn.receipt }),
    ]);
    const complete = ownReceipt && !ownReceipt.cursor && ownReceipt.operations.length <= limit;
    const listed = complete
      ? { items: ownReceipt.operations, cursor: null }
      : await get("/operations", { since: turn.epoch, epoch: turn.receipt, limit });
    // One with no receipt was the latest, but a message may have come since the turns were listed.
    const operations = listed.items.filter(({ version }) => turn.receipt || version === turn.version);
    const more = Boolean(listed.cursor);
    return { ...turn, made, observed: made.observe_only, ownReceipt, operations, more, limit, seen };
  }

  /** The inbox is newest first too, so each page of turns goes on from where the one before it got to. */
  async #requests(listed, pageCursor) {
    const oldest = Math.min(...listed.items.map(({ version }) => version ?? Infinity));
    // An undo's request is filed late, under the version of what it undoes.
    const earlier = ({ version, aftermath }) => version < oldest && !aftermath;
    const requests = [];
    let cursor = this.#inboxCursors.get(pageCursor);
    for (let pages = 0; pages < REQUEST_PAGES; pages++) {
      const found = await this.model.get("/inbox", { all: true, limit: REQUESTS, cursor });
      requests.push(...found.items);
      this.#inboxCursors.set(listed.cursor ?? "", cursor);
      if (!found.cursor || found.items.some(earlier)) return { requests, moreRequests: false };
      cursor = found.cursor;
    }
    return { requests, moreRequests: true };
  }
}
