// Joins the parts, and holds the keys that work everywhere.

import { request } from "./api.js";
import * as chat from "./chat.js";
import { startComposer } from "./composer.js";
import { $, ignoreStrayDoubleClicks } from "./dom.js";
import { belongsToInputMethod } from "./keys.js";
import { chosenModel, openModels, refreshModels } from "./models.js";
import { reporting } from "./problems.js";
import { carryOverDefaults, openSettings, showDefaults } from "./settings.js";
import { closeSidebar, openSidebar, refreshSidebar, startSidebar } from "./sidebar.js";
import { recall } from "./storage.js";

const POLL_MILLISECONDS = 1000;
// There only inside the menu-bar panel: see app/menubar/native.py.
const panel = window.webkit?.messageHandlers?.panel;
const newChat = () => (closeSidebar(), chat.newChat());
// With Command or Control. Browsers keep Command-N for themselves, so it works only in the panel.
const SHORTCUTS = { k: openSidebar, n: newChat, O: newChat, M: openModels, ",": openSettings, ".": chat.stop };

function escape() {
  if (closeSidebar()) return;
  if (panel) panel.postMessage("hide");
  else chat.stop();
}

function shortcut(event) {
  if (event.key === "Escape") return escape;
  if (event.key === "ArrowUp" && event.target === $("draft") && !$("draft").value) return chat.editLast;
  // On a Mac, Control-K and Control-N edit text.
  const commanded = navigator.platform.startsWith("Mac") ? event.metaKey : event.ctrlKey;
  return commanded && !event.altKey && SHORTCUTS[event.shiftKey ? event.key.toUpperCase() : event.key];
}

addEventListener("keydown", (event) => {
  if (event.defaultPrevented || belongsToInputMethod(event) || document.querySelector("dialog[open]")) return;
  const action = shortcut(event);
  if (!action) return;
  event.preventDefault();
  action();
});

let stamp = null;

/** Learns of what other windows, and the terminal, have changed. */
async function catchUp() {
  const state = await request("GET", "state");
  showDefaults(state.defaults);
  const hasChanged = state.stamp !== stamp;
  if (hasChanged) refreshSidebar();
  if (await chat.catchUp(hasChanged)) stamp = state.stamp;
}

async function poll() {
  // A server that is away is reported when the user next needs it.
  if (!document.hidden && stamp !== null && !chat.isWatching()) await catchUp().catch(() => {});
  setTimeout(poll, POLL_MILLISECONDS);
}

const start = reporting(async () => {
  const [state] = await Promise.all([request("GET", "state"), refreshModels()]);
  showDefaults(state.defaults);
  await carryOverDefaults();
  stamp = state.stamp;
  refreshSidebar();
  const last = recall("conversation", null);
  if (last === null) return chat.showNewChat();
  await chat.open(last).catch((error) => {
    if (error.status !== 404) throw error;
    chat.showNewChat();
  });
});

startComposer(chat.ask);
ignoreStrayDoubleClicks();
startSidebar({ open: reporting(chat.open), deleted: chat.forget });
$("new-chat").onclick = newChat;
$("stop").onclick = chat.stop;
$("quit").hidden = !panel;
$("quit").onclick = () => panel.postMessage("quit");
addEventListener("hashchange", start);
addEventListener("focus", () => document.activeElement === document.body && $("draft").focus());
document.addEventListener("visibilitychange", () => document.hidden || chosenModel() || reporting(refreshModels)());
start();
poll();
