// What a run's row can show. A column's id is a field's name, `config.KEY` or `summary.KEY`.
import { cell, duration, numeric, runName, stamp } from "../format.js";

const verdictOf = (run) => run.verdict && (run.verdict.cause ?? run.verdict.warnings[0] ?? "");

const lossOf = (role) => (run) => numeric(own(run.summary, run.roles?.[role]));

const FIELDS = new Map(Object.entries({
  name: { label: "Name", value: runName },
  state: { label: "State", value: (run) => (run.error ? "damaged" : run.state) },
  verdict: { label: "Verdict", value: verdictOf },
  project: { label: "Project" },
  group: { label: "Group" },
  tags: { label: "Tags", value: (run) => run.tags.join(", ") },
  notes: { label: "Notes" },
  job_type: { label: "Job type" },
  created: { label: "Created", text: (seconds) => stamp(seconds).slice(0, 16) },
  duration_s: { label: "Duration", text: duration },
  step: { label: "Step" },
  train_loss: { label: "Training loss", value: lossOf("train_loss") },
  eval_loss: { label: "Evaluation loss", value: lossOf("eval_loss") },
  attempts: { label: "Attempts" },
  ranks: { label: "Ranks" },
}));
const USUAL_COLUMNS = 6; // of the config, and of the summary

export const own = (values, key) => (values && Object.hasOwn(values, key) ? values[key] : undefined);

export function columnOf(id) {
  if (FIELDS.has(id)) return { id, value: (run) => run[id], text: cell, ...FIELDS.get(id) };
  const [part] = id.split(".", 1), key = id.slice(part.length + 1);
  return { id, part, label: key, text: cell, value: (run) => numeric(own(own(run, part), key)) };
}

// The ids of a part's keys, and of those in which the runs differ. Names and ids always do, so they do not count.
export function keysOf(runs, part) {
  const first = new Map(), counts = new Map(), differing = new Set(), read = runs.filter((run) => run[part]);
  for (const run of read) {
    for (const [key, value] of Object.entries(run[part])) {
      if (!first.has(key)) first.set(key, value);
      else if (first.get(key) !== value) differing.add(key);
      counts.set(key, (counts.get(key) ?? 0) + 1);
    }
  }
  const derived = (key) => Number(key.startsWith("info."));
  const common = [...first.keys()].sort((a, b) => derived(a) - derived(b) || counts.get(b) - counts.get(a));
  const ids = (keys) => keys.map((key) => `${part}.${key}`);
  return { all: ids(common), differing: ids(common.filter((key) => differing.has(key) && !(part === "config" && key.startsWith("run.")))) };
}

// The losses first, as the doctor knows them.
export function resultsOf(runs) {
  const all = keysOf(runs, "summary").all;
  const losses = new Set(runs.flatMap((run) => Object.values(run.roles ?? {}).filter(Boolean).map((key) => `summary.${key}`)));
  const isLoss = (id) => losses.has(id) || losses.has(id.replace(/\.(min|max|mean|first|last)$/, ""));
  return [...all.filter(isLoss), ...all.filter((id) => !isLoss(id))];
}

// Whether the runs have several names for their training loss, or for their evaluation loss.
export const namesDiffer = (runs, role) => new Set(runs.map((run) => run.roles?.[role]).filter(Boolean)).size > 1;

export const everyColumn = (runs) => [...FIELDS.keys(), ...resultsOf(runs), ...keysOf(runs, "config").all];

export function usualColumns(runs) {
  const differs = (id) => new Set(runs.map(columnOf(id).value)).size > 1;
  const filled = (id) => runs.some(columnOf(id).value);
  const roles = ["train_loss", "eval_loss"], mixed = roles.some((role) => namesDiffer(runs, role));
  const common = (id) => 2 * runs.filter((run) => columnOf(id).value(run) != null).length >= runs.length;
  const results = mixed ? roles.filter(filled) : resultsOf(runs), config = keysOf(runs, "config").differing.filter((id, index) => !mixed || (index < 50 && common(id)));
  return [
    ...["state", "verdict", ...["project", "group"].filter(differs), ...["tags", "notes"].filter(filled), "step", "duration_s"],
    ...results.slice(0, 2), ...config.slice(0, USUAL_COLUMNS), ...results.slice(2, USUAL_COLUMNS), "created",
  ];
}

// `order` is a column's id, after a minus sign for the greatest first. What is missing comes last either way.
export function sorted(runs, order) {
  if (!order) return runs;
  const sign = order.startsWith("-") ? -1 : 1, { value } = columnOf(order.replace(/^-/, ""));
  const missing = (one) => one == null || one === "" || Number.isNaN(one);
  const inWords = new Intl.Collator("en", { numeric: true }).compare;
  const compare = (a, b) => (typeof a === "number" && typeof b === "number" ? (a > b) - (a < b) : inWords(String(a), String(b)));
  const pairs = runs.map((run) => [value(run), run]);
  return pairs.sort(([a], [b]) => missing(a) - missing(b) || (missing(a) ? 0 : sign * compare(a, b))).map(([, run]) => run);
}
