// Signs in, chooses the view, and keeps it fresh.

import { clusterView } from "./cluster.js";
import { h, render } from "./dom.js";
import { groupView, loadGroup } from "./group.js";
import { empty, field } from "./parts.js";
import { referenceView } from "./reference.js";
import { request, signIn, state } from "./state.js";

const REFRESH_MILLISECONDS = 1000;
const root = document.documentElement;

const route = () => location.hash.split("/").slice(1);

function view() {
  const [kind, id] = route();
  if (!state.token) return [signInView()];
  if (!state.topology) return [empty(state.offline ? "Waiting for the service…" : "Loading…")];
  return kind === "groups" ? groupView(id) : kind === "api" ? referenceView() : clusterView();
}

function signInView() {
  const token = field("token", "Token", { type: "password", required: true, autofocus: true, pattern: "\\s*[!-~]+\\s*" });
  const onsubmit = (event) => {
    event.preventDefault();
    signIn(token.value);
    delete state.fields.token;
    refresh();
  };
  return h(
    "form.card.narrow",
    { onsubmit },
    h("h1", "Sign in"),
    h("p.hint", h("code", "gpumuster serve"), " prints a link that signs in, and says which file holds the token."),
    h("div.fields", token.view, h("button.primary", "Sign in")),
    state.refusal && h("pre.error", { role: "alert" }, state.refusal),
  );
}

function switchTheme() {
  const dark = (root.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches && "dark")) === "dark";
  localStorage.setItem("theme", (root.dataset.theme = dark ? "light" : "dark"));
}

function draw() {
  const dashboard = state.about?.dashboard_url;
  const header = h(
    "header",
    h("a.brand", { href: "#/" }, h("img", { src: "static/icon.svg", alt: "", width: 18, height: 18 }), "gpumuster"),
    h(
      "nav",
      state.token && [h("a", { href: "#/" }, "Cluster"), h("a", { href: "#/api" }, "API")],
      dashboard && h("a", { href: dashboard, target: "_blank" }, "Ray dashboard"),
      h("button", { onclick: switchTheme }, "Theme"),
      state.token && h("button", { onclick: () => (signIn(null), draw()) }, "Sign out"),
    ),
  );
  const notice = state.offline && h("p.banner", "Disconnected. What you see may be out of date. Trying again…");
  const main = h("main", { key: `${Boolean(state.token)}${location.hash}`, class: state.offline && "stale" }, view());
  render(document.getElementById("page"), [header, h("div", { role: "alert" }, notice), main]);
}

async function load() {
  const [kind, id] = route();
  state.about ??= await request("GET", "/v1/cluster");
  const [topology, groups] = await Promise.all([request("GET", "/v1/topology"), request("GET", "/v1/groups")]);
  Object.assign(state, { topology, groups });
  if (kind === "groups") await loadGroup(id);
  if (kind === "api") state.document ??= await request("GET", "/openapi.json");
}

let timer;
let loading = Promise.resolve();

/** One load at a time, so that an old answer never follows a new one. */
function refresh() {
  loading = loading.then(async () => {
    clearTimeout(timer);
    try {
      if (state.token && !document.hidden) await load();
      state.offline = false;
    } catch (error) {
      error.status === 403 ? signIn(null, error.message) : (state.offline = error.status !== 401);
    }
    timer = setTimeout(refresh, REFRESH_MILLISECONDS);
    draw();
  });
}

function arrive() {
  if (location.hash.startsWith("#token=")) {
    signIn(new URLSearchParams(location.hash.slice(1)).get("token"));
    history.replaceState(null, "", "#/");
  }
  if (!state.topology || route()[0] !== "groups") draw(); // A new group would flash up as unknown.
  refresh();
}

if (localStorage.getItem("theme")) root.dataset.theme = localStorage.getItem("theme");
addEventListener("hashchange", arrive);
addEventListener("changed", () => route()[0] === "groups" && !state.detail ? refresh() : draw());
addEventListener("stale", refresh);
document.addEventListener("visibilitychange", refresh);
arrive();
