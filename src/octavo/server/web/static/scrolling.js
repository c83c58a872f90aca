// Follows the end of the conversation, until the user scrolls up.

import { byId } from "./dom.js";

const scroller = byId("scroller");
let isFollowing = true;
let lastTop = 0;

const distanceToEnd = () => scroller.scrollHeight - scroller.clientHeight - scroller.scrollTop;

function noteScrolling() {
  const isAtEnd = distanceToEnd() < 4;
  // Content that shrinks also moves the position up, but leaves it at the end.
  if (scroller.scrollTop < lastTop && !isAtEnd) isFollowing = false;
  else if (scroller.scrollTop > lastTop && distanceToEnd() < 40) isFollowing = true;
  lastTop = scroller.scrollTop;
}

function settle(mayScroll) {
  if (mayScroll && isFollowing) scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
  byId("to-end").hidden = isFollowing || distanceToEnd() < 40;
}

export function scrollToEnd() {
  isFollowing = true;
  settle(true);
}

const observer = new ResizeObserver(() => settle(true));
observer.observe(scroller);
observer.observe(byId("thread"));
scroller.onscroll = () => {
  noteScrolling();
  settle(false);
};
// The wheel says so before anything moves, and so before new text can undo the move.
scroller.addEventListener("wheel", ({ deltaY }) => (isFollowing &&= deltaY >= 0 || !scroller.scrollTop), { passive: true });
// Reasoning that the user unfolds must stay where it is.
scroller.addEventListener("click", ({ target }) => (isFollowing &&= !target.matches("details:not([open]) > summary")));
byId("to-end").onclick = scrollToEnd;
