// What each table holds, by the id of its section.
//
// A table has `rows(overview)`, a `key(row)` that is unique, the options of a PagedList and, if its
// rows have commands, `commands(row, commands)` and `name(row)`. A column has a `value(row)` to
// sort by, and a `view(value, row)` to show it. The column that has `sorted` sets the first order.
// A table with no `empty` text is hidden while it has no rows.

import { element, note, userText, withQuotedNames } from "./dom.js";
import * as format from "./format.js";
import { collator } from "./table.js";

function textColumn(title, value) {
  return { title, kind: "text", value, view: (text) => (text ? userText(text) : "") };
}

function numberColumn(title, value, view = format.count) {
  return { title, kind: "number", value, view };
}

function timeColumn(title, value) {
  return { title, value, view: format.moment };
}

const accuracyColumn = numberColumn(
  "Accuracy",
  (row) => row.quality?.accuracy,
  (_, { quality }) =>
    format.isMeasured(quality)
      ? [format.accuracy(quality), " ", note(`(${format.interval(quality)})`)]
      : note(format.accuracy(quality)),
);

const confusions = {
  rows: ({ status }) => status.quality.confusions,
  key: (row) => `${row.class}\n${row.taken_for}`,
  text: (row) => `${row.class} ${row.taken_for}`,
  pageSize: 5,
  empty: "None is known.",
  columns: [
    textColumn("Class", (row) => row.class),
    textColumn("Taken for", (row) => row.taken_for),
    { ...numberColumn("Share", (row) => row.share, format.percent), sorted: "descending" },
  ],
};

function classRows({ status }) {
  // In a Map, a class named "constructor" finds nothing that it did not put there.
  const estimates = new Map(Object.entries(status.quality.classes));
  return Object.entries(status.classes).map(([name, { samples }]) => ({
    name,
    images: samples,
    views: status.views[name],
    quality: estimates.get(name),
  }));
}

const classes = {
  rows: classRows,
  key: (row) => row.name,
  name: (row) => row.name,
  text: (row) => row.name,
  commands: (row, commands) => commands.forClass(row.name),
  pageSize: 20,
  columns: [
    textColumn("Class", (row) => row.name),
    { ...accuracyColumn, sorted: "ascending" },
    numberColumn("Images", (row) => row.images),
    numberColumn("Views", (row) => row.views),
  ],
};

const DEVICE_STATES = ["online", "offline", "revoked"];

function deviceState(device) {
  if (device.revoked) return "revoked";
  return device.online ? "online" : "offline";
}

function deviceName(device) {
  return device.name || device.id.slice(0, 8);
}

function deviceNotes(device) {
  const notes = [
    device.cloned_from && `cloned from ${device.cloned_from.slice(0, 8)}`,
    device.misses_rounds && "misses rounds",
    device.extractor_problem && "cannot use an extractor",
  ];
  return notes.filter(Boolean).join("; ");
}

function deviceStateView(_, device) {
  const state = element("span", { class: device.online ? "good" : undefined }, deviceState(device));
  return [state, " ", note(deviceNotes(device))];
}

/** They come latest first, and in that order rows would change places with every message. */
function deviceRows(overview) {
  return overview.devices.toSorted(
    (first, second) =>
      collator.compare(first.name, second.name) || collator.compare(first.id, second.id),
  );
}

const devices = {
  rows: deviceRows,
  key: (row) => row.id,
  name: deviceName,
  text: (row) => `${row.name} ${row.id} ${deviceState(row)} ${deviceNotes(row)}`,
  commands: (row, commands) => commands.forDevice(row.id),
  pageSize: 20,
  empty: "None has joined yet.",
  columns: [
    {
      ...textColumn("Device", deviceName),
      view: (name, row) => [userText(name), " ", note(row.name && row.id.slice(0, 8))],
    },
    {
      ...textColumn("State", (row) => DEVICE_STATES.indexOf(deviceState(row))),
      view: deviceStateView,
      sorted: "ascending",
    },
    timeColumn("Last message", (row) => row.seen),
    accuracyColumn,
    numberColumn("Up", (row) => row.bytes_up, format.size),
    numberColumn("Down", (row) => row.bytes_down, format.size),
  ],
};

