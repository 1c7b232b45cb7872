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
    const code = figure.querySelector("code");
    figure.firstChild.append(copyButton("Copy code", () => code.textContent.replace(/\n$/, "")));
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

/** Applies the updates of app/server/page/incremental.py. */
export class GrowingMarkdown {
  #settled = element("div");
  #open = element("div");
  #plain = null;
  node = element("div.markdown", {}, this.#settled, this.#open);

  apply({ settled, open, plain }) {
    if (plain === undefined) {
      if (settled) this.#settled.append(fragment(settled));
      this.#open.replaceChildren(fragment(open));
      this.#plain = null;
    } else {
      this.#plain ??= this.#startPlainText();
      this.#plain.append(plain);
    }
  }

  #startPlainText() {
    const block = [...this.#open.querySelectorAll("p, li, td, pre > code")].at(-1) ?? this.#open;
    return block.appendChild(element("span.plain", {}, ...(block.matches("code") ? lastLine(block) : [])));
  }
}
