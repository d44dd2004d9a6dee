// Describes elements and keeps the document like the description. Strings only ever become text, never markup.

/** `h("a.button", { href }, "Go")`. Attributes may be left out, and children that are false or null are dropped. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const given = rest[0]?.constructor === Object && !rest[0].tag ? rest.shift() : {};
  const children = rest.flat(Infinity).filter((child) => child !== false && child != null);
  return {
    tag,
    attributes: { ...given, class: [...classes, given.class].filter(Boolean).join(" ") || null },
    children,
  };
}

const SVG_TAGS = new Set(["svg", "path", "title"]);

const keyOf = (description) => description?.attributes?.key;

/**
 * Changes only what differs, so that focus, selections and what is being typed survive each update.
 * A child with a `key` keeps its element when its siblings come and go. The others are matched by position.
 */
export function render(parent, children) {
  const kept = keepKeyed(parent, new Set(children.map(keyOf)));
  let next = parent.firstChild; // The first child that has not been used yet.
  for (const wanted of children) {
    const unkeyed = keyOf(next?.described) === undefined ? next : null;
    const old = keyOf(wanted) === undefined ? unkeyed : kept.get(keyOf(wanted));
    const node = old && old.described?.tag === wanted.tag ? old : create(wanted);
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
    if (old && old !== node) {
      if (old === next) next = next.nextSibling;
      old.remove();
    }
    if (wanted.tag) update(node, wanted);
    else if (node.data !== String(wanted)) node.data = wanted;
    if (node !== old && wanted.attributes?.autofocus) node.focus(); // Browsers do so only once, and not after a #.
  }
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

function create({ tag }) {
  if (!tag) return document.createTextNode("");
  return SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
}

/**
 * An element whose content depends on the time has, as its attribute `live`, a function that gives its children.
 * This draws those elements again, and no others.
 */
export function renderLive() {
  for (const element of document.querySelectorAll("[data-live]")) renderUnlessSelected(element);
}

function renderUnlessSelected(element) {
  const selection = getSelection();
  const isSelected = element.hasChildNodes() && selection.type === "Range" && selection.containsNode(element, true);
  if (!isSelected) render(element, element.described.attributes.live());
}

/** Removes the children whose keys are not among `keys`, and returns the other keyed ones by key. */
function keepKeyed(parent, keys) {
  const kept = new Map();
  for (const child of [...parent.children]) {
    const key = keyOf(child.described);
    if (key === undefined) continue;
    if (keys.has(key)) kept.set(key, child);
    else child.remove();
  }
  return kept;
}

function update(element, wanted) {
  const before = element.described?.attributes ?? {};
  element.described = wanted;
  if (wanted.attributes.live) renderUnlessSelected(element);
  else render(element, wanted.children);
  for (const name of new Set([...Object.keys(before), ...Object.keys(wanted.attributes)])) {
    const value = wanted.attributes[name];
    if (name === "value" || name === "checked") {
      if (element[name] !== value) element[name] = value ?? "";
    } else if (value === before[name] || name === "key") continue;
    else if (name === "live") element.toggleAttribute("data-live", Boolean(value));
    else if (name.startsWith("on")) element[name] = value;
    else if (name === "style") element.style.cssText = value ?? "";
    else if (value == null || value === false) element.removeAttribute(name);
    else element.setAttribute(name, value === true ? "" : value);
  }
  if (wanted.attributes["data-follow"]) element.scrollTop = element.scrollHeight;
}
