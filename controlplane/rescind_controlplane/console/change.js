// One request that changes something, and whether it is known to have been carried out.

import { ApiError, messageOf, post } from "./api.js";
import { h, text } from "./dom.js";
import { notice } from "./parts.js";

// Not randomUUID, which a page served over plain HTTP lacks.
const freshKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

// Refusals that come before the idempotency key is looked at, often from a proxy.
const EARLY_REFUSALS = [403, 408, 429];

export class Change {
  busy = false;
  /** @type {ApiError | null} */
  error = null;
  /** @type {Parameters<typeof post> | null} */
  #unconfirmed = null;

  constructor(draw, onDone, onRefused) {
    this.draw = draw;
    this.onDone = onDone;
    this.onRefused = onRefused;
  }

  /** The request may have been carried out. Until that is known, it alone can be sent. */
  get unknown() {
    return this.#unconfirmed !== null;
  }

  send(where, body, options) {
    return this.#attempt(this.#unconfirmed ?? [where, body, { ...options, key: freshKey() }]);
  }

  retry() {
    return this.#unconfirmed && this.#attempt(this.#unconfirmed);
  }

  /** @param {Parameters<typeof post>} request */
  async #attempt(request) {
    if (this.busy) return;
    this.busy = true;
    this.draw();
    try {
      const answer = await post(...request);
      this.error = this.#unconfirmed = null;
      this.onDone(answer);
    } catch (thrown) {
      const error = thrown instanceof ApiError ? thrown : new ApiError(0, { detail: messageOf(thrown) });
      this.error = error;
      const unanswered =
        !error.status || error.status >= 500 || (this.unknown && EARLY_REFUSALS.includes(error.status));
      // A retry that did not get through says nothing about the first try.
      const doubt = unanswered && (this.unknown || error.problem.result_unknown !== false);
      this.#unconfirmed = doubt ? request : null;
      if (!doubt) this.onRefused?.(error);
    }
    this.busy = false;
    this.draw();
  }

  view() {
    if (!this.error) return null;
    const cause = text(this.error.message);
    if (!this.unknown) return notice("bad", h("strong", "Not done: "), cause, ".");
    const advice = ". It may or may not have been done. A retry is safe: it cannot happen twice.";
    return notice("warn", h("strong", "Result unknown: "), cause, advice);
  }
}
