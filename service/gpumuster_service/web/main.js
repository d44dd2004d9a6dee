// Signs in, chooses the view, and keeps it fresh.

import { forgetHiddenOutcomes } from "./action.js";
import { callerView, isAdmin, loadAbout, loadCaller } from "./caller.js";
import { clusterView } from "./cluster.js";
import { h, render, renderLive } from "./dom.js";
import { lacksReasons, loadReasons } from "./ended.js";
import { follow } from "./events.js";
import { findGroup, groupView, loadGroup } from "./group.js";
import { forgetHistory, historyView, loadHistory } from "./history.js";
import { empty, field } from "./parts.js";
import { referenceView } from "./reference.js";
import { request, signIn, state } from "./state.js";
import { loadUsers, usersView } from "./users.js";

const RECONNECT_MILLISECONDS = 1000;
const RELOAD_MILLISECONDS = 2000; // After a load that has failed.
const ACTIVITY_MILLISECONDS = 300; // A group that prints all the time is fetched no more often than this.
const READINGS_SHARE = 0.1; // The part of the time that drawing new readings may take.
const TICK_MILLISECONDS = 1000;
const VIEWS = new Map(
  Object.entries({ groups: groupView, history: historyView, users: usersView, api: referenceView }),
);
const root = document.documentElement;

const route = () => location.hash.split("/").slice(1);

function view() {
  const [kind, id] = route();
  if (!state.token) return [signInView()];
  if (!state.topology) return [empty(state.offline ? "Waiting for the service…" : "Loading…")];
  return (VIEWS.get(kind) ?? clusterView)(id);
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
    h("p.hint", "On a team's cluster, the administrator gives you a token of your own."),
    h("div.fields", token.view, h("button.primary", "Sign in")),
    state.refusal && !token.value && h("pre.error", { role: "alert" }, state.refusal),
  );
}

function switchTheme() {
  const dark = (root.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches && "dark")) === "dark";
  localStorage.setItem("theme", (root.dataset.theme = dark ? "light" : "dark"));
}

function draw() {
  const dashboard = isAdmin() && state.about.dashboard_url; // It takes only the administrator's token.
  const link = (href, text) => h("a", { key: href, href }, text);
  const header = h(
    "header",
    h("a.brand", { href: "#/" }, h("img", { src: "static/icon.svg", alt: "", width: 18, height: 18 }), "gpumuster"),
    h(
      "nav",
      state.token && [link("#/", "Cluster"), link("#/history", "History")],
      isAdmin() && link("#/users", "Users"),
      state.token && link("#/api", "API"),
      dashboard && h("a", { href: dashboard, target: "_blank" }, "Ray dashboard"),
      callerView(),
      h("button", { key: "theme", onclick: switchTheme }, "Theme"),
      state.token && h("button", { key: "out", onclick: () => signIn(null) }, "Sign out"),
    ),
  );
  const notice =
    state.offline &&
    h("p.banner", "Disconnected. ", state.offlineReason, "What you see may be out of date. Trying again…");
  const main = h("main", { key: `${Boolean(state.token)}${location.hash}`, class: state.offline && "stale" }, view());
  render(document.getElementById("page"), [header, h("div.notices", { role: "alert" }, notice), main]);
  forgetHiddenOutcomes();
}

let drawing = false;
let drawMilliseconds = 0;
let readingsTimer = null;

/** Draws once for a burst of events. */
function drawSoon() {
  if (drawing) return;
  drawing = true;
  requestAnimationFrame(() => {
    drawing = false;
    const began = performance.now();
    draw();
    drawMilliseconds = performance.now() - began;
  });
}

/** Readings come every second, and drawing 4,096 GPUs takes a fifth of one. So a large cluster is drawn less often. */
function drawReadings() {
  readingsTimer ??= setTimeout(() => {
    readingsTimer = null;
    drawSoon();
  }, drawMilliseconds / READINGS_SHARE);
}

const openGroup = () => (route()[0] === "groups" ? findGroup(route()[1]) : undefined);

let loading = Promise.resolve();
let loadQueued = false;
let loadTimer = null;
let callerIsOutdated = true;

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
      if (route()[0] === "history") await loadHistory(route()[1]);
      if (route()[0] === "users") await loadUsers();
      const complete = await loadGroup(openGroup());
      if (!complete) loadAfter(RELOAD_MILLISECONDS);
      await loadReasons(route()[0] === "groups" && !openGroup() && route()[1]);
      if (callerIsOutdated) {
        callerIsOutdated = false;
        await loadCaller();
      }
    } catch {
      callerIsOutdated = true;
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
  if (name === "readings") return drawReadings();
  const group = openGroup();
  const openNow = JSON.stringify(group);
  if (name === "connected") {
    state.offline = false;
    if (state.detail) state.detail.outdated = true;
    callerIsOutdated = true;
    load();
  } else if (name === "nodes") {
    callerIsOutdated = true; // GPUs may have changed hands.
    loadAfter(ACTIVITY_MILLISECONDS);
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
    let reason = null;
    try {
      await loadAbout(signal);
      await follow(signal, (name, data) => {
        answered = true;
        onEvent(name, data);
      });
    } catch (error) {
      answered = false;
      if (error.proxyStatus || error.status === 403) reason = `${error.message} `;
    }
    if (signal.aborted) return;
    state.offlineReason = reason;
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
  forgetHistory();
  if (route()[0] !== "users") state.newTokens.clear();
  draw();
  reload();
}

/** After something that the user has done. No event tells of a new quota, so this is when to ask for it. */
function reload() {
  callerIsOutdated ||= !isAdmin();
  load();
}

if (localStorage.getItem("theme")) root.dataset.theme = localStorage.getItem("theme");
arrive();
connect();
addEventListener("hashchange", arrive);
addEventListener("changed", draw);
addEventListener("stale", reload);
addEventListener("token", connect);
document.addEventListener("visibilitychange", connect);
setInterval(() => document.hidden || renderLive(), TICK_MILLISECONDS);
