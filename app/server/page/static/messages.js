// The elements of a question, a finished reply and a reply that is being written.

import { element, fitHeight, icon, iconButton, pushButton } from "./dom.js";
import { onEnterOrEscape } from "./keys.js";
import { copyButton, GrowingMarkdown, markdown } from "./markdown.js";
import { modelTitle } from "./models.js";
import { recall, remember } from "./storage.js";

const PREVIEW = /^(?:[^\n]*\n){0,9}[^\n]*/;
const PREVIEW_CHARACTERS = 600;

// The edits that are open, by message, so that nothing but Cancel discards one.
const edits = recall("edits", {});

function noteEdit(id, text) {
  edits[id] = text;
  remember("edits", edits, { inThisTab: true });
}

function attachment({ name, text }) {
  const summary = element("summary", {}, icon("file"), element("span.line", {}, name));
  return element("details.file", {}, summary, element("pre", { tabIndex: 0 }, text));
}

function bubble({ content: text, files }) {
  const preview = text.slice(0, PREVIEW_CHARACTERS).match(PREVIEW)[0];
  const words = element("p", { dir: "auto" }, preview === text ? text : `${preview}…`);
  const more = element("button.link", {}, "Show all");
  more.onclick = () => {
    const folded = more.textContent === "Show all";
    words.textContent = folded ? text : `${preview}…`;
    more.textContent = folded ? "Show less" : "Show all";
  };
  return element("div.bubble", {}, ...files.map(attachment), words, preview !== text && more);
}

/** ‹ 2/3 ›, or nothing. */
function versions({ id, versions: ids }, show) {
  if (!ids) return "";
  const place = ids.indexOf(id);
  const [previous, next] = [["Previous", -1], ["Next", 1]].map(([word, step]) => {
    const label = `${word} version`;
    const onclick = () => show(ids[place + step], label);
    const properties = { "aria-label": label, title: label, disabled: !ids[place + step], onclick };
    return element("button.icon.small", properties, step < 0 ? "‹" : "›");
  });
  return element("span.versions", {}, previous, `${place + 1}/${ids.length}`, next);
}

/** Its versions change, and the rest does not. */
function withVersions(node, actions, show) {
  const slot = actions.insertBefore(element("span"), actions.firstChild);
  let shown;
  node.showVersions = (message) => {
    if (shown !== (shown = String(message.versions))) slot.replaceChildren(versions(message, show));
  };
  return node;
}

/** `chat.edit(id, text, taken)` sends an edit. The editor stays until that is taken, so an error loses nothing. */
export function question(message, chat) {
  const editButton = iconButton("edit", "Edit", edit, ".changes");
  const actions = element("div.actions", {}, copyButton("Copy message", () => message.content), editButton);
  const parts = [bubble(message), actions];
  const node = element("article.message.user", { "aria-label": "You", edit }, ...parts);

  function showEditor() {
    const value = edits[message.id] ?? message.content;
    const field = element("textarea", { value, rows: 1, dir: "auto", "aria-label": "Edit message" });
    const close = () => (noteEdit(message.id), node.replaceChildren(...parts));
    const cancel = () => (close(), editButton.focus());
    const submit = () => (field.value.trim() || message.files.length) && chat.edit(message.id, field.value, close);
    const buttons = element("div.buttons", {}, pushButton("Cancel", cancel), pushButton("Send", submit, ".primary"));
    node.replaceChildren(element("div.editor", {}, ...message.files.map(attachment), field, buttons));
    field.oninput = () => (fitHeight(field), noteEdit(message.id, field.value));
    onEnterOrEscape(field, submit, cancel);
    noteEdit(message.id, value);
    queueMicrotask(() => fitHeight(field));
    return field;
  }

  function edit() {
    showEditor().focus();
  }

  if (edits[message.id] !== undefined) showEditor();
  return withVersions(node, actions, chat.show);
}

const notice = (text) => element("p.notice", {}, text);

function reasoning(label, content) {
  return element("details.reasoning", {}, element("summary", {}, label, icon("down")), content);
}

export function answer(message, chat) {
  const actions = element(
    "div.actions",
    {},
    copyButton("Copy reply", () => message.content),
    iconButton("retry", "Retry", () => chat.retry(message.id), ".changes"),
    message.ending && element("span.faint.ending", {}, message.ending),
    element("span.faint.line.writer", { title: message.model }, modelTitle(message.model)),
  );
  const node = element(
    "article.message.assistant",
    { "aria-label": "Reply" },
    ...message.notices.map(notice),
    message.reasoning_html && reasoning("Reasoning", markdown(message.reasoning_html)),
    message.html ? markdown(message.html) : !message.is_growing && notice("The model wrote no answer."),
    actions,
  );
  return withVersions(node, actions, chat.show);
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
