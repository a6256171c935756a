// The camera: starting it, explaining why it will not start, and taking frames.

import { byId, setText } from "./dom.js";
import { Outline } from "./outline.js";

const FRAME_PIXELS = 320;
const JPEG_QUALITY = 0.9;
const PHOTOS_STILL_WORK = "You can still teach and try it with photos.";
const MUTED = "The camera is muted, by a switch or by the system, so it gives no picture.";
const PROBLEMS = {
  NotAllowedError:
    "The camera was refused. Allow it in this site's settings, beside the address bar, then choose Start camera.",
  NotFoundError: "No camera was found. Plug one in, then choose Start camera.",
  NotReadableError: "The camera is busy. Close the app that uses it, then choose Start camera.",
};

export class Camera {
  #video = document.querySelector("video");
  #outline = new Outline(this.#video);
  #stream = null;
  #isStarting = false;
  #cameraIds = [];

  /** `onChange` is called when it has started or stopped. */
  constructor(onChange) {
    this.onChange = onChange;
    byId("toggle-camera").addEventListener("click", () => {
      if (this.#stream) this.stop();
      else this.start();
    });
    byId("switch-camera").addEventListener("click", () => this.#startNext());
  }

  get isOn() {
    return this.#stream !== null && !this.#track.muted && this.#video.videoWidth > 0;
  }

  async start(choice = { facingMode: "environment" }) {
    if (this.#isStarting) return;
    if (!navigator.mediaDevices) {
      this.stop(`Browsers allow a camera only on https or localhost. ${PHOTOS_STILL_WORK}`);
      return;
    }
    this.#isStarting = true;
    this.stop("Allow the camera when your browser asks.");
    try {
      this.#stream = await navigator.mediaDevices.getUserMedia({ video: choice });
      await this.#show();
    } catch (error) {
      const problem = PROBLEMS[error.name] ?? `The camera did not start (${error.message}).`;
      this.stop(`${problem} ${PHOTOS_STILL_WORK}`);
    } finally {
      this.#isStarting = false;
    }
  }

  stop(reason = "The camera is off.") {
    for (const track of this.#stream?.getTracks() ?? []) track.stop();
    this.#stream = this.#video.srcObject = null;
    this.#update(reason);
  }

  /** The square in the outline, as a JPEG. It is never mirrored. */
  frame() {
    const { videoWidth: width, videoHeight: height } = this.#video;
    const [left, top, right, bottom] = this.#outline.region;
    const square = [left * width, top * height, (right - left) * width, (bottom - top) * height];
    const canvas = new OffscreenCanvas(FRAME_PIXELS, FRAME_PIXELS);
    const context = canvas.getContext("2d");
    context.imageSmoothingQuality = "high";
    context.drawImage(this.#video, ...square, 0, 0, FRAME_PIXELS, FRAME_PIXELS);
    return canvas.convertToBlob({ type: "image/jpeg", quality: JPEG_QUALITY });
  }

  get #track() {
    return this.#stream.getVideoTracks()[0];
  }

  async #show() {
    this.#track.addEventListener("ended", () => {
      this.stop(`The camera was unplugged or taken away. ${PHOTOS_STILL_WORK}`);
    });
    const explainMuting = () => this.#stream && this.#update(this.#track.muted ? MUTED : "");
    for (const type of ["mute", "unmute"]) this.#track.addEventListener(type, explainMuting);
    if (this.#track.muted) explainMuting(); // Then `play` waits for a first frame.
    byId("picture").classList.toggle(
      "mirrored",
      this.#track.getSettings().facingMode !== "environment",
    );
    this.#video.srcObject = this.#stream;
    await this.#video.play();
    const inputs = await navigator.mediaDevices.enumerateDevices();
    this.#cameraIds = inputs
      .filter(({ kind }) => kind === "videoinput")
      .map(({ deviceId }) => deviceId);
    explainMuting();
  }

  #startNext() {
    const next = this.#cameraIds.indexOf(this.#track.getSettings().deviceId) + 1;
    this.start({ deviceId: { exact: this.#cameraIds[next % this.#cameraIds.length] } });
  }

  #update(note) {
    setText(byId("camera-note"), note);
    setText(byId("toggle-camera"), this.#stream ? "Stop camera" : "Start camera");
    byId("switch-camera").hidden = !this.#stream || this.#cameraIds.length < 2;
    byId("live").classList.toggle("with-camera", this.isOn);
    this.onChange();
  }
}
