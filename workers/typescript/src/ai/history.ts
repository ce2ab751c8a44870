/** The stamps that a message history keeps on its tool calls, and the results that a stop left out of it. */

import type { JSONValue, ModelMessage, ToolCallPart, ToolResultPart } from "ai";
import { type Schemas, Unavailable } from "../errors.js";
import type { RunState } from "../run-state.js";
import { recordedId, restoredResult } from "./declaration.js";
import { asText, type Telling } from "./telling.js";

/** The run whose model made a call, and the response that has it. */
export type Stamp = { intent: string; version: number; run: string; position: string };

const AT_ONCE = 16;
const NOT_KNOWN = {
  status: "unknown",
  happened: "This call was interrupted before you had its result, and it MAY HAVE TAKEN EFFECT.",
  next: "Do not assume either way. Do not do it by other means. Find out, or tell the user.",
};

/** A history may have been through a browser, so a stamp that is malformed counts as none. */
export function stampOf(call: ToolCallPart): Stamp | undefined {
  const { intent, version, run, position } = Object(call.providerOptions?.rescind);
  const named = [intent, run, position].every((it) => typeof it === "string" && it && it.length <= 1000);
  return named && Number.isSafeInteger(version) ? { intent, version, run, position } : undefined;
}

export function callsOf(message: ModelMessage): ToolCallPart[] {
  if (message.role !== "assistant" || typeof message.content === "string") return [];
  return message.content.filter((it): it is ToolCallPart => it.type === "tool-call" && !it.providerExecuted);
}

/** By the index of the message that made them. Model servers reuse ids, so a result is for the latest. */
function danglingCalls(messages: ModelMessage[]): Map<number, ToolCallPart[]> {
  const dangling = new Map<number, ToolCallPart[]>();
  const answered = new Set<string>();
  for (const [index, message] of [...messages.entries()].reverse()) {
    for (const part of message.role === "tool" ? message.content : []) {
      if (part.type === "tool-result") answered.add(part.toolCallId);
    }
    const calls = callsOf(message);
    const left = calls.filter((call) => !answered.has(call.toolCallId));
    if (left.length) dangling.set(index, left);
    for (const call of calls) answered.delete(call.toolCallId);
  }
  return dangling;
}

export class Recovery {
  /** What has been found, and will not change. */
  readonly #found = new WeakMap<ToolCallPart, Record<string, unknown>>();

  /** `gated` gives the declaration of a tool whose calls pass the gate, and nothing for any other. */
  constructor(
    private readonly state: RunState,
    private readonly telling: Telling,
    private readonly gated: (name: string) => Schemas["ToolDeclaration"] | undefined,
    private wait: number,
  ) {}

  /** The messages with a result for every call, or undefined if they lack none. */
  async fill(messages: ModelMessage[]): Promise<ModelMessage[] | undefined> {
    const dangling = danglingCalls(messages);
    if (!dangling.size) return undefined;
    const words = await this.#lookUp([...dangling.values()].flat().filter((it) => !this.#found.has(it)));
    const resultOf = (call: ToolCallPart): ToolResultPart => {
      const value: JSONValue = JSON.parse(asText(this.#found.get(call) ?? words.get(call) ?? NOT_KNOWN));
      const { toolCallId, toolName } = call;
      return { type: "tool-result", toolCallId, toolName, output: { type: "json", value } };
    };
    return messages.flatMap((message, index): ModelMessage[] => {
      const content = dangling.get(index)?.map(resultOf);
      return content ? [message, { role: "tool", content }] : [message];
    });
  }

  async #lookUp(calls: ToolCallPart[]): Promise<Map<ToolCallPart, Record<string, unknown>>> {
    const words = new Map<ToolCallPart, Record<string, unknown>>();
    const { connection, path } = this.state;
    try {
      for (let start = 0; start < calls.length; start += AT_ONCE) {
        const some = calls.slice(start, start + AT_ONCE);
        const parts = {
          path,
          query: { wait: this.wait },
          body: { calls: some.map((it) => this.#asked(it)) },
        };
        const answer = await connection.send("post", "/v1/intents/{intent}/runs/{run}/calls/recover", parts);
        for (const [n, found] of answer.calls.entries()) {
          const call = some[n] as ToolCallPart;
          if ("result" in found.words) found.words.result = restoredResult(found.words.result).shown;
          (found.open ? words : this.#found).set(call, found.words);
          this.telling.expect(asText(found.words), found.operations);
        }
      }
    } catch (error) {
      // An outage must not keep the model from answering. These are asked about again at the next step.
      if (!(error instanceof Unavailable)) throw error;
    }
    this.wait = 0;
    return words;
  }

  #asked(call: ToolCallPart): Schemas["DanglingCall"] {
    const { position = "unstamped", ...stamp } = stampOf(call) ?? {};
    const tool = this.gated(call.toolName);
    // Without its stamp, the ledger's silence about a call proves nothing. So it is for a tool outside the gate.
    return {
      name: call.toolName || "unnamed",
      call_id: recordedId(call.toolCallId),
      position,
      stamp: tool && "run" in stamp ? (stamp as Schemas["Stamp"]) : null,
      tool: tool ?? {},
    };
  }
}
