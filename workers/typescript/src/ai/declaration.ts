/** What the gate is told of a tool, of a call's arguments, and of an error. The server judges them. */

import { createHash } from "node:crypto";
import { inspect } from "node:util";
import { Ambiguous, describe, Invalid, NotCommitted, type Schemas, Unavailable } from "../errors.js";
import { type Sentence, said } from "../sentence.js";
import { copy, OMITTED } from "../values.js";

/** A tool that is not declared counts as a write, with no business key. */
export interface ToolDeclaration<Input = never>
  extends Omit<Schemas["ToolDeclaration"], "key" | "replaces" | "sentence"> {
  /** Gives the business key, which names what must happen only once. */
  key?: (input: Input) => string;
  /** Names what an earlier call may have done already, and this one would add to. */
  replaces?: (input: Input) => string | string[] | null | undefined;
  /** Says in a plain receipt what a call did. */
  sentence?: Sentence<Input>;
  /** True of the errors that the tool throws only before it has changed anything. */
  harmless?: (error: unknown) => boolean;
  /** True of errors that mean that no answer came, beyond the timeouts and lost connections that are known. */
  no_answer?: (error: unknown) => boolean;
  /** The seconds for which a call waits for an approval or an earlier operation. 30 by default. */
  wait?: number;
  /** `execute` returns an async iterable, though it is not itself an `async function*`. */
  streams?: boolean;
}

const CAUSES = 32;
const ID_LENGTH = 1000;
const OUTPUT = "rescind_output";
const WHOLE = { depth: null, maxArrayLength: null, maxStringLength: null, sorted: true };

/** The part that is the same for every call. */
export function constant(declared: ToolDeclaration): Schemas["ToolDeclaration"] {
  const { key, replaces, sentence, harmless, no_answer, wait, streams, ...rest } = declared;
  return Object.fromEntries(Object.entries(rest).filter(([, value]) => value !== undefined));
}

export function forCall(name: string, declared: ToolDeclaration, input: unknown): Schemas["ToolDeclaration"] {
  const made = {
    ...constant(declared),
    ...said(name, declared.sentence, input as never),
    replaces: [declared.replaces?.(input as never) ?? []].flat(),
  };
  if (!declared.key) return made;
  const key = declared.key(input as never);
  // Left out, it would quietly let the write happen twice.
  if (typeof key !== "string" || !key) throw new Invalid(`the key function of ${name} must give text`);
  return { ...made, key };
}

/** A call's id as the gate takes it, both to admit the call and to look it up. */
export function recordedId(id: string): string {
  if (!id) return "unnamed";
  return id.length > ID_LENGTH || /\p{Surrogate}/u.test(id) ? digest(id) : id;
}

function digest(value: unknown): string {
  return createHash("sha256").update(inspect(value, WHOLE)).digest("hex");
}

/**
 * The tool gets its input as it is. In the ledger, a part that JSON would change is a digest.
 *
 * An object may keep its state where nothing can read it, so its digest covers the `source` of the input.
 */
export function recordedArguments(input: unknown, source: unknown): Record<string, unknown> {
  const plain =
    typeof input === "object" && input !== null && ![Array, Date, URL].some((it) => input instanceof it);
  const shown = copy(plain ? input : { input }, "input", (part, fault) => {
    if (part === undefined) return undefined;
    if (part instanceof Date || part instanceof URL) return part.toJSON();
    return { [OMITTED]: fault, sha256: digest(Object(part) === part ? [part, source] : part) };
  });
  return JSON.parse(JSON.stringify(shown));
}

/** A repeat of the call gives the model what it would have seen, or says that the result was not kept. */
export async function recordedResult(
  value: unknown,
  toModel: ((output: unknown) => unknown) | undefined,
): Promise<Pick<Schemas["CallReportBody"], "outcome" | "result">> {
  try {
    // Of a result in this form, a briefing quotes `return_value` alone.
    const kept = toModel
      ? {
          kind: "tool-return",
          return_value: Object(await toModel(value)).value ?? null,
          [OUTPUT]: value ?? null,
        }
      : value;
    const result = copy(kept, "result", (part) => {
      if (part !== undefined) throw new Invalid("it would not come back equal");
    });
    return { outcome: "returned", result: JSON.parse(JSON.stringify(result ?? null)) };
  } catch {
    return { outcome: "result_not_kept" };
  }
}

/** A recorded result as its tool gave it, and as its model may see it. */
export function restoredResult(result: unknown): { output: unknown; shown: unknown } {
  const kept = Object(result);
  return OUTPUT in kept
    ? { output: kept[OUTPUT], shown: kept.return_value }
    : { output: result, shown: result };
}

/** The error that a result amounts to, where it would otherwise be taken as proof of a commit. */
export function failureIn(value: unknown): Error | undefined {
  if (value instanceof Error) return value;
  if (!(value instanceof Response) || value.ok) return undefined;
  const { status } = value;
  return Object.assign(new Error(`it returned a response with the status ${status}`), { status });
}

/** `aborted` is the reason with which the tool's signal has fired, which may be any value at all. */
export function recordedError(
  error: unknown,
  declared: ToolDeclaration,
  aborted: unknown,
): Schemas["ToolError"] {
  try {
    const chain = new Set([error]);
    for (const each of chain) {
      const { cause, errors } = Object(each);
      for (const linked of [cause, ...(Array.isArray(errors) ? errors : [])]) {
        if (linked != null) chain.add(linked);
      }
      if (chain.size > CAUSES) throw new RangeError("too many causes to judge");
    }
    const [first, ...causes] = [...chain].map((each) => ({
      ...fieldsOf(each),
      harmless: each instanceof NotCommitted || declared.harmless?.(each) === true,
      no_answer:
        (aborted !== undefined && each === aborted) ||
        each instanceof Ambiguous ||
        each instanceof Unavailable ||
        declared.no_answer?.(each) === true,
    }));
    return { ...first, causes };
  } catch {
    return { message: describe(error), no_answer: true };
  }
}

function fieldsOf(error: unknown): Schemas["ErrorCause"] {
  const { name, message, code, status, statusCode, response, $metadata } = Object(error);
  const statuses = [status, statusCode, response?.status, response?.statusCode, $metadata?.httpStatusCode];
  // Many subclasses of Error leave `name` as it is.
  const kind = error instanceof Error && name === "Error" ? error.constructor.name : name;
  return {
    name: describe(kind || "Error"),
    message: describe(message ?? error),
    code: typeof code === "string" ? describe(code) : null,
    status: statuses.find(Number.isSafeInteger) ?? null,
  };
}
