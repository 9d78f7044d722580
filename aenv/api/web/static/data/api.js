// Calls the node's API with the key. The key goes only in a header, and only to this origin.

const READ_TIMEOUT = 30_000;

class ApiError extends Error {
  constructor(status, details) {
    super(details.message);
    Object.assign(this, { status, details });
  }

  get isTemporary() {
    return [0, 502, 503, 504].includes(this.status);
  }
}

let credentials = { key: "", onRefused() {} };

export function useKey(key, onRefused) {
  credentials = { key, onRefused };
}

/** A tag for templates that escapes each value as one segment of a path. */
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

/** Returns the `Response` if it is a success, and throws an `ApiError` if not. */
export async function request(method, target, { query = {}, body, signal } = {}) {
  const { key, onRefused } = credentials;
  const given = Object.entries(query).filter(([, value]) => (value ?? "") !== "");
  const response = await fetch(given.length ? `${target}?${new URLSearchParams(given)}` : target, {
    method,
    headers: { "X-API-Key": key, ...(body && { "Content-Type": "application/json" }) },
    body: body && JSON.stringify(body),
    signal,
    cache: "no-store",
    credentials: "omit",
    mode: "same-origin",
    redirect: "error",
  }).catch(() => {
    throw new ApiError(0, { message: "The node does not answer." });
  });
  if (response.ok) return response;
  const fallback = { message: `The node answered ${response.status}.` };
  const error = new ApiError(response.status, await response.json().catch(() => fallback));
  if (error.status === 401 && key === credentials.key) onRefused();
  throw error;
}

/** For what a node answers at once. One that hangs then counts as one that does not answer. */
function read(target, query, signal) {
  const signals = [signal, AbortSignal.timeout(READ_TIMEOUT)].filter(Boolean);
  return request("GET", target, { query, signal: AbortSignal.any(signals) });
}

export const get = async (target, query, signal) => (await read(target, query, signal)).json();

/** Turns a 404 into null. */
export const orMissing = (reply) =>
  reply.catch((error) => (error.status === 404 ? null : Promise.reject(error)));

/** One page of a list, the token of the next, and the nodes that are missing from it. */
export async function getPage(target, query, signal) {
  const response = await read(target, query, signal);
  return {
    items: await response.json(),
    nextToken: response.headers.get("X-Next-Token"),
    unreachable: response.headers.get("X-Unreachable-Nodes")?.split(",") ?? [],
  };
}

/** Reads at most about `most` characters of a reply, which a guest may have made huge. */
export async function getText(target, query, most, signal) {
  const response = await request("GET", target, { query, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let text = "";
  while (text.length <= most) {
    const { value, done } = await reader.read();
    if (done) return { text, isCut: false };
    text += value;
  }
  await reader.cancel();
  return { text: text.slice(0, most), isCut: true };
}
