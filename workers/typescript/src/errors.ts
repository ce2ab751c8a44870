import type { components } from "./schema.js";

export type Schemas = components["schemas"];

/** The base of every error that this package throws. */
export class RescindError extends Error {
  override name = "RescindError";
}

/** A value cannot be stored exactly, or an option makes no sense. Nothing was sent. */
export class Invalid extends RescindError {
  override name = "Invalid";
}

/** The control plane answered with an error. `code` is for programs. */
export class ApiError extends RescindError {
  override name = "ApiError";
  readonly code: string;

  constructor(readonly problem: Schemas["ProblemDetails"]) {
    super(problem.detail);
    this.code = problem.code;
  }
}

/** The gate refused this request, which changed nothing. `decision` says why, and what to do next. */
export class Refused extends ApiError {
  override name = "Refused";

  constructor(
    problem: Schemas["ProblemDetails"],
    readonly decision: Schemas["Decision"],
  ) {
    super(problem);
  }
}

/** The control plane did not answer in time. A change that was asked for may have been made. */
export class Unavailable extends RescindError {
  override name = "Unavailable";
}

/** The run may do no more work. `revocation` is null if nobody stopped it, as when it has lost its lease. */
export class Revoked extends RescindError {
  override name = "Revoked";

  constructor(
    message: string,
    readonly revocation: Schemas["Revocation"] | null = null,
    options?: ErrorOptions,
  ) {
    super(message, options);
  }
}

/** The effect was started, and may have taken effect. */
export class Ambiguous extends RescindError {
  override name = "Ambiguous";

  constructor(
    readonly key: string,
    detail: string,
    options?: ErrorOptions,
  ) {
    super(`the outcome of ${JSON.stringify(key)} is unknown: ${detail}`, options);
  }
}

/** Throw this from an effect or a tool, with proof that it changed nothing and never will. */
export class NotCommitted extends RescindError {
  override name = "NotCommitted";
}

/** The operation committed earlier, and its result could not be stored. */
export class ResultLost extends RescindError {
  override name = "ResultLost";
}

/** An error in words that fit in a report. */
export function describe(error: unknown): string {
  try {
    // Through a buffer, which replaces a surrogate that has been cut in half.
    return Buffer.from(String(error).slice(0, 1000)).toString();
  } catch {
    return "an error that cannot be printed";
  }
}
