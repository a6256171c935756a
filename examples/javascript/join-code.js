// Join codes, and the TLS settings that they pin.

import { createHash } from "node:crypto";
import { once } from "node:events";
import https from "node:https";
import { checkServerIdentity } from "node:tls";
import { crc32 } from "node:zlib";

import { decode } from "@msgpack/msgpack";

const PREFIX = "fcil1-";
const CHECKSUM_BYTES = 4;
const MAX_AUTHORITY_BYTES = 64 * 1024;
const SILENT_MILLISECONDS = 30_000;

/** @returns {{url: string, secret: Uint8Array, authority: Uint8Array, hostname: string}} */
export function parseJoinCode(text) {
  // It may have been pasted with quotes, line breaks or a `NAME=`.
  const code = new RegExp(`${PREFIX}[\\w-]+`).exec(text.replace(/\s/g, ""))?.[0] ?? "";
  const bytes = Buffer.from(code.slice(PREFIX.length), "base64url");
  const body = bytes.subarray(0, -CHECKSUM_BYTES);
  if (!code.startsWith(PREFIX) || !body.length || crc32(body) !== bytes.readUInt32BE(body.length)) {
    throw new Error("The join code is cut short or mistyped. Copy it from `aggregator invite`.");
  }
  const [url, secret, authority, hostname, , isMasked] = decode(body);
  if (isMasked) throw new Error("The join code is for a masked fleet, and this client cannot mask.");
  if (new URL(url).protocol !== "wss:") {
    throw new Error(`This client connects over TLS only, and the join code has ${url}.`);
  }
  return { url, secret, authority, hostname };
}

/** Options for `tls.connect` that accept the code's aggregator and no other. */
export async function tlsOptions({ url, authority, hostname }, signal) {
  const options = { rejectUnauthorized: true };
  if (hostname) {
    options.checkServerIdentity = (_, certificate) => checkServerIdentity(hostname, certificate);
  }
  if (authority.length) {
    options.ca = await downloadAuthority(url, authority, signal);
    options.allowPartialTrustChain = true;
  }
  return options;
}

async function downloadAuthority(url, sha256, signal) {
  const address = url.replace(/^wss:/, "https:").replace(/\/?$/, "/ca.pem");
  // The hash authenticates the file, and this request carries no secret.
  const request = https.get(address, { rejectUnauthorized: false, agent: false, signal });
  request.setTimeout(SILENT_MILLISECONDS, () => request.destroy(new Error("It does not answer.")));
  const [response] = await once(request, "response");
  let body = Buffer.alloc(0);
  for await (const chunk of response) {
    body = Buffer.concat([body, chunk]);
    if (body.length > MAX_AUTHORITY_BYTES) break;
  }
  if (!createHash("sha256").update(body).digest().equals(sha256)) {
    throw new Error(`${address} is not the certificate authority that the join code names.`);
  }
  return body;
}
