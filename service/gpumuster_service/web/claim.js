// What the forms for a group and for a job have in common: which GPUs they ask for, and on what terms.

import { h } from "./dom.js";
import { field, numberField } from "./parts.js";
import { changed, state } from "./state.js";

/**
 * `hasGpus` if the cluster has any, or can grow. It gives the `body` of the request, the usual `fields`, the `rare`
 * ones, and a note on the tiles that are `picked`.
 */
export function claim(hasGpus) {
  const chosen = [...state.selected].sort((a, b) => a - b);
  const memory = numberField("memory", "GiB for each rank", "whole GPUs");
  // The memory decides how many GPUs the ranks need, so the service takes no other count with it.
  const byMemory = hasGpus && memory.number !== undefined;
  const countsRanks = byMemory || !hasGpus;
  const amount = field("amount", countsRanks ? "How many ranks" : "How many GPUs", {
    initial: 1,
    type: "number",
    min: 1,
    required: true,
  });
  const name = field("name", "Name", { placeholder: "optional" });
  const each = field("each", "GPUs for each rank", { initial: 1, type: "number", min: 0, step: "any", required: true });
  const highest = state.me?.max_priority;
  const priority = numberField("priority", "Priority", highest ? `0, and up to ${highest}` : "0");
  const preemptible = field("preemptible", "Preemptible", { choices: ["no", "yes"] });
  const body = {
    gpus: chosen.length ? chosen : countsRanks ? undefined : Number(amount.value),
    ranks: countsRanks ? Number(amount.value) : undefined,
    name: name.value || undefined,
    gpus_per_rank: countsRanks || Number(each.value) === 1 ? undefined : Number(each.value),
    memory_per_rank: byMemory ? Math.round(memory.number * 2 ** 30) : undefined,
    priority: priority.number || undefined,
    preemptible: preemptible.value === "yes" || undefined,
  };
  return {
    body,
    fields: [(countsRanks || !chosen.length) && amount, name, !countsRanks && each],
    rare: [priority, preemptible, hasGpus && memory],
    picked: pickedNote(chosen, hasGpus),
  };
}

function pickedNote(chosen, hasGpus) {
  if (!chosen.length) return h("p.hint", hasGpus ? "Pick tiles, or give a count." : "Its ranks will have CPUs only.");
  const onclick = () => {
    state.selected.clear();
    changed();
  };
  return h("p", `GPU${chosen.length > 1 ? "s" : ""} ${chosen.join(", ")} `, h("button", { onclick }, "Clear"));
}

/** Fields that are folded away. Their values are sent even so, which is why the summary counts those that are set. */
export function folded(fields) {
  const shown = fields.filter(Boolean);
  const set = shown.filter(({ isEdited }) => isEdited).length;
  const controls = shown.map(({ view }) => view);
  const summary = h("summary", "More options", set > 0 && ` (${set} set)`);
  return { view: h("details.more", { key: "more" }, summary, h("div.fields", controls)) };
}

/** Takes the service's reply to either form. */
export function showRequested(group) {
  state.selected.clear();
  delete state.fields.name;
  // The reply may precede its event.
  if (!state.groups.some(({ id }) => id === group.id)) state.groups.push(group);
  if (group.state !== "waiting") location.hash = `#/groups/${group.id}`;
}
