// The API key, and the dialog that asks for it.

import { byId } from "./dom.js";
import { recall, remember } from "./preferences.js";

const dialog = byId("key");
const form = dialog.querySelector("form");
dialog.querySelector(".cancel").onclick = () => dialog.close();

const currentKey = () => recall("key", "sessionStorage") ?? recall("key");

export function keyHeaders() {
  const key = currentKey();
  // A header holds bytes, and the server compares those of UTF-8.
  return key ? { authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
}

/** Resolves to whether the user gave a key. */
export async function askForKey() {
  if (!dialog.open) {
    form.reset();
    byId("key-refused").hidden = !currentKey();
    dialog.returnValue = "";
    dialog.showModal();
  }
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  return dialog.returnValue === "given";
}

form.onsubmit = () => {
  const [key, isLasting] = [form.elements.key.value.trim(), form.elements.remember.checked];
  remember("key", isLasting ? key : null);
  remember("key", isLasting ? null : key, "sessionStorage");
};
