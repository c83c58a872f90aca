// The copy button.

import { icon, iconButton } from "./dom.js";
import { announce, notify } from "./notices.js";

export function copyButton(label, getText) {
  const button = iconButton("copy", label, async () => {
    if (!(await copy(getText()))) {
      return notify("clipboard", "The browser refused to copy. Select the text and copy it yourself.", { isError: true });
    }
    announce("Copied");
    button.replaceChildren(icon("check"));
    setTimeout(() => button.replaceChildren(icon("copy")), 1500);
  });
  return button;
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => true, () => false);
  // Plain HTTP has no `navigator.clipboard` except on localhost. Safari runs the older command only on a selection.
  const focused = document.activeElement;
  const source = Object.assign(document.createElement("textarea"), { className: "unseen", value: text, readOnly: true });
  document.body.append(source);
  source.select();
  const isCopied = document.execCommand("copy");
  source.remove();
  focused?.focus({ preventScroll: true });
  return isCopied;
}
