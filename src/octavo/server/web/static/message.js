// Shows one message. A view has its `article`, and `update`, which takes the buttons and the state of a running reply.

import { element, setChildren } from "./dom.js";
import { markdownView } from "./markdown.js";
import { shortName } from "./models.js";

const ENDINGS = new Map([
  ["length", "Cut off at the token limit"],
  ["abort", "Stopped"],
  [undefined, "Unfinished"],
]);

export const messageView = (message) => (message.role === "user" ? userView(message) : replyView(message));

function userView({ content, images = [] }) {
  const footer = element("footer");
  const article = element(
    "article",
    { className: "user", ariaLabel: "You" },
    element("div", { className: "images" }, ...images.map((src) => element("img", { src, alt: "An image that you added" }))),
    content && element("div", { className: "bubble", dir: "auto" }, content),
    footer,
  );
  return { article, update: (buttons) => setChildren(footer, buttons) };
}

function replyView(message) {
  const [thoughts, answer] = [0, 1].map(() => element("div", { className: "markdown" }));
  const [showThoughts, showAnswer] = [thoughts, answer].map(markdownView);
  const summary = element("summary");
  const details = element("details", {}, summary, thoughts);
  const [progress, error] = ["progress", "error"].map((className) => element("p", { className }));
  const [footer, figures] = [element("footer"), element("span", { className: "figures" })];
  const article = element("article", { className: "assistant", ariaLabel: "Reply" });
  let isThinking = false;
  // Folded reasoning is not parsed, however long it grows.
  const drawThoughts = () => details.open && showThoughts(message.reasoning, isThinking);
  details.ontoggle = drawThoughts;

  function update(buttons, run) {
    const { content, reasoning } = message;
    isThinking = Boolean(run) && !content;
    details.classList.toggle("thinking", isThinking);
    summary.textContent = isThinking ? "Reasoning…" : "Reasoning";
    drawThoughts();
    showAnswer(content, Boolean(run));
    progress.textContent = run?.waitingFor ?? "";
    error.textContent = message.error ?? "";
    figures.replaceChildren(...figuresOf(message, run).map((text) => element("span", {}, text)));
    setChildren(footer, [...buttons, figures]);
    const parts = [reasoning && details, content && answer, isThinking && !reasoning && progress, message.error && error];
    setChildren(article, [...parts.filter(Boolean), footer]);
  }
  return { article, update };
}

function figuresOf(message, run) {
  const { model, tokens_per_second: speed, completion_tokens: count, prompt_tokens: prompt, cached_tokens: cached } = message;
  const number = (value) => value.toLocaleString("en");
  return [
    !run && !message.error && ENDINGS.get(message.finish_reason),
    !run && model && shortName(model),
    speed && `${speed.toFixed(1)} tokens/s`,
    count && `${number(count)} token${count === 1 ? "" : "s"}`,
    prompt && (cached === undefined ? `${number(prompt)} prompt tokens` : `${number(cached)} of ${number(prompt)} prompt tokens cached`),
  ].filter(Boolean);
}
