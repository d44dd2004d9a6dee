// A group's age, use and terms, in the same words in every view.

import { duration, since } from "./clock.js";
import { badge } from "./parts.js";

export const hasStarted = (group) => ["ready", "failed"].includes(group?.state);

export const age = (group) => [since(group.created), " old"];

export function use(group) {
  if (group.running) return `running ${group.running}`;
  return hasStarted(group) ? ["used ", since(group.last_used), " ago"] : "not used yet";
}

/** Those that differ from the defaults. */
export function terms({ priority, preemptible, idle_timeout, job }) {
  const idleTimeout = idle_timeout < 120 ? `${idle_timeout} s` : duration(idle_timeout);
  return [
    job && "job",
    priority && `priority ${priority}`,
    preemptible && "preemptible",
    idle_timeout && `idle timeout of ${idleTimeout}`,
  ].filter(Boolean);
}

export const stateBadges = (group) => [badge(group.state), group.preempted && badge("preempted")];
