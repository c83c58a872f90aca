// The model picker.

import { listModels } from "./api.js";
import { byId, element } from "./dom.js";
import { dismiss, notify } from "./notices.js";
import { recall, remember } from "./preferences.js";

const STATUS_NAMES = { loaded: "Loaded", loading: "Loading", unloaded: "Not loaded" };
const POLL_MILLISECONDS = 3000;
const picker = byId("model");
let cards = [];
let timer;

export const listeners = { changed() {} };
export const cardOf = (name) => cards.find((card) => card.id === name);
export const shortName = (id) => id.split("/").at(-1) || id;
export const chosen = () => cardOf(picker.value);
export const readsImages = (card) => card?.capabilities.includes("vision") ?? false;

/** Throws if the list cannot be read. */
export async function readModels(options = {}) {
  const listed = await listModels(options);
  cards = listed.filter((card) => card.capabilities.includes("completion") && !card.alias_of);
  dismiss("models");
  const card = chosen() ?? cardOf(recall("model")) ?? cards.find(({ status }) => status === "loaded") ?? cards[0];
  // Replacing the options would close the list under the user's hand.
  if (`${cards.map(({ id }) => id)}` !== `${[...picker.options].map(({ value }) => value)}`) {
    picker.replaceChildren(...cards.map(({ id }) => element("option", { value: id, title: id }, labelOf(id))));
  }
  if (card && picker.value !== card.id) picker.value = card.id;
  picker.hidden = !card;
  byId("no-models").hidden = Boolean(card);
  showChoice();
}

/** Without the owner, which would fill a phone's header, unless another model then reads the same. */
function labelOf(id) {
  const name = shortName(id);
  return cards.filter((card) => shortName(card.id) === name).length > 1 ? id : name;
}

export async function refresh(mayAskForKey = false) {
  try {
    await readModels({ mayAskForKey });
  } catch (error) {
    notify("models", error.message, { isError: true, stays: true, action: ["Try again", () => refresh(true)] });
  }
}

export function markLoading(card) {
  card.status = "loading";
  showChoice();
}

function showChoice() {
  const [card, label] = [chosen(), byId("model-status")];
  label.textContent = card ? STATUS_NAMES[card.status] : "";
  if (card) label.dataset.status = card.status;
  else delete label.dataset.status;
  clearTimeout(timer);
  if (!card || card.status === "loading") timer = setTimeout(refresh, POLL_MILLISECONDS);
  listeners.changed();
}

picker.onchange = () => {
  remember("model", picker.value);
  showChoice();
};
picker.onfocus = () => refresh();
addEventListener("focus", () => refresh());
