// Comparing and showing scopes, and the stops that are made in them.

import { h, text } from "../dom.js";

export const covers = (outer, inner) => !outer || `${inner}/`.startsWith(`${outer}/`);

export const overlap = (one, other) => covers(one, other) || covers(other, one);

/** A group's pause has no epoch among an intent's holds, so it is known by its generation. */
export const sameStop = (one, other) =>
  one.group == null || other.group == null
    ? one.epoch === other.epoch
    : one.group === other.group && one.generation === other.generation;

/** One with white space is quoted, or a stray space could not be seen. */
export const scopeName = (scope) =>
  /\s/.test(scope) ? h("span.scope", "“", text(scope, "code"), "”") : text(scope, "code");

export const inScope = (scope) => (scope ? [" in ", scopeName(scope)] : null);
