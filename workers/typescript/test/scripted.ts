import { type LanguageModel, simulateReadableStream } from "ai";

type Model = Extract<LanguageModel, { specificationVersion: "v3" }>;
/** A response is text, or calls: each a tool's name, its input and any id. */
export type Script = (string | [string, unknown, string?][])[];

const usage = {
  inputTokens: { total: 1, noCache: 1, cacheRead: 0, cacheWrite: 0 },
  outputTokens: { total: 1, text: 1, reasoning: 0 },
};

/** Like many model servers, it uses the same ids in every response. */
export function scripted(...script: Script) {
  const requests: Parameters<Model["doGenerate"]>[0][] = [];
  const respond = (request: (typeof requests)[number]) => {
    const next = script[requests.push(request) - 1] ?? "Done.";
    const calls = (typeof next === "string" ? [] : next).map(([toolName, input, id], n) => {
      return {
        type: "tool-call",
        toolCallId: id ?? `call-${n}`,
        toolName,
        input: JSON.stringify(input),
      } as const;
    });
    const finishReason = { unified: calls.length ? "tool-calls" : "stop", raw: undefined } as const;
    return { text: typeof next === "string" ? next : "", calls, finishReason };
  };
  const model: Model = {
    specificationVersion: "v3",
    provider: "test",
    modelId: "scripted",
    supportedUrls: {},
    async doGenerate(request) {
      const { text, calls, finishReason } = respond(request);
      return { content: text ? [{ type: "text", text }] : calls, finishReason, usage, warnings: [] };
    },
    async doStream(request) {
      const { text, calls, finishReason } = respond(request);
      const words = [
        { type: "text-start", id: "t" },
        { type: "text-delta", id: "t", delta: text },
        { type: "text-end", id: "t" },
      ] as const;
      const chunks = [...(text ? words : calls), { type: "finish", finishReason, usage } as const];
      return { stream: simulateReadableStream({ chunks, initialDelayInMs: null, chunkDelayInMs: null }) };
    },
  };
  /** The tool results in the latest request, with those that are JSON text parsed. */
  const results = () =>
    (requests.at(-1)?.prompt ?? [])
      .flatMap((message) => (message.role === "tool" ? message.content : []))
      .map((part) => Object(part).output.value)
      .map((value) =>
        typeof value === "string" && value.includes('{"')
          ? JSON.parse(value.slice(value.indexOf("{")))
          : value,
      );
  return { model, requests, results };
}