function tasksView(first, portion) {
  return first === portion.last_task ? `${first}` : `${first} to ${portion.last_task}`;
}

/** A table of what each device taught of each class, from the status's list `field`. */
function portionTable(field, commands) {
  return {
    rows: ({ status }) => status[field],
    key: (row) => `${row.device} ${row.class}`,
    name: (row) => row.class,
    text: (row) => `${row.class} ${row.device_name}`,
    commands,
    pageSize: 5,
    columns: [
      textColumn("Class", (row) => row.class),
      textColumn("Device", (row) => row.device_name),
      numberColumn("Tasks", (row) => row.first_task, tasksView),
      { ...numberColumn("Images", (row) => row.images), sorted: "descending" },
    ],
  };
}

const unpaired = portionTable("unpaired", (row, commands) => commands.forPortion(row));
const dropped = portionTable("dropped", (row, commands) => commands.forLeftOut(row));
const expired = portionTable("expired", (row, commands) => commands.forLeftOut(row));

const blocked = {
  rows: ({ status }) => Object.entries(status.blocked).map(([name, images]) => ({ name, images })),
  key: (row) => row.name,
  name: (row) => row.name,
  text: (row) => row.name,
  commands: (row, commands) => commands.forBlocked(row.name),
  pageSize: 5,
  columns: [
    { ...textColumn("Class", (row) => row.name), sorted: "ascending" },
    numberColumn("Images", (row) => row.images),
  ],
};

function headOrigin(head) {
  return head.restored_from ? `restored from ${head.restored_from}` : `task ${head.tasks - 1}`;
}

function versionView(version, head) {
  return [`${version} `, head.in_force ? element("span", { class: "good" }, "in force") : ""];
}

const heads = {
  rows: ({ status }) => status.heads,
  key: (row) => `${row.version}`,
  name: (row) => `Head ${row.version}`,
  text: (row) => `${row.version} ${headOrigin(row)} ${row.in_force ? "in force" : ""}`,
  commands: (row, commands) => commands.forHead(row.version),
  pageSize: 10,
  columns: [
    { title: "Version", value: (row) => row.version, view: versionView, sorted: "descending" },
    timeColumn("Made", (row) => row.created),
    { title: "Origin", value: headOrigin },
    numberColumn("Classes", (row) => row.classes),
    numberColumn("Rounds", (row) => row.rounds),
  ],
};

const log = {
  rows: (overview) => overview.log,
  key: (row) => `${row.time} ${row.action} ${row.detail}`,
  text: (row) => `${row.actor} ${row.action} ${row.detail}`,
  pageSize: 10,
  columns: [
    { ...timeColumn("Time", (row) => row.time), sorted: "descending" },
    { title: "By", value: (row) => row.actor },
    { title: "Action", value: (row) => row.action },
    { ...textColumn("Detail", (row) => row.detail), view: withQuotedNames },
  ],
};

const bytes = {
  rows: ({ status }) =>
    Object.entries(status.bytes_by_kind).map(([kind, both]) => ({ kind, ...both })),
  key: (row) => row.kind,
  text: (row) => row.kind,
  pageSize: 5,
  columns: [
    { title: "Kind", value: (row) => row.kind },
    numberColumn("Up", (row) => row.up, format.size),
    numberColumn("Down", (row) => row.down, format.size),
    { ...numberColumn("Both", (row) => row.up + row.down, format.size), sorted: "descending" },
  ],
};

export const TABLES = {
  unpaired,
  confusions,
  classes,
  devices,
  dropped,
  expired,
  blocked,
  heads,
  log,
  bytes,
};
