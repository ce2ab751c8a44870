// Runs, operations and fences on one time axis. Each lane also says in words what it shows.

import { parameter } from "../address.js";
import { h, svg, text } from "../dom.js";
import { duration, number, sentence, spaced } from "../format.js";
import { OPERATIONS, rewordCancelled } from "../labels.js";
import { card, code, empty, loading, muted, select } from "../parts.js";
import { axis } from "./axis.js";
import { lanesOf, mostRelevant } from "./lanes.js";

const LANES = 24;
const FENCES = 12;
// In pixels; views.css gives the labels the same.
const [HEAD, ROW, FOOT] = [28, 28, 24];
const ZOOMS = [[0, "Whole span"], ...[10_000, 1000, 100].map((ms) => [ms, `Fence ± ${duration(ms)}`])];

const percent = (x) => `${x.toFixed(2)}%`;
const at = (x, y, ...shapes) => svg("svg.point", { x: percent(x), y }, shapes);
const straddles = (lane) => lane.kind === "operation" && lane.crossed;

/** @param {Page} page @param {IntentModel} model */
export function timeline(page, model) {
  const chosen = parameter("zoom", page.draw);
  const onchange = ({ target }) => {
    chosen.write(Number(target.value) ? [target.value] : [], true);
    page.draw();
  };

  return () => {
    const events = model.history.shown;
    if (!events.length) return card("Timeline", null, loading());
    const last = events[events.length - 1].sequence;
    const all = lanesOf(events);
    const whole = events[0].sequence <= model.history.first && last >= model.history.sequence;
    if (!all.lanes.length) {
      const where = whole ? (model.lostData ? "on record" : "yet") : "in this part of the history";
      return card("Timeline", null, empty(`No run or operation ${where}.`));
    }
    const lanes = mostRelevant(all.lanes, LANES);
    const focus = all.fences.find(({ epoch }) => epoch === model.receipt?.cause.epoch) ?? all.fences.at(-1);
    const zoom = ZOOMS.map(([ms]) => Number(ms)).find((ms) => String(ms) === chosen.read()[0]) ?? 0;
    const near = zoom && focus ? [focus.at - zoom, focus.at + zoom] : null;
    const inView = (fence) => !near || (fence.at >= near[0] && fence.at <= near[1]);
    const fences = all.fences.filter(
      (it, n) => inView(it) && (it === focus || n >= all.fences.length - FENCES),
    );
    const points = [...fences, ...lanes.flatMap((it) => [it.start, it.end, it.learned])].filter(Boolean);
    const times = near ?? (points.length ? points.map((point) => point.at) : [Date.parse(events[0].at)]);

    // Later turns are not behind the fence of an earlier one, and observe-only work is behind none.
    const held = model.loaded.holds.some((hold) => hold.epoch === focus?.epoch && !hold.idle);
    const shaded = !focus?.unfenced && (held || !model.conversation);

    const partial = [
      lanes.length < all.lanes.length && `${lanes.length} of ${number(all.lanes.length)} lanes`,
      !whole && `events ${number(events[0].sequence)} to ${number(last)}`,
    ].filter(Boolean);
    return card(
      "Timeline",
      [muted(partial.join(", ")), focus && select({ "aria-label": "Zoom", onchange }, ZOOMS, zoom)],
      h(
        "div.scroll",
        { tabindex: 0, role: "group", "aria-label": "Lanes" },
        h(
          "div.timeline",
          h(
            "ol.names",
            { "aria-hidden": "true" },
            lanes.map((lane) => h("li", name(lane))),
          ),
          plot(lanes, fences, focus, shaded, axis(times, { folding: !near })),
          h("ol.notes", lanes.map(note)),
        ),
      ),
      legend(),
    );
  };
}

function name({ kind, name, id, attempt }) {
  const short = /^[0-9a-f]{16,}$/.test(id) ? id.slice(0, 6) : id;
  const label = h("span.kind", kind === "run" ? "run" : "op");
  return h("span.clamp", label, text(name), " ", muted(code(short), attempt > 1 && ` #${attempt}`));
}

function note(lane) {
  const words = { run: runNote, operation: operationNote, refusal: refusalNote }[lane.kind](lane);
  const attributes = { class: straddles(lane) && "straddles", title: words };
  return h("li", attributes, h("span.unshown", name(lane), ": "), h("span.clamp", words));
}

const refusalNote = ({ state }) => `Refused at the gate: ${rewordCancelled(spaced(state ?? ""))}`;

function runNote({ crossed, learned, end, state }) {
  const since = (point) => `+${duration(Math.max(point.at - crossed.at, 0))}`;
  const ending = end ? spaced(state) : state === "blocked" ? "will not stop" : "running";
  if (!crossed) return sentence(ending);
  const heard = learned
    ? `Learned ${since(learned)} by ${learned.via}`
    : end
      ? "No report of learning"
      : "Not yet heard from";
  return `${heard}; ${ending}${end ? ` ${since(end)}` : ""}`;
}

