// Review actions, their pointer and keyboard bindings, and page initialization.

const undoStack = []; // { image, previousAnswer, index }

// Update the progress display, and the cards of `image`, or all cards if it is omitted.
function renderAnswers(image) {
  for (const card of document.querySelectorAll(".card")) {
    if (!image || getImageId(card.image) === getImageId(image)) renderCard(card);
  }
  const reviewedIds = listReviewedIds();
  const reviewedStates = data.images.map(getReviewState).filter((state) => state !== "unreviewed");
  const countState = (expectedState) => reviewedStates.filter((state) => state === expectedState).length;
  const optionalCounts = [
    [countState("earlier"), "reviewed earlier"],
    [reviewedIds.filter((imageId) => !imagesById.has(imageId)).length, "not on this page"],
  ];
  $("#progress").textContent = [
    [countState("confirmed"), "confirmed"],
    [countState("corrected"), "corrected"],
    ...optionalCounts.filter(([count]) => count),
  ]
    .map(([count, description]) => `${formatNumber(count)} ${description}`)
    .join(", ");
  setFill($("header"), reviewedStates.length / (data.images.length || 1));
  $("#undo").disabled = $("#viewer-undo").disabled = !undoStack.length;
  $("#download").disabled = !reviewedIds.length;
}

// Store `answer` for the image at the cursor, then advance the cursor by `cursorOffset`.
function submitAnswer(answer, cursorOffset) {
  const image = getCursorImage();
  const previousAnswer = storeAnswer(image, answer);
  if (!isSameSet(previousAnswer, answer)) undoStack.push({ image, previousAnswer, index: cursorIndex });
  renderAnswers(image);
  const fileName = image.path.split(/[\\/]/).pop();
  showToast(`${fileName}: ${answer ? formatLabels(answer) : "not reviewed"}`);
  // After a click in the gallery the cursor does not advance, so that the page does not scroll under the pointer.
  if (isPointerInput && !$("#viewer").open) focusCursor();
  else moveCursor(cursorIndex + cursorOffset);
}

function undoAnswer() {
  if (!undoStack.length) return showToast("There is nothing to undo.");
  const { image, previousAnswer, index } = undoStack.pop();
  storeAnswer(image, previousAnswer);
  renderAnswers(image);
  showToast(`Undone: ${image.path}`);
  // The filters or the sort order may have changed since the answer.
  const currentIndex = entries[index]?.image === image ? index : entries.findIndex((entry) => entry.image === image);
  moveCursor(currentIndex < 0 ? cursorIndex : currentIndex);
}

// Actions on the image at the cursor. A card's button names one in its data-action attribute.
const actions = {
  confirmLabels: () => submitAnswer(getCurrentLabels(getCursorImage()), 1),
  selectNoLabel: () => submitAnswer([], 1),
  clearAnswer: () => submitAnswer(null, 0),
  openPicker,
  useAsThreshold() {
    const entry = entries[cursorIndex];
    const [labelId, score] = findThresholdCandidate(entry) ?? [];
    if (labelId === undefined) return showToast("Sort by “Near the threshold” to set a threshold from an image.");
    changeThreshold(labelId, score);
    showToast(formatThresholdOption(labelId));
    moveCursor(entries.findIndex(({ image, groupLabel }) => image === entry.image && groupLabel === labelId));
  },
  selectLabel(labelId) {
    if (labelId === undefined) return;
    if (!data.multiLabel) return submitAnswer([labelId], 1);
    const labelIds = getCurrentLabels(getCursorImage());
    submitAnswer(labelIds.includes(labelId) ? labelIds.filter((id) => id !== labelId) : [...labelIds, labelId], 0);
  },
  toggleViewer() {
    if ($("#viewer").open) $("#viewer").close();
    else $("#viewer").showModal();
    moveCursor(cursorIndex);
  },
};

const selectChoice = (index) => actions.selectLabel(listChoices(getCursorImage())[index]);

