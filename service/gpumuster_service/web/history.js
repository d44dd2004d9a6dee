// The view of the groups and runs that have ended.

import { speaksFor } from "./caller.js";
import { dateAndTime, duration } from "./clock.js";
import { h } from "./dom.js";
import { badge, count, empty, errorBox, field, joined, trace, withoutEscapes } from "./parts.js";
import { keywords, program, snippets } from "./snippets.js";
import { changed, request, stale, state } from "./state.js";
import { inPageWords } from "./wording.js";

const PAGE_LENGTH = 50;
const KINDS = { "groups and runs": undefined, groups: "group", runs: "run" };
const INSTANT_SECONDS = 1e-6;

const keyOf = (entry) => `${entry.group_id} ${entry.kind} ${entry.id}`;

/** `group` is the id or name that the address gives, if any. */
function filters(group = "") {
  const fields = {
    owner: field("history-owner", "Owner", { type: "search", placeholder: "anybody" }),
    group: field("history-group", "Group", { type: "search", placeholder: "a name or an id", initial: group }),
    kind: field("history-kind", "Kind", { choices: Object.keys(KINDS) }),
  };
  const given = { owner: fields.owner.value, group: fields.group.value, kind: KINDS[fields.kind.value] };
  const terms = Object.fromEntries(Object.entries(given).filter(([, value]) => value));
  return { fields, terms, path: `/v1/history?${new URLSearchParams({ limit: PAGE_LENGTH, ...terms })}` };
}

/** The view starts afresh each time that it is opened. */
export function forgetHistory() {
  state.history = null;
  for (const name of ["owner", "group", "kind"]) delete state.fields[`history-${name}`];
}

export async function loadHistory(group) {
  const { path } = filters(group);
  const known = state.history;
  try {
    if (known?.path !== path || known.wants === "newest") {
      const entries = await request("GET", path);
      if (state.history === known) state.history = { path, entries, hasOlder: entries.length === PAGE_LENGTH };
    } else if (known.wants === "older") {
      Object.assign(known, await withOlder(known), { wants: null });
    }
  } catch (error) {
    if (!error.status) throw error;
    state.history = { path, entries: [], error: error.message };
  }
}

/** Entries can end in the same instant, and a page can end among them. So that instant is asked for again. */
async function withOlder({ path, entries }) {
  const known = new Set(entries.map(keyOf));
  const isNew = (entry) => !known.has(keyOf(entry));
  const last = entries.at(-1).ended;
  let page = await request("GET", `${path}&before=${last + INSTANT_SECONDS}`);
  if (!page.some(isNew)) page = await request("GET", `${path}&before=${last}`);
  return { entries: [...entries, ...page.filter(isNew)], hasOlder: page.length === PAGE_LENGTH };
}

function want(which) {
  if (state.history) state.history.wants = which;
  changed();
  stale();
}

export function historyView(group) {
  const { fields, terms, path } = filters(group);
  const onsubmit = (event) => {
    event.preventDefault();
    want("newest");
  };
  const python = program([
    `for entry in cluster.history(${[PAGE_LENGTH, ...keywords(terms)].join(", ")}):`,
    "    print(entry.kind, entry.name, entry.owner, entry.outcome, entry.gpu_hours)",
  ]);
  const controls = Object.values(fields).map(({ view }) => view);
  const isBusy = state.history?.path !== path || Boolean(state.history.wants);
  return [
    h("h1", "History"),
    h("p.hint", "Groups and runs that have ended, newest first. A group's GPU-hours include those of its runs."),
    h(
      "div.stack",
      h(
        "form.card.action",
        { onsubmit, oninput: stale },
        h("div.fields", controls, h("button.primary", "Refresh")),
        h("details", h("summary", "curl and Python"), snippets({ method: "GET", path }, python)),
      ),
      h("section.card", { "aria-label": "Entries", "aria-busy": String(isBusy) }, entryList(state.history)),
    ),
  ];
}

function entryList(history) {
  if (!history) return empty("Loading…");
  if (history.error) return errorBox(history.error);
  if (!history.entries.length) return empty("Nothing that has ended matches.");
  return [
    h("ul.history", history.entries.map(entryView)),
    history.hasOlder && h("p.note", h("button", { onclick: () => want("older") }, "Show older")),
  ];
}

function usage({ gpus, started, ended, gpu_hours }) {
  return [count(gpus, "GPU"), `for ${duration(ended - started)}`, count(Number(gpu_hours.toFixed(2)), "GPU-hour")];
}

function entryView(entry) {
  const facts = [
    entry.owner,
    ...(entry.started === null ? ["never started"] : usage(entry)),
    `ended ${dateAndTime(entry.ended)}`,
  ];
  const groupLink = (name) => h("a", { href: `#/history/${entry.group_id}` }, name);
  const title =
    entry.kind === "run" ? [h("strong", entry.name), " in ", groupLink(entry.group)] : groupLink(entry.name);
  return h(
    "li",
    { key: keyOf(entry) },
    h("div", badge(entry.outcome), " ", h("span.hint", `${entry.kind} `), title),
    h("div.hint", joined(facts)),
    entry.reason && reasonView(withoutEscapes(entry.reason)),
    logsView(entry),
  );
}

/** A failure comes with its traceback, which is folded away. */
function reasonView(reason) {
  const [first, ...rest] = reason.split("\n");
  const summary = inPageWords(first);
  return rest.length ? h("details.reason", h("summary", summary), trace(rest.join("\n"))) : h("div.reason", summary);
}

function logsView({ logs, owner, started }) {
  if (logs) return h("details", h("summary", "End of the logs"), trace(logs));
  const isWithheld = started !== null && !speaksFor(owner);
  return isWithheld && h("div.hint", `Only ${owner} and the administrator can read its logs.`);
}
