/** Having been told is the acknowledgement, so this sees whether a request to the model really did tell it. */

import type { Schemas } from "../errors.js";
import type { RunState } from "../run-state.js";

type Told = Schemas["Told"];
interface Message {
  content: string | readonly { type: string; text?: string; output?: unknown }[];
}

const EXPECTED = 1024;
const AT_ONCE = 256;

/** JSON for a model, to which an integer of any size is just digits. */
export function asText(value: unknown): string {
  return JSON.stringify(value, (_, part) => (typeof part === "bigint" ? String(part) : part)) ?? "";
}

export class Telling {
  /** Operations, by the words that tell of them. */
  readonly #expected = new Map<string, Told[]>();

  constructor(private readonly state: RunState) {}

  expect(words: string, operations: Told[]): void {
    if (!words || !operations.length) return;
    const all = [...(this.#expected.get(words) ?? []), ...operations];
    this.#expected.set(words, [...new Map(all.map((it) => [it.key, it])).values()]);
    for (const oldest of this.#expected.keys()) {
      if (this.#expected.size <= EXPECTED) break;
      this.#expected.delete(oldest);
    }
  }

  /** Gives what to call once the model has answered this prompt, and before any call in its answer. */
  sending(prompt: readonly Message[]): () => Promise<void> {
    const { account } = this.state;
    const briefing = account.told ? "" : account.briefing?.text.trim();
    const text = this.#expected.size || briefing ? prompt.flatMap(textsOf).join("\0") : "";
    const briefed = Boolean(briefing && text.includes(briefing));
    const found = [...this.#expected].filter(([words]) => text.includes(words));
    return async () => {
      account.told ||= briefed;
      const sent = found.splice(0);
      const told = sent.flatMap(([, operations]) => operations);
      try {
        for (let start = 0; start < told.length; start += AT_ONCE) {
          const parts = { path: this.state.path, body: { operations: told.slice(start, start + AT_ONCE) } };
          await this.state.connection.send("post", "/v1/intents/{intent}/runs/{run}/told", parts);
        }
        for (const [words] of sent) this.#expected.delete(words);
      } catch {
        // It is sent again after the next answer. Until then the gate holds writes back, and says why.
      }
    };
  }
}

function textsOf({ content }: Message): string[] {
  if (typeof content === "string") return [content];
  return content.map((part) => {
    const { type, value } = Object(part.output);
    if (type === "json") return asText(value);
    return typeof value === "string" ? value : (part.text ?? "");
  });
}
