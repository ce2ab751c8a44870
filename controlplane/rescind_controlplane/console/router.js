// Addresses are in the fragment: #/intents/ID, with the id percent-encoded.

export const links = {
  fleet(filters = {}) {
    const query = String(new URLSearchParams(Object.entries(filters).filter(([, value]) => value)));
    return query ? `#/?${query}` : "#/";
  },
  inbox: "#/inbox",
  operations: "#/operations",
  groups: "#/groups",
  tenant: "#/tenant",
  intent: (id) => `#/intents/${encodeURIComponent(id)}`,
  group: (name) => `#/groups/${encodeURIComponent(name)}`,
};

/** `section` is null for an address that cannot be read. */
export function route() {
  const [, section = null, name, query] =
    location.hash.match(/^#?\/?([^/?]*)(?:\/([^?]+))?(?:\?(.*))?$/) ?? [];
  try {
    return { section, name: name && decodeURIComponent(name), query: new URLSearchParams(query) };
  } catch {
    return { section: null };
  }
}
