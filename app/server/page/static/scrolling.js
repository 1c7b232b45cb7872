// Keeps the end of the transcript in view, until the user scrolls away from it.

import { $ } from "./dom.js";

const NEAR_END = 24;
const transcript = $("transcript");
let following = true;
let lastTop = 0;

export function followEnd() {
  following = true;
  transcript.scrollTop = transcript.scrollHeight;
  lastTop = transcript.scrollTop;
  $("to-end").hidden = true;
}

function noteScrolling() {
  const top = transcript.scrollTop;
  const distance = transcript.scrollHeight - transcript.clientHeight - top;
  if (top < lastTop && distance > 1) following = false;
  else if (distance < NEAR_END) following = true;
  lastTop = top;
  $("to-end").hidden = following;
  document.querySelector("header").classList.toggle("scrolled", top > 0);
}

const resizing = new ResizeObserver(() => following && $("messages").firstChild && followEnd());
resizing.observe($("column"));
resizing.observe(transcript);
transcript.addEventListener("scroll", noteScrolling, { passive: true });
// Unfolding reasoning or a long question must not move it out of view.
transcript.addEventListener("click", ({ target }) => {
  if (target.closest("summary, .bubble .link, [aria-label=Edit]")) following = false;
});
$("to-end").onclick = () => (followEnd(), $("draft").focus());
