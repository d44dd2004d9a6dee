// Describes elements and keeps the document like the description. Strings only ever become text, never markup.

/** `h("a.button", { href }, "Go")`. Attributes may be left out, and children that are false or null are dropped. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const given = rest[0]?.constructor === Object && !rest[0].tag ? rest.shift() : {};
  const children = rest.flat(Infinity).filter((child) => child !== false && child != null);
  return { tag, attributes: { ...given, class: [...classes, given.class].filter(Boolean).join(" ") || null }, children };
}

/** Changes only what differs, so that focus, selections and what is being typed survive each update. */
export function render(parent, children) {
  children.forEach((wanted, position) => {
    let node = parent.childNodes[position];
    if (!node || node.described?.tag !== wanted.tag || node.described?.attributes.key !== wanted.attributes?.key) {
      const fresh = wanted.tag ? document.createElement(wanted.tag) : document.createTextNode("");
      node ? node.replaceWith(fresh) : parent.append(fresh);
      node = fresh;
    }
    if (wanted.tag) update(node, wanted);
    else if (node.data !== String(wanted)) node.data = wanted;
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

function update(element, wanted) {
  const before = element.described?.attributes ?? {};
  const atTheEnd = wanted.attributes.role === "log" && element.scrollHeight - element.scrollTop < element.clientHeight + 8;
  element.described = wanted;
  render(element, wanted.children);
  for (const name of new Set([...Object.keys(before), ...Object.keys(wanted.attributes)])) {
    const value = wanted.attributes[name];
    if (name === "value" || name === "checked") {
      if (element[name] !== value) element[name] = value ?? "";
    } else if (value === before[name] || name === "key") continue;
    else if (name.startsWith("on")) element[name] = value;
    else if (name === "style") element.style.cssText = value ?? "";
    else if (value == null || value === false) element.removeAttribute(name);
    else element.setAttribute(name, value === true ? "" : value);
  }
  if (atTheEnd) element.scrollTop = element.scrollHeight;
}
