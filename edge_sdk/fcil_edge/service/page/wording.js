// What the page says about the device's state.

const LEFT_OUT = {
  removed: "the operator removed the class",
  dropped: "the operator dropped them",
  disputed: "other devices know them by another name",
  harmful: "they made its predictions worse",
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

/** A class's badge, tone, advice and share of the bar. `progress` is undefined for a new class. */
export function classState(progress, status, isPrivate) {
  if (!progress) {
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
    const advice = `${learned} The fleet has learned from ${counted(progress.shared_views, "view")}.`;
    return { badge: "Shared", tone: "good", advice, share: 1 };
  }
  if (!status.has_fleet || (isPrivate && progress.held_views === 0)) {
    const advice = `${learned} Only this device knows it.`;
    return { badge: "On this device", tone: "muted", advice, share: 1 };
  }
  if (progress.needed > 0) {
    const needed = counted(progress.needed, "more view");
    const advice = `${learned} Needs ${needed} to be shared: show another side, or change the background.`;
    return {
      badge: "On this device",
      tone: "waiting",
      advice,
      share: 1 - progress.needed / status.floor,
    };
  }
  if (status.online) return { badge: "Sharing…", tone: "waiting", advice: learned, share: 1 };
  const advice = `${learned} It will be shared when the fleet is in reach again.`;
  return { badge: "Waiting", tone: "waiting", advice, share: 1 };
}

export function kept({ counts }) {
  const total = counts.held + counts.local;
  if (total === 0) return "Your pictures.";
  return `Your pictures, and all that was learned from ${counted(total, "image")}.`;
}

export function shared({ counts }) {
  return counts.shared === 0
    ? "Nothing so far."
    : `Averages over ${counted(counts.shared, "image")}.`;
}

export function sharedNote({ has_fleet: hasFleet, is_masked: isMasked, floor }) {
  if (!hasFleet)
    return "If it joins a fleet later, it shares all that is not marked to be kept here.";
  if (isMasked)
    return (
      "The fleet gets class names, counts, and masked sums. It can read them only added to those " +
      "of other devices. Frames that look alike are one view."
    );
  return (
    `The fleet gets class names, counts, and averages over groups of ${floor} or more views. ` +
    "Frames that look alike are one view."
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
  if (error.code === "too_large") return `${subject} is too large.`;
  // The device counts a request's images, and ends with advice for programs.
  return error.message
    .replace(/^Image \d+/, () => subject)
    .replace(/ To [a-z]+ it, use `\w+`\.$/, "");
}

/** What is worth saying after a recording or a drop, which is nothing if all went well. */
export function taught({ duplicates, doubts, failures }) {
  const sentences = [];
  if (failures.length > 0)
    sentences.push(`${counted(failures.length, "image")} not learned. ${failures[0]}`);
  if (duplicates > 0) sentences.push(`${counted(duplicates, "image")} had been learned already.`);
  if (doubts.length > 0) {
    const other = quoted(doubts[0].looks_like);
    sentences.push(
      `${counted(doubts.length, "image")} looked more like ${other}. If so, move or undo them.`,
    );
  }
  return sentences.join(" ");
}
