// The behaviour that the composer and the editor of a message share.

export const hasTouchKeyboard = () => matchMedia("(pointer: coarse)").matches;

// Safari ends a composition before the key that confirms it, and marks that key only with the code 229.
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

export function fitHeight(textarea) {
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight + textarea.offsetHeight - textarea.clientHeight}px`;
}

/** Grows with its text, and submits its form on Enter. A touch keyboard has no Shift+Enter, so there Enter adds a line. */
export function setUpTextbox(textarea) {
  textarea.addEventListener("input", () => fitHeight(textarea));
  textarea.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
    if (hasTouchKeyboard() && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  });
}
