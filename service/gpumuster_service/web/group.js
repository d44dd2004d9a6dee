// One group: its ranks, tensors, objects, runs and logs.

import { collectiveForm } from "./collective.js";
import { h } from "./dom.js";
import { missingGroupView } from "./ended.js";
import { gatherForm } from "./gather.js";
import { loadForm } from "./load.js";
import { hasStarted, manageForms } from "./manage.js";
import { badge, colour, count, empty, section, table } from "./parts.js";
import { request, state } from "./state.js";

const LINES_SHOWN = 500;
const RUNS_SHOWN = 20;

export const findGroup = (id) => state.groups.find((group) => group.id === id || group.name === id);

/** Fetches the details of a group, if there is one that has any. Returns false if a part of them could not be had. */
export async function loadGroup(group) {
  if (!hasStarted(group) || state.outcomes[`release ${group.id}`]?.busy) return true;
  const known = state.detail?.id === group.id && !state.detail.outdated ? state.detail.lines : [];
  const parts = ["tensors", "objects", "runs", `logs?after=${known.at(-1)?.number ?? 0}&live=0`];
  // What cannot be had, as when a node is lost, must not hide the rest.
  const answers = await Promise.allSettled(parts.map((part) => request("GET", `/v1/groups/${group.id}/${part}`)));
  const [tensors, objects, runs, lines] = answers.map((answer) => answer.value ?? []);
  const trouble = answers.find((answer) => answer.reason)?.reason.message;
  const finished = [...known, ...lines.filter((line) => line.finished)].slice(-LINES_SHOWN);
  const live = lines.filter((line) => !line.finished && line.text).sort((a, b) => a.rank - b.rank);
  state.detail = { id: group.id, trouble, tensors, objects, runs, lines: finished, live };
  return !trouble;
}

export function groupView(id) {
  const group = findGroup(id);
  if (!group) return missingGroupView(id);
  const detail = state.detail?.id === group.id ? state.detail : null;
  const facts = hasStarted(group)
    ? [count(group.world_size, "rank"), count(group.gpus.length, "GPU"), group.backend]
    : [`Asks for ${group.asked_for}`];
  facts.push(group.ttl ? `lease of ${group.ttl.toLocaleString("en")} s` : "kept until released");
  const waiting = group.place ? `Number ${group.place} in the queue. ${group.waiting_for}` : "Loading…";
  return [
    h("h1", group.name, " ", badge(group.state), group.simulated && badge("simulated")),
    h("p.hint", facts.filter(Boolean).join(" · ")),
    group.error ? h("pre.error", group.error.detail) : "",
    detail?.trouble ? h("pre.error", `Some lists below are incomplete. ${detail.trouble}`) : "",
    h(
      "div.columns",
      h("div.stack", detail ? [ranks(group), tensors(detail), objects(detail), runs(detail), logs(detail)] : empty(waiting)),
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

function ranks(group) {
  const dashboard = state.about.dashboard_url;
  const rows = group.ranks.map((rank) => [
    rank.rank,
    rank.host,
    rank.gpus.join(", ") || "none",
    dashboard && rank.actor
      ? h("a", { href: `${dashboard}/#/actors/${rank.actor}`, target: "_blank", title: "Its actor in Ray's dashboard" }, rank.pid)
      : rank.pid,
  ]);
  return section("Ranks", table(["Rank", "Host", "GPUs", "Process"], rows));
}

function tensors({ tensors }) {
  const shard = ({ rank, node, start, stop }) =>
    h(
      "li",
      { style: `${colour(`node ${node}`)}; flex-grow: ${stop - start}`, title: `Rank ${rank}, node ${node}: rows ${start} to ${stop - 1}` },
      h("strong", `rank ${rank}`),
      h("span", `${start}–${stop - 1}`),
    );
  const maps = tensors.map((tensor) => [
    h("h3", tensor.name, " ", h("span.hint", `${tensor.shape.join(" × ")} ${tensor.dtype}`, tensor.device === "cuda" && " on GPUs")),
    h("ol.shards", { "aria-label": `Shards of ${tensor.name}` }, tensor.shards.filter((s) => s.stop > s.start).map(shard)),
  ]);
  const none = empty("None yet. Load one, keep the result of a collective, or use ", h("code", "group.put"), ".");
  return section("Tensors", maps.length ? [maps, h("p.hint", "Shards of one colour are on one node.")] : none);
}

function objects({ objects }) {
  const rows = objects.map((object) => [object.name, object.type, object.rank ?? "each", object.methods.slice(0, 12).join(", ")]);
  const none = empty("None yet. They come from ", h("code", "group.share"), " and ", h("code", "group.spawn"), ".");
  return section("Objects", rows.length ? table(["Name", "Class", "Rank", "Methods"], rows) : none);
}

function runs({ runs }) {
  const run = ({ id, name, state, error }) =>
    h("li", { key: id }, badge(state), " ", name, error && h("pre.error.trace", { tabindex: 0 }, error.detail));
  return section("Runs", runs.length ? h("ul.runs", runs.slice(-RUNS_SHOWN).reverse().map(run)) : empty("Nothing has run yet."));
}

function logs({ lines: finished, live }) {
  const bars = live.flatMap((line) => line.text.split("\n").map((text) => ({ ...line, text })));
  const lines = [...finished, ...bars];
  const line = ({ rank, stream, text }) => h(`div.${stream}`, h("span.hint", `[rank ${rank}] `), text);
  return section("Logs", lines.length ? h("pre", { role: "log", tabindex: 0 }, lines.map(line)) : empty("Nothing has been printed."));
}
