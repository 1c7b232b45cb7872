// Building elements. Strings always become text nodes.

export const $ = (id) => document.getElementById(id);

/** element("p.faint", {title: "..."}, "text", child). Keys with a hyphen are attributes. Falsy children are skipped. */
export function element(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  for (const [key, value] of Object.entries(properties)) {
    if (key.includes("-")) node.setAttribute(key, value);
    else node[key] = value;
  }
  node.append(...children.filter(Boolean));
  return node;
}

export function icon(name) {
  const [svg, use] = ["svg", "use"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  use.setAttribute("href", `#i-${name}`);
  svg.setAttribute("aria-hidden", "true");
  svg.append(use);
  return svg;
}

export function iconButton(name, label, onclick, extra = "") {
  return element(`button.icon.small${extra}`, { type: "button", "aria-label": label, title: label, onclick }, icon(name));
}

export function pushButton(label, onclick, extra = "") {
  return element(`button.push${extra}`, { type: "button", onclick }, label);
}

/** Gives `parent` a child for each key of the map `makers`, in order. Only those that it lacks are made. */
export function showKeyed(parent, makers) {
  const nodes = new Map();
  for (const node of [...parent.children]) makers.has(node.key) ? nodes.set(node.key, node) : node.remove();
  let next = parent.firstChild;
  for (const [key, make] of makers) {
    const node = nodes.get(key) ?? Object.assign(make(), { key });
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

export function fitHeight(textarea) {
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight}px`;
}

export function announce(text) {
  $("announcement").textContent = text;
}

/** The second half of a double click must not press a button that has just taken the first one's place. */
export function ignoreStrayDoubleClicks() {
  let first;
  const ignore = (event) => {
    const button = event.target.closest("button");
    if (event.detail < 2) first = button;
    else if (button && button !== first && !button.closest(".versions")) event.preventDefault(), event.stopPropagation();
  };
  addEventListener("click", ignore, { capture: true });
}

/** A modal dialog traps the focus and gives it back. A click outside it closes it, as it would a popover. */
export function popover(dialog) {
  dialog.addEventListener("mousedown", ({ clientX, clientY }) => {
    const { left, right, top, bottom } = dialog.getBoundingClientRect();
    if (clientX < left || clientX > right || clientY < top || clientY > bottom) dialog.close();
  });
  return dialog;
}
