// The open conversation. The server writes and saves replies; this only asks for them and watches.

import { events, request } from "./api.js";
import { showBusy } from "./composer.js";
import { $, announce, element } from "./dom.js";
import { answer, LiveAnswer, question } from "./messages.js";
import { chooseModel, chosenModel, openModels } from "./models.js";
import { clearAlert, problem, reporting } from "./problems.js";
import { followEnd } from "./scrolling.js";
import { currentSettings, showSettings } from "./settings.js";
import { markCurrent, refreshSidebar } from "./sidebar.js";
import { remember } from "./storage.js";

const FIGURES_MILLISECONDS = 700;
const EMPTY = { id: null, start: 0, messages: [], reply: null, figures: null };
const messages = $("messages");
let current = EMPTY;
let wanted = null;
let asking = false;
// Aborted whenever the transcript is about to change, so that a late answer about the old one is dropped.
let viewing = new AbortController();

function newView() {
  viewing.abort();
  viewing = new AbortController();
  clearAlert();
}

function showFigures(figures) {
  const count = (number) => number.toLocaleString("en-GB");
  const used = figures && `${count(figures.used)}${figures.context ? ` of ${count(figures.context)}` : ""} tokens used`;
  const rate = figures?.rate && `${figures.rate.toFixed(1)} tokens/s`;
  $("figures").textContent = [rate, used].filter(Boolean).join(" · ");
}

function messageNode(message) {
  const redo = (text) => askAgain({ replace: message.id, text });
  return Object.assign((message.role === "user" ? question : answer)(message, redo), { messageId: message.id });
}

function failure({ error, request: again }) {
  const ways = {};
  if (error.about === "model") ways["Choose a model"] = openModels;
  if (error.about === "context") Object.assign(ways, { "Edit message": editLast, "New chat": newChat });
  ways["Try again"] = () => askAgain(again);
  if (again.text) ways["Undo the edit"] = forgetFailure;
  announce(error.message);
  return problem(error.message, ways);
}

/** Shows a conversation from its message `start` on. Those before it are on the page already. */
function show(conversation) {
  const { id, start, reply } = (current = conversation);
  const busy = Boolean(reply && !reply.error);
  while (messages.children.length > start) messages.lastChild.remove();
  for (const message of conversation.messages) messages.append(messageNode(message));
  const unanswered = !reply && messages.lastChild?.matches(".user");
  const offer = unanswered && element("button.link", { onclick: () => askAgain({}) }, "Write a reply");
  $("afterword").replaceChildren(reply?.error ? failure(reply) : offer || "");
  $("welcome").hidden = id !== null;
  messages.classList.toggle("busy", busy);
  showBusy(busy);
  showFigures(conversation.figures);
  markCurrent(id);
  remember("conversation", id);
  if (busy) watch(id, viewing.signal);
}

async function followReply(id, signal) {
  const start = messages.children.length;
  const live = new LiveAnswer();
  let figuresDue = 0;
  let savedAs;
  messages.append(live.node);
  announce("Writing a reply");
  for await (const event of events(`conversations/${id}/reply`, signal)) {
    live.apply(event);
    if (event.figures && performance.now() >= figuresDue) {
      showFigures(event.figures);
      figuresDue = performance.now() + FIGURES_MILLISECONDS;
    }
    savedAs = event.end;
  }
  // The question is fetched again too: after an edit it has a new id.
  const from = savedAs === id ? start - 1 : 0;
  const wasUnfolded = live.node.querySelector("details").open;
  show(await request("GET", `conversations/${savedAs}?start=${from}`, undefined, signal));
  const finished = messages.querySelector(".assistant:last-child");
  finished?.querySelector("details")?.toggleAttribute("open", wasUnfolded);
  if (!current.reply) announce(finished?.querySelector(":scope > .markdown")?.textContent ?? "Stopped");
  refreshSidebar();
}

function watch(id, signal) {
  let hasFailed = false;
  reporting(async () => {
    if (hasFailed) return open(id);
    await followReply(id, signal).catch((error) => {
      hasFailed = true;
      if (!signal.aborted) showBusy(false);
      throw error;
    });
  })();
}

/** Asks for a reply to new `text`, or in place of the message `replace`. Resolves to whether the server took it. */
export async function ask(change) {
  if (asking || !$("stop").hidden) return false;
  if (!chosenModel()) return openModels(), false;
  const before = viewing.signal;
  asking = true;
  try {
    const body = { conversation: current.id, model: chosenModel(), ...currentSettings(), ...change };
    const conversation = await request("POST", "replies", body);
    refreshSidebar();
    if (before.aborted) return true;
    // The terminal chat or another window may have changed the earlier messages.
    const follows = messages.children[conversation.start - 1]?.messageId ?? null;
    if (conversation.follows !== follows) return await open(conversation.id), true;
    newView();
    show(conversation);
    followEnd();
    return true;
  } finally {
    asking = false;
  }
}

const askAgain = reporting(async (change) => (await ask(change)) && $("draft").focus());

export const stop = reporting(async () => {
  if (!$("stop").hidden) await request("DELETE", `conversations/${current.id}/reply`);
});

const forgetFailure = reporting(async () => {
  await request("DELETE", `conversations/${current.id}/reply`);
  await open(current.id);
});

export function editLast() {
  if ($("stop").hidden) [...messages.querySelectorAll(".user")].at(-1)?.edit();
}

export function newChat() {
  wanted = null;
  newView();
  showSettings();
  show(EMPTY);
  $("draft").focus();
}

export async function open(id) {
  wanted = id;
  const conversation = await request("GET", `conversations/${id}`);
  if (wanted !== id) return;
  newView();
  showSettings(conversation.settings);
  chooseModel(conversation.model);
  show(conversation);
  followEnd();
  $("draft").focus();
}

export const saveSettings = reporting(async (settings) => {
  if (current.id) await request("PATCH", `conversations/${current.id}`, { settings });
});

export function forget(id) {
  if (id === current.id) newChat();
}
