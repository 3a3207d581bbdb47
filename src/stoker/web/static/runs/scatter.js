// Any config value against any result, a point for each run.
import { html, useMemo } from "../lib.js";
import { cell, counted, logTicksBetween, runName, tickLabels, ticksBetween } from "../format.js";
import { Choice, Dot, Empty, Toggle } from "../parts.js";
import { groupsOf, nthColour } from "../scope.js";
import { link, OF_A_SCOPE, set } from "../view.js";
import { columnOf, keysOf, resultsOf } from "./columns.js";

const [WIDTH, HEIGHT, LEFT, TOP, RIGHT, BOTTOM] = [1000, 520, 84, 16, 980, 464];
const MAX_CATEGORY_LABELS = 12;

// Numbers get a linear or logarithmic axis, and anything else a place for each value.
function axisOf(values, logarithmic, from, to) {
  if (values.some((value) => typeof value !== "number")) {
    const names = [...new Set(values.map(cell))].sort();
    const place = (value) => from + ((names.indexOf(cell(value)) + 0.5) / names.length) * (to - from);
    const labelled = names.filter((_, index) => index % Math.ceil(names.length / MAX_CATEGORY_LABELS) === 0);
    return { place, ticks: labelled.map((name) => [place(name), name.slice(0, 14)]) };
  }
  const scaled = logarithmic ? Math.log10 : (value) => value, finite = values.map(scaled).filter(Number.isFinite);
  const [least, most] = [Math.min(...finite), Math.max(...finite)], margin = (most - least || Math.abs(most) || 1) * 0.06;
  const [low, high] = [least - margin, most + margin];
  const place = (value) => from + ((scaled(value) - low) / (high - low)) * (to - from);
  const ticks = finite.length ? (logarithmic ? logTicksBetween : ticksBetween)(low, high, 7) : [];
  return { place, ticks: tickLabels(ticks).map((label, index) => [place(ticks[index]), label]) };
}

// A sweep over orders of magnitude, such as a learning rate's, reads best on a logarithmic axis.
const spansDecades = (values) => values.every((value) => value > 0) && Math.max(...values) >= 30 * Math.min(...values);

export function Scatter({ view, scope }) {
  const runs = scope.listed;
  const [config, results] = useMemo(() => [keysOf(runs, "config"), resultsOf(runs)], [runs]);
  const ids = [...new Set([...config.differing, ...results, "step", "duration_s", ...config.all])];
  if (!results.length) return html`<${Empty} title="Nothing to plot"><p>These runs have logged no result.</p><//>`;
  const x = columnOf(view.get("sx") ?? ids[0]), y = columnOf(view.get("sy") ?? results.find((id) => id === `summary.${runs[0].roles?.eval_loss}`) ?? results[0]);
  const known = runs.filter((run) => x.value(run) != null && y.value(run) != null);
  const usually = spansDecades(known.map(x.value)), logX = view.has("logx") ? view.get("logx") !== "0" : usually;
  const across = axisOf(known.map(x.value), logX, LEFT, RIGHT), up = axisOf(known.map(y.value), view.has("logy"), BOTTOM, TOP);
  const groups = [...(scope.by ? groupsOf(known, scope.by) : [["", known]])];
  const points = groups
    .flatMap(([, members], index) => members.map((run) => ({ run, colour: nthColour(index), cx: across.place(x.value(run)), cy: up.place(y.value(run)) })))
    .filter(({ cx, cy }) => Number.isFinite(cx + cy));
  const options = ids.map(columnOf).map((column) => [column.id, column.part ? `${column.label} (${column.part})` : column.label]);
  return html`<div class="scroller padded"><section class="card scatter">
    <div class="toolbar">
      <${Choice} label="x" value=${x.id} options=${options} onPick=${(sx) => set({ sx, logx: null })} /><${Toggle} view=${view} name="logx" usually=${usually}>Log x<//>
      <${Choice} label="y" value=${y.id} options=${options} onPick=${(sy) => set({ sy })} /><${Toggle} view=${view} name="logy">Log y<//>
      <span class="muted">${counted(points.length, "run")}${points.length < runs.length && `; ${runs.length - points.length} lack a value that these axes can show`}</span>
    </div>
    <svg viewBox="0 0 ${WIDTH} ${HEIGHT}" class="plot" role="group" aria-label=${`${y.label} against ${x.label}`}>
      ${across.ticks.map(([at, label]) => html`<line x1=${at} x2=${at} y1=${TOP} y2=${BOTTOM} /><text x=${at} y=${BOTTOM + 20} text-anchor="middle">${label}</text>`)}
      ${up.ticks.map(([at, label]) => html`<line x1=${LEFT} x2=${RIGHT} y1=${at} y2=${at} /><text x=${LEFT - 8} y=${at + 4} text-anchor="end">${label}</text>`)}
      <text class="title" x=${(LEFT + RIGHT) / 2} y=${HEIGHT - 8} text-anchor="middle">${x.label}</text>
      <text class="title" transform="translate(14 ${BOTTOM / 2}) rotate(-90)" text-anchor="middle">${y.label}</text>
      ${points.map(({ run, colour, cx, cy }) => html`<a key=${run.key} href=${link({ ...OF_A_SCOPE, tab: "workspace", run: run.key })}>
        <title>${`${runName(run)}\n${x.label}: ${cell(x.value(run))}\n${y.label}: ${cell(y.value(run))}`}</title>
        <circle cx=${cx} cy=${cy} r=${points.length > 200 ? 4 : 6} fill=${colour} />
      </a>`)}
    </svg>
    ${scope.by && html`<p class="legend">${groups.slice(0, 30).map(([name], index) => html`<span><${Dot} colour=${nthColour(index)} /> ${name}</span>`)}</p>`}
  </section></div>`;
}
