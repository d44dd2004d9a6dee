// A group's log: all that the service keeps is within reach, and the text holds still while it is read.

import { h } from "./dom.js";
import { count, empty, field, section, withoutEscapes } from "./parts.js";
import { changed } from "./state.js";

const LINES_KEPT = 10_000; // As many as the service keeps.
const LINES_AT_FIRST = 500; // Drawing all of them for every new line would make the page slow.
const ALL_RANKS = "all";

/** How the open log is being read. `log` is what it shows, which lags behind while it is paused. */
let reading = {};

const box = () => document.getElementById("log");

/** Adds what the service has sent to the finished lines that are `known`. Live lines, such as bars, are replaced. */
export function extendLog(known, sent) {
  const lines = sent.map((line) => ({ ...line, text: withoutEscapes(line.text) }));
  const live = lines.filter((line) => !line.finished && line.text).sort((a, b) => a.rank - b.rank);
  return {
    finished: [...known, ...lines.filter((line) => line.finished)].slice(-LINES_KEPT),
    live: live.flatMap((line) => line.text.split("\n").map((text) => ({ ...line, text }))),
  };
}

export function logSection(group, latest) {
  if (!latest.finished.length && !latest.live.length) return section("Logs", empty("Nothing has been printed."));
  if (reading.group !== group.id || !box()) reading = { group: group.id };
  const ranks = [ALL_RANKS, ...group.ranks.map(({ rank }) => String(rank))];
  const rank = field(`log-rank-${group.id}`, "Lines of rank", { choices: ranks });
  const search = field(`log-search-${group.id}`, "Lines with", { type: "search", placeholder: "any text" });
  const filter = `${rank.value} ${search.value}`;
  if (reading.filter !== filter) reading = { group: group.id, filter };
  const paused = Boolean(reading.log) && (reading.scrolledBack || holdsSelection());
  if (!paused) reading.log = latest;

  const matches = (line) =>
    [ALL_RANKS, String(line.rank)].includes(rank.value) && line.text.toLowerCase().includes(search.value.toLowerCase());
  const matching = reading.log.finished.filter(matches);
  const shown = reading.showsAll ? matching : matching.slice(-LINES_AT_FIRST);
  const lines = [...shown, ...reading.log.live.filter(matches)];
  const content = lines.length ? lines.map(lineView) : "No line matches.";
  return section(
    "Logs",
    h("div.fields", rank.view, search.view),
    extentNote(shown.length, matching.length),
    h("pre", { id: "log", role: "log", tabindex: 0, "data-follow": !paused, onscroll: noteScroll }, content),
    paused ? pauseNote(latest) : "",
  );
}

const lineView = ({ number, finished, rank, stream, text }) =>
  h(`div.${stream}`, { key: finished ? number : undefined }, h("span.hint", `[rank ${rank}] `), text);

function extentNote(shown, matching) {
  const isFull = reading.log.finished.length === LINES_KEPT;
  return h(
    "p.hint.note",
    shown < matching ? `The last ${shown} of ${count(matching, "line")}. ` : `${count(matching, "line")}. `,
    isFull && `Only a group's last ${count(LINES_KEPT, "line")} are kept. `,
    shown < matching && h("button", { onclick: showAll }, "Show all lines"),
  );
}

function pauseNote(latest) {
  const last = reading.log.finished.at(-1)?.number ?? 0;
  const unseen = latest.finished.filter((line) => line.number > last).length;
  const news = unseen > 0 && `${count(unseen, "new line")}. `;
  return h("p.hint.note", "Paused while you read. ", news, h("button", { onclick: follow }, "Follow"));
}

function holdsSelection() {
  const selection = getSelection();
  return !selection.isCollapsed && box().contains(selection.anchorNode);
}

function noteScroll({ target }) {
  const scrolledBack = target.scrollHeight - target.scrollTop - target.clientHeight > 2;
  if (scrolledBack === Boolean(reading.scrolledBack)) return;
  reading.scrolledBack = scrolledBack;
  changed();
}

/** The earlier lines go in above, and those in view stay where they are. */
function showAll() {
  const below = box().scrollHeight - box().scrollTop;
  reading.showsAll = true;
  changed();
  box().scrollTop = box().scrollHeight - below;
}

function follow() {
  getSelection().removeAllRanges();
  reading.scrolledBack = false;
  changed();
}
