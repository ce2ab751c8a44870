/** The sentence that an effect or a tool gives for one call. Nothing that goes wrong with it stops the call. */

/** Says in a plain receipt what a call did, such as "Refunded order 881". Leave secrets out of it. */
export type Sentence<Arguments> = (args: Arguments) => string | null | undefined;

const LENGTH = 300;

/** Not `structuredClone`, which would take an instance of a class apart, or throw. */
function copied(value: unknown): unknown {
  if (Array.isArray(value)) return value.map(copied);
  if (value instanceof Date) return new Date(value);
  if (value instanceof Set) return new Set([...value].map(copied));
  if (value instanceof Map) return new Map([...value].map(([name, part]) => [name, copied(part)]));
  // A Buffer's own `slice` shares its memory.
  if (value instanceof Uint8Array) return Uint8Array.prototype.slice.call(value);
  if (!value || Object.getPrototypeOf(value) !== Object.prototype) return value;
  return Object.fromEntries(Object.entries(value).map(([name, part]) => [name, copied(part)]));
}

/** The field for a request, or none. The function gets a copy of all but instances of other classes. */
export function said<Arguments>(
  name: string,
  sentence: Sentence<Arguments> | undefined,
  args: Arguments,
): { sentence?: string } {
  if (sentence === undefined) return {};
  let fault = `it is not text of up to ${LENGTH} characters`;
  try {
    const words: unknown = sentence(copied(args) as Arguments);
    if (words == null) return {};
    // Nothing else would handle its rejection, which ends the process.
    if (words instanceof Promise) words.catch(() => {});
    if (typeof words === "string" && words.length <= 2 * LENGTH && [...words].length <= LENGTH) {
      // The server takes no lone surrogate.
      return { sentence: words.replace(/\p{Surrogate}/gu, "") };
    }
  } catch (error) {
    // Not its message, which may quote an argument.
    fault = `it threw ${error instanceof Error ? error.name : "a value"}`;
  }
  process.emitWarning(`the sentence of ${name} was left out, since ${fault}`, "RescindWarning");
  return {};
}
