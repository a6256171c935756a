// A device's files. A write is whole and on disk before it returns, and only the owner can read it.

import fs from "node:fs";
import net from "node:net";
import path from "node:path";

import { decode, encode } from "@msgpack/msgpack";

const NAME_PREFIXES = { linux: "\0", android: "\0", win32: "\\\\.\\pipe\\" };
const O_EXLOCK = 0x20; // Of macOS and the BSDs.

/** The stored value, or null if there is none. */
export function read(folder, name) {
  const file = path.join(folder, `${name}.msgpack`);
  return fs.existsSync(file) ? decode(fs.readFileSync(file)) : null;
}

export function write(folder, name, value) {
  const file = path.join(folder, `${name}.msgpack`);
  fs.writeFileSync(`${file}.new`, encode(value), { mode: 0o600, flush: true });
  fs.renameSync(`${file}.new`, file);
  if (process.platform !== "win32") {
    const descriptor = fs.openSync(folder, "r");
    fs.fsyncSync(descriptor);
    fs.closeSync(descriptor);
  }
}

/**
 * Makes the folder if need be, and reserves it: two writers could put one vector in two groups.
 * The operating system holds the reservation, and ends it with the process, however that stops.
 * @returns {() => void} Releases it.
 */
export function lock(folder) {
  fs.mkdirSync(folder, { recursive: true, mode: 0o700 });
  const release = process.platform in NAME_PREFIXES ? holdName(folder) : holdFile(folder);
  if (!release) throw new Error(`${folder} is in use by another device.`);
  return release;
}

/** Node has no file locks on Linux. A socket's name, like a pipe's on Windows, has one owner. */
function holdName(folder) {
  const { dev, ino } = fs.statSync(folder, { bigint: true });
  const server = net.createServer((socket) => socket.destroy());
  server.on("error", () => {}); // `listening` has told of it by then.
  server.listen({ path: `${NAME_PREFIXES[process.platform]}fcil-${dev}-${ino}`, exclusive: true });
  server.unref();
  return server.listening ? () => server.close() : null;
}

function holdFile(folder) {
  const { O_CREAT, O_NONBLOCK } = fs.constants;
  let descriptor;
  try {
    descriptor = fs.openSync(path.join(folder, "lock"), O_CREAT | O_NONBLOCK | O_EXLOCK, 0o600);
  } catch (error) {
    if (error.code === "EAGAIN") return null;
    throw error;
  }
  return () => {
    if (descriptor !== null) fs.closeSync(descriptor);
    descriptor = null;
  };
}