// Handlers by lowercase KeyboardEvent.key. Those in CARD_SHORTCUTS require a non-empty gallery.
const NAVIGATION_SHORTCUTS = {
  arrowleft: () => moveCursor(cursorIndex - 1),
  arrowright: () => moveCursor(cursorIndex + 1),
  arrowup: () => moveCursorVertically(-1),
  arrowdown: () => moveCursorVertically(1),
};
const CARD_SHORTCUTS = {
  ...NAVIGATION_SHORTCUTS,
  ...Object.fromEntries([..."123456789"].map((digit, index) => [digit, () => selectChoice(index)])),
  enter: actions.confirmLabels,
  0: actions.selectNoLabel,
  n: actions.selectNoLabel,
  t: actions.useAsThreshold,
  "/": actions.openPicker,
  " ": actions.toggleViewer,
  backspace: actions.clearAnswer,
  delete: actions.clearAnswer,
};
const PAGE_SHORTCUTS = {
  u: undoAnswer,
  d: downloadCorrections,
  f: () => filters.path.focus(),
  l: () => filters.label.focus(),
  "?": () => $("#shortcuts").showModal(),
};

// Return the handler for a keydown event, or null or undefined to leave the event to the browser.
function findKeyHandler(event) {
  const { target, ctrlKey, metaKey, altKey, shiftKey } = event;
  const key = event.key.toLowerCase();
  if (event.defaultPrevented || event.isComposing || $("dialog[open]:not(#viewer)")) return null;
  if (target.matches("input, select")) {
    const shouldFocusGallery = key === "escape" || (key === "enter" && target.matches("input"));
    return shouldFocusGallery ? () => moveCursor(cursorIndex) : null;
  }
  if (ctrlKey || metaKey || altKey) return key === "z" && !altKey && !shiftKey ? undoAnswer : null;
  if (target.matches("button, summary, a") && (key === "enter" || key === " ")) return null;
  return PAGE_SHORTCUTS[key] ?? (entries.length ? CARD_SHORTCUTS[key] : null);
}

addEventListener("keydown", (event) => {
  const handler = findKeyHandler(event);
  if (!handler) return;
  event.preventDefault();
  // Only navigation auto-repeats, so that a held key cannot confirm images that the user has not seen.
  if (!event.repeat || event.key.toLowerCase() in NAVIGATION_SHORTCUTS) handler();
});
addEventListener("click", ({ target }) => {
  const card = target.closest(".card");
  const button = target.closest("button");
  if (card && !card.isEnlarged) setCursor(cards.indexOf(card));
  if (button?.dataset.action) actions[button.dataset.action](button.value);
  if (button?.matches("[data-close]")) button.closest("dialog").close();
  if (button?.matches("[data-copy]")) {
    getSelection().selectAllChildren(button.previousElementSibling);
    navigator.clipboard?.writeText(button.previousElementSibling.textContent);
  }
});
addEventListener("storage", () => {
  loadEdits();
  renderAnswers();
});
addEventListener("beforeunload", (event) => {
  if (hasUnsavedEdits) event.preventDefault();
});

$("#undo").onclick = $("#viewer-undo").onclick = undoAnswer;
$("#download").onclick = downloadCorrections;
$("#show-shortcuts").onclick = PAGE_SHORTCUTS["?"];
$("#previous").onclick = NAVIGATION_SHORTCUTS.arrowleft;
$("#next").onclick = NAVIGATION_SHORTCUTS.arrowright;
$("#viewer").onclose = () => moveCursor(cursorIndex);
$("#clear-filters").onclick = clearFilters;
$("#show-more").onclick = () => ensureCards(cards.length + PAGE_SIZE);
filters.label.onchange = () => setLabelFilter(getSelectedLabel());
filters.path.oninput = filters.state.onchange = $("#order").onchange = renderGallery;
$("#threshold").oninput = ({ target }) => changeThreshold(getSliderLabel(), data.sliderStops[target.valueAsNumber]);
$("#reset-thresholds").onclick = () => {
  resetThresholds();
  applyFilters();
  focusCursor();
};

const scrollObserver = new IntersectionObserver(
  ([intersection]) => {
    if (intersection.isIntersecting) $("#show-more").click();
  },
  { rootMargin: "800px" },
);
scrollObserver.observe($("#show-more"));

if (matchMedia("(width < 52rem)").matches) {
  for (const chart of document.querySelectorAll("aside details")) chart.open = false;
}
loadEdits();
resetThresholds();
initializeOverview();
applyFilters();
renderAnswers();
focusCursor();
