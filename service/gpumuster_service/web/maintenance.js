// The administrator's forms on a node's card: drain, resume and forget.

import { action } from "./action.js";
import { h } from "./dom.js";
import { field } from "./parts.js";
import { literal, program } from "./snippets.js";
import { changed, state } from "./state.js";

let openNode = null; // The id of the one node whose forms are shown.

export function maintenanceButton(node) {
  const isOpen = openNode === node.id;
  const onclick = () => {
    openNode = isOpen ? null : node.id;
    changed();
  };
  return h("button.small", { onclick, "aria-expanded": String(isOpen) }, "Maintain");
}

export function maintenanceForms(node) {
  if (openNode !== node.id) return "";
  return h("div.panel", node.drained ? resumeForm(node) : drainForm(node), !node.alive && forgetForm(node));
}

function drainForm(node) {
  const key = `drain-reason-${node.id}`;
  const reason = field(key, "Reason", { placeholder: "optional, and shown to everybody", maxlength: 500 });
  const words = reason.value ? [node.id, literal(reason.value)] : [node.id];
  return action(`drain ${node.id}`, "Drain", {
    fields: [reason],
    method: "POST",
    path: `/v1/nodes/${node.id}/drain`,
    body: reason.value ? { reason: reason.value } : undefined,
    python: program([`cluster.drain(${words.join(", ")})`]),
    done: () => delete state.fields[key],
  });
}

function resumeForm(node) {
  return action(`resume ${node.id}`, "Resume", {
    method: "POST",
    path: `/v1/nodes/${node.id}/resume`,
    python: program([`cluster.resume(${node.id})`]),
  });
}

function forgetForm(node) {
  return action(`forget ${node.id}`, "Forget", {
    method: "POST",
    path: `/v1/nodes/${node.id}/forget`,
    python: program([`cluster.forget(${node.id})`]),
    danger: true,
    confirm: `Forget ${node.host}? It is no longer shown. No other node or GPU changes its number.`,
  });
}
