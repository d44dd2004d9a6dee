// The first view: the nodes, the groups, the queue, and the form that asks for GPUs.

import { h } from "./dom.js";
import { endedList } from "./ended.js";
import { groupList, queue } from "./group-lists.js";
import { newGroupForm } from "./new-group.js";
import { newJobForm } from "./new-job.js";
import { canBePicked, nodeCards } from "./nodes.js";
import { count, empty, field } from "./parts.js";
import { changed, state } from "./state.js";

const MANY_NODES = 12;

let asksForJob = false;

export function clusterView() {
  const { nodes } = state.topology;
  const gpus = nodes.flatMap((node) => node.gpus);
  const usable = nodes.flatMap((node) => node.gpus.filter((gpu) => canBePicked(node, gpu)));
  // A GPU may have been drained or lost since it was picked.
  state.selected = new Set(usable.map((gpu) => gpu.id).filter((id) => state.selected.has(id)));
  const many = nodes.length > MANY_NODES;
  const lists = [groupList(), queue()];
  return [
    h("h1", `${count(gpus.length, "GPU")} on ${count(nodes.length, "node")}`),
    h("p.hint", summary(gpus, usable)),
    h(
      "div.columns",
      h("div.stack", many ? filteredNodes(nodes) : [allNodes(nodes), lists]),
      h("div.stack", requestSection(gpus.length > 0 || state.about.autoscale), many && lists, endedList()),
    ),
  ];
}

function summary(gpus, usable) {
  const free = usable.filter((gpu) => gpu.free === 1).length;
  const others = {
    "out of service": gpus.length - usable.length,
    simulated: gpus.filter((gpu) => gpu.simulated).length,
  };
  const counts = [["free", free], ...Object.entries(others).filter(([, number]) => number)];
  return counts.map(([word, number]) => `${number.toLocaleString("en")} ${word}`).join(", ");
}

function allNodes(nodes) {
  const hasGpus = nodes.some((node) => node.gpus.length || node.fault) || state.about.autoscale;
  const advice = [
    "There are no GPUs here. To try gpumuster without any: ",
    h("code", "gpumuster serve --simulate 2x4"),
  ];
  return [hasGpus ? "" : empty(advice), nodeCards(nodes, false), legend(nodes)];
}

function filteredNodes(nodes) {
  const filter = field("filter", "Filter by host, model, group or owner", { type: "search" });
  const owners = new Map(state.groups.map((group) => [group.name, group.owner]));
  const wordsOf = (gpu) => [gpu.model, ...gpu.groups, ...gpu.groups.map((name) => owners.get(name) ?? "")];
  const matches = (node) =>
    [node.host, ...node.gpus.flatMap(wordsOf)].some((word) => word.toLowerCase().includes(filter.value.toLowerCase()));
  const shown = filter.value ? nodes.filter(matches) : nodes;
  const compact = shown.length > MANY_NODES;
  return [
    filter.view,
    compact ? empty(`For ages and graphs, filter down to ${MANY_NODES} nodes or fewer.`) : legend(shown),
    nodeCards(shown, compact),
    shown.length ? "" : empty("No node matches."),
  ];
}

function legend(nodes) {
  const hasGraphs = nodes.some((node) => node.alive && node.gpus.some((gpu) => gpu.utilization != null));
  return hasGraphs ? empty("Graphs show the last two minutes: load as a solid line, and memory as a dashed one.") : "";
}

function requestSection(hasGpus) {
  const onclick = () => {
    asksForJob = !asksForJob;
    changed();
  };
  const [title, other] = asksForJob ? ["New job", "Make a group instead"] : ["New group", "Queue a job instead"];
  return h(
    "section.card",
    { "aria-label": title },
    h("div.title", h("h2", title), h("button.small", { onclick }, other)),
    asksForJob ? newJobForm(hasGpus) : newGroupForm(hasGpus),
  );
}
