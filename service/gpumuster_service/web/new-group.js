// The form that makes a group.

import { action } from "./action.js";
import { h } from "./dom.js";
import { field } from "./parts.js";
import { keywords, program } from "./snippets.js";
import { changed, state } from "./state.js";

const LEASES = { "an idle hour": { ttl: 3600 }, "an idle day": { ttl: 86400 }, never: { detach: true } };

/** `most` is the number of GPUs in the cluster. */
export function newGroupForm(most) {
  const chosen = [...state.selected].sort((a, b) => a - b);
  const amount = field("amount", most ? "How many GPUs" : "How many ranks", {
    initial: 1,
    type: "number",
    min: 1,
    required: true,
  });
  const name = field("name", "Name", { placeholder: "optional" });
  const each = field("each", "GPUs for each rank", { initial: 1, type: "number", min: 0, step: "any", required: true });
  const wait = field("wait", "Seconds to queue", { initial: 0, type: "number", min: 0, required: true });
  const lease = field("lease", "Release after", { choices: Object.keys(LEASES) });
  const body = {
    [most ? "gpus" : "ranks"]: chosen.length ? chosen : Number(amount.value),
    ...(name.value && { name: name.value }),
    ...(Number(each.value) !== 1 && { gpus_per_rank: Number(each.value) }),
    ...(Number(wait.value) && { wait: Number(wait.value) }),
    ...LEASES[lease.value],
  };
  const clear = () => (state.selected.clear(), changed());
  return [
    chosen.length
      ? h("p", `GPU${chosen.length > 1 ? "s" : ""} ${chosen.join(", ")} `, h("button", { onclick: clear }, "Clear"))
      : h("p.hint", most ? "Pick tiles, or give a count." : "Its ranks will have CPUs only."),
    action("create", "Create group", {
      fields: [!chosen.length && amount, name, most && each, wait, lease],
      method: "POST",
      path: "/v1/groups",
      body,
      python: inPython(body),
      done(group) {
        state.selected.clear();
        delete state.fields.name;
        // The reply may precede its event.
        if (!state.groups.some(({ id }) => id === group.id)) state.groups.push(group);
        if (group.state !== "waiting") location.hash = `#/groups/${group.id}`;
      },
    }),
  ];
}

/** The SDK releases a group with a lease when Python exits, so the program detaches it instead. */
function inPython({ ttl, ...terms }) {
  return program([
    ...(ttl ? ["# Without detach, the group would end when Python exits."] : []),
    "# It has no lease, and stays until group.close().",
    `group = cluster.group(${keywords({ ...terms, detach: true }).join(", ")})`,
    "print(group)",
  ]);
}
