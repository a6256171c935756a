// Signing in, and keeping the page in step with the device.

import * as api from "./api.js";
import { ClassList } from "./class-list.js";
import { byId, setText, sleep } from "./dom.js";
import { LiveView } from "./live-view.js";
import * as wording from "./wording.js";

const REFRESH_MS = 700;
const SYNC_RESULT_MS = 4000;

const main = document.querySelector("main");
const signIn = byId("sign-in");
const live = new LiveView();
const classes = new ClassList(live.camera, refresh);
let lastRefresh = Promise.resolve();
let nextRefresh = null;
let shown = null;

/** Resolves once the page shows a state that was read after this call. One is read at a time. */
function refresh() {
  nextRefresh ??= lastRefresh.then(() => {
    nextRefresh = null;
    return readDevice();
  });
  lastRefresh = nextRefresh;
  return nextRefresh;
}

async function readDevice() {
  try {
    showDevice(await readState());
  } catch (error) {
    if (!(error instanceof api.ApiError)) reportError(error);
    else if (error.code === "bad_token") askForToken();
    else setText(byId("connection"), `${error.message} Trying again…`, "bad");
  }
}

/** All that the page shows. `taught` has the keys of the labels here, and of their fleet's names. */
async function readState() {
  const [status, progress] = await Promise.all([api.status(), api.progress()]);
  const classes = new Map(Object.entries(progress.classes));
  const names = [...classes].flatMap(([name, own]) => [name, own.fleet_name]);
  const taught = new Set(names.map(wording.classKey));
  // The list of additions is long, and changes only when the progress does.
  const summary = JSON.stringify(progress);
  const { additions } = summary === shown?.summary ? shown : await api.additions();
  return { status, classes, taught, summary, additions };
}

function showDevice(state) {
  const { status } = state;
  shown = state;
  const connection = wording.connection(status);
  document.title = `${status.name || "Teach this device"} · fcil`;
  setText(byId("device-name"), status.name);
  setText(byId("connection"), connection.text, connection.tone);
  setText(byId("kept"), wording.kept(status));
  setText(byId("shared"), wording.shared(state));
  setText(byId("shared-note"), wording.sharedNote(state));
  byId("sync").hidden = !status.has_fleet;
  setText(byId("obstacle"), wording.obstacle(status));
  byId("obstacle").hidden = status.has_extractor;
  classes.update(state);
  live.update(state);
  if (main.hidden) {
    main.hidden = false;
    signIn.hidden = true;
    live.camera.start();
    byId("class-name").focus({ preventScroll: true });
    // A tab that was closed during a drop has left the device waiting for the rest of it.
    if (status.online && status.counts.held > 0) api.sync().catch(() => {});
  }
}

function askForToken() {
  live.camera.stop();
  main.hidden = byId("sync").hidden = true;
  signIn.hidden = false;
  setText(byId("connection"), "Needs its token", "muted");
  signIn.querySelector("input").focus();
}

async function signInWith(secret, refusal) {
  let problem = "";
  try {
    await api.signIn(secret);
  } catch (error) {
    problem = error.code === "bad_token" ? refusal : error.message;
  }
  setText(signIn.querySelector("[role=alert]"), problem);
}

async function followLink() {
  const code = location.hash.slice(1);
  history.replaceState(null, "", location.pathname);
  if (code) await signInWith(code, "That link has been used, has expired, or is not this device's.");
  await refresh();
}

/** What it says stays for a few seconds, or for as long as the device is offline. */
async function syncNow() {
  const result = byId("sync-result");
  byId("sync").disabled = true;
  setText(result, "Syncing…", "muted");
  try {
    await api.sync();
    setText(result, "Up to date with the fleet.", "good");
  } catch (error) {
    setText(result, error.message, "bad");
  }
  byId("sync").disabled = false;
  const said = result.textContent;
  await sleep(SYNC_RESULT_MS);
  while (result.dataset.tone === "bad" && !shown.status.online) await sleep(REFRESH_MS);
  if (result.textContent === said) setText(result, "");
}

signIn.addEventListener("submit", async (event) => {
  event.preventDefault();
  await signInWith(signIn.querySelector("input").value, "That token is not this device's.");
  signIn.reset();
  refresh();
});
byId("sync").addEventListener("click", syncNow);
addEventListener("hashchange", followLink);
// A photo that is dropped beside its target must not replace the page.
for (const type of ["dragover", "drop"]) addEventListener(type, (event) => event.preventDefault());

await followLink();
live.keepPredicting();
for (;;) {
  await sleep(REFRESH_MS);
  if (!document.hidden && signIn.hidden) await refresh();
}
