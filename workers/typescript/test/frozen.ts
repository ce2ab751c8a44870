/** A worker that freezes itself with an admission in hand, or before it has asked for one. */

import { setTimeout as sleep } from "node:timers/promises";
import { connect } from "rescind";
import { charge } from "./stack.js";

const [order = "", point] = process.argv.slice(2);
const freeze = () => process.kill(process.pid, "SIGSTOP");

const client = connect({
  timeout: 20,
  async fetch(request) {
    const { url } = request as Request;
    // The held heartbeat is kept from it, as its answer may well be read after the admission's.
    if (/wait=[1-9]/.test(url)) await sleep(2 ** 30, undefined, { signal: (request as Request).signal });
    const response = await fetch(request);
    if (point === "admitted" && url.endsWith("/admit")) freeze();
    return response;
  },
});

await client
  .run(order, { version: 1, lease: 300 }, (run) => {
    if (point === "before") freeze();
    return run.perform(charge, { order, cents: 1 }, { key: "pay" });
  })
  .catch((error) => console.log(error.name));
