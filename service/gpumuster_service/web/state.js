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
}

/** Keeps every digit of integers that JavaScript's numbers would round. */
export const parse = (text) =>
  JSON.parse(text, (_, value, { source } = {}) =>
    typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER && source ? JSON.rawJSON(source) : value,
  );

/** An error from the service has its `status`. One without means that the service did not answer. */
export async function request(method, path, body) {
  const response = await fetch(path.slice(1), {
    method,
    headers: { Authorization: `Bearer ${state.token}`, "Content-Type": "application/json" },
    body: body && JSON.stringify(body),
    signal: method === "GET" ? AbortSignal.timeout(15000) : null,
  });
  const text = await response.text();
  if (response.ok) return text && parse(text);
  const problem = response.headers.get("Content-Type") === "application/problem+json" ? JSON.parse(text) : {};
  if (problem.status === 401) signIn(null, "That token is wrong.");
  throw Object.assign(new Error(problem.detail ?? `The server answered ${response.status}.`), { status: problem.status });
}
