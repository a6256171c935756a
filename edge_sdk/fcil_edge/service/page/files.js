// Photos that are chosen in a dialog, or dropped as files or as folders.

/** Call `onFiles` with those that are chosen through `button`, or are dropped on `panel`. */
export function acceptFiles(panel, button, onFiles) {
  const input = panel.querySelector("input[type=file]");
  button.addEventListener("click", () => input.click());
  input.addEventListener("change", () => {
    if (input.files.length > 0) onFiles([...input.files]);
    input.value = "";
  });
  panel.addEventListener("dragover", () => panel.classList.add("drop-target"));
  panel.addEventListener("dragleave", () => panel.classList.remove("drop-target"));
  panel.addEventListener("drop", async (event) => {
    panel.classList.remove("drop-target");
    const items = [...event.dataTransfer.items].filter(({ kind }) => kind === "file");
    if (items.length > 0) onFiles((await Promise.all(items.map(filesOfItem))).flat());
  });
}

/** An item can be read only during its event, so this does that before it waits. */
function filesOfItem(item) {
  const entry = item.webkitGetAsEntry();
  return entry?.isDirectory ? photosIn(entry) : [item.getAsFile()];
}

/** Hidden files and files of other kinds, which systems leave in folders, are passed over. */
async function photosIn(folder) {
  const reader = folder.createReader();
  const photos = [];
  for (;;) {
    // Each call gives only some of the entries.
    const entries = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (entries.length === 0) return photos;
    for (const entry of entries.filter(({ name }) => !name.startsWith("."))) {
      if (entry.isDirectory) {
        photos.push(...(await photosIn(entry)));
      } else {
        const file = await new Promise((resolve, reject) => entry.file(resolve, reject));
        if (file.type.startsWith("image/")) photos.push(file);
      }
    }
  }
}
