/** A value comes back from the ledger equal, or it is refused. */

import { randomUUID } from "node:crypto";
import { describe, Invalid, ResultLost } from "./errors.js";

/** The key of the object that stands in the ledger for a part that was not stored. */
export const OMITTED = "$omitted";

const DEPTH = 64;
const RESULT_BYTES = 256 * 1024;
const LONE_SURROGATE = /\p{Surrogate}/u;
const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*/g;

/** Gives what to store in place of a part that JSON would change, or throws. */
export type Substitute = (part: unknown, fault: string, path: string) => unknown;

/** A copy of the value. Throws `Invalid`, and names the part, if JSON would change it. */
export function exact<T>(value: T, name: string): T {
  return copy(value, name, (_, fault, path) => {
    throw new Invalid(`${path} is ${fault}, which would not come back equal from JSON`);
  }) as T;
}

export function copy(value: unknown, path: string, substitute: Substitute, above: unknown[] = []): unknown {
  const fault = faultOf(value, above);
  if (fault) return substitute(value, fault, path);
  if (typeof value !== "object" || value === null) return value;
  const within = [...above, value];
  if (Array.isArray(value))
    return Array.from(value, (it, n) => copy(it, `${path}[${n}]`, substitute, within));
  return Object.fromEntries(
    Object.entries(value).map(([name, it]) => [name, copy(it, `${path}.${name}`, substitute, within)]),
  );
}

function faultOf(value: unknown, above: unknown[]): string | undefined {
  if (value === null || typeof value === "boolean") return undefined;
  if (value === undefined) return "undefined";
  if (typeof value === "string") return LONE_SURROGATE.test(value) ? "text with a lone surrogate" : undefined;
  if (typeof value === "number") {
    if (!Number.isFinite(value)) return String(value);
    // From 1e21 it is written with an exponent, and so is read everywhere as the float that it is.
    const size = Math.abs(value);
    return size > Number.MAX_SAFE_INTEGER && size < 1e21 ? "an integer past 2^53" : undefined;
  }
  if (typeof value !== "object") return `a ${typeof value}`;
  if (above.includes(value)) return "a circular reference";
  if (above.length >= DEPTH) return `nested over ${DEPTH} deep`;
  if (Array.isArray(value)) return undefined;
  // The prototype of a plain object has none itself, whichever realm it is from.
  const prototype = Object.getPrototypeOf(value);
  if (prototype && Object.getPrototypeOf(prototype)) return `an instance of ${value.constructor?.name}`;
  if (Object.keys(value).some((name) => LONE_SURROGATE.test(name))) return "keyed by a lone surrogate";
  const symbols = Object.getOwnPropertySymbols(value);
  return symbols.some((it) => ({}).propertyIsEnumerable.call(value, it)) ? "keyed by a symbol" : undefined;
}

/** `JSON.parse`, but an integer past 2^53, which another language may have stored, becomes a BigInt. */
export function parse(text: string): unknown {
  if (!/\d{16}/.test(text)) return JSON.parse(text);
  const mark = randomUUID();
  const marked = text.replace(STRING_OR_NUMBER, (token) =>
    /^-?\d+$/.test(token) && !Number.isSafeInteger(Number(token)) ? `"${mark}${token}"` : token,
  );
  return JSON.parse(marked, (_, part) =>
    typeof part === "string" && part.startsWith(mark) ? BigInt(part.slice(mark.length)) : part,
  );
}

/** It has happened, so a result that cannot be kept is left out, and is not refused. */
export function stored(result: unknown): unknown {
  if (result === undefined) return { [OMITTED]: "undefined" };
  try {
    const kept = exact(result, "the result");
    return Buffer.byteLength(JSON.stringify(kept)) < RESULT_BYTES - 1024 ? kept : { [OMITTED]: "too large" };
  } catch (error) {
    return { [OMITTED]: describe(error instanceof Invalid ? error.message : error) };
  }
}

export function restore<Result>(key: string, result: unknown): Result {
  if (!hasOmission(result)) return result as Result;
  const why = (result as Record<string, unknown>)[OMITTED];
  if (why === "undefined") return undefined as Result;
  throw new ResultLost(
    `${JSON.stringify(key)} has committed, but its result was not kept (${why ?? "in full"})`,
  );
}

function hasOmission(value: unknown): boolean {
  if (typeof value !== "object" || value === null) return false;
  return OMITTED in value || Object.values(value).some(hasOmission);
}

export function seconds(name: string, value: number, least: number, most: number): number {
  if (typeof value === "number" && value >= least && value <= most) return value;
  throw new Invalid(`${name} must be a number of seconds from ${least} to ${most}, not ${value}`);
}
