/** Fences the tools of the Vercel AI SDK. */

import { randomUUID } from "node:crypto";
import {
  gateway,
  type InferToolInput,
  type LanguageModel,
  type ModelMessage,
  type PrepareStepFunction,
  type Tool,
  type ToolSet,
  wrapLanguageModel,
} from "ai";
import { outcomeOf } from "../effects.js";
import { Invalid } from "../errors.js";
import { Run, Turn } from "../run.js";
import { type Call, callTool, GateAnswer } from "./calls.js";
import { constant, type ToolDeclaration } from "./declaration.js";
import { callsOf, Recovery, type Stamp, stampOf } from "./history.js";
import { Line } from "./line.js";
import { declaring, type Loop, middleware } from "./model.js";
import { Telling } from "./telling.js";
import { copyOf } from "./tools.js";

export { GateAnswer, operation } from "./calls.js";
export type { ToolDeclaration } from "./declaration.js";

export interface FenceOptions<Tools extends ToolSet> {
  model: LanguageModel;
  tools: Tools;
  /** What the gate should know of each tool. One that is left out counts as a write. */
  declare?: { [Name in keyof NoInfer<Tools>]?: ToolDeclaration<InferToolInput<NoInfer<Tools>[Name]>> };
  /** Whatever else can act outside the gate, such as a search that the provider's options turn on. */
  unfenced?: readonly string[];
  /** Lets calls that were planned under this version of the intent, and approved since, run as they stand. */
  fromVersion?: number;
  /** Give your own here, and not beside the result, where it would replace the fence's. */
  prepareStep?: PrepareStepFunction<NoInfer<Tools>>;
  /** The same goes for this. */
  abortSignal?: AbortSignal;
}

export interface Fenced<Tools extends ToolSet> {
  model: LanguageModel;
  tools: Tools;
  prepareStep: PrepareStepFunction<Tools>;
  abortSignal: AbortSignal;
}

type Execute = NonNullable<Tool["execute"]>;
type Fence = (call: Omit<Call, "position" | "source">, messages: ModelMessage[]) => Promise<unknown>;

// For an operation that is about to settle. A turn has already waited for as long as it was told to.
const RECOVERY_SECONDS = 5;

/** Gives the options to spread into one call of `generateText` or `streamText`. */
export function fence<Tools extends ToolSet>(run: Run, options: FenceOptions<Tools>): Fenced<Tools> {
  if (!(run instanceof Run)) throw new Invalid("fence takes a run or a turn, and then options");
  if (!options?.model || !options.tools) throw new Invalid("fence needs the `model` and its `tools`");
  const { state } = run;
  const tools = new Map(Object.entries(options.tools as Record<string, Tool>));
  const declarations = new Map(
    Object.entries(options.declare ?? {}) as [string, ToolDeclaration | undefined][],
  );
  for (const name of declarations.keys()) {
    if (!tools.has(name)) throw new Invalid(`${name} is declared, and there is no such tool`);
  }
  const declared = (name: string) => declarations.get(name) ?? {};
  const unfenced = (name: string) => !(tools.get(name)?.execute || declared(name).read_only);

  const telling = new Telling(state);
  const { briefing } = state.account;
  if (briefing) telling.expect(briefing.text.trim(), briefing.operations);
  state.account.watched = true;
  const gated = (name: string) => (unfenced(name) ? undefined : constant(declared(name)));
  const recovery = new Recovery(state, telling, gated, run instanceof Turn ? 0 : RECOVERY_SECONDS);
  const reads = (name: string) => Boolean(declared(name).read_only);
  const writes = (name: string) => Boolean(tools.get(name)?.execute) && !reads(name);
  const declare = declaring(state);
  const loop: Loop = { state, telling, unfenced, reads, writes, declare, abilities: options.unfenced ?? [] };
  const around = middleware(loop);
  const line = new Line();
  const wrap = (given: LanguageModel) => wrapLanguageModel({ model: resolved(given), middleware: around });
  const model = wrap(options.model);

  const through: Fence = async (call, messages) => {
    const { stamp, source } = originOf(call, loop.latest, messages);
    if (stamp) requireCurrent(stamp, run, options.fromVersion);
    return callTool(state, telling, line, { ...call, source, position: stamp?.position });
  };
  const changes = (name: string, tool: Tool): Partial<Tool> => {
    if (tool.execute) return { execute: fencedExecute(name, tool, declared(name), through) };
    if (!unfenced(name)) return {};
    return {
      // A repair may have made this call out of one that named another tool.
      async onInputAvailable(event) {
        await declare([name]);
        await tool.onInputAvailable?.(event);
      },
    };
  };

  return {
    model,
    tools: Object.fromEntries(
      [...tools].map(([name, tool]) => [name, copyOf(tool, run.id, changes(name, tool))]),
    ) as Tools,
    abortSignal: options.abortSignal ? AbortSignal.any([run.signal, options.abortSignal]) : run.signal,
    async prepareStep(step) {
      run.check();
      const filled = await recovery.fill(step.messages);
      const own = await options.prepareStep?.({ ...step, messages: filled ?? step.messages });
      return {
        ...own,
        messages: own?.messages ?? filled,
        model: own?.model && own.model !== step.model ? wrap(own.model) : undefined,
      };
    },
  };
}

