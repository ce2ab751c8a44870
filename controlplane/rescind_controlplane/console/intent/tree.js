// Scopes, and the tasks in them, a page at a time. A scope or a task can be opened to see just what it has.

import { parameter } from "../address.js";
import { stop } from "../dialogs/stop.js";
import { h, text } from "../dom.js";
import { count, number } from "../format.js";
import { icon } from "../icons.js";
import { fenceName, rewordCancelled, TASKS } from "../labels.js";
import { badge, button, card, code, empty, loading, muted } from "../parts.js";
import { may } from "../session.js";
import { covers, scopeName } from "./scopes.js";
import { named } from "./writes.js";

const ROWS = 25;

const above = (scope) => scope.split("/").slice(0, -1).join("/");

/** @param {Page} page @param {IntentModel} model */
export function tree(page, model) {
  const [inScope, ofTask] = ["scope", "parent"].map((name) => parameter(name, model.refresh));
  const narrowedTo = () => ({ scope: inScope.read()[0], parent: ofTask.read()[0] });
  /** @type {Json | null} */
  let listed = null;

  async function read(cursor) {
    const filter = narrowedTo();
    const [tasks, counts] = await Promise.all([
      model.get("/tasks", { ...filter, limit: ROWS, cursor }),
      model.get("/task-counts", { scope: filter.scope }),
    ]);
    listed = { cursor: tasks.cursor, counts };
    model.tasks = tasks.items;
  }

  const pager = model.paged("tasks", read, [inScope, ofTask]);

  const narrow = (to) => () => {
    const [first, second] =
      to.parent || (!to.scope && narrowedTo().parent) ? [ofTask, inScope] : [inScope, ofTask];
    first.write([to.parent ?? to.scope].filter(Boolean), true);
    second.write([], false);
    pager.reset();
    model.refresh();
  };
  const line = (...content) => h("div.node", { "data-row": true, tabindex: -1 }, content);

  /** A task that was stopped, replaced or failed may have changed the world first. */
  function wrote(state, attempts) {
    const own = model.progress?.writes.filter((op) => attempts.some(({ run }) => run === op.run)) ?? [];
    return state !== "succeeded" && own.length > 0 && h("div.wrote", named(own));
  }

  function branches() {
    const filter = narrowedTo();
    const scopes = Map.groupBy([...model.scopes()].sort(), above);
    const byId = new Map(model.tasks.map((task) => [task.id, task]));
    const nested = (task) => byId.has(task.parent);
    const children = Map.groupBy([...byId.values()].filter(nested), (task) => task.parent);
    const known = new Set([...scopes.values()].flat());
    const roots = [...byId.values()].filter((task) => !nested(task));
    const tasks = Map.groupBy(roots, ({ scope }) => (known.has(scope) ? scope : ""));

    const taskNode = ({ id, name, state, scope, error, waiting_for, attempts }, within) =>
      h(
        "li",
        { key: `task ${id}` },
        line(
          button(text(name), narrow({ parent: id }), {
            kind: "link",
            key: "open",
            title: "Show its children",
          }),
          h(
            "span.muted.clamp",
            code(id),
            scope !== within && [" in ", code(scope)],
            attempts.length > 1 && ` · attempt ${attempts.at(-1).number}`,
            (error || waiting_for) && [
              " · ",
              text(state === "failed" ? error : rewordCancelled(waiting_for || error)),
            ],
          ),
          badge(TASKS, state === "cancelled" && !attempts.length ? "dropped" : state),
        ),
        wrote(state, attempts),
        children.has(id) &&
          h(
            "ul",
            children.get(id)?.map((child) => taskNode(child, scope)),
          ),
      );

    function scopeNode(scope) {
      const hold = model.loaded.holds.find((it) => it.scope === scope);
      const covered = model.loaded.holds.some((it) => it.kind === "cancelled" && covers(it.scope, scope));
      const spawned = [...children.values()].flat().filter((task) => task.scope === scope).length;
      const notes = [
        hold && `${fenceName(hold.kind)} in force`,
        hold?.scope_unused && "nothing matched",
        spawned && count(spawned, "child task"),
      ];
      const stopper = { kind: "quiet", "aria-label": `Stop scope ${scope}` };
      const head = line(
        icon("folder"),
        button(scopeName(scope.split("/").at(-1)), narrow({ scope }), { kind: "link", key: "open" }),
        h("span.muted.clamp", notes.filter(Boolean).join(" · ")),
        may("cancel") &&
          !covered &&
          !model.erased &&
          button("Stop…", () => stop(page, model, "cancel", scope), stopper),
      );
      return h("li", { key: `scope ${scope}` }, head, h("ul", within(scope)));
    }

    const within = (scope) => [
      ...(tasks.get(scope) ?? []).map((task) => taskNode(task, scope)),
      ...(filter.parent ? [] : (scopes.get(scope) ?? []).map(scopeNode)),
    ];
    if (filter.parent) return roots.map((task) => taskNode(task, ""));
    return filter.scope ? [scopeNode(filter.scope)] : within("");
  }

  return () => {
    if (!listed) return card("Scopes and tasks", null, loading());
    const nodes = branches();
    const filter = narrowedTo();
    const narrowed = filter.parent ?? filter.scope;
    const pageButtons = pager.view(listed.cursor);
    const tally = Object.entries(listed.counts).map(([state, n]) => `${number(n)} ${state}`);
    const where = narrowed && h("span", filter.parent ? "Children of " : "Within ", code(narrowed), " ");
    return card(
      "Scopes and tasks",
      muted(tally.join(" · ")),
      model.progress?.write_count > model.progress?.writes.length &&
        model.tasks.length > 0 &&
        h("p.body.muted", "A task may have written more than is shown here. “Writes so far” has it all."),
      nodes.length
        ? h("ul.tree", nodes)
        : empty(narrowed ? "It has no children." : "No scopes or tasks yet."),
      (narrowed || pageButtons) &&
        h("footer", narrowed && h("span", where, button("Show all", narrow({}))), pageButtons),
    );
  };
}
