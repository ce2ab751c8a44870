import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { test } from "node:test";
import {
  generateText,
  type ModelMessage,
  simulateReadableStream,
  stepCountIs,
  streamText,
  type ToolSet,
  tool,
} from "ai";
import { type Client, connect, Revoked, type Turn } from "rescind";
import { type FenceOptions, fence, operation } from "rescind/ai";
import { z } from "zod";
import { type Script, scripted } from "./scripted.js";
import {
  everyOtherReply,
  expectPaid,
  fired,
  newIntent,
  owner,
  pay,
  reviewer,
  states,
  unreliable,
  until,
  worker,
} from "./stack.js";

const stopWhen = stepCountIs(20);
const none = z.object({});
const cents = z.object({ cents: z.number() });

function oddTools(order: string) {
  const seen: unknown[] = [];
  let together = 0;
  const tools = {
    pay: tool({ inputSchema: cents, execute: async (it) => (await pay(order, it.cents)) && "paid" }),
    // Each of the three waits for the others, so they must run at once.
    meet: tool({ inputSchema: none, execute: async () => ++together && until(() => together % 3 === 0) }),
    odd: tool({
      inputSchema: z.object({
        at: z.string().transform((it) => new Date(it)),
        big: z.number(),
      }),
      execute: (input) => seen.push(input) && { at: input.at, nan: NaN, gone: undefined, huge: 2 ** 60 },
    }),
    shaped: tool({
      inputSchema: z.string(),
      execute: (text) => new Map([[text, 1n]]),
      toModelOutput: ({ output }) => ({ type: "text", value: [...output].join() }),
    }),
    nothing: tool({ inputSchema: none, execute: () => undefined }),
    large: tool({ inputSchema: none, execute: () => "x".repeat(2 ** 20) }),
    broken: tool({ inputSchema: none, execute: (): string => assert.fail(new RangeError("no such order")) }),
    rude: tool({ inputSchema: none, execute: (): Promise<string> => Promise.reject("just text \ud800") }),
    look: tool({ inputSchema: none, execute: () => ["a"] }),
    steps: tool({
      inputSchema: z.object({ fail: z.boolean() }),
      async *execute({ fail }) {
        yield "working";
        if (fail) throw new Error("half way");
        yield (await pay(order, 9)) && "done";
      },
    }),
  };
  return { tools, seen };
}

const SCRIPT: Script = [
  [["pay", { cents: 1 }]],
  [["pay", { cents: 1 }]],
  [
    ["meet", {}],
    ["meet", {}],
    ["meet", {}],
  ],
  [["odd", { at: "2030-01-01T00:00:00Z", big: 2 ** 60 }]],
  [["shaped", "text"]],
  [["nothing", {}]],
  [["broken", {}]],
  [["broken", {}]],
  [["rude", {}]],
  [["look", {}]],
  [["pay", { cents: "invalid" }]],
  [["missing", {}]],
  [["steps", { fail: false }]],
  [["steps", { fail: true }]],
  [["large", {}]],
  "Done.",
];

for (const streaming of [false, true]) {
  test(`fenced does what bare does, ${streaming ? "streamed" : "generated"}`, async () => {
    const play = async (order: string, wrap: (given: { model: never; tools: ToolSet }) => typeof given) => {
      const { model, requests } = scripted(...SCRIPT);
      const { tools, seen } = oddTools(order);
      const options = { ...wrap({ model: model as never, tools }), prompt: "Go", stopWhen };
      const parts = [];
      if (streaming) for await (const part of streamText(options).fullStream) parts.push(part);
      else parts.push(...(await generateText(options)).steps.flatMap((step) => step.content));
      expectPaid(order, 1, 1, 9);
      const shown = parts.map((part) => {
        const { type, text, input, output, error, preliminary } = Object(part);
        return { type, text, input, output, preliminary, error: String(error) };
      });
      return { seen, shown, sent: requests.map(({ prompt, tools }) => JSON.stringify({ prompt, tools })) };
    };
    const order = await newIntent();
    const bare = await play(randomUUID(), (given) => given);
    const fenced = await worker.run(order, { version: 1 }, (run) =>
      play(order, (given) => fence(run, { ...given, declare: { look: { read_only: true } } }) as never),
    );
    assert.equal(bare.sent.length, SCRIPT.length);
    assert.equal(
      bare.shown.some((part) => part.preliminary),
      streaming,
    );
    assert.deepEqual(fenced, bare);
    assert.deepEqual(await states(order), [...Array(10).fill("committed"), ...Array(4).fill("failed")]);
  });
}

