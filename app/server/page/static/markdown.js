// Shows the server's rendering of Markdown. This is the only place where a string becomes HTML.

import { announce, element, icon, iconButton } from "./dom.js";
import { showAlert } from "./problems.js";

export function copyButton(label, text) {
  const button = iconButton("copy", label, async () => {
    try {
      await navigator.clipboard.writeText(text());
    } catch {
      return showAlert("The browser does not let this page copy. Select the text and copy it yourself.");
    }
    announce("Copied");
    button.replaceChildren(icon("check"));
    setTimeout(() => button.replaceChildren(icon("copy")), 1200);
  });
  return button;
}

function fragment(html) {
  const { content } = element("template", { innerHTML: html });
  for (const block of content.children) block.dir = "auto";
  for (const figure of content.querySelectorAll("figure")) {
    const code = () => figure.querySelector("code").textContent.replace(/\n$/, "");
    figure.firstChild.append(copyButton("Copy code", code));
  }
  return content;
}

export const markdown = (html) => element("div.markdown", {}, fragment(html));

/** Code grows in a box of its own, from its last line on, or each word would lay out every line again. */
function lastLine(code) {
  const nodes = [...code.childNodes];
  const index = nodes.findLastIndex((node) => node.data?.includes("\n"));
  if (index < 0) return nodes;
  return [nodes[index].splitText(nodes[index].data.lastIndexOf("\n") + 1), ...nodes.slice(index + 1)];
}

/** Makes `old` look like `fresh`, keeping the nodes that it can: one may hold a selection, or a button that is down. */
function morph(old, fresh) {
  if (old.nodeName !== fresh.nodeName || old.className !== fresh.className || old.href !== fresh.href) {
    return old.replaceWith(fresh);
  }
  if (old.nodeName === "BUTTON" || old.isEqualNode(fresh)) return;
  if (old.nodeType === Node.TEXT_NODE) {
    return fresh.data.startsWith(old.data) ? old.appendData(fresh.data.slice(old.length)) : (old.data = fresh.data);
  }
  if (old.start !== fresh.start) old.start = fresh.start;
  morphChildren(old, [...fresh.childNodes], old.firstChild);
}

function morphChildren(parent, freshNodes, first) {
  const oldNodes = [];
  for (let node = first; node; node = node.nextSibling) oldNodes.push(node);
  freshNodes.forEach((fresh, index) => (oldNodes[index] ? morph(oldNodes[index], fresh) : parent.append(fresh)));
  for (const old of oldNodes.slice(freshNodes.length)) old.remove();
}

/** Applies the updates of app/server/page/incremental.py. */
export class GrowingMarkdown {
  #lastSettled = null;
  #plain = null;
  node = element("div.markdown");

  apply({ settled, open, plain }) {
    if (plain !== undefined) {
      this.#plain ??= this.#startPlainText();
      return this.#plain.append(plain);
    }
    const [settledBlocks, openBlocks] = [settled, open].map((html) => [...fragment(html).children]);
    morphChildren(this.node, [...settledBlocks, ...openBlocks], this.#after(this.#lastSettled));
    for (const _ of settledBlocks) this.#lastSettled = this.#after(this.#lastSettled);
    this.#plain = null;
  }

  #after(block) {
    return block ? block.nextSibling : this.node.firstChild;
  }

  #startPlainText() {
    const last = this.#after(this.#lastSettled) && this.node.lastChild;
    const block = [...(last?.querySelectorAll("p, li, td, pre > code") ?? [])].at(-1) ?? last ?? this.node;
    return block.appendChild(element("span.plain", {}, ...(block.matches("code") ? lastLine(block) : [])));
  }
}
