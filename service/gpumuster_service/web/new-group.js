// The form that makes a group.

import { action } from "./action.js";
import { claim, folded, showRequested } from "./claim.js";
import { field, numberField } from "./parts.js";
import { keywords, program } from "./snippets.js";

const LEASES = {
  "an hour with no request": { ttl: 3600 },
  "a day with no request": { ttl: 86400 },
  never: { detach: true },
};

export function newGroupForm(hasGpus) {
  const asked = claim(hasGpus);
  const wait = field("wait", "Seconds to queue", { initial: 0, type: "number", min: 0, required: true });
  const lease = field("lease", "Release after", { choices: Object.keys(LEASES), class: "wide" });
  const idle = numberField("idle", "Idle timeout in seconds", "none");
  const body = {
    ...asked.body,
    wait: Number(wait.value) || undefined,
    idle_timeout: idle.number,
    ...LEASES[lease.value],
  };
  return [
    asked.picked,
    action("create", "Create group", {
      fields: [...asked.fields, wait, lease, folded([...asked.rare, idle])],
      method: "POST",
      path: "/v1/groups",
      body,
      python: inPython(body),
      done: showRequested,
    }),
  ];
}

/** The SDK releases a group with a lease when Python exits, so the program detaches it instead. */
function inPython({ ttl, ...terms }) {
  return program([
    ...(ttl ? ["# Without detach, the group would end when Python exits."] : []),
    `# It has no lease, and stays until group.close()${terms.idle_timeout ? " or its idle timeout" : ""}.`,
    `group = cluster.group(${keywords({ ...terms, detach: true }).join(", ")})`,
    "print(group)",
  ]);
}
