// A group, or the whole tenant: its size, the stops and pauses that cover it, and its receipt.

import { hasStatus, path } from "../api.js";
import { resumeGroup, stopGroup } from "../dialogs/group-stop.js";
import { h, text } from "../dom.js";
import { count, moment, number } from "../format.js";
import { misspelt, pausedNotice, stoppedNotice } from "../holds.js";
import { FENCES } from "../labels.js";
import {
  attribution,
  badge,
  button,
  card,
  empty,
  heading,
  loading,
  meter,
  muted,
  notice,
  row,
  table,
} from "../parts.js";
import { links } from "../router.js";
import { may, session } from "../session.js";
import { failedUndos } from "./failed-undos.js";
import { coversAny, GroupReceipt } from "./group-receipt.js";
import { HELD, STOPPED } from "./groups.js";

const ACTIONS = { cancel: "Stop", pause: "Pause", resume: "Resume" };

const lastStop = (fence) =>
  (fence?.cancel?.generation ?? 0) > (fence?.pause?.generation ?? 0) ? fence.cancel : fence?.pause;

/** The stop that the receipt is of: the group's own, or the tenant's if that came later. @param {Json} status */
function latestStop({ fence, tenant }) {
  const [own, above] = [fence, tenant].map(lastStop);
  return above && !(own && new Date(own.at) >= new Date(above.at)) ? above : own;
}

const endedEarlier = ({ already_ended, ended_earlier }) => already_ended + ended_earlier;

/** How many members a receipt's stop ended, or found ended, that have not been reopened. */
function stillEnded(receipt) {
  const { cause, outcomes, already_ended, reopened_since } = receipt;
  const covered = Object.values(outcomes).reduce((sum, n) => sum + n, already_ended);
  return (cause.kind === "paused" ? endedEarlier(receipt) : covered) - reopened_since;
}

