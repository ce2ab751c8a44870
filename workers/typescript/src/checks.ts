/** Answering the reconciler's questions about operations whose outcome is unknown. */

import { setTimeout as sleep } from "node:timers/promises";
import type { Connection } from "./connection.js";
import { describe, Invalid, type Schemas, Unavailable } from "./errors.js";
import { stored } from "./values.js";

export type Finding = Omit<Schemas["FindingBody"], "by">;
type Look = (check: Schemas["EffectCheck"], signal: AbortSignal) => Finding | Promise<Finding>;

/** How to find out about the operations of the effect or tool that has this name and target. */
export interface Checker {
  name: string;
  target?: string;
  /** Asks the target. Its `absent` is no proof, since the request may still be on its way. */
  probe?: Look;
  /** The same, but it says `absent` only once the target will refuse this attempt and every earlier one. */
  seal?: Look;
}

const WAIT_SECONDS = 20;
const DEFAULT_TARGET = "default";

export async function answerChecks(
  connection: Connection,
  checkers: Checker[],
  signal?: AbortSignal,
): Promise<void> {
  const effects = checkers.map(({ name, target = DEFAULT_TARGET, probe, seal }) => {
    if (!probe && !seal) throw new Invalid(`${name} needs a probe or a seal`);
    return { name, target };
  });
  const parts = { query: { wait: WAIT_SECONDS }, body: { effects } };
  while (!signal?.aborted) {
    try {
      const { checks } = await connection.send("post", "/v1/checks", parts, { signal });
      for (const check of checks) {
        const checker =
          checkers[effects.findIndex((it) => it.name === check.effect && it.target === check.target)];
        if (checker) void answer(connection, checker, check);
      }
      // A replica that is stopping answers at once.
      if (!checks.length) await sleep(25);
    } catch (error) {
      if (!(signal?.aborted || error instanceof Unavailable)) throw error;
    }
  }
}

async function answer(connection: Connection, { probe, seal }: Checker, check: Schemas["EffectCheck"]) {
  const by = seal && !(check.prefer_probe && probe) ? "seal" : "probe";
  let body: Schemas["FindingBody"];
  try {
    const look = (by === "seal" ? seal : probe) as Look;
    const {
      found,
      result,
      detail = "",
    } = await look(check, AbortSignal.timeout(Math.ceil(check.seconds * 1000)));
    body = { by, found, result: found === "committed" ? stored(result) : null, detail: describe(detail) };
  } catch (error) {
    body = { by, found: "unknown", detail: describe(error) };
  }
  await connection
    .send("post", "/v1/checks/{check}/finding", { path: { check: check.id }, body })
    .catch((error) => {
      // A check that gets no answer is made again.
      process.emitWarning(`the ${by} of ${check.key} was not taken: ${describe(error)}`, "RescindWarning");
    });
}
