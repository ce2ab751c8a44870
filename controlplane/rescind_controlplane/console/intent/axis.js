// A time axis, in percent. Long idle gaps are folded, or an hour's wait would squeeze a stop into one pixel.

import { clock, duration } from "../format.js";

const [LEFT, RIGHT] = [2, 95];
const FOLD = 7;
const FOLDS = 4;
const SHORTEST_GAP = 5000;
const TICK_SPACING = 17;
const STEPS = [
  1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 3e4, 6e4, 12e4, 3e5, 6e5, 18e5, 36e5, 108e5, 216e5,
  864e5,
];

/** Gives {x, ticks, folds} for an axis that has all these times on it. */
export function axis(times, { folding }) {
  const sorted = [...new Set(times)].sort((a, b) => a - b);
  const folds = folding ? longGaps(sorted) : [];
  const [first, last] = [sorted[0], sorted.at(-1)];
  const unfolded = Math.max(last - first - folds.reduce((sum, { length }) => sum + length, 0), 1);
  const scale = (RIGHT - LEFT - FOLD * folds.length) / unfolded;

  function x(at) {
    const folded = ({ from, length }) => Math.min(Math.max(at - from, 0), length) * (FOLD / length - scale);
    const place = LEFT + (at - first) * scale + folds.reduce((sum, fold) => sum + folded(fold), 0);
    return Math.min(Math.max(place, 0), 100);
  }

  const least = TICK_SPACING / scale;
  const step = STEPS.find((it) => it >= least) ?? Math.ceil(least / 864e5) * 864e5;
  const label = (at) =>
    step >= 216e5 ? new Date(at).toISOString().slice(5, 16).replace("T", " ") : clock(at, step < 1000);
  const edges = [first, ...folds.flatMap(({ from, length }) => [from, from + length]), last];
  const ticks = [];
  for (let n = 0; n < edges.length; n += 2) {
    const round = Math.ceil(edges[n] / step) * step;
    for (let at = round > edges[n + 1] ? edges[n] : round; at <= edges[n + 1]; at += step) {
      if (x(at) - (ticks.at(-1)?.x ?? -100) >= TICK_SPACING - 1) ticks.push({ x: x(at), label: label(at) });
    }
  }
  return {
    x,
    ticks,
    folds: folds.map(({ from, length }) => ({ x: x(from), width: FOLD, label: duration(length) })),
  };
}

/** The longest gaps, for as long as each takes up a good part of what is left. */
function longGaps(sorted) {
  const gaps = sorted.slice(1).map((at, n) => ({ from: sorted[n], length: at - sorted[n] }));
  const folds = [];
  let left = sorted.at(-1) - sorted[0];
  for (const gap of gaps.sort((a, b) => b.length - a.length).slice(0, FOLDS)) {
    if (gap.length < SHORTEST_GAP || gap.length < left / 3) break;
    folds.push(gap);
    left -= gap.length;
  }
  return folds.sort((a, b) => a.from - b.from);
}
