/** What happens around each request to the model. */

import { randomUUID } from "node:crypto";
import type { LanguageModelMiddleware } from "ai";
import { Invalid, Refused, Unavailable } from "../errors.js";
import type { RunState } from "../run-state.js";
import type { Stamp } from "./history.js";
import type { Telling } from "./telling.js";
import { markOf, withoutMark } from "./tools.js";

type Wrapped<Name extends "wrapGenerate" | "wrapStream"> = NonNullable<LanguageModelMiddleware[Name]>;
type Params = Parameters<Wrapped<"wrapGenerate">>[0]["params"];
type Content = Awaited<ReturnType<Wrapped<"wrapGenerate">>>["content"][number];
type Chunk =
  Awaited<ReturnType<Wrapped<"wrapStream">>>["stream"] extends ReadableStream<infer It> ? It : never;

export interface Loop {
  state: RunState;
  telling: Telling;
  /** Whether a tool of this name can change anything outside the gate. */
  unfenced: (name: string) => boolean;
  /** Whether the fence was given a tool of this name whose calls must pass the gate. */
  writes: (name: string) => boolean;
  /** Whether a tool of this name is declared to change nothing. */
  reads: (name: string) => boolean;
  /** Abilities that the caller has named. */
  abilities: readonly string[];
  declare: (names: readonly string[]) => Promise<void>;
  /** The model's latest response, with the calls that it has made so far. */
  latest?: { stamp: Stamp; calls: Extract<Content, { type: "tool-call" }>[] };
}

/** Gives the function that declares what can act outside the gate. */
export function declaring(state: RunState): Loop["declare"] {
  const declared = new Set<string>();

  // It waits out an outage, since a receipt must never leave out what may have acted.
  return async (all) => {
    const names = [...new Set(all)].filter((name) => !declared.has(name));
    while (names.some((name) => !declared.has(name))) {
      state.lease.check();
      try {
        const parts = { path: state.path, body: { names } };
        await state.connection.send("post", "/v1/intents/{intent}/runs/{run}/unfenced", parts);
        for (const name of names) declared.add(name);
      } catch (error) {
        if (error instanceof Refused) await state.hear(error.decision);
        if (!(error instanceof Unavailable)) throw error;
      }
    }
  };
}

export function middleware(loop: Loop): LanguageModelMiddleware {
  const { state, telling, unfenced, declare } = loop;
  const { account } = state;

  /** Notes a failure of `work`. The abort that follows a stop is none. */
  async function watched<T>(work: () => PromiseLike<T>): Promise<T> {
    try {
      return await work();
    } catch (error) {
      if (!state.lease.signal.aborted) account.modelFailed = true;
      throw error;
    }
  }

  async function checkOffered(tools: NonNullable<Params["tools"]>): Promise<void> {
    const bare = tools.filter((it) => markOf(it) !== state.path.run).map((it) => it.name);
    const replaced = bare.find(loop.writes);
    if (replaced !== undefined) {
      throw new Invalid(
        `the tool ${replaced} is not the fenced one; give \`tools\` to fence, and not beside it`,
      );
    }
    const hosted = tools.filter((it) => it.type === "provider" && unfenced(it.name)).map((it) => it.name);
    await declare([...loop.abilities, ...hosted, ...bare.filter((name) => !loop.reads(name))]);
  }

  /** Gives what each part of the response passes through. */
  function begin({ tools = [], prompt }: Params) {
    state.lease.check();
    const answered = telling.sending(prompt);
    const stamp = { ...state.path, version: state.opened.intent.version, position: randomUUID() };
    const latest: Loop["latest"] = { stamp, calls: [] };
    loop.latest = latest;
    const offered = tools.map((it) => it.name);
    let failed = false;

    async function end(reason: string): Promise<void> {
      failed ||= reason === "error";
      account.modelFailed = failed;
      if (failed) return;
      account.unanswered.delete(loop);
      await answered();
    }

    async function pass<Part extends Content | Chunk>(part: Part): Promise<Part> {
      if (part.type === "error" && !state.lease.signal.aborted) await end("error");
      if (part.type === "finish") await end(part.finishReason.unified);
      if (part.type !== "tool-call") return part;
      await answered();
      // A call of a tool that was never offered may be repaired into a call of any that was.
      const real = part.providerExecuted || offered.includes(part.toolName);
      await declare((real ? [part.toolName] : offered).filter(unfenced));
      if (part.providerExecuted) return part;
      latest?.calls.push(part);
      return { ...part, providerMetadata: { ...part.providerMetadata, rescind: stamp } };
    }
    return { end, pass };
  }

  return {
    specificationVersion: "v3",
    async transformParams({ params }) {
      account.unanswered.add(loop);
      await watched(() => checkOffered(params.tools ?? []));
      const signals = [state.lease.signal, ...(params.abortSignal ? [params.abortSignal] : [])];
      return {
        ...params,
        prompt: params.prompt.map(withoutStamps),
        tools: params.tools?.map(withoutMark),
        abortSignal: AbortSignal.any(signals),
      };
    },
    async wrapGenerate({ params, doGenerate }) {
      const { end, pass } = begin(params);
      const response = await watched(doGenerate);
      await end(response.finishReason.unified);
      const content = [];
      for (const part of response.content) content.push(await pass(part));
      return { ...response, content };
    },
    async wrapStream({ params, doStream }) {
      const { pass } = begin(params);
      const response = await watched(doStream);
      const reader = response.stream.getReader();
      // A transform would not see the stream break off.
      const stream = new ReadableStream<Chunk>({
        async pull(controller) {
          const { done, value } = await watched(() => reader.read());
          if (done) return controller.close();
          try {
            controller.enqueue(await pass(value));
          } catch (error) {
            reader.cancel(error).catch(() => {});
            throw error;
          }
        },
        cancel: (reason) => reader.cancel(reason),
      });
      return { ...response, stream };
    },
  };
}

/** The provider gets the prompt that it would get with no fence. */
function withoutStamps(message: Params["prompt"][number]): Params["prompt"][number] {
  if (typeof message.content === "string") return message;
  const content = message.content.map((part) => {
    if (!part.providerOptions?.rescind) return part;
    const { rescind, ...others } = part.providerOptions;
    return { ...part, providerOptions: Object.keys(others).length ? others : undefined };
  });
  return { ...message, content } as typeof message;
}
