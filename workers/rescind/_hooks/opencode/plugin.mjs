// Runs inside opencode, and passes each tool call to the session that `rescind hooks exec` holds.
// It pairs a call with its ending. What an ending means is decided in protocol.py.

import { randomUUID } from "node:crypto";
import { connect } from "node:net";

/** Fails unless a whole reply comes in time. */
async function exchange(path, seconds, event) {
  const request = Buffer.from(JSON.stringify(event));
  const socket = connect(path);
  const timer = setTimeout(() => socket.destroy(new Error("it took too long")), seconds * 1000);
  try {
    socket.write(Buffer.concat([Buffer.from(`${request.length}\n`), request]));
    const parts = [];
    for await (const part of socket) parts.push(part);
    if (parts.length === 0) throw new Error("it hung up");
    return JSON.parse(Buffer.concat(parts).toString());
  } finally {
    clearTimeout(timer);
    socket.destroy();
  }
}

export async function Rescind(_, { socket, seconds, lock }) {
  const ask = (event) => exchange(socket, seconds, event);
  const open = new Set();
  const reports = new Set();

  // A report that is lost leaves its call unknown, and must not hide the tool's result from the model.
  function report(call, ending) {
    open.delete(call);
    const sent = ask({ id: call.id, agent: call.agent, tool: call.tool, ...ending })
      .catch(() => {})
      .finally(() => reports.delete(sent));
    reports.add(sent);
    return sent;
  }

  const named = (agent, callID) => [...open].filter((it) => it.agent === agent && it.callID === callID);

  // No hook follows a tool that throws, but its part of the message says so. Model servers reuse call ids,
  // so a part that ended before a call began is not about it.
  function reportFailure({ type, sessionID, callID, state }) {
    if (type !== "tool" || state.status !== "error") return;
    const calls = named(sessionID, callID).filter((it) => it.began < state.time.end);
    const interrupted = state.metadata?.interrupted === true;
    if (!interrupted && calls.length > 1) return;
    for (const call of calls) report(call, { event: "error", error: String(state.error), interrupted });
  }

  return {
    async config(config) {
      delete config.permission?.[lock];
      // For the plugin that `rescind hooks install` puts in a project.
      globalThis[Symbol.for("rescind.fenced")] = true;
    },

    // opencode does not run the tool if this throws, and gives the model the message.
    async "tool.execute.before"({ tool, sessionID: agent, callID }, { args }) {
      const call = { id: randomUUID(), agent, tool, callID, args, began: Date.now() };
      open.add(call);
      const reply = await ask({ event: "before", id: call.id, agent, tool, arguments: args ?? {} }).catch(
        (error) => ({ refusal: `Rescind did not answer (${error.message}), so this call was not run.` }),
      );
      if (reply?.run !== true) throw new Error(reply?.refusal ?? "Rescind failed, so this call was not run.");
      // After an interrupt, opencode would still run a call that had been waiting here.
      if (!open.has(call)) {
        await report(call, { event: "withdrawn" });
        throw new Error("This call was interrupted before it started, and was not run.");
      }
      if (!reply.recorded) open.delete(call);
    },

    async "tool.execute.after"({ sessionID, callID, args }, result) {
      const calls = named(sessionID, callID);
      const call = calls.length === 1 ? calls[0] : calls.find((it) => it.args === args);
      if (call)
        await report(call, { event: "after", exit: result?.metadata?.exit, content: result?.content });
    },

    async event({ event }) {
      if (event.type === "message.part.updated") reportFailure(event.properties.part);
    },

    // opencode waits for this before each request to a model, whereas events may come late.
    async "experimental.chat.messages.transform"(_, { messages }) {
      const agent = messages[0]?.info.sessionID;
      if (!agent) return;
      messages.findLast((it) => it.info.role === "assistant")?.parts.forEach(reportFailure);
      for (const call of open) if (call.agent === agent) open.delete(call);
      await Promise.all(reports);
      await ask({ event: "between", agent }).catch(() => {});
    },

    async dispose() {
      await Promise.all(reports);
    },
  };
}
