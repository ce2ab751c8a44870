/** What the gate is told of a tool, of a call's arguments, and of an error. The server judges them. */

import { createHash } from "node:crypto";
import { inspect } from "node:util";
import { Ambiguous, describe, Invalid, NotCommitted, type Schemas, Unavailable } from "../errors.js";
import { copy, OMITTED } from "../values.js";

/** A tool that is not declared counts as a write, with no business key. */
export interface ToolDeclaration<Input = never> extends Omit<Schemas["ToolDeclaration"], "key" | "replaces"> {
  /** Gives the business key, which names what must happen only once. */
  key?: (input: Input) => string;
  /** Names what an earlier call may have done already, and this one would add to. */
  replaces?: (input: Input) => string | string[] | null | undefined;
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
const WHOLE = { depth: null, maxArrayLength: null, maxStringLength: null, sorted: true };

/** The part that is the same for every call. */
export function constant(declared: ToolDeclaration): Schemas["ToolDeclaration"] {
  const { key, replaces, harmless, no_answer, wait, streams, ...rest } = declared;
  return Object.fromEntries(Object.entries(rest).filter(([, value]) => value !== undefined));
}

export function forCall(name: string, declared: ToolDeclaration, input: unknown): Schemas["ToolDeclaration"] {
  const made = { ...constant(declared), replaces: [declared.replaces?.(input as never) ?? []].flat() };
  if (!declared.key) return made;
  const key = declared.key(input as never);
  // Left out, it would quietly let the write happen twice.
  if (typeof key !== "string" || !key) throw new Invalid(`the key function of ${name} must give text`);
  return { ...made, key };
}

/** The tool gets its input as it is. In the ledger, a part that JSON would change is a digest. */
export function recordedArguments(input: unknown): Record<string, unknown> {
  const plain =
    typeof input === "object" && input !== null && ![Array, Date, URL].some((it) => input instanceof it);
  const shown = copy(plain ? input : { input }, "input", (part, fault) => {
    if (part === undefined) return undefined;
    if (part instanceof Date || part instanceof URL) return part.toJSON();
    return { [OMITTED]: fault, sha256: createHash("sha256").update(inspect(part, WHOLE)).digest("hex") };
  });
  return JSON.parse(JSON.stringify(shown));
}

/** A repeat of the call gives the model what it would have seen, or says that the result was not kept. */
export function recordedResult(value: unknown): Pick<Schemas["CallReportBody"], "outcome" | "result"> {
  try {
    const result = copy(value, "result", (part) => {
      if (part !== undefined) throw new Invalid("it would not come back equal");
    });
    return { outcome: "returned", result: JSON.parse(JSON.stringify(result ?? null)) };
  } catch {
    return { outcome: "result_not_kept" };
  }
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
