// Who is signed in, and what they may do.

import { setClock } from "./clock.js";
import { h } from "./dom.js";
import { count } from "./parts.js";
import { request, send, state } from "./state.js";

export const isAdmin = () => state.about?.user === "admin";
export const speaksFor = (owner) => isAdmin() || state.about?.user === owner;

/** Learns whose token this is, and the service's time. */
export async function loadAbout(signal) {
  const response = await send("GET", "/v1/cluster", null, AbortSignal.any([signal, AbortSignal.timeout(15000)]));
  setClock(Number(response.headers.get("Gpumuster-Clock")));
  state.about = await response.json();
}

export async function loadCaller() {
  const me = await request("GET", "/v1/me");
  if (me.name === state.about?.user) state.me = me; // Somebody else may have signed in meanwhile.
}

/** Such as "2 of 4 GPUs", or "2 GPUs" for a user without a quota. */
export const holding = ({ gpus, max_gpus }) =>
  max_gpus === null ? count(gpus, "GPU") : `${gpus.toLocaleString("en")} of ${count(max_gpus, "GPU")}`;

export const callerView = () =>
  state.me && h("span.caller", h("strong", state.me.name), h("span.hint", ` holds ${holding(state.me)}`));
