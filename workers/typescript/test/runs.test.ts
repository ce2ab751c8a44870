import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { test } from "node:test";
import {
  Ambiguous,
  type Checker,
  connect,
  effect,
  Invalid,
  NotCommitted,
  type Operation,
  ResultLost,
  Revoked,
  Unavailable,
} from "rescind";
import {
  charge,
  everyOtherReply,
  expectPaid,
  fired,
  newIntent,
  owner,
  pay,
  states,
  unreliable,
  until,
  worker,
} from "./stack.js";

const first = { version: 1 };

test("a key pays once, and an intent can be steered", async () => {
  const order = (await owner.create("Pay", { id: `a/b ?#${randomUUID()}` })).id;
  await worker.run(order, first, async (run) => {
    const paying = () => run.perform(charge, { order, cents: 5 }, { key: ".." });
    assert.equal(await paying(), await paying());
    await assert.rejects(run.perform(charge, { order, cents: 6 }, { key: ".." }), { code: "refused" });
  });
  assert.deepEqual(await states(order), ["committed"]);
  await owner.resume(order, { pause: (await owner.pause(order)).epoch });
  await owner.amend(order, { version: 1, changes: { parameters: { cents: 4 } } });
  await assert.rejects(owner.supersede(order, { version: 1, objective: "Other" }), { code: "conflict" });
  await assert.rejects(worker.openRun(order, first), { name: "Refused" });
  const ending = { how: "completed", reason: "paid" } as const;
  const ended = worker.run(order, { version: 2 }, async (run) => {
    await worker.end(order, { ...ending, run: run.id });
    await fired(run.signal);
    return "its own ending is no stop";
  });
  assert.equal(await ended, "its own ending is no stop");
  expectPaid(order, 5);
});

test("a stop is heard at once, and an effect that has started finishes and is reported", async () => {
  const order = await newIntent();
  let beats = 0;
  const counted = unreliable((endpoint) => void (endpoint === "heartbeat" && beats++));
  const running = counted.run(order, { version: 1, lease: 3600 }, async (run) => {
    const slow = effect({ name: "charge" }, async (_, operation) => {
      await owner.cancel(order, { reason: "no" });
      await fired(run.signal);
      assert.equal(beats, 1);
      operation.signal.throwIfAborted();
      return pay(order, 1);
    });
    // Not awaited: the run's close has to wait for it.
    void run.perform(slow, {}, { key: "a" });
    await fired(run.signal);
    await run.perform(charge, { order, cents: 2 }, { key: "b" });
  });
  await assert.rejects(running, (error) => error instanceof Revoked && error.revocation?.reason === "no");
  const receipt = await owner.receipt(order, { wait: 20 });
  assert.deepEqual([receipt.settled, receipt.certain, await states(order)], [true, true, ["committed"]]);
  expectPaid(order, 1);
});

test("an admission that arrives after a stop is withdrawn", async () => {
  const order = await newIntent();
  let signal: AbortSignal;
  const slow = connect({
    timeout: 20,
    async fetch(request) {
      const response = await fetch(request);
      if (response.url.endsWith("/admit")) await Promise.all([owner.cancel(order), fired(signal)]);
      return response;
    },
  });
  const running = slow.run(order, first, (run) => {
    signal = run.signal;
    return run.perform(charge, { order, cents: 1 }, { key: "a" });
  });
  await assert.rejects(running, Revoked);
  assert.deepEqual(await states(order), ["not_committed"]);
  expectPaid(order);
});

test("lost replies change nothing twice", async () => {
  const order = randomUUID();
  await everyOtherReply().turn(order, { text: "Pay" }, async (turn) => {
    for (const cents of [1, 2]) await turn.perform(charge, { order, cents }, { key: `${cents}` });
  });
  assert.deepEqual(
    [await states(order), (await owner.turns(order)).items.length],
    [["committed", "committed"], 1],
  );
  expectPaid(order, 1, 2);
});

