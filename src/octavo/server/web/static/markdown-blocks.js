// Parses Markdown's blocks: CommonMark's, without HTML and link definitions, and GitHub's tables.

import { highlight } from "./highlight.js";
import { node, parseInline } from "./markdown-inline.js";

const FENCE = /^( {0,3})(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6})(?:[ \t]|$)(.*)/;
const RULE = /^ {0,3}([-*_])[ \t]*(?:\1[ \t]*){2,}$/;
const UNDERLINE = /^ {0,3}(=+|-+)\s*$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3}(\d{1,9}(?=[.)])|(?=[-+*]))(.))( {1,4}(?=\S)|[ \t]|$)/;
// Display maths that goes on in the next line.
const MATH = /^ {0,3}(\$\$(?!.*\$\$)|\\\[(?!.*\\\]))/;
const MAX_DEPTH = 24;

const isBlank = (line) => !line.trim();
const startsBlock = (line) => [FENCE, MATH, HEADING, RULE, QUOTE].some((pattern) => pattern.test(line));
// Within a paragraph, "1984. It was" starts no list.
const interrupts = (line) => startsBlock(line) || /^ {0,3}([-+*]|1[.)])[ \t]+\S/.test(line);

/** Each node also has `start` and `end`, the range of its lines. */
export function parseBlocks(lines, depth = 0) {
  const containers = depth < MAX_DEPTH ? [readQuote, readList] : [];
  const readers = [readIndented, readFence, readMath, readHeading, readRule, ...containers];
  const blocks = [];
  for (let start = 0; start < lines.length; start++) {
    if (isBlank(lines[start])) continue;
    const found = readers.reduce((result, read) => result ?? read(lines, start, depth), null);
    const [block, end] = found ?? readTable(lines, start) ?? readParagraph(lines, start);
    blocks.push({ ...block, start, end });
    start = end - 1;
  }
  return blocks;
}

/** The first line from `at` on that fails the test. */
function skip(lines, at, test) {
  while (at < lines.length && test(lines[at], at)) at++;
  return at;
}

function withoutTrailingBlanks(lines, end) {
  while (isBlank(lines[end - 1])) end--;
  return end;
}

/** Removes up to `width` columns of indentation, and says whether there were that many. Later tabs stay, as code needs them. */
function dedent(line, width) {
  let [at, column] = [0, 0];
  while (column < width && (line[at] === " " || line[at] === "\t")) column += line[at++] === " " ? 1 : 4 - (column % 4);
  return { text: " ".repeat(Math.max(0, column - width)) + line.slice(at), isIndented: column >= width };
}

function codeBlock(lines, language) {
  const code = node("pre", [node("code", highlight(lines.join("\n"), language))], { tabindex: 0 });
  return node("div", [node("header", [node("span", [language]), node("copy-button")]), code], { class: "code" });
}

function readIndented(lines, at) {
  if (!dedent(lines[at], 4).isIndented) return null;
  const end = withoutTrailingBlanks(lines, skip(lines, at, (line) => isBlank(line) || dedent(line, 4).isIndented));
  return [codeBlock(lines.slice(at, end).map((line) => dedent(line, 4).text), ""), end];
}

function readFence(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return null;
  const closing = new RegExp(`^ {0,3}${fence}+\\s*$`);
  const end = skip(lines, at + 1, (line) => !closing.test(line));
  return [codeBlock(lines.slice(at + 1, end).map((line) => dedent(line, indent.length).text), language), end + 1];
}

/** Its lines may look like a list's or a heading's. */
function readMath(lines, at) {
  const [, opener] = MATH.exec(lines[at]) ?? [];
  if (!opener) return null;
  const last = skip(lines, at + 1, (line) => !isBlank(line) && !line.includes(opener === "$$" ? "$$" : "\\]"));
  const end = isBlank(lines[last] ?? "") ? last : last + 1;
  return [node("p", [node("span", [lines.slice(at, end).join("\n")], { class: "math" })]), end];
}

const textBlock = (tag, text) => node(tag, parseInline(text.trim()), { dir: "auto" });

