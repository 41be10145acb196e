// The user's edits in localStorage, under one key for each results file. The value is a stored format that must stay
// readable: the JSON of { edits, imported }. `edits` lists objects, oldest first, with these fields:
//
//   file, content  The image's cells in a corrections file. `content` is "" if it is unknown.
//   answer         An array of label ids (empty for "none of these"), or null if the image is not reviewed.
//   predicted      The ids of the labels that the model predicted before the first answer, or null if they are unknown.
//   topLabel       The id of the model's top label, which ties "none of these" to a set of labels.
//   superseded     The answers that `answer` has replaced, any of which a corrections file may still have.
//   downloadTime   When `answer` was first downloaded, in milliseconds since the epoch.
//
// Format 1 has another key, and is the JSON of [[file, { answer, over }], ...], where `over` is one superseded answer.
// `imported` lists the JSON of its entries that have been copied to `edits`.

const STORAGE_KEY = `dop-rt answers ${data.storageKey}`;
const FORMAT_1_STORAGE_KEY = `dop-rt report ${data.format1StorageKey}`;
let store = { edits: [], imported: [] };
let editsById = new Map(); // the latest applicable edit of each image
let hasUnsavedEdits = false;

// An edit that was made for other labels stays in the store, because a later run may have those labels again.
function isApplicable({ answer, topLabel }) {
  if (answer?.length) return answer.every((labelId) => labelsById.has(labelId));
  return !topLabel || labelsById.has(topLabel);
}

function indexEdits() {
  editsById = new Map(store.edits.filter(isApplicable).map((edit) => [getImageId(edit), edit]));
}

// Copy the new and changed entries of format 1, which an old page may still write. Return whether there were any.
function importFormat1Edits() {
  const imported = new Set(store.imported);
  const entries = JSON.parse(localStorage.getItem(FORMAT_1_STORAGE_KEY)) ?? [];
  const newEntries = entries.filter((entry) => !imported.has(JSON.stringify(entry)));
  for (const [file, { answer, over }] of newEntries) {
    store.edits.push({ file, content: "", answer, predicted: null, superseded: over ? [over] : [] });
  }
  if (newEntries.length) store.imported = entries.map((entry) => JSON.stringify(entry));
  return newEntries.length > 0;
}

// Give each edit that has only a path the content of the image at that path. Return whether there were any.
function bindEditsToContent() {
  const edits = store.edits.filter((edit) => !edit.content && contentByFile.has(edit.file));
  for (const edit of edits) {
    edit.content = contentByFile.get(edit.file);
    const image = imagesById.get(edit.content);
    if (image && !image.mayHaveUserLabels) edit.predicted ??= image.labels;
  }
  return edits.length > 0;
}

function loadEdits() {
  if (hasUnsavedEdits) return;
  try {
    store = JSON.parse(localStorage.getItem(STORAGE_KEY)) ?? { edits: [], imported: [] };
    const hasImported = importFormat1Edits();
    if (bindEditsToContent() || hasImported) saveEdits();
  } catch {
    // If localStorage is unavailable, saveEdits shows a warning after the first edit.
  }
  indexEdits();
}

function saveEdits() {
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify(store));
    hasUnsavedEdits = false;
  } catch {
    hasUnsavedEdits = true;
  }
  $("#storage-warning").hidden = !hasUnsavedEdits;
}

// Store `newEdit` in place of the applicable edits of its image.
function replaceEdit(newEdit) {
  store.edits = store.edits.filter((edit) => getImageId(edit) !== getImageId(newEdit) || !isApplicable(edit));
  store.edits.push(newEdit);
  indexEdits();
  saveEdits();
}
