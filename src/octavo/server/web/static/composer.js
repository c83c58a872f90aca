// The box in which the user writes a message and adds images.

import { byId, element, iconButton } from "./dom.js";
import { readImage } from "./images.js";
import * as models from "./models.js";
import { dismiss, notify } from "./notices.js";
import { fitHeight, hasTouchKeyboard, setUpTextbox } from "./textbox.js";

const [prompt, files] = [byId("prompt"), byId("image-files")];
let images = [];
let imagesBeingRead = 0;
let isReplying = false;

export const listeners = { send() {} };

/** Not on a phone, whose keyboard would cover the reply. */
export function focusComposer() {
  if (!hasTouchKeyboard()) prompt.focus();
}

export function showComposer(isNowReplying = isReplying) {
  isReplying = isNowReplying;
  if (document.activeElement === byId(isReplying ? "send" : "stop")) focusComposer();
  byId("stop").hidden = !isReplying;
  byId("send").hidden = isReplying;
  byId("send").disabled = !models.chosen() || imagesBeingRead > 0 || !(prompt.value.trim() || images.length);
  byId("attach").hidden = !models.readsImages(models.chosen());
}

function setImages(urls) {
  images = urls;
  const thumbnail = (src, index) => {
    const remove = () => {
      setImages(images.toSpliced(index, 1));
      focusComposer();
    };
    const alt = `Image ${index + 1}`;
    return element("div", {}, element("img", { src, alt }), iconButton("close", `Remove image ${index + 1}`, remove));
  };
  byId("attachments").replaceChildren(...images.map(thumbnail));
  showComposer();
}

function checkReadsImages() {
  dismiss("attach");
  if (models.readsImages(models.chosen())) return true;
  notify("attach", "This model cannot read images. Choose one that can, or send text alone.", { isError: true });
  return false;
}

async function attach(chosenFiles) {
  if (!checkReadsImages()) return;
  imagesBeingRead++;
  showComposer();
  for (const file of chosenFiles) {
    try {
      const url = await readImage(file);
      setImages([...images, url]);
    } catch {
      notify("attach", `The browser cannot read ${file.name} as an image. Use PNG, JPEG or WebP.`, { isError: true });
    }
  }
  imagesBeingRead--;
  showComposer();
}

setUpTextbox(prompt);
prompt.addEventListener("input", () => showComposer());
prompt.form.onsubmit = (event) => {
  event.preventDefault();
  if (isReplying || byId("send").disabled || (images.length && !checkReadsImages())) return;
  const message = { content: prompt.value, ...(images.length && { images }) };
  prompt.value = "";
  fitHeight(prompt);
  focusComposer();
  setImages([]);
  listeners.send(message);
};

byId("attach").onclick = () => files.click();
files.onchange = () => {
  attach([...files.files]);
  files.value = "";
};
prompt.onpaste = (event) => {
  // Office programs copy a picture along with their text.
  if (!event.clipboardData.files.length || event.clipboardData.types.includes("text/plain")) return;
  event.preventDefault();
  attach([...event.clipboardData.files]);
};
for (const type of ["dragover", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    if (type === "drop") attach([...event.dataTransfer.files]);
  });
}
