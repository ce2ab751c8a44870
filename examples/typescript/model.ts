// A scripted model, so that the chat needs no API key. Put a provider's model in its place.
// It refunds the amount in a message that has one. Otherwise it repeats the latest tool result that it was given.

import { type LanguageModel, simulateReadableStream } from "ai";

const usage = {
  inputTokens: { total: 0, noCache: 0, cacheRead: 0, cacheWrite: 0 },
  outputTokens: { total: 0, text: 0, reasoning: 0 },
};

export const model: LanguageModel = {
  specificationVersion: "v3",
  provider: "example",
  modelId: "scripted",
  supportedUrls: {},
  doGenerate: () => Promise.reject(new Error("this model only streams")),
  async doStream({ prompt }) {
    const last = prompt.at(-1);
    const cents = last?.role === "user" && JSON.stringify(last.content).match(/\d+/)?.[0];
    const result = prompt.findLast((message) => message.role === "tool")?.content.at(-1);
    const delta =
      result?.type === "tool-result" ? JSON.stringify(result.output) : "Nothing has been refunded.";
    const parts = cents
      ? ([
          { type: "tool-call", toolCallId: "call-1", toolName: "refund", input: `{"cents": ${cents}}` },
        ] as const)
      : ([
          { type: "text-start", id: "1" },
          { type: "text-delta", id: "1", delta },
          { type: "text-end", id: "1" },
        ] as const);
    const finishReason = { unified: cents ? "tool-calls" : "stop", raw: undefined } as const;
    return {
      stream: simulateReadableStream({ chunks: [...parts, { type: "finish", finishReason, usage }] }),
    };
  },
};
