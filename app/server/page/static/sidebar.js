// The saved conversations: a page at a time, with search, rename and delete.

import { request } from "./api.js";
import { $, announce, element, iconButton, pushButton } from "./dom.js";
import { arrowThrough, onEnterOrEscape } from "./keys.js";
import { reporting } from "./problems.js";

const DAY = 86_400_000;
const TYPING_PAUSE = 120;
const list = $("conversations");
const narrow = matchMedia("(max-width: 759px)");
let handlers;
let currentId = null;
let lastPeriod;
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

function row({ id, title, excerpt }) {
  const name = element("span.line", { dir: "auto" }, title);
  const onclick = () => (closeSidebar(), handlers.open(id));
  const detail = excerpt && element("span.line.faint", {}, excerpt);
  const opener = element("button.title", { onclick, "data-id": id, "aria-current": id === currentId }, name, detail);
  const parts = [opener, iconButton("edit", "Rename", rename), iconButton("delete", "Delete", askToDelete)];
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

  function askToDelete() {
    const remove = revealingErrors(async () => {
      await request("DELETE", `conversations/${id}`);
      handlers.deleted(id);
      announce("Deleted");
      $("search").focus();
      await refreshSidebar();
    });
    const cancel = pushButton("Cancel", restore);
    const buttons = element("div.buttons", {}, cancel, pushButton("Delete", remove, ".danger"));
    onEnterOrEscape(buttons, null, restore);
    node.replaceChildren(opener, buttons);
    cancel.focus();
  }

  return node;
}

const load = revealingErrors(async (offset) => {
  loading.abort();
  loading = new AbortController();
  const query = $("search").value.trim();
  const page = await request("GET", `conversations?${new URLSearchParams({ query, offset })}`, undefined, loading.signal);
  if (!offset) {
    list.replaceChildren();
    lastPeriod = null;
  }
  for (const listing of page.conversations) {
    const heading = period(listing.updated);
    if (heading !== lastPeriod) list.append(element("li.period", {}, (lastPeriod = heading)));
    list.append(row(listing));
  }
  $("more").hidden = !page.more;
  $("no-conversations").textContent = list.firstChild ? "" : query ? "No results" : "No conversations yet";
});

const isShown = () => !narrow.matches || $("sidebar").classList.contains("open");
export const refreshSidebar = async () => isShown() && !list.contains(document.activeElement) && load(0);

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

/** `open(id)` and `deleted(id)` tell the chat. */
export function startSidebar(chat) {
  handlers = chat;
  let typing;
  $("search").oninput = () => (clearTimeout(typing), (typing = setTimeout(load, TYPING_PAUSE, 0)));
  onEnterOrEscape($("search"), () => list.querySelector(".title")?.click());
  $("open-sidebar").onclick = openSidebar;
  $("close-sidebar").onclick = $("scrim").onclick = closeSidebar;
  $("more").onclick = () => load(list.querySelectorAll(".conversation").length);
  new IntersectionObserver(([more]) => more.isIntersecting && $("more").click()).observe($("more"));
  narrow.onchange = () => (closeSidebar(), refreshSidebar());
  arrowThrough($("sidebar"), "#search, .title");
}
