// The classes: a card for each that is taught here, and a button for each that the fleet taught.

import * as api from "./api.js";
import { ClassCard } from "./class-card.js";
import { byId, setText, textButton } from "./dom.js";
import { classKey, withdrawing } from "./wording.js";

const SHOWN_FLEET_CLASSES = 40;

export class ClassList {
  #cards = new Map();
  #shownFleetClasses = "";
  #page;

  /** `refresh` fetches the device's state, and passes it to `update`. */
  constructor(camera, refresh) {
    this.#page = { camera, refresh, state: null, focus: (name) => this.#focus(name) };
    byId("new-class").addEventListener("submit", (event) => {
      event.preventDefault();
      const name = byId("class-name").value.trim();
      if (name) this.#add(name);
    });
  }

  update(state) {
    const { status, classes } = state;
    this.#page.state = state;
    for (const [name, card] of this.#cards) {
      if (classes.has(name)) continue;
      card.element.remove();
      this.#cards.delete(name);
    }
    for (const name of [...classes.keys()].reverse()) this.#cardFor(name).update(state);
    byId("first-steps").hidden = classes.size > 1;
    const leaving = status.online ? [] : status.counts.withdrawing;
    setText(byId("withdrawing").querySelector("p"), withdrawing(leaving));
    byId("withdrawing").hidden = leaving.length === 0;
    this.#showFleetClasses(status.classes.filter((name) => !state.taught.has(classKey(name))));
  }

  #cardFor(name) {
    if (!this.#cards.has(name)) {
      this.#cards.set(name, new ClassCard(name, this.#page));
      byId("classes").prepend(this.#cards.get(name).element);
    }
    return this.#cards.get(name);
  }

  #focus(name) {
    for (const [known, card] of this.#cards) if (classKey(known) === classKey(name)) card.focus();
  }

  async #add(name) {
    const alert = byId("new-class").querySelector("[role=alert]");
    byId("class-name").value = "";
    try {
      await api.addClass(name);
      setText(alert, "");
    } catch (error) {
      byId("class-name").value ||= name;
      setText(alert, error.message);
    }
    await this.#page.refresh();
    if (byId("class-name").value === "") this.#focus(name);
  }

  /** The buttons are replaced only when the names change, so that the focus stays. */
  #showFleetClasses(names) {
    const joined = names.join("\n");
    if (joined === this.#shownFleetClasses) return;
    this.#shownFleetClasses = joined;
    const shown = names
      .slice(-SHOWN_FLEET_CLASSES)
      .map((name) => textButton(name, () => this.#add(name)));
    const rest = names.length > shown.length ? [`and ${names.length - shown.length} more`] : [];
    byId("fleet-classes")
      .querySelector(".row")
      .replaceChildren(...shown, ...rest);
    byId("fleet-classes").hidden = names.length === 0;
  }
}
