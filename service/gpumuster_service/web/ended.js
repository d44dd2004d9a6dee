// Groups and requests that have gone, and the service's reason for each.

import { h } from "./dom.js";
import { empty, errorBox, section } from "./parts.js";
import { changed, groupPath, request, state } from "./state.js";
import { inPageWords } from "./wording.js";

const MOST_KEPT = 100;
const ASKING = "Asking the service why…";

const findEnded = (id) => state.ended.find((ended) => ended.id === id || ended.name === id);
const historyLink = (id) => h("a", { href: `#/history/${id}` }, "See its history.");
const wasReleasedHere = (id) => state.releasedHere.has(id) || state.outcomes[`release ${id}`]?.busy;

/** Notes which of `state.groups` are missing from `groups`, the list that is about to replace it. */
export function noteEnded(groups) {
  const living = new Set(groups.map((group) => group.id));
  const gone = state.groups.filter(({ id }) => !living.has(id) && !wasReleasedHere(id));
  const before = state.ended.filter(({ id }) => !living.has(id));
  state.ended = [...gone.map(({ id, name }) => ({ id, name })), ...before].slice(0, MOST_KEPT);
}

export const lacksReasons = () => state.ended.some((ended) => !ended.reason);

/**
 * Asks why each group has gone. `missing` is the id of one that the address names, but the page may never have seen.
 * It throws if the service does not answer.
 */
export async function loadReasons(missing) {
  if (missing && !findEnded(missing) && !wasReleasedHere(missing)) state.ended.push({ id: missing });
  for (const ended of state.ended.filter(({ reason }) => !reason)) {
    try {
      await request("GET", groupPath(ended.id));
      state.ended = state.ended.filter((other) => other !== ended); // It is so new that its event is still to come.
    } catch (error) {
      if (!error.status) throw error;
      ended.reason = inPageWords(error.message);
    }
  }
}

/** What is shown in place of a group that is not there. */
export function missingGroupView(id) {
  const ended = findEnded(id);
  const reason = wasReleasedHere(id) ? "It has been released." : ended?.reason;
  const leftover = state.outcomes[`release ${id}`]?.error; // Such as memory on a node that does not answer.
  const hasSucceeded = /^Group '[^']*' was released because its command succeeded/.test(reason);
  return [
    h("h1", ended?.name ? `${ended.name} has ended` : "No such group"),
    reason && !hasSucceeded ? errorBox(reason) : h("p.hint", reason ?? ASKING),
    leftover ? errorBox(leftover) : "",
    empty(reason && [historyLink(ended?.id ?? id), " "], h("a", { href: "#/" }, "See the cluster.")),
  ];
}

export function endedList() {
  const seen = state.ended.filter((ended) => ended.name);
  if (!seen.length) return "";
  const clear = () => {
    state.ended = [];
    changed();
  };
  const item = ({ id, name, reason }) =>
    h("li", { key: id }, h("strong", name), h("p.hint", reason ? [reason, " ", historyLink(id)] : ASKING));
  return section("Ended", h("ul.ended.scroll", seen.map(item)), h("button", { onclick: clear }, "Dismiss"));
}
