// Signs in, chooses the view, and keeps it fresh.

import { forgetHiddenOutcomes } from "./action.js";
import { clusterView } from "./cluster.js";
import { h, render } from "./dom.js";
import { lacksReasons, loadReasons } from "./ended.js";
import { follow } from "./events.js";
import { findGroup, groupView, loadGroup } from "./group.js";
import { empty, field } from "./parts.js";
import { referenceView } from "./reference.js";
import { request, signIn, state } from "./state.js";

const RECONNECT_MILLISECONDS = 1000;
const RELOAD_MILLISECONDS = 2000; // After a load that has failed.
const ACTIVITY_MILLISECONDS = 300; // A group that prints all the time is fetched no more often than this.
const root = document.documentElement;

const route = () => location.hash.split("/").slice(1);

function view() {
  const [kind, id] = route();
  if (!state.token) return [signInView()];
  if (!state.topology) return [empty(state.offline ? "Waiting for the service…" : "Loading…")];
  return kind === "groups" ? groupView(id) : kind === "api" ? referenceView() : clusterView();
}

function signInView() {
  const token = field("token", "Token", {
    type: "password",
    required: true,
    autofocus: true,
    pattern: "\\s*[!-~]+\\s*",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    delete state.fields.token;
    signIn(token.value);
  };
  return h(
    "form.card.narrow",
    { onsubmit },
    h("h1", "Sign in"),
    h("p.hint", h("code", "gpumuster serve"), " prints a link that signs in, and says which file holds the token."),
    h("div.fields", token.view, h("button.primary", "Sign in")),
    state.refusal && !token.value && h("pre.error", { role: "alert" }, state.refusal),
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
      state.token && h("button", { onclick: () => signIn(null) }, "Sign out"),
    ),
  );
  const notice =
    state.offline &&
    h("p.banner", "Disconnected. ", state.proxyError, "What you see may be out of date. Trying again…");
  const main = h("main", { key: `${Boolean(state.token)}${location.hash}`, class: state.offline && "stale" }, view());
  render(document.getElementById("page"), [header, h("div.notices", { role: "alert" }, notice), main]);
  forgetHiddenOutcomes();
}

let drawing = false;

/** Draws once for a burst of events. */
function drawSoon() {
  if (drawing) return;
  drawing = true;
  requestAnimationFrame(() => {
    drawing = false;
    draw();
  });
}

const openGroup = () => (route()[0] === "groups" ? findGroup(route()[1]) : undefined);

let loading = Promise.resolve();
let loadQueued = false;
let loadTimer = null;

/** Fetches what the view needs beyond the events. One load at a time, so that an old answer never follows a new one. */
function load() {
  if (loadQueued) return;
  loadQueued = true;
  loading = loading.then(async () => {
    loadQueued = false;
    clearTimeout(loadTimer);
    loadTimer = null;
    if (!state.topology || state.offline || document.hidden) return; // It is called again once the page has connected.
    try {
      if (route()[0] === "api") state.document ??= await request("GET", "/openapi.json");
      const complete = await loadGroup(openGroup());
      if (!complete) loadAfter(RELOAD_MILLISECONDS);
      await loadReasons(route()[0] === "groups" && !openGroup() && route()[1]);
    } catch {
      loadAfter(RELOAD_MILLISECONDS);
    }
    drawSoon();
  });
}

function loadAfter(milliseconds) {
  loadTimer ??= setTimeout(load, milliseconds);
}

let openBefore;

function onEvent(name, data) {
  const group = openGroup();
  const openNow = JSON.stringify(group);
  if (name === "connected") {
    state.offline = false;
    if (state.detail) state.detail.outdated = true;
    load();
  } else if (name === "groups" && (openNow !== openBefore || lacksReasons())) {
    load();
  } else if (name === "activity" && data.includes(group?.id)) {
    loadAfter(ACTIVITY_MILLISECONDS);
  }
  openBefore = openNow;
  drawSoon();
}

let connection;

/** Closes the event stream, and opens a new one unless the tab is hidden: browsers allow six connections to a host. */
async function connect() {
  connection?.abort();
  connection = new AbortController();
  const { signal } = connection;
  if (!state.token) state.offline = false;
  draw();
  while (state.token && !document.hidden && !signal.aborted) {
    let answered = false;
    let proxyError = null;
    try {
      state.about ??= await request("GET", "/v1/cluster");
      await follow(signal, (name, data) => {
        answered = true;
        onEvent(name, data);
      });
    } catch (error) {
      answered = false;
      if (error.proxyStatus) proxyError = `${error.message} `;
      if (error.status === 403 && !signal.aborted) signIn(null, error.message);
    }
    if (signal.aborted) return;
    state.proxyError = proxyError;
    state.offline = !answered; // A stream that ends in good order earns the banner only if the next one fails.
    draw();
    await new Promise((resolve) => setTimeout(resolve, RECONNECT_MILLISECONDS));
  }
}

function arrive() {
  if (location.hash.startsWith("#token=")) {
    const token = new URLSearchParams(location.hash.slice(1)).get("token");
    history.replaceState(null, "", "#/");
    signIn(token);
  }
  draw();
  load();
}

if (localStorage.getItem("theme")) root.dataset.theme = localStorage.getItem("theme");
arrive();
connect();
addEventListener("hashchange", arrive);
addEventListener("changed", draw);
addEventListener("stale", load);
addEventListener("token", connect);
document.addEventListener("visibilitychange", connect);
