// Joins the parts, and holds the keys that work everywhere.

import * as chat from "./chat.js";
import { startComposer } from "./composer.js";
import { $ } from "./dom.js";
import { belongsToInputMethod } from "./keys.js";
import { chosenModel, openModels, refreshModels } from "./models.js";
import { reporting } from "./problems.js";
import { openSettings, startSettings } from "./settings.js";
import { closeSidebar, openSidebar, refreshSidebar, startSidebar } from "./sidebar.js";
import { recall } from "./storage.js";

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

const start = reporting(async () => {
  await refreshModels();
  refreshSidebar();
  const last = recall("conversation", null);
  if (last === null) return chat.newChat();
  await chat.open(last).catch((error) => {
    if (error.status !== 404) throw error;
    chat.newChat();
  });
});

startComposer(chat.ask);
startSettings(chat.saveSettings);
startSidebar({ open: reporting(chat.open), deleted: chat.forget });
$("new-chat").onclick = newChat;
$("stop").onclick = chat.stop;
$("quit").hidden = !panel;
$("quit").onclick = () => panel.postMessage("quit");
addEventListener("hashchange", start);
addEventListener("focus", () => document.activeElement === document.body && $("draft").focus());
document.addEventListener("visibilitychange", () => {
  if (document.hidden) return;
  refreshSidebar();
  if (!chosenModel()) reporting(refreshModels)();
});
start();
