// What the page knows, and its requests to the service.

import { inPageWords } from "./wording.js";

const DEFERRED_TRIES = 20;

/** All that the next one to sign in must not inherit. */
const signedOut = () => ({
  about: null,
  me: null,
  topology: null,
  groups: [],
  ended: [],
  releasedHere: new Set(),
  detail: null,
  history: null,
  users: null,
  newTokens: new Map(),
  selected: new Set(),
  fields: {},
  outcomes: {},
});

export const state = {
  token: sessionStorage.getItem("token"),
  offline: false,
  offlineReason: null,
  refusal: null,
  document: null,
  ...signedOut(),
};

export const groupPath = (id) => `/v1/groups/${encodeURIComponent(id)}`;

export const changed = () => dispatchEvent(new Event("changed"));
export const stale = () => dispatchEvent(new Event("stale"));

export function signIn(token, refusal = null) {
  Object.assign(state, signedOut(), { token, refusal });
  token ? sessionStorage.setItem("token", token) : sessionStorage.removeItem("token");
  dispatchEvent(new Event("token"));
}

/** Keeps every digit of integers that JavaScript's numbers would round. */
export const parse = (text) =>
  JSON.parse(text, (_, value, { source } = {}) =>
    typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER && source ? JSON.rawJSON(source) : value,
  );

const isFromGateway = (status) => status >= 502 && status <= 504;

/**
 * Returns a successful response. An error from the service has its `status`, one from a proxy has `proxyStatus`,
 * and one with neither means no answer.
 */
export async function send(method, path, body, signal) {
  const { token } = state;
  const response = await fetch(path.slice(1), {
    method,
    headers: { Authorization: `Bearer ${token}`, "Content-Type": "application/json", Prefer: "respond-async" },
    body: body && JSON.stringify(body),
    cache: "no-store", // The browser's cache would make a second tab's event stream wait for the first one's.
    signal,
  });
  if (response.ok) return response;
  const problem = response.headers.get("Content-Type") === "application/problem+json" ? await response.json() : {};
  if (!String(problem.type).startsWith("urn:gpumuster:")) {
    const answer = `${response.status} ${response.statusText}`.trim();
    const doubt = method !== "GET" && isFromGateway(response.status) ? " The request may have been carried out." : "";
    throw Object.assign(new Error(`A proxy in front of the service answered ${answer}.${doubt}`), {
      proxyStatus: response.status,
    });
  }
  if (problem.status === 401 && token === state.token) signIn(null, inPageWords(problem.detail));
  throw Object.assign(new Error(problem.detail), { status: problem.status });
}

/** Asks for a reply that the service has deferred. That is harmless, so it outlasts a short fault of a proxy. */
async function fetchDeferred(location) {
  for (let tries = 1; ; tries++) {
    try {
      return await send("GET", location);
    } catch (error) {
      if (!isFromGateway(error.proxyStatus) || tries === DEFERRED_TRIES) throw error;
      await new Promise((resolve) => setTimeout(resolve, 1000));
    }
  }
}

/** Sends a request, and returns its JSON reply. */
export async function request(method, path, body) {
  let response = await send(method, path, body, method === "GET" ? AbortSignal.timeout(15000) : null);
  while (response.headers.get("Preference-Applied") === "respond-async") {
    response = await fetchDeferred((await response.json()).location);
  }
  const text = await response.text();
  return text && parse(text);
}
