// Native modal dialogs that are redrawn with the page beneath them.

import { Change } from "./change.js";
import { h, patch } from "./dom.js";
import { button, notice } from "./parts.js";

export class Dialog {
  #element = h("dialog", { "aria-labelledby": "dialog-title" });
  #lifetime = new AbortController();
  signal = this.#lifetime.signal;

  /**
   * A change that succeeds closes the dialog, unless `stay` is set.
   * @param {Page} page
   * @param {{onDone?: (answer: Json) => void, onRefused?: (error: Json) => void, stay?: boolean}} options
   */
  constructor(page, { onDone, onRefused, stay } = {}) {
    this.page = page;
    const done = (answer) => {
      if (answer?.unjournalled) page.unjournalled = true;
      if (!stay) this.close();
      onDone?.(answer);
    };
    this.change = new Change(page.draw, done, onRefused);
  }

  /**
   * @typedef {{label: string, kind?: string, off?: Off, act(): void}} Confirm
   * @param {() => {title, body, confirm?: Confirm, extra?, dismiss?: string, wide?: boolean}} view
   */
  show(view) {
    const { page, signal } = this;
    const element = this.#element;
    const draw = () => patch(element, this.#form(view()));
    // A stray Escape must not close the dialog before the answer to its request is shown.
    element.addEventListener("cancel", (event) => this.change.busy && event.preventDefault());
    element.addEventListener("close", () => {
      this.#lifetime.abort();
      page.onDraw.delete(draw);
      element.remove();
      if (document.activeElement === document.body) page.root.focus({ preventScroll: true });
    });
    page.signal.addEventListener("abort", this.close, { signal });
    page.onDraw.add(draw);
    draw();
    document.body.append(element);
    element.showModal();
  }

  close = () => this.#element.close();

  /** What has been typed into the field with this name. */
  value(name) {
    return this.values(name)[0] ?? "";
  }

  values(name) {
    // Not FormData, which skips the fields that are locked while a request is out.
    const fields = [...this.#element.querySelectorAll(`[name=${name}]`)];
    return fields.filter((it) => it.checked || !/checkbox|radio/.test(it.type)).map((it) => it.value);
  }

  /** @param {ReturnType<Parameters<Dialog["show"]>[0]>} view */
  #form({ title, body, confirm, extra, dismiss = "Close", wide }) {
    const { change } = this;
    const action = change.unknown ? { label: "Retry", kind: "primary", act: () => change.retry() } : confirm;
    const off = change.busy || action?.off;
    const onsubmit = () => action && !off && action.act();
    const submit = { type: "submit", key: "confirm", kind: action?.kind ?? "primary", off };
    return h(
      "form",
      { class: wide && "wide", onsubmit, oninput: this.page.draw },
      h("h2", { id: "dialog-title" }, title),
      h("div.content", h("fieldset", { disabled: change.unknown }, body)),
      h("div.verdict", change.view(), typeof off === "string" && notice("plain", off)),
      h(
        "footer",
        button(dismiss, this.close, { off: change.busy, key: "dismiss" }),
        !change.unknown && extra,
        action && button(change.busy ? "Sending…" : action.label, null, submit),
      ),
    );
  }
}
