// The square on the camera's picture that the extractor sees, which a person moves and resizes.

import { byId, setText } from "./dom.js";

const STORAGE_KEY = "fcil-outline";
const KEY_STEP = 0.02;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

export class Outline {
  #element = byId("outline");
  #slider = byId("outline-size");
  #video;
  /** Its centre, as shares of the unmirrored picture, and its side, as one of the shorter edge. */
  #place = { x: 0.5, y: 0.5, size: 1, ...stored() };

  constructor(video) {
    this.#video = video;
    this.#slider.value = this.#place.size;
    this.#place.size = this.#slider.valueAsNumber;
    video.addEventListener("resize", () => this.#draw());
    this.#slider.addEventListener("input", () => this.#put({ size: this.#slider.valueAsNumber }));
    this.#element.addEventListener("pointerdown", (event) => this.#drag(event));
    this.#element.addEventListener("keydown", (event) => {
      if (!Object.hasOwn(ARROWS, event.key)) return;
      event.preventDefault();
      this.#move(this.region, ...ARROWS[event.key].map((sign) => sign * KEY_STEP));
    });
  }

  /** Left, top, right and bottom, as the SDK's `region` has them. It is always in the picture. */
  get region() {
    const { videoWidth: width, videoHeight: height } = this.#video;
    const side = this.#place.size * Math.min(width, height);
    const [across, down] = [side / width, side / height];
    const left = clamp(this.#place.x - across / 2, 0, 1 - across);
    const top = clamp(this.#place.y - down / 2, 0, 1 - down);
    return [left, top, left + across, top + down];
  }

  #drag(start) {
    if (start.button !== 0) return;
    const [element, region] = [this.#element, this.region];
    const { width, height } = this.#video.getBoundingClientRect();
    element.setPointerCapture(start.pointerId);
    element.onpointermove = ({ clientX, clientY }) =>
      this.#move(region, (clientX - start.clientX) / width, (clientY - start.clientY) / height);
    element.onlostpointercapture = () => (element.onpointermove = null);
  }

  /** From `region`, by shares of the picture as it is shown, which may be mirrored. */
  #move([left, top, right, bottom], rightwards, downwards) {
    const sign = this.#element.closest(".mirrored") ? -1 : 1;
    this.#put({ x: (left + right) / 2 + sign * rightwards, y: (top + bottom) / 2 + downwards });
  }

  #put(change) {
    Object.assign(this.#place, change);
    const [left, top, right, bottom] = this.region;
    Object.assign(this.#place, { x: (left + right) / 2, y: (top + bottom) / 2 });
    this.#draw();
    try {
      localStorage.setItem(STORAGE_KEY, JSON.stringify(this.#place));
    } catch {
      // The browser keeps nothing for this site, so the outline lasts until a reload.
    }
  }

  #draw() {
    const { videoWidth: width, videoHeight: height } = this.#video;
    if (!width) return;
    const [left, top, right, bottom] = this.region;
    byId("viewfinder").style.setProperty("--shape", width / height);
    this.#element.style.inset = [top, 1 - right, 1 - bottom, left]
      .map((share) => `${100 * share}%`)
      .join(" ");
    setText(byId("region"), `region=(${this.region.map((edge) => +edge.toFixed(3)).join(", ")})`);
  }
}

function stored() {
  try {
    const place = JSON.parse(localStorage.getItem(STORAGE_KEY));
    return Object.values(place).every(Number.isFinite) ? place : {};
  } catch {
    return {};
  }
}
