// A conversation is a tree, so that an edit or a new reply keeps what it replaces.
// A message's `parent` and the conversation's `current` are indices into `messages`, or null.

// `crypto.randomUUID` is missing on plain HTTP.
export const newId = () => [...crypto.getRandomValues(new Uint32Array(3))].map((part) => part.toString(36)).join("");

export function newConversation(system) {
  const now = Date.now();
  return { id: newId(), title: "", created: now, updated: now, system, current: null, messages: [] };
}

export function addMessage(conversation, message) {
  conversation.title ||= [...message.content.trim().replace(/\s+/g, " ")].slice(0, 80).join("") || "Image";
  conversation.current = conversation.messages.push(message) - 1;
  return message;
}

/** The messages from the first to the one at `index`. */
export function branchOf({ messages, current }, index = current) {
  const branch = [];
  for (; index !== null; index = messages[index].parent) branch.push(messages[index]);
  return branch.reverse();
}

export const versionsOf = ({ messages }, message) => messages.filter((other) => other.parent === message.parent);

/** Makes current the newest branch through this message. */
export function selectVersion(conversation, message) {
  const { messages } = conversation;
  for (let index = messages.indexOf(message); index >= 0; index = messages.findLastIndex((each) => each.parent === index)) {
    conversation.current = index;
  }
}

/** A branch as the API takes it. */
export function requestMessages(system, branch, withImages) {
  const turns = [];
  for (const { role, content, images = [] } of branch) {
    if (role === "assistant" && !content) continue;
    // A failed reply leaves two user messages in a row, which many templates refuse.
    if (turns.at(-1)?.role !== role) turns.push({ role, texts: [], urls: [] });
    if (content) turns.at(-1).texts.push(content);
    if (withImages) turns.at(-1).urls.push(...images);
  }
  const messages = turns.map(({ role, texts, urls }) => {
    const text = texts.join("\n\n");
    const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
    return { role, content: parts.length ? [...parts, ...(text ? [{ type: "text", text }] : [])] : text };
  });
  return system ? [{ role: "system", content: system }, ...messages] : messages;
}
