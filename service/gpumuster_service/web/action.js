// A form that sends one request, and shows its outcome.

import { h } from "./dom.js";
import { empty } from "./parts.js";
import { snippets } from "./snippets.js";
import { changed, request, stale, state } from "./state.js";

/**
 * A form whose button sends one request, with its outcome and its curl and Python equivalents below.
 * With `fault` it cannot be sent, and with `confirm` it asks first.
 */
export function action(key, label, { fields = [], python, fault, confirm, done, show, danger, ...call }) {
  const outcome = state.outcomes[key] ?? {};
  const onsubmit = async (event) => {
    event.preventDefault();
    if (outcome.busy || (confirm && !window.confirm(confirm))) return;
    state.outcomes[key] = { busy: true };
    changed();
    try {
      const reply = await request(call.method, call.path, call.body);
      state.outcomes[key] = { view: show?.(reply) };
      done?.(reply);
    } catch (error) {
      state.outcomes[key] = { error: error.status || error.proxyStatus ? error.message : "The service did not answer." };
    }
    changed();
    stale();
  };
  const button = { class: danger && "danger", disabled: Boolean(fault), "aria-busy": String(Boolean(outcome.busy)) };
  return h(
    "form.action",
    { key, onsubmit },
    h("div.fields", fields.filter(Boolean).map((one) => one.view), h("button.primary", button, label, outcome.busy && "…")),
    h(
      "div",
      { role: "status" },
      fault && h("p.hint", fault),
      outcome.error && h("pre.error", outcome.error),
      outcome.view && h("div.result", [outcome.view]),
    ),
    h("details", h("summary", "curl and Python"), fault ? empty("Complete the form first.") : snippets(call, python)),
  );
}
