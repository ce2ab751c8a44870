/** Requests to the HTTP API, each sent again under one idempotency key until it is answered. */

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import createClient from "openapi-fetch";
import { after, Stopwatch } from "./clock.js";
import { ApiError, describe, Invalid, Refused, type Schemas, Unavailable } from "./errors.js";
import type { paths } from "./schema.js";
import { exact, parse, seconds } from "./values.js";

export interface ConnectOptions {
  /** The control plane's HTTP address. By default, `RESCIND_HTTP_URL`. */
  url?: string | undefined;
  /** By default, `RESCIND_TOKEN`. */
  token?: string | undefined;
  /** The seconds for which a request is sent again before it throws `Unavailable`. 5 by default. */
  timeout?: number | undefined;
  fetch?: typeof fetch | undefined;
}

type Method = "get" | "post";
type Json<T> = T extends { content: { "application/json": infer Content } } ? Content : never;
export type Path<M extends Method> = {
  [P in keyof paths]: paths[P][M] extends undefined ? never : P;
}[keyof paths];
export type Answer<M extends Method, P extends keyof paths> = paths[P][M] extends { responses: infer R }
  ? Json<R[keyof R & (200 | 201)]>
  : never;
export type Body<P extends keyof paths> = paths[P]["post"] extends { requestBody?: infer B }
  ? Json<B>
  : never;
export type Parts<M extends Method, P extends keyof paths> = paths[P][M] extends {
  parameters: infer Parameters;
}
  ? Omit<Parameters, "cookie"> & { body?: Body<P> }
  : never;

export interface Sending {
  /** The same for every copy of one request. */
  key?: string;
  /** In seconds, in place of the connection's. */
  timeout?: number;
  /** How many times the control plane may wait for as long as the query says. */
  waits?: number;
  signal?: AbortSignal | undefined;
}

interface AnyParts {
  path?: Record<string, string>;
  query?: { wait?: number };
  header?: Record<string, string>;
  body?: object;
}

// For so long, what is yet to be delivered keeps the process alive. After that, it is sent while the process lasts.
const LINGER_MS = 60_000;

export class Connection {
  readonly timeout: number;
  readonly #http;
  readonly #undelivered = new Set<Promise<unknown>>();

