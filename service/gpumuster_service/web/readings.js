// Each GPU's readings of the last two minutes, and their graph.

import { duration } from "./clock.js";
import { h } from "./dom.js";
import { size } from "./parts.js";

const WINDOW_SECONDS = 120;
const HEIGHT = 100;

/** By the GPU's id, oldest first. The service sends only changes, so a sample holds until the next one. */
const samplesByGpu = new Map();

const now = () => Date.now() / 1000;

export function noteReading({ id, utilization = null, memory_used = null }) {
  const samples = samplesByGpu.get(id) ?? [];
  const last = samples.at(-1) ?? { utilization: null, memory_used: null };
  if (last.utilization === utilization && last.memory_used === memory_used) return;
  samples.push({ time: now(), utilization, memory_used });
  while (samples[1]?.time < now() - WINDOW_SECONDS) samples.shift();
  samplesByGpu.set(id, samples);
}

/** Nothing is known of the time without a connection, so the graphs show a gap there. */
export function noteGap() {
  for (const id of samplesByGpu.keys()) noteReading({ id });
}

/** Load as a solid line and memory as a dashed one, each from none to all. Null for a GPU without readings. */
export function graph(gpu, id) {
  if (gpu.utilization == null || !samplesByGpu.has(gpu.id)) return null;
  const live = () => {
    const steps = stepsInWindow(samplesByGpu.get(gpu.id));
    return [
      h("title", inWords(steps)),
      h("path.memory", { d: line(steps, (step) => step.memory_used / gpu.memory) }),
      h("path.load", { d: line(steps, (step) => step.utilization) }),
    ];
  };
  return h("svg.graph", {
    id,
    role: "img",
    viewBox: `0 0 ${WINDOW_SECONDS} ${HEIGHT}`,
    preserveAspectRatio: "none",
    live,
  });
}

/** The samples that reach into the window, with `from` and `to` in seconds since its start. */
function stepsInWindow(samples) {
  const start = now() - WINDOW_SECONDS;
  const place = (sample) => (sample ? Math.max(0, sample.time - start) : WINDOW_SECONDS);
  return samples
    .map((sample, index) => ({ ...sample, from: place(sample), to: place(samples[index + 1]) }))
    .filter((step) => step.to > 0 && step.utilization !== null);
}

function line(steps, shareOf) {
  const piece = (step, index) => {
    const y = Math.round(HEIGHT * (1 - Math.min(1, shareOf(step) || 0)));
    const begin = steps[index - 1]?.to === step.from ? "V" : `M${step.from.toFixed(1)} `;
    return `${begin}${y}H${step.to.toFixed(1)}`;
  };
  return steps.map(piece).join("");
}

function inWords(steps) {
  if (!steps.length) return "No readings in the last 2 min.";
  const range = (values, format) => [...new Set([Math.min(...values), Math.max(...values)].map(format))].join(" to ");
  const loads = steps.map((step) => Math.round(step.utilization * 100));
  const memories = steps.map((step) => step.memory_used ?? 0);
  const span = duration(WINDOW_SECONDS - steps[0].from);
  return `In the last ${span}: load ${range(loads, (load) => `${load}%`)}, memory ${range(memories, size)}.`;
}
