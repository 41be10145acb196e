// The label picker: a dialog that searches all labels.

const MAX_SEARCH_RESULTS = 100;
let searchResults = [];
let highlightedIndex = 0;

function highlightResult(index) {
  highlightedIndex = Math.max(0, Math.min(index, searchResults.length - 1));
  const items = [...$("#search-results").children];
  for (const [itemIndex, item] of items.entries()) item.ariaSelected = itemIndex === highlightedIndex;
  items[highlightedIndex]?.scrollIntoView({ block: "nearest" });
  $("#search").setAttribute("aria-activedescendant", `search-result-${highlightedIndex}`);
}

// Return the labels that contain every word of `query`: exact matches first, then prefix matches, then the rest.
function findLabels(query) {
  const normalizedQuery = normalizeText(query);
  const words = query.split(/\s+/).map(normalizeText);
  const getNormalizedName = (label) => (label.normalizedName ??= normalizeText(label.name));
  const getRank = (label) => {
    if (label.name === query) return 0;
    if (getNormalizedName(label) === normalizedQuery) return 1;
    return getNormalizedName(label).startsWith(normalizedQuery) ? 2 : 3;
  };
  return data.labels
    .filter((label) => words.every((word) => getNormalizedName(label).includes(word)))
    .sort((left, right) => getRank(left) - getRank(right) || compareText(left.name, right.name));
}

function renderSearchResults() {
  const matches = findLabels($("#search").value.trim());
  searchResults = matches.slice(0, MAX_SEARCH_RESULTS);
  const currentLabels = getCurrentLabels(getCursorImage());
  const items = searchResults.map(({ id, name }, index) =>
    createElement(
      "li",
      { id: `search-result-${index}`, role: "option", onclick: () => selectResult(index) },
      createLabelElement(name),
      currentLabels.includes(id) && createElement("span", {}, "✓"),
    ),
  );
  $("#search-results").replaceChildren(...items);
  const omittedCount = matches.length - searchResults.length;
  let status = "";
  if (omittedCount) status = `${formatNumber(omittedCount)} more; type to narrow the search.`;
  else if (!matches.length) status = "No label matches.";
  $("#search-status").textContent = status;
  highlightResult(0);
}

function selectResult(index) {
  if (!searchResults[index]) return;
  $("#picker").close();
  actions.selectLabel(searchResults[index].id);
}

function openPicker() {
  $("#search").value = "";
  $("#picker .image").replaceChildren(createImageElement(getCursorImage()));
  $("#picker").showModal();
  renderSearchResults();
}

$("#search").oninput = renderSearchResults;
$("#search").onkeydown = (event) => {
  const direction = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (event.isComposing || !(direction || event.key === "Enter")) return;
  event.preventDefault();
  if (direction) highlightResult(highlightedIndex + direction);
  else selectResult(highlightedIndex);
};
