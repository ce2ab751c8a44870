// The field in which a scope is typed. It says when no work has used that scope, and offers those in use.

import { get, path } from "../api.js";
import { h } from "../dom.js";
import { scopeName } from "../intent/scopes.js";
import { button, field, input, notice } from "../parts.js";

const OFFERED = 8;
// The longest that a stop waits to learn whether its scope is misspelt.
const PATIENCE = 2000;

export class ScopeField {
  /** @type {{asked?: string, used?: string[] | null}} `used` is null if it could not be read. */
  #known = {};
  #reload = () => {};

  /**
   * `anyway` labels the box to tick before a change is made in an unused scope.
   * @param {import("../dialog.js").Dialog} dialog @param {IntentModel} model
   * @param {{initial?: string, hint?: string, anyway?: string, onChange?: () => void}} options
   */
  constructor(dialog, model, options) {
    this.dialog = dialog;
    this.model = model;
    this.options = options;
  }

  /** Call this once the dialog is shown. */
  watch() {
    const { page, signal } = this.dialog;
    this.#reload = page.watch(() => this.#read(), 5000, { signal, overdue: 0 });
  }

  get value() {
    return this.dialog.value("scope");
  }

  get unmatched() {
    const { asked, used } = this.#known;
    return Boolean(asked && asked === this.value && used && !used.includes(asked));
  }

  /** Why not to go ahead, if the scope matches nothing and the person has not said that they mean it. */
  get unconfirmed() {
    return (
      this.unmatched && this.dialog.value("anyway") !== this.value && "Correct the scope, or tick the box."
    );
  }

  /** Whether to go ahead. A scope that cannot be checked in time is no reason to hold a stop back. */
  async accepted() {
    const { value } = this;
    if (value && this.#known.asked !== value && !this.#known.used?.includes(value))
      await this.#read(PATIENCE);
    this.dialog.page.draw();
    return !this.dialog.signal.aborted && value === this.value && !this.unconfirmed;
  }

  /** @param {number} [timeout] */
  async #read(timeout) {
    const asked = this.value;
    const options = { signal: this.dialog.signal, timeout };
    const used = await get(path`/intents/${this.model.id}/scopes`, { near: asked }, options).catch(
      () => null,
    );
    if (asked !== this.value || (!used && asked === this.#known.asked)) return;
    this.#known = { asked, used: /** @type {string[] | null} */ (used) };
  }

  #changed = () => {
    this.#reload();
    this.options.onChange?.();
    this.dialog.page.draw();
  };

  view() {
    const { initial = "", hint = "empty for all" } = this.options;
    const options = (this.#known.used ?? []).map((value) => h("option", { value }));
    return [
      field(
        "Scope",
        input("scope", { value: initial, list: "scopes", oninput: this.#changed, autocapitalize: "none" }),
        hint,
      ),
      h("datalist", { id: "scopes" }, options),
      this.unmatched && this.#warning(),
    ];
  }

  #warning() {
    const { value } = this;
    const { anyway } = this.options;
    const choose = (scope, { currentTarget: { form } }) => {
      form.elements.scope.value = scope;
      form.elements.scope.focus();
      this.#changed();
    };
    return [
      notice(
        "warn",
        h("strong", "Nothing matches ", scopeName(value), ". "),
        offer(this.#known.used ?? [], choose),
      ),
      anyway && h("label.choice", { key: value }, input("anyway", { type: "checkbox", value }), anyway),
    ];
  }
}

/** The scopes that work has used, as buttons if there is something to `choose`. */
export function offer(used, choose) {
  if (!used.length) return "No work here has used any scope.";
  const one = (scope) =>
    choose ? button(scopeName(scope), (event) => choose(scope, event), { key: scope }) : scopeName(scope);
  const shown = used.slice(0, OFFERED).map((scope) => [" ", one(scope)]);
  return h("span.offer", "The work has used:", shown, used.length > OFFERED && " and more");
}
