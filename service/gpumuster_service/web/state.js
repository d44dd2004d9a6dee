// What the page knows, and its requests to the service.

export const state = {
  token: sessionStorage.getItem("token"),
  offline: false,
  refusal: null,
  about: null,
  topology: null,
  groups: [],
  detail: null,
  document: null,
  selected: new Set(),
  fields: {},
  outcomes: {},
};

export const changed = () => dispatchEvent(new Event("changed"));
export const stale = () => dispatchEvent(new Event("stale"));

export function signIn(token, refusal = null) {
  Object.assign(state, { token, refusal, topology: null, about: null, detail: null });
  token ? sessionStorage.setItem("token", token) : sessionStorage.removeItem("token");
  dispatchEvent(new Event("token"));
}

/** Keeps every digit of integers that JavaScript's numbers would round. */
export const parse = (text) =>
  JSON.parse(text, (_, value, { source } = {}) =>
    typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER && source ? JSON.rawJSON(source) : value,
  );

/** Returns a successful response. An error from the service has its `status`, and one without means no answer. */
export async function send(method, path, body, signal) {
  const { token } = state;
  const response = await fetch(path.slice(1), {
    method,
    headers: { Authorization: `Bearer ${token}`, "Content-Type": "application/json" },
    body: body && JSON.stringify(body),
    cache: "no-store", // The browser's cache would make a second tab's event stream wait for the first one's.
    signal,
  });
  if (response.ok) return response;
  const problem = response.headers.get("Content-Type") === "application/problem+json" ? await response.json() : {};
  if (problem.status === 401 && token === state.token) signIn(null, "That token is wrong.");
  throw Object.assign(new Error(problem.detail ?? `The server answered ${response.status}.`), { status: problem.status });
}

/** Sends a request, and returns its JSON reply. */
export async function request(method, path, body) {
  const response = await send(method, path, body, method === "GET" ? AbortSignal.timeout(15000) : null);
  const text = await response.text();
  return text && parse(text);
}
