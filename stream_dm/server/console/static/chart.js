import { h, svg } from "./dom.js";
import { clipped, count, figure, instant } from "./format.js";

export const COLOURS = 8;
const [HEIGHT, TOP, BOTTOM, RIGHT] = [170, 8, 22, 10];
const TIME_STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400];
const FEW_POINTS = 30;

/** Each series is {name, points: [[x, y]], dashed}. A y that is not finite leaves a gap. With `timed`, x is seconds. */
export function lineChart(series, { width, timed, label }) {
  const drawn = series.flatMap(({ points }) => points).filter(isFinitePoint);
  if (!drawn.length) return null;
  const [firstX, lastX] = extent(drawn.map(([x]) => x), 1);
  const [low, high] = extent(drawn.map(([, y]) => y), Math.abs(drawn[0][1]) / 100 || 1);
  const yStep = roundStep(high / 3 - low / 3);
  const [bottom, top] = [Math.floor(low / yStep) * yStep, Math.ceil(high / yStep) * yStep];
  if (!Number.isFinite(top - bottom)) return null;
  const levels = multiples(yStep, bottom, top).map((y) => [y, levelName(y, yStep)]);
  const left = 12 + 7 * Math.max(4, ...levels.map(([, name]) => name.length));
  const across = scale(firstX, lastX, left, width - RIGHT);
  const up = scale(bottom, top, HEIGHT - BOTTOM, TOP);

  const wanted = (lastX - firstX) / Math.max(2, (width - left) / 120);
  const xStep = timed ? timeStep(wanted) : Math.max(1, roundStep(wanted));
  const ticks = multiples(xStep, firstX, lastX).filter((x) => across(x) < width - 32);
  const tickName = (x) => (!timed ? count(x) : xStep >= 86400 ? instant(x).slice(0, 10) : instant(x).slice(11));
  const paths = series.map(({ points, dashed }, index) =>
    svg(`path.line.colour${index}`, { d: trace(points, across, up), class: dashed && "dashed" }),
  );
  return h(
    "figure",
    svg(
      "svg.chart",
      { viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": label },
      levels.map(([y, name]) => [
        svg("line.grid", { x1: left, x2: width - RIGHT, y1: up(y), y2: up(y) }),
        svg("text", { x: left - 8, y: up(y) + 4, "text-anchor": "end" }, name),
      ]),
      ticks.map((x) => svg("text", { x: across(x), y: HEIGHT - 5, "text-anchor": "middle" }, tickName(x))),
      paths.reverse(),
    ),
    h(
      "figcaption",
      series.map(({ name, points, dashed }, index) =>
        h(
          "span",
          h(`i.colour${index}`, { class: dashed && "dashed" }),
          clipped(name, 40),
          h("b", latest(points)),
        ),
      ),
    ),
  );
}

export function sparkline(values) {
  if (values.length < 2) return null;
  const [across, up] = [scale(0, values.length - 1, 0, 100), scale(0, Math.max(...values) || 1, 23, 3)];
  const line = values.map((y, x) => `${across(x)},${up(y)}`).join(" ");
  return svg(
    "svg.spark",
    { viewBox: "0 0 100 24", preserveAspectRatio: "none", "aria-hidden": true },
    svg("polygon", { points: `0,24 ${line} 100,24` }),
    svg("polyline", { points: line }),
  );
}

function latest(points) {
  const point = points.findLast(([, y]) => y !== null);
  return point ? figure(point[1]) : "–";
}

const isFinitePoint = (point) => point !== undefined && point.every(Number.isFinite);
const scale = (from, to, start, end) => (value) =>
  Math.round((start + ((value - from) / (to - from)) * (end - start)) * 10) / 10;

function trace(points, across, up) {
  const moves = points.map((point, index) => {
    if (!isFinitePoint(point)) return "";
    const [at, joined] = [`${across(point[0])},${up(point[1])}`, isFinitePoint(points[index - 1])];
    const dotted = points.length <= FEW_POINTS || !(joined || isFinitePoint(points[index + 1]));
    return `${joined ? "L" : "M"}${at}${dotted ? `m-1,0a1,1 0 1 0 2,0a1,1 0 1 0 -2,0M${at}` : ""}`;
  });
  return moves.join("");
}

function extent(values, margin) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  return high - low > Math.max(Math.abs(high) * 1e-12, 1e-300) ? [low, high] : [low && low - margin, high + margin];
}

function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * ([1, 2, 5].find((factor) => power * factor >= least) ?? 10);
}

const timeStep = (least) => TIME_STEPS.find((step) => step >= least) ?? 86400 * roundStep(least / 86400);

function multiples(step, from, to) {
  const first = Math.ceil(from / step - 1e-9);
  const length = Math.min(Math.floor(to / step + 1e-9) - first + 1, 20);
  return Array.from({ length }, (_, index) => (first + index) * step || 0);
}

function levelName(value, step) {
  const decimals = Math.max(0, -Math.floor(Math.log10(step)));
  if (decimals > 6 || step >= 1e12) return figure(value);
  return value.toLocaleString("en", { minimumFractionDigits: decimals, maximumFractionDigits: decimals });
}