test("a proxy's own errors lose no report", async () => {
  const order = await newIntent();
  const statuses = [404, 502, 413];
  const proxied = connect({
    timeout: 20,
    async fetch(request) {
      const status = (request as Request).url.endsWith("/report") && statuses.shift();
      return status ? new Response("<html>", { status }) : fetch(request);
    },
  });
  await proxied.run(order, first, async (run) => {
    await run.perform(charge, { order, cents: 1 }, { key: "a" });
    await assert.rejects(run.perform(charge, { order, cents: 1 }, { key: "a" }), ResultLost);
  });
  expectPaid(order, 1);
});

test("reports, withdrawals and the close outlast an outage", async () => {
  const order = await newIntent();
  let faults: Record<string, "reply" | "request"> = { report: "request" };
  const client = unreliable((endpoint) => faults[endpoint], { timeout: 3 });
  await client.run(order, first, async (run) => {
    assert.match(await run.perform(charge, { order, cents: 1 }, { key: "a" }), /^payment/);
    faults.admit = "reply";
    await assert.rejects(run.perform(charge, { order, cents: 2 }, { key: "b" }), Unavailable);
  });
  assert.deepEqual([await client.flush(0), await states(order)], [false, ["in_flight", "in_flight"]]);
  faults = {};
  assert.deepEqual([await client.flush(), await states(order)], [true, ["committed", "not_committed"]]);
  assert.equal((await owner.cancel(order)).settled, true);
  expectPaid(order, 1);
});

test("a run keeps its lease, and stops itself when it cannot", async () => {
  const order = await newIntent();
  let beats = 0;
  const client = unreliable((endpoint) => (endpoint === "heartbeat" && ++beats > 9 ? "request" : undefined));
  const running = client.run(order, { version: 1, lease: 5 }, async (run) => {
    await until(() => beats > 8);
    await run.perform(charge, { order, cents: 1 }, { key: "a" });
    await fired(run.signal);
    await run.perform(charge, { order, cents: 2 }, { key: "b" });
  });
  await assert.rejects(running, { name: "Revoked", revocation: null, message: /lease/ });
  expectPaid(order, 1);
});

test("an error is unknown without proof, and a late result is recorded", async () => {
  const order = await newIntent();
  await worker.run(order, first, async (run) => {
    const tried = (key: string, call: Parameters<typeof effect>[1], timeout = 30) =>
      run.perform(effect({ name: "charge", timeout }, call), {}, { key });
    await assert.rejects(
      tried("lost", (_, operation) => pay(order, 1, operation, true)),
      Ambiguous,
    );
    await assert.rejects(
      tried("returned", () => new Response("", { status: 502 })),
      Ambiguous,
    );
    await assert.rejects(
      tried("declined", () => Promise.reject(new NotCommitted("no"))),
      NotCommitted,
    );
    await assert.rejects(
      tried("late", (_, { signal }) => fired(signal).then(() => pay(order, 2)), 4),
      Ambiguous,
    );
    await until(async () => (await states(order)).includes("committed"));
  });
  assert.deepEqual(await states(order), ["ambiguous", "ambiguous", "committed", "not_committed"]);
  expectPaid(order, 1, 2);
});

test("a seal settles what was unknown, either way", async () => {
  const [order, done] = [await newIntent(), new AbortController()];
  const seal: Checker["seal"] = async ({ idempotency_key: key, attempt }) => {
    const response = await fetch(`${process.env.BANK_URL}/void`, {
      method: "POST",
      body: JSON.stringify({ key, attempt }),
    });
    const result = await response.json();
    return { found: result ? "committed" : "absent", result };
  };
  const answering = worker.answerChecks([{ name: "charge", seal }], { signal: done.signal });
  let heldUp: Operation | undefined;
  const flaky = effect(
    { name: "charge", checkable: true },
    ({ arrives }: { arrives: boolean }, operation) => {
      if (arrives) return pay(order, 1, operation, true);
      heldUp = operation;
      throw new Error("timed out");
    },
  );
  await worker
    .run(order, first, async (run) => {
      await assert.rejects(run.perform(flaky, { arrives: true }, { key: "a" }), Ambiguous);
      await assert.rejects(run.perform(flaky, { arrives: false }, { key: "b" }), Ambiguous);
      await until(async () => `${await states(order)}` === "committed,not_committed");
      assert.match(await run.perform(flaky, { arrives: true }, { key: "a" }), /^payment/);
    })
    .finally(() => done.abort());
  await answering;
  await pay(order, 2, heldUp);
  expectPaid(order, 1);
});

