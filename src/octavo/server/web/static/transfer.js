// Exports conversations to a file, and imports them from one.

import { element } from "./dom.js";
import { readExport, writeExport } from "./format.js";
import { notify } from "./notices.js";
import * as store from "./store.js";

export function exportToFile(conversations) {
  const href = URL.createObjectURL(new Blob([writeExport(conversations)], { type: "application/json" }));
  element("a", { href, download: `octavo-chat-${new Date().toISOString().slice(0, 10)}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export const exportAll = async () => exportToFile(await store.loadAll());

export async function importFile(file) {
  try {
    const conversations = readExport(await file.arrayBuffer());
    const added = await store.addAll(conversations).catch((error) => Promise.reject(new Error(store.describe(error))));
    const skipped = conversations.length - added;
    const rest = skipped ? ` ${skipped} ${skipped === 1 ? "was" : "were"} here already.` : "";
    notify("import", `Imported ${added} conversation${added === 1 ? "" : "s"}.${rest}`);
  } catch (error) {
    notify("import", `Nothing was imported from ${file.name}. ${error.message}`, { isError: true });
  }
}
