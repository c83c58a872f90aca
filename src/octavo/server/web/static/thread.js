// Shows a conversation's current branch, with each message's buttons.

import { copyButton } from "./clipboard.js";
import { branchOf, selectVersion, versionsOf } from "./conversation.js";
import { byId, element, iconButton, setChildren } from "./dom.js";
import { messageView } from "./message.js";
import { fitHeight, isComposing, setUpTextbox } from "./textbox.js";

const thread = byId("thread");
const views = new WeakMap();
let isDrawPending = false;
let nextDrawTime = 0;
let shownRun = null;

export const listeners = { edit() {}, regenerate() {}, selected() {} };
export const isEditing = () => thread.querySelector(".editor") !== null;

/** `run` is the conversation's reply in progress, if it has one. */
export function showThread(conversation, run) {
  shownRun = run;
  const articles = branchOf(conversation).map((message) => {
    if (!views.has(message)) views.set(message, messageView(message));
    const view = views.get(message);
    if (message === run?.message) view.update([], run);
    else view.update(buttonsOf(conversation, message, Boolean(run)));
    return view.article;
  });
  setChildren(thread, articles);
}

/** Draws the running reply soon. A draw that took long is followed by a longer pause, so that the page stays responsive. */
export function showProgress() {
  if (isDrawPending) return;
  isDrawPending = true;
  const draw = () => {
    isDrawPending = false;
    if (!shownRun) return;
    const start = performance.now();
    views.get(shownRun.message).update([], shownRun);
    // Reading the height includes the layout in the time.
    void thread.offsetHeight;
    nextDrawTime = performance.now() + 4 * (performance.now() - start);
  };
  setTimeout(() => requestAnimationFrame(draw), nextDrawTime - performance.now());
}

function buttonsOf(conversation, message, isBusy) {
  const copy = message.content && copyButton("Copy message", () => message.content);
  const versions = versionSwitch(conversation, message, isBusy);
  const regenerate = () => listeners.regenerate(message);
  if (message.role === "user") {
    return [copy, iconButton("edit", "Edit", () => openEditor(message), isBusy), versions].filter(Boolean);
  }
  const again = message.error
    ? element("button", { className: "outlined", onclick: regenerate, disabled: isBusy }, "Try again")
    : iconButton("again", "Regenerate", regenerate, isBusy);
  return [versions, copy, again].filter(Boolean);
}

function focusButton(message, selector) {
  views.get(message).article.querySelector(`footer ${selector}`)?.focus({ preventScroll: true });
}

function versionSwitch(conversation, message, isBusy) {
  const versions = versionsOf(conversation, message);
  if (versions.length < 2) return null;
  const index = versions.indexOf(message);
  const step = (name, label, other) => {
    const select = () => {
      selectVersion(conversation, other);
      listeners.selected(conversation);
      showThread(conversation);
      focusButton(other, ".versions :enabled");
      focusButton(other, `[title="${label}"]`);
    };
    return iconButton(name, label, select, isBusy || !other);
  };
  return element(
    "span",
    { className: "versions" },
    step("previous", "Previous version", versions[index - 1]),
    `${index + 1} / ${versions.length}`,
    step("next", "Next version", versions[index + 1]),
  );
}

function openEditor(message) {
  const textarea = element("textarea", { value: message.content, rows: 1, dir: "auto", ariaLabel: "Edited message" });
  const close = () => {
    form.remove();
    focusButton(message, '[title="Edit"]');
  };
  const form = element(
    "form",
    { className: "editor" },
    textarea,
    element("button", { type: "button", className: "outlined", onclick: close }, "Cancel"),
    element("button", { className: "primary" }, "Send"),
  );
  form.addEventListener("keydown", (event) => event.key === "Escape" && !isComposing(event) && close());
  form.onsubmit = (event) => {
    event.preventDefault();
    if ((textarea.value.trim() || message.images) && listeners.edit(message, textarea.value)) form.remove();
  };
  setUpTextbox(textarea);
  views.get(message).article.firstChild.after(form);
  fitHeight(textarea);
  textarea.focus();
}
