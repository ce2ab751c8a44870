/** What a run's effects and tool calls share: its lease, and the work that it must see through to close. */

import { randomUUID } from "node:crypto";
import { Account } from "./account.js";
import { after } from "./clock.js";
import type { Connection } from "./connection.js";
import { ApiError, Revoked, type Schemas, Unavailable } from "./errors.js";
import { Lease } from "./lease.js";

// An admission that took longer was held up, perhaps in a frozen process, and a stop may have come since.
const FRESH_MS = 500;

export class RunState {
  readonly path: { intent: string; run: string };
  readonly lease: Lease;
  readonly account: Account;
  readonly #working = new Set<Promise<unknown>>();
  readonly #reports = new Set<Promise<unknown>>();

  constructor(
    readonly connection: Connection,
    readonly opened: Schemas["OpenedRun"] | Schemas["OpenedTurn"],
    lease: number,
  ) {
    this.path = { intent: opened.intent.id, run: opened.run };
    this.account = new Account("briefing" in opened ? opened.briefing : undefined);
    this.lease = new Lease(connection, this.path, lease);
  }

  /** The run does not close until `work` has ended. */
  track<T>(work: Promise<T>): Promise<T> {
    return hold(this.#working, work);
  }

  /** Sends something until it is taken, and before the run's close. */
  deliver<T>(what: string, work: () => Promise<T>): Promise<T | undefined> {
    return hold(this.#reports, this.connection.deliver(what, work));
  }

  /** In an outage the caller waits no longer than for any request, and the delivery goes on. */
  delivered<T>(delivery: Promise<T>): Promise<T | undefined> {
    return new Promise((resolve, reject) => {
      const cancel = after(this.connection.timeout * 1000, () => resolve(undefined));
      delivery.then(resolve, reject).finally(cancel);
    });
  }

  /**
   * Asks for an admission, under a key that is the same for each resend.
   *
   * A copy whose answer never came may have been admitted. Left open, it would look as if it might land, so
   * `withdraw` is given every answer that is not acted on.
   */
  async admit<T>(
    ask: (key: string) => Promise<T>,
    withdraw: (answer: T | ApiError) => Promise<unknown>,
  ): Promise<T> {
    const key = randomUUID();
    try {
      return await ask(key);
    } catch (error) {
      if (error instanceof ApiError) await this.delivered(withdraw(error));
      if (!(error instanceof Unavailable)) throw error;
      const rejection = (again: unknown) => (again instanceof ApiError ? again : Promise.reject(again));
      void this.deliver("a withdrawal", async () => withdraw(await ask(key).catch(rejection)));
      throw new Unavailable("the gate did not answer, so nothing was called", { cause: error });
    }
  }

  /** Throws `Revoked` if the refusal is of the run itself, and not just of one request. */
  async hear({ revocation, reason_code }: Schemas["Decision"]): Promise<void> {
    if (revocation || reason_code === "lease_lost") await this.lease.renew();
    this.lease.check();
  }

  /** Asks again whether the run may go on, if an admission was slow to come. False if that is not known. */
  async confirm(asked: number, first = async () => true): Promise<boolean> {
    if (performance.now() - asked < FRESH_MS || this.lease.signal.aborted) return true;
    const stands = await first();
    return (await this.lease.renew()) && stands;
  }

  /** The last check before a function is called. Past its `timeout`, the ledger may have written it off. */
  requireFresh(confirmed: boolean, asked: number, timeout: number): void {
    this.lease.check();
    if (!confirmed || performance.now() - asked > timeout * 500) {
      throw new Unavailable("the admission came too late to be used, so nothing was called");
    }
  }

  /** Gives undefined if the control plane is away, and the close is then delivered later. */
  async close(ending: Schemas["CloseRunBody"]["ending"]): Promise<Schemas["ClosedRun"] | undefined> {
    while (this.#working.size) await Promise.allSettled(this.#working);
    this.lease.stop(new Revoked("the run has been closed"));
    const parts = { path: this.path, body: { ending, owes_briefing: this.account.owesBriefing } };
    const closing = this.connection.deliver("the end of a run", async () => {
      while (this.#reports.size) await Promise.all(this.#reports);
      return this.connection.send("post", "/v1/intents/{intent}/runs/{run}/close", parts);
    });
    return this.delivered(closing).finally(() => this.lease.release());
  }
}

function hold<T>(set: Set<Promise<unknown>>, work: Promise<T>): Promise<T> {
  const forget = () => set.delete(work);
  set.add(work);
  work.then(forget, forget);
  return work;
}