/** @param {Page} page */
export function group(page, { name }) {
  const whole = !name;
  const where = whole ? "/tenant" : path`/groups/${name}`;
  const allowed = (action) => may(`${action}_${whole ? "tenant" : "group"}`);
  // A stray space would make the page pass for that of another group.
  const spelt = whole || name === name.trim() ? name : `“${name}”`;
  page.title = spelt ?? "Whole tenant";
  /** @type {Json} */
  let status;
  /** @type {string | null} */
  let refusal = null;
  /** @type {Json | null} */
  let spelling = null;

  const refresh = page.watch(async () => {
    try {
      status = await page.get(where);
      if (!whole && !status.intents) spelling ??= await page.get("/name-check", { group: name });
    } catch (error) {
      if (!hasStatus(error, 422)) throw error;
      refusal = error.message;
    }
  }, 700);

  const stop = () => status && latestStop(status);
  const own = () => stop() === lastStop(status?.fence);
  // The reconciler's progress with the tenant's stop is not known by group.
  const reached = () => !own() || status?.reached >= status?.intents;
  const receipt = new GroupReceipt(page, { where, name, stop, reached });
  const undos = failedUndos(page, name);

  /** If not, a stop was probably meant for another group, and must not look as if it had worked. */
  const populated = () => whole || status.intents > 0 || receipt.current?.archived > 0;

  function unmatched() {
    if (!status || populated()) return null;
    return notice("warn", spelling?.warning ? misspelt(spelling) : "No intent is in this group.");
  }

  const target = {
    where,
    whole,
    subject: () => (whole ? "the whole tenant" : ["the group ", text(spelt)]),
    status: () => status,
    unmatched,
    onDone: refresh,
  };

  function actions() {
    const stopper = (action, kind, shape, key) =>
      allowed(action) &&
      button(`${ACTIONS[action]}…`, () => stopGroup(page, target, action), {
        kind,
        shape,
        "aria-keyshortcuts": key,
      });
    const lift = () => resumeGroup(page, target);
    const resumer = allowed("resume") && button("Resume…", lift, { shape: "play", off: page.whyDisabled });
    return [
      status?.fence.paused ? resumer : stopper("pause", null, "pause", "p"),
      stopper("cancel", "danger", "stop", "s"),
    ];
  }

  /** The receipt, if it is of this fence's cancel. */
  const receiptOf = (fence) => (fence?.cancel && stop() === fence.cancel ? receipt.current : undefined);

  /** Whether the tenant's cancel may have covered an intent here. A later stop finds those already ended. */
  function withTenant() {
    const { current } = receipt;
    return current && (receiptOf(status.tenant) ? coversAny(current) : endedEarlier(current) > 0);
  }

  /** No intent here has been able to work since the stop that the receipt is of. */
  function allEnded() {
    const { current } = receipt;
    return current && !current.observed && stillEnded(current) >= status.intents;
  }

  function stopped(fence) {
    const counted = receiptOf(fence);
    if (fence === status.tenant && receipt.current !== undefined && !withTenant()) return null;
    const later = Object.entries({ created: counted?.created_since, reopened: counted?.reopened_since })
      .filter(([, n]) => n)
      .map(([how, n]) => `${count(n, "intent")} ${how}`);
    const then = `That stopped any intent that was in ${fence === status.tenant ? "this group" : "it"} then`;
    const since = later.length
      ? h("strong", `It does not stop the ${later.join(" and ")} since.`)
      : "It does not stop one that is created or reopened later.";
    return stoppedNotice(fence, then, ", unless observe-only. ", since);
  }

  function badges() {
    const { fence, tenant } = status;
    const stopped = allEnded() && (fence.cancel ? "own" : receiptOf(tenant) ? "tenant" : "ended");
    return [
      stopped && populated() && badge(STOPPED, stopped),
      [fence, tenant].map((each) => each?.paused && badge(HELD, each.selector.kind)),
    ];
  }

  function progress() {
    const { reached, intents } = status;
    const readNow = () => {
      receipt.wanted = true;
      page.draw();
    };
    return card(
      "Progress",
      h("span.muted", { role: "status" }, `${number(reached)} of ${count(intents, "intent")} reached`),
      h(
        "div.body",
        h("p", h("strong", FENCES[stop().kind]), attribution(stop())),
        meter("Reached", reached, intents),
        reached < intents && [
          h(
            "p.muted",
            "All were fenced at once, unless observe-only. Reaching one records the stop in its history and checks its work.",
          ),
          !receipt.current && !receipt.wanted && h("p", button("Read the receipt now", readNow)),
        ],
      ),
    );
  }

  function aboutReceipt() {
    const { fence, tenant } = status;
    const source = !own() && [
      "This is the group's part in the whole tenant's ",
      FENCES[stop().kind].toLowerCase(),
      attribution(stop()),
      ". ",
    ];
    if (stop().kind !== "paused" || (own() ? fence : tenant).paused) return source;
    const other = fence.paused ? "this group" : tenant?.paused && "the whole tenant";
    const ended = receipt.current && stillEnded(receipt.current);
    const except = ended ? `, but not in the ${count(ended, "intent")} that had already ended` : "";
    const work = allEnded()
      ? "Every intent here had already ended, and none has been reopened"
      : `Work may have gone on since${except}`;
    const since = other ? `, but ${other} is still paused.` : `. ${work}.`;
    return [source, "This pause has been lifted", since];
  }

  function body() {
    if (refusal) return notice("bad", text(refusal));
    if (!status) return loading();
    const fences = [status.fence, status.tenant].filter(Boolean);
    const reading = stop() && receipt.current === undefined && (reached() || receipt.wanted);
    const never = whole
      ? "It has never been stopped or paused."
      : "The group itself has never been stopped or paused.";
    return [
      undos(),
      unmatched(),
      fences.map(pausedNotice),
      populated() && fences.map(stopped),
      stop() && own() && status.intents > 0 && progress(),
      reading && loading("Counting the members' outcomes…"),
      stop() && receipt.view(aboutReceipt()),
      card("Changes", null, status.history.length ? changes(status.history) : empty(never)),
    ];
  }

  return () => [
    heading(
      whole ? ["Whole tenant ", muted(text(session.principal?.tenant))] : [muted("Group "), text(spelt)],
      status && [badges(), h("a", { href: links.fleet({ group: name }) }, count(status.intents, "intent"))],
      !refusal && actions(),
    ),
    body(),
  ];
}

function changes(history) {
  const line = ({ generation, action, actor, reason, at }) =>
    row(generation, ACTIONS[action] ?? action, text(actor), h("span.clamp", text(reason)), moment(at));
  return table(["Change", "By", "Reason", "At"], history.toReversed().map(line), "stacked");
}
