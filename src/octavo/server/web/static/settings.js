// The settings, and their dialog.

import { byId } from "./dom.js";
import { recall, remember } from "./preferences.js";

const dialog = byId("settings");
const form = dialog.querySelector("form");
const samplingFields = [...byId("sampling").elements];

/** Only what the user has set, under the API's names, so that the model's defaults apply to the rest. */
export const sampling = () => recall("sampling") ?? {};
export const defaultSystem = () => recall("system") ?? "";

export function showSettings(system) {
  const count = Object.keys(sampling()).length;
  const parts = [system && "System message", count && `${count} setting${count === 1 ? "" : "s"}`];
  byId("settings-summary").textContent = parts.filter(Boolean).join(", ");
  document.documentElement.dataset.theme = recall("theme") ?? "";
}

/** `onSave` gets the system message. */
export function editSettings(system, onSave) {
  form.elements.system.value = system;
  form.elements.theme.value = recall("theme") ?? "";
  for (const field of samplingFields) field.value = sampling()[field.name] ?? "";
  form.onsubmit = () => {
    const given = samplingFields.filter((field) => field.value !== "");
    remember("sampling", Object.fromEntries(given.map((field) => [field.name, field.valueAsNumber ?? field.value])));
    remember("theme", form.elements.theme.value);
    const edited = form.elements.system.value.trim();
    if (edited !== system) remember("system", edited);
    onSave(edited);
  };
  dialog.showModal();
}

byId("clear-sampling").onclick = () => samplingFields.forEach((field) => (field.value = ""));
dialog.querySelector(".cancel").onclick = () => dialog.close();
