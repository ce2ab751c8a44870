/** What happens around each request to the model. */

import { randomUUID } from "node:crypto";
import type { LanguageModelMiddleware } from "ai";
import { Refused, Unavailable } from "../errors.js";
import type { RunState } from "../run-state.js";
import type { Stamp } from "./history.js";
import type { Telling } from "./telling.js";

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
  /** Abilities that the caller has named. */
  abilities: readonly string[];
  /** The stamps of the calls in the model's latest response, by their ids. */
  latest: Map<string, Stamp>;
}

export function middleware({ state, telling, unfenced, abilities, latest }: Loop): LanguageModelMiddleware {
  const declared = new Set<string>();

  /** It waits out an outage, since a receipt must never leave out what may have acted. */
  async function declare(all: readonly string[]): Promise<void> {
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
  }

  /** Gives what each part of the response passes through. */
  async function begin({ tools = [], prompt }: Params) {
    const hosted = tools.filter((it) => it.type === "provider" && unfenced(it.name));
    await declare([...abilities, ...hosted.map((it) => it.name)]);
    state.lease.check();
    const answered = telling.sending(prompt);
    const stamp = { ...state.path, version: state.opened.intent.version, position: randomUUID() };
    latest.clear();

    async function pass<Part extends Content | Chunk>(part: Part): Promise<Part> {
      if (part.type === "finish" && part.finishReason.unified !== "error") await answered();
      if (part.type !== "tool-call") return part;
      await answered();
      // A tool that was never offered is not run by anyone.
      const real = part.providerExecuted || tools.some((it) => it.name === part.toolName);
      if (real && unfenced(part.toolName)) await declare([part.toolName]);
      if (part.providerExecuted) return part;
      latest.set(part.toolCallId, stamp);
      return { ...part, providerMetadata: { ...part.providerMetadata, rescind: stamp } };
    }
    return { answered, pass };
  }

  return {
    specificationVersion: "v3",
    async transformParams({ params }) {
      const signals = [state.lease.signal, ...(params.abortSignal ? [params.abortSignal] : [])];
      return { ...params, prompt: params.prompt.map(withoutStamps), abortSignal: AbortSignal.any(signals) };
    },
    async wrapGenerate({ params, doGenerate }) {
      const { answered, pass } = await begin(params);
      const response = await doGenerate();
      if (response.finishReason.unified !== "error") await answered();
      const content = [];
      for (const part of response.content) content.push(await pass(part));
      return { ...response, content };
    },
    async wrapStream({ params, doStream }) {
      const { pass } = await begin(params);
      const response = await doStream();
      const stamping = new TransformStream<Chunk, Chunk>({
        transform: async (chunk, controller) => controller.enqueue(await pass(chunk)),
      });
      return { ...response, stream: response.stream.pipeThrough(stamping) };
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
