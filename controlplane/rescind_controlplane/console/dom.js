// Building elements, and bringing the page up to date without disturbing whoever is using it.

// Joiners are left alone between non-ASCII characters, where emoji and several scripts need them.
const INVISIBLE = new RegExp(
  String.raw`((?![\n\t\u200c\u200d])[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]` +
    String.raw`|(?<![^\0-\x7f])[\u200c\u200d]|[\u200c\u200d](?![^\0-\x7f]))`,
  "gu",
);
const TEXT_ATTRIBUTES = new Set(["title", "aria-label"]);

const codeOf = (character) => `U+${character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}`;

export const visible = (words) => String(words).replace(INVISIBLE, (found) => `[${codeOf(found)}]`);

/** Untrusted text: isolated from the text around it, with invisible characters spelt out. */
export function text(words, className) {
  const pieces = String(words).split(INVISIBLE);
  const shown = pieces.map((piece, n) => (n % 2 ? h("span.unseen", codeOf(piece)) : piece));
  return h("bdi", { class: className }, shown);
}

/** `h("a.quiet", {href}, "words")`. A string is always text. `key` names an element across redraws. */
export const h = (tag, ...rest) => build((name) => document.createElement(name), tag, rest);
export const svg = (tag, ...rest) =>
  build((name) => document.createElementNS("http://www.w3.org/2000/svg", name), tag, rest);

function build(create, tag, rest) {
  const [name, ...classes] = tag.split(".");
  const { key, class: more, ...attributes } = rest[0]?.constructor === Object ? rest.shift() : {};
  const element = create(name);
  element.key = `${name}.${classes[0]}.${key}`;
  element.handlers = {};
  if (classes.length || more) element.setAttribute("class", [...classes, more || ""].join(" ").trim());
  for (const [attribute, value] of Object.entries(attributes)) {
    if (attribute.startsWith("on")) element.handlers[attribute.slice(2)] = value;
    else if (value === true) element.setAttribute(attribute, "");
    else if (value !== false && value != null) {
      element.setAttribute(attribute, TEXT_ATTRIBUTES.has(attribute) ? visible(value) : value);
    }
  }
  listen(element);
  // A text area's content is a value to edit, and has to come back unchanged.
  element.append(...(name === "textarea" ? rest : nodes(rest)));
  return element;
}

function nodes(children) {
  const present = [children].flat(Infinity).filter((child) => child || child === 0);
  return present.map((child) => (child instanceof Node ? child : document.createTextNode(visible(child))));
}

function listen(element) {
  for (const type of Object.keys(element.handlers)) element.addEventListener(type, dispatch);
}

/** @this {Element & {handlers: Record<string, EventListener>}} @param {Event} event */
function dispatch(event) {
  if (event.type === "submit") event.preventDefault();
  if (this.getAttribute("aria-disabled") === "true") event.preventDefault();
  else this.handlers[event.type]?.(event);
}

/** Make `parent` hold `children`. Elements that are there already stay, with their focus and their input. */
export function patch(parent, children) {
  const focused = /** @type {HTMLElement | null} */ (document.activeElement);
  reconcile(parent, nodes(children));
  if (focused?.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
}

function reconcile(parent, wanted) {
  const spare = Map.groupBy(parent.childNodes, (node) => node.key);
  const next = wanted.map((node) => update(spare.get(node.key)?.shift(), node));
  for (const unused of [...spare.values()].flat()) unused.remove();
  let place = parent.firstChild;
  for (const node of next) {
    if (node === place) place = place.nextSibling;
    else parent.insertBefore(node, place);
  }
}

function update(old, fresh) {
  if (old?.nodeType !== fresh.nodeType) return fresh;
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    old.setAttribute(name, value);
    // Once someone has used a list, it no longer follows the attribute.
    if (name === "selected") old.selected = true;
  }
  old.handlers = fresh.handlers;
  listen(old);
  reconcile(old, [...fresh.childNodes]);
  return old;
}
