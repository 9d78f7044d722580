// Writes numbers, sizes and times for people.

const whole = new Intl.NumberFormat("en");
const rounded = new Intl.NumberFormat("en", {
  maximumSignificantDigits: 3,
  maximumFractionDigits: 0,
  roundingPriority: "morePrecision",
});
const clockFormat = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });
const dateFormat = new Intl.DateTimeFormat("en", {
  dateStyle: "medium",
  timeStyle: "medium",
  hourCycle: "h23",
});
const SIZE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

export const MIB = 1 << 20;

export const count = (value) => whole.format(value);

export const counted = (value, one, many = `${one}s`) =>
  `${count(value)} ${value === 1 ? one : many}`;

export function number(value) {
  const size = Math.abs(value);
  return size >= 1e9 || (size && size < 1e-4) ? value.toExponential(2) : rounded.format(value);
}

export function bytes(value) {
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), SIZE_UNITS.length - 1);
  return `${number(value / 1024 ** power)} ${SIZE_UNITS[power]}`;
}

export function duration(milliseconds) {
  const seconds = milliseconds / 1000;
  if (seconds < 1) return `${Math.round(milliseconds)} ms`;
  return seconds < 60 ? `${seconds.toFixed(1)} s` : roughly(seconds);
}

function roughly(seconds) {
  if (seconds < 60) return `${Math.floor(seconds)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min`;
  return seconds < 172_800
    ? `${Math.floor(seconds / 3600)} h`
    : `${Math.floor(seconds / 86_400)} d`;
}

export function relative(time) {
  const seconds = (Date.now() - new Date(time)) / 1000;
  if (Math.abs(seconds) < 60) return seconds < -5 ? "in under a minute" : "just now";
  return seconds > 0 ? `${roughly(seconds)} ago` : `in ${roughly(-seconds)}`;
}

export const clock = (time) => clockFormat.format(new Date(time));

export const dateAndTime = (time) => dateFormat.format(new Date(time));

export const shortId = (id) => id.slice(0, 8);
