// Small values in the browser's storage. Where that is full or forbidden, they last until the page closes.

const unsaved = new Map();

export function recall(name, area = "localStorage") {
  try {
    return unsaved.get(name) ?? JSON.parse(window[area].getItem(`octavo-${name}`));
  } catch {
    return null;
  }
}

export function remember(name, value, area = "localStorage") {
  try {
    window[area].setItem(`octavo-${name}`, JSON.stringify(value));
    unsaved.delete(name);
  } catch {
    if (value !== null) unsaved.set(name, value);
  }
}
