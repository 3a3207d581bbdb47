// uPlot gives the axes, the linked cursor and the drag to zoom.
import uPlot from "uplot";
import { logTicksBetween, roundDuration, tickLabels, ticksBetween } from "../format.js";
import { drawScene } from "./drawing.js";
import { extent } from "./strokes.js";

const LIMIT = 1e300; // the difference of two values must be finite
const WHOLE_STEPS = Array.from({ length: 19 }, (_, power) => [1, 2, 5].map((factor) => factor * 10 ** power)).flat();
export const SECONDS = [0.01, 0.1, 0.5, 1, 2, 5, 10, 30, ...[1, 2, 5, 10, 30, 60, 120, 360, 720].map((minutes) => 60 * minutes), ...WHOLE_STEPS.slice(0, 12).map((days) => 86400 * days)];

function widened([low, high], share, least) {
  if (!(low <= high)) return [0, 1];
  const size = Math.max(Math.abs(low), Math.abs(high)), flat = high - low <= size * 1e-12;
  const margin = flat ? Math.max(least(size), size * 1e-9) : (high - low) * share;
  return [low - margin, high + margin];
}

export class Plot {
  // `events` has `zoomed(low, high)` and `pointed(x, top)`, where x is null once the pointer has left.
  constructor(box, { axis, colours }, events) {
    const look = { stroke: colours.muted, font: `11px ${colours.font}`, grid: { stroke: colours.grid, width: 1 }, ticks: { show: false }, gap: 4 };
    const labelled = { relative: { incrs: SECONDS, values: (_, ticks) => ticks.map(roundDuration), space: 80 }, wall: { space: 80, size: 40 } };
    const counting = { incrs: WHOLE_STEPS, values: (_, ticks) => tickLabels(ticks) };
    const yLabels = () => tickLabels(this.yTicks);
    Object.assign(this, { colours, strokes: [], marks: [], xRange: [0, 1], yRange: [0, 1], yTicks: [], scaled: (y) => y });
    const options = {
      width: box.clientWidth, height: box.clientHeight, padding: [12, 16, 0, 0], legend: { show: false },
      scales: { x: { time: axis === "wall", range: () => this.xRange }, y: { range: () => this.yRange } },
      axes: [
        { ...look, size: 26, space: 64, ...(labelled[axis] ?? counting) },
        { ...look, splits: () => this.yTicks.map(this.scaled), values: yLabels, size: () => Math.max(44, 14 + 6.4 * Math.max(...yLabels().map((label) => label.length))) },
      ],
      series: [{}, { paths: () => null, points: { show: false } }],
      cursor: {
        y: false, points: { show: false }, drag: { x: true, y: false, setScale: false, dist: 5 }, bind: { dblclick: () => null },
        sync: { key: axis, scales: ["x", null], filters: { pub: (type) => type === "mousemove" || type === "mouseleave" } },
      },
      hooks: {
        draw: [(chart) => this.draw(chart)],
        setSelect: [(chart) => {
          const { left, width } = chart.select;
          chart.setSelect({ width: 0, height: 0 }, false);
          if (width >= 5) events.zoomed(chart.posToVal(left, "x"), chart.posToVal(left + width, "x"));
        }],
      },
    };
    this.chart = new uPlot(options, [[0, 1], [0, 1]], box);
    const { over } = this.chart;
    over.addEventListener("mousemove", (event) => {
      const { left, top } = over.getBoundingClientRect();
      events.pointed(this.chart.posToVal(event.clientX - left, "x"), event.clientY - top);
    });
    over.addEventListener("mouseleave", () => events.pointed(null));
    this.resizing = new ResizeObserver(() => {
      const { clientWidth: width, clientHeight: height } = box;
      if (width && (width !== this.chart.width || height !== this.chart.height)) this.chart.setSize({ width, height });
    });
    this.resizing.observe(box);
  }

  show(strokes, marks, { low, high, logarithmic }) {
    const [first, last] = widened(extent(strokes.flatMap((stroke) => [stroke.x, stroke.faults])), 0, () => 1);
    const xRange = low == null || high == null || low >= high ? [first, last] : [low, high];
    const within = (stroke, values) => xRange[0] === first && xRange[1] === last ? values ?? [] : (values ?? []).filter((_, index) => !(stroke.x[index + 1] < xRange[0] || stroke.x[index - 1] > xRange[1]));
    const values = strokes.flatMap((stroke) => [stroke.y, stroke.low, stroke.high].map((own) => within(stroke, own)));
    const log = logarithmic && values.some((own) => own.some((value) => value > 0));
    const scaled = log ? Math.log10 : (y) => (Number.isFinite(y) ? Math.max(-LIMIT, Math.min(LIMIT, y)) : y);
    const yRange = widened(extent(values.map((own) => own.map(scaled))), 0.04, (size) => (log ? 0.1 : size / 10 || 1));
    const yTicks = (log ? logTicksBetween : ticksBetween)(...yRange, Math.max(3, Math.round(this.chart.height / 55)));
    Object.assign(this, { strokes, marks, xRange, yRange, yTicks, scaled });
    this.chart.setData([xRange, yRange]);
  }

  draw(chart) {
    const scene = { ...chart.bbox, ratio: uPlot.pxRatio, colours: this.colours };
    const [[first, last], [low, high]] = [this.xRange, this.yRange];
    const near = (share) => (Number.isFinite(share) ? Math.max(-100, Math.min(100, share)) : NaN);
    scene.toX = (x) => scene.left + scene.width * near((x - first) / (last - first));
    scene.toY = (y) => scene.top + scene.height * near((high - this.scaled(y)) / (high - low));
    drawScene(chart.ctx, scene, this.strokes, this.marks);
  }

  // In CSS pixels from the corner of the plotting area. A value that is not finite stands at the top.
  position(x, y) {
    const top = this.chart.valToPos(this.scaled(y), "y");
    return { left: this.chart.valToPos(x, "x"), top: Number.isFinite(top) ? top : 6 };
  }

  destroy() {
    this.resizing.disconnect();
    this.chart.destroy();
  }
}
