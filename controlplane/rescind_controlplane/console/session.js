// Who is signed in. The token lives in this tab's sessionStorage, and open tabs lend it to new ones.

import { ApiError, credentials, get } from "./api.js";

const STORED = "rescind.token";
const SIGNED_IN = "rescind.signed-in";
const tabs = new BroadcastChannel("rescind.session");
/** @type {(value?: unknown) => void} */
let release = () => {};

/** @type {{principal: Json | null, allowed: Set<string>, onEnd(why?: string): void}} */
export const session = { principal: null, allowed: new Set(), onEnd() {} };

export const may = (operation) => session.allowed.has(operation);

/** The token in a sign-in link, which is taken out of the address bar and the tab's history. */
export function takeLink() {
  if (!location.hash.startsWith("#token=")) return null;
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  history.replaceState(null, "", "#/");
  return token;
}

export async function existingToken() {
  return sessionStorage.getItem(STORED) ?? borrow();
}

/** A signed-in tab holds a lock, so a new one knows whether to wait. Plain HTTP has no locks, and guesses. */
async function borrow() {
  const locks = await navigator.locks?.query();
  if (locks && !locks.held?.some(({ name }) => name === SIGNED_IN)) return null;
  const timeout = locks ? 5000 : 400;
  const waiting = AbortSignal.timeout(timeout);
  return new Promise((resolve) => {
    tabs.addEventListener("message", ({ data }) => data.lend && resolve(data.lend), { signal: waiting });
    setTimeout(resolve, timeout, null);
    tabs.postMessage({ borrow: true });
  });
}

export async function identify(token) {
  if (!/^[!-~]+$/.test(token)) throw new ApiError(401, { detail: "a token is ASCII, with no spaces" });
  return { token, ...(await get("/me", {}, { token })) };
}

export function begin({ token, principal, may }) {
  sessionStorage.setItem(STORED, token);
  credentials.token = token;
  release();
  const held = new Promise((resolve) => (release = resolve));
  navigator.locks?.request(SIGNED_IN, { mode: "shared" }, () => held);
  Object.assign(session, { principal, allowed: new Set(may) });
}

function end(why) {
  sessionStorage.removeItem(STORED);
  release();
  credentials.token = null;
  Object.assign(session, { principal: null, allowed: new Set() });
  session.onEnd(why);
}

export function signOut() {
  tabs.postMessage({ signOut: true });
  end();
}

credentials.onRefused = () => end("The token is no longer accepted. It may have been revoked.");

tabs.addEventListener("message", ({ data }) => {
  if (data.borrow && credentials.token) tabs.postMessage({ lend: credentials.token });
  if (data.signOut) end();
});
