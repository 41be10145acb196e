// The user's answers: the file passed to `report --corrections`, overridden by the edits in storage.js.
// An answer is an array of label ids (empty for "none of these"), or null if the image is not reviewed.

const fileCorrections = new Map(data.corrections.map((correction) => [getImageId(correction), correction]));

// Return whether `edit` is more recent than the corrections file's answer for the same image.
function overridesFile(edit, fileAnswer) {
  const isFileNewer = data.correctionsTime > edit.downloadTime; // false if the edit was never downloaded
  return !isFileNewer && edit.superseded.some((answer) => isSameSet(answer, fileAnswer));
}

function getAnswer(imageId) {
  const edit = editsById.get(imageId);
  const fileAnswer = fileCorrections.get(imageId)?.answer ?? null;
  return edit && (!fileAnswer || overridesFile(edit, fileAnswer)) ? edit.answer : fileAnswer;
}

// Return the user's labels if the image is reviewed, and otherwise those that pass the current thresholds.
const getCurrentLabels = (image) => getAnswer(getImageId(image)) ?? getThresholdedLabels(image);

// Return the labels that the model predicted before `image` was reviewed, or null if they are unknown. A row has the
// user's labels if they were edited in the results file, or given in --examples.
function getOriginalPrediction(image) {
  const imageId = getImageId(image);
  const hasUserLabels = image.isEdited || (image.mayHaveUserLabels && isSameSet(getAnswer(imageId), image.labels));
  return hasUserLabels ? (editsById.get(imageId)?.predicted ?? null) : image.labels;
}

function getReviewState(image) {
  const answer = getAnswer(getImageId(image));
  if (!answer) return image.isEdited ? "earlier" : "unreviewed";
  const prediction = getOriginalPrediction(image);
  if (!prediction) return isSameSet(answer, image.labels) ? "earlier" : "corrected";
  return isSameSet(answer, prediction) ? "confirmed" : "corrected";
}

// Return the id of every reviewed image, including those that are not on this page.
const listReviewedIds = () => [...new Set([...fileCorrections.keys(), ...editsById.keys()])].filter(getAnswer);

// Store `answer`, and return the previous answer.
function storeAnswer(image, answer) {
  loadEdits(); // another tab may have added edits
  const imageId = getImageId(image);
  const previousAnswer = getAnswer(imageId);
  const previousEdit = editsById.get(imageId);
  const superseded = [...(previousEdit?.superseded ?? []), previousEdit?.answer, fileCorrections.get(imageId)?.answer];
  const uniqueAnswers = new Map(superseded.filter(Boolean).map((labelIds) => [JSON.stringify(labelIds), labelIds]));
  replaceEdit({
    file: image.file,
    content: image.content,
    answer,
    predicted: image.mayHaveUserLabels && previousEdit ? previousEdit.predicted : getOriginalPrediction(image),
    topLabel: image.top[0]?.[0],
    superseded: [...uniqueAnswers.values()],
  });
  return previousAnswer;
}

// Identical files share one answer, which is listed under the current path of one of them.
function buildCorrectionsCsv() {
  const quoteCell = (cell) => (/[",]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell);
  const rows = listReviewedIds().flatMap((imageId) => {
    const { file, content } = imagesById.get(imageId) ?? fileCorrections.get(imageId) ?? editsById.get(imageId);
    const answer = getAnswer(imageId);
    return (answer.length ? answer : [NO_LABEL]).map((labelId) => [file, labelId, content]);
  });
  const lines = [["path", "label", "content"], ...rows].map((row) => `${row.map(quoteCell).join(",")}\r\n`);
  return new Blob(["\ufeff", ...lines], { type: "text/csv" }); // Excel needs the byte order mark to detect UTF-8
}

function recordDownloadTime() {
  for (const edit of editsById.values()) edit.downloadTime ??= Date.now();
  saveEdits();
}

// Return the local time as YYYYMMDD-HHMMSS.
function formatTimestamp() {
  const localTime = new Date(Date.now() - 60000 * new Date().getTimezoneOffset());
  return localTime.toISOString().slice(0, 19).replace(/[-:]/g, "").replace("T", "-");
}

function downloadCorrections() {
  loadEdits(); // another tab may have added edits
  const answerCount = listReviewedIds().length;
  if (!answerCount) return showToast("Confirm or correct an image first.");
  // The name must be unique: a browser renames a duplicate download, and the commands would then read the older file.
  const timestamp = formatTimestamp();
  const insertTimestamp = (text) => text.replaceAll(data.timestampPlaceholder, timestamp);
  const fileName = insertTimestamp(data.downloadName);
  createElement("a", { href: URL.createObjectURL(buildCorrectionsCsv()), download: fileName }).click();
  recordDownloadTime();
  $("#download-message").textContent =
    `${fileName} contains your answers for ${formatImageCount(answerCount)}. ` +
    "If it is not in ~/Downloads, change its path in the commands.";
  for (const [name, command] of Object.entries(data.commands)) {
    const text = insertTimestamp(command);
    showCommand($(`#${name}-command`), name === "classify" ? appendThresholdOptions(text) : text);
  }
  $("#next-commands").showModal();
}
