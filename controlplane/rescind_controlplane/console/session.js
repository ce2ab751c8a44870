// Who is signed in. The token lives in this tab's sessionStorage, and open tabs lend it to new ones.
// It goes into localStorage only if its owner asks to stay signed in.
//
// A sign-out cannot reach a tab that is asleep, or showing another site. So it changes a mark in
// localStorage, and a token counts only while the mark is the one that it was signed in under.

import { ApiError, credentials, get, hasStatus } from "./api.js";

export const STAY_DAYS = 7;

const STORED = "rescind.token";
const REMEMBERED = "rescind.remembered";
const MARK = "rescind.signed-out";
const SIGNED_IN = "rescind.signed-in";
const tabs = new BroadcastChannel("rescind.session");
/** @type {(value?: unknown) => void} */
let release = () => {};

/** @type {{principal: Json | null, allowed: Set<string>, onEnd(why?: string): void}} */
export const session = { principal: null, allowed: new Set(), onEnd() {} };

export const may = (operation) => session.allowed.has(operation);

const mark = () => localStorage.getItem(MARK) ?? "";
let knownMark = mark();

const [arrival] = /** @type {Json[]} */ (performance.getEntriesByType("navigation"));
/** The address was reached with Back or Forward. */
let revisited = arrival?.type === "back_forward";

/** The token in a sign-in link, which is taken out of the address bar and the tab's history. */
export function takeLink() {
  if (!location.hash.startsWith("#token=")) return null;
  // A link stays in the history if the tab moved on before this ran.
  const token = revisited ? null : new URLSearchParams(location.hash.slice(1)).get("token");
  history.replaceState(null, "", "#/");
  return token;
}

/** The token in `storage`, unless it has expired or there has been a sign-out since it was kept. */
function kept(storage, name) {
  try {
    const { token, under, until = Infinity } = JSON.parse(storage.getItem(name));
    if (under === mark() && Date.now() < until) return token;
  } catch {
    // There is none, or it is not ours.
  }
  storage.removeItem(name);
  return null;
}

function forget(token) {
  if (kept(localStorage, REMEMBERED) === token) localStorage.removeItem(REMEMBERED);
  if (kept(sessionStorage, STORED) === token) sessionStorage.removeItem(STORED);
}

export async function existingToken() {
  return kept(sessionStorage, STORED) ?? kept(localStorage, REMEMBERED) ?? borrow();
}

/** A signed-in tab holds a lock, so a new one knows whether to wait. Plain HTTP has no locks, and guesses. */
async function borrow() {
  const locks = await navigator.locks?.query();
  if (locks && !locks.held?.some(({ name }) => name === SIGNED_IN)) return null;
  const timeout = locks ? 5000 : 400;
  const waiting = AbortSignal.timeout(timeout);
  return new Promise((resolve) => {
    const take = ({ data }) => data.lend && data.under === mark() && resolve(data.lend);
    tabs.addEventListener("message", take, { signal: waiting });
    setTimeout(resolve, timeout, null);
    tabs.postMessage({ borrow: true });
  });
}

export async function identify(token) {
  if (!/^[!-~]+$/.test(token)) throw new ApiError(401, { detail: "a token is ASCII, with no spaces" });
  const under = mark();
  const found = await get("/me", {}, { token }).catch((error) => {
    if (hasStatus(error, 401)) forget(token);
    throw error;
  });
  if (under !== mark()) throw new ApiError(401, { detail: "you signed out in another tab" });
  return { token, ...found };
}

/** `stay` is whether to stay signed in on this device. Without it, that is left as it is. */
export function begin({ token, principal, may, stay }) {
  const under = mark();
  knownMark = under;
  sessionStorage.setItem(STORED, JSON.stringify({ token, under }));
  const until = Date.now() + STAY_DAYS * 86_400_000;
  if (stay) localStorage.setItem(REMEMBERED, JSON.stringify({ token, under, until }));
  else if (stay === false) localStorage.removeItem(REMEMBERED);
  credentials.token = token;
  release();
  const held = new Promise((resolve) => (release = resolve));
  navigator.locks?.request(SIGNED_IN, { mode: "shared" }, () => held);
  Object.assign(session, { principal, allowed: new Set(may) });
}

function end(why) {
  knownMark = mark();
  sessionStorage.removeItem(STORED);
  release();
  credentials.token = null;
  Object.assign(session, { principal: null, allowed: new Set() });
  session.onEnd(why);
}

export function signOut() {
  localStorage.removeItem(REMEMBERED);
  localStorage.setItem(MARK, crypto.getRandomValues(new Uint32Array(2)).join("-"));
  end();
}

function followSignOut() {
  if (knownMark !== mark()) end();
}

credentials.onRefused = () => {
  forget(credentials.token);
  end("The token is no longer accepted. It may have been revoked.");
};

// A page that comes back from the browser's cache, or from sleep, has missed the storage event.
for (const type of ["storage", "pageshow", "visibilitychange"]) addEventListener(type, followSignOut);

/** @type {Json} */ (globalThis).navigation?.addEventListener("navigate", ({ navigationType }) => {
  revisited = navigationType === "traverse";
});
// Where there is no such event, only the first address is known to be a revisit.
if (!("navigation" in globalThis)) addEventListener("hashchange", () => (revisited = false));

tabs.addEventListener("message", ({ data }) => {
  followSignOut();
  if (data.borrow && credentials.token) tabs.postMessage({ lend: credentials.token, under: knownMark });
});
