// The forms that show a group's stacks, restart it and release it.

import { action } from "./action.js";
import { hasStarted } from "./group-facts.js";
import { trace } from "./parts.js";
import { groupProgram } from "./snippets.js";
import { groupPath, state } from "./state.js";

export function manageForms(group, detail) {
  const failed = group.state === "failed";
  return [hasStarted(group) && stacksForm(group, detail), failed && restartForm(group), releaseForm(group)];
}

function stacksForm(group, detail) {
  const running = detail?.runs.find((run) => run.state === "running");
  return action(`diagnose ${group.id}`, "Show stacks", {
    method: "GET",
    path: `${groupPath(group.id)}/diagnosis`,
    subject: [group.state, group.ranks.map((rank) => rank.pid), running?.id],
    python: groupProgram(group, ["print(group.diagnose())"]),
    show: ({ report }) => trace(report),
  });
}

function restartForm(group) {
  return action(`restart ${group.id}`, "Restart dead ranks", {
    method: "POST",
    path: `${groupPath(group.id)}/restart`,
    python: groupProgram(group, ["group.restart()"]),
  });
}

function releaseForm(group) {
  const ofAnother = group.owner === state.about.user ? "" : `, which belongs to ${group.owner}`;
  return action(`release ${group.id}`, hasStarted(group) ? "Release" : "Cancel the request", {
    method: "DELETE",
    path: groupPath(group.id),
    python: groupProgram(group, ["group.close()"]),
    danger: true,
    confirm: hasStarted(group)
      ? `Release ${group.name}${ofAnother}? Its ranks end, and its tensors and objects are lost.`
      : ofAnother && `Cancel the request for ${group.name}${ofAnother}?`,
    done() {
      state.releasedHere.add(group.id);
      location.hash = "#/";
    },
  });
}
