// The receipt in words that can be pasted to a customer.

import { get, messageOf, path } from "../api.js";
import { Dialog } from "../dialog.js";
import { h, text } from "../dom.js";
import { button, loading, notice } from "../parts.js";

const EVERY = 2000;

/**
 * With neither `epoch` nor `turn`, it is the receipt of the latest stop.
 * @param {Page} page
 * @param {{intent: string, epoch?: number | null, turn?: string | null}} which `turn` is a turn's id.
 */
export function plainReceiptButton(page, which) {
  return button("Plain receipt", () => show(page, which));
}

/** @param {Page} page @param {Parameters<typeof plainReceiptButton>[1]} which */
function show(page, { intent, epoch, turn }) {
  const dialog = new Dialog(page);
  const { signal } = dialog;
  /** @type {{words?: string, error?: string}} */
  let seen = {};
  /** @type {{words: string, worked: boolean} | null} */
  let copied = null;

  // After a failure the old words are taken away, so that nobody pastes what may no longer be true.
  async function read() {
    seen = await get(path`/intents/${intent}/receipt/plain`, { epoch, turn }, { signal }).then(
      (receipt) => ({ words: receipt.text }),
      (error) => ({ error: messageOf(error) }),
    );
  }

  async function act() {
    const { words } = seen;
    if (words) copied = { words, worked: await copy(words) };
    page.draw();
  }

  function outcome() {
    if (!copied) return null;
    if (!copied.worked)
      return notice("warn", "The browser would not copy it. Select the text, and copy that.");
    if (copied.words === seen.words) return notice("info", "Copied.");
    return notice("warn", "The receipt has changed since you copied it.");
  }

  function body() {
    if (seen.error) return notice("warn", "There is no plain receipt for now: ", text(seen.error), ".");
    return seen.words ? [h("pre.plain-receipt", { tabindex: 0 }, seen.words), outcome()] : loading();
  }

  dialog.show(() => ({
    title: "Plain receipt",
    body: body(),
    confirm: { label: "Copy", off: !seen.words, act },
  }));
  page.watch(read, EVERY, { signal, overdue: 0 });
}

/** A page that is served over plain HTTP has no `navigator.clipboard`. */
async function copy(words) {
  try {
    await navigator.clipboard.writeText(words);
    return true;
  } catch {
    const shown = document.querySelector("pre.plain-receipt");
    if (shown) getSelection()?.selectAllChildren(shown);
    return Boolean(shown) && document.execCommand("copy");
  }
}
