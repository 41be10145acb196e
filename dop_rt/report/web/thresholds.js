// The score thresholds that the user is trying, and the labels that they give an image.
// `image.candidates` lists [label id, lower bound, upper bound] of the score of each label that a threshold decides.
// The bounds differ for a predicted label that ranks below --top-k, because the row does not hold its score.

const getRunThreshold = (labelId) => labelsById.get(labelId)?.threshold ?? data.threshold;
let defaultThreshold;
let labelThresholds; // by label id

function resetThresholds() {
  defaultThreshold = data.threshold;
  labelThresholds = new Map(
    data.labels.filter(({ threshold }) => threshold !== null).map(({ id, threshold }) => [id, threshold]),
  );
}

// In these two, a null `labelId` stands for every label that has no threshold of its own.
const getThreshold = (labelId) => labelThresholds.get(labelId) ?? defaultThreshold;

function setThreshold(labelId, threshold) {
  if (labelId === null) defaultThreshold = threshold;
  else labelThresholds.set(labelId, threshold);
}

const isThresholdChanged = (labelId) => getThreshold(labelId) !== getRunThreshold(labelId);
const formatScore = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 6 }).format;

// Return "above", "below", or "unknown" if the label's threshold lies between the bounds.
function compareWithThreshold([labelId, lowerBound, upperBound]) {
  const threshold = getThreshold(labelId);
  if (lowerBound >= threshold) return "above";
  return upperBound < threshold ? "below" : "unknown";
}

// Return the labels that `classify` would give `image` with the current thresholds. An unknown outcome keeps its label.
function getThresholdedLabels(image) {
  const changed = image.candidates.filter(([labelId]) => isThresholdChanged(labelId));
  const isBelow = new Map(changed.map((candidate) => [candidate[0], compareWithThreshold(candidate) === "below"]));
  return [...new Set([...image.labels, ...isBelow.keys()])].filter((labelId) => !isBelow.get(labelId));
}

// zsh expands a word that starts with "=".
const quoteArgument = (text) => (/^(?!=)[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

function formatThresholdOption(labelId) {
  const prefix = labelId === null ? "" : `${getLabelName(labelId)}=`;
  return `--min-score ${quoteArgument(prefix + formatScore(getThreshold(labelId)))}`;
}

// Return `command`, a `dop-rt classify` without --min-score, with the current thresholds.
function appendThresholdOptions(command) {
  const labelIds = [...(defaultThreshold === data.builtinThreshold ? [] : [null]), ...labelThresholds.keys()];
  return [command, ...labelIds.map(formatThresholdOption)].join(" ");
}
