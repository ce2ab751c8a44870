/** A loop's calls ask the gate a few at a time, and start in the order in which the model made them. */

import { after } from "../clock.js";

const AT_ONCE = 8;
// A call that has had no answer by then is taken to be waiting for a person, or for another operation.
const PATIENCE_MS = 2000;

export interface Place {
  /** Every earlier call has started, has ended, or is waiting at the gate. */
  turn: Promise<unknown>;
  /** Sends the request for admission, once there is room for it. */
  ask<T>(send: () => Promise<T>): Promise<T>;
  /** Lets later calls go. It is safe to repeat. */
  leave(): void;
}

export class Line {
  #last: Promise<unknown> = Promise.resolve();
  #room = AT_ONCE;
  readonly #queued: (() => void)[] = [];
  #held = 0;

  /** `held` says that the call needs an approval, for which the gate has later writes wait too. */
  join(held: boolean): Place {
    const turn = this.#last;
    let stepAside = () => {};
    const aside = new Promise<void>((resolve) => {
      stepAside = resolve;
    });
    this.#last = turn.then(() => aside);
    let asking = false;
    const leave = () => {
      stepAside();
      if (!asking) return;
      asking = false;
      const next = this.#queued.shift();
      if (next) next();
      else this.#room++;
    };
    const ask = async <T>(send: () => Promise<T>) => {
      if (held) this.#held++;
      if (this.#held) stepAside();
      if (this.#room) this.#room--;
      else await new Promise<void>((resolve) => this.#queued.push(resolve));
      asking = true;
      const cancel = after(PATIENCE_MS, leave);
      try {
        return await send();
      } finally {
        cancel();
        if (held) this.#held--;
      }
    };
    return { turn, ask, leave };
  }
}
