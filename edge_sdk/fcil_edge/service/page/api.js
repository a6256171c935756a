// Calls to the device's HTTP API, with the token that this tab was given.

const TOKEN_KEY = "fcil-token";
const POLL_TIMEOUT_MS = 5000;
const SYNC_SECONDS = 10;

/** `code` is the API's own, "unreachable" if nothing answered, or "proxy" if something else did. */
export class ApiError extends Error {
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

/** `secret` is the token, or the code of a link that works once. */
export async function signIn(secret) {
  const { token } = await call("sign-in", { method: "POST" }, secret.trim());
  sessionStorage.setItem(TOKEN_KEY, token);
}

async function call(path, request, token = sessionStorage.getItem(TOKEN_KEY) ?? "") {
  // A header cannot hold every character that someone might paste.
  const headers = { Authorization: `Bearer ${encodeURIComponent(token)}` };
  let reply, text;
  try {
    reply = await fetch(`v1/${path}`, { headers, ...request });
    text = await reply.text();
  } catch {
    throw new ApiError("unreachable", "The device does not answer.");
  }
  if (!reply.headers.get("Content-Type")?.startsWith("application/json")) throw fromProxy(reply);
  const content = JSON.parse(text);
  if (!reply.ok) throw new ApiError(content.error, content.result?.failed[0] ?? content.message);
  return content;
}

function fromProxy({ status, statusText }) {
  const answer = `${status} ${statusText}`.trim();
  const message = `A proxy answered in the device's place: ${answer}.`;
  return new ApiError(status === 413 ? "too_large" : "proxy", message);
}

function get(path) {
  return call(path, { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });
}

/** Options that are null are left out. */
function post(path, options, image) {
  const given = Object.entries(options).filter(([, value]) => value !== null);
  return call(`${path}?${new URLSearchParams(given)}`, { method: "POST", body: image });
}

export const status = () => get("status");
export const progress = () => get("progress?own_labels=true");
export const additions = () => get("additions");
export const sync = () => post("sync", { timeout: SYNC_SECONDS });
export const predict = async (image, top) => post("predict", { top }, await bytesOf(image));
export const learn = async (image, options) => post("learn", options, await bytesOf(image));
export const addClass = (label) => post("add-class", { label });
export const setSharing = (label, sharing) => post("set-sharing", { label, sharing });
export const renameClass = (label, name) => post("rename-class", { label, new_label: name });
export const removeClass = (label) => post("unlearn-class", { label, keep_sharing: false });
export const undo = (addition) => post("undo", { addition });
export const relabel = (addition, label) => post("relabel", { addition, label });

/** `fetch` would report a file that cannot be read as it does a device that is away. */
async function bytesOf(image) {
  try {
    return await image.arrayBuffer();
  } catch {
    throw new ApiError("bad_image", "The image cannot be read. Its file may have been moved.");
  }
}
