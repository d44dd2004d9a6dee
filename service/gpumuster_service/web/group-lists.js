// The list of groups, and the queue.

import { h } from "./dom.js";
import { age, stateBadges, terms, use } from "./group-facts.js";
import { colour, count, empty, groupLink, section, table } from "./parts.js";
import { state } from "./state.js";

const idOf = (group) => group.id;
const termsNote = (group) => h("div.hint", terms(group).join(" · "));

export function groupList() {
  const groups = state.groups.filter((group) => group.state !== "waiting");
  const rows = groups.map((group) => [
    [h("span.swatch", { style: colour(group.name) }), groupLink(group), " ", stateBadges(group), termsNote(group)],
    [group.owner, h("div.hint", age(group))],
    [gpusOf(group), h("div.hint", count(group.world_size, "rank"))],
    [use(group), group.preempted && h("div.warning", group.preempted)],
  ]);
  const headings = ["Name", "Owner", "GPUs", "Use"];
  return section("Groups", rows.length ? table(headings, rows, groups.map(idOf)) : empty("No groups yet."));
}

function gpusOf({ gpus, ranks, asked_for }) {
  if (!ranks.length) return asked_for; // It is starting, and its ranks have no places yet.
  return gpus.length > 8 ? count(gpus.length, "GPU") : gpus.join(", ") || "none";
}

export function queue() {
  const groups = state.groups.filter((group) => group.state === "waiting").sort((a, b) => a.place - b.place);
  const rows = groups.map((group) => [
    group.place,
    [groupLink(group), termsNote(group), h("div.hint", group.owner, " · ", age(group))],
    [h("strong", group.asked_for), h("div", group.waiting_for)],
  ]);
  const headings = ["Place", "Name", "Waiting for"];
  return section("Queue", rows.length ? table(headings, rows, groups.map(idOf)) : empty("Nobody is waiting."));
}