test("values are exact or refused", async () => {
  const order = await newIntent();
  const circle: unknown[] = [];
  circle.push(circle);
  const odd = [1n, NaN, -Infinity, new Date(), 2 ** 53, new Map(), "\ud800", [undefined], circle, () => 1];
  const plain = JSON.parse(
    '{"__proto__": [0.1, 1e300, 9007199254740991, "12345678901234567890 \\" 😀", null]}',
  );
  await worker.run(order, first, async (run) => {
    const echo = effect({ name: "echo" }, ({ value }: { value: unknown }) => value);
    for (const value of [...odd, undefined]) {
      await assert.rejects(run.perform(echo, { value }, { key: "odd" }), {
        name: "Invalid",
        message: /^arguments\.value/,
      });
    }
    assert.deepEqual(await states(order), []);
    for (const [n, value] of [plain, null, undefined, ...odd, "x".repeat(2 ** 21)].entries()) {
      const giving = () =>
        run.perform(
          effect({ name: "give" }, () => value),
          {},
          { key: `${n}` },
        );
      assert.equal(await giving(), value);
      if (n < 3) assert.deepEqual(await giving(), value);
      else await assert.rejects(giving(), ResultLost);
    }
  });
  await assert.rejects(owner.create("Pay", { parameters: { at: new Date() } }), Invalid);
  assert.deepEqual((await owner.get("from-python")).parameters, { large: 2n ** 63n - 1n, small: 5 });
});

test("a queued turn waits, and one that is interrupted is stopped", async () => {
  const chat = randomUUID();
  const one = await worker.openTurn(chat, { text: "one", id: "m1" });
  await assert.rejects(worker.openTurn(chat, { text: "one", id: "m1" }), { name: "Refused" });
  let asked = 0;
  const counted = unreliable((endpoint) => void (endpoint === "turns" && asked++));
  const queued = counted.openTurn(chat, { text: "two", when_busy: "enqueue", wait: 0 });
  await until(() => asked > 2);
  assert.equal((await one.close())?.ending, "finished");
  const two = await queued;
  assert.ok(await worker.stopTurn(chat, { turn: two.turn }));
  await fired(two.signal);
  assert.notEqual((await two.close())?.ending, "finished");
  assert.throws(() => two.check(), Revoked);
});

test("mistakes are named", async () => {
  assert.throws(() => connect({ url: "nats://127.0.0.1:4222" }), /http:\/\//);
  assert.throws(() => connect({ token: "" }), /RESCIND_TOKEN/);
  await assert.rejects(connect({ token: "wrong" }).get("x"), { code: "unauthenticated" });
  await assert.rejects(owner.get(""), Invalid);
  // @ts-expect-error: the types know the fields too.
  await assert.rejects(owner.cancel("x", { scop: "a" }), { code: "malformed" });
});

test("an effect's sentence is in the plain receipt, and cannot change or stop its call", async () => {
  const order = await newIntent();
  const sentence = (it: { cents: number[] }) => {
    const [cents] = it.cents.splice(0);
    if (cents === 2) throw new RangeError("no words");
    return `Paid ${cents} cent\ud800`;
  };
  const paying = effect({ name: "charge", sentence }, (it) => pay(order, it.cents[0] ?? 0));
  await worker.run(order, first, async (run) => {
    for (const cents of [1, 2]) await run.perform(paying, { cents: [cents] }, { key: `pay ${cents}` });
  });
  const { done } = await worker.plainReceipt(await owner.cancel(order));
  assert.deepEqual(done.sort(), ["Paid 1 cent.", 'This happened: the step "charge".']);
  expectPaid(order, 1, 2);
});