function operationNote({ crossed, end, state, waived }) {
  const [words] = OPERATIONS[state] ?? [state];
  if (!crossed) return waived ? `${words}; ${waived}` : words;
  const when = end ? ` +${duration(Math.max(end.at - crossed.at, 0))}` : "";
  return `Straddles the fence: ${words.toLowerCase()}${when}`;
}

function plot(lanes, fences, focus, shaded, { x, ticks, folds }) {
  const bottom = HEAD + ROW * lanes.length;
  const upright = (tag, place, y1) => svg(tag, { x1: percent(place), x2: percent(place), y1, y2: bottom });
  const band = (tag, from, width) =>
    svg(tag, { x: percent(from), width: percent(width), y: HEAD, height: bottom - HEAD });
  const anchor = (place, room) => (place < room ? "start" : place > 100 - room ? "end" : "middle");
  const label = (tag, place, y, words) =>
    svg(tag, { x: percent(place), y, "text-anchor": anchor(place, Math.max(8, words.length * 0.7)) }, words);

  // Where fences crowd together, the one whose receipt is shown keeps its label.
  const labelled = [];
  for (const fence of fences.toSorted((a, b) => Number(b === focus) - Number(a === focus))) {
    if (labelled.every((other) => Math.abs(x(other.at) - x(fence.at)) > 13 + fence.name.length / 2))
      labelled.push(fence);
  }
  return svg(
    "svg.plot",
    { height: bottom + FOOT, role: "img", "aria-label": "Runs, operations and fences over time" },
    fences.includes(focus) && shaded && band("rect.fenced", x(focus.at), 100 - x(focus.at)),
    ticks.map((tick) => [upright("line.tick", tick.x, HEAD), label("text", tick.x, bottom + 16, tick.label)]),
    lanes.map((lane, n) => bar(lane, HEAD + ROW * (n + 0.5), x)),
    folds.map((fold) => [
      band("rect.fold", fold.x + 1.5, fold.width - 3),
      label("text", fold.x + fold.width / 2, HEAD - 3, fold.label),
    ]),
    fences.map((fence) =>
      upright(fence === focus ? "line.fence.focus" : "line.fence", x(fence.at), HEAD - 10),
    ),
    labelled.map((it) => label("text.fence-name", x(it.at), 13, `${it.name}${it.scope ? " (scoped)" : ""}`)),
  );
}

const MARKS = {
  learned: "M0-5.5l5.5 10h-11z",
  landed: "M0-6.5l6.5 6.5-6.5 6.5-6.5-6.5z",
  nothing: "M-4-4l8 8M4-4l-8 8",
  open: "M1-5l6 5-6 5",
};
const mark = (kind) => svg("path.mark", { class: kind, d: MARKS[kind] });

function bar(lane, y, x) {
  const { kind, start, end, learned, crossed, state } = lane;
  const [from, to] = [start ? x(start.at) : 0, end ? x(end.at) : 98];
  const stroke = (tag, a, b) => svg(tag, { x1: percent(a), x2: percent(Math.max(b, a + 0.3)), y1: y, y2: y });
  const tone = kind === "operation" ? (OPERATIONS[state]?.[1] ?? "plain") : kind === "run" ? "info" : "plain";
  const cut = crossed ? Math.min(x(crossed.at), to) : to;
  const ending = !end ? "open" : kind === "run" ? null : tone === "effect" ? "landed" : "nothing";
  return svg(
    "g.lane",
    { key: lane.key, class: `${kind} ${tone}` },
    straddles(lane) && svg("rect.straddle", { width: "100%", y: y - ROW / 2, height: ROW }),
    stroke("line.rule", 0, 100),
    kind !== "refusal" && stroke("line.span", from, cut),
    crossed && stroke("line.span.late", cut, to),
    learned && at(x(learned.at), y, mark("learned")),
    ending && at(to, y, mark(ending)),
  );
}

function legend() {
  const sample = (tone, shape) => svg("svg.sample", { viewBox: "-10 -8 20 16", class: tone }, shape);
  const line = (tag) => svg(tag, { x1: -10, x2: 10 });
  const entries = [
    [sample("plain", svg("line.fence.focus", { y1: -8, y2: 8 })), "fence"],
    [sample("info", line("line.span")), "before it"],
    [sample("info", line("line.span.late")), "still open after it"],
    [sample("info", mark("learned")), "run learned of it"],
    [sample("effect", mark("landed")), "found to have taken effect"],
    [sample("plain", mark("nothing")), "no effect seen"],
    [sample("plain", mark("open")), "not ended"],
  ];
  return h(
    "footer.legend",
    { "aria-hidden": "true" },
    entries.map((entry) => h("span", entry)),
  );
}
