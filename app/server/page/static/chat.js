// The open conversation. The server writes and saves replies; this only asks for them and watches.

import { events, request } from "./api.js";
import { showBusy } from "./composer.js";
import { $, announce, element } from "./dom.js";
import { LiveAnswer } from "./messages.js";
import { chosenModel, openModels, useModelOf } from "./models.js";
import { clearAlert, problem, reporting, showAlert } from "./problems.js";
import { followEnd, keepingPlace } from "./scrolling.js";
import { forgetNewChatSettings, showSettingsOf, unsentSettings } from "./settings.js";
import { markCurrent, refreshSidebar } from "./sidebar.js";
import { remember } from "./storage.js";
import { nodeOf, showMessages } from "./transcript.js";

const FIGURES_MILLISECONDS = 700;
const EARLIER_MESSAGES = 100;
const EMPTY = { id: null, start: 0, messages: [] };
const messages = $("messages");
let current = EMPTY;
let watching = false;
let asking = false;
let changing = 0; // How many of the user's requests will change the transcript.
let unanswered = {}; // The last request whose answer did not come: the server may have taken it.
// Aborted whenever the transcript is about to change, so that a late answer about the old one is dropped.
let viewing = new AbortController();

export const isWatching = () => watching;

function newView() {
  viewing.abort();
  watching = false;
  return (viewing = new AbortController()).signal;
}

function fetchView(id, query, signal) {
  const given = Object.entries(query).filter(([, value]) => value != null);
  return request("GET", `conversations/${id}?${new URLSearchParams(given)}`, undefined, signal);
}

/** Runs a step of the user's, which no news from other windows may overtake. */
async function step(action) {
  changing++;
  try {
    return await action(newView());
  } finally {
    changing--;
  }
}

function showFigures(figures) {
  const count = (number) => number.toLocaleString("en-GB");
  const used = figures && `${count(figures.used)}${figures.context ? ` of ${count(figures.context)}` : ""} tokens used`;
  const rate = figures?.rate && `${figures.rate.toFixed(1)} tokens/s`;
  $("figures").textContent = [rate, used].filter(Boolean).join(" · ");
}

function afterword({ busy, failure, goes_on, unsaved, tip }) {
  const link = (label, onclick) => element("button.link", { onclick }, label);
  const parts = unsaved ? [problem(`Not saved, but kept until it can be. ${unsaved}`, {})] : [];
  if (failure) {
    const ways = {};
    if (failure.about === "model") ways["Choose a model"] = openModels;
    if (failure.about === "context") Object.assign(ways, { "Edit message": editLast, "New chat": newChat });
    ways["Try again"] = () => actions.retry(failure.question);
    announce(failure.message);
    return [problem(failure.message, ways), ...parts];
  }
  if (busy) return parts;
  if (goes_on) return [link("Show what follows", () => actions.show(tip)), ...parts];
  return messages.lastChild?.matches(".user") ? [link("Write a reply", () => actions.retry(tip)), ...parts] : parts;
}

function show(view) {
  const before = current;
  const { id, busy = false } = (current = view);
  showMessages(view.messages, actions);
  const footing = (of) => JSON.stringify([of.id, of.tip, of.busy, of.failure, of.goes_on, of.unsaved]);
  if (footing(view) !== footing(before)) $("afterword").replaceChildren(...afterword(view));
  $("earlier").hidden = !view.start;
  $("welcome").hidden = id !== null;
  messages.classList.toggle("busy", busy);
  showBusy(busy);
  showFigures(view.figures);
  showSettingsOf(view);
  if (id !== before.id || view.model !== before.model) useModelOf(view);
  markCurrent(id);
  remember("conversation", id);
  if (busy) watch(id, viewing.signal);
}

async function followReply(id, signal) {
  const live = new LiveAnswer();
  let figuresDue = 0;
  messages.append(live.node);
  announce("Writing a reply");
  for await (const event of events(`conversations/${id}/reply`, signal)) {
    live.apply(event);
    if (event.figures && performance.now() >= figuresDue) {
      showFigures(event.figures);
      figuresDue = performance.now() + FIGURES_MILLISECONDS;
    }
    current.tip = event.tip ?? current.tip;
  }
  const view = await fetchView(id, { tip: current.tip, start: current.start }, signal);
  watching = false;
  show(view);
  const finished = messages.querySelector(".assistant:last-child");
  if (!view.busy && !view.failure) announce(finished?.querySelector(":scope > .markdown")?.textContent ?? "Stopped");
  refreshSidebar();
}

