// The service's time, which the browser's clock may differ from, and ages that keep counting.

import { h } from "./dom.js";

let secondsAhead = 0; // Of the service's clock.

/** `seconds` is what the service's clock has just shown. */
export function setClock(seconds) {
  if (seconds) secondsAhead = seconds - Date.now() / 1000;
}

/** Such as "40 s", "5 min" or "2 h 10 min". */
export function duration(seconds) {
  const whole = Math.max(0, Math.floor(seconds));
  const [minutes, hours, days] = [60, 3600, 86400].map((unit) => Math.floor(whole / unit));
  if (days) return hours % 24 ? `${days} d ${hours % 24} h` : `${days} d`;
  if (hours) return minutes % 60 ? `${hours} h ${minutes % 60} min` : `${hours} h`;
  return minutes ? `${minutes} min` : `${whole} s`;
}

/** The time that has passed since `seconds` on the service's clock. */
export const since = (seconds) => h("span.age", { live: () => [duration(Date.now() / 1000 + secondsAhead - seconds)] });

export const dateAndTime = (seconds) =>
  new Date(seconds * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
