/** The real stack and bank that tests/integrations/test_typescript.py has started. */

import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import { type ConnectOptions, connect, effect, type Operation } from "rescind";

export const owner = connect({ token: process.env.OWNER_TOKEN, timeout: 20 });
export const reviewer = connect({ token: process.env.REVIEWER_TOKEN, timeout: 20 });
export const worker = connect({ timeout: 20 });

export const newIntent = async () => (await owner.create("Pay")).id;

export async function pay(order: string, cents: number, operation?: Operation, lose_reply = false) {
  const key = operation?.idempotencyKey ?? randomUUID();
  const body = JSON.stringify({ key, attempt: operation?.attempt ?? 1, order, cents, lose_reply });
  return (await (await fetch(`${process.env.BANK_URL}/charges`, { method: "POST", body })).json()) as string;
}

/** A new key for each call, so that the bank would take a repeat. */
export const charge = effect({ name: "charge" }, (it: { order: string; cents: number }) =>
  pay(it.order, it.cents),
);

/** The Python test compares this with the bank's database. */
export function expectPaid(order: string, ...cents: number[]): void {
  console.log(`expect ${JSON.stringify([order, cents])}`);
}

export async function states(intent: string): Promise<string[]> {
  return (await owner.operations(intent)).items.map((it) => (it.failed ? "failed" : it.state)).sort();
}

export async function until<T>(condition: () => T | Promise<T>): Promise<NonNullable<T>> {
  for (const giveUp = Date.now() + 40_000; Date.now() < giveUp; await sleep(20)) {
    const value = await condition();
    if (value) return value;
  }
  throw new Error(`never true: ${condition}`);
}

export async function fired(signal: AbortSignal): Promise<void> {
  if (!signal.aborted) await once(signal, "abort");
}

type Fault = "reply" | "request" | undefined;

/** A worker whose network loses the requests or the replies that `fault` picks, by their last path segment. */
export function unreliable(
  fault: (endpoint: string) => Fault | Promise<Fault>,
  options: ConnectOptions = {},
) {
  return connect({
    timeout: 20,
    ...options,
    async fetch(request) {
      const lost = await fault(new URL((request as Request).url).pathname.split("/").at(-1) ?? "");
      const response = lost === "request" ? undefined : await fetch(request);
      if (response && !lost) return response;
      await response?.text();
      throw new TypeError("fetch failed");
    },
  });
}

/** Loses the first of each two replies from each endpoint. */
export function everyOtherReply() {
  const lost = new Set<string>();
  return unreliable((endpoint) => (lost.delete(endpoint) ? undefined : lost.add(endpoint) && "reply"));
}
