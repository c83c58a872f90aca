// Holds the open conversation and the running replies, and connects the parts of the page.

import * as composer from "./composer.js";
import { addMessage, newConversation } from "./conversation.js";
import { byId } from "./dom.js";
import * as models from "./models.js";
import { announce, dismiss, notify } from "./notices.js";
import { remember } from "./preferences.js";
import { generate } from "./reply.js";
import { scrollToEnd } from "./scrolling.js";
import { defaultSystem, editSettings, showSettings } from "./settings.js";
import * as sidebar from "./sidebar.js";
import * as store from "./store.js";
import { isComposing } from "./textbox.js";
import * as thread from "./thread.js";

const SAVE_MILLISECONDS = 2000;
// By conversation. A reply goes on while the user looks at another.
const runs = new Map();
let open = newConversation(defaultSystem());

const runningWithId = (id) => [...runs.keys()].find((conversation) => conversation.id === id);

function show(conversation = open) {
  open = conversation;
  document.title = open.title ? `${open.title} – Octavo` : "Octavo";
  history.replaceState(null, "", open.title || open.messages.length ? `#${open.id}` : location.pathname);
  thread.showThread(open, runs.get(open));
  composer.showComposer(runs.has(open));
  showSettings(open.system);
  sidebar.showSidebar(open.id);
}

async function openFromAddress() {
  const id = location.hash.slice(1);
  const found = id && (runningWithId(id) ?? (await store.load(id)));
  if (id !== location.hash.slice(1)) return;
  if (id && !found) notify("open", "This browser does not have that conversation.");
  else dismiss("open");
  dismiss("images");
  show(found || newConversation(defaultSystem()));
  scrollToEnd();
  composer.focusComposer();
}

/** Adds a reply to the message at `parent`, or fills `message` anew. */
function startReply(parent, message) {
  const conversation = open;
  const fields = { parent, role: "assistant", content: "", model: models.chosen().id };
  if (message) conversation.messages[conversation.messages.indexOf(message)] = fields;
  else addMessage(conversation, fields);
  remember("model", fields.model);
  for (const topic of ["open", "import", "attach", "clipboard"]) dismiss(topic);
  // Otherwise the browser may clear the conversations when its disk runs short.
  navigator.storage?.persist().catch(() => {});
  const run = { message: fields, controller: new AbortController(), waitingFor: "Sending…" };
  runs.set(conversation, run);
  run.end = followReply(conversation, run);
  show();
  scrollToEnd();
  composer.focusComposer();
}

async function followReply(conversation, run) {
  const { message } = run;
  let savedAt = performance.now();
  store.save(conversation);
  await generate(conversation, message, run.controller.signal, (waitingFor) => {
    if (waitingFor) announce((run.waitingFor = waitingFor));
    else if (performance.now() - savedAt > SAVE_MILLISECONDS) {
      savedAt = performance.now();
      store.save(conversation);
    }
    if (conversation === open) thread.showProgress();
  });
  await store.save(conversation);
  runs.delete(conversation);
  if (conversation.id !== open.id) return;
  show(conversation);
  announce(message.error ?? message.content);
}

function canReply() {
  if (!models.chosen()) notify("open", "There is no model to ask yet.", { isError: true });
  return models.chosen() && !runs.has(open);
}

function send(fields, parent = open.current) {
  addMessage(open, { parent, role: "user", ...fields });
  startReply(open.current);
}

async function remove(id) {
  const run = runs.get(runningWithId(id));
  run?.controller.abort();
  await run?.end;
  const conversation = await store.load(id);
  if (!conversation) return;
  try {
    await store.remove(id);
  } catch (error) {
    return notify("delete", `The conversation was not deleted. ${store.describe(error)}`, { isError: true });
  }
  if (id === open.id) show(newConversation(defaultSystem()));
  const undo = () => {
    dismiss(`delete ${id}`);
    store.save(conversation);
  };
  notify(`delete ${id}`, `Deleted “${conversation.title}”.`, { action: ["Undo", undo] });
  composer.focusComposer();
}

composer.listeners.send = send;
models.listeners.changed = composer.showComposer;
sidebar.listeners.remove = remove;
thread.listeners.edit = ({ parent, images }, content) => {
  if (!canReply()) return false;
  send({ content, ...(images && { images }) }, parent);
  return true;
};
thread.listeners.regenerate = (message) => {
  // A last reply with nothing in it is not worth keeping as a version.
  const isEmpty = !message.content && !message.reasoning && message === open.messages[open.current];
  if (canReply()) startReply(message.parent, isEmpty ? message : null);
};
thread.listeners.selected = store.save;
store.listeners.changed = () => sidebar.showSidebar(open.id);
store.listeners.copied = (conversation) => {
  notify("conflict", `Another tab changed this conversation too, so this tab's version is now “${conversation.title}”.`);
  show();
};
store.listeners.changedElsewhere = async (id) => {
  // The address names a conversation before it has loaded.
  const isOpen = () => `#${id}` === location.hash;
  const stored = isOpen() && (await store.load(id));
  // What is being written here stays, and becomes a copy when it is saved.
  if (isOpen() && !runningWithId(id) && !thread.isEditing()) show(stored || newConversation(defaultSystem()));
  else sidebar.showSidebar(open.id);
};

byId("new").onclick = () => {
  if (location.hash) history.pushState(null, "", location.pathname);
  openFromAddress();
};
byId("open-settings").onclick = () =>
  editSettings(open.system, (system) => {
    const isChanged = system !== open.system;
    open.system = system;
    if (isChanged && open.messages.length) store.save(open);
    showSettings(system);
  });
const stop = () => runs.get(open)?.controller.abort();
byId("stop").onclick = stop;
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !isComposing(event) && !document.querySelector("dialog[open], :popover-open")) stop();
});
addEventListener("hashchange", openFromAddress);
addEventListener("storage", () => showSettings(open.system));
addEventListener("beforeunload", (event) => {
  saveRunning();
  if (runs.size || store.hasUnsaved()) event.preventDefault();
});
// A phone may end a hidden page with no other warning.
document.addEventListener("visibilitychange", saveRunning);

function saveRunning() {
  for (const conversation of runs.keys()) store.save(conversation);
}

byId("not-started").remove();
showSettings(open.system);
await openFromAddress();
models.refresh(true);