/** One turn, whose model follows the script. */
async function answer<Tools extends ToolSet>(
  chat: string,
  options: (turn: Turn) => Omit<FenceOptions<Tools>, "model">,
  script: Script,
  {
    history = [] as ModelMessage[],
    client = worker as Client,
    briefed = false,
    text = "Go" as string | null,
  } = {},
) {
  const played = scripted(...script);
  if (text) history.push({ role: "user", content: text });
  const messages = [...history];
  const error = await client
    .turn(chat, { text }, (turn) =>
      generateText({
        ...fence(turn, { ...options(turn), model: played.model }),
        ...(briefed && { system: turn.briefing.text }),
        messages,
        stopWhen,
      }),
    )
    .then((result) => void history.push(...(Object(result).responseMessages ?? result.response.messages)))
    .catch((error) => error);
  if (error && !(error instanceof Revoked)) throw error;
  return { ...played, error };
}

const paying = (order: string) => ({
  pay: tool({ inputSchema: cents, execute: (it) => pay(order, it.cents) }),
});

test("a timeout is unknown and is not repeated, and a business key runs once", async () => {
  const chat = randomUUID();
  const lossy = tool({ inputSchema: cents, execute: (it) => pay(chat, it.cents, operation(), true) });
  const slow = tool({
    inputSchema: none,
    execute: (_, { abortSignal }) => fired(abortSignal as AbortSignal),
  });
  const declined = tool({
    inputSchema: none,
    execute: (): Promise<string> => Promise.reject(new RangeError("no")),
  });
  const { results } = await answer(
    chat,
    () => ({
      tools: { ...paying(chat), lossy, slow, declined },
      declare: {
        pay: { key: (input) => `pay ${Math.sign(input.cents)}` },
        lossy: { wait: 0 },
        slow: { timeout: 4 },
        declined: { key: () => "declined", harmless: (error) => error instanceof RangeError },
      },
    }),
    [1, 1, 2]
      .map((cents): Script[0] => [["pay", { cents }]])
      .concat([[["declined", {}]], [["slow", {}]], [["lossy", { cents: 7 }]], [["lossy", { cents: 7 }]]]),
    { client: everyOtherReply() },
  );
  const [paid, again, other, no, ...unknown] = results();
  assert.deepEqual([again, other.reason_code], [paid, "key_conflict"]);
  assert.match(no, /no$/);
  assert.deepEqual(
    unknown.map((it) => it.status),
    ["unknown", "unknown", "unknown"],
  );
  await until(async () => `${await states(chat)}` === "ambiguous,committed,committed,not_committed");
  expectPaid(chat, 1, 7);
});

/** Stops a turn within a write, and gives a history with that call and one that never ran, both dangling. */
async function interrupted(chat: string): Promise<ModelMessage[]> {
  const history: ModelMessage[] = [{ role: "user", content: "Pay" }];
  const stopping = worker.turn(chat, { text: "Pay" }, async (turn) => {
    const execute = async (input: { cents: number }, { abortSignal }: { abortSignal?: AbortSignal }) => {
      await Promise.all([owner.stopTurn(chat), fired(turn.signal)]);
      abortSignal?.throwIfAborted();
      return pay(chat, input.cents);
    };
    const { model } = scripted([
      ["pay", { cents: 5 }],
      ["later", { cents: 6 }],
    ]);
    const tools = {
      pay: tool({ inputSchema: cents, execute }),
      later: tool({ inputSchema: cents, execute, needsApproval: true }),
    };
    await generateText({
      ...fence(turn, { model, tools }),
      messages: [...history],
      stopWhen,
      onStepFinish: ({ response }) => void history.push(JSON.parse(JSON.stringify(response.messages[0]))),
    });
  });
  await assert.rejects(stopping, Revoked);
  return history;
}

test("dangling calls are filled in, and having been told lets the next write pass", async () => {
  const chat = randomUUID();
  const history = await interrupted(chat);
  const tools = { ...paying(chat), later: paying(chat).pay };
  const { results, requests } = await answer(chat, () => ({ tools }), [[["pay", { cents: 5 }]]], { history });
  const [done, later, again] = results();
  assert.deepEqual([done.status, later.status], ["done", "not_run"]);
  assert.match(`${done.result} ${again}`, /^payment-\d+ payment-\d+$/);
  assert.doesNotMatch(JSON.stringify(requests), /"rescind"/);
  expectPaid(chat, 5, 5);

  const unstamped = JSON.parse(JSON.stringify(history, (name, it) => (name === "rescind" ? { run: 5 } : it)));
  const blind = await answer(chat, () => ({ tools }), [], { history: unstamped });
  assert.deepEqual(
    blind
      .results()
      .slice(0, 2)
      .map((it) => it.status),
    ["unknown", "unknown"],
  );
});

