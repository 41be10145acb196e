// The sidebar charts. They count every row of the results, not only the images on the page.

const MAX_LABEL_BARS = 200;
const HISTOGRAM_BIN_COUNT = 20;

// Each row is { names, count, isSelected, toggleFilter }.
function renderBarChart(sectionSelector, rows) {
  const maxCount = rows.reduce((maximum, row) => Math.max(maximum, row.count), 1);
  const bars = rows.map(({ names, count, isSelected, toggleFilter }) => {
    const nameNodes = names.flatMap((name, index) => [
      index > 0 && createElement("i", {}, " or "),
      createLabelElement(name),
    ]);
    const bar = createElement(
      "button",
      { isSelected },
      createElement("span", {}, ...nameNodes),
      createElement("span", { className: "count" }, formatNumber(count)),
    );
    bar.onclick = () => {
      toggleFilter();
      focusCursor();
    };
    return setFill(bar, count / maxCount);
  });
  $(`${sectionSelector} .bars`).replaceChildren(...bars);
}

// Return the label whose threshold the slider sets, or null for all labels that have none of their own.
const getSliderLabel = () => (labelsById.get(getSelectedLabel())?.isRunLabel ? getSelectedLabel() : null);

// A histogram is [[lower edge, count], ...]. `keptCount` counts the scores at or above the threshold of their label.
function computeHistogramBins(labels) {
  const bins = Array.from({ length: HISTOGRAM_BIN_COUNT }, () => ({ count: 0, keptCount: 0 }));
  for (const { id, histogram } of labels) {
    for (const [edge, count] of histogram) {
      const bin = bins[Math.min(HISTOGRAM_BIN_COUNT - 1, Math.floor(edge * HISTOGRAM_BIN_COUNT + 1e-9))];
      bin.count += count;
      if (edge >= getThreshold(id)) bin.keptCount += count;
    }
  }
  return bins;
}

// Describe what the thresholds keep of `bins`, which count the scores of `labelId`, or of all labels if it is null.
function describeKeptImages(bins, labelId) {
  const sumBins = (field) => bins.reduce((sum, bin) => sum + bin[field], 0);
  const keptCount = formatNumber(sumBins("keptCount"));
  const allImages = formatImageCount(data.classifiedCount);
  if (!data.multiLabel) {
    if (labelId === null) return `${keptCount} of ${allImages}`;
    return `${keptCount} of ${formatImageCount(sumBins("count"))} of ${getLabelName(labelId)}`;
  }
  const isLowerBound = data.images.some((image) => image.top.length < labelsById.size); // --top-k omitted scores
  const qualifier = isLowerBound ? "at least " : "";
  if (labelId !== null) return `${getLabelName(labelId)} on ${qualifier}${keptCount} of ${allImages}`;
  if (labelThresholds.size) return `${qualifier}${keptCount} labels on the ${allImages}`;
  return `a label on ${keptCount} of ${allImages}`;
}

function listHistogramLabels(labelId) {
  if (labelId !== null) return [labelsById.get(labelId)];
  return data.multiLabel && !labelThresholds.size ? [{ id: null, histogram: data.topScoreHistogram }] : data.labels;
}

function renderHistogram() {
  const labelId = getSliderLabel();
  const bins = computeHistogramBins(listHistogramLabels(labelId));
  const maxCount = Math.max(1, ...bins.map((bin) => bin.count));
  const formatEdge = (index) => (index / HISTOGRAM_BIN_COUNT).toFixed(2);
  const columns = bins.map(({ count, keptCount }, index) => {
    const title = `${formatEdge(index)} to ${formatEdge(index + 1)}: ${formatImageCount(count)}`;
    const bar = setFill(createElement("div", {}), count ? keptCount / count : 0);
    bar.style.height = count ? `max(2px, ${(100 * count) / maxCount}%)` : 0;
    return createElement("div", { title }, bar);
  });
  $("#histogram").replaceChildren(...columns);
  $("#threshold").value = data.sliderStops.findLastIndex((stop) => stop <= getThreshold(labelId));
  $("#threshold").ariaValueText = formatScore(getThreshold(labelId));
  $("#threshold-summary").replaceChildren(
    createElement("code", {}, formatThresholdOption(labelId)),
    labelId === null && labelThresholds.size ? ", with the labels' own thresholds," : "",
    ` keeps ${describeKeptImages(bins, labelId)}.`,
  );
  $("#threshold-hint").hidden = labelId !== null;
  $("#apply-thresholds").hidden = ![null, ...labelThresholds.keys()].some(isThresholdChanged);
  showCommand($("#threshold-command"), appendThresholdOptions(data.thresholdCommand));
}

// Set the threshold of `labelId`. Unless that is null, show the images nearest to it.
function changeThreshold(labelId, threshold) {
  setThreshold(labelId, threshold);
  if (labelId !== null) $("#order").value = "threshold";
  applyFilters();
}

function applyFilters() {
  for (const bar of document.querySelectorAll(".bars button")) bar.ariaPressed = bar.isSelected();
  renderHistogram();
  renderGallery();
}

// A null `labelId` or `pair` clears that filter.
function setLabelFilter(labelId, pair = null) {
  selectedPair = pair;
  // Search from the end, because "All labels" has the same value as NO_LABEL.
  filters.label.selectedIndex =
    labelId === null ? 0 : [...filters.label.options].findLastIndex((option) => option.value === labelId);
  if (data.multiLabel && (labelId || $("#order").value === "threshold")) {
    $("#order").value = labelId ? "threshold" : "confidence";
  }
  applyFilters();
  scrollTo(0, 0);
}

function clearFilters() {
  filters.path.value = "";
  filters.state.value = "";
  setLabelFilter(null);
  focusCursor();
}

function renderLabelChart(labels) {
  const rows = labels
    .toSorted((left, right) => right.count - left.count)
    .slice(0, MAX_LABEL_BARS)
    .map(({ id, name, count }) => {
      const isSelected = () => getSelectedLabel() === id;
      return { names: [name], count, isSelected, toggleFilter: () => setLabelFilter(isSelected() ? null : id) };
    });
  renderBarChart("#labels", rows);
  if (labels.length > MAX_LABEL_BARS) {
    const note = `The ${MAX_LABEL_BARS} most frequent of ${formatNumber(labelsById.size)}; the filter lists them all.`;
    $("#labels").append(createElement("p", {}, note));
  }
}

function renderPairChart() {
  const rows = data.pairs.map(([pair, count]) => {
    const isSelected = () => selectedPair === pair;
    const toggleFilter = () => setLabelFilter(null, isSelected() ? null : pair);
    return { names: pair.map(getLabelName), count, isSelected, toggleFilter };
  });
  renderBarChart("#pairs", rows);
  if (!rows.length) $("#pairs p").textContent = "No image has a second label with at least half the top score.";
}

function initializeOverview() {
  const noLabel = { id: NO_LABEL, name: getLabelName(NO_LABEL), count: data.noLabelCount };
  const sortedLabels = data.labels.toSorted((left, right) => compareText(left.name, right.name));
  filters.label.append(new Option("All labels", ""));
  for (const { id, name } of [noLabel, ...sortedLabels]) filters.label.append(new Option(name, id));
  renderLabelChart(noLabel.count ? [...data.labels, noLabel] : data.labels);
  renderPairChart();
}
