// One metric's chart over the selected runs.
import { address, download, get } from "../api.js";
import { runName } from "../format.js";
import { html, useEffect, useLayoutEffect, useMemo, useRef, useState } from "../lib.js";
import { Dot, Icon } from "../parts.js";
import { go, OF_ONE_RUN } from "../view.js";
import { useCurves } from "./curves.js";
import { picture } from "./drawing.js";
import { Plot } from "./plot.js";
import { nearestIndex, pointAt, Tooltip } from "./pointing.js";
import { strokesOf } from "./strokes.js";

const LACKING = { tokens: "No token count was logged.", relative: "The log shows no times.", wall: "The log shows no dates." };
const MAX_LEGEND = 24;
const KEYS = "Arrow keys move along and between the lines. Enter opens the log there, plus and minus zoom, and 0 resets.";

// Of a group, the member that is nearest to where the pointer is.
function readingOf({ stroke, index }, distanceTo) {
  if (!stroke.members) return [stroke, index];
  const nearest = stroke.members.filter((line) => line.x.length).map((line) => [line, nearestIndex(line, (x) => Math.abs(x - stroke.x[index]))]);
  const cost = ([line, at]) => distanceTo(line.x[at], line.y[at]);
  return nearest.sort((a, b) => cost(a) - cost(b))[0];
}

async function openLog(key, axis, [line, index]) {
  const y = Number.isFinite(line.y[index]) ? line.y[index] : null;
  const moment = await get("moment", { run: line.run, key, axis, x: line.x[index], y, attempt: line.attempt, rank: line.rank }, AbortSignal.timeout(10_000)).catch(() => null);
  if (moment) go({ ...OF_ONE_RUN, big: null, tab: "logs", focus: line.run, file: moment.file, line: moment.line, search: null, errors: null, follow: null });
}

// An enlarged chart covers the list of runs, which is the legend otherwise.
function Legend({ strokes }) {
  const named = [...new Map(strokes.map((stroke) => [stroke.name, stroke.colour]))];
  return html`<p class="legend">
    ${named.slice(0, MAX_LEGEND).map(([name, colour]) => html`<span class="clip"><${Dot} colour=${colour} /> ${name}</span>`)}
    ${named.length > MAX_LEGEND && html`<span class="muted">${named.length - MAX_LEGEND} more</span>`}
  </p>`;
}

function marksOf(runs, details, scope, { axis, marks, moment }) {
  const own = (run) => (details.get(run.key)?.marks ?? []).map((mark) => ({ ...mark, x: mark.x[axis], name: runName(run), colour: scope.colours.get(run.key) }));
  return [...(marks ? runs.flatMap(own) : []), ...(moment ? [{ ...moment, x: moment.x[axis] }] : [])].filter((mark) => mark.x != null);
}