test("words that were dropped acknowledge nothing, and a briefing or a refusal does", async () => {
  const [dropped, briefed] = [randomUUID(), randomUUID()];
  const twice: Script = [[["pay", { cents: 1 }]], [["pay", { cents: 1 }]]];
  const history = await interrupted(dropped);
  const { results } = await answer(
    dropped,
    () => ({
      tools: paying(dropped),
      prepareStep: ({ messages }) => ({
        messages: messages.slice(messages.findLastIndex((it) => it.role === "user")),
      }),
    }),
    twice,
    { history },
  );
  assert.equal(results()[0].reason_code, "predecessor_committed");
  expectPaid(dropped, 5, 1);

  await interrupted(briefed);
  await answer(briefed, () => ({ tools: paying(briefed) }), twice, { briefed: true });
  expectPaid(briefed, 5, 1, 1);
});

test("a stop ends the request to the model, and a tool that streams finishes", async () => {
  const chat = randomUUID();
  const streaming = worker.turn(chat, { text: "Go" }, async (turn) => {
    const steps = tool({
      inputSchema: none,
      async *execute() {
        yield "working";
        await fired(turn.signal);
        yield "still working";
        yield pay(chat, 3);
      },
    });
    const { model, requests } = scripted([["steps", {}]], [["steps", {}]]);
    for await (const part of streamText({
      ...fence(turn, { model, tools: { steps } }),
      prompt: "Go",
      stopWhen,
    }).fullStream) {
      if (part.type === "tool-result") await owner.stopTurn(chat);
    }
    aborted = requests.map((request) => request.abortSignal?.aborted);
  });
  let aborted: unknown;
  await assert.rejects(streaming, Revoked);
  assert.deepEqual([aborted, await states(chat)], [[true], ["committed"]]);
  expectPaid(chat, 3);
});

test("a streamed response outlasts its handler, and its turn is closed however it ends", async () => {
  for (const stopped of [false, true]) {
    const chat = randomUUID();
    const turn = await worker.openTurn(chat, { text: "Go" });
    const execute = async () =>
      stopped ? Promise.all([owner.stopTurn(chat), fired(turn.signal)]).then(() => 1) : 1;
    const tools = { act: tool({ inputSchema: none, execute }) };
    const result = streamText({
      ...fence(turn, { model: scripted([["act", {}]]).model, tools }),
      prompt: "Go",
      stopWhen,
    });
    const closed = result.consumeStream().then(() => turn.close());
    const sent = await result.toUIMessageStreamResponse().text();
    assert.deepEqual([sent.includes("Done."), (await closed)?.ending === "finished"], [!stopped, !stopped]);
    assert.deepEqual(await states(chat), ["committed"]);
  }
});

test("what acts outside the gate is named on the receipt", async () => {
  const order = await newIntent();
  const hosted = {
    type: "provider",
    id: "test.search",
    args: {},
    inputSchema: none,
    isProviderExecuted: true,
  } as never;
  const outside = tool({ inputSchema: none, outputSchema: z.string() });
  await worker.run(order, { version: 1 }, (run) => {
    const { model } = scripted([
      ["browser", {}],
      ["ask", {}],
    ]);
    const tools = { search: hosted, browser: outside, ask: outside, unused: outside };
    const fenced = fence(run, { model, tools, declare: { ask: { read_only: true } }, unfenced: ["memory"] });
    return generateText({ ...fenced, prompt: "Go" });
  });
  const { certain, unfenced } = await owner.cancel(order);
  assert.deepEqual([certain, unfenced?.toSorted()], [false, ["browser", "memory", "search"]]);
});

test("a tool that is given beside the fence, or that a repair calls, is refused or named", async () => {
  const order = await newIntent();
  await worker.run(order, { version: 1 }, async (run) => {
    const tools = paying(order);
    const fenced = fence(run, { model: scripted([["pay", { cents: 1 }]]).model, tools });
    await assert.rejects(generateText({ ...fenced, tools, prompt: "Go" }), /pay is not the fenced one/);

    for (const [called, repaired] of [
      ["Browser", "browser"],
      ["pay", "page"],
    ] as const) {
      const outside = tool({ inputSchema: none, outputSchema: z.string() });
      const { model } = scripted([[called, {}]]);
      const own = fence(run, { model, tools: { ...tools, [repaired]: outside } as ToolSet });
      await generateText({
        ...own,
        tools: { ...own.tools, extra: tools.pay } as ToolSet,
        prompt: "Go",
        experimental_repairToolCall: async ({ toolCall }) => ({ ...toolCall, toolName: repaired }),
      });
    }
  });
  assert.deepEqual((await owner.cancel(order)).unfenced?.toSorted(), ["browser", "extra", "page"]);
  expectPaid(order);
});

