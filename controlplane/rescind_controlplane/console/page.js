// One open view. It draws the view, polls for its data, and tracks whether that data is stale.

import { ApiError, get, messageOf } from "./api.js";
import { patch, visible } from "./dom.js";

// A read that takes longer than this is treated as failing, without waiting for it to time out.
const OVERDUE = 5000;
const RETRY = 1000;
// However fast events arrive, a source is read no more often than this.
const MIN_INTERVAL = 200;

/** @param {number} ms @param {AbortSignal} signal @returns {Promise<void>} */
export function sleep(ms, signal) {
  return new Promise((resolve) => {
    const timer = setTimeout(wake, signal.aborted ? 0 : ms);
    signal.addEventListener("abort", wake);
    function wake() {
      clearTimeout(timer);
      signal.removeEventListener("abort", wake);
      resolve();
    }
  });
}

export async function whenVisible(signal) {
  while (document.hidden && !signal.aborted) {
    await new Promise((resolve) => {
      document.addEventListener("visibilitychange", resolve, { once: true, signal });
    });
  }
}

export class Page {
  /** @type {() => unknown} */
  view = () => null;
  /** Whatever else is redrawn with the view: the top bar, and an open dialog. */
  onDraw = new Set();
  /** A stop that was made from this page is in force, but NATS could not record it. */
  unjournalled = false;
  /** @type {(() => () => void) | null} Called before each redraw. What it returns is called after it. */
  aroundDraw = null;
  #lifetime = new AbortController();
  signal = this.#lifetime.signal;
  #staleSources = new Map();
  #drawing = false;

  constructor(root) {
    this.root = root;
  }

  set title(words) {
    document.title = `${visible(words).slice(0, 80)} · Rescind`;
  }

  get = (where, query) => get(where, query, { signal: this.signal });

  draw = () => {
    if (this.#drawing) return;
    this.#drawing = true;
    queueMicrotask(() => {
      this.#drawing = false;
      if (this.signal.aborted) return;
      const finish = this.aroundDraw?.();
      patch(this.root, this.view());
      for (const draw of this.onDraw) draw();
      finish?.();
    });
  };

  close() {
    this.#lifetime.abort();
  }

  /** The source that has been stale longest, as {since, why}; undefined while every source is current. */
  get stale() {
    return [...this.#staleSources.values()].sort((a, b) => a.since - b.since)[0];
  }

  /** Why no decision should be made from this view, if there is a reason. */
  get whyDisabled() {
    return this.stale ? "The view is stale, so decisions are off until it is live again." : null;
  }

  report(source, staleness) {
    if (staleness) this.#staleSources.set(source, staleness);
    else this.#staleSources.delete(source);
    this.draw();
  }

  /**
   * For results that follow a form. Each call of what this returns ends the search before it, and after
   * `delay` starts to call `load` every so often. `load` is given the signal that ends its search.
   * @param {number} every
   * @returns {(delay: number, load: (signal: AbortSignal) => Promise<void>) => Promise<void>}
   */
  searches(every) {
    let searching = new AbortController();
    this.signal.addEventListener("abort", () => searching.abort());
    return async (delay, load) => {
      searching.abort();
      searching = new AbortController();
      const { signal } = searching;
      this.draw();
      await sleep(delay, signal);
      this.watch(() => load(signal), every, { signal, overdue: 0 });
    };
  }

  /** Call `load` now and every so often, while the tab is visible. Returns a function that loads now. */
  watch(load, every, { signal = this.signal, overdue = OVERDUE } = {}) {
    let wakeUp = new AbortController();
    const wake = () => wakeUp.abort();
    const loop = async () => {
      let since = Date.now();
      const markStale = (why) => signal.aborted || this.report(wake, { since, why });
      while (!signal.aborted) {
        wakeUp = new AbortController();
        const timer = overdue && setTimeout(markStale, overdue, "the control plane is slow to answer");
        let pause = every;
        try {
          await load();
          since = Date.now();
          this.report(wake, null);
        } catch (error) {
          if (!(error instanceof ApiError) && !signal.aborted) reportError(error);
          markStale(messageOf(error));
          pause = RETRY;
        }
        clearTimeout(timer);
        await sleep(MIN_INTERVAL, signal);
        await sleep(pause - MIN_INTERVAL, wakeUp.signal);
        if (document.hidden) markStale("updates pause while the tab is hidden");
        await whenVisible(signal);
      }
    };
    signal.addEventListener("abort", () => this.report(wake, null));
    loop();
    return wake;
  }
}
