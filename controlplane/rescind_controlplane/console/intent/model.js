// What the page knows of an intent. Each event causes a new read; a slow poll covers other changes.

import { parameter } from "../address.js";
import { getAll, hasStatus, nullIfMissing, path } from "../api.js";
import { DecisionList } from "../decisions.js";
import { Pager } from "../parts.js";
import { History } from "./history.js";

const EVERY = 2000;
const REQUESTS = 10;
const SCOPES = 100;

export class IntentModel {
  /** @type {Json | null} */
  intent = null;
  /** @type {string | null} Why there is no intent, if the control plane has said. */
  missing = null;
  /** @type {Json | null} */
  receipt = null;
  /** @type {Json | null} */
  progress = null;
  tasks = [];
  /** @type {Json[]} The tenant's holds on effects and labels. */
  held = [];
  conversation = false;
  /** @type {string | null} The intent that has this conversation now, if this one has been archived. */
  successor = null;
  /** @type {string[]} The scopes that work has used, if the receipt's own matched nothing. */
  usedScopes = [];
  /** @type {Json | null} Which page of the receipt's operations is shown. receipt.js keeps this. */
  receiptPaging = null;
  #wakers = [];
  #changes = 0;
  #choice = parameter("receipt", () => this.refresh());

  /** @param {Page} page */
  constructor(page, id) {
    this.page = page;
    this.id = id;
    this.where = path`/intents/${id}`;
    this.requests = DecisionList.ofRequests(page);
    this.history = new History(page, this.where, this.refresh);
    this.#wakers.push(page.watch(() => this.#read(), EVERY));
    this.watch(async () => {
      const listed = await getAll(`${this.where}/inbox`, { limit: REQUESTS }, { signal: page.signal });
      await this.requests.take(listed.items);
      this.moreRequests = Boolean(listed.cursor) || this.requests.overflowing;
    });
    // No event of this intent tells of these. They are listed before any paused group.
    page.watch(async () => {
      const { items } = await page.get("/holds");
      this.held = items.filter(({ selector }) => ["effect", "label"].includes(selector.kind));
    }, EVERY);
  }

  /** The intent, for code that only runs after it has been read. */
  get loaded() {
    if (!this.intent) throw new Error("the intent has not been read yet");
    return this.intent;
  }

  /** The epoch of the receipt to show; null follows the latest. */
  get chosen() {
    const epoch = Number(this.#choice.read()[0]);
    return Number.isSafeInteger(epoch) && epoch > 0 ? epoch : null;
  }

  /** @returns {Json} What is in doubt or needs a person, in any scope and under any version. */
  get outstanding() {
    return this.progress?.outstanding ?? {};
  }

  get erased() {
    return Boolean(this.intent?.erased_at);
  }

  /** The store lost data, so finding nothing here does not mean that nothing happened. */
  get lostData() {
    return Boolean(this.receipt?.incomplete || this.outstanding.incomplete) || this.history.recovered;
  }

  get = (part, query) => this.page.get(this.where + part, query);

  refresh = () => {
    for (const wake of this.#wakers) wake();
  };

  choose = (epoch) => {
    this.#choice.write(epoch ? [String(epoch)] : [], true);
    this.receiptPaging?.pager.reset();
    this.refresh();
  };

  /** After a change. A stop answers with its receipt, which is worth showing even if no read follows. */
  showLatest = (answer) => {
    if (answer.cause) this.receipt = answer;
    this.#changes += 1;
    this.choose(null);
  };

  /** Keep one more thing current, once the intent is known to exist. */
  watch(load) {
    const wake = this.page.watch(() => this.intent && load(), EVERY);
    this.#wakers.push(wake);
    return wake;
  }

  /**
   * The same for a listing whose page is kept in the address, under `name`. If the control plane refuses
   * what the address asks for, the listing goes back to its first page, without its `filters`.
   */
  paged(name, load, filters = []) {
    const pager = new Pager(this.refresh, name);
    this.watch(async () => {
      try {
        await load(pager.cursor);
      } catch (error) {
        const asked = pager.cursor || filters.some((filter) => filter.read().length);
        if (!asked || !hasStatus(error, 404, 422)) throw error;
        if (!pager.cursor) for (const filter of filters) filter.write([], false);
        pager.reset();
        this.refresh();
      }
    });
    return pager;
  }

  /** The scopes that this page has come across, with those above them. */
  scopes() {
    const sources = [this.intent?.holds ?? [], this.tasks, this.progress?.steps ?? [], this.history.recent];
    const found = new Set();
    for (const { scope } of sources.flat()) {
      if (!scope || found.size >= SCOPES) continue;
      const parts = scope.split("/");
      for (const depth of parts.keys()) found.add(parts.slice(0, depth + 1).join("/"));
    }
    return found;
  }

  async #latestTurn() {
    const listed = await this.page
      .get(path`/conversations/${this.id}/turns`, { limit: 1 })
      .catch(nullIfMissing);
    return listed?.items[0];
  }

  /** An address may name a receipt that does not exist. */
  async #receipt() {
    const epoch = this.chosen;
    const receipt = await this.get("/receipt", { epoch }).catch(nullIfMissing);
    if (receipt || !epoch || epoch !== this.chosen) return receipt;
    this.#choice.write([], false);
    return this.get("/receipt").catch(nullIfMissing);
  }

  async #read() {
    const changes = this.#changes;
    let intent;
    try {
      intent = await this.get("");
    } catch (error) {
      if (!hasStatus(error, 404, 422)) throw error;
      if (error.problem.code === "archived") this.successor = (await this.#latestTurn())?.intent ?? null;
      this.missing = error.message;
      return;
    }
    // Every part of the page has kept some of what was erased.
    if (intent.erased_at && this.intent && !this.erased) return location.reload();
    // Read second and shown together, so that no status is ahead of the receipt or of what is in doubt.
    const [receipt, [progress]] = await Promise.all([
      intent.last_revocation && this.#receipt(),
      Promise.allSettled([this.get("/progress")]),
    ]);
    const near = receipt?.cause.scope_unused && receipt.cause.scope;
    if (near) {
      const used = this.get("/scopes", { near }).catch(() => this.usedScopes);
      this.usedScopes = /** @type {string[]} */ (await used);
    }
    const moved = intent.version !== this.intent?.version;
    // A first turn makes a version, so there is no need to ask at other times.
    if (moved && !this.conversation) this.conversation = Boolean(await this.#latestTurn());
    // A read that began before our own change would take its receipt away.
    if (changes !== this.#changes) return;
    Object.assign(this, { intent, receipt, missing: null });
    if (progress.status === "fulfilled") this.progress = progress.value;
    if (moved) this.refresh();
    await this.history.start();
    if (progress.status === "rejected") throw progress.reason;
  }
}
