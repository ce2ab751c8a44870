// Start-up: sign in, then show the view that the address names.

import { followAddress, newAddress } from "./address.js";
import { h, patch } from "./dom.js";
import { listenForKeys } from "./keyboard.js";
import { Page } from "./page.js";
import { heading, notice } from "./parts.js";
import { links, route } from "./router.js";
import { begin, existingToken, identify, session, takeLink } from "./session.js";
import { shell } from "./shell.js";
import { fleet } from "./views/fleet.js";
import { group } from "./views/group.js";
import { groups } from "./views/groups.js";
import { inbox } from "./views/inbox.js";
import { intent } from "./views/intent.js";
import { operations } from "./views/operations.js";
import { offerSwitch, signIn } from "./views/sign-in.js";

const VIEWS = { "": fleet, inbox, operations, groups, tenant: group };
const NAMED_VIEWS = { intents: intent, groups: group };

const top = /** @type {HTMLElement} */ (document.getElementById("top"));
const main = /** @type {HTMLElement} */ (document.getElementById("main"));
/** @type {Page} */
let page;

function newPage() {
  page?.close();
  newAddress();
  top.replaceChildren();
  main.replaceChildren();
  page = new Page(main);
  page.draw();
}

function show() {
  newPage();
  const { section, ...address } = route();
  const views = address.name ? NAMED_VIEWS : VIEWS;
  const bar = shell(page, section);
  page.onDraw.add(() => patch(top, bar()));
  const view = (section !== null && Object.hasOwn(views, section) ? views[section] : notFound)(page, address);
  page.view = () => [page.unjournalled && unjournalled(), view()];
  scrollTo(0, 0);
  main.focus({ preventScroll: true });
}

function unjournalled() {
  const advice = "If the store loses data, check that the stop still stands.";
  return notice("warn", h("strong", "The stop is in force, but NATS could not record it. "), advice);
}

/** @param {Page} page */
function notFound(page) {
  page.title = "No such page";
  return () => heading("No such page", h("a", { href: links.fleet() }, "Go to the fleet"));
}

function enter(identity) {
  begin(identity);
  show();
}

function askForToken(why, token) {
  newPage();
  page.view = signIn(page, enter, why, token);
}

/** A link never replaces a working sign-in unasked, or anyone could have you act in their tenant. */
async function start(linked) {
  const existing = await existingToken();
  const tokens = [existing, linked !== existing && linked];
  const [kept, offered] = await Promise.all(tokens.map((token) => token && identify(token).catch((e) => e)));
  if (kept?.principal) {
    enter(kept);
    if (offered) offerSwitch(page, offered, enter);
  } else if (kept && kept.status !== 401) askForToken(kept.message, existing);
  else if (offered?.principal) enter(offered);
  else askForToken((offered || kept)?.message, offered?.status !== 401 && linked);
}

session.onEnd = askForToken;
addEventListener("hashchange", () => {
  const linked = takeLink();
  if (linked !== null) start(linked);
  else if (session.principal && !followAddress()) show();
});
listenForKeys(() => session.principal && page);
start(takeLink());
