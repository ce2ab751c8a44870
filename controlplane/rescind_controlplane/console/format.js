// Numbers and times. Times are in UTC, as they are in receipts and on the command line.

import { h } from "./dom.js";

/** @type {[string, number][]} */
const UNITS = [
  ["d", 86_400_000],
  ["h", 3_600_000],
  ["min", 60_000],
  ["s", 1000],
];

export const number = (n) => n.toLocaleString("en-US");
export const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
export const spaced = (name) => name.replaceAll("_", " ");
export const sentence = (name) => name.charAt(0).toUpperCase() + spaced(name.slice(1));
export const clock = (at, fine = false) => new Date(at).toISOString().slice(11, fine ? 23 : 19);

const day = (at) => new Date(at).toISOString().slice(0, 10);

export function duration(ms) {
  const [unit, size] = UNITS.find(([, size]) => ms >= size) ?? ["ms", 1];
  return `${Number((ms / size).toFixed(unit === "s" && ms < 10_000 ? 1 : 0))} ${unit}`;
}

const time = (at, words) => h("time", { datetime: at, title: `${day(at)} ${clock(at, true)} UTC` }, words);

export const moment = (at) => time(at, `${day(at) === day(Date.now()) ? "" : `${day(at)} `}${clock(at)} UTC`);

export function ago(at) {
  const past = Date.now() - new Date(at).getTime();
  return time(at, past < 60_000 ? "just now" : `${duration(past)} ago`);
}
