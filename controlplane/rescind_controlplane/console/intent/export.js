// Saving an intent's history as the file that `rescind export` writes.

import { messageOf, open } from "../api.js";
import { h, text } from "../dom.js";
import { button, notice } from "../parts.js";
import { may } from "../session.js";

const LAST_LINE = /\n\{"type":"end",.*\}\n$/;
// The browser reads the file some time after the click.
const KEPT_FOR = 60_000;

/** An id may hold anything, and a file's name should not. */
const fileName = (id) => `${id.replace(/[^\p{L}\p{N}_-]+/gu, "_").slice(0, 60)}.jsonl`;

async function whole(where, signal) {
  const response = await open(where, { signal });
  const file = await response.blob().catch(() => new Blob());
  // The answer has begun by the time that the store fails, so its status cannot say so.
  if (!LAST_LINE.test(await file.slice(-4096).text())) throw new Error("the export was cut short");
  return file;
}

/** @param {Page} page @param {IntentModel} model */
export function exporter(page, model) {
  let busy = false;
  /** @type {string | null} */
  let failure = null;

  async function save() {
    [busy, failure] = [true, null];
    page.draw();
    try {
      const href = URL.createObjectURL(await whole(`${model.where}/export`, page.signal));
      h("a", { href, download: fileName(model.id) }).click();
      setTimeout(URL.revokeObjectURL, KEPT_FOR, href);
    } catch (error) {
      failure = error instanceof TypeError ? "the control plane cannot be reached" : messageOf(error);
    }
    busy = false;
    page.draw();
  }

  const more = () => ({ key: "export", shape: "save", off: busy });
  return {
    button: () => may("export") && button(busy ? "Exporting…" : "Export", save, more()),
    failure: () => failure && notice("bad", h("strong", "Not exported: "), text(failure), "."),
  };
}
