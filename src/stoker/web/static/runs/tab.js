import { counted } from "../format.js";
import { html, useMemo, useState } from "../lib.js";
import { Choice, Dialog, Empty, Search, Toggle } from "../parts.js";
import { checkboxOf } from "../scope.js";
import { go, oneOf, set } from "../view.js";
import { columnOf, everyColumn, keysOf, usualColumns } from "./columns.js";
import { Diff } from "./diff.js";
import { Labels } from "./labels.js";
import { Scatter } from "./scatter.js";
import { Table } from "./table.js";

const MODES = { table: "Table", diff: "Config diff", scatter: "Scatter" };
const MAX_OFFERED = 300;

export const modeOf = (view) => oneOf(view, "mode", view.has("run") ? ["diff"] : Object.keys(MODES));

export const RunFilter = ({ view }) => html`<${Search} view=${view} name="q" label="Filter runs" placeholder="Filter: name  lr<1e-3  tag:best" />`;

export function GroupBy({ scope }) {
  const config = useMemo(() => keysOf(scope.inScope, "config").differing, [scope.inScope]);
  const ids = new Set(["group", "project", "state", "verdict", "tags", "job_type", ...config.slice(0, MAX_OFFERED), ...(scope.by ? [scope.by] : [])]);
  const options = [["", "nothing"], ...[...ids].map((id) => [id, columnOf(id).label])];
  return html`<${Choice} label="Group by" value=${scope.by} options=${options} onPick=${(by) => set({ by })} />`;
}

function ColumnPicker({ runs, ids, onClose }) {
  const [text, setText] = useState(""), all = useMemo(() => everyColumn(runs).slice(1), []);
  const offered = all.map(columnOf).filter((column) => column.label.toLowerCase().includes(text.toLowerCase()));
  const toggle = (id) => set({ col: ids.includes(id) ? ["name", ...ids.filter((one) => one !== id && one !== "name")] : [...ids, id] });
  return html`<${Dialog} title="Columns" onClose=${onClose}>
    <div class="toolbar">
      <input type="search" aria-label="Find a column" placeholder="Find a column" autofocus onInput=${(event) => setText(event.target.value)} />
      <button onClick=${() => set({ col: null })}>Reset</button>
    </div>
    <div class="picker">${offered.slice(0, MAX_OFFERED).map((column) => html`<label key=${column.id}>
      <input type="checkbox" checked=${ids.includes(column.id)} onChange=${() => toggle(column.id)} /> ${column.label} <small class="muted">${column.part}</small>
    </label>`)}</div>
  <//>`;
}

export function RunsTab({ view, scope }) {
  const [editing, setEditing] = useState(), [picking, setPicking] = useState(false), mode = modeOf(view);
  const usual = useMemo(() => usualColumns(scope.inScope), [scope.inScope]), ids = view.has("col") ? view.getAll("col") : usual;
  const Body = { table: Table, diff: Diff, scatter: Scatter }[mode], alone = view.has("run");
  return html`<div class="toolbar">
      ${!alone && html`<div class="segments" role="group" aria-label="View">
        ${Object.entries(MODES).map(([name, label]) => html`<button aria-pressed=${name === mode} onClick=${() => go({ mode: name })}>${label}</button>`)}
      </div>`}
      ${mode !== "diff" && html`<${RunFilter} view=${view} /><${GroupBy} scope=${scope} />`}
      ${mode === "diff" && !alone && html`<${Toggle} view=${view} name="same">Show equal values<//>`}
      ${mode === "table" && html`<button onClick=${() => setPicking(true)}>Columns</button><span class="gap" />
        <label class="muted"><input aria-label="Select all" ...${checkboxOf(scope, scope.listed)} /> ${scope.selected.length} of ${counted(scope.listed.length, "run")} selected</label>`}
      ${(mode === "table" || alone) && html`<button disabled=${!scope.selected.length} onClick=${() => setEditing([...scope.chosen])}>${alone ? "Tags and notes" : "Tag selected"}</button>`}
      ${alone && html`${scope.focused.tags.map((tag) => html`<span class="tag">${tag}</span>`)}<span class="muted">${scope.focused.notes}</span>`}
    </div>
    ${scope.listed.length
      ? html`<${Body} view=${view} scope=${scope} ids=${ids} onEdit=${setEditing} />`
      : html`<${Empty} title="No run passes the filter"><p>Words match names, tags, notes, states and verdicts. Conditions read <code>${"lr<1e-3"}</code>, <code>tag:best</code> or <code>state!=failed</code>.</p><//>`}
    ${editing && html`<${Labels} runs=${scope.runs.filter((run) => editing.includes(run.key))} onClose=${() => setEditing(null)} />`}
    ${picking && html`<${ColumnPicker} runs=${scope.inScope} ids=${ids} onClose=${() => setPicking(false)} />`}`;
}
