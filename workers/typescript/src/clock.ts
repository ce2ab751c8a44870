/** Time in which this process could have heard an answer. A blocked event loop is no sign of an outage. */

const TICK_MS = 100;
const STALL_MS = 250;

export class Stopwatch {
  #elapsed = 0;
  #read = performance.now();
  readonly #ticking = setInterval(() => this.now(), TICK_MS).unref();

  /** The milliseconds since it was made, of which a stall counts for little. */
  now(): number {
    const read = performance.now();
    this.#elapsed += Math.min(read - this.#read, STALL_MS);
    this.#read = read;
    return this.#elapsed;
  }

  stop(): void {
    clearInterval(this.#ticking);
  }
}

/** Like `setTimeout`, with stalls left out. Gives the function that cancels it. */
export function after(milliseconds: number, then: () => void): () => void {
  const watch = new Stopwatch();
  const look = () => {
    const left = milliseconds - watch.now();
    if (left > 0) timer = setTimeout(look, left);
    else {
      watch.stop();
      then();
    }
  };
  let timer = setTimeout(look, milliseconds);
  return () => {
    watch.stop();
    clearTimeout(timer);
  };
}
