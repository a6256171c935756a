// The cards at the top: is the fleet good, is it getting better, and is anything wrong?

import { element } from "./dom.js";
import * as format from "./format.js";

const TRENDS = {
  rising: { word: "Rising", tone: "good" },
  falling: { word: "Falling", tone: "bad" },
  steady: { word: "Steady" },
};
const UNKNOWN_TREND = {
  value: "Not known yet",
  tone: "unknown",
  detail: "Needs scored views of two heads",
};

function accuracyCard({ status: { quality, privacy } }) {
  if (privacy.mode === "masked") {
    return { value: "Not measured", tone: "unknown", detail: "Masked devices send no scores" };
  }
  if (!format.isMeasured(quality)) {
    return { value: "Not measured yet", tone: "unknown", detail: "Teach more of a known class" };
  }
  const views = format.counted(quality.views, "recent view");
  const detail = `${format.interval(quality)}, from ${views}, up to task ${quality.measured_task}`;
  return { value: format.accuracy(quality), detail };
}

/** Scores come a task late, so the card says which tasks it speaks of. */
function trendCard({ status: { quality, privacy } }) {
  if (privacy.mode === "masked") return null;
  if (!quality.trend) return UNKNOWN_TREND;
  const { word, tone } = TRENDS[quality.trend];
  const [first, last] = quality.changed_by;
  const tasks = first === last ? `task ${last}` : `tasks ${first} to ${last}`;
  const waiting =
    quality.unmeasured_task === null ? "" : `Task ${quality.unmeasured_task}: not measured yet`;
  if (last === undefined) {
    return { value: `${word} to task ${quality.measured_task}`, tone, detail: waiting };
  }
  return { value: word, tone, detail: [`With ${tasks}`, waiting].filter(Boolean).join(". ") };
}

function problemsCard({ status, problems }) {
  const images = status.disputes.reduce((total, portion) => total + portion.images, 0);
  const detail = images ? `${format.counted(images, "image")} set aside` : "Nothing is set aside";
  return problems.length
    ? { value: format.count(problems.length), tone: "bad", detail }
    : { value: "None", tone: "good", detail };
}

function devicesCard({ status }) {
  if (!status.devices) return { value: "None yet", tone: "unknown", detail: "" };
  return {
    value: `${format.count(status.online)} online`,
    detail: `of ${format.count(status.devices)}`,
  };
}

function headCard({ status }) {
  const head = status.heads.find((kept) => kept.in_force);
  if (!head) return { value: "None yet", tone: "unknown", detail: status.method };
  const facts = [
    format.counted(head.classes, "class", "classes"),
    status.held_back === "pin" && "pinned",
    head.restored_from && `restored from ${head.restored_from}`,
    status.method,
  ];
  return { value: `Version ${head.version}`, detail: facts.filter(Boolean).join(", ") };
}

function taskCard({ status }) {
  const round = status.round === null ? "" : `, round ${status.round}`;
  return { value: `${status.task}`, detail: `${status.task_state}${round}` };
}

function upgradeCard({ status: { upgrade, quality } }) {
  if (!upgrade && !quality.upgrade) return null;
  const { before, after } = quality.upgrade ?? {};
  const value = `Before: ${format.accuracy(before)}. After: ${format.accuracy(after)}.`;
  return { value, detail: upgrade ?? "finished", isWide: true };
}

function privacyCard({ status: { privacy } }) {
  if (privacy.mode !== "masked") return null;
  const views = Object.values(privacy.waiting).reduce((total, item) => total + item.views, 0);
  return {
    value: privacy.epsilon ? `ε = ${privacy.epsilon}` : "Masked",
    detail: views ? `${format.counted(views, "view")} waiting for a batch` : "Nothing is waiting",
  };
}

const CARDS = {
  Accuracy: accuracyCard,
  Trend: trendCard,
  Problems: problemsCard,
  Devices: devicesCard,
  Head: headCard,
  Task: taskCard,
  Privacy: privacyCard,
  Upgrade: upgradeCard,
};

function cardView(title, { value, detail, tone = "", isWide = false }) {
  return element(
    "div",
    { "data-key": title, class: isWide ? "wide" : undefined },
    element("dt", {}, title),
    element("dd", { class: `value ${tone}` }, value),
    element("dd", { class: "note" }, detail),
  );
}

export function summaryCards(overview) {
  return Object.entries(CARDS).flatMap(([title, makeCard]) => {
    const card = makeCard(overview);
    return card ? [cardView(title, card)] : [];
  });
}
