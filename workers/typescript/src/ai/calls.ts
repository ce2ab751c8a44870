/** One tool call, from asking the gate to reporting how the tool ended. */

import { AsyncLocalStorage } from "node:async_hooks";
import { isUnfit, within } from "../connection.js";
import { type Operation, type Outcome, outcomeOf } from "../effects.js";
import {
  Ambiguous,
  ApiError,
  Invalid,
  Refused,
  RescindError,
  Revoked,
  type Schemas,
  Unavailable,
} from "../errors.js";
import type { RunState } from "../run-state.js";
import {
  failureIn,
  forCall,
  recordedArguments,
  recordedError,
  recordedId,
  recordedResult,
  restoredResult,
  type ToolDeclaration,
} from "./declaration.js";
import type { Line, Place } from "./line.js";
import { asText, type Telling } from "./telling.js";

/** The gate's answer in the place of a tool's. The AI SDK gives its message to the model as the tool's error. */
export class GateAnswer extends RescindError {
  override name = "GateAnswer";

  constructor(
    readonly words: Record<string, unknown>,
    options?: ErrorOptions,
  ) {
    super(asText(words), options);
  }
}

export interface Call {
  name: string;
  id: string;
  position: string | undefined;
  input: unknown;
  /** What the model wrote, from which the tool's schema made `input`. */
  source: unknown;
  declared: ToolDeclaration;
  /** The tool's `toModelOutput`. */
  toModel: ((output: unknown) => unknown) | undefined;
  /** Fires when the loop no longer waits for the tool. */
  signal: AbortSignal | undefined;
  /** The tool. A write is given a signal that a stop does not fire. */
  run: (signal: AbortSignal | undefined) => unknown;
}

type Admitted = Schemas["AdmittedCall"];
type Report = Omit<Schemas["CallReportBody"], "key" | "ticket">;

const CALLS = "/v1/intents/{intent}/runs/{run}/calls";
const WAIT_SECONDS = 30;
const running = new AsyncLocalStorage<Operation>();

/** Within a tool that writes, its operation, which has an idempotency key to send to the target. */
export function operation(): Operation {
  const found = running.getStore();
  if (!found) throw new Invalid("operation() is for use within a fenced tool that is not read-only");
  return found;
}

export async function callTool(state: RunState, telling: Telling, line: Line, call: Call): Promise<unknown> {
  const place = line.join(Boolean(call.declared.hold));
  if (call.declared.read_only && !call.declared.hold && !call.declared.replaces) {
    // With no request, so that reads go on through an outage.
    return read(state, place, call);
  }
  return state.track(write(state, telling, place, call).finally(place.leave));
}

async function read(state: RunState, place: Place, call: Call): Promise<unknown> {
  await place.turn;
  place.leave();
  state.lease.check();
  return running.exit(call.run, call.signal);
}

async function write(state: RunState, telling: Telling, place: Place, call: Call): Promise<unknown> {
  let asked = 0;
  let admitted: Admitted | null;
  try {
    const answer = await place.ask(() => {
      state.lease.check();
      asked = performance.now();
      return ask(state, call);
    });
    admitted = answer.operation;
  } catch (error) {
    place.leave();
    if (error instanceof ApiError && error.code === "already_committed") {
      state.account.unheard ||= Boolean(call.signal?.aborted);
      return restoredResult(error.problem.result ?? null).output;
    }
    // So that the loop ends before the model is asked again.
    if (error instanceof Refused && error.code === "refused") await state.lease.renew();
    throw notRun(state, telling, error);
  }
  if (!admitted) return read(state, place, call);

  await place.turn;
  // A call that waited at the gate was admitted at some time since, which the extension makes known.
  const began = performance.now();
  const confirmed = await state.confirm(asked, () => extend(state, admitted));
  try {
    // Nothing is awaited between these checks and the tool.
    state.requireFresh(confirmed, began, admitted.timeout);
    call.signal?.throwIfAborted();
  } catch (error) {
    place.leave();
    await state.delivered(deliver(state, admitted, { outcome: "not_started" }));
    throw notRun(state, telling, error);
  }
  place.leave();
  return execute(state, call, admitted);
}

