// The REST reference, made from the OpenAPI document.

import { h } from "./dom.js";
import { code, empty, section, table } from "./parts.js";
import { curl, tokenHint } from "./snippets.js";
import { state } from "./state.js";

export function referenceView() {
  if (!state.document) return [empty("Loading…")];
  const routes = Object.entries(state.document.paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, about]) => ({ path, method: method.toUpperCase(), ...about })),
  );
  const tags = [...new Set(routes.map((route) => route.tags[0]))];
  return [
    h("h1", "REST API"),
    h(
      "p.hint",
      "Send the token as a bearer token. Errors are RFC 9457 problem details. /openapi.json has all of this for tools.",
    ),
    tokenHint(),
    h(
      "div.stack",
      tags.map((tag) => section(tag, routes.filter((route) => route.tags[0] === tag).map(routeView))),
    ),
  ];
}

function routeView({ method, path, summary, description, parameters = [], requestBody, responses }) {
  const body = requestBody?.content["application/json"];
  const fields = [
    ...parameters.map(({ name, schema, description, in: place }) => [name, place, typeOf(schema), description ?? ""]),
    ...Object.entries(resolved(body?.schema).properties ?? {}).map(([name, schema]) => [
      name,
      "body",
      typeOf(schema),
      schema.description ?? "",
    ]),
  ];
  const filled = path.replace(/{(\w+)}/g, (_, name) => parameters.find((parameter) => parameter.name === name).example);
  const [[status, success], ...others] = Object.entries(responses);
  const example = Object.values(success.content ?? {}).find((content) => content.example)?.example;
  return h(
    "details.route",
    h("summary", h("code", h("strong", method), ` ${path}`), " ", h("span.hint", summary)),
    h("p", description),
    fields.length > 0 && table(["Field", "In", "Type", ""], fields),
    code(curl({ method, path: filled, body: body?.example })),
    code(`${status} ${JSON.stringify(example, null, 2) ?? ""}`),
    table(
      ["Status", "Meaning"],
      others.map(([status, { description }]) => [status, description]),
    ),
  );
}

function resolved(schema = {}) {
  const name = (schema.anyOf?.[0] ?? schema).$ref?.split("/").pop();
  return name ? state.document.components.schemas[name] : schema;
}

function typeOf(schema) {
  const kinds = (schema.anyOf ?? [schema]).filter((kind) => kind.type !== "null");
  const words = kinds.flatMap((kind) => kind.enum ?? kind.const ?? kind.type ?? "any").join(" | ");
  return schema.default == null ? words : `${words} = ${JSON.stringify(schema.default)}`;
}
