// Teaching one recording or one drop, which becomes one addition on the device.

import * as api from "./api.js";
import { sleep } from "./dom.js";
import * as wording from "./wording.js";

const FRAME_INTERVAL_MS = 150;
const MOST_FRAMES = 200;
const FAULTS_OF_ONE_IMAGE = ["bad_image", "too_large"];

export class Teaching {
  /** The device's number for it, once an image has been learned. */
  addition = null;
  outcome = { duplicates: 0, doubts: [], notLearned: 0, cause: "" };
  #isStopped = false;
  #onLearned;

  constructor(onLearned) {
    this.#onLearned = onLearned;
  }

  stop() {
    this.#isStopped = true;
  }

  /** Its frames are one subject. Even the shortest press gives one. */
  async record(label, camera, isHeld) {
    const subject = crypto.randomUUID();
    for (let count = 1, more = true; more && !this.#isStopped; count++) {
      const [frame] = await Promise.all([camera.frame(), sleep(FRAME_INTERVAL_MS)]);
      more = isHeld() && camera.isOn && count < MOST_FRAMES;
      await this.#learn(frame, { label, subject, more });
      more &&= camera.isOn;
    }
  }

  async addPhotos(label, photos, { upload_bytes: mostBytes }) {
    const waiting = [];
    for (const photo of photos) {
      if (photo.size <= mostBytes) waiting.push(photo);
      else this.#fail(`${wording.quoted(photo.name)} is too large.`);
    }
    while (waiting.length > 0 && !this.#isStopped) {
      const photo = waiting.shift();
      await this.#learn(photo, { label, more: waiting.length > 0 });
    }
    this.outcome.notLearned += waiting.length;
  }

  async #learn(image, options) {
    try {
      const result = await api.learn(image, { ...options, addition: this.addition });
      this.addition = result.addition;
      this.outcome.duplicates += result.duplicates;
      this.outcome.doubts.push(...result.doubted);
      this.#onLearned();
    } catch (error) {
      if (FAULTS_OF_ONE_IMAGE.includes(error.code)) {
        this.#fail(wording.failure(error, image));
      } else {
        this.#fail(error.message);
        this.outcome.cause = error.message;
        this.stop();
      }
    }
  }

  #fail(cause) {
    this.outcome.notLearned++;
    this.outcome.cause ||= cause;
  }
}
