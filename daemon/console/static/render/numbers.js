// Numbers, sizes and times, as people read and write them.

export const count = (value, digits = 0) => value.toLocaleString("en", { maximumFractionDigits: digits });
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (share, digits = 0) => `${count(100 * share, digits)}%`;
export const bytes = (size) => (size >= 10 * 2 ** 30 ? `${count(size / 2 ** 30, 1)} GiB` : `${count(size / 2 ** 20, size < 2 ** 20 ? 2 : 0)} MiB`);

/** A moment, with its date unless that is today's. */
export function moment(milliseconds) {
  const date = new Date(milliseconds);
  return date.toDateString() === new Date().toDateString() ? date.toLocaleTimeString() : date.toLocaleString();
}

/** A number of tokens, written as 16384, 16,384 or 16k. A k is 1,024, as in "a 128k context". NaN if it is none. */
export function parseTokens(text) {
  const [, digits, unit] = /^(\d+(?:\.\d+)?)\s*([km]?)$/i.exec(text.trim().replace(/(?<=\d)[,_\s](?=\d{3}(?!\d))/g, "")) ?? [];
  const tokens = Number(digits) * { "": 1, k: 2 ** 10, m: 2 ** 20 }[unit?.toLowerCase()];
  if (unit) return Math.round(tokens);
  return /^\d+$/.test(digits) ? tokens : NaN;
}
