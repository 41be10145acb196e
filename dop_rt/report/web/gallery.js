// The gallery's filters, sort order and cursor. Cards are created lazily, as they scroll into view.

const PAGE_SIZE = 60;
const MAX_IMAGES_PER_SIDE = 4; // above and below the threshold, for each label, when no label is selected
const NEAR_IMAGE_COUNT = 10; // on each side of the selected label's threshold, before its other images
const filters = { label: $("#label-filter"), path: $("#path-filter"), state: $("#state-filter") };
let selectedPair = null;
let entries = []; // { image, groupLabel, heading }, in display order
let cards = []; // the elements created so far, for a prefix of `entries`
let cursorIndex = 0;

// Return null for "All labels". It is detected by index, because any option value could also be a label id.
const getSelectedLabel = () => (filters.label.selectedIndex > 0 ? filters.label.value : null);
const getCursorImage = () => entries[cursorIndex].image;
const hasLabel = (labelIds, labelId) => (labelId === NO_LABEL ? !labelIds.length : labelIds.includes(labelId));

// A pasted path may have quotes, and either kind of separator.
const normalizePath = (path) => normalizeText(path).replace(/["']/g, "").replaceAll("\\", "/");

// Return the row's path, its absolute form, and the URL of the file, which differs after `sort --move`.
function getSearchPaths(image) {
  const decodedUrl = new URLSearchParams(`url=${image.url ?? ""}`).get("url"); // tolerates bytes that are not UTF-8
  return [image.path, image.file, decodedUrl].map(normalizePath);
}

// Return one label's entries by side of its threshold. Each of `items` is { image, candidate }.
function listLabelEntries(groupLabel, items, isOnlyLabel) {
  const threshold = getThreshold(groupLabel);
  const getDistance = ({ candidate: [, lowerBound, upperBound] }) =>
    Math.abs((lowerBound >= threshold ? lowerBound : upperBound) - threshold);
  const sortedItems = items.toSorted((left, right) => getDistance(left) - getDistance(right));
  const sides = Object.groupBy(sortedItems, ({ candidate }) => compareWithThreshold(candidate));
  const listSide = (side, description, start, end) => {
    const heading = `${getLabelName(groupLabel)}: ${description}`;
    return (sides[side] ?? []).slice(start, end).map(({ image }) => ({ image, groupLabel, heading }));
  };
  const nearCount = isOnlyLabel ? NEAR_IMAGE_COUNT : MAX_IMAGES_PER_SIDE;
  const value = formatScore(threshold);
  const nearEntries = [
    ...listSide("above", `above ${value}, nearest first`, 0, nearCount),
    ...listSide("below", `below ${value}, nearest first`, 0, nearCount),
  ];
  if (!isOnlyLabel) return nearEntries;
  return [
    ...nearEntries,
    ...listSide("unknown", `may be above or below ${value}; --top-k omitted the score`),
    ...listSide("above", `further above ${value}`, nearCount),
    ...listSide("below", `further below ${value}`, nearCount),
  ];
}

// Return entries grouped by label and by side of the threshold, nearest first. A null `selectedLabel` lists all labels.
function listEntriesNearThreshold(images, selectedLabel) {
  const items = images.flatMap((image) => image.candidates.map((candidate) => ({ image, candidate })));
  const itemsByLabel = Map.groupBy(items, ({ candidate: [labelId] }) => labelId);
  const labelIds = selectedLabel === null ? [...labelsById.keys()] : [selectedLabel];
  return labelIds.flatMap((id) => listLabelEntries(id, itemsByLabel.get(id) ?? [], selectedLabel !== null));
}

// Apply the filters and the sort order. data.images is already sorted by ascending confidence.
function listEntries() {
  const selectedLabel = getSelectedLabel();
  const pathQuery = normalizePath(filters.path.value);
  const order = $("#order").value;
  let images = data.images.filter(
    (image) =>
      (!pathQuery || (image.searchPaths ??= getSearchPaths(image)).some((path) => path.includes(pathQuery))) &&
      (!filters.state.value || getReviewState(image) === filters.state.value) &&
      (!selectedPair || isSameSet(selectedPair, image.pair)),
  );
  if (order === "threshold" && selectedLabel !== NO_LABEL) return listEntriesNearThreshold(images, selectedLabel);
  if (selectedLabel !== null) {
    images = images.filter(
      (image) =>
        [image.labels, getCurrentLabels(image), image.datasetLabels].some((ids) => ids && hasLabel(ids, selectedLabel)),
    );
  }
  if (order === "path") images.sort((left, right) => compareText(left.path, right.path));
  if (order !== "label") return images.map((image) => ({ image }));
  return images
    .map((image) => ({ image, heading: getLabelName(getCurrentLabels(image)[0] ?? NO_LABEL) }))
    .sort((left, right) => compareText(left.heading, right.heading));
}

// Create the cards of the first `cardCount` entries, if they do not exist yet.
function ensureCards(cardCount) {
  for (const entry of entries.slice(cards.length, cardCount)) {
    const previousHeading = entries[cards.length - 1]?.heading;
    if (entry.heading !== previousHeading) $("#gallery").append(createElement("h2", {}, entry.heading));
    cards.push($("#gallery").appendChild(createCard(entry)));
  }
  $("#show-more").hidden = cards.length === entries.length;
}

// This is not called after an answer, so that a reviewed image is not filtered out from under the cursor.
function renderGallery() {
  entries = listEntries();
  cards = [];
  cursorIndex = 0;
  $("#gallery").replaceChildren();
  ensureCards(PAGE_SIZE);
  setCursor(0);
  const imageCount = new Set(entries.map(({ image }) => image)).size;
  const isFilteredSubset = data.images.length < data.classifiedCount && imageCount < data.images.length;
  const subsetNote = isFilteredSubset ? `, from the ${formatNumber(data.images.length)} on this page` : "";
  const pairNote = selectedPair ? ` Confusable pair: ${selectedPair.map(getLabelName).join(" and ")}.` : "";
  $("#gallery-status").textContent =
    `Showing ${formatNumber(imageCount)} of ${formatImageCount(data.classifiedCount)}${subsetNote}.${pairNote}`;
  const hasFilter = selectedPair || getSelectedLabel() !== null || filters.path.value || filters.state.value;
  $("#clear-filters").hidden = !hasFilter;
}

// Set the cursor to `index`, clamped to the entries, without focusing or scrolling.
function setCursor(index) {
  if (!entries.length) return;
  ensureCards(index + 1);
  cards[cursorIndex].tabIndex = -1;
  cursorIndex = Math.max(0, Math.min(index, entries.length - 1));
  cards[cursorIndex].tabIndex = 0;
}

const focusCursor = () => ($("#viewer[open] .card") ?? cards[cursorIndex])?.focus({ preventScroll: true });

// Set the cursor, update the viewer if it is open, and focus and scroll to the card.
function moveCursor(index) {
  setCursor(index);
  if (!entries.length) return;
  if ($("#viewer").open) {
    $("#viewer-content").replaceChildren(createCard(entries[cursorIndex], true));
    $("#position").textContent = `${formatNumber(cursorIndex + 1)} of ${formatNumber(entries.length)}`;
  }
  focusCursor();
  cards[cursorIndex].scrollIntoView({ block: "nearest" });
}

// Move to the horizontally nearest card in the row below (`direction` is 1) or above (`direction` is -1).
function moveCursorVertically(direction) {
  if ($("#viewer").open) return moveCursor(cursorIndex + direction);
  ensureCards(cursorIndex + PAGE_SIZE);
  const currentCard = cards[cursorIndex];
  const candidates = direction > 0 ? cards.slice(cursorIndex) : cards.slice(0, cursorIndex).reverse();
  const rowOffset = candidates.find((card) => card.offsetTop !== currentCard.offsetTop)?.offsetTop;
  const getDistance = (card) => Math.abs(card.offsetLeft - currentCard.offsetLeft);
  const [nearestCard] = candidates
    .filter((card) => card.offsetTop === rowOffset)
    .sort((left, right) => getDistance(left) - getDistance(right));
  moveCursor(cards.indexOf(nearestCard ?? currentCard));
}
