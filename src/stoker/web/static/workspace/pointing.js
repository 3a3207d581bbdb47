// What is under the pointer: each line's reading there, the nearest of them, and the marks.
import { compact, duration, number, stamp } from "../format.js";
import { html } from "../lib.js";
import { Dot } from "../parts.js";

const REACH_PX = 6; // a spike this near to the pointer is taken for what it means
const MAX_ROWS = 10;

export function xInWords(axis, x, stepless) {
  if (axis === "step") return `${stepless ? "Reading" : "Step"} ${number(Math.round(x))}`;
  return axis === "tokens" ? `${compact(x)} tokens` : axis === "wall" ? stamp(x) : `After ${duration(x)}`;
}

export function nearestIndex(stroke, cost) {
  let [best, least] = [-1, Infinity];
  stroke.x.forEach((x, index) => {
    const own = cost(x, stroke.y[index]);
    if (own < least) [best, least] = [index, own];
  });
  return best;
}

export function pointAt(plot, x, top) {
  const { left } = plot.position(x, 0), hits = [];
  const distance = (at, y) => {
    const position = plot.position(at, y), across = Math.abs(position.left - left);
    return across <= REACH_PX ? across + Math.abs(position.top - top) / 4 : 1e3 + across;
  };
  for (const stroke of plot.strokes.filter((stroke) => stroke.x.length)) {
    const index = nearestIndex(stroke, distance), position = plot.position(stroke.x[index], stroke.y[index]);
    const past = (index === 0 && left < position.left - 30) || (index === stroke.x.length - 1 && left > position.left + 30);
    hits.push({ stroke, index, ...position, past, distance: Math.hypot(position.left - left, position.top - top) });
  }
  const covering = hits.filter((hit) => !hit.past), shown = (covering.length ? covering : hits).sort((a, b) => a.distance - b.distance);
  const marks = plot.marks.filter((mark) => Math.abs(plot.position(mark.x, 0).left - left) <= REACH_PX);
  return shown.length ? { hits: shown, marks } : null;
}

export function Tooltip({ plot, point, axis }) {
  const [nearest] = point.hits, { over } = plot.chart, area = over.getBoundingClientRect();
  const valueOf = ({ stroke, index }) => stroke.y[index];
  const rows = point.hits.slice(0, MAX_ROWS).sort((a, b) => valueOf(b) - valueOf(a));
  const [across, down] = [area.left + nearest.left, Math.max(8, Math.min(area.top, innerHeight - 22 * (rows.length + 4 + 2 * point.marks.length)))];
  const side = across > innerWidth - 380 ? { right: `${innerWidth - across + 16}px` } : { left: `${across + 16}px` };
  const detail = ({ stroke, index }) =>
    stroke.low ? `${number(stroke.low[index])} to ${number(stroke.high[index])}` : stroke.smooth && `smoothed ${number(stroke.smooth[index])}`;
  return html`<span class="pointer" style=${{ left: `${over.offsetLeft + nearest.left}px`, top: `${over.offsetTop + nearest.top}px`, borderColor: nearest.stroke.colour }} />
    <div class="tooltip" role="status" style=${{ ...side, top: `${down}px` }}>
      <b>${xInWords(axis, nearest.stroke.x[nearest.index], nearest.stroke.stepless)}</b>
      ${rows.map((hit) => html`<p class=${hit === nearest ? "nearest" : ""}>
        <${Dot} colour=${hit.stroke.colour} /><span class="clip">${hit.stroke.label}</span><span class="muted">${detail(hit)}</span><span>${number(valueOf(hit), 5)}</span>
      </p>`)}
      ${point.hits.length > MAX_ROWS && html`<small class="muted">and ${point.hits.length - MAX_ROWS} more</small>`}
      ${point.marks.slice(0, 3).map((mark) => html`<small class="mark"><b>${mark.name}</b> ${mark.label}</small>`)}
      <small class="muted">Click for the log at this moment · drag to zoom</small>
    </div>`;
}
