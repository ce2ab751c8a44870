// Who is signed in. The token lives in this tab's sessionStorage, and open tabs lend it to new ones.

import { Failure, credentials, get } from "./api.js";

const STORED = "rescind.token";
const LENDING_TIME = 250;
const tabs = new BroadcastChannel("rescind.session");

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

function borrow() {
  const waiting = AbortSignal.timeout(LENDING_TIME);
  return new Promise((resolve) => {
    tabs.addEventListener("message", ({ data }) => data.lend && resolve(data.lend), { signal: waiting });
    setTimeout(resolve, LENDING_TIME, null);
    tabs.postMessage({ borrow: true });
  });
}

export async function identify(token) {
  if (!/^[!-~]+$/.test(token)) throw new Failure(401, { detail: "a token is ASCII, with no spaces" });
  return { token, ...(await get("/me", {}, { token })) };
}

export function begin({ token, principal, may }) {
  sessionStorage.setItem(STORED, token);
  credentials.token = token;
  Object.assign(session, { principal, allowed: new Set(may) });
}

function end(why) {
  sessionStorage.removeItem(STORED);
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
