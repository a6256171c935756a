// What the page says about the device's state.

const LEFT_OUT = {
  removed: "the operator removed the class",
  dropped: "the operator dropped them",
  expired: "they are old, and it has newer ones",
  blocked: "the operator has blocked the class",
  disputed: "other devices know them by another name",
  harmful: "they do not fit what it knows",
  no_room: "it has no room for another class",
  pin: "the operator has paused its learning",
  rollback: "the operator has rolled it back",
  untrained: "no device has trained on them yet",
  extractor: "this device cannot run its new extractor",
  unfilled: "they wait for other devices to teach the class too",
  helper: "its helper cannot be reached just now",
  refused: "its helper does not accept this device's code",
  impossible: "some device sent garbage into their batch",
  withdrawn: "a piece of their batch was taken back",
  full: "it has no room for another class",
};

export function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

/** A user's text in quotes, isolated so that its direction does not move the words around it. */
export function quoted(name) {
  return `“\u2068${name}\u2069”`;
}

/** Equal for two spellings of one class, as on the device. */
export function classKey(name) {
  return name.trim().toUpperCase().toLowerCase().normalize("NFC");
}

export function connection(status) {
  if (!status.has_fleet) return { text: "No fleet", tone: "muted" };
  if (status.online) return { text: "Connected", tone: "good" };
  return { text: "Offline", tone: "waiting" };
}

/** Why the device cannot learn pictures, if it has no extractor. */
export function obstacle({ has_fleet: hasFleet }) {
  const remedy = hasFleet
    ? "It fetches one when its fleet is in reach, unless that fleet is for plain vectors."
    : "Start it again with --join CODE, or with --extractor FILE.";
  return `This device has no extractor, so it cannot learn or name pictures yet. ${remedy}`;
}

/** A class's badge, tone, advice and share of the bar. */
export function classState(progress, status) {
  if (progress.images === 0) {
    const advice = "Record it while you turn it, or drop photos here.";
    return { badge: "New", tone: "muted", advice, share: 0 };
  }
  const views = counted(progress.views, "view");
  const learned = `${views} from ${counted(progress.images, "image")}.`;
  const [leftOut] = progress.left_out;
  if (leftOut) {
    const reason = LEFT_OUT[leftOut.reason] ?? leftOut.reason;
    const advice = `${learned} The fleet leaves out ${counted(leftOut.images, "image")}: ${reason}.`;
    if (["unfilled", "helper"].includes(leftOut.reason))
      return { badge: "Waiting", tone: "waiting", advice, share: 1 };
    return { badge: "Left out", tone: "bad", advice, share: 1 };
  }
  if (progress.shared) {
    let advice = `${learned} The fleet has learned from ${counted(progress.shared_views, "view")}.`;
    if (progress.sharing === "private") advice += " It gets nothing more.";
    return { badge: "Shared", tone: "good", advice, share: 1 };
  }
  if (!status.has_fleet || progress.sharing === "private") {
    const advice = `${learned} Only this device knows it.`;
    return { badge: "On this device", tone: "muted", advice, share: 1 };
  }
  if (progress.needed > 0) {
    const needed = counted(progress.needed, "more view");
    const advice = `${learned} Needs ${needed} to be shared. A recording is one view, so record another of its kind, or add photos.`;
    return {
      badge: "On this device",
      tone: "waiting",
      advice,
      share: progress.held_views / (progress.held_views + progress.needed),
    };
  }
  if (status.online) return { badge: "Sharing…", tone: "waiting", advice: learned, share: 1 };
  const advice = `${learned} It will be shared when the fleet is in reach again.`;
  return { badge: "Waiting", tone: "waiting", advice, share: 1 };
}

export function fleetName({ fleet_name: name }) {
  return name ? `The fleet calls it ${quoted(name)}.` : "";
}

/** What sharing a class that has too few views would mean, or nothing if that is not on offer. */
export function offer(progress, status) {
  const isShort = progress.sharing === "blended" && progress.needed > 0 && progress.held_views > 0;
  if (!isShort || !status.has_fleet || status.is_masked) return "";
  return (
    "You can share it as it is. That lets the fleet recognise this very thing, so do it only if " +
    "it is not personal or secret."
  );
}

export function openQuestion(name) {
  return (
    `Share each view of ${quoted(name)} by itself? That lets the fleet recognise the very things ` +
    "that you show it. No picture is sent."
  );
}

