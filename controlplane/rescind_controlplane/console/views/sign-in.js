// Signing in with a token.

import { messageOf } from "../api.js";
import { Dialog } from "../dialog.js";
import { h, text } from "../dom.js";
import { button, facts, field, input, notice } from "../parts.js";
import { identify, STAY_DAYS, session } from "../session.js";
import { brand, identity } from "../shell.js";

/**
 * `untried` is a token that could not be checked, which is offered again.
 * @param {Page} page
 */
export function signIn(page, enter, why, untried) {
  page.title = "Sign in";
  let busy = false;

  async function onsubmit({ target }) {
    busy = true;
    page.draw();
    try {
      const { token, stay } = target.elements;
      enter({ ...(await identify(token.value.trim() || untried || "")), stay: stay.checked });
    } catch (error) {
      why = messageOf(error);
    }
    busy = false;
    page.draw();
  }

  queueMicrotask(() => page.root.querySelector("input")?.focus());
  return () =>
    h(
      "form.sign-in",
      { onsubmit },
      brand(),
      h("h1", "Sign in"),
      location.hash.startsWith("#/inbox?") && h("p", "Sign in to see what the link is about."),
      why && notice("bad", h("strong", "Not signed in: "), text(why)),
      field("Token", input("token", { type: "password", required: !untried }), untried && "empty to retry"),
      h(
        "label.choice",
        input("stay", { type: "checkbox" }),
        `Stay signed in on this device for ${STAY_DAYS} days`,
      ),
      button("Sign in", null, { type: "submit", kind: "primary", off: busy }),
      h(
        "p.muted",
        h("code", "rescind dev"),
        " prints a link that signs you in, and an admin can make you a token. ",
        "Unless you stay signed in, it is kept until you close the tab. Signing out ends it in every tab.",
      ),
    );
}

/**
 * `offered` is the identity in a sign-in link, or why it has none.
 * @param {Page} page
 */
export function offerSwitch(page, offered, enter) {
  const current = ["Now", identity(session.principal)];
  const refused = () => ({
    title: "The link did not sign you in",
    body: [notice("bad", text(offered.message)), facts([current])],
  });
  const accepted = () => ({
    title: "Switch sign-in?",
    body: [
      h("p", "This link carries another token. Switch only if you trust where it came from."),
      facts([current, ["The link", identity(offered.principal)]]),
    ],
    dismiss: "Stay as I am",
    confirm: { label: "Switch", act: () => enter(offered) },
  });
  new Dialog(page).show(offered.principal ? accepted : refused);
}