function watch(id, signal) {
  watching = true;
  followReply(id, signal).catch((error) => {
    if (signal.aborted) return;
    watching = false;
    showBusy(false);
    if (error.status === 404) deletedElsewhere(error);
    else showAlert(error.message, reporting(() => open(id)));
  });
}

function deletedElsewhere(error) {
  showNewChat();
  showAlert(error.message);
}

/** Shows what others have changed. Resolves to false if it must be called again. */
export async function catchUp(hasChanged) {
  if (changing || asking || watching) return false;
  const mayHaveEnded = current.busy || current.unsaved || current.messages.at(-1)?.is_growing;
  if (current.id === null || !(hasChanged || mayHaveEnded)) return true;
  const signal = newView();
  try {
    // The id that a message had while it was unsaved dies with the server.
    const tip = current.tip < 0 ? null : current.tip;
    const view = await fetchView(current.id, { tip, start: current.start }, signal);
    if (current.busy) clearAlert(); // The server that went away in mid-reply is back.
    show(view);
  } catch (error) {
    if (error.status !== 404) throw error;
    deletedElsewhere(error);
  }
  return true;
}

/** Resolves to whether the server took the request. `taken` is called before the page shows that. */
export async function ask(change, taken) {
  if (asking || watching) return false;
  if (!chosenModel()) return openModels(), false;
  const wish = JSON.stringify([current.id, change]);
  if (unanswered.wish !== wish) unanswered = { wish, after: current.tip, key: `${Date.now()}-${Math.random()}` };
  const { after, key } = unanswered;
  const body = { conversation: current.id, after, key, model: chosenModel(), ...unsentSettings(), ...change };
  const signal = newView();
  asking = true;
  try {
    const view = await request("POST", `replies?start=${current.start}`, body);
    unanswered = {};
    if (body.conversation === null) forgetNewChatSettings();
    taken?.();
    refreshSidebar();
    if (signal.aborted) return true;
    clearAlert();
    show(view);
    followEnd();
    return true;
  } catch (error) {
    if (error.status) unanswered = {};
    if (error.status === 404 && !signal.aborted) showNewChat();
    throw error;
  } finally {
    asking = false;
  }
}

const askAgain = reporting(async (change, taken) => {
  if (watching) showAlert("A reply is being written. Wait for it, or stop it.");
  else if (await ask(change, taken)) $("draft").focus();
});

const actions = {
  edit: (id, text, taken) => askAgain({ edit: id, text }, taken),
  retry: (id) => askAgain({ retry: id }),
  show: reporting(async (id, label) => {
    if (watching || asking) return;
    await step(async (signal) => {
      const { tip } = await request("PATCH", `conversations/${current.id}`, { show: id }, signal);
      show(await fetchView(current.id, { tip, start: current.start }, signal));
    });
    const arrows = [...(nodeOf(id)?.querySelectorAll(".versions :enabled") ?? [])];
    (arrows.find((arrow) => arrow.title === label) ?? arrows[0])?.focus();
  }),
};

const showEarlier = reporting(async () => {
  if (changing || asking) return;
  await step(async (signal) => {
    const start = Math.max(current.start - EARLIER_MESSAGES, 0);
    const view = await fetchView(current.id, { tip: current.tip, start }, signal);
    keepingPlace(() => show(view));
  });
});

export const stop = reporting(async () => {
  if (!$("stop").hidden) await request("DELETE", `conversations/${current.id}/reply`);
});

export function editLast() {
  if (!watching) [...messages.querySelectorAll(".user")].at(-1)?.edit();
}

/** With the settings that this tab had typed for it. */
export function showNewChat() {
  newView();
  clearAlert();
  show(EMPTY);
  $("draft").focus();
}

export function newChat() {
  if (current.id === null) forgetNewChatSettings();
  showNewChat();
}

/** `match` is a message that must be on the path. */
export async function open(id, match) {
  await step(async (signal) => {
    const view = await fetchView(id, { match }, signal);
    clearAlert();
    show(view);
  });
  followEnd();
  $("draft").focus();
}

export function forget(id) {
  const wasOpen = id === current.id;
  if (wasOpen) showNewChat();
  return wasOpen;
}

$("earlier").onclick = () => showEarlier();
new IntersectionObserver(([earlier]) => earlier.isIntersecting && !watching && showEarlier()).observe($("earlier"));
