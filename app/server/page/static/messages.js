// The elements of a question, a finished reply and a reply that is being written.

import { element, fitHeight, icon, iconButton, pushButton } from "./dom.js";
import { onEnterOrEscape } from "./keys.js";
import { copyButton, GrowingMarkdown, markdown } from "./markdown.js";
import { modelTitle } from "./models.js";

const PREVIEW = /^(?:[^\n]*\n){0,9}[^\n]*/;
const PREVIEW_CHARACTERS = 600;
const ENDINGS = { cancelled: "Stopped", length: "Cut off at the length limit" };
// The form that `Attachment` in app/chat/conversation.py gives a file, where the name looks like a file's.
const ATTACHMENT = /^(\S+|[^\n]+\.\w+):\n(`{3,})\n([^]*?)\n\2(?:\n\n|$)/;

function attachment(name, text) {
  const summary = element("summary", {}, icon("file"), element("span.line", {}, name));
  return element("details.file", {}, summary, element("pre", { tabIndex: 0 }, text));
}

function bubble(content) {
  const files = [];
  let text = content;
  for (let match; (match = text.match(ATTACHMENT)); text = text.slice(match[0].length)) {
    files.push(attachment(match[1], match[3]));
  }
  const preview = text.slice(0, PREVIEW_CHARACTERS).match(PREVIEW)[0];
  const words = element("p", { dir: "auto" }, preview === text ? text : `${preview}…`);
  const more = element("button.link", {}, "Show all");
  more.onclick = () => {
    const folded = more.textContent === "Show all";
    words.textContent = folded ? text : `${preview}…`;
    more.textContent = folded ? "Show less" : "Show all";
  };
  return element("div.bubble", {}, ...files, words, preview !== text && more);
}

/** `resend(text)` is called with an edit. The editor stays until the message is replaced, so an error loses nothing. */
export function question(message, resend) {
  const editButton = iconButton("edit", "Edit", edit, ".changes");
  const actions = element("div.actions", {}, copyButton("Copy message", () => message.content), editButton);
  const parts = [bubble(message.content), actions];
  const node = element("article.message.user", { "aria-label": "You", edit }, ...parts);

  function edit() {
    const field = element("textarea", { value: message.content, rows: 1, dir: "auto", "aria-label": "Edit message" });
    const submit = () => field.value.trim() && resend(field.value);
    const cancel = () => (node.replaceChildren(...parts), editButton.focus());
    const buttons = element("div.buttons", {}, pushButton("Cancel", cancel), pushButton("Send", submit, ".primary"));
    node.replaceChildren(element("div.editor", {}, field, buttons));
    field.oninput = () => fitHeight(field);
    onEnterOrEscape(field, submit, cancel);
    fitHeight(field);
    field.focus();
  }

  return node;
}

const notice = (text) => element("p.notice", {}, text);

function reasoning(label, content) {
  return element("details.reasoning", {}, element("summary", {}, label, icon("down")), content);
}

export function answer(message, retry) {
  const caption = [ENDINGS[message.finish_reason], modelTitle(message.model)].filter(Boolean).join(" · ");
  return element(
    "article.message.assistant",
    { "aria-label": "Reply" },
    ...message.notices.map(notice),
    message.reasoning_html && reasoning("Reasoning", markdown(message.reasoning_html)),
    message.html ? markdown(message.html) : notice("The model wrote no answer."),
    element(
      "div.actions",
      {},
      copyButton("Copy reply", () => message.content),
      iconButton("retry", "Retry", () => retry(), ".changes"),
      element("span.faint.line", {}, caption),
    ),
  );
}

export class LiveAnswer {
  #text = new GrowingMarkdown();
  #reasoning = new GrowingMarkdown();
  #fold = Object.assign(reasoning("Thinking…", this.#reasoning.node), { hidden: true });
  #waiting = element("div.waiting", {}, "Starting…");
  node = element("article.message.assistant", { "aria-label": "Reply", "aria-busy": true }, this.#waiting, this.#fold);

  apply({ notices, progress, reasoning, text }) {
    if (notices) {
      for (const old of this.node.querySelectorAll(":scope > .notice")) old.remove();
      this.node.prepend(...notices.map(notice));
    }
    if (progress) {
      const bar = progress.total > 0 && element("progress", { max: progress.total, value: progress.done });
      this.#waiting.replaceChildren(`${progress.stage}…`, bar || "");
    }
    if (reasoning || text) this.#waiting.remove();
    if (reasoning) {
      this.#fold.hidden = false;
      this.#reasoning.apply(reasoning);
    }
    if (text && !this.#text.node.parentNode) {
      this.#fold.firstChild.firstChild.data = "Reasoning";
      this.node.append(this.#text.node);
    }
    if (text) this.#text.apply(text);
  }
}
