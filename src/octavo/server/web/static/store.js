// Keeps conversations in IndexedDB. One that cannot be written stays in memory, and `problem` says why.

import { newId } from "./conversation.js";
import { VERSION } from "./format.js";

const TABLE = "conversations";
const unsaved = new Map();
const otherTabs = new BroadcastChannel("octavo-chat");
let [readError, writeError] = [null, null];
let queue = Promise.resolve();
let database = null;

/** `changed` follows each write, `changedElsewhere` gets the id that another tab wrote, and `copied` follows a conflict. */
export const listeners = { changed() {}, changedElsewhere() {}, copied() {} };
otherTabs.onmessage = ({ data }) => listeners.changedElsewhere(data);

export const hasUnsaved = () => unsaved.size > 0;
export const problem = () => readError ?? (hasUnsaved() ? writeError : null);

export function describe(error) {
  if (error.name === "QuotaExceededError") return "The browser's storage is full. Delete some conversations to make room.";
  if (error.name === "VersionError") return "A newer Octavo has saved conversations here. Upgrade Octavo to see them.";
  return `The browser does not let this page store data (${error.name}).`;
}

const resultOf = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

async function connect() {
  const request = indexedDB.open("octavo-chat", VERSION);
  request.onupgradeneeded = () => {
    // The index lists the conversations without reading their messages.
    request.result.createObjectStore(TABLE, { keyPath: "id" }).createIndex("titles", ["updated", "title"]);
  };
  const connection = await resultOf(request);
  connection.onversionchange = connection.onclose = () => {
    connection.close();
    database = null;
  };
  return connection;
}

async function transact(mode, work) {
  database ??= await connect();
  const transaction = database.transaction(TABLE, mode);
  const end = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error ?? new DOMException("", "AbortError"));
  });
  const [result] = await Promise.all([work(transaction.objectStore(TABLE)), end]);
  return result;
}

/** Each task sees all that the earlier ones did, in the database and in memory. */
function inTurn(task) {
  const result = queue.then(task);
  queue = result.catch(() => {});
  return result;
}

function read(work, fallback) {
  return inTurn(async () => {
    try {
      readError = null;
      return await transact("readonly", work);
    } catch (error) {
      readError = error;
      return fallback;
    }
  });
}

const withUnsaved = (stored) =>
  [...stored.filter(({ id }) => !unsaved.has(id)), ...unsaved.values()].sort((a, b) => b.updated - a.updated);

/** Each conversation's id and title, the newest first. */
export async function list() {
  const readTitles = async (table) => {
    const request = table.index("titles").openKeyCursor();
    const entries = [];
    for (let cursor; (cursor = await resultOf(request)); cursor.continue()) {
      entries.push({ id: cursor.primaryKey, updated: cursor.key[0], title: cursor.key[1] });
    }
    return entries;
  };
  return withUnsaved(await read(readTitles, []));
}

export const loadAll = async () => withUnsaved(await read((table) => resultOf(table.getAll()), []));

export async function load(id) {
  const stored = await read((table) => resultOf(table.get(id)));
  return unsaved.get(id) ?? stored;
}

/** If another tab has written the conversation since this one read it, this one goes on as a copy. */
export function save(conversation) {
  const write = async (table) => {
    const stored = await resultOf(table.get(conversation.id));
    const changes = { updated: Math.max(Date.now(), conversation.updated + 1) };
    if (stored && stored.updated !== conversation.updated) {
      Object.assign(changes, { id: newId(), title: `${conversation.title} (copy)` });
    }
    table.put({ ...conversation, ...changes });
    return changes;
  };
  return inTurn(async () => {
    const { id } = conversation;
    try {
      Object.assign(conversation, await transact("readwrite", write));
      unsaved.delete(id);
      otherTabs.postMessage(conversation.id);
    } catch (error) {
      writeError = error;
      unsaved.set(id, conversation);
    }
    if (conversation.id !== id) listeners.copied(conversation);
    listeners.changed();
  });
}

export async function remove(id) {
  await inTurn(async () => {
    if (database) await transact("readwrite", (table) => table.delete(id));
    unsaved.delete(id);
  });
  otherTabs.postMessage(id);
  listeners.changed();
  // There may be room now.
  for (const conversation of unsaved.values()) save(conversation);
}

const contentOf = ({ created, system, messages }) =>
  JSON.stringify([created, system, messages.map((each) => [each.parent, each.role, each.content, each.reasoning, each.images])]);

/** Adds all the conversations that are not here yet, or none, and overwrites nothing. Returns how many it added. */
export async function addAll(conversations) {
  const write = async (table) => {
    const present = withUnsaved(await resultOf(table.getAll()));
    const [ids, contents] = [new Set(present.map(({ id }) => id)), new Set(present.map(contentOf))];
    const added = conversations.filter((conversation) => !contents.has(contentOf(conversation)));
    for (const conversation of added) {
      const id = ids.has(conversation.id) ? newId() : conversation.id;
      ids.add(id);
      table.add({ ...conversation, id });
    }
    return added.length;
  };
  const count = await inTurn(() => transact("readwrite", write));
  otherTabs.postMessage(null);
  listeners.changed();
  return count;
}
