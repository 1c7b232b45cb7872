// The system prompt and the temperature. A null temperature is the model's own.

import { request } from "./api.js";
import { $, popover } from "./dom.js";
import { reporting } from "./problems.js";
import { recall, remember } from "./storage.js";

const dialog = popover($("settings"));
const slider = $("temperature");
const TYPING_PAUSE = 400;
let temperature = null;
let defaults = { system: "", temperature: null };
let conversation = { id: null };
// By conversation, what the user has set and the server does not have yet. For a new chat, that is all of it.
const unsent = recall("unsent-settings", {});
let typing;

function showTemperature(value) {
  temperature = value;
  slider.value = value ?? 0.7;
  slider.style.setProperty("--share", `${(100 * slider.value) / slider.max}%`);
  slider.classList.toggle("unset", value === null);
  $("reset-temperature").hidden = value === null;
  $("temperature-value").textContent = value === null ? "Model’s own" : value.toFixed(2);
  slider.setAttribute("aria-valuetext", $("temperature-value").textContent);
}

const current = () => ({ system: $("system").value, temperature });
const asChange = ({ system, ...options }) => ({ system, options });

function setUnsent(id, settings) {
  unsent[id] = settings;
  remember("unsent-settings", unsent, { inThisTab: true });
}

function show() {
  const settings = { ...(conversation.settings ?? defaults), ...unsent[conversation.id] };
  if ($("system").value !== settings.system) $("system").value = settings.system;
  showTemperature(settings.temperature);
  const isDefault = settings.system === defaults.system && settings.temperature === defaults.temperature;
  $("make-default").hidden = isDefault;
  $("settings-scope").textContent = isDefault ? "As for new chats." : "For this chat.";
}

const save = reporting(async (id) => {
  const sent = unsent[id];
  if (id === null || !sent) return;
  await request("PATCH", `conversations/${id}`, asChange(sent));
  if (id === conversation.id) Object.assign(conversation.settings, sent);
  if (unsent[id] === sent) setUnsent(id, undefined);
});

function change(settings, pause = 0) {
  setUnsent(conversation.id, { ...unsent[conversation.id], ...settings });
  clearTimeout(typing);
  typing = setTimeout(save, pause, conversation.id);
  show();
}

/** What must go with a request for a reply. */
export const unsentSettings = () => asChange(unsent[conversation.id] ?? {});
export const forgetNewChatSettings = () => setUnsent(null, undefined);

export function showSettingsOf({ id, settings }) {
  const isOther = id !== conversation.id;
  conversation = { id, settings };
  show();
  if (isOther) save(id);
}

export function showDefaults(fresh) {
  if (JSON.stringify(fresh) === JSON.stringify(defaults)) return;
  defaults = fresh;
  show();
}

const saveDefaults = async (settings) => showDefaults((await request("PUT", "state", settings)).defaults);

/** Version 0.1 kept the defaults in the browser. If there are others already, these go to this tab's next chat. */
export async function carryOverDefaults() {
  const held = recall("settings", null);
  if (!held) return;
  const isSet = ({ system, temperature }) => system || temperature !== null;
  try {
    if (isSet(held)) await (isSet(defaults) ? setUnsent(null, held) : saveDefaults(held));
    remember("settings", null);
  } catch {
    setUnsent(null, held); // The disk is full or read-only, so the browser goes on holding them.
  }
}

export const openSettings = () => dialog.showModal();

$("open-settings").onclick = openSettings;
$("system").oninput = () => change({ system: $("system").value }, TYPING_PAUSE);
slider.oninput = () => change({ temperature: slider.valueAsNumber }, TYPING_PAUSE);
$("reset-temperature").onclick = () => (change({ temperature: null }), slider.focus());
$("make-default").onclick = reporting(async () => (await saveDefaults(current()), $("system").focus()));