  constructor(options: ConnectOptions) {
    const { url = process.env.RESCIND_HTTP_URL, token = process.env.RESCIND_TOKEN } = options;
    if (!url || !/^https?:\/\//.test(url) || !URL.canParse(url)) {
      throw new Invalid("give the control plane's http:// or https:// address as `url` or RESCIND_HTTP_URL");
    }
    if (!token || !/^[!-~]+$/.test(token)) throw new Invalid("give a token as `token` or RESCIND_TOKEN");
    this.timeout = seconds("timeout", options.timeout ?? 5, 0.1, 300);
    this.#http = createClient<paths>({
      baseUrl: url,
      headers: { authorization: `Bearer ${token}` },
      // The API never redirects, and a POST that followed one would become a GET.
      redirect: "manual",
      pathSerializer: (path, values) => path.replace(/{(\w+)}/g, (_, name) => segment(name, values[name])),
      ...(options.fetch && { fetch: options.fetch }),
    });
    // A problem may hold a recorded result, so it must not be left to the library's `JSON.parse`.
    this.#http.use({
      async onResponse({ response }) {
        if (!response.ok) throw await problemOf(response);
      },
    });
  }

  async send<M extends Method, P extends Path<M>>(
    method: M,
    path: P,
    parts: Parts<M, P>,
    sending: Sending = {},
  ): Promise<Answer<M, P>> {
    const { body, ...params } = parts as AnyParts;
    const given = Object.entries(body ?? {}).filter(([, value]) => value !== undefined);
    const request = {
      params,
      parseAs: "text",
      ...(method === "post" && {
        body: Object.fromEntries(given.map(([name, value]) => [name, exact(value, name)])),
        headers: { "idempotency-key": sending.key ?? randomUUID() },
      }),
    };
    const wait = 1000 * (sending.waits ?? 1) * seconds("wait", params.query?.wait ?? 0, 0, 300);
    const patience = (sending.timeout ?? this.timeout) * 1000;
    const watch = new Stopwatch();
    try {
      let giveUp = watch.now() + patience;
      let waitLeft = wait;
      for (let pause = 25; ; pause = Math.min(2 * pause, 1000)) {
        let cause: unknown;
        const sent = watch.now();
        try {
          // Half, so that there is time for another try if this connection has gone silent.
          const limit = Math.max(patience / 2, Math.min(patience, 1000)) + wait;
          return (await this.#once(method, path, request, limit, sending.signal)) as Answer<M, P>;
        } catch (error) {
          sending.signal?.throwIfAborted();
          if (error instanceof Invalid || (error instanceof ApiError && !passing(error))) throw error;
          cause = error;
        }
        // Time for which the request may rightly have been held is no sign of an outage.
        const held = Math.min(watch.now() - sent, waitLeft);
        giveUp += held;
        waitLeft -= held;
        if (watch.now() + pause >= giveUp) {
          throw new Unavailable(`the control plane did not answer: ${describe(cause)}`, { cause });
        }
        await sleep(pause * (0.5 + Math.random() / 2));
      }
    } finally {
      watch.stop();
    }
  }

  async #once(method: Method, path: string, request: object, limit: number, outer?: AbortSignal) {
    outer?.throwIfAborted();
    const ending = new AbortController();
    const end = () => ending.abort(new Error("the request timed out"));
    const cancel = after(limit, end);
    outer?.addEventListener("abort", end);
    try {
      const init = { ...request, signal: ending.signal };
      const { data } = await this.#http.request(method, path as never, init as never);
      return parse(data as unknown as string);
    } finally {
      cancel();
      outer?.removeEventListener("abort", end);
    }
  }

  /** Repeats `work` for as long as the control plane is away. Gives undefined if it was rejected. */
  deliver<T>(what: string, work: () => Promise<T>): Promise<T | undefined> {
    const lingerUntil = performance.now() + LINGER_MS;
    const delivery = (async () => {
      for (;;) {
        try {
          return await work();
        } catch (error) {
          if (!(error instanceof Unavailable)) {
            process.emitWarning(`${what} was not taken: ${describe(error)}`, "RescindWarning");
            return undefined;
          }
        }
        await sleep(250, undefined, { ref: performance.now() < lingerUntil });
      }
    })().finally(() => this.#undelivered.delete(delivery));
    this.#undelivered.add(delivery);
    return delivery;
  }

  async flush(timeout: number): Promise<boolean> {
    await within(timeout, Promise.all(this.#undelivered));
    return this.#undelivered.size === 0;
  }
}

/** What `work` gives, or undefined once the seconds have passed. The work goes on. */
export async function within<T>(limit: number, work: Promise<T>): Promise<T | undefined> {
  let timer: NodeJS.Timeout | undefined;
  const lapse = new Promise<undefined>((resolve) => {
    // A longer delay would overflow, and fire at once.
    timer = setTimeout(() => resolve(undefined), Math.min(limit * 1000, 2 ** 31 - 1));
  });
  return Promise.race([work, lapse]).finally(() => clearTimeout(timer));
}

function segment(name: string, value: unknown): string {
  if (typeof value !== "string" || !value) throw new Invalid(`the ${name} must be text that is not empty`);
  // URL parsers remove these two segments, and the API takes them with a tab after.
  return encodeURIComponent(exact(value, name)) + (value === "." || value === ".." ? "%09" : "");
}

/** Whether a request was rejected for what its body holds. */
export function isUnfit(error: unknown): boolean {
  return error instanceof ApiError && [400, 413, 422].includes(error.problem.status);
}

function passing({ problem }: ApiError): boolean {
  // A proxy may say anything while its route is being changed, and that must not end a run or lose a report.
  if (problem.code === "not_rescind") return problem.status !== 413;
  return problem.status >= 500 || problem.status === 408;
}

async function problemOf(response: Response): Promise<ApiError> {
  const { status, statusText, headers } = response;
  const body = await response.text();
  if (!headers.get("content-type")?.startsWith("application/problem+json")) {
    const detail = `HTTP ${status} came from something that is not Rescind's API`;
    return new ApiError({ status, title: statusText, code: "not_rescind", detail });
  }
  const problem = parse(body) as Schemas["ProblemDetails"];
  return problem.refusal ? new Refused(problem, problem.refusal) : new ApiError(problem);
}
