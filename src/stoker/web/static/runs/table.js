import { html } from "../lib.js";
import { counted, runName } from "../format.js";
import { Dot, Icon, State, useWindow } from "../parts.js";
import { checkboxOf, groupsOf } from "../scope.js";
import { link, OF_A_SCOPE, OF_ONE_RUN, set } from "../view.js";
import { columnOf, sorted } from "./columns.js";

const ROW_PX = 36;

function Verdict({ run }) {
  if (run.error) return html`<span class="muted" title=${run.error}>${run.error}</span>`;
  if (!run.verdict) return null;
  const { cause, warnings, summary } = run.verdict;
  const [level, words] = cause ? ["error", cause] : warnings.length ? ["warning", warnings.join(", ")] : ["fine", "no fault found"];
  return html`<a class="verdict ${level}" title=${summary} href=${link({ ...OF_ONE_RUN, tab: "diagnosis", focus: run.key })}>${words}</a>`;
}

function Cell({ run, column }) {
  const value = column.value(run), text = value == null ? "" : column.text(value);
  const content =
    column.id === "state" ? html`<${State} run=${run} />`
    : column.id === "verdict" ? html`<${Verdict} run=${run} />`
    : column.id === "tags" ? run.tags.map((tag) => html`<span class="tag">${tag}</span>`)
    : column.id === "group" && value ? html`<a href=${link({ ...OF_A_SCOPE, project: run.project, group: value })}>${value}</a>`
    : text;
  return html`<td class=${typeof value === "number" ? "number" : ""} title=${text.length > 24 ? text : null}>${content}</td>`;
}

function Heading({ column, order, numeric }) {
  const direction = order === column.id ? "ascending" : order === `-${column.id}` ? "descending" : null;
  const next = { ascending: `-${column.id}`, descending: null }[direction];
  return html`<th scope="col" aria-sort=${direction} class="${column.id === "name" ? "name" : ""} ${numeric ? "number" : ""}">
    <button title=${column.label} onClick=${() => set({ sort: direction ? next : column.id })}>${column.part && html`<small>${column.part}</small>`}${column.label}</button>
  </th>`;
}

export function Table({ view, scope, ids, onEdit }) {
  const columns = ids.filter((id) => id !== "name").map(columnOf), order = view.get("sort"), runs = sorted(scope.listed, order);
  const rows = scope.by ? [...groupsOf(runs, scope.by)].flatMap(([name, members]) => [{ name, members }, ...members]) : runs;
  const { props, first, end, above, below } = useWindow(rows.length, ROW_PX);
  const groupRow = ({ name, members }) => html`<tr class="group" key=${`group ${name}`}>
    <th class="name" scope="rowgroup"><div>
      <input aria-label=${`Select ${name}`} ...${checkboxOf(scope, members)} />
      <span class="clip">${columnOf(scope.by).label}: ${name}</span><span class="muted">${counted(members.length, "run")}</span>
    </div></th><td colspan=${columns.length} />
  </tr>`;
  const runRow = (run) => html`<tr key=${run.key}>
    <th class="name" scope="row"><div>
      <input aria-label=${`Select ${runName(run)}`} ...${checkboxOf(scope, [run])} />
      <${Dot} colour=${scope.colours.get(run.key)} />
      <a class="clip" title=${run.path} href=${link({ ...OF_A_SCOPE, tab: "workspace", run: run.key })}>${runName(run)}</a>
      <button class="quiet" aria-label=${`Tags and notes of ${runName(run)}`} title="Tags and notes" onClick=${() => onEdit([run.key])}><${Icon} name="edit" /></button>
    </div></th>
    ${columns.map((column) => html`<${Cell} run=${run} column=${column} />`)}
  </tr>`;
  return html`<div class="scroller" ...${props}>
    <table class="runs" aria-rowcount=${rows.length + 1}>
      <thead><tr>
        ${[columnOf("name"), ...columns].map((column) => html`<${Heading} column=${column} order=${order} numeric=${runs.some((run) => typeof column.value(run) === "number")} />`)}
      </tr></thead>
      <tbody>
        <tr aria-hidden="true" style=${{ height: above }} />
        ${rows.slice(first, end).map((row) => (row.members ? groupRow(row) : runRow(row)))}
        <tr aria-hidden="true" style=${{ height: below }} />
      </tbody>
    </table>
  </div>`;
}