test("a call is found again whatever its id, and its model sees only what the tool shows it", async () => {
  for (const id of ["", "x".repeat(1500), "repaired"]) {
    const [chat, history] = [randomUUID(), [{ role: "user", content: "Pay" }] as ModelMessage[]];
    const tools = {
      pay: tool({
        inputSchema: cents,
        async execute(input) {
          await owner.stopTurn(chat);
          return { paid: await pay(chat, input.cents), card: "secret" };
        },
        toModelOutput: ({ output }) => ({ type: "text", value: output.paid }),
      }),
    };
    const { model } = scripted([id === "repaired" ? ["Pay", { cents: 5 }] : ["pay", { cents: 5 }, id]]);
    const stopping = worker.turn(chat, { text: "Pay" }, async (turn) => {
      const { fullStream } = streamText({
        ...fence(turn, { model, tools }),
        messages: [...history],
        experimental_repairToolCall: async ({ toolCall }) => ({
          ...toolCall,
          toolName: "pay",
          toolCallId: id,
        }),
      });
      for await (const part of fullStream) {
        if (part.type !== "tool-call") continue;
        const { type, toolCallId, toolName, input, providerMetadata: providerOptions } = part;
        history.push({
          role: "assistant",
          content: [{ type, toolCallId, toolName, input, providerOptions }],
        });
      }
    });
    await assert.rejects(stopping, Revoked);
    // A call that has not been told of is answered with the recorded result.
    const again = id ? [] : (await answer(chat, () => ({ tools }), [[["pay", { cents: 5 }]]])).results();
    const { results, requests } = await answer(chat, () => ({ tools }), [], { history, briefed: true });
    const [{ status, result }] = results();
    assert.deepEqual([status, again], ["done", id ? [] : [result]]);
    assert.match(result, /^payment-/);
    assert.doesNotMatch(JSON.stringify(requests), /secret/);
    expectPaid(chat, 5);
  }
});

test("a tool and its input may be instances of classes, and a failed response is no commit", async () => {
  const chat = randomUUID();
  class Money {
    readonly #cents: number;
    constructor(cents: number) {
      this.#cents = cents;
    }
    pay() {
      return pay(chat, this.#cents);
    }
  }
  class Pay {
    readonly #limit = 1000;
    readonly inputSchema = cents;
    needsApproval(input: { cents: number }) {
      return input.cents > this.#limit;
    }
    execute(input: { cents: number }) {
      return pay(chat, input.cents);
    }
  }
  const tools = {
    large: new Pay(),
    opaque: tool({
      inputSchema: z.object({ cents: z.number().transform((it) => new Money(it)) }),
      execute: (input) => input.cents.pay(),
    }),
    post: tool({ inputSchema: none, execute: () => new Response("", { status: 504 }) }),
  };
  const { results } = await answer(chat, () => ({ tools, declare: { opaque: { key: () => "once" } } }), [
    ...[500, 500, 900].map((cents): Script[0] => [["opaque", { cents }]]),
    [["post", {}]],
  ]);
  const [paid, again, other, posted] = results();
  assert.deepEqual([again, other.reason_code, posted.status], [paid, "key_conflict", "unknown"]);

  const [held, history] = [randomUUID(), [] as ModelMessage[]];
  await answer(held, () => ({ tools }), [[["large", { cents: 5000 }]]], { history });
  assert.equal(Object(history.at(-1)?.content.at(-1)).type, "tool-approval-request");
  expectPaid(chat, 500);
});

test("a model's failure in a stream fails the turn, and a briefing is owed until a model has had it", async () => {
  const error = new Error("overloaded");
  const failures = [
    () => Promise.reject(error),
    async () => ({ stream: new ReadableStream({ pull: (it) => it.error(error) }) }),
    async () => ({ stream: simulateReadableStream({ chunks: [{ type: "error" as const, error }] }) }),
  ];
  for (const fail of failures) {
    const chat = randomUUID();
    const { model: first, requests } = scripted([["pay", { cents: 1 }]]);
    const model: typeof first = {
      ...first,
      doStream: (it) => (requests.length ? fail() : first.doStream(it)),
    };
    const turn = await worker.openTurn(chat, { text: "Go" });
    const tools = paying(chat);
    await streamText({
      ...fence(turn, { model, tools }),
      prompt: "Go",
      stopWhen,
      onError() {},
    }).consumeStream();
    assert.equal((await turn.close())?.ending, "failed");
    if (fail !== failures[0]) continue;
    await answer(chat, () => ({ tools }), []);
    const { requests: briefed } = await answer(chat, () => ({ tools }), [], { briefed: true });
    assert.match(JSON.stringify(briefed), /payment-/);
    assert.equal(await worker.turn(chat, { text: "Go" }, (next) => next.briefing.text), "");
  }
});

test("calls ask a few at a time and start in order, and one that blocks the process loses no other", async () => {
  const [chat, started] = [randomUUID(), [] as number[]];
  let [asking, most] = [0, 0];
  const client = connect({
    timeout: 20,
    async fetch(request) {
      if (!(request as Request).url.includes("/calls?")) return fetch(request);
      most = Math.max(most, ++asking);
      return fetch(request).finally(() => asking--);
    },
  });
  const note = tool({ inputSchema: cents, execute: (it) => started.push(it.cents) });
  const order = [...Array(12).keys()];
  const calls = order.map((n): [string, unknown] => [n % 6 === 5 ? "look" : "note", { cents: n }]);
  const options = () => ({ tools: { note, look: note }, declare: { look: { read_only: true } } });
  await answer(chat, options, [calls], { client });
  assert.deepEqual([started, most], [order, 8]);

  const asked = connect({ token: process.env.OWNER_TOKEN, timeout: 2 }).get(chat);
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 2100);
  assert.equal((await asked).id, chat);
});