function ask(
  state: RunState,
  { name, id, position, input, source, declared }: Call,
): Promise<Schemas["RunTool"]> {
  const tool = forCall(name, declared, input);
  const body = {
    name,
    arguments: recordedArguments(input, source),
    call_id: recordedId(id),
    position: position ?? null,
    tool,
  };
  const parts = { path: state.path, query: { wait: declared.wait ?? WAIT_SECONDS }, body };
  return state.admit(
    (key) => state.connection.send("post", CALLS, parts, { key }),
    async (answer) => {
      const { key, ticket } = (answer instanceof ApiError ? answer.problem : answer.operation) ?? {};
      if (key && ticket) await deliver(state, { key, ticket }, { outcome: "not_started" });
    },
  );
}

function notRun(state: RunState, telling: Telling, error: unknown): unknown {
  const options = { cause: error };
  if (error instanceof Unavailable) return new GateAnswer(state.opened.if_unreachable, options);
  if (error instanceof Revoked) {
    // The history outlasts the run, and a later turn's model will read this.
    const happened = "Nothing happened: the tool was not run. That says nothing of any earlier call.";
    return new GateAnswer({ status: "refused", happened, reason: error.message }, options);
  }
  if (!(error instanceof ApiError && error.problem.words)) return error;
  const answer = new GateAnswer(error.problem.words, options);
  telling.expect(answer.message, error.problem.operations ?? []);
  return answer;
}

async function execute(state: RunState, call: Call, admitted: Admitted): Promise<unknown> {
  const { key, attempt, idempotency_key: idempotencyKey } = admitted;
  const ending = new AbortController();
  const { signal } = ending;
  // To interrupt a write for a stop would only lose the knowledge of how it ended.
  const passOn = () => call.signal?.reason instanceof Revoked || ending.abort(call.signal?.reason);
  const wanted = () => !(call.signal?.aborted || state.lease.signal.aborted);
  const reportOf = async (outcome: Outcome<unknown>): Promise<Report> => {
    const error = "value" in outcome ? failureIn(outcome.value) : outcome.error;
    if ("value" in outcome && !error) return recordedResult(outcome.value, call.toModel);
    return { outcome: "raised", error: recordedError(error, call.declared, signal.reason) };
  };
  const tell = (report: Report, heard: boolean) => {
    state.account.unheard ||= !heard || report.outcome === "timed_out";
    return state.delivered(deliver(state, admitted, heard ? report : { ...report, heard }));
  };

  call.signal?.addEventListener("abort", passOn);
  const work = outcomeOf(() => running.run({ key, attempt, idempotencyKey, signal }, call.run, signal));
  let outcome: Outcome<unknown> | undefined;
  while (admitted.extend_every && !outcome && wanted()) {
    outcome = await within(admitted.extend_every, work);
    if (!outcome && wanted()) void extend(state, admitted);
  }
  outcome ??= await within(admitted.timeout, work);
  call.signal?.removeEventListener("abort", passOn);

  if (!outcome) {
    const detail = `it did not finish within ${admitted.timeout} s`;
    ending.abort(new DOMException(detail, "TimeoutError"));
    const words = (await tell({ outcome: "timed_out" }, wanted()))?.words;
    void work.then(reportOf).then((late) => tell(late, false));
    throw words ? new GateAnswer(words) : new Ambiguous(key, detail);
  }
  const reported = await tell(await reportOf(outcome), wanted());
  if (reported?.stopped) await state.lease.renew();
  // The loop may have been aborted while the report was on its way.
  state.account.unheard ||= Boolean(call.signal?.aborted);
  if ("error" in outcome) {
    throw reported?.words ? new GateAnswer(reported.words, { cause: outcome.error }) : outcome.error;
  }
  const cause = failureIn(outcome.value);
  if (cause && reported?.words) throw new GateAnswer(reported.words, { cause });
  return outcome.value;
}

/** False if it was not extended. The ledger then takes it for unknown, in time, until its report arrives. */
async function extend(state: RunState, { key, ticket }: Admitted): Promise<boolean> {
  const sent = state.connection.send("post", `${CALLS}/extend`, { path: state.path, body: { key, ticket } });
  return (await sent.catch(() => undefined))?.extended ?? false;
}

function deliver(state: RunState, { key, ticket }: Pick<Admitted, "key" | "ticket">, report: Report) {
  const send = (said: Report) =>
    state.connection.send("post", `${CALLS}/report`, { path: state.path, body: { ...said, key, ticket } });
  return state.deliver(`the report on ${key}`, () =>
    send(report).catch((error) => {
      // How it ended matters more than a result that cannot be taken.
      if (!(isUnfit(error) && report.outcome === "returned")) throw error;
      return send({ ...report, outcome: "result_not_kept", result: null });
    }),
  );
}
