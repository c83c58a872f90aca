// Parses Markdown within a paragraph. A node is a string, or { tag, attributes, children }.

export const node = (tag, children = [], attributes = {}) => ({ tag, attributes, children });

const TOKEN = new RegExp(
  [
    /(?<math>\\\(.{1,2000}?\\\)|\\\[.{1,2000}?\\\]|\$\$.{1,2000}?\$\$|\$(?!\s)[^$`\n]{1,200}(?<!\s)\$(?!\w))/,
    /\\(?<escaped>[!-\/:-@\[-`\{-~])/,
    /(?<ticks>`+)(?!`)(?<code>.+?)(?<!`)\k<ticks>(?!`)|`+/,
    /!?\[(?<label>(?:[^\[\]\\]|\\.|\[[^\[\]]*\])*)\]\( ?(?<target><[^<>\n]*>|(?:[^\s()]|\([^\s()]*\))*)(?: "[^"]*"| '[^']*')? ?\)/,
    /<(?<bracketed>(?:https?|mailto):[^\s<>]+)>/,
    /\b(?<bare>https?:\/\/(?:[\w\-.~:\/?#@!$&+,;=%]|\([\w\-.,%]*\))+(?<![.,:;!?_~]))/,
    /&(?<entity>#\d{1,7}|#[xX][\da-fA-F]{1,6}|[a-z]{2,6});/,
    /(?<lineBreak>\\?\n)/,
    /(?<run>\*+|_+|~~+)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "gs",
);
const ENTITIES = new Map(
  Object.entries({ amp: "&", lt: "<", gt: ">", quot: '"', apos: "'", nbsp: "\u00a0", copy: "©", mdash: "—", ndash: "–" }),
);
const PUNCTUATION = /[\p{P}\p{S}]/u;
// These scripts put no space beside emphasis, which CommonMark would then miss in `**注意：**文字`.
const BOUNDARY = /[\s\p{P}\p{S}\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Hangul}]/u;
// They bound the depth of the tree, whatever a model repeats.
const MAX_OPENERS = 32;
const MAX_RUN = 6;

export function parseInline(text, isInLink = false) {
  const nodes = [];
  const openers = [];
  let at = 0;
  for (const match of text.matchAll(TOKEN)) {
    nodes.push(text.slice(at, match.index));
    at = match.index + match[0].length;
    const { run } = match.groups;
    if (run && run.length <= MAX_RUN) addRun(nodes, openers, run, text[match.index - 1] ?? " ", text[at] ?? " ");
    else nodes.push(readToken(match[0], match.groups, isInLink));
  }
  nodes.push(text.slice(at));
  return nodes.filter(Boolean);
}

function readToken(source, { math, escaped, code, label, target, bracketed, bare, entity, lineBreak }, isInLink) {
  if (math) return node("span", [math], { class: "math" });
  if (escaped) return escaped;
  if (code) return node("code", [code.replaceAll("\n", " ").replace(/^ (?= *[^ ])(.*) $/, "$1")]);
  if (entity) return readEntity(entity) ?? source;
  if (lineBreak) return node("br");
  if (isInLink) return label || source;
  // An image becomes a link too, since showing it would fetch its URL.
  if (target !== undefined) return link(target.replace(/^<(.*)>$/, "$1"), parseInline(label || target, true)) ?? source;
  const url = bracketed ?? bare;
  return (url && link(url, [url])) ?? source;
}

function link(url, children) {
  if (!/^(https?:\/\/|mailto:)/i.test(url)) return null;
  return node("a", children, { href: url, title: url, target: "_blank", rel: "noopener noreferrer" });
}

function readEntity(name) {
  if (name[0] !== "#") return ENTITIES.get(name);
  const point = Number(`0${name.slice(1)}`);
  return point > 0 && point <= 0x10ffff ? String.fromCodePoint(point) : "\ufffd";
}

/** CommonMark's rules for a run of `*`, `_` or `~`. An opener stays in `nodes` as text until something closes it. */
function addRun(nodes, openers, run, before, after) {
  const flanks = (inner, outer) => !/\s/.test(inner) && (!PUNCTUATION.test(inner) || BOUNDARY.test(outer));
  const [isLeft, isRight, mark] = [flanks(after, before), flanks(before, after), run[0]];
  const opens = isLeft && (mark !== "_" || !isRight || PUNCTUATION.test(before));
  const closes = isRight && (mark !== "_" || !isLeft || PUNCTUATION.test(after));
  const pairs = (opener) =>
    opener.mark === mark && !((opens || opener.closes) && (opener.length + run.length) % 3 === 0 && run.length % 3);
  let rest = run;
  while (closes && rest) {
    const found = openers.findLastIndex(pairs);
    if (found < 0) break;
    const { index } = openers[found];
    const used = Math.min(2, rest.length, nodes[index].length);
    const tag = mark === "~" ? "s" : used === 2 ? "strong" : "em";
    nodes.push(node(tag, nodes.splice(index + 1).filter(Boolean)));
    nodes[index] = nodes[index].slice(used);
    rest = rest.slice(used);
    openers.length = nodes[index] ? found + 1 : found;
  }
  if (opens && rest) openers.push({ mark, closes, length: run.length, index: nodes.length });
  if (openers.length > MAX_OPENERS) openers.shift();
  nodes.push(rest);
}
