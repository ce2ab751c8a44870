// Following an intent's events. It uses fetch, since EventSource cannot send a token.

import { open, parse } from "./api.js";
import { sleep, whenVisible } from "./page.js";

// The server sends a keep-alive every five seconds.
const IDLE_TIMEOUT = 12_000;
const RETRY = 1000;

/**
 * Hands each batch of events after the sequence `after` to `take`, for as long as the page lives.
 * @param {Page} page
 */
export async function follow(page, where, after, take) {
  let since = Date.now();
  while (!page.signal.aborted) {
    const connection = new AbortController();
    const signal = AbortSignal.any([page.signal, connection.signal]);
    const disconnect = () => connection.abort();
    // A browser has six connections to a host, and hidden tabs must not use them up.
    document.addEventListener("visibilitychange", disconnect, { signal });
    let watchdog = setTimeout(disconnect, IDLE_TIMEOUT);
    try {
      const response = await open(where, { headers: { "Last-Event-ID": after }, signal });
      for await (const events of batches(response)) {
        clearTimeout(watchdog);
        watchdog = setTimeout(disconnect, IDLE_TIMEOUT);
        since = Date.now();
        if (events.length) take(events);
        after = events.at(-1)?.sequence ?? after;
        page.report(follow, null);
      }
    } catch {
      // However it ended, the view is stale until the stream is back.
    }
    clearTimeout(watchdog);
    disconnect();
    page.report(follow, { since, why: "the event stream was interrupted" });
    await (document.hidden ? whenVisible(page.signal) : sleep(RETRY, page.signal));
  }
}

async function* batches(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop() ?? "";
    yield lines.filter((line) => line.startsWith("data: ")).map((line) => parse(line.slice(6)));
  }
}
