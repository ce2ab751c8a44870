// A page's filters and paging, kept in the query of its address. Changing them does not rebuild the page.

import { route } from "./router.js";

const place = () => location.hash.split("?")[0] || "#/";

class Address {
  place = place();
  query = route().query ?? new URLSearchParams();
  /** What to call when Back or Forward changes a parameter, by its name. @type {Map<string, () => void>} */
  followers = new Map();
  /** The filter that was changed last. @type {string | null} */
  typing = null;

  /** `step` makes an entry in the tab's history. */
  write(name, values, step) {
    const before = String(this.query);
    this.query.delete(name);
    for (const value of values) this.query.append(name, value);
    const query = String(this.query);
    if (this !== current || this.place !== place() || query === before) return;
    try {
      history[step ? "pushState" : "replaceState"](null, "", query ? `${this.place}?${query}` : this.place);
    } catch {
      // Browsers refuse a burst of changes. The next one brings the address up to date.
    }
  }
}

let current = new Address();

/** Call this before a page is built. */
export function newAddress() {
  current = new Address();
}

/** Bring the open page to the address in the bar. False if it has to be built again. */
export function followAddress() {
  const { place, query } = new Address();
  const differs = (name) => JSON.stringify(query.getAll(name)) !== JSON.stringify(current.query.getAll(name));
  const changed = [...new Set([...query.keys(), ...current.query.keys()])].filter(differs);
  const followed = changed.length > 0 && changed.every((name) => current.followers.has(name));
  if (place !== current.place || !followed) return false;
  Object.assign(current, { query, typing: null });
  for (const name of changed) current.followers.get(name)?.();
  return true;
}

/** A list of strings in the address. `onMove` is called when Back or Forward changes it. */
export function parameter(name, onMove) {
  const address = current;
  address.followers.set(name, onMove);
  return {
    read: () => address.query.getAll(name),
    write(values, step) {
      if (step) address.typing = null;
      address.write(name, values, step);
    },
  };
}

/** The values of these filters in the address, with "" for one that is not set. */
export const readFilters = (...names) =>
  Object.fromEntries(names.map((name) => [name, current.query.get(name) ?? ""]));

/**
 * Put a filter in the address, and then reset the pager. Back undoes a run of changes to one filter,
 * such as a typed word, and builds the page again.
 */
export function keepFilter(name, value) {
  current.write(name, value ? [value] : [], current.typing !== name);
  current.typing = name;
}
