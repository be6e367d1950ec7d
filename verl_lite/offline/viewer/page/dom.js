// Builds elements. A string always becomes a text node, so nothing that a run wrote is ever parsed as HTML.

const propertiesOf = new WeakMap();

/** `spec` is "tag.class.class". Properties may come first. Children that are null, undefined or false are left out. */
export function el(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes.filter(Boolean));
  if (children[0]?.constructor === Object) {
    const { style, ...properties } = children.shift();
    Object.assign(element, properties);
    Object.assign(element.style, style);
    propertiesOf.set(element, properties);
  }
  return fill(element, children);
}

const present = (children) =>
  children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");

export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of present(children)) element.append(child);
  return element;
}

/**
 * Makes an element's children look like these new ones, and keeps each old node that has a counterpart. So the focus,
 * a scroll position, an opened fold and selected text all outlast an update.
 *
 * A node with the property `key` stands only for one with the same key. If it `isFixed`, its key says all about it.
 */
export function patch(element, ...children) {
  const kindOf = (node) => (node.key == null ? `${node.nodeName}.${node.classList?.[0] ?? ""}` : `key ${node.key}`);
  const unused = Map.groupBy(element.childNodes, kindOf);
  const nodes = present(children).map((child) => {
    const node = child instanceof Node ? child : new Text(child);
    const old = unused.get(kindOf(node))?.shift();
    return old ? updated(old, node) : node;
  });
  for (const node of [...unused.values()].flat()) node.remove();
  const focused = document.activeElement;
  nodes.forEach((node, index) => {
    if (element.childNodes[index] !== node) element.insertBefore(node, element.childNodes[index] ?? null);
  });
  if (focused !== document.activeElement && focused.isConnected) focused.focus({ preventScroll: true }); // It was moved.
  return element;
}

function updated(old, fresh) {
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  if (old.isFixed) return old;
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value && name !== "open") old.setAttribute(name, value);
  }
  for (const name of Object.keys({ ...propertiesOf.get(old), ...propertiesOf.get(fresh) })) {
    if (name === "checked" || name.startsWith("on")) old[name] = fresh[name];
  }
  propertiesOf.set(old, propertiesOf.get(fresh));
  return patch(old, [...fresh.childNodes]);
}

/** The text, with each occurrence of `wanted` marked. */
export function highlighted(text, wanted) {
  if (!wanted) return text;
  const pattern = new RegExp(`(${wanted.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&")})`, "iu");
  return text.split(pattern).map((piece, index) => (index % 2 ? el("mark", piece) : piece));
}

export const field = (label, ...controls) => el("label.field", el("span", label), el(".controls", controls));
export const empty = (text) => el("p.empty", text);
export const dot = (colour) => el("i.dot", { style: { background: colour } });
export const colourOf = (index) => `var(--series-${index % 8})`;

/** `choices` are [value, label]. The same choices are left alone, so that an update does not close an open menu. */
export function setChoices(select, choices, value) {
  if (!choices.some(([choice]) => choice === value)) choices = [...choices, [value, value]];
  if (JSON.stringify([...select.options].map((option) => [option.value, option.label])) !== JSON.stringify(choices)) {
    fill(
      select,
      choices.map(([choice, label]) => el("option", { value: choice }, label)),
    );
  }
  select.value = value;
}

export function table(headings, rows) {
  return el(
    ".scroll",
    el(
      "table",
      el(
        "thead",
        el(
          "tr",
          headings.map((heading) => el("th", heading)),
        ),
      ),
      el("tbody", rows),
    ),
  );
}

export function number(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size >= 1000) return Math.round(value).toLocaleString("en");
  return size && size < 0.001 ? value.toExponential(1) : String(Number(value.toPrecision(size >= 100 ? 4 : 3)));
}

/** All times of one table get the unit that suits the longest. */
export function durationsUpTo(longest) {
  const [unit, seconds] = longest < 600 ? ["s", 1] : longest < 36_000 ? ["min", 60] : ["h", 3600];
  return (value) => `${number(value / seconds)} ${unit}`;
}

export const signed = (value) => (value > 0 ? "+" : "") + number(value);
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
