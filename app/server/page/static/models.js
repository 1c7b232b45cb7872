// The model picker, downloads, and the welcome that a first run gets.

import { request } from "./api.js";
import { $, announce, element, icon, popover, pushButton } from "./dom.js";
import { arrowThrough } from "./keys.js";
import { reporting, worded } from "./problems.js";
import { recall, remember } from "./storage.js";

const POLL_MILLISECONDS = 400;
const dialog = popover($("models"));
let library = { installed: [], suggested: [], download: null };
let chosen = null;
let poll;

const usable = (name) => library.installed.some((model) => model.name === name && !model.problem);
export const chosenModel = () => chosen;
/** Without its publisher or extension, for which the panel has no room. */
export const modelTitle = (name) => name.split("/").at(-1).replace(/\.gguf$/i, "");

/** Keeps the present choice if `name` is not on this computer. */
export function chooseModel(name) {
  const first = library.installed.find((model) => model.fits && !model.problem)?.name;
  chosen = [name, chosen, library.served, recall("model"), library.default, first].find(usable) ?? null;
  show();
}

function pick(name) {
  remember("model", name);
  chooseModel(name);
}

function about(model, ...details) {
  const warning = model.problem ?? (!model.fits && "Too large for this computer’s memory");
  const name = element("span.name.line", { title: model.name }, model.title ?? modelTitle(model.name));
  return element("span.about", {}, name, ...details, warning && element("span.faint.warning", {}, ...worded(warning)));
}

function installedRow(model) {
  const onclick = () => model.problem || (pick(model.name), dialog.close(), $("draft").focus());
  const state = { "aria-current": model.name === chosen, "aria-disabled": Boolean(model.problem), onclick };
  const detail = !model.problem && element("span.faint", {}, model.detail);
  return element("li", {}, element("button.model", state, about(model, detail), icon("check")));
}

const startDownload = reporting(async (name) => {
  await request("POST", "download", { name });
  await refreshModels();
});
const cancelDownload = reporting(() => request("DELETE", "download"));

function suggestedRow(model, index) {
  const download = library.download?.name === model.name ? library.download : {};
  const details = download.running
    ? [element("progress", { "aria-label": `Downloading ${model.name}` }), element("span.faint.amount")]
    : [element("span.faint", {}, model.description), element("span.faint", {}, model.detail)];
  if (download.error) details.push(element("span.faint.warning", { role: "alert" }, ...worded(download.error)));
  const label = download.running ? "Cancel" : download.error ? "Retry" : "Get";
  const action = download.running ? () => cancelDownload() : () => startDownload(model.name);
  const button = pushButton(label, action, !chosen && !index && !download.running ? ".primary" : "");
  button.disabled = Boolean(library.download?.running && !download.running);
  button.setAttribute("aria-label", `${label} ${model.name}`);
  return element("li", {}, element("div.model", {}, about(model, ...details), button));
}

/** Replaces a list's rows without dropping the keyboard's place in it. */
function fill(list, rows) {
  const focused = [...list.querySelectorAll("button")].indexOf(document.activeElement);
  list.replaceChildren(...rows);
  list.querySelectorAll("button")[focused]?.focus();
}

function show() {
  $("model-name").textContent = modelTitle(chosen ?? "Choose a model");
  fill($("installed"), library.installed.map(installedRow));
  fill($("suggested"), library.suggested.map(suggestedRow));
  fill($("first-models"), chosen ? [] : library.suggested.filter((model) => model.first_run).map(suggestedRow));
  $("welcome").querySelector("h1").textContent = chosen ? "Ask anything" : "Welcome to mlx-run";
  $("welcome").querySelector("p").textContent = chosen
    ? "What you write stays on this computer."
    : "Download a model to begin. It runs on this computer, with no account and no connection.";
  if (library.download?.running) showProgress(library.download);
}

function showProgress({ share, amount }) {
  for (const bar of document.querySelectorAll(".model progress")) bar.value = share;
  for (const label of document.querySelectorAll(".model .amount")) label.textContent = amount;
  clearTimeout(poll);
  poll = setTimeout(checkDownload, POLL_MILLISECONDS);
}

const checkDownload = reporting(async () => {
  const download = await request("GET", "download");
  if (download?.running) return showProgress(download);
  await refreshModels();
  if (download?.installed_as) {
    pick(download.installed_as);
    announce(`${download.name} is ready`);
  }
});

export async function refreshModels() {
  const fresh = await request("GET", "models");
  if (JSON.stringify(fresh) === JSON.stringify(library)) return;
  library = fresh;
  chooseModel(chosen);
}

export const openModels = reporting(async () => {
  dialog.showModal();
  dialog.querySelector("[aria-current=true]")?.focus();
  await refreshModels();
});

$("open-models").onclick = openModels;
arrowThrough(dialog, "button:enabled");
