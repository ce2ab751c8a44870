// Requests to the control plane. The token goes in a header and nowhere else.

const TIMEOUT = 20_000;

/** @type {{token: string | null, onRefused(): void}} */
export const credentials = { token: null, onRefused() {} };

export class ApiError extends Error {
  /** `status` is 0 when no answer came. */
  constructor(status, problem) {
    super(problem.detail);
    this.status = status;
    this.problem = problem;
  }
}

/** @param {unknown} error @param {number[]} statuses @returns {error is ApiError} */
export const hasStatus = (error, ...statuses) => error instanceof ApiError && statuses.includes(error.status);

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

// URL parsers drop the segments "." and "..", so the API takes them with a tab after.
const segment = (name) => encodeURIComponent(name) + (name === "." || name === ".." ? "%09" : "");

/** A template tag: path`/intents/${id}` encodes each value as one segment. */
export const path = (parts, ...names) => String.raw({ raw: parts }, ...names.map(segment));

/** Keeps the digits of an integer that a double would round: nobody should approve a rounded amount. */
export const parse = (json) =>
  JSON.parse(json, (_, value, context) => {
    const rounded = Math.abs(Number.isFinite(value) && value) > Number.MAX_SAFE_INTEGER;
    return rounded && context?.source ? JSON.rawJSON(context.source) : value;
  });

/** @param {string} where @param {ApiOptions} options */
export async function open(where, { query = {}, headers, token = credentials.token, ...options }) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  const url = `/v1${where}${given.length ? `?${new URLSearchParams(given)}` : ""}`;
  const all = { ...headers, Authorization: `Bearer ${token}` };
  const response = await fetch(url, { ...options, headers: all, credentials: "omit", cache: "no-store" });
  if (response.ok) return response;
  if (response.status === 401 && token === credentials.token) credentials.onRefused();
  // A proxy's error page is no problem document.
  const problem = await response.json().catch(() => null);
  throw new ApiError(response.status, { detail: `the answer was HTTP ${response.status}`, ...problem });
}

/** @param {string} where @param {ApiOptions} options */
async function request(where, { signal, timeout = TIMEOUT, ...options }) {
  const deadline = AbortSignal.timeout(timeout);
  try {
    const response = await open(where, {
      ...options,
      signal: AbortSignal.any([deadline, signal ?? deadline]),
    });
    return parse(await response.text());
  } catch (error) {
    if (error instanceof ApiError || signal?.aborted) throw error;
    const detail = `the control plane ${deadline.aborted ? "did not answer in time" : "cannot be reached"}`;
    throw new ApiError(0, { detail });
  }
}

/** @type {(where: string, query?: object, options?: ApiOptions) => Promise<Json>} */
export const get = (where, query, options) => request(where, { query, ...options });

/** @param {string} where @param {Json} body @param {ApiOptions & {key?: string, version?: number}} options */
export function post(where, body, { key, version, ...options } = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers["Idempotency-Key"] = key;
  if (version) headers["If-Match"] = `"${version}"`;
  return request(where, { method: "POST", body: JSON.stringify(body), headers, ...options });
}

/**
 * Up to `limit` items. A filtered page may be empty and still have a cursor, so this keeps following.
 * @param {string} where
 * @param {Json & {limit: number}} query
 * @param {ApiOptions & {onPage?: (soFar: {items: Json[], pages: number}) => void}} options
 * @returns {Promise<Listing>}
 */
export async function getAll(where, { limit, cursor, ...query }, { onPage, ...options } = {}) {
  const items = [];
  const damaged = [];
  let pages = 0;
  do {
    const page = await get(where, { ...query, cursor, limit: limit - items.length }, options);
    items.push(...page.items);
    damaged.push(...(page.damaged ?? []));
    cursor = page.cursor;
    pages += 1;
    onPage?.({ items, pages });
  } while (cursor && items.length < limit);
  return { items, cursor, pages, damaged };
}

/** For `.catch`: what does not exist is null, and any other failure is still one. */
export function nullIfMissing(error) {
  if (hasStatus(error, 404)) return null;
  throw error;
}
