// The saved conversations: a page at a time, with search, rename and delete.

import { request } from "./api.js";
import { $, element, iconButton, pushButton, showKeyed } from "./dom.js";
import { arrowThrough, onEnterOrEscape } from "./keys.js";
import { reporting } from "./problems.js";

const DAY = 86_400_000;
const TYPING_PAUSE = 120;
const UNDO_MILLISECONDS = 10_000;
const list = $("conversations");
const narrow = matchMedia("(max-width: 759px)");
let handlers;
let currentId = null;
let opening = false; // Return is waiting for the results of a search.
let shown = { query: null, listings: [] };
let loading = new AbortController();

function period(seconds) {
  const date = new Date(seconds * 1000);
  const days = Math.round((new Date().setHours(0, 0, 0, 0) - new Date(date).setHours(0, 0, 0, 0)) / DAY);
  if (days < 30) return days < 1 ? "Today" : days < 2 ? "Yesterday" : `Previous ${days < 7 ? 7 : 30} days`;
  return date.toLocaleDateString("en-GB", { month: "long", year: "numeric" });
}

/** The panel's sidebar covers the place where errors show. */
const revealingErrors = (action) =>
  reporting((...values) =>
    action(...values).catch((error) => {
      if (error.name !== "AbortError") closeSidebar();
      throw error;
    }),
  );

function row({ id, title, excerpt, match }) {
  const name = element("span.line", { dir: "auto" }, title);
  const onclick = () => (closeSidebar(), handlers.open(id, match));
  const detail = excerpt && element("span.line.faint", {}, excerpt);
  const opener = element("button.title", { onclick, "data-id": id, "aria-current": id === currentId }, name, detail);
  const parts = [opener, iconButton("edit", "Rename", rename), iconButton("delete", "Delete", () => remove())];
  const node = element("li.conversation", {}, ...parts);
  const restore = () => (node.replaceChildren(...parts), opener.focus());

  function rename() {
    const field = element("input", { value: name.textContent, maxLength: 200, "aria-label": "Title" });
    const cancel = () => ((field.onblur = null), restore());
    const save = revealingErrors(async () => {
      if (!field.value.trim() || field.value === name.textContent) return;
      name.textContent = (await request("PATCH", `conversations/${id}`, { title: field.value })).title;
    });
    field.onblur = () => ((field.onblur = null), node.replaceChildren(...parts), save());
    onEnterOrEscape(field, () => (cancel(), save()), cancel);
    node.replaceChildren(field);
    field.focus();
    field.select();
  }

  const remove = revealingErrors(async () => {
    if (node.inert) return;
    node.inert = true;
    await request("DELETE", `conversations/${id}`).finally(() => (node.inert = false));
    node.remove();
    offerUndo(id, name.textContent, handlers.deleted(id));
    await refreshSidebar();
  });

  return node;
}

function offerUndo(id, title, wasOpen) {
  const undo = revealingErrors(async () => {
    if (offer.inert) return;
    offer.inert = true;
    clearTimeout(expiry);
    await request("POST", `conversations/${id}/undelete`).catch((error) => {
      if (error.status === 404) offer.remove();
      offer.inert = false; // After any other failure, the server still has it.
      throw error;
    });
    offer.remove();
    if (wasOpen && currentId === null) await handlers.open(id);
    $("search").focus();
    await refreshSidebar();
  });
  const offer = element("div", {}, element("span.line", {}, `Deleted “${title}”`), pushButton("Undo", () => undo()));
  $("deleted").append(offer);
  $("search").focus();
  const expiry = setTimeout(() => offer.remove(), UNDO_MILLISECONDS);
}

/** Shows those that are shown now, and a page more if asked. Resolves to true unless it failed or was overtaken. */
const load = revealingErrors(async ({ more = false } = {}) => {
  loading.abort();
  const { signal } = (loading = new AbortController());
  const query = $("search").value.trim();
  const least = query === shown.query ? shown.listings.length : 0;
  const listings = more && least ? [...shown.listings] : [];
  let page;
  do {
    page = await request("GET", `conversations?${new URLSearchParams({ query, offset: listings.length })}`, undefined, signal);
    listings.push(...page.conversations);
  } while (page.more && listings.length < least);
  showRows(listings);
  shown = { query, listings };
  $("more").hidden = !page.more;
  $("no-conversations").textContent = list.firstChild ? "" : query ? "No results" : "No conversations yet";
  return true;
});

/** Rows that have not changed or moved stay, with the keyboard's place and an open rename. */
function showRows(listings) {
  const makers = new Map();
  for (const listing of listings) {
    const heading = period(listing.updated);
    if (!makers.has(heading)) makers.set(heading, () => element("li.period", {}, heading));
    makers.set(JSON.stringify([listing.id, listing.title, listing.excerpt, listing.match]), () => row(listing));
  }
  const focused = document.activeElement.closest(".conversation")?.querySelector(".title")?.dataset.id;
  showKeyed(list, makers);
  if (focused && !list.contains(document.activeElement)) list.querySelector(`[data-id="${focused}"]`)?.focus();
}

const isShown = () => !narrow.matches || $("sidebar").classList.contains("open");
export const refreshSidebar = async () => isShown() && !opening && load();

export function markCurrent(id) {
  currentId = id;
  for (const opener of list.querySelectorAll(".title")) opener.setAttribute("aria-current", +opener.dataset.id === id);
}

export function openSidebar() {
  $("sidebar").classList.toggle("open", narrow.matches);
  document.querySelector("main").inert = narrow.matches;
  $("search").focus();
  refreshSidebar();
}

/** Returns whether it was covering the chat. */
export function closeSidebar() {
  if (!$("sidebar").classList.contains("open")) return false;
  $("sidebar").classList.remove("open");
  document.querySelector("main").inert = false;
  $("search").value = "";
  $("draft").focus();
  return true;
}

/** `open(id, match)` and `deleted(id)` tell the chat. The latter returns whether that one was open. */
export function startSidebar(chat) {
  handlers = chat;
  let typing;
  $("search").oninput = () => (clearTimeout(typing), (typing = setTimeout(load, TYPING_PAUSE)));
  onEnterOrEscape($("search"), async () => {
    clearTimeout(typing);
    opening = true;
    if (await load().finally(() => (opening = false))) list.querySelector(".title")?.click();
  });
  $("open-sidebar").onclick = openSidebar;
  $("close-sidebar").onclick = $("scrim").onclick = closeSidebar;
  $("more").onclick = () => load({ more: true });
  new IntersectionObserver(([more]) => more.isIntersecting && $("more").click()).observe($("more"));
  narrow.onchange = () => (closeSidebar(), refreshSidebar());
  arrowThrough($("sidebar"), "#search, .title");
}
