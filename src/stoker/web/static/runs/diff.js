// The selected runs side by side.
import { html } from "../lib.js";
import { cell, runName } from "../format.js";
import { Dot, Empty } from "../parts.js";
import { columnOf, keysOf } from "./columns.js";

const MAX_RUNS = 20;

export function Diff({ view, scope }) {
  const runs = scope.selected.slice(0, MAX_RUNS), everything = view.has("same") || runs.length === 1;
  if (!runs.length) return html`<${Empty} title="No run is selected"><p>Tick the runs to compare in the list on the left.</p><//>`;
  const part = (name, title) => {
    const rows = keysOf(runs, name).all.filter((id) => everything || !/^config\.run\.(id|name)$/.test(id)).sort().map(columnOf).map((column) => [column, runs.map(column.value)]);
    const shown = rows.filter(([, values]) => everything || values.some((value) => !Object.is(value, values[0])));
    const exact = (value) => (name === "config" && Number.isFinite(value) ? String(value) : cell(value));
    return html`<tbody>
      <tr class="group"><th scope="rowgroup" class="name">${title}</th><td colspan=${runs.length} class="muted">
        ${!rows.length ? "none was recorded" : !everything && `${shown.length} of ${rows.length} keys differ`}
      </td></tr>
      ${shown.map(([column, values]) => html`<tr>
        <th scope="row" class="name">${column.label}</th>
        ${values.map((value) => html`<td class=${name === "config" && !Object.is(value, values[0]) ? "differs" : ""}>${value === undefined ? "–" : exact(value)}</td>`)}
      </tr>`)}
    </tbody>`;
  };
  return html`<div class="scroller">
    ${scope.selected.length > MAX_RUNS && html`<p class="waiting">The first ${MAX_RUNS} of the selected runs.</p>`}
    <table class="runs diff">
      <thead><tr><td class="name" />${runs.map((run) => html`<th scope="col"><${Dot} colour=${scope.colours.get(run.key)} /> ${runName(run)}</th>`)}</tr></thead>
      ${part("config", "Config")}${part("summary", "Summary")}
    </table>
  </div>`;
}
