// A group's runs, newest first.

import { h } from "./dom.js";
import { badge, count, empty, section, trace } from "./parts.js";
import { changed } from "./state.js";

const RUNS_AT_FIRST = 20;

let showsAllOf = null; // The id of a group.

export function runsSection(group, runs) {
  if (!runs.length) return section("Runs", empty("Nothing has run yet."));
  const shown = showsAllOf === group.id ? runs : runs.slice(-RUNS_AT_FIRST);
  const showAll = () => {
    showsAllOf = group.id;
    changed();
  };
  const item = ({ id, name, state, error }) =>
    h("li", { key: id }, badge(state), " ", name, error && trace(error.detail, "error"));
  const extent = `The last ${shown.length} of ${count(runs.length, "run")}. `;
  return section(
    "Runs",
    h("ul.runs", shown.toReversed().map(item)),
    shown.length < runs.length && h("p.hint.note", extent, h("button", { onclick: showAll }, "Show all runs")),
  );
}
