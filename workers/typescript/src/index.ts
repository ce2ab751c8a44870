export type { Checker, Finding } from "./checks.js";
export { Client, connect, type RunOptions, type TurnOptions } from "./client.js";
export type { ConnectOptions } from "./connection.js";
export { type Effect, effect, type Operation, type PerformOptions } from "./effects.js";
export {
  Ambiguous,
  ApiError,
  Invalid,
  NotCommitted,
  Refused,
  RescindError,
  ResultLost,
  Revoked,
  type Schemas,
  Unavailable,
} from "./errors.js";
export { Run, Turn } from "./run.js";
export type { Sentence } from "./sentence.js";
