// Types that the JSDoc comments share. Only the type check reads this file.

/** A JSON object from the control plane. The OpenAPI document describes its fields. */
// biome-ignore lint/suspicious/noExplicitAny: the fields are declared on the server, and not again here.
type Json = Record<string, any>;

type Page = import("./page.js").Page;
type IntentModel = import("./intent/model.js").IntentModel;

/** Why a control cannot be used. `true` disables it without giving a reason. */
type Off = string | boolean | null;

/** The options of `fetch`, and those that api.js adds. */
type ApiOptions = RequestInit & { query?: object; token?: string | null; timeout?: number };

/** What `getAll` in api.js has read of a listing. */
type Listing = { items: Json[]; cursor?: string | null; pages: number; damaged: string[] };
