// A query's rows as a table and a chart. Values come from `parseExactly`.

import { COLOURS, lineChart } from "./chart.js";
import { choice, h, nullable, table } from "./dom.js";
import { clipped } from "./format.js";

const LONGEST_CELL = 2000;
const NUMBER = /^(U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|DOUBLE|FLOAT|REAL|DECIMAL(\(.*\))?)$/i;
const TIME = /^TIMESTAMP[\w ]*$/i;
const CATEGORY = /^(TEXT|VARCHAR|BOOLEAN|U?(TINY|SMALL|BIG)?INT(EGER)?)$/i;
// These number or name a row, and make a dull chart.
const IDENTIFIER = /^_|(^|_)id$|^window_/i;

const text = (value) => (value === null || typeof value === "string" ? value : JSON.stringify(value));
const ofType = (columns, type) => [...columns.keys()].filter((index) => type.test(columns[index].type));

export function resultTable(columns, rows) {
  const headings = columns.map(({ name, type }) => [name, h("span.type", type)]);
  const cell = (value) => nullable(value === null ? null : clipped(text(value), LONGEST_CELL));
  return table(headings, rows.map((row) => row.map(cell)), ofType(columns, NUMBER));
}

/** The columns that a chart starts with, by index; -1 for none. */
export function firstAxes(columns) {
  const [numbers, times] = [ofType(columns, NUMBER), ofType(columns, TIME)];
  const windowed = times.find((index) => columns[index].name.startsWith("window_"));
  return {
    y: numbers.find((index) => !IDENTIFIER.test(columns[index].name)) ?? numbers[0] ?? -1,
    x: windowed ?? times[0] ?? -1,
    by: windowed === undefined ? -1 : (ofType(columns, /^(TEXT|VARCHAR)$/i)[0] ?? -1),
  };
}

/** `rows` are the newest of `received`, oldest first. */
export function resultChart(columns, rows, received, axes, width) {
  if (axes.y < 0 || !rows.length) return null;
  const lines = new Map();
  rows.forEach((row, index) => {
    const name = axes.by < 0 ? columns[axes.y].name : (text(row[axes.by]) ?? "NULL");
    const x = axes.x < 0 ? received - rows.length + index + 1 : Date.parse(row[axes.x]) / 1000;
    if (!lines.has(name)) lines.set(name, []);
    if (Number.isFinite(x)) lines.get(name).push([x, row[axes.y] === null ? null : Number(text(row[axes.y]))]);
  });
  const series = [...lines.keys()]
    .sort()
    .slice(0, COLOURS)
    .map((name) => ({ name, points: lines.get(name).sort(([a], [b]) => a - b) }));
  const picker = (label, axis, type, ...others) => {
    const options = ofType(columns, type).map((index) => [index, columns[index].name]);
    return choice(label, { "data-axis": axis }, [...others.map((other) => [-1, other]), ...options], axes[axis]);
  };
  return [
    h(
      "div.controls",
      picker("Draw", "y", NUMBER),
      picker("over", "x", TIME, "row number"),
      picker("by", "by", CATEGORY, "nothing"),
      lines.size > COLOURS && h("span.quiet", `the first ${COLOURS} of ${lines.size} lines`),
    ),
    lineChart(series, { width, timed: axes.x >= 0, label: `Chart of ${columns[axes.y].name}` }),
  ];
}
