import { type Effect, outcomeOf, type PerformOptions, perform } from "./effects.js";
import { Revoked, type Schemas } from "./errors.js";
import type { RunState } from "./run-state.js";

/** Authority to work on one version of an intent, until it is stopped or closed. */
export class Run {
  readonly id: string;
  readonly intent: Schemas["Intent"];
  /** Fires, with a `Revoked` as its reason, when the run is stopped, loses its lease or is closed. */
  readonly signal: AbortSignal;
  /** @internal */
  readonly state: RunState;
  #closing: Promise<Schemas["ClosedRun"] | undefined> | undefined;

  /** @internal */
  constructor(state: RunState, opened: Schemas["OpenedRun"]) {
    this.state = state;
    this.id = opened.run;
    this.intent = opened.intent;
    this.signal = state.lease.signal;
  }

  /** Throws `Revoked` if the run may do no more. It sends nothing. */
  check(): void {
    this.state.lease.check();
  }

  /**
   * Calls the effect if the gate admits it, or gives the recorded result if its key has committed.
   *
   * An effect that has started is left to finish after a stop, and its result is returned.
   */
  perform<Arguments extends object, Result>(
    effect: Effect<Arguments, Result>,
    args: NoInfer<Arguments>,
    options: PerformOptions,
  ): Promise<Result> {
    return this.state.track(perform(this.state, effect, args, options));
  }

  /**
   * Ends the run, once its effects have finished. The work succeeded if the answer's `ending` is `finished`.
   *
   * It ends as `failed` if the latest request to a fenced model did.
   *
   * Gives undefined during an outage, and the end is then recorded later. It is safe to repeat.
   */
  close(ending: "finished" | "failed" = "finished"): Promise<Schemas["ClosedRun"] | undefined> {
    if (this.state.account.modelFailed) ending = "failed";
    // The control plane decides whether a run that finished had been stopped, or had ended its intent itself.
    const stopped = ending === "failed" && this.signal.reason?.revocation;
    const lost = this.signal.aborted && !this.signal.reason.revocation;
    this.#closing ??= this.state.close(stopped ? "stopped" : lost ? "failed" : ending);
    return this.#closing;
  }
}

/** The run that answers one message of a conversation. */
export class Turn extends Run {
  /** The message's id, for `stopTurn`. */
  readonly turn: string;
  readonly number: number;
  readonly #briefing: Schemas["TurnBriefing"];

  /** @internal */
  constructor(state: RunState, opened: Schemas["OpenedTurn"]) {
    super(state, opened);
    this.turn = opened.turn;
    this.number = opened.number;
    this.#briefing = opened.briefing;
  }

  /** What interrupted work did. Its `text` is for the model, and is empty if there is nothing to tell. */
  get briefing(): Schemas["TurnBriefing"] {
    this.state.account.read = true;
    return this.#briefing;
  }
}

/** Gives what `body` gives, but throws `Revoked` if the run was stopped, whatever the body made of that. */
export async function runBody<R extends Run, T>(run: R, body: (run: R) => T | Promise<T>): Promise<T> {
  const outcome = await outcomeOf(() => {
    run.check();
    return body(run);
  });
  const heard: Revoked | undefined = run.signal.reason;
  const closed = await run.close("error" in outcome ? "failed" : "finished");
  if (closed?.revoked_by && !heard?.revocation) {
    throw new Revoked(`the run was stopped (${closed.revoked_by.kind})`, closed.revoked_by);
  }
  if (heard && heard.revocation?.run !== run.id && closed?.ending !== "finished") throw heard;
  if (closed?.ending === "lease_lost") throw new Revoked("the run's lease has expired");
  if ("error" in outcome) throw outcome.error;
  return outcome.value;
}
