const ENDINGS = {
  stopped: "Stopped.",
  interrupted: "Interrupted by your next message.",
  busy: "Not sent, because an answer is under way.",
  duplicate: "This message had been sent already.",
  refused: "The message was refused.",
  failed: "Something went wrong.",
  lease_lost: "The server lost touch, and stopped.",
  unavailable: "The service is unavailable.",
};

const log = /** @type {HTMLElement} */ (document.getElementById("log"));
const input = /** @type {HTMLInputElement} */ (document.getElementById("text"));
const stopButton = /** @type {HTMLButtonElement} */ (document.getElementById("stop"));
const chat = `chats/${crypto.randomUUID()}`;
/** The answer that Stop is for. @type {{id: string, note: HTMLElement} | null} */
let current = null;

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function bubble(speaker, className = "") {
  const article = add(log, "article", "", className);
  add(article, "h2", speaker);
  return article;
}

async function post(path, body = {}) {
  const headers = { "Content-Type": "application/json" };
  const response = await fetch(`${chat}/${path}`, { method: "POST", headers, body: JSON.stringify(body) });
  if (!response.ok) throw new Error(`the server answered ${response.status}`);
  return response;
}

/** Each event of a turn is one `data:` line of JSON. */
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop() ?? "";
    for (const line of lines) if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
  }
}

/** A `text` of null goes on with the message `id`. */
async function send(id, text) {
  log.querySelector("button")?.remove();
  const article = bubble("Assistant");
  const words = add(article, "p");
  const note = add(article, "p", "", "note");
  const mine = { id, note };
  let [end, calledTool] = [/** @type {any} */ (null), false];
  current = mine;
  stopButton.disabled = false;
  try {
    for await (const event of events(await post(id, { text }))) {
      if (event.type === "end") end = event;
      if (event.item?.words) words.append(event.item.words);
      if (event.item?.tool) {
        calledTool = true;
        note.textContent = `Waiting for a reviewer, and then for the bank: ${event.item.tool}.`;
      }
      // A screen reader gets the words in one piece, and is told at once of a wait for a reviewer.
      words.ariaBusy = String(Boolean(event.item?.words));
      log.scrollTop = log.scrollHeight;
    }
  } catch (error) {
    console.warn(error);
  }
  words.ariaBusy = "false";
  if (!end) note.textContent = "The connection was lost. It is not known what had been done.";
  else if (end.reason !== "finished") note.textContent = `${ENDINGS[end.reason]} ${end.summary}`;
  else note.textContent = calledTool ? end.summary : "";
  if (current !== mine) return;

  current = null;
  if (document.activeElement === stopButton) input.focus();
  stopButton.disabled = true;
  if (end?.reason === "finished" && calledTool && end.actions?.length === 0) {
    add(article, "button", "Go on, once it is approved").addEventListener("click", () => {
      input.focus();
      send(id, null);
    });
  }
  log.scrollTop = log.scrollHeight;
}

input.form?.addEventListener("submit", (event) => {
  event.preventDefault();
  add(bubble("You", "own"), "p", input.value);
  send(crypto.randomUUID(), input.value);
  input.value = "";
});

// The stream stays open, since its last event says what had been done.
stopButton.addEventListener("click", async () => {
  const stopped = current;
  if (!stopped) return;
  stopped.note.textContent = "Stopping…";
  try {
    await post(`${stopped.id}/stop`);
  } catch {
    if (current === stopped) stopped.note.textContent = "It may not have stopped. Press Stop again.";
  }
});
