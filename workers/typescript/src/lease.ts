/** Keeping a run alive, and hearing that it must stop. */

import { setMaxListeners } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import type { Connection } from "./connection.js";
import { ApiError, Refused, Revoked } from "./errors.js";

// The longest that the control plane is asked to hold a heartbeat.
const HOLD_SECONDS = 10;

export class Lease {
  readonly #stop = new AbortController();
  readonly #released = new AbortController();
  #expires = 0;
  #expiry: NodeJS.Timeout | undefined;

  constructor(
    private readonly connection: Connection,
    private readonly path: { intent: string; run: string },
    private readonly seconds: number,
  ) {
    // Each call in flight may listen, and a model can make many at once.
    setMaxListeners(0, this.#stop.signal, this.#released.signal);
  }

  get signal(): AbortSignal {
    return this.#stop.signal;
  }

  /** `since` is no later than the moment from which the control plane counts the lease. */
  keep(since: number): void {
    this.#extend(since);
    void this.#beat();
  }

  /** Reads the clock, since a process that was frozen or busy has not run its timers yet. */
  check(): void {
    if (performance.now() >= this.#expires) this.#lose();
    this.signal.throwIfAborted();
  }

  stop(reason: Revoked): void {
    this.#stop.abort(reason);
  }

  release(): void {
    clearTimeout(this.#expiry);
    this.#released.abort();
  }

  /** Sends a heartbeat, and says whether it was answered. The signal fires if the run may not go on. */
  async renew(wait = 0): Promise<boolean> {
    const sent = performance.now();
    const parts = { path: this.path, query: { wait }, body: { lease: this.seconds } };
    const timeout = Math.min(this.connection.timeout, this.seconds / 3);
    try {
      const sending = { timeout, signal: this.#released.signal };
      await this.connection.send("post", "/v1/intents/{intent}/runs/{run}/heartbeat", parts, sending);
      this.#extend(sent);
    } catch (error) {
      if (!(error instanceof ApiError)) return false;
      const revocation = error instanceof Refused ? error.decision.revocation : null;
      this.stop(new Revoked(error.message, revocation, { cause: error }));
    }
    return true;
  }

  #extend(since: number): void {
    if (this.#released.signal.aborted) return;
    this.#expires = Math.max(this.#expires, since + this.seconds * 1000);
    clearTimeout(this.#expiry);
    this.#expiry = setTimeout(() => this.#lose(), this.#expires - performance.now());
  }

  #lose(): void {
    this.stop(new Revoked(`the run's lease was not renewed for ${this.seconds} s`));
  }

  /**
   * The control plane holds each heartbeat, and answers it at once if a stop comes.
   *
   * They go on after a stop, so that a run that is finishing an effect is not taken for dead.
   */
  async #beat(): Promise<void> {
    // Short enough that one which is lost in silence can be sent again within the lease.
    const hold = Math.min(this.seconds / 6, HOLD_SECONDS);
    let pause: number;
    do {
      const sent = performance.now();
      await this.renew(this.signal.aborted ? 0 : hold);
      // One that was not held, as by a replica that is stopping, is not repeated at once.
      const least = this.signal.aborted ? hold : Math.min(hold, 0.25);
      pause = Math.max(0, least - (performance.now() - sent) / 1000);
    } while (await slept(pause, this.#released.signal));
  }
}

/** False if the signal fired first. */
function slept(seconds: number, signal: AbortSignal): Promise<boolean> {
  return sleep(seconds * 1000, true, { signal, ref: false }).catch(() => false);
}
