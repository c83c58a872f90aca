// Shows Markdown that grows. Only its end is parsed again, and only the nodes that changed are touched.

import { copyButton } from "./clipboard.js";
import { parseBlocks } from "./markdown-blocks.js";

// New text can change the last block, or join it to the one before, as when "```a" turns out to be inline code.
const OPEN_BLOCKS = 2;
// A last line whose meaning is not known yet. After a paragraph, the "-" of a list would flash as a heading's underline.
const UNDECIDED = /^[\s|:=*_`~#>+-]{0,400}$|^\s*\d{1,3}[.)]?$/;

/** Returns the function that shows a text in `parent`. Each text must continue the last. */
export function markdownView(parent) {
  let shown = [];
  let [closedBlocks, closedLines] = [0, 0];
  return (text, isGrowing = false) => {
    const lines = text.split(/\r?\n/).slice(closedLines);
    if (isGrowing) holdBack(lines);
    else if (lines.at(-1) === "") lines.pop();
    const parsed = parseBlocks(lines);
    const blocks = [...shown.slice(0, closedBlocks), ...parsed];
    patch(parent, shown, blocks);
    shown = blocks;
    if (parsed.length > OPEN_BLOCKS) {
      closedBlocks = blocks.length - OPEN_BLOCKS;
      closedLines += parsed.at(-OPEN_BLOCKS).start;
    }
  };
}

function holdBack(lines) {
  if (UNDECIDED.test(lines.at(-1))) lines.pop();
  // A table's first row, until the line below it shows that it is one.
  if (lines.at(-1)?.startsWith("|") && !lines.at(-2)?.includes("|")) lines.pop();
}

function patch(parent, before, after) {
  const nodes = [...parent.childNodes];
  after.forEach((next, index) => {
    const [last, node] = [before[index], nodes[index]];
    if (last === next) return;
    if (!node) parent.append(build(next));
    // Appending keeps a selection within the text.
    else if (!last.tag && !next.tag && next.startsWith(last)) node.appendData(next.slice(last.length));
    else if (last.tag && isSameElement(last, next)) {
      if (next.tag !== "copy-button") patch(node, last.children, next.children);
    } else node.replaceWith(build(next));
  });
  for (const node of nodes.slice(after.length)) node.remove();
}

const isSameElement = (a, b) => a.tag === b.tag && JSON.stringify(a.attributes) === JSON.stringify(b.attributes);

function build(tree) {
  if (!tree.tag) return document.createTextNode(tree);
  if (tree.tag === "copy-button") {
    const button = copyButton("Copy code", () => button.closest(".code").querySelector("code").textContent);
    return button;
  }
  const node = document.createElement(tree.tag);
  for (const [name, value] of Object.entries(tree.attributes)) node.setAttribute(name, value);
  for (const child of tree.children) node.append(build(child));
  return node;
}