function readHeading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]) ?? [];
  return marks && [textBlock(`h${marks.length}`, text.replace(/(^|\s)#+\s*$/, "")), at + 1];
}

function readRule(lines, at) {
  return RULE.test(lines[at]) ? [node("hr"), at + 1] : null;
}

/** The lines of a quote or an item. `strip` gives a line without the container's prefix, or null if it has none. */
function readContainer(lines, at, first, strip) {
  const body = [first];
  let isInFence = FENCE.test(first);
  const end = skip(lines, at + 1, (line) => {
    const [inner, last] = [strip(line), body.at(-1)];
    if (inner === null) {
      // A paragraph may go on without the prefix.
      const isInParagraph = !isInFence && !isBlank(last) && ![FENCE, HEADING, RULE].some((each) => each.test(last));
      if (!isInParagraph || isBlank(line) || startsBlock(line) || ITEM.test(line)) return false;
    } else if (FENCE.test(inner)) isInFence = !isInFence;
    return body.push(inner ?? line);
  });
  return [body, end];
}

function readQuote(lines, at, depth) {
  const strip = (line) => (QUOTE.test(line) ? line.replace(QUOTE, "") : null);
  if (!QUOTE.test(lines[at])) return null;
  const [body, end] = readContainer(lines, at, strip(lines[at]), strip);
  return [node("blockquote", parseBlocks(body, depth + 1), { dir: "auto" }), end];
}

function readList(lines, at, depth) {
  const [, , number, mark] = ITEM.exec(lines[at]) ?? [];
  if (!mark) return null;
  const items = [];
  let isLoose = false;
  for (let match; (match = ITEM.exec(lines[at] ?? ""))?.[3] === mark && !RULE.test(lines[at]); ) {
    const width = match[1].length + (match[4].length || 1);
    const [body, end] = readContainer(lines, at, lines[at].slice(width), (line) => {
      const { text, isIndented } = dedent(line, width);
      return isIndented || isBlank(line) ? text : null;
    });
    const blocks = parseBlocks(body, depth + 1);
    isLoose ||= items.length > 0 && isBlank(lines[at - 1]);
    isLoose ||= blocks.some((block, index) => index > 0 && block.start > blocks[index - 1].end);
    items.push(blocks);
    at = end;
  }
  const unwrap = (block) => (block.tag === "p" && !isLoose ? block.children : block);
  const children = items.map((blocks) => node("li", blocks.flatMap(unwrap)));
  const attributes = { dir: "auto", ...(number && Number(number) !== 1 && { start: Number(number) }) };
  return [node(number ? "ol" : "ul", children, attributes), withoutTrailingBlanks(lines, at)];
}

function cellsOf(line) {
  const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

/** Each column's attributes, if a table starts at this line. */
function columnsAt(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return null;
  const rules = cellsOf(lines[at + 1]);
  if (rules.length !== cellsOf(lines[at]).length || !rules.every((rule) => /^:?-+:?$/.test(rule))) return null;
  return rules.map((rule) => {
    if (rule.endsWith(":")) return { align: rule.startsWith(":") ? "center" : "right" };
    return rule.startsWith(":") ? { align: "left" } : {};
  });
}

function readTable(lines, at) {
  const columns = columnsAt(lines, at);
  if (!columns) return null;
  const row = (line, tag) => {
    const cells = cellsOf(line);
    return node("tr", columns.map((attributes, index) => node(tag, parseInline(cells[index] ?? ""), attributes)));
  };
  const end = skip(lines, at + 2, (line) => !isBlank(line) && !startsBlock(line) && !ITEM.test(line));
  const rows = lines.slice(at + 2, end).map((line) => row(line, "td"));
  const parts = [node("thead", [row(lines[at], "th")]), ...(rows.length ? [node("tbody", rows)] : [])];
  return [node("div", [node("table", parts)], { class: "table", tabindex: 0 }), end];
}

function readParagraph(lines, at) {
  const continues = (line, index) => !(isBlank(line) || UNDERLINE.test(line) || interrupts(line) || columnsAt(lines, index));
  const end = skip(lines, at + 1, continues);
  const text = lines.slice(at, end).map((line) => line.trim()).join("\n");
  const underline = UNDERLINE.exec(lines[end] ?? "");
  return underline ? [textBlock(underline[1][0] === "=" ? "h1" : "h2", text), end + 1] : [textBlock("p", text), end];
}
