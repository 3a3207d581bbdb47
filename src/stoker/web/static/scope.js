// Which runs the view is about, which of them are selected, and their colours.
import { columnOf } from "./runs/columns.js";
import { filterOf } from "./runs/filter.js";
import { cell } from "./format.js";
import { set } from "./view.js";

export const MAX_SELECTED = 200;
const SELECTED_AT_FIRST = 10;
const PALETTE = ["#3b7dd8", "#e8710a", "#2ca05a", "#d6336c", "#8a63d2", "#12a4b4", "#b8930b", "#a1674a", "#e064c4", "#748094"];

export const nthColour = (index) => PALETTE[index] ?? `hsl(${Math.round(index * 137.5) % 360} 60% 52%)`;

// A run keeps its colour as others come and go, unless a selected one has taken it.
function coloursOf(inScope, selected) {
  const age = new Map(inScope.map((run, index) => [run.key, inScope.length - 1 - index]));
  const colours = new Map(), taken = new Set();
  selected.toReversed().forEach((run, position) => {
    const tries = PALETTE.map((_, shift) => (age.get(run.key) + shift) % PALETTE.length);
    const index = tries.find((one) => !taken.has(one)) ?? position;
    taken.add(index);
    colours.set(run.key, nthColour(index));
  });
  return colours;
}

export function groupsOf(runs, by) {
  const groups = new Map(), column = columnOf(by);
  for (const run of runs) {
    const name = cell(column.value(run)) || "none";
    groups.get(name)?.push(run) ?? groups.set(name, [run]);
  }
  return groups;
}

// `shown` is the key of the run that a tab shows for want of a choice. A new run must not take its place under the reader.
export function scopeOf(runs, view, shown) {
  const [project, group, only] = ["project", "group", "run"].map((name) => view.get(name));
  const around = runs.filter((run) => (!project || run.project === project) && (!group || run.group === group));
  const inScope = only ? runs.filter((run) => run.key === only) : around;
  const listed = only ? inScope : inScope.filter(filterOf(view.get("q") ?? ""));
  const focus = only || view.get("focus"), named = new Set(view.getAll("sel"));
  const selected = (only || !named.size ? listed.slice(0, SELECTED_AT_FIRST) : listed.filter((run) => named.has(run.key))).slice(0, MAX_SELECTED);
  const chosen = new Set(selected.map((run) => run.key));
  return {
    runs, inScope, listed, selected, chosen,
    by: view.get("by"),
    colours: coloursOf(only ? inScope : around, selected),
    focused: focus ? inScope.find((run) => run.key === focus) : listed.find((run) => run.key === shown) ?? selected[0] ?? listed[0],
    select(some, on) {
      const keys = new Set(named.size ? named : chosen);
      some.forEach((run) => (on ? keys.size < MAX_SELECTED && keys.add(run.key) : keys.delete(run.key)));
      keys.delete("");
      set({ sel: keys.size ? [...keys] : [""] });
    },
  };
}

// The properties of a checkbox that stands for several runs.
export function checkboxOf(scope, runs) {
  const count = runs.filter((run) => scope.chosen.has(run.key)).length;
  const all = count > 0 && (count === runs.length || count === MAX_SELECTED);
  return { type: "checkbox", checked: all, indeterminate: count > 0 && !all, onChange: () => scope.select(runs, !all) };
}
