// One group: its ranks, tensors, objects, runs and logs.

import { isAdmin, speaksFor } from "./caller.js";
import { collectiveForm } from "./collective.js";
import { h } from "./dom.js";
import { missingGroupView } from "./ended.js";
import { gatherForm } from "./gather.js";
import { age, hasStarted, stateBadges, terms, use } from "./group-facts.js";
import { loadForm } from "./load.js";
import { extendLog, logSection } from "./log.js";
import { manageForms } from "./manage.js";
import { badge, colour, count, empty, errorBox, joined, section, table } from "./parts.js";
import { runsSection } from "./runs.js";
import { request, state } from "./state.js";

const METHODS_SHOWN = 12;

export const findGroup = (id) => state.groups.find((group) => group.id === id || group.name === id);

/** Fetches the details of a group, if there is one that has any. Returns false if a part of them could not be had. */
export async function loadGroup(group) {
  if (!hasStarted(group) || !speaksFor(group.owner) || state.outcomes[`release ${group.id}`]?.busy) return true;
  const known = state.detail?.id === group.id && !state.detail.outdated ? state.detail.log.finished : [];
  const parts = ["tensors", "objects", "runs", `logs?after=${known.at(-1)?.number ?? 0}&live=0`];
  // What cannot be had, as when a node is lost, must not hide the rest.
  const answers = await Promise.allSettled(parts.map((part) => request("GET", `/v1/groups/${group.id}/${part}`)));
  const [tensors, objects, runs, lines] = answers.map((answer) => answer.value ?? []);
  const trouble = answers.find((answer) => answer.reason)?.reason.message;
  state.detail = { id: group.id, trouble, tensors, objects, runs, log: extendLog(known, lines) };
  return !trouble;
}

export function groupView(id) {
  const group = findGroup(id);
  if (!group) return missingGroupView(id);
  const tenure = [`Owned by ${group.owner}`, age(group), hasStarted(group) && use(group), ...terms(group)];
  return [
    h("h1", group.name, " ", stateBadges(group), group.simulated && badge("simulated")),
    h("p.hint", joined(resources(group)), h("br"), joined(tenure)),
    group.preempted ? h("p.warning", group.preempted, " It is released when its grace period ends.") : "",
    group.error ? errorBox(group.error.detail) : "",
    ...(speaksFor(group.owner) ? ownersView(group) : onlookersView(group)),
  ];
}

function resources(group) {
  const facts = hasStarted(group)
    ? [count(group.world_size, "rank"), count(group.gpus.length, "GPU"), group.backend]
    : [`Asks for ${group.asked_for}`];
  const unleased = group.job ? "kept until its command ends" : "kept until released";
  return [...facts, group.ttl ? `lease of ${group.ttl.toLocaleString("en")} s` : unleased];
}

const pending = (group) => empty(group.place ? `Number ${group.place} in the queue. ${group.waiting_for}` : "Loading…");

function onlookersView(group) {
  return [
    h("p", `Only ${group.owner} and the administrator can use this group, or see its tensors, runs and logs.`),
    group.ranks.length ? ranks(group) : pending(group),
  ];
}

function ownersView(group) {
  const detail = state.detail?.id === group.id ? state.detail : null;
  return [
    detail?.trouble ? errorBox(`Some lists below are incomplete. ${detail.trouble}`) : "",
    h(
      "div.columns",
      h("div.stack", detail ? contents(group, detail) : pending(group)),
      h(
        "div.stack",
        detail ? section("Collective", collectiveForm(group)) : "",
        detail ? section("Load a tensor", loadForm(group)) : "",
        detail ? section("Gather rows", gatherForm(group, detail)) : "",
        section("Manage", manageForms(group, detail)),
      ),
    ),
  ];
}

function contents(group, detail) {
  const { runs, log } = detail;
  return [ranks(group), tensors(detail), objects(detail), runsSection(group, runs), logSection(group, log)];
}

function ranks(group) {
  const dashboard = isAdmin() && state.about.dashboard_url; // It takes only the administrator's token.
  const rows = group.ranks.map((rank) => [
    rank.rank,
    rank.host,
    rank.gpus.join(", ") || "none",
    dashboard && rank.actor
      ? h(
          "a",
          { href: `${dashboard}/#/actors/${rank.actor}`, target: "_blank", title: "Its actor in Ray's dashboard" },
          rank.pid,
        )
      : rank.pid,
  ]);
  return section("Ranks", table(["Rank", "Host", "GPUs", "Process"], rows));
}

function tensors({ tensors }) {
  const shard = ({ rank, node, start, stop }) =>
    h(
      "li",
      {
        style: `${colour(`node ${node}`)}; flex-grow: ${stop - start}`,
        title: `Rank ${rank}, node ${node}: rows ${start} to ${stop - 1}`,
      },
      h("strong", `rank ${rank}`),
      h("span", `${start}–${stop - 1}`),
    );
  const maps = tensors.map((tensor) => [
    h(
      "h3",
      tensor.name,
      " ",
      h("span.hint", `${tensor.shape.join(" × ")} ${tensor.dtype}`, tensor.device === "cuda" && " on GPUs"),
    ),
    h(
      "ol.shards",
      { "aria-label": `Shards of ${tensor.name}` },
      tensor.shards.filter((s) => s.stop > s.start).map(shard),
    ),
  ]);
  const none = empty("None yet. Load one, keep the result of a collective, or use ", h("code", "group.put"), ".");
  return section("Tensors", maps.length ? [maps, h("p.hint", "Shards of one colour are on one node.")] : none);
}

function objects({ objects }) {
  const some = (methods) =>
    methods.slice(0, METHODS_SHOWN).join(", ") +
    (methods.length > METHODS_SHOWN ? ` and ${methods.length - METHODS_SHOWN} more` : "");
  const rows = objects.map((object) => [object.name, object.type, object.rank ?? "each", some(object.methods)]);
  const none = empty("None yet. They come from ", h("code", "group.share"), " and ", h("code", "group.spawn"), ".");
  return section("Objects", rows.length ? table(["Name", "Class", "Rank", "Methods"], rows) : none);
}
