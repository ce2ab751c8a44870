// An agent in plain JavaScript, fenced over HTTP. It pays each amount in turn, until it is stopped.
//
//   RESCIND_HTTP_URL=... RESCIND_TOKEN=... node agent.mjs INTENT VERSION PAY_URL CENTS...

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";

const [id, version, payUrl, ...amounts] = process.argv.slice(2);
const intent = `${process.env.RESCIND_HTTP_URL}/v1/intents/${encodeURIComponent(id)}`;
const authorization = `Bearer ${process.env.RESCIND_TOKEN}`;
const TIMEOUT_SECONDS = 10;
const lease = 30;

class Problem extends Error {
  constructor(problem) {
    super(problem.detail);
    Object.assign(this, problem);
  }
}

// Sent again under the same key until there is an answer, so that a lost one changes nothing twice.
/** @returns {Promise<Record<string, any>>} */
async function post(path, body = {}) {
  const headers = { authorization, "content-type": "application/json", "idempotency-key": randomUUID() };
  for (let triesLeft = 30; triesLeft > 0; triesLeft--) {
    const request = {
      method: "POST",
      headers,
      body: JSON.stringify(body),
      signal: AbortSignal.timeout(15_000),
    };
    const response = await fetch(intent + path, request).catch(() => null);
    const answer = await response?.json().catch(() => null);
    if (response && answer) {
      if (response.ok) return answer;
      if (response.status < 500) throw new Problem(answer);
    }
    await sleep(500);
  }
  throw new Error("the control plane did not answer");
}

/** @returns {never} */
function giveUp(error) {
  console.log(`failed: ${error.message}`);
  process.exit(1);
}

const { run, epoch } = await post("/runs", { version: Number(version), lease }).catch(giveUp);
const stop = new AbortController();

// The heartbeat keeps the run alive, and is what says whether it may go on.
async function beat() {
  await post(`/runs/${run}/heartbeat`, { lease }).catch((error) => stop.abort(error));
}

// The stream makes a stop quick, and nothing depends on it. Only a revocation raises the epoch.
async function listen() {
  const response = await fetch(`${intent}/events`, { headers: { authorization }, signal: stop.signal });
  if (!response.body) return;
  let [rest, seen] = ["", epoch];
  for await (const text of response.body.pipeThrough(new TextDecoderStream())) {
    const lines = (rest + text).split("\n");
    rest = lines.pop() ?? "";
    const epochs = lines
      .filter((line) => line.startsWith("data: "))
      .map((line) => JSON.parse(line.slice(6)).epoch);
    if (Math.max(...epochs) > seen) await beat();
    seen = Math.max(seen, ...epochs);
  }
}

async function pay(key, cents) {
  const effect = { name: "charge", reversibility: "compensatable", timeout: TIMEOUT_SECONDS };
  // The time for the effect runs from before the gate is asked, so that a stale admission is not used.
  const signal = AbortSignal.timeout(TIMEOUT_SECONDS * 1000);
  const tell = (ticket, report) =>
    post(`/operations/${encodeURIComponent(key)}/report`, { ticket, ...report });
  const admission = await post(`/runs/${run}/admit`, { key, effect, arguments: { cents } }).catch(
    async (error) => {
      // An earlier copy was admitted, and its answer never came. Left open, it would be in doubt.
      if (error.ticket) await tell(error.ticket, { outcome: "not_started" });
      throw error;
    },
  );
  /** @type {{outcome: string, result?: string}} */
  let report = { outcome: "not_started" };
  if (!stop.signal.aborted && !signal.aborted) {
    // A stop does not interrupt it: that would only lose the knowledge of how it ended.
    const unknown = { outcome: "unknown" };
    const headers = { "idempotency-key": admission.idempotency_key };
    report = await fetch(payUrl, { method: "POST", headers, body: JSON.stringify({ cents }), signal })
      .then(async (response) =>
        response.ok ? { outcome: "committed", result: await response.text() } : unknown,
      )
      .catch(() => unknown);
  }
  await tell(admission.ticket, report).catch((error) => {
    // How it ended matters more than a result that is too large to send.
    if (error.status !== 413) throw error;
    return tell(admission.ticket, { outcome: report.outcome });
  });
  if (report.outcome !== "committed") throw new Error(`${key} is ${report.outcome}`);
}

const beating = setInterval(beat, 1000);
listen().catch(() => {});
for (const [number, cents] of amounts.entries()) {
  if (stop.signal.aborted) break;
  await pay(`pay-${number}`, Number(cents)).catch((error) => {
    if (error.code !== "already_committed") stop.abort(error);
  });
}
clearInterval(beating);

const error = stop.signal.reason;
stop.abort();
const said = error?.refusal?.revocation ? "stopped" : error ? "failed" : "finished";
const { ending, revoked_by } = await post(`/runs/${run}/close`, { ending: said }).catch(giveUp);
console.log(ending === "finished" ? "done" : (revoked_by?.kind ?? `failed: ${error?.message ?? ending}`));
process.exitCode = ending === "finished" ? 0 : 1;