function resolved(model: LanguageModel): Parameters<typeof wrapLanguageModel>[0]["model"] {
  const found =
    typeof model === "string" ? (globalThis.AI_SDK_DEFAULT_PROVIDER ?? gateway).languageModel(model) : model;
  if (found.specificationVersion !== "v2") return found;
  throw new Invalid(`the provider ${found.provider} is written for AI SDK 5; upgrade its package`);
}

function requireCurrent({ intent, version }: Stamp, run: Run, fromVersion: number | undefined): void {
  if (intent === run.intent.id && (version === run.intent.version || version === fromVersion)) return;
  throw new GateAnswer({
    status: "refused",
    happened: "Nothing happened: the tool was not run. That says nothing of any earlier call.",
    reason: "this call was planned for an earlier instruction",
    next: "Make the call again if it is still wanted.",
  });
}

/** The response that a call is from, and what its input was made from. */
function originOf({ id, name }: Pick<Call, "id" | "name">, latest: Loop["latest"], messages: ModelMessage[]) {
  const made = latest?.calls.filter((it) => it.toolCallId === id) ?? [];
  const last = messages.at(-1);
  const resumed = last?.role === "tool" && last.content.some((it) => it.type === "tool-approval-response");
  if (!made.length && (resumed || !latest)) {
    // It comes from the history, where it was waiting for approval.
    const earlier = messages.flatMap(callsOf).findLast((it) => it.toolCallId === id);
    const stamp = earlier && stampOf(earlier);
    if (earlier) return { stamp, source: [stamp?.position ?? randomUUID(), id] };
  }
  // After a repair, the response may have no call with this id. Two calls must never be taken for one.
  const [own, twin] = made.filter((it) => it.toolName === name);
  return { stamp: latest?.stamp, source: own && !twin ? parsed(own.input) : randomUUID() };
}

/** So that spacing and the order of fields make no difference. */
function parsed(input: string): unknown {
  try {
    return JSON.parse(input);
  } catch {
    return input;
  }
}

function fencedExecute(name: string, tool: Tool, declared: ToolDeclaration, through: Fence): Execute {
  const original = tool.execute as Execute;
  const call = (...[input, options, emit]: [...Parameters<Execute>, ((item: unknown) => Promise<void>)?]) => {
    const run = async (abortSignal: AbortSignal | undefined) => {
      const result = original.call(tool, input, { ...options, abortSignal });
      if (!result?.[Symbol.asyncIterator]) return result;
      // It is run to its end within the operation. The last item is its result.
      let last: unknown;
      for await (last of result) await emit?.(last);
      return last;
    };
    const { toolCallId: id, abortSignal: signal, messages } = options;
    const toModel =
      tool.toModelOutput && ((output: unknown) => tool.toModelOutput?.({ toolCallId: id, input, output }));
    return through({ name, id, input, declared, toModel, signal, run }, messages);
  };
  // The SDK tells the two kinds apart by what `execute` returns at once, before the gate has answered.
  const streams = declared.streams ?? {}.toString.call(original) === "[object AsyncGeneratorFunction]";
  return (input, options) =>
    streams ? streamed((emit) => call(input, options, emit)) : call(input, options);
}

/** Yields what `call` emits, or its recorded result if it did not run. It goes on if nobody is reading. */
async function* streamed(call: (emit: (item: unknown) => Promise<void>) => Promise<unknown>) {
  const { readable, writable } = new TransformStream();
  const writer = writable.getWriter();
  let emitted = false;
  const ended = outcomeOf(() =>
    call((item) => {
      emitted = true;
      return writer.write(item).catch(() => {});
    }),
  );
  ended.then(() => writer.close()).catch(() => {});
  yield* readable;
  const outcome = await ended;
  if ("error" in outcome) throw outcome.error;
  if (!emitted && outcome.value !== undefined) yield outcome.value;
}