export function mergeQuestion(name, other) {
  return (
    `Make ${quoted(name)} part of ${quoted(other)}? ` +
    "The two become one class, with the stricter sharing."
  );
}

export function sharingSet({ sharing, shared: sharedImages }) {
  if (sharing === "open") return "Each view is shared by itself, but for those that were private.";
  if (sharing === "blended") return "Only averages of views are shared from now on.";
  const promise = "Nothing more of it is shared.";
  if (sharedImages === 0) return promise;
  return `${promise} The fleet keeps what it has of ${counted(sharedImages, "image")}, until you undo or remove them.`;
}

export function addition({ images, labels, time }) {
  const when = new Date(1000 * time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  const spread = labels.length > 1 ? ` of ${labels.length} classes` : "";
  return `${counted(images, "image")}${spread}, ${when}`;
}

/** What to ask before an addition is undone or moved, or nothing if no other image is affected. */
export function othersQuestion(item) {
  const sentences = [];
  if (item.labels.length > 1)
    sentences.push(`These are images of ${item.labels.map(quoted).join(", ")}, and all of them go.`);
  if (item.others_withdrawn > 0) {
    const others = counted(item.others_withdrawn, "other image");
    sentences.push(`${others} would leave the fleet too, being in the same averages.`);
  }
  if (item.other_views_withdrawn > 0) {
    const others = counted(item.other_views_withdrawn, "other view");
    sentences.push(`${others} would leave the fleet too, being in the same batches.`);
  }
  return sentences.length > 0 ? `${sentences.join(" ")} Go on?` : "";
}

export function withdrawing(items) {
  const lists = items.map(({ name, images }) => `${counted(images, "image")} of ${quoted(name)}`);
  return `Taken back here: ${lists.join(", ")}. The fleet keeps them until it is in reach again.`;
}

export function kept({ counts }) {
  const total = counts.held + counts.local;
  if (total === 0) return "Your pictures.";
  return `Your pictures, and all that was learned from ${counted(total, "image")}.`;
}

function hasOpenClass({ status, classes }) {
  return !status.is_masked && [...classes.values()].some(({ sharing }) => sharing === "open");
}

export function shared(state) {
  const images = state.status.counts.shared;
  if (images === 0) return "Nothing so far.";
  const form = hasOpenClass(state) ? "Numbers that describe" : "Averages over";
  return `${form} ${counted(images, "image")}.`;
}

export function sharedNote(state) {
  const { has_fleet: hasFleet, is_masked: isMasked, floor } = state.status;
  if (!hasFleet)
    return "If it joins a fleet later, it shares all that is not marked to be kept here.";
  if (isMasked)
    return (
      "The fleet gets class names, counts, and masked sums. It can read them only added to those " +
      "of other devices. Frames that look alike are one view."
    );
  const single = hasOpenClass(state) ? "It gets single views of the classes set to that. " : "";
  return (
    `The fleet gets class names, counts, and averages over groups of ${floor} or more views. ` +
    `${single}Frames that look alike are one view.`
  );
}

/** What became of images that were moved or taken back. */
export function changed(result, outcome) {
  let done = `${counted(result.changed, "image")} ${outcome}.`;
  if (result.other_views_withdrawn > 0)
    done += ` ${counted(result.other_views_withdrawn, "other view")} in the same batches left the fleet.`;
  if (result.others_withdrawn === 0) return done;
  const others = counted(result.others_withdrawn, "other image");
  return `${done} ${others} left the fleet too, being in the same averages. This device keeps those.`;
}

/** Why a photo or a frame was not learned. */
export function failure(error, image) {
  const subject = image.name ? quoted(image.name) : "This frame";
  if (error.code === "too_large") return `${subject} is too large. ${error.message}`;
  // The device does not know the image's name, and ends with advice for programs.
  return error.message
    .replace(/^(Image \d+|the image)/i, () => subject)
    .replace(/ To [a-z]+ it, use `\w+`\.$/, "");
}

/** What is worth saying after a recording or a drop, which is nothing if all went well. */
export function taught({ duplicates, doubts, notLearned, cause }) {
  const sentences = [];
  if (notLearned > 0) sentences.push(`${counted(notLearned, "image")} not learned. ${cause}`);
  if (duplicates > 0) sentences.push(`${counted(duplicates, "image")} had been learned already.`);
  if (doubts.length > 0) {
    const other = quoted(doubts[0].looks_like);
    sentences.push(
      `${counted(doubts.length, "image")} looked more like ${other}. If so, move or undo them.`,
    );
  }
  return sentences.join(" ");
}
