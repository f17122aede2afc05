const whole = new Intl.NumberFormat("en");
const brief = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const precise = new Intl.NumberFormat("en", { maximumSignificantDigits: 4 });

export const count = (value) => whole.format(value);
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const compact = (value) => brief.format(value);
export const percent = (share) => `${(share * 100).toFixed(share < 0.1 ? 1 : 0)} %`;
export const words = (name) => name.replaceAll("_", " ");
export const clipped = (text, most) => (text.length > most ? `${text.slice(0, most - 1).toWellFormed()}…` : text);

export function rate(perSecond) {
  if (perSecond === null || perSecond === undefined) return "–";
  return `${compact(perSecond < 10 ? Math.round(perSecond * 10) / 10 : Math.round(perSecond))}/s`;
}

export function figure(given) {
  const value = Number(given);
  if (!Number.isFinite(value)) return String(value);
  if (value !== 0 && (Math.abs(value) >= 1e15 || Math.abs(value) < 1e-4)) return value.toExponential(2);
  return Math.abs(value) >= 1000 ? count(Math.round(value)) : precise.format(value);
}

export function bytes(size) {
  const power = Math.min(Math.floor(Math.log10(Math.max(size, 1)) / 3), 4);
  return `${Number((size / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function duration(seconds) {
  for (const [unit, size] of [["d", 86400], ["h", 3600], ["min", 60], ["s", 1]]) {
    if (seconds >= (unit === "s" ? 1 : 2 * size)) {
      return `${seconds < 10 ? seconds.toFixed(1) : count(Math.round(seconds / size))} ${unit}`;
    }
  }
  return `${Number((Math.max(seconds, 0) * 1000).toPrecision(2))} ms`;
}

/** In UTC, like every time that the engine writes. */
export const instant = (seconds) => readable(new Date(seconds * 1000).toISOString());
export const readable = (iso) => iso.replace("T", " ").replace(/(\.\d+)?Z$/, "");
