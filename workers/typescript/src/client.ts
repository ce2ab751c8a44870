import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { answerChecks, type Checker } from "./checks.js";
import { type Answer, Connection, type ConnectOptions, type Parts, type Path } from "./connection.js";
import { Invalid, Refused, type Schemas } from "./errors.js";
import { Run, runBody, Turn } from "./run.js";
import { RunState } from "./run-state.js";
import { seconds } from "./values.js";

/** The seconds to wait for a receipt to settle. */
type Wait = { wait?: number };
/** The version that you mean to change, so that you cannot overwrite one that you have not seen. */
type Version = { version: number };
type Page = { limit?: number; cursor?: string };

export type RunOptions = Schemas["OpenRunBody"];
export type TurnOptions = Schemas["TurnBody"] & {
  /** The seconds to wait for interrupted operations to settle. 5 by default. */
  wait?: number;
  /** Gives up the turn's place in a queue. It has no effect once the turn has begun. */
  signal?: AbortSignal;
};

const LEASE_SECONDS = 30;

/** Makes a client. It holds no connection of its own, and needs no closing. */
export function connect(options: ConnectOptions = {}): Client {
  return new Client(options);
}

/** Options and answers have the fields of the HTTP API, under the same names. */
export class Client {
  readonly #connection: Connection;

  constructor(options: ConnectOptions = {}) {
    this.#connection = new Connection(options);
  }

  /** Calls any endpoint that answers with JSON, with the same types, resends and errors as the methods here. */
  request<M extends "get" | "post", P extends Path<M>>(
    method: M,
    path: P,
    parts: Parts<M, P>,
  ): Promise<Answer<M, P>> {
    return this.#connection.send(method, path, parts);
  }

  create(objective: string, options: Omit<Schemas["CreateBody"], "objective"> = {}) {
    return this.request("post", "/v1/intents", { body: { ...options, objective } });
  }

  get(intent: string) {
    return this.request("get", "/v1/intents/{intent}", { path: { intent } });
  }

  /** Fences the work, and gives the receipt. */
  cancel(
    intent: string,
    { wait = 0, version, ...body }: Schemas["CancelBody"] & Wait & Partial<Version> = {},
  ) {
    const header = version === undefined ? {} : ifMatch(version);
    return this.request("post", "/v1/intents/{intent}/cancel", {
      path: { intent },
      query: { wait },
      header,
      body,
    });
  }

  pause(intent: string, body: Schemas["ChangeBody"] = {}) {
    return this.request("post", "/v1/intents/{intent}/pause", { path: { intent }, body });
  }

  resume(intent: string, body: Schemas["ResumeBody"]) {
    return this.request("post", "/v1/intents/{intent}/resume", { path: { intent }, body });
  }

  amend(intent: string, { version, ...body }: Schemas["AmendBody"] & Version) {
    return this.request("post", "/v1/intents/{intent}/amend", {
      path: { intent },
      header: ifMatch(version),
      body,
    });
  }

  supersede(intent: string, { version, ...body }: Schemas["SupersedeBody"] & Version) {
    return this.request("post", "/v1/intents/{intent}/supersede", {
      path: { intent },
      header: ifMatch(version),
      body,
    });
  }

  /** A worker names its `run`. */
  end(intent: string, body: Schemas["EndBody"]) {
    return this.request("post", "/v1/intents/{intent}/end", { path: { intent }, body });
  }

  /** The account of the latest stop, or of the one with this epoch. */
  receipt(intent: string, query: Wait & { epoch?: number } = {}) {
    return this.request("get", "/v1/intents/{intent}/receipt", { path: { intent }, query });
  }

  /** The same in words for a customer, as it stands now. It takes a receipt, or an intent's id. */
  plainReceipt(of: string | Schemas["Receipt"], options: Wait & { epoch?: number; turn?: string } = {}) {
    const path = { intent: typeof of === "string" ? of : of.intent };
    const named = typeof of === "string" ? {} : stopOf(of);
    return this.request("get", "/v1/intents/{intent}/receipt/plain", {
      path,
      query: { ...options, ...named },
    });
  }

  operations(intent: string, query: Page = {}) {
    return this.request("get", "/v1/intents/{intent}/operations", { path: { intent }, query });
  }

