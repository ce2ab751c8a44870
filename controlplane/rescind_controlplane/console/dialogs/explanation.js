// What happened to an operation, as `rescind explain` prints it.

import { get, path } from "../api.js";
import { h, text } from "../dom.js";
import { loading, notice } from "../parts.js";

// It reads the whole history, so it has a longer timeout than other reads, and is repeated less often.
const TIMEOUT = 120_000;
const EVERY = 1000;
const WAIT_FACTOR = 4;
// The sentences give users' words in quotes. An apostrophe follows a letter, and opens none.
const QUOTED = /((?<!\w)'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")/;

/** As in labels.js, "cancelled" is kept for the outcome of a stop. */
const reworded = (sentence) =>
  sentence.split(QUOTED).map((it, n) => (n % 2 ? text(it) : it.replace(/\bcancelled\b/g, "told to stop")));

/** @param {import("../dialog.js").Dialog} dialog @param {IntentModel} model */
export function explanation({ page, signal }, model, key) {
  const where = path`/intents/${model.id}/operations/${key}/explanation`;
  /** @type {{due: number, sequence?: number, sentences?: string[], error?: Error}} */
  let seen = { due: 0 };

  // A failure stays in the dialog: nothing is decided from this, so it does not make the page stale.
  async function read() {
    const [began, { sequence }] = [Date.now(), model.history];
    if (seen.sequence === sequence || began < seen.due) return;
    const got = await get(where, {}, { signal, timeout: TIMEOUT }).then(
      ({ sentences }) => ({ sentences, sequence }),
      (error) => ({ error }),
    );
    seen = { ...got, due: Date.now() + WAIT_FACTOR * (Date.now() - began) };
  }
  page.watch(read, EVERY, { signal, overdue: 0 });

  /** @param {typeof seen} seen */
  function explained({ error, sentences }) {
    if (error) return notice("warn", "There is no explanation for now: ", text(error.message), ".");
    if (!sentences) return loading();
    // The first may be the effect's own sentence, which is not ours to reword.
    const [plain, ...rest] = sentences;
    return [h("p", h("strong", text(plain))), rest.map((it) => h("p", reworded(it)))];
  }
  return () => h("section.story", { "aria-label": "Explanation" }, h("h3", "Explanation"), explained(seen));
}
