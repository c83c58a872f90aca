// Tells the user what happened. A notice replaces the last one on its topic.

import { byId, element, iconButton } from "./dom.js";

const shown = new Map();

export function dismiss(topic) {
  shown.get(topic)?.remove();
  shown.delete(topic);
}

/** `action` is a button's label and its function. A notice that `stays` has no close button. */
export function notify(topic, text, { isError = false, action, stays = false } = {}) {
  if (stays && shown.get(topic)?.firstChild.textContent === text) return;
  dismiss(topic);
  const notice = element(
    "div",
    { className: isError ? "notice error" : "notice" },
    element("span", {}, text),
    action && element("button", { className: "outlined", onclick: action[1] }, action[0]),
    !stays && iconButton("close", "Dismiss", () => dismiss(topic)),
  );
  shown.set(topic, notice);
  byId("notices").append(notice);
}

/** For screen readers alone. */
export function announce(text) {
  byId("announcer").textContent = text;
}
