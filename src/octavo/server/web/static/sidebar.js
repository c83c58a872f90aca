// The list of conversations, with export and import.

import { byId, element, iconButton } from "./dom.js";
import { dismiss, notify } from "./notices.js";
import * as store from "./store.js";
import { exportAll, exportToFile, importFile } from "./transfer.js";

const [sidebar, file] = [byId("sidebar"), byId("import-file")];
let shown = null;

export const listeners = { remove() {} };

export async function showSidebar(openId) {
  const entries = await store.list();
  showStorageProblem();
  byId("export").disabled = !entries.length;
  // A running reply is saved often, and new rows would lose the focus each time.
  const state = JSON.stringify([openId, entries.map(({ id, title }) => [id, title])]);
  if (state !== shown) byId("conversations").replaceChildren(...entries.map((entry) => row(entry, openId)));
  shown = state;
}

function row({ id, title }, openId) {
  return element(
    "li",
    {},
    element("a", { href: `#${id}`, title, dir: "auto", ariaCurrent: id === openId ? "page" : null }, title || "Untitled"),
    iconButton("export", `Export “${title}”`, async () => exportToFile([await store.load(id)])),
    // The second click of a double click would meet the next row, which has moved up.
    iconButton("delete", `Delete “${title}”`, ({ detail }) => detail < 2 && listeners.remove(id)),
  );
}

function showStorageProblem() {
  const error = store.problem();
  if (!error) return dismiss("storage");
  const text = `${store.describe(error)} What you write is not being saved, so export it before you close this tab.`;
  notify("storage", text, { isError: true, stays: true, action: ["Export", exportAll] });
}

// On a phone the sidebar covers the page, and with it the result of a click.
const close = () => sidebar.matches(":popover-open") && sidebar.hidePopover();
sidebar.addEventListener("click", ({ target }) => target.closest("a, button") && close(), { capture: true });
matchMedia("(min-width: 50rem)").onchange = close;
byId("export").onclick = exportAll;
byId("import").onclick = () => file.click();
file.onchange = () => {
  if (file.files.length) importFile(file.files[0]);
  file.value = "";
};