test("in an outage reads go on, and the model is told that a write was not run", async () => {
  const chat = randomUUID();
  let away = true;
  const client = unreliable((endpoint) => (away && endpoint === "calls" ? "reply" : undefined), {
    timeout: 3,
  });
  const look = tool({ inputSchema: none, execute: () => "seen" });
  const options = () => ({
    tools: { ...paying(chat), look },
    declare: { look: { read_only: true }, pay: { wait: 0 } },
  });
  const { results } = await answer(
    chat,
    options,
    [
      [
        ["look", {}],
        ["pay", { cents: 1 }],
      ],
    ],
    { client },
  );
  away = false;
  await client.flush();
  assert.deepEqual(
    [results()[0], results()[1].status, await states(chat)],
    ["seen", "refused", ["not_committed"]],
  );
  expectPaid(chat);
});

test("a call that the SDK held for approval runs only under the instruction that it was planned for", async () => {
  for (const outdated of [false, true]) {
    const [chat, history] = [randomUUID(), [] as ModelMessage[]];
    const options = () => ({ tools: { pay: { ...paying(chat).pay, needsApproval: true } } });
    await answer(chat, options, [[["pay", { cents: 1 }]]], { history });
    if (outdated) await answer(chat, options, []);
    const { approvalId } = Object(history.at(-1)?.content.at(-1));
    history.push({ role: "tool", content: [{ type: "tool-approval-response", approvalId, approved: true }] });
    const { results } = await answer(chat, options, [], { history, text: null });
    assert.equal(results()[0].status, outdated ? "refused" : undefined);
    expectPaid(chat, ...(outdated ? [] : [1]));
  }
});

test("a call waits for a person's approval", async () => {
  const chat = randomUUID();
  const path = { intent: chat };
  let looked = false;
  const look = tool({
    inputSchema: none,
    execute: () => {
      looked = true;
    },
  });
  const answering = answer(
    chat,
    () => ({
      tools: { ...paying(chat), look },
      declare: {
        pay: { hold: true, timeout: 60, sentence: (it: { cents: number }) => `Paid ${it.cents}` },
        look: { read_only: true },
      },
    }),
    [
      [
        ["pay", { cents: 4 }],
        ["look", {}],
      ],
    ],
  );
  const inbox = () => owner.request("get", "/v1/intents/{intent}/inbox", { path }).catch(() => undefined);
  const { id } = await until(async () => (await inbox())?.items[0]);
  assert.deepEqual([await states(chat), looked], [[], true]);
  const parts = { path: { ...path, request: id }, body: {} };
  await reviewer.request("post", "/v1/intents/{intent}/inbox/{request}/approve", parts);
  assert.match((await answering).results()[0], /^payment/);
  const receipt = await owner.stopTurn(chat);
  assert.deepEqual(receipt && (await owner.plainReceipt(receipt)).done, ["Paid 4."]);
  expectPaid(chat, 4);
});
