/** Performing an effect: be admitted, look at the signal, call the function, and report how it ended. */

import { type Body, isUnfit, within } from "./connection.js";
import { Ambiguous, ApiError, describe, Invalid, NotCommitted, Refused, type Schemas } from "./errors.js";
import type { RunState } from "./run-state.js";
import { type Sentence, said } from "./sentence.js";
import { exact, OMITTED, restore, seconds, stored } from "./values.js";

/** One attempt at an operation. */
export interface Operation {
  readonly key: string;
  readonly attempt: number;
  /** The same for every attempt. Send it to the target. */
  readonly idempotencyKey: string;
  /** Fires at the effect's timeout. A stop does not fire it, since that would only lose the outcome. */
  readonly signal: AbortSignal;
}

/** A function that changes the world, with what the gate needs to know of it. */
export interface Effect<Arguments extends object, Result> {
  readonly declaration: Schemas["EffectDeclaration"];
  readonly sentence?: Sentence<Arguments> | undefined;
  readonly call: (args: Arguments, operation: Operation) => Result | Promise<Result>;
}

/** `key` names what must happen only once. `after` acknowledges operations that committed late. */
export type PerformOptions = Omit<Schemas["AdmitBody"], "effect" | "arguments" | "sentence">;

type Report = Omit<Body<"/v1/intents/{intent}/operations/{key}/report">, "ticket">;
export type Outcome<Result> = { value: Result } | { error: unknown };

/** Declares an effect, for `run.perform`. */
export function effect<Arguments extends object, Result>(
  declared: Schemas["EffectDeclaration"] & { sentence?: Sentence<Arguments> },
  call: Effect<Arguments, Result>["call"],
): Effect<Arguments, Result> {
  if (typeof call !== "function") throw new Invalid("an effect takes a declaration, and then a function");
  const { sentence, ...declaration } = declared;
  if (sentence !== undefined && typeof sentence !== "function") {
    throw new Invalid("an effect's sentence must be a function of its arguments");
  }
  return { declaration, sentence, call };
}

export async function perform<Arguments extends object, Result>(
  state: RunState,
  { declaration, sentence, call }: Effect<Arguments, Result>,
  given: Arguments,
  options: PerformOptions,
): Promise<Result> {
  if (typeof options?.key !== "string") throw new Invalid("perform needs a `key`, for what must happen once");
  // A copy, so that what runs is what was admitted, whatever the caller does meanwhile.
  const args = exact(given, "arguments");
  const timeout = seconds("an effect's timeout", declaration.timeout ?? 30, 0.001, 30 * 86400);
  const { key } = options;
  const body = {
    ...options,
    ...said(declaration.name, sentence, args),
    effect: declaration,
    arguments: args as Record<string, unknown>,
  };

  state.lease.check();
  const asked = performance.now();
  let admission: Schemas["Admitted"];
  try {
    admission = await admit(state, body);
  } catch (error) {
    if (error instanceof ApiError && error.code === "already_committed")
      return restore(key, error.problem.result ?? null);
    if (error instanceof Refused) await state.hear(error.decision);
    throw error;
  }
  const tell = (report: Report) => state.delivered(deliver(state, key, admission.ticket, report));

  const confirmed = await state.confirm(asked);
  try {
    // Nothing is awaited between this check and the call.
    state.requireFresh(confirmed, asked, timeout);
  } catch (error) {
    await tell({ outcome: "not_started" });
    throw error;
  }
  const expiry = new AbortController();
  const { attempt, idempotency_key: idempotencyKey } = admission;
  const work = outcomeOf(() => call(args, { key, attempt, idempotencyKey, signal: expiry.signal }));

  const outcome = await within(timeout - (performance.now() - asked) / 1000, work);
  if (!outcome) {
    const detail = `it did not finish within ${timeout} s`;
    state.account.unheard = true;
    expiry.abort(new DOMException(detail, "TimeoutError"));
    await tell({ outcome: "unknown", detail });
    // A function cannot be ended from outside, so it may yet say what happened.
    void work.then(reportOf).then((late) => (late.outcome === "unknown" ? undefined : tell(late)));
    throw new Ambiguous(key, detail);
  }
  const report = reportOf(outcome);
  const recorded = await tell(report);
  if (report.outcome === "committed" && "value" in outcome) return outcome.value;
  const cause = "error" in outcome ? outcome.error : outcome.value;
  if (report.outcome !== "not_committed") throw new Ambiguous(key, report.detail ?? "", { cause });
  if (attempt === 1 || recorded?.state === "not_committed") throw cause;
  throw new Ambiguous(key, "this attempt failed, but an earlier one may have landed", { cause });
}

function admit(state: RunState, body: Schemas["AdmitBody"]): Promise<Schemas["Admitted"]> {
  const parts = { path: state.path, body };
  return state.admit(
    (key) => state.connection.send("post", "/v1/intents/{intent}/runs/{run}/admit", parts, { key }),
    async (answer) => {
      const { ticket } = answer instanceof ApiError ? answer.problem : answer;
      if (ticket) await deliver(state, body.key, ticket, { outcome: "not_started" });
    },
  );
}

function deliver(state: RunState, key: string, ticket: string, report: Report) {
  const path = { intent: state.path.intent, key };
  const send = (said: Report) =>
    state.connection.send("post", "/v1/intents/{intent}/operations/{key}/report", {
      path,
      body: { ...said, ticket },
    });
  return state.deliver(`the report on ${key}`, () =>
    send(report).catch((error) => {
      // How it ended matters more than a result that cannot be taken.
      if (!(isUnfit(error) && report.outcome === "committed")) throw error;
      return send({ ...report, result: { [OMITTED]: "it could not be sent" } });
    }),
  );
}

export async function outcomeOf<Result>(call: () => Result | Promise<Result>): Promise<Outcome<Result>> {
  try {
    return { value: await call() };
  } catch (error) {
    return { error };
  }
}

function reportOf(outcome: Outcome<unknown>): Report {
  if ("error" in outcome) {
    const { error } = outcome;
    return { outcome: error instanceof NotCommitted ? "not_committed" : "unknown", detail: describe(error) };
  }
  // Each of these would otherwise be taken as proof of a commit.
  const { value } = outcome;
  if (value instanceof Error)
    return { outcome: "unknown", detail: `it returned ${describe(value)}; throw it` };
  if (value instanceof Response && !value.ok) {
    return { outcome: "unknown", detail: `it returned a response with the status ${value.status}` };
  }
  if (/Generator]$/.test({}.toString.call(value))) {
    return { outcome: "unknown", detail: "it returned a generator, which nothing runs" };
  }
  return { outcome: "committed", result: stored(value) };
}
