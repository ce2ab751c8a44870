/** Copies of tools, with a mark by which a request to the model shows that they are the fence's. */

import type { Tool } from "ai";

type Marked = { type?: string; args?: object; providerOptions?: object };

/** A tool may be an instance of a class, whose methods are inherited and may use private fields. */
export function copyOf(tool: Tool, run: string, changes: Partial<Tool>): Tool {
  const copy = {};
  for (let from = tool; from && from !== Object.prototype; from = Object.getPrototypeOf(from)) {
    for (const name of Reflect.ownKeys(from)) {
      if (name === "constructor" || name === "__proto__") continue;
      const value = Reflect.get(tool, name);
      // A schema may be a function with properties, which binding would lose.
      const method = typeof value === "function" && !String(name).endsWith("Schema");
      Reflect.set(copy, name, method ? value.bind(tool) : value);
    }
  }
  const field = fieldOf(tool);
  return { ...copy, ...changes, [field]: { ...(tool as Marked)[field], rescind: { run } } } as Tool;
}

/** The run that a tool in a request was fenced for. */
export function markOf(tool: Marked): unknown {
  return Object(tool[fieldOf(tool)]).rescind?.run;
}

export function withoutMark<Offered extends Marked>(tool: Offered): Offered {
  if (!markOf(tool)) return tool;
  const field = fieldOf(tool);
  const { rescind, ...others } = Object(tool[field]);
  return { ...tool, [field]: field === "args" || Object.keys(others).length ? others : undefined };
}

/** The one that the SDK passes on to the model. */
function fieldOf(tool: Marked) {
  return tool.type === "provider" ? "args" : "providerOptions";
}
