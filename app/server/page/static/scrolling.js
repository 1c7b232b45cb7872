// Keeps the end of the transcript in view, until the user scrolls away from it.

import { $ } from "./dom.js";

const NEAR_END = 24;
const transcript = $("transcript");
let following = true;
let lastTop = 0;
let isPressed = false; // What is under the pointer must stay there until the click is over.

export function followEnd() {
  following = true;
  transcript.scrollTop = transcript.scrollHeight;
  lastTop = transcript.scrollTop;
  $("to-end").hidden = true;
}

/** Lets `change` add to the top of the transcript without moving what is in view. */
export function keepingPlace(change) {
  const fromEnd = transcript.scrollHeight - transcript.scrollTop;
  change();
  lastTop = transcript.scrollTop = transcript.scrollHeight - fromEnd;
}

const distanceToEnd = () => transcript.scrollHeight - transcript.clientHeight - transcript.scrollTop;

function noteResizing() {
  if (following && !isPressed && $("messages").firstChild) followEnd();
  $("to-end").hidden = following || distanceToEnd() < NEAR_END;
}

function noteScrolling() {
  const [top, distance] = [transcript.scrollTop, distanceToEnd()];
  if (top < lastTop && distance > 1) following = false;
  else if (distance < NEAR_END) following = true;
  lastTop = top;
  $("to-end").hidden = following;
  document.querySelector("header").classList.toggle("scrolled", top > 0);
}

const resizing = new ResizeObserver(noteResizing);
resizing.observe($("column"));
resizing.observe(transcript);
transcript.addEventListener("scroll", noteScrolling, { passive: true });
transcript.addEventListener("pointerdown", () => (isPressed = true));
for (const type of ["pointerup", "pointercancel", "contextmenu", "blur"]) {
  addEventListener(type, () => isPressed && ((isPressed = false), setTimeout(noteResizing)));
}
// Unfolding reasoning or a long question must not move it out of view.
transcript.addEventListener("click", ({ target }) => {
  if (target.closest("summary, .bubble .link, [aria-label=Edit], .versions")) following = false;
});
$("to-end").onclick = () => (followEnd(), $("draft").focus());
