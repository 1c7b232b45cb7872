// Shows the server's rendering of Markdown. This is the only place where a string becomes HTML.

import { announce, element, icon, iconButton } from "./dom.js";
import { showAlert } from "./problems.js";

const BLOCKS_IN_A_GROUP = 40;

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
  const differs = old.nodeName !== fresh.nodeName || old.className !== fresh.className || old.href !== fresh.href;
  // Highlighted code has thousands of nodes, and they are quicker replaced than compared.
  if (differs || (old.nodeName === "CODE" && !getSelection().containsNode(old, true))) return old.replaceWith(fresh), fresh;
  if (old.nodeType === Node.TEXT_NODE) {
    if (fresh.data.startsWith(old.data)) old.appendData(fresh.data.slice(old.length));
    else old.data = fresh.data;
  } else if (old.nodeName !== "BUTTON") {
    if (old.start !== fresh.start) old.start = fresh.start;
    morphAll([...old.childNodes], [...fresh.childNodes], (node) => old.appendChild(node));
  }
  return old;
}

function morphAll(olds, freshes, add) {
  for (const old of olds.slice(freshes.length)) old.remove();
  return freshes.map((fresh, index) => {
    const old = olds[index];
    return old ? (old.isEqualNode(fresh) ? old : morph(old, fresh)) : add(fresh);
  });
}

/** Applies the updates of app/server/page/incremental.py. */
export class GrowingMarkdown {
  #open = [];
  #plain = null;
  node = element("div.markdown", {}, element("div"));

  apply({ settled, open, plain }) {
    if (plain !== undefined) {
      this.#plain ??= this.#startPlainText();
      return this.#plain.append(plain);
    }
    const [settledBlocks, openBlocks] = [settled, open].map((html) => [...fragment(html).children]);
    const blocks = morphAll(this.#open, [...settledBlocks, ...openBlocks], (block) => this.#add(block));
    this.#open = blocks.slice(settledBlocks.length);
    this.#plain = null;
  }

  /** In groups, so that a word lays out only the last few blocks again. */
  #add(block) {
    if (this.node.lastChild.children.length >= BLOCKS_IN_A_GROUP) this.node.append(element("div"));
    return this.node.lastChild.appendChild(block);
  }

  #startPlainText() {
    if (!this.#open.length) this.#open.push(this.#add(element("div")));
    const last = this.#open.at(-1);
    const block = [...last.querySelectorAll("p, li, td, pre > code")].at(-1) ?? last;
    return block.appendChild(element("span.plain", {}, ...(block.matches("code") ? lastLine(block) : [])));
  }
}
