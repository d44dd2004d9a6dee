// Nodes as cards, and their GPUs as tiles that can be picked.

import { isAdmin } from "./caller.js";
import { h } from "./dom.js";
import { age, use } from "./group-facts.js";
import { maintenanceButton, maintenanceForms } from "./maintenance.js";
import { badge, colour, count, size } from "./parts.js";
import { graph } from "./readings.js";
import { changed, state } from "./state.js";

export const canBePicked = (node, gpu) => node.alive && !node.drained && !gpu.fault;

/** `compact` tiles have neither ages nor graphs, which would be redrawn every second. */
export function nodeCards(nodes, compact) {
  const holders = holdersByGpu();
  return h(
    "div.nodes",
    { class: compact && "compact", onkeydown: moveFocus },
    nodes.map((node) => nodeCard(node, holders, compact)),
  );
}

function holdersByGpu() {
  const holders = new Map();
  for (const group of state.groups)
    for (const { rank, gpus } of group.ranks)
      for (const gpu of gpus) holders.set(gpu, [...(holders.get(gpu) ?? []), { group, rank }]);
  return holders;
}

function nodeCard(node, holders, compact) {
  const facts = [`node ${node.id}`, node.address, count(node.cpus, "CPU"), size(node.memory)];
  if (node.foreign_gpus) facts.push(`other Ray jobs hold ${count(node.foreign_gpus, "GPU")}`);
  const badges = [
    !node.alive && "lost",
    node.fault && "faulty",
    node.drained && "drained",
    node.simulated && "simulated",
  ];
  const tabStop = node.gpus.find((gpu) => canBePicked(node, gpu));
  return h(
    "section.card",
    { key: node.id, "aria-label": node.host },
    h("div.title", h("h2", node.host, " ", badges.filter(Boolean).map(badge)), isAdmin() && maintenanceButton(node)),
    h("p.hint", facts.join(" · ")),
    h("div", troubles(node)),
    isAdmin() ? maintenanceForms(node) : "",
    h(
      "div.tiles",
      { key: "tiles" },
      node.gpus.map((gpu) => tile(node, gpu, holders.get(gpu.id) ?? [], { compact, isTabStop: gpu === tabStop })),
    ),
  );
}

function troubles(node) {
  const faulty = node.gpus.filter((gpu) => gpu.fault);
  return [
    node.drained &&
      h("p.warning", "Drained, so it gets no new groups", node.drain_reason ? `: ${node.drain_reason}` : "."),
    node.fault && h("p.fault", node.fault, " For the remedy, run ", h("code", "gpumuster doctor"), "."),
    faulty.map((gpu) => h("p.fault", `GPU ${gpu.id} is faulty, and is given to nobody. ${gpu.fault}`)),
  ];
}

function statusOf(node, gpu, [first, ...others]) {
  if (!node.alive) return "lost";
  if (first) return `${first.group.name} · rank ${first.rank}${others.length ? ` and ${others.length} more` : ""}`;
  if (gpu.groups.length) {
    // The list of groups has no ranks for one that has only just got its GPUs, and leaves out one that is ending.
    const isListed = state.groups.some(({ name }) => name === gpu.groups[0]);
    return `${gpu.groups[0]} · ${isListed ? "starting" : "being released"}`;
  }
  if (gpu.fault) return "faulty";
  if (node.drained) return "drained";
  return gpu.free ? "free" : "another Ray job";
}

function tile(node, gpu, holders, { compact, isTabStop }) {
  const group = holders[0]?.group;
  const owners = [...new Set(holders.map((holder) => holder.group.owner))].join(", ");
  const status = statusOf(node, gpu, holders);
  const memory = gpu.memory_used == null ? size(gpu.memory) : `${size(gpu.memory_used)} of ${size(gpu.memory)}`;
  const busy = gpu.utilization == null ? "no readings" : `${Math.round(gpu.utilization * 100)}% busy`;
  const about = [`GPU ${gpu.id}`, gpu.model, memory, busy, status, group && `held by ${owners}`, gpu.fault];
  const label = about.filter(Boolean).join(", ");
  const recent = !compact && node.alive && graph(gpu, `graph-${gpu.id}`);
  const showsUse = group && !compact;
  const described = [showsUse && `use-${gpu.id}`, recent && `graph-${gpu.id}`];
  return h(
    "button.tile",
    {
      class: group ? "held" : status !== "free" && "away",
      style: group && colour(group.name),
      title: label,
      "aria-label": label,
      "aria-describedby": described.filter(Boolean).join(" ") || null,
      "aria-pressed": String(state.selected.has(gpu.id)),
      tabindex: isTabStop ? 0 : -1, // Tab goes from node to node, and the arrows from GPU to GPU.
      disabled: !canBePicked(node, gpu),
      onclick() {
        state.selected.delete(gpu.id) || state.selected.add(gpu.id);
        changed();
      },
    },
    h("strong", h("span.extra", "GPU "), gpu.id),
    h("span.extra.hint", gpu.model),
    (gpu.utilization == null ? [`${memory} · ${busy}`] : [memory, busy]).map((line) => h("span.extra.hint", line)),
    recent || h("span.meter", h("span", { style: `width: ${(gpu.utilization ?? 0) * 100}%` })),
    h("span.status", status),
    showsUse &&
      h("span.hint.use", { id: `use-${gpu.id}` }, h("span", owners, " · ", age(group)), " ", h("span", use(group))),
    group && compact && h("span.hint", owners),
  );
}

function moveFocus(event) {
  const step = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 }[event.key];
  if (!step || !event.target.matches(".tile")) return;
  const tiles = [...event.currentTarget.querySelectorAll(".tile:enabled")];
  tiles[tiles.indexOf(event.target) + step]?.focus();
  event.preventDefault();
}
