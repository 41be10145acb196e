// Pointer state, and the suppression of a double click's second click. The first click can open or close a dialog, or
// advance the viewer, so the second would activate a control that the user did not aim at.

const DOUBLE_CLICK_INTERVAL = 500; // milliseconds
const MAX_MOUSE_DISTANCE = 6; // pixels between the two clicks
const MAX_TOUCH_DISTANCE = 32;
let isPointerInput = false; // whether the latest input came from a pointer rather than the keyboard
let isTouchInput = false;
let lastClick = null; // the latest click that was not suppressed

// `detail` follows the system's double-click interval, but does not count taps in every browser.
function isSecondClick({ detail, timeStamp, clientX, clientY }) {
  if (!lastClick || !detail) return false; // `detail` is 0 for a click from the keyboard
  const distance = Math.hypot(clientX - lastClick.clientX, clientY - lastClick.clientY);
  const isNear = distance <= (isTouchInput ? MAX_TOUCH_DISTANCE : MAX_MOUSE_DISTANCE);
  return detail === 2 || (isNear && timeStamp - lastClick.timeStamp < DOUBLE_CLICK_INTERVAL);
}

// A second click on the same element, such as Next, is deliberate. An answer replaces its card's buttons.
function suppressSecondClick(event) {
  if (isSecondClick(event) && event.target !== lastClick.target) {
    event.preventDefault();
    event.stopImmediatePropagation();
  } else if (event.type === "click") {
    lastClick = event.detail ? event : null;
  }
}

addEventListener("mousedown", suppressSecondClick, { capture: true });
addEventListener("click", suppressSecondClick, { capture: true });
addEventListener("pointerdown", ({ pointerType }) => {
  isPointerInput = true;
  isTouchInput = pointerType !== "mouse";
});
addEventListener(
  "keydown",
  () => {
    isPointerInput = false;
    lastClick = null;
  },
  { capture: true },
);
