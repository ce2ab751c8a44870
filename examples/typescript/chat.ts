// One turn of a chat that can be stopped from anywhere. The history is kept in a file, as a browser would show it.
//
//   RESCIND_HTTP_URL=... RESCIND_TOKEN=... npx tsx chat.ts CONVERSATION BANK_URL "Refund 500"

import { existsSync, readFileSync, writeFileSync } from "node:fs";
import {
  convertToModelMessages,
  readUIMessageStream,
  stepCountIs,
  streamText,
  tool,
  type UIMessage,
} from "ai";
import { connect, Revoked } from "rescind";
import { fence, GateAnswer, operation } from "rescind/ai";
import { z } from "zod";
import { model } from "./model.js";

const [conversation, bank, text] = process.argv.slice(2);
if (!conversation || !bank || !text) throw new Error("give a conversation, the bank's address and a message");

const refund = tool({
  description: "Refund part of the order.",
  inputSchema: z.object({ cents: z.number().int() }),
  async execute({ cents }, { abortSignal }) {
    const { idempotencyKey: key, attempt } = operation();
    console.log(`refunding ${cents}`);
    const body = JSON.stringify({ key, attempt, order: conversation, cents });
    const response = await fetch(`${bank}/charges`, { method: "POST", body, signal: abortSignal });
    if (!response.ok) throw Object.assign(new Error("the bank said no"), { status: response.status });
    return response.json();
  },
});

const file = `${encodeURIComponent(conversation)}.json`;
const history: UIMessage[] = existsSync(file) ? JSON.parse(readFileSync(file, "utf8")) : [];
history.push({ id: crypto.randomUUID(), role: "user", parts: [{ type: "text", text }] });

try {
  await connect().turn(conversation, { text }, async (turn) => {
    if (turn.briefing.text) console.log(`briefing: ${turn.briefing.text}`);
    const result = streamText({
      ...fence(turn, { model, tools: { refund } }),
      system: `You work at a shop's help desk.\n${turn.briefing.text}`,
      messages: await convertToModelMessages(history),
      stopWhen: stepCountIs(5),
    });
    const onError = (error: unknown) => (error instanceof GateAnswer ? error.message : "The tool failed.");
    for await (const reply of readUIMessageStream({ stream: result.toUIMessageStream({ onError }) })) {
      writeFileSync(file, JSON.stringify([...history, reply]));
    }
    console.log(`answer: ${await result.text}`);
  });
} catch (error) {
  if (!(error instanceof Revoked)) throw error;
  console.log(`stopped: ${error.revocation?.reason ?? error.message}`);
}
