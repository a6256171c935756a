// Everything that the page shows of a fleet. Emptying its container leaves none of it behind.

import { accuracyChart } from "./chart.js";
import { Commands, remedyView } from "./commands.js";
import { element, fromTemplate, update, userText, withUserText } from "./dom.js";
import * as format from "./format.js";
import { PagedList } from "./paged-list.js";
import { summaryCards } from "./summary.js";
import { Table } from "./table.js";
import { TABLES } from "./tables.js";

function problemView({ parts, remedies }) {
  const key = remedies[0]?.command ?? parts.join("");
  const text = element("p", {}, withUserText(parts));
  return element("li", { "data-key": key }, text, remedies.map(remedyView));
}

function bytesNote({ bytes_since, bytes_in, bytes_out }) {
  if (bytes_since === null) return "";
  const totals = `${format.size(bytes_in)} up and ${format.size(bytes_out)} down`;
  return `${totals} since the aggregator started, on ${format.moment(bytes_since)}.`;
}

export class FleetView {
  #container;
  #problems;
  #tables;
  #commands;

  constructor(container) {
    this.#container = container;
    container.replaceChildren(fromTemplate("fleet"));
    this.#problems = new PagedList(this.#find("#problems"), {
      pageSize: 5,
      text: (problem) => problem.parts.join(""),
      view: (problems) => element("ul", {}, problems.map(problemView)),
    });
    this.#tables = Object.entries(TABLES).map(([id, layout]) => {
      const section = this.#find(`#${id}`);
      const table = new Table(section, layout, (row) => this.#showCommands(layout, row));
      return { section, layout, table };
    });
    this.#find("dialog > button").addEventListener("click", () => this.#find("dialog").close());
  }

  show(overview) {
    const { status, problems, next_steps } = overview;
    this.#commands = new Commands(overview.state);
    update(this.#find("#summary"), summaryCards(overview));
    this.#find("#next-steps").hidden = !next_steps.length;
    update(
      this.#find("#next-steps ol"),
      next_steps.map((step) => element("li", {}, remedyView(step))),
    );
    this.#find("#problems").hidden = !problems.length;
    this.#problems.show(problems);
    update(this.#find("#history > div"), accuracyChart(status.quality.history));
    update(this.#find("#bytes > .note"), bytesNote(status));
    for (const { section, layout, table } of this.#tables) {
      const rows = layout.rows(overview);
      section.hidden = !rows.length && !layout.empty;
      table.show(rows);
    }
    // A masked fleet's devices send no scores.
    for (const id of ["#history", "#confusions"])
      this.#find(id).hidden = status.privacy.mode === "masked";
  }

  #showCommands(layout, row) {
    const title = element("h2", { id: "dialog-title" }, userText(layout.name(row)));
    update(this.#find("dialog > div"), title, layout.commands(row, this.#commands).map(remedyView));
    this.#find("dialog").showModal();
  }

  #find(selector) {
    return this.#container.querySelector(selector);
  }
}
