// A group, or the whole tenant: its size, the progress of its latest stop, and then its receipt.

import { get, hasStatus, path } from "../api.js";
import { stopGroup } from "../dialogs/group-stop.js";
import { resume } from "../dialogs/resume.js";
import { h, text } from "../dom.js";
import { clock, count, moment, number } from "../format.js";
import { receiptSummary } from "../intent/receipt.js";
import { FENCES, OUTCOMES, OUTCOMES_ON_RECORD } from "../labels.js";
import {
  attribution,
  badge,
  button,
  card,
  empty,
  heading,
  intentLink,
  loading,
  meter,
  muted,
  notice,
  row,
  table,
} from "../parts.js";
import { links } from "../router.js";
import { may, session } from "../session.js";
import { HELD } from "./groups.js";

const ACTIONS = { cancel: "Stop", pause: "Pause", resume: "Resume" };
// A receipt reads every member. The next waits this many times as long as the last took.
const WAIT_FACTOR = 4;
const RECEIPT_TIMEOUT = 900_000;

const lastStop = ({ cancel, pause }) =>
  (cancel?.generation ?? 0) > (pause?.generation ?? 0) ? cancel : pause;

/** @param {Page} page */
export function group(page, { name }) {
  const whole = !name;
  const where = whole ? "/tenant" : path`/groups/${name}`;
  const allowed = (action) => may(`${action}_${whole ? "tenant" : "group"}`);
  page.title = name ?? "Whole tenant";
  /** @type {Json | null} */
  let status = null;
  /** @type {string | null} */
  let refusal = null;
  /** @type {{receipt: Json, at: number, next: number} | null} */
  let reading = null;
  let wanted = false;

  const refresh = page.watch(async () => {
    try {
      status = await page.get(where);
    } catch (error) {
      if (!hasStatus(error, 422)) throw error;
      refusal = error.message;
    }
  }, 700);

  const stop = () => status && lastStop(status.fence);
  const receipt = () => (reading?.receipt.cause.generation === stop()?.generation ? reading?.receipt : null);

  async function readReceipt() {
    const due =
      reading && receipt() ? Date.now() > reading.next : status && stop() && status.reached >= status.intents;
    if (!due && !wanted) return;
    const at = Date.now();
    const read = await get(`${where}/receipt`, {}, { signal: page.signal, timeout: RECEIPT_TIMEOUT });
    reading = { receipt: read, at, next: Date.now() + WAIT_FACTOR * (Date.now() - at) };
    wanted = false;
  }
  page.watch(readReceipt, 700, { overdue: 0 });

  const target = {
    where,
    whole,
    subject: () => (whole ? "the whole tenant" : ["the group ", text(name)]),
    size: () => status?.intents,
    onDone: refresh,
  };

  function lift() {
    const hold = status?.fence.pause;
    const stillThere = () => status?.fence.paused && status.fence.pause.generation === hold.generation;
    resume(page, {
      hold,
      where: `${where}/resume`,
      body: { pause: hold.generation },
      stillThere,
      onDone: refresh,
    });
  }

  function actions() {
    const stopper = (action, kind, shape, key) =>
      allowed(action) &&
      button(`${ACTIONS[action]}…`, () => stopGroup(page, target, action), {
        kind,
        shape,
        "aria-keyshortcuts": key,
      });
    const resumer = allowed("resume") && button("Resume…", lift, { shape: "play", off: page.whyDisabled });
    return [
      status?.fence.paused ? resumer : stopper("pause", null, "pause", "p"),
      stopper("cancel", "danger", "stop", "s"),
    ];
  }

  /** @param {Json} status */
  function progress({ reached, intents }) {
    const readNow = () => {
      wanted = true;
      page.draw();
    };
    const waiting = reached < intents && !wanted;
    return card(
      "Progress",
      h("span.muted", { role: "status" }, `${number(reached)} of ${count(intents, "intent")} reached`),
      h(
        "div.body",
        h("p", h("strong", FENCES[stop().kind]), attribution(stop())),
        meter("Reached", reached, intents),
        h(
          "p.muted",
          "All were fenced at once, unless observe-only. Reaching one records the stop in its history and checks its work.",
        ),
        !receipt() &&
          (waiting
            ? h("p", button("Read the receipt now", readNow))
            : loading("Reading every member's receipt…")),
      ),
    );
  }

  function body() {
    if (refusal) return notice("bad", text(refusal));
    if (!status) return loading();
    return [
      !status.intents && !whole && notice("warn", "No intent is in this group. Check its spelling."),
      stop() && progress(status),
      reading && receipt() && receiptCard(reading, status.fence),
      card(
        "Changes",
        null,
        status.history.length ? changes(status.history) : empty("It has never been stopped or paused."),
      ),
    ];
  }

  return () => [
    heading(
      whole ? ["Whole tenant ", muted(text(session.principal?.tenant))] : [muted("Group "), text(name)],
      status && [
        status.fence.paused && badge(HELD, whole ? "tenant" : "group"),
        h("a", { href: links.fleet({ group: name }) }, count(status.intents, "intent")),
      ],
      !refusal && actions(),
    ),
    body(),
  ];
}

function receiptCard({ receipt, at }, { paused }) {
  const ended = receipt.cause.kind === "cancelled";
  const names = receipt.incomplete ? OUTCOMES_ON_RECORD : OUTCOMES;
  const outcomes = Object.keys(OUTCOMES).filter((outcome) => receipt.outcomes[outcome]);
  const tally = (outcome) =>
    h("span", badge(names, outcome), ` ${count(receipt.outcomes[outcome], "intent")}`);
  const notable = receipt.notable.map(([id, outcome]) => row(id, intentLink(id), badge(names, outcome)));
  return card(
    "Receipt",
    muted(`As of ${clock(at)} UTC`),
    !ended &&
      !paused &&
      h("div.body", notice("plain", "This pause has been lifted. Work may have gone on since.")),
    // Never final: a member may have been reopened or have joined since, and this receipt would not say.
    receiptSummary({ fenced: !receipt.observed, ...receipt }, false),
    outcomes.length > 0 && h("div.tally", outcomes.map(tally)),
    notable.length > 0 && table(["Where something did or may have happened (up to 100)", "Outcome"], notable),
  );
}

function changes(history) {
  const line = ({ generation, action, actor, reason, at }) =>
    row(generation, ACTIONS[action] ?? action, text(actor), h("span.clamp", text(reason)), moment(at));
  return table(["Change", "By", "Reason", "At"], history.toReversed().map(line));
}
