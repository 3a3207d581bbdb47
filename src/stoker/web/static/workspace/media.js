// Images, videos, histograms, tables and texts, each with a slider over the steps.
import { address, get, useLoaded } from "../api.js";
import { cell, number, numeric, runName } from "../format.js";
import { html, useEffect, useRef, useState } from "../lib.js";
import { Dot, Icon, Problem, Waiting } from "../parts.js";
import { Picture, readText, Rows } from "../preview.js";
import { go } from "../view.js";
import { extent } from "./strokes.js";

const MAX_RUNS = 6;

function Histogram({ details: { counts = [], edges = [], not_finite }, range, colour }) {
  const [low, high] = range, most = Math.max(...counts.map(Number).filter(Number.isFinite), 1e-300);
  const left = (edge) => ((numeric(edge) - low) / (high - low || 1)) * 300 || 0;
  return html`<svg class="histogram" viewBox="0 0 300 100" preserveAspectRatio="none" role="img" aria-label=${`From ${cell(edges[0])} to ${cell(edges.at(-1))}`}>
      ${counts.map((count, bin) => count > 0 && html`<rect fill=${colour} x=${left(edges[bin])} width=${Math.max(0.5, left(edges[bin + 1]) - left(edges[bin]))} y=${100 - (100 * count) / most} height=${(100 * count) / most}>
        <title>${`${cell(edges[bin])} to ${cell(edges[bin + 1])}: ${cell(count)}`}</title>
      </rect>`)}
    </svg>
    <small class="muted ends"><span>${number(low)}</span>${not_finite && html`<span>${not_finite} not finite</span>`}<span>${number(high)}</span></small>`;
}

function LoggedTable({ run, path }) {
  const url = address("file", { run, path }), { data, error } = useLoaded(async (signal) => JSON.parse(await readText(url, Infinity, signal)), url);
  const shown = (value) => (value?.kind && value.file ? html`<${Picture} name=${value.file} url=${address("file", { run, path: `media/${value.file}` })} />` : cell(value));
  return error ? html`<${Problem}>${error}<//>` : data ? html`<${Rows} columns=${data.columns.map(cell)} rows=${data.data} shown=${shown} />` : html`<${Waiting} />`;
}

function Item({ run, item, range, colour }) {
  if (item.kind === "histogram") return html`<${Histogram} details=${item.details} range=${range} colour=${colour} />`;
  if (item.kind === "table") return html`<${LoggedTable} run=${run.key} path=${item.path} />`;
  if (item.kind === "text") return html`<pre>${cell(item.details.text)}</pre>`;
  return html`<${Picture} name=${item.path} url=${address("file", { run: run.key, path: item.path })} caption=${cell(item.details.caption)} />`;
}

// Each run's items. As it goes on, only the new ones are fetched.
function useItems(name, runs, visible) {
  const held = useRef(new Map()).current, [, setLoads] = useState(0);
  useEffect(() => {
    for (const run of visible ? runs : []) {
      const entry = held.get(run.key) ?? { items: [], total: 0 };
      if (entry.asking || entry.version === run.media) continue;
      held.set(run.key, Object.assign(entry, { asking: true, version: run.media }));
      get("media", { run: run.key, key: name, start: entry.total })
        .then(({ items, total }) => Object.assign(entry, total < entry.total ? { items: [], total: 0, version: null } : { items: [...entry.items, ...items], total }))
        .catch((error) => (entry.error = error.message))
        .then(() => {
          entry.asking = false;
          setLoads((count) => count + 1);
        });
    }
  });
  return runs.map((run) => ({ run, items: [], ...held.get(run.key) }));
}

export function Media({ name, runs, scope, visible, big }) {
  const loaded = useItems(name, runs.slice(0, MAX_RUNS), visible), [chosen, choose] = useState(null), everything = loaded.flatMap(({ items }) => items);
  const stepOf = (item) => item.step ?? 0, steps = [...new Set(everything.map(stepOf))].sort((a, b) => a - b), step = chosen ?? steps.at(-1);
  const range = extent(everything.map(({ details: { edges = [] } }) => [edges[0], edges.at(-1)]));
  const figure = ({ run, items, error }) => {
    const reached = items.filter((item) => stepOf(item) <= step), at = Math.max(...reached.map(stepOf));
    const same = reached.filter((item) => stepOf(item) === at), latest = same.filter((item) => item.attempt === same.at(-1).attempt);
    return html`<figure key=${run.key}>
      <div class="items">${error ? html`<${Problem}>${error}<//>` : latest.slice(0, 16).map((item) => html`<${Item} run=${run} item=${item} range=${range} colour=${scope.colours.get(run.key)} />`)}</div>
      <figcaption class="muted clip"><${Dot} colour=${scope.colours.get(run.key)} /> ${runName(run)}${!latest.length ? " · nothing yet" : at !== step && ` · step ${number(at)}`}</figcaption>
    </figure>`;
  };
  return html`<header>
      <h3 class="clip" title=${name}>${name}</h3><small class="muted">${runs.length > MAX_RUNS && `${MAX_RUNS} of ${runs.length} runs`}</small>
      <span class="actions">${!big && html`<button class="quiet" aria-label=${`Enlarge ${name}`} title="Enlarge" onClick=${() => go({ big: name })}><${Icon} name="expand" /></button>`}</span>
    </header>
    <div class="figures ${everything[0]?.kind ?? ""}">${visible && loaded.map(figure)}</div>
    ${steps.length > 0 && html`<label class="slider">
      <input type="range" aria-label=${`Step of ${name}`} aria-valuetext=${step} min="0" max=${steps.length - 1} value=${steps.indexOf(step)} disabled=${steps.length < 2}
        onInput=${({ target: { valueAsNumber: index } }) => choose(index === steps.length - 1 ? null : steps[index])} />
      <span>Step ${number(step)}</span>
    </label>`}`;
}
