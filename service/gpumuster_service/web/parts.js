// The pieces that the views are made of.

import { h } from "./dom.js";
import { changed, state } from "./state.js";

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
export const badge = (word) => h(`span.badge.${word}`, word);
export const empty = (...words) => h("p.empty", words);
export const section = (title, ...body) => h("section.card", { "aria-label": title }, h("h2", title), body);
export const groupLink = (group) => h("a", { href: `#/groups/${group.id}` }, group.name);

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${Number((bytes / 1024 ** power).toPrecision(3))} ${["bytes", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

const hues = new Map();

/** Each new name gets a hue far from the last few, and keeps it. Red is left to errors. */
export function colour(name) {
  if (!hues.has(name)) hues.set(name, 30 + ((185 + hues.size * 111) % 290));
  return `--hue: ${hues.get(name)}`;
}

/** Leaves out the facts that are false, and puts a dot between the others. */
export const joined = (facts) => facts.filter(Boolean).map((fact, index) => [index > 0 && " · ", fact]);

/** With `keys`, one for each row, a row keeps its focus and selection when others come and go. */
export const table = (headings, rows, keys = []) =>
  h(
    "div.scroll",
    h(
      "table",
      h(
        "thead",
        h(
          "tr",
          headings.map((heading) => h("th", { scope: "col" }, heading)),
        ),
      ),
      h(
        "tbody",
        rows.map((row, index) =>
          h(
            "tr",
            { key: keys[index] },
            row.map((cell) => h("td", [cell])),
          ),
        ),
      ),
    ),
  );

/**
 * A labelled input or, with `choices`, a menu, or with `rows`, a box for lines.
 * Its value is kept in `state.fields` once it has been edited.
 */
export function field(key, label, { initial = "", choices, ...attributes } = {}) {
  const edited = state.fields[key];
  const unedited = String(choices?.[0] ?? initial);
  const value = edited === undefined || (choices && !choices.includes(edited)) ? unedited : edited;
  const oninput = (event) => {
    state.fields[key] = event.target.value;
    changed();
  };
  const control = choices
    ? h(
        "select",
        { id: key, value, oninput, ...attributes },
        choices.map((choice) => h("option", choice)),
      )
    : h(attributes.rows ? "textarea" : "input", {
        id: key,
        value,
        oninput,
        autocomplete: "off",
        spellcheck: "false",
        ...attributes,
      });
  const view = h("div.field", { key }, h("label", { for: key }, label), control);
  return { value: value.trim(), isEdited: value !== unedited, view };
}

/** A field whose `number` is undefined while it is empty. The service checks the range, and says what is wrong. */
export function numberField(key, label, placeholder, initial) {
  const typed = field(key, label, { initial: initial ?? "", placeholder, type: "number", step: "any" });
  return { ...typed, number: typed.value ? Number(typed.value) : undefined };
}

// A terminal's sequences: for colours and the cursor, for titles and links, and the short ones.
const ESCAPES = /\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])/g;

export const withoutEscapes = (text) => text.replace(ESCAPES, "");
export const code = (text) => h("pre", { tabindex: 0 }, text);
export const errorBox = (text) => h("pre.error", withoutEscapes(text));
export const trace = (text, kind) => h("pre.trace", { class: kind, tabindex: 0 }, withoutEscapes(text));
