// One group: its ranks, tensors, objects, runs and logs.

import { h } from "./dom.js";
import { loadForm } from "./load.js";
import { action, badge, code, colour, count, empty, field, quoted, section, table } from "./parts.js";
import { parse, request, state } from "./state.js";

const COLLECTIVES = "all_reduce all_gather broadcast reduce gather scatter reduce_scatter all_to_all barrier".split(" ");
const LINES_SHOWN = 500;
const RUNS_SHOWN = 20;

export const findGroup = (id) => state.groups.find((group) => group.id === id || group.name === id);

/** Fetches the details of a group, if there is one that has any. Returns false if a part of them could not be had. */
export async function loadGroup(group) {
  if (!["ready", "failed"].includes(group?.state) || state.outcomes[`release ${group.id}`]?.busy) return true;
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
  if (!group) return [h("h1", "No such group"), empty("It may have been released. ", h("a", { href: "#/" }, "See the cluster."))];
  const at = { group, path: `/v1/groups/${group.id}`, python: `group = gm.connect().find(${quoted(group.name)})\n` };
  const detail = state.detail?.id === group.id ? state.detail : null;
  const facts = [count(group.world_size, "rank"), count(group.gpus.length, "GPU"), group.backend];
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
        detail ? section("Collective", collective(at)) : "",
        detail ? section("Load a tensor", loadForm(at)) : "",
        detail ? section("Gather rows", gather(at, detail)) : "",
        section("Manage", manage(at)),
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

/** Nested lists with each row on a line of its own, and no more digits than the dtype has. */
function shown({ shape, dtype, data }) {
  const narrow = /float(8|16|32)|complex64/.test(dtype);
  const text = JSON.stringify(data, (_, value) => (narrow && typeof value === "number" ? Number(value.toPrecision(7)) : value));
  return `${text.replaceAll("],[", "],\n [").replace(/,(?!\n)/g, ", ")}  # (${shape.join(", ")}) ${dtype}`;
}

function collective({ group, path, python }) {
  const kind = field("collective", "Collective", { choices: COLLECTIVES });
  const op = field("op", "Op", { choices: ["sum", "avg", "min", "max", "product"] });
  const root = field("root", "Root", { initial: 0, type: "number", min: 0, max: group.world_size - 1 });
  const inputs = field(`inputs-${group.id}`, "One input for each rank, or a tensor's name", {
    initial: quoted(group.ranks.map((rank) => [rank.rank + 1])),
    class: "wide",
  });
  const into = field("into", "Keep as a tensor named", { placeholder: "optional" });
  const moves = kind.value !== "barrier";
  const terms = {
    ...(kind.value.includes("reduce") && { op: op.value }),
    ...(["broadcast", "reduce", "gather", "scatter"].includes(kind.value) && { root: Number(root.value) }),
    ...(moves && into.value && { into: into.value }),
  };
  let given = inputs.value;
  let fault;
  try {
    if (moves && given.startsWith("[")) given = parse(given);
  } catch {
    fault = "The inputs are not valid JSON.";
  }
  const words = [moves && quoted(given).replace(/true|false/g, (word) => (word === "true" ? "True" : "False"))];
  words.push(...Object.entries(terms).map(([key, value]) => `${key}=${quoted(value)}`));
  return action(`collective ${group.id}`, "Run collective", {
    fields: [kind, "op" in terms && op, "root" in terms && root, moves && inputs, moves && into],
    method: "POST",
    path: `${path}/collectives`,
    body: { collective: kind.value, ...(moves && { inputs: given }), ...terms },
    python: `${python}group.${kind.value}(${words.filter(Boolean).join(", ")})`,
    fault,
    show({ result, results, tensor }) {
      const each = results?.map((one, rank) => `rank ${rank}: ${shown(one)}`).join("\n");
      return code(result ? shown(result) : (each ?? (tensor ? `Kept as ${tensor.name}.` : "All ranks have arrived.")));
    },
  });
}

function gather({ group, path, python }, { tensors }) {
  if (!tensors.length) return empty("There is no tensor to gather from.");
  const name = field("tensor", "Tensor", { choices: tensors.map((tensor) => tensor.name) });
  const typed = field("rows", "Rows", { initial: "0, -1" });
  const rows = typed.value.split(/[\s,[\]]+/).filter(Boolean).map(Number);
  return action(`gather ${group.id}`, "Gather rows", {
    fields: [name, typed],
    method: "POST",
    path: `${path}/tensors/${name.value}/gather`,
    body: { rows },
    python: `${python}group.tensor(${quoted(name.value)})[${quoted(rows)}]`,
    fault: !rows.every(Number.isInteger) && "Rows are whole numbers, such as 0, 20, -1.",
    show: (reply) => code(shown(reply)),
  });
}

function manage({ group, path, python }) {
  const started = ["ready", "failed"].includes(group.state);
  return [
    started &&
      action(`diagnose ${group.id}`, "Show stacks", {
        method: "GET",
        path: `${path}/diagnosis`,
        python: `${python}print(group.diagnose())`,
        show: ({ report }) => h("pre.trace", { tabindex: 0 }, report),
      }),
    group.state === "failed" &&
      action(`restart ${group.id}`, "Restart dead ranks", { method: "POST", path: `${path}/restart`, python: `${python}group.restart()` }),
    action(`release ${group.id}`, started ? "Release" : "Cancel the request", {
      method: "DELETE",
      path,
      python: `${python}group.close()`,
      danger: true,
      confirm: started && `Release ${group.name}? Its ranks end, and its tensors and objects are lost.`,
      done: () => (location.hash = "#/"),
    }),
  ];
}
