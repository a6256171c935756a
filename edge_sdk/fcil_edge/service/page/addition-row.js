// One of a class's latest additions, with its Undo and its Move.

import { copyOfTemplate, onClick, setText, textButton } from "./dom.js";
import * as wording from "./wording.js";

export class AdditionRow {
  element = copyOfTemplate("addition");

  /** `actions` has `undo()`, `move(name)` and `targets()`, the names that it may be moved to. */
  constructor(actions) {
    this.actions = actions;
    onClick(this.#part(".undo"), actions.undo);
    onClick(this.#part(".move"), () => this.#showTargets(this.#part(".targets").hidden));
  }

  update(addition, isBusy) {
    setText(this.#part(".count"), wording.addition(addition));
    this.element.setAttribute("aria-busy", isBusy);
  }

  #showTargets(isShown) {
    const buttons = this.actions.targets().map((name) =>
      textButton(`To ${wording.quoted(name)}`, () => {
        this.#showTargets(false);
        this.actions.move(name);
      }),
    );
    const targets = this.#part(".targets");
    targets.replaceChildren(
      ...(buttons.length > 0 ? buttons : ["First add the class that these belong to."]),
    );
    targets.hidden = !isShown;
    this.#part(".move").setAttribute("aria-expanded", isShown);
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }
}
