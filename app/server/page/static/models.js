// The model picker, downloads, and the welcome that a first run gets.

import { request } from "./api.js";
import { $, announce, element, icon, popover, pushButton } from "./dom.js";
import { arrowThrough } from "./keys.js";
import { problem, reporting, worded } from "./problems.js";
import { recall, remember } from "./storage.js";

const POLL_MILLISECONDS = 400;
const dialog = popover($("models"));
let library = { installed: [], suggested: [], download: null };
let chosen = null;
let own = null;
let poll;

const listed = (ref) => library.installed.find((model) => ref && [model.name, model.path, model.other_name].includes(ref));
const usable = (name) => listed(name)?.problem === null;
export const chosenModel = () => own ?? chosen;
/** Without its publisher or extension, for which the panel has no room. */
export const modelTitle = (name) => name.split("/").at(-1).replace(/\.gguf$/i, "");

/** A conversation keeps its model, listed or not, until the user picks another. Nothing is given for a new one. */
export function useModelOf(conversation) {
  own = conversation?.model || null;
  if (usable(own)) chosen = listed(own).name;
  choose(chosen);
}

function choose(name) {
  const first = library.installed.find((model) => model.fits && !model.problem)?.name;
  chosen = listed([name, chosen, library.served, recall("model"), library.default, first].find(usable))?.name ?? null;
  show();
}

function pick(name) {
  remember("model", name);
  own = null;
  choose(name);
}

function about(model, ...details) {
  const warning = model.problem ?? (!model.fits && "Too large for this computer’s memory");
  const name = element("span.name.line", { title: model.name }, model.title ?? modelTitle(model.name));
  return element("span.about", {}, name, ...details, warning && element("span.faint.warning", {}, ...worded(warning)));
}

function installedRow(model) {
  const onclick = () => model.problem || (model.isOwn || pick(model.name), dialog.close(), $("draft").focus());
  const state = { "aria-current": Boolean(model.isOwn) || model === listed(chosenModel()), "aria-disabled": Boolean(model.problem), onclick };
  const detail = !model.problem && element("span.faint", {}, model.detail);
  return element("li", {}, element("button.model", state, about(model, detail), icon("check")));
}

const startDownload = reporting(async (name) => {
  await request("POST", "download", { name });
  await refreshModels();
});
/** Also forgets one that has ended. */
const cancelDownload = reporting(async () => {
  await request("DELETE", "download");
  await refreshModels();
});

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
  const unlisted = own && !listed(own) ? [{ name: own, detail: "This conversation’s model", fits: true, isOwn: true }] : [];
  $("model-name").textContent = modelTitle(listed(chosenModel())?.name ?? chosenModel() ?? "Choose a model");
  fill($("installed"), [...unlisted, ...library.installed].map(installedRow));
  fill($("suggested"), library.suggested.map(suggestedRow));
  fill($("first-models"), chosen ? [] : library.suggested.filter((model) => model.first_run).map(suggestedRow));
  $("welcome").querySelector("h1").textContent = chosen ? "Ask anything" : "Welcome to mlx-run";
  $("welcome").querySelector("p").textContent = chosen
    ? "What you write stays on this computer."
    : "Download a model to begin. It runs on this computer, with no account and no connection.";
  if (library.download?.running) showProgress(library.download);
  $("download-news").replaceChildren(downloadNews(library.download ?? {}));
}

/** How a download ended, for when the picker is closed. */
function downloadNews({ name, error, installed_as: installed }) {
  const dismiss = () => (cancelDownload(), $("draft").focus());
  const isInWelcome = !$("welcome").hidden && $("first-models").querySelector("[role=alert]");
  if (error && !isInWelcome) {
    return problem(`${name} was not downloaded. ${error}`, { "Try again": () => startDownload(name), Dismiss: dismiss });
  }
  if (!installed || installed === chosenModel()) return "";
  const ways = { "Use it": () => (pick(installed), dismiss()), Dismiss: dismiss };
  return problem(`${modelTitle(installed)} is downloaded.`, ways, { isGood: true });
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
  if (!download?.installed_as) return;
  announce(`${download.name} is ready`);
  if (download.installed_as === chosenModel()) await cancelDownload();
});

export async function refreshModels() {
  const fresh = await request("GET", "models");
  if (JSON.stringify(fresh) === JSON.stringify(library)) return;
  library = fresh;
  choose(chosen);
}

export const openModels = reporting(async () => {
  dialog.showModal();
  // Never a Get button: a second Return would start a download.
  (dialog.querySelector("[aria-current=true]") ?? dialog).focus();
  await refreshModels();
});

$("open-models").onclick = openModels;
arrowThrough(dialog, "button:enabled");
dialog.addEventListener("keydown", ({ key, target }) => {
  if (key === "ArrowDown" && target === dialog) dialog.querySelector("button:enabled")?.focus();
});
