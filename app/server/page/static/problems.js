// Errors, in words and with a way on.

import { $, element, icon, pushButton } from "./dom.js";

/** The nodes of a message, in which text between backticks is a command. */
export const worded = (message) => message.split("`").map((part, i) => (i % 2 ? element("code", {}, part) : part));

/** `ways` maps a button's label to its action. */
export function problem(message, ways, { isGood = false } = {}) {
  const buttons = Object.entries(ways).map(([label, action]) => pushButton(label, action));
  const body = element("div", {}, element("p", {}, ...worded(message)), element("div.buttons", {}, ...buttons));
  return element(isGood ? "div.problem.good" : "div.problem", {}, icon(isGood ? "check" : "warning"), body);
}

export function clearAlert() {
  $("alert").replaceChildren();
}

function dismiss() {
  clearAlert();
  $("draft").focus();
}

export function showAlert(message, retry) {
  const ways = retry ? { "Try again": () => (dismiss(), retry()) } : {};
  $("alert").replaceChildren(problem(message, { ...ways, Dismiss: dismiss }));
}

/** Wraps an action so that its failure is shown, with an offer to repeat it if the server was not there. */
export function reporting(action) {
  return async function attempt(...values) {
    try {
      return await action(...values);
    } catch (error) {
      if (error.name !== "AbortError") showAlert(error.message, error.status === 0 && (() => attempt(...values)));
    }
  };
}
