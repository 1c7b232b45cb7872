// What a key press means.

/** WebKit ends a composition before it sends the key that confirmed it: only the code 229 then gives it away. */
export const belongsToInputMethod = (event) => event.isComposing || event.keyCode === 229;

/** Handles Enter and Esc in a text field, unless they are meant for an input method. Shift-Enter is a new line. */
export function onEnterOrEscape(field, enter, escape) {
  field.addEventListener("keydown", (event) => {
    const action = event.key === "Enter" && !event.shiftKey ? enter : event.key === "Escape" ? escape : null;
    if (!action || belongsToInputMethod(event)) return;
    event.preventDefault();
    action();
  });
}

/** The up and down arrows move among the elements that match `selector`. */
export function arrowThrough(container, selector) {
  container.addEventListener("keydown", (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    const stops = [...container.querySelectorAll(selector)];
    if (!step || belongsToInputMethod(event) || !stops.includes(event.target)) return;
    event.preventDefault();
    stops[stops.indexOf(event.target) + step]?.focus();
  });
}
