// The list of messages. A node stays for as long as its message does, with whatever is unfolded or selected in it.

import { $, showKeyed } from "./dom.js";
import { answer, question } from "./messages.js";
import { noteReading } from "./reading.js";

const list = $("messages");

/** All that a node is built from. Its versions are not: they are changed in place. */
const essence = ({ id, html, reasoning_html, ending }) => JSON.stringify([id, html, reasoning_html, ending]);

/** `chat` has `edit`, `retry` and `show`. */
export function showMessages(messages, chat) {
  const maker = (message) => () => (message.role === "user" ? question : answer)(message, chat);
  // Only the last reply can be growing: here, as a live one with no id, or in another process.
  const [last, asked] = [list.lastChild, list.lastChild?.previousSibling];
  const restore = last?.matches(".assistant") && noteReading(last);
  showKeyed(list, new Map(messages.map((message) => [essence(message), maker(message)])));
  let model;
  [...list.children].forEach((node, index) => {
    const message = messages[index];
    node.messageId = message.id;
    node.showVersions(message);
    if (message.role === "user") return;
    const retry = node.querySelector(".changes");
    retry.title = retry.ariaLabel = node.nextSibling ? "Answer again from here" : "Retry";
    node.querySelector(".writer").classList.toggle("changed", message.model !== model);
    model = message.model;
  });
  const fresh = restore && !last.isConnected && asked?.nextSibling;
  if (fresh && (last.messageId ?? fresh.messageId) === fresh.messageId) restore(fresh);
}

export const nodeOf = (id) => [...list.children].find((node) => node.messageId === id);
