// A form that sends one request, and shows its outcome.

import { h } from "./dom.js";
import { empty, errorBox } from "./parts.js";
import { snippets } from "./snippets.js";
import { changed, request, stale, state } from "./state.js";
import { inPageWords } from "./wording.js";

const drawn = new Set();

/**
 * A form whose button sends one request, with its outcome and its curl and Python equivalents below.
 * With `fault` it cannot be sent, and with `confirm` it asks first. The outcome goes when the request changes, or when
 * `subject` does, which is any JSON that describes what the outcome is about.
 */
export function action(key, label, { fields = [], python, fault, confirm, done, show, danger, subject, ...call }) {
  const form = JSON.stringify([call, subject]);
  const outcome = currentOutcome(key, form);
  const onsubmit = async (event) => {
    event.preventDefault();
    if (outcome.busy || (confirm && !window.confirm(confirm))) return;
    state.outcomes[key] = { busy: true };
    changed();
    const answer = {};
    try {
      const reply = await request(call.method, call.path, call.body);
      answer.view = show?.(reply);
      done?.(reply);
    } catch (error) {
      answer.error = error.status || error.proxyStatus ? inPageWords(error.message) : "The service did not answer.";
    }
    state.outcomes[key] = { ...answer, time: new Date(), sentFrom: form };
    changed();
    stale();
  };
  const button = { class: danger && "danger", disabled: Boolean(fault), "aria-busy": String(Boolean(outcome.busy)) };
  const controls = fields.filter(Boolean).map((one) => one.view);
  return h(
    "form.action",
    { key, onsubmit },
    h("div.fields", controls, h("button.primary", button, label, outcome.busy && "…")),
    h("div", { role: "status" }, fault && h("p.hint", fault), outcomeView(outcome)),
    h("details", h("summary", "curl and Python"), fault ? empty("Complete the form first.") : snippets(call, python)),
  );
}

/** An outcome is always shown once, even if its form was changed while the request was on its way. */
function currentOutcome(key, form) {
  drawn.add(key);
  const outcome = state.outcomes[key];
  if (outcome && !outcome.busy) {
    outcome.shownUnder ??= form;
    if (outcome.shownUnder !== form) delete state.outcomes[key];
  }
  return state.outcomes[key] ?? {};
}

function outcomeView({ view, error, time, sentFrom, shownUnder }) {
  if (!view && !error) return null;
  const late = sentFrom !== shownUnder && " The form has changed since this was asked.";
  return [
    error ? errorBox(error) : h("div.result", [view]),
    h("p.hint", `Answered at ${time.toLocaleTimeString()}.`, late),
  ];
}

/** Call it after each drawing. A form that has left the page then comes back without its old outcome. */
export function forgetHiddenOutcomes() {
  for (const [key, outcome] of Object.entries(state.outcomes)) {
    if (outcome.shownUnder && !drawn.has(key)) delete state.outcomes[key];
  }
  drawn.clear();
}