export function Chart({ name, title, runs, scope, details, settings, visible, big }) {
  const { axis, low, high, everyRank, colours } = settings;
  const { lines, query, error } = useCurves({ key: name, axis, low, high, every_rank: everyRank, points: big ? 2400 : 800 }, runs, visible);
  const box = useRef(), dragged = useRef(false), aim = useRef(), [plot, setPlot] = useState(), [point, setPoint] = useState();
  const current = visible && query?.axis === axis, lookOf = JSON.stringify([...scope.colours, scope.by, ...runs.map(runName)]);
  const strokes = useMemo(() => (current ? strokesOf(lines, scope, settings) : []), [current, lines, lookOf, settings.band, settings.smoothing]);
  const marks = useMemo(() => (current ? marksOf(runs, details, scope, settings) : []), [current, lookOf, settings, ...runs.map((run) => details.get(run.key)?.marks)]);
  const zoom = (from, to) => go({ low: Number(from.toPrecision(15)), high: Number(to.toPrecision(15)) });

  useLayoutEffect(() => {
    if (!visible) return;
    const made = new Plot(box.current, settings, {
      zoomed(from, to) {
        dragged.current = true;
        zoom(from, to);
      },
      pointed(x, top) {
        aim.current = top;
        setPoint(x == null ? null : pointAt(made, x, top));
      },
    });
    setPlot(made);
    return () => {
      made.destroy();
      setPlot(null);
    };
  }, [visible, axis, colours]);
  useEffect(() => plot?.show(strokes, marks, settings), [plot, strokes, marks, low, high, settings.logarithmic]);
  useEffect(() => setPoint(null), [plot, low, high]);

  const open = () => {
    const [hit] = point?.hits ?? [];
    if (hit) openLog(name, axis, readingOf(hit, (x, y) => Math.hypot(plot.position(x, y).left - hit.left, plot.position(x, y).top - (aim.current ?? hit.top))));
  };
  const pressed = (event) => {
    const drawn = strokes.filter((stroke) => stroke.x.length);
    if (!drawn.length || event.ctrlKey || event.metaKey || event.altKey) return;
    // The strokes are made anew as a run goes on, so the one that was pointed at is found again.
    const held = point?.hits[0];
    let stroke = drawn.find((one) => one.id === held?.stroke.id) ?? drawn.at(-1);
    let index = !held ? stroke.x.length - 1 : stroke === held.stroke ? held.index : nearestIndex(stroke, (x) => Math.abs(x - held.stroke.x[held.index]));
    const at = stroke.x[index], [from, to] = plot.xRange, stride = event.shiftKey ? Math.ceil(stroke.x.length / 20) : 1;
    const along = { ArrowLeft: -stride, ArrowRight: stride, Home: -Infinity, End: Infinity }[event.key];
    const between = { ArrowUp: drawn.length - 1, ArrowDown: 1 }[event.key], factor = { "+": 0.5, "=": 0.5, "-": 2 }[event.key];
    if (event.key === "Enter") open();
    else if (event.key === "0") go({ low: null, high: null });
    else if (factor) zoom(at - (at - from) * factor, at + (to - at) * factor);
    else if (along || between != null) {
      if (between != null) stroke = drawn[(drawn.indexOf(stroke) + between) % drawn.length];
      index = along ? Math.max(0, Math.min(stroke.x.length - 1, index + along)) : nearestIndex(stroke, (x) => Math.abs(x - at));
      const position = plot.position(stroke.x[index], stroke.y[index]), around = pointAt(plot, stroke.x[index], position.top);
      aim.current = null;
      plot.chart.setCursor(position, true, true);
      setPoint({ marks: around.marks, hits: [{ stroke, index, ...position }, ...around.hits.filter((hit) => hit.stroke !== stroke)] });
    } else return;
    event.preventDefault();
  };

  const file = title.replace(/[^\w.-]+/g, "_"), all = [...(lines?.values() ?? [])].flat();
  const several = !everyRank && all.find((line) => line.ranks > 1), stepless = axis === "step" && all.some((line) => line.stepless);
  const ranksOf = (own) => new Set(own.map((line) => line.rank)).size, cut = everyRank && [...(lines?.values() ?? [])].find((own) => own[0]?.ranks > ranksOf(own));
  const remark = [several && `rank ${several.rank ?? "unknown"} of ${several.ranks}`, cut && `${ranksOf(cut)} of ${cut[0].ranks} ranks`, stepless && "by reading: no steps"].filter(Boolean).join(" · ");
  const message = error ?? (current && !strokes.length && (low == null ? LACKING[axis] : "No reading in this range."));
  return html`<header>
      <h3 class="clip" title=${title}>${title}</h3><small class="muted clip">${remark}</small>
      <span class="actions">
        <button class="quiet" aria-label=${`Save ${title} as PNG`} disabled=${!strokes.length} onClick=${() => download(picture(plot.chart.ctx.canvas, title, strokes, colours), `${file}.png`)}>PNG</button>
        <button class="quiet" aria-label=${`Save ${title} as CSV`} onClick=${() => download(address("csv", { runs: runs.map((run) => run.key), key: name, axis, low, high }), `${file}.csv`)}>CSV</button>
        ${!big && html`<button class="quiet" aria-label=${`Enlarge ${title}`} title="Enlarge" onClick=${() => go({ big: name })}><${Icon} name="expand" /></button>`}
      </span>
    </header>
    <div class="canvas" data-lines=${plot ? strokes.length : 0} data-points=${strokes.reduce((sum, stroke) => sum + stroke.x.length, 0)} tabindex="0" role="application" aria-label=${`Chart of ${title}. ${KEYS}`}
      onKeyDown=${pressed} onBlur=${() => setPoint(null)} onPointerDown=${() => (dragged.current = false)} onClick=${() => dragged.current || open()}>
      <div ref=${box} class=${strokes.length ? "" : "blank"} />
      ${message && html`<p class="message muted">${message}</p>`}
      ${point && plot && html`<${Tooltip} plot=${plot} point=${point} axis=${axis} />`}
    </div>
    ${big && html`<${Legend} strokes=${strokes} />`}`;
}
