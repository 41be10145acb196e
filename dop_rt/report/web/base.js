// The page data and shared helpers. page.py concatenates the scripts into one module, in the order of _SCRIPT_FILES.
// The id of a label is its cell in the corrections file. User text enters the DOM only as text nodes.

const $ = (selector) => document.querySelector(selector);
const data = JSON.parse($("#data").textContent);
const labelsById = new Map(data.labels.map((label) => [label.id, label]));
const NO_LABEL = ""; // the id of "none of these"

// Return the id of an image, a correction or an edit: its content id, or its path if the content is unknown.
const getImageId = ({ content, file }) => content || file;
const imagesById = new Map(data.images.map((image) => [getImageId(image), image]));
const contentByFile = new Map(
  [...data.corrections, ...data.images].filter(({ content }) => content).map(({ file, content }) => [file, content]),
);

const getLabelName = (id) => (id === NO_LABEL ? "None of these" : (labelsById.get(id)?.name ?? id));
const formatLabels = (ids) => (ids.length ? ids : [NO_LABEL]).map(getLabelName).join(", ");
const formatNumber = new Intl.NumberFormat("en").format;
const formatImageCount = (count) => `${formatNumber(count)} ${count === 1 ? "image" : "images"}`;
const compareText = new Intl.Collator(undefined, { numeric: true }).compare;

// Remove accents, case and word separators, so that "backpack" finds "back_pack" and "Back pack".
function normalizeText(text) {
  return text
    .normalize("NFKD")
    .replace(/[\p{Mn}\s_-]/gu, "")
    .toLowerCase();
}

// Compare two arrays of unique ids, ignoring order. null and undefined equal each other, but not an empty array.
function isSameSet(left, right) {
  return left?.length === right?.length && (left ?? []).every((id) => right.includes(id));
}

// Falsy children are skipped, so that a caller can write `condition && child`.
function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

// Return an element for a label's name, in which a line can also break after an underscore or a slash.
function createLabelElement(name) {
  const nodes = name.split(/(?<=[_/])/).flatMap((part, index) => [index > 0 && createElement("wbr"), part]);
  return createElement("bdi", { title: name }, ...nodes);
}

// Set the fraction, from 0 to 1, of the element's background that is drawn as a bar. Return the element.
function setFill(element, fraction) {
  element.style.setProperty("--fill", `${100 * fraction}%`);
  return element;
}

function showCommand(element, command) {
  // Odd tokens are spaces. Each word is an inline block, so that a line does not break at an option's hyphens.
  const tokens = command.split(/( +)/);
  element.replaceChildren(...tokens.map((token, index) => (index % 2 ? token : createElement("span", {}, token))));
}

function showToast(text) {
  $("#toast").textContent = text;
  $("#toast").animate({ opacity: [1, 1, 0], offset: [0, 0.9, 1] }, 2500);
}
