// The curl and Python forms of a request. Each runs as it stands, and takes the token from the environment.

import { isAdmin } from "./caller.js";
import { h } from "./dom.js";
import { code } from "./parts.js";

const SPECIAL_FLOATS = { NaN: 'float("nan")', Infinity: 'float("inf")', "-Infinity": 'float("-inf")' };

const shellWord = (word) => `'${word.replaceAll("'", "'\\''")}'`;
const urlOf = (path) => new URL(`.${path}`, document.baseURI).href;

/** curl reads the header from its input, because every user of a machine can see the arguments of a process. */
export function curl({ method, path, body }) {
  const words = [`curl --fail-with-body -X ${method} ${shellWord(urlOf(path))}`];
  if (body) words.push(`-d ${shellWord(JSON.stringify(body))}`);
  words.push("-H @- <<END\nAuthorization: Bearer ${GPUMUSTER_TOKEN:?}\nEND");
  return words.join(" \\\n  ");
}

/** A JSON value as Python source. */
export function literal(value) {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  if (typeof value !== "object" || JSON.isRawJSON(value)) return JSON.stringify(value);
  return `{${Object.entries(value)
    .map(([key, item]) => `${literal(key)}: ${literal(item)}`)
    .join(", ")}}`;
}

/** A tensor's values as Python source. Among them, and only there, "NaN" and "Infinity" are numbers. */
export function numbersLiteral(value) {
  if (Array.isArray(value)) return `[${value.map(numbersLiteral).join(", ")}]`;
  return typeof value === "string" && Object.hasOwn(SPECIAL_FLOATS, value) ? SPECIAL_FLOATS[value] : literal(value);
}

/** `{ op: "sum" }` as `['op="sum"']`. As in JSON, what is undefined is left out. */
export const keywords = (terms) =>
  Object.entries(terms)
    .filter(([, value]) => value !== undefined)
    .map(([name, value]) => `${name}=${literal(value)}`);

/** A whole program, whose `lines` can use `cluster`. */
export function program(lines, imports = []) {
  return [
    ...["gpumuster as gm", ...imports].map((module) => `import ${module}`),
    "",
    "# The token comes from GPUMUSTER_TOKEN.",
    `cluster = gm.connect(${literal(urlOf("/").slice(0, -1))})`,
    ...lines,
  ].join("\n");
}

/** A whole program, whose `lines` can use `group`. */
export const groupProgram = (group, lines, imports) =>
  program([`group = cluster.find(${literal(group.name)})`, ...lines], imports);

export const tokenHint = () =>
  h(
    "p.hint",
    "Export the token as ",
    h("code", "GPUMUSTER_TOKEN"),
    " first. ",
    isAdmin() && [h("code", "gpumuster serve"), " says which file holds it."],
  );

export const snippets = (call, python) => [tokenHint(), code(curl(call)), code(python)];
