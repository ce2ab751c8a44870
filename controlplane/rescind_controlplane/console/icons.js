// Each state has a shape as well as a colour.

import { svg } from "./dom.js";

const RING = "M8 1.75a6.25 6.25 0 1 0 0 12.5a6.25 6.25 0 0 0 0-12.5";
const SHAPES = {
  play: "M5 3l8 5-8 5z",
  pause: "M5.5 3.5v9M10.5 3.5v9",
  stop: "M4 4h8v8H4z",
  check: "M3 8.5l3.2 3.2L13 4.5",
  cross: "M4 4l8 8M12 4l-8 8",
  ring: RING,
  clock: `${RING}M8 4.75V8l2.25 1.5`,
  info: `${RING}M8 7.5V11M8 5v.1`,
  question: `${RING}M6.2 6.4a1.8 1.8 0 1 1 2.6 1.6c-.5.3-.8.6-.8 1.1M8 11.3v.1`,
  barred: `${RING}M3.7 12.3l8.6-8.6`,
  alert: "M8 2l6.5 11.5h-13zM8 6.5v3M8 11.5v.1",
  diamond: "M8 2.5L13.5 8 8 13.5 2.5 8z",
  undo: "M5.5 3L2.5 6l3 3M2.5 6h7a3.5 3.5 0 0 1 0 7H6",
  edit: "M2.5 13.5l.7-3.2 7.8-7.8 2.5 2.5-7.8 7.8z",
  shield: "M8 1.8l5.2 2v4c0 3-2 5.2-5.2 6.4C4.8 13 2.8 10.8 2.8 7.8v-4z",
  save: "M8 2v8M4.5 6.5L8 10l3.5-3.5M2.5 13.5h11",
  folder: "M2 4h4.2l1.5 1.7H14V13H2z",
  search: "M7 2.5a4.5 4.5 0 1 0 0 9a4.5 4.5 0 0 0 0-9M10.5 10.5L14 14",
  theme: `${RING}v12.5M8 5h4.5M8 8h6M8 11h4.5`,
};

export const icon = (name) =>
  svg("svg.icon", { viewBox: "0 0 16 16", "aria-hidden": "true" }, svg("path", { d: SHAPES[name] }));
