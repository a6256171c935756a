// Commands for the operator to copy. The page never runs one.

import { element, note, withQuotedNames } from "./dom.js";

const COPIED_MS = 2000;

/** As one word of a POSIX shell. */
function quoted(word) {
  return /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`;
}

/** In a masked fleet, a portion may be of a whole class. */
function optionsFor({ device, class: name }) {
  return [...(device ? [`--device=${device}`] : []), `--class=${name}`];
}

/** The commands that concern one row of a table. Those for problems come from the aggregator. */
export class Commands {
  #state;

  constructor(state) {
    this.#state = state;
  }

  forNewLink() {
    return [this.#remedy("For a new link", "aggregator", "page")];
  }

  forClass(name) {
    const blocking = this.#onClass("To keep it out, whoever teaches it", "block", name);
    return [...this.#dropping(`--class=${name}`), blocking];
  }

  forBlocked(name) {
    return [this.#onClass("To take it in again", "unblock", name)];
  }

  forDevice(id) {
    return [
      ...this.#dropping(`--device=${id}`),
      this.#remedy("To shut it out, keeping what it taught", "aggregator", "revoke", id),
    ];
  }

  forPortion(portion) {
    return this.#dropping(...optionsFor(portion));
  }

  forLeftOut(portion) {
    return [this.#remedy("To take it in again", "aggregator", "accept", ...optionsFor(portion))];
  }

  forHead(version) {
    return [
      this.#remedy(
        "To score it on test images",
        "fcil-fleet",
        "evaluate",
        "FOLDER",
        `--head=${version}`,
      ),
      this.#remedy("To hold it in force while learning goes on", "aggregator", "pin", `${version}`),
    ];
  }

  #dropping(...options) {
    return [
      this.#remedy("To see what its data is", "aggregator", "drop", ...options, "--dry-run"),
      this.#remedy("To leave its data out of heads", "aggregator", "drop", ...options),
      this.#remedy("To take in what is left out", "aggregator", "accept", ...options),
    ];
  }

  /** A name that begins with a dash needs `--` before it. */
  #onClass(when, action, name) {
    const { command } = this.#remedy(when, "aggregator", "class", action);
    return { when, command: `${command} ${name.startsWith("-") ? "-- " : ""}${quoted(name)}` };
  }

  #remedy(when, ...words) {
    return { when, command: [...words, "--state", this.#state].map(quoted).join(" ") };
  }
}

export function remedyView({ when, command }) {
  return element(
    "div",
    { class: "remedy" },
    note(when),
    element("code", {}, withQuotedNames(command)),
    element("button", { type: "button", "data-copy": "", "aria-live": "polite" }, "Copy"),
  );
}

export async function copyIfAsked(event) {
  const button = event.target.closest("[data-copy]");
  if (!button) return;
  const code = button.parentElement.querySelector("code");
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    // The browser refuses the clipboard, so the operator copies the selection.
    getSelection().selectAllChildren(code);
    button.textContent = "Selected";
  }
  setTimeout(() => button.replaceChildren("Copy"), COPIED_MS);
}
