// The system prompt and the temperature. A null temperature is the model's own.

import { $, popover } from "./dom.js";
import { recall, remember } from "./storage.js";

const dialog = popover($("settings"));
const slider = $("temperature");
let temperature = null;

function showTemperature(value) {
  temperature = value;
  slider.value = value ?? 0.7;
  slider.style.setProperty("--share", `${(100 * slider.value) / slider.max}%`);
  slider.classList.toggle("unset", value === null);
  $("reset-temperature").hidden = value === null;
  $("temperature-value").textContent = value === null ? "Model’s own" : value.toFixed(2);
  slider.setAttribute("aria-valuetext", $("temperature-value").textContent);
}

export const currentSettings = () => ({ system: $("system").value, temperature });

/** Those of a conversation or, without one, those last chosen. */
export function showSettings(settings = recall("settings", { system: "", temperature: null })) {
  $("system").value = settings.system;
  showTemperature(settings.temperature);
}

export const openSettings = () => dialog.showModal();

export function startSettings(save) {
  const changed = () => (remember("settings", currentSettings()), save(currentSettings()));
  $("open-settings").onclick = openSettings;
  $("system").onchange = slider.onchange = changed;
  slider.oninput = () => showTemperature(slider.valueAsNumber);
  $("reset-temperature").onclick = () => (showTemperature(null), slider.focus(), changed());
}
