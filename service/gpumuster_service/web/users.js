// The administrator's view of the named users: add them, change their limits, replace their tokens, remove them.

import { action } from "./action.js";
import { holding, isAdmin } from "./caller.js";
import { h } from "./dom.js";
import { code, count, empty, field, numberField, section, table } from "./parts.js";
import { keywords, literal, program } from "./snippets.js";
import { changed, request, state } from "./state.js";

const LIMITS = ["max_gpus", "max_priority"]; // In the order of their fields.

let openUser = null; // The name of the one user whose forms are shown.

const userPath = (name) => `/v1/users/${encodeURIComponent(name)}`;

export async function loadUsers() {
  if (isAdmin()) state.users = await request("GET", "/v1/users");
}

export function usersView() {
  if (!isAdmin()) return [h("h1", "Users"), h("p.hint", "Only the administrator can see and change the users.")];
  const open = state.users?.find((user) => user.name === openUser);
  return [
    h("h1", "Users"),
    h("p.hint", "Each has a token of their own. They see every group, and can use only theirs."),
    h(
      "div.columns",
      h("div.stack", [...state.newTokens].map(tokenCard), h("div", { key: "list" }, userList())),
      h(
        "div.stack",
        open ? section(`Change ${open.name}`, limitsForm(open), tokenForm(open), removeForm(open)) : "",
        h("div", { key: "add" }, section("New user", addForm())),
      ),
    ),
  ];
}

function userList() {
  if (!state.users?.length) return section("Named users", empty(state.users ? "No users yet." : "Loading…"));
  const changeButton = ({ name }) => {
    const onclick = () => {
      openUser = openUser === name ? null : name;
      forgetLimits(name);
      changed();
    };
    const attributes = { onclick, "aria-label": `Change ${name}`, "aria-expanded": String(openUser === name) };
    return h("button.small", attributes, "Change");
  };
  const rows = state.users.map((user) => [user.name, holding(user), `up to ${user.max_priority}`, changeButton(user)]);
  const names = state.users.map((user) => user.name);
  return section("Named users", table(["Name", "Holds", "Priority", ""], rows, names));
}

function tokenCard([name, token]) {
  const onclick = () => {
    state.newTokens.delete(name);
    changed();
  };
  return h(
    "section.card.fresh",
    { key: `token ${name}`, "aria-label": `Token of ${name}` },
    h("div.title", h("h2", `Token of ${name}`), h("button.small", { onclick, autofocus: true }, "Hide")),
    h("p.hint", "Copy it now. The service keeps only its hash, so it cannot be shown again."),
    code(token),
  );
}

/** Without a `user`, they are those of a new one. */
function limitFields(user) {
  const name = user?.name ?? "";
  const quota = numberField(`quota-${name}`, "Quota of GPUs", "no limit", user?.max_gpus);
  const priority = numberField(`max-priority-${name}`, "Highest priority", "0", user?.max_priority);
  return { fields: [quota, priority], limits: { max_gpus: quota.number ?? null, max_priority: priority.number ?? 0 } };
}

function forgetLimits(name) {
  delete state.fields[`quota-${name}`];
  delete state.fields[`max-priority-${name}`];
}

function addForm() {
  const name = field("user-name", "Name");
  const { fields, limits } = limitFields();
  return action("add user", "Add user", {
    fields: [name, ...fields],
    method: "POST",
    path: "/v1/users",
    body: { name: name.value, ...limits },
    python: program([`print(cluster.add_user(${[literal(name.value), ...keywords(limits)].join(", ")}))`]),
    fault: !name.value && "Give the user a name.",
    done({ token }) {
      state.newTokens.set(name.value, token);
      delete state.fields["user-name"];
    },
  });
}

/** It sends only what was edited, since somebody else may have changed the other limit meanwhile. */
function limitsForm(user) {
  const { fields, limits: shown } = limitFields(user);
  const limits = Object.fromEntries(Object.entries(shown).filter(([name]) => fields[LIMITS.indexOf(name)].isEdited));
  return action(`limits ${user.name}`, "Save limits", {
    fields,
    method: "PATCH",
    path: userPath(user.name),
    body: limits,
    python: program([`cluster.update_user(${[literal(user.name), ...keywords(limits)].join(", ")})`]),
    done() {
      forgetLimits(user.name);
      openUser = null;
    },
  });
}

function tokenForm({ name }) {
  return action(`token ${name}`, "Replace token", {
    method: "POST",
    path: `${userPath(name)}/token`,
    python: program([`print(cluster.replace_token(${literal(name)}))`]),
    danger: true,
    confirm: `Replace the token of ${name}? The old one ends at once. Their jobs and detached groups stay.`,
    done: ({ token }) => state.newTokens.set(name, token),
  });
}

function removeForm({ name }) {
  const groups = state.groups.filter((group) => group.owner === name).length;
  return action(`remove ${name}`, "Remove user", {
    method: "DELETE",
    path: userPath(name),
    python: program([`cluster.remove_user(${literal(name)})`]),
    danger: true,
    confirm: `Remove ${name}? This ends their token, and releases their groups. They have ${count(groups, "group")}.`,
    done() {
      state.newTokens.delete(name);
      openUser = null;
    },
  });
}
