// The viewfinder and its prediction: of the camera's frames, or of a photo that is being tried.

import * as api from "./api.js";
import { Camera } from "./camera.js";
import { byId, copyOfTemplate, fillBar, setText, sleep } from "./dom.js";
import { acceptFiles } from "./files.js";
import { classKey } from "./wording.js";

const SHOWN_SCORES = 3;
const FRAME_PAUSE_MS = 200;
const PHOTO_PAUSE_MS = 700;

export class LiveView {
  camera = new Camera(() => this.#showPhoto(null));
  #photo = null;
  #classCount = 0;
  #taughtHere = new Set();

  constructor() {
    acceptFiles(byId("live"), byId("try-photo"), ([photo]) => {
      this.camera.stop();
      this.#showPhoto(photo);
    });
  }

  update({ status, taught }) {
    this.#classCount = status.classes.length;
    this.#taughtHere = taught;
  }

  #showPhoto(photo) {
    const image = byId("viewfinder").querySelector("img");
    URL.revokeObjectURL(image.src);
    if (photo) image.src = URL.createObjectURL(photo);
    image.hidden = !photo;
    this.#photo = photo;
    byId("live").classList.toggle("without-picture", !photo && !this.camera.isOn);
  }

  /** A photo is asked about again too, since the fleet may have learned more. */
  async keepPredicting() {
    for (;;) {
      if (!document.hidden) await this.#predict();
      await sleep(this.#photo ? PHOTO_PAUSE_MS : FRAME_PAUSE_MS);
    }
  }

  async #predict() {
    if (this.#classCount === 0) {
      show("Nothing yet", "muted", "Teach a class here, or on another device of the fleet.");
    } else if (!this.#photo && !this.camera.isOn) {
      show("No picture", "muted", "Start the camera, or try a photo.");
    } else {
      try {
        this.#showPrediction(
          await api.predict(this.#photo ?? (await this.camera.frame()), SHOWN_SCORES),
        );
      } catch (error) {
        show("No answer", "muted", error.message);
      }
    }
  }

  #showPrediction({ label, unknown, top }) {
    // A lone class always scores 100%, which says nothing.
    const scores = top.length > 1 ? top : [];
    if (unknown) {
      show("Not sure", "muted", "This is unlike what it was taught.", scores);
    } else {
      const source = this.#taughtHere.has(classKey(label))
        ? "Taught on this device"
        : "Learned from other devices";
      show(label, "good", source, scores);
    }
  }
}

function show(verdict, tone, note, scores = []) {
  byId("prediction").dataset.tone = tone;
  setText(byId("verdict"), verdict);
  setText(byId("verdict-note"), note);
  const list = byId("scores");
  while (list.children.length > scores.length) list.lastElementChild.remove();
  scores.forEach(({ label, score }, place) => {
    const row = list.children[place] ?? list.appendChild(copyOfTemplate("score"));
    setText(row.querySelector("bdi"), label);
    setText(row.querySelector(".percent"), `${Math.round(100 * score)}%`);
    fillBar(row.querySelector(".bar"), score);
  });
}
