// Small helpers for elements and input. Text is only ever set as text, never as markup.

export const byId = (id) => document.getElementById(id);
export const sleep = (milliseconds) => new Promise((wake) => setTimeout(wake, milliseconds));

export function copyOfTemplate(id) {
  return byId(id).content.firstElementChild.cloneNode(true);
}

/** Text that is unchanged is left alone, so that a screen reader does not repeat it. */
export function setText(element, text, tone) {
  if (element.textContent !== text) element.textContent = text;
  if (tone) element.dataset.tone = tone;
}

/** `share` is from 0 to 1. */
export function fillBar(bar, share) {
  bar.firstElementChild.style.width = `${100 * share}%`;
}

/** The second click of a double-click is ignored: another button may have moved under it. */
export function onClick(button, action) {
  button.addEventListener("click", (event) => event.detail <= 1 && action());
}

export function textButton(text, action) {
  const button = Object.assign(document.createElement("button"), { type: "button", dir: "auto" });
  button.textContent = text;
  onClick(button, action);
  return button;
}

/**
 * Call `onPress` when `button` goes down, by pointer, Space or Enter, with a function that says
 * whether it still is. A screen reader's click is a press that ends at once.
 */
export function onHold(button, onPress) {
  let isHeld = false;
  const isHoldKey = (event) => event.key === " " || event.key === "Enter";
  const release = () => (isHeld = false);
  const press = () => {
    isHeld = true;
    onPress(() => isHeld);
  };
  button.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    button.setPointerCapture(event.pointerId);
    press();
  });
  button.addEventListener("keydown", (event) => {
    if (!isHoldKey(event)) return;
    event.preventDefault();
    if (!event.repeat) press();
  });
  button.addEventListener("keyup", (event) => {
    if (!isHoldKey(event)) return;
    event.preventDefault();
    release();
  });
  button.addEventListener("click", (event) => event.detail === 0 && onPress(() => false));
  button.addEventListener("contextmenu", (event) => event.preventDefault());
  for (const type of ["pointerup", "pointercancel", "blur"]) button.addEventListener(type, release);
}
