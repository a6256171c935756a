// One class, as the device has it: teaching it, its sharing, and mending mistakes.

import { AdditionRow } from "./addition-row.js";
import * as api from "./api.js";
import { byId, copyOfTemplate, fillBar, onClick, onHold, setText } from "./dom.js";
import { acceptFiles } from "./files.js";
import { Teaching } from "./teaching.js";
import * as wording from "./wording.js";

const SHOWN_ADDITIONS = 5;

export class ClassCard {
  element = copyOfTemplate("class-card");
  #rows = new Map();
  /** The recordings and drops that are under way, each with the promise of its end. */
  #teachings = new Map();
  #isRecording = false;
  #page;

  /** `page` has the `camera`, the device's latest `state`, `refresh()` and `focus(name)`. */
  constructor(name, page) {
    this.name = name;
    this.#page = page;
    onHold(this.#part(".record"), (isHeld) => this.#record(isHeld));
    acceptFiles(this.element, this.#part(".add-photos"), (photos) => this.#addPhotos(photos));
    onClick(this.#part(".remove"), () => this.#remove());
    onClick(this.#part(".offer button"), () => this.#setSharing("open"));
    for (const button of this.#part(".sharing").children)
      onClick(button, () => this.#chooseSharing(button.value));
    onClick(this.#part(".rename"), () => this.#askForName());
    this.#part(".new-name").addEventListener("submit", (event) => this.#rename(event));
    this.#part(".new-name").addEventListener("reset", () => this.#closeNameForm());
  }

  focus() {
    this.#part(this.#page.camera.isOn ? ".record" : ".add-photos").focus();
  }

  update({ status, classes, additions }) {
    const progress = classes.get(this.name);
    const { badge, tone, advice, share } = wording.classState(progress, status);
    const offer = wording.offer(progress, status);
    this.element.dataset.tone = tone;
    this.element.setAttribute("aria-label", this.name);
    setText(this.#part("h3"), this.name);
    setText(this.#part(".state"), badge);
    setText(this.#part(".advice"), `${advice} ${wording.fleetName(progress)}`.trim());
    fillBar(this.#part(".bar"), share);
    setText(this.#part(".offer p"), offer);
    this.#part(".offer").hidden = !offer;
    for (const button of this.#part(".sharing").children)
      button.setAttribute("aria-pressed", button.value === progress.sharing);
    this.#part("[value=open]").hidden = status.is_masked && progress.sharing !== "open";
    const own = additions.filter(({ labels }) => labels.includes(this.name));
    this.#showAdditions(own.slice(0, SHOWN_ADDITIONS));
  }

  /** A row that is shown already stays where it is, so that the focus does. */
  #showAdditions(latest) {
    for (const [id, row] of this.#rows) {
      if (latest.some((addition) => addition.id === id)) continue;
      row.element.remove();
      this.#rows.delete(id);
    }
    const list = this.#part(".additions");
    const growing = [...this.#teachings.keys()].map(({ addition }) => addition);
    latest.forEach((addition, place) => {
      if (!this.#rows.has(addition.id)) {
        this.#rows.set(addition.id, this.#newRow(addition.id));
        list.insertBefore(this.#rows.get(addition.id).element, list.children[place] ?? null);
      }
      this.#rows.get(addition.id).update(addition, growing.includes(addition.id));
    });
  }

  #newRow(id) {
    return new AdditionRow({
      undo: () => this.#changeAddition(id, "taken back", () => api.undo(id)),
      move: (name) =>
        this.#changeAddition(id, `moved to ${wording.quoted(name)}`, () => api.relabel(id, name)),
      targets: () => [...this.#page.state.classes.keys()].filter((name) => name !== this.name),
    });
  }

  // Teaching

  async #record(isHeld) {
    if (this.#isRecording) return;
    const { camera } = this.#page;
    if (!camera.isOn) {
      this.#say("The camera gives no picture. Start it, or add photos.", "bad");
      return;
    }
    this.#showRecording(true);
    await this.#teach((teaching) => teaching.record(this.name, camera, isHeld));
    this.#showRecording(false);
  }

  #showRecording(isRecording) {
    this.#isRecording = isRecording;
    this.#part(".record").setAttribute("aria-pressed", isRecording);
    setText(this.#part(".record"), isRecording ? "Recording…" : "Hold to record");
    byId("recording-badge").hidden = !isRecording;
  }

  #addPhotos(photos) {
    const { limits } = this.#page.state.status;
    if (photos.length === 0) this.#say("There are no photos in that.", "bad");
    else this.#teach((teaching) => teaching.addPhotos(this.name, photos, limits));
  }

  async #teach(start) {
    const teaching = new Teaching(this.#page.refresh);
    this.#say("");
    this.#teachings.set(teaching, start(teaching));
    await this.#teachings.get(teaching);
    this.#teachings.delete(teaching);
    const { outcome } = teaching;
    this.#say(wording.taught(outcome), outcome.notLearned > 0 ? "bad" : "waiting");
    await this.#page.refresh();
  }

  /** An image that was sent after a rename or a removal would bring the class back. */
  async #endOfTeaching() {
    while (this.#teachings.size > 0) await Promise.all(this.#teachings.values());
  }

  // Sharing

  #chooseSharing(sharing) {
    const isNew = sharing !== this.#page.state.classes.get(this.name).sharing;
    if (isNew && sharing === "open" && !confirm(wording.openQuestion(this.name))) return;
    this.#setSharing(sharing);
  }

  #setSharing(sharing) {
    this.#part(`[value=${sharing}]`).focus();
    this.#change(async () => wording.sharingSet(await api.setSharing(this.name, sharing)));
  }

  // Mending mistakes

  async #changeAddition(id, outcome, call) {
    this.focus();
    await this.#change(async () => {
      // Read now, since its images may have been grouped with others a moment ago.
      const addition = (await api.additions()).additions.find((item) => item.id === id);
      const question = addition && wording.othersQuestion(addition);
      if (question && !confirm(question)) return "";
      return wording.changed(await call(), outcome);
    });
  }

  #askForName() {
    const input = this.#part(".new-name input");
    this.#part(".new-name").hidden = false;
    input.value = this.name;
    input.select();
  }

  #closeNameForm() {
    this.#part(".new-name").hidden = true;
    this.#part(".rename").focus();
  }

  async #rename(event) {
    event.preventDefault();
    const name = this.#part(".new-name input").value.trim();
    const isOther = (known) =>
      known !== this.name && wording.classKey(known) === wording.classKey(name);
    const other = [...this.#page.state.classes.keys()].find(isOther);
    if (other && !confirm(wording.mergeQuestion(this.name, other))) return;
    await this.#change(async () => {
      await this.#endOfTeaching();
      await api.renameClass(this.name, name);
      this.#closeNameForm();
    });
    this.#page.focus(name);
  }

  async #remove() {
    const isEmpty = this.#page.state.classes.get(this.name).images + this.#teachings.size === 0;
    const question = `Take back all that this device taught of ${wording.quoted(this.name)}?`;
    if (!isEmpty && !confirm(question)) return;
    for (const teaching of this.#teachings.keys()) teaching.stop();
    await this.#change(async () => {
      await this.#endOfTeaching();
      await api.removeClass(this.name);
      byId("class-name").focus();
    });
  }

  /** Run `change`, and show what it says or why it failed. */
  async #change(change) {
    try {
      this.#say((await change()) ?? "", "muted");
    } catch (error) {
      this.#say(error.message, "bad");
    }
    await this.#page.refresh();
  }

  #say(message, tone) {
    setText(this.#part(".message"), message, tone);
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }
}
