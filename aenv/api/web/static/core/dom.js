// Describes a page as plain objects, and changes the DOM to match. Elements that stay are kept, and
// with them focus, selection and scroll. A string only ever becomes a text node or an attribute.

import { visible } from "./text.js";

const SVG = "http://www.w3.org/2000/svg";
const PROPERTIES = new Set(["value", "defaultValue", "checked", "indeterminate"]);
const SHOWN_ATTRIBUTES = new Set(["title", "aria-label"]);

const descriptions = new WeakMap();

class Description {
  constructor(selector, props, children) {
    Object.assign(this, { selector, props, children });
  }
}

/**
 * Describes an element: `h("a.button", {href}, "Open")`. The props are optional. Besides attributes
 * they take `key`, handlers such as `onclick`, `style` as an object, and `after(element)`, which is
 * called after each update.
 */
export function h(selector, ...children) {
  const hasProps = children[0]?.constructor === Object;
  return new Description(selector, hasProps ? children.shift() : {}, children);
}

export function render(root, children) {
  const focused = document.activeElement;
  const hooks = [];
  updateChildren(root, children, hooks);
  // An element that was moved among its siblings has lost the focus.
  if (focused?.isConnected && focused !== document.activeElement) {
    focused.focus({ preventScroll: true });
  }
  for (const hook of hooks) hook();
}

function updateChildren(parent, children, hooks) {
  const existing = new Map([...parent.childNodes].map((node) => [descriptions.get(node).id, node]));
  const nodes = [];
  // An absent child keeps its position, so that those after it keep their elements.
  [children].flat(Infinity).forEach((child, position) => {
    if (child === null || child === undefined || child === false || child === "") return;
    const isElement = child instanceof Description;
    const key = isElement ? child.props.key : undefined;
    const id = `${isElement ? child.selector : ""} ${key === undefined ? position : `=${key}`}`;
    const node = existing.get(id) ?? (isElement ? createElement(parent, child) : new Text());
    existing.delete(id);
    if (isElement) updateElement(node, child, hooks);
    else updateText(node, String(child));
    descriptions.set(node, { id, source: isElement ? child.props : String(child) });
    nodes.push(node);
  });
  for (const node of existing.values()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function createElement(parent, { selector }) {
  const [tag] = selector.split(".");
  const isSvg = tag === "svg" || parent.namespaceURI === SVG;
  return isSvg ? document.createElementNS(SVG, tag) : document.createElement(tag);
}

function updateText(node, text) {
  if (descriptions.get(node)?.source !== text) node.data = visible(text);
}

function updateElement(element, { selector, props, children }, hooks) {
  const old = descriptions.get(element)?.source ?? {};
  const classes = [...selector.split(".").slice(1), props.class].filter(Boolean).join(" ");
  if (classes !== (element.getAttribute("class") ?? "")) element.setAttribute("class", classes);
  updateChildren(element, children, hooks); // First, since a select's value needs its options.
  for (const name of Object.keys({ ...old, ...props })) {
    const value = props[name];
    if (name === "after") hooks.push(() => value?.(element));
    else if (name === "style") updateStyle(element, old.style, value);
    else if (name.startsWith("on")) updateHandler(element, name, old[name], value);
    else if (PROPERTIES.has(name)) updateProperty(element, name, value);
    else if (name !== "key" && name !== "class" && value !== old[name]) {
      updateAttribute(element, name, value);
    }
  }
}

function updateHandler(element, name, old, handler) {
  if (old) element.removeEventListener(name.slice("on".length), old);
  if (handler) element.addEventListener(name.slice("on".length), handler);
}

function updateStyle(element, old = {}, style = {}) {
  for (const name of Object.keys({ ...old, ...style })) {
    if (style[name] !== old[name]) element.style.setProperty(name, style[name] ?? null);
  }
}

function updateProperty(element, name, value) {
  // An option's `value` reads as its text until it is set.
  if (element[name] !== value || element.localName === "option") element[name] = value;
}

function updateAttribute(element, name, value) {
  const isFlag = typeof value === "boolean" && !name.startsWith("aria-");
  if (value === undefined || value === null) element.removeAttribute(name);
  else if (isFlag) element.toggleAttribute(name, value);
  else element.setAttribute(name, SHOWN_ATTRIBUTES.has(name) ? visible(value) : value);
}