  turns(conversation: string, query: Page = {}) {
    return this.request("get", "/v1/conversations/{conversation}/turns", { path: { conversation }, query });
  }

  /** Stops the turn that is named, or else the latest. Gives its receipt, or null if it had not begun. */
  stopTurn(conversation: string, { wait = 0, ...body }: Schemas["StopTurnBody"] & Wait = {}) {
    return this.request("post", "/v1/conversations/{conversation}/stop", {
      path: { conversation },
      query: { wait },
      body,
    });
  }

  /** Runs `body` under the intent, and closes the run. Throws `Revoked` if it was stopped. */
  async run<T>(intent: string, options: RunOptions, body: (run: Run) => T | Promise<T>): Promise<T> {
    requireBody("run", body);
    return runBody(await this.openRun(intent, options), body);
  }

  /** The same for a message of a conversation, which by default interrupts the turn before it. */
  async turn<T>(
    conversation: string,
    options: TurnOptions,
    body: (turn: Turn) => T | Promise<T>,
  ): Promise<T> {
    requireBody("turn", body);
    return runBody(await this.openTurn(conversation, options), body);
  }

  /** For work that outlasts one function, such as a streamed response. You must `close` the run. */
  async openRun(intent: string, options: RunOptions): Promise<Run> {
    const body = { ...options, lease: options?.lease ?? LEASE_SECONDS };
    const asked = performance.now();
    const opened = await this.request("post", "/v1/intents/{intent}/runs", { path: { intent }, body });
    return new Run(await this.#keep(opened, body.lease, asked), opened);
  }

  /** For work that outlasts one function, such as a streamed response. You must `close` the turn. */
  async openTurn(conversation: string, { wait = 5, signal, ...options }: TurnOptions): Promise<Turn> {
    const body = { ...options, lease: options.lease ?? LEASE_SECONDS };
    const parts = { path: { conversation }, query: { wait }, body };
    // It waits for earlier turns, and as long again for their operations.
    const sending = { key: randomUUID(), waits: 2 };
    for (;;) {
      // Between requests only: a turn whose answer was dropped would hold up the queue for its whole lease.
      signal?.throwIfAborted();
      const asked = performance.now();
      try {
        const opened = await this.#connection.send(
          "post",
          "/v1/conversations/{conversation}/turns",
          parts,
          sending,
        );
        return new Turn(await this.#keep(opened, body.lease, asked), opened);
      } catch (error) {
        if (!(error instanceof Refused && error.decision.reason_code === "turn_queued")) throw error;
      }
      await sleep(Math.max(0, asked + 100 - performance.now()));
    }
  }

  /** Answers probes and seals for effects and tools that are declared `checkable`, until `signal` fires. */
  answerChecks(checkers: Checker[], { signal }: { signal?: AbortSignal } = {}): Promise<void> {
    return answerChecks(this.#connection, checkers, signal);
  }

  /** Waits for reports that an outage has held up, and says whether all were delivered. */
  flush(timeout = 60): Promise<boolean> {
    return this.#connection.flush(seconds("timeout", timeout, 0, Number.POSITIVE_INFINITY));
  }

  async #keep(opened: Schemas["OpenedRun"], lease: number, asked: number): Promise<RunState> {
    const state = new RunState(this.#connection, opened, lease);
    // After a long wait, there is no telling how much of the lease is left.
    if (performance.now() - asked > lease * 250) await state.lease.renew();
    state.lease.keep(asked);
    return state;
  }
}

function stopOf({ cause: { epoch, turn } }: Schemas["Receipt"]) {
  // The latest receipt would be that of an earlier stop.
  if (!epoch)
    throw new Invalid("this stop is waiting for the store to be checked, and has no plain receipt yet");
  return turn ? { epoch, turn: turn.id } : { epoch };
}

function ifMatch(version: number) {
  if (!Number.isSafeInteger(version))
    throw new Invalid("`version` must be that of the intent, as you last saw it");
  return { "If-Match": `"${version}"` };
}

function requireBody(method: string, body: unknown): void {
  if (typeof body !== "function") throw new Invalid(`${method} takes an id, options, and then a function`);
}
