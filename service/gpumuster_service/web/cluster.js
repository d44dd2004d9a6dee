// The first view: nodes as cards, GPUs as tiles, the groups and the queue.

import { h } from "./dom.js";
import { endedList } from "./ended.js";
import { newGroupForm } from "./new-group.js";
import { badge, colour, count, empty, field, groupLink, section, size, table } from "./parts.js";
import { changed, state } from "./state.js";

const MANY_NODES = 12;

export function clusterView() {
  const { nodes } = state.topology;
  const gpus = nodes.flatMap((node) => node.gpus);
  const many = nodes.length > MANY_NODES;
  const filter = field("filter", "Filter by host, model or group", { type: "search" });
  const matches = (node) =>
    [node.host, ...node.gpus.flatMap((gpu) => [gpu.model, ...gpu.groups])].some((word) =>
      word.toLowerCase().includes(filter.value.toLowerCase()),
    );
  const shown = many ? nodes.filter(matches) : nodes;
  const holders = holdersByGpu();
  const free = gpus.filter((gpu) => gpu.free === 1).length;
  const simulated = gpus.filter((gpu) => gpu.simulated).length;
  return [
    h("h1", `${count(gpus.length, "GPU")} on ${count(nodes.length, "node")}`),
    h("p.hint", `${free.toLocaleString("en")} free`, simulated > 0 && `, ${simulated.toLocaleString("en")} simulated`),
    h(
      "div.columns",
      h(
        "div.stack",
        many ? filter.view : "",
        gpus.length || nodes.some((node) => node.fault)
          ? ""
          : empty(
              "There are no GPUs here. To try gpumuster without any: ",
              h("code", "gpumuster serve --simulate 2x4"),
            ),
        h(
          "div.nodes",
          { class: many && "compact", onkeydown: moveFocus },
          shown.map((node) => nodeCard(node, holders)),
        ),
        shown.length ? "" : empty("No node matches."),
      ),
      h("div.stack", section("New group", newGroupForm(gpus.length)), groupList(), queue(), endedList()),
    ),
  ];
}

function holdersByGpu() {
  const holders = new Map();
  for (const group of state.groups)
    for (const rank of group.ranks)
      for (const gpu of rank.gpus)
        holders.set(gpu, [...(holders.get(gpu) ?? []), { name: group.name, rank: rank.rank }]);
  return holders;
}

function nodeCard(node, holders) {
  const facts = [`node ${node.id}`, node.address, count(node.cpus, "CPU"), size(node.memory)];
  if (node.foreign_gpus) facts.push(`other Ray jobs hold ${count(node.foreign_gpus, "GPU")}`);
  return h(
    "section.card",
    { key: node.id, "aria-label": node.host },
    h(
      "h2",
      node.host,
      " ",
      !node.alive && badge("lost"),
      node.fault && badge("faulty"),
      node.simulated && badge("simulated"),
    ),
    h("p.hint", facts.join(" · ")),
    node.fault && h("p.fault", node.fault, " For the remedy, run ", h("code", "gpumuster doctor"), "."),
    h(
      "div.tiles",
      node.gpus.map((gpu, place) => tile(node, gpu, holders.get(gpu.id) ?? [], place)),
    ),
  );
}

function tile(node, gpu, holders, place) {
  const [first, ...others] = holders;
  const held = first && `${first.name} · rank ${first.rank}${others.length ? ` and ${others.length} more` : ""}`;
  const status = !node.alive ? "lost" : (held ?? (gpu.free ? "free" : "another Ray job"));
  const memory = gpu.memory_used == null ? size(gpu.memory) : `${size(gpu.memory_used)} of ${size(gpu.memory)}`;
  const busy = gpu.utilization == null ? "no readings" : `${Math.round(gpu.utilization * 100)}% busy`;
  const about = `GPU ${gpu.id}, ${gpu.model}, ${memory}, ${busy}, ${status}`;
  return h(
    "button.tile",
    {
      class: first ? "held" : status !== "free" && "away",
      style: first && colour(first.name),
      title: about,
      "aria-label": about,
      "aria-pressed": String(state.selected.has(gpu.id)),
      tabindex: place ? -1 : 0, // Tab goes from node to node, and the arrows from GPU to GPU.
      disabled: !node.alive,
      onclick() {
        state.selected.delete(gpu.id) || state.selected.add(gpu.id);
        changed();
      },
    },
    h("strong", h("span.extra", "GPU "), gpu.id),
    h("span.extra.hint", gpu.model),
    h("span.extra.hint", `${memory} · ${busy}`),
    h("span.meter", h("span", { style: `width: ${(gpu.utilization ?? 0) * 100}%` })),
    h("span.status", status),
  );
}

function moveFocus(event) {
  const step = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 }[event.key];
  if (!step) return;
  const tiles = [...event.currentTarget.querySelectorAll(".tile:enabled")];
  tiles[tiles.indexOf(event.target) + step]?.focus();
  event.preventDefault();
}

function groupList() {
  const rows = state.groups
    .filter((group) => group.state !== "waiting")
    .map((group) => [
      h("span", h("span.swatch", { style: colour(group.name) }), groupLink(group)),
      badge(group.state),
      group.world_size,
      gpusOf(group),
    ]);
  return section("Groups", rows.length ? table(["Name", "State", "Ranks", "GPUs"], rows) : empty("No groups yet."));
}

function gpusOf({ gpus, ranks, asked_for }) {
  if (!ranks.length) return asked_for; // It is starting, and its ranks have no places yet.
  return gpus.length > 8 ? count(gpus.length, "GPU") : gpus.join(", ") || "none";
}

function queue() {
  const rows = state.groups
    .filter((group) => group.state === "waiting")
    .map((group) => [group.place, groupLink(group), [h("strong", group.asked_for), h("div", group.waiting_for)]]);
  return section("Queue", rows.length ? table(["Place", "Name", "Waiting for"], rows) : empty("Nobody is waiting."));
}
