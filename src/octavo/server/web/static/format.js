// The format of an export. docs/chat-page.md describes it.

const FORMAT = "octavo-chat";
export const VERSION = 1;

const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);
const optional = ([wanted, test]) => [wanted, (value) => value === undefined || test(value)];
const indexBelow = (end) => [
  end ? `null or a whole number below ${end}` : "null",
  (value) => value === null || (Number.isInteger(value) && value >= 0 && value < end),
];
const TEXT = ["a string", (value) => typeof value === "string"];
const NUMBER = ["a number", Number.isFinite];
const LIST = ["a list", Array.isArray];
const ID = ["up to 64 letters, digits, - and _", (value) => typeof value === "string" && /^[\w-]{1,64}$/.test(value)];
const ROLE = ['"user" or "assistant"', (value) => value === "user" || value === "assistant"];
// The browser or the server would fetch any other URL.
const isImage = (url) => typeof url === "string" && /^data:image\/(png|jpeg|webp);base64,/.test(url);
const IMAGES = ["a list of data: URLs of PNG, JPEG or WebP images", (value) => Array.isArray(value) && value.every(isImage)];
const OPTIONAL_IN_MESSAGE = {
  images: optional(IMAGES),
  ...Object.fromEntries(["reasoning", "model", "finish_reason", "error"].map((name) => [name, optional(TEXT)])),
  ...Object.fromEntries(
    ["prompt_tokens", "cached_tokens", "completion_tokens", "tokens_per_second"].map((name) => [name, optional(NUMBER)]),
  ),
};

export const writeExport = (conversations) => JSON.stringify({ format: FORMAT, version: VERSION, conversations }, null, 1);

/** The conversations in a file's bytes. Throws an error for the user if any part is wrong. */
export function readExport(bytes) {
  let file;
  try {
    file = JSON.parse(new TextDecoder("utf-8", { fatal: true }).decode(bytes));
  } catch (error) {
    throw new Error(`It is not complete JSON in UTF-8 (${error.message}). Export it again.`);
  }
  if (file?.format !== FORMAT) throw new Error("It is not an export of Octavo's chat page. Choose a file that Export wrote.");
  if (Number.isInteger(file.version) && file.version > VERSION) {
    throw new Error(`It has version ${file.version} of the format, and this page reads version ${VERSION}. Upgrade Octavo.`);
  }
  const { conversations } = pick(file, "", { version: [`${VERSION}`, (value) => value === VERSION], conversations: LIST });
  return conversations.map((each, index) => readConversation(each, `conversations[${index}]`));
}

function readConversation(value, place) {
  const fields = pick(value, place, { id: ID, title: TEXT, created: NUMBER, updated: NUMBER, system: TEXT, messages: LIST });
  const messages = fields.messages.map((message, index) =>
    pick(message, `${place}.messages[${index}]`, { parent: indexBelow(index), role: ROLE, content: TEXT, ...OPTIONAL_IN_MESSAGE }),
  );
  return { ...fields, ...pick(value, place, { current: indexBelow(messages.length) }), messages };
}

function pick(value, place, rules) {
  const refuse = (what, wanted) => {
    throw new Error(`It is damaged: ${what} must be ${wanted}. Correct that, or export it again.`);
  };
  if (!isObject(value)) refuse(place, "an object");
  for (const [name, [wanted, test]] of Object.entries(rules)) {
    if (!test(value[name])) refuse(place ? `${place}.${name}` : name, wanted);
  }
  return Object.fromEntries(Object.entries(value).filter(([name]) => Object.hasOwn(rules, name)));
}
