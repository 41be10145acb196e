// A card: one image with its label buttons, in the gallery or enlarged in the viewer.

const RUNNER_UP_COUNT = 2; // a gallery card lists this many labels after the top label
const STATE_BADGES = { confirmed: "✓ Confirmed", corrected: "✎ Corrected", earlier: "Reviewed earlier" };

const getScore = (image, labelId) => image.top.find(([id]) => id === labelId)?.[1];

// Truncate, so that a score below a threshold never appears to reach it. Scores above 0.999 differ only in later digits.
function formatCardScore(score) {
  const text = score.toFixed(6);
  return score >= 0.999 && score < 1 ? text : text.slice(0, -3);
}

// Return the candidate whose score the card offers as a threshold, or undefined.
function findThresholdCandidate({ image, groupLabel }) {
  return image.candidates.find(([id, lowerBound, upperBound]) => id === groupLabel && lowerBound === upperBound);
}

// The digit keys follow this order. The model's labels come first, so that a user's label does not shift them.
function listChoices(image) {
  const modelLabels = [...image.top.map(([id]) => id), ...image.labels];
  return [...new Set([...modelLabels, ...(image.datasetLabels ?? []), ...getCurrentLabels(image)])];
}

// `action` is a key of `actions` in review.js.
function createActionButton(action, properties, ...children) {
  const button = createElement("button", { tabIndex: -1, ...properties }, ...children);
  button.dataset.action = action;
  return button;
}

function createChoiceButton(image, labelId, index) {
  const score = getScore(image, labelId);
  const button = createActionButton(
    "selectLabel",
    { className: "choice", value: labelId, ariaPressed: getCurrentLabels(image).includes(labelId) },
    createElement("kbd", {}, index < 9 && `${index + 1}`),
    createLabelElement(getLabelName(labelId)),
    createElement(
      "span",
      { className: "score" },
      image.datasetLabels?.includes(labelId) && createElement("span", { className: "tag" }, "data set"),
      score !== undefined && formatCardScore(score),
    ),
  );
  return setFill(button, score ?? 0);
}

function createImageElement(image, isEnlarged) {
  if (!image.thumbnail) return createElement("span", { className: "unreadable" }, "Missing, changed or unreadable");
  const thumbnail = createElement("img", { alt: "", src: `data:image/webp;base64,${image.thumbnail}` });
  if (isEnlarged && image.url) {
    // The thumbnail remains if the original file is missing or the browser cannot decode it.
    const original = createElement("img", { alt: "", src: image.url });
    original.onload = () => thumbnail.replaceWith(original);
  }
  return thumbnail;
}

// `groupLabel` is the id of the label under whose heading the card is listed, if any.
function createCard({ image, groupLabel }, isEnlarged = false) {
  const card = createElement(
    "article",
    { className: isEnlarged ? "card enlarged" : "card", tabIndex: -1, ariaLabel: image.path },
    createActionButton(
      "toggleViewer",
      { className: "image", ariaLabel: isEnlarged ? "Go back" : "Enlarge" },
      createImageElement(image, isEnlarged),
    ),
    createElement("span", { className: "state" }),
    createElement("div", { className: "answers" }),
  );
  Object.assign(card, { image, groupLabel, isEnlarged });
  renderCard(card);
  return card;
}

// Update the parts of `card` that depend on the user's answer or on the thresholds.
function renderCard(card) {
  const { image, groupLabel, isEnlarged } = card;
  const currentLabels = getCurrentLabels(image);
  const state = getReviewState(image);
  const pinnedLabels = [groupLabel, ...currentLabels, ...image.labels, ...(image.datasetLabels ?? [])];
  const isVisible = (labelId, index) => isEnlarged || index <= RUNNER_UP_COUNT || pinnedLabels.includes(labelId);
  const choiceButtons = listChoices(image).map(
    (labelId, index) => isVisible(labelId, index) && createChoiceButton(image, labelId, index),
  );
  const actionButtons = [
    createActionButton("confirmLabels", { title: "Confirm (Enter)" }, "Confirm"),
    createActionButton("openPicker", { title: "Search all labels (/)" }, data.multiLabel ? "Add…" : "Other…"),
    createActionButton(
      "selectNoLabel",
      { title: "None of these (0)", ariaLabel: getLabelName(NO_LABEL), ariaPressed: !currentLabels.length },
      "None",
    ),
  ];
  const thresholdButton =
    findThresholdCandidate(card) &&
    createActionButton(
      "useAsThreshold",
      { className: "use-threshold", title: "Keep this score and all higher ones (T)" },
      "Set the threshold here",
    );
  const datasetNote = image.datasetLabels?.length === 0 && createElement("p", {}, "Data set: none of these");
  const losesLabel = image.labels.some((labelId) => !getThresholdedLabels(image).includes(labelId));
  card.dataset.state = state;
  card.querySelector(".state").textContent = STATE_BADGES[state] ?? (losesLabel ? "Loses a label" : "");
  card
    .querySelector(".answers")
    .replaceChildren(
      createElement("p", { className: "path", title: image.path }, createElement("bdi", {}, image.path)),
      createElement("div", { className: "choices" }, ...choiceButtons, datasetNote),
      createElement("div", { className: "actions" }, ...actionButtons, thresholdButton),
    );
}
