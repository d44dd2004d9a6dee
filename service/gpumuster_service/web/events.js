// Follows the service's server-sent events, and applies them to the state.

import { noteEnded } from "./ended.js";
import { noteGap, noteReading } from "./readings.js";
import { parse, send, state } from "./state.js";

const SILENCE_MILLISECONDS = 15000; // The service sends something at least every 5 seconds.

/**
 * Keeps `state.topology` and `state.groups` up to date until the stream ends, fails or `signal` aborts it.
 * After each event it calls `notify(name, data)`. The first call is "connected", once both are complete.
 */
export async function follow(signal, notify) {
  const nodes = new Map();
  const gpus = new Map();
  let connected = false;
  for await (const [name, data] of events(signal)) {
    if (signal.aborted) return;
    if (name === "nodes") {
      for (const node of data) {
        nodes.set(node.id, node);
        for (const gpu of node.gpus) {
          gpus.set(gpu.id, gpu);
          noteReading(gpu);
        }
      }
    } else if (name === "readings") {
      for (const [id, utilization, memory_used] of data) {
        Object.assign(gpus.get(id) ?? {}, { utilization, memory_used });
        noteReading({ id, utilization, memory_used });
      }
    } else if (name === "groups") {
      noteEnded(data);
      state.groups = data;
    }
    if (!connected && name !== "groups") continue; // Nodes without their groups would be drawn as free.
    state.topology = { nodes: [...nodes.values()].filter((node) => !node.forgotten).sort((a, b) => a.id - b.id) };
    notify(connected ? name : "connected", data);
    connected = true;
  }
}

/** Yields `[name, data]` for each event. It uses fetch, because an EventSource cannot send the token as a header. */
async function* events(signal) {
  const connection = new AbortController();
  const close = () => connection.abort();
  let watchdog = setTimeout(close, SILENCE_MILLISECONDS);
  try {
    const response = await send("GET", "/v1/events", null, AbortSignal.any([signal, connection.signal]));
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let unfinished = "";
    for (;;) {
      const { done, value } = await reader.read();
      if (done) return;
      clearTimeout(watchdog);
      watchdog = setTimeout(close, SILENCE_MILLISECONDS);
      const blocks = (unfinished + value).split("\n\n");
      unfinished = blocks.pop();
      for (const block of blocks) {
        const lines = block.split("\n");
        const field = (prefix) => lines.find((line) => line.startsWith(prefix))?.slice(prefix.length);
        if (field("event: ")) yield [field("event: "), parse(field("data: "))];
      }
    }
  } finally {
    clearTimeout(watchdog);
    close();
    noteGap();
  }
}
