// Counting back through a history that can only be read forwards, and whose sequence jumps after a loss.

/** `next(cursor)` is the sequence of the first event after the cursor, or Infinity. */
export async function cursorBefore(last, events, next) {
  const cursor = Math.max(last - events, 0);
  const first = cursor && (await next(cursor));
  if (first <= cursor + 1) return cursor;
  const found = Math.max(last - first + 1, 0);
  return cursorBefore(await latestUpTo(cursor, next), events - found, next);
}

async function latestUpTo(limit, next) {
  let [low, high] = [0, limit];
  while (low < high) {
    const middle = Math.floor((low + high) / 2);
    const found = await next(middle);
    if (found <= high) low = found;
    else high = middle;
  }
  return low;
}
